"""Rows that stay on the host: a memory-mapped array or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core.protocols.terms import Expecting
from numpyro_bnp.data import inputs
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational.batches import Batch, Source
from numpyro_bnp.engines.variational.shuffling import Shuffler, Stream, num_rows
from numpyro_bnp.engines.work import work_of
from numpyro_bnp.runtime import placement, policy
from numpyro_bnp.runtime.compat import eval_provenance
from numpyro_bnp.types import Arrays, PyTree


def _arguments(program: Program) -> dict[str, Any]:
    """The model's arguments, by their name or by their position as a string."""
    return {str(i): x for i, x in enumerate(program.args)} | dict(program.kwargs)


def _with_rows(program: Program, arrays: dict[str, PyTree]) -> Program:
    """Replace these arguments. A positional one's tuple or dict is unpacked in its place."""
    args, kwargs = list(program.args), dict(program.kwargs)
    for name, value in arrays.items():
        if name in program.kwargs:
            kwargs[name] = value
        elif isinstance(value, Mapping):
            del args[int(name)]
            kwargs |= value
        else:
            args[int(name) : int(name) + 1] = value if isinstance(value, tuple) else [value]
    return Program(program.model, tuple(args), kwargs)


class HostSource(Source, ABC):
    """Batches of data that stay on the host. The model is called on each batch's arguments.

    :param size: the number of rows in the whole data set.
    :param available: how many of them a sample may take.
    """

    def __init__(self, program: Program, size: int, batch_size: int, available: int) -> None:
        self.size, self.batch_size, self.available = size, batch_size, available
        #: A sample on which the model is analysed, and which the result keeps.
        self.first = self._take(np.random.default_rng(0), self.sample_size)
        self._measure_terms(self._bind(program))
        self.observed = self._row_sites()

    @abstractmethod
    def _take(self, rng: np.random.Generator, size: int) -> dict[str, PyTree]:
        """Random rows of each argument that has them, by its name or its position as a string."""

    def _bind(self, program: Program) -> Problem:
        self.original, self.program = program, _with_rows(program, self.first)
        self.problem = Problem.calling(partial(_with_rows, program), self.first).on_device()
        return self.problem

    @property
    def sample_size(self) -> int:
        return min(super().sample_size, self.available)

    def work_of_a_step(self) -> float:
        rows = self._take(np.random.default_rng(0), cast(int, self.batch_size))
        return work_of(_with_rows(self.original, rows))

    def _row_sites(self) -> list[str]:
        """The sites with one entry for each streamed row. No other site may depend on those rows.

        They are found by tracing the model on one more row, and seeing which shapes have that
        length.
        """
        size = num_rows(self.first)
        plated: set[str] = set()

        def readers(data: PyTree) -> Arrays:
            run = _with_rows(self.original, data).run(draw=placeholder)
            for name, site in run.sites.items():
                if (size + 1,) in (site["fn"].batch_shape[:1], np.shape(site["value"])[:1]):
                    plated.add(name)
            return {name: run.log_prob(name) for name in run.sites}

        longer = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size + 1, *x.shape[1:]), jnp.result_type(x)), self.first
        )
        reads = eval_provenance(readers, data=longer)
        labels = set(self.structure.label_sites.values())
        for name in reads.keys() - labels:
            latent_by_row = name in plated and name in self.structure.latents
            if latent_by_row or (reads[name] and name not in plated):
                raise ValueError(
                    f"Site {name!r} is a latent for each row, or depends on a whole batch, so the "
                    "data cannot be streamed. Pass arrays that are in memory, with batch_size=."
                )
        return sorted(plated - labels)

    def _random_batch(self, rng: np.random.Generator, size: int) -> Batch:
        return self._batch_of(self._take(rng, size))

    def _batch_of(self, arrays: dict[str, PyTree]) -> Batch:
        return Batch({}, dict.fromkeys(self.observed, self.size / num_rows(arrays)), arrays=arrays)


class MappedSource(HostSource):
    """Slices the longest memory-mapped array, and every other argument with as many rows."""

    def __init__(self, program: Program, batch_size: int) -> None:
        arguments = _arguments(program)
        size = max(len(x) for x in arguments.values() if isinstance(x, np.memmap))
        self.sliced = {
            name: x if isinstance(x, np.memmap) else inputs.as_array(f"Argument {name}", x)
            for name, x in arguments.items()
            if getattr(x, "shape", ())[:1] == (size,)
        }
        super().__init__(program, size, min(batch_size, size), size)

    def _take(self, rng: np.random.Generator, size: int) -> dict[str, PyTree]:
        numbers = np.sort(rng.choice(self.size, size, replace=False))
        rows = {name: np.asarray(x[numbers]) for name, x in self.sliced.items()}
        return {name: inputs.as_array(f"Argument {name}", x) for name, x in rows.items()}


class StreamSource(HostSource):
    """Takes its rows from a shuffler, in place of the argument ``name``."""

    def __init__(self, program: Program, name: str, shuffler: Shuffler) -> None:
        self.name, self.shuffler = name, shuffler
        super().__init__(program, shuffler.stream.size, shuffler.batch_size, len(shuffler))

    def _take(self, rng: np.random.Generator, size: int) -> dict[str, PyTree]:
        return {self.name: self.shuffler.sample(rng, size)}

    def pick(self, rng: np.random.Generator, size: int) -> Batch | None:
        arrays = self.shuffler.deal()
        return None if arrays is None else self._batch_of({self.name: arrays})


def _host_source(
    program: Program, batch_size: int | None, num_steps: int | None, seed: list[int]
) -> HostSource | None:
    """``None`` unless some rows stay on the host."""
    arguments = _arguments(program)
    streams = [name for name, x in arguments.items() if isinstance(x, Stream)]
    if len(streams) > 1:
        raise ValueError("Pass one Stream, which yields a tuple or dict of all the arrays.")
    if streams:
        shuffler = Shuffler(arguments[streams[0]], batch_size, num_steps, seed)
        return StreamSource(program.with_own_arguments(), streams[0], shuffler)
    if batch_size and any(isinstance(x, np.memmap) for x in arguments.values()):
        return MappedSource(program.with_own_arguments(), batch_size)
    return None


def make_source(
    program: Program, batch_size: int | None, num_steps: int | None, seed: list[int], pads: bool
) -> Source:
    """The source of a model's rows, with the policy that its steps are to follow.

    :param num_steps: ``None`` if nothing will be fitted.
    :param seed: for the order of a stream's rows.
    """
    on_host = _host_source(program, batch_size, num_steps, seed)
    work = on_host.work_of_a_step if on_host else partial(work_of, program, batch_size)
    with policy.impose(placed := placement.choose(work, num_steps or 1)):
        source = on_host or Source(program, batch_size, pads)
    source.placed = placed
    for site, kind in source.structure.term_types.items():
        if (on_host or batch_size) and not cast(type[Expecting], kind).batchable:
            raise ValueError(
                f"Site {site!r} has rows that cannot be taken in batches. Pass arrays that are in "
                "memory, and omit batch_size."
            )
    return source
