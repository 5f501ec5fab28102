"""Redrawing the labels of some sets of rows in turn, from their summaries alone.

Each draw is a Gibbs step of this package's own. It is nearest to algorithm 3 of Neal (2000), with a
set of rows in place of a row.
"""

from collections.abc import Callable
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
