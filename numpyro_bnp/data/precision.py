"""The refusal of data whose differences are lost in the floating-point type in use."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_bnp.data import checks

_CENTRE = "Centre the data, or enable float64 with numpyro.enable_x64()."
_RESCALE = "Rescale the data, or enable float64 with numpyro.enable_x64()."

# These bear only on which data are refused.
#: A column's standard deviation must span this many rounding errors, which leaves it two digits. A
#: regression needs more in its covariates, since its intercept must cancel their offset times the
#: slope.
STEPS, COVARIATE_STEPS = 64, 512
# Fewer rows than this may lie close together by chance.
_MIN_ROWS = 8
# A tight cluster has at least this many distinct values, so that chance does not make one.
_MIN_DISTINCT_VALUES = 12
# It is set apart by a gap of the first number of rounding errors, and its standard deviation is
# under the second. Of the two pairs, the wider finds looser clusters that lie further off.
_GAPS_AND_SPREADS = (8, 0.5), (64, 4.0)
# Values within this share of a rounding error are equal, but for float64's own rounding.
_EQUAL = 1e-4
# A prior that keeps every cluster wider than this many rounding errors makes tight ones harmless.
_HARMLESS_ERRORS = 4
# Centring a column gains two digits if its mean is this many standard deviations from zero.
_FAR_FROM_ZERO = 100
# So many evenly spaced rows show a column's spread, and keep the check fast on any data.
_MAX_ROWS_CHECKED = 2**16
# Room is left for a sum of this many squares, and for a variance to shrink by this factor.
_ROOM_ABOVE, _ROOM_BELOW = 1e4, 1e3


def _limits() -> np.finfo:
    return np.finfo(jnp.result_type(float))


def _columns(
    name: str, data: np.ndarray, present: ArrayLike
) -> Iterator[tuple[int, str, np.ndarray]]:
    """The number, name and present values of each column, from evenly spaced rows."""
    step = len(data) // _MAX_ROWS_CHECKED + 1
    present, data = np.broadcast_to(present, data.shape)[::step], data[::step]
    present, data = (x.reshape(len(x), -1).T for x in (present, data))
    for j, (column, keep) in enumerate(zip(data, present, strict=True)):
        if keep.any():
            yield j, f"Column {j} of {name}" if len(data) > 1 else name, column[keep].astype(float)


def _unresolved(name: str, values: np.ndarray) -> ValueError:
    return ValueError(
        f"{name} has a spread of {values.std():.3g} around {values.mean():.7g}, which "
        f"{_limits().dtype} cannot resolve. {_CENTRE}"
    )


def require_spread(
    name: str, table: np.ndarray, present: ArrayLike = True, steps: int = STEPS
) -> None:
    """Refuse columns whose standard deviation is under ``steps`` rounding errors of their mean."""
    if len(table) < _MIN_ROWS:
        return
    for _, title, column in _columns(name, table, present):
        if 0 < np.ptp(column) and column.std() < steps * _limits().eps * abs(column.mean()):
            raise _unresolved(title, column)


def _tight_clusters(column: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of distinct values that span a few rounding errors, and lie far from all the others."""
    values = np.unique(column)
    errors = _limits().eps * np.abs(values)
    for gap, spread in _GAPS_AND_SPREADS:
        edges = np.r_[0, np.flatnonzero(np.diff(values) > gap * errors[1:]) + 1, len(values)]
        for i in np.flatnonzero(np.diff(edges) >= _MIN_DISTINCT_VALUES):
            run, error = values[edges[i] : edges[i + 1]], errors[edges[i]]
            if _EQUAL * error < run.std() < spread * error:
                yield run


def require_clusters(
    name: str, table: np.ndarray, present: ArrayLike, least_spread: np.ndarray | None
) -> None:
    """Refuse data in which one cluster is too tight to resolve, even if the whole column is not.

    :param least_spread: by column, the smallest standard deviation that the prior lets a cluster
        have. If it is ``None``, for unknown, only data that centring would help are refused.
    """
    for j, title, column in _columns(name, table, present):
        if least_spread is None and abs(column.mean()) <= _FAR_FROM_ZERO * column.std():
            continue
        floor = 0.0 if least_spread is None else np.ravel(least_spread)[j]
        if floor < _HARMLESS_ERRORS * _limits().eps * np.abs(column).max():
            for run in _tight_clusters(column):
                if floor < _HARMLESS_ERRORS * _limits().eps * abs(run[0]):
                    raise _unresolved(f"A cluster in {title}", run)


def require_representable(name: str, values: ArrayLike, power: int = 1) -> None:
    """Refuse values whose ``power`` overflows once summed over rows."""
    most = (float(_limits().max) / _ROOM_ABOVE ** (power - 1)) ** (1 / power)
    rule = f"below {most:.2g} in size, for {_limits().dtype}"
    checks.require(name, values, lambda x: ~(np.abs(x) > np.float64(most)), rule, _RESCALE)


def require_scale(name: str, scale: ArrayLike) -> None:
    """Refuse a standard deviation whose square underflows or overflows."""
    least = (_ROOM_BELOW * float(_limits().tiny)) ** 0.5
    rule = f"above {least:.2g}, for {_limits().dtype}"
    checks.require(name, scale, lambda x: x > least, rule, _RESCALE)
    require_representable(name, scale, 2)
