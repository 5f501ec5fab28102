"""Names of groups and levels keep the meaning that they had in the fit."""

import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import KEY, NORMAL, fit, mixture_model, trace, vi
from numpy.testing import assert_allclose
from numpyro.infer import Predictive

import numpyro_bnp as bnp
from numpyro_bnp.core import names

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
MEANS = {"west": 10.0, "east": -10.0, "nörth": 0.0}
GROUP = pd.Categorical(np.repeat(list(MEANS), 30), list(MEANS))  # which is not their sorted order
Y = np.random.default_rng(0).normal([MEANS[name] for name in GROUP], 0.5)


def model(group, y=None, num_groups=3):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL.replace(mean_precision=0.01)), 6)
    with numpyro.plate("groups", num_groups):
        G = bnp.measure("G", bnp.DirichletProcess(0.2, G0))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", bnp.Mixture(G[group]), obs=y)


@pytest.fixture(scope="module")
def fitted():
    return vi(model, GROUP, Y, steps=30)


def assert_means(found, asked):
    assert_allclose(np.median(found, 0), [MEANS[name] for name in asked], atol=0.5)


def test_any_fitted_names_may_be_asked_for(fitted):
    thinned = {name: x[::20] for name, x in fitted.get_samples().items()}
    assert names.decode(thinned["G_group_names"][0]) == list(MEANS)
    for asked in (
        ["east", "nörth", "west"],
        pd.Categorical(["west", "nörth"], ["nörth", "x", "west"]),
    ):
        assert_means(bnp.predictive(model, thinned, asked)["y"].mean(), asked)
    assert_means(Predictive(model, thinned)(KEY, ["nörth", "west"])["y"], ["nörth", "west"])
    with pytest.raises(ValueError, match="group 'zurich', which the fit did not have"):
        bnp.predictive(model, thinned, ["nörth", "west", "zurich"])


def test_a_fit_answers_in_its_own_names(fitted):
    assert_means(fitted.predict(KEY, ["nörth", "west"])["y"], ["nörth", "west"])
    for asked in ["nörth", "west", "zurich"], ["zurich"]:
        with pytest.raises(ValueError, match="zurich"):
            fitted.predict(KEY, asked)
    assert not any("names" in row for row in fitted.summary().index)
    few = {name: x[:5] for name, x in fitted.get_samples().items()}
    drawn = Predictive(model, few)(KEY, ["zurich", "west"])["y"]
    assert np.isnan(drawn[:, 0]).all() and np.isfinite(drawn[:, 1]).all()


@pytest.mark.slow
@pytest.mark.core
def test_new_groups_take_the_place_of_the_fitted_names(fitted):
    assert list(fitted.to_arviz(num_samples=5).posterior["groups"]) == list(MEANS)
    few = {name: x[:20] for name, x in fitted.get_samples().items()}
    new, y = np.repeat(["west", "york", "zurich"], 10), np.repeat([0.0, -10.0, 10.0], 10)
    seen = bnp.sample_local(KEY, model, few, new, y)
    assert_means(bnp.predictive(model, seen, ["zurich", "west"])["y"].mean(), ["west", "nörth"])


@pytest.mark.slow
@pytest.mark.core
def test_the_draws_of_chains_keep_their_names_in_files_too(tmp_path):
    options = {"num_samples": 50, "ess": 1, "r_hat": 9, "progress_bar": False}
    bnp.fit(KEY, model, GROUP, Y, **options).save(path := tmp_path / "fit.npz")
    for draws in (
        bnp.load(path, model, GROUP, Y),
        fit(numpyro.infer.NUTS(model), GROUP, Y, draws=20),
    ):
        weights = draws.get_samples()["G_weights"]
        law = bnp.predictive(model, draws.get_samples(), ["east"])["y"]
        assert_allclose(
            law.mean()[:, 0], (weights[:, 1] * draws.get_samples()["G0_loc"]).sum(1), atol=1e-3
        )
    with pytest.raises(ValueError, match=r"\['east', 'nörth'\] there and \['south', 'nörth'\]"):
        bnp.load(path, model, GROUP.rename_categories({"east": "south"}), Y)


def test_names_are_recorded_once_within_a_scope():
    def twice():
        with numpyro.plate("groups", 2):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 3)
        assert G[["b", "a"]].index.tolist() == [1, 0] and G[["b"]].index.tolist() == [1]

    sites = trace(numpyro.handlers.scope(twice, "one", "."))
    assert [name for name in sites if names.measure_of(name)] == ["one.G_group_names"]


def test_levels_keep_their_numbers_under_families_of_your_own():
    colour = pd.Categorical(np.repeat(["red", "blue"], 30), ["red", "blue"])
    frame = pd.DataFrame({"size": Y[:60], "colour": colour})
    wide = NORMAL.replace(mean_precision=0.01)
    base = bnp.families.Columns({"size": wide, "colour": bnp.families.Categorical([0.1, 0.1])})
    table_model = mixture_model(base, 4, 0.2)
    draws = vi(table_model, frame, steps=30).sample_posterior(KEY, 50)
    new = pd.DataFrame({"size": np.nan, "colour": ["blue", "red"]})
    for rows in new, bnp.as_table(new.assign(size=[np.nan, 10.0]), verbose=False):
        assert np.median(bnp.impute(KEY, table_model, draws, rows)["y"].values[:, 0, 0]) < -9
    with pytest.raises(ValueError, match="'colour' has the level 'green'"):
        bnp.impute(KEY, table_model, draws, new.assign(colour=["red", "green"]))
