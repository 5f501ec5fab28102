"""Scoring rows under any kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_bnp.core import censoring
from numpyro_bnp.core.product import Product
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks
from numpyro_bnp.ops import gaussian, linalg
from numpyro_bnp.ops.gaps import Gaps, fold_by_gaps
from numpyro_bnp.ops.squares import whitened_squares
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import AtomsByRows, PyTree, Scalar

Kernel = Callable[..., dist.Distribution]

_INTEGERS = constraints.integer_greater_than(-(2**31))


def fixed_support(law: dist.Distribution) -> constraints.Constraint:
    """The support, or a wider one if it depends on traced parameters."""
    if not checks.is_traced(law.support):
        return law.support
    support = _INTEGERS if law.support.is_discrete else constraints.real
    return constraints.independent(support, law.event_dim) if law.event_dim else support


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
    if rows.missing is not None and not policy.current().loops_over_blocks:
        return gaussian.condition(whiten, loc, rows.features, rows.surveyed_gaps).log_prob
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
