"""The family of a table: a product of families over named columns."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from jax import Array

from numpyro_bnp.core import migrations
from numpyro_bnp.core.as_table import as_table
from numpyro_bnp.core.product import Block
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.core.table import CATEGORY, COUNT, NUMBER, Column, Schema, Table
from numpyro_bnp.data import checks, precision
from numpyro_bnp.data.frames import as_frame, encode_like
from numpyro_bnp.families.bernoulli import Bernoulli
from numpyro_bnp.families.dirichlet import Categorical
from numpyro_bnp.families.learned import LearnedLevels
from numpyro_bnp.families.levels import IndependentCategoricals
from numpyro_bnp.families.multivariate_normal import MultivariateNormal
from numpyro_bnp.families.normal import DiagonalNormal
from numpyro_bnp.families.poisson import Poisson
from numpyro_bnp.families.product import ProductFamily
from numpyro_bnp.types import Input

# By default, up to this many columns of numbers share a full covariance. Its cost grows as the cube
# of their number, and float32 is tested up to here.
_MOST_CORRELATED = 100
# So many cells are searched for a string. Any later one is read as a number, or refused.
_GLANCE = 100


def _learned_levels(codes: np.ndarray, schema: Schema) -> LearnedLevels:
    sizes = tuple(len(column.levels) for column in schema)
    priors = [
        Categorical.smoothed_concentration(np.bincount(x[x >= 0].astype(int), minlength=size), 1.0)
        for x, size in zip(codes.T, sizes, strict=True)
    ]
    return LearnedLevels(IndependentCategoricals(np.concatenate(priors), sizes))


def _num_levels(family: Family) -> int | None:
    if isinstance(family, Categorical):
        return family.concentration.shape[-1]
    return 2 if isinstance(family, Bernoulli) else None


class Columns(ProductFamily):
    r"""The family of a table of mixed columns, with a family for each column or set of columns.

    One label explains the whole row, and the blocks of columns :math:`y_b` are independent within a
    cluster:

    .. math:: f(y \mid \theta) = \prod_b f_b(y_b \mid \theta_b).

    The data are what :func:`numpyro_bnp.as_table` returns, or a data frame. Any cell may be
    missing, with no need for ``missing=``. An atom has the fields of each family after the names of
    its columns, such as ``age_loc`` and ``x_y_scale_tril``.

    :param families: a dict that gives a family of scalars for a column's name, and a family of
        vectors for a tuple of names. :meth:`from_data` chooses them for you.
    """

    nan_is_missing = True
    host_only = *ProductFamily.host_only, "names"

    def __init__(self, families: Mapping[Hashable, Family | Hyperprior]) -> None:
        if not isinstance(families, Mapping) or not families:
            raise ValueError(
                "Columns needs a dict from names of columns to families, or from_data."
            )
        names: list[Hashable] = []
        blocks: list[Block] = []
        for key, family in families.items():
            if not isinstance(family, Family | Hyperprior) or isinstance(family, Columns):
                raise ValueError(f"Columns: {key!r} needs one conjugate family, not {family!r}.")
            own, is_scalar = (key, False) if isinstance(key, tuple) else ((key,), True)
            if twice := [name for name in own if [*names, *own].count(name) > 1]:
                raise ValueError(f"Columns: {twice[0]!r} is given twice. Give it one family.")
            title, places = "_".join(map(str, own)), range(len(names), len(names) + len(own))
            blocks.append(Block(title.replace("/", "."), tuple(places), is_scalar))
            names += own
        if len({block.name for block in blocks}) < len(blocks):
            raise ValueError(f"Columns: two of {list(families)} would name the same sites. Rename.")
        super().__init__(tuple(blocks), tuple(families.values()))
        self.names = tuple(names)

    @classmethod
    def from_data(cls, table: Input, *, covariance: str = "auto") -> Self:
        """Make priors that learn their widths, for every column of a table.

        Within a cluster the numbers are jointly normal, each count is Poisson and each category is
        categorical. The names of their sites begin with ``numbers``, ``counts`` and ``levels``,
        after the name of the measure. Call it once, outside the model.

        :param table: what :func:`numpyro_bnp.as_table` returns, or anything that it takes.
        :param covariance: ``"full"`` lets the numbers be correlated within a cluster, and
            ``"diagonal"`` does not. The default, ``"auto"``, is full for up to 100 of them.
        :return: the family, as a base for a process.

        **Example**

        >>> import numpyro_bnp as bnp
        >>> frame = {"mass": [3.2, None, 4.5], "eggs": [0, 2, 3], "island": ["a", "b", "a"]}
        >>> base = bnp.families.Columns.from_data(bnp.as_table(frame, verbose=False))
        >>> base.names
        ('mass', 'eggs', 'island')
        >>> process = bnp.DirichletProcess(1.0, base)
        """
        if covariance not in (choices := ("auto", "full", "diagonal")):
            raise ValueError(f"covariance must be one of {choices}, but is {covariance!r}.")
        is_array, table = isinstance(table, np.ndarray | Array), as_table(table)
        table = table.uncentred() if is_array else table  # an array is observed as it stands
        if checks.is_traced(table):
            raise ValueError("Columns.from_data: the table is traced. Call it outside the model.")
        data, schema = np.asarray(table.values).reshape(-1, table.shape[-1]), table.schema
        places: dict[str, list[int]] = {}
        for j, (column, cells) in enumerate(zip(schema, data.T, strict=True)):
            places.setdefault(_block_name(column, cells), []).append(j)
        size = len(places.get("numbers", ()))
        full = size > 1 and covariance != "diagonal"
        full &= covariance == "full" or size <= _MOST_CORRELATED
        kinds: dict[str, Any] = {
            "numbers": MultivariateNormal if full else DiagonalNormal,
            "constants": DiagonalNormal,
            "counts": Poisson,
        }
        parts = (
            kinds[name].from_data(data[:, own], width="learn")
            if name in kinds
            else _learned_levels(data[:, own], tuple(schema[j] for j in own))
            for name, own in places.items()
        )
        blocks = tuple(Block(name, tuple(own), False) for name, own in places.items())
        base = object.__new__(cls).replace(
            blocks=blocks, parts=tuple(parts), names=(*table.columns,), schema=schema
        )
        return migrations.with_earlier_columns(base, table, covariance=covariance)

    def as_table(self, name: str, value: Input) -> Table | None:
        if isinstance(value, np.ndarray | Array):  # it is encoded already
            return None
        if self.schema is not None:
            if isinstance(value, Table):
                self._require_columns(name, value.columns)
            return encode_like(value, self.schema)
        if not isinstance(value, Table):
            frame = as_frame(value)
            self._require_columns(name, list(frame.columns))
            value = encode_like(frame, tuple(map(_declared, frame.items())))
        self._require_columns(name, value.columns)
        if all(map(self._was_written_for, value.earlier_columns)):
            value = value.as_read_earlier()
        order = [value.columns.index(column) for column in self.names]
        schema = tuple(value.schema[j] for j in order)
        self._require_levels(schema)
        return value.replace(values=value.values[..., np.array(order)], schema=schema).uncentred()

    def _was_written_for(self, column: Column) -> bool:
        """Whether the user gave this column a family with just its number of levels, or none."""
        place = self.names.index(column.name)
        part = next(part for block, part in self._items() if place in block.places)
        return (_num_levels(part) or 0) == len(column.levels)

    def _require_columns(self, name: str, columns: list[Hashable]) -> None:
        if odd := [x for x in (*columns, *self.names) if (x in self.names) != (x in columns)]:
            raise ValueError(
                f"{name} has the columns {columns}, but the base has {list(self.names)}. Give both "
                f"{odd}, or neither."
            )

    def _require_levels(self, schema: Schema) -> None:
        for block, part in self._items():
            for column in (schema[j] for j in block.places if schema[j].kind == CATEGORY):
                size = _num_levels(part)
                if size != len(column.levels) and (size or column.levels != (0, 1)):
                    raise ValueError(
                        f"Column {column.name!r} ({column}) needs a Categorical family of "
                        f"{len(column.levels)} levels. For new rows, pass like= to as_table."
                    )

    def _bounds_of_whole_columns(self) -> dict[int, float]:
        """By the place of each count or category, the number that its cells lie below."""
        bounds = {}
        for block, part in self._items():
            sizes = getattr(part, "sizes", [_num_levels(part)] * len(block.places))
            for j, size in zip(block.places, sizes, strict=True):
                if size or isinstance(part, Poisson):
                    bounds[j] = size or np.inf
        return bounds

    def check_values(self, name: str, value: np.ndarray, present: np.ndarray) -> None:
        for j, bound in self._bounds_of_whole_columns().items():
            cells = np.where(present[..., j], value[..., j], 0)
            checks.whole(f"Column {self.names[j]!r} of {name}", cells, bound)

    def admits(self, value: Array) -> Array:
        bounds = self._bounds_of_whole_columns()
        cells, below = value[..., np.array([*bounds], int)], np.array([*bounds.values()], float)
        return ((cells % 1 == 0) & (cells >= 0) & (cells < below)).all(-1)


def _declared(item: tuple[Hashable, Any]) -> Column:
    """A column of a data frame, encoded without regard to which values it happens to hold."""
    name, cells = item
    if cells.dtype == "category":
        return Column(name, CATEGORY, tuple(cells.cat.categories.tolist()), dtype=cells.dtype)
    if cells.dtype.kind == "b":
        return Column(name, CATEGORY, (False, True), dtype=cells.dtype)
    if cells.dtype.kind not in "iuf" and any(isinstance(x, str) for x in cells.dropna()[:_GLANCE]):
        raise ValueError(
            f"Column {name!r} holds strings, whose numbers would depend on which of them occur. "
            "Pass as_table(frame), or make the column a pd.Categorical."
        )
    return Column(name, dtype=cells.dtype)


def _block_name(column: Column, cells: np.ndarray) -> str:
    """Constants stay out of the covariance, since they would make all the clusters' look alike."""
    title, present = f"Column {column.name!r}", cells[~np.isnan(cells)]
    if not len(present):
        raise ValueError(f"{title} has no values in these rows. Leave it out.")
    if column.kind != NUMBER:
        return "counts" if column.kind == COUNT else "levels"
    if not np.ptp(present):
        return "constants"
    precision.require_scale(f"{title}: the standard deviation", present.std())
    return "numbers"
