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

# The trapezoid rule's step and its number of nodes. They bear on accuracy: the error falls
# exponentially as the step shrinks, and the integrand is negligible beyond the last node.
_STEP, _NUM_NODES = 0.1, 48
# How fast the hyperbola bends to the left, where the integrand decays. Any moderate bend gives the
# same integral.
_BEND = 0.4
# The upper half of the hyperbola, relative to the saddle point and in units of its width, and the
# rule's weights. The lower half gives the complex conjugate, and shares the first node.
_NODES = _STEP * np.arange(_NUM_NODES)
_PATH = 1j * np.sinh(_NODES) - _BEND * (np.cosh(_NODES) - 1)
_SLOPES = 1j * np.cosh(_NODES) - _BEND * np.sinh(_NODES)
_WEIGHTS = _SLOPES * np.where(_NODES > 0, _STEP, _STEP / 2) / np.pi
# The saddle point is sought by bisection on its log, within this distance of this start. That spans
# 3e-4 to 2e17, and these halvings reach the precision of a float32. The integral is the same
# through any point near it.
_FIRST_LOG_SADDLE, _LOG_SADDLE_REACH, _HALVINGS = 16.0, 24.0, 24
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
            step = _LOG_SADDLE_REACH / 2 * 0.5**i
            return log_s + jnp.where(slope > log_c, -step, step)

        shape = jnp.broadcast_shapes(log_c.shape, *(z.shape[:-1] for z in law))
        start = jnp.full(shape, _FIRST_LOG_SADDLE, float)
        return jnp.exp(lax.fori_loop(0, _HALVINGS, halve, start))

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
