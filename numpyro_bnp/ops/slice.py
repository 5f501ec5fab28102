"""Slice sampling of unconstrained scalars, by the shrinkage procedure of Neal (2003)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.ops.candidates import NUM_BRACKETS, Candidates
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key

# On the log scale, this spans a factor of 400. Any width is exact: a narrow one mixes slowly, and
# a wide one costs a step for each doubling.
_BRACKET_WIDTH = 6.0
# Each step about halves the bracket, so these exhaust even float64. If they find no point in the
# slice, the value stays where it was.
_MAX_STEPS = 60
# Candidates are scored at once only if they need at most so many numbers in all. Beyond that, one
# evaluation outlasts its launches. Up to the second size, each bracket gives two. Speed only.
_MOST_AT_ONCE, _MOST_FOR_TWO_TRIES = 2**23, 2**16


def slice_step(
    key: Key,
    log_density: Callable[[Array], Array],
    x: Array,
    width: float = _BRACKET_WIDTH,
    size: int | None = None,
) -> Array:
    """Shrink a randomly placed bracket of fixed width around ``x``.

    The bracket is not stepped out, so the value never changes by more than its width. An array
    holds independent scalars, for each of which ``log_density`` gives its own value.

    The first turn of the loop evaluates ``x`` itself, so that the density is compiled only once.

    :param size: about how many numbers one evaluation works on. If it is given and small, a policy
        that speculates scores all the candidates as one batch, with no loop.
    """
    if size is not None and size * NUM_BRACKETS <= _MOST_AT_ONCE and policy.current().speculates:
        candidates = Candidates.of_slice(key, jnp.shape(x), width)
        if size > _MOST_FOR_TWO_TRIES:
            candidates = candidates.halved()
        return x + candidates.shift(jax.vmap(log_density)(x + candidates.shifts))
    u = open_uniform(key, (_MAX_STEPS + 1, *jnp.shape(x)))

    def shrink(carry: tuple) -> tuple:
        i, low, high, level, found, done = carry
        y = jnp.where(i == 0, x, low + u[i] * (high - low))
        height = log_density(y)
        level = jnp.where(i == 0, height + jnp.log(u[0]), level)
        inside = (i > 0) & (height >= level) & ~done
        low, high = jnp.where(y < x, y, low), jnp.where(y > x, y, high)
        return i + 1, low, high, level, jnp.where(inside, y, found), done | inside

    def unfinished(carry: tuple) -> Array:
        i, *_, done = carry
        return ~done.all() & (i < _MAX_STEPS)

    low = x - width * u[-1]
    start = 0, low, low + width, jnp.zeros_like(low), x, jnp.zeros(low.shape, bool)
    *_, found, _ = lax.while_loop(unfinished, shrink, start)
    return found
