"""Sequential allocation: dealing the rows of a split to two sides, each row given those before it.

The first two rows, called *anchors*, found the two sides. This is the proposal of Dahl and Newcomb
(2022). The two sides always add up to the rows dealt so far, so it proposes halves that together
look like the whole, however much they overlap. A fixed pair of trial clusters cannot do that.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logit

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.predictor import Predictor, scores
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.core.types import Arrays, Key, PerAtom, PerRow, PyTree, Scalar
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.mixture.sides import Division
from numpyro_bnp.ops.chunks import at, compact, fold_rows, pick, put, take_rows
from numpyro_bnp.ops.draws import open_uniform

U = TypeVar("U")

# This share of merges picks its second cluster uniformly. The rest favour those near the first.
_UNIFORM_PARTNER_PROBABILITY = 0.3
_MARGIN_PER_ROW, _ROWS_WITHOUT_MARGIN = 0.08, 5000


class Queue(NamedTuple):
    """The rows of a split or a merge, in the order in which they are dealt."""

    numbers: PerRow  #: the anchors, then the others, then padding
    length: Scalar
    sides: PerRow  #: by place, the side that a row must take, or -1 to draw it

    @classmethod
    def of(
        cls,
        u: Scalar,
        order: PerRow,
        anchor: Scalar,
        in_first: PerRow,
        in_second: PerRow,
        split: Scalar,
    ) -> "Queue":
        """The second anchor is uniform in the second cluster, or for a split in the first."""
        numbers = jnp.arange(len(in_first))
        other = pick(u, jnp.where(split, in_first & (numbers != anchor), in_second))
        rest = (in_first | in_second) & (numbers != anchor) & (numbers != other)
        places, count = compact(rest[order])
        queue = jnp.concatenate([jnp.stack([anchor, other]), order[places]])[: len(numbers)]
        sides = jnp.where(split & (numbers > 1), -1, in_second[queue] | (numbers == 1))
        return cls(queue, count + 2, sides.astype(jnp.int32))

    @property
    def targets(self) -> PerRow:
        """The rows' numbers, with the padding out of range."""
        size = len(self.numbers)
        return jnp.where(jnp.arange(size) < self.length, self.numbers, size)


def partner_probs(nearness: PerAtom, sizes: PerAtom, first: Scalar) -> PerAtom:
    """How likely each cluster is to be offered to ``first`` for a merge.

    :param nearness: the log density, under each cluster, of the anchor in ``first``.
    """
    others = (sizes > 0) & (jnp.arange(len(sizes)) != first)
    near = jax.nn.softmax(jnp.where(others, jnp.nan_to_num(nearness), -jnp.inf))
    return near + _UNIFORM_PARTNER_PROBABILITY * (others / others.sum() - near)


def eager_margin(eager: Scalar, rows: Scalar) -> Scalar:
    """The further log odds that a split needs early in the warm-up, when ``eager`` is above 0.

    The pieces of a very large cluster would otherwise never merge, as no two of them make up the
    whole. Smaller pieces trade rows fast enough, and a wrong merge of them is harder to undo.
    """
    return eager**2 * _MARGIN_PER_ROW * jnp.maximum(rows - _ROWS_WITHOUT_MARGIN, 0)


def log_anchor_odds(first: Scalar, second: Scalar) -> Scalar:
    """How much likelier a merge of clusters of these sizes is to pick its anchors than a split."""
    return jnp.log((first + second) / first * (first + second - 1) / second)


def allocate(
    u: PerRow,
    rows: Rows,
    prior: Predictor,
    queue: Queue,
    urn: U,
    weigh: Callable[[U, Rows], Array],
    seat: Callable[[U, Rows, Array], U],
) -> tuple[PerRow, Annotated[Array, "places sides"], Predictor, U]:
    """Deal the rows. If ``weigh`` gives a third weight, it is for the union of the two sides.

    :param weigh: gives the prior weight of each side for a row, from the state of the ``urn``.
    :param seat: gives the next state of the urn, from a row and a 1 for each side that it joins.
    :return: by place, each row's side and its log weight for each; the predictors; and the urn.
    """
    thresholds, lanes = logit(u), len(weigh(urn, at(rows, 0)))

    def step(t: Scalar, carry: tuple) -> tuple:
        sides, logits, predictors, urn = carry
        row, side = at(rows, at(queue.numbers, t)), at(sides, t)
        found = scores(predictors, row)[0] + jnp.log(weigh(urn, row))
        side = jnp.where(side < 0, at(thresholds, t) < found[1] - found[0], side)
        joins = (jnp.arange(lanes) != 1 - side).astype(float)
        predictors = jax.vmap(lambda p, n: p.updated(row, n), -1, -1)(predictors, joins)
        return put(sides, t, side), put(logits, t, found, 0), predictors, seat(urn, row, joins)

    predictors = jax.tree.map(lambda x: jnp.repeat(x[..., None], lanes, -1), prior)
    start = queue.sides, jnp.zeros((rows.size, lanes)), predictors, urn
    return lax.fori_loop(0, queue.length, step, start)


def deal(
    key: Key,
    clusters: Clusters,
    terms: Mapping[str, MixtureRows],
    labels: Arrays,
    pair: Family,
    slots: Array,
    split: Scalar,
) -> Division:
    """Draw the sides of one term's rows for a split, or else read them off their labels.

    Each group has its own share of each side. The urn is a Chinese restaurant franchise on the two
    sides, with the expected number of tables in place of a draw.
    """
    ((site, term),), hierarchy = terms.items(), clusters.hierarchy
    rows, level = jax.tree.map(jnp.asarray, term.rows), hierarchy.levels[term.measure.name]
    slot, u = term.measure.slots(rows.group, labels[site]), open_uniform(key, (rows.size + 4,))
    in_first, in_second = (slot == slots[:, None]) & term.labelled
    queue = Queue.of(
        u[-3], term.dealing_order(u[-2:]), pick(u[-4], in_first), in_first, in_second, split
    )
    borrowed = jnp.ones(())
    if level.measure.parent:
        borrowed = level.process.total.mean() * queue.length / term.labelled.sum()

    def parts(urn: tuple[Array, Array], row: Rows) -> tuple[Array, Array]:
        own, tables = at(urn[0], 0 if row.group is None else row.group), urn[1]
        return own, borrowed * tables / (tables[0] + tables[1])

    def seat(urn: tuple[Array, Array], row: Rows, joins: Array) -> tuple[Array, Array]:
        own, shared = parts(urn, row)
        counts = put(urn[0], 0 if row.group is None else row.group, own + joins, 0)
        return counts, urn[1] + joins * shared / (own + shared)

    urn = jnp.zeros((level.measure.num_groups, 2)), jnp.full(2, 1e-3)
    prior = take_rows(pair, 0).predictor()
    sides, logits, _, (own, _) = allocate(
        u, rows, prior, queue, urn, lambda *x: jnp.add(*parts(*x)), seat
    )
    places = jnp.arange(rows.size)
    chosen = jax.nn.log_sigmoid((2 * sides - 1) * (logits[:, 1] - logits[:, 0]))
    sizes = own.sum(0)
    log_prob = jnp.where((places > 1) & (places < queue.length), chosen, 0.0).sum()

    def add(total: PyTree, chunk: tuple[PerRow, PerRow], fresh: PerRow) -> PyTree:
        weights = (chunk[1] == np.arange(2)[:, None]) & fresh
        return pair.merge(total, pair.statistics(take_rows(rows, chunk[0]), weights.astype(float)))

    blank, numbered = no_statistics(pair, rows), (slots % term.measure.truncation).astype(jnp.int32)
    counts = {name: jnp.zeros((x.measure.num_groups, 2)) for name, x in hierarchy.levels.items()}
    return Division(
        {site: labels[site].at[queue.targets].set(numbered[sides], mode="drop")},
        counts | {term.measure.name: own},
        sizes,
        fold_rows(add, blank, (queue.numbers, sides), 2 * term.depth, limit=queue.length),
        log_prob - log_anchor_odds(*sizes),
    )
