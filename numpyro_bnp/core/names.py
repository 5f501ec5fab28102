"""The names of groups and of levels, which the draws keep so that each keeps its number.

A measure that is indexed by names records them as the site ``<measure>_group_names``. The levels of
a table are recorded as ``<measure>_level_names``, unless the base holds them. Each site has a row
of UTF-8 bytes for each name, since every engine can carry an array of numbers.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_bnp.core.table import CATEGORY, Column, Schema, Table
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.data.frames import as_frame, encode_like
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input

Encoded: TypeAlias = Annotated[Any, "names bytes"]

_SITE = re.compile(r"(.*)_(?:group_names(?:_\d+)?|level_names)")
_BETWEEN = "\x1f"  # a column and its level: ASCII's separator of units


def measure_of(site: str) -> str | None:
    """The measure whose names this site holds, if it holds any."""
    return match[1] if (match := _SITE.fullmatch(site)) else None


def site_of_groups(measure: str, axis: int = 0) -> str:
    return f"{measure}_group_names_{axis}" if axis else f"{measure}_group_names"


def among(draws: Mapping[str, Input]) -> dict[str, Encoded]:
    """The sites that hold names, without any axes of draws."""
    return {site: _first(x) for site, x in draws.items() if measure_of(site)}


def _first(draws: Encoded) -> Encoded:
    draws = draws if checks.is_traced(draws) else np.asarray(draws)
    return draws[(0,) * (draws.ndim - 2)]


def encode(names: Iterable[object]) -> Encoded:
    texts = np.array([str(name).encode() for name in names], "S")
    return texts.view(np.uint8).reshape(len(texts), texts.itemsize)


def decode(names: Encoded) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode() for row in np.asarray(names, np.uint8)]


def encode_levels(schema: Schema) -> Encoded:
    """Each level after its column's name. Columns of 0 and 1 need none, and are left out."""
    columns = (column for column in schema if column.levels != (0, 1))
    return encode(f"{x.name}{_BETWEEN}{level}" for x in columns for level in x.levels)


def require_same(what: str, then: Mapping[str, Encoded], now: Mapping[str, Encoded]) -> None:
    """Refuse names other than those that were stored, or in another order."""
    for site in sorted(then.keys() & now.keys()):
        old, new = ([x.replace(_BETWEEN, ": ") for x in decode(y[site])] for y in (then, now))
        if old != new:
            first = next((i for i, x in enumerate(old) if new[i : i + 1] != [x]), len(old))
            raise ValueError(
                f"{what} does not match this model: {site!r} has the names {old[first:][:3]} there "
                f"and {new[first:][:3]} here. Use the names of the fit, in the same order."
            )


@dataclass(frozen=True)
class Names:
    """What one run of a model has seen of a measure's names, which all its copies share.

    All compare equal, so that they never decide what JAX compiles.
    """

    by_site: dict[str, Encoded] = field(default_factory=dict, compare=False)

    def _known(self, site: str) -> Encoded | None:
        found = self.by_site.get(site, compat.substituted(site))
        return None if found is None else _first(found)

    def record(self, site: str, names: Encoded) -> None:
        """Record a site once in a run, however many copies of the measure ask."""
        if site not in self.by_site:
            self.by_site[site] = names
            with compat.outside_plates(and_scopes=True):
                numpyro.deterministic(site, names)

    def numbers(self, measure: str, axis: int, groups: Input, size: int) -> Any:
        """The number of each named group along an axis of this size, as it was in the fit."""
        what = f"The index into measure {measure!r}"
        site = site_of_groups(measure, axis)
        if (known := self._known(site)) is None or len(known) != size:
            numbers = inputs.index(what, groups, size)
            self.record(site, encode(inputs.levels(groups)))
            return numbers
        self.record(site, known)
        own, places = inputs.levels(groups), inputs.index(what, groups)
        if checks.is_traced(known):  # as under Predictive, where only -1 can mark an unseen name
            asked = encode(own)
            width = max(asked.shape[1], known.shape[1])
            new, old = (jnp.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in (asked, known))
            same = (new[:, None] == old).all(-1)
            return jnp.where(same.any(1), same.argmax(1), -1)[places]
        fitted = {name: number for number, name in enumerate(decode(known))}
        numbers = np.array([fitted.get(str(name), -1) for name in own], np.int32)[places]
        if (numbers < 0).any():
            raise ValueError(
                f"{what} names the group {own[places[numbers < 0][0]]!r}, which the fit did not "
                f"have. Its {size} groups begin with {list(fitted)[:5]}. For a new group, get "
                "draws from numpyro_bnp.sample_local."
            )
        return numbers

    def with_fitted_levels(self, measure: str, rows: Input) -> Input:
        """A table or a data frame, in which each level has the number that it had in the fit."""
        known = self._known(f"{measure}_level_names")
        if known is None or checks.is_traced(known):
            return rows
        levels: dict[str, list[str]] = {}
        for name, _, level in (entry.partition(_BETWEEN) for entry in decode(known)):
            levels.setdefault(name, []).append(level)

        def as_fitted(column: Column, seen: Iterable[Any]) -> Column:
            if str(column.name) not in levels:
                return column
            own = {str(level): level for level in seen}
            fitted = tuple(own.get(level, level) for level in levels[str(column.name)])
            return column._replace(kind=CATEGORY, levels=fitted)

        if isinstance(rows, Table):
            return encode_like(rows, tuple(as_fitted(x, x.levels) for x in rows.schema))
        columns = as_frame(rows).items()
        schema = (as_fitted(Column(name, dtype=x.dtype), x.unique()) for name, x in columns)
        return encode_like(rows, tuple(schema))

    def record_levels(self, measure: str, table: Table) -> None:
        if len(levels := encode_levels(table.schema)):
            self.record(f"{measure}_level_names", levels)
