"""Splits and merges of topics, with the tokens taken as the rows of a mixture."""

from dataclasses import dataclass, replace
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Tally
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs.allocation import deal_in_turn
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.models.mixture.sampled import SampledRows
from numpyro_bnp.models.topics.rows import DocumentRows
from numpyro_bnp.models.topics.tallies import Drawn
from numpyro_bnp.ops.draws import open_uniform, tour
from numpyro_bnp.ops.indexing import select
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.types import Key, PerRow

#: A sweep lists the tokens of a corpus up to this size, as split-merge needs. Dealing more one by
#: one would take too long. Speed only.
MOST_TOKENS = 2_000_000


def room_for(num_tokens: int) -> int:
    """The length of the list of a traced corpus, if the plan was made for one of so many tokens.

    It is the same for all corpora that share a compiled sweep. It holds at least twice as many, so
    that a chain can also be continued on a larger corpus. Speed and mixing only.
    """
    return min(2 ** (num_tokens.bit_length() + 1), MOST_TOKENS) if num_tokens <= MOST_TOKENS else 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Tokens(SampledRows):
    """The tokens of a corpus as the rows of a mixture, each in the group of its document."""

    keeps_numbers: ClassVar[bool] = True

    def dealing_order(self, u: Array) -> PerRow:
        """A document's tokens stay together, since they show which words share a topic."""
        return jnp.arange(self.rows.size, dtype=jnp.int32)


def _shuffle(key: Key, drawn: Drawn) -> tuple[PerRow, PerRow]:
    """Each token's place once the documents are in a random order, and which are not padding."""
    lengths, places = drawn.documents.astype(jnp.int32).sum(1), jnp.arange(drawn.tokens.shape[1])
    order, real = tour(open_uniform(key, (2,)), len(lengths)), places < lengths.sum()
    # A document's tokens all move as far as its last one does.
    shifts = (-jnp.cumsum(lengths)).at[order].add(jnp.cumsum(lengths[order]))
    return jnp.where(real, places + shifts[drawn.tokens[0]], places), real


class TopicSplitMerge(ConjugateSplitMerge):
    """Splits one topic in two or merges two, by dealing their tokens out in turn.

    It is the split-merge of Wang and Blei (2012), with tokens in place of tables, so that a split
    can also part the words of one table.
    """

    def __init__(self, rate: float | None) -> None:
        super().__init__(rate, deal_in_turn)

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if len(node.terms) != 1 or len(node.shape) > 1 or node.has_auxiliary:
            return "it needs one corpus, and one vector of sticks at its root"
        if not 1 < structure.num_rows[node.terms[0]] <= MOST_TOKENS:
            return f"it needs a corpus that is not traced, of at most {MOST_TOKENS:,} tokens"
        if obstacle := node.renumbering_obstacle or node.family_obstacle:
            return obstacle
        if not node.has_predictor:
            return "its family has no predictor"
        return structure.sequential_obstacle()

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        ((site, drawn),) = partition.labels.items()
        term = cast(DocumentRows, clusters.terms[site])
        num_tokens = drawn.documents.astype(jnp.int32).sum()
        places, real = _shuffle(keys(), drawn)
        documents, words, labels = jnp.zeros_like(drawn.tokens).at[:, places].set(drawn.tokens)
        rows = Rows(words, active=real, group=jnp.asarray(term.rows.group)[documents])
        tokens = replace(clusters, terms={site: _Tokens(term.measure, None, rows, real.shape)})
        start = partition._replace(labels={site: Assignment(labels)})
        new, tally = super().__call__(keys, tokens, start, clock)
        labels = new.labels[site].labels
        counts = jnp.zeros(drawn.documents.shape, jnp.int32)
        counts = counts.at[documents, labels].add(real.astype(jnp.int32)).astype(float)
        drawn = Drawn(counts, new.statistics["counts"].T, drawn.tokens.at[2].set(labels[places]))
        moved = new._replace(labels={site: drawn}), tally
        if term.rows.corpus.num_tokens:
            return moved
        # A traced corpus may have outgrown the list. That depends on the data alone, so the chain
        # stays exact if it then makes no attempts.
        unmoved = partition, jax.tree.map(jnp.zeros_like, tally)
        return select(num_tokens <= len(real), moved, unmoved)
