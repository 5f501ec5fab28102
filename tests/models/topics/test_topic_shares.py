"""``topics`` lists the topics that hold tokens, with their shares of the tokens."""

import numpy as np
import numpyro
import pytest
from helpers import KEY, fit, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.models.topics.answers.shares import counted_tokens

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
TOPICS = np.kron(np.eye(4), np.full(6, 1 / 6))
# The second arm has few documents, which are short, so its own topic holds few of the tokens.
ARM = np.repeat([0, 1], [240, 60])
USED = np.array([[2, 1, 0.5, 1e-9], [0.5, 1e-9, 1e-9, 0.5]])
COUNTS = RNG.multinomial(80 - 50 * ARM, [RNG.dirichlet(USED[a]) @ TOPICS for a in ARM])
SHARES = COUNTS.sum(0).reshape(4, 6).sum(1) / COUNTS.sum()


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


def test_tokens_are_counted_whatever_the_weights_of_the_root():
    known = {"weights": [0.1, 0.1, 0.1, 0.1, 0.6], "atoms": {"probs": np.r_[TOPICS, TOPICS[:1]]}}

    def model(counts):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical([1] * 24)), 5)
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    program = Program(bnp.handlers.fix(model, "G0", **known), (COUNTS,))
    (tokens,) = counted_tokens(program, {}, "G0")[1] / COUNTS.sum()
    assert_allclose([tokens[0] + tokens[4], *tokens[1:4]], SHARES, rtol=1e-4)


def test_bare_draws_give_the_weights_of_their_lowest_level():
    draws = {"G0_weights": np.full((1, 4), 0.25), "G0_probs": TOPICS[None]}
    draws |= {"A_weights": np.array([[[0.8, 0.2, 0, 0], [0.4, 0.2, 0.3, 0.1]]])}
    draws |= {"A_raw_weights": np.zeros((1, 2, 2, 4))}
    assert_allclose(bnp.topics(draws, "G0").shares, [0.6, 0.2, 0.15, 0.05])
    another_root = {"H_weights": np.eye(4)[:1]}
    assert_allclose(bnp.topics(draws | another_root, "G0").shares, 0.25)
