"""Splits and merges of the states of a semi-Markov chain, which may cut or fuse segments.

A split fits a small semi-Markov model to the steps of one state. It has two *sides*, and a third
state that stands for all the other steps. A last path from it divides the steps. The fit starts
from the union alone, so a merge can repeat it and find the exact probability of its reverse.
"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.types import Key, PerRow, Scalar
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hsmm.durations import Coordinates, LearnedDurations
from numpyro_bnp.models.hsmm.moves import DurationsMove, log_joint
from numpyro_bnp.models.hsmm.returns import prior_of_changes
from numpyro_bnp.models.hsmm.segments import SemiChain
from numpyro_bnp.models.hsmm.tables import Spells, Table, ages_of
from numpyro_bnp.models.mixture.split_merge import EARLY_ATTEMPTS
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import pick, select, take_rows
from numpyro_bnp.ops.draws import invert, open_uniform, round_at_random
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import IMPOSSIBLE, log_rising, weighted_logs

if TYPE_CHECKING:
    from numpyro_bnp.models.hsmm.term import SegmentTerm

# The small model is fitted this many times, each time to a path drawn from the fit before.
_ROUNDS = 3
# How often it starts in each of the ways that _first_sides lists.
_START_PROBABILITIES = 0.25, 0.1, 0.15, 0.15, 0.35
# A state's parameters are proposed from Student laws with these degrees of freedom.
_DEGREES = 6.0
# The coordinates of the shapes among which a proposal looks for the best.
_SHAPES = np.linspace(-3.0, 3.0, 13)
# At full effort a sweep makes this many attempts, which it deserves if this share succeeds.
_ATTEMPTS, _ENOUGH_ACCEPTED = 0.5, 0.05
# A reshuffle divides the steps of two states between them afresh.
_KINDS, _KIND_PROBABILITIES = ("split", "merge", "reshuffle"), (0.4, 0.4, 0.2)


def _duration_laws(term: "SegmentTerm", spells: Spells) -> dist.StudentT:
    """Rough posteriors of the coordinates: by moments for a mean, and on a grid for a shape."""
    prior: LearnedDurations = term.durations
    counts, x = spells.ended + spells.censored, np.arange(spells.ended.shape[1])
    n, total = spells.ended.sum(1), (counts * x).sum(1) + spells.overtime
    mean = (total + 0.5) / jnp.maximum(n, 0.5)
    squares = (spells.ended * jnp.square(x - mean[:, None])).sum(1)
    variance = mean + prior.has_shape * jnp.maximum((squares + mean**2) / (n + 1) - mean, 0)
    information = jnp.minimum(counts.sum(1), n + 0.5) * jnp.square(mean * prior.scale[0]) / variance
    loc = information / (information + 1) * (jnp.log(mean) - prior.loc[0]) / prior.scale[0]
    locs, scales = [loc], [lax.rsqrt(information + 1)]
    if prior.has_shape:
        grid = jnp.stack(jnp.broadcast_arrays(loc, _SHAPES[:, None]), -1)
        weights = jax.nn.softmax(jax.vmap(lambda at: log_joint(term, spells, at))(grid), 0).T
        locs.append(centre := (weights * _SHAPES).sum(1))
        scales.append(jnp.sqrt((weights * jnp.square(_SHAPES - centre[:, None])).sum(1) + 0.02))
    return dist.StudentT(_DEGREES, jnp.stack(locs, 1), jnp.stack(scales, 1), validate_args=False)


def _first_sides(u: Array, term: "SegmentTerm", union: PerRow) -> tuple[PerRow, Scalar]:
    """Where the fit starts, from the union's runs of steps, and whether that start cuts runs."""
    times, paths = jnp.arange(len(union)), union.reshape(term.live.shape)
    ages, left = ages_of(paths).ravel(), ages_of(paths[:, ::-1])[:, ::-1].ravel()
    lengths, anchor = ages + left + 1, pick(u[-1], union)
    length = lengths[pick(u[-1], union & (ages == 0))]
    starts = [
        lengths < length * (0.7 + 2 * u[-2]),  # the short runs
        u[times - ages] < 0.5,  # a random half of the runs
        ages < length * jnp.minimum(2 * u[-2], 1),  # the first steps of each run
        left < length * jnp.minimum(2 * u[-2], 1),  # or its last steps
        jnp.abs(times - anchor) < 1 + u[-2] * jnp.minimum(lengths[anchor], 16),  # a few steps
    ]
    kind = invert(u[-3], jnp.asarray(_START_PROBABILITIES))
    return jnp.where(union, jnp.stack(starts)[kind], 2).astype(jnp.int32), kind > 1


def _transitions(term: "SegmentTerm", sides: PerRow) -> Annotated[Array, "4 3"]:
    """The changes from each of the three states to each other, and last their first steps."""
    paths = sides.reshape(term.live.shape)
    before = jnp.roll(paths, 1, 1).at[:, 0].set(3)
    return (
        jnp.zeros((4, 3), jnp.int32)
        .at[before, paths]
        .add((term.live & (before != paths)).astype(jnp.int32))
        .astype(float)
    )


def _fit_sides(term: "SegmentTerm", sides: PerRow, loose: Scalar) -> SemiChain:
    """The small model at the parameters that fit these sides.

    :param loose: whether to trust their durations and changes little, so that the emissions lead.
    """
    pair, active = take_rows(term.measure.flat_family, slice(2)), term.active(term.rows)
    statistics = pair.statistics(
        term.rows, ((sides == np.arange(2)[:, None]) & active).astype(float)
    )
    scores = jnp.where(active, pair.posterior(statistics).expected_log_likelihood(term.rows), 0.0)
    scores = jnp.where(sides < 2, jnp.nan_to_num(scores - scores.max(0)), IMPOSSIBLE)
    emissions = jnp.stack([*scores, jnp.where(sides < 2, IMPOSSIBLE, 0.0)], 1)
    coordinates = _duration_laws(term, term.spells(sides, 3)).loc

    table = term.durations.at(coordinates).table(term.max_duration)
    softening = jnp.where(loose, 0.3, 1.0) * np.array([[1.0], [1.0], [0.0]])
    table = Table(table.ends * softening, table.reaches * softening, table.stays)
    counts = _transitions(term, sides) + jnp.where(loose, 2.0, 0.2)
    chain = Chain(
        jnp.log(counts[3]), jnp.log(counts[:3]), emissions.reshape(*term.live.shape, 3), term.live
    )
    return SemiChain.of(chain, table)


def _divide(key: Key, term: "SegmentTerm", present: PerRow, draw: Scalar) -> tuple[PerRow, Scalar]:
    """The sides, either a ``draw`` or the ``present`` ones, and their log probability."""
    u = open_uniform(key, (term.rows.size + 4,))

    def fit(i: Scalar, carry: tuple[PerRow, SemiChain, Scalar]) -> tuple[PerRow, SemiChain, Scalar]:
        model = _fit_sides(term, carry[0], cuts & (i == 0))
        paths, log_totals = model.sample(threefry.fold_in(key, i + 1))
        return jnp.where(present < 2, paths.ravel(), 2), model, log_totals.sum()

    start, cuts = _first_sides(u, term, present < 2)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: _fit_sides(term, start, cuts)))
    drawn, (chain, table), log_total = lax.fori_loop(0, _ROUNDS, fit, (start, blank, jnp.zeros(())))

    def mirrored(sides: PerRow) -> PerRow:
        return jnp.where(sides < 2, 1 - sides, 2)

    def log_weight(sides: PerRow) -> Scalar:
        emissions = jnp.take_along_axis(chain.emissions.reshape(-1, 3), sides[:, None], 1)[:, 0]
        changes = _transitions(term, sides) * jnp.concatenate(
            [chain.transitions, chain.initial[None]]
        )
        return (
            (emissions * term.labelled).sum()
            + changes.sum()
            + table.log_prob(term.spells(sides, 3)).sum()
        )

    sides = jnp.where(draw, jnp.where(u[-4] < 0.5, drawn, mirrored(drawn)), present)
    both = jax.vmap(log_weight)(jnp.stack([sides, mirrored(sides)]))
    return sides, jax.nn.logsumexp(both) - np.log(2) - log_total


def _log_prob_path(clusters: Clusters, term: "SegmentTerm", labels: PerRow) -> Scalar:
    """The part of the posterior that the emissions and the changes of state make.

    Without its own state, a row of transitions is Dirichlet in the parameters that are left.
    """
    (prior, totals), changes = prior_of_changes(clusters, term), term.changes(labels)
    base = clusters.hierarchy.parent_log_weights(term.measure.name, clusters.hierarchy.log_weights)
    log_prob = log_rising(prior, changes).sum() - log_rising(totals, changes.sum(-1)).sum()
    log_prob += weighted_logs(term.first_counts(labels), base).sum()
    return log_prob + term.measure.flat_family.log_marginal(term.row_statistics(labels)).sum()


class _State(NamedTuple):
    labels: PerRow
    coordinates: Coordinates


def _attempt(
    key: Key, clusters: Clusters, term: "SegmentTerm", old: _State
) -> tuple[_State, Scalar, Scalar]:
    """The new state, which of the kinds was tried, and whether the attempt was accepted."""
    keys, states = Keys(key), jnp.arange(term.measure.truncation)
    u, occupied = open_uniform(keys(), (4,)), term.sizes(old.labels)[0] > 0
    kind = invert(u[0], jnp.asarray(_KIND_PROBABILITIES))
    split, merge, first, weights = (
        kind == 0,
        kind == 1,
        pick(u[1], occupied),
        clusters.measure.weights,
    )
    second = jnp.where(
        split, invert(u[2], weights * ~occupied), pick(u[2], occupied & (states != first))
    )
    spare = (weights * (~occupied | (states == second))).sum()
    possible = jnp.where(split, ~occupied[second] & (spare > 0), occupied.sum() > 1)

    def attempt() -> tuple[_State, Scalar]:
        pair = jnp.stack([first, second])
        present = jnp.where(
            term.labelled, jnp.select([old.labels == first, old.labels == second], [0, 1], 2), 2
        )
        present, divide_key = present.astype(jnp.int32), keys()

        def divide(i: Scalar, carry: tuple[PerRow, Scalar]) -> tuple[PerRow, Scalar]:
            """Turn 0 scores the present sides, and turn 1 draws new ones."""
            sides, log_prob = _divide(threefry.fold_in(divide_key, i), term, present, i == 1)
            return sides, carry[1] + jnp.where(i == 1, -log_prob, log_prob)

        sides, log_proposals = lax.fori_loop(
            split.astype(int), 2 - merge, divide, (present, jnp.zeros(()))
        )
        labels = jnp.where(sides < 2, pair[sides * ~merge], old.labels)
        both = jnp.stack([old.labels, labels])
        spells = jax.vmap(lambda x: take_rows(term.spells(x), pair))(both)
        locs, scales = jax.vmap(lambda x: ((law := _duration_laws(term, x)).loc, law.scale))(spells)
        laws = dist.StudentT(_DEGREES, locs, scales, validate_args=False)
        coordinates = laws.sample(keys()).at[0].set(old.coordinates[pair])
        before, after = (
            jax.vmap(partial(_log_prob_path, clusters, term))(both)
            + jax.vmap(partial(log_joint, term))(spells, coordinates).sum(1)
            - laws.log_prob(coordinates).sum((1, 2))
        )
        log_odds = -jnp.log(occupied.sum() + split) - jnp.log(weights[second] / spare)

        log_ratio = (
            after - before + log_proposals + jnp.select([split, merge], [log_odds, -log_odds])
        )
        accepted = (sides == 0).any() & (sides == 1).any() & (jnp.log(u[3]) < log_ratio)
        return select(
            accepted, _State(labels, old.coordinates.at[pair].set(coordinates[1])), old
        ), accepted

    new, accepted = lax.cond(possible, attempt, lambda: (old, jnp.array(False)))
    return new, kind, accepted


class SplitMergeStates(DurationsMove):
    """Splits one state in two, merges two, or divides two afresh, by a Metropolis-Hastings step.

    The atoms and the transitions are integrated out, given their parent's weights. It follows Jain
    and Neal (2004), with draws of whole paths in place of their restricted Gibbs scans.

    :param rate: the mean number of attempts in a sweep. ``None`` leaves it to the warm-up.
    :param lasts: whether it goes on after the warm-up. An attempt passes over the steps several
        times with only three states, which leaves an accelerator idle.
    """

    name, stage, missed = "split-merge", Stage.GIVEN_WEIGHTS, True

    def __init__(self, site: str, rate: float | None, lasts: bool = True) -> None:
        self.site, self.rate, self.enabled, self.lasts = site, rate, rate != 0, lasts
        self.name += "" if lasts else " in the warm-up"

    def obstacle(self, structure: Structure, root: str) -> str:
        own = super().obstacle(structure, root) or self.renumbering_obstacle(structure, root)
        return own or structure.nodes[root].family_obstacle

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return tuple(f"{root}_{kind}" for kind in _KINDS)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        drawn, site, key = partition.labels[self.site], self.site_in(partition), keys()
        term = cast("SegmentTerm", self.term(clusters).completed(drawn))
        counters = [f"{clusters.measure.name}_{kind}" for kind in _KINDS]
        rate = (
            _ATTEMPTS * clock.effort(counters[:2], _ENOUGH_ACCEPTED)
            if self.rate is None
            else self.rate
        )
        attempts = round_at_random(
            keys(), jnp.where(clock.early, jnp.maximum(rate, EARLY_ATTEMPTS), rate)
        )

        def attempt(j: Scalar, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            state, kind, accepted = _attempt(threefry.fold_in(key, j), clusters, term, carry[0])
            return state, carry[1] + (np.arange(3) == kind)[:, None] * jnp.stack([1, accepted])

        start = _State(drawn.labels, partition.sites[site]), jnp.zeros((3, 2), int)
        attempts *= ~clock.holding & (self.lasts | clock.in_warm_up)
        state, counts = lax.fori_loop(0, attempts, attempt, start)
        labels = {self.site: drawn._replace(labels=state.labels)}  # RedrawReturns comes next
        tally: Tally = {name: tuple(counts[i]) for i, name in enumerate(counters)}
        return partition._replace(
            labels=labels, sites=partition.sites | {site: state.coordinates}
        ), tally
