"""A ``jit`` whose programs outlive the function that was traced, and the process too.

There are two shortcuts. A call of a known *form* (see ``forms.py``) is not traced again. Any other
call is traced, but is not compiled again if the text of its program is known.
"""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered, Traced

from numpyro_bnp.runtime import compat, disk_cache, forms, memory, placement, policy
from numpyro_bnp.runtime.garbage import collected_afterwards
from numpyro_bnp.runtime.policy import precise
from numpyro_bnp.types import PyTree

# Data are few if no array has more entries than this. Compiling then takes longer than running. It
# bears only on speed.
_FEW_DATA = 2**12
# Unless its caller has chosen a device, a call is taken to do this much work on each number of its
# arguments, in the units of ``placement.py``. It bears only on speed.
_WORK_ON_A_NUMBER = 2**8

Function: TypeAlias = Callable[..., PyTree]


class _Recent(OrderedDict[str, Any]):
    """The values that were used last. They are those of a few fits and of their answers."""

    size, lock = 32, threading.Lock()

    def find(self, key: str) -> Any:
        with self.lock:
            if key in self:
                self.move_to_end(key)
            return self.get(key)

    def keep(self, key: str, value: Any) -> None:
        with self.lock:
            self[key] = value
            if len(self) > self.size:
                self.popitem(last=False)


class _Trace(NamedTuple):
    """What tracing a call gave, which any call of the same form would give too."""

    program: str  #: the key of its compiled program
    constants: list[np.ndarray]
    shapes: PyTree  #: of its result
    #: The form of the result's pytree, which another process may lay out differently.
    layout: str | None


_programs, _traces = _Recent(), _Recent()


def _layout(shapes: PyTree) -> str | None:
    return forms.digest(jax.tree.structure(shapes), whole=True)


def _known_program(key: str) -> Compiled | None:
    program = _programs.find(key)
    if program is None and (stored := disk_cache.read(key)) is not None:
        with suppress(jax.errors.JaxRuntimeError):  # as when a driver refuses it
            _programs.keep(key, program := compat.deserialized(stored))
    return program


def _known_trace(form: str) -> _Trace | None:
    trace = _traces.find(form)
    if trace is None and (stored := disk_cache.read(form)) is not None:
        if stored.layout == _layout(stored.shapes):
            _traces.keep(form, trace := stored)
    return trace


def _keep_trace(form: str, trace: _Trace) -> None:
    if trace.layout:  # or else its pytree holds something that belongs to this call alone
        _traces.keep(form, trace)
        disk_cache.write(form, trace)


def _compile(
    lowered: Lowered, form: str | None, context: str, options: dict, to_disk: bool
) -> tuple[str | None, Compiled]:
    """Compile, or find the program that has the same text. It also gives the key, if any."""
    text = lowered.as_text()
    make = partial(compat.compile_apart, lowered) if to_disk else lowered.compile
    # The text omits the body of a callback, and any outside array. A form identifies the latter.
    outside = form if "jax.const" in text else ""
    if "callback" in text or outside is None:
        return None, make(options)
    types, tree = jax.tree.flatten((lowered.args_info, lowered.out_info))
    described = text, outside, tree, [(x.shape, x.dtype) for x in types], context, options
    key = hashlib.sha256(repr(described).encode()).hexdigest()
    if (program := _known_program(key)) is None:
        _programs.keep(key, program := make(options))
        if to_disk:
            # Not every device can serialize, and only a recent JAX can with outside arrays.
            with suppress(jax.errors.JaxRuntimeError, NotImplementedError):
                disk_cache.write(key, compat.serialized(program))
    return key, program


def _placement(leaves: list[Array]) -> tuple[Hashable, ...]:
    shardings = (x.sharding if getattr(x, "committed", False) else None for x in leaves)
    return *shardings, policy.current()


def _signature(args: tuple) -> Hashable:
    leaves, tree = jax.tree.flatten(args)
    return tree, *map(jax.typeof, leaves), _placement(leaves)


def _trace(fn: Function, args: tuple) -> Traced:
    """JAX is shown only the leaves. Its caches would keep a tree, and so the recording of a model
    with any data frames, long after the fit has gone."""
    leaves, tree = jax.tree.flatten(args)

    def of_leaves(leaves: list[Array]) -> PyTree:
        return precise(fn)(*jax.tree.unflatten(tree, leaves))

    of_leaves.__name__ = getattr(fn, "__name__", "of_leaves")  # for JAX's logs and events
    return jax.jit(of_leaves).trace(leaves)


class _Call:
    """A function with arguments of some types, which is traced only if its form is new."""

    @collected_afterwards()
    def __init__(self, owner: "jit", args: tuple) -> None:
        self.fn, self.level, self.copies = owner.fn, owner.level, owner.copies
        self.one_core = self.copies >= (os.cpu_count() or 1)
        self.data_size, leaves = owner.data_size, jax.tree.leaves(args)
        #: All but the program's text that decides what the compiler makes of it.
        machine = compat.machine(policy.platform())
        self.context = repr((machine, os.environ.get("XLA_FLAGS"), _placement(leaves)))
        options = self.level, self.one_core, self.data_size <= _FEW_DATA
        config = sorted(jax.config.values.items()), jax.sharding.get_abstract_mesh()
        settings = repr(config), compat.validates()
        types = jax.tree.structure(args), [*map(jax.typeof, leaves)]
        described = owner.fn, types, options, self.context, settings, forms.SOFTWARE
        self.form = None if compat.active_handlers() else forms.digest(*described)
        self.known = _known_trace(self.form) if self.form else None
        #: The compiled function, once it has been asked for.
        self.result: Future[Function] | None = None
        self.traced = None
        if self.known:
            self.shapes = self.known.shapes
        else:
            self.traced = _trace(self.fn, args)
            self.shapes = self.traced.out_info

    def _ready(self, program: Compiled, constants: list) -> Function:
        memory.require_scratch(program, self.copies)
        result, where = jax.tree.structure(self.shapes), policy.platform()

        def call(*args: PyTree) -> PyTree:
            leaves = placement.brought(jax.tree.leaves(args), where)
            return jax.tree.unflatten(result, program(constants, leaves))

        return call

    @collected_afterwards()
    def lower(self, args: tuple) -> Callable[[], Function]:
        """Do the part that runs Python, and return the rest, which any thread may do."""
        if self.known and (program := _known_program(self.known.program)) is not None:
            found = self._ready(program, jax.device_put(self.known.constants))
            return lambda: found
        closed, leaves = (self.traced or _trace(self.fn, args)).jaxpr, jax.tree.leaves(args)
        constants = placement.put(list(closed.consts))
        to_disk = disk_cache.is_on()

        def flat(constants: list[Array], leaves: list[Array]) -> list[Array]:
            return compat.eval_jaxpr(closed.jaxpr, constants, *leaves)

        flat.__name__ = "numpyro_bnp_stored" if to_disk else "numpyro_bnp"
        # If unused arguments were dropped, the text would not say which ones the program reads.
        lowered = jax.jit(flat, keep_unused=True).lower(constants, leaves)
        data, level = (constants + leaves, 1) if self.level is None else (constants, self.level)
        few = max([self.data_size, *map(np.size, data)]) <= _FEW_DATA

        def finish() -> Function:
            options = compat.compiler_options(level if few else None, self.one_core)
            key, program = _compile(lowered, self.form, self.context, options, to_disk)
            if self.form and key:
                trace = _Trace(key, jax.device_get(constants), self.shapes, _layout(self.shapes))
                _keep_trace(self.form, trace)
            return self._ready(program, constants)

        return finish


class jit:
    """Like ``jax.jit``, but a later function can use the trace or the program of an earlier one.

    For a trace to serve other data, pass the data as arguments, and close over nothing that holds
    them. Any arrays that ``fn`` does close over become arguments of the compiled program.

    :param level: how hard to optimise a program on few data: 0 if it runs once, and 1 for a loop.
        The data are then whatever it closes over, and ``data``. By default it is 1, and all the
        arguments count as data.
    :param data: those of its arguments that hold data.
    :param copies: how many threads will call it at once, each with its own scratch memory.
    """

    def __init__(
        self, fn: Function, level: int | None = None, data: PyTree = None, copies: int = 1
    ) -> None:
        self.fn, self.level, self.copies = fn, level, copies
        self.data_size = max(map(np.size, jax.tree.leaves(data)), default=0)
        self.jitted = jax.jit(precise(fn))
        self.lower = self.jitted.lower
        self._calls: dict[Hashable, _Call] = {}

    @contextmanager
    def _call(self, args: tuple) -> Iterator[tuple[_Call, tuple]]:
        """The call and its arguments, on the device that suits their size."""
        with placement.by_size(lambda: _WORK_ON_A_NUMBER * placement.count_numbers(args)):
            signature = _signature(args := placement.brought(args))
            if (call := self._calls.get(signature)) is None:
                call = self._calls[signature] = _Call(self, args)
            yield call, args

    def eval_shape(self, *args: PyTree) -> PyTree:
        """The shapes and types of the result."""
        if compat.is_tracing():
            return self.jitted.eval_shape(*args)
        with self._call(args) as (call, _):
            return call.shapes

    def compile_ahead(self, *args: PyTree) -> Future[Function]:
        """Trace for arguments like these, and compile in the background.

        Any thread may call the function that results.
        """
        with self._call(args) as (call, args):
            if call.result is None:
                pool = ThreadPoolExecutor(1)
                call.result = pool.submit(policy.carried(call.lower(args)))
                pool.shutdown(wait=False)
            return call.result

    def __call__(self, *args: PyTree) -> PyTree:
        if compat.is_tracing():
            return self.jitted(*args)
        with self._call(args) as (call, args):
            if call.result is None:
                function = call.lower(args)()
                call.result = Future()
                call.result.set_result(function)
            return call.result.result()(*args)
