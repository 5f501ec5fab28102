"""The table of a fit's ``summary``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from numpyro_bnp.posterior.angles import centred
from numpyro_bnp.posterior.columns import entry_names
from numpyro_bnp.posterior.mixing import Series, named_interval

if TYPE_CHECKING:
    import pandas as pd

# A summary lists the entries of a site only if it has at most this many, which fit on a screen.
_MOST_ENTRIES = 50


def by_entry(draws: Mapping[str, np.ndarray]) -> dict[str, Series]:
    """The draws of each entry of the smaller sites. They lead with axes of chains and draws."""
    return {
        entry: x[:, :, *i]
        for name, x in draws.items()
        if x[0, 0].size <= _MOST_ENTRIES
        for entry, i in zip(entry_names(name, x.shape[2:]), np.ndindex(x.shape[2:]), strict=True)
    }


def describe(
    series: Mapping[str, Series], prob: float, angles: Mapping[str, float] = {}
) -> "pd.DataFrame":
    """The mean, the standard deviation and a central interval of each quantity.

    :param angles: the start of each site that is an angle.
    """
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    rows = []
    with np.errstate(invalid="ignore"):  # the fit has named any site that is not finite
        for name, draws in series.items():
            mean, x = centred(np.ravel(draws).astype(float), angles.get(name.partition("[")[0]))
            rows.append({"mean": mean, "sd": x.std()} | named_interval(x, prob))
    return pd.DataFrame(rows, list(series), dtype=float)
