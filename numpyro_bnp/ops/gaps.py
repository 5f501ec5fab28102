"""Which features each row lacks, and work that only the incomplete rows need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.chunks import compact, take_rows
from numpyro_bnp.ops.types import PyTree

T = TypeVar("T")

# A CPU takes the incomplete rows in blocks of this many.
_BLOCK_ROWS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaps:
    """The missing features of some rows. Each array has the rows along its first axis."""

    #: The numbers of a row's missing features, padded with -1 to the most that any row lacks.
    places: Annotated[Array, "rows gaps"]
    #: Rows that lack the same features have the same pattern, if the patterns could be counted.
    pattern: Annotated[Array, "rows"] | None = None
    num_patterns: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, missing: Annotated[Array | np.ndarray, "rows features"]) -> "Gaps":
        """Only a NumPy array is surveyed. In a JAX array, a row may lack any features."""
        if not isinstance(missing, np.ndarray):
            return cls(jnp.where(missing, jnp.arange(missing.shape[1]), -1))
        packed = np.ascontiguousarray(np.packbits(missing, 1))
        _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}"), True, True)
        patterns, pattern = missing[first], pattern.ravel().astype(np.int32)
        order = np.argsort(~patterns, 1, kind="stable")[:, : max(patterns.sum(1).max(), 1)]
        places = np.where(np.take_along_axis(patterns, order, 1), order, -1).astype(np.int32)
        return cls(jnp.asarray(places[pattern]), jnp.asarray(pattern), len(patterns))

    @property
    def incomplete(self) -> Annotated[Array, "rows"]:
        return (self.places >= 0).any(1)

    def distinct(self) -> tuple[Array, Array | slice]:
        """A list of places, as short as it can be made, and each row's index into it."""
        if self.pattern is None or 2 * self.num_patterns > len(self.places):
            return self.places, slice(None)
        blank = jnp.full((self.num_patterns, self.places.shape[1]), -1, self.places.dtype)
        return blank.at[self.pattern].set(self.places), self.pattern


def fold_incomplete(
    fn: Callable[[T, PyTree, Array], T], start: T, rows: PyTree, incomplete: Array
) -> T:
    """Run ``carry = fn(carry, block, numbers)`` over blocks of the ``incomplete`` rows alone.

    ``numbers`` are those of the block's rows. Padding has a number beyond the last row.
    """
    size = len(incomplete)
    if size <= _BLOCK_ROWS or jax.default_backend() != "cpu":
        return fn(start, rows, jnp.where(incomplete, jnp.arange(size), size))
    numbers, count = compact(incomplete)
    numbers = jnp.where(jnp.arange(size) < count, numbers, size)
    blocks = jnp.pad(numbers, (0, -size % _BLOCK_ROWS), constant_values=size)

    def step(carry: T, numbers: Array) -> tuple[T, None]:
        def work(carry: T) -> T:
            return fn(carry, take_rows(rows, numbers % size), numbers)

        return lax.cond(numbers[0] < size, work, lambda carry: carry, carry), None

    return lax.scan(step, start, blocks.reshape(-1, _BLOCK_ROWS))[0]
