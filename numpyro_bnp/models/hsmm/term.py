"""A hidden semi-Markov model bound to its sequences.

Gibbs draws whole paths, as in the weak-limit sampler of Johnson and Willsky (2013).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution

from numpyro_bnp.core import limits
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hsmm import segments
from numpyro_bnp.models.hsmm.durations import LearnedDurations
from numpyro_bnp.models.hsmm.moves import RedrawDurations
from numpyro_bnp.models.hsmm.returns import RedrawReturns, draw_returns
from numpyro_bnp.models.hsmm.rows import SegmentRows
from numpyro_bnp.models.hsmm.segments import SemiChain
from numpyro_bnp.models.hsmm.split_merge import SplitMergeStates
from numpyro_bnp.models.hsmm.tables import ages_of
from numpyro_bnp.models.mixture.gibbs.order import Reorder
from numpyro_bnp.ops import devices, linalg
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.types import Arrays, Key, Options, Order, PerAtom, PerRow, PyTree


class Segmented(NamedTuple):
    """All that a sweep draws for the sequences. The first two fields are those of a mixture."""

    labels: PerRow
    imputed: Array | None = None
    returns: Any = None  #: for each row of the transitions, its unseen returns to its own state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SegmentTerm(SegmentRows):
    """``NaturalSVI`` cannot fit it: without the stays, transitions have no closed-form update."""

    description: ClassVar[str] = "whole paths of segments"
    splittable: ClassVar[bool] = False  # its rows also add durations and unseen returns

    @property
    def names_atoms(self) -> bool:
        return isinstance(self.durations, Distribution) and bool(self.durations.batch_shape)

    def _semi_chain(self, chain: Chain | None = None) -> SemiChain:
        return SemiChain.of(chain or self.chain(), self.table)

    def log_prob(self) -> Array:
        return self._semi_chain().log_prob_steps().sum(1)

    def log_prob_steps(self) -> Array:
        steps = self._semi_chain().log_prob_steps().ravel()
        return jnp.where(self.active(self.rows), steps, 0.0).reshape(self.shape)

    def marginals(self) -> Array:
        return self._semi_chain().marginals().reshape(*self.shape, -1)

    def predictive_log_weights(self, observed: bool) -> Annotated[Array, "rows states"]:
        predicted = self._semi_chain(None if observed else self.known_chain()).predicted()
        return predicted.reshape(self.rows.size, -1)

    def best_labels(self) -> PerRow:
        return self._semi_chain().best_paths().ravel()

    def draw_labels(self, key: Key, order: PerAtom | slice = slice(None)) -> PerRow:
        table = self.table
        table = table._replace(ends=table.ends[order], reaches=table.reaches[order])
        return SemiChain.of(self.chain_in_order(order), table).sample(key)[0].ravel()

    def continue_paths(self, key: Key, labels: PerRow, horizon: int) -> Array:
        """A segment goes on from the age that it has reached."""
        first_key, key = split_key(key)
        u = open_uniform(first_key, (len(self.live), 1))
        first = invert(u, jnp.exp(self.initial_log_weights))
        ends, empty = self.last_rows, ~self.live[:, :1]
        states = jnp.where(empty[:, 0], first, labels[ends])
        ages = ages_of(labels.reshape(self.live.shape)).ravel()[ends]
        # A long table costs a simulation little, so an open limit is put beyond its reach.
        longest = self.rows_per_unit + horizon if self.has_open_limit else self.max_duration
        table = replace(self, max_duration=longest).table
        transitions = self.measure.group_log_weights
        groups = self.matrices * self.measure.truncation
        later = segments.walk(key, transitions, table, groups, states, ages, horizon)
        # An empty sequence's first state is its first new step, and not a step that went before.
        return jnp.where(empty, jnp.concatenate([first[:, None], later[:, :-1]], 1), later)

    @property
    def limits(self) -> dict[str, int]:
        # Sites over one measure share an open limit, which a given one must not cause to rise.
        argument = "max_duration" if self.has_open_limit else f"max_duration={self.max_duration}"
        return {limits.name_of(self.measure, argument): self.max_duration}

    def overruns(self, reported: Arrays) -> Arrays:
        """Whether some segment is longer than ``max_duration``."""
        ages = ages_of(reported[""].reshape(self.live.shape))
        steps_beyond = devices.total((self.live & (ages >= self.max_duration)).sum())
        return dict.fromkeys(self.limits, steps_beyond > 0)

    @property
    def cluster_sites(self) -> tuple[str, ...]:
        return self.durations.sites if isinstance(self.durations, LearnedDurations) else ()

    def described_atoms(self) -> PyTree:
        atoms = super().described_atoms()
        if not isinstance(self.durations, LearnedDurations):
            return atoms
        fields = {f"duration_{name}": x for name, x in self.durations.fields.items()}
        return (atoms if isinstance(atoms, dict) else {"atom": atoms}) | fields

    # What AutoGibbs asks.

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> Any:
        labels, imputed = super().draw(keys, held, collapsed)[:2]
        transitions, own = self.measure.group_log_weights, np.eye(self.measure.truncation)
        log_leaves = logsumexp(jnp.where(own, -jnp.inf, transitions), -1)
        log_odds = linalg.diagonal(transitions) - log_leaves
        returns = draw_returns(devices.own(keys()), self.changes(labels), log_odds)
        return Segmented(labels, imputed, returns)

    def from_report(self, reported: Arrays) -> Any:
        no_returns = jnp.zeros(self.measure.group_log_weights.shape[:-1])
        return Segmented(reported[""].ravel(), None, no_returns)

    def counts(self, labels: Any, hierarchy: Hierarchy) -> Arrays:
        returns = labels.returns[..., None] * np.eye(self.measure.truncation)
        own = self.changes(labels.labels) + returns
        return super().counts(labels, hierarchy) | {self.measure.name: own}

    def log_prob_given(self, labels: Any, collapsed: bool) -> Array:
        durations = self.table.log_prob(self.spells(labels.labels))
        return jnp.append(super().log_prob_given(labels, collapsed), durations)

    def renumber(self, labels: Any, order: Order) -> Any:
        return super().renumber(labels, order)._replace(returns=labels.returns[..., order[0]])  # type: ignore[call-arg]

    def other_inputs(self) -> PyTree:
        return super().other_inputs(), replace(self, measure=self.measure.blank()).table

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        latent = [name for name in structure.cluster_sites[site] if name in structure.latents]
        if not latent:
            return RedrawReturns(site), Reorder()
        (durations,), rate = latent, options["split_merge"]
        lasts = rate is not None or not structure.sequential_obstacle()
        redraw = RedrawDurations(site, durations)
        # If NUTS moves the durations instead, they cannot go along with their states.
        carried = () if redraw.obstacle(structure, structure.root_of(site)) else latent
        split_merge = SplitMergeStates(site, durations, rate, lasts)
        return split_merge, RedrawReturns(site), redraw, Reorder(carried)
