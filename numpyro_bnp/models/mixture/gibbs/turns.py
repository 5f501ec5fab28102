"""Redrawing the labels of some sets of rows in turn, from their summaries alone.

Each draw is a Gibbs step of this package's own. It is nearest to algorithm 3 of Neal (2000), with a
set of rows in place of a row. An accelerator finds the same draws for all the sets side by side.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.types import PyTree, Scalar

C = TypeVar("C")


def redraw_in_turn(
    join: Callable[[PyTree, PyTree], PyTree],
    summaries: PyTree,
    labels: Array,
    choose: Callable[[C, Scalar, PyTree, PyTree], tuple[C, Scalar]],
    start: C,
) -> tuple[C, Array]:
    """Give each set a new label, given the labels that all the others have by its turn.

    :param join: merges two stacks of summaries, entry by entry.
    :param summaries: first, for each cluster, that of its rows outside the sets. Then one for each
        set, in the order of their present ``labels``.
    :param choose: ``choose(carry, turn, without, joined)`` gives the new carry and the set's label.
        ``without`` has each cluster's summary without the set, and ``joined`` with it.
    """
    size = len(jax.tree.leaves(summaries)[0]) - len(labels)
    rest, sets = take_rows(summaries, slice(size)), take_rows(summaries, slice(size, None))

    def put(clusters: PyTree, label: Scalar, one: PyTree) -> PyTree:
        old = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, label, 1), clusters)
        new = join(old, jax.tree.map(lambda x: x[None], one))
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, label, 0), clusters, new
        )

    def move(carry: tuple[C, PyTree], inputs: tuple) -> tuple[tuple[C, PyTree], Scalar]:
        (state, moved), (turn, one, waiting) = carry, inputs
        without = join(moved, waiting)
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), one)
        state, label = choose(state, turn, without, join(without, copies))
        return (state, put(moved, label, one)), label

    # Statistics can be merged but not subtracted. So for each set, first sum the sets that will not
    # have been redrawn by its turn. The second scan adds those that have.
    waiting = lax.scan(lambda c, x: (put(c, *x), c), rest, (labels, sets), reverse=True)[1]
    inputs = jnp.arange(len(labels)), sets, waiting
    (state, _), labels = lax.scan(move, (start, jax.tree.map(jnp.zeros_like, rest)), inputs)
    return state, labels


def redraw_together(
    join: Callable[[PyTree, PyTree], PyTree],
    summaries: PyTree,
    labels: Array,
    choose: Callable[[Array, Scalar, PyTree, PyTree], Scalar],
) -> Array:
    """The labels that :func:`redraw_in_turn` gives, found for all the sets side by side.

    All the sets choose at once, each given a guess at the choices before its turn, and their
    choices are the next guess. Each round settles at least one more set, and a guess that comes
    back unchanged is the answer. One set seldom sways another, so that takes few rounds.

    :param choose: ``choose(guess, turn, without, joined)`` gives the set's label. It may read the
        guessed labels of the sets before its turn.
    """
    count = len(labels)
    size = len(jax.tree.leaves(summaries)[0]) - count
    rest, sets = take_rows(summaries, slice(size)), take_rows(summaries, slice(size, None))
    copies = jax.tree.map(lambda x: jnp.repeat(x[:, None], size, 1), sets)
    rests = jax.tree.map(lambda x: jnp.repeat(x[None], count, 0), rest)
    join_each = jax.vmap(join)

    def others(labels: Array, direction: int) -> PyTree:
        """For each set, each cluster's summary of the earlier sets, or with -1 of the later."""

        def shifted(tree: PyTree, by: int) -> PyTree:
            edges = direction * by, -direction * by, 0
            return jax.tree.map(
                lambda x: lax.pad(x, jnp.zeros((), x.dtype), [edges] + [(0, 0, 0)] * (x.ndim - 1)),
                tree,
            )

        member = labels[:, None] == jnp.arange(size)
        total = shifted(jax.tree.map(lambda x: jnp.where(member.T, x.T, 0).T, copies), 1)
        for level in range((count - 1).bit_length()):
            total = join_each(total, shifted(total, 2**level))
        return total

    waiting = join_each(rests, others(labels, -1))

    def guess_again(carry: tuple[Scalar, Array, Scalar]) -> tuple[Scalar, Array, Scalar]:
        rounds, guess, _ = carry
        without = join_each(others(guess, 1), waiting)
        new = jax.vmap(partial(choose, guess))(
            jnp.arange(count), without, join_each(without, copies)
        )
        return rounds + 1, new, (new != guess).any() & (rounds + 1 < count)

    return lax.while_loop(lambda x: x[2], guess_again, (jnp.int32(0), labels, jnp.array(True)))[1]
