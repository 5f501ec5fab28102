"""Which features each row lacks, and work that only the incomplete rows need."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.indexing import compact, take_rows
from numpyro_bnp.types import PyTree

T = TypeVar("T")

# These bear only on speed. A CPU takes the incomplete rows in blocks of this many, which is few
# enough that a block's arrays for every atom stay in its cache.
_BLOCK_ROWS = 64
# With this many incomplete rows it pays to compile the work twice: once for the share of them with
# the fewest gaps, and once for the rest.
_MANY_ROWS, _USUAL_SHARE = 2000, 0.85


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaps:
    """The missing features of some rows. Each array has the rows along its first axis."""

    #: The numbers of a row's missing features, padded with -1 to the most that any row lacks.
    places: Annotated[Array, "rows gaps"]
    #: Rows that lack the same features have the same pattern, if the patterns could be counted.
    pattern: Annotated[Array, "rows"] | None = None
    #: It is rounded up to a power of two, so that similar data share a compiled program.
    num_patterns: int = field(default=0, metadata={"static": True})
    #: If it is not 0, there are many incomplete rows, and most lack at most this many features.
    usual: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, missing: Annotated[Array | np.ndarray, "rows features"]) -> "Gaps":
        """Only a NumPy array is surveyed. In a JAX array, a row may lack any features."""
        if not isinstance(missing, np.ndarray):
            return cls(jnp.where(missing, jnp.arange(missing.shape[1]), -1))
        packed = np.ascontiguousarray(np.packbits(missing, 1))
        as_bytes = packed.view(f"V{packed.shape[1]}")  # one item a row, which sorts much faster
        _, first, pattern = np.unique(as_bytes, return_index=True, return_inverse=True)
        patterns, pattern = missing[first], pattern.ravel().astype(np.int32)
        order = np.argsort(~patterns, 1, kind="stable")[:, : max(patterns.sum(1).max(), 1)]
        places = np.where(np.take_along_axis(patterns, order, 1), order, -1).astype(np.int32)
        counts = patterns.sum(1)[pattern]
        counts = counts[counts > 0]
        usual = int(np.quantile(counts, _USUAL_SHARE)) if len(counts) >= _MANY_ROWS else 0
        room = 1 << (len(patterns) - 1).bit_length()
        return cls(jnp.asarray(places[pattern]), jnp.asarray(pattern), room, usual)

    @property
    def incomplete(self) -> Annotated[Array, "rows"]:
        return (self.places >= 0).any(1)

    def distinct(self) -> tuple[Array, Array | slice]:
        """The :attr:`places` of each pattern, and each row's index into those.

        Unless that would at least halve their number, they are simply the places of each row.
        """
        if self.pattern is None or 2 * self.num_patterns > len(self.places):
            return self.places, slice(None)
        blank = jnp.full((self.num_patterns, self.places.shape[1]), -1, self.places.dtype)
        return blank.at[self.pattern].set(self.places), self.pattern


def fold_incomplete(
    fn: Callable[[T, PyTree, Array], T], start: T, rows: PyTree, incomplete: Array
) -> T:
    """Run ``carry = fn(carry, block, numbers)`` over blocks of the ``incomplete`` rows alone.

    ``numbers`` are those of the block's rows. Padding has a number beyond the last row. This suits
    only a device that ``loops_over_blocks``. Any other does better to treat all the rows alike.
    """
    size = len(incomplete)
    if size <= _BLOCK_ROWS:
        return fn(start, rows, jnp.where(incomplete, jnp.arange(size), size))
    numbers, count = compact(incomplete)
    numbers = jnp.where(jnp.arange(size) < count, numbers, size)
    blocks = jnp.pad(numbers, (0, -size % _BLOCK_ROWS), constant_values=size)

    def step(carry: T, numbers: Array) -> tuple[T, None]:
        def work(carry: T) -> T:
            return fn(carry, take_rows(rows, numbers % size), numbers)

        return lax.cond(numbers[0] < size, work, lambda carry: carry, carry), None

    return lax.scan(step, start, blocks.reshape(-1, _BLOCK_ROWS))[0]


def fold_by_gaps(fn: Callable[[T, Array, Gaps, Array], T], start: T, x: Array, gaps: Gaps) -> T:
    """As :func:`fold_incomplete`, but ``fn`` takes a block of ``x`` and then its gaps.

    A row's work grows as the square of the most gaps that any has. So the rows with few go first.
    """

    def fold(carry: T, gaps: Gaps, chosen: Array) -> T:
        return fold_incomplete(lambda c, x, n: fn(c, x[0], x[1], n), carry, (x, gaps), chosen)

    if not 0 < gaps.usual < gaps.places.shape[1]:
        return fold(start, gaps, gaps.incomplete)
    has_many = gaps.places[:, gaps.usual] >= 0
    first_few = replace(gaps, places=gaps.places[:, : gaps.usual])
    return fold(fold(start, first_few, gaps.incomplete & ~has_many), gaps, has_many)
