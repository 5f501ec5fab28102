"""The Stirling numbers of a cell with many thousands of tables, at a cost that does not grow.

With ``k = n - t``, ``S(n, t) t! / n!`` is the coefficient of ``z ** k`` in ``H(z) ** t``, where
``H(z) = (1 - (1 - z) ** d) / (d z)``. That is the chance that the sizes of ``t`` tables have a
given sum, so the saddle-point method applies. It fails in two limits, and is corrected to be exact
in both: when few customers share a table the sum is Poisson, and when one table holds most of them
it is stable. The logarithm is then off by less than about ``1 / (t (1 - d))``.

The saddle point is held as its *depth*, ``-log(1 - z)``, since ``z`` may be very near 0 or 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from numpyro_bnp.models.discounted import stable
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.special import gammaln
from numpyro_bnp.types import Key, Scalar

# The series of log(sinh(x / 2) / (x / 2)) in powers of x ** 2, highest first. It serves below 1.
_SINHC_SERIES = 1 / 479001600, -1 / 9676800, 1 / 181440, -1 / 2880, 1 / 24, 0.0
# Newton's method starts within a factor of 2 of the depth, and reaches rounding in these steps.
_NEWTON_STEPS = 6
# This stands for k = 0, when no customer shares a table and the saddle point would be 0.
_LEAST_SHARING = 1e-6
# Beyond this shape, the stable law's correction is below rounding.
_GAUSSIAN_SHAPE = 1e5
# Above this k, Stirling's series for log(k!) is exact to rounding, whereas its terms would cancel.
_LARGE_SHARING = 30
# The law of the number of tables is tabulated on a grid of this many nodes. The grid is narrowed
# this many times, to where the law is within this many nats of its peak. Its nodes end under 0.04
# standard deviations apart, which bounds the error of a draw.
_NODES, _ZOOMS, _NEGLIGIBLE = 512, 3, 25.0


def _log_z(depth: Array) -> Array:
    return jnp.where(depth < 1, jnp.log(-jnp.expm1(-depth)), jnp.log1p(-jnp.exp(-depth.clip(1))))


def _log_h(depth: Array, d: Scalar) -> Array:
    small = jnp.minimum(depth, 1.0)
    inner, outer = (jnp.polyval(jnp.array(_SINHC_SERIES), x**2) for x in (d * small, small))
    series = (1 - d) * small / 2 + inner - outer
    return jnp.where(depth < 1, series, _log_z(d * depth) - _log_z(depth) - jnp.log(d))


class _Saddle(NamedTuple):
    """The saddle point ``z`` for ``t`` tables and ``k`` further customers, and ``H`` there."""

    log_z: Array
    log_h: Array
    #: The log coefficient is ``t log_h - k log_z + k log(k) - k - log(k!)`` plus this.
    rest: Array

    @classmethod
    def of(cls, t: Array, k: Array, d: Scalar) -> "_Saddle":
        def log_mean_size(depth: Array) -> tuple[Array, Array]:
            """Of a table, under the tilt ``z ** size``. Its slope comes second."""
            return jax.jvp(lambda x: (1 - d) * x - _log_h(x, d), (depth,), (jnp.ones_like(depth),))

        def improve(_: Scalar, depth: Array) -> Array:
            value, slope = log_mean_size(depth)
            return depth - (value - wanted) / slope

        wanted = jnp.log1p(k / t)
        depth = lax.fori_loop(0, _NEWTON_STEPS, improve, 2 * wanted / (1 - d))
        log_z = _log_z(depth)
        log_variance = wanted + jnp.log(log_mean_size(depth)[1]) + depth + log_z
        log_shape = jnp.log((1 - d) * (t + k)) - depth - log_z
        log_shape = jnp.minimum(log_shape, np.log(_GAUSSIAN_SHAPE))
        integral = stable.log_integral(log_shape - jnp.log(d), jnp.broadcast_to(d, t.shape))
        rest = (jnp.log(k / t) - log_variance + np.log(2 * np.pi) + log_shape) / 2 + integral
        return cls(log_z, _log_h(depth, d), rest)


def log_stirling(n: Scalar, t: Scalar, d: Scalar) -> Scalar:
    """``log S(n, t) - log n!``."""
    k = jnp.maximum(n - t, _LEAST_SHARING)
    log_z, log_h, rest = (x[0] for x in _Saddle.of(t[None], k[None], d))
    stirling = -jnp.log(2 * np.pi * k) / 2 - 1 / (12 * k)
    poisson = jnp.where(k > _LARGE_SHARING, stirling, k * jnp.log(k) - k - gammaln(k + 1))
    return t * log_h - k * log_z + poisson + rest - gammaln(t + 1)


class _TablesOnGrid(NamedTuple):
    """``S(n, t) rate ** t`` at equally spaced whole numbers ``t``, as a multiple of its peak."""

    tables: Array
    log_weights: Array

    @property
    def stride(self) -> Scalar:
        return self.tables[1] - self.tables[0]

    @classmethod
    def of(cls, n: Scalar, log_rate: Scalar, d: Scalar, most: Scalar) -> "_TablesOnGrid":
        """The terms are too large to subtract in float32, so their slopes are added up."""

        def zoom(_: Scalar, law: _TablesOnGrid) -> _TablesOnGrid:
            kept = law.log_weights > -_NEGLIGIBLE
            low = jnp.maximum(jnp.where(kept, law.tables, n).min() - law.stride, 1)
            high = jnp.minimum(jnp.where(kept, law.tables, 0).max() + law.stride, n)
            stride = jnp.maximum(jnp.ceil((high - low) / (_NODES - 1)), 1)
            tables = high - stride * jnp.arange(_NODES)[::-1]
            t = jnp.maximum(tables, 1)
            k = jnp.maximum(n - t, _LEAST_SHARING)
            saddle, middles = _Saddle.of(t, k, d), (t[1:] + t[:-1]) / 2
            smooth = saddle.log_h + saddle.log_z - jnp.log(k) + log_rate
            factorials = jnp.log((n - middles + 0.5) / (middles + 0.5))
            slopes = (smooth[1:] + smooth[:-1]) / 2 + factorials
            steps = jnp.diff(t) * slopes + jnp.diff(saddle.rest)
            # Summing outwards from the peak keeps the sums small where they matter.
            rising = jnp.arange(_NODES - 1) < jnp.cumsum(jnp.append(0.0, steps)).argmax()
            before = -lax.cumsum(jnp.where(rising, steps, 0.0), reverse=True)
            after = jnp.cumsum(jnp.where(rising, 0.0, steps))
            log_weights = jnp.append(before, 0.0) + jnp.append(0.0, after)
            return cls(tables, jnp.where(tables < 1, -jnp.inf, log_weights))

        everywhere = cls(jnp.linspace(1, most, _NODES).round(), jnp.zeros(_NODES))
        return lax.fori_loop(0, _ZOOMS, zoom, everywhere)


def log_normalizer(n: Scalar, log_rate: Scalar, d: Scalar, most: Scalar) -> Scalar:
    """``log sum_t S(n, t) rate ** t - log n!``, where no ``t`` above ``most`` matters."""
    law = _TablesOnGrid.of(n, log_rate, d, most)
    peak = law.tables[law.log_weights.argmax()]
    others = logsumexp(law.log_weights) + jnp.log(law.stride)
    return log_stirling(n, peak, d) + peak * log_rate + others


def draw_tables(key: Key, n: Scalar, log_rate: Scalar, d: Scalar, most: Scalar) -> Scalar:
    """Draw ``t`` with probability proportional to ``S(n, t) rate ** t``."""
    law, (u, v) = _TablesOnGrid.of(n, log_rate, d, most), open_uniform(key, (2,))
    node = law.tables[invert(u, jnp.exp(law.log_weights))]
    return jnp.clip(node + jnp.round((v - 0.5) * law.stride), 1, n)
