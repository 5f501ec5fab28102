"""Documents that share their weights are fitted as one row for each group would be."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, vi
from models.topics.test_number_of_topics import assert_same_topics
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.models.topics import groups
from numpyro_bnp.models.topics.rows import DocumentRows, Documents
from numpyro_bnp.ops import devices

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::numpyro_bnp.TruncationWarning")


def writings(num_authors, each, length, topics, seed=0, mixing=0.2):
    """The counts of ``each`` texts by every author, in a random order, and their authors."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(len(topics), mixing), num_authors)
    author = rng.permutation(np.repeat(np.arange(num_authors), each))
    return rng.multinomial(length, (weights @ topics)[author]), author


def summed(counts, author, num_authors):
    return np.eye(num_authors, dtype=int)[author].T @ counts


def root(counts, truncation, concentration=2.0):
    base = bnp.families.Categorical(np.full(counts.shape[1], 0.05))
    return bnp.measure("G0", bnp.DirichletProcess(concentration, base), truncation)


def by_author(counts, author, num_authors=60, truncation=30):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 0.5))
    G0 = root(counts, truncation)
    with numpyro.plate("authors", num_authors):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
    numpyro.sample("words", bnp.BagOfWords(G if author is None else G[author]), obs=counts)


TOPICS = np.random.default_rng(1).dirichlet(np.full(300, 0.07), 10)
COUNTS, AUTHOR = writings(60, 20, 20, TOPICS)


@pytest.mark.parametrize("num_devices, size", [(1, 3), (1, 99), (3, 99)])
def test_a_sampled_group_has_all_its_documents_of_every_site(num_devices, size):
    rng = np.random.default_rng(0)
    counts, author = rng.poisson(0.7, (2, 12, 70)), rng.choice([0, 2, 3, 4, 6], (2, 12))
    measure = Measure("G", np.zeros((7, 2)), None, (), None)

    def sample(counts, author):
        sites = (Documents(bnp.as_counts(x), a) for x, a in zip(counts, author, strict=True))
        corpus, chosen = groups.summed_groups(KEY, [DocumentRows(measure, x) for x in sites], size)
        rows, words, values = corpus.entries()
        return jax.numpy.zeros(corpus.shape, int).at[rows, words].add(values), chosen

    mesh = jax.sharding.Mesh(jax.devices()[:num_devices], (devices.AXIS,))
    spread = devices.spread(sample, mesh, devices.BY_ROW, devices.BY_ROW)
    table, chosen = jax.device_get(jax.jit(spread)(list(counts), list(author)))
    filled = table.any(1)
    assert len(set(chosen[filled])) == filled.sum() == min(size, 5)
    exact = summed(counts.reshape(24, -1), author.ravel(), 7)
    assert_array_equal(table[filled], exact[chosen[filled]])


def test_corpora_are_put_one_after_another():
    first, second = bnp.as_counts(COUNTS[:5])[[3, 1]], bnp.as_counts(9 * COUNTS[5:8] + 1)
    both = groups.one_after_another([first, second])
    assert_array_equal(both.tocsr().toarray(), np.r_[COUNTS[[3, 1]], 9 * COUNTS[5:8] + 1])
    assert both.longest == 300 and both.capacity == both.sizes.sum()


@pytest.fixture(scope="module")
def of_sums():
    return vi(by_author, summed(COUNTS, AUTHOR, 60), None)


@slow
@pytest.mark.parametrize("batch_size, sharded", [(None, False), (128, False), (None, True)])
def test_documents_by_author_give_the_topics_of_their_sums(of_sums, batch_size, sharded):
    args = map(bnp.shard, (COUNTS, AUTHOR)) if sharded else (COUNTS, AUTHOR)
    found, expected = vi(by_author, *args, batch_size=batch_size).topics(), of_sums.topics()
    assert_same_topics(found.probs, TOPICS)
    overlaps = np.sqrt(expected.probs) @ np.sqrt(found.probs).T
    assert overlaps.max(1).min() > 0.99
    assert_allclose(found.shares[overlaps.argmax(1)], expected.shares, atol=0.01)


@slow
def test_an_open_truncation_grows_for_documents_by_author():
    topics = np.kron(np.eye(60), np.full(8, 1 / 8))
    counts, author = writings(600, 3, 30, topics, mixing=1 / 60)
    result = vi(partial(by_author, num_authors=600, truncation=None), counts, author)
    assert result.counts["G0"].shape == (100,)
    assert_same_topics(result.topics().probs, topics)


@slow
def test_documents_that_draw_from_the_root_need_one_topic():
    def model(counts):
        numpyro.sample("words", bnp.BagOfWords(root(counts, 10)), obs=counts)

    found = vi(model, COUNTS).topics()
    assert_allclose(found.probs, COUNTS.sum(0, keepdims=True) / COUNTS.sum(), atol=1e-4)


@slow
def test_every_site_is_judged():
    """Titles share their authors' weights, and a few letters have topics of their own."""
    titles, letters = writings(60, 4, 5, TOPICS[:6])[0], writings(100, 1, 60, TOPICS[6:])[0]
    texts, author = writings(60, 4, 80, TOPICS[:6])

    def model(texts, titles, letters):
        G0 = root(texts, 30)
        with numpyro.plate("authors", 60):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, G0))
        numpyro.sample("texts", bnp.BagOfWords(G[author]), obs=texts)
        numpyro.sample("titles", bnp.BagOfWords(G[author]), obs=titles)
        with numpyro.plate("senders", 100):
            H = bnp.measure("H", bnp.DirichletProcess(1.0, G0))
            numpyro.sample("letters", bnp.BagOfWords(H), obs=letters)

    assert_same_topics(vi(model, texts, titles, letters).topics().probs, TOPICS)
