"""Grids on which a density keeps all of its mass, however narrow its spikes or long its tails.

Each point of a grid stands for a *cell*, which reaches halfway to its neighbours. A density's value
at the point stands for the cell only if it is smooth at that scale. Rows simulated from the density
show where it is not, and how much mass the cell really holds.
"""

import functools
from collections.abc import Sequence

import numpy as np

# A grid reaches 15% of the data's range beyond them, so that a curve is seen to fall. It reaches
# up to one whole range further if that leaves out no more than 0.5% of the mass on that side.
_MARGIN, _TAIL = 0.15, 0.005
# Fewer than five steps between a column's quartiles cannot show the shape of its bulk. The steps
# there then shrink to a tenth of that distance, and grow by a tenth from one to the next.
_FEW_STEPS, _GRADE = 5, 0.1
# A cell's simulated mass replaces the density at its point if they differ by five standard errors,
# which chance does not reach in thousands of cells, and by 5%, which the eye can see.
_ERRORS, _SHARE = 5.0, 0.05


def _graded(points: np.ndarray, centre: float, width: float) -> np.ndarray:
    """An even grid, but with steps that shrink towards a bulk of this centre and width."""
    # The points are sinh of even steps, as far out as their gaps are below those of the grid.
    reach = np.arccosh(max((points[1] - points[0]) / (_GRADE * width), 1))
    bulk = centre + width * np.sinh(np.arange(-reach, reach, _GRADE))
    bulk = bulk[(bulk > points[0]) & (bulk < points[-1])]
    inner = (points > bulk.min(initial=np.inf)) & (points < bulk.max(initial=-np.inf))
    return np.union1d(points[~inner], bulk)


def axis(data: np.ndarray, simulated: np.ndarray, size: int, discrete: bool) -> np.ndarray:
    """The points along one feature: ``size`` over its range, and more in a narrow bulk."""
    low, high = np.nanmin(data), np.nanmax(data)
    span = high - low or 1.0
    start, first, third, end = np.nanquantile(simulated, [_TAIL, 0.25, 0.75, 1 - _TAIL])
    start = min(low - _MARGIN * span, start if start > low - span else low)
    end = max(high + _MARGIN * span, end if end < high + span else high)
    points, step = np.linspace(start, end, size, retstep=True)
    # Finer cells than the simulated numbers can tell apart would only show their rounding.
    finest = size * np.finfo(simulated.dtype).eps * max(abs(first), abs(third), span)
    if finest < third - first < _FEW_STEPS * step:
        points = _graded(points, (first + third) / 2, third - first)
    return np.unique(points.round().clip(min(low, 0))) if discrete else points


def edges(points: np.ndarray, discrete: bool) -> np.ndarray:
    """The ends of the cells. Those of a discrete feature lie between whole numbers."""
    middles = (points[1:] + points[:-1]) / 2
    if discrete:
        return np.r_[points[0] - 1, np.floor(middles), points[-1]] + 0.5
    return np.r_[points[0], middles, points[-1]]


def volumes(ends: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.multiply.outer, map(np.diff, ends))


def with_all_mass(
    heights: np.ndarray, simulated: np.ndarray, ends: Sequence[np.ndarray]
) -> np.ndarray:
    """Draws of a density at the points, with its mean over the cell wherever that differs.

    :param heights: shaped ``(draws, *grid)``.
    :param simulated: rows from each draw, shaped ``(draws, rows, features)``.
    """
    counts = np.stack([np.histogramdd(rows, ends)[0] for rows in simulated])
    unit = simulated.shape[1] * volumes(ends)
    found, expected = counts.sum(0), heights.sum(0, float) * unit
    most = np.maximum(found, expected)
    agree = np.abs(found - expected) <= np.maximum(_ERRORS * np.sqrt(most), _SHARE * most)
    return np.where(agree & np.isfinite(expected), heights, counts / unit)
