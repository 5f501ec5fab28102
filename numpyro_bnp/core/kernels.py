"""Scoring rows under any kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from numpyro_bnp.core import censoring
from numpyro_bnp.core.product import Product
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks
from numpyro_bnp.ops import gaussian, linalg
from numpyro_bnp.ops.gaps import Gaps, fold_by_gaps
from numpyro_bnp.ops.squares import whitened_squares
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import AtomsByRows, Message, PyTree, Scalar, Shape

Kernel = Callable[..., dist.Distribution]

_INTEGERS = constraints.integer_greater_than(-(2**31))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OfOneAtom:
    """A user's function of one atom, and perhaps one row of covariates, with their shapes.

    Knowing the shapes, an engine can trace the function once when it binds the model.
    """

    function: Callable[..., Any]
    _shapes: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})
    _tree: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], atom: PyTree, covariates: PyTree = None) -> Self:
        """``atom`` and ``covariates`` are pytrees of ``ShapeDtypeStruct``."""
        shapes, tree = jax.tree.flatten((atom,) if covariates is None else (atom, covariates))
        return cls(function, tuple(shapes), tree)

    @property
    def arguments(self) -> tuple[PyTree, ...]:
        return jax.tree.unflatten(self._tree, self._shapes)

    def with_function(self, function: Callable[..., Any]) -> Self:
        return replace(self, function=function)

    def __call__(self, *args: PyTree) -> Any:
        return self.function(*args)


class Signature(NamedTuple):
    """What a kernel's distributions have in common."""

    event_shape: Shape
    support: constraints.Constraint
    has_params: bool


class _NoSites(Messenger):
    """Refuses the statements that a kernel cannot make, and notes whether it has params."""

    has_params = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            msg["stop"] = self.has_params = True
        elif msg["type"] in ("sample", "deterministic", "mutable", "measure"):
            raise ValueError(
                f"kernel makes the site {msg['name']!r}. Move it to the model's body, or into the "
                "base if each atom has its own."
            )


class _ParamNames(Messenger):
    """Keeps the messages of params under the kernel's own names, before any scope's prefix."""

    def __init__(self) -> None:
        self.messages: dict[str, Message] = {}
        super().__init__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            self.messages[msg["name"]] = msg


def _call_with(kernel: Kernel, params: dict[str, PyTree], *args: PyTree) -> dist.Distribution:
    with compat.blocked(), handlers.substitute(data=params):
        return kernel(*args)


def with_params(kernel: Kernel, atom: PyTree, covariates: PyTree) -> Kernel:
    """Declare a kernel's params in the model now, and return a kernel that keeps their values.

    A kernel is called again when the site is scored, by which time no handler would answer it.
    """
    names = _ParamNames()
    with compat.HANDLERS_LOCK, names:
        component(kernel, *jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), (atom, covariates)))
    params = {name: msg["value"] for name, msg in names.messages.items()}
    return jax.tree_util.Partial(_call_with, kernel, params)


def fixed_support(law: dist.Distribution) -> constraints.Constraint:
    """The support, or a wider one if it depends on traced parameters."""
    if not checks.is_traced(law.support):
        return law.support
    support = _INTEGERS if law.support.is_discrete else constraints.real
    return constraints.independent(support, law.event_dim) if law.event_dim else support


def signature(kernel: Kernel, atom: PyTree, covariates: PyTree) -> Signature:
    """Try the kernel on the shapes of one atom and one row of covariates."""
    found, sites = [], _NoSites()

    def probe(atom: PyTree, covariates: PyTree) -> None:
        with compat.HANDLERS_LOCK, handlers.seed(rng_seed=0), sites:
            d = component(kernel, atom, covariates)
        if not isinstance(d, dist.Distribution):
            raise ValueError(f"kernel must return a NumPyro distribution, not {type(d).__name__}.")
        if d.batch_shape:
            raise ValueError(
                f"kernel must describe one observation, but has batch shape {d.batch_shape}. Use "
                ".to_event(1) for a vector of features, and covariates= for what varies by row."
            )
        found.append(Signature(tuple(d.event_shape), fixed_support(d), sites.has_params))

    jax.eval_shape(probe, atom, covariates)
    return found[0]


def has_cdf(kernel: Kernel, atom: PyTree, covariates: PyTree) -> bool:
    """Whether each feature has a CDF of its own. The arguments are as for :func:`signature`."""

    def probe(atom: PyTree, covariates: PyTree) -> None:
        law = censoring.by_feature(component(kernel, atom, covariates))
        if law.event_shape:
            raise NotImplementedError
        censoring.log_tails(law, jnp.ones(law.batch_shape))

    try:
        jax.eval_shape(probe, atom, covariates)
    except NotImplementedError:
        return False
    return True


def component(kernel: Kernel, atom: PyTree, covariates: PyTree) -> dist.Distribution:
    return kernel(atom) if covariates is None else kernel(atom, covariates)


def safe_log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """The log density: ``-inf`` outside the support, with finite gradients, validated or not."""
    support = distribution.support
    inside = support(value)
    shaped = inside.reshape(inside.shape + (1,) * support.event_dim)
    stand_in = jax.lax.stop_gradient(support.feasible_like(value))
    value = jnp.where(shaped, value, stand_in).astype(int if support.is_discrete else float)
    return jnp.where(inside, distribution.log_prob(value), -jnp.inf)


def _marginal_log_prob(distribution: dist.Distribution, value: Array, missing: Array) -> Array:
    """The log density of the features that are present."""
    if isinstance(distribution, Product):
        factors = distribution.items()
        parts = (
            _marginal_log_prob(d, block.take(value), block.take(missing)) for block, d in factors
        )
        return sum(parts, jnp.zeros(()))
    if type(distribution) is dist.MultivariateNormal:
        whiten = linalg.inverse_tril(distribution.scale_tril)
        loc, gaps = distribution.loc[None], Gaps.of(jnp.asarray(missing)[None])
        return gaussian.condition(whiten[None], loc, value[None], gaps).log_prob[0, 0]
    distribution = censoring.by_feature(distribution)
    if distribution.event_shape:
        raise ValueError(
            f"missing= cannot marginalise single features of a {type(distribution).__name__} "
            "kernel. Mark whole rows, with one flag a row, or use a MultivariateNormal kernel or "
            "independent features (.to_event(1))."
        )
    return jnp.where(missing, 0.0, safe_log_prob(distribution, value)).sum()


def score(kernel: Kernel, atom: PyTree, row: Rows) -> Scalar:
    """The log density of one row under one atom."""
    distribution = component(kernel, atom, row.covariates)
    if row.bounds is not None:
        parts = censoring.log_prob_between(censoring.by_feature(distribution), *row.bounds)
        return (parts if row.missing is None else jnp.where(row.missing, 0.0, parts)).sum()
    if row.missing is None:
        return safe_log_prob(distribution, row.value)
    return _marginal_log_prob(distribution, row.value, row.missing)


def normal_log_likelihoods(whiten: Array, loc: Array, rows: Rows) -> AtomsByRows:
    """Normal log densities. Each atom's precision matrix is ``whiten.T @ whiten``."""
    x = rows.features if rows.missing is None else jnp.where(rows.missing, 0.0, rows.features)
    whole = gaussian.log_peak(whiten)[:, None] - 0.5 * whitened_squares(whiten, loc, x)
    if rows.missing is None:
        return whole

    def mend(scores: AtomsByRows, x: Array, gaps: Gaps, numbers: Array) -> AtomsByRows:
        found = gaussian.condition(whiten, loc, x, gaps).log_prob
        return scores.at[:, numbers].set(found, mode="drop")

    return fold_by_gaps(mend, whole, rows.features, rows.surveyed_gaps)


def log_likelihood(kernel: Kernel, atoms: PyTree, rows: Rows) -> AtomsByRows:
    """The log density of every row under every atom, shaped (K, rows)."""

    def parameters(atom: PyTree) -> tuple[Array, Array] | None:
        d = kernel(atom)
        return (d.scale_tril, d.loc) if type(d) is dist.MultivariateNormal else None

    if rows.missing is not None and rows.covariates is None:
        if normal := jax.vmap(parameters)(atoms):
            return normal_log_likelihoods(linalg.inverse_tril(normal[0]), normal[1], rows)
    return jax.vmap(lambda atom: jax.vmap(lambda row: score(kernel, atom, row))(rows))(atoms)
