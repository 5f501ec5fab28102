"""The names and types of a site's columns, as the user gave them."""

from typing import Any

import numpy as np

from numpyro_bnp.core.table import Column, Table
from numpyro_bnp.data import checks
from numpyro_bnp.engines.run import Run
from numpyro_bnp.types import Shape


def entry_names(name: str, shape: Shape) -> list[str]:
    """A name such as ``loc[0, 1]`` for each entry of an array. A scalar keeps the plain name."""
    return [f"{name}{list(index)}" for index in np.ndindex(shape)] if shape else [name]


def given_table(run: Run, site: str) -> Table | None:
    """A site's data as a table, if they were a table or a data frame."""
    given: Any = run.given.get(site)
    family = getattr(getattr(run.fn(site), "measure", None), "family", None)
    if given is None:
        return None
    if family is not None and (table := family.as_table(f"Site {site!r}", given)) is not None:
        return table
    value = run.sites[site]["value"]
    if isinstance(given, Table):
        return given.uncentred()
    if hasattr(given, "columns") and np.shape(value)[1:] == (len(given.columns),):
        return Table(value, tuple(map(Column, given.columns)), getattr(given, "index", None))
    return None


def as_any_table(run: Run, site: str) -> Table:
    """A site's data as a table, with a row for each label. Unnamed columns are named after it."""
    if (table := given_table(run, site)) is not None:
        return table
    fn, value = run.fn(site), run.sites[site]["value"]
    shape = run.term(site).rows.value.shape[1:]
    family = fn.measure.family
    schema = None if family is None else family.schema
    names = getattr(family, "names", entry_names(site, shape))
    value = value if checks.is_traced(value) else np.asarray(value)
    values = value.reshape(*value.shape[: value.ndim - len(shape)], len(names))
    return Table(values, schema or tuple(map(Column, names)))
