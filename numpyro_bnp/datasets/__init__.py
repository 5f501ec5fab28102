"""The small tables of the manual and the examples. ``README.md`` here credits each one."""

from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["load"]


def load(name: str) -> "pd.DataFrame":
    """Read one of the small tables that come with the package.

    :param name: the name of the table, such as ``"penguins"`` or ``"galaxies"``.
    :return: a pandas data frame, in which missing cells are NaN.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> bnp.datasets.load("galaxies").shape
    (82, 1)
    """
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    found = (file for file in files(__name__).iterdir() if file.name.endswith(".csv"))
    tables = {file.name.removesuffix(".csv"): file for file in found}
    if name not in tables:
        raise ValueError(f"There is no table named {name!r}. The tables are {sorted(tables)}.")
    with tables[name].open("rb") as file:
        return pd.read_csv(file)
