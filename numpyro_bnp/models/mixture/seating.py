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

# This share of merges picks its second cluster uniformly. The rest favour those near the first.
_UNIFORM_PARTNER_PROBABILITY = 0.3


class Seating(NamedTuple):
    labels: PerRow
    sizes: PerAtom
    predictors: Predictor  #: one for each slot. That of an empty slot is the prior's


def _at(tree: PyTree, i: Scalar) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), tree)


def _put(tree: PyTree, i: Scalar, new: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, i, 0), tree, new)


def _scores(predictors: Predictor, row: Rows) -> tuple[PerAtom, PerAtom]:
    return jax.vmap(lambda predictor: predictor.score(row))(predictors)


def tour(u: Array, size: int) -> PerRow:
    """Every row once, from a random start and by a random stride, given two uniform draws.

    The reverse of a tour is as likely as the tour. Unlike a shuffle, it needs no sort.
    """
    strides = np.flatnonzero(np.gcd(np.arange(size), size) == 1).astype(np.int32)
    start, pick = (u * np.array([size, len(strides)])).astype(jnp.int32)
    stride = jnp.asarray(strides)[pick]
    return (start + stride * jnp.arange(size, dtype=jnp.int32)) % size


@dataclass(frozen=True)
class Restaurant:
    """The rows of a mixture with its prior: all that stays fixed while the partition moves."""

    rows: Rows
    active: PerRow
    prior: Predictor
    concentration: Scalar
    discount: Scalar

    def visit(self, key: Key, seating: Seating, count: Scalar) -> tuple[Seating, Scalar]:
        """Redraw the labels of ``count`` rows in turn, at most all, each given the others'.

        This is algorithm 3 of Neal (2000). It also returns how many rows changed their cluster.
        """
        u = open_uniform(key, (self.rows.size + 2,))
        order = tour(u[-2:], self.rows.size)

        def step(t: Scalar, carry: tuple[Seating, Scalar, Scalar]) -> tuple:
            (labels, sizes, predictors), occupied, moved = carry
            row, active, old = _at((self.rows, self.active, labels), i := _at(order, t))
            before, size = _at((predictors, sizes), old)
            without = select(size == 1, self.prior, before.updated(row, -jnp.ones(())))
            predictors, sizes = _put((predictors, sizes), old, (without, size - 1))
            occupied -= size == 1
            opens = jnp.where(occupied > 0, self.concentration + self.discount * occupied, 1.0)
            weights = jnp.where(sizes > 0, sizes - self.discount, opens / (len(sizes) - occupied))
            scores, near = _scores(predictors, row)
            scores = jnp.where(allowed := near | (sizes == 0), scores, -jnp.inf)
            new = invert(_at(u, t), weights * jnp.exp(scores - scores.max()))
            new = jnp.where(active & _at(allowed, old), new, old)
            joined, size = _at((predictors, sizes), new)
            joined = select(new == old, before, joined.updated(row, jnp.ones(())))
            predictors, sizes = _put((predictors, sizes), new, (joined, size + 1))
            seating = Seating(_put(labels, i, new), sizes, predictors)
            return seating, occupied + (size == 0), moved + (new != old)

        start = seating, (seating.sizes > 0).sum(dtype=jnp.int32), jnp.int32(0)
        return lax.fori_loop(0, count, step, start)[::2]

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
            three = jax.vmap(lambda predictor, n: predictor.updated(row, n))(three, counts)
            return _put(sides, t, side), sizes + counts, three, log_odds

        three = jax.tree.map(lambda x: jnp.broadcast_to(x, (3, *x.shape)), self.prior)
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

        a, b, union = (_at((totals, three), i) for i in range(3))
        apart = Seating(labels, *seat(a, b))
        chances = self._partner_probs(apart, first, anchor)[second] * merged / (merged + 1)
        log_odds += jnp.log(chances * union[0] * (union[0] - 1) / (a[0] * b[0]))
        accepted = possible & (jnp.log(u[-8]) < jnp.where(split, log_odds, -log_odds))

        def take() -> Seating:
            moved = jnp.where(numbers < count, queue, size)
            new = labels.at[moved].set(jnp.where(split & (sides > 0), second, first), mode="drop")
            return Seating(new, *seat(*select(split, (a, b), (union, (0 * b[0], self.prior)))))

        return lax.cond(accepted, take, lambda: seating), split, accepted
