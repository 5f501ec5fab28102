"""Fits that the release stored open under the same programs, and give the same answers."""

import pickle

import jax
import numpy as np
import pytest
import stored
from helpers import canonical, mixture_model, prior_draws, trace
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from stored import FOLDER, KEY

import numpyro_bnp as bnp

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
each_program = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "mixture" else [pytest.mark.slow, pytest.mark.core])
        for name in stored.NAMES
    ],
)


def assert_same(found, file):
    """To rounding. The ``rough`` answers, and a mean of fresh draws, have Monte Carlo errors."""
    with np.load(FOLDER / file) as expected:
        for name, value in expected.items():
            if name in ("labels", "predicted"):
                assert canonical(found[name]) == canonical(value), name
            else:
                atol = 0.02 if name.startswith("rough") or name == "weights" else 1e-4
                assert_allclose(found[name], value, rtol=1e-4, atol=atol, err_msg=name)


def stored_draws(name):
    with np.load(FOLDER / f"{name}_chains.npz") as arrays:
        sites = {n.removeprefix("sites:"): x for n, x in arrays.items() if n.startswith("sites:")}
    return {n: x.reshape(-1, *x.shape[2:]) for n, x in sites.items()}


@each_program
def test_chains_open_whole_and_can_be_saved_again(name, tmp_path):
    model, y = stored.program(name)
    bnp.load(FOLDER / f"{name}_chains.npz", model, y).save(tmp_path / "again.npz")
    fit = bnp.load(tmp_path / "again.npz", model, y)
    jax.tree.map(assert_array_equal, fit.get_samples(), stored_draws(name))
    assert_same(stored.answers(fit.model, fit.get_samples(), y), f"{name}_answers.npz")
    assert fit.converged and np.isfinite(fit.predict(KEY)["y"]).all()


@each_program
def test_bare_draws_keep_their_meaning(name):
    model, y = stored.program(name)
    assert_same(stored.answers(model, stored_draws(name), y), f"{name}_answers.npz")


def test_only_whole_draws_of_the_fixed_width_change_the_base():
    (model, y), draws = stored.program("mixture"), stored_draws("mixture")
    with pytest.raises(ValueError, match="lack the latent sites.*G_width"):
        bnp.clusters(KEY, model, {n: x for n, x in draws.items() if n != "G_loc"}, y)
    assert "G_width" in trace(handlers.substitute(model, {"G_weights": draws["G_weights"][0]}), y)
    asked = stored.mixture_of(bnp.families.Normal.from_data(y, width="learn"))
    with pytest.raises(ValueError, match="does not match this model"):
        bnp.load(FOLDER / "mixture_chains.npz", asked, y)
    new = mixture_model(bnp.families.Normal.from_data(y), 4)
    one = {name: x[0] for name, x in prior_draws(new, n=2).items()}
    assert_allclose(trace(handlers.substitute(new, one), n=2)["G_width"]["value"], one["G_width"])


def test_a_pickled_estimator_opens_and_can_be_pickled_again():
    estimator = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    again = pickle.loads(pickle.dumps(estimator))
    assert_same(stored.estimator_answers(again), "estimator_answers.npz")
    assert len(estimator.clustering_.describe()) == 3 * estimator.n_components_
