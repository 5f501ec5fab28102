"""The normalized inverse-Gaussian process of Lijoi, Mena and Prünster (2005).

Each probability here is that of the stable process of index 1/2, times a factor from
``stable_tilt``. ``docs/methods/processes.md`` has the formulas.
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints
from scipy.special import expn

from numpyro_bnp.core.coordinates import LogitBeta, Sample
from numpyro_bnp.core.ordered import OrderedFields
from numpyro_bnp.data import inputs
from numpyro_bnp.models.sticks import partitions
from numpyro_bnp.models.sticks import stable_tilt as ops
from numpyro_bnp.models.sticks.urn import Urn
from numpyro_bnp.ops import sticks
from numpyro_bnp.types import AtomCounts, Input, Key, LogWeights, PerAtom, Shape

# Near this concentration its exponential overflows a float64. Beyond it, an upper bound stands for
# the mean mass that a truncation leaves out, and is within 0.2% of it.
_MOST_EXPONENT = 600


class _TiltedSticks(OrderedFields, Distribution):
    """The logits of the sticks, which depend on one another, given ``counts``."""

    arg_constraints = {
        "concentration": constraints.positive,
        "counts": constraints.independent(constraints.nonnegative, 1),
    }
    pytree_aux_fields = ("is_prior",)
    support = constraints.real_vector

    def __init__(self, concentration: Array, counts: AtomCounts) -> None:
        self.concentration, self.counts = concentration, counts
        # With no counts the normalising constant is 1, so log_prob can skip its integral.
        self.is_prior = isinstance(counts, np.ndarray) and not counts.any()
        super().__init__(counts.shape[:-1], (counts.shape[-1] - 1,), validate_args=False)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        counts = jnp.broadcast_to(self.counts, sample_shape + self.counts.shape)
        return ops.draw_sticks(key, self.concentration, counts)

    @jax.jit
    def log_prob(self, value: Annotated[Array, "*groups sticks"]) -> Array:
        a, b = sticks.posterior(*ops.stable_sticks(self.counts.shape[-1]), self.counts)
        log_prob = LogitBeta(a, b, 0.0).log_prob(value).sum(-1)
        log_prob += ops.log_tilt_sticks(self.concentration, value)
        if self.is_prior:
            return log_prob
        return log_prob - ops.log_tilt_counts(self.concentration, self.counts)


class NormalizedInverseGaussianProcess(Urn):
    r"""A process whose masses on any partition are normalised inverse-Gaussian variables.

    For a partition :math:`A_1, \dots, A_m` of the space of atoms,

    .. math::

        G(A_i) = \frac{X_i}{\sum_j X_j}, \quad
        \mathrm{E}\, X_i = \mathrm{Var}\, X_i = \alpha H(A_i),

    where the :math:`X_i` are independent and inverse-Gaussian :cite:p:`lijoi2005`. The number of
    clusters grows as the square root of the number of draws, and has a much flatter prior than a
    Dirichlet process gives. The weights are in size-biased order.

    :param concentration: :math:`\alpha > 0`. A larger value gives more clusters. It may be a latent
        site, and an array gives a batch of weight vectors.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.
    """

    event_dims = {"concentration": 0}

    def __init__(self, concentration: Input, base: Any) -> None:
        self.concentration = inputs.positive(f"{type(self).__name__}: concentration", concentration)
        super().__init__(base)

    def log_weights(self, sample: Sample, counts: AtomCounts) -> LogWeights:
        if counts.shape[-1] == 1:
            return jnp.zeros_like(counts)
        return sticks.log_weights(sample("sticks", _TiltedSticks(self.concentration, counts)))

    def _log_tilt(self, counts: AtomCounts) -> Array:
        """The log of the factor by which the tilt changes the probability of ``counts``."""
        if counts.shape[-1] == 1:
            return jnp.zeros(counts.shape[:-1])
        return ops.log_tilt_counts(self.concentration, counts)

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        stable = sticks.log_prob_counts(*ops.stable_sticks(counts.shape[-1]), counts)
        return stable + self._log_tilt(counts)

    def expected_log_weights(self, counts: AtomCounts) -> LogWeights:
        stable = sticks.posterior(*ops.stable_sticks(counts.shape[-1]), counts)
        # A mean log weight is a derivative of the labels' log probability with respect to a count.
        slopes = jax.grad(lambda n: self._log_tilt(n).sum())(counts)
        return sticks.expected_log_weights(*stable) + slopes

    def expected_remainders(self, size: int) -> np.ndarray:
        a, k = np.asarray(self.concentration, float)[..., None], np.arange(1, size + 1)
        small = np.minimum(a, _MOST_EXPONENT)
        exact, bound = 1 - k * np.exp(small) * expn(k + 2, small), (a + 2) / (a + k + 2)
        return np.where(a < _MOST_EXPONENT, exact, bound)

    def _proposal(self, sizes: PerAtom) -> tuple[np.ndarray, Array]:
        """The beta parameters of the Pitman-Yor sticks from which new orders are proposed."""
        a, b = ops.stable_sticks(len(sizes))
        return a, b + ops.nearest_pitman_yor(self.concentration, sizes)

    def draw_order(self, key: Key, sizes: PerAtom) -> Array:
        return sticks.draw_order(key, *self._proposal(sizes), sizes)

    def log_prob_order(self, sizes: PerAtom) -> Array:
        return sticks.log_prob_order(*self._proposal(sizes), sizes)

    def seat(self, key: Key, num_draws: int) -> Array:
        return ops.seat_customers(key, self.concentration, num_draws)

    def log_prob_sizes(self, sizes: Array) -> Array:
        tilt = ops.log_tilt_partition(self.concentration, (sizes > 0).sum(-1), sizes.sum(-1))
        return partitions.log_prob_sizes(0.0, 0.5, sizes) + tilt

    def log_prob_num_clusters(self, num_draws: int, most: int) -> Array:
        k = jnp.arange(most + 1.0).clip(1)
        tilt = ops.log_tilt_partition(self.concentration[..., None], k, jnp.asarray(num_draws))
        return partitions.log_prob_num_blocks(0.0, 0.5, num_draws, most) + tilt
