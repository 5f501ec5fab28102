"""The evidence that two topics are one, by which merges and births are judged.

It is the change in the variational bound when the topics and the documents' weights are integrated
out (Teh, Newman and Welling 2007), at the present share of each token among the topics. Hughes, Kim
and Sudderth (2015) judge merges likewise.
"""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics.tallies import Tallies, Window, fold_windows
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored, log_rising_of_mean

PerTopic = Annotated[Array, "topics"]


class Sample(NamedTuple):
    """Some documents, with their tokens shared out among the topics."""

    corpus: Counts
    topics: Annotated[Array, "words topics"]
    prior: Annotated[Array, "documents topics"]  #: the Dirichlet parameters of their weights
    tallies: Tallies

    @property
    def weights(self) -> Annotated[Array, "documents topics"]:
        total = self.prior + self.tallies.documents
        return total / total.sum(1, keepdims=True)


def occupied_cells(counts: Array) -> PerTopic:
    """The non-empty cells in each column. A fractional count below 1 fills that much of a cell."""
    return jnp.minimum(counts, 1.0).sum(0)


def shared_cells(counts: Array, partners: PerTopic) -> PerTopic:
    """How many fewer cells are occupied once a column is added to its partner."""
    cells = occupied_cells(counts)
    return cells + cells[partners] - occupied_cells(counts + counts[:, partners])


def word_gains(smoothing: Array, word_counts: Array, partners: PerTopic) -> PerTopic:
    """The change in the log marginal likelihood of the words if each topic joins its partner."""

    def log_marginal(counts: Array) -> Array:
        by_word = log_rising_of_mean(smoothing, counts).sum(0)
        return by_word - log_rising_of_mean(smoothing.sum(0), counts.sum(0))

    alone = log_marginal(word_counts)
    return log_marginal(word_counts + word_counts[:, partners]) - alone - alone[partners]


def label_gains(sample: Sample, partners: PerTopic) -> PerTopic:
    """The change in the log prior and the entropy of the tokens' topics, from the same merges."""
    weights, prior, counts = sample.weights, sample.prior, sample.tallies.documents
    # Permuting the tables once lets every entry read whole rows of them.
    tables = (sample.topics, weights), (sample.topics[:, partners], weights[:, partners])

    def add_entropy(total: Array, w: Window) -> Array:
        documents = w.documents[w.document_index]
        own, other = (topics[w.words] * mix[documents, None] for topics, mix in tables)
        tokens = w.counts / floored(own.sum(2))
        both = floored(own + other)
        change = own * jnp.log(floored(own / both)) + other * jnp.log(floored(other / both))
        return total + matmul(tokens.ravel(), change.reshape(tokens.size, -1))

    entropy = fold_windows(add_entropy, jnp.zeros(len(partners)), sample.corpus, 3 * len(partners))
    alone = log_rising_of_mean(floored(prior), counts)
    joined = log_rising_of_mean(floored(prior + prior[:, partners]), counts + counts[:, partners])
    return devices.total(entropy + (joined - alone - alone[:, partners]).sum(0))


def merge_gains(sample: Sample, word_counts: Array, partners: PerTopic) -> PerTopic:
    """The gain of the whole corpus, whose counts are ``word_counts``, from merging each pair.

    The labels' gain and the words' loss of log likelihood both grow with the tokens, and nearly
    cancel, so they are measured on the same sample and scaled up. The merge also gains a nat for
    each word probability that it frees, by Akaike's rule. :func:`word_gains` would give several,
    and so merge small topics that help to predict real texts.
    """
    sizes, seen_words = word_counts.sum(0), devices.total(sample.tallies.words)
    share, seen = sizes / floored(sizes + sizes[partners]), seen_words.sum(0)
    own, other = floored(sample.topics), floored(sample.topics[:, partners])
    union = floored(share * own + (1 - share) * other)
    lost = seen_words * jnp.log(own / union) + seen_words[:, partners] * jnp.log(other / union)
    scale = (sizes + sizes[partners]) / floored(seen + seen[partners])
    net = label_gains(sample, partners) - lost.sum(0)
    return shared_cells(word_counts, partners) + scale * net


def scatter_gains(sample: Sample) -> PerTopic:
    """The gain from giving every document the same share of a topic, so that it joins all others.

    A real topic comes in bursts. One that has only trapped some rare words of the others does not.
    """
    counts, prior = sample.tallies.documents, floored(sample.prior)
    lengths, total = counts.sum(1, keepdims=True), prior.sum(1, keepdims=True)
    own = log_rising_of_mean(prior, counts) - log_rising_of_mean(total, lengths)
    bursty = own + log_rising_of_mean(floored(total - prior), lengths - counts)
    bursty, seen = devices.total((bursty.sum(0), counts.sum(0)))
    rest = seen.sum() - seen
    return xlogy(seen, seen / seen.sum()) + xlogy(rest, rest / seen.sum()) - bursty
