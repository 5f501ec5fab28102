"""Recursions over time: step by step, or in blocks that run side by side."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.types import PyTree, Scalar


class Blocks(NamedTuple):
    """How to summarise a block of steps. The step must broadcast over leading axes."""

    #: One starting carry for each state, stacked. A block turns this into its summary.
    basis: Array
    #: From the carry before a block, and the block's summary, to the carry after it.
    apply: Callable[[Array, Array], Array]


def scan_live(
    step: Callable[[Array, PyTree], tuple[Array, PyTree]],
    start: Array,
    inputs: PyTree,
    live: Annotated[Array, "steps"],
    blocks: Blocks | None = None,
    reverse: bool = False,
) -> tuple[Array, PyTree]:
    """``lax.scan``, in which the carry passes unchanged through steps that are not ``live``.

    If ``step`` gives ``None`` as its output, the new carry is the output.

    With ``blocks``, time is cut into about sqrt(T) blocks. All are summarised at once, the
    summaries give the carry at the start of each, and then all are run at once. So T steps take 3
    sqrt(T) rounds, and the work is multiplied by the number of states.
    """

    def guarded(carry: Array, pair: tuple[PyTree, Scalar]) -> tuple[Array, PyTree]:
        new, output = step(carry, pair[0])
        carry = jax.tree.map(lambda a, b: jnp.where(pair[1], a, b), new, carry)
        return carry, carry if output is None else output

    def run(carry: Array, pairs: tuple[PyTree, Array]) -> tuple[Array, PyTree]:
        return lax.scan(guarded, carry, pairs, reverse=reverse)

    if blocks is None:
        return run(start, (inputs, live))
    size, length = len(live), math.isqrt(len(live))

    def cut(x: Array) -> Array:
        padding = [(0, -size % length)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, length, *x.shape[1:])

    pairs = jax.tree.map(cut, (inputs, live))
    summaries = jax.vmap(lambda block: run(blocks.basis, block)[0])(pairs)
    end, starts = lax.scan(lambda x, s: (blocks.apply(x, s), x), start, summaries, reverse=reverse)
    outputs = jax.vmap(run)(starts, pairs)[1]
    return end, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], outputs)
