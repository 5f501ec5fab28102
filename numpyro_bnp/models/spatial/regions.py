"""Regions and their masses, from windows of time, balls in space or neighbours in a graph."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpyro.distributions import Distribution
from scipy import sparse

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import Input

# A random half-width is integrated over this many geometrically spaced bins. They reach up to
# windows that are this multiple of the span of the times, by when nearly all of a window's mass is
# on the run of all the times. Both bear on the accuracy of the masses.
_BINS, _FURTHEST = 512, 1e3
# Above this quantile, differences of a float32 CDF keep few digits, so bins use the density.
_UPPER_TAIL = 0.999
# A run whose overlap is a smaller share of the window owes it to rounding, and is dropped.
_LEAST_OVERLAP = 1e-9


class Regions(NamedTuple):
    """Regions and their masses: the first two arguments of ``SpatialNormalizedGammaProcess``.

    An *index* is a time or a place, and a *region* is a set of indices at which an atom lives.

    :param masses: the prior mass of each region, shaped ``(regions,)``.
    :param membership: whether each region holds each index, shaped ``(indices, regions)``.
    """

    masses: np.ndarray | Array  #: (regions,): the prior mass of each
    membership: np.ndarray  #: (indices, regions): whether the region holds the index


def _constant(name: str, value: Input) -> np.ndarray:
    if checks.is_traced(value):
        raise ValueError(f"{name} decides which regions exist, so it must be a constant.")
    return inputs.finite(name, np.asarray(inputs.as_array(name, value), float))


class _Runs:
    """Every run of consecutive distinct times, ordered by its first time and then its last."""

    def __init__(self, owner: str, times: Input) -> None:
        self.times = _constant(f"{owner}: times", times)
        if self.times.ndim != 1 or not self.times.size:
            raise ValueError(f"{owner}: times must be a vector, but has shape {self.times.shape}.")
        distinct = np.unique(self.times)
        gaps, (i, j) = np.r_[np.inf, np.diff(distinct), np.inf], np.triu_indices(len(distinct))
        self.first, self.last = distinct[i], distinct[j]
        self.spans, self.before, self.after = self.last - self.first, gaps[i], gaps[j + 1]

    def masses(self, length: float) -> np.ndarray:
        """Each run's mass, if every atom lives in a window of this length.

        That is the length of the interval of centres whose window holds the run but neither
        neighbouring time, divided by the window's length.
        """
        slack = length - self.spans
        overlap = np.minimum(slack, self.before) - np.maximum(slack - self.after, 0)
        return np.where(overlap > _LEAST_OVERLAP * length, overlap / length, 0.0)

    def membership(self, kept: np.ndarray | slice = slice(None)) -> np.ndarray:
        return (self.first[kept] <= self.times[:, None]) & (self.times[:, None] <= self.last[kept])


def windows(times: Input, half_width: Input) -> Regions:
    """Make the regions for atoms that each live during a window of time.

    Each atom lives within ``half_width`` of a uniformly distributed centre :cite:p:`rao2009`. A
    region is a run of consecutive times, and runs of no mass are left out.

    :param times: the time of each index, as constants shaped ``(indices,)``. They may be irregular,
        unsorted or repeated.
    :param half_width: half the length of a window, in the units of ``times``. It is a positive
        constant, or a vector of equally likely ones.
    :return: the :class:`Regions`, with ``masses`` shaped ``(regions,)`` and ``membership`` shaped
        ``(indices, regions)``.
    """
    runs, name = _Runs("windows", times), "windows: half_width"
    widths = inputs.positive(name, _constant(name, half_width)).ravel()
    masses = np.mean([runs.masses(2 * width) for width in widths], 0)
    return Regions(masses[masses > 0], runs.membership(masses > 0))


def lifetimes(times: Input, half_width: Distribution) -> Regions:
    """Make the regions for atoms that each live during a window of random length.

    This is :func:`windows` with a distribution of half-widths, whose parameters may be latent
    sites. Every run of consecutive times is a region, so ``T`` distinct times give
    ``T (T + 1) / 2`` regions.

    :param times: the time of each index, as constants shaped ``(indices,)``. They may be irregular,
        unsorted or repeated.
    :param half_width: the distribution of the half-width of an atom that is alive at a given time.
        It is a NumPyro distribution of one non-negative scalar, with ``cdf`` and ``log_prob``.
    :return: the :class:`Regions`, with ``masses`` shaped ``(regions,)`` and ``membership`` shaped
        ``(indices, regions)``.

    **Example**

    >>> import numpyro.distributions as dist
    >>> import numpyro_bnp as bnp
    >>> masses, membership = bnp.regions.lifetimes([0.0, 1.0, 2.0], dist.Exponential(0.5))
    >>> membership.astype(int).tolist()  # three times, and six runs of them
    [[1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 0], [0, 0, 1, 0, 1, 1]]
    >>> round(float(masses @ membership[0]), 3)  # the total mass at the first time
    1.0
    """
    runs = _Runs("lifetimes", times)
    if not isinstance(half_width, Distribution) or half_width.shape():
        raise ValueError(
            "lifetimes: half_width must be a scalar distribution, such as dist.Exponential(0.5). "
            "For a constant, use regions.windows."
        )
    lowest = getattr(half_width.support, "lower_bound", -np.inf)
    checks.require("lifetimes: the least half_width", lowest, lambda x: x >= 0, "zero or more")
    if len(runs.spans) == 1:
        return Regions(np.ones(1), runs.membership())
    knots = runs.spans[runs.spans > 0]  # between these lengths every mass is smooth
    grid = np.geomspace(knots.min(), _FURTHEST * knots.max(), _BINS)
    edges = np.unique(np.r_[knots, grid].astype(np.float32)).astype(float) / 2
    middles = np.sqrt(edges[1:] * edges[:-1])
    cdf = jnp.clip(half_width.cdf(edges), 0.0, 1.0)
    inside = half_width.support(middles)
    points = jnp.where(inside, middles, half_width.support.feasible_like(middles))
    tail = jnp.where(inside, jnp.exp(half_width.log_prob(points)) * np.diff(edges), 0.0)
    bins = jnp.where(cdf[:-1] > _UPPER_TAIL, tail, jnp.maximum(jnp.diff(cdf), 0.0))
    probs = jnp.concatenate([cdf[:1], bins, 1 - cdf[-1:]])
    masses_by_bin = np.array([runs.masses(2 * x) for x in (edges[0] / 2, *middles, 2 * edges[-1])])
    return Regions(matmul(probs / probs.sum(), masses_by_bin), runs.membership())


def _tally(size: int, index_sets: Iterable[Collection[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Make a region of each distinct set of indices. Return their counts and their membership."""
    tally = Counter(tuple(indices) for indices in index_sets if len(indices))
    membership = np.zeros((size, len(tally)), bool)
    for region, indices in enumerate(tally):
        membership[list(indices), region] = True
    return np.array(list(tally.values()), float), membership


def balls(points: Input, radius: Input, resolution: int = 16) -> Regions:
    """Make the regions for atoms that each live in a ball, in the plane or in space.

    Each atom lives within ``radius`` of a uniformly distributed centre.

    :param points: the coordinates of each index, as constants shaped ``(indices, dimensions)``,
        with at most 3 dimensions.
    :param radius: the radius of a ball, a positive constant in the units of ``points``.
    :param resolution: the centres lie on a lattice with this many steps to the radius. A larger
        value gives more accurate masses.
    :return: the :class:`Regions`, with ``masses`` shaped ``(regions,)`` and ``membership`` shaped
        ``(indices, regions)``.
    """
    points, radius = _constant("balls: points", points), _constant("balls: radius", radius)
    if points.ndim != 2 or not 0 < points.shape[1] <= 3 or not len(points) or radius.ndim:
        raise ValueError(
            "balls needs a scalar radius, and points shaped (indices, dimensions) with up to 3 "
            f"dimensions, but their shapes are {radius.shape} and {points.shape}."
        )
    steps, dim = checks.size("balls: resolution", resolution), points.shape[1]
    points = points * (steps / inputs.positive("balls: radius", radius))
    offsets = np.indices((2 * steps + 2,) * dim).reshape(dim, -1).T - steps
    lattice = np.unique((np.floor(points)[:, None] + offsets).reshape(-1, dim), axis=0)
    near = scipy.spatial.KDTree(points).query_ball_point(lattice, steps, return_sorted=True)
    counts, membership = _tally(len(points), near)
    return Regions(counts / (membership @ counts).mean(), membership)


def graph(adjacency: Input, hops: int = 1) -> Regions:
    """Make the regions for atoms that each live in a neighbourhood of a graph.

    The indices are the nodes, and each atom lives within ``hops`` edges of some node. Such a ball
    has the mass 1 / its size. So the nodes' masses are 1 on average, and are smaller at nodes whose
    balls are smaller than those of their neighbours.

    :param adjacency: a dense or sparse matrix shaped ``(indices, indices)`` that is not zero where
        nodes are joined. The direction of an edge is ignored.
    :param hops: the radius of a ball, in edges. By default a ball is a node and its neighbours.
    :return: the :class:`Regions`, with ``masses`` shaped ``(regions,)`` and ``membership`` shaped
        ``(indices, regions)``.
    """
    matrix = _constant("graph: adjacency", adjacency)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"graph: adjacency must be a square matrix, but has shape {matrix.shape}.")
    limit = checks.size("graph: hops", hops, least=0)
    distances = sparse.csgraph.dijkstra(matrix != 0, directed=False, unweighted=True, limit=limit)
    counts, membership = _tally(len(matrix), map(np.flatnonzero, np.isfinite(distances)))
    return Regions(counts / membership.sum(0), membership)
