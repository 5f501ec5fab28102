"""The partitions that a hierarchical Dirichlet process makes."""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from numpyro_bnp.data import inputs
from numpyro_bnp.models.sticks.partitions import log_prob_sizes
from numpyro_bnp.models.sticks.restaurant import first_appearance
from numpyro_bnp.ops.draws import seat_customers
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.special import log_rising
from numpyro_bnp.ops.tables import seat_franchise
from numpyro_bnp.types import Input, Key, Shape


class ChineseRestaurantFranchise(Distribution):
    r"""The distribution of the partitions that a hierarchical Dirichlet process makes.

    Each draw is a *customer*, who sits at a *table* in the restaurant of their group. Each table
    picks a *dish*, which is a cluster that all the groups share :cite:p:`teh2006`:

    .. math::

        \text{tables of each group} \sim \mathrm{CRP}(\alpha), \quad
        \text{dishes of all the tables} \sim \mathrm{CRP}(\gamma, d),

    where CRP is :class:`ChineseRestaurant`. A value is shaped ``(2, customers)``: each customer's
    table, and then each customer's dish. Both are numbered from 0 in order of first appearance,
    across all the restaurants.

    :param concentration: :math:`\gamma > -d`, of the urn from which tables pick their dishes.
    :param group_concentration: :math:`\alpha > 0`, of the urns from which customers pick their
        tables. All the groups share it.
    :param group: the restaurant of each customer, numbered from 0 and shaped ``(customers,)``.
    :param discount: :math:`0 \le d < 1`, of the urn of dishes. The default is no discount.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    arg_constraints = {
        "concentration": constraints.real,
        "group_concentration": constraints.positive,
        "discount": constraints.unit_interval,
    }
    pytree_data_fields = (*arg_constraints, "group")
    support = constraints.independent(first_appearance, 1)

    def __init__(
        self,
        concentration: Input,
        group_concentration: Input,
        group: Input,
        discount: Input = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        self.group = inputs.groups(f"{owner}: group", group)
        if validate_args is not False:
            inputs.pitman_yor(owner, concentration, discount)
            inputs.positive(f"{owner}: group_concentration", group_concentration)
        parameters = [
            inputs.as_float(f"{owner}: a parameter", p)
            for p in (concentration, group_concentration, discount)
        ]
        self.concentration, self.group_concentration, self.discount = promote_shapes(*parameters)
        batch_shape = np.broadcast_shapes(*(p.shape for p in parameters))
        super().__init__(batch_shape, (2, len(self.group)), validate_args=validate_args)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        def seat(key: Key, gamma: Array, alpha: Array, discount: Array) -> Array:
            root = partial(seat_customers, concentration=gamma, discount=discount, size=size)
            return jnp.stack(seat_franchise(key, root, size, [(alpha, self.group)])[::-1])

        shape, size = sample_shape + self.batch_shape, len(self.group)
        flat = [jnp.broadcast_to(getattr(self, p), shape).ravel() for p in self.arg_constraints]
        draws = jax.vmap(seat)(split_key(key, flat[0].size), *flat)
        return draws.reshape(self.shape(sample_shape))

    def log_prob(self, value: Input) -> Array:
        value = inputs.as_array("ChineseRestaurantFranchise: a value", value)
        return self._log_prob(jnp.asarray(value))

    @validate_sample
    def _log_prob(
        self, value: Annotated[Array, "*batch 2 customers"]
    ) -> Annotated[Array, "*batch"]:
        if value.shape[-2:] != self.event_shape:
            raise ValueError(
                f"ChineseRestaurantFranchise: a value needs shape {self.event_shape}, for the "
                f"tables and the dishes, not {value.shape}."
            )
        group, size = jnp.asarray(self.group), len(self.group)
        group_sizes = jnp.unique(group, return_counts=True, size=size)[1].astype(float)

        def one(value: Array, gamma: Array, alpha: Array, discount: Array) -> Array:
            tables, dishes = value.astype(int)
            table_sizes = jnp.bincount(tables, length=size)
            # A table's founder is its first customer.
            founder = jnp.full(size, size - 1).at[tables].min(jnp.arange(size))
            dish_tables = jnp.zeros(size, int).at[dishes[founder]].add(table_sizes > 0)
            by_table = jnp.log(alpha) + gammaln(jnp.maximum(table_sizes, 1.0))
            seating = jnp.where(table_sizes > 0, by_table, 0) - log_rising(alpha, group_sizes)
            # Everyone at a table must share the restaurant and the dish of its founder.
            agree = (group == group[founder[tables]]) & (dishes == dishes[founder[tables]])
            log_prob = seating.sum() + log_prob_sizes(gamma, discount, dish_tables)
            return jnp.where(agree.all() & self.support(value), log_prob, -jnp.inf)

        parameters = (getattr(self, name) for name in self.arg_constraints)
        return jnp.vectorize(one, signature="(a,n),(),(),()->()")(value, *parameters)
