"""A move that gives whole stretches of time another state."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.core.types import Key, PerAtom, PerRow, PyTree, Scalar
from numpyro_bnp.models.mixture.turns import redraw_in_turn
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import compact, take_rows
from numpyro_bnp.ops.draws import invert, open_uniform, round_at_random
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import log_rising

if TYPE_CHECKING:
    from numpyro_bnp.models.hmm.term import ChainTerm

# One use of the move redraws from this many to that many stretches: as many as keep the numbers in
# the statistics that it scores within the budget.
_FEWEST, _MOST, _BUDGET = 4, 64, 2**17
# Half of its uses also cut time at random, about this many steps apart.
_CUT_SPACINGS = 4, 256
# A longer sequence has more stretches and a slower sweep, so a sweep uses the move more often.
_STEPS_PER_USE, _MOST_USES = 800, 6
# If a smaller share of the stretches change their state, it is used more rarely.
_ENOUGH_CHANGED = 0.02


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
    key: Key, clusters: Clusters, term: "ChainTerm", labels: PerRow, eager: Scalar
) -> tuple[PerRow, Scalar, Scalar]:
    """The new labels, and how many stretches were offered a state and how many changed it.

    :param eager: let a stretch take the state of any neighbour. That cannot be undone, so it is for
        early warm-up only.
    """
    size, steps, hierarchy = term.measure.truncation, term.rows.size, clusters.hierarchy
    family, times = term.measure.flat_family, jnp.arange(term.rows.size)
    numbers = sum(x.size for x in jax.tree.leaves(no_statistics(family, term.rows)))
    count = min(max(_BUDGET // numbers, _FEWEST), _MOST, steps)
    u, (shortest, longest) = open_uniform(key, (steps + count + 3,)), _CUT_SPACINGS
    spacing = shortest * jnp.exp(u[-1] * math.log(longest / shortest))
    cuts = (u[:steps] * spacing < 1) & (u[-2] < 0.5)

    # A stretch ends at each cut, and wherever the state or the sequence changes.
    path = jnp.where(term.labelled, labels, -1)
    opens = times % term.rows_per_unit == 0
    begins = opens | cuts | (path != jnp.roll(path, 1))
    starts, total = compact(begins)
    offset = (u[-3] * total).astype(jnp.int32)
    picked = (offset + jnp.arange(count)) % total
    first, end = starts[picked], jnp.where(picked + 1 < total, starts[picked + 1], steps)
    offered = (jnp.arange(count) < total) & term.labelled[first]
    turns = (jnp.cumsum(begins) - 1 - offset) % total
    cells = jnp.where(turns < count, size + turns, labels)
    by_cell = Measure("", jnp.zeros(size + count), None, (), take_rows(family, 0))
    summaries = replace(term, measure=by_cell).row_statistics(cells)

    name, matrices = term.measure.name, term.matrices[first // term.rows_per_unit]
    base = hierarchy.parent_log_weights(name, hierarchy.log_weights)
    prior = hierarchy.levels[name].process.parameters(base).reshape(-1, size, size)
    initial, states = term.measure.initial.reshape(-1, size), jnp.arange(size)
    edges = jnp.stack([first, end % steps], 1)
    neighbours = jnp.where(opens[edges], -1, path[(edges - jnp.array([1, 0])) % steps])
    next_turns = turns[(edges - jnp.array([1, 0])) % steps]
    inputs = (
        matrices,
        end - first,
        neighbours,
        next_turns,
        cuts[edges] | eager,
        offered,
        u[steps:-3],
    )

    def choose(carry: tuple, turn: Scalar, without: PyTree, joined: PyTree) -> tuple[tuple, Scalar]:
        counts, present = carry
        matrix, length, beside, their_turns, joinable, real, u = take_rows(inputs, turn)
        beside = jnp.where((beside >= 0) & (their_turns < count), present[their_turns], beside)
        (before, after), old = beside, present[turn]

        def transitions(state: Scalar) -> Array:
            into, out_of = states == state, (states == after) + (length - 1.0) * (states == state)
            return real * (jnp.outer(states == before, into) + jnp.outer(into, out_of))

        others = counts[matrix] - transitions(old)
        scores = _log_prob_passage(prior[matrix] + others, initial[matrix], before, after, length)
        scores += family.log_marginal(joined) - family.log_marginal(without)
        # Only at a cut may a stretch share its neighbour's state, and still be the same stretch.
        barred = ((states[:, None] == beside) & ~joinable).any(1) | jnp.isnan(scores)
        scores = jnp.where(barred, -jnp.inf, scores)
        new = jnp.where(real, invert(u, jnp.exp(scores - scores.max())), old)
        return (counts.at[matrix].set(others + transitions(new)), present.at[turn].set(new)), new

    start = term.row_counts(labels).reshape(-1, size, size), labels[first]
    new = redraw_in_turn(family.merge, summaries, labels[first], choose, start)[1]
    changed = (new != labels[first]).sum()
    return jnp.where(turns < count, new[turns], labels), offered.sum(), changed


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
    site: str

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if node.terms != (self.site,) or len(node.shape) > 1 or node.shape[-1] == 1:
            return "it needs one site, and one pool of several states"
        return (
            super().obstacle(structure, root)
            or node.family_obstacle
            or structure.sequential_obstacle()
        )

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return (f"{root}_stretch",)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        old, counter, key = partition.labels[self.site], f"{clusters.measure.name}_stretch", keys()
        term = cast("ChainTerm", clusters.terms[self.site].completed(old))  # type: ignore[attr-defined]
        most = min(max(term.rows.size / _STEPS_PER_USE, 1), _MOST_USES)
        uses = (
            round_at_random(keys(), most * clock.effort([counter], _ENOUGH_CHANGED))
            * ~clock.holding
        )

        def use(i: Scalar, carry: tuple) -> tuple:
            labels, offered, changed = redraw_stretches(
                threefry.fold_in(key, i), clusters, term, carry[0], clock.early
            )
            return labels, carry[1] + offered, carry[2] + changed

        labels, offered, changed = jax.lax.fori_loop(0, uses, use, (old.labels, 0, 0))
        labels = partition.labels | {self.site: old._replace(labels=labels)}
        return partition._replace(labels=labels), {counter: (offered, changed)}
