"""A variational fit gives a verdict and the answers of ``fit``, and can start its chains."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, mixture_model, same_partition, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational import ascent, batches

slow = pytest.mark.slow
TRUTH = np.arange(90) % 3
Y = np.random.default_rng(0).normal(9.0 * (TRUTH - 1), 0.7)
MODEL = mixture_model(truncation=10)


@pytest.fixture(scope="module")
def fit():
    return vi(MODEL, Y, num_restarts=3)


def test_the_verdict_is_printed_and_saved(fit, tmp_path):
    assert fit.converged and fit.restarts_agree is True and len(fit.restarts) == 3
    assert str(fit).startswith("Converged") and "3 in 'G'" in str(fit)
    assert fit.restarts[0].loss == fit.losses[-1]
    fit.save(tmp_path / "fit.npz")
    loaded = bnp.NaturalSVI(MODEL).load(tmp_path / "fit.npz", Y)
    assert loaded.converged and loaded.restarts == fit.restarts and str(loaded) == str(fit)
    short = vi(MODEL, Y, steps=2)
    assert not short.converged and short.restarts_agree is None and "num_steps" in str(short)


def test_it_answers_as_fit_does(fit):
    assert same_partition(fit.clusters().labels, TRUTH)
    assert fit.predict(KEY)["y"].shape == (1000, 90)
    new = fit.predict(KEY, np.zeros(7))["y"]
    assert new.shape == (1000, 7) and abs(np.mean(np.abs(new) > 4.5) - 2 / 3) < 0.04
    table = fit.summary(0.5)
    assert list(table) == ["mean", "sd", "25%", "75%"]
    assert {"alpha", "G_num_clusters", "y_log_likelihood"} <= set(table.index)
    assert_allclose(table.loc["alpha", "mean"], fit.get_samples()["alpha"].mean(), rtol=0.1)
    assert table.loc["G_num_clusters", "25%"] == 3


@slow
def test_predictions_use_the_learned_params():
    def model(y, x):
        slope = numpyro.param("slope", 0.0)
        G = bnp.measure("G", bnp.DirichletProcess(0.1, dist.Normal()), 3)
        kernel = lambda level, x: dist.Normal(level + x, 0.1)  # noqa: E731
        numpyro.sample("y", bnp.Mixture(G, kernel, covariates=slope * x), obs=y)

    x = np.linspace(-1, 1, 200)
    fit = vi(model, np.random.default_rng(0).normal(2 * x, 0.1), x, steps=1500)
    new = fit.predict(KEY, None, np.array([-3.0, 3.0]))["y"]
    assert_allclose(np.median(new, 0), [-6, 6], atol=0.2)
    assert fit.converged and fit.to_arviz().posterior.sizes["draw"] == 1000


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_restarts_that_end_in_different_optima_say_so():
    y = np.random.default_rng(0).normal(10.0 * (np.arange(400) % 8) ** 1.2)
    fit = vi(mixture_model(NORMAL, 6, 1.0), y, moves=False, num_restarts=8)
    assert fit.restarts_agree is False and "The restarts disagree" in str(fit)


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_predict_refuses_a_base_that_the_model_makes_from_new_rows():
    def model(y):
        mixture_model(bnp.families.Normal(y.mean(), 0.01, 2.0, 1.0), 6, 1.0)(y)

    fit = vi(model, Y, steps=2, moves=False)
    assert fit.predict(Y.copy())["y"].shape == (1000, len(Y))
    with pytest.raises(ValueError, match="does not reproduce.*'G_loc'"):
        fit.predict(Y + 100)


def test_a_fault_on_a_sample_leaves_a_fit_of_all_the_rows(monkeypatch):
    def fail(info):
        raise ascent.NonFiniteStep("a site")

    monkeypatch.setattr(batches, "SAMPLE_ROWS", 30)
    monkeypatch.setattr(ascent, "_checked_loss", fail)
    with pytest.raises(FloatingPointError) as caught:
        bnp.NaturalSVI(MODEL, 10, moves=False).run(KEY, 5, Y)
    assert caught.value.fit.counts["G"].sum() == pytest.approx(len(Y))


def test_a_run_continues_only_a_variational_fit():
    with pytest.raises(ValueError, match="init_state must be a NaturalSVI fit, not str"):
        bnp.NaturalSVI(MODEL).run(KEY, 5, Y, init_state="fit.npz")


def test_chains_start_from_it(fit):
    with pytest.warns(bnp.ConvergenceWarning):
        chains = bnp.fit(KEY, MODEL, Y, init_state=fit, max_seconds=1e-3, progress_bar=False)
    # The first sweep of an ordinary start has five clusters, as half of the atoms are seeded.
    weights = np.sort(chains.get_samples(group_by_chain=True)["G_weights"][:, 0])
    assert (weights[:, -3:] > 0.15).all() and len(np.unique(weights[:, -1])) == 4
    assert "began at one variational fit" in str(chains)
    with pytest.raises(ValueError, match="init_state.*'G_.*truncation"):
        bnp.fit(KEY, mixture_model(truncation=11), Y, init_state=fit)
    with pytest.raises(ValueError, match="NaturalSVI fit"):
        bnp.fit(KEY, MODEL, Y, init_state=fit.get_samples())


@pytest.mark.slow
@pytest.mark.core
def test_fits_and_their_answers_in_threads_are_those_made_alone():
    model = mixture_model(bnp.families.Normal.from_data(Y), 6)

    def answers(_):
        result = vi(model, Y, steps=20)
        return result.summary().to_numpy(), result.clusters().labels

    alone = answers(0)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(answers, range(4)):
            jax.tree.map(np.testing.assert_array_equal, found, alone)
