"""Limits other than truncations, such as the longest duration that a likelihood tabulates.

A limit that the model leaves *open* starts from a default. ``fit`` doubles it for as long as a term
says that its labels overrun it, just as it does an open truncation. The draws of such a fit have
the site ``<measure>_<argument>_limits``, which lists the limits that were tried. NumPyro's tools
trace the draws, so the length of that list is what tells the model how often to double.
"""

from collections.abc import Mapping

import numpy as np

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.primitives import WithTruncations
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input

_SUFFIX = "_limits"


def name_of(measure: Measure, argument: str) -> str:
    """The name of the limit that this argument sets, for the likelihoods over a measure."""
    return f"{measure.name}_{argument}{_SUFFIX}"


def is_limit(name: str) -> bool:
    """Whether the name of something that binds is that of a limit, and not of a measure."""
    return name.endswith(_SUFFIX)


def describe(name: str) -> str:
    """What messages call a limit, such as ``P_max_duration``."""
    return name.removesuffix(_SUFFIX)


def among(draws: Mapping[str, Input]) -> dict[str, int]:
    """By name, the limits that these draws were made with, if they had been raised."""
    found = {name: np.asarray(x) for name, x in draws.items() if is_limit(name)}
    return {name: int(x.max()) for name, x in found.items() if x.dtype.kind == "i"}


def open_limit(measure: Measure, argument: str, default: int) -> int:
    """The default, unless the fit that is running, or that made the present draws, raised it."""
    name, tried = name_of(measure, argument), [default]
    raising = (x for x in compat.active_handlers() if isinstance(x, WithTruncations))
    least = max((handler.sizes.get(name, 0) for handler in raising), default=0)
    drawn = compat.substituted(name)
    while tried[-1] < least or (drawn is not None and len(tried) < np.shape(drawn)[-1]):
        tried.append(2 * tried[-1])
    if len(tried) > 1:
        measure.names.record(name, np.array(tried, np.int32))
    return tried[-1]
