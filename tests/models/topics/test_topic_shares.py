"""Every answer about topics goes by their shares of the tokens."""

import numpy as np
import numpyro
import pytest
from helpers import KEY, fit, prior_draws, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.engines.variational import verdict
from numpyro_bnp.models.topics.answers.topics import topics_from
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.gathering import gather

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
TOPICS = np.kron(np.eye(4), np.full(6, 1 / 6))
# The second arm has few documents, which are short, so its own topic holds few of the tokens.
ARM = np.repeat([0, 1], [240, 60])
USED = np.array([[2, 1, 0.5, 1e-9], [0.5, 1e-9, 1e-9, 0.5]])
COUNTS = RNG.multinomial(80 - 50 * ARM, [RNG.dirichlet(USED[a]) @ TOPICS for a in ARM])
SHARES = COUNTS.sum(0).reshape(4, 6).sum(1) / COUNTS.sum()
# The same corpus with two more words, which it never uses, and a topic for each of them.
PADDED = np.pad(COUNTS, ((0, 0), (0, 2)))
WITH_UNUSED = np.r_[np.pad(TOPICS, ((0, 0), (0, 2))), np.eye(26)[24:]]


def arms(counts, arm):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([0.05] * 24)), 12)
    with numpyro.plate("arms", 2):
        A = bnp.measure("A", bnp.DirichletProcess(3.0, G0))
    with numpyro.plate("documents", len(arm)):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, A[arm]))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def assert_shares(found):
    """Fitted topics borrow some words from each other, but their tokens add up to the corpus."""
    assert_allclose((found.shares @ found.probs).reshape(4, 6).sum(1), SHARES, atol=0.003)
    assert_allclose(found.probs[:4], TOPICS, atol=0.03)
    assert found.shares[4:].sum() < 0.01


@slow
@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_variational_fit_with_two_arms(batch_size):
    result = vi(arms, COUNTS, ARM, batch_size=batch_size)
    found, tokens = bnp.topics(result, "G0"), result.counts["G0"]
    assert_allclose(found.shares, tokens[found.atoms] / tokens.sum(), rtol=1e-5)
    assert_allclose(found.probs, TOPICS, atol=0.03)
    if batch_size is None:
        assert_shares(found)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning")
def test_chains_with_two_arms():
    options = {"num_chains": 2, "num_samples": 100, "ess": 10, "max_sweeps": 500}
    assert_shares(bnp.topics(bnp.fit(KEY, arms, COUNTS, ARM, **options), "G0"))
    for keep_local in False, True:
        kernel = bnp.AutoGibbs(arms, keep_local=keep_local)
        assert_shares(bnp.topics(fit(kernel, COUNTS, ARM, warmup=200, draws=100), "G0"))


# Three topics that share no words, of which the last holds 2 of the 4,002 tokens.
STRAY = np.array([[1500, 500, 0], [500, 1500, 2]])


def with_a_stray_topic(counts):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([1] * 3)), 3)
    with numpyro.plate("documents", 2):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_the_summary_of_chains_counts_the_topics_that_topics_lists(tmp_path):
    model = bnp.handlers.fix(with_a_stray_topic, "G0", atoms={"probs": np.eye(3)})
    result = bnp.fit(KEY, model, STRAY, num_chains=2, num_samples=20, ess=1, max_sweeps=100)
    result.save(tmp_path / "fit.npz")
    for found in result, bnp.load(tmp_path / "fit.npz", model, STRAY):
        means = found.summary()["mean"]
        assert means["G0_num_topics"] == len(found.topics()) == 2
        assert means["G0_num_clusters"] == 3 and "G0_num_clusters" in str(found)
        assert found.summary()["r_hat"].isna().tolist() == [False, False, True]


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_a_variational_fit_reports_the_topics_that_topics_lists():
    model = bnp.handlers.fix(with_a_stray_topic, "G0", atoms={"probs": np.eye(3)})
    result = vi(model, STRAY, steps=20, num_restarts=2)
    assert result.summary()["mean"]["G0_num_topics"] == len(result.topics()) == 2
    assert "topics is 2 in 'G0'" in " ".join(str(result).split())
    assert [x.num_clusters for x in result.restarts] == [{"G0": 2}] * 2


@pytest.mark.parametrize("tokens, count", [([2000, 2000, 2], 2), ([50, 0.3, 0], 2)])
def test_a_verdict_counts_topics_by_their_shares(tokens, count):
    structure = analyse(Program(with_a_stray_topic, (STRAY,)))
    sizes = verdict.as_reported(structure, {"G0": np.array([tokens], float)})
    assert verdict.count_clusters(sizes) == {"G0": count}


def with_known_topics(weights):
    """A model whose root has these weights. The corpus has no word of the last two topics."""

    def model(counts):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([1] * 26)), 6)
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    sticks = weights[:-1] / np.cumsum(weights[::-1])[:0:-1]
    model = bnp.handlers.fix(model, "G0", atoms={"probs": WITH_UNUSED})
    return model, {"G0_sticks": sticks, "G0_weights": weights, "G0_probs": WITH_UNUSED}


@pytest.mark.filterwarnings("ignore:.*never move")
def test_every_count_of_topics_goes_by_the_tokens_and_not_by_the_weights_of_the_root():
    # By these weights five topics count, which leave out the first and include both unused ones.
    model, draw = with_known_topics(np.array([5e-4, 0.1, 0.1, 0.1, 0.2995, 0.4]))
    samples = {name: np.broadcast_to(x, (2, 15, *x.shape)) for name, x in draw.items()}
    draws = Draws(Program(model, (PADDED,)), samples)
    found = topics_from(draws, "G0")
    assert_allclose(found.shares, SHARES, rtol=1e-4)
    assert (gather(draws, KEY).groups["posterior"]["G0_num_topics"] == np.full((2, 15), 4)).all()
    checked = bnp.check_truncation(model, samples, PADDED)["G0"]
    assert checked.most_used == 4 and checked.enough


def test_lifetimes_has_the_topics_that_topics_lists():
    def model(counts):
        base = bnp.families.Categorical([1] * 26)
        process = bnp.SpatialNormalizedGammaProcess([1.0], np.ones((2, 1), bool), base)
        G0 = bnp.measure("G0", process, 6)
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0[ARM]))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    model = bnp.handlers.fix(model, "G0", atoms={"probs": WITH_UNUSED})
    samples = prior_draws(model, PADDED, size=3)
    samples = {name: x for name, x in samples.items() if name.startswith("G0")}
    found = bnp.lifetimes(KEY, model, samples, PADDED)
    assert_allclose(found.atoms["probs"], WITH_UNUSED[:4], atol=1e-6)
    assert_allclose(
        topics_from(Draws(Program(model, (PADDED,)), samples), "G0").shares, SHARES, rtol=1e-4
    )


def test_bare_draws_give_the_weights_of_their_lowest_level():
    draws = {"G0_weights": np.full((1, 4), 0.25), "G0_probs": TOPICS[None]}
    draws |= {"A_weights": np.array([[[0.8, 0.2, 0, 0], [0.4, 0.2, 0.3, 0.1]]])}
    draws |= {"A_raw_weights": np.zeros((1, 2, 2, 4))}
    assert_allclose(bnp.topics(draws, "G0").shares, [0.6, 0.2, 0.15, 0.05])
    another_root = {"H_weights": np.eye(4)[:1]}
    assert_allclose(bnp.topics(draws | another_root, "G0").shares, 0.25)
