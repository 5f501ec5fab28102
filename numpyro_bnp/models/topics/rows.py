"""The documents of a topic model, and the arithmetic that its moves and its term share."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, logsumexp

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import atom_probs
from numpyro_bnp.data.counts import Counts
from numpyro_bnp.families import Categorical
from numpyro_bnp.models.topics.tallies import Drawn, Tallies
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import AtomCounts


class Documents(NamedTuple):
    corpus: Counts  #: masked documents are empty here
    group: Annotated[Array, "documents"]  #: which weight vector of the measure each draws from

    @property
    def size(self) -> int:
        return len(self.corpus)


@dataclass(frozen=True)
class DocumentRows:
    """A measure over topics, and the documents that draw from it."""

    measure: Measure
    rows: Documents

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

    def group_counts(self, by_document: Array) -> AtomCounts:
        """Sum counts shaped (documents, atoms) over the documents of each group."""
        counts = jax.ops.segment_sum(by_document, self.rows.group, self.measure.num_groups)
        return counts.reshape(self.measure.group_log_weights.shape)

    def statistics(self, labels: Drawn | Tallies) -> dict[str, Array]:
        return {"counts": labels.words.T}

    def log_prob_given(self, labels: Drawn | Tallies, collapsed: bool) -> Array:
        """The log probability of each word's tokens under their topics."""
        return jnp.zeros(()) if collapsed else (labels.words * jnp.log(self.topics)).sum(1)
