"""The hierarchical Pitman-Yor process, against sums over every seating."""

import functools
import itertools

import jax
import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_mean,
    assert_partitions,
    exact_partitions,
    fit,
    plan_of,
    prior_draws,
    stick_prior,
    student_marginal,
    trace,
    vi,
)
from numpyro.infer import NUTS
from scipy import stats
from scipy.special import gammaln, logsumexp

import numpyro_bnp as bnp
from numpyro_bnp.models.discounted import stable, stirling

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y, GROUP, SIZE = np.array([-1.6, -1.0, 0.4, 1.5, -1.2]), np.array([0, 0, 0, 0, 1]), 3
NODES, WEIGHTS = np.polynomial.legendre.leggauss(16)
DISCOUNTS = (NODES + 1) / 2


@functools.cache
def seatings(size):
    """Every partition of ``size`` customers, as each one's table."""
    labels = itertools.product(*(range(i + 1) for i in range(size)))
    return [x for x in labels if all(x[i] <= max(x[:i], default=-1) + 1 for i in range(size))]


def prob_labels(root, labels, levels):
    """Sum over the seatings. ``levels`` has, from the top, a concentration, discount and groups."""
    if not levels:
        return root(np.array(labels))
    (a, d, group), total = levels[-1], 0.0
    for tables in seatings(len(labels)):
        founders = [tables.index(t) for t in range(max(tables) + 1)]
        if any(
            (labels[i], group[i]) != (labels[founders[t]], group[founders[t]])
            for i, t in enumerate(tables)
        ):
            continue
        p = 1.0
        for i, table in enumerate(tables):
            if before := [tables[j] for j in range(i) if group[j] == group[i]]:
                weight = before.count(table) - d if table in before else a + d * len(set(before))
                p = p * weight / (a + len(before))
        above = [(*level[:2], [level[2][i] for i in founders]) for level in levels[:-1]]
        total = total + p * prob_labels(root, [labels[i] for i in founders], above)
    return total


def model(y, discount=None, concentration=0.3):
    d = numpyro.sample("d", dist.Beta(2.0, 2.0)) if discount is None else discount
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.5, NORMAL), SIZE)
    G1 = bnp.measure("G1", bnp.PitmanYorProcess(2.0, 0.4, G0))
    with numpyro.plate("groups", 3):
        G = bnp.measure("G", bnp.PitmanYorProcess(concentration, d, G1))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[GROUP]), obs=y)


@functools.cache
def prior_of(labels, discount, concentration):
    root, d = stick_prior(SIZE, 1.5), DISCOUNTS if discount is None else discount
    levels = [(2.0, 0.4, 0 * GROUP), (concentration, d, GROUP)]
    found = prob_labels(lambda x: np.exp(root(x)), labels, levels)
    return found * WEIGHTS * stats.beta.pdf(DISCOUNTS, 2, 2) if discount is None else found


def exact(discount=None, concentration=0.3, factor=1.0):
    def log_prior(labels):
        return np.log(np.sum(factor * prior_of(tuple(labels), discount, concentration)))

    return exact_partitions(len(Y), SIZE, log_prior, lambda rows: student_marginal(Y[rows]))


@pytest.mark.slow
@pytest.mark.core
def test_gibbs_matches_enumeration():
    mcmc = fit(bnp.AutoGibbs(model), Y, draws=30_000, extra_fields=["labels.y"])
    partitions, evidence = exact()
    assert_partitions(mcmc.get_extra_fields()["labels.y"], partitions)
    d = mcmc.get_samples()["d"]
    for power in 1, 2:
        assert_mean(d**power, np.exp(exact(factor=DISCOUNTS**power)[1] - evidence))


@pytest.mark.slow
def test_split_merge_alone_matches_enumeration():
    labels = moves.split_merge_chain(model, (Y, 0.6, -0.3), len(Y), 100_000)
    assert_partitions(labels, exact(0.6, -0.3)[0])


@pytest.mark.slow
def test_nuts_matches_enumeration():
    samples = fit(NUTS(model, target_accept_prob=0.9), Y, 0.6, warmup=500, draws=4000).get_samples()
    assert_partitions(bnp.sample_assignments(KEY, model, samples, Y, 0.6)["y"], exact(0.6)[0])


WORDS, CONTEXT = np.array([0, 0, 0, 1, 0]), np.array([0, 0, 0, 0, 1])


def language(words, context=CONTEXT):
    d = numpyro.sample("d", dist.Beta(2.0, 2.0).expand([2]).to_event(1))
    top = bnp.measure("top", bnp.PitmanYorProcess(1.0, 0.5, bnp.measure("U", bnp.Vocabulary(4))))
    with numpyro.plate("contexts", 2):
        G = bnp.measure("G", bnp.PitmanYorProcess(0.5, d, top))
    with numpyro.plate("tokens", len(context)):
        numpyro.sample("y", bnp.Symbols(G[context]), obs=words)


def next_word(discounts, weights):
    """The law of a further word in the first context, averaged over these discounts."""
    levels = [(1.0, 0.5, [0] * 6), (0.5, discounts, [*CONTEXT, 0])]
    masses = [
        prob_labels(lambda x: 0.25 ** len(x), [*WORDS, word], levels) @ weights for word in range(4)
    ]
    return masses / np.sum(masses)


@pytest.mark.slow
def test_nuts_has_the_next_word():
    fixed = numpyro.handlers.condition(language, {"d": np.full(2, 0.6)})
    samples = fit(NUTS(fixed, target_accept_prob=0.9), WORDS, warmup=500, draws=4000).get_samples()
    assert_mean(samples["G_weights"][:, 0], next_word(np.array([0.6]), np.ones(1)))


@pytest.mark.slow
def test_the_next_word_matches_enumeration():
    """Each group has its own discount, which NUTS moves. That of a single word is uninformed."""

    exact = next_word(DISCOUNTS, WEIGHTS * stats.beta.pdf(DISCOUNTS, 2, 2))
    samples = fit(bnp.AutoGibbs(language), WORDS, draws=10_000).get_samples()
    assert_mean(samples["G_weights"][:, 0], exact)
    assert_mean(bnp.mean_weights(KEY, language, samples, WORDS)["G"][:, 0], exact)


@pytest.mark.parametrize("d", [0.002, 0.3, 0.7, 0.97])
def test_the_stable_variables_have_their_moments_and_transform(d):
    x, powers = np.linspace(-40, 4, 20_000), np.array([[-0.6], [0], [3]])
    density = np.exp(np.asarray(stable.log_density(jnp.asarray(x), d), float))
    moments = (density * np.exp(powers * x + gammaln(powers * d + 1) - gammaln(powers + 1))).sum(1)
    np.testing.assert_allclose(moments * (x[1] - x[0]), 1, 5e-4)
    times = np.array([0.05, 0.9, 1.2, 30, 1e4])
    draws = np.exp(
        np.asarray(stable.draw_tilted(KEY, jnp.tile(np.log(times), (20_000, 1)), d), float)
    )
    s = 1 / np.sqrt(1 + times * d * (1 - d))
    assert_mean(np.exp(times * ((1 + s) ** d - 1) - s * draws), 1.0)


def test_the_stirling_numbers_and_tables_match_their_recursion():
    n, d, t = 400, 0.6, np.arange(402)
    logs = np.where(t == 1, 0.0, -np.inf)
    for i in range(1, n):
        logs = np.logaddexp(np.roll(logs, 1), logs + np.log(np.maximum(i - d * t, 1e-300)))
    logs, some = logs - gammaln(n + 1), np.array([1, 2, 60, 200, 400])
    np.testing.assert_allclose(
        stirling.log_stirling(np.full(5, n), some, d), logs[some], 1e-5, 1e-4
    )
    log_rates = np.log([0.2, 5.0, 150.0])
    masses = logs + t * log_rates[:, None]
    totals = logsumexp(masses, 1)
    np.testing.assert_allclose(
        stirling.log_normalizers(np.full(3, n), log_rates, d), totals, 1e-5, 1e-4
    )
    drawn = stirling.draw_tables(KEY, np.full((400, 3), n), log_rates, d)
    assert_mean(drawn, np.exp(masses - totals[:, None]) @ t)
    slope = jax.grad(
        lambda d: stirling.log_stirling(jnp.array([3.0, 1, 0]), jnp.array([2.0, 1, 0]), d).sum()
    )
    assert slope(0.6) == pytest.approx(-1 / 0.4, 1e-5)  # S(3, 2) is 3 (1 - d)


def test_a_childs_prior_has_its_variance():
    def child(concentration):
        bnp.measure(
            "G", bnp.PitmanYorProcess(concentration, 0.5, bnp.measure("U", bnp.Vocabulary(4)))
        )

    draws = prior_draws(child, -0.3, size=4000)["G_weights"]
    assert_mean((draws - 0.25) ** 2, 0.25 * 0.75 * (1 - 0.5) / (1 - 0.3))


def test_plans_and_refusals():
    plan = plan_of(model, Y)
    assert plan["d"].startswith("slice") and plan["G_raw_weights"] == "conjugate draw"
    assert "split-merge" in plan["labels of y"]
    with pytest.raises(ValueError, match="NaturalSVI has no step for a PitmanYorProcess"):
        vi(model, Y, 0.5)
    with pytest.raises(ValueError, match=r"discount must be in \[0, 1\)"):
        trace(model, Y, 1.0)
    with pytest.raises(ValueError, match="concentration must be greater than -discount"):
        trace(model, Y, 0.2, -0.3)
    with pytest.raises(ValueError, match="Site 'y' must be a whole number from 0 to 3, but is 4"):
        plan_of(language, WORDS + 3)
