"""Seeding topics, and pruning those that the data do not need. Both engines use this."""

from functools import partial
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.protocols.proposals import is_cluster
from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics.evidence import (
    PerTopic,
    Sample,
    merge_gains,
    occupied_cells,
    scatter_gains,
    shared_cells,
)
from numpyro_bnp.models.topics.tallies import Window, expected_tallies, fold_windows, word_totals
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.draws import log_gamma, open_uniform
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import Key, Scalar

# These numbers are rules of thumb. They decide which topics a variational fit keeps, but only where
# a chain starts, so they do not bear on a sampler's exactness.

#: The documents' concentration at the start, and its cap while the topics take shape. A document
#: then favours a handful of topics, which lets them draw apart.
FIRST_CONCENTRATION = 5.0
#: An edit of more than this share of the topics calls for another look at them all.
UNSETTLING_SHARE = 0.03
#: Merges, deletions and births are judged on this many documents, which bounds their cost.
JUDGED_DOCUMENTS = 1024
# Documents with fewer distinct words than this are sampled in proportionally greater numbers.
_USUAL_ENTRIES = 64
# Topics are seeded from a sample of this many documents, or of more if there are more topics.
_SEED_DOCUMENTS = 1024
# This fraction of a seeded topic comes from one document, and the rest from the whole sample.
_SEED_SHARE = 0.3
# The rest is multiplied by gamma noise of this shape, or about 30%, so that no two seeds are equal.
_NOISE_SHAPE = 10.0
# A step updates a document's weights until it has visited about this many entries of the longest,
# but within these limits. Short documents need more updates, and can afford them.
_LOCAL_WORK, _LEAST_ITERATIONS, _MOST_ITERATIONS = 2048, 8, 32
# The EM steps that fit a mixture of the other topics to each topic.
_PROJECTION_STEPS = 20
# An edit is charged for making a token at most this much less likely, which keeps its loss finite.
_LEAST_RATIO = 1e-6
# A topic is judged only if the documents looked at hold this many of its tokens, or most of them.
_ENOUGH_TOKENS = 50.0
# A topic may be scattered over the others if it is below this fraction of the typical size.
_SMALL_SHARE = 0.3
# Two removals clash if one hands over more than this share of a topic to the topic of the other.
_CLASHING_SHARE = 0.1
# A topic with less than this fraction of the tokens is too small for its removal to be counted.
_TRIVIAL_SHARE = 1e-3


def local_iterations(corpus: Counts, group_size: int = 1) -> Scalar | int:
    """How often a step updates the weights of a document, or of a group of so many."""
    longest = jnp.minimum(corpus.true_longest * float(group_size), corpus.num_words)
    return jnp.clip(_LOCAL_WORK // longest, _LEAST_ITERATIONS, _MOST_ITERATIONS).astype(int)


def step_size(i: Array | int) -> Array | float:
    """The weight of minibatch ``i`` in the running counts.

    It falls about as slowly as the conditions of Robbins and Monro allow, so that the topics soon
    forget their seeds.
    """
    return (2.0 + i) ** -0.6


def some_documents(key: Key, corpus: Counts, size: int) -> Array:
    """The numbers of up to ``size`` documents, one from each of as many equal stretches.

    With several devices, each takes its share of ``size`` from its own documents.
    """
    size = -(-size // devices.count())
    if size >= len(corpus):
        return jnp.arange(len(corpus))
    spots = (jnp.arange(size) + open_uniform(key, (size,))) * (len(corpus) / size)
    return jnp.minimum(spots.astype(jnp.int32), len(corpus) - 1)


def enough_rows(least: int, num_rows: int, num_entries: int) -> int:
    """The size of a sample of rows with so many entries in all: ``least``, or more if short."""
    return least * max(_USUAL_ENTRIES * num_rows // max(num_entries, 1), 1)


def enough_documents(key: Key, corpus: Counts, least: int) -> Array:
    """The numbers of ``least`` documents, or of more if they are short."""
    return some_documents(key, corpus, enough_rows(least, len(corpus), corpus.capacity))


def mean_topics(smoothing: Array, word_counts: Array) -> Array:
    """The posterior mean of the topics, shaped (words, topics).

    A topic with no counts gets zeros, since as the prior's mean it would gather tokens again.
    """
    totals = word_counts.sum(0)
    return (smoothing + word_counts) * ((totals > 0) / (smoothing.sum(0) + totals))


def seed_topics(key: Key, corpus: Counts, size: int) -> Array:
    """Starting word counts, shaped (words, size), that add up to about one average document.

    Each topic mixes a noisy copy of the corpus's word frequencies with those of a random document.
    """
    pick_key, seed_key, noise_key = split_key(key, 3)
    sample = corpus[some_documents(pick_key, corpus, max(_SEED_DOCUMENTS, size * devices.count()))]
    count = len(sample)
    shuffled = jnp.argsort(jnp.where(sample.sizes > 0, open_uniform(seed_key, (count,)), 1.0))
    seeds = jnp.resize(shuffled, (size,))
    # A column for each topic's document, and a last one for the whole sample.
    weights = jnp.c_[jnp.arange(count)[:, None] == seeds, jnp.ones(count)]
    totals = devices.mean(word_totals(sample, weights))
    shares = totals / floored(totals.sum(0))
    shapes = jnp.full((corpus.num_words, size), _NOISE_SHAPE)
    noise = jnp.exp(log_gamma(noise_key, shapes)) / _NOISE_SHAPE
    mixed = _SEED_SHARE * shares[:, :-1] + (1 - _SEED_SHARE) * shares[:, -1:] * noise
    return mixed * (totals[:, -1].sum() / (count * size))


class TopicEdit(NamedTuple):
    """New topics, made from the old ones."""

    #: The fraction of each old topic's document counts and tables that goes to each new topic.
    weights: Annotated[Array, "old new"]
    words: Annotated[Array, "words topics"]  #: the new word counts
    changes: Scalar  #: how many topics were removed or born, leaving out the trivially small


def by_size(weights: Array, words: Array, changes: Scalar) -> TopicEdit:
    """The edit that goes on to sort the new topics, with the largest first."""
    order = jnp.argsort(-words.sum(0))
    return TopicEdit(weights[:, order], words[:, order], changes)


def share_out(corpus: Counts, smoothing: Array, word_counts: Array, prior: Array) -> Sample:
    """Fit the documents' weights under the mean topics."""
    topics = mean_topics(smoothing, word_counts)
    tallies = expected_tallies(corpus, topics, prior, local_iterations(corpus))[0]
    return Sample(corpus, topics, prior, tallies)


def _nearest_mixtures(topics: Array, others: Array) -> Array:
    """For each topic, the weights of the mixture of other topics that is closest to it.

    :param others: flags shaped (topics, topics), as is the result. Row ``k`` is for topic ``k``.
    """

    def step(_: Array, mix: Array) -> Array:
        mix *= matmul((topics / floored(matmul(topics, mix.T))).T, topics)
        return mix / floored(mix.sum(1, keepdims=True))

    return lax.fori_loop(0, _PROJECTION_STEPS, step, others.astype(float))


def _akaike_gains(sample: Sample, word_counts: Array, partners: Array, mixtures: Array) -> Array:
    """The parameters freed less the log likelihood lost, by merging and by deleting each topic."""
    corpus, topics, weights = sample.corpus, sample.topics, sample.weights
    sizes, by_document = word_counts.sum(0), sample.tallies.documents
    share = sizes / floored(sizes + sizes[partners])
    # A topic may merge with its partner, or be deleted in favour of a mixture of the others. Either
    # adds an outer product to the documents x words probabilities. The merges' columns come first.
    left = jnp.c_[weights * (1 - share) - weights[:, partners] * share, weights]
    right = jnp.c_[topics[:, partners] - topics, matmul(topics, mixtures.T) - topics]

    def step(losses: Array, w: Window) -> Array:
        documents = w.documents[w.document_index]
        probs = floored((topics[w.words] * weights[documents, None]).sum(2, keepdims=True))
        ratios = jnp.maximum(1 + left[documents, None] * right[w.words] / probs, _LEAST_RATIO)
        counts = w.counts.reshape(1, -1).astype(float)
        return losses - matmul(counts, jnp.log(ratios).reshape(counts.size, -1))[0]

    def parameters_freed(counts: Array) -> Array:
        return jnp.stack([shared_cells(counts, partners), occupied_cells(counts)])

    losses = fold_windows(step, jnp.zeros(2 * len(sizes)), corpus, 4 * len(sizes))
    net, seen = devices.total(
        (parameters_freed(by_document) - losses.reshape(2, -1), by_document.sum(0))
    )
    # What was measured on the sample of documents is scaled up to all the topic's tokens.
    tokens = jnp.stack([sizes + sizes[partners], sizes])
    scale = tokens / floored(jnp.stack([seen + seen[partners], seen]))
    return parameters_freed(word_counts) + scale * net


def _nearest(columns: Array, others: Array) -> Array:
    """For each column, the one of the ``others`` at the least angle to it."""
    products = matmul(columns.T, columns)
    return jnp.where(others, products * lax.rsqrt(floored(jnp.diagonal(products))), -1).argmax(1)


class _Removals(NamedTuple):
    """For each topic, the best way to remove it."""

    gains: PerTopic  #: it pays if this is positive
    targets: Annotated[Array, "topics topics"]  #: in each row, the shares that the others receive
    merging: PerTopic  #: whether one partner receives it all
    deleting: PerTopic  #: whether its words are dropped, as a mixture of the others covers them


def _best_removals(sample: Sample, word_counts: Array) -> _Removals:
    """Prefer a merge that pays, then a deletion that pays, and else scatter the topic over all."""
    sizes, numbers = word_counts.sum(0), jnp.arange(word_counts.shape[1])
    others = is_cluster(sizes) & (numbers != numbers[:, None])
    seen = devices.total(sample.tallies.words.sum(0))

    # Copies of a topic share its words. Pieces of it share no words, but occur in the same texts.
    by_words = _nearest(jnp.sqrt(sample.topics), others)
    by_documents = _nearest(devices.joined(sample.tallies.documents), others)
    candidates = jnp.stack([by_words, by_documents])
    mixtures = _nearest_mixtures(sample.topics, others)
    of_copies, deletions = _akaike_gains(sample, word_counts, by_words, mixtures)
    merges = lax.map(partial(merge_gains, sample, word_counts), candidates).at[0].max(of_copies)
    partners = candidates[merges.argmax(0), numbers]

    typical_size = sizes @ sizes / sizes.sum()  # that of a random token's topic
    scatterings = scatter_gains(sample) * sizes / floored(seen) + occupied_cells(word_counts)
    scatterings = jnp.where(sizes < _SMALL_SHARE * typical_size, scatterings, -jnp.inf)

    judged = is_cluster(sizes) & others.any(1) & ((seen > _ENOUGH_TOKENS) | (2 * seen > sizes))
    gains = jnp.where(judged, jnp.stack([merges.max(0), deletions, scatterings]), -jnp.inf)
    merging, deleting = gains[0] > 0, (gains[0] <= 0) & (gains[1] > 0)
    targets = jnp.where(deleting[:, None], mixtures, others * sizes / sizes.sum())
    targets = jnp.where(merging[:, None], partners[:, None] == numbers, targets)
    return _Removals(gains.max(0), targets, merging, deleting)


def _without_clashes(removals: _Removals) -> PerTopic:
    """Flag the topics to remove, taking the largest gains first.

    A topic stays if it receives one that is removed, or if its own targets are removed. Each merge
    was judged for a pair, so it also stays if its partner already receives another topic.
    """

    def choose(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        (gone, receiving), targets = carry, removals.targets[k]
        unavailable = gone | (removals.merging[k] & receiving)
        taken = (removals.gains[k] > 0) & ~receiving[k] & (targets @ unavailable < _CLASHING_SHARE)
        return (gone.at[k].set(taken), receiving | (taken & (targets > _CLASHING_SHARE))), None

    none = jnp.zeros(len(removals.gains), bool)
    (gone, _), _ = lax.scan(choose, (none, none), jnp.argsort(-removals.gains))
    return gone


def _round(corpus: Counts, smoothing: Array, word_counts: Array, prior: Array) -> TopicEdit:
    """Make as many worthwhile removals as do not clash, and sort the topics by size."""
    sizes = word_counts.sum(0)
    removals = _best_removals(share_out(corpus, smoothing, word_counts, prior), word_counts)
    gone = _without_clashes(removals)
    targets = jnp.where(gone, 0.0, removals.targets)
    targets /= floored(targets.sum(1, keepdims=True))
    moved = jnp.where(gone[:, None], targets, jnp.eye(len(sizes)))
    words = matmul(word_counts, jnp.where((gone & removals.deleting)[:, None], 0.0, moved))
    return by_size(moved, words, (gone & (sizes > _TRIVIAL_SHARE * sizes.sum())).sum())


def prune(corpus: Counts, smoothing: Array, word_counts: Array, prior: Array) -> TopicEdit:
    """Merge topics in pairs, or hand them to a mixture of the others, where the data allow it.

    By Akaike's rule, a topic is removed if that loses fewer nats of log likelihood than it frees
    parameters. Those are counted as the occupied cells of the documents x topics and the topics x
    words counts. That count fails for documents of a few words, so two topics are also merged if
    :func:`evidence.merge_gains` favours it, with the documents' weights integrated out. A small
    topic's words are given to all the others if :func:`evidence.scatter_gains` favours that,
    with a nat for each of its word probabilities.

    Rounds follow one another with no fitting between, because spare topics that go on learning take
    words from the others and break them up.

    :param corpus: a sample of the documents behind ``word_counts``.
    :param smoothing: the topics' Dirichlet parameters, shaped (words, topics), as ``word_counts``
        is.
    :param prior: the Dirichlet parameters of those documents' weights, shaped (documents, topics).
    """

    def step(carry: tuple[TopicEdit, Scalar]) -> tuple[TopicEdit, Scalar]:
        so_far, _ = carry
        new = _round(corpus, smoothing, so_far.words, matmul(prior, so_far.weights))
        weights = matmul(so_far.weights, new.weights)
        return TopicEdit(weights, new.words, so_far.changes + new.changes), new.changes

    def unsettled(carry: tuple[TopicEdit, Scalar]) -> Scalar:
        so_far, last_changes = carry
        return last_changes > UNSETTLING_SHARE * is_cluster(so_far.words.sum(0)).sum()

    start = TopicEdit(jnp.eye(prior.shape[1]), word_counts, jnp.zeros((), int))
    return lax.while_loop(unsettled, step, (start, jnp.full((), prior.shape[1], int)))[0]
