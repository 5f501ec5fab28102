"""Columns as they arrive: each gets the table of its clean twin, or a message that names a cell."""

import io
import pickle

import numpy as np
import pandas as pd
import polars
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.core.table import Column

RNG = np.random.default_rng(0)
AMOUNTS = RNG.normal(1500, 1200, 60).round(2)
GAPS = np.arange(60) % 11 == 5
CLEAN = pd.DataFrame(
    {
        "bill": RNG.normal(44, 5, 60).round(1),
        "grams": RNG.integers(2700, 6300, 60),
        "eggs": RNG.poisson(2, 60),
        "tagged": RNG.integers(2, size=60),
        "adult": RNG.random(60) < 0.5,
        "sex": RNG.choice(["female", "male"], 60),
    }
).convert_dtypes()
HOLEY = CLEAN.mask(np.broadcast_to(GAPS[:, None], CLEAN.shape))


def table_of(cells, **options):
    return bnp.as_table({"x": cells}, verbose=False, **options)


def assert_twins(frame, twin):
    table, expected = bnp.as_table(frame), bnp.as_table(twin)
    assert [column[:2] for column in table.schema] == [column[:2] for column in expected.schema]
    assert_allclose(table.values, expected.values, rtol=1e-12)
    for fitted in table, expected:
        assert_allclose(bnp.as_table(frame, like=fitted).values, expected.values, rtol=1e-12)
    for i in range(8):  # one row says little about how its column is written
        assert_allclose(bnp.as_table(frame[i : i + 1], like=table).values, table[[i]].values)


@pytest.mark.parametrize("mark", ["NA", "?", " ", "N/A", "null"])
def test_a_file_with_marks_in_its_gaps(mark):
    text = HOLEY.to_csv(index=False, na_rep=mark)
    assert_twins(polars.read_csv(io.StringIO(text)), HOLEY)
    assert_twins(pd.read_csv(io.StringIO(text), keep_default_na=False), HOLEY)


def test_arrow_columns():
    arrow = pytest.importorskip("pyarrow")
    assert_twins(
        pd.read_csv(io.StringIO(HOLEY.to_csv(index=False)), dtype_backend="pyarrow"), HOLEY
    )
    floats = arrow.table({"x": [1.5, np.nan, None]}).to_pandas(types_mapper=pd.ArrowDtype)
    assert_array_equal(bnp.as_table(floats).to_frame()["x"], [1.5, np.nan, np.nan])
    codes = [None, *[30, 10, 20] * 5]
    coded = arrow.table({"x": arrow.array(codes).dictionary_encode()})
    for frame in coded, coded.to_pandas(types_mapper=pd.ArrowDtype):
        assert_twins(frame, pd.DataFrame({"x": pd.Categorical(codes)}))
        assert_array_equal(bnp.as_table(frame, types={"x": "number"}).values[1:, 0], codes[1:])


def test_polars_categoricals_and_lazy_frames():
    names = [f"town {i % 35}" for i in range(60)]
    polars.Series(["elsewhere"], dtype=polars.Categorical)
    for kind in polars.Categorical, polars.Enum(sorted(set(names))):
        frame = polars.Series("x", names, kind).to_frame()
        assert_twins(frame, pd.DataFrame({"x": pd.Categorical(names)}))
    with pytest.raises(ValueError, match=r"lazy.*collect\(\)"):
        bnp.as_table(frame.lazy())


def test_a_file_with_semicolons_and_decimal_commas():
    text = HOLEY.to_csv(index=False, sep=";", decimal=",")
    assert_twins(pd.read_csv(io.StringIO(text), sep=";"), HOLEY)
    with pytest.raises(ValueError, match="not split into columns.*sep=';'"):
        bnp.as_table(pd.read_csv(io.StringIO(HOLEY.to_csv(index=False, sep=";"))))


def swapped(text):
    return text.translate(str.maketrans(".,", ",."))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: f" {x} ",
        lambda x: swapped(f"{x}"),
        lambda x: f"{x:,.2f}",
        lambda x: swapped(f"{x:,.2f} €"),
        lambda x: f"{x:,.2f}".replace(",", "\N{NO-BREAK SPACE}").replace("-", "\N{MINUS SIGN}"),
        lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})",
        lambda x: f"{x:.5E}",
        lambda x: x,  # as a spreadsheet's reader leaves the numbers
    ],
)
def test_numbers_as_people_write_them(write):
    cells = ["?" if gap else write(x) for x, gap in zip(AMOUNTS.tolist(), GAPS, strict=True)]
    assert_twins(pd.DataFrame({"x": cells}), pd.DataFrame({"x": np.where(GAPS, np.nan, AMOUNTS)}))


def test_new_rows_are_read_as_the_fitted_ones_were():
    commas, dollars = table_of(["1,5", "2,25"]), table_of(["$1,000", "$250"])
    assert dollars.values.ravel().tolist() == [1000, 250]
    assert table_of(["1,250"], like=commas).values == 1.25
    assert table_of(["1,250"], like=dollars).values == 1250
    assert table_of([1.25], like=commas).values == 1.25
    assert "decimal commas" in str(commas) and "number in $" in str(dollars)
    for cell, fitted in ("1.5", commas), ("€5", dollars), ("45%", table_of([0.4, 0.5])):
        with pytest.raises(ValueError, match=f"Column 'x' has '{cell}' in row 0"):
            table_of([cell], like=fitted)


def test_one_level_in_several_spellings():
    cells = ["Male", " male", "", "Male", "female", "FEMALE ", "female", None, "?"]
    twin = ["Male", "Male", None, "Male", "female", "female", "female", None, None]
    assert_twins(pd.DataFrame({"x": cells}), pd.DataFrame({"x": twin}))
    for kind in object, "string", "category":
        table = table_of(pd.Series(cells, dtype=kind))
        assert table.schema[0].levels == ("Male", "female")
        assert table.to_frame()["x"].dropna().tolist() == [x for x in twin if x]
    assert len(table_of(["caf\u00e9", "cafe\u0301"]).schema[0].levels) == 1
    with pytest.raises(ValueError, match="has the level 'aa'"):
        table_of(["aa"], like=table_of(["AA", "Aa2"]))


@pytest.mark.parametrize(
    "levels",
    [
        ["None", "Some", "Freq"],
        ["NA", "EU", "AS"],
        ["1", "2", "3"],
        ["02134", "10001", "94110"],
        ["0", "1", "2", "3", "4+"],
        ["0-9", "10-19", "20-29"],
        ["$0 - $25,000", "$25,000 - $50,000", "$$"],
        ["March", "May", "June"],
        ["+", "-"],
        ["10mg", "20mg"],
        pd.Categorical(["AA", "Aa", "aa", "NA", "2020-01-01", "1.5"]),
    ],
)
def test_real_levels_stay(levels):
    table = table_of(levels)
    assert table.schema[0].levels == tuple(sorted(levels)) and not np.isnan(table).any()


@pytest.mark.parametrize(
    "cells, message",
    [
        (["1.5", "2.5", "3.5", "4.5", "n.d."], "'n.d.' in row 4, but the other cells are numbers"),
        (["987", "1,234", "12,000"], "'1,234' in row 1.*decimals or thousands.*decimal=','"),
        (["1.5", "2.5", "3,5"], "'3,5' in row 2.*decimal mark"),
        (["$5", "€5"], "'€5' in row 1.*one unit"),
        (["1", "2", "-"], "'-' in row 2.*zero or a gap"),
        (["1", "2", "None"], "'None' in row 2.*zero or a gap"),
        ([f"{x} kg" for x in range(30)] * 3, "'0 kg' in row 0.*units"),
        ([f"{x}" for x in range(10, 40)] * 3, "'10' in row 0.*amounts or codes"),
        (["male", "female", "NA"], "'NA' in row 2.*a level or a gap"),
        (["AA", "AA", "Aa"], "'Aa' in row 2.*only by case from 'AA'"),
        (["2020-01-31", "2020-02-01", "NA"], "'2020-01-31' in row 0, but dates.*to_datetime"),
        (["31/01/20", "1/2/20"], "dates"),
        (["31.01.2020", "01.02.2020"], "dates"),
        (["Jan 31, 2020", "1 February 2020"], "dates"),
        (["2020-01-31T10:00:00Z", "2020-01-31 11:00"], "dates"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(cells, message):
    with pytest.raises(ValueError, match=f"Column 'x' has .*{message}.*'x': 'category'"):
        table_of(cells)


def test_the_type_category_takes_every_spelling_as_it_stands():
    cells = ["Male", " male", "", "NA", "?", "1,5", "2020-01-31"]
    table = table_of(cells, types={"x": "category"})
    assert table.schema[0].levels == tuple(sorted(cells))
    assert table.to_frame()["x"].tolist() == cells


@pytest.mark.parametrize("size, share", [(30, 0.9), (344, 0.9), (344, 0.5), (10_000, 0.1)])
def test_row_numbers_are_known_after_rows_are_dropped(size, share):
    kept = np.random.default_rng(0).permutation(size)[: int(share * size)] + 1
    with pytest.raises(ValueError, match="'x' looks like an identifier.*'(number|count)'"):
        table_of(kept)
    assert_array_equal(table_of(kept, types={"x": "number"}).values[:, 0], kept)


def test_a_measurement_without_ties_is_not_an_identifier():
    rng = np.random.default_rng(0)
    columns = [rng.integers(0, span, 25) for span in (60, 200, 5000) for _ in range(100)]
    assert sum(len(set(column)) == 25 for column in columns) > 100
    bnp.as_table(dict(enumerate(columns)), verbose=False)


def test_a_column_pickled_with_five_fields_opens():
    old = b"\x80\x02cnumpyro_bnp.core.table\nColumn\n(Vx\nVnumber\n)K\x00Nt\x81."
    assert pickle.loads(old) == Column("x", "number", (), 0.0, None)
