"""Stick breaking in log space. Sticks lie along the last axis, one fewer than the weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma

from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.special import floored, log_multichoose
from numpyro_bnp.types import Key

# From this many sticks up, their logs are computed before they are summed. A CPU would otherwise
# fuse the two steps, and take the logs one at a time. It bears only on speed.
_MANY_STICKS = 2**14
# The proposal of an order takes the discount as at most this, so that a cluster of one row keeps a
# chance of every place. Its density takes the same, so the move stays exact.
_MOST_DISCOUNT = 0.999


def tail_sums(x: Array) -> Array:
    """``x[k] + x[k + 1] + ...`` along the last axis."""
    return lax.cumsum(x, x.ndim - 1, reverse=True)


def assemble(log_taken: Array, log_left: Array) -> Array:
    """Log weights from ``log v`` and ``log(1 - v)`` of each stick. The last takes what is left."""
    zero = jnp.zeros((*log_taken.shape[:-1], 1), log_taken.dtype)
    if log_left.size >= _MANY_STICKS:
        log_left = lax.optimization_barrier(log_left)
    before = jnp.concatenate([zero, jnp.cumsum(log_left, -1)], -1)
    return before + jnp.concatenate([log_taken, zero], -1)


@jax.jit
def log_weights(logits: Array) -> Array:
    """Normalised log weights from the logits of the stick fractions."""
    return jax.nn.log_softmax(assemble(jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)))


def logits(weights: Array) -> Array:
    """The inverse of :func:`log_weights`, from plain weights."""
    return jnp.log(floored(weights[..., :-1])) - jnp.log(floored(tail_sums(weights)[..., 1:]))


def pitman_yor(concentration: Array, discount: Array, size: int) -> tuple[Array, Array]:
    """The beta parameters of the sticks of ``size`` atoms. NumPy arrays stay on the host."""
    b = concentration[..., None] + discount[..., None] * np.arange(1.0, size)
    return 1 - discount[..., None] + np.zeros(b.shape), b


@jax.jit
def posterior(a: Array, b: Array, counts: Array) -> tuple[Array, Array]:
    """The parameters of Beta(a, b) sticks after ``counts`` draws of each atom."""
    return a + counts[..., :-1], b + tail_sums(counts)[..., 1:]


def expected_log_weights(a: Array, b: Array) -> Array:
    """The mean of each log weight, for independent Beta(a, b) sticks."""
    total = digamma(a + b)
    return assemble(digamma(a) - total, digamma(b) - total)


@jax.jit
def log_prob_counts(a: Array, b: Array, counts: Array) -> Array:
    """The log probability of ``counts`` given their total, with the sticks integrated out."""
    tails = tail_sums(counts)
    a, b, here, later, both = jnp.broadcast_arrays(
        a, b, counts[..., :-1], tails[..., 1:], tails[..., :-1]
    )
    parts = log_multichoose(jnp.stack([a, b, a + b]), jnp.stack([here, later, both]).astype(float))
    return jnp.where((a > 0) & (b > 0), parts[0] + parts[1] - parts[2], -jnp.inf).sum(-1)


def _cluster_rates(a: Array, sizes: Array) -> Array:
    """Each cluster's size less the discount, and zero for an empty atom."""
    return jnp.where(sizes > 0, sizes - jnp.clip(1 - a[0], 0, _MOST_DISCOUNT), 0.0)


def _empty_rates(b: Array, spoken_for: Array) -> Array:
    """The rate of the next empty atom, if the clusters and the empty atoms before it need so many
    places. It is zero if they need them all."""
    return jnp.append(b, 0.0)[jnp.maximum(spoken_for - 1, 0)]


@jax.jit
def draw_order(key: Key, a: Array, b: Array, sizes: Array) -> Array:
    """Propose an order for clusters of the given sizes: ``sizes[order]`` are the new sizes.

    The atoms take their places as they arrive. Each cluster waits an exponential time, whose rate
    is its size less the discount, while the empty atoms arrive one after another. For Pitman-Yor
    sticks that is the exact conditional law of the order, apart from the truncation. ``a`` and
    ``b`` are the sticks' beta parameters.

    The proposal is this package's own. It is a form of the size-biased permutation (Pitman and Yor
    1997), given a sample.
    """
    empty = ~(sizes > 0)
    spoken_for = len(sizes) - tail_sums(empty.astype(jnp.int32))
    rates = jnp.where(empty, _empty_rates(b, spoken_for), _cluster_rates(a, sizes))
    waits = -jnp.log(open_uniform(key, sizes.shape)) / rates
    return jnp.argsort(jnp.where(empty, jnp.cumsum(jnp.where(empty, waits, 0.0)), waits))


@jax.jit
def log_prob_order(a: Array, b: Array, sizes: Array) -> Array:
    """The log probability that :func:`draw_order` puts the clusters where they now are."""
    left, rates = tail_sums((sizes > 0).astype(jnp.int32)), _cluster_rates(a, sizes)
    empty = _empty_rates(b, jnp.arange(len(sizes)) + left)
    chances = jnp.where(sizes > 0, rates, empty) / (tail_sums(rates) + empty)
    return jnp.where(left > 0, jnp.log(chances), 0.0).sum()
