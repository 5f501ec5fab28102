"""The moves that make chains agree: each alone against enumeration, and when a plan has them."""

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
    assert_frequencies,
    assert_mean,
    assert_partitions,
    blobs,
    exact_partitions,
    fit,
    franchise_prior,
    mixture_model,
    plan_of,
    speculating,
    stick_prior,
    student_marginal,
)
from models.hmm import test_sequence_inference as sequences
from models.mixture import test_hierarchies as hierarchies
from scipy import stats
from scipy.special import gammaln, logsumexp, poch

import numpyro_bnp as bnp
from numpyro_bnp.core.protocols.moves import Clock
from numpyro_bnp.models.hmm.stretches import Stretches
from numpyro_bnp.models.mixture.gibbs import allocation, attempts, blocks, seating, short, turns
from numpyro_bnp.models.mixture.gibbs.collapsed import CollapsedSweeps
from numpyro_bnp.models.mixture.gibbs.jumps import Jumps
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge
from numpyro_bnp.runtime import policy

slow, core = pytest.mark.slow, pytest.mark.core
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
Y = hierarchies.Y
TWO_GROUPS = np.random.default_rng(0).normal(np.repeat([-4.0, 4.0], 150), 0.5)


def normal_marginal(block):
    return student_marginal(Y[block])


@slow
@core
@pytest.mark.parametrize("part", ["visits", "split-merge"])
def test_collapsed_sweeps(part):
    """The truncation binds, so the correction of the urn matters."""

    def model(y):
        G = bnp.measure("G", bnp.PitmanYorProcess(1.0, 0.3, NORMAL), 4)
        numpyro.sample("y", bnp.Mixture(G), obs=y)

    with pytest.MonkeyPatch.context() as patch:
        if part == "split-merge":
            patch.setattr(seating.Restaurant, "visit", lambda self, key, old, count: (old, 0))
        labels = moves.chain_of(CollapsedSweeps(2.0 * (part != "visits")), model, (Y,), 40_000)
    assert_partitions(labels, exact_partitions(5, 4, stick_prior(4, 1.0, 0.3), normal_marginal)[0])


@slow
@pytest.mark.parametrize("concentration", [1.0, 4.0])
def test_collapsed_sweeps_leave_a_start_on_the_last_atom(concentration):
    model = mixture_model(NORMAL, 20, concentration)
    labels = moves.collapsed_chain(model, (TWO_GROUPS,), np.full(300, 19), 20)[-1]
    assert (labels == 19).sum() < 5 and np.intersect1d(labels[:150], labels[150:]).size < 2


@slow
def test_a_chain_with_no_warm_up_leaves_a_start_on_every_atom():
    kernel = bnp.AutoGibbs(mixture_model(NORMAL, 20, 4.0), init_clusters=20, verbose=False)
    run = fit(kernel, TWO_GROUPS, warmup=0, draws=100, extra_fields=["accepted.G_order"])
    assert run.get_extra_fields()["accepted.G_order"][-50:].mean() > 0.8


@slow
@core
def test_sequential_allocation_in_a_hierarchy():
    labels = moves.split_merge_chain(
        hierarchies.three_levels, (Y,), 5, 60_000, allocation.deal_in_turn
    )
    assert_partitions(labels, hierarchies.oracle(hierarchies.three_levels))


@slow
@core
def test_allocation_in_blocks():
    """Blocks double here, so that two of the five rows can share a block and a group."""
    move = ConjugateSplitMerge(3.0, blocks.deal_in_blocks)
    with pytest.MonkeyPatch.context() as patch, speculating():
        patch.setattr(blocks, "_EARLIER_ROWS", 1)
        labels = moves.chain_of(move, hierarchies.two_levels, (Y,), 15_000)
    assert_partitions(labels, hierarchies.oracle(hierarchies.two_levels))


@slow
def test_allocation_in_blocks_that_reach_their_longest(monkeypatch):
    monkeypatch.setattr(blocks, "_FEW_ROWS", 2)
    test_allocation_in_blocks()


def test_a_block_draws_its_sides_with_the_probability_that_it_reports():
    """The last row lies beyond the block."""
    fits, groups = np.random.default_rng(0).normal(size=(6, 2)), np.array([0, 0, 1, 0, 0, -1])
    urn = allocation.GroupedUrn(np.array([[2.0, 1.0], [0.0, 0.0]]), np.ones(2), 0.8)

    @jax.jit
    @jax.vmap
    def choose(key, given):
        return blocks._choose(key, fits, groups, urn, given)

    keys, ways = jax.random.split(KEY, 40_000), list(itertools.product((0, 1), repeat=5))
    given = np.full((len(keys), 6), -1)
    given[:32, :5] = ways
    sides, log_probs = jax.device_get(choose(keys, given))
    masses = np.exp(log_probs[:32].sum(1))
    np.testing.assert_allclose(masses.sum(), 1, rtol=1e-5)
    assert_frequencies(sides[32:, :5], dict(zip(ways, masses, strict=True)))


@pytest.mark.parametrize("a, b", [(1.0, 1.0), (1e-6, 3e-5), (0.01, 7.0), (4e4, 0.3)])
def test_two_shares_have_three_moments_of_their_beta_law(a, b):
    masses, shares = (np.exp(x[0]) for x in blocks.two_shares(np.array([[a, b]], np.float32)))
    for powers in (1, 0), (0, 1), (1, 1), (3, 0), (1, 2), (0, 3):
        expected = poch([a, b], powers).prod() / poch(a + b, sum(powers))
        np.testing.assert_allclose(masses @ (shares**powers).prod(1), expected, rtol=1e-4)


def test_attempts_side_by_side_give_the_draws_of_attempts_in_turn():
    def attempt(key, state):
        kind, u, step = jax.random.uniform(key, (3,))
        accepted = (u + state) % 1 < 0.3
        return state + accepted * step, (kind < 0.5).astype(int), accepted

    def run(counts, *options):
        def one(key, count):
            return attempts.repeat(key, count, attempt, np.float32(0), "ab", *options)

        return jax.jit(jax.vmap(one))(jax.random.split(KEY, 40), counts)

    many, few = np.arange(40) % 12, np.arange(40) % 2
    jax.tree.map(np.testing.assert_array_equal, run(many, 4), run(many))
    jax.tree.map(np.testing.assert_array_equal, run(few, 3, True), run(few))


def test_sets_side_by_side_get_the_labels_that_they_get_in_turn():
    """Each choice depends on all the others, which takes the most rounds."""

    def choose(_, turn, without, joined):
        return ((7 * without + 3 * joined + turn) % 11).sum(1).argmax().astype(np.int32)

    rng = np.random.default_rng(0)
    sets = jnp.add, rng.integers(20, size=(4 + 13, 2)), rng.integers(4, size=13, dtype=np.int32)
    expected = turns.redraw_in_turn(*sets, lambda *offer: (None, choose(*offer)), None)[1]
    np.testing.assert_array_equal(turns.redraw_together(*sets, choose), expected)


def test_counts_that_are_rounded_by_the_clock_have_their_mean():
    counts = Clock(np.arange(10**6, 10**6 + 1000), 0, False, {}).rounded(2.13)
    assert set(counts.tolist()) == {2, 3} and abs(counts.mean() - 2.13) < 0.005


@slow
@core
def test_short_sweeps():
    """They keep the posterior given that only the first two of the four atoms have rows."""
    prior = franchise_prior(4, 1.0, 0.2, [(3.0, hierarchies.GROUP)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(short, "num_atoms", lambda truncation: 3)
        labels = moves.chain_of(short.ShortSweeps(16), hierarchies.two_levels, (Y,), 10_000)
    assert_partitions(labels, exact_partitions(5, 2, prior, normal_marginal)[0])


@slow
@core
def test_stretches():
    labels = moves.chain_of(Stretches("y"), sequences.small, (sequences.Y,), 100_000)
    assert_partitions(labels[:, sequences.LIVE], sequences.oracle())


@slow
@core
def test_jumps():
    """The atoms have a constrained part, whose prior has a latent rate. All are integrated on a
    grid. The rate's mean also checks that NUTS may leave the empty atoms out."""
    y = Y[:4]

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(3.0, 3.0))
        base = {"loc": dist.Normal(0, 1.5), "precision": dist.Gamma(3.0, rate)}
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 4)
        numpyro.sample(
            "y", bnp.Mixture(G, lambda a: dist.StudentT(4, a["loc"], a["precision"] ** -0.5)), obs=y
        )

    loc, precision = np.linspace(-8, 8, 321)[:, None], np.exp(np.linspace(-5, 6, 111))
    by_row = stats.t.logpdf(y[:, None, None], 4, loc, precision**-0.5)

    def given(rate):
        prior = stats.norm.logpdf(loc, 0, 1.5) + stats.gamma.logpdf(precision, 3, scale=1 / rate)
        prior += np.log(precision * 0.05 * 0.1)
        return exact_partitions(
            4, 4, stick_prior(4, 1.0), lambda b: logsumexp(prior + by_row[b].sum(0))
        )

    rates = np.exp(np.linspace(-3.5, 2, 28))
    laws, evidence = zip(*map(given, rates), strict=True)
    weights = np.exp(evidence) * stats.gamma.pdf(rates, 3, scale=1 / 3) * rates
    exact = {z: sum(w * law[z] for w, law in zip(weights, laws, strict=True)) for z in laws[0]}
    labels, rate = moves.chain_of(Jumps(4.0), model, (y,), 20_000, also="rate")
    assert_partitions(labels, exact)
    assert_mean(rate, weights @ rates / weights.sum())


@slow
@core
def test_splits_and_merges_of_topics():
    documents, words = np.array([0, 0, 1, 1, 1]), np.array([0, 1, 0, 1, 2])

    def model(counts):
        G0 = bnp.measure(
            "G0", bnp.DirichletProcess(1.5, bnp.families.Categorical(np.full(3, 0.4))), 3
        )
        with numpyro.plate("documents", 2):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
            numpyro.sample("y", bnp.BagOfWords(G), obs=counts)

    def log_marginal(block):
        counts = np.bincount(words[block], minlength=3)
        return (
            (gammaln(0.4 + counts) - gammaln(0.4)).sum() - gammaln(1.2 + len(block)) + gammaln(1.2)
        )

    labels = moves.topic_chain(
        model, (bnp.as_counts([[1, 1, 0], [1, 1, 1]]),), documents, words, 60_000
    )
    prior = franchise_prior(3, 1.5, 0.0, [(2.0, documents)])
    assert_partitions(labels, exact_partitions(5, 3, prior, log_marginal)[0])


def heavy_tails(dim, truncation=20):
    base = {"loc": dist.Normal(0, 6).expand([dim]).to_event(1), "scale": dist.LogNormal(0, 0.5)}
    return mixture_model(
        base, truncation, kernel=lambda a: dist.StudentT(4, a["loc"], a["scale"]).to_event(1)
    )


@slow
def test_a_chain_from_one_cluster_finds_eight_in_six_dimensions():
    y, truth = blobs(400, 8, 6)
    kernel = bnp.AutoGibbs(heavy_tails(6), init_clusters=1, verbose=False)
    labels = fit(kernel, y, warmup=200, draws=1, extra_fields=["labels.y"]).get_extra_fields()
    table = stats.contingency.crosstab(truth, labels["labels.y"][0]).count
    assert len(set(table.argmax(1))) == 8 and table.max(1).sum() > 0.97 * len(y)


def test_the_plan_chooses_its_moves_by_size_and_by_family():
    few, many, model = np.zeros(50), np.zeros(50_000), mixture_model(truncation=30)
    assert plan_of(model, few)["labels of y"].endswith("reordering, collapsed sweeps, split-merge")
    assert plan_of(model, many)["labels of y"].endswith("reordering, split-merge, short sweeps")
    with policy.impose(policy.ACCELERATOR):
        assert plan_of(model, many[:3000])["labels of y"].endswith("split-merge, short sweeps")
        huge = plan_of(mixture_model(truncation=1500), many)
        assert huge["labels of y"].endswith("reordering, split-merge")
    assert plan_of(heavy_tails(6), np.zeros((50, 6)))["labels of y"].endswith("split-merge")
    line = plan_of(heavy_tails(40), np.zeros((50, 40)))["labels of y"]
    assert line.endswith(
        "reordering (no split-merge: it needs continuous atoms of at most 32 numbers)"
    )


def test_a_kernel_needs_only_a_gradient():
    @jax.custom_vjp
    def link(x):
        return 2 * x

    link.defvjp(lambda x: (link(x), None), lambda _, slope: (2 * slope,))
    kernel = bnp.AutoGibbs(mixture_model(dist.Normal(), 4, 1.0, lambda x: dist.Normal(link(x))))
    state = jax.eval_shape(lambda: kernel.sample(kernel.init(KEY, 1, None, (Y,)), (Y,), {}))
    assert "G_split" in state.accepted
