"""``E exp(-c / X)`` for a product ``X`` of gamma and beta variables.

By Mellin inversion it is the integral of ``Gamma(s) c^-s E X^s / (2 pi i)`` up a vertical line in
the complex plane. We bend that line into a hyperbola through the integrand's saddle point, and use
the trapezoid rule. On that path the integrand neither oscillates nor leaves the range of a float.
For a single gamma variable the result is a Bessel function.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, gammaln

from numpyro_bnp.ops.special import stirling_error

# The upper half of the hyperbola, relative to the saddle point and in units of its width, and the
# trapezoid rule's weights. The lower half gives the complex conjugate.
_NODES = np.arange(48) / 10
_PATH = 1j * np.sinh(_NODES) - 0.4 * (np.cosh(_NODES) - 1)
_WEIGHTS = (1j * np.cosh(_NODES) - 0.4 * np.sinh(_NODES)) * np.where(_NODES, 0.1, 0.05) / np.pi
# For a saddle point beyond this, the Gaussian approximation of the integrand is exact to rounding,
# whereas float32 would lose the complex phases along the path.
_GAUSSIAN_BEYOND = 1e6
# Stirling's series needs a large argument, so Gamma(z + 1) = z Gamma(z) is applied this many times.
_STIRLING_SHIFT = 8


def _log_gamma_ratio(z: Array, d: Array) -> Array:
    """``log Gamma(z + d) - log Gamma(z)`` by Stirling's series, for a complex ``d`` too."""
    steps = jnp.log1p(d[..., None] / (z[..., None] + np.arange(_STIRLING_SHIFT))).sum(-1)
    z = z + _STIRLING_SHIFT
    main = (z + d - 0.5) * jnp.log1p(d / z) + d * (jnp.log(z) - 1)
    return main + stirling_error(z + d) - stirling_error(z) - steps


class GammaProduct(NamedTuple):
    """A positive variable ``X``, given by its moments.

    ``E X^s`` is a product with one factor for each entry ``z`` along the last axis of each field.
    """

    above: Array  #: each gives the factor ``Gamma(z + s) / Gamma(z)``
    below: Array  #: each gives the factor ``Gamma(z) / Gamma(z + s)``
    poles: Array  #: each gives the factor ``z / (z + s)``

    def tilted(self, s: Array) -> "GammaProduct":
        """The variable whose density is that of ``X`` reweighted by ``X^s``."""
        return GammaProduct(*(z + s[..., None] for z in self))

    def log_moment(self, s: Array) -> Array:
        s = s[..., None]
        gammas = _log_gamma_ratio(self.above, s).sum(-1) - _log_gamma_ratio(self.below, s).sum(-1)
        return gammas - jnp.log1p(s / self.poles).sum(-1)

    def _derivative(
        self, of_gamma: Callable[[Array], Array], of_pole: Callable[[Array], Array]
    ) -> Array:
        """A derivative of :meth:`log_moment` at 0, given that of each kind of log factor."""
        gammas = of_gamma(self.above).sum(-1) - of_gamma(self.below).sum(-1)
        return gammas + of_pole(self.poles).sum(-1)

    @jax.jit
    def saddle(self, log_c: Array) -> Array:
        """The real ``s`` that minimises ``Gamma(s) c^-s E X^s``, found by bisection on ``log s``.

        Reweighting ``X`` by ``X^s`` then has much the same effect as reweighting it by
        ``exp(-c / X)``.
        """
        law, log_c = lax.stop_gradient((self, log_c))

        def halve(i: Array, log_s: Array) -> Array:
            s = jnp.exp(log_s)
            slope = digamma(s) + law.tilted(s)._derivative(digamma, lambda z: -1 / z)
            return log_s + jnp.where(slope > log_c, -12.0, 12.0) * 0.5**i

        shape = jnp.broadcast_shapes(log_c.shape, *(z.shape[:-1] for z in law))
        return jnp.exp(lax.fori_loop(0, 24, halve, jnp.full(shape, 16.0, float)))

    @jax.jit
    def log_laplace(self, log_c: Array) -> Array:
        """``log E exp(-c / X)``."""

        def trigamma(z: Array) -> Array:  # rough, as it only sets the width of the path
            return z**-2 + 1 / (z + 0.5)

        s = self.saddle(log_c)
        tilted = self.tilted(s)
        curvature = trigamma(s) + tilted._derivative(trigamma, lambda z: z**-2)
        width, axes = lax.stop_gradient(curvature**-0.5), tuple(range(1, s.ndim + 1))
        d = jnp.where(s > _GAUSSIAN_BEYOND, 0.0, width) * np.expand_dims(_PATH, axes)
        change = _log_gamma_ratio(s, d) + tilted.log_moment(d) - d * log_c
        area = (jnp.exp(change) * np.expand_dims(_WEIGHTS, axes)).imag.sum(0)
        area = width * jnp.where(s > _GAUSSIAN_BEYOND, (2 * np.pi) ** -0.5, area)
        return gammaln(s) + self.log_moment(s) - s * log_c + jnp.log(area)


def log_gamma_laplace(shape: float, log_c: Array) -> Array:
    """``log E exp(-c / X)`` for ``X ~ Gamma(s)``, where ``s`` is ``shape``.

    With the Bessel function ``K``, that is ``log(2 c^(s/2) K_s(2 sqrt c) / Gamma(s))``.
    """
    return GammaProduct(jnp.full(1, shape, float), jnp.ones(0), jnp.ones(0)).log_laplace(log_c)
