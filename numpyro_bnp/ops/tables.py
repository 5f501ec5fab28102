"""The tables of Chinese restaurants: how many draws a child measure passes on to its parent.

This is the Chinese restaurant franchise of Teh, Jordan, Beal and Blei (2006). A customer is a draw
from a child, a table is a draw from its parent, and a dish is an atom. A cell is an entry of an
array of counts: one group's draws of one atom.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.typing import ArrayLike

from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import compact
from numpyro_bnp.ops.keys import fold_in, sampler_key
from numpyro_bnp.ops.special import digamma
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key

# These bear only on speed. Beyond this many cells, it pays to pick out those that need a draw.
# A policy that speculates takes the second number.
_FEW_CELLS, _FEW_CELLS_AT_ONCE = 2**10, 2**19
# It also makes this many jumps in each turn of the loop, whose every turn makes the host wait.
_JUMPS_AT_ONCE = 8
# A chunk of cells loops until its slowest has finished. This width gives a CPU chunks of 1,024.
_CELL_WIDTH = 512


def _later_tables(key: Key, concentration: Array, customers: Array) -> Array:
    """How many tables the customers after the first open, in each cell.

    Customer ``i``, counted from 0, opens one with probability ``c / (c + i)``. These probabilities
    fall, so they can be sampled by thinning: a geometric jump at the present probability finds a
    candidate, who is accepted with the ratio of their own probability to that one. The work thus
    grows with the number of tables, and not with the number of customers.
    """
    num_jumps = _JUMPS_AT_ONCE if policy.current().speculates else 1

    def jump(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        turn, i, tables = carry
        for u, v in open_uniform(fold_in(key, turn), (num_jumps, 2, *customers.shape)):
            gap = -jnp.log(u) / jnp.log1p(concentration / i)
            inside = gap < customers - i
            j = jnp.where(inside, i + jnp.floor(gap), customers)
            i, tables = j + 1, tables + (inside & (v * (concentration + j) < concentration + i))
        return turn + 1, i, tables

    start = 0, jnp.ones_like(customers), jnp.zeros_like(customers)
    return lax.while_loop(lambda carry: (carry[1] < customers).any(), jump, start)[2]


@jax.jit
def draw_tables(key: Key, concentration: Array, counts: Array) -> Array:
    """For each cell, the number of tables that ``counts`` customers occupy.

    That number has the law of Antoniak (1974), and is drawn as in the direct assignment sampler of
    Teh, Jordan, Beal and Blei (2006). The thinning that speeds it up is this package's own.
    """
    c = jnp.broadcast_to(concentration, counts.shape).ravel()
    n = jnp.floor(counts).astype(float).ravel()
    tables = jnp.minimum(n, 1)
    if n.size <= (_FEW_CELLS_AT_ONCE if policy.current().speculates else _FEW_CELLS):
        tables += _later_tables(key, c, n)
    else:

        def step(tables: Array, cells: Array, fresh: Array) -> Array:
            customers = jnp.where(fresh, n[cells], 0)
            return tables.at[cells].add(_later_tables(fold_in(key, cells[0]), c[cells], customers))

        cells, count = compact(n > 1)
        tables = fold_rows(step, tables, cells, _CELL_WIDTH, limit=count)
    return tables.reshape(counts.shape).astype(float)


def expected_tables(concentration: Array, counts: Array) -> Array:
    """The mean of :func:`draw_tables`. A count below 1 is taken as the chance of one customer."""
    c, n = concentration, jnp.maximum(counts, 1.0)
    return jnp.minimum(counts, 1 + jnp.maximum(c * (digamma(c + n) - digamma(c + 1)), 0.0))


def founders(
    key: Key,
    concentration: Array,
    group: Array,
    present: ArrayLike = True,
    given: ArrayLike = False,
) -> Array:
    """Seat the ``present`` customers in a restaurant for each group, and find who opened tables.

    A customer opens a table, or sits beside a uniform pick of the earlier customers, so all can
    choose at once. Those whose dish is ``given`` come first, and count as opening their own tables.
    Each array has an entry for each customer.

    :return: for each customer, the number of the customer who opened their table.
    """
    size = len(group)
    restaurant = jnp.where(present, group, jnp.iinfo(jnp.int32).max)
    given = jnp.broadcast_to(given, size)
    order, places = jnp.lexsort((~given, restaurant)), jnp.arange(size)
    first = jnp.searchsorted(restaurant[order], restaurant[order])
    u, v = random.uniform(sampler_key(key), (2, size))
    before = places - first
    opens = given[order] | (u * (concentration[order] + before) >= before)
    beside = order[jnp.where(opens, places, first + (v * before).astype(int))]
    pointers = jnp.zeros_like(order).at[order].set(beside)
    # Each customer points at a neighbour. Following the pointers' pointers halves every path.
    return lax.fori_loop(0, size.bit_length(), lambda _, p: p[p], pointers)


def seat_franchise(
    key: Key, root: Callable[[Key], Array], size: int, levels: Sequence[tuple[ArrayLike, ArrayLike]]
) -> list[Array]:
    """Each customer's dish, and then their table at each level, numbered by first appearance.

    :param root: given a key, it draws the tables of ``size`` customers of the top restaurant.
    :param levels: for each lower level, from the top down, the concentration and the group of each
        customer.
    """
    customers = founder = jnp.arange(size)
    rank, tables = customers, list[Array]()
    for i, (alpha, group) in reversed(list(enumerate(levels))):
        alpha, group = jnp.broadcast_to(alpha, size), jnp.asarray(group, jnp.int32)
        # Only those who opened a table at the level below are customers at this one.
        above = founders(fold_in(key, i + 1), alpha, group, founder == customers)
        founder = above[founder]
        rank = (jnp.cumsum(founder == customers) - 1)[founder]
        tables.insert(0, rank)
    return [root(fold_in(key, 0))[rank], *tables]
