"""Chains go on from their clusters under a raised truncation, whatever the model."""

from contextlib import closing

import jax
import numpy as np
import numpyro
import pytest
from helpers import KEY, NORMAL
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import numpyro_bnp as bnp
from numpyro_bnp.engines.gibbs.chains import Chains
from numpyro_bnp.engines.program import Program

pytestmark = pytest.mark.slow


def chains_of(model, truncation, sweeps, earlier=None):
    """The first state of one chain, and the chain after some sweeps."""
    chains = Chains(bnp.AutoGibbs(model, verbose=False), Program(model, (truncation,)))
    with closing(chains):
        chains.start(jax.random.split(KEY, 1), {}, lambda size: None, earlier=earlier)
        first = chains.states[0]
        chains.states = chains.advance(1, sweeps)[0]
    return first, chains


def test_a_topic_model_keeps_its_topics():
    rng, probs = np.random.default_rng(0), np.kron(np.eye(3), np.ones(10) / 10)
    counts = bnp.as_counts(rng.multinomial(40, rng.dirichlet(np.full(3, 0.3), 60) @ probs))

    def model(truncation):
        base = bnp.families.Categorical(np.full(30, 0.05))
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation)
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, G0))
            numpyro.sample("y", bnp.BagOfWords(G), obs=counts)

    earlier = chains_of(model, 4, 30)[1]
    first, later = chains_of(model, 8, 5, earlier)
    old, new = earlier.states[0].z, later.states[0].z
    assert_allclose(first.z["G0_probs"][:4], old["G0_probs"], atol=1e-6)
    assert_allclose(first.z["G0_weights"][:3], old["G0_weights"][:3], atol=1e-6)
    large = np.asarray(old["G0_probs"])[np.asarray(old["G0_weights"]) > 0.1]
    assert len(large) == 3 and (np.sqrt(large) @ np.sqrt(new["G0_probs"]).T).max(1).min() > 0.9


def test_a_spatial_process_keeps_its_clusters():
    rng, time = np.random.default_rng(0), np.arange(120) % 4
    y = rng.normal(8.0 * (time // 2 + 2 * rng.integers(2, size=120)) - 12, 0.3)
    masses, membership = bnp.regions.windows(np.arange(4.0), half_width=1.0)

    def model(truncation):
        process = bnp.SpatialNormalizedGammaProcess(0.3 * masses, membership, NORMAL)
        G = bnp.measure("G", process, truncation)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", bnp.Mixture(G[time]), obs=y)

    earlier = chains_of(model, 12, 100)[1]
    first, later = chains_of(model, 24, 2, earlier)
    assert_array_equal(first.labels["y"], earlier.states[0].labels["y"])
    old, new = (np.asarray(x.states[0].labels["y"])[:120] for x in (earlier, later))
    assert adjusted_rand_score(old, new) > 0.8
