"""JAX's default random generator, in a form that compiles quickly on a CPU.

There JAX emits Threefry-2x32 (Salmon, Moraes, Dror and Shaw 2011) as a loop, which becomes eight
or more kernels for every key that is split and every array that is drawn. Written out, it is one
kernel. The random numbers are the same, bit for bit.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.extend.random import define_prng_impl

from numpyro_bnp.types import Shape

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# Earlier releases keep the loop: with this form, jax 0.10 ran out of memory on some samplers.
IS_SAFE = jax.__version_info__ >= (0, 12)


def _hash(words: Array, counters: Array) -> tuple[Array, Array]:
    """The two words that a key makes of each counter below 2 ** 32."""
    keys = [
        lax.broadcast(lax.index_in_dim(words, i, keepdims=False), counters.shape) for i in (0, 1)
    ]
    keys.append(lax.bitwise_xor(lax.bitwise_xor(*keys), _PARITY))
    x, y = keys[0], lax.add(counters, keys[1])
    for i in range(1, 6):
        for r in _ROTATIONS[(i - 1) % 2]:
            x = lax.add(x, y)
            left, right = (
                lax.shift_left(y, np.uint32(r)),
                lax.shift_right_logical(y, np.uint32(32 - r)),
            )
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x, y = lax.add(x, keys[i % 3]), lax.add(lax.add(y, keys[(i + 1) % 3]), np.uint32(i))
    return x, y


# Counters are flat, and a lone one is a scalar. If they were broadcast, XLA would move that
# through the hash by one operation in each of its passes, and run out of passes.


def _keys(words: Array, counters: Array, count: int) -> Array:
    """The words of ``count`` keys, end to end. Each key's counter is given twice."""
    first = lax.iota(np.uint32, 2 * count) & 1 == 0
    return lax.optimization_barrier(jnp.where(first, *_hash(words, counters)))


@partial(jax.jit, static_argnums=1)
def _split(words: Array, shape: Shape) -> Array:
    count = math.prod(shape)
    return _keys(words, lax.iota(np.uint32, 2 * count) >> 1, count).reshape(*shape, 2)


@jax.jit
def _fold_in(words: Array, data: Array) -> Array:
    return _keys(words, data.astype(np.uint32), 1)


@partial(jax.jit, static_argnums=(1, 2))
def _bits(words: Array, width: int, shape: Shape) -> Array:
    count = math.prod(shape)
    x, y = _hash(words, jnp.zeros((), np.uint32) if count == 1 else lax.iota(np.uint32, count))
    bits = x.astype(np.uint64) << 32 | y.astype(np.uint64) if width == 64 else x ^ y
    return lax.optimization_barrier(bits.astype(f"uint{width}")).reshape(shape)


UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: random.key_data(random.key(seed, impl="threefry2x32")),
    split=_split,
    random_bits=_bits,
    fold_in=_fold_in,
    name="numpyro_bnp.threefry",
    tag="unrolled",
)
