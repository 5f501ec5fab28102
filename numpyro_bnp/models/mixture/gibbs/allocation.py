"""Sequential allocation: dealing the rows of a split to two sides, each row given those before it.

The first two rows, called *anchors*, found the two sides. Each later row picks a side in proportion
to a prior weight, which an *urn* gives, times its predictive density given the rows that the side
has so far. This is the proposal of Dahl and Newcomb (2022).

The two sides always add up to the rows dealt so far, so it proposes halves that together look like
the whole, however much they overlap. A fixed pair of trial clusters cannot do that.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.predictor import Predictor, scores
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.models.mixture.gibbs.attempts import Pair, favour_near
from numpyro_bnp.models.mixture.gibbs.sides import Division
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import at, compact, pick, put, take_rows
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.types import Arrays, Key, PerAtom, PerRow, PyTree, Scalar

# This share of merges picks its partner uniformly. It is large because a single row is a noisy
# guide to which cluster is near. Any positive share is exact.
_UNIFORM_PARTNER_SHARE = 0.3
# The tables that each side has before any row is dealt. It only prevents a division by zero.
_FIRST_TABLES = 1e-3


def first_anchor(u: Scalar, labels: PerRow, first: Scalar) -> Scalar:
    """The row that founds side 0, picked from the cluster ``first`` by the uniform draw ``u``."""
    return pick(u, labels == first)


def partners_of_anchor(log_densities: PerAtom, sizes: PerAtom, first: Scalar) -> PerAtom:
    """Each cluster's chance of merging into ``first``, from the first anchor's density under it."""
    return favour_near(log_densities, sizes, first, _UNIFORM_PARTNER_SHARE)


def log_anchor_odds(first: Scalar, second: Scalar) -> Scalar:
    """How much likelier a merge of clusters of these sizes is to pick its anchors than a split.

    A merge picks one row of each cluster, and a split picks two rows of their union.
    """
    return jnp.log((first + second) / first * (first + second - 1) / second)


class Queue(NamedTuple):
    """The rows of a split or a merge, in the order in which they are dealt.

    A row's *place* is its position in that order. The anchors have places 0 and 1.
    """

    numbers: PerRow  #: by place, the row's number. Those from ``length`` on are padding
    length: Scalar
    sides: PerRow  #: by place, the side that the row must take, or -1 if it is to be drawn

    @classmethod
    def of(cls, u: Annotated[Array, "2"], order: PerRow, labels: PerRow, pair: Pair) -> "Queue":
        """Pick the anchors by the uniform draws ``u``, and put the other rows in this ``order``.

        :param labels: each row's label, or -1 for a row that is left out or lies in another pool.
        """
        numbers = jnp.arange(len(labels))
        in_first, in_second = labels == pair.first, labels == pair.second
        anchor = first_anchor(u[0], labels, pair.first)
        other = pick(u[1], jnp.where(pair.split, in_first & (numbers != anchor), in_second))
        rest = (in_first | in_second) & (numbers != anchor) & (numbers != other)
        ranks, count = compact(rest[order])
        queue = jnp.concatenate([jnp.stack([anchor, other]), order[ranks]])[: len(numbers)]
        sides = jnp.where(pair.split & (numbers > 1), -1, in_second[queue] | (numbers == 1))
        return cls(queue, jnp.where(pair.possible, count + 2, 0), sides.astype(jnp.int32))

    @property
    def real(self) -> PerRow:
        """Which places hold rows."""
        return jnp.arange(len(self.numbers)) < self.length

    @property
    def free(self) -> PerRow:
        """Which places hold rows that choose their side: all but the anchors."""
        return self.real & (jnp.arange(len(self.numbers)) > 1)

    def anchor_odds(self, sides: PerRow) -> Scalar:
        """:func:`log_anchor_odds`, if its places have these sides."""
        second = (self.real * sides).sum().astype(float)
        return log_anchor_odds(self.length - second, second)

    def relabel(self, labels: PerRow, on_second: PerRow, pair: Pair) -> PerRow:
        """Label these rows as the pair's second atom where ``on_second``, and else as its first."""
        targets = jnp.where(self.real, self.numbers, len(labels))
        return labels.at[targets].set(jnp.where(on_second, pair.second, pair.first), mode="drop")


class SideUrn(Protocol):
    """A pytree that gives the next row its prior weights, from the sides of the rows so far.

    Any positive weights give an exact move. The nearer they are to the model's own, the more splits
    are accepted.
    """

    def weights(self, row: Rows) -> Array:
        """The weight of each side. A third entry, if there is one, is for their union."""

    def seated(self, row: Rows, joins: Array) -> Self:
        """The urn after this row. ``joins`` is 1 for its side and for any union, and else 0."""


class Dealt(NamedTuple):
    """The result of dealing a queue."""

    queue: Queue
    sides: PerRow  #: by place
    #: By place, the log of the row's prior weight times its predictive density, for each side.
    logits: Annotated[Array, "places sides"]
    predictors: Predictor  #: of each side, along the last axis, after all the rows
    urn: Any  #: after all the rows

    @property
    def log_prob(self) -> Scalar:
        """The log probability that a split deals these sides, less that of a merge's anchors."""
        chosen = jax.nn.log_sigmoid((2 * self.sides - 1) * (self.logits[:, 1] - self.logits[:, 0]))
        return jnp.where(self.queue.free, chosen, 0.0).sum() - self.queue.anchor_odds(self.sides)


def deal(u: PerRow, rows: Rows, prior: Predictor, queue: Queue, urn: SideUrn) -> Dealt:
    """Pass through the queue, and draw each side that it leaves open.

    A merge leaves none open, so the same pass scores the split that would undo it.

    :param u: a uniform draw for each place.
    :param prior: the predictor of a cluster with no rows.
    """
    thresholds, num_weights = logit(u), len(urn.weights(at(rows, 0)))

    def step(place: Scalar, carry: tuple) -> tuple:
        sides, logits, predictors, urn = carry
        row, side = at(rows, at(queue.numbers, place)), at(sides, place)
        found = scores(predictors, row)[0] + jnp.log(urn.weights(row))
        side = jnp.where(side < 0, at(thresholds, place) < found[1] - found[0], side)
        joins = (jnp.arange(num_weights) != 1 - side).astype(float)
        predictors = jax.vmap(lambda p, count: p.updated(row, count), -1, -1)(predictors, joins)
        sides, logits = put(sides, place, side), put(logits, place, found, 0)
        return sides, logits, predictors, urn.seated(row, joins)

    predictors = jax.tree.map(lambda x: jnp.repeat(x[..., None], num_weights, -1), prior)
    start = queue.sides, jnp.zeros((rows.size, num_weights)), predictors, urn
    return Dealt(queue, *lax.fori_loop(0, queue.length, step, start))


class GroupedUrn(NamedTuple):
    """A Chinese restaurant franchise with two dishes, so that each group has its own shares.

    A side's weight is the rows that it has in the row's group, plus its share of what the group
    borrows from the others. Tables are counted by their expected number, in place of a draw.
    """

    counts: Annotated[Array, "groups 2"]
    tables: Annotated[Array, "2"]
    concentration: Scalar  #: how many rows' worth a group borrows

    @property
    def borrowed(self) -> Annotated[Array, "2"]:
        return self.concentration * self.tables / (self.tables[0] + self.tables[1])

    def weights(self, row: Rows) -> Array:
        return at(self.counts, 0 if row.group is None else row.group) + self.borrowed

    def seated(self, row: Rows, joins: Array) -> Self:
        group = 0 if row.group is None else row.group
        return self._replace(
            counts=put(self.counts, group, at(self.counts, group) + joins, 0),
            tables=self.tables + joins * self.borrowed / self.weights(row),
        )

    def seated_together(self, added: Annotated[Array, "groups 2"]) -> Self:
        """The urn after these rows. An integral stands for the tables of all but a cell's first."""
        weights, later = self.counts + self.borrowed, jnp.maximum(added - 1, 0)
        opened = self.borrowed * ((added > 0) / weights + jnp.log1p(later / (weights + 0.5)))
        return self._replace(counts=self.counts + added, tables=self.tables + opened.sum(0))


class Deal(NamedTuple):
    """What a way of dealing gives for a queue."""

    sides: PerRow  #: by place
    counts: Annotated[Array, "groups 2"]
    statistics: PyTree  #: the family's, of each side
    log_prob: Scalar  #: as :attr:`Dealt.log_prob`


#: Takes a key, the term, the prior of the pair's two atoms, the queue and an empty urn.
Dealer = Callable[[Key, MixtureRows, Family, Queue, GroupedUrn], Deal]


def deal_in_turn(key: Key, term: MixtureRows, prior: Family, queue: Queue, urn: GroupedUrn) -> Deal:
    """Deal the rows one by one."""
    rows = term.rows
    dealt = deal(open_uniform(key, (rows.size,)), rows, take_rows(prior, 0).predictor(), queue, urn)

    def add(total: PyTree, chunk: tuple[PerRow, PerRow], fresh: PerRow) -> PyTree:
        numbers, sides = chunk
        weights = ((sides == np.arange(2)[:, None]) & fresh).astype(float)
        return prior.merge(total, prior.statistics(take_rows(rows, numbers), weights))

    blank, by_place = no_statistics(prior, rows), (queue.numbers, dealt.sides)
    statistics = fold_rows(add, blank, by_place, 2 * term.depth, limit=queue.length)
    return Deal(dealt.sides, dealt.urn.counts, statistics, dealt.log_prob)


def divide_by_dealing(
    key: Key,
    dealer: Dealer,
    clusters: Clusters,
    terms: Mapping[str, MixtureRows],
    labels: Arrays,
    prior: Family,
    pair: Pair,
) -> Division:
    """Deal the rows of a hierarchy's only term for a split, or score their sides for a merge.

    :param prior: that of the pair's two atoms.
    """
    ((site, term),), levels = terms.items(), clusters.hierarchy.levels
    level = levels[term.measure.name]
    term = replace(term, rows=jax.tree.map(jnp.asarray, term.rows))
    key, queue_key = split_key(key)
    u_anchors, u_order = open_uniform(queue_key, (2, 2))
    in_pool = term.labels_in_pool(labels[site], pair.pool)
    queue = Queue.of(u_anchors, term.dealing_order(u_order), in_pool, pair)
    concentration = jnp.ones(())
    if level.measure.parent:
        # The pair has about the same share of the parent's weight as it has of the rows.
        concentration = level.process.total.mean() * queue.length / term.labelled.sum()
    no_rows = {name: jnp.zeros((x.measure.num_groups, 2)) for name, x in levels.items()}
    urn = GroupedUrn(no_rows[term.measure.name], jnp.full(2, _FIRST_TABLES), concentration)
    dealt = dealer(key, term, prior, queue, urn)
    return Division(
        labels={site: queue.relabel(labels[site], dealt.sides > 0, pair)},
        counts=no_rows | {term.measure.name: dealt.counts},
        sizes=dealt.counts.sum(0),
        statistics=dealt.statistics,
        log_prob=dealt.log_prob,
    )
