"""Laws of durations as tables by age, and the counts that a path makes in those tables.

A step's *age* is the number of earlier steps in its segment. The last age in a table stands for all
from there on, and a segment that has reached it ends with a fixed chance at each step.
"""

import math
from typing import Annotated, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core import whole_numbers
from numpyro_bnp.core.types import PerAtom
from numpyro_bnp.ops.sticks import tail_sums

ByAge = Annotated[Array, "states ages"]


_UNDERFLOW = 1e-35


def ages_of(paths: Annotated[Array, "sequences steps"]) -> Annotated[Array, "sequences steps"]:
    times = jnp.arange(paths.shape[1])
    return times - lax.cummax(jnp.where(paths != jnp.roll(paths, 1, 1), times, 0), 1)


class Spells(NamedTuple):
    """How many segments each state has, by the age of their last step."""

    ended: ByAge
    censored: ByAge  #: those that the end of a sequence cut short
    overtime: PerAtom  #: their steps beyond the last age

    @classmethod
    def of(cls, paths: Array, live: Array, num_states: int, num_ages: int) -> Self:
        ages, followed = ages_of(paths), jnp.roll(live, -1, 1).at[:, -1].set(False)
        kinds = (
            followed & (paths != jnp.roll(paths, -1, 1)),
            live & ~followed,
            live & (ages >= num_ages),
        )
        counts = jnp.zeros((num_states, num_ages, 3), jnp.int32)
        counts = counts.at[paths, jnp.minimum(ages, num_ages - 1)].add(
            jnp.stack(kinds, -1).astype(jnp.int32)
        )
        counts = counts.astype(float)
        return cls(counts[..., 0], counts[..., 1], counts[:, -1, 2])


class DurationTable(NamedTuple):
    """The log probabilities that a segment ends at each age, and that it reaches each age."""

    ends: ByAge
    reaches: ByAge
    stays: Array  #: the log chance of one more step, from the last age on

    @classmethod
    def of(cls, log_probs: Annotated[Array, "states values"], max_duration: int) -> Self:
        """:param log_probs: of the durations from 1 up to well beyond ``max_duration``."""
        lumped, hazard = (
            whole_numbers.with_tail(log_probs, max_duration + 1),
            1 / (max_duration + 1),
        )
        # Where the sum underflows, its first term stands for it.
        sums = tail_sums(jnp.exp(lumped))
        reaches = jnp.where(sums > _UNDERFLOW, jnp.log(jnp.maximum(sums, _UNDERFLOW)), lumped)
        return cls(lumped.at[:, -1].add(math.log(hazard)), reaches, jnp.log1p(-hazard))

    @staticmethod
    def span(max_duration: int) -> int:
        """How many durations a table is made from."""
        return max_duration + max(max_duration // 2, 32)

    def log_prob(self, spells: Spells) -> PerAtom:
        parts = spells.ended * self.ends + spells.censored * self.reaches
        return parts.sum(1) + spells.overtime * self.stays


Table = DurationTable
