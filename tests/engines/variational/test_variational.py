"""``NaturalSVI``: its bound, its updates and its moves."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from families.test_families import CASES, X
from helpers import (
    GALAXIES,
    KEY,
    NORMAL,
    assert_mean,
    blobs,
    exact_partitions,
    mixture_model,
    same_partition,
    speculating,
    stick_prior,
    student_marginal,
    two_bumps,
    vi,
)
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.util import log_density
from scipy import special, stats

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational import objective
from numpyro_bnp.families import MultivariateNormal

slow = pytest.mark.slow
Y, BASE = GALAXIES, bnp.families.Normal(20, 0.01, 2, 1)


def pitman_yor(y=None, n=None):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    discount = numpyro.sample("discount", dist.Beta(1.0, 4.0))
    G = bnp.measure("G", bnp.PitmanYorProcess(alpha, discount, BASE), 15)
    with numpyro.plate("data", n or len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


@pytest.fixture(scope="module")
def galaxies():
    return vi(pitman_yor, Y)


def assert_never_rises(losses):
    assert (np.diff(losses) <= 4 * np.finfo(np.float32).eps * np.abs(losses[1:]) + 1e-4).all()


def clusters(fit):
    return int((fit.counts["G"] > 0.5).sum())


def best_labels(fit, model, y, **kwargs):
    z = bnp.sample_assignments(KEY, model, fit.sample_posterior(KEY, 15), y, **kwargs)["y"]
    return stats.mode(np.asarray(z)).mode


def test_the_loss_never_rises_and_stops_early(galaxies):
    assert_never_rises(galaxies.losses)
    assert len(galaxies.losses) < 200 and 3 <= clusters(galaxies) <= 5
    assert (np.diff(galaxies.counts["G"]) < 0.01).all()


def check_against_monte_carlo(fit):
    def one(key):
        log_q, guide = log_density(handlers.seed(fit.guide, key), (Y,), {}, {})
        values = {n: s["value"] for n, s in guide.items() if s["type"] == "sample"}
        log_p, sites = log_density(handlers.block(pitman_yor, hide=["y"]), (Y,), {}, values)
        G = sites["G_weights"]["value"], sites["G_loc"]["value"], sites["G_scale"]["value"]
        return log_p - log_q, G

    ratios, G = jax.jit(jax.vmap(one))(jax.random.split(KEY, 8000))
    weights, loc, scale = (np.asarray(x, float)[:, None] for x in G)
    joint = np.log(weights + 1e-300) + stats.norm(loc, scale).logpdf(Y[:, None])
    labels = special.softmax(joint.mean(0), -1)
    assert_mean(ratios + (labels * joint).sum((1, 2)) + special.entr(labels).sum(), -fit.losses[-1])


def test_the_elbo_equals_a_monte_carlo_estimate(galaxies):
    check_against_monte_carlo(galaxies)


@slow
def test_the_monte_carlo_check_catches_a_planted_bug(monkeypatch):
    right = objective._atoms_bound
    monkeypatch.setattr(objective, "_atoms_bound", lambda *args: 0.98 * right(*args))
    with pytest.raises(AssertionError, match="z scores"):
        check_against_monte_carlo(vi(pitman_yor, Y, moves=False))


def test_the_elbo_is_below_the_exact_evidence():
    y = np.array([-4.0, -3.6, -4.3, 5.0, 5.5])
    evidence = exact_partitions(
        5, 4, stick_prior(4, 1.0), lambda block: student_marginal(y[block])
    )[1]
    assert evidence - 2 < -vi(mixture_model(NORMAL, 4, 1.0), y).losses[-1] < evidence


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize(
    "name", [n if n == "multivariate" else pytest.param(n, marks=slow) for n in CASES]
)
def test_one_component_meets_the_evidence(name):
    family, y, marginal = CASES[name]
    fit = vi(
        mixture_model(family, 1, 1.0), y, x=X if family.takes_covariates else None, moves=False
    )
    assert_allclose(-fit.losses[-1], marginal(y), rtol=1e-5)


def test_a_step_is_the_textbook_coordinate_ascent_update(x64):
    engine = bnp.NaturalSVI(mixture_model(BASE, 6, 1.5), moves=False)
    with warnings.catch_warnings(action="ignore", category=bnp.TruncationWarning):
        before = engine.run(KEY, 1, Y, progress_bar=False)
        after = engine.run(KEY, 1, Y, progress_bar=False, init_state=before).params
    n, mean, scatter = (
        np.array(before.params[f"G_auto_statistics_{f}"]) for f in ("size", "mean", "scatter")
    )
    kappa, a = 0.01 + n, 2 + n / 2
    loc, b = (0.2 + n * mean) / kappa, 1 + scatter / 2 + 0.01 * n / kappa * (mean - 20) ** 2 / 2
    taken, left = 1 + n[:-1], 1.5 + np.cumsum(n[::-1])[::-1][1:]
    taken, left = (special.digamma(c) - special.digamma(taken + left) for c in (taken, left))
    logits = np.r_[taken, 0] + np.r_[0, np.cumsum(left)]
    logits = (
        logits + (special.digamma(a) - np.log(b) - 1 / kappa - a / b * (Y[:, None] - loc) ** 2) / 2
    )
    r = special.softmax(logits, 1)
    assert_allclose(after["G_auto_counts"], r.sum(0), rtol=1e-9)
    assert_allclose(after["G_auto_statistics_mean"], Y @ r / r.sum(0), rtol=1e-9)


@pytest.mark.core
def test_draws_guide_and_arviz(galaxies):
    az = pytest.importorskip("arviz")
    samples = galaxies.sample_posterior(KEY, 300)
    prior = Predictive(pitman_yor, num_samples=1)(KEY, n=1)
    assert {n: v.shape[1:] for n, v in samples.items()} == {
        n: v.shape[1:] for n, v in prior.items() if n != "y"
    }
    grid = np.linspace(-100, 140, 4801)
    density = np.exp(log_likelihood(pitman_yor, samples, grid)["y"]).mean(0)
    assert_allclose(np.trapezoid(density, grid), 1, atol=1e-3)
    y = Predictive(pitman_yor, guide=galaxies.guide, params=galaxies.params, num_samples=200)(
        KEY, n=50
    )["y"]
    assert y.shape == (200, 50) and abs(np.median(y) - np.median(Y)) < 1
    data = bnp.to_arviz(galaxies, Y)
    assert data.log_likelihood["y"].shape == (1, 1000, 82) and az.loo(
        data, pointwise=True
    ).pareto_k.shape == (82,)
    assert data.posterior["G_num_clusters"].median() >= clusters(galaxies)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_stock_svi_takes_the_same_steps():
    engine = bnp.NaturalSVI(pitman_yor, moves=False, tolerance=0)
    start = engine.run(KEY, 0, Y, progress_bar=False)
    ours = engine.run(KEY, 10, Y, progress_bar=False, init_state=start)
    theirs = SVI(pitman_yor, start.guide, start.optim(), start.elbo).run(
        KEY, 10, Y, progress_bar=False
    )
    assert_allclose(theirs.losses, ours.losses, rtol=1e-4)
    assert_allclose(theirs.params["G_auto_counts"], ours.counts["G"], atol=0.02)


@slow
def test_the_guide_trains_under_a_plain_elbo_too(galaxies):
    # The statistics of an empty atom matter on the scale of the prior's precision, 0.01, so the
    # steps must shrink well below that.
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, 1000))
    svi = SVI(pitman_yor, galaxies.guide, optimizer, Trace_ELBO(32))
    trained = svi.run(KEY, 1000, Y, progress_bar=False).params
    loss = jax.jit(lambda p: Trace_ELBO(8000).loss(KEY, p, pitman_yor, galaxies.guide, Y))
    # With the labels summed out the bound is tighter, and it has its own optimum.
    assert loss(trained) < loss(galaxies.params) < galaxies.losses[-1]


@slow
@pytest.mark.parametrize("truncation, seed", [(50, 0), (21, 1)])
def test_finds_twenty_clusters_whatever_the_truncation(truncation, seed):
    y, truth = blobs(6000)
    model = mixture_model(MultivariateNormal.from_data(y), truncation)
    fit = vi(model, y, seed=seed)
    assert_never_rises(fit.losses)
    assert clusters(fit) == 20 and same_partition(best_labels(fit, model, y), truth)


@slow
def test_births_rescue_a_start_from_one_cluster():
    y = np.random.default_rng(0).normal(10 * (np.arange(500) % 5))
    engine = bnp.NaturalSVI(mixture_model(bnp.families.Normal(20, 0.01, 2, 1)))
    lump = engine.run(KEY, 20, np.random.default_rng(0).normal(20, 15, 500), progress_bar=False)
    assert clusters(lump) == 1
    rescued = engine.run(KEY, 100, y, progress_bar=False, init_state=lump)
    # Four low draws around 30 are more probable as a sixth cluster, as the closed form shows.
    five = np.arange(500) % 5
    six = np.where((five == 3) & (y < 27.6), 5, five)
    scores = [
        stick_prior(12, 0.7)(z) + sum(student_marginal(y[z == k], 20, 0.01) for k in set(z))
        for z in (five, six)
    ]
    assert scores[1] > scores[0]
    assert clusters(rescued) == 6
    assert_allclose(rescued.counts["G"][:6], np.sort(np.bincount(six))[::-1], atol=0.5)


@slow
@pytest.mark.parametrize("speculates", [False, True])
def test_the_concentration_has_its_posterior_given_clear_clusters(speculates):
    y = np.random.default_rng(0).normal(30 * (np.arange(600) % 6))
    with speculating(speculates):
        fit = vi(mixture_model(bnp.families.Normal(75, 1e-4, 2, 1), 40), y)
    grid = np.linspace(0.01, 15, 3000)
    log_posterior = [stick_prior(40, a)(np.arange(600) % 6) for a in grid] + stats.gamma(
        2, scale=0.5
    ).logpdf(grid)
    mean = special.softmax(log_posterior) @ grid
    assert_allclose(fit.sample_posterior(KEY, 20_000)["alpha"].mean(), mean, rtol=0.02)


@slow
def test_duplicate_points_share_the_midpoint():
    y = np.repeat([[0, 0], [4, 4]], 200, 0)
    model = mixture_model(MultivariateNormal.from_data(y))
    fit = vi(model, y)
    assert clusters(fit) == 2
    z = bnp.sample_assignments(KEY, model, fit.sample_posterior(KEY, 2000), np.array([[2, 2]]))["y"]
    assert_mean(z == 0, (z == 1).mean(), (0.5 / 2000) ** 0.5)


@slow
def test_restarts_keep_the_best_and_a_tight_truncation_warns():
    model = mixture_model(BASE, 3, 1.0)
    with pytest.warns(bnp.TruncationWarning, match="truncation="):
        one, many = (vi(model, Y, moves=False, num_restarts=n).losses[-1] for n in (1, 8))
    assert many <= one


@slow
def test_measures_in_a_plate_find_their_own_numbers_of_clusters():
    group = np.arange(900) % 3
    y = np.random.default_rng(0).normal(12 * (np.arange(900) // 3 % (group + 1)))

    def model(y):
        with numpyro.plate("groups", 3):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(10, 0.01, 2, 1)), 8)
        numpyro.sample("y", bnp.Mixture(G[group]), obs=y)

    assert (vi(model, y).counts["G"] > 0.5).sum(1).tolist() == [1, 2, 3]


@slow
def test_missing_features_are_marginalised():
    rng = np.random.default_rng(0)
    truth, cov = np.arange(3000) % 2, np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]])
    y = rng.multivariate_normal(np.zeros(3), cov, 3000) + 12 * truth[:, None]
    y[y[:, 0] % 12 < 3, 1] = np.nan  # missing at random: dropping these would bias the mean
    y[:5] = np.nan
    fit = vi(mixture_model(MultivariateNormal(6, 0.01, 5, np.eye(3)), 6), y, missing=np.isnan(y))
    assert_never_rises(fit.losses)
    samples = jax.tree.map(lambda x: np.mean(x, 0), fit.sample_posterior(KEY, 100))
    assert clusters(fit) == 2 and np.isclose(fit.counts["G"].sum(), 2995)
    assert_allclose(np.sort(samples["G_loc"][:2], 0), [[0] * 3, [12] * 3], atol=0.15)
    assert_allclose(samples["G_scale_tril"][0] @ samples["G_scale_tril"][0].T, cov, atol=0.2)


@slow
def test_known_labels_and_explicit_ones():
    y, explicit = two_bumps(40), bnp.handlers.instantiate(mixture_model(truncation=6))
    known = handlers.condition(explicit, {"y_labels": np.r_[3, 1, np.full(38, -1)]})
    assert_allclose(vi(known, y).counts["G"][np.array([3, 1])], 20, atol=0.5)
    z = vi(explicit, y).sample_posterior(KEY, 50)["y_labels"]
    assert z.shape == (50, 40) and (z[:, 0] != z[:, 1]).mean() > 0.9


@slow
def test_atoms_with_no_closed_form_get_gradients_and_merges():
    y = np.random.default_rng(0).standard_t(6, 600) + 15 * (np.arange(600) % 3)
    fit = vi(
        mixture_model(dist.Normal(0, 30), 10, kernel=lambda a: dist.StudentT(6, a)), y, steps=300
    )
    assert clusters(fit) == 3
    assert_allclose(
        np.sort(fit.sample_posterior(KEY, 200)["G_atoms"][:, :3].mean(0)), [0, 15, 30], atol=0.3
    )


@slow
@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_network_learns_beside_conjugate_atoms(batch_size):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 1000)
    y = np.sin(2 * x) + 6 * (np.arange(1000) % 2) + 0.2 * rng.normal(size=1000)

    def model(y, x):
        w = numpyro.param(
            "w", lambda key: jax.random.normal(key, (3, 12)) * jnp.array([[1], [1], [0.1]])
        )
        G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(3, 0.01, 2, 0.1)), 8)
        numpyro.sample("y", bnp.Mixture(G), obs=y - jnp.tanh(x[:, None] * w[0] + w[1]) @ w[2])

    fit = vi(model, y, x=x, steps=1100, batch_size=batch_size, optimizer=optax.adam(0.01))
    assert clusters(fit) == 2 and fit.params["w"].shape == (3, 12)
    assert_allclose(fit.sample_posterior(KEY, 50)["G_scale"][:, :2].mean(0), 0.2, atol=0.04)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_a_base_hyperparameter_gets_its_exact_posterior():
    y = np.array([2.0, 3.0, 2.5, 3.5])

    def model(y):
        base = bnp.families.Normal(numpyro.sample("loc", dist.Normal()), 1, 30, 30)
        numpyro.sample(
            "y", bnp.Mixture(bnp.measure("G", bnp.DirichletProcess(1.0, base), 1)), obs=y
        )

    grid = np.linspace(-4, 6, 500)
    probs = special.softmax(
        [student_marginal(y, g, 1, 30, 30) for g in grid] + stats.norm.logpdf(grid)
    )
    mean, draws = (
        probs @ grid,
        vi(model, y, steps=4000, moves=False).sample_posterior(KEY, 4000)["loc"],
    )
    assert_allclose(
        [draws.mean(), draws.std()], [mean, (probs @ (grid - mean) ** 2) ** 0.5], atol=0.15
    )


def test_a_step_that_is_not_finite_names_the_site_and_keeps_the_last_good_state():
    def model(y):
        mixture_model(truncation=4, concentration=1.0)(y)
        numpyro.factor("cliff", jnp.log(1 - (p := numpyro.param("p", 0.0))) + 100 * p)

    with pytest.raises(FloatingPointError, match="'cliff'") as caught:
        vi(model, two_bumps(20), optimizer=optax.sgd(0.003), moves=False)
    fit = caught.value.fit
    assert 0.5 < fit.params["p"] < 1 and len(fit.losses) == 4 and np.isfinite(fit.losses).all()


def test_bad_input():
    with pytest.raises(ValueError, match="Site 'y'.*missing="):
        vi(mixture_model(), [1.0, np.nan])
    with pytest.raises(ValueError, match="'coin'"):
        vi(lambda: numpyro.sample("coin", dist.Bernoulli(0.5)))
    with pytest.raises(ValueError, match="Optax"):
        bnp.NaturalSVI(pitman_yor, optimizer=numpyro.optim.Adam(0.1))
    with pytest.raises(ValueError, match="batch_size"):
        bnp.NaturalSVI(pitman_yor, 0)
