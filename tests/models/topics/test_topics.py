"""Topic models: counts, the bag of words, both engines and what follows a fit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from helpers import KEY, assert_mean, fit, franchise_prior, trace, vi
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import sparse, special, stats

import numpyro_bnp as bnp
from numpyro_bnp.models.topics import tallies as ops

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
GRID = np.arange(25).reshape(5, 5)
BARS = np.array([np.isin(np.arange(25), cells) for cells in (*GRID, *GRID.T)]) / 5
SMALL = np.array([[2, 0, 1, 0], [0, 0, 0, 0], [0, 5, 0, 1]])


def bars(size=600, seed=0):
    rng = np.random.default_rng(seed)
    return rng.multinomial(100, rng.dirichlet(np.full(10, 0.5), size) @ BARS)


def topic_model(truncation=30, num_words=25, smoothing=0.5, alpha=None):
    def model(counts=None, size=None):
        gamma = numpyro.sample("gamma", dist.Gamma(2.0, 1.0))
        a = alpha or numpyro.sample("alpha", dist.Gamma(2.0, 0.5))
        base = bnp.families.Categorical(np.full(num_words, smoothing))
        G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation)
        with numpyro.plate("docs", size or counts.shape[0]):
            G = bnp.measure("G", bnp.DirichletProcess(a, G0))
            numpyro.sample("words", bnp.BagOfWords(G, total_count=50), obs=counts)

    return model


MODEL, CORPUS = topic_model(), bnp.as_counts(bars())


def assert_bars(found):
    distances = np.abs(found.probs[:, None] - BARS).sum(-1) / 2
    assert sorted(distances.argmin(1)) == list(range(10)) and distances.min(1).max() < 0.1


def test_every_form_of_a_corpus_gives_the_same_counts():
    pairs = [[(0, 1), (2, 1), (0, 1)], [], [(3, 1), (1, 5)]]
    forms = sparse.csr_matrix(SMALL), sparse.coo_array(SMALL * 1.0), pd.DataFrame(SMALL), pairs
    for form in *forms, iter(pairs), SMALL.tolist(), jnp.asarray(SMALL):
        assert_array_equal(bnp.as_counts(form).tocsr().toarray(), SMALL)
    counts = bnp.as_counts(pairs, num_words=9)
    assert counts.shape == (3, 9)
    for index in [2, 2, 0], slice(1, None), np.array([True, False, True]):
        assert_array_equal(counts[index].tocsr().toarray()[:, :4], SMALL[index])


@pytest.mark.parametrize(
    "corpus, message",
    [
        ([[1, -2]], "count of -2 for word 1 in document 0"),
        (sparse.csr_array([[0, 0], [0.5, 1]]), "count of 0.5 for word 0 in document 1"),
        ([[(7, 1)]], "word id must be .* 0 to 3, but is 7"),
        ([[(-1, 1)]], "word id must be .* but is -1"),
        (np.eye(6), "for word 4 .* only 4 words"),
        ([["a", "cat"]], "lists of tokens"),
    ],
)
def test_bad_counts_are_named(corpus, message):
    with pytest.raises(ValueError, match=message):
        bnp.as_counts(corpus, num_words=4)


def test_log_prob_is_the_multinomial_and_has_gradients():
    sites = trace(topic_model(3, 4), size=3)
    fn, probs = sites["words"]["fn"], sites["G_weights"]["value"] @ sites["G0_probs"]["value"]
    probs = np.array(probs, float) / np.array(probs, float).sum(1, keepdims=True)
    exact = [stats.multinomial(n.sum(), p).logpmf(n) for n, p in zip(SMALL, probs, strict=True)]
    for value in SMALL, sparse.csr_array(SMALL), bnp.as_counts(SMALL[::-1])[[2, 1, 0]]:
        assert_allclose(fn.log_prob(value), exact, rtol=1e-4)
    assert_allclose(jax.jit(lambda d, x: d.log_prob(x))(fn, SMALL), exact, rtol=1e-4)
    traced = jax.jit(lambda c, i: fn.log_prob(c[i]))(bnp.as_counts(SMALL[::-1]), np.r_[2, 1, 0])
    assert_allclose(traced, exact, rtol=1e-4)
    draws = fn.sample(KEY, (4000,))
    assert_mean(draws, 50 * probs, 0.01)
    assert fn.log_prob(draws[:2]).shape == (2, 3)
    with pytest.raises(ValueError, match="counts of 2 words, but the topics have 4"):
        fn.log_prob(SMALL[:, :2])


@slow
def test_sparse_prior_draws_can_be_scored():
    model = topic_model(20, 5000, 0.001)
    draws = Predictive(model, num_samples=10)(KEY, size=2)
    scores = jax.vmap(lambda draw: log_density(model, (), {"size": 2}, draw)[0])(draws)
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("seed", range(2))
def test_the_sparse_passes_agree_with_dense_arithmetic(seed):
    rng = np.random.default_rng(seed)
    x = rng.poisson(3 * rng.random((90, 1)) ** 6, (90, 150))
    x[rng.integers(90, size=9)], x[5, 7] = 0, 5000
    topics, prior = rng.dirichlet(np.ones(150), 11).T, rng.gamma(1, 1, (90, 11))
    weights = prior
    for _ in range(3):
        weights = prior + weights * ((x / (weights @ topics.T)) @ topics)
    weights = weights / weights.sum(1, keepdims=True)
    ratios = x / (weights @ topics.T)
    exact = weights * (ratios @ topics), topics * (ratios.T @ weights)
    corpus = bnp.as_counts(x)
    found = jax.jit(ops.expected_tallies, static_argnums=3)(corpus, topics, prior, 3)[0]
    draw = jax.jit(lambda key: ops.draw_tallies(key, corpus, jnp.asarray(topics), weights))
    drawn = jax.lax.map(draw, jax.random.split(KEY, 200))
    for ours, draws, theirs, totals in zip(
        found, drawn[:2], exact, (x.sum(1), x.sum(0)), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
        assert (draws.sum(2) == totals).all()
        assert (np.abs(draws.mean(0) - theirs) <= 5 * np.sqrt((theirs + 0.05) / 200)).all()


TINY = np.array([[2, 1, 0], [0, 1, 1], [0, 0, 0]])


def tiny(counts):
    base = bnp.families.Categorical(np.array([0.3, 0.6, 0.4]))
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), 3)
    with numpyro.plate("docs", 3):
        G = bnp.measure("G", bnp.DirichletProcess(0.8, G0))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def tiny_is_exact(kernel, draws, **options):
    """The next word of the first document, and the chance that two of its words are the same."""
    docs, words, eta = np.array([0, 0, 0, 1, 1]), np.array([0, 0, 1, 1, 2]), np.r_[0.3, 0.6, 0.4]

    def evidence(more):
        w, total = np.r_[words, more].astype(int), 0.0
        prior = franchise_prior(3, 1.0, 0.0, [(0.8, np.r_[docs, [0] * len(more)])])
        for z in map(np.array, itertools.product(range(3), repeat=len(w))):
            n = np.array([np.bincount(w[z == k], minlength=3) for k in range(3)])
            total += (
                np.exp(prior(z))
                * (special.poch(eta, n).prod(1) / special.poch(1.3, n.sum(1))).prod()
            )
        return total

    exact = np.array([evidence(more) for more in ([0], [1], [2], [2, 2])]) / evidence([])
    mcmc = fit(kernel, TINY, warmup=500, draws=draws, options=options)
    samples = mcmc.get_samples()
    probs = np.einsum("sk,skv->sv", samples["G_weights"][:, 0], samples["G0_probs"])
    assert_mean(np.c_[probs, probs[:, 2] ** 2], exact)
    return mcmc


@slow
@pytest.mark.core
def test_gibbs_on_a_tiny_corpus_matches_enumeration():
    tiny_is_exact(bnp.AutoGibbs(tiny, keep_local=True), 40_000)


@slow
def test_topics_of_a_traced_dense_corpus_are_split_and_merged():
    kernel = bnp.AutoGibbs(tiny, keep_local=True, split_merge=2)
    mcmc = tiny_is_exact(kernel, 40_000, jit_model_args=True)
    assert "split-merge" in str(kernel.plan)
    assert mcmc.get_extra_fields()["accepted"]["G0_split"].mean() > 0.01


@slow
def test_a_compiled_sweep_is_reused_for_a_larger_corpus_only_by_a_continued_chain():
    kernel = bnp.AutoGibbs(tiny, split_merge=2)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=20, progress_bar=False, jit_model_args=True)

    def attempts(counts, start=None):
        mcmc.post_warmup_state = start
        mcmc.run(KEY, counts)
        return sum(mcmc.get_extra_fields()["proposed"][x].sum() for x in ("G0_split", "G0_merge"))

    assert attempts(TINY) > 0  # its 5 tokens make room for 16
    last = mcmc.last_state
    assert attempts(3 * TINY, last) > 0
    assert attempts(4 * TINY, last) == 0
    assert attempts(4 * TINY) > 0


@slow
def test_nuts_on_a_tiny_corpus_matches_enumeration():
    tiny_is_exact(NUTS(tiny), 4000)


@pytest.fixture(scope="module")
def fitted():
    return vi(MODEL, CORPUS, steps=300, batch_size=100)


@slow
def test_minibatches_find_the_ten_bars(fitted, tmp_path):
    found = bnp.topics(fitted, "G0")
    assert_bars(found)
    assert_allclose(found.shares, 0.1, atol=0.02)
    assert_allclose(fitted.counts["G0"].sum(), 60_000, rtol=0.01)
    cells = {frozenset(row) for row in found.top_words(5, [str(i) for i in range(25)])}
    assert cells == {frozenset(map(str, row)) for row in (*GRID, *GRID.T)}
    fitted.save(tmp_path / "fit.npz")
    loaded = bnp.NaturalSVI(MODEL, 100).load(tmp_path / "fit.npz", CORPUS)
    assert_array_equal(loaded.counts["G0"], fitted.counts["G0"])
    assert bnp.to_arviz(fitted, num_samples=20).posterior["G0_num_topics"].median() == 10


@slow
@pytest.mark.parametrize(
    "truncation, batch_size, seed", [(15, 100, 1), (100, 100, 2), (40, None, 3)]
)
def test_the_topics_do_not_follow_the_truncation(truncation, batch_size, seed):
    result = vi(
        topic_model(truncation), bars(seed=seed), steps=300, seed=seed, batch_size=batch_size
    )
    assert_bars(bnp.topics(result, "G0"))


@slow
@pytest.mark.parametrize("truncation", [20, 60])
def test_gibbs_finds_the_ten_bars_and_keeps_no_documents(truncation):
    mcmc = fit(bnp.AutoGibbs(topic_model(truncation)), sparse.csr_array(bars()), warmup=200)
    samples = mcmc.get_samples()
    assert set(samples) == {"alpha", "gamma", "G0_sticks", "G0_weights", "G0_raw_probs", "G0_probs"}
    assert_bars(bnp.topics(samples, "G0", min_share=0.02))
    assert_bars(bnp.topics(mcmc, "G0", min_share=0.02))  # or any result that has get_samples
    assert "G0_num_topics" in bnp.to_arviz(mcmc).posterior


@slow
def test_gibbs_recovers_the_concentration_given_the_true_topics():
    known = bnp.handlers.fix(MODEL, "G0", weights=np.full(10, 0.1), atoms={"probs": BARS})
    alpha = fit(bnp.AutoGibbs(known), CORPUS, warmup=200, draws=400).get_samples()["alpha"]
    assert abs(alpha.mean() - 5) < 3 * alpha.std() < 0.5


@slow
def test_new_documents(fitted):
    samples, new = fitted.sample_posterior(KEY, 200), np.zeros((2, 25), int)
    assert "G_weights" not in samples
    new[0, :10] = 6
    local = bnp.sample_local(KEY, MODEL, samples, bnp.as_counts(new))
    found = bnp.topics(fitted, "G0")
    rows = found.atoms[(found.probs @ BARS[:2].T).argmax(0)]
    alpha = samples["alpha"].mean()  # the prior adds a tenth of this to each topic's 30 words
    assert_allclose(
        local["G_weights"][:, 0, rows].mean(0), (30 + alpha / 10) / (60 + alpha), atol=0.05
    )
    assert_mean(local["G_weights"][:, 1, rows] - samples["G0_weights"][:, rows], 0)
    assert log_likelihood(MODEL, local, bnp.as_counts(new))["words"].shape == (200, 2)


@slow
def test_perplexity_nears_that_of_the_true_topics(fitted):
    test = bars(200, seed=9)
    ours = bnp.perplexity(KEY, MODEL, fitted.sample_posterior(KEY, 10), test)
    true = bnp.handlers.fix(MODEL, "G0", weights=np.full(10, 0.1), atoms={"probs": BARS})
    best = bnp.perplexity(KEY, true, {"alpha": np.full(10, 5.0), "gamma": np.ones(10)}, test)
    assert best < 23 and abs(ours / best - 1) < 0.01


@slow
def test_three_levels_tell_the_sections_apart():
    rng, section = np.random.default_rng(0), np.arange(400) % 2
    used = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    counts = rng.multinomial(60, [rng.dirichlet(used[s] + 1e-9) @ BARS[:5] for s in section])

    observed = np.array([counts[section == s].mean(0) / 60 for s in range(2)])

    def model(counts, section):
        a, b = (numpyro.sample(name, dist.Gamma(2.0, 0.5)) for name in "ab")
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([0.1] * 25)), 15)
        with numpyro.plate("sections", 2):
            S = bnp.measure("S", bnp.DirichletProcess(a, G0))
        with numpyro.plate("docs", len(section)):
            G = bnp.measure("G", bnp.DirichletProcess(b, S[section]))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    for samples in (
        vi(model, counts, section, batch_size=50).sample_posterior(KEY, 50),
        fit(bnp.AutoGibbs(model), counts, section).get_samples(),
    ):
        cells = np.einsum("sjk,skv->jv", samples["S_weights"], samples["G0_probs"])
        assert_allclose(cells / cells.sum(1, keepdims=True), observed, atol=0.01)
        assert_allclose(bnp.topics(samples, "G0", 0.03).probs.max(1), np.full(5, 0.2), atol=0.03)
        new = bnp.sample_local(KEY, model, samples, np.zeros((1, 25)), [1])
        assert_array_equal(new["S_weights"], samples["S_weights"])


@slow
def test_topics_with_no_closed_form_and_stock_svi():
    counts = bnp.as_counts(np.random.default_rng(0).multinomial(40, BARS[np.arange(60) % 2]))

    def model(counts):
        def topic():
            return jax.nn.softmax(
                numpyro.sample("logits", dist.Normal(0, 3).expand([25]).to_event())
            )

        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, topic), 4)
        with numpyro.plate("docs", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(0.5, G0))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    for samples in (
        vi(model, counts, steps=500).sample_posterior(KEY, 20),
        fit(bnp.AutoGibbs(model), counts, draws=20, warmup=300).get_samples(),
    ):
        assert bnp.perplexity(KEY, model, samples, counts) < 5.5  # 5 at best, 10 with one topic
    svi = SVI(MODEL, AutoNormal(MODEL), optax.adam(0.02), Trace_ELBO())
    losses = svi.run(KEY, 1000, counts, progress_bar=False).losses
    assert np.isfinite(losses).all() and losses[-100:].mean() < losses[:100].mean()


def test_shared_weights_and_masked_documents():
    author, keep = np.array([0, 1, 1, 0]), np.array([True, True, True, False])
    counts = np.array([[9, 0], [0, 4], [0, 3], [0, 50]])

    def model(counts):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([1, 1])), 2)
        with numpyro.plate("authors", 2):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
        with numpyro.plate("docs", 4), handlers.mask(mask=keep):
            numpyro.sample("words", bnp.BagOfWords(G[author]), obs=counts)

    known = bnp.handlers.fix(model, "G0", weights=[0.5, 0.5], atoms={"probs": np.eye(2)})
    exact = [[10 / 11, 1 / 11], [1 / 9, 8 / 9]]
    assert_mean(fit(bnp.AutoGibbs(known), counts, draws=1000).get_samples()["G_weights"], exact)
    assert_mean(vi(known, counts).sample_posterior(KEY)["G_weights"], exact)
