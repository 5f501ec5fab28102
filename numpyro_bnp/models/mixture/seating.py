"""Updates of a partition under a Gibbs-type urn, which work through the rows one at a time.

The weights and the atoms are integrated out, and the numbers of the clusters mean nothing. Each
update is reversible, as ``collapsed.py`` needs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.predictor import Predictor, scores
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Key, PerAtom, PerRow, PyTree, Scalar
from numpyro_bnp.models.mixture.allocation import (
    Queue,
    allocate,
    eager_margin,
    log_anchor_odds,
    partner_probs,
)
from numpyro_bnp.ops.chunks import at, pick, put, select
from numpyro_bnp.ops.draws import invert, open_uniform, tour
from numpyro_bnp.ops.linalg import loop_matmul


class Seating(NamedTuple):
    labels: PerRow
    sizes: PerAtom
    #: One for each slot, along the last axis. That of an empty slot is the prior's.
    predictors: Predictor


def _bounded_exp(log_odds: Array) -> Array:
    """Odds that cannot overflow. A row stays against the bound with a chance of 1e-26."""
    return jnp.exp(jnp.minimum(log_odds, 60.0))


@dataclass
class Restaurant:
    """The rows of a mixture with its prior: all that stays fixed while the partition moves."""

    rows: Rows
    active: PerRow
    prior: Predictor
    discount: Scalar
    log_openings: Array  #: the log weight of a new cluster, by the number of other clusters

    def __post_init__(self) -> None:
        self.prior_scores = jax.vmap(lambda row: self.prior.score(row, jnp.zeros(()))[0])(self.rows)

    def visit(self, key: Key, seating: Seating, count: Scalar) -> tuple[Seating, Scalar]:
        """Redraw the labels of ``count`` rows in turn, at most all, each given the others'.

        This is algorithm 3 of Neal (2000). It also returns how many rows changed their cluster.
        """
        u, v = open_uniform(key, (2, self.rows.size + 2))
        order = tour(u[-2:], self.rows.size)

        def weigh(
            seating: Seating, opens: Array, full: Scalar, t: Scalar
        ) -> tuple[Scalar, PerAtom, Scalar]:
            """Whether the row of turn ``t`` leaves, and its odds of each cluster and a new one."""
            row, active, old = at((self.rows, self.active, seating.labels), i := at(order, t))
            own = lax.optimization_barrier((jnp.arange(len(seating.sizes)) == old).astype(float))
            logits, near = scores(seating.predictors, row, own)
            (size, score, free), fresh = (
                at((seating.sizes, logits, near), old),
                at(self.prior_scores, i),
            )
            alone = size == 1
            weight = jnp.where(alone, 1.0, size - 1 - self.discount)
            stay = jnp.where(alone, fresh + opens[0], score)
            odds = (seating.sizes - self.discount) * _bounded_exp(logits - stay)
            odds = lax.optimization_barrier(
                jnp.where(near & (seating.sizes > 0) & (own == 0), odds, 0.0)
            )
            new = jnp.where(alone | full, 0.0, _bounded_exp(fresh + opens[1] - stay))
            leaves = at(u, t) * (weight + new + loop_matmul(odds, jnp.ones_like(odds))) > weight
            return leaves & active & (alone | free), odds, new

        def move_one(carry: tuple[Scalar, Seating, Scalar]) -> tuple[Scalar, Seating, Scalar]:
            """Most rows stay, so an inner loop that changes nothing looks for one that leaves."""
            t, seating, moved = carry
            (labels, sizes, predictors), occupied = seating, (seating.sizes > 0).sum()
            opens = lax.dynamic_slice_in_dim(self.log_openings, occupied - 1, 2)
            full = occupied == len(sizes)
            t, leaves, odds, opening = lax.while_loop(
                lambda c: (c[0] < count) & ~c[1],
                lambda c: (c[0] + 1, *weigh(seating, opens, full, c[0])),
                (t, jnp.array(False), jnp.zeros_like(sizes), jnp.zeros(())),
            )
            odds = jnp.where(sizes > 0, odds, opening / (len(sizes) - occupied))
            old = at(labels, i := at(order, t - 1))
            new = jnp.where(leaves, invert(at(v, t - 1), odds), old)
            row, change = at(self.rows, i), (old != new).astype(float)

            def update(j: Scalar, slots: tuple[PerAtom, Predictor]) -> tuple[PerAtom, Predictor]:
                slot, step = jnp.where(j == 0, old, new), jnp.where(j == 0, -change, change)
                size, predictor = lax.optimization_barrier(at(slots, slot, -1))
                predictor = select(size + step == 0, self.prior, predictor.updated(row, step))
                return put(slots, slot, lax.optimization_barrier((size + step, predictor)))

            labels = put(labels, i, new)
            return (
                t,
                Seating(labels, *lax.fori_loop(0, 2, update, (sizes, predictors))),
                moved + (old != new),
            )

        return lax.while_loop(
            lambda c: c[0] < count, move_one, (jnp.int32(0), seating, jnp.int32(0))
        )[1:]

    def _partner_probs(self, seating: Seating, first: Scalar, anchor: Scalar) -> PerAtom:
        nearness = scores(seating.predictors, at(self.rows, anchor))[0]
        return partner_probs(nearness, seating.sizes, first)

    def split_merge(
        self, key: Key, seating: Seating, eager: Scalar
    ) -> tuple[Seating, Scalar, Scalar]:
        """Try one split or merge, by the sequential allocation of Dahl and Newcomb (2022).

        They pick two rows, called anchors, uniformly. Here the clusters are picked first, and then
        an anchor in each, so that small clusters get as many attempts as large ones.

        :return: the seating, whether a split was tried, and whether the attempt was accepted.
        """
        (labels, sizes, _), u = seating, open_uniform(key, (self.rows.size + 8,))
        split, occupied, first = u[-1] < 0.5, (sizes > 0).sum(), pick(u[-2], sizes > 0)
        anchor = pick(u[-3], in_first := self.active & (labels == first))
        partner = invert(u[-4], self._partner_probs(seating, first, anchor))
        second = jnp.where(split, jnp.argmin(sizes), partner).astype(jnp.int32)
        possible = jnp.where(split, (occupied < len(sizes)) & (sizes[first] > 1), occupied > 1)
        queue = Queue.of(
            u[-5],
            tour(u[-7:-5], self.rows.size),
            anchor,
            in_first,
            self.active & (labels == second),
            split,
        )
        queue, merged = queue._replace(length=possible * queue.length), occupied - ~split

        def weigh(sizes: Array, row: Rows) -> Array:
            return jnp.where(sizes > 0, sizes - self.discount, 1.0)

        sides, logits, three, totals = allocate(
            u, self.rows, self.prior, queue, jnp.zeros(3), weigh, lambda n, _, joins: n + joins
        )
        # The posterior odds of the split, over the probability of dealing it, is a product by row.
        places, (one, other, union) = jnp.arange(self.rows.size), logits.T
        gains = jnp.where(places > 1, jnp.logaddexp(one, other), other) - union
        log_odds = jnp.where((places > 0) & (places < queue.length), gains, 0.0).sum()
        log_odds += at(self.log_openings, merged)

        def seat(a: PyTree, b: PyTree) -> tuple[PerAtom, Predictor]:
            return put(put(seating[1:], first, a), second, b)

        a, b, whole = (at((totals, three), i, -1) for i in range(3))
        apart = Seating(labels, *seat(a, b))
        chances = self._partner_probs(apart, first, anchor)[second] * merged / (merged + 1)
        log_odds += jnp.log(chances) + log_anchor_odds(a[0], b[0]) - eager_margin(eager, whole[0])
        accepted = possible & (jnp.log(u[-8]) < jnp.where(split, log_odds, -log_odds))

        def take() -> Seating:
            new = labels.at[queue.targets].set(
                jnp.where(split & (sides > 0), second, first), mode="drop"
            )
            return Seating(new, *seat(*select(split, (a, b), (whole, (0 * b[0], self.prior)))))

        return lax.cond(accepted, take, lambda: seating), split, accepted
