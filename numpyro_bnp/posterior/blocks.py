"""A short Gibbs chain on each of many blocks of markers, all from one compiled program.

Every block is given to the model inside a *window* as wide as the longest block, and the window's
other markers are hidden from the likelihood. On a CPU the chains run in threads. On an accelerator
they run in batches.
"""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.primitives import Messenger

from numpyro_bnp.core import memory
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.likelihood import unwrap
from numpyro_bnp.core.types import Arrays, Key, Message, PyTree, Scalar
from numpyro_bnp.engines.gibbs import AutoGibbs, chains
from numpyro_bnp.engines.gibbs.plan import Plan
from numpyro_bnp.engines.gibbs.state import GibbsState
from numpyro_bnp.engines.gibbs.sweep import Sweep
from numpyro_bnp.engines.program import Program, Run, placeholder
from numpyro_bnp.engines.truncation import (
    RAISED_ABOVE,
    raised,
    truncation_binds,
    warn_if_truncated,
    with_raised,
)
from numpyro_bnp.models.haplotypes.likelihood import Genotype
from numpyro_bnp.models.haplotypes.term import GenotypeTerm
from numpyro_bnp.ops import threefry
from numpyro_bnp.posterior.draws import choose_site, require_scored

# A batch on an accelerator takes about this many bytes, of which a chain needs the second number
# for each genotype, besides its draws.
_BATCH_BYTES, _BYTES_FOR_A_GENOTYPE = 2**31, 2**9

#: A block's first marker, and its draws, shaped (draws, people, 2, markers).
Block = tuple[int, np.ndarray]


class _Window(NamedTuple):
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


class _Chain:
    """The two programs that each block runs. :meth:`start` must be traced first."""

    def __init__(
        self,
        model: Callable[..., object],
        num_warmup: int,
        num_samples: int,
        truncations: Mapping[str, int],
    ) -> None:
        self.model, self.num_warmup, self.num_samples = model, num_warmup, num_samples
        self.truncations = truncations  #: the open ones that have been raised
        self.kernel = AutoGibbs(model, split_merge=0, verbose=False)

    def program(self, window: _Window) -> Program:
        model = _FirstMarkers(self.model, jnp.asarray(window.length))
        program = Program(model, (window.genotypes, window.genotypes < 0))
        return with_raised(program, self.truncations)

    def start(self, key: Key, window: _Window) -> GibbsState:
        program = self.program(window)
        plan = self.kernel._make_plan(program)[0]
        return self.kernel._start(program, plan, self.num_warmup, key, {})[0]

    def run(self, state: GibbsState, window: _Window) -> tuple[Array, Arrays, Arrays]:
        """The draws of haplotypes. For each, by site whether its density is finite, and by measure
        whether its truncation binds."""
        program, plan = self.program(window), cast(Plan, self.kernel.plan)

        def sweep(state: GibbsState, keep: Scalar) -> tuple[GibbsState, tuple]:
            work = Sweep(program, plan, self.kernel._settings, state, undisturbed=True)
            state, key = work(), work.keys()
            run = program.run(state.z | state.local, draw=placeholder)
            site = genotype_site(run)
            term, labels = cast(GenotypeTerm, run.term(site)), state.labels[site].ravel()

            def draw() -> tuple[Array, Scalar]:
                finite = jnp.isfinite(term.log_prob_rows(labels).sum())
                return term.draw_haplotypes(key, labels).astype(jnp.int8), finite

            blank = jnp.zeros((len(term.seen), 2, term.seen.shape[1]), jnp.int8), jnp.array(True)
            haplotypes, finite = lax.cond(keep, draw, lambda: blank)
            return state, (haplotypes, {site: finite}, truncation_binds(run, work.sizes))

        kept = jnp.arange(self.num_warmup + self.num_samples) >= self.num_warmup
        return jax.tree.map(lambda x: x[self.num_warmup :], lax.scan(sweep, state, kept)[1])


class _Sampled(NamedTuple):
    """What the chain of one block gives."""

    draws: Annotated[np.ndarray, "draws people 2 markers"]
    finite: Arrays  #: by site, whether its density is finite in each draw
    binding: Arrays  #: by measure, whether its truncation binds in each draw


def _run_chains(
    chain: _Chain, keys: Key, windows: Callable[[np.ndarray], _Window], numbers: np.ndarray
) -> list[_Sampled]:
    """Run the chain on the blocks with these numbers."""
    start, run, batched, total = chain.start, chain.run, chains.in_one_batch(), len(numbers)
    if batched:
        sweeps = chain.num_warmup + chain.num_samples
        each = windows(numbers[0]).genotypes.size * (_BYTES_FOR_A_GENOTYPE + 2 * sweeps)
        count = min(-(-total * each // _BATCH_BYTES), total)
        # The last batch is filled up with the first blocks, so that one program serves them all.
        numbers = np.resize(numbers, (count, -(-total // count)))
        start, run = jax.vmap(start), jax.vmap(run)
    first, x64 = (keys[numbers[0]], windows(numbers[0])), jax.enable_x64.value
    starting, running = jit(start, 0), jit(run, 1, one_core=True)
    pool = ThreadPoolExecutor(1 if batched else os.cpu_count())
    try:
        begin = pool.submit(starting.prepare(*first))  # it compiles while the sweeps are traced
        advance = running.prepare(starting.eval_shape(*first), first[1])()

        def one(i: np.ndarray) -> list[_Sampled]:
            with jax.enable_x64(x64):  # that setting belongs to each thread
                window = windows(i)
                found = jax.device_get(advance(begin.result()(keys[i], window), window))
            found = found if batched else jax.tree.map(lambda x: x[None], found)
            return [
                _Sampled(found[0][k, ..., :length].copy(), *jax.tree.map(itemgetter(k), found[1:]))
                for k, length in enumerate(np.ravel(window.length))
            ]

        return [x for batch in pool.map(one, numbers) for x in batch][:total]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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

    def windows(i: np.ndarray | np.integer) -> _Window:
        return _Window(np.moveaxis(genotypes[:, columns[i]], 0, -2), lengths[i])

    keys, numbers = threefry.split(key, len(spans)), np.arange(len(spans))
    truncations, results = dict[str, int](), dict[int, _Sampled]()
    while len(numbers):
        chain = _Chain(model, num_warmup, num_samples, truncations)
        results |= zip(numbers.tolist(), _run_chains(chain, keys, windows, numbers), strict=True)
        checks = ((x.finite, x.binding) for x in results.values())
        finite, binding = jax.tree.map(lambda *x: np.stack(x), *checks)
        require_scored(finite)
        shares = {name: x.mean(1) for name, x in binding.items()}
        worst = {name: x.max() for name, x in shares.items()}
        larger = raised(chain.program(windows(numbers[0])), worst)
        numbers = np.flatnonzero(np.any([shares[name] > RAISED_ABOVE for name in larger], 0))
        truncations = truncations | larger
    # The longest blocks need the most atoms.
    warn_if_truncated({name: x[lengths == lengths.max()] for name, x in binding.items()})
    return [(first, results[i].draws) for i, (first, _) in enumerate(spans)]
