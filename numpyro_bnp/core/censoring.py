"""The probability that an observation lies between two bounds, and its law given that it does.

Each function takes a distribution of scalars, and works entry by entry. A bound may be infinite or
outside the support. A discrete observation may equal either bound.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammainc, gammaincc
from numpyro.distributions import biject_to
from numpyro.distributions.constraints import Constraint

from numpyro_bnp.ops.quantiles import invert_cdf
from numpyro_bnp.ops.special import LOG_2PI, floored, log_ndtr, ndtri_exp

#: The standard log CDF below zero, where NumPyro's own lose their digits.
_SYMMETRIC: dict[type, Callable[[Array], Array]] = {
    dist.Cauchy: lambda z: jnp.log(jnp.arctan2(1.0, -z) / jnp.pi),
    dist.Laplace: lambda z: z - jnp.log(2.0),
    dist.Logistic: lambda z: -jnp.logaddexp(0.0, -z),
}
# Each of these swaps a formula that float32 would ruin for an approximation that is closer there.
# Beyond this many standard deviations, the normal's tail is taken as exponential.
_FAR = 10.0
# If the tail beyond an interval is within this share of the tail that includes it, their difference
# would be mostly rounding. The density at the middle, times the length, is used instead.
_NARROW = 3e-3
# If a normal's log density changes by less than this over an interval, it is taken as uniform.
_FLAT = 0.1
# Within this many scales of its centre, Student's CDF is taken as a straight line.
_STRAIGHT = 0.02


def by_feature(law: dist.Distribution) -> dist.Distribution:
    """The distribution under any ``to_event``."""
    while type(law) is dist.Independent:
        law = law.base_dist
    return law


def _from_nearer_tail(z: Array, log_cdf: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Both tails of a law that is symmetric about zero."""
    small = log_cdf(jnp.where(z < 0, z, -z))
    large = jnp.log1p(-jnp.exp(small))
    return jnp.where(z < 0, small, large), jnp.where(z < 0, large, small)


def _log_tails_within(law: dist.Distribution, x: Array) -> tuple[Array, Array]:
    """:func:`log_tails` for an ``x`` within the support.

    In float32, ``1 - cdf`` is zero beyond five standard deviations. So the common laws have their
    own formulas for the upper tail.
    """
    if type(law) in (dist.Normal, dist.LogNormal):
        z = ((x if type(law) is dist.Normal else jnp.log(x)) - law.loc) / law.scale
        return _from_nearer_tail(z, log_ndtr)
    if type(law) in _SYMMETRIC:
        return _from_nearer_tail((x - law.loc) / law.scale, _SYMMETRIC[type(law)])
    if type(law) in (dist.Weibull, dist.Exponential):
        weibull = type(law) is dist.Weibull
        hazard = (x / law.scale) ** law.concentration if weibull else x * law.rate
        return jnp.log(floored(-jnp.expm1(-hazard))), -hazard
    if type(law) is dist.Gamma:
        below, above = (tail(law.concentration, law.rate * x) for tail in (gammainc, gammaincc))
    elif type(law) is dist.Poisson:
        below, above = (tail(x + 1, law.rate) for tail in (gammaincc, gammainc))
    elif type(law) is dist.StudentT:  # its CDF has no gradient at the centre, where it is straight
        near = jnp.abs(x - law.loc) < _STRAIGHT * law.scale
        gap = jnp.where(near, law.scale, x - law.loc)
        rise = jnp.exp(law.log_prob(law.loc)) * (x - law.loc)
        below = jnp.where(near, 0.5 + rise, law.cdf(law.loc + gap))
        above = jnp.where(near, 0.5 - rise, law.cdf(law.loc - gap))
    else:
        below = law.cdf(x)
        above = 1 - below
    return jnp.log(floored(below)), jnp.log(floored(above))


def _within(law: dist.Distribution, x: Array) -> tuple[Array, Array]:
    """Whether ``x`` is in the support, and ``x`` with a harmless number where it is not."""
    inside = law.support(x) & jnp.isfinite(x)
    return inside, jnp.where(inside, x, lax.stop_gradient(law.support.feasible_like(x)))


def log_tails(law: dist.Distribution, x: Array) -> tuple[Array, Array]:
    """The log probabilities of a value of at most ``x``, and of a greater one."""
    x = jnp.floor(x) if law.support.is_discrete else x
    inside, safe = _within(law, x)
    below, above = _log_tails_within(law, safe)
    return (
        jnp.where(inside, below, jnp.where(x < safe, -jnp.inf, 0.0)),
        jnp.where(inside, above, jnp.where(x < safe, 0.0, -jnp.inf)),
    )


def log_density(law: dist.Distribution, x: Array) -> Array:
    """The log density, which is ``-inf`` outside the support."""
    inside, safe = _within(law, x)
    log_prob = law.log_prob(safe.astype(int if law.support.is_discrete else float))
    return jnp.where(inside, log_prob, -jnp.inf)


def log_prob_between(law: dist.Distribution, lower: Array, upper: Array) -> Array:
    """The log probability of the interval, or the log density where its bounds are equal."""
    lower, upper = jnp.asarray(lower), jnp.asarray(upper)
    start = jnp.ceil(lower) - 1 if law.support.is_discrete else lower
    low, high = log_tails(law, start), log_tails(law, upper)
    # The interval is the difference of two upper tails or of two lower ones. The smaller pair keeps
    # more digits.
    from_above = low[1] < high[0]
    whole, beyond = jnp.where(from_above, low[1], high[0]), jnp.where(from_above, high[1], low[0])
    gap = jnp.where(jnp.isfinite(whole), beyond - jnp.nan_to_num(whole), -jnp.inf)
    narrow = (gap > -_NARROW) & jnp.isfinite(upper - lower) & (not law.support.is_discrete)
    narrow |= lower == upper
    length = jnp.where(narrow & (lower < upper), upper - lower, 1.0)
    at_middle = log_density(law, jnp.where(narrow, lower + (upper - lower) / 2, jnp.inf))
    by_tails = whole + jnp.log(floored(-jnp.expm1(gap)))
    return jnp.where(narrow, at_middle + jnp.log(length), by_tails)


def _standardised(law: dist.Normal, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """The bounds in standard units, and a signed unit that puts them mostly below zero."""
    a, b = (lower - law.loc) / law.scale, (upper - law.loc) / law.scale
    flip = a > -b
    return jnp.where(flip, -b, a), jnp.where(flip, -a, b), jnp.where(flip, -law.scale, law.scale)


def quantile(cdf: Callable[[Array], Array], support: Constraint, q: Array) -> Array:
    """The least value whose ``cdf`` reaches ``q``. It is not meant to be differentiated."""
    if support.is_discrete:
        return jnp.round(invert_cdf(cdf, jnp.zeros_like, lambda x: x, q))
    return invert_cdf(cdf, jnp.zeros_like, biject_to(support), q)


def draw_between(u: Array, law: dist.Distribution, lower: Array, upper: Array) -> Array:
    """Draw given the bounds, by inverting the conditional CDF at the uniform ``u``."""
    if type(law) is dist.Normal:
        a, b, unit = _standardised(law, lower, upper)
        log_cdf = log_ndtr(b) + jnp.log(u + (1 - u) * jnp.exp(log_ndtr(a) - log_ndtr(b)))
        return jnp.clip(law.loc + unit * ndtri_exp(log_cdf), lower, upper)
    total, discrete = log_prob_between(law, lower, upper), law.support.is_discrete

    def cdf(x: Array) -> Array:
        share = jnp.exp(log_prob_between(law, lower, jnp.minimum(x, upper)) - total)
        begun = x >= lower if discrete else x > lower
        return jnp.where(x >= upper, 1.0, jnp.where(begun, share, 0))

    return jnp.clip(quantile(cdf, law.support, u), lower, upper)


def normal_moments_between(law: dist.Normal, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The mean and the variance of a normal, given its bounds."""
    a, b, unit = _standardised(law, lower, upper)
    log_mass = log_prob_between(dist.Normal(0.0, 1.0, validate_args=False), a, b)
    at_a, at_b = (jnp.exp(-(x * x + LOG_2PI) / 2 - log_mass) for x in (a, b))
    mean = jnp.clip(jnp.nan_to_num(at_a - at_b), a, b)
    variance = 1 + jnp.nan_to_num((a - mean) * at_a) - jnp.nan_to_num((b - mean) * at_b)
    # Far out, the distance below ``b`` is exponential with the rate ``-b``, if ``a`` is no limit.
    far = (b < -_FAR) & ((b - a) * -b > _FAR)
    mean, variance = jnp.where(far, b + 1 / b, mean), jnp.where(far, b**-2, variance)
    # A narrow interval loses that sum to rounding, but no interval is wider than a uniform one.
    most = jnp.minimum((b - a) ** 2 / 12, 1.0)
    narrow = (b - a) * (1 - jnp.minimum(b, 0)) < _FLAT
    variance = jnp.where(narrow, most, jnp.clip(variance, 0.0, most))
    mean = jnp.where(narrow, (a + b) / 2, mean)
    return jnp.where(lower == upper, lower, law.loc + unit * mean), unit**2 * variance
