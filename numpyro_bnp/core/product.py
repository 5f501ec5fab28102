"""One row whose sets of columns are independent, each with its own distribution."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.types import Key, Shape


class Block(NamedTuple):
    """The columns of one factor of a product."""

    name: str
    places: tuple[int, ...]
    scalar: bool  #: whether the factor takes a single column as a scalar

    def take(self, x: Array) -> Array:
        """These columns of ``x``. Slices, unlike an index, keep a CPU's loop in one kernel."""
        if self.scalar:
            return x[..., self.places[0]]
        runs = np.split(np.array(self.places), np.flatnonzero(np.diff(self.places) != 1) + 1)
        return jnp.concatenate([x[..., run[0] : run[-1] + 1] for run in runs], -1)


def join(blocks: Sequence[Block], parts: Sequence[Array]) -> Array:
    """Whole rows from each block's columns."""
    columns = [x[..., None] if b.scalar else x for b, x in zip(blocks, parts, strict=True)]
    order = np.argsort([place for block in blocks for place in block.places])
    return jnp.concatenate([jnp.asarray(x, float) for x in columns], -1)[..., order]


class Product(Distribution):
    """A vector of floats, in which counts and the numbers of levels are whole."""

    support = constraints.real_vector
    pytree_data_fields = ("factors",)
    pytree_aux_fields = ("blocks",)

    def __init__(self, blocks: tuple[Block, ...], factors: tuple[Distribution, ...]) -> None:
        self.blocks, self.factors = blocks, factors
        batch_shape = np.broadcast_shapes(*(factor.batch_shape for factor in factors))
        size = sum(len(block.places) for block in blocks)
        super().__init__(batch_shape, (size,), validate_args=False)

    def items(self) -> Iterator[tuple[Block, Distribution]]:
        return zip(self.blocks, self.factors, strict=True)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        pairs = zip(self.factors, split_key(key, len(self.factors)), strict=True)
        return join(self.blocks, [factor.sample(key, sample_shape) for factor, key in pairs])

    def log_prob(self, value: Array) -> Array:
        total = jnp.zeros(())
        for block, factor in self.items():
            cells = block.take(value).astype(float)
            if factor.support.is_discrete:
                whole = (cells % 1 == 0).all(() if block.scalar else -1)
                total += jnp.where(whole, factor.log_prob(cells.astype(int)), -jnp.inf)
            else:
                total += factor.log_prob(cells)
        return total

    @property
    def mean(self) -> Array:
        return join(self.blocks, [factor.mean for factor in self.factors])

    @property
    def variance(self) -> Array:
        return join(self.blocks, [factor.variance for factor in self.factors])
