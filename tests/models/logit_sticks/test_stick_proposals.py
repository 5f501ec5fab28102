"""``NaturalSVI`` finds the clusters of a logit stick-breaking mixture."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.models.logit_sticks.refit import _mean_log_weights
from numpyro_bnp.models.mixture.seeds import has_more_clumps

slow = pytest.mark.slow


def model(base, x, y=None, kernel=None, weights=None):
    G = bnp.measure("G", bnp.LogitStickBreakingProcess(dist.Normal(np.zeros(2), 5.0), base))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", bnp.Mixture(G.at(x), kernel, weights=weights), obs=y)


def clusters(count, dependent, size=1500):
    """Clusters 20 standard deviations apart. Dependent ones each hold an interval of a feature."""
    rng = np.random.default_rng(0)
    truth, u = np.arange(size) % count, rng.random(size)
    x = np.c_[np.ones(size), 3.5 * (((truth + u) / count if dependent else u) - 0.5)]
    return x, rng.normal(20.0 * rng.permutation(count)[truth]), np.bincount(truth)


def assert_sizes(fit, expected, rtol=0.01):
    counts = np.asarray(fit.counts["G"])
    assert_allclose(np.sort(counts[counts > 0.5]), np.sort(expected), rtol)


@slow
@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize("count, truncation", [(2, 20), (3, 20), (10, 20), (26, 40), (60, 80)])
def test_separate_clusters_are_found(count, truncation, dependent):
    x, y, sizes = clusters(count, dependent)
    fit = vi(model, bnp.families.Normal.from_data(y), x, y, steps=64)
    assert_sizes(fit, sizes)
    assert fit.counts["G"].shape == (truncation,)


@slow
def test_atoms_with_no_closed_form_and_weighted_rows():
    x, y, sizes = clusters(3, True, 300)
    fit = vi(model, dist.Normal(20.0, 30.0), x, y, dist.Normal, np.full(300, 2.0), steps=64)
    assert_sizes(fit, 2 * sizes)


@slow
def test_minibatches_find_the_clusters():
    x, y, sizes = clusters(10, True)
    fit = vi(model, bnp.families.Normal.from_data(y), x, y, steps=300, batch_size=256)
    assert_sizes(fit, sizes, 0.1)


@slow
def test_a_cluster_on_both_sides_of_another_is_cut():
    x, _, _ = clusters(3, True)
    y = np.random.default_rng(1).normal(20.0 * (np.arange(len(x)) % 3 == 1))
    base, grid = bnp.families.Normal.from_data(y), np.c_[np.ones(3), [-1.2, 0.0, 1.2]]
    draws = vi(model, base, x, y, steps=64).sample_posterior(KEY, 50)
    upper = bnp.predictive(model, draws, base, grid)["y"].survival(10.0).mean(0)
    assert_allclose(np.ravel(upper), [0, 1, 0], atol=0.05)


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")  # a start fills every atom
@pytest.mark.parametrize("known", [False, True])
def test_only_unknown_labels_have_moves(known, capsys):
    x, y, _ = clusters(2, True, 8)

    def labelled():
        process = bnp.LogitStickBreakingProcess(
            dist.Normal(np.zeros(2), 5.0), bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
        )
        G = bnp.measure("G", process, 3)
        with numpyro.plate("data", len(x)):
            mixture = bnp.Mixture(G.at(x))
            numpyro.sample("y", mixture.given(np.arange(8) % 2) if known else mixture, obs=y)

    vi(labelled, steps=0)
    assert ("births" in capsys.readouterr().out) != known


def test_only_more_clumps_than_seeds_ask_for_atoms():
    rng, asks = np.random.default_rng(0), jax.jit(lambda y: has_more_clumps(KEY, Rows(y), 20))
    many, few = (20.0 * rng.integers(count, size=1000) for count in (60, 10))
    assert asks(rng.normal(many))
    assert not any(map(asks, [many, rng.normal(few), rng.random(1000), rng.normal(size=1000)]))


def test_the_mean_log_weights_are_bounded_closely_in_both_tails():
    loc, scale = np.array([-12.0, 0.5, 12.0]), np.array([2.0, 0.2, 2.0])
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    logits = loc[:, None] + scale[:, None] * nodes
    left = -np.logaddexp(0, logits) @ weights / weights.sum()
    exact = np.r_[loc + left, 0] + np.r_[0, left.cumsum()]
    bound = _mean_log_weights((loc[:, None], np.log(scale)[:, None]), np.ones((1, 1)))[:, 0]
    assert_allclose(bound, exact, rtol=0, atol=2e-4)
    far = _mean_log_weights((loc[:1, None], np.log(scale)[:1, None]), np.ones((1, 1)))[1, 0]
    assert_allclose(far, -np.exp(loc[0] + scale[0] ** 2 / 2), 1e-4)  # a lognormal mean
