"""Redrawing many people's haplotypes at once, where a loop over them would leave a device idle.

Each of a few rounds takes a random share of the people. An atom that any of the others uses is
*anchored*, and is drawn from its posterior. Every other atom stays integrated out. The people of
the round are then independent, unless two of them use the same atom that is not anchored.

Each is offered a draw from their own conditional, as ``pairs`` makes it. They *claim* the atoms
that are not anchored, in both their present pair and their offer. Those who share no claim with
anyone exchange the two. That leaves every claim as it was, so it is its own inverse. It also keeps
the joint probability of the state and the offers, and therefore the posterior.

The scheme is this package's own. Its anchored atoms are drawn as in the blocked sampler of Ishwaran
and James (2001).
"""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.models.haplotypes import pairs
from numpyro_bnp.models.haplotypes.alleles import Alleles
from numpyro_bnp.models.haplotypes.pairs import People, Predict
from numpyro_bnp.ops.chunks import map_each
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import at, select, take_rows
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.types import Key

#: A sweep has this many rounds, however many the people. Any number is exact. With fewer, more
#: people contest the same atoms and so stay as they are.
ROUNDS = 8

#: From every slot's counts of ones and of zeros, to the law of an allele under a draw of its atom.
DrawAtoms = Callable[[Key, Array, Array], Alleles]
PerChromosome = Annotated[Array, "people 2"]


def _totals(people: People, num_slots: int) -> tuple[Array, Array]:
    """Each slot's chromosomes and its counts of alleles. People with no data count for nothing."""
    slots = (people.first_slot[:, None] + people.labels).ravel()
    tallies = pairs.tally(people.alleles, people.seen).reshape(len(slots), 2, -1)
    counted = jnp.repeat(people.seen.any(1), 2).astype(jnp.int32)
    return jax.tree.map(lambda x: jax.ops.segment_sum(x, slots, num_slots), (counted, tallies))


def uncontested(
    old: PerChromosome, new: PerChromosome, counted: Array, anchored: Array, eager: ArrayLike
) -> Annotated[Array, "people"]:
    """Who may move from their ``old`` slots to their ``new`` ones.

    :param eager: above 0, an empty atom goes to its first claimant, which is not exact.
    """
    count, slots = len(old), jnp.c_[old, new]
    claims, me = ~anchored[slots] & counted[:, None], jnp.arange(count)[:, None]
    places, blank = jnp.where(claims, slots, len(anchored)), jnp.zeros(len(anchored), me.dtype)

    def least(ranks: Array) -> Array:
        return (blank + count).at[places].min(ranks, mode="drop")[slots]

    alone = (least(me) == me) & (least(-me) == -me)
    first = least(me - count * np.array([1, 1, 0, 0])) % count == me  # present holders come first
    return (~claims | jnp.where(jnp.greater(eager, 0), first | (np.arange(4) < 2), alone)).all(1)


def rephase(
    key: Key,
    predict: Predict,
    draw_atoms: DrawAtoms,
    people: People,
    num_pools: int,
    eager: ArrayLike,
) -> tuple[Array, Array]:
    """New labels and alleles for everyone. The arguments are as for :func:`pairs.rephase`."""
    (count, size), markers = people.log_weights.shape, people.seen.shape[1]
    num_slots, num_rounds, runs = num_pools * size, min(ROUNDS, count), pairs.runs_read(people)
    width = pairs.SHORTLIST * (pairs.RUN * size + 16 * markers)
    if num_pools > 1:  # each person takes a copy of the atoms of their own pool
        width += 2 * markers * size

    def one_round(carry: tuple, inputs: tuple[Key, Array]) -> tuple[tuple, None]:
        (labels, alleles, (sizes, counts)), (key, numbers) = carry, inputs
        some = take_rows(people._replace(labels=labels, alleles=alleles), numbers)
        (atoms_key, key), before = split_key(key), _totals(some, num_slots)
        anchored, drawn = sizes > before[0], draw_atoms(atoms_key, counts[:, 0], counts[:, 1])

        def given(slot: Array, ones: Array, zeros: Array) -> Alleles:
            return select(at(anchored, slot), at(drawn, slot), predict(slot, ones, zeros))

        atoms = pairs.Atoms.of(given, sizes, jnp.zeros_like(counts))
        empty = ~anchored[some.first_slot[:, None] + jnp.arange(size)]
        log_weights = some.log_weights + pairs.bonuses(some, eager)[:, None] * empty
        tempted = pairs.uniforms(key, some), some._replace(log_weights=log_weights)
        offers = map_each(lambda x: pairs.redraw(x[0], given, atoms, x[1], runs), tempted, width)
        old, new = (some.first_slot[:, None] + x for x in (some.labels, offers[0]))
        moves = uncontested(old, new, some.seen.any(1), anchored, eager)
        # An offer has its two labels exchanged, so those who stay exchange theirs too.
        some = some._replace(
            labels=jnp.where(moves[:, None], offers[0], some.labels[:, ::-1]),
            alleles=jnp.where(moves[:, None, None], offers[1], some.alleles[:, ::-1]),
        )
        totals = jax.tree.map(
            lambda x, a, b: x - a + b, (sizes, counts), before, _totals(some, num_slots)
        )
        return (
            labels.at[numbers].set(some.labels),
            alleles.at[numbers].set(some.alleles),
            totals,
        ), None

    order_key, key = split_key(key)
    # If the rounds do not divide the people, some people go twice, but never in one round.
    shuffled = jnp.argsort(open_uniform(order_key, (count,)))
    rounds = jnp.resize(shuffled, (num_rounds, -(-count // num_rounds)))
    start = people.labels, people.alleles, _totals(people, num_slots)
    return lax.scan(one_round, start, (split_key(key, num_rounds), rounds))[0][:2]
