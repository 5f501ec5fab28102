"""A bag of words bound to its documents.

Gibbs draws every token's topic at once given the weights and topics, and then the tables. This is a
truncated, blocked form of the direct assignment scheme of Teh, Jordan, Beal and Blei (2006).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, logsumexp
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.counts import Counts
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.likelihood import atom_probs
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.moves import Move
from numpyro_bnp.core.proposals import Schedule
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.terms import Expectation, Expecting, Known, Means, Start
from numpyro_bnp.core.types import Arrays, AtomCounts, Options, Order, Shape
from numpyro_bnp.families import Categorical
from numpyro_bnp.models.mixture.order import Reorder
from numpyro_bnp.models.topics import start
from numpyro_bnp.models.topics.expectation import expect_documents
from numpyro_bnp.models.topics.proposals import Pruner
from numpyro_bnp.models.topics.split_merge import MOST_TOKENS, TopicSplitMerge
from numpyro_bnp.models.topics.tallies import Drawn, Tallies, draw_tallies
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import floored


class Documents(NamedTuple):
    corpus: Counts  #: masked documents are empty here
    group: Annotated[Array, "documents"]  #: which weight vector of the measure each draws from

    @property
    def size(self) -> int:
        return len(self.corpus)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DocumentTerm(Expecting[Drawn]):
    """Tokens are exchangeable, so a chain keeps only their counts by topic."""

    measure: Measure
    rows: Documents
    reported: ClassVar[Mapping[str, str]] = {}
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

    @property
    def smoothing(self) -> Array:
        """The Dirichlet prior of conjugate topics, shaped (words, atoms)."""
        return cast(Categorical, self.measure.flat_family).concentration.T

    @property
    def conjugate(self) -> bool:
        return isinstance(self.measure.family, Categorical) and self.measure.family.is_conjugate

    @property
    def topics(self) -> Array:
        """The probability of each word under each topic, shaped (words, slots)."""
        return floored(self.measure.flatten(atom_probs(self.measure.pools))).T

    def take_units(self, units: Array) -> Self:
        corpus, group = self.rows
        return replace(self, rows=Documents(corpus[units], jnp.asarray(group)[units]))

    def log_prob_entries(self) -> tuple[Array, Array, Array]:
        """Each non-zero entry's document and count, and the log probability of one such token."""
        documents, words, counts = self.rows.corpus.entries()
        measure, log_topics = self.measure, jnp.log(self.topics)
        log_topics = log_topics.reshape(len(log_topics), measure.num_pools, -1)

        def step(chunk: tuple[Array, Array]) -> Array:
            groups, words = chunk
            pools = 0 if measure.num_pools == 1 else jnp.asarray(measure.pool_of_group)[groups]
            return logsumexp(measure.log_weights_of(groups) + log_topics[words, pools], 1)

        entries = jnp.asarray(self.rows.group)[documents], words
        return documents, counts.astype(float), map_rows(step, entries, measure.truncation)

    @jax.jit
    def log_prob(self) -> Array:
        """Each document's log probability, given its length."""
        documents, counts, log_probs = self.log_prob_entries()
        parts = counts * jnp.where(counts > 0, log_probs, 0.0) - gammaln(counts + 1)
        lengths, totals = (
            jax.ops.segment_sum(x, documents, self.rows.size) for x in (counts, parts)
        )
        return jnp.where(lengths > 0, totals + gammaln(lengths + 1), 0.0)

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> Drawn:
        weights = jnp.exp(self.measure.log_weights_of(self.rows.group))
        room = self.num_labels * (self.num_labels <= MOST_TOKENS and devices.count() == 1)
        return draw_tallies(devices.own(keys()), self.rows.corpus, self.topics, weights, room)

    def counts(self, labels: Drawn, hierarchy: Hierarchy) -> Arrays:
        return {self.measure.name: self.group_counts(labels.documents)}

    def group_counts(self, by_document: Array) -> AtomCounts:
        """Sum counts shaped (documents, atoms) over the documents of each group."""
        counts = jax.ops.segment_sum(by_document, self.rows.group, self.measure.num_groups)
        return counts.reshape(self.measure.group_log_weights.shape)

    def statistics(self, labels: Drawn | Tallies) -> dict[str, Array]:
        return {"counts": labels.words.T}

    def log_prob_given(self, labels: Drawn | Tallies, collapsed: bool) -> Array:
        """The log probability of each word's tokens under their topics."""
        return jnp.zeros(()) if collapsed else (labels.words * jnp.log(self.topics)).sum(1)

    def renumber(self, labels: Drawn, order: Order) -> Drawn:
        tokens = labels.tokens.at[2].set(jnp.argsort(order[0]).astype(jnp.int32)[labels.tokens[2]])
        return Drawn(labels.documents[:, order[0]], labels.words[:, order[0]], tokens)

    def report(self, labels: Drawn) -> Arrays:
        return {}

    def other_inputs(self) -> None:
        return None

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
