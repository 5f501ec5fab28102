"""Choosing the type and the levels of each column of a data frame."""

from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import chdtr

from numpyro_bnp.core.table import CATEGORY, COUNT, NUMBER, Column, Schema
from numpyro_bnp.data import spelling, text_columns
from numpyro_bnp.data.frames import finite_numbers, typed
from numpyro_bnp.data.spelling import Notation
from numpyro_bnp.data.text_columns import FEW_VALUES

if TYPE_CHECKING:
    import pandas as pd

_IGNORE = "ignore"

# These numbers decide only a column's default type, which ``types=`` overrides.
# Integers are counts if they start at or below the first number, and end at or below the second.
# Others, such as years and weights in grams, are far from any mixture of a few Poisson laws.
_LOWEST_COUNT, _HIGHEST_COUNT = 5, 100
# No mixture of Poisson laws has a variance below its mean. Integers are therefore numbers if the
# ratio is below the first number, and a Poisson sample is so narrow with less than this chance.
_LEAST_DISPERSION, _BY_CHANCE = 0.7, 1e-3
# Each atom holds a probability for every level, so a column with more is refused.
_MOST_LEVELS = 1000
# Integers number the rows if a measurement over their range has no ties with less than this chance.
_NO_TIES = 1e-5
# A number is centred if its median is this many times the range of its central 80%. Beyond that,
# float32 would keep fewer than four digits of the differences between its cells.
_FAR_FROM_ZERO = 1000
_TIMES = "date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"


def _refuse(name: Hashable, fault: str, otherwise: str) -> ValueError:
    cure = f"Drop it, or pass types={{{name!r}: 'ignore'}}. {otherwise}"
    return ValueError(f"Column {name!r} {fault}. {cure.strip()}")


def _too_narrow_for_poisson(counts: np.ndarray) -> bool:
    """The test of dispersion, whose statistic is about chi-squared under a Poisson law."""
    ratio = counts.var() / counts.mean()
    return ratio < _LEAST_DISPERSION and chdtr(len(counts) - 1, len(counts) * ratio) < _BY_CHANCE


def chance_of_no_ties(size: int, span: float) -> float:
    """The most chance that a sample of this size, from this many possible values, has no ties.

    Ties are least likely under a uniform law, which gives the birthday problem.
    """
    return float(np.prod(1 - np.arange(size) / span))


def _numbers_the_rows(cells: "pd.Series") -> bool:
    """Whether integers have no ties although they lie so close that a measurement would have some.

    Row numbers do that in any order, and even after most of the rows were dropped.
    """
    if len(cells) <= FEW_VALUES or not cells.is_unique:
        return False
    span = int(cells.max()) - int(cells.min()) + 1
    return chance_of_no_ties(len(cells), float(span)) < _NO_TIES


def is_mostly_distinct(cells: "pd.Series") -> bool:
    """Whether a column has too many distinct values to be a category by default."""
    return cells.nunique() > max(FEW_VALUES, cells.count() / 2)


def _guess_kind(name: Hashable, cells: "pd.Series") -> str:
    if cells.dtype == "category":
        return CATEGORY
    present = cells.dropna()
    if cells.dtype.kind not in "iuf":
        if is_mostly_distinct(cells):
            count, first = present.nunique(), present.iloc[0]
            fault = f"looks like an identifier, with {count} values such as {first!r}"
            raise _refuse(name, fault, "If they are levels, give its type as 'category'.")
        return CATEGORY
    numbers = finite_numbers(name, present)
    if np.isin(numbers, [0, 1]).all():
        return CATEGORY
    # pandas makes floats of integers that have gaps.
    if cells.dtype.kind == "f" and not (cells.hasnans and (numbers % 1 == 0).all()):
        return NUMBER
    low, high = int(numbers.min()), int(numbers.max())
    small = 0 <= low <= _LOWEST_COUNT and high <= _HIGHEST_COUNT
    kind = COUNT if small and not _too_narrow_for_poisson(numbers) else NUMBER
    if _numbers_the_rows(present):
        fault = (
            f"looks like an identifier, as it numbers the rows: its {len(present)} cells run from "
            f"{low} to {high} without a tie"
        )
        raise _refuse(name, fault, f"To keep it, pass types={{{name!r}: {kind!r}}}.")
    return kind


def _levels(name: Hashable, cells: "pd.Series") -> tuple[Hashable, ...]:
    if cells.dtype == "category":
        levels = cells.cat.categories.tolist()
    else:
        levels = sorted(cells.dropna().unique().tolist(), key=lambda x: (isinstance(x, str), x))
        if cells.dtype.kind in "biuf" and set(levels) <= {0, 1}:
            levels = [type(levels[0])(level) for level in (0, 1)]
    if len(levels) > _MOST_LEVELS:
        otherwise = "Or else join its rare levels."
        raise _refuse(
            name, f"has {len(levels)} levels, over the limit of {_MOST_LEVELS}", otherwise
        )
    return tuple(levels)


def _require_scalars(name: Hashable, cells: "pd.Series", kind: str | None) -> None:
    import pandas as pd

    timed = pd.api.types.infer_dtype(cells) in _TIMES or cells.dtype.kind in "mM"
    first = cells.dropna().iloc[:1].tolist()
    if not first:
        return
    complex_or_nested = cells.dtype.kind == "c" or not isinstance(first[0], Hashable)
    if complex_or_nested or (timed and kind != CATEGORY):
        otherwise = "Or else turn it into numbers, as (t - t.min()).dt.days does for dates."
        raise _refuse(name, f"has the type {cells.dtype}, which cannot be modelled", otherwise)


def _require_split(name: Hashable, cells: "pd.Series") -> None:
    """Refuse the lone column that comes of reading a file with the wrong separator."""
    for separator in ";\t|":
        if separator in str(name) and cells.dtype.kind not in "biuf":
            raise ValueError(
                f"The only column is {name!r}, so its file was not split into columns. Read it "
                f"with that separator, as pd.read_csv(path, sep={separator!r}) does."
            )


def _as_written(name: Hashable) -> str:
    return f"To take every spelling as a level, pass types={{{name!r}: 'category'}}."


def _is_text_for_numbers(name: Hashable, cells: "pd.Series", kind: str | None) -> bool:
    if kind == CATEGORY or not text_columns.strings(cells):
        return False
    if kind is not None:
        return True
    if cells.dtype == "category":
        return False
    with text_columns.naming(name, cells, _as_written(name)):
        text_columns.refuse_dates(cells)
        return text_columns.holds_numbers(cells)


def _describe(
    name: Hashable, cells: "pd.Series", kind: str | None, numeric: bool, marks: Collection[str]
) -> Column:
    """Choose how to encode a column.

    :param kind: the type that the user gave it, if any.
    :param numeric: whether it is text that stands for numbers.
    :param marks: the strings that mark gaps in all such columns.
    """
    notation = Notation()
    with text_columns.naming(name, cells, "" if kind else _as_written(name)):
        if numeric:
            cells, notation = text_columns.as_numbers(cells)
        elif kind is None and text_columns.strings(cells):
            cells = text_columns.as_levels(cells, marks)
    if not cells.count():
        raise _refuse(name, "has no values", "")
    kind = kind or _guess_kind(name, cells)
    if kind == CATEGORY:
        return Column(name, kind, _levels(name, cells), 0.0, cells.dtype, *notation)
    numbers = finite_numbers(name, cells)
    low, middle, high = np.nanquantile(numbers, [0.1, 0.5, 0.9], method="nearest")
    far = kind == NUMBER and abs(middle) > _FAR_FROM_ZERO * (high - low)
    return Column(name, kind, (), float(middle) if far else 0.0, cells.dtype, *notation)


def choose_schema(frame: "pd.DataFrame", types: Mapping[Hashable, str]) -> Schema:
    """How to encode each column that is not ignored. ``types`` are those that the user gave."""
    kinds = NUMBER, COUNT, CATEGORY, _IGNORE
    for name, kind in types.items():
        if name not in frame.columns:
            raise ValueError(f"types= names {name!r}, but the columns are {list(frame.columns)}.")
        if kind not in kinds:
            raise ValueError(f"types[{name!r}] must be one of {kinds}, but is {kind!r}.")
    kept = {name: typed(frame[name]) for name in frame.columns if types.get(name) != _IGNORE}
    if not kept:
        raise ValueError("types= ignores every column. Keep one or more.")
    for name, cells in kept.items():
        if frame.shape[1] == 1 and name not in types:
            _require_split(name, cells)
        _require_scalars(name, cells, types.get(name))
    numeric = [name for name, x in kept.items() if _is_text_for_numbers(name, x, types.get(name))]
    texts = (text for name in numeric for text in text_columns.strings(kept[name]))
    marks = {spelling.fold(text) for text in texts if spelling.is_mark(text)}
    return tuple(
        _describe(name, cells, types.get(name), name in numeric, marks)
        for name, cells in kept.items()
    )
