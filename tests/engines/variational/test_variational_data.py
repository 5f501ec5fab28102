"""Minibatches, data that stay on the host, and saved fits."""

import logging
import os
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, ROOT, mixture_model, two_bumps, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational import shuffling
from numpyro_bnp.runtime import compiled

slow = pytest.mark.slow
SIZE = 50_000
RNG = np.random.default_rng(0)
X = np.c_[np.ones(SIZE), RNG.normal(size=SIZE)]
Y = np.where(RNG.random(SIZE) < 0.7, X @ [5, 1], X @ [-5, -2]) + 0.5 * RNG.normal(size=SIZE)
SMALL, STORED = two_bumps(60), ROOT / "tests/data/fit_v1.npz"


def lines(y, x):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure(
        "G", bnp.DirichletProcess(alpha, bnp.families.LinearRegression([0, 0], 0.01, 2, 1)), 8
    )
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G, covariates=x), obs=y)


def stored_model(y):
    numpyro.sample(
        "reading",
        dist.Normal(numpyro.sample("level", dist.Normal()) + numpyro.param("p", 0.0)),
        obs=1.0,
    )
    mixture_model(truncation=6)(y)


def assert_two_lines(fit):
    assert_allclose(fit.counts["G"][:3] / SIZE, [0.7, 0.3, 0], atol=0.01)
    samples = fit.sample_posterior(KEY, 200)["G_coefficients"][:, :2]
    assert_allclose(samples.mean(0), [[5, 1], [-5, -2]], atol=0.03)
    assert_allclose(samples[:, 0].std(0), 0.5 / (0.7 * SIZE) ** 0.5, rtol=0.25)


def pieces(length=700):
    return [(Y[i : i + length], X[i : i + length]) for i in range(0, SIZE, length)]


@slow
def test_minibatches_estimate_the_full_fit():
    fit, full = vi(lines, Y, X, batch_size=500, steps=300), vi(lines, Y, X)
    assert_two_lines(fit)
    assert len(fit.losses) == 300
    assert_allclose(fit.losses.mean(), full.losses[-1], rtol=0.01)


@slow
def test_a_memory_mapped_array_and_patience(tmp_path):
    np.save(tmp_path / "x.npy", X)
    fit = vi(
        lines,
        Y,
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        batch_size=500,
        steps=5000,
        patience=20,
    )
    assert_two_lines(fit)
    assert len(fit.losses) < 1000


@slow
def test_an_iterator_of_ragged_pieces_compiles_once_and_ends_the_run(caplog):
    def compilations(steps):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            fit = vi(lines, bnp.Stream(iter(pieces()), SIZE), batch_size=500, steps=steps)
        return fit, sum("Compiling" in record.message for record in caplog.records)

    (_, few), (fit, many) = compilations(70), compilations(1000)
    assert_two_lines(fit)
    assert len(fit.losses) == 100 and 0 < many <= few


@slow
def test_a_stream_of_dicts_restarts_and_a_bad_batch_stops_the_fit(monkeypatch):
    dicts = [{"y": y, "x": x} for y, x in pieces(5000)]
    assert len(vi(lines, bnp.Stream(dicts, SIZE), steps=25, moves=False).losses) == 25
    dicts[8]["y"] = np.full(5000, np.nan)
    with pytest.raises(ValueError, match="'y' must be finite"):
        vi(lines, bnp.Stream(dicts, SIZE), steps=25, moves=False)
    monkeypatch.setattr(shuffling, "_MOST_BYTES", 32 * 20_000)  # four pieces at a time
    with pytest.raises(FloatingPointError, match="Step 8.*'y'") as caught:
        vi(lines, bnp.Stream(dicts, SIZE, shuffled=True), steps=25, moves=False)
    assert np.isfinite(caught.value.fit.counts["G"]).all()


def test_streams_refuse_models_that_need_all_the_rows():
    def local(y):
        with numpyro.plate("data", len(y)):
            numpyro.sample("effect", dist.Normal())
        mixture_model()(y)

    def peeking(y):
        numpyro.sample("level", dist.Normal(y.mean()))
        mixture_model()(y)

    for model, site in (local, "effect"), (peeking, "level"):
        with pytest.raises(ValueError, match=f"'{site}'.*cannot be streamed"):
            vi(model, bnp.Stream([SMALL], 1000))
    with pytest.raises(ValueError, match="no rows"):
        vi(local, bnp.Stream([], 1000))


@pytest.fixture(scope="module")
def stored():
    return bnp.NaturalSVI(stored_model).load(STORED, SMALL)


def test_a_file_of_format_1_opens_whole(stored, tmp_path):
    assert len(stored.losses) == 40
    assert_allclose(stored.counts["G"][:3], [30, 30, 0], atol=0.1)
    stored.save(tmp_path / "again")
    with np.load(STORED) as old, np.load(tmp_path / "again") as new:
        assert {name.split(":")[0] for name in new.keys() ^ old.keys()} == {"probe"}
        for name in old.keys() - {"format"}:
            assert_allclose(new[name], old[name], rtol=1e-6)


@slow
def test_continuing_in_another_process_is_the_same_as_not_stopping(tmp_path):
    code = f"""
from engines.variational.test_variational_data import *
vi(stored_model, SMALL, steps=20, batch_size=20, moves=False).save({str(tmp_path / "fit")!r})
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True)
    engine = bnp.NaturalSVI(stored_model, 20, moves=False)
    resumed = engine.run(KEY, 20, SMALL, init_state=engine.load(tmp_path / "fit", SMALL))
    assert_allclose(resumed.losses, engine.run(KEY, 40, SMALL).losses, rtol=1e-5)


def test_an_interrupted_save_leaves_the_earlier_file(stored, tmp_path, monkeypatch):
    path = tmp_path / "fit.npz"
    path.write_bytes(b"earlier")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        stored.save(path)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


def test_damaged_and_mismatched_files(tmp_path):
    good, path = STORED.read_bytes(), tmp_path / "fit.npz"
    flipped = bytearray(good)
    flipped[good.index(b"losses.npy") + 200] ^= 1
    for content in good[: len(good) // 2], bytes(flipped), b"", b"text":
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            bnp.NaturalSVI(stored_model).load(path, SMALL)
    np.savez(path, **{**np.load(STORED), "version": 2})
    with pytest.raises(ValueError, match="version 2"):
        bnp.NaturalSVI(stored_model).load(path, SMALL)
    with pytest.raises(ValueError, match="does not match.*summaries:G:counts"):
        bnp.NaturalSVI(bnp.handlers.truncate(stored_model, 7)).load(STORED, SMALL)


def test_a_file_from_another_prior_is_refused(monkeypatch):
    monkeypatch.setattr(NORMAL, "rate", np.array(2.0))
    with pytest.raises(ValueError, match="Normal:rate"):
        bnp.NaturalSVI(stored_model).load(STORED, SMALL)


def test_a_second_fit_of_the_same_shapes_compiles_nothing_and_sees_its_own_data():
    def run(shift):
        y = two_bumps(400, shift) + shift
        model = mixture_model(NORMAL, 4, 1.0)
        bnp.AutoGibbs(model, verbose=False).init(KEY, 10, None, (y,), {})
        means = vi(model, y, steps=10, moves=False).params["G_auto_statistics_mean"]
        assert shift - 4 < means.max() < shift + 5
        return set(compiled._programs.values())

    assert run(0) == run(20)
