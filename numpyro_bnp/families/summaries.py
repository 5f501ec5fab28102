"""What ``from_data`` reads off a data set."""

from typing import NamedTuple

import numpy as np

from numpyro_bnp.data import checks, inputs, precision
from numpyro_bnp.data.column_types import chance_of_no_ties
from numpyro_bnp.types import Input

# These shape the priors that ``from_data`` makes. A change to one needs a migration of stored fits.
#: A cluster's typical standard deviation before the data are seen, as a fraction of the data's.
#: Two equal clusters have that fraction when they lie between four and five of their own apart.
WIDTH = 0.4
#: The shape of the inverse-gamma prior on a variance: the least whole one with a finite mean.
CONCENTRATION = 2.0
#: A regression's residuals count as at least this share of the response's spread, so that an exact
#: fit still gives a proper prior.
LEAST_RESIDUAL = 1e-3
# The central 80% of a normal law spans this many standard deviations.
_DECILE_RANGE = 2.563
# A column that others predict to within this share of its spread is a function of them. It is then
# taken as rounded to the second share, which is about what float32 can follow in a covariance.
_COLLINEAR, _COLLINEAR_STEP = 1e-4, 0.02
# Values are the bins of a histogram if they lie on a grid, to within this share of its step, and a
# sample so dense would have no ties with less than this chance.
_OFF_GRID, _UNTIED_BY_CHANCE = 0.01, 1e-3
# Bins come with weights, which ``from_data`` does not see. So the prior allows for this many copies
# of a value, times the squared number of bins in a standard deviation. That gives its variance the
# same floor as a fixed ``WIDTH`` does.
_BIN_COPIES = 32 * WIDTH**2
# Collinearity is judged on at most this many rows, for speed. It is not judged unless they exceed
# the columns by the second number, since fewer look collinear by chance.
_MOST_ROWS_FOR_RANK, _SPARE_ROWS = 2**14, 10
# A column that others predict to within the first share is sheared, which changes only rounding.
# The second share is a ridge, which bounds the slopes on columns that are themselves collinear.
_NEARLY_COLLINEAR, _RIDGE = 0.05, 1e-3


def read(family: type, y: Input, ndims: tuple[int, ...], argument: str = "y") -> np.ndarray:
    """The data in float64. NaN marks a missing entry."""
    name = f"{family.__name__}.from_data: {argument}"
    if checks.is_traced(y):
        raise ValueError(f"{name} is traced. Call from_data once, outside the model.")
    data = np.asarray(inputs.as_array(name, y), float)
    if data.ndim not in ndims:
        shapes = " or ".join(("(rows,)", "(rows, features)")[n - 1] for n in ndims)
        raise ValueError(f"{name} must have shape {shapes}, but has shape {data.shape}.")
    if data.size == 0 or np.isnan(data).all(0).any():
        raise ValueError(f"{name} has no rows, or a column with no values. Pass some data.")
    checks.require(name, data, lambda x: ~np.isinf(x), "finite or NaN", "Drop that row.")
    return data


def centre_and_spread(family: type, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation.

    A constant column is given the standard deviation ``max(|value|, 1)``, so its prior is proper.
    """
    name = f"{family.__name__}.from_data: y"
    precision.require_spread(name, data, ~np.isnan(data))
    low, high = np.nanmin(data, 0), np.nanmax(data, 0)
    mean = np.where(low == high, low, np.nanmean(data, 0))
    spread = np.where(low == high, np.maximum(np.abs(low), 1.0), np.nanstd(data, 0))
    precision.require_scale(f"The standard deviation of {name}", spread)
    return mean, spread


def mean_precision(width: Input) -> np.ndarray:
    """The ``mean_precision`` that spreads clusters' means twice as widely as the data."""
    return (inputs.positive("from_data: width", width) / 2) ** 2


def learns(width: object) -> bool:
    """Whether ``width=`` asks for a learned prior."""
    if isinstance(width, str) and width != "learn":
        raise ValueError(f"from_data: width must be a positive number or 'learn', not {width!r}.")
    return isinstance(width, str)


def central_spread(data: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Each column's standard deviation as its central 80% shows it, unless those are all equal."""
    low, high = np.nanquantile(data, [0.1, 0.9], 0)
    return np.where(low < high, (high - low) / _DECILE_RANGE, fallback)


class Scales(NamedTuple):
    """What a learned prior knows of each column. Outliers change none of it."""

    spread: np.ndarray
    step: np.ndarray  #: the usual gap between distinct values, which shows how they were rounded
    ties: np.ndarray  #: the most rows that share one value

    @classmethod
    def of(
        cls,
        family: type,
        y: np.ndarray,
        residuals: np.ndarray | None = None,
        correlated: bool = False,
    ) -> "Scales":
        """Read them off the observations ``y``.

        :param residuals: those of a regression, whose spread then replaces that of ``y``.
        :param correlated: whether the family has a full covariance. A column that is a function of
            others is then treated as coarsely rounded, so that no covariance can be singular.
        """
        spread = central_spread(y, centre_and_spread(family, y)[1]).ravel()
        step, ties, columns = spread.copy(), np.ones(len(spread)), y.reshape(len(y), -1)
        for j, column in enumerate(columns.T):
            values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            ties[j] = counts.max()
            if len(values) > 1:
                step[j] = min(np.quantile(np.diff(values), 0.5, method="lower"), 2 * spread[j])
        if residuals is not None:
            columns = residuals.reshape(len(residuals), -1)
            spread = np.maximum(central_spread(columns, columns.std(0)), LEAST_RESIDUAL * spread)
        if not correlated:
            return cls(*(x.reshape(y.shape[1:]) for x in (spread, step, ties)))
        unexplained = np.abs(np.diag(_covariance_root(_complete_rows(columns) / spread)))
        dependent = unexplained < _COLLINEAR
        step = np.where(dependent, np.maximum(step, _COLLINEAR_STEP * spread), step)
        return cls(spread, step, np.where(dependent, len(y), ties))

    def allowing_for_bins(self, y: np.ndarray) -> "Scales":
        """The scales of one column, with room for many ties if it looks like a histogram's bins.

        Bins have one row each, and their counts reach the likelihood as weights.
        """
        values = np.sort(y[~np.isnan(y)])
        places = (values - values[0]) / self.step
        if self.ties > 1 or not np.allclose(places, places.round(), rtol=0, atol=_OFF_GRID):
            return self
        if chance_of_no_ties(len(values), places[-1].round() + 1) >= _UNTIED_BY_CHANCE:
            return self
        return self._replace(ties=np.maximum(_BIN_COPIES * (self.spread / self.step) ** 2, 1))


def _complete_rows(data: np.ndarray) -> np.ndarray:
    data = data[:: len(data) // _MOST_ROWS_FOR_RANK + 1]
    return data[~np.isnan(data).any(1)]


def _covariance_root(data: np.ndarray) -> np.ndarray:
    """A triangle ``R`` with the covariance ``R.T @ R``, or the identity if the rows are too few."""
    if len(data) < data.shape[1] + _SPARE_ROWS:
        return np.eye(data.shape[1])
    return np.linalg.qr(data - data.mean(0), "r") / len(data) ** 0.5


def shear(data: np.ndarray, spread: np.ndarray) -> np.ndarray | None:
    """The matrix that turns each column into its residual, if earlier columns nearly predict it.

    It is ``None`` if there is no such column.
    """
    # Repeated rows could make any columns look collinear, and a false shear would lose digits.
    eye, distinct = np.eye(len(spread)), np.unique(_complete_rows(data), axis=0)
    root = np.linalg.qr(np.r_[_covariance_root(distinct / spread), _RIDGE * eye], "r")
    nearly = np.abs(np.diag(root)) < _NEARLY_COLLINEAR
    residuals = np.linalg.inv(root.T / np.diag(root))
    matrix = np.tril(np.where(nearly[:, None], residuals, eye)) * spread[:, None] / spread
    return matrix if nearly.any() else None
