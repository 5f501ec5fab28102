"""Logit stick-breaking, against enumeration with the sticks integrated out by quadrature."""

import itertools

import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_frequencies,
    assert_mean,
    fit,
    plan_of,
    prior_draws,
    student_marginal,
    trace,
    vi,
)
from numpyro.infer import NUTS
from scipy import stats
from scipy.special import expit, logsumexp

import numpyro_bnp as bnp
from numpyro_bnp.models.logit_sticks.edits import EditSticks

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y, X = np.array([-1.5, -0.8, 1.2, 0.3]), np.c_[np.ones(4), [-1.0, -0.3, 0.6, 1.4]]
LOC, TRIL, SIZE = np.array([0.4, -0.3]), np.array([[1.2, 0.0], [0.5, 1.5]]), 4
LAW = dist.MultivariateNormal(LOC, scale_tril=TRIL)


def model(x, y=None, law=LAW, base=NORMAL, truncation=SIZE):
    G = bnp.measure("G", bnp.LogitStickBreakingProcess(law, base), truncation)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", bnp.Mixture(G.at(x)), obs=y)


def exact():
    """The mass of each labelling, and the posterior mean of the first stick's coefficients."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    b = LOC + np.array([*itertools.product(nodes, nodes)]) @ TRIL.T
    weights, stops = np.outer(weights, weights).ravel() / weights.sum() ** 2, expit(b @ X.T)
    masses, total = {}, 0.0
    for labels in map(np.array, itertools.product(range(SIZE), repeat=len(Y))):
        sticks = [
            weights * np.where(labels == k, stops, np.where(labels > k, 1 - stops, 1)).prod(1)
            for k in range(SIZE - 1)
        ]
        mass = np.exp(sum(student_marginal(Y[labels == k]) for k in set(labels)))
        masses[tuple(labels)] = mass = mass * np.sum(sticks, 1).prod()
        total += mass * sticks[0] @ b / sticks[0].sum()
    return masses, total / sum(masses.values())


def assert_labels(labels, masses):
    assert_frequencies(labels, masses)
    each, mass = np.array(list(masses)), np.array(list(masses.values()))
    for summary in (lambda x: x, lambda x: (np.diff(np.sort(x, 1)) > 0).sum(1)):
        assert_mean(summary(np.asarray(labels)), mass @ summary(each) / mass.sum())


@pytest.mark.slow
@pytest.mark.core
def test_gibbs_matches_enumeration():
    mcmc, (masses, mean) = (
        fit(bnp.AutoGibbs(model), X, Y, draws=20_000, extra_fields=["labels.y"]),
        exact(),
    )
    assert_labels(mcmc.get_extra_fields()["labels.y"], masses)
    assert_mean(mcmc.get_samples()["G_sticks"][:, 0], mean)


@pytest.mark.slow
def test_the_edits_alone_match_enumeration():
    assert_labels(moves.chain_of(EditSticks(None, True), model, (X, Y), 60_000), exact()[0])


@pytest.mark.slow
def test_nuts_matches_enumeration():
    samples = fit(NUTS(model, target_accept_prob=0.9), X, Y, warmup=500, draws=8000).get_samples()
    assert_labels(bnp.sample_assignments(KEY, model, samples, X, Y)["y"], exact()[0])


def test_the_density_moments_and_draws_follow_each_rows_weights():
    sites = trace(model, X)
    stops, law = expit(X @ np.asarray(sites["G_sticks"]["value"]).T), sites["y"]["fn"]
    weights = np.c_[stops, np.ones(4)] * np.c_[np.ones(4), (1 - stops).cumprod(1)]
    loc, scale = (np.asarray(sites[f"G_{name}"]["value"]) for name in ("loc", "scale"))
    expected = logsumexp(stats.norm.logpdf(Y[:, None], loc, scale), 1, weights)
    np.testing.assert_allclose(law.log_prob(Y), expected, 1e-4)
    np.testing.assert_allclose(law.mean, weights @ loc, 1e-4, 1e-5)
    assert_mean(law.sample(KEY, (4000,)), weights @ loc)
    draws = prior_draws(model, X, size=2)
    means = bnp.predictive(model, draws, X)["y"].mean()
    for i in range(2):
        at_draw = numpyro.handlers.substitute(model, {name: x[i] for name, x in draws.items()})
        np.testing.assert_allclose(means[i], trace(at_draw, X)["y"]["fn"].mean, 1e-4, 1e-5)


@pytest.mark.slow
def test_minibatches_find_a_moving_share():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(4000), rng.uniform(-2, 2, 4000)]
    y = rng.normal(6.0 * (rng.random(4000) < expit(2 * x[:, 1])))
    arguments = dist.Normal(np.zeros(2), 3.0), bnp.families.Normal.from_data(y), 6
    draws = vi(model, x, y, *arguments, steps=1500, batch_size=256).sample_posterior(KEY, 50)
    grid = np.c_[np.ones(5), np.linspace(-1.5, 1.5, 5)]
    upper = bnp.predictive(model, draws, grid, None, *arguments)["y"].survival(3.0).mean(0)
    np.testing.assert_allclose(upper, expit(2 * grid[:, 1]), atol=0.05)


def test_plans_and_refusals():
    plan = plan_of(model, X, Y)
    assert plan["G_sticks"] == "elliptical slice sampling" and "split-merge" in plan["labels of y"]

    def using(use):
        def other():
            use(bnp.measure("G", bnp.LogitStickBreakingProcess(LAW, NORMAL), SIZE))

        return other

    def read_twice(G):
        numpyro.sample("y", bnp.Mixture(G.at(X)), obs=Y)
        numpyro.sample("z", dist.Normal(G.at(X).weights[:, 0]), obs=Y)

    assert plan_of(using(read_twice))["G_sticks"].startswith("NUTS")
    for use, message in [
        (bnp.Mixture, r"Use Mixture\(G.at\(features\)\)"),
        (lambda G: bnp.DirichletProcess(1.0, G.at(X)), "DirichletProcess cannot draw from 'G'"),
        (lambda G: G.at(X[:, :1]), "need a last axis of 2"),
        (lambda G: G.at(X * np.nan), "features of G.at must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            trace(using(use))
    for law in dist.Normal(), dist.Laplace(np.zeros(2)), 1.0:
        with pytest.raises(ValueError, match="coefficients must be a normal law of one vector"):
            bnp.LogitStickBreakingProcess(law, NORMAL)
