"""Draws from every engine, through ``sample_assignments``, ArviZ and NumPyro's own tools."""

import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, fit, mixture_model, two_bumps, vi
from numpy.testing import assert_allclose
from numpyro.infer import NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoNormal

import numpyro_bnp as bnp

Y, MODEL = two_bumps(30), mixture_model(truncation=20)
KEYS = {"alpha", "G_sticks", "G_weights", "G_raw_loc", "G_raw_scale", "G_loc", "G_scale"}


@pytest.fixture(scope="module", params=[NUTS, bnp.AutoGibbs])
def mcmc(request):
    return fit(
        request.param(MODEL), Y, warmup=200, options={"num_chains": 2, "chain_method": "vectorized"}
    )


def assert_density_integrates_to_one(samples):
    grid = np.linspace(-60, 60, 6001)
    log_probs = log_likelihood(MODEL, jax.tree.map(lambda x: x[::10], samples), grid)["y"]
    density = np.exp(log_probs).mean(0)
    assert_allclose(np.trapezoid(density, grid), 1, atol=1e-3)
    assert density[3150] > 5 * density[3000]


def test_draws_work_with_numpyros_tools(mcmc):
    samples = mcmc.get_samples()
    assert samples.keys() == KEYS
    assert_density_integrates_to_one(samples)
    y = Predictive(MODEL, samples)(KEY, n=7)["y"]
    assert y.shape == (400, 7) and abs(np.median(abs(y)) - 3) < 0.3


@pytest.mark.parametrize("size", [30, 3000])
@pytest.mark.slow
def test_autoguides_stay_finite_for_10000_steps(size):
    y, guide = two_bumps(size), AutoNormal(MODEL)
    result = SVI(MODEL, guide, numpyro.optim.Adam(0.02), Trace_ELBO()).run(
        KEY, 10_000, y, progress_bar=False
    )
    assert np.isfinite(result.losses).all()
    assert_density_integrates_to_one(
        guide.sample_posterior(KEY, result.params, y, sample_shape=(200,))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine, size", [(NUTS, 3000), (bnp.AutoGibbs, 3000), (None, 30), (None, 3000)]
)
def test_the_density_integrates_to_one_from_the_other_fits(engine, size):
    y = two_bumps(size)
    assert_density_integrates_to_one(
        fit(engine(MODEL), y).get_samples() if engine else vi(MODEL, y).sample_posterior(KEY, 200)
    )


def test_assignments_and_diagnostics_ignore_how_atoms_are_numbered(mcmc, monkeypatch):
    samples = mcmc.get_samples(group_by_chain=True)
    with warnings.catch_warnings(action="error", category=bnp.TruncationWarning):
        z = bnp.sample_assignments(KEY, MODEL, samples, Y)["y"]
    assert (
        z.shape == (2, 200, 30)
        and (z[..., 0] == z[..., 2]).mean() > 0.7 > (z[..., 0] == z[..., 1]).mean()
    )
    flipped = {name: v if name == "alpha" else v[..., ::-1] for name, v in samples.items()}
    w = np.asarray(flipped["G_weights"], float) + 1e-300
    flipped["G_sticks"] = np.log(w[..., :-1] / np.cumsum(w[..., ::-1], -1)[..., -2::-1])
    with pytest.warns(bnp.TruncationWarning, match="truncation="):
        other = bnp.sample_assignments(KEY, MODEL, flipped, Y)["y"]
    assert (other == 19 - z).mean() > 0.999
    before = bnp.to_arviz(mcmc).posterior
    monkeypatch.setattr(mcmc, "get_samples", lambda group_by_chain=False: flipped)
    with pytest.warns(bnp.TruncationWarning):
        after = bnp.to_arviz(mcmc).posterior
    for name in before.data_vars:
        assert np.isclose(after[name], before[name], 1e-4).mean() > 0.99, name


def test_to_arviz(mcmc):
    data = bnp.to_arviz(mcmc, Y, coords={"data": np.arange(30) + 100})
    assert set(data.posterior.data_vars) == {
        "alpha",
        "G_num_clusters",
        "G_max_weight",
        "y_log_likelihood",
    }
    pointwise = data.log_likelihood["y"]
    assert pointwise.dims == ("chain", "draw", "data") and pointwise["data"][0] == 100
    expected = log_likelihood(MODEL, mcmc.get_samples(group_by_chain=True), Y, batch_ndims=2)["y"]
    assert_allclose(pointwise, expected, atol=1e-4)
    assert_allclose(data.observed_data["y"], Y, rtol=1e-6)
    assert 2 <= data.posterior["G_num_clusters"].median() <= 4 and "diverging" in data.sample_stats
    assert np.isfinite(az.summary(data)["r_hat"].astype(float)).all()
    assert az.loo(data, pointwise=True).pareto_k.shape == (30,)
    assert az.from_numpyro(mcmc).posterior["alpha"].shape == (2, 200)


@pytest.mark.core
def test_to_arviz_names_the_axes_of_plated_and_scoped_measures():
    def model(y, group):
        with numpyro.plate("groups", 3):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, NORMAL), 2)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", bnp.Mixture(G[group]), obs=y)
        numpyro.factor("nudge", dist.Normal().log_prob(0.0))

    mcmc = fit(
        bnp.AutoGibbs(numpyro.handlers.scope(model, "s"), split_merge=0), Y, np.arange(30) % 3
    )
    with pytest.warns(bnp.TruncationWarning, match="'s/G'.*truncation="):
        data = bnp.to_arviz(mcmc, raw=True)
    assert (
        data.posterior["s.G_loc"].dims[2:]
        == data.posterior["s.G_weights"].dims[2:]
        == ("s.groups", "s.G_atom")
    )
    assert data.posterior["s.G_num_clusters"].dims[2:] == ("s.groups",)
    assert list(data.log_likelihood.data_vars) == ["s.y"]
