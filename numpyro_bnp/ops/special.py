"""Special functions in forms that stay accurate in float32."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfc, ndtri
from jax.scipy.special import log_ndtr as _log_ndtr
from jax.typing import ArrayLike

LOG_2PI = math.log(2 * math.pi)
#: Stands for the log of zero where ``-inf`` would make a gradient or a difference NaN. Sums of
#: many of these still fit float32.
IMPOSSIBLE = -1e20
# The coefficients of the asymptotic series of ``stirling_error``, of which float32 needs three, and
# of ``log_half_rising``. Both are exact to rounding from 8 up. That is the 8 throughout this file:
# a smaller argument is first raised by it, through the recurrence of the gamma function.
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
_HALF_RISING = -1 / 8, 1 / 192, -1 / 640, 17 / 14336, -31 / 18432
# The exponential of anything smaller is near the smallest float32, which is exp(-87).
_LOG_UNDERFLOW = -80.0


def floored(x: ArrayLike) -> Array:
    """``x``, but no less than the smallest normal float, so that its logarithm is finite."""
    return jnp.maximum(x, jnp.finfo(jnp.result_type(x, float)).tiny)


def finite_or_zero(x: Array) -> Array:
    """``x``, with zero in place of ``-inf``."""
    return jnp.where(jnp.isneginf(x), 0.0, x)


def safe_log(x: ArrayLike) -> Array:
    """``log(x)``, with a gradient of zero rather than NaN at ``x = 0``."""
    zero = jnp.equal(x, 0)
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, x)))


def safe_sqrt(x: Array) -> Array:
    """``sqrt(x)``, with a gradient of zero rather than infinity at ``x = 0``."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


def stirling_error(x: Array) -> Array:
    """``log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2``, exact to rounding from 8 up."""
    r, total = 1 / x, jnp.zeros((), x.dtype)
    coefficients = _STIRLING[:3] if jnp.finfo(r.dtype).bits == 32 else _STIRLING
    for coefficient in reversed(coefficients):
        total = coefficient + r * r * total
    return r * total


def _raised(x: Array, small: Array) -> tuple[Array, Array]:
    """Where ``small``, ``x + 8`` and the change that this makes to ``log Gamma(x)``.

    The shift brings ``x`` into the range where Stirling's series is accurate.
    """
    low = jnp.where(small, x, 1.0)
    t = low * (low + 7)  # the product of low, ..., low + 7, with its factors taken in pairs
    change = jnp.log(t * (t + 6) * (t + 10) * (t + 12))
    return jnp.where(small, x + 8, x), jnp.where(small, change, 0.0)


@jax.jit
def gammaln(x: ArrayLike) -> Array:
    """The log gamma function of positive numbers, in plain arithmetic.

    On a CPU, JAX's calls a library, which keeps the loop around it from compiling to one kernel.
    """
    x = jnp.asarray(x, float)
    x, change = _raised(x, x < 8)
    return (x - 0.5) * jnp.log(x) - x + LOG_2PI / 2 + stirling_error(x) - change


def digamma(x: Array) -> Array:
    """The derivative of :func:`gammaln`."""
    return jax.jvp(gammaln, (x,), (jnp.ones_like(x),))[1]


@jax.jit
def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The log beta function of positive numbers, in a sixth of the operations of JAX's."""
    a, b = jnp.asarray(a, float), jnp.asarray(b, float)
    low, high = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    (y, up_y), (z, up_z) = _raised(high, high < 8), _raised(low + high, high < 8)
    rise = (y - 0.5) * jnp.log1p(low / y) + low * (jnp.log(z) - 1)
    return gammaln(low) - rise - (stirling_error(z) - stirling_error(y)) + (up_z - up_y)


@jax.jit
def log_multichoose(a: Array, n: Array) -> Array:
    """``log Gamma(a + n) - log Gamma(a) - log n!``, without cancellation at large ``n``."""
    return -jnp.log(a + n) - betaln(a, n + 1.0)


@jax.jit
def log_rising(a: ArrayLike, n: ArrayLike) -> Array:
    """``log Gamma(a + n) - log Gamma(a)``."""
    a, n = jnp.asarray(a, float), jnp.asarray(n, float)
    (x, up_x), (y, up_y) = _raised(a, a < 8), _raised(a + n, a + n < 8)
    steps = n - 8 * ((a < 8) & (a + n >= 8))
    rise = (x - 0.5) * jnp.log1p(steps / x) + steps * (jnp.log(y) - 1)
    return rise + (stirling_error(y) - stirling_error(x)) - (up_y - up_x)


def log_half_rising(x: Array) -> Array:
    """``log Gamma(x + 1/2) - log Gamma(x)``, by its asymptotic series from 8 up."""
    z, low = x + 8, jnp.minimum(x, 8.0)
    z, t = jnp.where(x < 8, z, x), low * (low + 7)
    s = t + low + 3.75  # the same product for x + 1/2
    ratio = jnp.where(
        x < 8, t * (t + 6) * (t + 10) * (t + 12) / (s * (s + 6) * (s + 10) * (s + 12)), 1.0
    )
    series = jnp.zeros((), x.dtype)
    for coefficient in _HALF_RISING[::-1]:
        series = coefficient + series / (z * z)
    return jnp.log(jnp.sqrt(z) * ratio) + series / z


def log_gamma_peak(a: Array) -> Array:
    """``a log a - a - log Gamma(a)``: the peak log density of the log of a gamma variable."""
    x, change = _raised(a, a < 8)
    low = jnp.where(a < 8, a, 1.0)
    shift = jnp.where(a < 8, low * jnp.log(low) - (low + 8) * jnp.log(low + 8) + 8 + change, 0.0)
    return (jnp.log(x) - LOG_2PI) / 2 - stirling_error(x) + shift


def log_ndtr(x: Array) -> Array:
    """The log of the normal CDF, with full relative precision as it nears zero."""
    upper = jnp.log1p(-erfc(jnp.maximum(x, 0.0) * 0.5**0.5) / 2)
    return jnp.where(x > 0, upper, _log_ndtr(jnp.where(x > 0, 0.0, x)))


def ndtri_exp(y: Array) -> Array:
    """The inverse of :func:`log_ndtr`."""
    upper = y > -math.log(2)
    tail = ndtri(floored(jnp.where(upper, -jnp.expm1(y), jnp.exp(y))))
    # Where exp(y) underflows, the normal tail's asymptotic series is inverted by iteration.
    twice = square = -2 * jnp.minimum(y, _LOG_UNDERFLOW)
    for _ in range(3):  # each round divides the error by about ``square``, which is 150 or more
        square = twice - jnp.log(square) - LOG_2PI - (2 - 5 / square) / square
    return jnp.where(y < _LOG_UNDERFLOW, -jnp.sqrt(square), jnp.where(upper, -tail, tail))


def inverse_digamma(y: Array) -> Array:
    """The ``x`` with ``digamma(x) = y``, by Newton's method as in Minka (2000, appendix C)."""
    # Minka's start joins the two asymptotes where they cross. 0.577... is Euler's constant.
    x = jnp.where(y > -2.22, jnp.exp(y) + 0.5, -1 / (jnp.minimum(y, -2.22) + 0.5772157))
    for _ in range(3):
        x -= (digamma(x) - y) / (1 / x**2 + 1 / (x + 0.5))  # nearly the trigamma function
    return x


def weighted_logs(counts: Array, log_weights: Array) -> Array:
    """``counts * log_weights``, in which a count of zero cancels a weight of zero."""
    return counts * jnp.where(counts > 0, log_weights, 0.0)


def slope_only(x: Array) -> Array:
    """Zero, with the gradient of ``x``."""
    return x - lax.stop_gradient(x)


def log_split_ways(a: Array, b: Array) -> Array:
    """``log(a! b! / (a + b)!)``."""
    return betaln(a + 1, b + 1) + jnp.log1p(a + b)


def log_rising_of_mean(a: Array, n: Array) -> Array:
    """:func:`log_rising` for an expected count. One below 1 is the chance of a single row."""
    return jnp.where(n < 1, n * jnp.log(a), log_rising(a, jnp.maximum(n, 1.0)))
