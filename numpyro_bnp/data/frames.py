"""A data frame's cells as numbers, once the type of each column is known."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_bnp.core.table import CATEGORY, COUNT, Column, Schema, Table
from numpyro_bnp.data import checks, text_columns
from numpyro_bnp.data.spelling import Notation
from numpyro_bnp.types import Input

if TYPE_CHECKING:
    import pandas as pd

# The type of a column of Python objects, by what pandas infers that they are.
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
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"as_table: two columns are named {name!r}. Rename one.")
    return frame


def typed(cells: "pd.Series") -> "pd.Series":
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


def finite_numbers(name: Hashable, cells: "pd.Series") -> np.ndarray:
    """The cells as floats, with NaN in the gaps."""
    import pandas as pd

    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = np.isinf(numbers) | (np.isnan(numbers) & cells.notna().to_numpy())
    if bad.any():
        raise ValueError(
            f"Column {name!r} must hold finite numbers, but has {cells[bad].tolist()[0]!r} in "
            f"row {cells.index[bad.argmax()]}. Correct it, or make it missing."
        )
    return numbers


def _encode(column: Column, cells: "pd.Series") -> np.ndarray:
    cells, notation = typed(cells), Notation(column.decimal, column.unit)
    with text_columns.naming(column.name, cells):
        if column.kind == CATEGORY:
            cells = text_columns.respelled(cells, column.levels, notation)
        elif text_columns.strings(cells):
            cells, _ = text_columns.as_numbers(cells, notation)
    if column.kind != CATEGORY:
        numbers = finite_numbers(column.name, cells)
        if column.kind == COUNT:
            cure = "Correct it, or give its type as 'number'."
            checks.whole(f"Column {column.name!r}, a count,", np.nan_to_num(numbers), cure=cure)
        return numbers - column.origin
    codes, found = cells.factorize()
    places = {level: place for place, level in enumerate(column.levels)}
    if unseen := [level for level in found.tolist() if level not in places]:
        raise ValueError(
            f"Column {column.name!r} has the level {unseen[0]!r}, which the fitted table did not "
            f"have ({column}). Make those cells missing, or fit with a pd.Categorical that lists "
            "it."
        )
    return np.array([*map(places.get, found.tolist()), np.nan], float)[codes]


def _levels(schema: Schema) -> set[tuple[Hashable, tuple]]:
    return {(column.name, column.levels) for column in schema}


def encode_like(frame: Input, schema: Schema) -> Table:
    """The rows of a frame or a table, with the columns and the levels of ``schema``."""
    if isinstance(frame, Table) and _levels(frame.earlier_columns) <= _levels(schema):
        frame = frame.as_read_earlier()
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


def encode_new_rows(frame: Input, fitted: Table) -> Table:
    """As :func:`encode_like`, but keeping the earlier reading of the fitted table's columns too."""
    table = encode_like(frame, fitted.schema)
    if fitted.earlier_columns and not isinstance(frame, Table):
        with contextlib.suppress(ValueError):  # a spelling that the fitted rows did not have
            return table.with_earlier_reading(encode_like(frame, fitted.earlier_columns))
    return table
