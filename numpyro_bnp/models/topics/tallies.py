"""Passes over the *entries* of a corpus: the non-zero counts of a word in a document.

Each pass takes a window of documents at a time, so that no array of all entries x topics is held.
Here ``topics`` are shaped (words, topics), so that an entry reads contiguous memory.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from numpyro_bnp.data.counts import Counts
from numpyro_bnp.ops.draws import invert_unrolled, open_uniform
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.ops.special import floored
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, Scalar

# These bear only on speed. Documents are cut into segments of at most this many entries, so that
# little padding is needed.
_SEGMENT_ENTRIES = 32
# The segments in a window on a CPU. They are few, so that the window's rows of the topics stay in
# the cache. A draw reads those rows twice, and takes fewer still.
_CPU_SEGMENTS, _CPU_SEGMENTS_IN_A_DRAW = 64, 32
# A draw holds about this many numbers for each entry and each column of its grid. Speed only.
_NUMBERS_FOR_A_COLUMN = 6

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


def _runs_ended(ends: Array, size: int) -> Array:
    """For each place below ``size``, how many of the runs with these ``ends`` lie before it."""
    return jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))


def fold_windows(
    fn: Callable[[Carry, Window], Carry],
    start: Carry,
    corpus: Counts,
    width: int,
    cpu_segments: int = _CPU_SEGMENTS,
) -> Carry:
    """Run ``carry = fn(carry, window)`` over the corpus. It has no reverse-mode gradient.

    :param width: how many numbers ``fn`` holds for each entry. It sizes an accelerator's windows.
    :param cpu_segments: the size of a window on a CPU, unless one document needs more.
    """
    corpus = jax.tree.map(jnp.asarray, corpus)
    length = min(_SEGMENT_ENTRIES, corpus.longest)
    most = -(-corpus.longest // length)  # the segments of the longest document
    size, limits = most * len(corpus), policy.current()
    if limits.loops_over_blocks:
        size = min(max(most, cpu_segments), size)
    else:  # equal windows, since one that is nearly empty costs as much as a full one
        needed = min(corpus.capacity // length + len(corpus), size)
        count = -(-needed * length * width // limits.chunk_numbers)
        size = min(needed // count + most, size)
    places = jnp.arange(size, dtype=jnp.int32)

    def step(carry: tuple[Scalar, Carry]) -> tuple[Scalar, Carry]:
        first_document, result = carry
        documents = first_document + places
        sizes = corpus.sizes.at[documents].get(mode="fill", fill_value=0)
        segments = -(-sizes // length)
        ends = jnp.cumsum(segments)
        count = (ends <= size).sum(dtype=jnp.int32)  # the documents that fit in this window
        document_index = jnp.minimum(_runs_ended(ends, size), count - 1)
        earlier_segments = places - (ends - segments)[document_index]  # of the same document
        offsets = earlier_segments[:, None] * length + jnp.arange(length)
        at = corpus.starts[documents[document_index]][:, None] + offsets
        counts = jnp.where(offsets < sizes[document_index][:, None], corpus.counts[at], 0)
        window = Window(documents, document_index, corpus.words[at], counts)
        return first_document + count, fn(result, window)

    return lax.while_loop(lambda carry: carry[0] < len(corpus), step, (jnp.int32(0), start))[1]


def word_lengths(corpus: Counts) -> Array:
    """The number of tokens in each document."""

    def step(lengths: Array, w: Window) -> Array:
        return w.add(lengths, w.by_document(w.counts.sum(1).astype(float)))

    return fold_windows(step, jnp.zeros(len(corpus)), corpus, 4)


def word_totals(corpus: Counts, weights: Array) -> Array:
    """``corpus.T @ weights``."""

    def step(totals: Array, w: Window) -> Array:
        by_segment = weights[w.documents[w.document_index], None]
        return totals.at[w.words].add(w.counts[..., None] * by_segment)

    return fold_windows(
        step, jnp.zeros((corpus.num_words, weights.shape[1])), corpus, weights.shape[1]
    )


def expected_tallies(
    corpus: Counts, topics: Array, prior: Array, iterations: Scalar | int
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
    (documents, words), log_likelihood = fold_windows(step, blank, corpus, 2 * topics.shape[1])
    return Tallies(documents, words * topics), log_likelihood


def _read(table: Array, *index: Array | int) -> Array:
    """``table[index]``, for an index that is known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _columns(grids: Array, which: Array, columns: Array | int) -> Array:
    """``grids[which, :, columns].T``. Flat indices are much faster than pairs, here and below."""
    _, height, width = grids.shape
    first = lax.optimization_barrier((which * (height * width) + columns).astype(jnp.uint32))
    return _read(grids.ravel(), first + width * jnp.arange(height, dtype=jnp.uint32)[:, None])


def draw_tallies(key: Key, corpus: Counts, topics: Array, weights: Array, room: int = 0) -> Drawn:
    """Draw every token's topic given its document's ``weights``, and count the results.

    The topics are laid out in a grid. A token first picks a column, and then a topic in it. The
    columns' probabilities are sums of whole rows of the grid, and are computed once for all the
    tokens of an entry, so a token costs far less than a pass over the topics.

    :param topics: probabilities, shaped (words, topics).
    :param weights: shaped (documents, topics).
    :param room: how many tokens to list. If it is not 0, it must cover them all.
    """
    size = topics.shape[1]
    height = 2 ** ((size // 2).bit_length() // 2)  # a power of two near the root of the size
    width, shapes = -(-size // height), (weights.shape, topics.shape)
    if max(len(weights), len(topics)) * height * width > 2**32:  # the range of a flat index
        raise ValueError(
            f"A truncation of {size} is too large to sample the topics of {len(weights)} documents "
            f"and {len(topics)} words. Lower it, or use NaturalSVI with minibatches."
        )
    # Weights that sum to nearly the largest number keep a rare word's products from underflowing.
    weights = lax.optimization_barrier(weights / floored(weights.sum(1, keepdims=True)))
    weights *= 1 / jnp.finfo(weights.dtype).tiny
    topics, weights = (
        jnp.pad(x, ((0, 0), (0, height * width - size))).reshape(-1, height, width)
        for x in (topics, weights)
    )

    def step(carry: tuple[Drawn, Scalar], w: Window) -> tuple[Drawn, Scalar]:
        before, num_listed = carry
        segment_documents = w.documents[w.document_index]
        mine = lax.optimization_barrier(weights[segment_documents, None])
        rows = (_read(topics, w.words, j) * mine[:, :, j] for j in range(height))
        totals = reduce(jnp.add, rows).reshape(-1, width, 1)
        ends = jnp.cumsum(w.counts.ravel().astype(jnp.int32))
        # The tokens are drawn this many at a time, which leaves little of the last round unused.
        length = max(w.words.size // 2, 1)
        window_key = fold_in(key, w.documents[0])

        def draw(i: Array, drawn: Drawn) -> Drawn:
            tokens = i * length + jnp.arange(length, dtype=jnp.int32)
            entries = _runs_ended(jnp.maximum(ends[:-1] - i * length, 0), length)
            documents = _read(segment_documents, entries // w.words.shape[1])
            words, real = _read(w.words.ravel(), entries).astype(jnp.int32), tokens < ends[-1]
            u, v = open_uniform(fold_in(window_key, i), (2, length))
            columns = invert_unrolled(u, _columns(totals, entries, 0))
            mass = _columns(topics, words, columns) * _columns(weights, documents, columns)
            labels = columns + width * invert_unrolled(v, lax.optimization_barrier(mass))
            pairs, listed = zip(drawn[:2], (documents, words), strict=True), drawn.tokens
            if room:
                places = jnp.where(real, num_listed + tokens, room)
                triples = jnp.stack([documents, words, labels]).astype(listed.dtype)
                listed = listed.at[:, places].set(triples, mode="drop")
            by_document, by_word = (
                x.at[(rows * size + labels).astype(jnp.uint32)].add(real.astype(x.dtype))
                for x, rows in pairs
            )
            return Drawn(by_document, by_word, listed)

        return lax.fori_loop(0, -(-ends[-1] // length), draw, before), num_listed + ends[-1]

    blank = Drawn(*(jnp.zeros(shape, jnp.int32) for shape in (*map(math.prod, shapes), (3, room))))
    start, held = (blank, jnp.int32(0)), _NUMBERS_FOR_A_COLUMN * width
    documents, words, tokens = fold_windows(step, start, corpus, held, _CPU_SEGMENTS_IN_A_DRAW)[0]
    return Drawn(
        documents.reshape(shapes[0]).astype(float), words.reshape(shapes[1]).astype(float), tokens
    )
