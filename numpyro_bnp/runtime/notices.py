"""Warnings that point at the user's own line."""

import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path

import jax
import numpyro

_FOLDERS = Path(__file__).parents[1], Path(numpyro.__file__).parent, Path(jax.__file__).parent
_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in _FOLDERS),
    *(str(module.__file__).removesuffix(".py") for module in (contextlib, functools)),
)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest caller outside the libraries, or on Python 3.11 at the caller's caller.

    No fixed ``stacklevel`` serves, since a function and a fit's method reach one check by paths of
    different lengths.
    """
    if sys.version_info >= (3, 12):
        warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)
    else:
        warnings.warn(message, category, stacklevel=3)
