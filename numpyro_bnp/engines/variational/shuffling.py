"""The rows of a stream in random order, with only a bounded number of them in memory.

Steps on batches in the stream's own order would forget its early rows, and never meet its late
ones. But a run uses only its steps times its batch size of rows, so a uniform sample of that many
serves as well as a shuffled copy of the whole stream.
"""

import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain

import jax
import numpy as np

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.variational.batches import SAMPLE_ROWS
from numpyro_bnp.runtime import memory
from numpyro_bnp.types import Input, PyTree

# A sample holds at most this many bytes. Sorting it takes about three times as many. It bears on
# how often a stream is read, and for an iterator on how many distinct rows a fit sees.
_MOST_BYTES = 2**27
# Each row of a sample has a random key of this many bytes.
_KEY_BYTES = 8
# An iterator may be endless, so a pass over it stops at this multiple of the stream's stated size.
# That allows for a size which is only roughly right.
_MOST_OVERRUN = 2
# A sample may grow by this factor before it is cut back, which makes sorting rare.
_SLACK = 1.25


@dataclass(frozen=True)
class Stream:
    """Data that arrive in pieces, for a variational fit of more rows than memory can hold.

    Pass it to :meth:`NaturalSVI.run` in place of the model's data. The rows may come in any order.
    The run first reads the stream once, and keeps a random sample of as many rows as its steps will
    use, up to 128 MB. If it needs more, it reads the stream again, or reuses the sample if the
    stream was an iterator. A corpus of documents cannot be streamed.

    :param batches: an iterable of pieces, which may have any lengths. A piece is an array shaped
        ``(rows, ...)``, a tuple of arrays (which become consecutive arguments of the model) or a
        dict of them (keyword arguments). An iterable such as a list restarts when it ends. With an
        iterator, the run ends once its steps have taken as many rows as that gave.
    :param size: the number of rows in the whole data set. Of an endless iterator, a pass reads
        twice as many.
    :param shuffled: a promise that the order is random, which saves reading the whole stream. The
        run then takes its rows from the front, 128 MB or less at a time.
    """

    batches: Iterable[Input]
    size: int
    shuffled: bool = False

    def __post_init__(self) -> None:
        checks.size("Stream: size", self.size)


def num_rows(arrays: PyTree) -> int:
    lengths = {len(x) if np.ndim(x) else None for x in jax.tree.leaves(arrays)}
    if len(lengths) != 1 or None in lengths:
        raise ValueError(f"The arrays of a Stream's piece need equal lengths, but have {lengths}.")
    return lengths.pop()  # type: ignore[return-value]


def _select(arrays: PyTree, rows: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x)[rows], arrays)


def _join(parts: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _one_pass(batches: Iterable[Input]) -> Iterator[PyTree]:
    """The pieces that have rows, as arrays."""
    return filter(num_rows, (inputs.as_arrays("A piece of the Stream", x) for x in batches))


def _further_passes(batches: Iterable[Input]) -> Iterator[PyTree]:
    """The pieces over and over, until a pass has none."""
    while (first := next(pieces := _one_pass(batches), None)) is not None:
        yield first
        yield from pieces


def _cut(pieces: Iterable[PyTree], size: int) -> Iterator[PyTree]:
    """The same rows in pieces of at most this size, since one piece may be mapped and huge."""
    for piece in pieces:
        yield from (_select(piece, slice(i, i + size)) for i in range(0, num_rows(piece), size))


def uniform_sample(
    rng: np.random.Generator, pieces: Iterator[PyTree], size: float, enough: float
) -> tuple[PyTree | None, int]:
    """A random sample of up to ``size`` rows in random order, and the number of rows read.

    Each row gets a uniform key, and the rows with the smallest keys are kept.

    :param enough: it reads no further piece once it has read this many rows.
    """
    parts: list[tuple[np.ndarray, PyTree]] = []
    count, held, threshold = 0, 0, 1.0

    def smallest() -> tuple[np.ndarray, PyTree]:
        keys, rows = _join(parts)
        parts.clear()
        return _select((keys, rows), np.argsort(keys)[: int(min(size, held))])

    while count < enough and (piece := next(pieces, None)) is not None:
        keys = rng.random(num_rows(piece))
        parts.append(_select((keys, piece), keys < threshold))
        count, held = count + len(keys), held + len(parts[-1][0])
        if held > _SLACK * size:
            parts.append(smallest())
            held, threshold = len(parts[0][0]), parts[0][0][-1]
    return smallest()[1] if parts else None, count


class Shuffler:
    """Deals out a stream's rows in random batches.

    :param batch_size: by default, the length of the first piece.
    :param num_steps: how many batches will be asked for. With ``None`` nothing will be fitted, so
        the first rows serve, whatever their order.
    """

    def __init__(
        self, stream: Stream, batch_size: int | None, num_steps: int | None, seed: list[int]
    ) -> None:
        pieces = _one_pass(stream.batches)
        if (first := next(pieces, None)) is None:
            raise ValueError(
                "The Stream has no rows. Pass a fresh iterator, since a run reads one to its end."
            )
        self.stream, self.rng = stream, np.random.default_rng(seed)
        self.from_front = stream.shuffled or num_steps is None
        self.batch_size = min(batch_size or num_rows(first), stream.size)
        affordable = _MOST_BYTES // (memory.num_bytes(first) // num_rows(first) + _KEY_BYTES)
        wanted = max((num_steps or 0) * self.batch_size, SAMPLE_ROWS)
        self.capacity = max(min(wanted, affordable, stream.size), self.batch_size)
        again = _further_passes(stream.batches) if self.from_front else ()
        self.pieces = _cut(chain([first], pieces, again), SAMPLE_ROWS)
        self.num_read = self.num_dealt = 0
        #: The rows in memory, of which those before ``position`` have been dealt.
        self.rows, self.position = self._read(), 0

    def __len__(self) -> int:
        return num_rows(self.rows)

    def _read(self) -> PyTree | None:
        """Another sample of the rows, or ``None`` if the stream has ended for good."""
        batches = self.stream.batches
        if self.from_front:
            rows, count = uniform_sample(self.rng, self.pieces, math.inf, self.capacity)
        else:
            enough = math.inf if isinstance(batches, Sized) else _MOST_OVERRUN * self.stream.size
            rows, count = uniform_sample(self.rng, self.pieces, self.capacity, enough)
            self.pieces = _cut(_one_pass(batches), SAMPLE_ROWS)
        self.num_read += count
        return rows

    def sample(self, rng: np.random.Generator, size: int) -> PyTree:
        """Random rows, which are not used up. If too few are in memory, some are repeated."""
        return _select(
            self.rows, np.resize(rng.choice(len(self), min(size, len(self)), False), size)
        )

    def deal(self) -> PyTree | None:
        """The next batch, or ``None`` once an iterator's worth of rows has been dealt."""
        size = self.batch_size
        while self.position + size > len(self):
            if (fresh := self._read()) is not None:
                self.rows = _join([_select(self.rows, slice(self.position, None)), fresh])
            elif self.num_dealt + size <= self.num_read:
                self.rows = self.sample(self.rng, len(self))
            else:
                return None
            self.position = 0
        if self.num_dealt + size > self.num_read:
            return None
        self.position, self.num_dealt = self.position + size, self.num_dealt + size
        return _select(self.rows, np.arange(self.position - size, self.position))
