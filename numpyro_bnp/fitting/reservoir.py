"""Draws from a run of unknown length, in bounded memory."""

import jax
import numpy as np

from numpyro_bnp.engines.gibbs.chains import Draw
from numpyro_bnp.posterior.mixing import evenly_spread

# This share of the sweeps so far is dropped as further warm-up, once there are draws to spare. So
# the warm-up grows with the run, at the cost of a quarter of its effective sample size.
_DROPPED_SHARE = 0.25


class Reservoir:
    """Between ``size`` and twice as many evenly spaced draws of each chain.

    When it is full, every second draw goes and the spacing doubles. What it holds depends only on
    the number of sweeps so far, and not on how they were divided among calls.
    """

    def __init__(self, size: int) -> None:
        self.size, self.spacing = size, 1
        self.sweeps: list[int] = []  #: of each draw, counted from 1
        self._leaves: list[list[np.ndarray]] = []

    def __len__(self) -> int:
        return len(self.sweeps)

    @property
    def room(self) -> int:
        """How many draws can surely be added before the spacing changes."""
        return 2 * self.size - len(self)

    def add(self, block: Draw, last: int) -> None:
        """:param block: shaped (chains, draws, ...), and ending with the sweep ``last``."""
        leaves, self._tree = jax.tree.flatten(block)
        count = leaves[0].shape[1]
        sweeps = self.sweeps + [last - self.spacing * i for i in reversed(range(count))]
        kept = self._leaves + [[x[:, i].copy() for x in leaves] for i in range(count)]
        # Drop the early draws, but only those beyond the number that is needed.
        early = int(np.searchsorted(sweeps, _DROPPED_SHARE * last, "right"))
        first = max(min(early, len(sweeps) - self.size), 0)
        if len(sweeps) - first >= 2 * self.size:
            self.spacing *= 2
        picks = [i for i in range(first, len(sweeps)) if sweeps[i] % self.spacing == 0]
        self.sweeps, self._leaves = [sweeps[i] for i in picks], [kept[i] for i in picks]

    def draws(self, most: int | None = None) -> Draw:
        """All the draws, or this many at nearly even steps, shaped (chains, draws, ...)."""
        picks = evenly_spread(len(self), most or len(self))
        columns = zip(*(self._leaves[i] for i in picks), strict=True)
        return jax.tree.unflatten(self._tree, [np.stack(x, 1) for x in columns])

    @classmethod
    def holding(cls, size: int, spacing: int, draws: Draw, last: int) -> "Reservoir":
        """The reservoir that had all these ``draws`` after ``last`` sweeps."""
        new = cls(size)
        new.spacing = spacing
        new.add(draws, last - last % spacing)
        return new
