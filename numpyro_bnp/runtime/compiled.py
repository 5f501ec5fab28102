"""A ``jit`` whose programs outlive the function that was traced."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from numpyro_bnp.runtime import compat, policy
from numpyro_bnp.runtime.policy import precise
from numpyro_bnp.types import PyTree

# These bear only on speed. The cache holds the programs of a few fits and of their answers.
_MAX_CACHED_PROGRAMS = 32
# Data are few if no array has more entries than this. Compiling then takes longer than running.
_FEW_DATA = 2**12
_programs: OrderedDict[Hashable, Compiled] = OrderedDict()


def _compile(lowered: Lowered, placement: tuple[Hashable, ...], options: dict) -> Compiled:
    """Compile, or reuse a recent program with the same text, types and devices."""
    text = lowered.as_text()
    # The text omits the body of a callback or an outside array, so it cannot identify the program.
    if "callback" in text or "jax.const" in text:
        return lowered.compile(options)
    types, tree = jax.tree.flatten((lowered.args_info, lowered.out_info))
    key = (
        hashlib.sha256(text.encode()).digest(),
        tree,
        *((x.shape, x.dtype) for x in types),
        placement,
        *options.items(),
    )
    _programs[key] = program = _programs.pop(key, None) or lowered.compile(options)
    if len(_programs) > _MAX_CACHED_PROGRAMS:
        _programs.popitem(last=False)
    return program


def _placement(leaves: list[Array]) -> tuple[Hashable, ...]:
    shardings = (x.sharding if getattr(x, "committed", False) else None for x in leaves)
    return *shardings, policy.current()


def _signature(args: tuple) -> Hashable:
    leaves, tree = jax.tree.flatten(args)
    return tree, *map(jax.typeof, leaves), _placement(leaves)


class jit:
    """Like ``jax.jit``, but functions that trace to the same program share one compilation.

    Each fit traces its own functions, and so sees the model as it now is. The arrays that they
    close over become arguments. A second fit of the same shapes thus has the same program text,
    which is compiled only once.

    :param level: how hard to optimise a program on few data: 0 if it runs once, and 1 for a loop.
        The data are then whatever it closes over, and ``data``. By default it is 1, and all the
        arguments count as data.
    :param data: those of its arguments that hold data.
    :param one_core: whether it will be called from as many threads as there are cores.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        level: int | None = None,
        data: PyTree = None,
        one_core: bool = False,
    ) -> None:
        self._jitted, self._level, self._one_core = jax.jit(precise(fn)), level, one_core
        self._data_size = max(map(np.size, jax.tree.leaves(data)), default=0)
        self.eval_shape, self.lower = self._jitted.eval_shape, self._jitted.lower
        self._compiled: dict[Hashable, Callable[..., PyTree]] = {}

    def prepare(self, *args: PyTree) -> Callable[[], Callable[..., PyTree]]:
        """Trace for arguments like these, and return a function that compiles.

        Any thread may call that function, and the program that it returns.
        """
        traced, leaves = self._jitted.trace(*args), jax.tree.leaves(args)
        closed, result = traced.jaxpr, jax.tree.structure(traced.out_info)
        # If unused arguments were dropped, the text would not say which ones the program reads.
        flat = jax.jit(lambda c, x: compat.eval_jaxpr(closed.jaxpr, c, *x), keep_unused=True)
        constants = jax.device_put(list(closed.consts))
        lowered, placement = flat.lower(constants, leaves), _placement(leaves)

        data, level = (constants + leaves, 1) if self._level is None else (constants, self._level)
        few = max([self._data_size, *map(np.size, data)]) <= _FEW_DATA

        def finish() -> Callable[..., PyTree]:
            options = compat.compiler_options(level if few else None, self._one_core)
            program = _compile(lowered, placement, options)
            return lambda *args: jax.tree.unflatten(
                result, program(constants, jax.tree.leaves(args))
            )

        return finish

    def compile_ahead(self, *args: PyTree) -> None:
        """Trace for arguments like these, and compile in the background until the first call."""
        if (signature := _signature(args)) not in self._compiled:
            pool = ThreadPoolExecutor(1)
            job = pool.submit(policy.carried(self.prepare(*args)))
            pool.shutdown(wait=False)
            self._compiled[signature] = lambda *args: job.result()(*args)

    def __call__(self, *args: PyTree) -> PyTree:
        if compat.is_tracing():
            return self._jitted(*args)
        if (signature := _signature(args)) not in self._compiled:
            self._compiled[signature] = self.prepare(*args)()
        return self._compiled[signature](*args)
