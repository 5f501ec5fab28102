"""Reads and checks the weights, bounds and observations of a mixture. What is traced passes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.constraints import Constraint

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.data import checks, inputs, precision
from numpyro_bnp.runtime import notices
from numpyro_bnp.types import Input, PyTree, Shape

# A learned prior allows for some number of copies of one value. A row's weight may reach this many
# times that number, and this many more, before a warning. They bear only on that warning.
_TIMES_COPIES, _MORE_COPIES = 1.5, 4
# A value must match its equal bounds to this relative error, which allows for rounding to float32.
_BOUNDS_TOLERANCE = 1e-5


def read_weights(owner: str, weights: Input) -> Any:
    if weights is None:
        return None
    weights = inputs.as_float(name := f"{owner}: weights", weights)
    checks.require(name, weights, lambda w: (w >= 0) & np.isfinite(w), "finite and not negative")
    checks.require(name, weights, np.any, "positive for some row")
    return weights if checks.is_traced(weights) else np.asarray(weights)


def read_bounds(owner: str, bounds: Input) -> tuple[Any, Any] | None:
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            f"{owner}: bounds must be a pair (lower, upper). For times that are censored on the "
            "right, pass (time, np.where(died, time, np.inf))."
        )
    pairs = zip(("lower", "upper"), bounds, strict=True)
    lower, upper = (inputs.as_float(f"{owner}: the {side} bound", x) for side, x in pairs)
    checks.broadcast(f"{owner}: bounds", lower=lower.shape, upper=upper.shape)
    xp = jnp if checks.is_traced((lower, upper)) else np
    return tuple(xp.broadcast_arrays(lower, upper))


def require_observed(owner: str, bounds: object, observed: bool) -> None:
    if bounds is not None and not observed:
        raise ValueError(f"{owner} has bounds=, so it is data. Pass obs=, too.")


def point_between(lower: Any, upper: Any) -> Any:
    """The middle of the bounds, or the one that is finite, or else zero."""
    xp = jnp if checks.is_traced((lower, upper)) else np
    low, high = (xp.where(xp.isfinite(x), x, 0.0) for x in (lower, upper))
    return xp.where(xp.isfinite(lower) & xp.isfinite(upper), low + (high - low) / 2, low + high)


def _check_bounds(name: str, value: np.ndarray, used: np.ndarray, lower: Any, upper: Any) -> None:
    cure = "Use -np.inf or np.inf for a side with no bound."
    valid = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
    rule = "a number below infinity, and at most the upper bound"
    checks.require(f"The lower bound of {name}", lower, lambda _: valid | ~used, rule, cure)
    fits = (lower < upper) | np.isclose(value, lower, rtol=_BOUNDS_TOLERANCE, atol=0) | ~used
    cure = "Give the bounds in the units of obs=."
    checks.require(name, value, lambda _: fits, "equal to its bounds where those are equal", cure)


class Entries(NamedTuple):
    """A site's observations on the host. The three arrays have the same shape."""

    value: np.ndarray  #: with a point between the bounds where it is censored
    used: np.ndarray  #: false where it is missing or masked
    exact: np.ndarray  #: used, and not censored
    event_shape: Shape

    @classmethod
    def read(
        cls, name: str, value: Any, gaps: Any, mask: Input, bounds: Any, event_shape: Shape
    ) -> "Entries":
        """This refuses bad bounds, and entries that are used but not finite."""
        used = np.asarray(True if mask is None else mask)
        used = used.reshape(used.shape + (1,) * len(event_shape))
        if gaps is not None:
            used = used & ~np.asarray(gaps)
        value, used = np.broadcast_arrays(np.asarray(value), used)
        exact = used
        if bounds is not None:
            lower, upper, value, used = np.broadcast_arrays(*bounds, value, used)
            _check_bounds(name, value, used, lower, upper)
            value, exact = point_between(lower, upper), used & (lower == upper)
        cure = "Mark missing entries with missing=np.isnan(y), or drop those rows."
        checks.require(name, value, lambda x: np.isfinite(x) | ~used, "finite", cure)
        return cls(value, used, exact, event_shape)


def check_covariates(
    site: str, covariates: PyTree, entries: Entries, shape: Shape, conjugate: bool, strict: bool
) -> None:
    """Refuse covariates that are not finite or, if ``strict``, are rounded too coarsely.

    :param shape: that of the rows. Its last axis is the first of each covariate.
    """
    features = tuple(range(entries.used.ndim - len(entries.event_shape), entries.used.ndim))
    rows = np.broadcast_to(entries.used.any(features), shape).any(tuple(range(len(shape) - 1)))
    name, cure = f"covariates of {site}", "Fill it in, or mark that row with missing=."
    steps = precision.COVARIATE_STEPS if conjugate else precision.STEPS

    def check(x: np.ndarray) -> None:
        used = rows.reshape(rows.shape + (1,) * (x.ndim - 1))
        checks.require(name, x, lambda x: np.isfinite(x) | ~used, "finite", cure)
        may_be_indices = not conjugate and x.dtype.kind != "f"
        if strict and not may_be_indices and len(x) == rows.size:
            precision.require_spread(name, x, used, steps)

    for leaf in jax.tree.leaves(covariates):
        if not checks.is_traced(leaf):
            check(np.asarray(leaf))


def _check_precision(name: str, entries: Entries, family: Family | None, discrete: bool) -> None:
    """Refuse data that need more bits than JAX is using."""
    data, used = (x.reshape(-1, *entries.event_shape) for x in (entries.value, entries.used))
    if not used.any():
        return
    extremes = np.array([extreme(data, where=used, initial=0) for extreme in (np.min, np.max)])
    if discrete:
        if family is None:  # a kernel gets integers
            limit, cure = np.iinfo(jnp.result_type(int)).max, "Call numpyro.enable_x64()."
            checks.require(name, extremes[1], lambda x: x <= limit, f"at most {limit}", cure)
        return
    power = 2 if family else 1  # a family's statistics hold squares
    precision.require_representable(name, abs(extremes.astype(float)).max(), power)
    precision.require_spread(name, data, used)
    least = family.least_spread(len(data)) if family and not checks.is_traced(family) else None
    precision.require_clusters(name, data, used, least)


def check_values(
    name: str, entries: Entries, support: Constraint, family: Family | None, strict: bool
) -> None:
    """Refuse values that the kernel cannot score.

    :param family: the base, if the kernel is its own.
    :param strict: whether continuous values must lie in the support, and have enough precision.
    """
    if strict or support.is_discrete:
        checks.in_support(name, entries.value, support, entries.exact)
    if strict:
        _check_precision(name, entries, family, support.is_discrete)
    if family is not None:
        family.check(name, entries.used)
        family.check_values(name, entries.value, entries.used)


def warn_of_large_weights(name: str, weights: Any, family: Family) -> None:
    trusted = _TIMES_COPIES * family.most_ties + _MORE_COPIES
    if isinstance(weights, np.ndarray) and weights.max() > trusted:
        notices.warn(
            f"{name} has weights of up to {weights.max():g}, but its learned prior saw the rows "
            "without them, so each row may become a cluster. Give from_data the repeated rows, as "
            "np.repeat(y, weights, axis=0)."
        )
