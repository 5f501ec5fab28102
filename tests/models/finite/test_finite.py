"""The mixture of finite mixtures, against enumeration and Miller and Harrison's galaxy table."""

import itertools

import jax
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    GALAXIES,
    KEY,
    NORMAL,
    assert_frequencies,
    assert_mean,
    assert_partitions,
    blobs,
    canonical,
    exact_partitions,
    fit,
    plan_of,
    prior_draws,
    student_marginal,
    trace,
    two_bumps,
    vi,
)
from numpyro.infer import NUTS
from scipy import stats
from scipy.special import gammaln, logsumexp

import numpyro_bnp as bnp
from numpyro_bnp.models.mixture.gibbs.collapsed import CollapsedSweeps
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y, SIZE, RATE, SHARE = np.array([-2.1, -1.3, 0.2, 1.9, 2.6]), 4, 1.5, 0.7
PROCESS = bnp.MixtureOfFiniteMixtures(dist.Poisson(RATE), SHARE, NORMAL)


def model_of(process, truncation=None):
    def model(y):
        G = bnp.measure("G", process, truncation)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(G), obs=y)

    return model


def log_joint(labels, size=SIZE):
    """For each k up to ``size``, the log probability of it and of the labels."""
    k, counts = np.arange(1, size + 1), np.bincount(labels)
    prior = np.append(stats.poisson.pmf(k[:-1] - 1, RATE), stats.poisson.sf(size - 2, RATE))
    cells = (gammaln(SHARE + counts) - gammaln(SHARE)).sum()
    given = cells + gammaln(k * SHARE) - gammaln(k * SHARE + len(labels))
    return np.where(k > labels.max(), np.log(prior) + given, -np.inf)


def exact(prior=lambda labels: logsumexp(log_joint(labels))):
    return exact_partitions(len(Y), SIZE, prior, lambda rows: student_marginal(Y[rows]))


@pytest.mark.slow
@pytest.mark.core
def test_gibbs_matches_enumeration():
    mcmc = fit(bnp.AutoGibbs(model_of(PROCESS, SIZE)), Y, draws=30_000, extra_fields=["labels.y"])
    assert_partitions(mcmc.get_extra_fields()["labels.y"], exact()[0])
    with np.errstate(invalid="ignore"):
        evidences = [exact(lambda labels, k=k: log_joint(labels)[k])[1] for k in range(SIZE)]
    masses = {(k + 1,): np.exp(x) for k, x in enumerate(evidences)}
    samples = mcmc.get_samples()
    assert_frequencies(samples["G_num_components"][:, None], masses)
    assert ((samples["G_weights"] > 0).sum(1) <= samples["G_num_components"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "move", [CollapsedSweeps(2.0), ConjugateSplitMerge(2.0)], ids=["urn", "launch"]
)
def test_each_move_alone_matches_enumeration(move):
    assert_partitions(moves.chain_of(move, model_of(PROCESS, SIZE), (Y,), 30_000), exact()[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*diverged")
def test_the_galaxy_table_of_miller_and_harrison():
    span, middle = np.ptp(GALAXIES), (GALAXIES.max() + GALAXIES.min()) / 2

    def model(y):
        b = numpyro.sample("b", dist.Gamma(0.2, 10 / span**2))
        base = {"loc": dist.Normal(middle, span), "precision": dist.Gamma(2.0, b)}
        G = bnp.measure("G", bnp.MixtureOfFiniteMixtures(dist.DiscreteUniform(0, 29), 1.0, base))
        with numpyro.plate("data", len(y)):
            numpyro.sample(
                "y", bnp.Mixture(G, lambda a: dist.Normal(a["loc"], a["precision"] ** -0.5)), obs=y
            )

    result = bnp.fit(KEY, model, GALAXIES, ess=4000, num_samples=8000, progress_bar=False)
    k = result.get_samples()["G_num_components"]
    table = [0.060, 0.134, 0.187, 0.194, 0.158, 0.110, 0.069, 0.040, 0.023, 0.012]
    np.testing.assert_allclose(np.bincount(k)[3:13] / len(k), table, atol=0.02)
    assert "G_num_components" in result.summary().index


@pytest.mark.slow
def test_a_large_concentration_still_opens_clusters():
    """The weight of a new cluster is then far below the least float."""
    model = model_of(bnp.MixtureOfFiniteMixtures(dist.Poisson(2.0), 50.0, NORMAL), 10)
    assert (fit(bnp.AutoGibbs(model), two_bumps(400)).get_samples()["G_num_components"] == 2).all()


def test_the_priors_match_enumeration():
    masses = {}
    for labels in map(np.array, itertools.product(range(14), repeat=3)):
        masses[canonical(labels)] = (
            masses.get(canonical(labels), 0) + np.exp(log_joint(labels, 14)).sum()
        )
    by_count = np.bincount([max(p) + 1 for p in masses], list(masses.values()))
    np.testing.assert_allclose(bnp.priors.num_clusters(PROCESS, 3), by_count, atol=1e-5)
    np.testing.assert_allclose(PROCESS.log_prob_partition([4, 4, 1]), np.log(masses[0, 0, 1]), 1e-5)
    labels = jax.jit(jax.vmap(lambda key: PROCESS.sample_urn(key, 3)[0]))(
        jax.random.split(KEY, 4000)
    )
    assert_partitions(labels, masses)
    np.testing.assert_allclose(
        bnp.priors.num_components(PROCESS)[:9], stats.poisson.pmf(np.arange(9) - 1, RATE), 1e-5
    )
    assert bnp.priors.truncation(PROCESS, 1e-3) == stats.poisson.isf(1e-3, RATE) + 1
    kind = bnp.MixtureOfFiniteMixtures
    found = bnp.priors.concentration(
        kind, by_count @ np.arange(4), 3, num_components=dist.Poisson(RATE)
    )
    assert found == pytest.approx(SHARE, rel=1e-3)


def test_prior_draws_have_their_law():
    draws = prior_draws(model_of(PROCESS, SIZE), Y, size=4000)
    k, weights = draws["G_num_components"], draws["G_weights"]
    assert_mean(k == SIZE, stats.poisson.sf(SIZE - 2, RATE))
    assert_mean(weights[k == 3], [1 / 3, 1 / 3, 1 / 3, 0], 1e-6)
    assert_mean(weights[k == 3, 2] ** 2, stats.beta(SHARE, 2 * SHARE).moment(2))


@pytest.mark.slow
def test_a_variational_fit_counts_the_components():
    y, labels = blobs(600, clusters=4, dim=2)
    model = model_of(
        bnp.MixtureOfFiniteMixtures(
            dist.DiscreteUniform(0, 7), 1.0, bnp.families.DiagonalNormal.from_data(y)
        ),
        10,
    )
    draws = vi(model, y).sample_posterior(KEY, 200)
    assert np.mean(draws["G_num_components"] == len(set(labels))) > 0.9


def test_plans_and_refusals():
    y = two_bumps(20)
    assert "collapsed sweeps, split-merge" in plan_of(model_of(PROCESS), y)["labels of y"]
    three = bnp.MixtureOfFiniteMixtures(dist.Delta(2), 1.0, NORMAL)
    assert trace(model_of(three), y)["G_weights"]["value"].shape == (3,)
    with pytest.raises(ValueError, match="whole number of components, which NUTS"):
        fit(NUTS(model_of(three)), y)
    for arguments, message in [
        ((3, 1.0), "num_components must be a NumPyro distribution"),
        ((dist.Gamma(1.0), 1.0), "num_components must be .* whole number"),
        ((dist.DiscreteUniform(-1, 4), 1.0), "num_components: its least value"),
        ((dist.Poisson(1.0), 0.0), "concentration must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            bnp.MixtureOfFiniteMixtures(*arguments, NORMAL)
    with pytest.raises(ValueError, match="expected must be between"):
        bnp.priors.concentration(type(three), 4, 50, num_components=dist.Delta(2))
