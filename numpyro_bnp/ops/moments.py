"""Weighted moments of the rows in each cluster.

They are held about each cluster's own mean. Sums of squares about any other point would lose the
spread of a tight cluster to rounding in float32. In shapes, K counts atoms and D features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.indexing import any_in_batch, slowly_if
from numpyro_bnp.ops.linalg import (
    MAX_UNROLLED,
    diagonal,
    einsum,
    matmul,
    monomials,
    num_monomials,
    outer,
)
from numpyro_bnp.runtime import policy

# Sums of squares about the centre of all the rows are quicker. They are used only while they exceed
# the sums about each cluster's mean by at most this factor, which loses 8 of float32's 24 bits.
_MAX_CANCELLATION = 256.0
# With so few operations or clusters, centring the rows on each cluster is cheap, so it is always
# done. These bear only on speed.
_FEW_OPERATIONS, _FEW_CLUSTERS = 2**17, 4
# A size below the smallest float to this power counts as zero, so that its square, which a
# derivative divides by, cannot underflow.
_LEAST_SIZE_POWER = 0.4


class Moments(NamedTuple):
    """Each cluster's total weight, mean, and sum of squared deviations from that mean.

    Shapes are (K, D) throughout, or (K, 1), (K, D) and (K, D, D) with a full scatter matrix.
    """

    size: Array
    mean: Array
    scatter: Array

    def merge(self, other: "Moments") -> "Moments":
        size = self.size + other.size
        share = _ratio(other.size, size)
        gap = other.mean - self.mean
        # A step from the heavier side's mean is the shorter one, and so rounds less.
        mean = jnp.where(
            share < 0.5, self.mean + share * gap, other.mean - _ratio(self.size, size) * gap
        )
        weighted = self.size * share * gap
        between = outer(weighted, gap) if self.scatter.ndim > gap.ndim else weighted * gap
        return Moments(size, mean, self.scatter + other.scatter + between)

    def rescale(self, factor: Array) -> "Moments":
        return Moments(self.size * factor, self.mean, self.scatter * factor)


def _ratio(a: Array, size: Array) -> Array:
    """``a / size`` for an ``a`` that is zero when ``size`` is, with finite derivatives."""
    least = jnp.finfo(jnp.result_type(size, float)).tiny ** _LEAST_SIZE_POWER
    return a / jnp.where(size > least, size, 1.0)


def _centre(x: Array, weights: Array) -> Array:
    """The mean of the rows that count for any cluster."""
    total = weights.sum(0)
    return lax.stop_gradient(_ratio(matmul(total, x), total.sum()))


def diagonal_moments(x: Array, weights: Array, seen: Array, negligible: Array) -> Moments:
    """Moments of each feature of ``x`` (rows, D), for each cluster's ``weights`` (K, rows).

    ``seen`` is shaped as ``x``, with ones where a feature is present and zeros where it is missing.
    ``negligible`` is as for :func:`full_moments`.
    """
    if len(weights) <= _FEW_CLUSTERS or weights.size * x.shape[1] < _FEW_OPERATIONS:
        return _centred_diagonal(x, weights, seen)
    seen = seen * (weights.sum(0) > 0)[:, None]
    centre = lax.stop_gradient(_ratio((x * seen).sum(0), seen.sum(0)))
    gaps = (x - centre) * seen
    size, first, second = jnp.split(matmul(weights, jnp.c_[seen, gaps, gaps**2]), 3, 1)
    quick = _recentre_diagonal(centre, size, first, second)
    safe = second <= _MAX_CANCELLATION * (quick.scatter + negligible)
    return slowly_if(~safe.all(), lambda: _centred_diagonal(x, weights, seen), quick)


def _centred_diagonal(x: Array, weights: Array, seen: Array) -> Moments:
    size = matmul(weights, seen)
    rough = lax.stop_gradient(_ratio(matmul(weights, x * seen), size))
    gaps = x.T - rough[..., None]
    weighted = weights[:, None] * seen.T * gaps
    return _recentre_diagonal(rough, size, weighted.sum(-1), (weighted * gaps).sum(-1))


def paired_diagonal_moments(mean: Array, variance: Array, weights: Array) -> Moments:
    """:func:`diagonal_moments` of rows that are uncertain, and differently so in each cluster.

    Each argument is shaped (K, rows, D).
    """
    size = weights.sum(1)
    centre = _ratio((weights * mean).sum(1), size)
    return Moments(size, centre, (weights * (jnp.square(mean - centre[:, None]) + variance)).sum(1))


def sums_by_label(values: Array, labels: Array, size: int) -> Array:
    """Sum ``values`` (rows, columns) within each of ``size`` clusters. The label -1 is in none."""
    if policy.current().sums_by_scatter:
        return jax.ops.segment_sum(values, labels, size)
    return matmul((labels == jnp.arange(size)[:, None]).astype(values.dtype), values)


def moments_by_label(x: Array, seen: Array, labels: Array, size: int) -> Moments:
    """:func:`diagonal_moments`, if each row is in one of ``size`` clusters, or has the label -1."""

    def sums(*columns: Array) -> list[Array]:
        return jnp.split(sums_by_label(jnp.concatenate(columns, 1), labels, size), 2, 1)

    count, total = sums(seen, x * seen)
    rough = lax.stop_gradient(_ratio(total, count))
    gaps = (x - rough[labels]) * seen
    return _recentre_diagonal(rough, count, *sums(gaps, gaps**2))


def _recentre(centre: Array, size: Array, first: Array, second: Array) -> Moments:
    """Moments from the weighted ``first`` and ``second`` powers of deviations from ``centre``."""
    shift = _ratio(first, size)
    return Moments(size, centre + shift, second - outer(first, shift))


def _recentre_diagonal(centre: Array, size: Array, first: Array, second: Array) -> Moments:
    """:func:`_recentre` for each feature alone."""
    shift = _ratio(first, size)
    return Moments(size, centre + shift, jnp.maximum(second - first * shift, 0))


def paired_moments(x: Array, weights: Array) -> Moments:
    """Full moments for ``weights`` (K, rows), by centring the rows on each cluster's mean.

    ``x`` is shaped (D, rows), or (K, D, rows) if each cluster has its own values of the rows.
    """
    size = weights.sum(1, keepdims=True)
    centre = lax.stop_gradient(_ratio((weights[:, None] * x).sum(-1), size))
    gaps = x - centre[..., None]
    weighted = weights[:, None] * gaps
    return _recentre(centre, size, weighted.sum(-1), einsum("kin,kjn->kij", weighted, gaps))


def _always_centres(size: int, dim: int) -> bool:
    """Whether centring the rows on each of ``size`` clusters is cheaper than their monomials."""
    return size <= _FEW_CLUSTERS or dim > max(size, MAX_UNROLLED)


def moments_width(size: int, dim: int) -> int:
    """The numbers that full moments hold for each row, with the weights."""
    return size + (2 * size * dim if _always_centres(size, dim) else num_monomials(dim))


def _as_matrices(sums: Array, dim: int) -> Array:
    """From sums of :func:`monomials` to those of ``outer([1, *x], [1, *x])``."""
    i, j = np.indices((dim + 1, dim + 1))
    row, column = np.maximum(i, j), np.minimum(i, j)
    return sums[:, row * (row + 1) // 2 + column]


def _from_matrices(centre: Array, raw: Array) -> Moments:
    return _recentre(centre, raw[:, 0, :1], raw[:, 0, 1:], raw[:, 1:, 1:])


def full_moments_by_label(x: Array, labels: Array, size: int) -> Moments:
    """:func:`full_moments`, if each row is in one of ``size`` clusters, or has the label -1.

    Each row is centred on its own cluster, so nothing cancels and there is no second way to take.
    """
    dim = x.shape[1]
    if _always_centres(size, dim):
        return paired_moments(x.T, (labels == jnp.arange(size)[:, None]).astype(x.dtype))
    totals = sums_by_label(jnp.c_[jnp.ones_like(x[:, :1]), x], labels, size)
    rough = lax.stop_gradient(_ratio(totals[:, 1:], totals[:, :1]))
    sums = sums_by_label(monomials(x - rough[labels]).T, labels, size)
    return _from_matrices(rough, _as_matrices(sums, dim))


def full_moments(x: Array, weights: Array, negligible: Array, all_real: bool = False) -> Moments:
    """Moments of ``x`` (rows, D), for each cluster's ``weights`` (K, rows).

    One matrix product with the rows' monomials is fastest. Where it would cancel too many digits of
    ``scatter + negligible``, the rows are centred on each cluster's mean instead.

    :param negligible: by feature, the prior's scatter. Errors far below it do not matter.
    :param all_real: whether every row counts, and none is padding. The centre is then their plain
        mean, as in ``whitened_squares``, so that the compiler forms the monomials once for both.
    """
    dim = x.shape[1]
    if _always_centres(len(weights), dim) or weights.size * dim * dim < _FEW_OPERATIONS:
        return paired_moments(x.T, weights)
    centre = lax.stop_gradient(x.mean(0)) if all_real else _centre(x, weights)
    raw = _as_matrices(matmul(weights, monomials(x - centre).T), dim)
    quick = _from_matrices(centre, raw)
    safe = diagonal(raw)[:, 1:] <= _MAX_CANCELLATION * (diagonal(quick.scatter) + negligible)
    if not policy.current().loops_over_blocks:
        return _mended(x, weights, centre, raw, ~safe.all(1))
    return slowly_if(~safe.all(), lambda: paired_moments(x.T, weights), quick)


@jax.custom_jvp
def _mended(x: Array, weights: Array, centre: Array, raw: Array, spoilt: Array) -> Moments:
    """The moments of the sums ``raw`` about ``centre``, but made afresh for ``spoilt`` clusters.

    These are usually few. They go in blocks whose centred rows take no more room than did
    the monomials, or the weights.
    """
    size, dim = len(weights), x.shape[1]
    length = min(max(max(num_monomials(dim), size) // (dim + 1) // 2, 1), size)
    means, columns = _from_matrices(centre, raw).mean, jnp.c_[jnp.ones_like(x[:, :1]), x].T
    centres = jnp.where(spoilt[:, None], means, centre)

    def mend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        raw, left = carry
        wanted, block = lax.top_k(left, length)
        gaps = columns - jnp.pad(centres[block], ((0, 0), (1, 0)))[..., None]
        sums = einsum("kin,kjn->kij", weights[block, None] * gaps, gaps)
        places = jnp.where(wanted > 0, block, size)
        return raw.at[places].set(sums, mode="drop"), left.at[block].set(0)

    start = raw, spoilt.astype(x.dtype)
    return _from_matrices(
        centres, lax.while_loop(lambda c: any_in_batch(c[1].any()), mend, start)[0]
    )


@_mended.defjvp
def _mended_slope(primals: tuple, tangents: tuple) -> tuple[Moments, Moments]:
    """A loop of unknown length has no gradient, so this centres the rows on every cluster."""

    def add(total: Moments, chunk: tuple[Array, Array], fresh: Array) -> Moments:
        return total.merge(paired_moments(chunk[0].T, chunk[1].T * fresh))

    def in_chunks(x: Array, weights: Array) -> Moments:
        blank = paired_moments(x[:0].T, weights[:, :0])
        return fold_rows(add, blank, (x, weights.T), 4 * len(weights) * x.shape[1])

    return jax.jvp(in_chunks, primals[:2], tangents[:2])
