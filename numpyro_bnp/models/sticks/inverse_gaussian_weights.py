"""The normalized inverse-Gaussian distribution on the simplex."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logsumexp
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_bnp.data import inputs
from numpyro_bnp.models.sticks.mellin import log_gamma_laplace
from numpyro_bnp.models.sticks.stable_tilt import log_inverse_gaussian, log_tilt_partition
from numpyro_bnp.models.sticks.weights import StickSimplex
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import Input, Key, Shape


class NormalizedInverseGaussian(Distribution):
    r"""The distribution of independent inverse-Gaussian variables divided by their sum.

    .. math:: w_i = \frac{X_i}{\sum_j X_j}, \quad \mathrm{E}\, X_i = \mathrm{Var}\, X_i = \alpha_i

    It is due to :cite:t:`lijoi2005`. A value is shaped ``(cells,)`` and sums to 1. As for a
    Dirichlet distribution, merging cells adds their concentrations.

    :param concentration: :math:`\alpha_i > 0`, shaped ``(..., cells)``.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = StickSimplex()

    def __init__(self, concentration: Input, *, validate_args: bool | None = None) -> None:
        name = "NormalizedInverseGaussian: concentration"
        a = inputs.as_float(name, concentration)
        if not a.ndim:
            raise ValueError(f"{name} needs an entry for each cell, but is a scalar.")
        self.concentration = a if validate_args is False else inputs.positive(name, a)
        super().__init__(a.shape[:-1], a.shape[-1:], validate_args=validate_args)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        a = jnp.broadcast_to(self.concentration, self.shape(sample_shape))
        return floored(jax.nn.softmax(log_inverse_gaussian(key, a)))

    def log_prob(self, value: Input) -> Array:
        return self._log_prob(jnp.asarray(inputs.as_array("The weights", value), float))

    @validate_sample
    def _log_prob(self, value: Annotated[Array, "*batch cells"]) -> Annotated[Array, "*batch"]:
        order, log_a = self.event_shape[0] / 2, jnp.log(self.concentration)
        log_w = jnp.log(floored(value))
        log_sum = logsumexp(2 * log_a - log_w, -1)
        bessel = log_gamma_laplace(order, log_sum - np.log(4)) + gammaln(order) - order * log_sum
        return (self.concentration + log_a - 1.5 * log_w).sum(-1) + bessel - order * np.log(np.pi)

    @property
    def mean(self) -> Array:
        return self.concentration / jnp.sum(self.concentration, -1, keepdims=True)

    @property
    def variance(self) -> Array:
        total = jnp.sum(self.concentration, -1, keepdims=True)
        # The probability that two draws from the process fall in one cluster.
        tie = jnp.exp(log_tilt_partition(total, jnp.ones(()), jnp.full((), 2.0))) / 2
        return self.mean * (1 - self.mean) * tie
