"""Updates of a partition under a Gibbs-type urn, which work through the rows one at a time.

The weights and the atoms are integrated out, and the numbers of the clusters mean nothing. Each
update is reversible, as ``collapsed.py`` needs. The loops index with ``at`` and ``put``, and have
optimisation barriers, so that a CPU compiles each as one kernel.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.protocols.predictor import Predictor, scores
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.models.mixture.gibbs import attempts
from numpyro_bnp.models.mixture.gibbs.allocation import (
    Queue,
    deal,
    first_anchor,
    log_anchor_odds,
    partners_of_anchor,
)
from numpyro_bnp.models.mixture.gibbs.attempts import Candidate, Pair
from numpyro_bnp.ops.draws import invert, open_uniform, tour
from numpyro_bnp.ops.indexing import at, compact, put, select
from numpyro_bnp.ops.linalg import loop_matmul
from numpyro_bnp.types import Key, PerAtom, PerRow, PyTree, Scalar

# Log odds are capped at this, so that their sum cannot overflow in float32. A row then stays
# against such odds with a chance of 1e-26, where the exact chance is smaller still.
_MOST_LOG_ODDS = 60.0


class Seating(NamedTuple):
    """A partition, with what is needed to score one more row under each cluster."""

    labels: PerRow
    sizes: PerAtom
    #: One for each slot, along the last axis. That of an empty slot is the prior's.
    predictors: Predictor


class _PairUrn(NamedTuple):
    """The urn's own weights for the two sides of a split, and for their union."""

    sizes: Annotated[Array, "3"]
    discount: Scalar

    def weights(self, row: Rows) -> Array:
        return jnp.where(self.sizes > 0, self.sizes - self.discount, 1.0)

    def seated(self, row: Rows, joins: Array) -> Self:
        return self._replace(sizes=self.sizes + joins)


def _capped_exp(log_odds: Array) -> Array:
    return jnp.exp(jnp.minimum(log_odds, _MOST_LOG_ODDS))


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

    def _offer(
        self, seating: Seating, openings: Array, full: Scalar, number: Scalar, u: Scalar
    ) -> tuple[Scalar, PerAtom, Scalar]:
        """Decide by the uniform draw ``u`` whether the row of this ``number`` leaves its cluster.

        :param openings: the log weight of a new cluster, if the row is now alone and if it is not.
        :param full: whether every slot has a cluster, so that none can be opened.
        :return: that decision, and the row's weights for each other cluster and for a new one.
            They are relative to its predictive density where it is.
        """
        row, old = at((self.rows, seating.labels), number)
        own = lax.optimization_barrier((jnp.arange(len(seating.sizes)) == old).astype(float))
        logits, near = scores(seating.predictors, row, own)
        size, own_score, can_leave = at((seating.sizes, logits, near), old)
        prior_score, alone = at(self.prior_scores, number), size == 1
        staying = jnp.where(alone, 1.0, size - 1 - self.discount)
        baseline = jnp.where(alone, prior_score + openings[0], own_score)
        joining = (seating.sizes - self.discount) * _capped_exp(logits - baseline)
        allowed = near & (seating.sizes > 0) & (own == 0)
        joining = lax.optimization_barrier(jnp.where(allowed, joining, 0.0))
        opening = jnp.where(alone | full, 0.0, _capped_exp(prior_score + openings[1] - baseline))
        total = staying + opening + loop_matmul(joining, jnp.ones_like(joining))
        return (u * total > staying) & (alone | can_leave), joining, opening

    def _moved(self, seating: Seating, number: Scalar, old: Scalar, new: Scalar) -> Seating:
        """The seating once a row has gone from the slot ``old`` to ``new``, which may be equal."""
        row, change = at(self.rows, number), (old != new).astype(float)

        def update(i: Scalar, slots: tuple[PerAtom, Predictor]) -> tuple[PerAtom, Predictor]:
            slot, step = jnp.where(i == 0, old, new), jnp.where(i == 0, -change, change)
            size, predictor = lax.optimization_barrier(at(slots, slot, -1))
            predictor = select(size + step == 0, self.prior, predictor.updated(row, step))
            return put(slots, slot, lax.optimization_barrier((size + step, predictor)))

        slots = lax.fori_loop(0, 2, update, (seating.sizes, seating.predictors))
        return Seating(put(seating.labels, number, new), *slots)

    def visit(self, key: Key, seating: Seating, count: Scalar) -> tuple[Seating, Scalar]:
        """Redraw the labels of ``count`` active rows in turn, at most all, each given the others'.

        This is algorithm 3 of Neal (2000). It also returns how many rows changed their cluster.
        """
        u_leave, u_choose = open_uniform(key, (2, self.rows.size + 3))
        # The tour skips the inactive rows. Its first row is then drawn anew, since one that follows
        # skipped rows would be likelier, and a tour would not be as likely as its reverse.
        order = tour(u_leave[-2:], self.rows.size)
        places, num_active = compact(self.active[order])
        order, first = order[places], (u_leave[-3] * num_active).astype(jnp.int32)

        def row_at(turn: Scalar) -> Scalar:
            place = first + turn
            return at(order, jnp.where(place < num_active, place, place - num_active))

        def move_one(carry: tuple[Scalar, Seating, Scalar]) -> tuple[Scalar, Seating, Scalar]:
            """Most rows stay, so an inner loop that changes nothing looks for one that leaves."""
            turn, seating, num_moved = carry
            occupied = (seating.sizes > 0).sum()
            vacancies = len(seating.sizes) - occupied
            openings = lax.dynamic_slice_in_dim(self.log_openings, occupied - 1, 2)
            full = vacancies == 0

            def offer(found: tuple) -> tuple:
                number, u = row_at(found[0]), at(u_leave, found[0])
                return found[0] + 1, *self._offer(seating, openings, full, number, u)

            start = turn, jnp.array(False), jnp.zeros_like(seating.sizes), jnp.zeros(())
            turn, leaves, joining, opening = lax.while_loop(
                lambda found: (found[0] < count) & ~found[1], offer, start
            )
            number, u = row_at(turn - 1), at(u_choose, turn - 1)
            weights = jnp.where(seating.sizes > 0, joining, opening / vacancies)
            old = at(seating.labels, number)
            new = jnp.where(leaves, invert(u, weights), old)
            return turn, self._moved(seating, number, old, new), num_moved + (old != new)

        start = jnp.int32(0), seating, jnp.int32(0)
        return lax.while_loop(lambda carry: carry[0] < count, move_one, start)[1:]

    def _partner_probs(self, seating: Seating, first: Scalar, anchor: Scalar) -> PerAtom:
        log_densities = scores(seating.predictors, at(self.rows, anchor))[0]
        return partners_of_anchor(log_densities, seating.sizes, first)

    def split_merge(
        self, key: Key, seating: Seating, earliness: Scalar
    ) -> tuple[Seating, Scalar, Scalar]:
        """Try one split or merge, by the sequential allocation of Dahl and Newcomb (2022).

        They pick the two anchors uniformly. Here the clusters are picked first, and then an anchor
        in each, so that small clusters get as many attempts as large ones.

        :return: the results of :func:`attempts.attempt`.
        """
        size, labels = self.rows.size, jnp.where(self.active, seating.labels, -1)
        u = open_uniform(key, (size + 4 + attempts.NUM_UNIFORMS,))
        u_rows, u_anchors, u_order, u_attempt = jnp.split(u, [size, size + 2, size + 4])

        def partners(pool: Scalar, first: Scalar) -> PerAtom:
            return self._partner_probs(seating, first, first_anchor(u_anchors[0], labels, first))

        def propose(pair: Pair) -> Candidate:
            queue = Queue.of(u_anchors, tour(u_order, size), labels, pair)
            dealt = deal(
                u_rows, self.rows, self.prior, queue, _PairUrn(jnp.zeros(3), self.discount)
            )
            # The posterior odds of the split, over the probability of dealing it, is a product over
            # the rows after the first anchor. The second anchor has no choice of side.
            one, other, both = dealt.logits.T
            gains = jnp.where(queue.free, jnp.logaddexp(one, other), other) - both
            log_odds = jnp.where(queue.real, gains, 0.0)[1:].sum()
            log_odds += at(self.log_openings, (seating.sizes > 0).sum() - pair.merge)
            sizes = dealt.urn.sizes
            log_odds += log_anchor_odds(*sizes[:2]) - attempts.early_margin(earliness, sizes[2])
            first, second, union = (at((sizes, dealt.predictors), i, -1) for i in range(3))

            def seat(labels: PerRow, first: PyTree, second: PyTree) -> Seating:
                slots = put((seating.sizes, seating.predictors), pair.first, first)
                return Seating(labels, *put(slots, pair.second, second))

            def make() -> Seating:
                new = queue.relabel(seating.labels, pair.split & (dealt.sides > 0), pair)
                empty = jnp.zeros(()), self.prior
                return seat(new, *select(pair.split, (first, second), (union, empty)))

            apart = seat(labels, first, second)
            partner_probs = self._partner_probs(apart, pair.first, queue.numbers[0])
            return Candidate(make, log_odds, partner_prob=partner_probs[pair.second])

        sizes = seating.sizes[None]
        return attempts.attempt(u_attempt, seating, sizes, propose, partners=partners, branch=False)
