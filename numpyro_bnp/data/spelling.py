"""What the cells of a column of text mean: numbers, dates, gaps, or one level spelled several ways.

Each function takes a column's distinct strings. None guesses: where two readings would differ, it
raises :class:`Unclear`.
"""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Marks of a gap, in lower case. The first kind is never a level. The second is a gap among numbers,
# but might be a level of a category.
_GAPS = frozenset({"", "?", "nan", "<na>", "#n/a"})
_LIKELY_GAPS = frozenset({"na", "n/a", "n.a.", "null", "none", "."})
_MARKS = _GAPS | _LIKELY_GAPS
# Among numbers, a dash may stand for a gap or for zero.
DASHES = frozenset({"-", "--", "\N{EN DASH}", "\N{EM DASH}"})

_UNITS = "$£€¥₹₩₽₺₪%"
_SPACERS = "'’ "
# How a number is written, for each decimal mark. Thousands may be set apart.
_GRAMMAR = {
    point: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+)(?:[{point}]\d*)?"
    rf"|[{point}]\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:inf|infinity)"
    for point, other in (".,", ",.")
}
_QUANTITY = re.compile(rf"(?:[<>~≤≥{_UNITS}] ?|[A-Z]{{3}} )?[-+]?\d[\d.,{_SPACERS}]*\D{{0,8}}")
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|^\d{4}[-/]\d\d$|^\d\d?/\d{4}$|^\d\d?:\d\d"
    rf"|{_MONTH}.*\d|\d.*{_MONTH}",
    re.IGNORECASE,
)
# A column is judged to hold dates by this many of its strings, since parsing a date is slow.
_DATES_TRIED = 50


class Unclear(ValueError):
    """A cell that could only be guessed at. ``cause`` is a clause, and ``cure`` a sentence."""

    def __init__(self, cell: object, cause: str, cure: str) -> None:
        super().__init__(cell, cause, cure)
        self.cell, self.cause, self.cure = cell, cause, cure


class Notation(NamedTuple):
    """How numbers are written. Either part is empty if no cell shows it."""

    decimal: str = ""
    unit: str = ""  #: a sign of currency, or of percent


def tidy(text: str) -> str:
    """The string with single spaces inside it alone, and with one encoding for each accent."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def fold(text: str) -> str:
    return tidy(text).casefold()


def is_mark(text: str) -> bool:
    """Whether this would mark a gap among numbers."""
    return text.strip().lower() in _MARKS


def _bare(texts: Sequence[str]) -> "pd.Series":
    """The strings without their units, and with a plain minus sign."""
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    bare = pd.Series([tidy(text) for text in texts], dtype=object)
    bare = bare.str.replace(rf" ?[{_UNITS}] ?", "", n=1, regex=True)
    bare = bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)  # as accountants write it
    return bare.str.replace("\N{MINUS SIGN}", "-")


def _parse(bare: "pd.Series", point: str) -> "pd.Series":
    """The numbers under one decimal mark, with NaN for the strings that break its rules."""
    import pandas as pd

    fits = bare.str.fullmatch(_GRAMMAR[point])
    thousands = ",.".replace(point, "") + _SPACERS
    plain = bare.str.replace(f"[{thousands}]", "", regex=True).str.replace(",", ".")
    return pd.to_numeric(plain.where(fits), errors="coerce")


def are_numbers(texts: Sequence[str]) -> np.ndarray:
    """Which strings are numbers, under either decimal mark."""
    return _bare(texts).str.fullmatch("|".join(_GRAMMAR.values())).to_numpy(bool)


def is_quantity(text: str) -> bool:
    """Whether this is a number, perhaps with a bound or a unit, as ``<0.5`` and ``12 kg`` are."""
    return _QUANTITY.fullmatch(tidy(text)) is not None


def _common_unit(texts: Sequence[str], fitted: Notation | None) -> str:
    unit = fitted.unit if fitted else ""
    for text in texts:
        found = next((sign for sign in text if sign in _UNITS), unit)
        if unit and found != unit:
            raise Unclear(text, f"others are in {unit}", "Convert them all to one unit.")
        if fitted and found == "%" and fitted.unit != "%":
            raise Unclear(text, "the fitted cells were not percentages", "Write it as they were.")
        unit = found
    return unit


def read_numbers(
    texts: Sequence[str], fitted: Notation | None = None
) -> tuple["pd.Series", Notation]:
    """The numbers that the strings spell, and how they are written.

    :param fitted: for new rows, how the fitted ones were written.
    """
    bare, unit = _bare(texts), _common_unit(texts, fitted)
    with_points, with_commas = _parse(bare, "."), _parse(bare, ",")
    if (neither := with_points.isna() & with_commas.isna()).any():
        raise Unclear(
            texts[neither.argmax()],
            "it must hold finite numbers",
            "Correct it, or make it missing.",
        )
    differ = with_points != with_commas
    if not differ.any():
        return with_points, Notation("", unit)
    cure = "Say which marks it uses, as pd.read_csv(path, decimal=',', thousands='.') does."
    if fitted and fitted.decimal:
        decimal = fitted.decimal
    elif with_points.hasnans or with_commas.hasnans:
        decimal = "," if with_points.isna().sum() > with_commas.isna().sum() else "."
    elif unit in (("$", "£") if bare.str.contains(",").any() else ("", "%")):
        decimal = "."  # $1,000 is a thousand, and a bare 1.250 is what every CSV reader makes of it
    else:
        cause = "that mark may set off decimals or thousands"
        raise Unclear(texts[differ.argmax()], cause, cure)
    numbers = with_commas if decimal == "," else with_points
    if numbers.hasnans:
        cause = f"the decimal mark of the other cells is {decimal!r}"
        raise Unclear(texts[numbers.isna().argmax()], cause, "Write them all in one way.")
    return numbers, Notation(decimal, unit)


def are_dates(texts: Sequence[str]) -> bool:
    """Whether most of the strings are dates or times. The name of a month alone is not one."""
    import pandas as pd

    tried = [tidy(text) for text in texts[:_DATES_TRIED]]
    likely = [text for text in tried if _DATE.search(text)]
    with warnings.catch_warnings(action="ignore"):  # about formats, though no date is kept
        dates = pd.to_datetime(likely, errors="coerce", format="mixed", utc=True)
    return 2 * dates.notna().sum() > len(tried)


def _reads_as_level(mark: str, levels: Iterable[str]) -> bool:
    """``None`` is an ordinary answer, and so is ``NA`` among codes such as ``EU``."""
    if tidy(mark) == "NA":
        return all(re.fullmatch("[A-Z]{2}", tidy(x)) for x in levels if not is_mark(x))
    return fold(mark) == "none"


def is_gap_among(text: str, levels: Collection[str]) -> bool:
    """Whether a string that is not one of these levels marks a gap."""
    return is_mark(text) and not _reads_as_level(text, levels)


def is_one_word(spellings: Collection[str]) -> bool:
    """Whether case means nothing in these, as in Male and male, but not in AA, Aa and aa."""
    spellings = {tidy(text) for text in spellings}
    word = fold(next(iter(spellings)))
    unusual = spellings - {word, word.upper(), word.title(), word.capitalize()}
    # A code of one or two different letters, such as a genotype, may well depend on its case.
    is_word = word == "no" or len(set(filter(str.isalpha, word))) > 2
    return len(spellings) == 1 or (is_word and len(unusual) < 2)


def read_levels(
    texts: Sequence[str], marks: Collection[str], declared: bool
) -> dict[str, str | None]:
    """The level that each string stands for, or ``None`` for a gap.

    :param texts: the most frequent first, since a level takes the first of its spellings.
    :param marks: the strings that mark gaps in the table's columns of numbers, in lower case.
    :param declared: whether these are a categorical's levels, which stand wherever there is doubt.
    """
    levels: dict[str, str | None] = {}
    spellings = defaultdict(list)
    for text in texts:
        spellings[fold(text)].append(text)
    for word, own in spellings.items():
        gap = word in _GAPS
        if word in _LIKELY_GAPS and not declared:
            # It must look like a level or mark gaps among the numbers, but not both or neither.
            gap = word in marks
            if gap == _reads_as_level(own[0], texts):
                cure = "If it is a gap, make it missing, as read_csv's na_values or null_values do."
                raise Unclear(own[0], "that may be a level or a gap", cure)
        if gap:
            levels |= dict.fromkeys(own)
        elif is_one_word(own):
            levels |= dict.fromkeys(own, tidy(own[0]) if len(own) > 1 else own[0])
        elif declared:
            levels |= {text: text for text in own}
        else:
            other = next(text for text in own if tidy(text) != tidy(own[0]))
            cause = f"it differs only by case from {own[0]!r}"
            raise Unclear(other, cause, "If they are one level, join them, as .str.lower() does.")
    return levels
