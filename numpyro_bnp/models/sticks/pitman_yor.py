"""The Pitman-Yor process and its special case, the Dirichlet process."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core import checks, inputs
from numpyro_bnp.core.child import Child
from numpyro_bnp.core.types import Input, Key, Scalar
from numpyro_bnp.models.discounted.child import DiscountedChild
from numpyro_bnp.models.sticks import partitions
from numpyro_bnp.models.sticks.stick_breaking import BetaSticks
from numpyro_bnp.models.sticks.urn import GibbsTypeUrn
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.draws import seat_customers
from numpyro_bnp.ops.special import floored


class PitmanYorProcess(BetaSticks, GibbsTypeUrn):
    """Sticks ``Beta(1 - discount, concentration + k * discount)`` for ``k = 1, 2, ...``, where
    ``0 <= discount < 1`` and ``concentration > -discount``.

    Over a measure it is a level of a hierarchical Pitman-Yor process (Teh 2006).
    """

    event_dims = {"concentration": 0, "discount": 0}
    exact_order, dirichlet_child = True, False

    def __init__(self, concentration: Input, discount: Input, base: Any) -> None:
        owner = type(self).__name__
        self.concentration, self.discount = inputs.pitman_yor(owner, concentration, discount)
        super().__init__(base)

    def concentrations(self, size: int) -> tuple[Array, Array]:
        return sticks.pitman_yor(self.concentration, self.discount, size)

    def child(self) -> Child:
        if checks.is_traced(self.discount) or np.any(self.discount):
            return DiscountedChild(self.concentration, self.discount)
        return Child(self.concentration + np.zeros(np.shape(self.discount)))

    def seat(self, key: Key, num_draws: int) -> Array:
        return seat_customers(key, self.concentration, self.discount, num_draws)

    def urn_weights(self, num_draws: Scalar, truncation: int) -> tuple[Scalar, Array]:
        openings = self.concentration + self.discount * np.arange(truncation + 1.0)
        return self.discount, jnp.log(floored(openings))

    def log_prob_sizes(self, sizes: Array) -> Array:
        return partitions.log_prob_sizes(self.concentration, self.discount, sizes)

    def expected_num_clusters(self, num_draws: int) -> np.ndarray:
        a, d = (np.asarray(x, float)[..., None] for x in (self.concentration, self.discount))
        i = np.arange(1, num_draws)
        return 1 + np.cumprod((a + d + i - 1) / (a + i), -1).sum(-1)

    def log_prob_num_clusters(self, num_draws: int, most: int) -> Array:
        return partitions.log_prob_num_blocks(self.concentration, self.discount, num_draws, most)


class DirichletProcess(PitmanYorProcess):
    """Sticks ``Beta(1, concentration)``: the Pitman-Yor process with no discount.

    Over a measure it is a level of a hierarchy, with weights ``Dirichlet(concentration * base)``.
    """

    dirichlet_child = True

    def __init__(self, concentration: Input, base: Any) -> None:
        super().__init__(concentration, np.zeros(()), base)

    def child(self) -> Child:
        return Child(self.concentration)
