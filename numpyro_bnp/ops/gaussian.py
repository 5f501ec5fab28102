"""Gaussian rows with missing features.

Given the features that are present, the missing ones have the block of the precision matrix that
belongs to them as their own precision. So only that block is factorised, and rows that lack the
same features share it. In shapes, K counts atoms, D features, and M the most that any row lacks.
"""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.linalg import inverse_tril, log_det, matmul, matvec
from numpyro_bnp.ops.special import LOG_2PI


class Conditional(NamedTuple):
    """For each atom and row, the law of the missing features given the others."""

    log_prob: Annotated[Array, "K rows"]  #: the marginal log density of those that are present
    mean: Annotated[Array, "K D rows"]  #: the row, with conditional means in its gaps
    #: Its product with its transpose is the conditional covariance, zero for present features.
    factor: Annotated[Array, "K D M rows"]


def log_peak(whiten: Array) -> Array:
    """The log density at the mean of the normal with precision ``whiten.T @ whiten``."""
    return log_det(whiten) - whiten.shape[-1] * LOG_2PI / 2


def _factorise(precision: Array, places: Annotated[Array, "rows M"]) -> tuple[Array, Array]:
    """The inverse Cholesky factor of each block, shaped (M, M, K, rows), and its log determinant.

    The blocks are small and many, so all are eliminated side by side, in place of a call to LAPACK
    for each.
    """
    size, real = places.shape[1], places.T >= 0
    eye, index = jnp.eye(size)[..., None, None], jnp.arange(size)[:, None, None]
    block = jnp.moveaxis(precision[:, places.T[:, None], places.T], 0, 2)
    block = jnp.where((real[:, None] & real)[:, :, None], block, eye)
    least = jnp.finfo(block.dtype).eps * jnp.diagonal(block).transpose(2, 0, 1)

    def eliminate(both: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        root = lax.rsqrt(jnp.maximum(both[j, j], least[j]))
        row = both[j] * root
        return both - jnp.where(index > j, row[:size], 0.0)[:, None] * row, (row[size:], root)

    both = jnp.concatenate([block, jnp.broadcast_to(eye, block.shape)], 1)
    inverse, roots = lax.scan(eliminate, both, jnp.arange(size))[1]
    return inverse, jnp.log(roots).sum(0)


def condition(whiten: Array, loc: Array, x: Annotated[Array, "rows D"], gaps: Gaps) -> Conditional:
    """Condition normals with precisions ``whiten.T @ whiten`` on the features that are present.

    ``whiten`` is triangular and shaped (K, D, D), and ``loc`` is shaped (K, D). Each gap is first
    filled with ``loc``. One Newton step then takes it to its conditional mean, since the log
    density is quadratic.
    """
    precision, (places, pattern) = matmul(whiten.mT, whiten), gaps.distinct()
    inverse, log_spread = (part[..., pattern] for part in _factorise(precision, places))
    chosen = gaps.places.T[:, None] == jnp.arange(x.shape[1])[:, None]  # (M, D, rows)
    missing = chosen.any(0)
    residual = jnp.where(missing, 0.0, x.T - loc[..., None])
    gradient = (chosen[:, None] * matmul(whiten.mT, matmul(whiten, residual))).sum(2)
    shift = (inverse * (inverse * gradient).sum(1, keepdims=True)).sum(0)
    residual -= (shift[:, :, None] * chosen[:, None]).sum(0)
    squares = jnp.square(matmul(whiten, residual)).sum(1)
    log_prob = log_peak(whiten)[:, None] + log_spread + (missing.sum(0) * LOG_2PI - squares) / 2
    factor = (inverse[:, :, :, None] * chosen[:, None]).sum(1).transpose(1, 2, 0, 3)
    return Conditional(log_prob, jnp.where(missing, loc[..., None] + residual, x.T), factor)


def draw_missing(noise: Array, loc: Array, scale_tril: Array, x: Array, gaps: Gaps) -> Array:
    """One row with its gaps drawn under one normal, from a row of standard ``noise``."""
    _, mean, factor = condition(inverse_tril(scale_tril)[None], loc[None], x[None], gaps)
    return mean[0, :, 0] + matvec(factor[0, ..., 0], noise[: factor.shape[2]])
