"""Work on many draws, a piece at a time, so that only the result is ever held whole.

Within one draw, ``ops.chunks`` takes the rows a piece at a time.
"""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.runtime import compat, memory, policy
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.runtime.policy import precise
from numpyro_bnp.types import Key, PyTree

#: A piece's draws and results take about this many bytes on the device: little beside the data,
#: and enough that the calls cost nothing beside the work. Neither number changes a result.
PIECE_BYTES = 2**26
#: An accelerator works on as many draws at once as keep their largest array under this many bytes.
BATCH_BYTES = 2**28


def _batch_size(jaxpr: compat.Jaxpr) -> int:
    """How many draws to work on at once. A CPU gains nothing, and a callback may refuse a batch."""
    if not policy.current().batches_draws:
        return 1
    equations = list(compat.equations(jaxpr))
    if any("callback" in equation.primitive.name for equation in equations):
        return 1
    arrays = (x.aval for equation in equations for x in equation.outvars)
    largest = max((memory.num_bytes(x) for x in arrays if hasattr(x, "dtype")), default=0)
    return max(BATCH_BYTES // (largest + 1), 1)


class _Pieces:
    """``fn(key, draw)``, traced once, and the draws cut into pieces of one length."""

    def __init__(
        self, fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree
    ) -> None:
        first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(x)), draws)
        # An inner jit would also trace the model only once, but would compile the data in.
        self._traced, self.shapes = jax.make_jaxpr(precise(fn), return_shape=True)(key, first)
        self._key, self._size, self._draws = key, size, draws
        length = max(PIECE_BYTES // (memory.num_bytes((first, self.shapes)) + 1), 1)
        self._batch = _batch_size(self._traced.jaxpr)
        if self._batch > 1:
            length = self._batch = min(length, self._batch)
        num_pieces = 1 if compat.is_tracing() else math.ceil(size / length)
        self.length = math.ceil(size / num_pieces)

    def apply(self, piece: PyTree) -> PyTree:
        """The results for each draw of a piece."""

        def once(pair: tuple[Key, PyTree]) -> PyTree:
            jaxpr, constants = self._traced.jaxpr, self._traced.consts
            found = compat.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(pair))
            return jax.tree.unflatten(jax.tree.structure(self.shapes), found)

        return lax.map(once, piece, batch_size=self._batch if self._batch > 1 else None)

    def __iter__(self) -> Iterator[tuple[slice, np.ndarray, PyTree]]:
        """Each piece's place, which of its draws no earlier piece held, and its keys and draws.

        The last piece overlaps its neighbour, so that one compiled program serves them all.
        """
        pairs = split_key(self._key, self._size), self._draws
        for done in range(0, self._size, self.length):
            start = min(done, self._size - self.length)
            part, fresh = slice(start, start + self.length), np.arange(self.length) >= done - start
            whole = self.length == self._size
            yield part, fresh, pairs if whole else jax.tree.map(itemgetter(part), pairs)


def map_in_pieces(
    fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree, what: str, cure: str
) -> PyTree:
    """``fn(key, draw)`` for each of ``size`` draws, which lie along the first axis of ``draws``.

    Large results are NumPy arrays. A result that would not fit in memory is refused before any
    work.

    :param what: how that error describes the task.
    :param cure: what that error advises.
    """
    pieces = _Pieces(fn, key, size, draws)
    memory.require(what, size * memory.num_bytes(pieces.shapes), cure)
    run = jit(pieces.apply, level=1)
    if pieces.length == size:
        return run(next(iter(pieces))[2])
    results = jax.tree.map(lambda s: np.empty((size, *s.shape), s.dtype), pieces.shapes)
    for part, _, piece in pieces:
        for whole, found in zip(jax.tree.leaves(results), jax.tree.leaves(run(piece)), strict=True):
            whole[part] = found
    return results


def reduce_in_pieces(
    reduce: Callable[..., Array],
    fn: Callable[[Key, PyTree], PyTree],
    key: Key,
    size: int,
    draws: PyTree,
) -> PyTree:
    """``reduce`` over the draws of what :func:`map_in_pieces` gives, which is never held whole.

    :param reduce: ``jnp.sum``, ``logsumexp`` or another associative function that takes ``axis``
        and ``where``. The results of ``fn`` must be floats.
    """
    pieces = _Pieces(fn, key, size, draws)

    def add(totals: PyTree, started: Array, fresh: Array, piece: PyTree) -> PyTree:
        def join(total: Array, found: Array) -> Array:
            counted = jnp.append(started, fresh).reshape(-1, *(1,) * total.ndim)
            return reduce(jnp.concatenate([total[None], found]), axis=0, where=counted)

        return jax.tree.map(join, totals, pieces.apply(piece))

    run = jit(add, level=1)
    totals = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), pieces.shapes)
    for i, (_, fresh, piece) in enumerate(pieces):
        # Without waiting, the pieces would queue up on the device, each with its own memory.
        totals = jax.block_until_ready(run(totals, np.array(i > 0), fresh, piece))
    return jax.device_get(totals)
