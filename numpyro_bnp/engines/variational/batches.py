"""Where a step's rows come from: the device, a memory-mapped array or a stream."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from numpyro_bnp.core import checks, inputs
from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.compat import eval_provenance
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.terms import Expecting
from numpyro_bnp.core.types import Arrays, Input, PyTree
from numpyro_bnp.engines.analysis import analyse
from numpyro_bnp.engines.program import Program, Run, placeholder
from numpyro_bnp.engines.sharding import Sharded
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.devices import BY_ROW, SHARED

#: Starts and proposals work on this many rows when the data are larger than a step can afford.
SAMPLE_ROWS = 2**15


@dataclass(frozen=True)
class Stream:
    """Data that arrive in pieces. Pass it to ``NaturalSVI.run`` in place of the model's data.

    :param batches: yields an array, a tuple of arrays (which become consecutive arguments of the
        model) or a dict of them (keyword arguments). The pieces may have any lengths, and their
        rows must come in random order. An iterable restarts when it ends; an iterator ends the run.
    :param size: the number of rows in the whole data set.
    """

    batches: Iterable[Input]
    size: int

    def __post_init__(self) -> None:
        checks.size("Stream: size", self.size)


class Batch(NamedTuple):
    """The rows that one step works on."""

    #: By site, the rows of each term whose data depend on no latent site, and so are prepared once.
    rows: dict[str, PyTree]
    numbers: dict[str, np.ndarray]  #: by site, which units to use; all if it has no entry
    arrays: PyTree  #: the model's streamed or sharded arguments
    scales: dict[str, float]  #: by site, the rows that one row stands for; 1 if it has no entry
    held: Arrays  #: by site and suffix, labels to impose; -1 leaves a row free
    forming: ArrayLike = np.False_  #: whether a schedule says that the clusters are taking shape

    def term(self, run: Run, name: str) -> Expecting:
        term = run.fn(name).over(self.rows[name]) if name in self.rows else run.term(name)
        term = term.take_units(self.numbers[name]) if name in self.numbers else term
        held = {end: self.held[name + end] for end in term.reported if name + end in self.held}
        return term.holding(held)

    def clusters(self, run: Run, structure: Structure, root: str) -> Clusters:
        terms = {site: self.term(run, site) for site in structure.nodes[root].terms}
        return run.clusters(structure, root, terms)


#: Stands for a batch where a step reads no rows.
NO_ROWS = Batch({}, {}, None, {}, {})
#: Which fields of a batch are split among the devices. Every device picks the same ``numbers`` from
#: its own rows.
LAYOUT = Batch(BY_ROW, SHARED, BY_ROW, SHARED, BY_ROW, SHARED)  # type: ignore[arg-type]


def _require_expecting(structure: Structure) -> None:
    for site, kind in structure.term_types.items():
        if not issubclass(kind, Expecting):
            raise ValueError(
                f"Site {site!r} has no variational step: its {kind.__name__} is not a "
                "protocols.Expecting. Use AutoGibbs."
            )


class Source:
    """Batches of data that fit on the device. They are picked from the rows of each likelihood.

    Sizes count units, each of which has up to ``rows_per_unit`` rows.
    """

    rows_per_unit = row_cost = 1
    mesh: Mesh | None = None  #: of sharded data
    arrays: PyTree = None  #: the sharded arguments

    def __init__(self, program: Program, batch_size: int | None) -> None:
        self.original, self.batch_size, self.sharded = program, batch_size, Sharded.of(program)
        self.structure = structure = self.sharded.structure if self.sharded else analyse(program)
        _require_expecting(structure)
        self.sizes: dict[str, int] = {}  # by site, on one device
        if self.sharded:
            self.mesh, self.arrays = self.sharded.mesh, self.sharded.data

        def bind(arrays: PyTree) -> dict[str, PyTree]:
            run = self.program(arrays).run(draw=placeholder)
            terms = {name: run.term(name) for name in structure.terms}
            self.sizes = {name: term.num_units for name, term in terms.items()}
            self.rows_per_unit = max((term.rows_per_unit for term in terms.values()), default=1)
            self.row_cost = max((term.row_cost for term in terms.values()), default=1)
            return {n: terms[n].rows for n in terms if n not in structure.moving}

        spread = devices.spread(bind, self.mesh, (BY_ROW,), BY_ROW)
        self.rows = jit(spread)(self.arrays)
        self.observed = [name for name in structure.terms if name not in structure.latents]
        self.size = max((self.sizes[name] for name in self.observed), default=0)
        if self.sharded:
            self.size = self.size * len(first := self.sharded.first) // max(first.sizes)
        if batch_size is not None and not self.observed:
            raise ValueError(
                "batch_size needs an observed, unscaled site that draws from a measure. Omit it."
            )
        if batch_size is not None and batch_size >= self.size:
            self.batch_size = None

    @property
    def batchable(self) -> bool:
        kinds = cast(Iterable[type[Expecting]], self.structure.term_types.values())
        return all(kind.batchable for kind in kinds)

    @property
    def sample_size(self) -> int:
        """The size of the samples that starts and proposals work on."""
        return min(max(SAMPLE_ROWS // (self.rows_per_unit * self.row_cost), 1), self.size)

    def program(self, arrays: PyTree = None) -> Program:
        return self.sharded.program(arrays) if self.sharded else self.original

    def whole(self) -> Batch:
        return Batch(self.rows, {}, self.arrays, {}, {})

    def pick(self, rng: np.random.Generator, size: int, consume: bool = True) -> Batch | None:
        """A random batch of ``size`` units, scaled to stand for all of them.

        Each likelihood gives the same fraction of its units. ``consume`` matters only to a stream,
        which keeps the rows for the next batch if it is false, and gives ``None`` once it has
        ended.
        """
        numbers, scales = {}, {}
        for name in self.observed:
            total = self.sizes[name]
            count = min(-(-size * total // self.size), total)
            numbers[name] = np.sort(rng.choice(total, count, replace=False)).astype(np.int32)
            scales[name] = total / max(count, 1)
        return Batch(self.rows, numbers, self.arrays, scales, {})


def _length(arrays: PyTree) -> int:
    lengths = {len(x) if np.ndim(x) else None for x in jax.tree.leaves(arrays)}
    if len(lengths) != 1 or None in lengths:
        raise ValueError(f"The arrays of a Stream's piece need equal lengths, but have {lengths}.")
    return lengths.pop()  # type: ignore[return-value]


class HostSource(Source):
    """Batches of data that stay on the host. The model is called on each batch's arguments."""

    def __init__(self, program: Program, batch_size: int | None) -> None:
        self.original, self.rows = program, {}
        arguments = [*enumerate(program.args), *program.kwargs.items()]
        streams = {key: value for key, value in arguments if isinstance(value, Stream)}
        if len(streams) > 1:
            raise ValueError("Pass one Stream, which yields a tuple or dict of all the arrays.")
        self.stream = next(iter(streams.values()), None)
        if self.stream is None:
            self.size = max(len(value) for _, value in arguments if isinstance(value, np.memmap))
            self.mapped = {
                k: v if isinstance(v, np.memmap) else inputs.as_array(f"Argument {k!r}", v)
                for k, v in arguments
                if getattr(v, "shape", ())[:1] == (self.size,)
            }
        else:
            self.size, (self.stream_key,) = self.stream.size, streams
            self.pieces, self.buffer = self._pieces(self.stream.batches), list[PyTree]()
            if not self._fill(1):
                raise ValueError("The Stream has no rows. Pass a fresh iterator.")
            batch_size = batch_size or _length(self.buffer[0])
        self.available = self.size if self.stream is None else self._fill(super().sample_size)
        self.first = self._take(np.random.default_rng(0), self.sample_size, consume=False)
        self.batch_size = min(batch_size or self.size, self.size)
        self.structure = analyse(self.program(self.first))
        _require_expecting(self.structure)
        self.observed = self._row_sites(self.structure)
        jax.eval_shape(self._note_rows_per_unit)

    def _note_rows_per_unit(self) -> None:
        run = self.program().run(draw=placeholder)
        self.rows_per_unit = max(
            (run.term(name).rows_per_unit for name in self.structure.terms), default=1
        )

    @property
    def sample_size(self) -> int:
        return min(super().sample_size, self.available)

    @staticmethod
    def _pieces(batches: Iterable[Input]) -> Iterator[PyTree]:
        """The pieces of a stream, over and over, until a whole pass yields no rows."""
        while True:
            empty = True
            for piece in (inputs.as_arrays("A piece of the Stream", x) for x in batches):
                empty = empty and not _length(piece)
                yield piece
            if empty:
                return

    def _fill(self, size: int) -> int:
        """Buffer ``size`` rows if the stream has them, and return how many are buffered."""
        count = sum(map(_length, self.buffer))
        while count < size and (piece := next(self.pieces, None)) is not None:
            self.buffer.append(piece)
            count += _length(piece)
        return count

    def _take(self, rng: np.random.Generator, size: int, consume: bool) -> PyTree | None:
        if self.stream is None:
            numbers = np.sort(rng.choice(self.size, size, replace=False))
            rows = ((f"Argument {k!r}", np.asarray(x[numbers])) for k, x in self.mapped.items())
            return [inputs.as_array(name, x) for name, x in rows]
        if self._fill(size) < size:
            return None
        if len(self.buffer) > 1:
            self.buffer = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.buffer)]
        arrays = jax.tree.map(lambda x: x[:size], self.buffer[0])
        if consume:
            self.buffer = [jax.tree.map(lambda x: x[size:], self.buffer[0])]
        return arrays

    def program(self, arrays: PyTree = None) -> Program:
        arrays = self.first if arrays is None else arrays
        args, kwargs = list(self.original.args), dict(self.original.kwargs)
        given: dict[Any, PyTree] = (
            dict(zip(self.mapped, arrays, strict=True))
            if self.stream is None
            else {self.stream_key: arrays}
        )
        for key, value in given.items():
            if isinstance(key, str):
                kwargs[key] = value
            elif isinstance(value, Mapping):
                args[key : key + 1], kwargs = [], kwargs | dict(value)
            else:
                args[key : key + 1] = value if isinstance(value, tuple) else [value]
        return Program(self.original.model, tuple(args), kwargs)

    def _row_sites(self, structure: Structure) -> list[str]:
        """The sites with one entry for each streamed row. No other site may depend on those rows.

        They are found by tracing the model on one more row, and seeing which shapes have that
        length.
        """
        size = _length(self.first)
        plated: set[str] = set()

        def readers(data: PyTree) -> Arrays:
            run = self.program(data).run(draw=placeholder)
            for name, site in run.sites.items():
                if site["fn"].batch_shape[:1] == (size + 1,) or np.shape(site["value"])[:1] == (
                    size + 1,
                ):
                    plated.add(name)
            return {name: run.log_prob(name) for name in run.sites}

        longer = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size + 1, *x.shape[1:]), jnp.result_type(x)), self.first
        )
        reads = eval_provenance(readers, data=longer)
        skipped = set(structure.label_sites.values())
        for name in reads.keys() - skipped:
            if (name in plated and name in structure.latents) or (
                reads[name] and name not in plated
            ):
                raise ValueError(
                    f"Site {name!r} is a latent for each row, or depends on a whole batch, so the "
                    "data cannot be streamed. Pass arrays that are in memory, with batch_size=."
                )
        return sorted(plated - skipped)

    def pick(self, rng: np.random.Generator, size: int, consume: bool = True) -> Batch | None:
        size = size if consume else min(size, self.sample_size)
        arrays = self._take(rng, size, consume)
        if arrays is None:
            return None
        return Batch({}, {}, arrays, dict.fromkeys(self.observed, self.size / size), {})


def make_source(program: Program, batch_size: int | None) -> Source:
    values = [*program.args, *program.kwargs.values()]
    mapped = batch_size is not None and any(isinstance(value, np.memmap) for value in values)
    streamed = mapped or any(isinstance(value, Stream) for value in values)
    source = (HostSource if streamed else Source)(program, batch_size)
    for site, kind in source.structure.term_types.items():
        if (streamed or batch_size) and not cast(type[Expecting], kind).batchable:
            raise ValueError(
                f"Site {site!r} has rows that cannot be taken in batches. Pass arrays that are in "
                "memory, and omit batch_size."
            )
    return source
