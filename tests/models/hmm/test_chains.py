"""The recursions of hidden Markov chains, against sums over all paths and against hmmlearn."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, logsumexp

from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain

LENGTHS = np.array([5, 1, 3])
modes = pytest.mark.parametrize("parallel", [False, True], ids=["serial", "parallel"])


def random_chain(seed, spread):
    """At a large spread, most weights underflow."""
    rng = np.random.default_rng(seed)
    initial, transitions, emissions = (
        log_softmax(spread * rng.normal(size=shape), -1) for shape in ((3, 3), (3, 3, 3), (3, 5, 3))
    )
    transitions[0, 1, 2] = -np.inf
    return Chain(initial, transitions, emissions, np.arange(5) < LENGTHS[:, None])


def all_paths(chain, s, length):
    paths = np.array(list(itertools.product(range(3), repeat=length)))
    scores = chain.initial[s, paths[:, 0]] + chain.emissions[s, np.arange(length), paths].sum(1)
    return paths, scores + chain.transitions[s, paths[:, :-1], paths[:, 1:]].sum(1)


def matches_enumeration(chain, parallel):
    def total(weights):
        return chains.log_prob(Chain(*weights, chain.live), parallel).sum()

    smoothed, best = chains.smooth(chain, parallel), chains.best_path(chain, parallel)
    slopes, steps = jax.grad(total)(chain[:3]), chains.log_prob_steps(chain, parallel)
    for s, length in enumerate(LENGTHS):
        prefixes = [logsumexp(all_paths(chain, s, t + 1)[1]) for t in range(length)]
        for found in steps, smoothed.steps:
            expected = np.pad(prefixes, (0, 5 - length), "edge")
            assert_allclose(np.cumsum(found[s]), expected, rtol=1e-5, atol=1e-6)
        paths, scores = all_paths(chain, s, length)
        probs, hot = np.exp(scores - prefixes[-1]), np.eye(3)[paths]
        marginals = np.pad(np.einsum("p,ptk->tk", probs, hot), [(0, 5 - length), (0, 0)])
        counts = np.einsum("p,pti,ptj->ij", probs, hot[:, :-1], hot[:, 1:])
        for found, expected in zip(slopes, (marginals[0], counts, marginals), strict=True):
            assert_allclose(found[s], expected, atol=1e-4)
        assert_array_equal(best[s, :length], paths[scores.argmax()])


@modes
@pytest.mark.parametrize("spread", [1, 30, 100])
def test_likelihood_gradient_marginals_and_best_path_match_enumeration(spread, parallel):
    for seed in range(10):
        matches_enumeration(random_chain(seed, spread), parallel)


def test_predicted_states_match_enumeration():
    """In the padding they go on from the last observation."""
    chain = random_chain(0, 1)
    chain.emissions[~chain.live] = 0.0
    found = jax.nn.softmax(chains.predicted(chain))  # one row of transitions sums to less than 1
    for s, t in itertools.product(range(3), range(5)):
        paths, scores = all_paths(chain, s, t + 1)
        mass = np.exp(scores - chain.emissions[s, t, paths[:, -1]])
        assert_allclose(found[s, t], np.bincount(paths[:, -1], mass) / mass.sum(), atol=1e-6)


def test_enumeration_catches_a_scaled_recursion_that_is_always_trusted(monkeypatch):
    right = chains._forward
    monkeypatch.setattr(chains, "_forward", lambda c: right(c)._replace(exact=jnp.array(True)))
    jax.clear_caches()
    with pytest.raises(AssertionError, match="Not equal"):
        for seed in range(10):
            matches_enumeration(random_chain(seed, 100), False)
    jax.clear_caches()


@modes
@pytest.mark.parametrize("underflow", [False, True])
def test_sampled_paths_match_enumeration(underflow, parallel):
    chain = random_chain(0, 1)
    if underflow:  # an outlier that only a state out of all reach explains
        chain.transitions[2, :, 0] -= 200
        chain.emissions[2, 1, 1:] -= 200
    keys = jax.random.split(KEY, 8000)
    drawn = np.asarray(jax.lax.map(lambda key: chains.sample(key, chain, parallel), keys))
    for s, length in enumerate(LENGTHS):
        paths, scores = all_paths(chain, s, length)
        probs, hits = np.exp(scores - logsumexp(scores)), drawn[:, s, None, :length] == paths
        assert not hits.all(2)[:, probs == 0].any()
        assert_mean(hits.all(2)[:, probs > 0.01], probs[probs > 0.01], 1 / len(keys))


def gaussian_case(length):
    rng, peer = np.random.default_rng(0), GaussianHMM(4, "diag")
    peer.startprob_, peer.transmat_ = np.full(4, 0.25), rng.dirichlet(np.full(4, 0.5), 4)
    peer.means_, peer.covars_ = np.arange(4.0)[:, None], np.ones((4, 1))
    y = rng.normal(1.5, 1.5, size=(length, 1))
    table, live = stats.norm(np.arange(4)).logpdf(y)[None], np.ones((1, length), bool)
    return peer, y, Chain(np.log(peer.startprob_), np.log(peer.transmat_), table, live)


@modes
def test_float64_matches_hmmlearn(x64, parallel):
    peer, y, chain = gaussian_case(1000)
    score, marginals = peer.score_samples(y)
    assert_allclose(chains.log_prob(chain, parallel), score, rtol=1e-12)
    assert_allclose(chains.smooth(chain, parallel).marginals[0], marginals, atol=1e-10)
    assert_array_equal(chains.best_path(chain, parallel)[0], peer.predict(y))


@pytest.mark.slow
@modes
def test_float32_stays_right_over_a_million_steps(parallel):
    peer, y, chain = gaussian_case(1_000_000)
    score, marginals = peer.score_samples(y)
    smoothed = chains.smooth(chain, parallel)
    assert abs(float(chains.log_prob(chain, parallel)[0]) - score) < 0.5  # 4 in the last place
    assert_allclose(smoothed.marginals[0], marginals, atol=1e-5)
    assert_allclose(smoothed.counts[0].sum(0), marginals[1:].sum(0), rtol=1e-5)
