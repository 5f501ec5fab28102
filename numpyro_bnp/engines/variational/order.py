"""A test of whether the rows of a stream come in random order."""

import jax
import numpy as np
from scipy.special import rel_entr

from numpyro_bnp.core.types import PyTree

# Rows are compared with the first ones in blocks of at least this many.
_BLOCK_ROWS = 256
# A log likelihood ratio above this has a chance of about 1e-14 in one comparison of shuffled rows.
_MOST_NATS = 30.0


def _columns(arrays: PyTree) -> np.ndarray:
    leaves = (np.asarray(x) for x in jax.tree.leaves(arrays))
    return np.concatenate([x.reshape(len(x), x[:1].size) for x in leaves], 1)


class OrderTest:
    """Compares how often each column is at most its quartiles, in later rows and in the first.

    Each comparison is the likelihood ratio test of a two-by-two table, which holds for any law.
    """

    def __init__(self, first: PyTree) -> None:
        x = _columns(first)
        self.cuts = np.sort(x, 0)[(np.array([0.25, 0.5, 0.75]) * len(x)).astype(int)]
        self.first_size, self.first_below = len(x), self._below(x)
        self.size, self.below = 0, 0 * self.first_below
        #: The number of a column that has failed the test, counting through all the arrays.
        self.failed: int | None = None

    def _below(self, x: np.ndarray) -> np.ndarray:
        return (x <= self.cuts[:, None]).sum(1)

    def add(self, arrays: PyTree) -> None:
        if self.failed is not None or not len(jax.tree.leaves(arrays)[0]):
            return
        x = _columns(arrays)
        self.size, self.below = self.size + len(x), self.below + self._below(x)
        if self.size < min(_BLOCK_ROWS, self.first_size):
            return
        share = (self.below + self.first_below) / (self.size + self.first_size)

        def surprise(size: int, below: np.ndarray) -> np.ndarray:
            return rel_entr(below, size * share) + rel_entr(size - below, size * (1 - share))

        nats = (surprise(self.size, self.below) + surprise(self.first_size, self.first_below)).max(
            0
        )
        self.size, self.below = 0, 0 * self.below
        if nats.max() > _MOST_NATS:
            self.failed = int(nats.argmax())
