"""The Chinese restaurant process, as a distribution over partitions."""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.sticks.partitions import block_sizes, log_prob_num_blocks, log_prob_sizes
from numpyro_bnp.ops.draws import seat_customers
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.types import Input, Key, Shape


class _FirstAppearance(constraints.ParameterFreeConstraint):
    """Labels that are numbered from 0 in order of first appearance."""

    is_discrete = True
    event_dim = 1

    def __call__(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        steps = jnp.diff(lax.cummax(x, x.ndim - 1))
        return (x[..., 0] == 0) & ((x >= 0) & (x % 1 == 0)).all(-1) & (steps <= 1).all(-1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.zeros_like(prototype)


first_appearance = _FirstAppearance()


class ChineseRestaurant(Distribution):
    r"""The distribution of the partition of draws from a Dirichlet or Pitman-Yor process.

    Each draw is a *customer*, and each cluster a *table*. When :math:`n` customers occupy :math:`K`
    tables, with :math:`n_k` at table :math:`k`, the next one chooses by

    .. math::

        P(\text{table } k) = \frac{n_k - d}{n + \alpha}, \quad
        P(\text{new table}) = \frac{\alpha + K d}{n + \alpha},

    as in :cite:t:`blackwell1973` and :cite:t:`pitman1995`. A value is shaped ``(num_customers,)``
    and holds each customer's table. Tables are numbered from 0 in order of first appearance, so
    that each partition has exactly one value.

    :param concentration: :math:`\alpha > -d`. An array gives a batch.
    :param num_customers: the number of draws.
    :param discount: :math:`0 \le d < 1`. The default gives the Dirichlet process.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import numpy as np
    >>> import numpyro_bnp as bnp
    >>> partitions = bnp.ChineseRestaurant(1.0, num_customers=3)
    >>> round(float(np.exp(partitions.log_prob([0, 0, 1]))), 3)
    0.167
    """

    arg_constraints = {"concentration": constraints.real, "discount": constraints.unit_interval}
    pytree_aux_fields = ("num_customers",)
    support = first_appearance

    def __init__(
        self,
        concentration: Input,
        num_customers: int,
        discount: Input = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if validate_args is not False:
            inputs.pitman_yor("ChineseRestaurant", concentration, discount)
        a = inputs.as_float("ChineseRestaurant: concentration", concentration)
        d = inputs.as_float("ChineseRestaurant: discount", discount)
        self.concentration, self.discount = promote_shapes(a, d)
        self.num_customers = checks.size("ChineseRestaurant: num_customers", num_customers)
        batch_shape = np.broadcast_shapes(a.shape, d.shape)
        super().__init__(batch_shape, (self.num_customers,), validate_args=validate_args)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        shape = sample_shape + self.batch_shape
        a, d = (jnp.broadcast_to(p, shape).ravel() for p in (self.concentration, self.discount))
        seat = jax.vmap(partial(seat_customers, size=self.num_customers))
        return seat(split_key(key, a.size), a, d).reshape(self.shape(sample_shape))

    def log_prob(self, value: Input) -> Array:
        return self._log_prob(jnp.asarray(inputs.as_array("ChineseRestaurant: a value", value)))

    @validate_sample
    def _log_prob(self, value: Annotated[Array, "*batch customers"]) -> Annotated[Array, "*batch"]:
        n = self.num_customers
        if value.shape[-1:] != (n,):
            raise ValueError(f"ChineseRestaurant: a value needs {n} labels, not {value.shape}.")
        log_prob = log_prob_sizes(self.concentration, self.discount, block_sizes(value))
        return jnp.where(self.support(value), log_prob, -jnp.inf)

    def num_tables_log_probs(self) -> Array:
        """The exact log probabilities of 0, 1, ..., ``num_customers`` occupied tables."""
        n = self.num_customers
        return log_prob_num_blocks(self.concentration, self.discount, n, n)
