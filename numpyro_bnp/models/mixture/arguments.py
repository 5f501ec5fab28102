"""Reads and checks the weights, bounds and observations of a mixture. What is traced passes."""

import warnings
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core import checks, inputs, precision
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.types import Input

if TYPE_CHECKING:
    from numpyro_bnp.models.mixture.likelihood import Mixture


# A learned prior is trusted with this many times the copies of one value that it allows for, and
# this many more.
_TIMES_COPIES, _MORE_COPIES = 1.5, 4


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
    fits = (lower < upper) | np.isclose(value, lower, rtol=1e-5, atol=0) | ~used
    cure = "Give the bounds in the units of obs=."
    checks.require(name, value, lambda _: fits, "equal to its bounds where those are equal", cure)


def _check_covariates(site: str, x: np.ndarray, unused_rows: np.ndarray, steps: int) -> None:
    """Refuse covariates that are not finite or, unless ``steps`` is 0, are rounded too coarsely."""
    name = f"covariates of {site}"
    used = ~unused_rows.reshape(unused_rows.shape + (1,) * (x.ndim - 1))
    cure = "Fill it in, or mark that row with missing=."
    checks.require(name, x, lambda x: np.isfinite(x) | ~used, "finite", cure)
    if steps and len(x) == unused_rows.size:
        precision.require_spread(name, x, used, steps)


def _check_precision(
    name: str, data: np.ndarray, used: np.ndarray, family: Family | None, discrete: bool
) -> None:
    """Refuse data, shaped (rows, *features), that need more bits than JAX is using."""
    if not used.any():
        return
    extremes = np.array([extreme(data, where=used, initial=0) for extreme in (np.min, np.max)])
    if discrete:
        if family is None:  # a kernel gets integers
            limit, cure = np.iinfo(jnp.result_type(int)).max, "Call numpyro.enable_x64()."
            checks.require(name, extremes[1], lambda x: x <= limit, f"at most {limit}", cure)
        return
    precision.require_representable(name, abs(extremes.astype(float)).max(), 2 if family else 1)
    precision.require_spread(name, data, used)
    concrete = family is not None and not checks.is_traced(family)
    least = family.least_spread(len(data)) if family and concrete else None
    precision.require_clusters(name, data, used, least)


def check_rows(mixture: "Mixture", name: str, value: Input, mask: Input, strict: bool) -> None:
    """See ``Mixture.check``."""
    value = mixture.convert(name, value)
    shape, gaps = mixture.row_shape(name, value), mixture.gaps_in(value)
    if strict and not mixture.is_enumerated:
        mixture.refuse_repeats(name, value.shape)
    checks.whole(f"The index into measure {mixture.measure.name!r}", mixture.measure.groups)
    if checks.is_traced((value, gaps, mask, mixture.bounds)):
        return
    value, used = np.asarray(value), np.asarray(True if mask is None else mask)
    used = used.reshape(used.shape + (1,) * mixture.event_dim)
    value, used = np.broadcast_arrays(value, used if gaps is None else used & ~np.asarray(gaps))
    exact = used
    if mixture.bounds is not None:
        lower, upper, value, used = np.broadcast_arrays(*mixture.bounds, value, used)
        _check_bounds(name, value, used, lower, upper)
        value, exact = point_between(lower, upper), used & (lower == upper)
    cure = "Mark missing entries with missing=np.isnan(y), or drop those rows."
    checks.require(name, value, lambda x: np.isfinite(x) | ~used, "finite", cure)
    features = tuple(range(value.ndim - mixture.event_dim, value.ndim))
    used_rows = np.broadcast_to(used.any(features), shape)
    unused_rows = ~used_rows.any(tuple(range(len(shape) - 1)))
    family, support = mixture.measure.family if mixture.kernel is None else None, mixture.support
    for leaf in jax.tree.leaves(mixture.covariates):
        if not checks.is_traced(leaf):
            steps = precision.COVARIATE_STEPS if family else precision.STEPS
            indices = family is None and leaf.dtype.kind != "f"  # integers may be indices
            _check_covariates(name, np.asarray(leaf), unused_rows, steps * (strict and not indices))
    if strict or support.is_discrete:
        checks.in_support(name, value, support, exact)
    if strict:
        flat = (-1, *mixture.event_shape)
        _check_precision(name, value.reshape(flat), used.reshape(flat), family, support.is_discrete)
    if family is not None:
        family.check(name, used)
        family.check_values(name, value, used)
        weights, trusted = mixture.weights, _TIMES_COPIES * family.most_ties + _MORE_COPIES
        if isinstance(weights, np.ndarray) and weights.max() > trusted:
            warnings.warn(
                f"{name} has weights of up to {weights.max():g}, but its learned prior saw the "
                "rows without them, so each row may become a cluster. Give from_data the repeated "
                "rows, as np.repeat(y, weights, axis=0).",
                stacklevel=2,
            )
