"""Work on many draws, a piece at a time, so that only the result is ever held whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_bnp.core import compat, memory
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.types import Key, PyTree
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.linalg import precise

#: A piece's draws and results take about this many bytes on the device.
PIECE_BYTES = 2**26
#: An accelerator works on as many draws at once as keep their largest array under this many bytes.
BATCH_BYTES = 2**28


def _batch_size(jaxpr: compat.Jaxpr) -> int:
    """How many draws to work on at once. A CPU gains nothing, and a callback may refuse a batch."""
    if jax.default_backend() == "cpu":
        return 1
    equations = list(compat.equations(jaxpr))
    if any("callback" in equation.primitive.name for equation in equations):
        return 1
    arrays = (x.aval for equation in equations for x in equation.outvars)
    largest = max((memory.num_bytes(x) for x in arrays if hasattr(x, "dtype")), default=0)
    return max(BATCH_BYTES // (largest + 1), 1)


def map_in_pieces(
    fn: Callable[[Key, PyTree], PyTree], key: Key, size: int, draws: PyTree, what: str, cure: str
) -> PyTree:
    """``fn(key, draw)`` for each of ``size`` draws, which lie along the first axis of ``draws``.

    Large results are NumPy arrays. A result that would not fit in memory is refused before any
    work.

    :param what: how that error describes the task.
    :param cure: what that error advises.
    """
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(x)), draws)
    # The model is traced only once. An inner jit would do that too, but would compile the data in.
    traced, shapes = jax.make_jaxpr(precise(fn), return_shape=True)(key, first)

    def once(pair: tuple[Key, PyTree]) -> PyTree:
        found = compat.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(pair))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    memory.require(what, size * memory.num_bytes(shapes), cure)
    length = max(PIECE_BYTES // (memory.num_bytes((first, shapes)) + 1), 1)
    if (batch := _batch_size(traced.jaxpr)) > 1:
        length = batch = min(length, batch)
    run = jit(lambda piece: lax.map(once, piece, batch_size=batch if batch > 1 else None), level=1)
    draws = threefry.split(key, size), draws
    if length >= size or compat.is_tracing():
        return run(draws)
    results = jax.tree.map(lambda s: np.empty((size, *s.shape), s.dtype), shapes)
    # The last piece overlaps its neighbour, so that one compiled program serves them all.
    length = -(-size // -(-size // length))
    for start in (min(start, size - length) for start in range(0, size, length)):
        part = slice(start, start + length)
        found = run(jax.tree.map(lambda x, part=part: x[part], draws))
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole[part] = piece
    return results
