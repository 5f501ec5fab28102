"""A hidden Markov model bound to its sequences.

Gibbs draws whole paths by forward filtering and backward sampling over the truncated set of states,
as in the blocked sampler of Fox, Sudderth, Jordan and Willsky (2011).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.family import Family
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.moves import Move
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.core.terms import Expectation, Means
from numpyro_bnp.core.types import Arrays, AtomCounts, Key, Options, PerAtom, PerRow, PoolsByAtoms
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hmm.sides import RUN_LENGTHS, chain_sides
from numpyro_bnp.models.hmm.stretches import Stretches
from numpyro_bnp.models.mixture.expectation import expect_rows
from numpyro_bnp.models.mixture.order import Reorder
from numpyro_bnp.models.mixture.rows import Assignment, Launch, Sides, keep_held
from numpyro_bnp.models.mixture.split_merge import SplitMerge
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import finite_or_zero, slope_only


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainTerm(MixtureTerm):
    """The rows are the steps, one sequence after another. ``shape`` ends in the number of steps.

    The measure has a group for each state of each transition matrix. ``rows.group`` is the group of
    state 0 in the sequence's matrix, so a step that follows state ``j`` draws from ``group + j``.
    """

    parallel: bool | None = field(metadata={"static": True})

    description: ClassVar[str] = "whole paths"
    run_lengths: ClassVar[tuple[int, ...]] = RUN_LENGTHS

    @property
    def rows_per_unit(self) -> int:
        """The number of steps in each sequence."""
        return self.shape[-1]

    @property
    def names_atoms(self) -> bool:
        return self.rows.known is not None

    @property
    def live(self) -> Array:
        """Which steps lie within their sequence, shaped (sequences, steps)."""
        return self.labelled.reshape(-1, self.rows_per_unit)

    @property
    def labelled(self) -> PerRow:
        return jnp.ones(self.rows.size, bool) if self.rows.live is None else self.rows.live

    @property
    def in_blocks(self) -> bool:
        """Whether the recursions run blocks of time side by side."""
        if self.parallel is not None:
            return self.parallel
        num_sequences, num_steps = self.live.shape
        return chains.prefers_parallel(num_sequences, num_steps, self.measure.truncation)

    @property
    def matrices(self) -> Array:
        """The number of each sequence's transition matrix."""
        if self.rows.group is None:
            return jnp.zeros(len(self.live), jnp.int32)
        return self.rows.group[:: self.rows_per_unit] // self.measure.truncation

    def chain(self, law: Family | None = None) -> Chain:
        """The log weights of the sequences, with mean log likelihoods under ``law`` if given."""
        log_likelihoods = map_rows(
            lambda chunk: self.log_likelihood(chunk, law).T, self.rows, self.width
        )
        return self._chain_of(log_likelihoods)

    def _chain_of(self, log_likelihoods: Annotated[Array, "rows states"]) -> Chain:
        size = self.measure.truncation
        initial = self.measure.initial.reshape(-1, size)
        pick: int | Array = 0 if len(initial) == 1 else self.matrices
        transitions = self.measure.group_log_weights.reshape(-1, size, size)[pick]
        return Chain(
            initial[pick],
            transitions,
            log_likelihoods.reshape(-1, self.rows_per_unit, size),
            self.live,
        )

    def known_chain(self) -> Chain:
        """The chain with no observations, in which only the known states constrain the path."""
        blank = jnp.zeros((self.measure.truncation, self.rows.size))
        return self._chain_of(self.restrict(self.rows, blank).T)

    def log_prob(self) -> Array:
        """Each sequence's log density, given any known states."""
        return self._given_known(lambda chain: chains.log_prob(chain, self.in_blocks))

    def log_prob_steps(self) -> Array:
        steps = self._given_known(lambda chain: chains.log_prob_steps(chain, self.in_blocks))
        if self.rows.known is None:  # a missing step scores 0, so remove its rounding error
            steps = jnp.where(self.active(self.rows), steps.ravel(), 0.0)
        return steps.reshape(self.shape)

    def _given_known(self, score: Callable[[Chain], Array]) -> Array:
        """``score`` conditional on the known states: the joint score less that of those states."""
        joint = score(self.chain())
        if self.rows.known is None:
            return joint
        # Impossible states are scored -inf at their own site, and must not turn into NaN here.
        return joint - finite_or_zero(score(self.known_chain()))

    def marginals(self) -> Array:
        return chains.smooth(self.chain(), self.in_blocks).marginals.reshape(*self.shape, -1)

    def predictive_log_weights(self, observed: bool) -> Annotated[Array, "rows states"]:
        predicted = chains.predicted(self.chain() if observed else self.known_chain())
        return predicted.reshape(self.rows.size, -1)

    def best_labels(self) -> PerRow:
        return chains.best_path(self.chain(), self.in_blocks).reshape(-1)

    def chain_in_order(self, order: PerAtom | slice) -> Chain:
        """The chain from which paths are drawn, with its states in this order."""
        initial, transitions, emissions, live = self.chain()
        transitions = transitions[..., order, :][..., order]
        emissions = jnp.where(jnp.isnan(emissions), -jnp.inf, emissions)
        return Chain(initial[..., order], transitions, emissions[..., order], live)

    @property
    def last_rows(self) -> Array:
        """The row of each sequence's last step, or of its first if it is empty."""
        return jnp.arange(len(self.live)) * self.rows_per_unit + jnp.maximum(
            self.live.sum(1) - 1, 0
        )

    def continue_paths(self, key: Key, labels: PerRow, horizon: int) -> Array:
        """Draw the states that follow the end of each sequence, shaped (sequences, horizon)."""
        measure, groups = self.measure, self.matrices * self.measure.truncation
        after = measure.log_weights_of(groups + labels[self.last_rows])
        first = measure.initial.reshape(-1, measure.truncation)[self.matrices]
        initial = jnp.where(self.live[:, :1], after, first)
        return chains.walk(key, measure.group_log_weights, groups, initial, horizon)

    def draw_labels(self, key: Key, order: PerAtom | slice = slice(None)) -> PerRow:
        ranks = chains.sample(key, self.chain_in_order(order), self.in_blocks).reshape(-1)
        return ranks if isinstance(order, slice) else order[ranks]

    def shaped(self, labels: PerRow) -> Array:
        return jnp.where(self.labelled, labels, -1).reshape(self.shape)

    def row_counts(self, labels: PerRow) -> AtomCounts:
        """How often each transition is made."""
        size, paths = self.measure.truncation, labels.reshape(-1, self.rows_per_unit)
        cells = (self.matrices[:, None] * size + paths[:, :-1]) * size + paths[:, 1:]
        counts = jnp.zeros(self.measure.group_log_weights.size, jnp.int32)
        counts = counts.at[cells].add(self.live[:, 1:].astype(jnp.int32))
        return counts.reshape(self.measure.group_log_weights.shape).astype(float)

    def first_counts(self, labels: PerRow) -> AtomCounts:
        """The counts of first states, stored under state 0 of each matrix.

        First states draw from the parent measure, and this layout lets them be lifted to it.
        """
        first = jax.nn.one_hot(labels[:: self.rows_per_unit], self.measure.truncation)
        return self.by_matrix(first * self.live[:, :1])

    def by_matrix(self, values: Array) -> AtomCounts:
        """Sum over the sequences that share a transition matrix.

        :param values: shaped (sequences, states, states), or (sequences, states) to be stored under
            state 0 of each matrix.
        """
        size = self.measure.truncation
        totals = jax.ops.segment_sum(values, self.matrices, self.measure.num_groups // size)
        if values.ndim == 2:
            totals = totals[:, None] * np.eye(size, 1)
        return totals.reshape(self.measure.group_log_weights.shape)

    def sizes(self, labels: PerRow) -> PoolsByAtoms:
        return self.measure.by_pool(self.row_counts(labels) + self.first_counts(labels))

    def counts(self, labels: Assignment, hierarchy: Hierarchy) -> Arrays:
        first = self._to_parent(hierarchy, self.first_counts(labels.labels))
        return super().counts(labels, hierarchy) | first

    def _to_parent(self, hierarchy: Hierarchy, first: AtomCounts) -> Arrays:
        name = self.measure.name
        return {hierarchy.parent(name).name: hierarchy.lift(name, first)}

    def seed_in_order(self, num_clusters: int) -> PerRow | None:
        """With covariates, start by cutting time into equal stretches, one for each state.

        States that differ in their dynamics need not differ in location, so k-means++ misses them.
        """
        if self.rows_per_unit == 1 or self.rows.covariates is None:
            return None
        ranks, count = jnp.cumsum(self.labelled), min(num_clusters, self.measure.truncation)
        stretches = (ranks / (ranks[-1] + 1) * count).astype(jnp.int32).clip(0, count - 1)
        return keep_held(self.rows.known, stretches)

    def propose_sides(
        self, keys: Keys, present: PerRow, odds: Callable[[], PerRow], launch: Launch
    ) -> Sides:
        shape, size = self.live.shape, self.measure.truncation
        states = jnp.where(self.labelled, launch.labels, size).reshape(shape)
        return chain_sides(keys(), states, size, self.in_blocks, present, odds(), launch)

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        stretches, root = Stretches(site), structure.root_of(site)
        if stretches.obstacle(structure, root):
            return super().moves(site, structure, options)
        # Stretches do most of the work of splits and merges, and cost less.
        return stretches, Reorder(), SplitMerge(options["split_merge"], most=0.2)

    def expect(self, means: Means) -> Expectation:
        """The forward-backward recursion, with expected transitions as the counts."""
        initial = means.hierarchy.parent_log_weights(self.measure.name, means.log_weights)
        term = self.under(means)
        term = replace(term, measure=term.measure.replace(initial=initial[..., 0, :]))
        chain = term.chain(means.law)
        smoothed = chains.smooth(lax.stop_gradient(chain), term.in_blocks)
        finite = jax.tree.map(finite_or_zero, chain)
        elbo = smoothed.steps.sum() + slope_only(chains.expectation(smoothed, finite).sum())
        steps = expect_rows(term, means, smoothed.marginals.reshape(term.rows.size, -1))
        counts, first = map(term.by_matrix, (smoothed.counts, smoothed.marginals[:, 0]))
        parent = self._to_parent(means.hierarchy, first)
        return steps._replace(objective=elbo, own=Summary(counts, None), other_counts=parent)
