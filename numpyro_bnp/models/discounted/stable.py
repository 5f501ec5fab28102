"""Positive stable variables ``X`` of index ``d``, for which ``E exp(-s X) = exp(-s ** d)``.

All rests on the representation of Kanter (1975) and Zolotarev. For a uniform ``a`` and an
exponential ``E``, ``X ** -d = E ** (1 - d) / (B * b(a))``. Here ``b`` rises from 1 at 0 to infinity
at 1, and ``B = d ** d * (1 - d) ** (1 - d)``.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit, logsumexp, xlogy
from scipy.special import zetac

from numpyro_bnp.ops.chunks import fold_rows, map_rows
from numpyro_bnp.ops.draws import log_gamma, open_uniform
from numpyro_bnp.ops.indexing import compact
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.types import Key

# The series of log(sin(pi a) / (pi a)) - log(1 - a ** 2), in powers of a ** 2, highest first.
_SINC_SERIES = -zetac(2.0 * np.arange(24, 0, -1)) / np.arange(24, 0, -1)
# A float32 needs only this many of its lowest terms.
_FLOAT32_TERMS = 10

# These bear on the accuracy of the density. Its integrand is cut off where it has fallen by this
# many nats, and each of the three panels that are left gets a Gauss-Legendre rule.
_NEGLIGIBLE = 25.0
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)
# The panels' ends are found by bisection on the logit of a, from -20 to 108. Rough ones will do.
_FIRST_LOGIT, _LOGIT_REACH, _HALVINGS = 44.0, 64.0, 14
# This stands for the width of an empty panel, whose log would spoil the gradient.
_LEAST_WIDTH = 1e-30

# Roughly how many numbers a density and a draw hold for each cell. They set the size of a chunk.
_DENSITY_WIDTH, _DRAW_WIDTH = 512, 2**12
# Valid parameters need a few attempts at a draw. Invalid ones stop after this many, and give NaN.
_MOST_ATTEMPTS = 1000


def _log_sinc(a: Array, log_rest: Array) -> Array:
    """``log(sin(pi a) / (pi a))``, accurate near both 0 and 1, given ``log(1 - a)``."""
    square, total = a * a, jnp.zeros_like(a)
    for coefficient in _SINC_SERIES[-_FLOAT32_TERMS if a.dtype == np.float32 else 0 :]:
        total = (total + float(coefficient)) * square
    return total + jnp.where(a < 0.5, jnp.log1p(-jnp.minimum(square, 0.5)), log_rest + jnp.log1p(a))


def _log_b(v: Array, d: Array) -> Array:
    """``log b(a)`` at ``a = sigmoid(v)``."""
    a, rest = jax.nn.sigmoid(v), jax.nn.sigmoid(-v)
    first, second = (c * _log_sinc(c * a, jnp.log(rest + (1 - c) * a)) for c in (d, 1 - d))
    return jnp.maximum(first + second - _log_sinc(a, jax.nn.log_sigmoid(-v)), 0.0)


def _log_big_b(d: Array) -> Array:
    """``log B``."""
    return xlogy(d, d) + xlogy(1 - d, 1 - d)


def log_integral(log_least: Array, d: Array) -> Array:
    """The log of the mean of ``r exp(-least (r - 1))``, where ``r = b(a) ** (1 / (1 - d))``.

    It integrates over ``a`` in three panels, which meet at 1/2 and near the integrand's peak.
    """
    # The logs of least * (r - 1) where the integrand starts to matter, peaks, and stops mattering.
    levels = jnp.stack(jnp.broadcast_arrays(-_NEGLIGIBLE / d, 0.0, np.log(_NEGLIGIBLE)))
    rises, fixed = lax.stop_gradient(((1 - d) * jax.nn.softplus(levels - log_least), d))

    def halve(i: Array, v: Array) -> Array:
        step = _LOGIT_REACH / 2 * 0.5**i
        return v + jnp.where(_log_b(v, fixed) < rises, step, -step)

    start, peak, end = lax.fori_loop(0, _HALVINGS, halve, jnp.full(rises.shape, _FIRST_LOGIT))
    bend = jnp.minimum(peak, 0.0)

    nodes, log_weights = (_NODES[:, None] + 1) / 2, np.log(_NODE_WEIGHTS[:, None] / 2)
    # The first panel is linear in a, and the other two in its logit.
    points = [logit(jax.nn.sigmoid(bend) * nodes)]
    log_steps = [jax.nn.log_sigmoid(bend) + log_weights]
    for low, high in (jnp.maximum(start, bend), peak), (peak, end):
        points.append(v := low + (high - low) * nodes)
        log_slope = jax.nn.log_sigmoid(v) + jax.nn.log_sigmoid(-v)
        log_steps.append(jnp.log(jnp.maximum(high - low, _LEAST_WIDTH)) + log_weights + log_slope)
    rise = _log_b(jnp.concatenate(points), d) / (1 - d)
    parts = jnp.concatenate(log_steps) + rise + jnp.exp(log_least + rise) * jnp.expm1(-rise)
    return logsumexp(parts, 0)


def _log_density(x: Array, d: Array) -> Array:
    log_least = (x + _log_big_b(d)) / (1 - d)  # of E, which is least at a = 0
    return log_integral(log_least, d) + log_least - jnp.exp(log_least) - jnp.log1p(-d)


@jax.jit
def log_density(x: Array, d: Array) -> Array:
    """The log density of ``-d log X``, which is the log of a Mittag-Leffler variable."""
    flat = x.ravel(), jnp.broadcast_to(d, x.shape).ravel()
    return map_rows(lambda chunk: _log_density(*chunk), flat, _DENSITY_WIDTH).reshape(x.shape)


def _plain_attempt(u: Array, log_time: Array, d: Array) -> tuple[Array, Array]:
    """A stable draw, which the tilt accepts with the probability ``exp(-time)`` on average."""
    log_power = (1 - d) * jnp.log(-jnp.log(u[0])) - _log_big_b(d) - _log_b(logit(u[1]), d)
    log_mass = (log_time - log_power) / d
    return log_mass, jnp.log(u[2]) < -jnp.exp(log_mass)


def _gamma_attempt(key: Key, u: Array, time: Array, d: Array) -> tuple[Array, Array]:
    """An attempt for ``time >= 1``, whose chance does not fall as the time grows.

    Write ``E = (1 - d) time b e^w`` and the mass as ``d time b e^v``, so that ``d v + (1 - d) w =
    0``. The density of ``(a, w)`` is proportional to ``b e^w exp(-time b (1 + (1 - d) g(w) + d
    g(v)))``, where ``g(x) = e^x - 1 - x``. Whichever of ``e^w`` and ``e^v`` is pinned more tightly
    is proposed from a gamma law, and ``a`` from a half normal or a uniform.
    """

    def g(x: Array) -> Array:
        return jnp.expm1(x) - x

    high, for_w, for_v = d >= 0.5, time * (1 - d), time * d
    shape, rate = jnp.where(high, for_w + 1, for_v), jnp.where(high, for_w, for_v)
    drawn = log_gamma(key, shape) - jnp.log(rate)
    w = jnp.where(high, drawn, -drawn * d / (1 - d))
    v = jnp.where(high, -drawn * (1 - d) / d, drawn)
    best = jnp.log1p(1 / for_w)
    log_ratio = jnp.where(high, -for_v * g(v), w - best - for_w * (g(w) - g(best)))

    precision = (time - 1) * d * (1 - d) * np.pi**2
    narrow = precision > 2  # either proposal is exact, and this picks the one that fits better
    a = jnp.where(narrow, lax.erf_inv(u[1]) * jnp.sqrt(2 / precision), u[1])
    log_b = _log_b(logit(a), d)
    log_ratio += log_b - jnp.expm1(log_b) * (time + for_w * g(w) + for_v * g(v))
    log_ratio += jnp.where(narrow, precision * a * a / 2, 0.0)
    return jnp.log(for_v) + log_b + v, (a < 1) & (jnp.log(u[2]) < log_ratio)


@jax.jit
def draw_tilted(key: Key, log_time: Array, d: Array) -> Array:
    """Logs of variables whose Laplace transform is ``exp(time - time * (1 + s) ** d)``.

    These are exponentially tilted stable variables. The draws are exact, by rejection from the
    Zolotarev representation in the manner of Devroye (2009) and of Qu, Dassios and Zhao (2021).
    """
    shape, (key, again_key) = log_time.shape, split_key(key)
    log_time, d = log_time.ravel(), jnp.broadcast_to(d, shape).ravel()
    draws, accepted = _plain_attempt(open_uniform(key, (3, d.size)), log_time, d)

    def finish(draws: Array, cells: Array, fresh: Array) -> Array:
        log_t, index, cells_key = log_time[cells], d[cells], fold_in(again_key, cells[0])

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            i, found, pending = carry
            gamma_key, key = split_key(fold_in(cells_key, i))
            u = open_uniform(key, (3, len(cells)))
            long = _gamma_attempt(gamma_key, u, jnp.exp(jnp.maximum(log_t, 0.0)), index)
            short = _plain_attempt(u, log_t, index)
            new, good = (jnp.where(log_t > 0, x, y) for x, y in zip(long, short, strict=True))
            return i + 1, jnp.where(pending & good, new, found), pending & ~good

        start = jnp.int32(0), jnp.full(len(cells), jnp.nan), fresh
        found = lax.while_loop(lambda c: c[2].any() & (c[0] < _MOST_ATTEMPTS), attempt, start)[1]
        return draws.at[jnp.where(fresh, cells, d.size)].set(found, mode="drop")

    cells, count = compact(~accepted | (log_time > 0))
    return fold_rows(finish, draws, cells, _DRAW_WIDTH, limit=count).reshape(shape)
