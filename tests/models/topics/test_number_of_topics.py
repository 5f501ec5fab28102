"""Merges and births find the number of topics, for texts of any length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, fit, vi
from models.topics.test_topics import topic_model
from numpy.testing import assert_allclose
from scipy import special, stats

import numpyro_bnp as bnp
from numpyro_bnp.models.topics import births, evidence, pruning
from numpyro_bnp.models.topics.tallies import Tallies

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


def texts(size, lengths, mixing, seed=0, num_topics=10, num_words=1000):
    """Counts and the true topics. With no ``mixing``, each text has one topic."""
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(np.full(num_words, 20 / num_words), num_topics)
    weights = np.eye(num_topics)[rng.integers(num_topics, size=size)]
    weights = rng.dirichlet(np.full(num_topics, mixing), size) if mixing else weights
    return rng.multinomial(rng.integers(*lengths, size, endpoint=True), weights @ topics), topics


def assert_same_topics(found, topics):
    overlap = np.sqrt(found) @ np.sqrt(topics).T
    assert sorted(overlap.argmax(1)) == list(range(len(topics))) and overlap.max(1).min() > 0.9


def log_polya(counts, parameters):
    """The log probability of one sequence with these counts, in each row."""
    orders = special.gammaln(counts.sum(1) + 1) - special.gammaln(counts + 1).sum(1)
    return (stats.dirichlet_multinomial.logpmf(counts, parameters, counts.sum(1)) - orders).sum()


def check_the_evidence(seed):
    """Each word belongs to one topic, so the labels are certain, and the bound is exact."""
    rng = np.random.default_rng(seed)
    counts, owner = rng.poisson(1.0, (20, 9)) + np.eye(20, 9, dtype=int), np.arange(9) % 3
    counts[:, 0] += 1
    member, prior = np.eye(3)[owner], rng.gamma(1.0, size=3)
    documents, words = counts @ member, counts.sum(0)[:, None] * member
    priors, smoothing = jnp.tile(prior, (20, 1)), np.full((9, 3), 0.3)
    sample = evidence.Sample(
        bnp.as_counts(counts), jnp.array(member / 3), priors, Tallies(documents, words)
    )
    partners = np.array([1, 2, 0])
    ours = evidence.word_gains(smoothing, words, partners) + evidence.label_gains(sample, partners)

    def log_joint(join):
        parts = (documents @ join, prior @ join), ((words @ join).T, smoothing[:, 0])
        return sum(log_polya(n.astype(int), a) for n, a in parts)

    joins = (np.eye(2)[(np.arange(3) == other).astype(int)] for other in (2, 0, 1))
    assert_allclose(ours, [log_joint(x) - log_joint(np.eye(3)) for x in joins], atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_evidence_of_a_merge_is_the_ratio_of_the_marginal_likelihoods(seed):
    check_the_evidence(seed)


def test_that_check_catches_a_planted_bug(monkeypatch):
    right = evidence.log_rising_of_mean
    monkeypatch.setattr(evidence, "log_rising_of_mean", lambda a, n: right(1.05 * a, n))
    with pytest.raises(AssertionError):
        check_the_evidence(0)


def test_merging_two_copies_loses_the_entropy_of_the_choice_between_them():
    counts = np.eye(4, dtype=int)
    halves = jnp.full((4, 2), 0.5)
    sample = evidence.Sample(bnp.as_counts(counts), halves / 2, halves, Tallies(halves, halves))
    # A text of one word is as likely under the copies as under their union.
    assert_allclose(evidence.label_gains(sample, np.array([1, 0])), 0, atol=1e-5)


def test_a_topic_is_scattered_only_if_it_does_not_come_in_bursts():
    rng, prior = np.random.default_rng(0), np.array([0.2, 0.2, 1.6])
    even, bursty = rng.binomial(20, 0.1, 200), rng.binomial(10, rng.beta(0.2, 0.8, 200))
    counts = np.c_[even, bursty, 20 - even - bursty]
    sample = evidence.Sample(None, None, jnp.tile(prior, (200, 1)), Tallies(1.0 * counts, None))
    exact = [
        (stats.binom.logpmf(n, 20, n.mean() / 20) - stats.betabinom.logpmf(n, 20, a, 2 - a)).sum()
        for n, a in zip(counts.T, prior, strict=True)
    ]
    assert_allclose(evidence.scatter_gains(sample), exact, atol=0.02)
    assert exact[0] > 0 > exact[1]


def test_edits_mend_a_topic_in_pieces_and_two_in_one():
    counts, topics = texts(600, (4, 12), 0, num_topics=3, num_words=100)
    corpus, smoothing = bnp.as_counts(counts), np.full((100, 6), 0.01)
    true = topics.T * counts.sum() / 3
    odd = np.argsort(np.argsort(true[:, 0])) % 2
    wrong = np.c_[true[:, 0] * odd, true[:, 0] * (1 - odd), true[:, 1:].sum(1), np.zeros((100, 3))]
    prior = np.tile(wrong.sum(0) / wrong.sum() + 1e-9, (600, 1))
    merged = jax.jit(pruning.prune)(corpus, smoothing, wrong, prior)
    grown = jax.jit(births.split)(KEY, corpus, smoothing, merged.words, prior @ merged.weights)
    assert (merged.changes, grown.changes) == (1, 1)
    assert_allclose(grown.words.sum(1), wrong.sum(1), atol=1e-3)
    assert_same_topics((grown.words[:, :3] / grown.words[:, :3].sum(0)).T, topics)


@slow
@pytest.mark.parametrize(
    "size, lengths, mixing, truncation, batch_size",
    [
        (3000, (4, 12), 0, 40, None),
        (6000, (4, 4), 0, 100, 256),
        (4000, (4, 12), 0.1, 20, None),
        (1000, (30, 50), 0, 100, None),
        (400, (400, 400), 0.1, 20, 64),
    ],
)
def test_a_variational_fit_finds_ten_topics(size, lengths, mixing, truncation, batch_size):
    counts, topics = texts(size, lengths, mixing, seed=truncation)
    result = vi(topic_model(truncation, 1000, 0.01), bnp.as_counts(counts), batch_size=batch_size)
    assert_same_topics(bnp.topics(result, "G0").probs, topics)


@slow
def test_a_continued_fit_gains_the_topics_of_new_texts():
    (old, first), (new, second) = (texts(1000, (20, 30), 0, seed, 4) for seed in (0, 1))
    engine = bnp.NaturalSVI(topic_model(20, 1000, 0.01))
    start = engine.run(KEY, 100, bnp.as_counts(old), progress_bar=False)
    both = bnp.as_counts(np.r_[old[:500], new[:500]])
    result = engine.run(KEY, 200, both, progress_bar=False, init_state=start)
    assert len(bnp.topics(start, "G0")) == 4
    assert_same_topics(bnp.topics(result, "G0").probs, np.r_[first, second])


@slow
def test_gibbs_finds_ten_topics_in_short_texts():
    counts, topics = texts(3000, (4, 12), 0)
    mcmc = fit(bnp.AutoGibbs(topic_model(40, 1000, 0.01)), bnp.as_counts(counts), draws=50)
    assert_same_topics(bnp.topics(mcmc.get_samples(), "G0", min_share=0.01).probs, topics)
