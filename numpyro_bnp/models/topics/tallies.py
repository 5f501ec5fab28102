"""Passes over the *entries* of a corpus: the non-zero counts of a word in a document.

Each pass takes a window of documents at a time, so that no array of all entries x topics is held.
Here ``topics`` are shaped (words, topics), so that an entry reads contiguous memory.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from numpyro_bnp.core.counts import Counts
from numpyro_bnp.core.types import Key, Scalar
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored

# Documents are cut into segments of at most this many entries, so that little padding is needed.
_SEGMENT_ENTRIES = 32
# A token's topic is drawn by first picking a block of this many topics.
_BLOCK_TOPICS = 8

Carry = TypeVar("Carry")


class Tallies(NamedTuple):
    """How many tokens each topic has."""

    documents: Annotated[Array, "documents topics"]
    words: Annotated[Array, "words topics"]


class Drawn(NamedTuple):
    """The :class:`Tallies` of one draw of every token's topic."""

    documents: Annotated[Array, "documents topics"]
    words: Annotated[Array, "words topics"]
    #: Each token's document, word and topic, in the order of the documents, and then padding.
    tokens: Annotated[Array, "3 tokens"]


class Window(NamedTuple):
    """A run of whole documents, each cut into segments of equal length and padded with zeros."""

    #: The numbers of consecutive documents. There are as many as segments, so the last ones may
    #: have no segment in this window.
    documents: Annotated[Array, "segments"]
    document_index: Annotated[Array, "segments"]  #: each segment's place in ``documents``
    words: Annotated[Array, "segments length"]
    counts: Annotated[Array, "segments length"]

    def by_document(self, values: Array) -> Array:
        return jax.ops.segment_sum(
            values, self.document_index, len(self.document_index), indices_are_sorted=True
        )

    def add(self, totals: Array, values: Array) -> Array:
        """Add a value for each of the window's documents to an array over all documents."""
        return totals.at[self.documents].add(values, mode="drop")


def fold_windows(fn: Callable[[Carry, Window], Carry], start: Carry, corpus: Counts) -> Carry:
    """Run ``carry = fn(carry, window)`` over the corpus. It has no reverse-mode gradient."""
    corpus = jax.tree.map(jnp.asarray, corpus)
    length = min(_SEGMENT_ENTRIES, corpus.longest)
    most = -(-corpus.longest // length)
    size = min(max(most, 64 if jax.default_backend() == "cpu" else 8192), most * len(corpus))
    places = jnp.arange(size, dtype=jnp.int32)

    def step(carry: tuple[Scalar, Carry]) -> tuple[Scalar, Carry]:
        documents = carry[0] + places
        sizes = corpus.sizes.at[documents].get(mode="fill", fill_value=0)
        segments = -(-sizes // length)
        ends = jnp.cumsum(segments)
        count = (ends <= size).sum(dtype=jnp.int32)
        document_index = jnp.minimum(jnp.searchsorted(ends, places, "right"), count - 1)
        offsets = (places - (ends - segments)[document_index])[:, None] * length + jnp.arange(
            length
        )
        at = corpus.starts[documents[document_index]][:, None] + offsets
        counts = jnp.where(offsets < sizes[document_index][:, None], corpus.counts[at], 0)
        return carry[0] + count, fn(
            carry[1], Window(documents, document_index, corpus.words[at], counts)
        )

    return lax.while_loop(lambda carry: carry[0] < len(corpus), step, (jnp.int32(0), start))[1]


def word_lengths(corpus: Counts) -> Array:
    """The number of tokens in each document."""

    def step(lengths: Array, w: Window) -> Array:
        return w.add(lengths, w.by_document(w.counts.sum(1).astype(float)))

    return fold_windows(step, jnp.zeros(len(corpus)), corpus)


def word_totals(corpus: Counts, weights: Array) -> Array:
    """``corpus.T @ weights``."""

    def step(totals: Array, w: Window) -> Array:
        return totals.at[w.words].add(
            w.counts[..., None] * weights[w.documents[w.document_index], None]
        )

    return fold_windows(step, jnp.zeros((corpus.num_words, weights.shape[1])), corpus)


def expected_tallies(
    corpus: Counts, topics: Array, prior: Array, iterations: int
) -> tuple[Tallies, Array]:
    """Share out each count among the topics. Also returns each document's log likelihood.

    :param prior: Dirichlet parameters, shaped (documents, topics). A document's weights start as
        these, and are ``iterations`` times set to these plus its expected counts.
    """

    def step(carry: tuple[Tallies, Array], w: Window) -> tuple[Tallies, Array]:
        rows, counts, start = topics[w.words], w.counts.astype(float), prior[w.documents]

        def share(weights: Array) -> tuple[Array, Array]:
            probs = floored((rows * weights[w.document_index, None]).sum(2))
            return probs, weights * w.by_document((rows * (counts / probs)[..., None]).sum(1))

        weights = lax.fori_loop(0, iterations, lambda _, x: start + share(x)[1], start)
        weights /= weights.sum(1, keepdims=True)
        (documents, words), (probs, mine) = carry[0], share(weights)
        words = words.at[w.words].add((counts / probs)[..., None] * weights[w.document_index, None])
        fit = w.by_document((counts * jnp.log(probs) - gammaln(counts + 1)).sum(1))
        fit += gammaln(w.by_document(counts.sum(1)) + 1)
        return Tallies(w.add(documents, mine), words), w.add(carry[1], fit)

    blank = Tallies(jnp.zeros(prior.shape), jnp.zeros(topics.shape)), jnp.zeros(len(corpus))
    (documents, words), log_likelihood = fold_windows(step, blank, corpus)
    return Tallies(documents, words * topics), log_likelihood


def _invert(u: Array, cumulative: Array) -> Array:
    return (cumulative < u[:, None] * cumulative[:, -1:]).sum(1, dtype=jnp.int32)


def _cumulative(mass: Array, step: int = 1) -> Array:
    """Each row's running sum, at every ``step``-th column."""
    return matmul(mass, jnp.tri(mass.shape[1], dtype=mass.dtype)[step - 1 :: step].T)


def draw_tallies(key: Key, corpus: Counts, topics: Array, weights: Array, room: int = 0) -> Drawn:
    """Draw every token's topic given its document's ``weights``, and count the results.

    A token first picks a block of topics, and then a topic in it. The blocks' probabilities are
    computed once for all the tokens of an entry, so a token costs far less than a pass over the
    topics.

    :param weights: shaped (documents, topics).
    :param room: how many tokens to list. If it is not 0, it must cover them all.
    """
    size = topics.shape[1]
    padding = (0, 0), (0, -size % _BLOCK_TOPICS)
    topics = jnp.pad(topics / floored(topics.max(1, keepdims=True)), padding)
    weights = jnp.pad(weights, padding)
    topic_blocks, weight_blocks = (x.reshape(len(x), -1, _BLOCK_TOPICS) for x in (topics, weights))

    def step(carry: tuple[Drawn, Scalar], w: Window) -> tuple[Drawn, Scalar]:
        segment_documents = w.documents[w.document_index]
        products = topics[w.words] * weights[segment_documents, None]
        cumulative = _cumulative(products.reshape(w.words.size, -1), _BLOCK_TOPICS)
        ends, length = jnp.cumsum(w.counts.ravel().astype(jnp.int32)), max(w.words.size // 2, 1)
        window_key = threefry.fold_in(key, w.documents[0])

        def draw(i: Array, drawn: Drawn) -> Drawn:
            tokens = i * length + jnp.arange(length, dtype=jnp.int32)
            entries = jnp.minimum(jnp.searchsorted(ends, tokens, "right"), len(ends) - 1)
            documents, words = (
                segment_documents[entries // w.words.shape[1]],
                w.words.ravel()[entries],
            )
            u, v = open_uniform(threefry.fold_in(window_key, i), (2, length))
            block = _invert(u, cumulative[entries])
            mass = topic_blocks[words, block] * weight_blocks[documents, block]
            labels, real = _BLOCK_TOPICS * block + _invert(v, _cumulative(mass)), tokens < ends[-1]
            pairs, listed = zip(drawn[:2], (documents, words), strict=True), drawn.tokens
            if room:
                places = jnp.where(real, carry[1] + tokens, room)
                listed = listed.at[:, places].set(
                    jnp.stack([documents, words, labels]).astype(listed.dtype), mode="drop"
                )
            by_document, by_word = (
                x.at[rows, labels].add(real.astype(x.dtype)) for x, rows in pairs
            )
            return Drawn(by_document, by_word, listed)

        return lax.fori_loop(0, -(-ends[-1] // length), draw, carry[0]), carry[1] + ends[-1]

    shapes = (len(weights), size), (len(topics), size), (3, room)
    blank = Drawn(*(jnp.zeros(shape, jnp.int32) for shape in shapes))
    documents, words, tokens = fold_windows(step, (blank, jnp.int32(0)), corpus)[0]
    return Drawn(documents.astype(float), words.astype(float), tokens)
