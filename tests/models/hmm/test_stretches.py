"""Stretches that are redrawn together get the states that they would get in turn."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import pytest
from helpers import KEY, NORMAL
from numpy.testing import assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.models.hmm.stretches import redraw_stretches
from numpyro_bnp.runtime import policy


def two_matrices(y):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.5, NORMAL), 5)
    with numpyro.plate("groups", 2):
        P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0, 1.5))
    chain = bnp.HiddenMarkov(P[np.array([0, 1, 0])], num_steps=50, lengths=[50, 31, 44])
    numpyro.sample("y", chain, obs=y)


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_together_they_get_the_same_states():
    rng = np.random.default_rng(0)
    clusters = moves._bind(two_matrices, (rng.normal(size=(3, 50)),), levels=["G0", "P"])
    # Some paths have fewer stretches than there are turns, and some have more.
    changes = rng.random((20, 150)) < np.linspace(0.05, 0.9, 20)[:, None]
    paths = jnp.asarray(np.cumsum(changes * rng.integers(5, size=(20, 150)), 1) % 5, jnp.int32)

    def redraw(key, labels):
        return redraw_stretches(key, clusters, clusters.terms["y"], labels, jnp.array(False))

    def run():
        return jax.jit(jax.vmap(redraw))(jax.random.split(KEY, len(paths)), paths)

    in_turn, _, changed = run()
    with policy.impose(replace(policy.CPU, row_by_row_pays=False)):
        assert_array_equal(run()[0], in_turn)
    assert changed.mean() > 10
