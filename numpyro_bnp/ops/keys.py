"""Random keys: JAX's own numbers, in a form that compiles quickly on a CPU."""

import jax
from jax import random
from jax.typing import ArrayLike

from numpyro_bnp.ops import threefry
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, Shape

# One split gives this many keys, of which the last seeds the next split. It bears only on the size
# of the program, and most steps need no second split.
_BLOCK_KEYS = 16


def sampler_key(key: Key) -> Key:
    """The same key, for the samplers of ``jax.random``. Give it to no other code, since
    ``jax.random.poisson`` takes only JAX's own kind."""
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    default = typed and random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if not (default and threefry.IS_SAFE and policy.current().unrolls_short_loops):
        return key
    return random.wrap_key_data(random.key_data(key), impl=threefry.UNROLLED)


def _like(old: Key, new: Key) -> Key:
    if old.dtype == new.dtype:
        return new
    return random.wrap_key_data(random.key_data(new), impl=random.key_impl(old))


def split_key(key: Key, num: int | Shape = 2) -> Key:
    return _like(key, random.split(sampler_key(key), num))


def fold_in(key: Key, data: ArrayLike) -> Key:
    return _like(key, random.fold_in(sampler_key(key), data))  # type: ignore[arg-type]


class Keys:
    """A stream of keys, for use within one trace. Each call returns a fresh key.

    Keys are split off in blocks, since a split for every call would enlarge the compiled program.
    """

    def __init__(self, key: Key) -> None:
        self.key, self.block, self.count = key, key, 0

    def __call__(self) -> Key:
        position = self.count % (_BLOCK_KEYS - 1)
        if position == 0:
            self.block = split_key(self.key, _BLOCK_KEYS)
            self.key = self.block[-1]
        self.count += 1
        return self.block[position]
