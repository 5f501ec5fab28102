"""A hidden Markov model bound to its sequences.

Gibbs draws whole paths by forward filtering and backward sampling over the truncated set of states,
as in the blocked sampler of Fox, Sudderth, Jordan and Willsky (2011).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.terms import Expectation, Means
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.hmm.sides import chain_sides
from numpyro_bnp.models.hmm.stretches import Stretches
from numpyro_bnp.models.mixture.gibbs.order import Reorder
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge
from numpyro_bnp.models.mixture.rows import Launch, Sides
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.models.mixture.variational.expectation import expect_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import finite_or_zero, slope_only
from numpyro_bnp.types import Key, Options, PerAtom, PerRow

# The most attempts at a split or a merge in a sweep, on average, beside the move of stretches. That
# does most of their work, and costs less. Speed only.
_ATTEMPTS = 0.2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainTerm(SequenceRows, MixtureTerm):
    """Each step's state depends on the state before it, and on no earlier one."""

    parallel: bool | None = field(metadata={"static": True})

    description: ClassVar[str] = "whole paths"

    @property
    def in_blocks(self) -> bool:
        """Whether the recursions run blocks of time side by side."""
        return self._in_blocks(self.rows_per_unit, self.measure.truncation)

    def _in_blocks(self, num_steps: int, num_states: int) -> bool:
        if self.parallel is not None:
            return self.parallel
        return chains.prefers_parallel(len(self.live), num_steps, num_states)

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
        chain = self.chain() if observed else self.known_chain()
        return chains.predicted(chain, self.in_blocks).reshape(self.rows.size, -1)

    def best_labels(self) -> PerRow:
        return chains.best_path(self.chain(), self.in_blocks).reshape(-1)

    def continue_paths(self, key: Key, labels: PerRow, horizon: int) -> Array:
        measure, groups = self.measure, self.matrices * self.measure.truncation
        after = measure.log_weights_of(groups + labels[self.last_rows])
        initial = jnp.where(self.live[:, :1], after, self.initial_log_weights)
        parallel = self._in_blocks(horizon, measure.truncation)
        return chains.walk(key, measure.group_log_weights, groups, initial, horizon, parallel)

    def draw_labels(self, key: Key, order: PerAtom | slice = slice(None)) -> PerRow:
        return chains.sample(key, self.chain_in_order(order), self.in_blocks).reshape(-1)

    def propose_sides(
        self, keys: Keys, present: PerRow, odds: Callable[[], PerRow], launch: Launch
    ) -> Sides:
        shape, size = self.live.shape, self.measure.truncation
        states = jnp.where(self.labelled, launch.labels, size).reshape(shape)
        parallel = self._in_blocks(self.rows_per_unit, 3)
        return chain_sides(keys(), states, size, parallel, present, odds(), launch)

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        stretches, root = Stretches(site), structure.root_of(site)
        if stretches.obstacle(structure, root):
            return super().moves(site, structure, options)
        return stretches, Reorder(), ConjugateSplitMerge(options["split_merge"], most=_ATTEMPTS)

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
