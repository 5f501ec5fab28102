"""Draws a pool of atoms from each kind of base: a family, distributions or a function."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import (
    BernoulliLogits,
    BernoulliProbs,
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    constraints,
)
from numpyro.distributions.util import is_identically_one
from numpyro.primitives import Messenger

from numpyro_bnp.core.binary import Binary
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.data import inputs
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Key, Message, PyTree, Shape

#: A prior of atoms. A function draws one atom with ``numpyro.sample``.
Base: TypeAlias = (
    Family | Hyperprior | Distribution | dict[str, Distribution] | Callable[[], PyTree]
)


def as_base(owner: str, base: object) -> Base | Measure:
    """Check a base, and make it a pytree. ``owner`` names the process in errors."""
    if isinstance(base, Measure):
        base.require_normalized(owner)
    if isinstance(base, Family | Hyperprior | Distribution | Measure):
        return base
    if (
        isinstance(base, Mapping)
        and base
        and all(isinstance(d, Distribution) for d in base.values())
    ):
        return dict(base)
    if callable(base) and not isinstance(base, type):
        return jax.tree_util.Partial(base)
    raise ValueError(
        f"{owner}: base must be a conjugate family, a distribution, a dict of distributions, a "
        f"function that samples one atom, a measure or a process, but is {base!r}."
    )


def family_of(base: Any, plates: Shape) -> Family | None:
    """The conjugate family of a base, or ``None``. A Bernoulli vector counts as ``Binary``."""
    if isinstance(base, Family):
        return base
    law = base
    while type(law) in (Independent, ExpandedDistribution):
        law = law.base_dist
    if type(law) not in (BernoulliProbs, BernoulliLogits):
        return None
    if (base.event_dim if plates else len(base.shape())) != 1:
        return None
    return Binary(jnp.broadcast_to(law.logits, base.shape()))


def coordinate_sites(name: str, base: object) -> set[str]:
    """The latent sites of the base of measure ``name`` that mean nothing to a user."""
    suffixes = base.coordinate_sites if isinstance(base, Hyperprior) else ()
    return {f"{name}_{suffix}" for suffix in suffixes}


def draw_atoms(
    name: str, base: Any, sample: Sample, plates: Shape, size: int, statistics: PyTree = None
) -> PyTree:
    """Make the latent sites of ``size`` atoms for each entry of ``plates``, and return the atoms.

    Given a family's ``statistics`` for each slot, the sites follow the posterior, not the prior.
    """
    shape = (*plates, size)

    def sample_pool(suffix: str, distribution: Distribution) -> Array:
        return sample(suffix, distribution.to_event(1))

    base = base.family(sample) if isinstance(base, Hyperprior) else base
    base = base if statistics is None else family_of(base, plates)
    if isinstance(base, Family):
        _require_within(
            name, base.batch_shape, plates, "For vectors, use a family such as DiagonalNormal."
        )
        law = prior = base.expand(plates, (size,))
        if statistics is not None:
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), prior)
            law = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), flat.posterior(statistics))
        return prior.atoms(sample_pool, law)
    if isinstance(base, Distribution):
        return sample_pool("atoms", _repeat(name, base, plates, size))
    if isinstance(base, dict):
        return {
            field: sample_pool(field, _repeat(name, base[field], plates, size))
            for field in sorted(base)
        }
    return _map_function(name, base, sample_pool, shape)


def laws_of_function(base: Callable[[], PyTree]) -> dict[str, Distribution]:
    """By field, the law of each part of an atom that a base function returns just as it drew it.

    An atom that is a bare array has the one field ``atom``.
    """

    def blank(site: Message) -> Array | None:
        if site["type"] != "sample":
            return None
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

    with compat.blocked(), handlers.seed(rng_seed=0), handlers.trace() as sites:
        atom = handlers.substitute(base, substitute_fn=blank)()
    laws = {id(site["value"]): site["fn"] for site in sites.values() if site["type"] == "sample"}
    fields = atom if isinstance(atom, dict) else {"atom": atom}
    return {name: laws[id(x)] for name, x in fields.items() if id(x) in laws}


def is_masked(law: Distribution) -> bool:
    """Whether a mask lies anywhere under the wrappers of a distribution."""
    if isinstance(law, MaskedDistribution) and compat.mask_of(law) is not True:
        return True
    inner = (getattr(law, name, None) for name in ("base_dist", "base", "members"))
    return any(is_masked(x) for x in inner if isinstance(x, Distribution))


def _require_within(name: str, batch: Shape, plates: Shape, cure: str) -> None:
    if len(batch) > len(plates) or any(
        b not in (1, p) for b, p in zip(batch[::-1], plates[::-1], strict=False)
    ):
        raise ValueError(
            f"The base of measure {name!r} has batch shape {batch}, which does not match the "
            f"enclosing plates {plates}. {cure}"
        )


def _repeat(name: str, base: Distribution, plates: Shape, size: int) -> Distribution:
    """The law of ``size`` independent atoms for each entry of ``plates``.

    Outside plates, a base's batch axes are axes of one atom. Inside, they line up with the plates.
    """
    if not plates or not base.batch_shape:
        return base.to_event().expand((*plates, size))
    _require_within(name, base.batch_shape, plates, "For vector atoms, use .to_event(1).")
    return _Repeated(base.expand(plates), size)


class _Repeated(UnknownShapes, Distribution):
    """Independent copies of a batch of distributions, along a new last batch axis."""

    pytree_data_fields = ("base",)

    def __init__(self, base: Distribution, size: int) -> None:
        self.base = base
        super().__init__((*base.batch_shape, size), base.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        def widen(bound: ArrayLike) -> Array:
            return jnp.expand_dims(jnp.broadcast_to(bound, self.base.shape()), -1 - self.event_dim)

        return jax.tree.map(widen, self.base.support)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        draws = self.base.sample(key, self.batch_shape[-1:] + sample_shape)
        return jnp.moveaxis(draws, 0, -1 - self.event_dim)

    def log_prob(self, value: Array) -> Array:
        return jax.vmap(self.base.log_prob, jnp.ndim(value) - 1 - self.event_dim, -1)(value)


class _Mapped(UnknownShapes, Distribution):
    """A batch of distributions, one for each atom, that a base function built under ``vmap``."""

    pytree_data_fields = ("members",)

    def __init__(self, members: Distribution, batch_shape: Shape) -> None:
        self.members = members
        super().__init__(batch_shape, members.shape(), validate_args=False)

    def _map(self, fn: Callable[..., PyTree], *args: Array) -> PyTree:
        return jax.vmap(fn, axis_size=math.prod(self.batch_shape))(self.members, *args)

    @property
    def support(self) -> constraints.Constraint:
        def aligned(d: Distribution) -> constraints.Constraint:
            return jax.tree.map(lambda bound: jnp.broadcast_to(bound, d.shape()), d.support)

        support = jax.tree.map(lambda bound: bound.reshape(self.shape()), self._map(aligned))
        return constraints.independent(support, self.event_dim - support.event_dim)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        keys = split_key(key, math.prod(self.batch_shape))
        draws = self._map(lambda d, k: d.sample(k, sample_shape), keys)
        return jnp.moveaxis(draws, 0, len(sample_shape)).reshape(self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        lead = jnp.shape(value)[: jnp.ndim(value) - len(self.shape())]
        flat = jnp.reshape(value, (-1, math.prod(self.batch_shape), *self.event_shape))
        log_prob = jax.vmap(lambda v: self._map(lambda d, x: d.log_prob(x).sum(), v))(flat)
        return log_prob.reshape(lead + self.batch_shape)


class _NextSite(Exception):
    """Carries the first site of a base function that has no value yet."""


class _Replay(Messenger):
    """Gives a base function's sites their known ``values``, and stops at the first with none."""

    def __init__(self, name: str, values: dict[str, Array], plated: bool) -> None:
        self.name, self.values, self.plated = name, values, plated
        super().__init__()

    def process_message(self, msg: Message) -> None:
        msg["stop"] = msg["type"] not in ("param", "inspect")
        if msg["type"] not in ("sample", "param", "plate", "deterministic", "inspect"):
            raise ValueError(
                f"The base of measure {self.name!r} sends a {msg['type']!r} message, which it "
                "cannot do for each atom. Move that statement to the model's body."
            )
        if msg["type"] != "sample":
            return
        site = f"Site {msg['name']!r} in the base of measure {self.name!r}"
        if msg["is_observed"]:
            raise ValueError(f"{site} is observed or a factor. Move it to the model's body.")
        if msg["value"] is not None:  # a handler has substituted it
            return
        if msg["scale"] is not None and not is_identically_one(msg["scale"]):
            raise ValueError(
                f"{site} is scaled, so the base is not a distribution. Remove the scale or the "
                "subsampling, and write the prior that you want."
            )
        if self.plated and msg["fn"].batch_shape and not msg["cond_indep_stack"]:
            raise ValueError(
                f"{site} has batch shape {msg['fn'].batch_shape}, which is ambiguous in a plate. "
                "Use .to_event() for vector atoms, or a dict of distributions for a base for "
                "each group."
            )
        if msg["name"] not in self.values:
            raise _NextSite(msg["name"], msg["fn"].expand_by(msg["kwargs"]["sample_shape"]))
        msg["value"] = self.values[msg["name"]]


def _map_function(name: str, fn: Callable[[], PyTree], sample_pool: Sample, shape: Shape) -> PyTree:
    """Run ``fn`` under ``vmap`` up to each site in turn, and sample that site for all the atoms."""
    values: dict[str, Array] = {}
    pending: list[str] = []

    def advance(values: dict[str, Array]) -> PyTree:
        try:
            with _Replay(name, values, plated=len(shape) > 1):
                return inputs.as_arrays(f"An atom of measure {name!r}", fn())
        except _NextSite as stop:
            pending.append(stop.args[0])
            return stop.args[1]

    while True:
        result = jax.vmap(advance, axis_size=math.prod(shape))(values)
        if not pending:
            break
        site = pending.pop()
        values[site] = jnp.reshape(
            sample_pool(f"raw_{site}", _Mapped(result, shape)), (-1, *result.shape())
        )
    fields = result.values() if isinstance(result, dict) else [result]
    if not values or not all(isinstance(field, Array | np.ndarray) for field in fields):
        raise ValueError(
            f"The base of measure {name!r} must draw one atom with numpyro.sample, and return it "
            "as an array or a dict of arrays."
        )
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), result)
