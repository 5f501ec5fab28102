"""The tables of Chinese restaurants: how many draws a child measure passes on to its parent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.scipy.special import digamma

from numpyro_bnp.ops.chunks import compact, fold_rows
from numpyro_bnp.ops.draws import open_uniform

# Beyond this many cells, it pays to pick out those that need a draw.
_FEW_CELLS = 1024


def _later_tables(key: Array, concentration: Array, customers: Array) -> Array:
    """The tables that customers 1, 2, ... open, each with probability ``c / (c + i)``.

    A geometric jump at the present probability finds the next candidate, which is kept in
    proportion to its own. The work so follows the tables, and not the customers.
    """

    def jump(carry: tuple) -> tuple:
        turn, i, tables = carry
        u, v = open_uniform(random.fold_in(key, turn), (2, *customers.shape))
        gap = -jnp.log(u) / jnp.log1p(concentration / i)
        inside = gap < customers - i
        j = jnp.where(inside, i + gap.astype(i.dtype), customers)
        opens = inside & (v * (concentration + j) < concentration + i)
        return turn + 1, j + 1, tables + opens

    start = 0, jnp.ones_like(customers), jnp.zeros_like(customers)
    return lax.while_loop(lambda carry: (carry[1] < customers).any(), jump, start)[2]


@jax.jit
def draw_tables(key: Array, concentration: Array, counts: Array) -> Array:
    """For each cell, the number of tables that ``counts`` customers occupy."""
    c, n = jnp.broadcast_to(concentration, counts.shape).ravel(), counts.astype(jnp.int32).ravel()
    tables = jnp.minimum(n, 1)
    if n.size <= _FEW_CELLS:
        tables += _later_tables(key, c, n)
    else:

        def step(tables: Array, cells: Array, fresh: Array) -> Array:
            customers = jnp.where(fresh, n[cells], 0)
            return tables.at[cells].add(
                _later_tables(random.fold_in(key, cells[0]), c[cells], customers)
            )

        cells, count = compact(n > 1)
        tables = fold_rows(step, tables, cells, 512, limit=count)
    return tables.reshape(counts.shape).astype(float)


def expected_tables(concentration: Array, counts: Array) -> Array:
    """The mean of :func:`draw_tables`. A count below 1 is taken as the chance of one customer."""
    c, n = concentration, jnp.maximum(counts, 1.0)
    return jnp.minimum(counts, 1 + jnp.maximum(c * (digamma(c + n) - digamma(c + 1)), 0.0))


def founders(
    key: Array, concentration: Array, group: Array, present: Any = True, given: Any = False
) -> Array:
    """Seat the ``present`` customers, a restaurant for each group. Returns who opened each table.

    A customer opens a table or sits beside a uniform pick of those before, so all choose at once.
    Those whose dish is ``given`` come first, and count as their own founders.
    """
    size = len(group)
    restaurant = jnp.where(present, group, jnp.iinfo(jnp.int32).max)
    given = jnp.broadcast_to(given, size)
    order, places = jnp.lexsort((~given, restaurant)), jnp.arange(size)
    first = jnp.searchsorted(restaurant[order], restaurant[order])
    u, v = random.uniform(key, (2, size))
    before = places - first
    opens = given[order] | (u * (concentration[order] + before) >= before)
    beside = order[jnp.where(opens, places, first + (v * before).astype(int))]
    pointers = jnp.zeros_like(order).at[order].set(beside)
    return lax.fori_loop(0, size.bit_length(), lambda _, p: p[p], pointers)


def seat_franchise(
    key: Array, root: Callable[[Array], Array], size: int, levels: Sequence[tuple[Any, Any]]
) -> list[Array]:
    """Each customer's dish, and then its table at each level, in order of first appearance.

    :param root: from a key to the tables of ``size`` customers of the top restaurant.
    :param levels: from the top, the concentration and the group that each customer meets.
    """
    customers = host = jnp.arange(size)
    rank, tables = customers, list[Array]()
    for i, (alpha, group) in reversed(list(enumerate(levels))):
        alpha, group = jnp.broadcast_to(alpha, size), jnp.asarray(group, jnp.int32)
        host = founders(random.fold_in(key, i + 1), alpha, group, host == customers)[host]
        rank = (jnp.cumsum(host == customers) - 1)[host]
        tables.insert(0, rank)
    return [root(random.fold_in(key, 0))[rank], *tables]
