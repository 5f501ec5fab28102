"""Warnings that point at the user's own line."""

import inspect
import warnings

_LIBRARIES = {"numpyro_bnp", "numpyro", "jax", "contextlib", "functools"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest caller outside the libraries, as NumPyro's ``find_stack_level`` does.

    No fixed ``stacklevel`` serves, since a function and a fit's method reach one check by paths of
    different lengths.
    """
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
