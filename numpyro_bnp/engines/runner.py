"""The one loop over an engine's steps, and the running of it for several chains.

The policy says whether chains are threads that share a compiled program, which releases Python's
lock, or one batch. With sharded rows they take turns, each on all the devices.
"""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.typing import ArrayLike

from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.ops.chunks import side_by_side
from numpyro_bnp.ops.devices import BY_ROW, SHARED
from numpyro_bnp.runtime import memory, policy
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Key, PyTree, Scalar

T = TypeVar("T")

# By default one call returns at most this many draws of a chain, and about this many bytes. That
# makes a call cheap beside its steps, and its memory small beside the draws that are kept.
_BLOCK_DRAWS, _BLOCK_BYTES = 256, 2**23


class Steps(NamedTuple):
    """An algorithm, as pure functions."""

    #: ``init(key, problem, given)`` gives a state, and a report on how it was found.
    init: Callable[[Key, Problem, PyTree], tuple[PyTree, PyTree]]
    #: ``step(state, problem)`` gives the next state, and some numbers that describe the step.
    step: Callable[[PyTree, Problem], tuple[PyTree, PyTree]]
    #: ``draw(state, info, problem)`` gives what is to be kept of a state.
    draw: Callable[[PyTree, PyTree, Problem], PyTree]
    layout: PyTree = SHARED  #: how a state lies on the devices, if the rows are sharded


class Stretch(NamedTuple):
    """Take ``skip`` steps, and then ``draws`` draws, each after ``spacing`` steps more."""

    draws: ArrayLike
    spacing: ArrayLike = 1
    skip: ArrayLike = 0


def _zeros(like: PyTree, *lead: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), like)


def iterate(
    steps: Steps,
    state: PyTree,
    problem: Problem,
    stretch: Stretch,
    block_size: Callable[[PyTree], int] | None = None,
) -> tuple[PyTree, PyTree, PyTree]:
    """The last state, the draws, and the sum of the numbers that describe each step.

    :param block_size: from the shapes of a draw, the length of a block that is to begin with the
        draws. Without it they are summed.
    """
    # Each is traced once, for its shapes and for the loop. Inlining leaves any data as arguments.
    # They close over the problem, since JAX's caches would keep the recording of an argument.
    step = jax.jit(lambda state: steps.step(state, problem), inline=True)
    draw = jax.jit(lambda state, info: steps.draw(state, info, problem), inline=True)
    blank = _zeros(step.eval_shape(state)[1])
    like = draw.eval_shape(state, blank)

    def take_step(_: Scalar, carry: tuple) -> tuple:
        state, info = step(carry[0])
        return state, info, jax.tree.map(jnp.add, carry[2], info)

    def take_draw(i: Scalar, carry: tuple) -> tuple:
        state, kept, totals = carry
        length = stretch.spacing + jnp.where(i == 0, stretch.skip, 0)
        state, info, totals = lax.fori_loop(0, length, take_step, (state, blank, totals))
        put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0) if block_size else jnp.add
        return state, jax.tree.map(put, kept, draw(state, info)), totals

    kept = _zeros(like, block_size(like)) if block_size else _zeros(like)
    return lax.fori_loop(0, stretch.draws, take_draw, (state, kept, blank))


def _draws_in_a_block(draw: PyTree) -> int:
    return int(np.clip(_BLOCK_BYTES // memory.num_bytes(draw), 1, _BLOCK_DRAWS))


def _is_batched(problem: Problem) -> bool:
    return policy.current().batches_chains and not problem.sharded


def programs(
    steps: Steps, problem: Problem, block_size: int | None = None
) -> tuple[Callable, Callable]:
    """What a :class:`Runner` compiles: ``init``, and :func:`iterate`, for one member of a crew."""

    def advance(state: PyTree, problem: Problem, stretch: Stretch) -> PyTree:
        return iterate(steps, state, problem, stretch, lambda x: block_size or _draws_in_a_block(x))

    init = problem.spread(steps.init, (SHARED, BY_ROW, SHARED), (steps.layout, SHARED))
    advance = problem.spread(
        advance, (steps.layout, BY_ROW, SHARED), (steps.layout, SHARED, SHARED)
    )
    if _is_batched(problem):
        return side_by_side(init, (0, None, 0)), side_by_side(advance, (0, None, None))
    return init, advance


class Runner:
    """Compiled programs that start chains and advance them. Close it to let its threads go.

    A *crew* is the list of the chains' states, or of one state that holds a whole batch.

    :param keys: one for each chain, like those that :meth:`start` will get. So is ``given``.
    :param block_size: the most draws that one call of :meth:`advance` will be asked for.
    :param check: takes the bytes of one draw before anything is compiled, and may refuse the run.
    :param resumes: whether the caller has the states already, and so will not call :meth:`start`.
    """

    def __init__(
        self,
        steps: Steps,
        problem: Problem,
        keys: Key,
        given: PyTree,
        block_size: int | None = None,
        check: Callable[[int], None] = lambda size: None,
        resumes: bool = False,
    ) -> None:
        self.problem = problem = problem.on_device()
        self.batched = _is_batched(problem)
        threads = 1 if problem.sharded or self.batched else min(os.cpu_count() or 1, len(keys))
        self._pool = ThreadPoolExecutor(threads)
        init, advance = programs(steps, problem, block_size)
        key, given = self._by_member(keys, given)[0]
        starting = jit(init, level=0, data=problem)
        like = starting.eval_shape(key, problem, given)[0]
        if problem.sharded:  # only a real state shows how it lies on the devices
            like = starting(key, problem, given)[0]
        self.like = like  #: the shapes of a member of a crew, or with sharded rows a real one
        advancing = jit(advance, level=1, data=problem, copies=threads)
        arguments = like, problem, Stretch(*np.ones(3, np.int32))
        block = advancing.eval_shape(*arguments)[1]
        lead = jax.tree.leaves(block)[0].shape[: 2 if self.batched else 1]
        self.block_size = lead[-1]
        check(memory.num_bytes(block) // math.prod(lead))
        self._advance = advancing.compile_ahead(*arguments)
        if not resumes:  # the steps take longest to compile, so they go first
            self._init = starting.compile_ahead(key, problem, given)

    def _by_member(self, keys: Key, given: PyTree) -> list[tuple[Key, PyTree]]:
        if self.batched:
            return [(keys, given)]
        # Indexing on the host needs no program to be compiled.
        numbers, given = jax.device_get((random.key_data(keys), given))
        wrap = partial(random.wrap_key_data, impl=random.key_impl(keys))
        return [(wrap(x), jax.tree.map(itemgetter(i), given)) for i, x in enumerate(numbers)]

    def _each(self, fn: Callable[..., T], items: Iterable[object]) -> list[T]:
        return list(self._pool.map(policy.carried(fn), items))

    def joined(self, trees: Iterable[PyTree]) -> PyTree:
        """The trees of a crew's members as one, whose arrays lead with the axis of the chains."""
        return jax.tree.map(lambda *x: x[0] if self.batched else np.stack(x), *trees)

    def start(self, keys: Key, given: PyTree) -> tuple[list[PyTree], PyTree]:
        """A crew, and the reports on its starts. ``given`` leads with the axis of the chains."""
        init = self._init.result()

        def one(member: tuple[Key, PyTree]) -> tuple[PyTree, PyTree]:
            state, report = jax.block_until_ready(init(member[0], self.problem, member[1]))
            return state, jax.device_get(report)

        crew, reports = zip(*self._each(one, self._by_member(keys, given)), strict=True)
        return list(crew), self.joined(reports)

    def wait(self) -> None:
        """Return once everything is compiled."""
        self._advance.result()

    def advance(self, crew: list[PyTree], stretch: Stretch) -> tuple[list[PyTree], PyTree, PyTree]:
        """What :func:`iterate` gives for each chain, with the draws shaped (chains, draws, ...)."""
        advance, stretch = self._advance.result(), Stretch(*np.array(stretch, np.int32))

        def one(state: PyTree) -> tuple[PyTree, PyTree]:
            state, *rest = advance(state, self.problem, stretch)
            return state, jax.device_get(rest)

        states, results = zip(*self._each(one, crew), strict=True)
        block, totals = self.joined(results)
        return list(states), jax.tree.map(lambda x: x[:, : stretch.draws], block), totals

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
