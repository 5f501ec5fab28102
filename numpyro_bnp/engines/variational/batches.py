"""The rows that a step works on, and how they are picked from data on the device."""

import copy
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, Self, cast

import jax
import numpy as np

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.terms import CountTerm, Expecting
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing.fitted import FittedModel
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.ops.devices import BY_ROW, SHARED
from numpyro_bnp.runtime.policy import Policy
from numpyro_bnp.types import Arrays, PyTree

#: Starts and proposals work on this many rows when the data are larger than a step can afford. A
#: cluster with a thousandth of the rows then shows about thirty, which is enough to be found.
SAMPLE_ROWS = 2**15


class Batch(NamedTuple):
    """Which of a problem's rows one step works on. By default, all of them."""

    numbers: Mapping[str, np.ndarray] = {}  #: by site, which units to use; all if it has no entry
    #: By site, the rows that one row stands for; 1 if it has no entry.
    scales: Mapping[str, float] = {}
    held: Arrays = {}  #: by site and suffix, labels to impose; -1 leaves a row free
    arrays: PyTree = None  #: rows from the host, which take the place of the problem's own

    def term(self, run: Run, name: str) -> Expecting:
        term = run.term(name)
        term = term.take_units(self.numbers[name]) if name in self.numbers else term
        held = {end: self.held[name + end] for end in term.reported if name + end in self.held}
        return term.holding(held)

    def clusters(self, run: Run, structure: Structure, root: str) -> Clusters:
        terms = {site: self.term(run, site) for site in structure.nodes[root].terms}
        return run.clusters(structure, root, terms)


#: Which fields of a batch are split among the devices. Every device picks the same ``numbers`` from
#: its own rows.
BATCH_LAYOUT = Batch(SHARED, SHARED, BY_ROW, SHARED)  # type: ignore[arg-type]


def _of_terms(problem: Problem, *attributes: str) -> list[dict[str, int]]:
    """Some static attributes of the terms that one device has, each by site."""
    found: list[dict[str, int]] = []

    def read(problem: Problem) -> None:
        run = problem.program.run(draw=placeholder)
        terms = {name: run.term(name) for name in problem.structure.terms}
        found.extend({n: getattr(term, x) for n, term in terms.items()} for x in attributes)

    jax.eval_shape(problem.spread(read, (BY_ROW,), SHARED), problem)
    return found


class Source:
    """A problem whose data fit on the device, and batches of the rows of its likelihoods.

    Sizes count units, each of which has up to ``rows_per_unit`` rows. They leave out any padding.

    :param pads: whether the problem may be padded, so that other data can share its programs.
    """

    problem: Problem
    original: Program  #: the user's model and arguments, with any truncations that were raised
    #: The same, but on only a few of the rows if they are sharded or stay on the host.
    program: Program
    rows_per_unit = row_cost = 1
    placed: Policy | None = None  #: the policy that its size chose, if there was a choice

    def __init__(self, program: Program, batch_size: int | None, pads: bool) -> None:
        self.pads = pads
        self._measure_terms(self._bind(program))
        self.observed = [name for name in self.sizes if name not in self.structure.latents]
        self.size = max((self.sizes[name] for name in self.observed), default=0)
        if sharded := self.problem.sharded:
            self.size = self.size * len(sharded.first) // max(sharded.first.sizes)
        if batch_size is not None and not self.observed:
            raise ValueError(
                "batch_size needs an observed, unscaled site that draws from a measure. Omit it."
            )
        self.batch_size = batch_size if batch_size and batch_size < self.size else None

    def _bind(self, program: Program) -> Problem:
        """Adopt this model, and return its problem without any padding."""
        exact = Problem.of(program)
        structure = exact.structure
        corpora = (site for site, x in structure.term_types.items() if issubclass(x, CountTerm))
        # If documents share weights, a step's effort follows their number, which padding changes.
        pads = self.pads and all(structure.nodes[structure.terms[site]].local for site in corpora)
        problem = exact.padded(structure.nodes) if pads else exact
        self._fitted = cast(FittedModel, problem.fitted)
        self.problem = problem = problem.on_device()
        self.original = self._fitted.program
        self.program = problem.small.program if problem.sharded else self.original
        return exact

    def _measure_terms(self, exact: Problem) -> None:
        for site, kind in self.structure.term_types.items():
            if not issubclass(kind, Expecting):
                raise ValueError(
                    f"Site {site!r} has no variational step: its {kind.__name__} is not a "
                    "protocols.Expecting. Use AutoGibbs."
                )
        self.sizes, rows, costs = _of_terms(exact, "num_units", "rows_per_unit", "row_cost")
        self.rows_per_unit, self.row_cost = (max(x.values(), default=1) for x in (rows, costs))

    @property
    def structure(self) -> Structure:
        return self.problem.structure

    @cached_property
    def _padded_sizes(self) -> dict[str, int]:
        return _of_terms(self.problem, "num_units")[0]

    @property
    def batchable(self) -> bool:
        kinds = cast(Iterable[type[Expecting]], self.structure.term_types.values())
        return all(kind.batchable for kind in kinds)

    @property
    def sample_size(self) -> int:
        """The size of the samples that starts and proposals work on."""
        return min(max(SAMPLE_ROWS // (self.rows_per_unit * self.row_cost), 1), self.size)

    @property
    def keeps_rows(self) -> bool:
        """Whether :attr:`program` has all the rows."""
        return self.program is self.original

    def fitted_model(self) -> FittedModel:
        """What a result keeps of :attr:`program`."""
        if self.keeps_rows:
            return self._fitted
        return FittedModel(self.program)

    def with_truncations(self, sizes: Mapping[str, int]) -> Self:
        """The same rows under a model with more atoms. Batches that were picked stay valid."""
        new = copy.copy(self)
        new._bind(with_raised(self.original, sizes))
        return new

    def problem_for(self, batch: Batch) -> tuple[Problem, Batch]:
        """The problem with any rows that the batch brings, and the rest of the batch."""
        if batch.arrays is None:
            return self.problem, batch
        return self.problem.with_arrays(batch.arrays), batch._replace(arrays=None)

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
            count = min(math.ceil(size * total / self.size), total)
            numbers[name] = np.sort(rng.choice(total, count, replace=False)).astype(np.int32)
            scales[name] = total / max(count, 1)
            if count == total:  # with the padding, its size is one that other data share
                numbers[name] = np.arange(self._padded_sizes[name], dtype=np.int32)
        return Batch(numbers, scales)
