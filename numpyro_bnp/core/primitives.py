"""The ``measure`` primitive."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from numpyro_bnp.core import migrations
from numpyro_bnp.core.bases import draw_atoms, family_of, is_masked
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure, NestedMeasure
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.core.protocols.process import Process, Weights
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.runtime import compat, memory, notices
from numpyro_bnp.types import LogWeights, Message, PyTree, Shape

# Each weight needs at least this many bytes, with its atom and the temporary arrays of a step.
# It bears only on which truncations are refused at once.
_BYTES_FOR_A_WEIGHT = 128


@dataclass
class Part:
    """The weights, the atoms or the base of a measure, as a message describes them."""

    #: A value that a handler puts in place of the prior.
    fixed: PyTree = None
    #: Counts or statistics, which an engine sets so that the sites take their posterior law.
    evidence: PyTree = None
    #: The full names of the latent sites, and of the recorded ones.
    sites: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    #: False if the part is fixed, or a handler has rewritten or replaced one of its sites.
    intact: bool = True
    #: True for each atom that takes the mass beyond the truncation. ``None`` means only the last.
    last: ArrayLike | None = None
    #: The latent sites that ``block`` keeps from the engines.
    hidden: list[str] = field(default_factory=list)
    #: ``realize(sample, evidence)`` makes the latent sites, if evidence can change their laws.
    realize: Callable[[Sample, PyTree], Any] | None = None


def measure(
    name: str, process: Process, truncation: int | tuple[int, int] | None = None
) -> Measure:
    r"""Draw a random measure from a process, inside a NumPyro model.

    The measure is truncated to :math:`K` atoms :math:`\theta_k` with weights :math:`w_k`,

    .. math:: G = \sum_{k=1}^K w_k \, \delta_{\theta_k},

    as in :cite:t:`ishwaran2001`. The last atom takes all the remaining mass.

    The model records the site ``<name>_weights``, and ``<name>_<field>`` for each field of the
    atoms, or ``<name>_atoms`` if they are bare arrays. What is drawn depends on the context:

    - In a plate, the measures are independent, and each has its own atoms.
    - If the base of the process is a measure, the result shares that measure's atoms and
      truncation, and records only its weights. This makes a hierarchy.
    - If the base is a process, the atoms are themselves measures. They are recorded as the measure
      ``<name>_inner`` in the plate ``<name>_atom``. This makes a nested process.

    :param name: the prefix of the names of the measure's sites. It must not contain ``/``.
    :param process: the prior, such as ``DirichletProcess(concentration, base)``.
    :param truncation: the number of atoms :math:`K`. The default is 50 unless the process states
        another, and ``fit``, ``NaturalSVI`` and ``phase_blocks`` raise the default if it is too
        few. A nested measure also takes a pair, whose second number is for its inner measures.
    :return: a :class:`~numpyro_bnp.Measure`, whose weights are shaped ``(*batch, truncation)``. The
        batch comes from the plates and from the parameters of the process.

    **Example**

    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> with numpyro.handlers.trace() as sites, numpyro.handlers.seed(rng_seed=0):
    ...     G = bnp.measure("G", bnp.DirichletProcess(1.0, base), truncation=5)
    >>> G.weights.shape, G.atoms["loc"].shape
    ((5,), (5,))
    >>> sorted(name for name, site in sites.items() if site["type"] == "deterministic")
    ['G_loc', 'G_scale', 'G_weights']
    """
    if not isinstance(process, Process):
        raise ValueError(
            f"measure({name!r}) needs a process, such as DirichletProcess(concentration, base), "
            f"but got a {type(process).__name__}."
        )
    if "/" in name:
        raise ValueError(f"measure({name!r}): ArviZ refuses a name with '/'. Use '.' or '_'.")
    if not compat.active_handlers():
        raise ValueError(f"measure({name!r}) needs a key. Call it under numpyro.handlers.seed.")
    compat.warn_if_faulty()
    inner = None
    if isinstance(truncation, tuple | list) and isinstance(process.base, Process):
        if len(truncation) != 2:
            raise ValueError(f"measure({name!r}): truncation must be (outer, inner).")
        truncation, inner = truncation
    if truncation is not None:
        truncation = checks.size(f"measure({name!r}): truncation", truncation)
    msg: Message = {
        "type": "measure",
        "name": name,
        "process": process,
        "truncation": truncation,
        "inner_truncation": inner,
        "weights": Part(),
        "atoms": Part(),
        "base": Part(),
        "value": None,
        "fn": lambda: _Builder(name, msg).build(),
        "args": (),
        "kwargs": {},
    }
    return compat.apply_stack(msg)["value"]


class WithTruncations(Messenger):
    """Gives these truncations, by name, to the root measures for which the model gives none."""

    def __init__(self, fn: Callable[..., object], sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "measure" and not isinstance(msg["process"].base, Measure):
            msg["truncation"] = msg["truncation"] or self.sizes.get(msg["name"])


# These are the forms of ``Part.realize``. Each takes its pytree first, so that a ``Partial`` of it
# is a pytree too, and keeps no traced value out of sight.


def _root_weights(
    process: Process, name: str, shape: Shape, sample: Sample, evidence: PyTree
) -> Weights:
    return process.realize(name, sample, shape, evidence)


def _child_weights(
    process: Process, parent_log_weights: LogWeights, sample: Sample, evidence: PyTree
) -> tuple[LogWeights, Array | None]:
    def sample_all_states(suffix: str, law: Distribution) -> Array:
        return sample(suffix, law.to_event(1 if process.square else 0))

    return process.child().realize(sample_all_states, parent_log_weights, evidence)


def _pool_of_atoms(
    base: Any, name: str, plates: Shape, size: int, sample: Sample, evidence: PyTree
) -> PyTree:
    return draw_atoms(name, base, sample, plates, size, evidence)


class _Builder:
    """Makes a measure's sites, once the handlers have seen its message."""

    def __init__(self, name: str, msg: Message) -> None:
        # The message has a name so that ``scope`` can prefix it. Removing it keeps the message out
        # of traces.
        self.name, self.full_name = name, msg.pop("name")
        msg["process"] = migrations.as_substituted(self.full_name, msg["process"])
        self.process, self.weights, self.atoms = msg["process"], msg["weights"], msg["atoms"]
        base, self.inner_size = self.process.base, msg["inner_truncation"]
        self.parent = base if isinstance(base, Measure) else None
        self.size = msg["truncation"] or (
            self._open_truncation() if self.parent is None else base.truncation
        )
        plates = [x for x in compat.active_handlers() if isinstance(x, numpyro.plate)]
        sizes = {plate.dim: plate.subsample_size for plate in plates}
        self.plates = tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))
        numbers = math.prod(self.plates) * (self.size**2 if self.process.square else self.size)
        what, cure = f"Measure {self.full_name!r}, with {self.size} atoms,", "Lower truncation=."
        if self.parent is None or self.process.square:
            memory.require(what, _BYTES_FOR_A_WEIGHT * numbers, cure)
        self.base, self.base_part = base, msg["base"]
        self.suffixes: set[str] = set()
        self.sampled: dict[str, Array] = {}  # the latent sites' values, by suffix
        self.records: dict[str, Array] = {}
        self.seating_state: Array | None = None

    def _open_truncation(self) -> int:
        """The truncation of a measure for which the model gives none.

        It is that of any draws that are being substituted, since ``fit`` may have raised it.
        """
        drawn_shape = getattr(compat.substituted(f"{self.full_name}_weights"), "shape", ())
        default = self.process.default_truncation
        return max(drawn_shape[-1], default) if drawn_shape else default

    def build(self) -> Measure:
        if self.parent is not None:
            return self._child(self.parent)
        if self.plates and not self.process.plated:
            raise ValueError(
                f"Measure {self.full_name!r} is a {type(self.process).__name__}, which cannot be "
                "in a plate. Declare it outside: its regions or features tell the groups apart."
            )
        if isinstance(self.process.base, Process):
            return self._nest(self.process.base)
        if isinstance(self.base, Hyperprior):
            with compat.outside_plates():
                self.base = self.base.family(partial(self._sample, self.base_part))
        log_weights, family = self._log_weights(), family_of(self.base, self.plates)
        made = Measure(self.full_name, log_weights, self._atoms(), self.plates, family)
        return self.process.finish(made, self.records)

    def _nest(self, inner: Process) -> Measure:
        batches = self.plates, self.process.batch_shape, inner.batch_shape
        if any(batches) or (isinstance(inner.base, Measure | Family) and inner.base.batch_shape):
            raise ValueError(
                f"Measure {self.full_name!r} is nested, so it must lie outside plates, with scalar "
                "parameters and a single base. Declare one for each stratum."
            )
        if isinstance(inner.base, Process) or inner.square or not self.process.plated:
            raise ValueError(
                f"Measure {self.full_name!r} cannot nest these processes. Use two levels of "
                "stick-breaking, such as DirichletProcess(alpha, DirichletProcess(beta, base))."
            )
        if self.atoms.fixed is not None:
            raise ValueError(f"fix: the atoms of {self.full_name!r} are '{self.full_name}_inner'.")
        log_weights = self._log_weights()
        with numpyro.plate(f"{self.name}_atom", self.size):
            atoms = measure(f"{self.name}_inner", inner, self.inner_size)
        return NestedMeasure(self.full_name, log_weights, atoms)

    def _child(self, parent: Measure) -> Measure:
        shares = f"Measure {self.full_name!r} shares the atoms of {parent.name!r}"
        if self.size != parent.truncation:
            raise ValueError(
                f"{shares}, so its truncation must be {parent.truncation}, not {self.size}. Set "
                "the truncation on the root alone."
            )
        if self.atoms.fixed is not None:
            raise ValueError(f"{shares}, so they cannot be fixed here. Fix those of the root.")
        log_weights = self._log_weights()
        if not self.process.square:
            child = parent.child(self.full_name, log_weights)
            return child.replace(seating_state=self.seating_state)
        by_state = parent.replace(index=parent.groups[..., None])
        initial = jnp.broadcast_to(parent.log_weights, log_weights.shape[:-1])
        return by_state.child(self.full_name, log_weights).replace(initial=initial)

    def _claim(self, suffix: str) -> str:
        """The name of a new site with this suffix, which no other site of the measure may have."""
        if suffix in self.suffixes or "/" in suffix:
            raise ValueError(
                f"The atoms of measure {self.full_name!r} have a field or site {suffix!r}, which "
                "clashes with another of its sites or holds a '/'. Rename it."
            )
        self.suffixes.add(suffix)
        return f"{self.name}_{suffix}"

    def _require_shape(self, suffix: str, value: ArrayLike, shape: Shape) -> None:
        if np.shape(value) != shape:
            raise ValueError(
                f"Site '{self.full_name}_{suffix}' was given a value of shape {np.shape(value)}, "
                f"but needs {shape}. Use the truncation and the plate sizes of the fit; for new "
                "groups or documents, get draws from numpyro_bnp.sample_local."
            )

    def _sample(self, part: Part, suffix: str, distribution: Distribution) -> Array:
        """Make a latent site, and note in ``part`` whether a handler hid or changed it."""
        full_name = f"{self.full_name}_{suffix}"
        with handlers.trace() as seen:
            value = numpyro.sample(self._claim(suffix), distribution)
        value = inputs.as_array(f"Site {full_name!r}", value)
        self._require_shape(suffix, value, distribution.shape())
        # Under ``reparam`` other sites are made in its place, and ``block`` stops their messages.
        made = [site for site in seen.values() if site["type"] == "sample"]
        blocked = [site for site in made if site.get("stop")]
        visible = (s for s in made if not (s.get("stop") or s["infer"].get("is_auxiliary")))
        part.hidden += [full_name for site in blocked if not site["is_observed"]]
        part.sites += [site["name"] for site in visible]
        replaced = full_name not in seen or part.sites[-1:] != [full_name]
        # The draws of a masked distribution would not follow its density.
        if blocked or replaced or is_masked(distribution):
            part.intact = False
        self.sampled[suffix] = value = jnp.asarray(value)
        return value

    def _record(self, part: Part, suffix: str, value: Array) -> Array:
        """Record a deterministic site, and return its value, which a handler may have replaced."""
        full_name = f"{self.full_name}_{suffix}"
        part.records.append(full_name)
        if self.sampled.get(suffix) is value:  # the field is a latent site itself
            return value
        self._report_ignored(part, {full_name, f"{self.name}_{suffix}"})
        recorded = numpyro.deterministic(self._claim(suffix), value)
        if recorded is value:
            return value
        part.intact, recorded = False, inputs.as_array(f"Site {full_name!r}", recorded)
        self._require_shape(suffix, recorded, value.shape)
        return jnp.asarray(recorded)

    def _report_ignored(self, part: Part, names: set[str]) -> None:
        """Complain if ``condition`` or ``do`` names a recorded site, which they would ignore."""
        cure = "Use numpyro_bnp.handlers.fix to fix a measure's weights or atoms."
        for handler in compat.active_handlers():
            if not isinstance(handler, handlers.condition | handlers.do):
                continue
            data = set(handler.data or ())
            if names & data and data.isdisjoint(part.sites):
                what = f"ignores {part.records[-1]!r}, which is recorded rather than sampled"
                if isinstance(handler, handlers.do):
                    raise ValueError(f"do {what}. {cure}")
                notices.warn(f"condition {what}. {cure}")

    def _log_weights(self) -> LogWeights:
        part, what = self.weights, f"The parameters and plates of measure {self.full_name!r}"
        shapes = {"parameters": self.process.batch_shape, "plates": self.plates}
        if self.parent is not None:
            shapes["base"] = self.parent.batch_shape
        state_axis = (self.size,) if self.process.square else ()
        batch = checks.broadcast(what, **shapes) + state_axis
        sample = partial(self._sample, part)
        if part.fixed is not None:
            batch = checks.broadcast(what, process=batch, weights=part.fixed.shape[:-1])
            log_weights = jnp.broadcast_to(safe_log(part.fixed), (*batch, self.size))
            part.intact = False
        elif self.parent is not None:
            parent_log_weights = (
                self.parent.log_weights[..., None, :] if state_axis else self.parent.log_weights
            )
            parent_log_weights = jnp.broadcast_to(parent_log_weights, (*batch, self.size))
            part.realize = Partial(_child_weights, self.process, parent_log_weights)
            log_weights, self.seating_state = part.realize(sample, part.evidence)
        else:
            part.realize = Partial(_root_weights, self.process, self.full_name, (*batch, self.size))
            log_weights, extras, part.last = part.realize(sample, part.evidence)
            self.records = {suffix: self._record(part, suffix, x) for suffix, x in extras.items()}
        weights = jnp.exp(log_weights)
        recorded = self._record(part, "weights", weights)
        return log_weights if recorded is weights else safe_log(recorded)

    def _atoms(self) -> PyTree:
        part = self.atoms
        if part.fixed is not None:
            atoms, part.intact = self._fixed_atoms(), False
        else:
            realize = Partial(_pool_of_atoms, self.base, self.full_name, self.plates, self.size)
            atoms = realize(partial(self._sample, part), part.evidence)
            part.realize = None if isinstance(self.base, Partial) else realize
        if isinstance(atoms, dict):
            return {name: self._record(part, name, value) for name, value in atoms.items()}
        return self._record(part, "atoms", atoms)

    def _fixed_atoms(self) -> PyTree:
        def blank(suffix: str, distribution: Distribution) -> Array:
            return jnp.zeros(distribution.shape())

        base, given = self.base, self.atoms.fixed
        like = jax.eval_shape(
            lambda: draw_atoms(self.full_name, base, blank, self.plates, self.size)
        )
        shapes = jax.tree.map(lambda x: x.shape, like)
        try:
            return jax.tree.map(lambda x, s: jnp.broadcast_to(x, s.shape), given, like)
        except ValueError:
            raise ValueError(
                f"fix: the atoms of measure {self.full_name!r} must have every field and the "
                f"shapes {shapes}, but have {jax.tree.map(np.shape, given)}."
            ) from None
