"""Laws of durations as tables by age, a path's counts in those tables, and a filter's results.

A step's *age* is the number of earlier steps in its segment. The last age in a table stands for all
from there on, and a segment that has reached it ends with a fixed chance at each step.
"""

import math
from typing import Annotated, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core import whole_numbers
from numpyro_bnp.ops.sticks import tail_sums
from numpyro_bnp.types import PerAtom

ByAge = Annotated[Array, "states ages"]
ByStep = Annotated[Array, "steps states"]

# A sum of probabilities below this is near the end of a float32's range, and has lost some terms.
_UNDERFLOW = 1e-35
# A law is evaluated at least this far beyond the limit, and half as far again as the limit. That
# bears on the accuracy of the mass of its tail, whose remainder is only estimated.
_LEAST_BEYOND = 32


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
        ended = followed & (paths != jnp.roll(paths, -1, 1))
        censored, overtime = live & ~followed, live & (ages >= num_ages)
        kinds = jnp.stack([ended, censored, overtime], -1).astype(jnp.int32)
        counts = jnp.zeros((num_states, num_ages, 3), jnp.int32)
        counts = counts.at[paths, jnp.minimum(ages, num_ages - 1)].add(kinds).astype(float)
        return cls(counts[..., 0], counts[..., 1], counts[:, -1, 2])


class DurationTable(NamedTuple):
    """The log probabilities that a segment ends at each age, and that it reaches each age."""

    ends: ByAge
    reaches: ByAge
    stays: Array  #: the log chance of one more step, from the last age on

    @classmethod
    def of(cls, log_probs: Annotated[Array, "states values"], max_duration: int) -> Self:
        """The table of a law, given its log probabilities of 1, 2, ..., :meth:`span` steps."""
        lumped = whole_numbers.with_tail(log_probs, max_duration + 1)
        hazard = 1 / (max_duration + 1)
        # Where the sum underflows, its first term stands for it.
        sums = tail_sums(jnp.exp(lumped))
        reaches = jnp.where(sums > _UNDERFLOW, jnp.log(jnp.maximum(sums, _UNDERFLOW)), lumped)
        return cls(lumped.at[:, -1].add(math.log(hazard)), reaches, jnp.log1p(-hazard))

    @staticmethod
    def span(max_duration: int) -> int:
        """How many durations a table is made from."""
        return max_duration + max(max_duration // 2, _LEAST_BEYOND)

    def log_prob(self, spells: Spells) -> PerAtom:
        parts = spells.ended * self.ends + spells.censored * self.reaches
        return parts.sum(1) + spells.overtime * self.stays


class FilteredAges(NamedTuple):
    """Log masses. Each step's are relative to the sum of ``levels`` so far."""

    levels: Annotated[Array, "steps"]
    predicted: ByStep  #: of being in each state, before the step's observation
    entries: ByStep  #: of a segment that begins at this step, before its observation
    exits: ByStep  #: of a segment that ends with this step
    oldest: ByStep  #: of the segments at the last age, without the probability of reaching it
    emissions: ByStep  #: less the step's level
