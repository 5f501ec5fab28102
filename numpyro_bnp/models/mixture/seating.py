"""Updates of a partition under the Pitman-Yor urn, which work through the rows one at a time.

The weights and the atoms are integrated out, and the numbers of the clusters mean nothing. Each
update is reversible, as ``collapsed.py`` needs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.predictor import Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Key, PerAtom, PerRow, PyTree, Scalar
from numpyro_bnp.ops.chunks import compact, select
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.linalg import loop_matmul

# This share of merges picks its second cluster uniformly. The rest favour those near the first.
_UNIFORM_PARTNER_PROBABILITY = 0.3


class Seating(NamedTuple):
    labels: PerRow
    sizes: PerAtom
    #: One for each slot, along the last axis. That of an empty slot is the prior's.
    predictors: Predictor


def _at(tree: PyTree, i: Scalar, axis: int = 0) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, axis % x.ndim, False), tree)


def _put(tree: PyTree, i: Scalar, new: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, i, x.ndim - 1), tree, new
    )


def _scores(predictors: Predictor, row: Rows, own: PerAtom | None = None) -> tuple[Array, Array]:
    """The row's score under each predictor. By default none of them holds it."""
    if own is None:
        return jax.vmap(lambda predictor: predictor.score(row, jnp.zeros(())), -1)(predictors)
    return jax.vmap(lambda predictor, own: predictor.score(row, own), -1)(predictors, own)


def _bounded_exp(log_odds: Array) -> Array:
    """Odds that cannot overflow. A row stays against the bound with a chance of 1e-26."""
    return jnp.exp(jnp.minimum(log_odds, 60.0))


def tour(u: Array, size: int) -> PerRow:
    """Every row once, from a random start and by a random stride, given two uniform draws.

    The reverse of a tour is as likely as the tour. Unlike a shuffle, it needs no sort.
    """
    strides = np.flatnonzero(np.gcd(np.arange(size), size) == 1).astype(np.int32)
    start, pick = (u * np.array([size, len(strides)])).astype(jnp.int32)
    stride = jnp.asarray(strides)[pick]
    return (start + stride * jnp.arange(size, dtype=jnp.int32)) % size


@dataclass
class Restaurant:
    """The rows of a mixture with its prior: all that stays fixed while the partition moves."""

    rows: Rows
    active: PerRow
    prior: Predictor
    concentration: Scalar
    discount: Scalar

    def __post_init__(self) -> None:
        self.prior_scores = jax.vmap(lambda row: self.prior.score(row, jnp.zeros(()))[0])(self.rows)

    def visit(self, key: Key, seating: Seating, count: Scalar) -> tuple[Seating, Scalar]:
        """Redraw the labels of ``count`` rows in turn, at most all, each given the others'.

        This is algorithm 3 of Neal (2000). It also returns how many rows changed their cluster.
        """
        u, v = open_uniform(key, (2, self.rows.size + 2))
        order = tour(u[-2:], self.rows.size)

        def weigh(
            seating: Seating, opens: Scalar, full: Scalar, t: Scalar
        ) -> tuple[Scalar, PerAtom, Scalar]:
            """Whether the row of turn ``t`` leaves, and its odds of each cluster and a new one."""
            row, active, old = _at((self.rows, self.active, seating.labels), i := _at(order, t))
            own = lax.optimization_barrier((jnp.arange(len(seating.sizes)) == old).astype(float))
            scores, near = _scores(seating.predictors, row, own)
            (size, score, free), fresh = (
                _at((seating.sizes, scores, near), old),
                _at(self.prior_scores, i),
            )
            alone = size == 1
            weight = jnp.where(alone, opens - self.discount, size - 1 - self.discount)
            stay = jnp.where(alone, fresh, score)
            odds = (seating.sizes - self.discount) * _bounded_exp(scores - stay)
            odds = lax.optimization_barrier(
                jnp.where(near & (seating.sizes > 0) & (own == 0), odds, 0.0)
            )
            new = jnp.where(alone | full, 0.0, opens * _bounded_exp(fresh - stay))
            leaves = _at(u, t) * (weight + new + loop_matmul(odds, jnp.ones_like(odds))) > weight
            return leaves & active & (alone | free), odds, new

        def move_one(carry: tuple[Scalar, Seating, Scalar]) -> tuple[Scalar, Seating, Scalar]:
            """Most rows stay, so an inner loop that changes nothing looks for one that leaves."""
            t, seating, moved = carry
            (labels, sizes, predictors), occupied = seating, (seating.sizes > 0).sum()
            opens, full = self.concentration + self.discount * occupied, occupied == len(sizes)
            t, leaves, odds, opening = lax.while_loop(
                lambda c: (c[0] < count) & ~c[1],
                lambda c: (c[0] + 1, *weigh(seating, opens, full, c[0])),
                (t, False, jnp.zeros_like(sizes), jnp.zeros(())),
            )
            odds = jnp.where(sizes > 0, odds, opening / (len(sizes) - occupied))
            old = _at(labels, i := _at(order, t - 1))
            new = jnp.where(leaves, invert(_at(v, t - 1), odds), old)
            row, change = _at(self.rows, i), (old != new).astype(float)

            def update(j: Scalar, slots: tuple[PerAtom, Predictor]) -> tuple[PerAtom, Predictor]:
                slot, step = jnp.where(j == 0, old, new), jnp.where(j == 0, -change, change)
                size, predictor = lax.optimization_barrier(_at(slots, slot, -1))
                predictor = select(size + step == 0, self.prior, predictor.updated(row, step))
                return _put(slots, slot, lax.optimization_barrier((size + step, predictor)))

            labels = _put(labels, i, new)
            return (
                t,
                Seating(labels, *lax.fori_loop(0, 2, update, (sizes, predictors))),
                moved + (old != new),
            )

        return lax.while_loop(
            lambda c: c[0] < count, move_one, (jnp.int32(0), seating, jnp.int32(0))
        )[1:]

    def _partner_probs(self, seating: Seating, first: Scalar, anchor: Scalar) -> PerAtom:
        """How likely each cluster is to be offered to ``first``, which holds the row ``anchor``."""
        others = (seating.sizes > 0) & (jnp.arange(len(seating.sizes)) != first)
        scores = _scores(seating.predictors, _at(self.rows, anchor))[0]
        near = jax.nn.softmax(jnp.where(others, scores, -jnp.inf))
        even = others / others.sum()
        return near + _UNIFORM_PARTNER_PROBABILITY * (even - near)

    def _allocate(
        self, u: PerRow, queue: PerRow, count: Scalar, given: PerRow, opens: Scalar
    ) -> tuple[PerRow, Array, Predictor, Scalar]:
        """Deal the first ``count`` rows of ``queue`` to two sides, each row given those before.

        :param given: by place in the queue, the side that a row must take, or -1 to draw it.
        :param opens: the urn's weight for a new cluster, while the two sides are one.
        :return: the sides; the sizes and predictors of the two sides and of their union; and the
            log of the posterior odds of the split, over the probability of dealing it.
        """

        def step(t: Scalar, carry: tuple) -> tuple:
            sides, sizes, three, log_odds = carry
            row, side = _at(self.rows, _at(queue, t)), _at(sides, t)
            weights = jnp.where(sizes > 0, sizes - self.discount, opens)
            first, second, union = _scores(three, row)[0] + jnp.log(weights)
            either = jnp.logaddexp(first, second)
            side = jnp.where(side < 0, _at(u, t) < jnp.exp(second - either), side)
            log_odds += jnp.where(t > 1, either - union, jnp.where(t == 1, second - union, 0.0))
            counts = (jnp.arange(3) != 1 - side).astype(float)
            three = jax.vmap(lambda predictor, n: predictor.updated(row, n), -1, -1)(three, counts)
            return _put(sides, t, side), sizes + counts, three, log_odds

        three = jax.tree.map(lambda x: jnp.repeat(x[..., None], 3, -1), self.prior)
        return lax.fori_loop(0, count, step, (given, jnp.zeros(3), three, jnp.zeros(())))

    def split_merge(self, key: Key, seating: Seating) -> tuple[Seating, Scalar, Scalar]:
        """Try one split or merge, by the sequential allocation of Dahl and Newcomb (2022).

        They pick two rows, called anchors, uniformly. Here the clusters are picked first, and then
        an anchor in each, so that small clusters get as many attempts as large ones.

        :return: the seating, whether a split was tried, and whether the attempt was accepted.
        """
        (labels, sizes, _), size = seating, self.rows.size
        u = open_uniform(key, (size + 8,))
        split, occupied = u[-1] < 0.5, (sizes > 0).sum()

        def pick(u: Scalar, member: PerRow) -> Scalar:
            ranks = jnp.cumsum(member, dtype=jnp.int32)
            return (ranks < u * ranks[-1]).sum(dtype=jnp.int32)

        first = pick(u[-2], sizes > 0)
        numbers, in_first = jnp.arange(size), self.active & (labels == first)
        anchor = pick(u[-3], in_first)
        partner = invert(u[-4], self._partner_probs(seating, first, anchor))
        second = jnp.where(split, jnp.argmin(sizes), partner).astype(jnp.int32)
        in_second = self.active & (labels == second)
        other = pick(u[-5], jnp.where(split, in_first & (numbers != anchor), in_second))
        possible = jnp.where(split, (occupied < len(sizes)) & (sizes[first] > 1), occupied > 1)

        order = tour(u[-7:-5], size)
        places, count = compact(
            ((in_first | in_second) & (numbers != anchor) & (numbers != other))[order]
        )
        queue = jnp.concatenate([jnp.stack([anchor, other]), order[places]])[:size]
        given = jnp.where(split & (numbers > 1), -1, in_second[queue] | (numbers == 1))
        count, merged = possible * (count + 2), occupied - ~split
        opens = self.concentration + self.discount * merged
        sides, totals, three, log_odds = self._allocate(
            u, queue, count, given.astype(jnp.int32), opens
        )

        def seat(a: PyTree, b: PyTree) -> tuple[PerAtom, Predictor]:
            return _put(_put(seating[1:], first, a), second, b)

        a, b, union = (_at((totals, three), i, -1) for i in range(3))
        apart = Seating(labels, *seat(a, b))
        chances = self._partner_probs(apart, first, anchor)[second] * merged / (merged + 1)
        log_odds += jnp.log(chances * union[0] * (union[0] - 1) / (a[0] * b[0]))
        accepted = possible & (jnp.log(u[-8]) < jnp.where(split, log_odds, -log_odds))

        def take() -> Seating:
            moved = jnp.where(numbers < count, queue, size)
            new = labels.at[moved].set(jnp.where(split & (sides > 0), second, first), mode="drop")
            return Seating(new, *seat(*select(split, (a, b), (union, (0 * b[0], self.prior)))))

        return lax.cond(accepted, take, lambda: seating), split, accepted
