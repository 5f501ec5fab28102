"""Work on many draws, a piece at a time, so that only the result is ever held whole.

Within one draw, ``ops.chunks`` takes the rows a piece at a time.

One compiled program serves any number of draws. If the work is given as a ``Partial``, its arrays
are arguments of that program, so it serves other data too, and is not traced again.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from numpyro_bnp.ops import lapack
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.runtime import compat, memory, placement, policy
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.runtime.policy import precise
from numpyro_bnp.types import Key, PyTree

#: A piece's draws and results take about this many bytes on the device: little beside the data,
#: and enough that the calls cost nothing beside the work. Neither number changes a result.
PIECE_BYTES = 2**26
#: An accelerator works on as many draws at once as keep their largest array under this many bytes.
BATCH_BYTES = 2**28
# A CPU's piece has room for this many draws, however many there are. That is enough for the calls
# to cost little, and the unused room is skipped. Speed only.
_PIECE_DRAWS = 256
# A CPU works on up to this many pieces at once. That bounds their memory, and changes no result.
_MOST_THREADS = 4

#: What joins many arrays along an axis, and what joins two.
_ON_DEVICE: dict[np.ufunc, tuple[Callable[..., Array], Callable[..., Array]]] = {
    np.add: (jnp.sum, lax.add),
    np.logaddexp: (logsumexp, lambda a, b: jnp.logaddexp(a, b)),
}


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


class _Piece(NamedTuple):
    """The draws from one of them onwards, in arrays of a fixed length."""

    key: Key  #: that of the whole work
    start: ArrayLike  #: the number of its first draw
    size: ArrayLike  #: how many draws are left from there, which may be more or fewer than it holds
    draws: PyTree


def _apply(room: int, most_bytes: float, fn: Partial, piece: _Piece) -> PyTree:
    """The results for as many of the first draws as fit in ``most_bytes``.

    Only the trace shows how large a result is, so the caller learns that number from the shapes.
    Entries beyond the last draw mean nothing.
    """
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), piece.draws)
    # An inner jit would also trace the model only once, but would compile its constants in.
    traced, shapes = jax.make_jaxpr(lambda *pair: fn(*pair), return_shape=True)(piece.key, first)
    length = int(np.clip(most_bytes / (memory.num_bytes((first, shapes)) + 1), 1, room))
    batch = min(_batch_size(traced.jaxpr), length)

    def once(number: Array) -> PyTree:
        draw = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, 0, False), piece.draws)
        pair = fold_in(piece.key, piece.start + number), draw
        found = compat.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(pair))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def step(i: Array, results: PyTree) -> PyTree:
        start = jnp.minimum(i * batch, length - batch)  # the last batch overlaps its neighbour
        found = once(start) if batch == 1 else jax.vmap(once)(start + jnp.arange(batch))
        return jax.tree.map(
            partial(lax.dynamic_update_index_in_dim, index=start, axis=0), results, found
        )

    # A loop has a gradient only if its length is a plain number.
    count = length if isinstance(piece.size, int) else jnp.minimum(piece.size, length)
    blank = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, -(-count // batch), step, blank)


def _reduce(by: Callable[..., Array], apply: Callable, fn: Partial, piece: _Piece) -> PyTree:
    """The results of ``apply`` joined over the draws, and which entries of the piece were draws."""
    found = apply(fn, piece)
    counted = jnp.arange(_length(found)) < piece.size

    def join(x: Array) -> Array:
        return by(x, axis=0, where=counted.reshape(-1, *(1,) * (x.ndim - 1)))

    return jax.tree.map(join, found), counted


def _length(results: PyTree) -> int:
    return next((x.shape[0] for x in jax.tree.leaves(results)), 1)


class _Pieces:
    """``fn``, and the draws cut into pieces that all have the same shapes."""

    def __init__(
        self, fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree
    ) -> None:
        self.fn = fn if isinstance(fn, Partial) else Partial(fn)
        self._key, self._size, self._draws = key, size, draws
        if compat.is_tracing():  # the caller's own program takes all the draws at once
            self.apply = partial(_apply, size, np.inf)
            return
        self.fn, self._draws = placement.put(self.fn), jax.device_get(draws)
        # An accelerator gains from a batch of all the draws, so it has room for up to twice that.
        most = 1 << (size - 1).bit_length() if policy.current().batches_draws else _PIECE_DRAWS
        self._room = int(np.clip(PIECE_BYTES / (memory.num_bytes(draws) / size + 1), 1, most))
        self.apply = partial(_apply, self._room, PIECE_BYTES)

    def at(self, start: int) -> _Piece:
        """The piece that begins with this draw. Any spare room has copies of the last draw."""
        if compat.is_tracing():
            return _Piece(self._key, 0, self._size, jax.tree.map(jnp.asarray, self._draws))
        numbers = np.minimum(start + np.arange(self._room), self._size - 1)
        draws = jax.tree.map(lambda x: x[numbers], self._draws)
        return _Piece(self._key, np.int32(start), np.int32(self._size - start), draws)

    def results(
        self, run: jit, length: int, fetch: Callable[[PyTree], PyTree] = jax.device_get
    ) -> Iterator[tuple[int, PyTree]]:
        """The first draw of each piece, and ``fetch`` of what ``run`` gives for it."""
        function = run.compile_ahead(self.fn, self.at(0)).result()

        def one(start: int) -> tuple[int, PyTree]:
            return start, fetch(function(self.fn, self.at(start)))

        starts = range(0, self._size, length)
        if len(starts) == 1 or not self._suits_threads:
            yield from map(one, starts)
            return
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            yield from pool.map(policy.carried(one), starts)

    @property
    def _suits_threads(self) -> bool:
        """Programs on several devices would wait for each other. A closure may hide such data."""
        spread = {len(x.devices()) for x in jax.tree.leaves(self.fn)}
        return spread == {1} and not (policy.current().batches_draws or lapack.can_deadlock())


def map_in_pieces(
    fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree, what: str, cure: str
) -> PyTree:
    """``fn(key, draw)`` for each of ``size`` draws, which lie along the first axis of ``draws``.

    The results are NumPy arrays, unless the caller is being traced. Results that would not fit in
    memory are refused before any work.

    :param what: how that error describes the task.
    :param cure: what that error advises.
    """
    pieces = _Pieces(fn, key, size, draws)
    if compat.is_tracing():
        return precise(pieces.apply)(pieces.fn, pieces.at(0))
    run = jit(pieces.apply, level=1, data=pieces.fn)
    shapes = run.eval_shape(pieces.fn, pieces.at(0))
    length = _length(shapes)
    memory.require(what, size * memory.num_bytes(shapes) // length, cure)
    results = jax.tree.map(lambda x: np.empty((size, *x.shape[1:]), x.dtype), shapes)
    for start, found in pieces.results(run, length):
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole[start : start + length] = part[: size - start]
    return results


def reduce_in_pieces(
    by: np.ufunc, fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree
) -> PyTree:
    """What :func:`map_in_pieces` gives, joined over the draws, and never held whole.

    :param by: ``np.add`` or ``np.logaddexp``. The results of ``fn`` must be floats.
    """
    pieces = _Pieces(fn, key, size, draws)
    of_many, of_two = _ON_DEVICE[by]
    reduce = partial(_reduce, of_many, pieces.apply)
    if compat.is_tracing():
        return precise(reduce)(pieces.fn, pieces.at(0))[0]
    run = jit(reduce, level=1, data=pieces.fn)
    length = _length(run.eval_shape(pieces.fn, pieces.at(0))[1])
    if policy.current().batches_draws:  # only the last total leaves the device
        join: Callable[..., PyTree]
        fetch, join = jax.block_until_ready, jit(partial(jax.tree.map, of_two), level=0)
    else:
        fetch, join = jax.device_get, partial(jax.tree.map, by)
    parts = (totals for _, (totals, _) in pieces.results(run, length, fetch))
    return jax.device_get(functools.reduce(join, parts))


def as_jax_arrays(results: PyTree) -> PyTree:
    """Results of :func:`map_in_pieces` as JAX's arrays, which stay in the host's memory until some
    work on a device reads them."""
    with jax.default_device(placement.host() or jax.default_device.value):
        return jax.device_put(results)
