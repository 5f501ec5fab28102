"""Summaries of angles and of heavy tails, and predictions for rows with blank cells."""

import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, mixture_model, vi
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.fitting.summary import describe
from numpyro_bnp.posterior.angles import wrapped

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
RNG = np.random.default_rng(0)
HEADINGS = wrapped(RNG.vonmises(np.repeat([np.pi, 1.0], [40, 20]), 50))
# The first atom falls on both sides of the cut.
DIRECTIONS = wrapped(np.c_[np.pi + np.linspace(-0.1, 0.1, 21), np.ones(21), np.zeros(21)])
STICKS = np.c_[np.full(21, 0.7), np.linspace(20, 21, 21)]


def von_mises(atom):
    return dist.VonMises(atom, 50.0)


def drawn_by_a_function():
    return numpyro.sample("angle", dist.Uniform(-np.pi, np.pi))


@pytest.mark.parametrize(
    "base, site, kernel",
    [
        (dist.VonMises(0.0, 0.1), "G_atoms", lambda atom: von_mises(atom + 0.0)),
        (drawn_by_a_function, "G_raw_angle", lambda atom: von_mises(atom + 0.0)),
        (dist.Normal(0, 3), "G_atoms", von_mises),
    ],
)
def test_atoms_that_are_angles_get_circular_means(base, site, kernel):
    samples = {"G_sticks": STICKS, site: DIRECTIONS}
    found = bnp.clusters(KEY, mixture_model(base, 3, 1.0, kernel), samples, HEADINGS)
    mean, low, high = found.summary().loc[0, "atom"]
    assert_allclose([abs(mean), mean - low, high - mean], [np.pi, 0.09, 0.09], atol=1e-4)
    assert_allclose(found.summary().loc[1, "atom"], 1, rtol=1e-5)


def test_observed_angles_get_circular_means():
    model = mixture_model(dist.Uniform(-np.pi, np.pi), 3, 1.0, von_mises)
    samples = {"G_sticks": STICKS, "G_atoms": DIRECTIONS}
    found = bnp.clusters(KEY, model, samples, HEADINGS)
    described = found.describe().xs("mean", level="estimate")["y"]
    assert_allclose(described.abs(), [[np.pi, 50**-0.5], [1, 50**-0.5]], rtol=0.01)
    gaps = found._profiles.gaps(found._profiles.table.schema[0])
    assert (gaps[:, 0] > 0).all() and (gaps[:, 1] < 0).all()
    assert found.separation().loc["y", "mean"] > 0.95
    weight = 1 / (1 + np.exp(-0.7))
    exact = np.angle(np.exp(1j * DIRECTIONS[:, :2]) @ [weight, 1 - weight])
    assert_allclose(bnp.predictive(model, samples, HEADINGS[:1])["y"].mean()[:, 0], exact, 1e-4)


def test_an_integral_with_no_mean_is_named_by_a_summary_that_needs_no_arviz(monkeypatch):
    def model(y):
        numpyro.sample("heading", dist.Uniform(0.0, 2 * np.pi))
        G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(0, 0.1, 1.0, 1.0)), 8)
        numpyro.deterministic(
            "mean", G.integrate(lambda a: jnp.exp(a["loc"] + a["scale"] ** 2 / 2))
        )
        numpyro.deterministic("bounded", 1e7 * G.integrate(lambda a: jnp.tanh(a["loc"])))
        numpyro.sample("y", bnp.Mixture(G), obs=y)

    monkeypatch.setitem(sys.modules, "arviz", None)
    fit = vi(model, np.random.default_rng(0).normal(1, 1, 50), steps=20, moves=False)
    for answer in fit.summary, lambda: fit.sample_posterior(KEY):
        with pytest.warns(UserWarning, match="Site 'mean' is not finite.*'G'.*heavy tails") as told:
            answer()
        assert sum("not finite" in str(w.message) for w in told) == 1
    assert fit._angles() == {"heading": 0.0}
    turned = wrapped(np.linspace(-0.2, 0.4, 7), 0.0)[None]
    assert_allclose(describe({"heading": turned}, 1.0, fit._angles()), [[0.1, 0.2, -0.2, 0.4]])


def test_a_predictive_mean_that_overflows_is_named():
    model = mixture_model(dist.Cauchy(), 2, 1.0, lambda atom: dist.LogNormal(atom, 1.0))
    atoms = np.c_[np.zeros(10), np.r_[200.0, np.ones(9)]]
    law = bnp.predictive(model, {"G_sticks": np.ones((10, 1)), "G_atoms": atoms}, n=1)["y"]
    with pytest.warns(UserWarning, match="The mean of site 'y' is not finite.*10.00%.*'G'"):
        law.mean()


def test_blank_cells_are_predicted_from_the_others():
    far = np.arange(60) % 2 == 1
    x = np.random.default_rng(0).normal(8.0 * far)
    frame = pd.DataFrame({"x": x, "kind": np.where(far, "far", "near")})
    table = bnp.as_table(frame, verbose=False)
    fit = vi(
        mixture_model(bnp.families.Columns.from_data(table), 2, 0.5), table, steps=10, moves=False
    )
    drawn = fit.predict(KEY, frame.assign(kind=None))["y"]
    assert_allclose(drawn[..., 0], np.tile(x, (len(drawn), 1)), rtol=1e-6)
    assert_array_equal(drawn[..., 1].mean(0) < 0.2, far)
    assert_array_equal(drawn[..., 1].mean(0) > 0.8, ~far)
    assert_allclose(fit.predict(KEY)["y"][..., 1].mean(0), 0.5, atol=0.1)
