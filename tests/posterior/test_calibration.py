"""Probabilities of clusters, against the true ones of simulated data."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, mixture_model
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_bnp as bnp
from numpyro_bnp.posterior.partitions.matching import shares_of_atoms

BASE = {"loc": dist.Normal(0, 10), "scale": dist.HalfNormal(10)}


def kernel(atom):
    return dist.Normal(atom["loc"], atom["scale"])


def true_draws(rng, weights, locs, scales, size=60):
    """The true mixture under many numberings. One component is cut in two in each draw."""
    draws = {"G_sticks": [], "G_loc": [], "G_scale": []}
    for cut in rng.integers(len(weights), size=size):
        w, copies = np.r_[weights, 0.0], np.r_[: len(weights), cut]
        w[[cut, -1]] = weights[cut] * rng.dirichlet([0.3, 0.3]).clip(1e-4)
        order = rng.permutation(len(w))
        w = np.r_[w[order], 1e-9]
        draws["G_sticks"].append(np.log(w[:-1] / np.cumsum(w[::-1])[-2::-1]))
        draws["G_loc"].append(np.r_[np.take(locs, copies[order]), 0])
        draws["G_scale"].append(np.r_[np.take(scales, copies[order]), 1])
    return {name: np.array(x) for name, x in draws.items()}


@pytest.mark.parametrize(
    "weights, locs, scales",
    [
        ([0.85, 0.15], [0, 3.5], [1, 1]),
        ([0.7, 0.3], [0, 0], [1, 6]),
        ([0.6, 0.3, 0.1], [0, 3.5, 7], [1, 1, 1]),
    ],
)
def test_draws_of_the_truth_give_the_true_probabilities(weights, locs, scales):
    rng = np.random.default_rng(0)
    z = rng.choice(len(weights), 1000, p=weights)
    y = rng.normal(np.take(locs, z), np.take(scales, z))
    exact = weights * stats.norm.pdf(y[:, None], locs, scales)
    model = mixture_model(BASE, len(weights) + 2, 1.0, kernel)
    found = bnp.clusters(KEY, model, true_draws(rng, weights, locs, scales), y)
    # Shares in proportion to the rows are wrong by 0.09 to 0.36.
    assert_allclose(found.memberships(y)[:, :-1], exact / exact.sum(1, keepdims=True), atol=0.02)
    assert_allclose(found.weights.mean(0), weights, atol=0.01)
    means = found.describe().xs("mean", level="estimate")
    assert_allclose(means["size", "share"], weights, atol=0.01)
    assert_allclose(means["y", "sd"], scales, rtol=0.01)


def test_merged_clusters_share_an_atom_and_a_small_one_is_not_inflated():
    apart = [[90, 10, 0], [10, 90, 0], [0, 0, 4], [0, 0, 0]]
    merged = [[100, 100, 0], [0, 0, 0], [0, 0, 4], [0, 0, 0]]
    absorbed = [[90, 10, 0], [10, 90, 4], [0, 0, 0], [0, 0, 0]]
    with_a_stray = [[99, 100, 0], [1, 0, 0], [0, 0, 4], [0, 0, 0]]
    shares = shares_of_atoms(np.array([apart, merged, absorbed, with_a_stray]))
    assert_allclose(shares[0], np.eye(4))
    assert_allclose(shares[1, 0], [0.5, 0.5, 0, 0], atol=1e-4)
    assert_allclose(shares[2, :2], [[1, 0, 0, 0], [0, 100 / 104, 4 / 104, 0]], atol=1e-4)
    assert_allclose(shares[3, :2], [[0.5, 0.5, 0, 0], [1, 0, 0, 0]], atol=0.005)


def two_regimes(size):
    """Standard deviations of 1 and 3, and the true probability of the second at each step."""
    rng, moves = np.random.default_rng(0), np.array([[0.95, 0.05], [0.05, 0.95]])
    y = rng.normal(0, 1 + 2 * (np.cumsum(rng.random(size) < 0.05) % 2))
    likelihoods = stats.norm.pdf(y[:, None], 0, [1, 3])
    before, after = np.ones((2, size, 2))
    for t in range(1, size):
        before[t] = (x := before[t - 1] * likelihoods[t - 1]) @ moves / x.sum()
        after[-1 - t] = (x := after[-t] * likelihoods[-t]) @ moves / x.sum()
    joint = before * likelihoods * after
    return y, joint[:, 1] / joint.sum(1)


def assert_calibrated(probs, exact):
    """Shares in proportion to the steps give a slope over 1.1, and nothing below 0.05."""
    assert probs.min() < 0.02 and probs.max() > 0.98
    assert abs(np.polyfit(probs, exact, 1)[0] - 1) < 0.05 and np.abs(probs - exact).mean() < 0.03


def regimes_model(y):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(0.0, 0.05, 2.0, 2.0)), 10)
    P = bnp.measure("P", bnp.MarkovTransitions(2.0, G, stickiness=10.0))
    numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=len(y)), obs=y)


@pytest.mark.slow
def test_fitted_regimes_have_calibrated_probabilities():
    y, exact = two_regimes(1000)
    options = {"num_samples": 200, "ess": 50, "r_hat": 1.1, "progress_bar": False}
    found = bnp.fit(KEY, regimes_model, y, **options).clusters()
    assert_calibrated(found.memberships(y)[:, found.atoms["scale"].mean(0).argmax()], exact)
