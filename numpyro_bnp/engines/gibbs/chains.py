"""Several chains that share one compiled program, and advance together.

On a CPU each chain is a thread that calls the program, which releases Python's lock. On an
accelerator the chains are one batch. With sharded rows they take turns, each on all the devices.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.core import memory
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.types import Arrays, PyTree, Scalar
from numpyro_bnp.engines.gibbs.sampler import AutoGibbs
from numpyro_bnp.engines.gibbs.state import LAYOUT, GibbsState
from numpyro_bnp.engines.gibbs.sweep import Sweep
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.start import require_finite
from numpyro_bnp.engines.truncation import truncation_binds
from numpyro_bnp.ops import devices

T = TypeVar("T")

# One call returns at most this many draws of a chain, and about this many bytes.
_BLOCK_DRAWS, _BLOCK_BYTES = 256, 2**23


class Draw(NamedTuple):
    """What is kept of one sweep. Each field has arrays by name, with any leading axes."""

    sites: dict[str, PyTree]  #: latent and recorded
    log_likelihoods: dict[str, PyTree]  #: by observed site, summed
    num_clusters: dict[str, PyTree]  #: by root measure
    binding: dict[str, PyTree]  #: by root, the share of its pools whose last atom is occupied
    proposed: dict[str, PyTree]  #: by kind of move
    accepted: dict[str, PyTree]
    nuts: dict[str, PyTree]  #: the statistics of the NUTS step, if there is one


def in_one_batch() -> bool:
    return jax.default_backend() != "cpu"


def _plain(state: GibbsState) -> GibbsState:
    """A state of ordinary arrays of fixed types, which a loop can carry and a file can hold."""
    state = state._replace(rng_key=random.key_data(state.rng_key))
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.result_type(x)), state)


class Chains:
    """Making one plans the sweep. :meth:`compile` must come before the other methods.

    :param keys: one for each chain.
    :param given: values of latent sites to start from, with the chains along their first axis.
    """

    def __init__(
        self, kernel: AutoGibbs, program: Program, keys: Array, given: Arrays | None = None
    ) -> None:
        self.kernel, self.program, self.size = kernel, program, len(keys)
        self.plan, self.sharded = kernel._make_plan(program)
        self.batched = in_one_batch() and not self.sharded
        self._kind, self._x64 = random.key_impl(keys), jax.enable_x64.value
        starts = np.asarray(random.key_data(keys)), jax.device_get(given or {})
        by_chain = (jax.tree.map(itemgetter(i), starts) for i in range(self.size))
        self._starts = [starts] if self.batched else list(by_chain)
        self._data = self.sharded.data if self.sharded else None
        self._pool = ThreadPoolExecutor(1 if self.sharded else os.cpu_count())
        #: One state for each chain, or one for the whole batch.
        self.states: list[GibbsState] = []
        #: The most draws that one call returns, and the bytes of one chain's draw.
        self.block_size = self.draw_bytes = 0

    def _submit(self, fn: Callable[..., T], *args: object) -> Future[T]:
        def call() -> T:
            with jax.enable_x64(self._x64):  # that setting belongs to each thread
                return fn(*args)

        return self._pool.submit(call)

    def _each(self, fn: Callable[..., T], items: Iterable[object]) -> list[T]:
        return [job.result() for job in [self._submit(fn, item) for item in items]]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    # What each device runs for one chain.

    def _on(self, data: PyTree) -> Program:
        return self.sharded.program(data) if self.sharded else self.program

    def _first(self, start: tuple[Array, Arrays], data: PyTree) -> tuple[GibbsState, Arrays]:
        key = random.wrap_key_data(start[0], impl=self._kind)
        state, failures = self.kernel._start(self._on(data), self.plan, 2**20, key, start[1])
        return _plain(state), failures

    def _draw(self, program: Program, state: GibbsState, binding: Arrays) -> Draw:
        run, rows = program.run(state.z | state.local), self.plan.structure.row_sites
        sums = {name: run.log_prob(name).sum() for name in run.observed}
        sums |= devices.total({name: x for name, x in sums.items() if name in rows})
        names = ("accept_prob", "num_steps", "diverging") * bool(self.plan.nuts)
        nuts = {name: getattr(state, name) for name in names}
        counters = state.proposed, state.accepted
        return Draw(state.z, sums, state.num_clusters, binding, *counters, nuts)

    def _advance(
        self, state: GibbsState, data: PyTree, count: Scalar, spacing: Scalar
    ) -> tuple[GibbsState, Draw, Scalar]:
        """The state after ``count`` draws that lie ``spacing`` sweeps apart, a block that begins
        with those draws, and the number of sweeps that diverged."""
        program, structure = self._on(data), self.plan.structure

        def sweep(_: Scalar, carry: tuple) -> tuple:
            old = carry[0]._replace(rng_key=random.wrap_key_data(carry[0].rng_key, impl=self._kind))
            new = (work := Sweep(program, self.plan, self.kernel._settings, old, True))()
            binds = truncation_binds(work.run, work.sizes).items()
            shares = carry[1] | {name: x.astype(jnp.float32) for name, x in binds}
            return _plain(new), shares, carry[2] + new.diverging

        binding = dict.fromkeys(structure.roots, jnp.zeros((), jnp.float32))
        draw = partial(self._draw, program)
        shapes = jax.eval_shape(draw, state, binding)
        self.draw_bytes = memory.num_bytes(shapes)
        self.block_size = int(np.clip(_BLOCK_BYTES // self.draw_bytes, 1, _BLOCK_DRAWS))

        def keep(i: Scalar, carry: tuple) -> tuple:
            state, block, diverged = carry
            state, binds, diverged = lax.fori_loop(0, spacing, sweep, (state, binding, diverged))
            put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, block, draw(state, binds)), diverged

        block = jax.tree.map(lambda s: jnp.zeros((self.block_size, *s.shape), s.dtype), shapes)
        return lax.fori_loop(0, count, keep, (state, block, jnp.int32(0)))

    # The host's side.

    def compile(self, check: Callable[[], None]) -> None:
        """Compile and start. The start compiles while the sweep is traced and compiled.

        :param check: called once the size of a draw is known, so that it can refuse the run.
        """
        first, advance, shared = self._first, self._advance, devices.SHARED
        if self.sharded:
            mesh, rows = self.sharded.mesh, devices.BY_ROW
            first = devices.spread(first, mesh, (shared, rows), (LAYOUT, shared))
            inputs, outputs = (LAYOUT, rows, shared, shared), (LAYOUT, shared, shared)
            advance = devices.spread(advance, mesh, inputs, outputs)
        elif self.batched:
            first, advance = jax.vmap(first, (0, None)), jax.vmap(advance, (0, None, None, None))
        start = jit(first, None if self.sharded else 0)
        finish = start.prepare(self._starts[0], self._data)

        def begin() -> list[tuple[GibbsState, Arrays]]:
            program = finish()
            return jax.block_until_ready([program(x, self._data) for x in self._starts])

        started, one = self._submit(begin), np.int32(1)
        like = start.eval_shape(self._starts[0], self._data)[0]
        like = started.result()[0][0] if self.sharded else jax.tree.map(_zeros, like)
        busy = not self.sharded and self.size >= (os.cpu_count() or 1)
        sweeps = jit(advance, None if self.sharded else 1, one_core=busy)
        compile_sweep = sweeps.prepare(like, self._data, one, one)
        check()
        compiling = self._submit(compile_sweep)
        for state, failures in started.result():
            require_finite(failures, self.plan.structure)
            self.states.append(state)
        self._program = compiling.result()

    def advance(self, count: int, spacing: int) -> tuple[list[GibbsState], Draw, int]:
        """The next states, draws shaped (chains, count, ...), and the divergences on the way.

        It leaves :attr:`states` alone, so that an interruption cannot part them from the draws.
        """

        def one(state: GibbsState) -> tuple[GibbsState, PyTree]:
            state, *rest = self._program(state, self._data, np.int32(count), np.int32(spacing))
            return state, jax.device_get(rest)

        states, results = zip(*self._each(one, self.states), strict=True)
        block, diverged = self._joined(results)
        return list(states), jax.tree.map(lambda x: x[:, :count], block), int(diverged.sum())

    def _joined(self, trees: Iterable[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: x[0] if self.batched else np.stack(x), *trees)

    def set_warm_up(self, length: int, anew: bool = False) -> None:
        """Change the length of the warm-up. If ``anew``, begin another from the present state."""

        def change(state: GibbsState) -> GibbsState:
            def full(x: Array, value: PyTree) -> Array:
                return _like(x, np.broadcast_to(value, x.shape))

            most = 0 if anew else max(length // 4, 1)
            held = {n: full(x, np.minimum(np.asarray(x), most)) for n, x in state.held.items()}
            i = full(state.i, 0) if anew else state.i
            return state._replace(i=i, num_warmup=full(state.num_warmup, length), held=held)

        self.states = list(map(change, self.states))

    def arrays(self) -> dict[str, np.ndarray]:
        """The states by name, with the chains along the first axis."""
        return _named(self._joined(jax.device_get(self.states)))

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of :meth:`arrays`."""
        like, tree = _named(self.states[0]), jax.tree.structure(self.states[0])
        picks = [slice(None)] if self.batched else range(self.size)
        self.states = [
            jax.tree.unflatten(tree, [_like(x, arrays[name][pick]) for name, x in like.items()])
            for pick in picks
        ]


def _zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.zeros(like.shape, like.dtype)


def _like(old: Array, new: np.ndarray) -> Array:
    """``new``, with the type and the placement of ``old``."""
    new = np.asarray(new, old.dtype)
    if not old.committed:
        return jax.device_put(new)
    return jax.make_array_from_callback(old.shape, old.sharding, lambda index: new[index])


def _named(state: GibbsState) -> dict[str, PyTree]:
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}
