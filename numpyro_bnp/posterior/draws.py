"""Running a model at each of any engine's draws."""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_bnp.core import checks, compat, inputs, names
from numpyro_bnp.core.labels import Labels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.migrations import AsStored
from numpyro_bnp.core.primitives import WithTruncations
from numpyro_bnp.core.process import DEFAULT_TRUNCATION
from numpyro_bnp.core.types import Arrays, Input, Key, Message, PyTree, Shape
from numpyro_bnp.engines.pieces import map_in_pieces
from numpyro_bnp.engines.program import Program, Run, flat_params, placeholder
from numpyro_bnp.engines.refusals import check_observations
from numpyro_bnp.engines.truncation import warn_if_truncated
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.posterior.agreement import require_reproduced, warn_if_frozen, warn_if_unmixed

T = TypeVar("T")


def root_of(run: Run, measure: Measure) -> str:
    """The name of the measure at the top of this one's hierarchy."""
    while measure.parent in run.messages:
        measure = run.measure(measure.parent)
    return measure.name


def absent_documents(run: Run, samples: Mapping[str, Input]) -> set[str]:
    """The measures of documents that the draws leave out, as they do by default."""
    measures = [run.fn(name).measure for name in run.sites_of(BagOfWords)]
    return {m.name for m in measures if m.parent and f"{m.name}_raw_weights" not in samples}


def _unobserved(run: Run, samples: Mapping[str, Input]) -> list[str]:
    """The sites that lack both data and draws, and come after the last site that has draws."""
    return list(takewhile(lambda name: name not in samples, reversed(run.latents)))


def choose_site(owner: str, site: str | None, sites: list[str], argument: str = "site") -> str:
    """The site that the user named, or else the only candidate. ``owner`` opens the error."""
    if site not in sites and not (site is None and len(sites) == 1):
        raise ValueError(f"{owner}. Pass {argument}= to name it. The model has {sites}.")
    return site or sites[0]


class _WholePlates(Messenger):
    """Turns subsampling off, so that a model fitted to minibatches is run on all its rows."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            msg["value"], msg["args"] = jnp.arange(msg["args"][0]), (msg["args"][0], None)


def as_fitted(program: Program, samples: Mapping[str, Input], learns: bool = True) -> Program:
    """The program without subsampling, and with the params, truncations and names of the draws.

    :param learns: whether to warn of params that the draws lack, as the engine may have learned
        them.
    """
    weights = {n: np.shape(x) for n, x in samples.items() if n.endswith("_weights")}
    sizes = {name.removesuffix("_weights"): shape[-1] for name, shape in weights.items() if shape}
    raised = {name: size for name, size in sizes.items() if size > DEFAULT_TRUNCATION}
    model = WithTruncations(_WholePlates(program.model), raised)
    model = handlers.substitute(AsStored(model, samples, from_file=False), names.among(samples))
    program, initial = replace(program.uncached(), model=model), set[str]()

    def survey() -> dict[str, PyTree]:
        run = program.run(draw=placeholder)
        check_observations(run)
        initial.update(run.initial_params)
        return {name: site["value"] for name, site in run.params.items()}

    params = {}
    for name, like in jax.eval_shape(survey).items():
        leaves = flat_params({name: like})
        if leaves.keys() <= samples.keys():
            values = [_constant(n, samples[n], x.shape) for n, x in leaves.items()]
            params[name] = jax.tree.unflatten(jax.tree.structure(like), values)
    if learns and (initial := initial - params.keys()):
        warnings.warn(
            f"The draws lack the params {sorted(initial)}, so those keep their initial values. If "
            "they were learned, wrap the model in numpyro.handlers.substitute(model, params).",
            stacklevel=4,
        )
    return replace(program, model=handlers.substitute(program.model, params))


def _constant(name: str, draws: Input, shape: Shape) -> Array:
    """The value of a param, which the draws repeat along their leading axes."""
    draws = np.asarray(inputs.as_array(f"The draws of {name!r}", draws))
    extra = draws.ndim - len(shape)
    if extra < 0 or draws.shape[extra:] != shape:
        raise ValueError(f"The param {name!r} has shape {shape}, but its draws {draws.shape}.")
    first = draws[(0,) * extra]
    if not np.array_equal(first, draws[(-1,) * extra]):
        raise ValueError(f"The param {name!r} differs between draws. Pass one fit's at a time.")
    return jnp.asarray(first)


class Health(NamedTuple):
    """Diagnostics of each draw, which :meth:`Draws.report` turns into errors and warnings."""

    log_likelihoods: Arrays  #: by site, summed
    binding: Arrays  #: by measure, the share of its pools whose last atom is occupied
    num_clusters: Arrays  #: by measure


class Draws:
    """Any engine's draws, with any leading axes, checked against the model that is to read them."""

    def __init__(
        self,
        program: Program,
        samples: Mapping[str, Input],
        learns: bool = True,
        needs_data: bool = True,
    ) -> None:
        """:param needs_data: if false, the last sites may lack both draws and data."""
        self.source, self.samples = program, samples  #: as they were given
        self.program = as_fitted(program, samples, learns)
        shapes: dict[str, Shape] = {}
        # The latent sites of weights and atoms. Labels switch, so their R-hat means nothing.
        self._of_measures: set[str] = set()
        of_bases: set[str] = set()  # a variational fit holds these at point estimates

        def survey() -> None:
            run = self.program.run(draw=placeholder)
            latents = (n for n in run.latents if not isinstance(run.fn(n), Labels))
            shapes.update({name: run.latents[name].shape for name in latents})
            if not needs_data:
                for name in _unobserved(run, samples):
                    shapes.pop(name)
            for measure in absent_documents(run, samples):
                shapes.pop(f"{measure}_raw_weights", None)
            for msg in run.messages.values():
                self._of_measures.update(msg["weights"].sites, msg["atoms"].sites)
                of_bases.update(msg["base"].sites)

        jax.eval_shape(survey)
        if absent := [name for name in shapes if name not in samples]:
            raise ValueError(
                f"The draws lack the latent sites {absent}. Pass everything that the engine "
                "returned, and the arguments that make the model observe its data."
            )
        draws = {n: inputs.as_array(f"The draws of {n!r}", samples[n]) for n in shapes}
        leads = (draws[n].shape[: draws[n].ndim - len(shapes[n])] for n in shapes)
        #: The leading axes of the draws, such as (chains, draws).
        self.lead = lead = next(leads, (1,))
        for name, shape in shapes.items():
            if draws[name].shape != lead + shape:
                raise ValueError(
                    f"The draws of site {name!r} have shape {draws[name].shape}, but each draw "
                    f"needs shape {shape}. Use the truncation and the plate sizes of the fit."
                )
        self.size = int(np.prod(lead))
        if not self.size:
            raise ValueError("There are no draws. Pass what the engine returned.")
        #: The latent sites, along one axis of draws.
        self.values = {name: x.reshape(self.size, *shapes[name]) for name, x in draws.items()}
        if not compat.is_tracing():
            require_reproduced(self.program, self.values, samples, lead)
            warn_if_frozen({n: x for n, x in self.values.items() if n not in of_bases}, lead)

    def evenly_spaced(self, most: int) -> np.ndarray:
        """The numbers of about ``most`` of the draws, evenly spaced within each chain."""
        return np.arange(self.size).reshape(self.lead or (1,))[..., :: -(-self.size // most)]

    def thinned(self, most: int) -> "Draws":
        """The draws that :meth:`evenly_spaced` picks."""
        new, kept = copy.copy(self), self.evenly_spaced(most)
        new.values = {name: np.asarray(x)[kept.ravel()] for name, x in self.values.items()}
        new.size, new.lead = kept.size, kept.shape
        return new

    def map(self, key: Key, fn: Callable[[Key, Run], T]) -> T:
        """``fn(key, run)`` for each draw. Each array in the result gains the draws' own axes."""

        def one(key: Key, draw: Arrays) -> T:
            return fn(key, self.program.run(draw, draw=placeholder))

        what = f"The result for {self.size} draws"
        cure = "Pass fewer draws or rows. to_arviz can also leave out its pointwise groups."
        results = map_in_pieces(one, key, self.size, self.values, what, cure)
        return jax.tree.map(lambda x: x.reshape(self.lead + x.shape[1:]), results)

    def report(self, health: Health) -> None:
        """Refuse draws with no finite density. Warn of a tight truncation, and of disagreement."""
        require_scored(jax.tree.map(np.isfinite, health.log_likelihoods))
        warn_if_truncated(health.binding)
        watched = {
            n: x for n, x in self.values.items() if x.ndim == 1 and n not in self._of_measures
        }
        watched |= {f"the log likelihood of {n}": x for n, x in health.log_likelihoods.items()}
        watched |= {f"the number of clusters of {n}": x for n, x in health.num_clusters.items()}
        warn_if_unmixed(watched, self.lead)


def require_scored(scored: Mapping[str, ArrayLike]) -> None:
    """Refuse draws of no finite density. ``scored`` says, by site, which draws have one."""
    cure = "Check the draws and the data for NaN, and any group index for its range."
    for name, finite in scored.items():
        what = f"That site {name!r} has a finite density"
        checks.require(what, finite, lambda x: x, "true", cure)
