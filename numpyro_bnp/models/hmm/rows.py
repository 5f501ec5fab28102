"""The steps of some sequences, and what Markov and semi-Markov chains both do with them."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hmm.sides import RUN_LENGTHS
from numpyro_bnp.models.mixture.rows import Assignment, keep_held
from numpyro_bnp.models.mixture.sampled import SampledRows
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.padding import MOST_PADDED_ROWS, padded_groups, padded_size
from numpyro_bnp.types import Arrays, AtomCounts, Key, PerAtom, PerRow, PoolsByAtoms

# Short sequences are padded to a multiple of this many steps. It is small, since the recursions
# take as long over a padded step as over any other. Speed only.
_PADDING_STEP = 16


class SequenceRows(SampledRows, RowTerm[Assignment]):
    """The rows are the steps, one sequence after another. ``shape`` ends in the number of steps.

    The measure has a group for each state of each transition matrix. ``rows.group`` is the group of
    state 0 in the sequence's matrix, so a step that follows state ``j`` draws from ``group + j``.

    A subclass gives the recursions over time. Those are the abstract methods here, and also
    ``log_prob``, ``marginals``, ``predictive_log_weights`` and ``draw_labels``.
    """

    event_axis: ClassVar[str] = "step"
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
    def matrices(self) -> Array:
        """The number of each sequence's transition matrix."""
        if self.rows.group is None:
            return jnp.zeros(len(self.live), jnp.int32)
        return self.rows.group[:: self.rows_per_unit] // self.measure.truncation

    @property
    def initial_log_weights(self) -> Annotated[Array, "sequences states"]:
        """The law of each sequence's first state."""
        return self.measure.initial.reshape(-1, self.measure.truncation)[self.matrices]

    @property
    def last_rows(self) -> Array:
        """The row of each sequence's last step, or of its first if it is empty."""
        first_rows = jnp.arange(len(self.live)) * self.rows_per_unit
        return first_rows + jnp.maximum(self.live.sum(1) - 1, 0)

    def padded(self) -> Self | None:
        """Steps are added beyond the ends of the sequences, and empty sequences after the last."""
        if self.rows.size > MOST_PADDED_ROWS:
            return None
        rows, (*batch, length) = self.rows, self.shape
        if rows.live is None:
            rows = rows._replace(live=np.ones(rows.size, bool))  # type: ignore[arg-type]
        rows = rows.padded(length, size := padded_size(length, _PADDING_STEP))
        if len(batch) == 1:
            batch = [padded_groups(batch[0])]
            rows = rows.padded(rows.size, batch[0] * size)
        measure = self.measure.replace(index=None)  # the rows hold their groups
        return replace(self, measure=measure, rows=rows, shape=(*batch, size))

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
        emissions = log_likelihoods.reshape(-1, self.rows_per_unit, size)
        return Chain(initial[pick], transitions, emissions, self.live)

    def known_chain(self) -> Chain:
        """The chain with no observations, in which only the known states constrain the path."""
        blank = jnp.zeros((self.measure.truncation, self.rows.size))
        return self._chain_of(self.restrict(self.rows, blank).T)

    def chain_in_order(self, order: PerAtom | slice) -> Chain:
        """The chain from which paths are drawn, with its states in this order."""
        initial, transitions, emissions, live = self.chain()
        transitions = transitions[..., order, :][..., order]
        emissions = jnp.where(jnp.isnan(emissions), -jnp.inf, emissions)
        return Chain(initial[..., order], transitions, emissions[..., order], live)

    @abstractmethod
    def log_prob_steps(self) -> Array:
        """The log density of each step given those before it, shaped as ``shape``."""

    @abstractmethod
    def best_labels(self) -> PerRow:
        """The states along each sequence's most probable path."""

    @abstractmethod
    def continue_paths(self, key: Key, labels: PerRow, horizon: int) -> Array:
        """Draw the states that follow the end of each sequence, shaped (sequences, horizon)."""

    def log_prob_pointwise(self) -> Array:
        return self.log_prob_steps()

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
