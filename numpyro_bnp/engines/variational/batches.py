"""The rows that a step works on, and how they are picked from data on the device."""

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self, cast

import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.terms import Expecting
from numpyro_bnp.core.types import Arrays, PyTree
from numpyro_bnp.engines.analysis import analyse
from numpyro_bnp.engines.program import Program, Run, placeholder
from numpyro_bnp.engines.sharding import Sharded
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.devices import BY_ROW, SHARED

#: Starts and proposals work on this many rows when the data are larger than a step can afford.
SAMPLE_ROWS = 2**15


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


def require_expecting(structure: Structure) -> None:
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
    sharded: Sharded | None = None
    streamed = False  #: whether the rows stay on the host, so that the model sees only some

    def __init__(self, program: Program, batch_size: int | None) -> None:
        self.original, self.batch_size, self.sharded = program, batch_size, Sharded.of(program)
        self.structure = structure = self.sharded.structure if self.sharded else analyse(program)
        require_expecting(structure)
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

    def close(self) -> None:
        """Let go of what only picking batches needs."""

    def program(self, arrays: PyTree = None) -> Program:
        return self.sharded.program(arrays) if self.sharded else self.original

    def with_truncations(self, sizes: Mapping[str, int]) -> Self:
        """The same rows under a model with more atoms. Batches that were picked stay valid."""
        new = copy.copy(self)
        new.original = with_raised(self.original, sizes)
        new.sharded = self.sharded and Sharded.of(new.original)
        new.structure = new.sharded.structure if new.sharded else analyse(new.program())
        return new

    def whole(self) -> Batch:
        return Batch(self.rows, {}, self.arrays, {}, {})

    def pick(self, rng: np.random.Generator, size: int) -> Batch | None:
        """The next minibatch, of ``size`` units. It is ``None`` once a stream has ended."""
        return self._random_batch(rng, size)

    def sample(self, rng: np.random.Generator) -> Batch:
        """A batch of :attr:`sample_size` units, which a stream does not use up."""
        return self._random_batch(rng, self.sample_size)

    def _random_batch(self, rng: np.random.Generator, size: int) -> Batch:
        """Each likelihood gives the same fraction of its units, scaled to stand for them all."""
        numbers, scales = {}, {}
        for name in self.observed:
            total = self.sizes[name]
            count = min(-(-size * total // self.size), total)
            numbers[name] = np.sort(rng.choice(total, count, replace=False)).astype(np.int32)
            scales[name] = total / max(count, 1)
        return Batch(self.rows, numbers, self.arrays, scales, {})
