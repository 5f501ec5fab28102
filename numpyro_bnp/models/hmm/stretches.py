"""A move that gives whole stretches of time another state."""

import math
from dataclasses import replace
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.mixture.gibbs.turns import redraw_in_turn, redraw_together
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.indexing import compact, take_rows
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.ops.linalg import einsum
from numpyro_bnp.ops.special import log_rising
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, PerAtom, PerRow, PyTree, Scalar

# The move is exact for any of these numbers. They set how much work it does.
# One use of the move redraws from this many to that many stretches: as many as keep the numbers in
# the statistics that it scores within the budget, which is about what a CPU's cache holds.
_FEWEST, _MOST, _BUDGET = 4, 64, 2**17
# An accelerator redraws them together, and holds statistics and transitions for each. This budget
# keeps a few copies of those, for several chains, under half a gigabyte.
_BUDGET_TOGETHER = 2**22
# Half of its uses also cut time at random, so that part of a long run can change its state. The
# mean number of steps between cuts is log-uniform between these.
_CUT_SPACINGS = 4, 256
# A longer sequence has more stretches and a slower sweep, so a sweep uses the move once for this
# many steps, up to that many times.
_STEPS_PER_USE, _MOST_USES = 800, 6
# If a smaller share of the stretches change their state, it is used more rarely.
_ENOUGH_CHANGED = 0.02


class _Offers(NamedTuple):
    """The stretches that one use of the move redraws, in the order of their turns."""

    first: Array  #: the number of the first step
    length: Array
    real: Array  #: false for padding, which is there if a path has few stretches
    matrix: Array  #: the transition matrix of its sequence
    #: The states before and after it, or -1 at the start or the end of a sequence.
    neighbours: Annotated[Array, "turns 2"]
    #: The turns of the stretches that hold those. A turn beyond the last is never redrawn.
    neighbours_turns: Annotated[Array, "turns 2"]
    at_cut: Annotated[Array, "turns 2"]  #: whether its start and its end are random cuts


def _pick_stretches(
    u: Array, term: SequenceRows, labels: PerRow, count: int
) -> tuple[_Offers, PerRow]:
    """Cut time into stretches, and pick ``count`` consecutive ones from a random start.

    A stretch ends at each random cut, and wherever the state or the sequence changes.

    :param u: a uniform draw for each step, and then three more.
    :return: those stretches, and each step's turn, which is ``count`` or more if it has none.
    """
    steps, (u_start, u_whether, u_spacing) = term.rows.size, u[-3:]
    shortest, longest = _CUT_SPACINGS
    spacing = shortest * jnp.exp(u_spacing * math.log(longest / shortest))
    cuts = (u[:steps] * spacing < 1) & (u_whether < 0.5)
    path, opens = term.labels_in_pool(labels), jnp.arange(steps) % term.rows_per_unit == 0
    begins = opens | cuts | (path != jnp.roll(path, 1))
    starts, total = compact(begins)
    offset = (u_start * total).astype(jnp.int32)
    picked, turns = (offset + jnp.arange(count)) % total, (jnp.cumsum(begins) - 1 - offset) % total
    first, end = starts[picked], jnp.where(picked + 1 < total, starts[picked + 1], steps)
    edges, beside = jnp.stack([first, end], 1) % steps, jnp.stack([first - 1, end], 1) % steps
    offers = _Offers(
        first=first,
        length=end - first,
        real=(jnp.arange(count) < total) & term.labelled[first],
        matrix=term.matrices[first // term.rows_per_unit],
        neighbours=jnp.where(opens[edges], -1, path[beside]),
        neighbours_turns=turns[beside],
        at_cut=cuts[edges],
    )
    return offers, turns


def _log_prob_passage(
    weights: Array, initial: PerAtom, before: Scalar, after: Scalar, length: Scalar
) -> PerAtom:
    """For each state, the log probability of entering it, staying ``length`` steps, and leaving.

    :param weights: the Dirichlet parameters of the transitions, plus all their other counts.
    :param before: the state before the stretch, or -1 if it has none, as is ``after``.
    """
    states, totals = jnp.arange(len(weights)), weights.sum(1)
    enters = jnp.where(before < 0, initial, jnp.log(weights[before] / totals[before]))
    leaves = jnp.where((after < 0) | (states == after), 0.0, jnp.log(weights[:, after]))
    steps = length - 1.0 + (states == before)
    counts = jnp.stack([steps + (states == after), steps + (after >= 0)])
    stays, draws = log_rising(jnp.stack([jnp.diagonal(weights), totals]), counts)
    return jnp.where(states == before, 0.0, enters) + stays + leaves - draws


def redraw_stretches(
    key: Key, clusters: Clusters, term: SequenceRows, labels: PerRow, eager: Scalar
) -> tuple[PerRow, Scalar, Scalar]:
    """The new labels, and how many stretches were offered a state and how many changed it.

    :param eager: let a stretch take the state of any neighbour. That cannot be undone, so it is for
        early warm-up only.
    """
    size, steps, hierarchy = term.measure.truncation, term.rows.size, clusters.hierarchy
    family, name, states = term.measure.flat_family, term.measure.name, jnp.arange(size)
    numbers = sum(x.size for x in jax.tree.leaves(no_statistics(family, term.rows)))
    one_by_one = policy.current().row_by_row_pays
    affordable = _BUDGET // numbers if one_by_one else _BUDGET_TOGETHER // (numbers + size**2)
    count = min(max(affordable, _FEWEST), _MOST, steps)
    u = open_uniform(key, (count + steps + 3,))
    offers, turns = _pick_stretches(u[count:], term, labels, count)

    # Each offered stretch is summarised by itself, and the other steps by their state.
    cells = jnp.where(turns < count, size + turns, labels)
    by_cell = Measure("", jnp.zeros(size + count), None, (), take_rows(family, 0))
    summaries = replace(term, measure=by_cell).row_statistics(cells)
    base = hierarchy.parent_log_weights(name, hierarchy.log_weights)
    prior = hierarchy.levels[name].process.parameters(base).reshape(-1, size, size)
    initial = term.measure.initial.reshape(-1, size)
    old, counts = labels[offers.first], term.row_counts(labels).reshape(-1, size, size)

    def neighbours(turn: Scalar, new: Array) -> Array:
        """The states beside a stretch by its turn, when those before it have their ``new`` ones."""
        offer = take_rows(offers, turn)
        redrawn = (offer.neighbours >= 0) & (offer.neighbours_turns < turn)
        return jnp.where(redrawn, new[offer.neighbours_turns], offer.neighbours)

    def transitions(turn: Scalar, beside: Array, state: Scalar) -> Array:
        """Those into, within and out of a stretch, if it has this state."""
        offer, own = take_rows(offers, turn), states == state
        onward = (states == beside[1]) + jnp.where(own, offer.length - 1.0, 0.0)
        made = jnp.outer(states == beside[0], own) + jnp.outer(own, onward)
        return jnp.where(offer.real, made, 0.0)

    def draw(turn: Scalar, beside: Array, others: Array, without: PyTree, joined: PyTree) -> Scalar:
        """A stretch's state, given the counts of the ``others`` among its matrix's transitions."""
        offer = take_rows(offers, turn)
        weights, first = prior[offer.matrix] + others, initial[offer.matrix]
        scores = _log_prob_passage(weights, first, beside[0], beside[1], offer.length)
        scores += family.log_marginal(joined) - family.log_marginal(without)
        # Only at a cut may a stretch share its neighbour's state, and still be the same stretch.
        barred = ((states[:, None] == beside) & ~(offer.at_cut | eager)).any(1) | jnp.isnan(scores)
        scores = jnp.where(barred, -jnp.inf, scores)
        return jnp.where(offer.real, invert(u[turn], jnp.exp(scores - scores.max())), old[turn])

    def in_turn(carry: tuple, turn: Scalar, *statistics: PyTree) -> tuple[tuple, Scalar]:
        """The carry holds the counts of the transitions, and the state of each offered stretch."""
        (counts, present), matrix = carry, offers.matrix[turn]
        beside = neighbours(turn, present)
        others = counts[matrix] - transitions(turn, beside, old[turn])
        new = draw(turn, beside, others, *statistics)
        counts = counts.at[matrix].set(others + transitions(turn, beside, new))
        return (counts, present.at[turn].set(new)), new

    def together(guess: Array, turn: Scalar, *statistics: PyTree) -> Scalar:
        """The counts by a stretch's turn are the first ones, plus each earlier turn's change."""
        all_turns, matrix = jnp.arange(count), offers.matrix[turn]
        beside = jax.vmap(neighbours, (0, None))(all_turns, guess)
        lost, gained = (jax.vmap(transitions)(all_turns, beside, x) for x in (old, guess))
        earlier = ((all_turns < turn) & (offers.matrix == matrix)).astype(float)
        others = counts[matrix] + einsum("t,tij->ij", earlier, gained - lost) - lost[turn]
        return draw(turn, beside[turn], others, *statistics)

    if one_by_one:
        new = redraw_in_turn(family.merge, summaries, old, in_turn, (counts, old))[1]
    else:
        new = redraw_together(family.merge, summaries, old, together)
    return jnp.where(turns < count, new[turns], labels), offers.real.sum(), (new != old).sum()


class Stretches(Move):
    """Redraws the states of some stretches of time, with the atoms and transitions integrated out.

    A state's atom is fitted to its own stretches, so the draw of the path seldom moves a whole
    stretch, and an atom from the prior seldom fits one. Here a stretch is scored by its marginal
    likelihood under every state, used or not. That is its exact conditional given the parent's
    weights, so nothing is rejected.

    It is the direct assignment sampler of Teh, Jordan, Beal and Blei (2006) with stretches in place
    of steps. Fox, Hughes, Sudderth and Jordan (2014) likewise found new states on windows of data.
    """

    name, stage = "stretches", Stage.GIVEN_WEIGHTS
    counter_suffixes = ("stretch",)
    site: str

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if node.terms != (self.site,) or len(node.shape) > 1 or node.shape[-1] == 1:
            return "it needs one site, and one pool of several states"
        obstacle = super().obstacle(structure, root) or node.family_obstacle
        return obstacle or ("the rows are sharded" if structure.row_sites else "")

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        old, counter, key = partition.labels[self.site], f"{clusters.measure.name}_stretch", keys()
        term = cast(SequenceRows, cast(SequenceRows, clusters.terms[self.site]).completed(old))
        most = min(max(term.rows.size / _STEPS_PER_USE, 1), _MOST_USES)
        uses = clock.rounded(most * clock.effort([counter], _ENOUGH_CHANGED))
        uses = jnp.where(clock.holding, 0, uses)

        def use(i: Scalar, carry: tuple) -> tuple:
            labels, offered, changed = redraw_stretches(
                fold_in(key, i), clusters, term, carry[0], clock.early
            )
            return labels, carry[1] + offered, carry[2] + changed

        labels, offered, changed = jax.lax.fori_loop(0, uses, use, (old.labels, 0, 0))
        labels = partition.labels | {self.site: old._replace(labels=labels)}
        return partition._replace(labels=labels), {counter: (offered, changed)}
