"""The generalised Stirling numbers ``S(n, t)`` of a discount ``d``, and the tables that they count.

``S(n, t)`` is the total weight of the ways to seat ``n`` customers at ``t`` tables, where a table
of ``m`` weighs ``(1 - d) ... (m - 1 - d)``. The ratios ``S(n, t) / S(n, t - 1)`` have a recursion
in ``n`` that neither overflows nor cancels (Buntine and Hutter 2010).

A cell, which is one group's draws of one atom, needs a *lane* for each ``t`` up to some bound. The
cells' lanes are packed end to end, so the work follows the tables that there are. A cell that
needs too many lanes is left to ``saddle.py``.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.models.discounted import saddle
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import compact
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.ops.special import log_multichoose
from numpyro_bnp.types import Key

# Lanes are taken this many at a time, in the first of these that can hold their cell. Narrow
# batches are for speed. Beyond the widest, the approximation of ``saddle.py`` is used.
_WIDTHS = 128, 1024, 8192


class _Lanes(NamedTuple):
    cells: Array  #: out of range in the padding
    tables: Array  #: each lane's ``t``
    last: Array  #: whether it is the last of its cell
    log_ratios: Array  #: ``log S(n, t) - log S(n, t - 1)``, and 0 where ``t`` is 1


def _log_ratios(n: Array, t: Array, d: Array) -> Array:
    """The field of :class:`_Lanes`. Each turn seats one more customer in every cell."""

    def seat(i: Array, ratios: Array) -> Array:
        before = jnp.concatenate([ratios[:1], ratios[:-1]])
        above = jnp.where(t == 2, 1.0, before) * (1 + (i - d * t) * ratios)
        below = jnp.where(t == 2, i - d, 1 + (i - d * (t - 1)) * before)
        return jnp.where((t > 1) & (i < n), above / below, ratios)

    return jnp.log(lax.fori_loop(1, n.max().astype(int), seat, (t == 1).astype(d.dtype)))


def _fold_lanes(
    fn: Callable[[Array, _Lanes], Array],
    of_wide_cell: Callable[[Array], Array],
    counts: Array,
    d: Array,
    needs: Array,
) -> Array:
    """Run ``values = fn(values, lanes)`` from zeros, over the cells that need two lanes or more.

    A cell that needs more lanes than the widest batch has gets ``of_wide_cell(cell)`` instead.
    """
    needs = needs.astype(jnp.int32)
    wide, num_wide = compact(needs > _WIDTHS[-1])

    def set_wide(i: Array, values: Array) -> Array:
        return values.at[wide[i]].set(of_wide_cell(wide[i]))

    values = lax.fori_loop(0, num_wide, set_wide, jnp.zeros_like(d))

    def fold(values: Array, sizes: Array, width: int) -> Array:
        ends = jnp.cumsum(sizes)

        def batch(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            places = carry[0] + jnp.arange(width, dtype=jnp.int32)
            cells = jnp.minimum(jnp.searchsorted(ends, places, "right"), len(ends) - 1)
            real = (places < ends[-1]) & (ends[cells] <= carry[0] + width)
            t = jnp.where(real, places - ends[cells] + sizes[cells] + 1, 1)
            log_ratios = _log_ratios(real * counts[cells], t.astype(d.dtype), d[cells])
            lanes = _Lanes(
                jnp.where(real, cells, len(ends)), t, places + 1 == ends[cells], log_ratios
            )
            return carry[0] + real.sum(dtype=jnp.int32), fn(carry[1], lanes)

        return lax.while_loop(lambda carry: carry[0] < ends[-1], batch, (jnp.int32(0), values))[1]

    for narrower, width in pairwise((1, *_WIDTHS)):
        values = fold(values, jnp.where((needs > narrower) & (needs <= width), needs, 0), width)
    return values


def _accumulate(fn: Callable[[Array, Array], Array], x: Array, lanes: _Lanes) -> Array:
    """The running ``fn`` of ``x`` within each cell, by doubling."""

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shift, x = carry
        return 2 * shift, jnp.where(lanes.tables > shift, fn(x, jnp.roll(x, shift)), x)

    return lax.while_loop(lambda carry: carry[0] < lanes.tables.max(), double, (jnp.int32(1), x))[1]


def _flat(*arrays: Array) -> list[Array]:
    return [jnp.asarray(x, float).ravel() for x in jnp.broadcast_arrays(*arrays)]


@jax.custom_jvp
def _sum_of_log_ratios(counts: Array, tables: Array, d: Array) -> Array:
    def add(totals: Array, lanes: _Lanes) -> Array:
        return totals.at[lanes.cells].add(lanes.log_ratios, mode="drop")

    def wide(i: Array) -> Array:
        return saddle.log_stirling(counts[i], tables[i], d[i]) - _log_one_table(counts[i], d[i])

    return _fold_lanes(add, wide, counts, d, tables)


@_sum_of_log_ratios.defjvp
def _slope(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The loops have no reverse mode, but each cell reads only its own discount."""
    counts, tables, d = primals
    value, slope = jax.jvp(
        lambda d: _sum_of_log_ratios.fun(counts, tables, d), (d,), (jnp.ones_like(d),)
    )
    return value, slope * tangents[2]


def _log_one_table(counts: Array, d: Array) -> Array:
    """``log S(n, 1) - log n!``, and 0 where there are no customers."""
    n = jnp.maximum(counts, 1.0)
    return jnp.where(counts > 1, log_multichoose(1 - d, n - 1) - jnp.log(n), 0.0)


@jax.jit
def log_stirling(counts: Array, tables: Array, d: Array) -> Array:
    """``log S(n, t) - log n!`` for each cell."""
    later_tables = _sum_of_log_ratios(*_flat(counts, tables, d)).reshape(counts.shape)
    return _log_one_table(counts, d) + later_tables


def _most_tables(counts: Array, log_rates: Array, d: Array) -> Array:
    """A number that the tables exceed with a probability below 1e-9.

    The tables after the first are stochastically fewer than a Poisson of mean ``rate / d``, and
    than those of a Dirichlet process of concentration ``rate / (1 - d)``. The bound lies six
    standard deviations above the smaller mean, and 8 further for the skew of a small one.
    """
    rates = jnp.exp(log_rates)
    mean = rates * jnp.minimum(1 / d, jnp.log1p(counts * (1 - d) / rates) / (1 - d))
    return jnp.minimum(counts, jnp.ceil(mean + 6 * jnp.sqrt(mean) + 8))


def _log_cumulative(lanes: _Lanes, log_rates: Array) -> Array:
    """Running sums over ``t`` of ``S(n, t) rate ** t``, as multiples of the first term."""
    steps = jnp.where(lanes.tables > 1, lanes.log_ratios + log_rates[lanes.cells], 0.0)
    return _accumulate(jnp.logaddexp, _accumulate(jnp.add, steps, lanes), lanes)


@jax.jit
def log_normalizers(counts: Array, log_rates: Array, d: Array) -> Array:
    """``log sum_t S(n, t) rate ** t - log n!`` for each cell."""
    n, flat_rates, flat_d = _flat(counts, log_rates, d)

    def add(totals: Array, lanes: _Lanes) -> Array:
        found = jnp.where(lanes.last, _log_cumulative(lanes, flat_rates), 0.0)
        return totals.at[lanes.cells].add(found, mode="drop")

    def wide(i: Array) -> Array:
        total = saddle.log_normalizer(n[i], flat_rates[i], flat_d[i], needs[i])
        return total - _log_one_table(n[i], flat_d[i]) - flat_rates[i]

    needs = _most_tables(n, flat_rates, flat_d)
    totals = _fold_lanes(add, wide, n, flat_d, needs).reshape(counts.shape)
    return totals + _log_one_table(counts, d) + jnp.where(counts > 0, log_rates, 0.0)


@jax.jit
def draw_tables(key: Key, counts: Array, log_rates: Array, d: Array) -> Array:
    """For each cell, draw ``t`` with probability proportional to ``S(n, t) rate ** t``."""
    n, log_rates, d = _flat(counts, log_rates, d)
    needs = _most_tables(n, log_rates, d)

    def add(later: Array, lanes: _Lanes) -> Array:
        cumulative = _log_cumulative(lanes, log_rates)
        ends = jnp.arange(len(cumulative)) + needs[lanes.cells].astype(int) - lanes.tables
        u = open_uniform(fold_in(key, lanes.cells[0]), cumulative.shape)
        beyond = (cumulative < (cumulative + jnp.log(u))[ends]) & ~lanes.last
        return later.at[lanes.cells].add(beyond.astype(later.dtype), mode="drop")

    def wide(i: Array) -> Array:
        return saddle.draw_tables(fold_in(key, i), n[i], log_rates[i], d[i], needs[i]) - 1

    return (jnp.minimum(n, 1) + _fold_lanes(add, wide, n, d, needs)).reshape(counts.shape)
