"""The recursions of hidden Markov chains, against sums over all paths and against hmmlearn."""

import itertools
from functools import partial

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
from numpyro_bnp.models.hmm.scans import Blocks

LENGTHS = np.array([5, 1, 3])
modes = pytest.mark.parametrize("parallel", [False, True], ids=["serial", "parallel"])
# In parallel, the blocks of three states are summarised, and those of five start from guesses.
ways = pytest.mark.parametrize("size, parallel", [(3, False), (3, True), (5, True)])


def random_chain(seed, spread, size=3):
    """At a large spread, most weights underflow."""
    rng = np.random.default_rng(seed)
    initial, transitions, emissions = (
        log_softmax(spread * rng.normal(size=(3, *shape, size)), -1)
        for shape in ((), (size,), (5,))
    )
    transitions[0, 1, 2] = -np.inf
    return Chain(initial, transitions, emissions, np.arange(5) < LENGTHS[:, None])


def all_paths(chain, s, length):
    paths = np.array(list(itertools.product(range(chain.initial.shape[1]), repeat=length)))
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
        probs, hot = np.exp(scores - prefixes[-1]), np.eye(chain.initial.shape[1])[paths]
        marginals = np.pad(np.einsum("p,ptk->tk", probs, hot), [(0, 5 - length), (0, 0)])
        counts = np.einsum("p,pti,ptj->ij", probs, hot[:, :-1], hot[:, 1:])
        for found, expected in zip(slopes, (marginals[0], counts, marginals), strict=True):
            assert_allclose(found[s], expected, atol=1e-4)
        assert_array_equal(best[s, :length], paths[scores.argmax()])


@ways
@pytest.mark.parametrize("spread", [1, 30, 100])
def test_likelihood_gradient_marginals_and_best_path_match_enumeration(spread, size, parallel):
    for seed in range(10):
        matches_enumeration(random_chain(seed, spread, size), parallel)


@modes
def test_predicted_states_match_enumeration(parallel):
    """In the padding they go on from the last observation."""
    chain = random_chain(0, 1)
    chain.emissions[~chain.live] = 0.0
    found = jax.nn.softmax(chains.predicted(chain, parallel))  # one row's sum is less than 1
    for s, t in itertools.product(range(3), range(5)):
        paths, scores = all_paths(chain, s, t + 1)
        mass = np.exp(scores - chain.emissions[s, t, paths[:, -1]])
        assert_allclose(found[s, t], np.bincount(paths[:, -1], mass) / mass.sum(), atol=1e-6)


def test_enumeration_catches_a_scaled_recursion_that_is_always_trusted(monkeypatch):
    right = chains._forward

    def trusted(chain, blocks):
        return right(chain, blocks)._replace(exact=jnp.array(True))

    monkeypatch.setattr(chains, "_forward", trusted)
    jax.clear_caches()
    with pytest.raises(AssertionError, match="Not equal"):
        for seed in range(10):
            matches_enumeration(random_chain(seed, 100), False)
    jax.clear_caches()


@ways
@pytest.mark.parametrize("underflow", [False, True])
def test_sampled_paths_match_enumeration(underflow, size, parallel):
    chain = random_chain(0, 1, size)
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


HARD_LENGTHS = np.array([3001, 1700, 0])


def hard_chain(case):
    """Three sequences of six states. The second has a long gap."""
    rng, (size, steps) = np.random.default_rng(0), (6, HARD_LENGTHS[0])
    states = rng.integers(size, size=3 * steps)[np.cumsum(rng.random(3 * steps) < 0.02)]
    emissions = stats.norm(np.arange(size)).logpdf(rng.normal(states)[:, None])
    emissions, initial = emissions.reshape(3, steps, size), np.full(size, -np.log(size))
    transitions = np.log(0.97 * np.eye(size) + 0.03 * rng.dirichlet(np.ones(size), size))
    if case == "outliers":  # only a state that is all but out of reach explains them
        transitions[:-1, -1] = -300.0
        emissions[:, 100::400, :-1] -= 500
    elif case == "endless memory":
        transitions, emissions = np.where(np.eye(size), 0.0, -40.0), 0.002 * emissions
    elif case == "a better state out of reach":
        transitions[:-1, -1], initial[-1], emissions[..., -1] = -np.inf, -np.inf, 100.0
    emissions[1, 300:900] = 0.0
    weights = (x.astype(np.float32) for x in (initial, transitions, emissions))
    return Chain(*weights, np.arange(steps) < HARD_LENGTHS[:, None])


def forward_backward(chain, s):
    """One sequence's log density, marginals and best score, in float64."""
    initial, transitions, emissions = (x.astype(float) for x in chain[:3])
    emissions = emissions[s, : HARD_LENGTHS[s]]
    past, future, best = [initial + emissions[0]], [np.zeros(6)], initial + emissions[0]
    for onward, back in zip(emissions[1:], emissions[:0:-1], strict=True):
        past.append(np.logaddexp.reduce(past[-1][:, None] + transitions) + onward)
        future.append(np.logaddexp.reduce(transitions + back + future[-1], 1))
        best = (best[:, None] + transitions).max(0) + onward
    total = logsumexp(past[-1])
    return total, np.exp(np.array(past) + future[::-1] - total), best.max()


def blocks_match_float64(case):
    chain = hard_chain(case)
    smoothed, best = jax.device_get((chains.smooth(chain, True), chains.best_path(chain, True)))
    assert not any(x[2].any() for x in smoothed)
    for s, length in enumerate(HARD_LENGTHS[:2]):
        (total, marginals, best_score), path = forward_backward(chain, s), best[s, :length]
        assert_allclose(smoothed.steps[s].sum(dtype=float), total, rtol=1e-6, atol=1e-3)
        assert_allclose(smoothed.marginals[s, :length], marginals, atol=1e-4)
        assert_allclose(smoothed.counts[s].sum(0), marginals[1:].sum(0), rtol=1e-4, atol=1e-3)
        parts = chain.emissions[s, np.arange(length), path], chain.transitions[path[:-1], path[1:]]
        score = chain.initial[path[0]] + sum(x.sum(dtype=float) for x in parts)
        assert_allclose(score, best_score, rtol=1e-7, atol=1e-3)


@pytest.mark.parametrize(
    "case", ["forgetful", "outliers", "endless memory", "a better state out of reach"]
)
def test_blocks_of_time_are_right_in_float32(case):
    blocks_match_float64(case)


def test_float64_catches_guesses_that_are_always_trusted(monkeypatch):
    monkeypatch.setattr(chains, "_AGREEMENT_ERRORS", np.inf)
    jax.clear_caches()
    with pytest.raises(AssertionError, match="Not equal"):
        blocks_match_float64("endless memory")
    jax.clear_caches()


def test_guesses_settle_unless_the_memory_is_endless():
    """A chain's verdict is its own, even in a batch."""
    batch = jax.tree.map(lambda *x: np.stack(x), *map(hard_chain, ["forgetful", "endless memory"]))
    forward = partial(chains.for_each, partial(chains._forward, blocks=Blocks(guessed=64)))
    assert_array_equal(jax.jit(jax.vmap(forward))(batch).exact, [[1, 1, 1], [0, 0, 1]])


def test_the_scaled_backward_pass_is_the_same_by_summaries():
    """It comes to them only if its guesses fail where those of the forward pass did not."""

    def marginals(chain, blocks):
        return chains._smooth(chain, chains._forward(chain, Blocks()), blocks).marginals

    chain = hard_chain("endless memory")
    chain = chain._replace(emissions=chain.emissions[1], live=chain.live[1])
    found = jax.jit(marginals, static_argnums=1)(chain, Blocks(64, 16))[: HARD_LENGTHS[1]]
    assert_allclose(found, forward_backward(hard_chain("endless memory"), 1)[1], atol=1e-4)


@pytest.mark.parametrize("cyclic", [False, True])
def test_blocks_of_time_walk_the_same_paths(cyclic):
    """Paths round a cycle never meet, so guesses give way to summaries."""
    transitions = hard_chain("forgetful").transitions
    if cyclic:
        transitions = np.where(np.roll(np.eye(6), 1, 1), 0.0, -np.inf).astype(np.float32)
    args = KEY, transitions, np.zeros(2, int), np.zeros((2, 6)), 2000
    assert_array_equal(chains.walk(*args, True), chains.walk(*args, False))


def gaussian_case(length, size):
    rng, peer = np.random.default_rng(0), GaussianHMM(size, "diag")
    peer.startprob_, peer.transmat_ = np.full(size, 1 / size), rng.dirichlet([0.5] * size, size)
    peer.means_, peer.covars_ = np.arange(float(size))[:, None], np.ones((size, 1))
    y = rng.normal(1.5, 1.5, size=(length, 1))
    table, live = stats.norm(np.arange(size)).logpdf(y)[None], np.ones((1, length), bool)
    return peer, y, Chain(np.log(peer.startprob_), np.log(peer.transmat_), table, live)


long_ways = pytest.mark.parametrize("size, parallel", [(4, False), (4, True), (5, True)])


@long_ways
def test_float64_matches_hmmlearn(x64, size, parallel):
    peer, y, chain = gaussian_case(1000, size)
    score, marginals = peer.score_samples(y)
    assert_allclose(chains.log_prob(chain, parallel), score, rtol=1e-12)
    assert_allclose(chains.smooth(chain, parallel).marginals[0], marginals, atol=1e-10)
    assert_array_equal(chains.best_path(chain, parallel)[0], peer.predict(y))


@pytest.mark.slow
@long_ways
def test_float32_stays_right_over_a_million_steps(size, parallel):
    peer, y, chain = gaussian_case(1_000_000, size)
    score, marginals = peer.score_samples(y)
    smoothed = chains.smooth(chain, parallel)
    assert abs(float(chains.log_prob(chain, parallel)[0]) - score) < 0.5  # 4 in the last place
    assert_allclose(smoothed.marginals[0], marginals, atol=1e-5)
    assert_allclose(smoothed.counts[0].sum(0), marginals[1:].sum(0), rtol=1e-5)
