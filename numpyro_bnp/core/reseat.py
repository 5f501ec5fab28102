"""New tables for a hierarchy whose labels a move has changed.

The tables are proposed from their law given a guess at the parents' weights. The guess depends on
the labels alone, so the reverse proposal has a known density too, and the Stirling numbers in the
tables' law cancel from the acceptance ratio.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import floored, log_split_ways
from numpyro_bnp.types import Arrays, Key


def _stack(old: Arrays, new: Arrays) -> Arrays:
    """Both states along a first axis, so that the work on them is compiled only once."""
    return {name: jnp.stack([x, new[name]]) for name, x in old.items()}


def _guess_parents(hierarchy: Hierarchy, own: Arrays) -> Arrays:
    """Guess the log weights of each child's parent from the counts of the rows alone.

    The guess does not depend on the order of the atoms.
    """

    def shares(counts: Array) -> Array:
        return jnp.log(floored(counts)) - jnp.log(floored(counts.sum(-1, keepdims=True)))

    counts = hierarchy.balance(own, shares)[0]
    log_weights = hierarchy.descend(counts, shares)
    return {
        name: hierarchy.levels[name].process.guess_seating_base(
            hierarchy.parent_log_weights(name, log_weights), counts[name]
        )
        for name in hierarchy.seated
    }


def _log_ratios(
    hierarchy: Hierarchy, counts: Arrays, tables: Arrays, guess: Arrays, places: Array | slice
) -> Arrays:
    """By level and group, the log of the tables' target density over their proposal density.

    It covers the atoms at ``places``, and leaves out the prior of the root's counts.
    """
    scores = {}
    for name, level in hierarchy.levels.items():
        # The laws are those of counts, and the labels are one of the sequences with those counts.
        # So divide by the multinomial coefficient, taking all the other atoms as one.
        n, total = counts[name][..., places], counts[name].sum(-1)
        parts = jnp.concatenate([n, (total - n.sum(-1))[..., None]], -1)
        scores[name] = log_split_ways(jnp.cumsum(parts, -1) - parts, parts).sum(-1)
        if name in guess:
            parent, seated = guess[name][..., places], tables[name][..., places]
            scores[name] += level.process.log_prob_cells(parent, seated, n)
            scores[name] += level.process.log_prob_totals(tables[name], counts[name])
    return scores


def reseat(
    key: Key,
    hierarchy: Hierarchy,
    own: Arrays,
    tables: Arrays,
    new_own: Arrays,
    pool: Array | None = None,
    places: Array | None = None,
) -> tuple[Arrays, Array]:
    """Draw new tables, now that the rows' counts have changed from ``own`` to ``new_own``.

    :param pool: the one pool that changed. By default, tables are drawn in all of them.
    :param places: the labels of the two atoms that changed. By default all are drawn, as they also
        are in a hierarchy with transitions, where two states lead to all the others.
    :return: all the tables, and their part of the move's log acceptance ratio.
    """
    keys = Keys(key)
    guesses = jax.vmap(partial(_guess_parents, hierarchy))(_stack(own, new_own))
    new_guess = take_rows(guesses, 1)
    columns: Array | slice = slice(None) if hierarchy.transitions or places is None else places

    def in_pool(name: str) -> Array:
        measure = hierarchy.levels[name].measure
        shape = measure.group_log_weights.shape[:-1]
        if pool is None:
            return jnp.ones(shape, bool)
        return (measure.pool_of_group == pool).reshape(shape)

    def seat(name: str, counts: Array) -> Array:
        process = hierarchy.levels[name].process
        drawn = process.draw_tables(keys(), new_guess[name][..., columns], counts[..., columns])
        old = tables[name]
        return jnp.where(in_pool(name)[..., None], old.at[..., columns].set(drawn), old)

    new_counts, new_tables = hierarchy.ascend(new_own, seat)
    counts = _stack(hierarchy.counts(own, tables), new_counts)
    both = jax.vmap(partial(_log_ratios, hierarchy, places=columns))(
        counts, _stack(tables, new_tables), guesses
    )
    changes = [jnp.where(in_pool(name), new - old, 0.0).sum() for name, (old, new) in both.items()]
    return new_tables, sum(changes, jnp.zeros(()))
