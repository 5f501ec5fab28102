"""Hierarchical Dirichlet process mixtures: the model, and each engine on it."""

import itertools
from collections import defaultdict
from functools import cache

import jax
import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_mean,
    assert_partitions,
    canonical,
    exact_partitions,
    fit,
    franchise_prior,
    same_partition,
    speculating,
    student_marginal,
    trace,
    vi,
)
from numpy.testing import assert_allclose
from numpyro.infer import NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_bnp as bnp
from numpyro_bnp.core.protocols.child import Child, GammaPairs
from numpyro_bnp.ops import tables

slow, core = pytest.mark.slow, pytest.mark.core
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y, GROUP = np.array([-1.5, -1.0, 0.3, 1.2, -1.2]), np.array([0, 0, 0, 1, 2])
SECTION = np.array([0, 0, 1, 1])  # the last group is empty


def two_levels(y):
    G0 = bnp.measure("G0", bnp.PitmanYorProcess(1.0, 0.2, NORMAL), 4)
    with numpyro.plate("groups", 4):
        G = bnp.measure("G", bnp.DirichletProcess(3.0, G0))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[GROUP]), obs=y)


def three_levels(y):
    G0 = bnp.measure("G0", bnp.PitmanYorProcess(1.0, 0.2, NORMAL), 4)
    with numpyro.plate("sections", 2):
        S = bnp.measure("S", bnp.DirichletProcess(2.0, G0))
    with numpyro.plate("groups", 4):
        G = bnp.measure("G", bnp.DirichletProcess(0.8, S[SECTION]))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[GROUP]), obs=y)


@cache
def oracle(model):
    levels = [(3.0, GROUP)] if model is two_levels else [(2.0, SECTION[GROUP]), (0.8, GROUP)]
    prior = franchise_prior(4, 1.0, 0.2, levels)
    return exact_partitions(5, 4, prior, lambda block: student_marginal(Y[block]))[0]


def gibbs_matches_enumeration(model):
    mcmc = fit(bnp.AutoGibbs(model, split_merge=0), Y, draws=60_000, extra_fields=["labels"])
    assert_partitions(mcmc.get_extra_fields()["labels"]["y"], oracle(model))


@slow
@pytest.mark.parametrize("model", [pytest.param(two_levels, marks=core), three_levels])
def test_gibbs_matches_enumeration(model):
    gibbs_matches_enumeration(model)


@slow
def test_enumeration_catches_one_table_for_each_dish(monkeypatch):
    monkeypatch.setattr(Child, "draw_tables", lambda self, key, base, n: jnp.minimum(n, 1))
    with pytest.raises(AssertionError, match="z scores"):
        gibbs_matches_enumeration(two_levels)


@slow
@pytest.mark.parametrize("model", [pytest.param(two_levels, marks=core), three_levels])
def test_nuts_matches_enumeration(model):
    mcmc = fit(NUTS(model, target_accept_prob=0.9), Y, warmup=500, draws=5000)
    assert_partitions(bnp.sample_assignments(KEY, model, mcmc.get_samples(), Y)["y"], oracle(model))


@slow
@core
def test_split_merge_alone_has_the_posterior():
    assert_partitions(moves.split_merge_chain(three_levels, (Y,), 5, 60_000), oracle(three_levels))


@pytest.mark.parametrize("c, n", [(0.5, 6), (1e-20, 50), (300.0, 40), (7.0, 5_000_000)])
def test_table_counts_have_the_exact_moments(c, n):
    p = c / (c + np.arange(n))
    # Without and with the picking out of cells, and with several jumps in a turn.
    for cells, speculates in (1000, False), (6000, False), (6000, True):
        counts = jnp.tile(jnp.array([n, 1.0, 0.0, n]), cells // 4)
        with speculating(speculates):
            drawn = np.asarray(tables.draw_tables(KEY, c, counts)).reshape(-1, 4)
        assert (drawn[:, 1] == 1).all() and (drawn[:, 2] == 0).all()
        gaps = drawn[:, [0, 3]].ravel() - p.sum()
        assert_mean(np.c_[gaps, gaps**2], [0, (p * (1 - p)).sum()], 1e-9)
    assert_allclose(tables.expected_tables(c, float(n)), p.sum(), rtol=1e-4)


@pytest.mark.parametrize("alpha", [0.01, 1.0, 1e4])
def test_child_coordinates_are_dirichlet_given_counts(alpha):
    a, n = alpha * np.array([0.6, 0.39, 0.01, 1e-20]), np.array([3.0, 0.0, 0.4, 2.0])
    for counts in None, n:
        pairs = GammaPairs(jnp.log(a), counts)
        value = pairs.sample(KEY, (20_000,))
        weights, law = np.asarray(jax.nn.softmax(pairs.logits(value))), a + n * (counts is not None)
        mean = law / law.sum()
        assert_mean(
            np.c_[weights, weights**2], np.r_[mean, mean * (law + 1) / (law.sum() + 1)], 1e-6
        )
        assert np.isfinite(pairs.log_prob(value)).all()


def test_the_density_given_counts_is_normalised():
    a = jnp.log(jnp.array([0.7, 0.2, 1.5]))
    prior, posterior = GammaPairs(a), GammaPairs(a, jnp.array([2.0, 0.5, 0.0]))
    value = prior.sample(KEY, (40_000,))
    ratios = np.exp(posterior.log_prob(value) - prior.log_prob(value))[:, None]
    direct = posterior.sample(KEY, (40_000,)).reshape(-1, 6)
    assert_mean(np.c_[ratios, ratios * value.reshape(-1, 6) - direct], np.r_[1, np.zeros(6)])


def child_of(weights, alpha, size=3000):
    def model():
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, dist.Normal()))
        with numpyro.plate("groups", size):
            bnp.measure("G", bnp.DirichletProcess(alpha, G0))

    return np.asarray(trace(bnp.handlers.fix(model, "G0", weights=weights))["G_weights"]["value"])


def test_a_tiny_concentration_picks_corners_and_zeros_stay_zero():
    weights = child_of(np.full(3, 1 / 3), 0.003)
    assert (weights.max(1) > 0.99).mean() >= 0.98
    assert_mean(np.eye(3)[weights.argmax(1)], 1 / 3)
    assert (child_of([0.5, 0.0, 0.5], 2.0)[:, 1] == 0).all()


def test_the_franchise_is_normalised_and_samples_its_law():
    group = np.array([0, 1, 0, 0])
    franchise = bnp.ChineseRestaurantFranchise(1.5, 0.7, group, 0.3, validate_args=False)
    partitions = sorted({canonical(z) for z in itertools.product(range(4), repeat=4)})
    values = np.array(list(itertools.product(partitions, repeat=2)))
    probs = np.exp(franchise.log_prob(values))
    assert_allclose(probs.sum(), 1, rtol=1e-5)
    draws = np.asarray(franchise.sample(KEY, (20_000,)))
    assert_mean((draws[:, None] == values).all((2, 3)), probs, 1e-4)


def test_the_urn_matches_a_deep_truncation():
    levels = [(2.0, SECTION[GROUP][:4]), ([0.8, 0.8], GROUP[:4])]
    process = bnp.DirichletProcess(0.3, dist.Normal())
    labels, atoms = jax.vmap(lambda k: process.sample_urn(k, 4, levels))(
        jax.random.split(KEY, 20_000)
    )
    assert ((labels[:, :1] == labels) == (atoms[:, :1] == atoms)).all()
    prior, exact = franchise_prior(6, 0.3, 0.0, [levels[0], (0.8, GROUP[:4])]), defaultdict(float)
    for z in itertools.product(range(6), repeat=4):
        exact[canonical(z)] += np.exp(prior(np.array(z)))
    assert_partitions(labels, exact)


MEANS = np.array([-6.0, 0.0, 6.0, 12.0])
SHARES = np.array([[5, 5, 0, 0], [0, 5, 5, 0], [1, 0, 0, 9], [3, 3, 3, 1], [0, 10, 0, 0]]) / 10


def five_groups(sizes=(60, 40, 50, 80, 10)):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(5), sizes)
    labels = np.array([rng.choice(4, p=SHARES[j]) for j in group])
    return rng.normal(MEANS[labels], 0.6), group, labels


def grouped(y=None, group=None, num_groups=6, base=bnp.families.Normal(3, 0.01, 2, 1), kernel=None):  # noqa: B008
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 1.0)) for name in ("gamma", "alpha"))
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), 15)
    with numpyro.plate("groups", num_groups):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
    with numpyro.plate("data", len(group)):
        numpyro.sample("y", bnp.Mixture(G[group], kernel), obs=y)


def assert_recovers(samples, y, group, labels):
    nearest = np.abs(np.asarray(samples["G0_loc"])[..., None] - MEANS).argmin(-1)
    shares = np.einsum("sjk,skc->jc", samples["G_weights"], np.eye(4)[nearest]) / len(nearest)
    observed = np.array([np.bincount(labels[group == j], minlength=4) for j in range(5)])
    assert_allclose(shares[:4], (observed / observed.sum(1, keepdims=True))[:4], atol=0.05)
    parent = np.einsum("sk,skc->c", samples["G0_weights"], np.eye(4)[nearest]) / len(nearest)
    assert_allclose(shares[5], parent, atol=0.06)


@pytest.fixture(scope="module")
def chain():
    return fit(bnp.AutoGibbs(grouped), *five_groups()[:2], warmup=200, draws=600)


@slow
def test_gibbs_recovers_the_groups_and_converts(chain):
    az = pytest.importorskip("arviz")
    assert_recovers(chain.get_samples(), *five_groups())
    assert "tables of G" in str(chain.sampler.plan) and "NUTS" not in str(chain.sampler.plan)
    data = bnp.to_arviz(chain, raw=True)
    assert data.posterior["G_weights"].dims[2:] == ("groups", "G0_atom")
    assert 4 <= data.posterior["G0_num_clusters"].median() <= 7
    assert az.loo(data, pointwise=True).pareto_k.shape == (240,)


@pytest.mark.parametrize("batch_size", [None, 60])
@slow
def test_natural_svi_finds_the_shared_clusters(batch_size, chain, tmp_path):
    y, group, labels = five_groups()
    result = vi(grouped, y, group, batch_size=batch_size)
    samples = result.sample_posterior(KEY, 600)
    assert (result.counts["G0"] > 0.5).sum() == 4
    assert_allclose(result.counts["G"].sum(0), result.counts["G0"], atol=1e-3)
    assert_recovers(samples, y, group, labels)
    assert_allclose(samples["alpha"].mean(), chain.get_samples()["alpha"].mean(), rtol=0.3)
    result.save(tmp_path / "fit.npz")
    loaded = bnp.NaturalSVI(grouped).load(tmp_path / "fit.npz", y, group)
    assert_allclose(loaded.counts["G"], result.counts["G"])


@slow
def test_nuts_hardly_diverges_in_float32():
    y, group, labels = five_groups()
    mcmc = fit(NUTS(grouped), y, group, warmup=500, draws=1000)
    assert mcmc.get_extra_fields()["diverging"].mean() < 0.01
    assert_recovers(mcmc.get_samples(), y, group, labels)


@slow
def test_stock_svi_stays_finite():
    svi = SVI(grouped, AutoNormal(grouped), optax.adam(0.02), Trace_ELBO())
    losses = svi.run(KEY, 5000, *five_groups()[:2], progress_bar=False).losses
    assert np.isfinite(losses).all() and losses[-500:].mean() < losses[:100].mean()


@slow
def test_atoms_without_a_closed_form():
    y, group, labels = five_groups()
    options = {"base": {"loc": dist.Normal(3, 8)}, "kernel": lambda a: dist.Normal(a["loc"], 0.6)}

    def model(y, group):
        grouped(y, group, **options)

    assert_recovers(fit(bnp.AutoGibbs(model), y, group, draws=600).get_samples(), y, group, labels)
    assert_recovers(vi(model, y, group, steps=600).sample_posterior(KEY, 600), y, group, labels)


@slow
def test_separate_hierarchies_in_a_plate():
    y, group = np.random.default_rng(0).normal(np.tile([-5.0, 5.0], 60)), np.arange(120) // 30
    y[60:] = y[60:] + 10 * (np.arange(60) % 2 == 0)

    def model(y):
        with numpyro.plate("studies", 2):
            G0 = bnp.measure("G0", bnp.DirichletProcess(0.5, bnp.families.Normal(0, 0.01, 3, 2)), 8)
        with numpyro.plate("groups", 4):
            G = bnp.measure("G", bnp.DirichletProcess(3.0, G0[SECTION]))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(G[group]), obs=y)

    assert (vi(model, y).counts["G0"] > 0.5).sum(1).tolist() == [2, 1]
    labels = fit(bnp.AutoGibbs(model), y, extra_fields=["labels"]).get_extra_fields()["labels"]["y"]
    together = (labels[:, :, None] == labels[:, None]).mean(0) > 0.5
    assert same_partition(together[:60, :60].argmax(1), np.arange(60) % 2)
    assert together[60:, 60:].all()


@slow
def test_a_new_group_is_drawn_given_its_rows(chain):
    one = jax.tree.map(lambda x: x[-1], chain.get_samples())
    samples = jax.tree.map(lambda x: jnp.broadcast_to(x, (1500, *x.shape)), one)
    new = bnp.sample_local(KEY, grouped, samples, [6.0, 0.2], [0, 0], num_groups=2)
    a = np.asarray(one["alpha"] * one["G0_weights"], float)
    first, second = (stats.norm(one["G0_loc"], one["G0_scale"]).pdf(y) for y in (6.0, 0.2))
    pairs = np.outer(a * first, second) * (a + np.eye(15))
    exact = a + (pairs.sum(0) + pairs.sum(1)) / pairs.sum()
    assert_mean(new["G_weights"], [exact / exact.sum(), a / a.sum()], 1e-3)
    with pytest.raises(ValueError, match="G_raw_weights.*sample_local"):
        Predictive(grouped, samples)(KEY, group=[0], num_groups=1)
    unseen = bnp.sample_local(KEY, grouped, samples, group=[0], num_groups=1)
    y = Predictive(grouped, unseen)(KEY, group=[0], num_groups=1)["y"]
    assert_mean(y, one["G0_weights"] @ one["G0_loc"])


def test_reading_a_child_sends_its_line_to_nuts():
    def model(y):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 4)
        A, B = (bnp.measure(name, bnp.DirichletProcess(1.0, G0)) for name in "AB")
        numpyro.factor("tilt", A.weights[0])
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(B), obs=y)

    kernel = bnp.AutoGibbs(model)
    jax.eval_shape(lambda y: kernel.init(KEY, 0, None, (y,), {}), Y)
    assert kernel.plan.nuts == ("G0_sticks", "A_raw_weights")


def test_bad_hierarchies_are_refused():
    def model(make, **options):
        bnp.measure("G", make(bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 4)), **options)

    with pytest.raises(ValueError, match="StickBreakingProcess cannot have the measure 'G0'"):
        trace(model, lambda G0: bnp.StickBreakingProcess(1.0, 0.5, G0))
    with pytest.raises(ValueError, match="truncation must be 4, not 9"):
        trace(model, lambda G0: bnp.DirichletProcess(1.0, G0), truncation=9)
    with pytest.raises(ValueError, match="index into measure 'G'.* is 6"):
        trace(grouped, [0.0, 1.0], [0, 6])
    assert trace(bnp.handlers.truncate(two_levels, 7), Y)["G_weights"]["value"].shape == (4, 7)
