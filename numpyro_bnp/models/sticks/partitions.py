"""The probabilities of partitions under the Pitman-Yor urn."""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.ops.special import log_rising


def block_sizes(labels: Annotated[Array, "*batch draws"]) -> Annotated[Array, "*batch draws"]:
    """How many draws have each label. The labels are below the number of draws."""
    count = partial(jnp.bincount, length=labels.shape[-1])
    return jnp.vectorize(count, signature="(n)->(n)")(labels.astype(int))


def log_prob_sizes(
    concentration: ArrayLike, discount: ArrayLike, sizes: Annotated[Array, "*batch draws"]
) -> Annotated[Array, "*batch"]:
    """The log probability of one partition whose blocks have these sizes, followed by zeros."""
    a, d = jnp.expand_dims(concentration, -1), jnp.expand_dims(discount, -1)
    k = jnp.arange(1.0, sizes.shape[-1])
    opened = jnp.log(jnp.where(sizes[..., 1:] > 0, a + d * k, 1.0))
    opened -= jnp.where(k < sizes.sum(-1, keepdims=True), jnp.log(a + k), 0.0)
    joined = jnp.where(sizes > 1, log_rising(1 - d, jnp.maximum(sizes - 1.0, 0)), 0.0)
    return opened.sum(-1) + joined.sum(-1)


@partial(jax.jit, static_argnums=(2, 3))
def log_prob_num_blocks(
    concentration: ArrayLike, discount: ArrayLike, num_draws: int, most: int
) -> Array:
    """The log probabilities that the draws form 0, 1, ..., ``most`` blocks."""
    a, d = jnp.expand_dims(concentration, -1), jnp.expand_dims(discount, -1)
    k = jnp.arange(most + 1.0)

    def seat(log_probs: Array, i: Array) -> tuple[Array, None]:
        # Impossible numbers of blocks have no mass, so any chance will do for them.
        opens = jnp.where((k >= 1) & (k <= i), (a + d * k) / (a + i), 0.5)
        moved = jnp.roll(log_probs + jnp.log(opens), 1, -1)
        return jnp.logaddexp(log_probs + jnp.log1p(-opens), jnp.where(k > 0, moved, -jnp.inf)), None

    first = jnp.where(k == 1, 0.0, -jnp.inf) + jnp.zeros_like(a + d)
    return lax.scan(seat, first, jnp.arange(1.0, num_draws))[0]
