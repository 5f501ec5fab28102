"""Documents as sparse word counts."""

from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.padding import padded_size
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input

# These bear only on speed. Spare room for entries and tokens costs much less than real ones do, so
# their bounds are rounded up to only this many sizes between two powers of two.
_BOUNDS_IN_AN_OCTAVE = 4
# Longer documents than this are read in pieces, so a loose bound on their length costs even less.
_FEW_ENTRIES = 32


class Counts(Parametric):
    """A sparse matrix of documents by words, as :func:`as_counts` returns it.

    It stores one *entry* for each word that occurs in a document. Document ``d`` has the
    ``sizes[d]`` entries of ``words`` and ``counts`` from ``starts[d]`` on. Indexing picks documents
    and shares those entries, so it also works under ``jit``. ``shape`` is
    ``(documents, num_words)``, and ``tocsr()`` gives a SciPy sparse array. It is a JAX pytree.

    :param starts: the position of each document's first entry, shaped ``(documents,)``.
    :param sizes: the number of entries of each document, shaped ``(documents,)``.
    :param words: the word id of each entry, shaped ``(entries,)``.
    :param counts: the count of each entry, shaped ``(entries,)``.
    :param num_words: the size of the vocabulary.
    """

    ndim = 2
    dtype = np.dtype(np.int32)
    #: A static upper bound on the sum of the counts, or 0 if none is known.
    num_tokens = 0
    #: If ``longest`` has been rounded up, what it was before. This is an array, and so not static.
    unrounded_longest: Array | np.ndarray | None = None

    def __init__(
        self,
        starts: Array | np.ndarray,
        sizes: Array | np.ndarray,
        words: Array | np.ndarray,
        counts: Array | np.ndarray,
        num_words: int,
    ) -> None:
        self.starts, self.sizes, self.words, self.counts = starts, sizes, words, counts
        self.num_words = num_words
        #: Static upper bounds on the number of entries in one document, and in all the documents.
        self.longest, self.capacity = num_words, len(words)

    def _children(self) -> tuple[str, ...]:
        return "starts", "sizes", "words", "counts", "unrounded_longest"

    @property
    def true_longest(self) -> Array | np.ndarray | int:
        """``longest`` as it would be with no padding."""
        return self.longest if self.unrounded_longest is None else self.unrounded_longest

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.num_words

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Input) -> Self:
        """The documents that a slice, an array of numbers or an array of booleans picks."""
        if not isinstance(index, slice):
            index = None if isinstance(index, tuple) else inputs.as_array("The index", index)
            if index is None or index.ndim != 1:
                raise IndexError("Counts take a slice or a vector of documents, as in counts[[3]].")
            if index.dtype != bool:
                checks.whole("The index into the counts", index, len(self), least=-len(self))
        if checks.is_traced((index, self.sizes)):
            starts, sizes = jnp.asarray(self.starts)[index], jnp.asarray(self.sizes)[index]
            return self.replace(
                starts=starts, sizes=sizes, capacity=len(sizes) * self.longest, num_tokens=0
            )
        starts, sizes = np.asarray(self.starts)[index], np.asarray(self.sizes)[index]
        some = self.replace(starts=starts, sizes=sizes, capacity=max(int(sizes.sum()), 1))
        return some.replace(num_tokens=0 if checks.is_traced(some) else int(some.tocsr().sum()))

    def entries(self) -> tuple[Array, Array, Array]:
        """The document, word and count of each entry, padded to ``capacity`` with zero counts."""
        ends, places = jnp.cumsum(self.sizes), jnp.arange(self.capacity)
        documents = jnp.repeat(jnp.arange(len(self)), self.sizes, total_repeat_length=len(places))
        at = places + (self.starts + self.sizes - ends)[documents]
        counts = jnp.where(places < ends[-1], jnp.asarray(self.counts)[at], 0)
        return documents, jnp.asarray(self.words)[at], counts

    def tocsr(self) -> sparse.csr_array:
        """The counts as a SciPy sparse array."""
        starts, sizes = np.asarray(self.starts), np.asarray(self.sizes)
        words, counts = np.asarray(self.words), np.asarray(self.counts)
        pointers = np.append(0, np.cumsum(sizes))
        at = np.repeat(starts - pointers[:-1], sizes) + np.arange(pointers[-1])
        return sparse.csr_array((counts[at], words[at], pointers), self.shape)

    def __repr__(self) -> str:
        return f"<Counts of {len(self)} documents and {self.num_words} words>"


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x.astype(np.int32), (0, size - len(x)))


def padded_counts(csr: sparse.csr_array, num_documents: int, capacity: int) -> Counts:
    """A corpus with empty documents added at its end, and with room for so many entries."""
    starts, sizes = (_padded(x, num_documents) for x in (csr.indptr[:-1], np.diff(csr.indptr)))
    words, counts = (_padded(x, capacity) for x in (csr.indices, csr.data))
    return Counts(starts, sizes, words, counts, csr.shape[1])


def with_rounded_bounds(corpus: Counts, num_documents: int) -> Counts:
    """The corpus with empty documents added, and with static bounds that like corpora share."""

    def room(total: int) -> int:
        """A document's mean is rounded up, since it varies less between corpora than the total."""
        return num_documents * padded_size(-(-total // len(corpus)), 1, _BOUNDS_IN_AN_OCTAVE)

    in_an_octave = _BOUNDS_IN_AN_OCTAVE if corpus.longest <= _FEW_ENTRIES else 1
    longest = min(padded_size(corpus.longest, 1, in_an_octave), corpus.num_words)
    padded = padded_counts(corpus.tocsr(), num_documents, room(corpus.capacity))
    bounds = {"longest": longest, "num_tokens": room(corpus.num_tokens)}
    return padded.replace(**bounds, unrounded_longest=np.asarray(corpus.true_longest, np.int32))


def _from_pairs(
    name: str, documents: list[list[tuple[int, float]]], num_words: int | None
) -> sparse.csr_array:
    entries = [pair for document in documents for pair in document]
    pairs = inputs.as_float(f"{name}: each pair of a word id and a count", entries).reshape(-1, 2)
    pointers = np.cumsum([0, *map(len, documents)])
    cure = "Number the words from 0, and below the size of the vocabulary."
    checks.whole(f"{name}: a word id", pairs[:, 0], below=num_words or np.inf, cure=cure)
    words = pairs[:, 0].astype(int)
    shape = len(documents), num_words or words.max(initial=0) + 1
    return sparse.csr_array((pairs[:, 1], words, pointers), shape)


def _to_csr(name: str, matrix: Input, num_words: int | None) -> sparse.csr_array:
    if isinstance(matrix, Counts):
        return matrix.tocsr()
    if not hasattr(matrix, "shape"):
        if isinstance(matrix, Mapping | str):
            raise ValueError(f"{name} must be a list of documents, not a {type(matrix).__name__}.")
        matrix = [list(d.items() if isinstance(d, Mapping) else d) for d in matrix]
        if all(np.ndim(document[0]) == 1 for document in matrix if document):
            return _from_pairs(name, matrix, num_words)
        if any(isinstance(d[0], str) or len(d) != len(matrix[0]) for d in matrix if d):
            raise ValueError(
                f"{name} must hold rows of counts or of (word id, count) pairs, but holds lists of "
                "tokens. Count them first, as scikit-learn's CountVectorizer does."
            )
    matrix = matrix if sparse.issparse(matrix) else np.asarray(inputs.as_array(name, matrix))
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be documents x words, but has shape {matrix.shape}.")
    return sparse.csr_array(matrix)


def read_counts(name: str, matrix: Input, num_words: int | None) -> Counts:
    """:func:`as_counts`, with errors that speak of ``name``."""
    if isinstance(matrix, Counts) and num_words in (None, matrix.num_words):
        return matrix
    # The zeros of a traced matrix cannot be found, so every cell becomes an entry.
    if isinstance(matrix, compat.Tracer):
        size, width = matrix.shape
        every = jnp.tile(jnp.arange(width), size)
        return Counts(width * jnp.arange(size), jnp.full(size, width), every, matrix.ravel(), width)
    csr = _to_csr(name, matrix, num_words)

    def refuse(bad: np.ndarray, rule: str) -> None:
        if bad.any():
            i = bad.argmax()
            raise ValueError(
                f"{name} has a count of {csr.data[i]} for word {csr.indices[i]} in document "
                f"{np.searchsorted(csr.indptr, i, 'right') - 1}. {rule}"
            )

    with np.errstate(invalid="ignore"):
        counts = csr.data.astype(np.int32, copy=False)
    rule = "Counts must be whole numbers from 0 to 2**31 - 1: use raw counts, not tf-idf."
    refuse((counts != csr.data) | (counts < 0), rule)
    width = num_words or csr.shape[1]
    refuse(csr.indices >= width, f"The vocabulary has only {width} words, numbered from 0.")
    if not csr.shape[0] or csr.nnz >= 2**31:
        raise ValueError(f"{name} needs a document or more, and fewer than 2**31 non-zero counts.")
    if not csr.has_canonical_format:
        csr = sparse.csr_array((counts, csr.indices, csr.indptr), csr.shape, copy=True)
        csr.sum_duplicates()
        counts = csr.data
    pointers, words = (x.astype(np.int32, copy=False) for x in (csr.indptr, csr.indices))
    if not csr.nnz:
        words = counts = np.zeros(1, np.int32)
    sizes = np.diff(pointers)
    bounds = {"longest": int(sizes.max()) or 1, "num_tokens": int(counts.sum())}
    return Counts(pointers[:-1], sizes, words, counts, width).replace(**bounds)


def as_counts(matrix: Input, num_words: int | None = None) -> Counts:
    """Check a corpus, and put it in the sparse form that ``BagOfWords`` observes.

    The counts must be whole numbers that are not negative. Empty documents are kept.

    :param matrix: counts shaped ``(documents, words)``, as a SciPy sparse matrix, an array or a
        data frame. It may also be an iterable of documents, each a dict from word id to count, or a
        list of such pairs as gensim gives them. Word ids start at 0.
    :param num_words: the size of the vocabulary. The default is the number of columns, or one more
        than the largest word id.
    :return: the :class:`Counts`, shaped ``(documents, num_words)``.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> corpus = bnp.as_counts([{0: 2, 3: 1}, {1: 4}], num_words=5)
    >>> corpus
    <Counts of 2 documents and 5 words>
    >>> corpus.tocsr().toarray().tolist()
    [[2, 0, 0, 1, 0], [0, 4, 0, 0, 0]]
    """
    if num_words is not None:
        num_words = checks.size("as_counts: num_words", num_words)
    return read_counts("as_counts: the corpus", matrix, num_words)
