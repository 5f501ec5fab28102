"""Semi-Markov chains in blocks of time, against the recursions that go step by step."""

import jax
import numpy as np
import pytest
from helpers import KEY
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from numpyro_bnp.models.hmm.chains import for_each
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hsmm import scaled, segments
from numpyro_bnp.models.hsmm.segments import SemiChain
from numpyro_bnp.models.hsmm.tables import DurationTable
from numpyro_bnp.runtime import policy

STEPS, LIMIT, MEANS = 2500, 20, np.array([3.0, 18.0, 8.0, 5.0])


def semi_chain(hard):
    """Many segments of state 1 outlast the limit, and state 3 is all but out of reach."""
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.integers(1, 3, STEPS)) % 3
    path = np.repeat(states, 1 + rng.poisson(MEANS[states]))[: 3 * STEPS].reshape(3, STEPS, 1)
    emissions = stats.norm(2.0 * np.arange(4)).logpdf(rng.normal(2.0 * path))
    emissions[1, 300:360] = 0.0
    emissions[0, :-5, 0] = emissions[0, -5:, 1:] = -np.inf  # its last state is a hopeless guess
    emissions[:, 100::400, :3] -= 500 * hard
    transitions = np.log(rng.dirichlet(np.ones(4), 4)) - [0, 0, 0, 300]
    live = np.arange(STEPS) < np.array([[STEPS], [777], [0]])
    laws = stats.poisson(MEANS[:, None]).logpmf(np.arange(DurationTable.span(LIMIT)))
    chain = Chain(np.log(np.full(4, 0.25)), transitions, emissions, live)
    return jax.jit(lambda c, x: SemiChain.of(c, DurationTable.of(x, LIMIT)))(chain, laws)


def blocks_match_steps(semi):
    steps, (paths, totals) = semi.log_prob_steps(), semi.sample(KEY)
    with policy.impose(policy.ACCELERATOR):
        assert semi.block_length
        found_steps, (found_paths, found_totals) = semi.log_prob_steps(), semi.sample(KEY)
    assert_allclose(found_steps, steps, rtol=1e-5, atol=1e-5)
    assert_array_equal(found_paths, paths)
    assert_allclose(found_totals, totals, rtol=1e-5)


@pytest.mark.parametrize("hard", [False, True])
def test_densities_and_paths_are_the_same(hard):
    blocks_match_steps(semi_chain(hard))


@jax.jit
def verdicts(semi):
    def one(chain):
        filtered, exact = scaled.forward(chain, semi.table, 128)
        found = segments._trace_back(chain, semi.table, filtered, choose, 128)
        return exact & found[2]

    def choose(t, which, logits):
        return logits.argmax().astype(np.int32)

    return for_each(one, semi.chain)


def test_only_the_hard_case_is_done_again():
    assert verdicts(semi_chain(False)).all() and not verdicts(semi_chain(True))[:2].any()


@pytest.mark.slow
def test_gradients_are_the_same():
    semi = semi_chain(False)
    expected = semi.marginals()
    with policy.impose(policy.ACCELERATOR):
        assert_allclose(semi.marginals(), expected, atol=1e-5)


@pytest.mark.slow
def test_the_comparison_catches_a_filter_that_is_always_trusted(monkeypatch):
    right = scaled.forward
    monkeypatch.setattr(scaled, "forward", lambda *a, **k: (right(*a, **k)[0], np.array(True)))
    jax.clear_caches()
    with pytest.raises(AssertionError, match="Not equal"):
        blocks_match_steps(semi_chain(True))
    jax.clear_caches()
