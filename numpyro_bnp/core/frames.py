"""Reading a data frame: what kind each column is, and its cells as numbers."""

from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtr

from numpyro_bnp.core import checks, spelling, text_columns
from numpyro_bnp.core.spelling import Notation
from numpyro_bnp.core.table import CATEGORY, COUNT, NUMBER, Column, Schema, Table
from numpyro_bnp.core.text_columns import FEW_VALUES
from numpyro_bnp.core.types import Input

if TYPE_CHECKING:
    import pandas as pd

_IGNORE = "ignore"
# Integers are counts if they start at or below the first number, and end at or below the second.
# Others, such as years and weights in grams, are far from any mixture of a few Poisson laws.
_LOWEST_COUNT, _HIGHEST_COUNT = 5, 100
# No mixture of Poisson laws has a variance below its mean. Integers are therefore numbers if the
# ratio is below the first number, and a Poisson sample is so narrow with less than this chance.
_LEAST_DISPERSION, _BY_CHANCE = 0.7, 1e-3
_MOST_LEVELS = 1000
# Integers number the rows if a measurement over their range has no ties with less than this chance.
_NO_TIES = 1e-5
# A number is centred if its median is this many times its distance to most other cells.
_FAR_FROM_ZERO = 1000
_TIMES = "date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"
_INFERRED = {
    "boolean": "boolean",
    "integer": "Int64",
    "floating": float,
    "mixed-integer-float": float,
    "decimal": float,
}


def _from_narwhals(column: Any) -> Any:
    """A pandas array. Narwhals' own ``to_pandas`` would need PyArrow."""
    import narwhals
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    if column.dtype == narwhals.Enum:
        return pd.Categorical(column.to_list(), column.dtype.categories)
    # Polars lists the levels of all its categoricals together, so only those that occur count.
    if column.dtype == narwhals.Categorical:
        return pd.Categorical(column.to_list())
    return pd.Series(column.to_list()) if column.dtype.is_nested() else pd.array(column.to_list())


def as_frame(frame: Input) -> "pd.DataFrame":
    import narwhals
    import pandas as pd

    if isinstance(frame, Table):
        return frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        frame = narwhals.from_native(frame, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise ValueError(
            "as_table needs the rows themselves, but this data frame is lazy. Collect it first, as "
            "frame.collect() does in Polars."
        )
    if isinstance(frame, narwhals.DataFrame):
        frame = {column.name: _from_narwhals(column) for column in frame.iter_columns()}
    if isinstance(frame, Mapping) and not any(map(np.ndim, frame.values())):  # a single row
        frame = [frame]
    frame = pd.DataFrame(frame.toarray() if hasattr(frame, "toarray") else frame)
    if frame.empty:
        raise ValueError(f"as_table needs rows and columns, but got the shape {frame.shape}.")
    for name in frame.columns[frame.columns.duplicated()]:
        raise ValueError(f"as_table: two columns are named {name!r}. Rename one.")
    return frame


def _typed(cells: "pd.Series") -> "pd.Series":
    """Give a column of Python numbers or booleans, or one of Arrow's, its own type in pandas."""
    import narwhals
    import pandas as pd

    if isinstance(cells.dtype, pd.ArrowDtype):
        kind = narwhals.from_native(cells, series_only=True).dtype
        if kind == narwhals.Categorical:
            return pd.Series(pd.Categorical(cells.tolist()), cells.index)
        if kind.is_float() or kind == narwhals.Decimal:  # Arrow does not take NaN for a gap
            return pd.Series(cells.to_numpy(float, na_value=np.nan), cells.index)
    if cells.dtype == object and (found := pd.api.types.infer_dtype(cells)) in _INFERRED:
        return cells.where(cells.notna(), np.nan).astype(_INFERRED[found])
    return cells


def _numbers(name: Hashable, cells: "pd.Series") -> np.ndarray:
    import pandas as pd

    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = np.isinf(numbers) | (np.isnan(numbers) & cells.notna().to_numpy())
    if bad.any():
        raise ValueError(
            f"Column {name!r} must hold finite numbers, but has {cells[bad].tolist()[0]!r} in "
            f"row {cells.index[bad.argmax()]}. Correct it, or make it missing."
        )
    return numbers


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
    """Row numbers are close yet untied, in any order and after most rows were dropped."""
    if len(cells) <= FEW_VALUES or not cells.is_unique:
        return False
    span = int(cells.max()) - int(cells.min()) + 1
    return chance_of_no_ties(len(cells), float(span)) < _NO_TIES


def _guess_kind(name: Hashable, cells: "pd.Series") -> str:
    if cells.dtype == "category":
        return CATEGORY
    present = cells.dropna()
    if cells.dtype.kind not in "iuf":
        distinct = present.nunique()
        if distinct > max(FEW_VALUES, len(present) / 2):
            fault = f"looks like an identifier, with {distinct} values such as {present.iloc[0]!r}"
            raise _refuse(name, fault, "If they are levels, give its type as 'category'.")
        return CATEGORY
    numbers = _numbers(name, present)
    if np.isin(numbers, [0, 1]).all():
        return CATEGORY
    # pandas makes floats of integers that have gaps.
    if cells.dtype.kind == "f" and not (cells.hasnans and (numbers % 1 == 0).all()):
        return NUMBER
    low, high = int(numbers.min()), int(numbers.max())
    if _numbers_the_rows(present):
        fault = (
            f"looks like an identifier, as it numbers the rows: its {len(present)} cells run from "
            f"{low} to {high} without a tie"
        )
        raise _refuse(name, fault, "If it is a measurement, give its type as 'number'.")
    small = 0 <= low <= _LOWEST_COUNT and high <= _HIGHEST_COUNT
    return COUNT if small and not _too_narrow_for_poisson(numbers) else NUMBER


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
    for cell in cells.dropna().iloc[:1].tolist():
        if (
            (timed and kind != CATEGORY)
            or cells.dtype.kind == "c"
            or not isinstance(cell, Hashable)
        ):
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
    if kind is not None or cells.dtype == "category":
        return kind is not None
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
    low, middle, high = np.nanquantile(_numbers(name, cells), [0.1, 0.5, 0.9], method="nearest")
    far = kind == NUMBER and abs(middle) > _FAR_FROM_ZERO * (high - low)
    return Column(name, kind, (), float(middle) * far, cells.dtype, *notation)


def _encode(column: Column, cells: "pd.Series") -> np.ndarray:
    cells, notation = _typed(cells), Notation(column.decimal, column.unit)
    with text_columns.naming(column.name, cells):
        if column.kind == CATEGORY:
            cells = text_columns.respelled(cells, column.levels, notation)
        elif text_columns.strings(cells):
            cells, _ = text_columns.as_numbers(cells, notation)
    if column.kind != CATEGORY:
        numbers = _numbers(column.name, cells)
        if column.kind == COUNT:
            cure = "Correct it, or give its type as 'number'."
            checks.whole(f"Column {column.name!r}, a count,", np.nan_to_num(numbers), cure=cure)
        return numbers - column.origin
    codes, found = cells.factorize()
    places = {level: place for place, level in enumerate(column.levels)}
    for level in (level for level in found.tolist() if level not in places):
        raise ValueError(
            f"Column {column.name!r} has the level {level!r}, which the fitted table did not have "
            f"({column}). Make those cells missing, or fit with a pd.Categorical that lists it."
        )
    return np.array([*map(places.get, found.tolist()), np.nan], float)[codes]


def _choose_schema(frame: "pd.DataFrame", types: Mapping[Hashable, str]) -> Schema:
    kinds = NUMBER, COUNT, CATEGORY, _IGNORE
    for name, kind in types.items():
        if name not in frame.columns:
            raise ValueError(f"types= names {name!r}, but the columns are {list(frame.columns)}.")
        if kind not in kinds:
            raise ValueError(f"types[{name!r}] must be one of {kinds}, but is {kind!r}.")
    kept = {name: _typed(frame[name]) for name in frame.columns if types.get(name) != _IGNORE}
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


def encode_like(frame: Input, schema: Schema) -> Table:
    """The rows of a frame or a table, with the columns and the levels of ``schema``."""
    if isinstance(frame, Table) and frame.schema == schema:
        return frame
    if isinstance(frame, Table) and (checks.is_traced(frame) or frame.ndim != 2):
        raise ValueError(
            "This table has other columns, levels or types than the one that was fitted. Make it "
            "with as_table(frame, like=fitted_table)."
        )
    frame, names = as_frame(frame), [column.name for column in schema]
    if list(frame.columns) == list(range(len(names))) and 0 not in names:  # they have no names
        frame = frame.set_axis(names, axis=1)
    if absent := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"The new rows lack the columns {absent} of the fitted table. Rename theirs, "
            f"{list(frame.columns)}, or add those with every cell missing."
        )
    values = np.empty((len(frame), len(schema)))
    for j, column in enumerate(schema):
        values[:, j] = _encode(column, frame[column.name])
    return Table(values, schema, frame.index)


def as_table(
    frame: Input,
    like: Table | None = None,
    *,
    types: Mapping[Hashable, str] | None = None,
    verbose: bool = True,
) -> Table:
    """Encode a data frame of mixed columns, with any cell missing, for ``families.Columns``.

    Each column becomes a number, a count or a category, by these rules:

    - Floats are numbers. Whole floats with gaps count as integers.
    - Booleans, strings, categoricals and columns of only 0 and 1 are categories.
    - Integers are counts if their least is from 0 to 5 and their greatest is at most 100, unless
      they clearly vary less than Poisson counts would. Otherwise they are numbers.
    - Text that spells numbers, such as ``12,5`` or ``$1,000`` with ``NA`` in the gaps, counts as
      those numbers. Levels that differ only by spaces, or words only by case, are one level, and a
      blank is a gap. Text that could be read in two ways is refused.
    - Identifiers and dates are refused.

    :param frame: a data frame of pandas, Polars, PyArrow or any other library that Narwhals reads;
        or a dict of columns; or an array shaped ``(rows, columns)``.
    :param like: a table whose encoding to use, for new rows. Columns are matched by name, and any
        others are left out. By default the encoding is chosen from ``frame``.
    :param types: a dict from a column's name to ``"number"``, ``"count"``, ``"category"`` or
        ``"ignore"``, which overrides the rules. Under ``"category"``, every spelling is a level of
        its own. It cannot be given with ``like``.
    :param verbose: whether to print the type that each column was given.
    :return: a :class:`Table` shaped ``(rows, columns)``.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> frame = {"mass": [3.2, None, 4.5], "eggs": [0, 2, 3], "island": ["a", "b", "a"]}
    >>> table = bnp.as_table(frame)
    Table of 3 rows:
      mass    number (1 missing)
      eggs    count
      island  category: a, b
    >>> table.values[2].tolist()
    [4.5, 3.0, 0.0]
    """
    if like is not None:
        if not isinstance(like, Table) or types:
            raise ValueError(
                "like= takes a result of as_table, whose types then hold. Omit types=."
            )
        return encode_like(frame, like.schema)
    if isinstance(frame, Table) and not types:
        return frame
    frame = as_frame(frame)
    table = encode_like(frame, _choose_schema(frame, types or {}))
    if verbose:
        print(table)
    return table
