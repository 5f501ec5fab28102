"""Turning a column of text into the numbers or the levels that it stands for."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_bnp.data import spelling
from numpyro_bnp.data.spelling import Notation, Unclear

if TYPE_CHECKING:
    import pandas as pd

# These decide only how a column is read by default, which ``types=`` overrides.
#: A column with up to this many distinct values may well be a category, whatever they look like.
FEW_VALUES = 20
# A column of text is meant as numbers if this share of its distinct cells are numbers. The rest
# are then taken for mistakes, and refused.
_MOSTLY = 0.8
# This many cells are enough to see that a column of many distinct strings holds no numbers.
_GLANCE = 1000
_ZERO_OR_GAP = "that may be a zero or a gap", "Make it 0, or missing."


@contextmanager
def naming(name: Hashable, cells: "pd.Series", otherwise: str = "") -> Iterator[None]:
    """Say in which column and row an unclear cell lies."""
    try:
        yield
    except Unclear as fault:
        row = cells.index[cells.isin([fault.cell]).argmax()]
        raise ValueError(
            f"Column {name!r} has {fault.cell!r} in row {row}, but {fault.cause}. {fault.cure} "
            f"{otherwise}".rstrip()
        ) from None


def _distinct(cells: "pd.Series") -> list[Any]:
    return [] if cells.dtype.kind in "biufcmM" else cells.dropna().unique().tolist()


def strings(cells: "pd.Series") -> list[str]:
    """The distinct cells that are strings."""
    return [cell for cell in _distinct(cells) if isinstance(cell, str)]


def _replaced(cells: "pd.Series", new: dict[str, Any]) -> "pd.Series":
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    codes, found = cells.factorize()
    values = pd.Series([*(new.get(cell, cell) for cell in found.tolist()), None], dtype=object)
    return values.take(codes).set_axis(cells.index)


def _digits_are_amounts(texts: list[str], marks: list[str]) -> bool:
    """Whether whole numbers are amounts and not codes. ``marks`` are the column's marks of gaps."""
    if any(len(text) > 1 and text[0] == "0" for text in map(str.strip, texts)):  # as 007 is
        return False
    many = len(texts) > FEW_VALUES
    for mark in marks:
        if spelling.fold(mark) == "none" and not many:
            raise Unclear(mark, *_ZERO_OR_GAP)
    # Marks of gaps, or stray spaces, explain why a file's reader left the numbers as text.
    if marks or not all(map(str.isdecimal, texts)):
        return True
    if many:
        cure = "If they are amounts, give the column's type as 'number' or 'count'."
        raise Unclear(texts[0], "whole numbers as text may be amounts or codes", cure)
    return False


def holds_numbers(cells: "pd.Series") -> bool:
    """Whether a column with text is meant as numbers. One that might be is refused."""
    found = {str(cell): cell for cell in _distinct(cells)}
    marks = [text for text in found if spelling.is_mark(text)]
    texts = [text for text in found if not spelling.is_mark(text)]
    glance = texts[:_GLANCE]
    if not (any(map(spelling.is_quantity, glance)) or spelling.are_numbers(glance).any()):
        return False
    numeric = spelling.are_numbers(texts)
    numbers, odd = ([*compress(texts, flags)] for flags in (numeric, ~numeric))
    digits, many = all(text.strip().isdecimal() for text in numbers), len(texts) > FEW_VALUES
    if not odd:
        return not digits or _digits_are_amounts(texts, marks)
    if numbers and all(text.strip() in spelling.DASHES for text in odd):
        raise Unclear(odd[0], *_ZERO_OR_GAP)
    if numeric.mean() >= _MOSTLY and (many or not digits):
        cure = "Correct it, or make it missing."
        raise Unclear(found[odd[0]], "the other cells are numbers", cure)
    if many and np.mean([*map(spelling.is_quantity, texts)]) >= _MOSTLY:
        raise Unclear(found[odd[0]], "a number must stand alone", "Strip the units or other text.")
    return False


def as_numbers(cells: "pd.Series", fitted: Notation | None = None) -> tuple["pd.Series", Notation]:
    """The column with its strings read as numbers, and how they were written."""
    import pandas as pd

    found = strings(cells)
    texts = [text for text in found if not spelling.is_mark(text)]
    numbers, notation = spelling.read_numbers(texts, fitted)
    cells = _replaced(cells, dict.fromkeys(found) | dict(zip(texts, numbers, strict=True)))
    numbers = pd.to_numeric(cells, errors="coerce")
    if len(odd := cells[numbers.isna() & cells.notna()]):
        raise Unclear(odd.iloc[0], "it must hold finite numbers", "Correct it, or make it missing.")
    return numbers, notation


def refuse_dates(cells: "pd.Series") -> None:
    texts = [text for text in strings(cells) if not spelling.is_mark(text)]
    if spelling.are_dates(texts):
        cure = (
            "Drop the column, or turn it into numbers, as (t - t.min()).dt.days does after "
            "t = pd.to_datetime(column)."
        )
        raise Unclear(texts[0], "dates and times cannot be modelled", cure)


def as_levels(cells: "pd.Series", marks: Collection[str]) -> "pd.Series":
    """The column with one spelling for each level, and with its gaps missing.

    :param marks: the strings that mark gaps in the table's columns of numbers, in lower case.
    """
    import pandas as pd

    counts, declared = cells.value_counts(), cells.dtype == "category"
    ranked = sorted((-n, cell) for cell, n in counts.items() if isinstance(cell, str))
    new = spelling.read_levels([text for _, text in ranked], marks, declared)
    if all(text == level for text, level in new.items()):
        return cells
    if not declared:
        return _replaced(cells, new).astype(cells.dtype)
    levels = dict.fromkeys(new.get(level, level) for level in cells.cat.categories)
    kind = pd.CategoricalDtype([x for x in levels if x is not None], cells.cat.ordered)
    return _replaced(cells, new).astype(kind)


def respelled(cells: "pd.Series", levels: tuple[Hashable, ...], fitted: Notation) -> "pd.Series":
    """New cells, spelled as the fitted levels are. One that matches no level stays as it is."""
    unknown = set(strings(cells)).difference(levels)
    if not unknown:
        return cells
    if not any(isinstance(level, str | bool) for level in levels):
        if spelling.are_numbers([text for text in unknown if not spelling.is_mark(text)]).all():
            return as_numbers(cells, fitted)[0]
    by_word, names = defaultdict(list), [str(level) for level in levels]
    for level, name in zip(levels, names, strict=True):
        by_word[spelling.fold(name)].append(level)
    new: dict[str, Hashable] = {}
    for text in unknown:
        alike = [x for x in by_word[spelling.fold(text)] if spelling.is_one_word([text, str(x)])]
        if len(alike) == 1:
            new[text] = alike[0]
        elif spelling.is_gap_among(text, names):
            new[text] = None
    return _replaced(cells, new)
