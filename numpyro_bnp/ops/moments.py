"""Weighted moments of the rows in each cluster.

They are held about each cluster's own mean. Sums of squares about any other point would lose the
spread of a tight cluster to rounding in float32. In shapes, K counts atoms and D features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.linalg import MAX_UNROLLED, diagonal, einsum, matmul, monomials, outer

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
    return lax.cond(safe.all(), lambda: quick, lambda: _centred_diagonal(x, weights, seen))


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


def moments_by_label(x: Array, seen: Array, labels: Array, size: int) -> Moments:
    """:func:`diagonal_moments`, if each row is in one of ``size`` clusters, or has the label -1."""

    def sums(*columns: Array) -> list[Array]:
        return jnp.split(jax.ops.segment_sum(jnp.concatenate(columns, 1), labels, size), 2, 1)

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


def full_moments(x: Array, weights: Array, negligible: Array, all_real: bool = False) -> Moments:
    """Moments of ``x`` (rows, D), for each cluster's ``weights`` (K, rows).

    One matrix product with the rows' monomials is fastest. Where it would cancel too many digits of
    ``scatter + negligible``, the rows are centred on each cluster's mean instead.

    :param negligible: by feature, the prior's scatter. Errors far below it do not matter.
    :param all_real: whether every row counts, and none is padding. The centre is then their plain
        mean, as in ``whitened_squares``, so that the compiler forms the monomials once for both.
    """
    dim = x.shape[1]
    few = len(weights) <= _FEW_CLUSTERS or dim > max(len(weights), MAX_UNROLLED)
    if few or weights.size * dim * dim < _FEW_OPERATIONS:
        return paired_moments(x.T, weights)
    centre = lax.stop_gradient(x.mean(0)) if all_real else _centre(x, weights)
    i, j = np.indices((dim + 1, dim + 1))
    row, column = np.maximum(i, j), np.minimum(i, j)
    raw = matmul(weights, monomials(x - centre).T)[:, row * (row + 1) // 2 + column]
    quick = _recentre(centre, raw[:, 0, :1], raw[:, 0, 1:], raw[:, 1:, 1:])
    safe = diagonal(raw)[:, 1:] <= _MAX_CANCELLATION * (diagonal(quick.scatter) + negligible)
    return lax.cond(safe.all(), lambda: quick, lambda: paired_moments(x.T, weights))
