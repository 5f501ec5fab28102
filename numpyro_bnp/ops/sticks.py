"""Stick breaking in log space. Sticks lie along the last axis, one fewer than the weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma

from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.special import floored, log_multichoose
from numpyro_bnp.types import Key, Scalar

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


def _place_odds(a: Array, b: Array, clusters: Array, rows: Array) -> tuple[Array, Array]:
    """The odds of filling a place against leaving it empty, given the clusters and rows to come."""
    discount = jnp.clip(1 - a, 0, _MOST_DISCOUNT)
    return rows - clusters * discount, b + (clusters - 1) * discount


@jax.jit
def draw_order(key: Key, a: Array, b: Array, sizes: Array) -> Array:
    """Propose an order for clusters of the given sizes: ``sizes[order]`` are the new sizes.

    Each place in turn is left empty, or given one of the remaining clusters with probability
    proportional to its size less the discount. For Pitman-Yor sticks that is the exact conditional
    law of the order, apart from the truncation. ``a`` and ``b`` are the sticks' beta parameters.

    The proposal is this package's own. It is a form of the size-biased permutation (Pitman and Yor
    1997), given a sample.
    """
    size = sizes.shape[0]
    u_queue, u_empty = open_uniform(key, (2, size))
    discount = jnp.clip(1 - a[0], 0, _MOST_DISCOUNT)
    queue = jnp.argsort(jnp.where(sizes > 0, -jnp.log(u_queue) / (sizes - discount), jnp.inf))
    rows_left, total = tail_sums(sizes[queue]), (sizes > 0).sum()

    def place(placed: Array, inputs: tuple[Scalar, Scalar, Scalar]) -> tuple[Array, Array]:
        k, u, b_k = inputs
        left = total - placed
        fill, empty = _place_odds(a[0], b_k, left, rows_left[placed])
        filled = (left > 0) & ((left == size - k) | (u * (fill + empty) < fill))
        return placed + filled, jnp.where(filled, placed, total + k - placed)

    places = jnp.arange(size), u_empty, jnp.append(b, 1.0)
    return queue[lax.scan(place, jnp.zeros_like(total), places)[1]]


@jax.jit
def log_prob_order(a: Array, b: Array, sizes: Array) -> Array:
    """The log probability that :func:`draw_order` puts the clusters where they now are."""
    size = sizes.shape[0]
    left = tail_sums((sizes > 0).astype(jnp.int32))
    fill, empty = _place_odds(a[0], jnp.append(b, 1.0), left, tail_sums(sizes))
    chosen = jnp.where(sizes > 0, _place_odds(a[0], b[0], jnp.ones(()), sizes)[0], empty)
    total = jnp.where(left == size - jnp.arange(size), fill, fill + empty)
    return jnp.where(left > 0, jnp.log(chosen / total), 0.0).sum()
