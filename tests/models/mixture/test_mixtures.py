"""The sampler against enumeration, closed forms and published posteriors."""

from functools import cache

import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from families.test_families import CASES, X
from helpers import (
    GALAXIES,
    KEY,
    NEAL,
    NORMAL,
    assert_mean,
    assert_partitions,
    exact_partitions,
    fit,
    log_prob_labels,
    mixture_model,
    stick_prior,
    student_marginal,
)
from numpyro.infer import NUTS
from scipy import stats

import numpyro_bnp as bnp
from numpyro_bnp.models.mixture.gibbs import sides

Y = np.array([-2.0, -1.2, 0.1, 1.5, 2.2])
slow, core = pytest.mark.slow, pytest.mark.core
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


def model_of(process, size, group=None, plate=False):
    def model(y, x=None, missing=None):
        if plate:
            with numpyro.plate("groups", 2):
                G = bnp.measure("G", process, size)
        else:
            G = bnp.measure("G", process, size)
        G = G if group is None else G[group]
        numpyro.sample("y", bnp.Mixture(G, covariates=x, missing=missing), obs=y)

    return model


def gibbs_labels(model, *args, site="y"):
    kernel = bnp.AutoGibbs(model, split_merge=1)
    mcmc = fit(kernel, *args, draws=20_000, extra_fields=["labels"])
    return mcmc.get_extra_fields()["labels"][site]


def nuts_labels(model, *args):
    samples = fit(NUTS(model, target_accept_prob=0.9), *args, warmup=500, draws=5000).get_samples()
    return bnp.sample_assignments(KEY, model, samples, *args)["y"]


ENGINES = {"gibbs": gibbs_labels, "nuts": nuts_labels}


def normal_oracle(size, log_prior, y=Y):
    return exact_partitions(len(y), size, log_prior, lambda block: student_marginal(y[block]))[0]


def split_merge_alone():
    model = model_of(bnp.PitmanYorProcess(1.0, 0.3, NORMAL), 4)
    labels = moves.split_merge_chain(model, (Y,), 5, 40_000)
    assert_partitions(labels, normal_oracle(4, stick_prior(4, 1.0, 0.3)))


@slow
@core
def test_split_merge_alone_has_the_posterior():
    split_merge_alone()


@slow
def test_split_merge_with_a_launch_from_a_subsample(monkeypatch):
    monkeypatch.setattr(sides, "_LAUNCH_ROWS", 3)
    split_merge_alone()


@slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "concentration, discount, size",
    [
        (1.0, 0.0, 4),
        (3.0, 0.0, 3),
        (0.0, 0.5, 5),
        pytest.param(-0.3, 0.6, 4, marks=core),
    ],
)
def test_partitions_under_a_truncation_that_binds(concentration, discount, size, engine):
    process = (
        bnp.DirichletProcess(concentration, NORMAL)
        if not discount
        else bnp.PitmanYorProcess(concentration, discount, NORMAL)
    )
    labels = ENGINES[engine](model_of(process, size), Y)
    assert_partitions(labels, normal_oracle(size, stick_prior(size, concentration, discount)))


@slow
@pytest.mark.parametrize("engine", ENGINES)
def test_general_sticks_for_two_groups_over_shared_atoms(engine):
    a, b = np.array([[2, 0.5, 1], [0.3, 1, 4]]), np.array([[1, 2, 0.5], [3, 1, 1]])
    group = np.array([0, 1, 0, 1, 1])

    def prior(z):
        return sum(
            log_prob_labels(np.bincount(z[group == j], minlength=4), a[j], b[j]) for j in (0, 1)
        )

    labels = ENGINES[engine](model_of(bnp.StickBreakingProcess(a, b, NORMAL), 4, group), Y)
    assert_partitions(labels, normal_oracle(4, prior))


@slow
@core
def test_a_latent_concentration():
    """The slice step within a sweep, against the midpoint rule on the prior's quantiles."""
    alphas = stats.gamma(2.0, scale=0.5).ppf((np.arange(4000) + 0.5) / 4000)

    def oracle(weights):
        @cache
        def log_prior(*counts):
            given = log_prob_labels(np.array(counts), 1.0, alphas[:, None])
            return np.log(np.mean(weights * np.exp(given)))

        def prior(labels):
            return log_prior(*np.bincount(labels, minlength=3))

        return exact_partitions(5, 3, prior, lambda block: student_marginal(Y[block]))

    kernel = bnp.AutoGibbs(mixture_model(truncation=3), split_merge=0)
    mcmc, (exact, evidence) = fit(kernel, Y, draws=20_000, extra_fields=["labels"]), oracle(1.0)
    assert_partitions(mcmc.get_extra_fields()["labels"]["y"], exact)
    assert_mean(np.tanh(mcmc.get_samples()["alpha"]), np.exp(oracle(np.tanh(alphas))[1] - evidence))


@slow
def test_independent_measures_in_a_plate():
    y, group, alphas = np.r_[Y[:4], Y[1:] * 2], np.repeat([1, 0], 4), np.array([0.5, 2.0])
    labels = gibbs_labels(model_of(bnp.DirichletProcess(alphas, NORMAL), 4, group, plate=True), y)
    for j in (0, 1):
        oracle = normal_oracle(4, stick_prior(4, alphas[j]), y[group == j])
        assert_partitions(labels[:, group == j], oracle)


@slow
def test_two_sites_and_a_masked_row_on_one_measure():
    def model():
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 4)
        numpyro.sample("a", bnp.Mixture(G), obs=Y[:2])
        y = np.r_[Y[2:], np.nan]
        with numpyro.plate("rows", 4), numpyro.handlers.mask(mask=~np.isnan(y)):
            numpyro.sample("b", bnp.Mixture(G), obs=y)

    mcmc = fit(bnp.AutoGibbs(model, split_merge=1), draws=20_000, extra_fields=["labels"])
    labels = mcmc.get_extra_fields()["labels"]
    assert_partitions(np.c_[labels["a"], labels["b"][:, :3]], normal_oracle(4, stick_prior(4, 1.0)))


@slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "normal"])
def test_partitions_of_every_family(name):
    family, y, marginal = CASES[name]
    y, x = y[:4], X[:4] if family.takes_covariates else None

    def log_marginal(block):
        return marginal(y[block]) if x is None else marginal(y[block], x[block])

    labels = gibbs_labels(model_of(bnp.DirichletProcess(1.0, family), 4), y, x)
    assert_partitions(labels, exact_partitions(4, 4, stick_prior(4, 1.0), log_marginal)[0])


@slow
def test_missing_features_of_a_multivariate_normal():
    """With a monotone pattern, the marginal is that of feature 1 times that of 2 given 1."""
    y = np.array([[-1.0, -1.5], [-0.6, np.nan], [1.0, 0.4], [1.4, np.nan], [0.2, 1.0]])

    def log_marginal(block):
        first, second = y[block].T
        seen = ~np.isnan(second)
        total = student_marginal(first, 0, 0.5, 1.5, 0.5)
        if seen.any():
            x = first[seen]
            shape = 0.64 / 4 * (np.eye(len(x)) + 1 / 0.5 + np.outer(x, x))
            total += stats.multivariate_t(0.6 * x, shape, df=4).logpdf(second[seen])
        return total

    family = bnp.families.MultivariateNormal([0, 0], 0.5, 4, [[1, 0.6], [0.6, 1]])
    labels = gibbs_labels(model_of(bnp.DirichletProcess(1.0, family), 4), y, None, np.isnan(y))
    assert_partitions(labels, exact_partitions(5, 4, stick_prior(4, 1.0), log_marginal)[0])


@slow
def test_some_labels_known():
    known = np.array([1, -1, -1, -1, 0])
    model = bnp.handlers.instantiate(model_of(bnp.DirichletProcess(1.0, NORMAL), 4))
    labels = gibbs_labels(numpyro.handlers.condition(model, {"y_labels": known}), Y)
    assert (labels[:, [0, 4]] == known[[0, 4]]).all()
    prior = stick_prior(4, 1.0)
    oracle = normal_oracle(4, lambda z: prior(z) if (z[0], z[4]) == (1, 0) else -np.inf)
    assert_partitions(labels, oracle)


@pytest.mark.parametrize("engine", [bnp.AutoGibbs, NUTS])
@slow
def test_neals_points(engine):
    model = mixture_model(dist.Normal(), 20, 1.0, lambda atom: dist.Normal(atom, 0.1))
    samples = fit(engine(model), NEAL, warmup=1000, draws=24_000).get_samples()
    z = np.asarray(bnp.sample_assignments(KEY, model, samples, NEAL)["y"])
    count = (np.diff(np.sort(z), axis=1) > 0).sum(1) + 1
    theta = np.take_along_axis(np.asarray(samples["G_atoms"]), z[:, :1], 1)
    assert_mean(count[:, None] == np.arange(3, 8), [0.06392, 0.49231, 0.35821, 0.07762, 0.00719])
    assert_mean(np.c_[count, theta, z[:, 0] == z[:, 1]], [4.471451, -1.398555, 0.875253])


@slow
def test_galaxies_agree_with_nimble():
    model = mixture_model(bnp.families.Normal(20, 0.01, 2, 1), 30, 1.0)
    mcmc = fit(bnp.AutoGibbs(model), GALAXIES, draws=100_000, extra_fields=["num_clusters.G"])
    count = np.asarray(mcmc.get_extra_fields()["num_clusters.G"])
    assert_mean(count, 7.337, 0.012)
    probs = np.array([0.082, 0.206, 0.268, 0.221, 0.128, 0.055])
    # NIMBLE's error of 0.012 in the mean implies about 14,000 effective draws.
    assert_mean(count[:, None] == np.arange(5, 11), probs, np.sqrt(probs * (1 - probs) / 14_000))
