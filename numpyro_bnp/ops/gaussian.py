"""Gaussian rows with missing features.

Given the features that are present, the missing ones have the block of the precision matrix that
belongs to them as their own precision. So only that block is factorised, and rows that lack the
same features share it. In shapes, K counts atoms, D features, and M the most that any row lacks.
"""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.linalg import MAX_UNROLLED, einsum, inverse_tril, log_det, matmul, matvec
from numpyro_bnp.ops.special import LOG_2PI
from numpyro_bnp.ops.squares import fused_squares, unrolled_products
from numpyro_bnp.runtime import policy

# An accelerator works out a matrix for each atom and each pattern of gaps, if those of one atom
# have at most this many entries in all. They are then small beside a chunk. Speed only.
_MOST_TABULATED = 2**14


class Conditional(NamedTuple):
    """For each atom and row, the law of the missing features given the others."""

    log_prob: Annotated[Array, "K rows"]  #: the marginal log density of those that are present
    mean: Annotated[Array, "K D rows"]  #: the row, with conditional means in its gaps
    #: Its product with its transpose is the conditional covariance, zero for present features.
    factor: Annotated[Array, "K D M rows"]
    #: If given, the last axis of ``factor`` is that of the patterns, and this is each row's.
    pattern: Annotated[Array, "rows"] | None = None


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


def _tabulates(gaps: Gaps, dim: int) -> bool:
    few = 0 < gaps.num_patterns * dim * dim <= _MOST_TABULATED and dim <= MAX_UNROLLED
    return few and not policy.current().loops_over_blocks


def conditioning_width(size: int, dim: int, gaps: Gaps | None, moments: bool) -> int:
    """The numbers that :func:`condition` holds for each row on an accelerator.

    :param moments: whether the caller also sums the means and factors, and not only ``log_prob``.
    """
    if gaps is not None and _tabulates(gaps, dim):
        return size * (2 + 3 * dim) + gaps.num_patterns if moments else 2 * size
    most = dim if gaps is None else gaps.places.shape[1]
    return size * (4 * dim + 5 * most * most + (2 * dim * most if moments else 0))


def _chosen(places: Annotated[Array, "rows M"], dim: int) -> Annotated[Array, "M D rows"]:
    return places.T[:, None] == jnp.arange(dim)[:, None]


def _spread_out(inverse: Array, chosen: Array) -> Annotated[Array, "K D M rows"]:
    """Put the inverse factor of each block in the places of its features."""
    return (inverse[:, :, :, None] * chosen[:, None]).sum(1).transpose(1, 2, 0, 3)


def _condition_by_pattern(
    whiten: Array, loc: Array, x: Array, places: Array, pattern: Array
) -> Conditional:
    """Filling a row's gaps is a linear map, which is worked out once for each atom and pattern."""
    dim, precision = x.shape[1], matmul(whiten.mT, whiten)
    (inverse, log_spread), chosen = _factorise(precision, places), _chosen(places, dim)
    factor, missing = _spread_out(inverse, chosen), chosen.any(0)
    slopes = einsum("kimp,kjmp,kjl->kilp", factor, factor, precision)
    fill = jnp.where(missing, 0.0, jnp.eye(dim)[..., None] - slopes)
    peaks = log_peak(whiten)[:, None] + log_spread + missing.sum(0) * LOG_2PI / 2
    lacks = missing[:, pattern]
    x = jnp.where(lacks.T, 0.0, x)
    squares = fused_squares(einsum("kij,kjlp->kilp", whiten, fill), loc, x, pattern)
    mean = jnp.where(lacks, loc[..., None] + unrolled_products(fill, loc, x, pattern), x.T)
    return Conditional(peaks[:, pattern] - squares / 2, mean, factor, pattern)


def condition(whiten: Array, loc: Array, x: Annotated[Array, "rows D"], gaps: Gaps) -> Conditional:
    """Condition normals with precisions ``whiten.T @ whiten`` on the features that are present.

    ``whiten`` is triangular and shaped (K, D, D), and ``loc`` is shaped (K, D). Each gap is first
    filled with ``loc``. One Newton step then takes it to its conditional mean, since the log
    density is quadratic.
    """
    places, pattern = gaps.distinct()
    if not isinstance(pattern, slice) and _tabulates(gaps, x.shape[1]):
        return _condition_by_pattern(whiten, loc, x, places, pattern)
    precision = matmul(whiten.mT, whiten)
    inverse, log_spread = (part[..., pattern] for part in _factorise(precision, places))
    chosen = _chosen(gaps.places, x.shape[1])
    missing = chosen.any(0)
    residual = jnp.where(missing, 0.0, x.T - loc[..., None])
    gradient = (chosen[:, None] * matmul(whiten.mT, matmul(whiten, residual))).sum(2)
    shift = (inverse * (inverse * gradient).sum(1, keepdims=True)).sum(0)
    residual -= (shift[:, :, None] * chosen[:, None]).sum(0)
    squares = jnp.square(matmul(whiten, residual)).sum(1)
    log_prob = log_peak(whiten)[:, None] + log_spread + (missing.sum(0) * LOG_2PI - squares) / 2
    mean = jnp.where(missing, loc[..., None] + residual, x.T)
    return Conditional(log_prob, mean, _spread_out(inverse, chosen))


def draw_missing(noise: Array, loc: Array, scale_tril: Array, x: Array, gaps: Gaps) -> Array:
    """One row with its gaps drawn under one normal, from a row of standard ``noise``."""
    _, mean, factor, _ = condition(inverse_tril(scale_tril)[None], loc[None], x[None], gaps)
    return mean[0, :, 0] + matvec(factor[0, ..., 0], noise[: factor.shape[2]])
