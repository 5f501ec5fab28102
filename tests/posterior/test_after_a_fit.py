"""Calls after a fit read the draws through the model and the data that made them."""

import copy
import os
import pickle

import arviz as az
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, NORMAL, fit, mixture_model, prior_draws, two_bumps, vi
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS

import numpyro_bnp as bnp
from numpyro_bnp import families

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y = two_bumps(40)
PRIORS = {"base": NORMAL, "alpha": dist.Gamma(2.0, 4.0)}
ANOTHER = "does not reproduce the recorded site 'G_loc'"


def model(y):
    alpha = numpyro.sample("alpha", PRIORS["alpha"])
    G = bnp.measure("G", bnp.DirichletProcess(alpha, PRIORS["base"]), 4)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G, missing=np.isnan(y)), obs=y)


@pytest.fixture(scope="module")
def fits():
    """Fits whose data, with one gap, the user has since halved in place."""
    y = np.append(Y, np.nan)
    gibbs = fit(bnp.AutoGibbs(model, split_merge=0), y)
    found = {"gibbs": gibbs, "natural": vi(model, y, steps=20, moves=False)}
    y *= 0.5
    return found


@pytest.mark.parametrize("engine", ["gibbs", "natural"])
def test_to_arviz_scores_the_rows_that_were_fitted_and_seen(fits, engine):
    data = bnp.to_arviz(fits[engine])
    assert_allclose(data["observed_data"]["y"][:40], Y, rtol=1e-6)
    assert list(data["log_likelihood"]["y"]["y_seen"]) == list(range(40))
    scores = az.loo(data, pointwise=True)
    assert np.isfinite(scores.pareto_k).all() and scores.pareto_k.shape == (40,)


def test_data_that_have_changed_are_refused_where_there_is_no_copy():
    y, simple = Y.copy(), mixture_model(truncation=1, concentration=1.0)
    results = fit(NUTS(simple), y, warmup=20, draws=5), vi(lambda: simple(y), steps=1)
    for result in results:
        assert bnp.to_arviz(result, num_samples=5)["observed_data"]["y"].shape == (40,)
    y *= 0.5
    with pytest.raises(ValueError, match="have changed since the fit"):
        bnp.to_arviz(results[0])
    assert_allclose(bnp.to_arviz(results[1], num_samples=5)["observed_data"]["y"], Y, rtol=1e-6)


def test_a_rebound_base_is_refused_or_the_fitted_one_is_used(fits, monkeypatch):
    samples, natural = fits["gibbs"].get_samples(), fits["natural"]

    def answers():
        scores = [
            bnp.to_arviz(x, num_samples=5).posterior["y_log_likelihood"] for x in fits.values()
        ]
        return *scores, jax.jit(lambda: handlers.seed(natural.guide, 0)(Y))()["G_raw_scale"]

    fitted = answers()
    monkeypatch.setitem(PRIORS, "base", families.Normal(0.0, 0.1, 2.0, 1.1))
    for now, then in zip(answers(), fitted, strict=True):
        assert_allclose(now, then)
    for call in (
        lambda: bnp.clusters(KEY, model, samples, Y),
        lambda: bnp.sample_assignments(KEY, model, samples, Y),
        lambda: bnp.check_truncation(model, samples, Y),
        lambda: bnp.plots.density(model, samples, Y),
    ):
        with pytest.raises(ValueError, match=ANOTHER):
            call()
    with pytest.raises(ValueError, match="Normal:rate' differs"):
        bnp.NaturalSVI(model).run(KEY, 1, Y, init_state=natural)


def test_new_groups_are_not_drawn_under_another_base():
    def grouped(base):
        def model(count):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 3)
            with numpyro.plate("groups", count):
                bnp.measure("H", bnp.DirichletProcess(1.0, G))

        return model

    samples = prior_draws(grouped(NORMAL), 2)
    with pytest.raises(ValueError, match=ANOTHER):
        bnp.sample_local(KEY, grouped(families.Normal(0.5, 0.1, 2.0, 1.0)), samples, 3)


def test_a_prior_from_the_data_inside_the_model_does_not_follow_new_rows():
    def inside(y):
        mixture_model(families.Normal.from_data(y), 3)(y)

    found = bnp.clusters(KEY, inside, prior_draws(inside, Y), Y)
    with pytest.raises(ValueError, match=f"{ANOTHER}.*from_data"):
        found.memberships([7, 8, 9])


def test_a_fit_checks_its_draws_only_on_new_arguments(monkeypatch):
    def grouped(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 3)
        with numpyro.plate("groups", 2):
            H = bnp.measure("H", bnp.DirichletProcess(1.0, G))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(H[np.arange(len(y)) % 2]), obs=y)

    result, checked = vi(grouped, Y, steps=0, moves=False), []
    for module in "draws", "local":
        check = f"numpyro_bnp.posterior.{module}.require_reproduced"
        monkeypatch.setattr(check, lambda *_, module=module: checked.append(module))
    for args, expected in ((), []), ((Y + 1,), ["draws", "local"]):
        result.predictive(*args, num_draws=2)
        result.sample_local(*args, num_draws=2, num_sweeps=2)
        assert checked == expected


def test_a_saved_fit_keeps_its_priors_and_its_files_mode(fits, tmp_path, monkeypatch):
    path = tmp_path / "fit.npz"
    path.touch(0o600)
    monkeypatch.setitem(PRIORS, "alpha", dist.Gamma(40.0, 1.0))
    fits["natural"].save(path)
    assert os.stat(path).st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="the prior of 'alpha' differs"):
        bnp.NaturalSVI(model).load(path, Y)
    monkeypatch.undo()
    assert_allclose(bnp.NaturalSVI(model).load(path, Y).counts["G"], fits["natural"].counts["G"])


def test_pickle_names_save_and_cloudpickle_works(fits):
    natural = fits["natural"]
    with pytest.raises((pickle.PicklingError, AttributeError), match="fit.save"):
        pickle.dumps(natural)
    for again in pickle.loads(cloudpickle.dumps(natural)), copy.deepcopy(natural):
        assert_allclose(again.counts["G"], natural.counts["G"])


def test_a_fit_continues_on_more_rows_or_names_the_cure(fits):
    more = np.append(Y, [3.0, 3.1, 2.9, 3.2, 2.8])
    engine = bnp.NaturalSVI(model, moves=False)
    assert_allclose(
        engine.run(KEY, 2, more, init_state=fits["natural"]).counts["G"].sum(), 45, 1e-5
    )
    mcmc = pickle.loads(pickle.dumps(fits["gibbs"]))
    mcmc.post_warmup_state = mcmc.last_state
    with pytest.raises(ValueError, match=r"'y' has the shape \(45,\).*init_params"):
        mcmc.run(KEY, more)


def test_learned_params_come_with_the_draws():
    x = np.linspace(-5, 5, 40)

    def shifted(y):
        b = numpyro.param("b", {"slope": jnp.array(1.5)})["slope"]
        bound = numpyro.param("c", 0.5, constraint=dist.constraints.interval(jnp.zeros(()), 1.0))
        numpyro.factor("pull", -jnp.square(bound - 0.75) * 100)
        G = bnp.measure("G", bnp.DirichletProcess(1.0, families.Normal(0, 0.01, 50, 12)), 2)
        numpyro.sample("y", bnp.Mixture(G), obs=y - b * x)

    y = Y + 3 * x
    result = vi(shifted, y, steps=500, moves=False)
    assert_allclose([result.params["b"]["slope"], result.params["c"]], [3, 0.75], atol=0.1)
    samples = {name: draws[::2] for name, draws in result.sample_posterior(KEY, 20).items()}
    labels = bnp.clusters(KEY, shifted, samples, y).labels
    assert (labels == (np.arange(40) + labels[0]) % 2).all()
    del samples["c"]
    with pytest.warns(UserWarning, match=r"lack the params \['c'\].*substitute"):
        bnp.clusters(KEY, shifted, samples, y)


def test_a_subsampled_plate_and_a_latent_inside_scan_are_read_whole():
    def drifting(y):
        def step(level, _):
            level = numpyro.sample("level", dist.Normal(level, 30.0))
            return level, level

        levels = scan(step, 0.0, None, length=len(y))[1]
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal()), 2)
        with numpyro.plate("data", len(y), subsample_size=10) as rows:
            numpyro.sample("y", bnp.Mixture(G, dist.Normal), obs=(y - levels)[rows])

    fixed = bnp.handlers.fix(drifting, "G", weights=[0.5, 0.5], atoms=[-30.0, 30.0])
    levels = np.where(np.arange(40) < 25, 30.0, -30.0)
    found = bnp.clusters(KEY, fixed, {"level": np.tile(levels, (3, 1))}, Y)
    assert (found.labels == (levels < 0)).all()


def test_memberships_match_columns_by_name():
    frame = pd.DataFrame({"a": Y, "b": -Y})
    atoms = {"loc": np.array([[-3.0, 3], [3, -3]]), "scale": np.ones((2, 2))}
    plain = mixture_model(families.DiagonalNormal(np.zeros(2), 1, 2, 1), 2, 1.0)
    fixed = bnp.handlers.fix(plain, "G", atoms=atoms)
    found = bnp.clusters(KEY, fixed, {"G_sticks": np.zeros((3, 1))}, frame)
    assert (found.memberships(frame[["b", "a"]]).argmax(1) == found.labels).all()
    assert (found.memberships(y=frame[["b", "a"]]).argmax(1) == found.labels).all()
    with pytest.raises(ValueError, match=r"columns \['c', 'b'\], but the fit had \['a', 'b'\]"):
        found.memberships(frame.rename(columns={"a": "c"}))


def test_chains_that_disagree_or_stand_still_earn_a_warning(fits, recwarn):
    good = jax.device_get(fits["natural"].sample_posterior(KEY))
    good = {name: x[:200].reshape(2, 100, *x.shape[1:]) for name, x in good.items()}
    bnp.clusters(KEY, model, good, Y)
    assert not [w for w in recwarn if w.category is UserWarning]
    other = prior_draws(handlers.condition(model, {"y": Y}), Y, size=100)
    mixed = {name: np.stack([x[0], other[name]]) for name, x in good.items()}
    with pytest.warns(UserWarning, match="chains disagree: R-hat is"):
        bnp.clusters(KEY, model, mixed, Y)
    with pytest.warns(UserWarning, match="early and late draws disagree"):
        bnp.clusters(KEY, model, jax.tree.map(np.concatenate, mixed), Y)
    with pytest.warns(UserWarning, match=r"\['alpha'\] never move"):
        bnp.clusters(KEY, model, good | {"alpha": np.ones((2, 100), np.float32)}, Y)
