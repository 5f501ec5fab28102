"""``as_table``, by which a user's data frame enters a model."""

from collections.abc import Hashable, Mapping

from numpyro_bnp.core import migrations
from numpyro_bnp.core.table import Table
from numpyro_bnp.data.column_types import choose_schema
from numpyro_bnp.data.frames import as_frame, encode_like, encode_new_rows
from numpyro_bnp.types import Input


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
        return encode_new_rows(frame, like)
    if isinstance(frame, Table) and not types:
        return frame
    cells, types = as_frame(frame), types or {}
    table = encode_like(cells, choose_schema(cells, types))
    table = migrations.with_earlier_reading(table, frame, cells, types)
    if verbose:
        print(table)
    return table
