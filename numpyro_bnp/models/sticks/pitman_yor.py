"""The Pitman-Yor process and its special case, the Dirichlet process."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.discounted.child import DiscountedChild
from numpyro_bnp.models.sticks import partitions
from numpyro_bnp.models.sticks.stick_breaking import BetaSticks
from numpyro_bnp.models.sticks.urn import GibbsTypeUrn
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.draws import seat_customers
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import Input, Key, Scalar


class PitmanYorProcess(BetaSticks, GibbsTypeUrn):
    r"""The Pitman-Yor process, a prior whose cluster sizes follow a power law.

    .. math::

        v_k \sim \mathrm{Beta}(1 - d, \alpha + k d), \quad
        w_k = v_k \prod_{j<k} (1 - v_j), \quad \theta_k \sim H, \quad k = 1, 2, \dots

    It is due to :cite:t:`pitman1997`. With :math:`d > 0`, the number of clusters in :math:`n` rows
    grows as :math:`n^d`. Pass the process to :func:`~numpyro_bnp.measure`. Its parameters may be
    latent sites, and arrays of them give a batch of weight vectors.

    :param concentration: :math:`\alpha > -d`. A larger value gives more clusters.
    :param discount: :math:`0 \le d < 1`. A larger value gives more small clusters, and 0 gives the
        Dirichlet process.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``. A measure as the base gives a level of the
        hierarchical Pitman-Yor process :cite:p:`teh2006b`, and a process gives a nested one.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> process = bnp.PitmanYorProcess(1.0, 0.5, base)
    >>> bnp.priors.num_clusters(process, 3).round(3).tolist()  # of 0, 1, 2 and 3 clusters
    [0.0, 0.125, 0.375, 0.5]
    """

    event_dims = {"concentration": 0, "discount": 0}
    exact_order, dirichlet_child = True, False

    def __init__(self, concentration: Input, discount: Input, base: Any) -> None:
        owner = type(self).__name__
        self.concentration, self.discount = inputs.pitman_yor(owner, concentration, discount)
        #: A child with no discount has Dirichlet weights, which are far cheaper to draw.
        self.has_discount = checks.is_traced(self.discount) or bool(np.any(self.discount))
        super().__init__(base)

    def concentrations(self, size: int) -> tuple[Array, Array]:
        return sticks.pitman_yor(self.concentration, self.discount, size)

    def child(self) -> Child:
        if self.has_discount:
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
    r"""The Dirichlet process, the standard prior for an unknown number of clusters.

    .. math::

        v_k \sim \mathrm{Beta}(1, \alpha), \quad
        w_k = v_k \prod_{j<k} (1 - v_j), \quad \theta_k \sim H, \quad k = 1, 2, \dots

    The process is due to :cite:t:`ferguson1973`, and this construction to :cite:t:`sethuraman1994`.
    It is the :class:`PitmanYorProcess` with no discount. The number of clusters in :math:`n` rows
    grows as :math:`\alpha \log n`. Pass the process to :func:`~numpyro_bnp.measure`.

    :param concentration: :math:`\alpha > 0`. A larger value gives more clusters. It may be a latent
        site, and an array gives a batch of weight vectors.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``. A measure as the base gives a level of the
        hierarchical Dirichlet process :cite:p:`teh2006`, with the weights
        ``Dirichlet(concentration * base.weights)``. A process gives the nested Dirichlet process
        :cite:p:`rodriguez2008`.

    **Example**

    In this hierarchy, three groups have their own weights on five shared atoms.

    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> def model():
    ...     G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("groups", 3):
    ...         bnp.measure("G", bnp.DirichletProcess(2.0, G0))
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["G0_loc"].shape, draws["G_weights"].shape
    ((100, 5), (100, 3, 5))
    """

    dirichlet_child = True

    def __init__(self, concentration: Input, base: Any) -> None:
        super().__init__(concentration, np.zeros(()), base)

    def child(self) -> Child:
        return Child(self.concentration)
