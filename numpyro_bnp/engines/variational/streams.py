"""Rows that stay on the host: a memory-mapped array or a stream."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core import inputs
from numpyro_bnp.core.compat import eval_provenance
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.terms import Expecting
from numpyro_bnp.core.types import Arrays, PyTree
from numpyro_bnp.engines.problem import Problem
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.variational.batches import Batch, Source
from numpyro_bnp.engines.variational.shuffling import Shuffler, Stream, num_rows


class HostSource(Source):
    """Batches of data that stay on the host. The model is called on each batch's arguments."""

    def __init__(
        self, program: Program, batch_size: int | None, num_steps: int | None, seed: list[int]
    ) -> None:
        program = program.with_own_arguments()
        arguments = [*enumerate(program.args), *program.kwargs.items()]
        streams = {key: value for key, value in arguments if isinstance(value, Stream)}
        if len(streams) > 1:
            raise ValueError("Pass one Stream, which yields a tuple or dict of all the arrays.")
        self.shuffler: Shuffler | None = None
        if not streams:
            self.size = max(len(value) for _, value in arguments if isinstance(value, np.memmap))
            self.mapped = {
                k: v if isinstance(v, np.memmap) else inputs.as_array(f"Argument {k!r}", v)
                for k, v in arguments
                if getattr(v, "shape", ())[:1] == (self.size,)
            }
            self.batch_size, self.available = min(batch_size or self.size, self.size), self.size
        else:
            ((self.stream_key, stream),) = streams.items()
            self.size, self.shuffler = stream.size, Shuffler(stream, batch_size, num_steps, seed)
            self.batch_size, self.available = self.shuffler.batch_size, len(self.shuffler)
        self.first = self._take(np.random.default_rng(0), self.sample_size)
        self._bind(program)
        self._measure_terms()
        self.observed = self._row_sites(self.structure)

    def _bind(self, program: Program) -> None:
        self.original, self.program = program, self._with_rows(program, self.first)
        problem = Problem.calling(partial(self._with_rows, program), self.first)
        self.problem = problem.on_device()

    @property
    def sample_size(self) -> int:
        return min(super().sample_size, self.available)

    def _take(self, rng: np.random.Generator, size: int) -> PyTree:
        if self.shuffler is not None:
            return self.shuffler.sample(rng, size)
        numbers = np.sort(rng.choice(self.size, size, replace=False))
        rows = ((f"Argument {k!r}", np.asarray(x[numbers])) for k, x in self.mapped.items())
        return [inputs.as_array(name, x) for name, x in rows]

    def _with_rows(self, program: Program, arrays: PyTree) -> Program:
        """The program with these arrays in place of its stream or its mapped arguments."""
        args, kwargs = list(program.args), dict(program.kwargs)
        given: dict[Any, PyTree] = (
            dict(zip(self.mapped, arrays, strict=True))
            if self.shuffler is None
            else {self.stream_key: arrays}
        )
        for key, value in given.items():
            if isinstance(key, str):
                kwargs[key] = value
            elif isinstance(value, Mapping):
                args[key : key + 1], kwargs = [], kwargs | dict(value)
            else:
                args[key : key + 1] = value if isinstance(value, tuple) else [value]
        return Program(program.model, tuple(args), kwargs)

    def _row_sites(self, structure: Structure) -> list[str]:
        """The sites with one entry for each streamed row. No other site may depend on those rows.

        They are found by tracing the model on one more row, and seeing which shapes have that
        length.
        """
        size = num_rows(self.first)
        plated: set[str] = set()

        def readers(data: PyTree) -> Arrays:
            run = self._with_rows(self.original, data).run(draw=placeholder)
            for name, site in run.sites.items():
                if (size + 1,) in (site["fn"].batch_shape[:1], np.shape(site["value"])[:1]):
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

    def pick(self, rng: np.random.Generator, size: int) -> Batch | None:
        if self.shuffler is None:
            return self._random_batch(rng, size)
        arrays = self.shuffler.deal()
        return None if arrays is None else self._batch_of(arrays)

    def _random_batch(self, rng: np.random.Generator, size: int) -> Batch:
        return self._batch_of(self._take(rng, size))

    def _batch_of(self, arrays: PyTree) -> Batch:
        return Batch({}, dict.fromkeys(self.observed, self.size / num_rows(arrays)), arrays=arrays)


def make_source(
    program: Program, batch_size: int | None, num_steps: int | None, seed: list[int]
) -> Source:
    """The last two arguments matter only to a stream, as :class:`Shuffler` describes."""
    values = [*program.args, *program.kwargs.values()]
    mapped = batch_size is not None and any(isinstance(value, np.memmap) for value in values)
    streamed = mapped or any(isinstance(value, Stream) for value in values)
    source = (
        HostSource(program, batch_size, num_steps, seed)
        if streamed
        else Source(program, batch_size)
    )
    for site, kind in source.structure.term_types.items():
        if (streamed or batch_size) and not cast(type[Expecting], kind).batchable:
            raise ValueError(
                f"Site {site!r} has rows that cannot be taken in batches. Pass arrays that are in "
                "memory, and omit batch_size."
            )
    return source
