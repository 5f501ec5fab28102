"""Moves of unconstrained scalars to one of several values, which are scored as one batch.

An array holds independent scalars. Its candidates and their scores have one more axis, in front.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.types import Key, Shape

#: A slice step has this many brackets, so the last is 16,000 times as narrow as the first. If none
#: gives a point in the slice, the value stays where it was. So this bears only on mixing.
NUM_BRACKETS = 15


class Candidates(NamedTuple):
    """Shifts from the present value, of which the first is zero, and the rule to choose one."""

    shifts: Array
    #: How far the slice lies below the present log density. With ``None``, the best shift wins.
    depth: Array | None = None

    @classmethod
    def of_slice(cls, key: Key, shape: Shape, width: float) -> Self:
        """A step of slice sampling, with two uniform points from each bracket.

        The first bracket is placed at random. Each later one is the half of the last that holds the
        present value, which is one of the ways to shrink in Neal (2003). A point of a bracket would
        have had the same brackets up to that one, so the step is reversible.
        """
        u = open_uniform(key, (2 * NUM_BRACKETS + 2, *shape))
        parts = 2.0 ** np.arange(NUM_BRACKETS).repeat(2).reshape(-1, *(1 for _ in shape))
        shifts = width / parts * (u[2:] - u[0] * parts % 1)
        return cls(jnp.concatenate([jnp.zeros((1, *shape)), shifts]), -jnp.log(u[1]))

    @classmethod
    def of_ladder(cls, shape: Shape, longest: float, ratio: float, rungs: int) -> Self:
        """A step uphill, by a shift either way whose length is ``longest / ratio ** i``."""
        lengths = longest / ratio ** np.arange(rungs)
        shifts = np.r_[0.0, lengths, -lengths].reshape(-1, *(1 for _ in shape))
        return cls(jnp.asarray(shifts + np.zeros(shape)))

    def of_scalars(self, index: int | slice) -> Self:
        """The candidates of these scalars alone."""
        return jax.tree.map(lambda x: x[..., index], self)

    def halved(self) -> Self:
        """One point from each bracket in place of two, for a density that is costly."""
        return self._replace(shifts=self.shifts[::2])

    def choose(self, log_densities: Array) -> Array:
        """The number of the chosen shift. One whose log density is NaN is never chosen."""
        gains = log_densities - log_densities[0]
        if self.depth is None:
            return jnp.argmax(jnp.where(gains > 0, gains, 0.0), 0)
        return jnp.argmax((gains >= -self.depth) & (self.shifts != 0), 0)

    def shift(self, log_densities: Array) -> Array:
        """The chosen shift."""
        return jnp.take_along_axis(self.shifts, self.choose(log_densities)[None], 0)[0]
