"""A bag of words bound to its documents.

Gibbs draws every token's topic at once given the weights and topics, and then the tables. This is a
truncated, blocked form of the direct assignment scheme of Teh, Jordan, Beal and Blei (2006).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.proposals import Schedule
from numpyro_bnp.core.protocols.terms import CountTerm, Expectation, Expecting, Known, Means, Start
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.data.counts import with_rounded_bounds
from numpyro_bnp.models.mixture.gibbs.order import Reorder
from numpyro_bnp.models.topics import start
from numpyro_bnp.models.topics.expectation import expect_documents
from numpyro_bnp.models.topics.proposals import Pruner
from numpyro_bnp.models.topics.pruning import local_iterations
from numpyro_bnp.models.topics.rows import DocumentRows, Documents
from numpyro_bnp.models.topics.split_merge import MOST_TOKENS, TopicSplitMerge, room_for
from numpyro_bnp.models.topics.tallies import Drawn, draw_tallies, expected_tallies
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.padding import MOST_PADDED_ROWS, padded_groups
from numpyro_bnp.types import Arrays, Options, Order, PoolsByAtoms, Shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DocumentTerm(DocumentRows, CountTerm[Drawn], Expecting[Drawn]):
    """Tokens are exchangeable, so a chain keeps only their counts by topic."""

    #: If the corpus is traced, the most tokens that a draw can list.
    room: int = field(default=0, metadata={"static": True})

    cluster_word: ClassVar[str] = "topics"
    shardable: ClassVar[bool] = True
    keeps_numbers: ClassVar[bool] = True
    bounds_evidence: ClassVar[bool] = False

    @property
    def label_shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def num_labels(self) -> int:
        return self.rows.corpus.num_tokens

    @property
    def num_units(self) -> int:
        return self.rows.size

    @property
    def names_atoms(self) -> bool:
        return self.measure.initial is not None

    @property
    def owns_groups(self) -> bool:
        return self.measure.index is None and self.measure.batch_shape == (self.rows.size,)

    def as_planned(self, num_labels: int) -> Self:
        return replace(self, room=room_for(num_labels))

    def padded(self) -> Self | None:
        """Documents with a group each keep in step with the groups. Others have their own sizes."""
        measure, corpus, group = self.measure, self.rows.corpus, np.asarray(self.rows.group)
        if corpus.num_tokens < 2 or corpus.sizes.sum() > MOST_PADDED_ROWS:
            return None
        if measure.index is None and np.array_equal(group, np.arange(len(corpus))):
            group = np.arange(measure.num_groups, dtype=np.int32)
        else:
            group = np.resize(group, padded_groups(len(corpus)))
            measure = measure.replace(index=group)
        corpus = with_rounded_bounds(corpus, len(group))
        if corpus.counts.sum() > MOST_PADDED_ROWS:  # ``num_tokens`` is only a bound
            return None
        return replace(self, measure=measure, rows=Documents(corpus, cast(Array, group)))

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> Drawn:
        weights = jnp.exp(self.measure.log_weights_of(self.rows.group))
        # Only the split-merge move needs the list of tokens.
        room = self.num_labels or self.room
        room = room if room <= MOST_TOKENS and devices.count() == 1 else 0
        return draw_tallies(devices.own(keys()), self.rows.corpus, self.topics, weights, room)

    def counts(self, labels: Drawn, hierarchy: Hierarchy) -> Arrays:
        return {self.measure.name: self.group_counts(labels.documents)}

    def renumber(self, labels: Drawn, order: Order) -> Drawn:
        tokens = labels.tokens.at[2].set(jnp.argsort(order[0]).astype(jnp.int32)[labels.tokens[2]])
        return Drawn(labels.documents[:, order[0]], labels.words[:, order[0]], tokens)

    def report(self, labels: Drawn) -> Arrays:
        return {}

    def other_inputs(self) -> None:
        return None

    def expected_sizes(self, hierarchy: Hierarchy, has_weights: bool) -> PoolsByAtoms:
        """Weights that the draws leave out are fitted as in a variational step, for longer."""
        measure, (corpus, groups) = self.measure, self.rows
        iterations = 0 if has_weights else 2 * local_iterations(corpus)
        if has_weights:
            weights = jnp.exp(measure.log_weights_of(groups))
        else:
            above = measure.parent_groups.ravel()[groups]
            concentration = hierarchy.levels[measure.name].process.concentration
            weights = jnp.exp(hierarchy.parent(measure.name).log_weights_of(above))
            weights *= jnp.broadcast_to(concentration, measure.batch_shape).ravel()[groups, None]
        if measure.num_pools > 1:  # a document has no weight on the topics of other pools
            pools = jax.nn.one_hot(jnp.asarray(measure.pool_of_group)[groups], measure.num_pools)
            weights = (pools[..., None] * weights[:, None]).reshape(len(weights), -1)
        tokens = expected_tallies(corpus, self.topics, weights, iterations)[0].words.sum(0)
        return tokens.reshape(measure.num_pools, -1)

    def expect(self, means: Means) -> Expectation:
        return expect_documents(self, means)

    @classmethod
    def start_chain(cls, keys: Keys, clusters: Clusters, known: Known) -> Start:
        return start.start_chain(keys, clusters, known)

    @classmethod
    def start_fit(cls, keys: Keys, clusters: Clusters, scales: Mapping[str, ArrayLike]) -> Start:
        return start.start_fit(keys, clusters, scales)

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        return Reorder(), TopicSplitMerge(options["split_merge"])

    @classmethod
    def proposers(cls, site: str, structure: Structure) -> Sequence[Schedule]:
        return (Pruner(),)
