"""The hidden semi-Markov model, against sums over every path."""

import functools
import itertools
from collections import defaultdict

import jax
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
    assert_partitions,
    canonical,
    fit,
    plan_of,
    student_marginal,
    trace,
    vi,
)
from numpyro.infer import NUTS
from scipy import stats
from scipy.special import roots_genlaguerre

import numpyro_bnp as bnp
from numpyro_bnp.models.hsmm.returns import RedrawReturns
from numpyro_bnp.models.hsmm.split_merge import SplitMergeStates

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y, LENGTHS = np.array([[-1.2, -0.9, np.nan, 1.4], [1.1, -0.3, 0.0, 0.0]]), np.array([4, 2])
LIVE = np.arange(4) < LENGTHS[:, None]
# Segments of three steps or more lie beyond max_duration.
SIZE, LIMIT, TYPICAL = 3, 2, 2.0


def segments_of(path):
    return [(state, len(list(run))) for state, run in itertools.groupby(path)]


def prob_duration(law, length, censored):
    """``law`` is that of a duration less one."""
    if length <= LIMIT:
        return law.sf(length - 2) if censored else law.pmf(length - 1)
    hazard = 1 / (LIMIT + 1)
    return law.sf(LIMIT - 1) * (1 - hazard) ** (length - LIMIT - 1) * (1 if censored else hazard)


def model(y, durations=bnp.negative_binomial_durations, alpha=None):
    alpha = alpha or numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), SIZE)
    P = bnp.measure("P", bnp.MarkovTransitions(alpha, G, stickiness=0.5))
    options = {"num_steps": 4, "max_duration": LIMIT, "lengths": LENGTHS, "missing": np.isnan(Y)}
    with numpyro.plate("sequences", 2):
        numpyro.sample("y", bnp.HiddenSemiMarkov(P, durations("D", P, TYPICAL), **options), obs=y)


@functools.cache
def exact(poisson=False, alpha=None):
    """The mass of each partition, the mean of alpha, and the mean coordinate of the first state."""
    nodes, weights = np.polynomial.legendre.leggauss(16)
    u, v = np.array([*itertools.product((nodes + 1) / 2, repeat=2)]).T
    alphas, alpha_weights = (
        roots_genlaguerre(12, 1) if alpha is None else (np.array([alpha]), np.ones(1))
    )
    beta, grid_weights = (
        np.array([u, (1 - u) * v, (1 - u) * (1 - v)]),
        np.outer(alpha_weights, np.outer(weights, weights)),
    )
    a = alphas[:, None] * beta[:, None]
    z, z_weights = np.polynomial.hermite_e.hermegauss(30)
    mean, shape = (TYPICAL - 1) * np.exp(1.5 * z)[:, None], 8 * np.exp(2 * z)
    law = (
        stats.poisson(mean + 0 * shape) if poisson else stats.nbinom(shape, shape / (shape + mean))
    )
    z_weights = np.outer(z_weights, z_weights) / z_weights.sum() ** 2
    duration = functools.cache(functools.partial(prob_duration, law))
    values, masses, moments = Y[LIVE], defaultdict(float), np.zeros(2)
    emission = functools.cache(
        lambda rows: np.exp(student_marginal(values[list(rows)])) if rows else 1.0
    )
    for labels in itertools.product(range(SIZE), repeat=LENGTHS.sum()):
        changes, prior, spells = np.zeros((SIZE, SIZE)), grid_weights, [z_weights] * SIZE
        for path in labels[:4], labels[4:]:
            runs, prior = segments_of(path), prior * beta[path[0]]
            for (state, length), following in itertools.zip_longest(runs, runs[1:]):
                spells[state] = spells[state] * duration(length, following is None)
                if following:
                    others = a.sum(0) - a[state] + changes[state].sum()
                    prior = prior * (a[following[0]] + changes[state, following[0]]) / others
                    changes[state, following[0]] += 1
        rows = (tuple(np.flatnonzero(np.equal(labels, k) & ~np.isnan(values))) for k in range(SIZE))
        mass = prior.sum() * np.sum(spells, (1, 2)).prod() * np.prod([emission(x) for x in rows])
        masses[canonical(labels)] += mass
        first = spells[labels[0]].sum(1)
        moments += mass * np.array([prior.sum(1) @ alphas / prior.sum(), first @ z / first.sum()])
    return masses, *moments / sum(masses.values())


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.optimised
def test_gibbs_matches_enumeration():
    mcmc, (masses, alpha, coordinate) = (
        fit(bnp.AutoGibbs(model), Y, draws=30_000, extra_fields=["labels.y"]),
        exact(),
    )
    labels, samples = np.asarray(mcmc.get_extra_fields()["labels.y"])[:, LIVE], mcmc.get_samples()
    assert_partitions(labels, masses)
    assert_mean(samples["alpha"], alpha)
    assert_mean(samples["D_raw_durations"][np.arange(len(labels)), labels[:, 0], 0], coordinate)


@pytest.mark.slow
def test_split_merge_alone_matches_enumeration():
    """By itself it enters some partitions only once in 2,000 sweeps, so the chain is long."""
    labels = moves.chain_of(
        [SplitMergeStates("y", "D_raw_durations", 3.0), RedrawReturns("y")],
        model,
        (Y, bnp.negative_binomial_durations, 2.0),
        100_000,
    )
    assert_partitions(labels[:, LIVE], exact(alpha=2.0)[0])


@pytest.mark.slow
def test_nuts_matches_enumeration():
    arguments = Y, bnp.poisson_durations, 2.0
    samples = fit(
        NUTS(model, target_accept_prob=0.9), *arguments, warmup=500, draws=6000
    ).get_samples()
    labels = np.asarray(bnp.sample_assignments(KEY, model, samples, *arguments)["y"])
    assert_partitions(labels[:, LIVE], exact(True, 2.0)[0])


@pytest.mark.slow
@pytest.mark.parametrize("stickiness", [0.0, 2.0])
def test_two_states_leave_the_concentration_at_its_prior(stickiness):
    """They must alternate. A small concentration makes the unseen returns overflow a float."""

    def two_states(y):
        alpha = numpyro.sample("alpha", dist.Gamma(0.5, 1.0))
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 2)
        P = bnp.measure("P", bnp.MarkovTransitions(alpha, G, stickiness))
        numpyro.sample(
            "y", bnp.HiddenSemiMarkov(P, dist.Poisson(2.0), num_steps=30, max_duration=20), obs=y
        )

    alpha = fit(
        bnp.AutoGibbs(two_states), 3.0 * (np.arange(30) // 3 % 2), draws=40_000
    ).get_samples()["alpha"]
    cuts = np.array([0.001, 0.01, 0.1, 1.0])
    assert_mean(alpha[:, None] < cuts, stats.gamma.cdf(cuts, 0.5))


RATES, LOCS, INITIAL = (
    np.array([0.5, 2.5, 1.0]),
    np.array([-1.0, 0.0, 1.5]),
    np.array([0.5, 0.3, 0.2]),
)
MATRIX = np.array([[0.6, 0.3, 0.1], [0.2, 0.1, 0.7], [0.4, 0.4, 0.2]])
STEPS = np.array([-0.8, 0.1, 0.3, -0.2, 0.2])


def fixed(y=None, durations=dist.Poisson(RATES), num_steps=5):  # noqa: B008
    with (
        bnp.handlers.fix(name="G", weights=INITIAL, atoms=LOCS),
        bnp.handlers.fix(name="P", weights=MATRIX),
    ):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal()))
        P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
    law = bnp.HiddenSemiMarkov(P, durations, dist.Normal, num_steps=num_steps, max_duration=LIMIT)
    numpyro.sample("y", law, obs=y)


def path_masses(size, y=()):
    """For each path of ``size`` steps, its probability times the density of the first steps."""
    duration = functools.cache(lambda k, *x: prob_duration(stats.poisson(RATES[k]), *x))
    densities, masses = stats.norm.pdf(np.reshape(y, (-1, 1)), LOCS), {}
    for path in itertools.product(range(3), repeat=size):
        runs, p = (
            segments_of(path),
            INITIAL[path[0]] * np.prod([densities[t, path[t]] for t in range(len(y))]),
        )
        for (state, length), following in itertools.zip_longest(runs, runs[1:]):
            p *= duration(state, length, following is None)
            p *= MATRIX[state, following[0]] / (1 - MATRIX[state, state]) if following else 1
        masses[path] = p
    return masses


def test_the_recursions_match_enumeration():
    law, masses = trace(fixed, STEPS)["y"]["fn"], path_masses(5, STEPS)
    paths, mass = np.array(list(masses)), np.array(list(masses.values()))
    np.testing.assert_allclose(law.log_prob(STEPS), np.log(mass.sum()), 1e-5)
    np.testing.assert_allclose(
        law.marginals(STEPS), np.tensordot(mass, np.eye(3)[paths], 1) / mass.sum(), atol=1e-5
    )
    assert tuple(law.best_path(STEPS)) == max(masses, key=masses.get)
    assert_frequencies(law.sample_path(KEY, STEPS, (4000,)), masses)
    assert_frequencies(law.sample_path(KEY, None, (4000,)), path_masses(5))


def test_a_forecast_goes_on_from_the_age_reached():
    masses = path_masses(7, STEPS)
    paths, mass = np.array(list(masses)), np.array(list(masses.values()))

    def with_a_site(y):
        numpyro.sample("unused", dist.Normal())
        fixed(y)

    draws = {"unused": np.random.default_rng(0).normal(size=8000)}
    with pytest.warns(bnp.TruncationWarning, match="P_max_duration=2 binds"):
        future = bnp.forecast(KEY, with_a_site, draws, 2, STEPS)["y"]
    assert_mean(future, mass @ LOCS[paths[:, 5:]] / mass.sum())


@pytest.mark.parametrize("kind", [bnp.poisson_durations, bnp.negative_binomial_durations])
def test_learned_durations_have_their_law(kind):
    sites, values = trace(model, Y, kind), np.arange(30)[:, None]
    law, mean = sites["y"]["fn"].durations, np.asarray(sites["D_mean"]["value"], float) - 1
    shape = np.asarray(sites["D_shape"]["value"], float) if "D_shape" in sites else None
    exact = stats.poisson(mean) if shape is None else stats.nbinom(shape, shape / (shape + mean))
    np.testing.assert_allclose(law.log_prob(values), exact.logpmf(values), 1e-4, 1e-4)
    np.testing.assert_allclose(law.variance, exact.var(), 1e-4)
    table = law.table(30)
    np.testing.assert_allclose(table.ends.T[:30], exact.logpmf(values), 1e-4, 1e-4)
    np.testing.assert_allclose(np.exp(table.reaches.T[1:]), exact.sf(values), 1e-3, 1e-30)


def test_durations_may_come_from_the_atoms():
    by_atom = trace(fixed, STEPS, lambda loc: dist.Poisson(jax.numpy.exp(loc)))["y"]["fn"]
    by_state = trace(fixed, STEPS, dist.Poisson(np.exp(LOCS)))["y"]["fn"]
    np.testing.assert_allclose(by_atom.log_prob(STEPS), by_state.log_prob(STEPS), 1e-5)


def test_plans_and_refusals():
    plan = plan_of(model, Y)
    assert plan["D_raw_durations"] != "NUTS" and "split-merge" in plan["labels of y"]
    with pytest.raises(ValueError, match="Site 'y' has no variational step"):
        vi(model, Y)
    for durations, message in [
        (dist.Gamma(1.0), "durations must be a NumPyro distribution of a duration less one"),
        (dist.Poisson(np.ones(2)), r"durations has the batch shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            trace(fixed, STEPS, durations)
    with pytest.raises(ValueError, match="poisson_durations: typical must be above 1"):
        trace(model, Y, lambda name, P, _: bnp.poisson_durations(name, P, 0.5))


def test_a_mixture_over_the_same_states_brings_no_split_that_ignores_durations():
    def beside_a_mixture(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), SIZE)
        P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
        numpyro.sample("y", bnp.HiddenSemiMarkov(P, dist.Poisson(2.0), num_steps=5), obs=y)
        with numpyro.plate("rows", 5):
            numpyro.sample("x", bnp.Mixture(G), obs=y)

    assert "(no split-merge" in plan_of(beside_a_mixture, STEPS)["labels of x"]
