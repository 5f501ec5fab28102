"""Splits, merges and new orders of the clusters, together with the sticks that they change.

An early stick sees the rows of all the later clusters, so an edit of the labels changes some
sticks' regressions. Those sticks are proposed afresh, from a Student law around their new mode.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock, Move, Tally
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.terms import Term
from numpyro_bnp.core.types import Key, PerAtom, PerRow, Scalar
from numpyro_bnp.models.logit_sticks.moves import sticks_obstacle
from numpyro_bnp.models.logit_sticks.regressions import Coefficients, Normals, Regressions
from numpyro_bnp.models.mixture.allocation import Queue, allocate, log_anchor_odds
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows
from numpyro_bnp.ops import linalg, sticks, threefry
from numpyro_bnp.ops.chunks import pick, select, take_rows
from numpyro_bnp.ops.draws import log_gamma, open_uniform, round_at_random
from numpyro_bnp.ops.keys import Keys

_KINDS = _SPLIT, _MERGE, _ORDER = "split", "merge", "order"
# The degrees of freedom of a proposed stick.
_DEGREES = 8.0
# By default, a sweep makes this many attempts at a split or a merge, and this many at a new order.
_DEALINGS, _REORDERINGS = 2.0, 2


class _State(NamedTuple):
    partition: Partition
    coefficients: Coefficients
    normals: Normals


def _reach(sizes: PerAtom) -> Scalar:
    """How many places a cluster may be put in: those up to just after the last that is occupied."""
    return jnp.minimum((sticks.tail_sums(sizes) > 0).sum() + 1, len(sizes))


def _relocation(size: int, source: Scalar, target: Scalar) -> PerAtom:
    """The order that takes one atom to another place, and shifts those between."""
    places = jnp.arange(size)
    shifted = (
        places
        + ((places >= source) & (places < target))
        - 1 * ((places <= source) & (places > target))
    )
    return jnp.where(places == target, source, shifted)


def _regression_sizes(sizes: PerAtom) -> Array:
    """For each stick, how many rows stop at it and how many reach it."""
    return jnp.stack([sizes, sticks.tail_sums(sizes)]).at[:, -1].set(0)


def _log_proposal(normals: Normals, coefficients: Coefficients) -> PerAtom:
    """The constant is left out, since both directions propose equally many sticks."""
    squares = jnp.square(normals.standardized(coefficients)).sum(1)
    return linalg.log_det(normals.tril) - (_DEGREES + coefficients.shape[1]) / 2 * jnp.log1p(
        squares / _DEGREES
    )


def _deal(u: PerRow, term: MixtureRows, design: Array, queue: Queue) -> tuple[PerRow, Scalar]:
    """Each place's side, and the log probability of those sides and of the anchors.

    A row's prior odds come from a logistic regression of the sides so far on the features, which
    is updated row by row, by assumed density filtering.
    """

    def predict(urn: tuple[Array, Array], row: Rows) -> tuple[Array, Scalar]:
        direction = linalg.matvec(urn[1], row.weight_features)
        damping = lax.rsqrt(1 + np.pi / 8 * (direction * row.weight_features).sum())
        return direction * damping, jax.nn.sigmoid(damping * (urn[0] * row.weight_features).sum())

    def weigh(urn: tuple[Array, Array], row: Rows) -> Array:
        p = predict(urn, row)[1]
        return jnp.stack([1 - p, p]) + 1e-4

    def seat(urn: tuple[Array, Array], row: Rows, joins: Array) -> tuple[Array, Array]:
        step, p = predict(urn, row)
        return urn[0] + (joins[1] - p) * step, urn[1] - p * (1 - p) * linalg.outer(step, step)

    rows = jax.tree.map(jnp.asarray, term.rows._replace(weight_features=design))
    prior, dim = take_rows(term.measure.flat_family, 0).predictor(), design.shape[1]
    sides, logits = allocate(u, rows, prior, queue, (jnp.zeros(dim), jnp.eye(dim)), weigh, seat)[:2]
    real = jnp.arange(rows.size) < queue.length
    chosen = jax.nn.log_sigmoid((2 * sides - 1) * (logits[:, 1] - logits[:, 0]))
    moved = (real * sides).sum().astype(float)
    return sides, jnp.where(real, chosen, 0.0)[2:].sum() - log_anchor_odds(
        queue.length - moved, moved
    )


def _split_or_merge(
    key: Key,
    term: MixtureRows,
    design: Array,
    labels: PerRow,
    sizes: PerAtom,
    split: Scalar,
    wanted: Scalar,
) -> tuple[PerRow, Scalar, Scalar, Scalar]:
    """A split fills the last atom, and a merge empties one, which then goes last.

    :return: the labels before the atoms move; whether it is possible; the atom that is filled or
        emptied; and the log odds of proposing the merge over the split, but for the new place.
    """
    u, occupied = open_uniform(key, (term.rows.size + 6,)), sizes > 0
    first = pick(u[-1], occupied)
    partner = pick(u[-2], occupied & (jnp.arange(len(sizes)) != first))
    second = jnp.where(split, len(sizes) - 1, partner)
    possible = wanted & jnp.where(split, ~occupied[-1] & (sizes[first] > 1), occupied.sum() > 1)
    in_first, in_second = (term.labelled & (labels == k) for k in (first, second))
    queue = Queue.of(
        u[-3], term.dealing_order(u[-5:-3]), pick(u[-6], in_first), in_first, in_second, split
    )
    queue = queue._replace(length=possible * queue.length)
    sides, log_prob = _deal(u, term, design, queue)
    labels = labels.at[queue.targets].set(
        jnp.where(split & (sides > 0), second, first), mode="drop"
    )
    return labels, possible, second, -log_prob - jnp.log(occupied.sum() + split)


def _attempt(
    key: Key, clusters: Clusters, regressions: Regressions, old: _State, kind: Scalar, deals: bool
) -> tuple[_State, Scalar]:
    ((site, term),), keys = cast(dict[str, MixtureRows], clusters.terms).items(), Keys(key)
    root, size, u = clusters.measure.name, clusters.measure.truncation, open_uniform(keys(), (3,))
    split, merge, reorder = (kind == _KINDS.index(name) for name in (_SPLIT, _MERGE, _ORDER))
    partition, sizes = old.partition, old.partition.own[root]
    source, target = (u[:2] * (reach := _reach(sizes))).astype(jnp.int32)
    possible, log_odds, log_ratio = source != target, jnp.zeros(()), jnp.zeros(())
    if deals:
        labels, able, second, log_odds = _split_or_merge(
            keys(), term, regressions.design, partition.labels[site].labels, sizes, split, ~reorder
        )
        dealt = {site: Assignment(labels)}
        partition = partition._replace(
            labels=dealt, own=clusters.own_counts(dealt), statistics=clusters.statistics(dealt)
        )
        both = jax.tree.map(lambda *x: jnp.stack(x), old.partition.statistics, partition.statistics)
        before, after = jax.vmap(clusters.measure.flat_family.log_marginal)(both)
        log_ratio = jnp.where(reorder, 0.0, (after - before).sum())
        possible, source = select(reorder, (possible, source), (able, second))
        target = jnp.where(merge, size - 1, target)
    order = _relocation(size, source, target)
    partition = clusters.renumber(partition, order[None])
    new_reach = _reach(partition.own[root])
    possible &= split | ((source < new_reach) & (merge | (target < new_reach)))
    log_ratio += jnp.select(
        [split, merge],
        [log_odds + jnp.log(reach), -log_odds - jnp.log(new_reach)],
        2 * jnp.log(reach / new_reach),
    )

    # A stick keeps its coefficients if it has as many rows of each kind as it had.
    changed = (_regression_sizes(partition.own[root]) != _regression_sizes(sizes)[:, order]).any(0)
    labels = partition.labels[site].labels
    normals = lax.cond(possible, lambda: regressions.approximate(labels), lambda: old.normals)
    noise = random.normal(threefry.unrolled(keys()), old.coefficients.shape)
    stretch = (
        jnp.exp(-log_gamma(keys(), jnp.full((size, 1), _DEGREES / 2)) / 2) * (_DEGREES / 2) ** 0.5
    )
    coefficients = jnp.where(
        changed[:, None], normals.shifted(noise * stretch), old.coefficients[order]
    )
    new = _State(partition, coefficients, normals)

    def scores(labels: PerRow, coefficients: Coefficients, normals: Normals) -> Array:
        return jnp.stack(
            [regressions.log_joint(labels, coefficients), _log_proposal(normals, coefficients)]
        )

    parts = [(x.partition.labels[site].labels, x.coefficients, x.normals) for x in (old, new)]
    before, after = jax.vmap(scores)(*jax.tree.map(lambda *x: jnp.stack(x), *parts))
    joint, proposal = after - before[:, order]
    accepted = possible & (jnp.log(u[2]) < log_ratio + (joint - changed * proposal).sum())
    return select(accepted, new, old), accepted


class EditSticks(Move):
    """Splits a cluster, merges two, or takes one to another place, by Metropolis-Hastings steps.

    A split deals its rows in turn, as in Dahl and Newcomb (2022), and needs a conjugate family with
    a predictor. Refitting the sticks within the move is this package's own extension.

    :param rate: the mean number of attempts at a split or a merge in a sweep.
    :param deals: whether splits and merges can be tried at all.
    """

    missed = True

    def __init__(self, rate: float | None, deals: bool) -> None:
        self.rate, self.deals = _DEALINGS if rate is None else rate, deals and rate != 0
        self.name = "split-merge" if self.deals else "reordering"

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if len(node.terms) > 1 or structure.row_sites or structure.label_sites:
            return "it needs one mixture, with no explicit labels and rows that are not sharded"
        return sticks_obstacle(structure, root) or node.atoms_obstacle

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return tuple(f"{root}_{kind}" for kind in _KINDS)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        ((site, drawn),), root, key = partition.labels.items(), clusters.measure.name, keys()
        term = cast(MixtureRows, clusters.terms[site]).completed(drawn)
        plain = replace(clusters, terms={site: cast(Term, term)})
        regressions, name = Regressions.of(plain), f"{root}_sticks"
        dealings = round_at_random(keys(), self.rate * self.deals)

        def attempt(j: Scalar, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            kind_key, attempt_key = threefry.split(threefry.fold_in(key, j))
            kind = jnp.where(j < dealings, open_uniform(kind_key) < 0.5, _KINDS.index(_ORDER))
            state, accepted = _attempt(attempt_key, plain, regressions, carry[0], kind, self.deals)
            return state, carry[1] + (np.arange(3) == kind)[:, None] * jnp.stack([1, accepted])

        noise = random.normal(threefry.unrolled(keys()), regressions.prior_mean.shape)
        start = _State(
            partition._replace(labels={site: Assignment(drawn.labels)}),
            regressions.whiten(partition.sites[name], noise),
            regressions.approximate(drawn.labels),
        )
        state, counts = lax.fori_loop(
            0, dealings + _REORDERINGS, attempt, (start, jnp.zeros((3, 2), int))
        )
        new = state.partition
        labels = {site: drawn._replace(labels=new.labels[site].labels)}
        sites = new.sites | {name: regressions.site(state.coefficients)}
        tally: Tally = {f"{root}_{kind}": tuple(counts[i]) for i, kind in enumerate(_KINDS)}
        return new._replace(labels=labels, sites=sites), tally
