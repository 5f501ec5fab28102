"""A short Gibbs chain on each of many blocks of markers, all from one compiled program.

Every block is given to the model inside a *window* as wide as the longest block, and the window's
other markers are hidden from the likelihood.
"""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.gibbs.state import GibbsState
from numpyro_bnp.engines.gibbs.steps import Gibbs, SweepInfo
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.runner import Runner, Steps, Stretch
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.truncation import RAISED_ABOVE, raised, warn_if_truncated, with_raised
from numpyro_bnp.engines.work import work_of
from numpyro_bnp.models.haplotypes.likelihood import Genotype
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.posterior.draws import choose_site, require_scored
from numpyro_bnp.runtime import memory, placement, policy
from numpyro_bnp.types import Arrays, Key, Message, PyTree, Scalar

# These bear only on time and memory.
# A batch on an accelerator takes about this many bytes, of which a chain needs the second number
# for each genotype, besides its draws.
_BATCH_BYTES, _BYTES_FOR_A_GENOTYPE = 2**31, 2**9
# Threads take this many blocks each between two waits, so that little of their time is idle.
_BLOCKS_FOR_A_CORE = 16

#: A block's first marker, and its draws, shaped (draws, people, 2, markers).
Block = tuple[int, np.ndarray]


class _MarkerWindow(NamedTuple):
    genotypes: Annotated[np.ndarray, "people markers"]  #: -1 where missing. The block comes first
    length: np.ndarray  #: of the block


def genotype_site(run: Run, site: str | None = None) -> str:
    sites = [name for name in run.observed if isinstance(run.fn(name), Genotype)]
    return choose_site("Phasing needs an observed Genotype site", site, sites)


class _FirstMarkers(Messenger):
    """Marks all but the first ``length`` markers of any genotypes as missing."""

    def __init__(self, fn: Callable[..., object], length: Scalar) -> None:
        self.length = length
        super().__init__(fn)

    def _hide(self, part: PyTree) -> PyTree:
        if isinstance(part, Genotype):
            part, later = copy.copy(part), jnp.arange(part.event_shape[0]) >= self.length
            part.missing = later if part.missing is None else part.missing | later
        return part

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and isinstance(unwrap(msg["fn"])[0], Genotype):
            msg["fn"] = jax.tree.map(
                self._hide, msg["fn"], is_leaf=lambda x: isinstance(x, Genotype)
            )


def _program(model: Model, window: _MarkerWindow, truncations: Mapping[str, int]) -> Program:
    hiding = _FirstMarkers(model, jnp.asarray(window.length))
    return with_raised(Program(hiding, (window.genotypes, window.genotypes < 0)), truncations)


def _steps(gibbs: Gibbs) -> Steps:
    """The sampler for chains that each keep their own window in their state."""

    def init(key: Key, problem: Problem, window: _MarkerWindow) -> tuple[GibbsState, Arrays]:
        state, failures = gibbs.init(key, problem.with_arrays(window), {})
        return state._replace(data=window), failures

    def step(state: GibbsState, problem: Problem) -> tuple[GibbsState, SweepInfo]:
        return gibbs.step(state, problem.with_arrays(state.data))

    def draw(state: GibbsState, info: SweepInfo, problem: Problem) -> _Sampled:
        run = problem.with_arrays(state.data).program.run(state.z | state.local)
        site = genotype_site(run)
        term, labels = run.term(site), state.labels[site].ravel()
        # The next sweep uses this key too, which is harmless, as it never sees these haplotypes.
        haplotypes = term.draw_haplotypes(state.rng_key, labels).astype(jnp.int8)
        finite = jnp.isfinite(term.log_prob_rows(labels).sum())
        return _Sampled(haplotypes, {site: finite}, info.binding)

    return Steps(init, step, draw)


class _Sampled(NamedTuple):
    """What the chain of one block gives."""

    draws: Annotated[Any, "draws people 2 markers"]
    finite: Arrays  #: by site, whether its density is finite in each draw
    binding: Arrays  #: by measure, whether its truncation binds in each draw


def _rounds(numbers: np.ndarray, bytes_of_a_chain: int) -> list[np.ndarray]:
    """The blocks with these numbers, in sets whose chains run at the same time."""
    total = len(numbers)
    if not policy.current().batches_chains:
        at_once = _BLOCKS_FOR_A_CORE * (os.cpu_count() or 1)
        return np.array_split(numbers, math.ceil(total / at_once))
    count = min(math.ceil(total * bytes_of_a_chain / _BATCH_BYTES), total)
    # The last batch is filled up with the first blocks, so that one program serves them all.
    return list(np.resize(numbers, (count, math.ceil(total / count))))


def _work_of_blocks(program: Program, count: int) -> float:
    return count * work_of(program)


def _run_chains(
    steps: Steps,
    problem: Problem,
    stretch: Stretch,
    keys: Key,
    windows: Callable[[np.ndarray], _MarkerWindow],
    numbers: np.ndarray,
) -> Iterator[tuple[int, _Sampled]]:
    """The number of each of these blocks, with its draws."""
    num_samples = int(stretch.draws)  # type: ignore[arg-type]
    each = problem.arrays.genotypes.size * (_BYTES_FOR_A_GENOTYPE + 2 * num_samples)
    rounds = _rounds(numbers, each)
    runner = Runner(steps, problem, keys[rounds[0]], windows(rounds[0]), num_samples)
    with closing(runner):
        for some in rounds:
            window = windows(some)
            found = runner.advance(runner.start(keys[some], window)[0], stretch)[1]
            for i, number in enumerate(some.tolist()):
                one = jax.tree.map(itemgetter(i), found)
                yield number, one._replace(draws=one.draws[..., : window.length[i]].copy())


def sample_blocks(
    key: Key,
    model: Callable[..., object],
    genotypes: Annotated[np.ndarray, "people markers"],
    spans: Sequence[tuple[int, int]],
    num_warmup: int,
    num_samples: int,
) -> list[Block]:
    """Draw the haplotypes of each block. One that outgrows an open truncation is drawn again.

    :param model: called as ``model(genotypes, missing)``.
    :param genotypes: with -1 where they are missing.
    :param spans: each block's first marker and its length.
    """
    starts, lengths = np.array(spans, np.int32).T
    draw_bytes = 2 * num_samples * len(genotypes) * int(lengths.sum())
    cure = "Phase the region in parts, or lower num_samples."
    memory.require(f"The draws of {len(spans)} blocks", draw_bytes, cure)
    columns = (starts[:, None] + np.arange(lengths.max())) % genotypes.shape[1]

    def windows(i: np.ndarray | np.integer) -> _MarkerWindow:
        return _MarkerWindow(np.moveaxis(genotypes[:, columns[i]], 0, -2), lengths[i])

    keys, numbers = split_key(key, len(spans)), np.arange(len(spans))
    truncations, results = dict[str, int](), dict[int, _Sampled]()
    while len(numbers):
        program_of = partial(_program, model, truncations=truncations)
        window, stretch = windows(numbers[0]), Stretch(num_samples, skip=num_warmup)
        work = partial(_work_of_blocks, program_of(window), len(numbers))
        with placement.by_size(work, num_warmup + num_samples):
            problem = Problem.calling(program_of, window)
            gibbs = AutoGibbs(model, split_merge=0, verbose=False)._steps(problem, num_warmup)
            results.update(_run_chains(_steps(gibbs), problem, stretch, keys, windows, numbers))
        checks = ((x.finite, x.binding) for x in results.values())
        finite, binding = jax.tree.map(lambda *x: np.stack(x), *checks)
        require_scored(finite)
        shares = {name: x.mean(1) for name, x in binding.items()}
        worst = {name: x.max() for name, x in shares.items()}
        larger = raised(problem.program, worst)
        numbers = np.flatnonzero(np.any([shares[name] > RAISED_ABOVE for name in larger], 0))
        truncations = truncations | larger
    # The longest blocks need the most atoms.
    warn_if_truncated({name: x[lengths == lengths.max()] for name, x in binding.items()})
    return [(first, results[i].draws) for i, (first, _) in enumerate(spans)]
