"""A fit's own copies of its data, which later changes by the user cannot reach."""

import copy

import numpy as np

from numpyro_bnp.types import Input

# A fit keeps its own copy of an array up to this size. A larger one would double its memory.
_MOST_COPIED_BYTES = 2**26


def is_too_large_to_copy(x: Input) -> bool:
    """Whether ``x`` is an array or a data frame that a fit must share with the user."""
    if hasattr(x, "memory_usage"):  # pandas
        return np.sum(x.memory_usage()) > _MOST_COPIED_BYTES
    if isinstance(x, np.ndarray) or hasattr(x, "toarray"):
        return isinstance(x, np.memmap) or x.size * x.dtype.itemsize > _MOST_COPIED_BYTES
    return False


def own_copy(x: Input) -> Input:
    """A copy of an array, a data frame or a list of numbers. Anything else is left."""
    if isinstance(x, type) or is_too_large_to_copy(x):
        return x
    if isinstance(x, np.ndarray) or hasattr(x, "memory_usage") or hasattr(x, "toarray"):
        return x.copy()
    return copy.deepcopy(x) if isinstance(x, list) and _are_numbers(x) else x


def _are_numbers(x: list[Input]) -> bool:
    return bool(x) and (_are_numbers(x[0]) if isinstance(x[0], list) else np.isscalar(x[0]))
