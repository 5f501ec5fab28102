"""Splits and merges of the states of a semi-Markov chain, which may cut or fuse segments.

A split fits a small semi-Markov model to the steps of one state. It has two *sides*, and a third
state that stands for all the other steps. A last path from it divides the steps. The fit starts
from the union alone, so a merge can repeat it and find the exact probability of its reverse.
"""

from functools import partial
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Stage
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hsmm.durations import Coordinates, LearnedDurations
from numpyro_bnp.models.hsmm.moves import durations_obstacle, log_joint
from numpyro_bnp.models.hsmm.returns import prior_of_changes
from numpyro_bnp.models.hsmm.rows import SegmentRows
from numpyro_bnp.models.hsmm.segments import SemiChain
from numpyro_bnp.models.hsmm.tables import Spells, ages_of
from numpyro_bnp.models.mixture.gibbs import attempts
from numpyro_bnp.models.mixture.gibbs.attempts import Candidate, Pair, RowAttempts
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.indexing import pick, take_rows
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.ops.special import IMPOSSIBLE, log_rising, weighted_logs
from numpyro_bnp.types import Key, PerRow, Scalar

# The move is exact for any of these numbers. They bear on its cost, and on how often it succeeds.
# The small model is fitted this many times, each time to a path drawn from the fit before. Each
# round costs a pass over all the steps.
_ROUNDS = 3
# How often the fit starts in each of the ways that _first_sides lists.
_START_PROBABILITIES = 0.25, 0.1, 0.15, 0.15, 0.35
# A start calls a run short if it is below a random multiple, within these, of a random run's
# length.
_SHORT_MULTIPLES = 0.7, 2.7
# A start with a few steps reaches at most this far to each side of a random step.
_FEW_STEPS = 16
# The count that is added to each change of state in the small model, so that all are possible.
_PSEUDOCOUNT = 0.2
# A start that cuts runs has arbitrary durations and changes. So its first fit scales the durations'
# log probabilities down by this factor and adds this count instead, and the emissions lead.
_LOOSE_POWER, _LOOSE_PSEUDOCOUNT = 0.3, 2.0
# A state's parameters are proposed from Student laws with these degrees of freedom. Their tails
# must be heavier than the posterior's, since the laws are only rough.
_DEGREES = 6.0
# The coordinates of the shapes among which a proposal looks: three prior standard deviations either
# way. A proposal's variance gains about that of rounding to this grid.
_SHAPES, _GRID_VARIANCE = np.linspace(-3.0, 3.0, 13), 0.02
# This share of the attempts are reshuffles, which divide the steps of two states afresh.
_RESHUFFLE_PROBABILITY = 0.2
# At full effort a sweep makes this many attempts, which it deserves if this share of the splits and
# merges succeeds. An attempt costs more than a sweep.
_ATTEMPTS, _ENOUGH_ACCEPTED = 0.5, 0.05


def _duration_laws(term: SegmentRows, spells: Spells) -> tuple[Coordinates, Coordinates]:
    """The centres and scales of rough posteriors: by moments for a mean, on a grid for a shape.

    Half a segment is added to the counts, so that a state with none has a finite mean.
    """
    prior: LearnedDurations = term.durations
    counts, lengths = spells.ended + spells.censored, np.arange(spells.ended.shape[1])
    ended, total = spells.ended.sum(1), (counts * lengths).sum(1) + spells.overtime
    variance = mean = (total + 0.5) / jnp.maximum(ended, 0.5)
    if prior.has_shape:
        squares = (spells.ended * jnp.square(lengths - mean[:, None])).sum(1)
        variance = jnp.maximum((squares + mean**2) / (ended + 1), mean)
    # The data's precision for the coordinate of the mean, whose prior has a precision of 1.
    precision = jnp.minimum(counts.sum(1), ended + 0.5) * (mean * prior.scale[0]) ** 2 / variance
    loc = precision / (precision + 1) * (jnp.log(mean) - prior.loc[0]) / prior.scale[0]
    locs, scales = [loc], [lax.rsqrt(precision + 1)]
    if prior.has_shape:
        grid = jnp.stack(jnp.broadcast_arrays(loc, _SHAPES[:, None]), -1)
        weights = jax.nn.softmax(jax.vmap(lambda at: log_joint(term, spells, at))(grid), 0).T
        centre = (weights * _SHAPES).sum(1)
        spread = (weights * jnp.square(_SHAPES - centre[:, None])).sum(1)
        locs.append(centre)
        scales.append(jnp.sqrt(spread + _GRID_VARIANCE))
    return jnp.stack(locs, 1), jnp.stack(scales, 1)


def _first_sides(u: Array, term: SegmentRows, union: PerRow) -> tuple[PerRow, Scalar]:
    """Where the fit starts, from the union's runs of steps, and whether that start cuts runs.

    :param u: a uniform draw for each step, and then three more.
    """
    (u_kind, u_extent, u_pick), times = u[-3:], jnp.arange(len(union))
    paths = union.reshape(term.live.shape)
    ages, left = ages_of(paths).ravel(), ages_of(paths[:, ::-1])[:, ::-1].ravel()
    lengths, step = ages + left + 1, pick(u_pick, union)
    length = lengths[pick(u_pick, union & (ages == 0))]  # that of a random run
    (least, most), part = _SHORT_MULTIPLES, length * jnp.minimum(2 * u_extent, 1)
    starts = [
        lengths < length * (least + (most - least) * u_extent),  # the short runs
        u[times - ages] < 0.5,  # a random half of the runs
        ages < part,  # the first steps of each run
        left < part,  # or its last steps
        jnp.abs(times - step) < 1 + u_extent * jnp.minimum(lengths[step], _FEW_STEPS),
    ]
    kind = invert(u_kind, jnp.asarray(_START_PROBABILITIES))
    return jnp.where(union, jnp.stack(starts)[kind], 2).astype(jnp.int32), kind > 1


def _changes(term: SegmentRows, sides: PerRow) -> Annotated[Array, "4 3"]:
    """The changes from each of the three states to each other, and last their first steps."""
    paths = sides.reshape(term.live.shape)
    before = jnp.roll(paths, 1, 1).at[:, 0].set(3)
    changed = (term.live & (before != paths)).astype(jnp.int32)
    return jnp.zeros((4, 3), jnp.int32).at[before, paths].add(changed).astype(float)


def _fit_sides(term: SegmentRows, sides: PerRow, loose: Scalar) -> SemiChain:
    """The small model at the parameters that fit these sides.

    :param loose: whether to trust their durations and changes little, so that the emissions lead.
    """
    prior, active = take_rows(term.measure.flat_family, slice(2)), term.active(term.rows)
    weights = ((sides == np.arange(2)[:, None]) & active).astype(float)
    law = prior.posterior(prior.statistics(term.rows, weights))
    scores = jnp.where(active, law.expected_log_likelihood(term.rows), 0.0)
    scores = jnp.where(sides < 2, jnp.nan_to_num(scores - scores.max(0)), IMPOSSIBLE)
    emissions = jnp.stack([*scores, jnp.where(sides < 2, IMPOSSIBLE, 0.0)], 1)

    coordinates = _duration_laws(term, term.spells(sides, 3))[0]
    table = term.durations.at(coordinates).table(term.max_duration)
    # The third state's steps are fixed, so its durations count for nothing.
    power = jnp.where(loose, _LOOSE_POWER, 1.0) * np.array([[1.0], [1.0], [0.0]])
    table = table._replace(ends=table.ends * power, reaches=table.reaches * power)
    logs = jnp.log(_changes(term, sides) + jnp.where(loose, _LOOSE_PSEUDOCOUNT, _PSEUDOCOUNT))
    chain = Chain(logs[3], logs[:3], emissions.reshape(*term.live.shape, 3), term.live)
    return SemiChain.of(chain, table)


def _divide(key: Key, term: SegmentRows, present: PerRow, draw: Scalar) -> tuple[PerRow, Scalar]:
    """The sides, either a ``draw`` or the ``present`` ones, and their log probability."""
    u = open_uniform(key, (term.rows.size + 4,))
    start, cuts = _first_sides(u[1:], term, present < 2)

    def fit(i: Scalar, carry: tuple[PerRow, SemiChain, Scalar]) -> tuple[PerRow, SemiChain, Scalar]:
        model = _fit_sides(term, carry[0], cuts & (i == 0))
        paths, log_totals = model.sample(fold_in(key, i + 1))
        return jnp.where(present < 2, paths.ravel(), 2), model, log_totals.sum()

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: _fit_sides(term, start, cuts)))
    drawn, (chain, table), log_total = lax.fori_loop(0, _ROUNDS, fit, (start, blank, jnp.zeros(())))

    def exchanged(sides: PerRow) -> PerRow:
        return jnp.where(sides < 2, 1 - sides, 2)

    def log_weight(sides: PerRow) -> Scalar:
        emissions = jnp.take_along_axis(chain.emissions.reshape(-1, 3), sides[:, None], 1)[:, 0]
        changes = _changes(term, sides) * jnp.concatenate([chain.transitions, chain.initial[None]])
        durations = table.log_prob(term.spells(sides, 3))
        return jnp.where(term.labelled, emissions, 0.0).sum() + changes.sum() + durations.sum()

    # A fair coin decides which of the small model's states is side 0.
    sides = jnp.where(draw, jnp.where(u[0] < 0.5, drawn, exchanged(drawn)), present)
    both = jax.vmap(log_weight)(jnp.stack([sides, exchanged(sides)]))
    return sides, jax.nn.logsumexp(both) - np.log(2) - log_total


def _log_prob_path(clusters: Clusters, term: SegmentRows, labels: PerRow) -> Scalar:
    """The part of the posterior that the emissions and the changes of state make.

    Without its own state, a row of transitions is Dirichlet in the parameters that are left.
    """
    (prior, totals), changes = prior_of_changes(clusters, term), term.changes(labels)
    base = clusters.hierarchy.parent_log_weights(term.measure.name, clusters.hierarchy.log_weights)
    log_prob = log_rising(prior, changes).sum() - log_rising(totals, changes.sum(-1)).sum()
    log_prob += weighted_logs(term.first_counts(labels), base).sum()
    return log_prob + term.measure.flat_family.log_marginal(term.row_statistics(labels)).sum()


def _propose(
    keys: Keys,
    clusters: Clusters,
    term: SegmentRows,
    labels: PerRow,
    coordinates: Coordinates,
    pair: Pair,
) -> tuple[PerRow, Coordinates, Scalar]:
    """New labels and durations for the pair's states, and the log ratio of new to old.

    That is -inf if a division leaves a side with no steps.
    """
    counted, key = term.labels_in_pool(labels), keys()
    present = jnp.select([counted == pair.first, counted == pair.second], [0, 1], 2)
    present = present.astype(jnp.int32)

    def divide(turn: Scalar, carry: tuple[PerRow, Scalar]) -> tuple[PerRow, Scalar]:
        sides, log_prob = _divide(fold_in(key, turn), term, present, turn == 1)
        return sides, carry[1] + jnp.where(turn == 1, -log_prob, log_prob)

    # Turn 0 scores the present sides, which a split skips. Turn 1 draws new ones, which a merge
    # skips. A reshuffle takes both, and the loop compiles the division once.
    turns = jnp.where(pair.split, 1, 0), jnp.where(pair.merge, 1, 2)
    sides, log_divisions = lax.fori_loop(*turns, divide, (present, jnp.zeros(())))
    new = jnp.where(
        sides < 2, jnp.where(pair.merge | (sides == 0), pair.first, pair.second), labels
    )

    both = jnp.stack([labels, new])
    spells = jax.vmap(lambda labels: take_rows(term.spells(labels), pair.labels))(both)
    locs, scales = jax.vmap(partial(_duration_laws, term))(spells)
    laws = dist.StudentT(_DEGREES, locs, scales, validate_args=False)
    values = laws.sample(keys()).at[0].set(coordinates[pair.labels])
    before, after = (
        jax.vmap(partial(_log_prob_path, clusters, term))(both)
        + jax.vmap(partial(log_joint, term))(spells, values).sum(1)
        - laws.log_prob(values).sum((1, 2))
    )
    divided = (sides == 0).any() & (sides == 1).any()
    log_ratio = jnp.where(divided, after - before + log_divisions, -jnp.inf)
    return new, coordinates.at[pair.labels].set(values[1]), log_ratio


class SplitMergeStates(RowAttempts):
    """Splits one state in two, merges two, or divides two afresh, by a Metropolis-Hastings step.

    The atoms and the transitions are integrated out, given their parent's weights. It follows Jain
    and Neal (2004), with draws of whole paths in place of their restricted Gibbs scans.
    ``RedrawReturns`` must come next.

    :param durations: the latent site of the states' durations, which ``RedrawDurations`` claims.
    :param rate: the mean number of attempts in a sweep. ``None`` leaves it to the warm-up.
    :param lasts: whether it goes on after the warm-up. An attempt passes over the steps several
        times with only three states, which leaves an accelerator idle.
    """

    stage = Stage.GIVEN_WEIGHTS
    counter_suffixes = "split", "merge", "reshuffle"
    site: str

    def __init__(self, site: str, durations: str, rate: float | None, lasts: bool = True) -> None:
        super().__init__(rate)
        self.site, self.durations, self.lasts = site, durations, lasts
        if not lasts:
            self.name += " in the warm-up"

    def obstacle(self, structure: Structure, root: str) -> str:
        return (
            durations_obstacle(structure, root, self.durations)
            or structure.carrying_obstacle(root)
            or structure.nodes[root].family_obstacle
        )

    def num_attempts(self, root: str, clock: Clock) -> Scalar:
        tuned = _ATTEMPTS * clock.effort([f"{root}_split", f"{root}_merge"], _ENOUGH_ACCEPTED)
        count = clock.rounded(attempts.attempt_rate(self.rate, tuned, clock))
        return jnp.where(self.lasts | clock.in_warm_up, count, 0)

    def attempt(
        self, key: Key, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Scalar, Scalar]:
        keys, term = Keys(key), cast(SegmentRows, clusters.terms[self.site])
        labels, coordinates = partition.labels[self.site].labels, partition.sites[self.durations]
        u, sizes = open_uniform(keys(), (1 + attempts.NUM_UNIFORMS,)), term.sizes(labels)
        # The parent's weights stay as they are, so a split picks its new state by its weight.
        weights, empty = clusters.measure.weights, sizes[0] == 0
        vacant = invert(u[0], jnp.where(empty, weights, 0.0))

        def propose(pair: Pair) -> Candidate:
            new, values, log_ratio = _propose(keys, clusters, term, labels, coordinates, pair)
            spare = jnp.where(empty.at[pair.second].set(True), weights, 0.0).sum()
            sites = partition.sites | {self.durations: values}
            moved = partition._replace(labels={self.site: Assignment(new)}, sites=sites)
            # A merge or a reshuffle needs a second state that is in use.
            two_states = pair.split | (~empty).at[pair.first].set(False).any()
            return Candidate(
                lambda: moved, jnp.log(spare / weights[pair.second]), log_ratio, two_states
            )

        return attempts.attempt(
            u[1:], partition, sizes, propose, vacant=vacant, neither=_RESHUFFLE_PROBABILITY
        )
