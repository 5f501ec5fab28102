"""A table of mixed columns as one matrix of numbers, and the way back to a data frame."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.data import checks
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.types import Input, Shape

if TYPE_CHECKING:
    import pandas as pd

NUMBER, COUNT, CATEGORY = "number", "count", "category"
# So many levels fit on one printed line.
_MOST_LEVELS_SHOWN = 6
# Cells within this share of a column's origin are in its own units. A column is centred only if its
# spread is under a tenth of that share, so encoded cells never come so near.
_NEAR_ORIGIN = 0.01


class Column(NamedTuple):
    """How one column is encoded."""

    name: Hashable
    kind: str = NUMBER
    levels: tuple[Hashable, ...] = ()  #: of a category, whose cells hold their places in this
    #: What is subtracted from a number. It is 0 unless float32 could not resolve the column.
    origin: float = 0.0
    dtype: Any = np.dtype(float)  #: that of the data frame's column
    #: Of numbers that came as text, the decimal mark and the sign of currency or percent, if any.
    decimal: str = ""
    unit: str = ""

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.levels[:_MOST_LEVELS_SHOWN]))
        if more := len(self.levels[_MOST_LEVELS_SHOWN:]):
            shown += f" and {more} more"
        if self.levels:
            return f"{self.kind}: {shown}"
        remarks = [f"{self.kind} in {self.unit}" if self.unit else self.kind]
        if self.decimal == ",":
            remarks.append("read with decimal commas")
        if self.origin:
            remarks.append(f"held as the distance from {self.origin:.15g}")
        return ", ".join(remarks)

    def decode(self, cells: np.ndarray) -> "pd.Series":
        import pandas as pd  # ArviZ brings it, but accelerator images may lack both

        whole = not np.isnan(cells).any()
        if self.kind == CATEGORY:
            codes = np.nan_to_num(cells, nan=-1).astype(int)
            column = pd.Series(pd.Categorical.from_codes(codes, self.levels))
            return column.astype(self.dtype) if whole or self.dtype == "category" else column
        column = pd.Series(cells.astype(float) + self.origin)
        if self.dtype.kind in "iu":
            return column.round().astype("int64" if whole else "Int64")
        return column


Schema = tuple[Column, ...]


class Centred(np.ndarray):
    """The cells of a table with a centred column. The type tells them from a user's own array."""


def require_centred(name: str, schema: Schema, values: np.ndarray) -> None:
    """Refuse a bare array that holds a centred column in its own units.

    A table carries its encoding, and needs no such check. An array can be judged only by its cells.
    """
    for column, cells in zip(schema, values.reshape(-1, len(schema)).T, strict=True):
        if column.origin and len(cells := cells[~np.isnan(cells)]):
            if np.median(np.abs(cells - column.origin)) < _NEAR_ORIGIN * abs(column.origin):
                raise ValueError(
                    f"Column {column.name!r} of {name} is not encoded as the table of the base "
                    "was. Pass as_table(rows, like=table)."
                )


@dataclass(frozen=True)
class RowNames:
    """A data frame's index. All compare equal, so that it never decides what JAX compiles."""

    index: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class EarlierReading:
    """The columns that version 0.1.0 read in another way, for the fits that were stored with it.

    All compare equal, as :class:`RowNames` do.
    """

    values: np.ndarray = field(compare=False)
    schema: Schema = field(compare=False)


class Table(Parametric):
    """A data frame encoded as one matrix of numbers, as :func:`as_table` returns it.

    Print it to see the type of each column. Indexing picks rows, and an index shaped
    ``(sequences, steps)`` gives the data of a ``HiddenMarkov`` with several sequences. It is a JAX
    pytree.

    :param values: the cells, shaped ``(rows, columns)``, with NaN in the gaps. A category is held
        as the number of its level. A number whose column lies far from zero is held as its distance
        from that column's median. The attribute ``values`` keeps this array.
    :param schema: a tuple with the name, type and encoding of each column.
    :param index: the index of the data frame, which :meth:`to_frame` restores. By default the rows
        are numbered from 0.
    """

    event_dims = {"values": 1}
    _earlier: EarlierReading | None = None

    def __init__(self, values: Array | np.ndarray, schema: Schema, index: Any = None) -> None:
        self.values, self.schema, self.row_names = values, schema, RowNames(index)

    @property
    def columns(self) -> list[Hashable]:
        """The names of the columns, as a list."""
        return [column.name for column in self.schema]

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Input) -> Self:
        rows = rows if isinstance(rows, slice | Array | tuple) else np.asarray(rows)
        if isinstance(rows, tuple) or (isinstance(rows, np.ndarray) and rows.dtype.kind in "UO"):
            raise IndexError("A table is indexed by rows. Pick its columns before as_table.")
        values = (jnp.asarray(self.values) if isinstance(rows, Array) else self.values)[rows]
        index = self._index()
        keeps = index is not None and isinstance(values, np.ndarray) and values.ndim == 2
        table = self.replace(values=values, row_names=RowNames(index[rows] if keeps else None))
        if self._earlier is None:
            return table
        if not self.earlier_columns or checks.is_traced(rows):
            return table.replace(_earlier=None)
        rows = np.asarray(rows) if isinstance(rows, Array) else rows
        return table.with_earlier_reading(Table(self._earlier.values[rows], self._earlier.schema))

    def _index(self) -> Any:
        """The names of the rows, unless a transformation has changed how many there are."""
        index = self.row_names.index
        return index if index is not None and (len(index),) == self.shape[:-1] else None

    def with_earlier_reading(self, columns: "Table") -> Self:
        """The same table, which keeps these other readings of some of its columns."""
        return self.replace(_earlier=EarlierReading(np.asarray(columns.values), columns.schema))

    @property
    def earlier_columns(self) -> Schema:
        """Those with an earlier reading, unless a transformation has changed the rows."""
        if self._earlier is None or self._earlier.values.shape[:-1] != self.shape[:-1]:
            return ()
        return () if checks.is_traced(self.values) else self._earlier.schema

    def as_read_earlier(self) -> Self:
        """The table in which each column that has an earlier reading takes it."""
        if self._earlier is None or not self.earlier_columns:
            return self
        values, schema = np.array(self.values), list(self.schema)
        for i, column in enumerate(self._earlier.schema):
            place = self.columns.index(column.name)
            values[..., place], schema[place] = self._earlier.values[..., i], column
        return self.replace(values=values, schema=tuple(schema), _earlier=None)

    def as_numbers(self, name: str) -> Any:
        """The columns in their own units, for a family that takes only numbers."""
        if categories := [column.name for column in self.schema if column.kind == CATEGORY]:
            raise ValueError(
                f"{name} has the categories {categories[0]!r}, but must hold only numbers. Use the "
                "base families.Columns, or leave that column out."
            )
        return self.uncentred().values

    def marked_values(self) -> Array | np.ndarray:
        """The cells, as :class:`Centred` if that matters and they are not traced."""
        if checks.is_traced(self.values) or not any(column.origin for column in self.schema):
            return self.values
        return np.asarray(self.values).view(Centred)

    def uncentred(self) -> Self:
        """The table with every number in its own units."""
        origins = np.array([column.origin for column in self.schema])
        schema = tuple(column._replace(origin=0.0) for column in self.schema)
        return self.replace(values=self.values + origins, schema=schema) if origins.any() else self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def to_frame(self, values: Input = None) -> "pd.DataFrame":
        """Decode this table, or other rows with its encoding, into a pandas data frame.

        :param values: encoded rows, such as predictions, shaped ``(..., columns)``. The leading
            axes are flattened. The default is the table's own rows.
        :return: a data frame with the original names, levels and units of the columns.
        """
        import pandas as pd

        cells = np.asarray(self.values if values is None else values)
        if cells.shape[-1:] != self.shape[-1:]:
            raise ValueError(f"to_frame needs {self.shape[-1]} columns last, not {cells.shape}.")
        columns = zip(self.schema, cells.reshape(-1, len(self.schema)).T, strict=True)
        frame = pd.DataFrame({column.name: column.decode(x) for column, x in columns})
        index = self._index() if cells.shape == self.shape else None
        return frame if index is None else frame.set_axis(index)

    def __repr__(self) -> str:
        names = [str(name) for name in self.columns]
        width, gaps = max(map(len, names)), np.zeros(len(names), int)
        if isinstance(self.values, np.ndarray):
            gaps = np.isnan(self.values).reshape(-1, len(names)).sum(0)
        lines = (
            f"  {name:<{width}}  {column}" + (f" ({count:,} missing)" if count else "")
            for name, column, count in zip(names, self.schema, gaps, strict=True)
        )
        rows = " x ".join(f"{size:,}" for size in self.shape[:-1]) or "1"
        return "\n".join([f"Table of {rows} rows:", *lines])
