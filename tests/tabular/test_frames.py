"""From data frames to tables, and back."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

import numpyro_bnp as bnp


def mixed(n=40, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "height": rng.normal(170, 9, n),
        "visits": rng.poisson(2, n),
        "grams": rng.integers(2500, 6000, n),
        "smokes": rng.random(n) < 0.4,
        "flag": rng.integers(2, size=n),
        "city": rng.choice(["Oslo", "Lima", "Pune"], n),
        "grade": pd.Categorical(rng.choice(["low", "high"], n), ["low", "mid", "high"], True),
        "clock": 1.7e9 + rng.normal(size=n),
    }
    return pd.DataFrame(columns, [f"row {i}" for i in range(n)])


def kinds(table):
    return {column.name: column.kind for column in table.schema}


def test_types_come_from_the_dtypes_and_are_printed(capsys):
    table = bnp.as_table(mixed())
    assert list(kinds(table).values()) == ["number", "count", "number", *["category"] * 4, "number"]
    printed = capsys.readouterr().out
    assert "category: Lima, Oslo, Pune" in printed and "category: low, mid, high" in printed
    assert np.abs(table.values[:, -1]).max() < 10, "float32 could not resolve it uncentred"
    other = bnp.as_table(mixed(), types={"visits": "category", "grams": "count", "city": "ignore"})
    assert kinds(other)["visits"] == "category" and kinds(other)["grams"] == "count"
    assert "city" not in other.columns


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_lost_on_the_way_back(seed):
    frame = mixed(seed=seed)
    assert_frame_equal(bnp.as_table(frame).to_frame(), frame)
    hidden = np.random.default_rng(seed).random(frame.shape) < 0.2
    for holey in frame.mask(hidden), frame.convert_dtypes().mask(hidden):
        table = pickle.loads(pickle.dumps(bnp.as_table(holey)))
        assert_array_equal(np.isnan(table), hidden)
        assert kinds(table) == kinds(bnp.as_table(frame))
        back = table.to_frame().astype(object).mask(hidden, 0)
        assert (back == holey.astype(object).mask(hidden, 0)).all(axis=None)


def test_new_rows_are_matched_by_name_and_by_level():
    frame = mixed()
    table, some = bnp.as_table(frame), frame[frame["city"] == "Pune"]
    new = bnp.as_table(some.assign(note="extra").iloc[:, ::-1], like=table)
    assert_array_equal(new.values, table[(frame["city"] == "Pune")].values)
    assert jax.tree.structure(new) == jax.tree.structure(table)
    with pytest.raises(ValueError, match="Column 'city' has the level 'Rome'"):
        bnp.as_table(some.assign(city="Rome"), like=table)
    with pytest.raises(ValueError, match=r"lack the columns \['height'\]"):
        bnp.as_table(some.drop(columns="height"), like=table)
    with pytest.raises(ValueError, match="Column 'visits', a count, must be a whole number"):
        bnp.as_table(some.assign(visits=1.5), like=table)


def test_other_containers():
    cells = {"x": [0.5, None, 2.5], "n": [3, None, 0], "s": ["b", "a", None]}
    for frame in polars.DataFrame(cells), pd.DataFrame(cells, dtype=object):
        table = bnp.as_table(frame)
        assert kinds(table) == {"x": "number", "n": "count", "s": "category"}
        assert_array_equal(table.values, [[0.5, 3, 1], [np.nan, np.nan, 0], [2.5, 0, np.nan]])
    assert bnp.as_table({"s": "b", "n": 2, "x": None}, like=table).values[0, 1:].tolist() == [2, 1]
    grades = polars.Series("grade", ["a"], polars.Enum(["b", "a"])).to_frame()
    assert bnp.as_table(grades).schema[0].levels == ("b", "a")
    assert bnp.as_table({"yes": [True, None]}).schema[0].levels == (False, True)
    x = np.array([[0.5, 0.0], [0.0, 2.5]])
    for rows in x, x.tolist(), sparse.csr_array(x), {0: x[:, 0], 1: x[:, 1]}:
        assert_array_equal(bnp.as_table(rows).values, x)
    assert bnp.as_table(mixed())[np.arange(40).reshape(4, 10)].shape == (4, 10, 8)


@pytest.mark.parametrize(
    "cells, message",
    [
        ([f"id{i}" for i in range(40)], "'odd' looks like an identifier.*'odd': 'ignore'"),
        (np.arange(1, 41), "'odd' looks like an identifier"),
        (pd.date_range("2020", periods=40), "'odd' has the type datetime"),
        (pd.date_range("2020", periods=4).date.repeat(10), "'odd' has the type object"),
        ([[1]] * 40, "'odd' has the type object"),
        (np.full(40, np.nan), "'odd' has no values"),
        (np.r_[np.inf, np.arange(39.0)], "'odd' must hold finite numbers.*in row row 0"),
    ],
)
def test_a_column_that_cannot_be_modelled_is_named(cells, message):
    with pytest.raises(ValueError, match=message):
        bnp.as_table(frame := mixed().assign(odd=cells))
    assert "odd" not in bnp.as_table(frame, types={"odd": "ignore"}).columns


@pytest.mark.parametrize(
    "frame, types, message",
    [
        (mixed(), {"hieght": "number"}, "types= names 'hieght'"),
        (mixed(), {"height": "real"}, r"types\['height'\] must be one of"),
        (mixed(), {"city": "number"}, "Column 'city' has '.*' in row row 0.*finite numbers"),
        (mixed()[["city", "city"]], {}, "two columns are named 'city'"),
        (mixed()[:0], {}, "needs rows and columns"),
    ],
)
def test_bad_arguments(frame, types, message):
    with pytest.raises(ValueError, match=message):
        bnp.as_table(frame, types=types)


def test_integers_that_vary_less_than_counts_are_numbers():
    rng = np.random.default_rng(0)
    frame = {f"count {i}": rng.poisson(3, 90) for i in range(50)}
    frame |= {
        "seats": rng.choice([2, 4, 5, 5, 5, 6, 7], 90),
        "rating": rng.binomial(4, 0.6, 90) + 1,
    }
    assert list(kinds(bnp.as_table(frame)).values()) == ["count"] * 50 + ["number"] * 2
