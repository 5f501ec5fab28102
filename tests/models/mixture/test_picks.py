"""The rows that a device picks for the trial splits of a variational fit."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, vi

import numpyro_bnp as bnp
from numpyro_bnp.models.mixture.variational import births, gradient_births
from numpyro_bnp.runtime import policy

rng = np.random.default_rng(0)
SLOTS = rng.permutation(np.repeat(np.int32([-1, 0, 2, 3]), [50, 3003, 37, 600]))
SURVEY = births.Unpicked(SLOTS, np.float32(rng.normal(size=len(SLOTS))))


@pytest.mark.parametrize("in_runs", [False, True])
def test_each_trial_gets_distinct_rows_of_its_cluster(in_runs):
    parents, rare = np.array([0, 1, 2, 3, 0]), np.arange(5) == 4
    sample = jax.jit(births._sample_on_device, static_argnums=(2, 5))
    picked = np.asarray(sample(KEY, SURVEY, 4, parents, rare & (not in_runs), in_runs))
    for parent, found in zip(parents, picked, strict=True):
        rows = found[found >= 0]
        assert len(set(rows)) == len(rows) == min((parent == SLOTS).sum(), 512)
        assert (SLOTS[rows] == parent).all()
    own = np.flatnonzero(SLOTS == 0)
    assert abs(np.searchsorted(own, picked[0]).mean() - 1500) < 500
    if in_runs:
        assert (np.diff(np.searchsorted(own, picked[0]).reshape(-1, 16)) == 1).all()
    else:
        assert (picked[4] == own[np.argsort(SURVEY.scores[own])[:512]]).all()


def test_the_occupied_clusters_share_the_rows_of_a_climb():
    occupied = np.array([True, False, True, False])
    rows, slots = np.asarray(jax.jit(gradient_births._pick_on_device)(KEY, SLOTS, occupied)).T
    assert np.bincount(slots + 1).tolist() == [2048 - 1024 - 37, 1024, 0, 37]
    assert (SLOTS[rows] == slots)[slots >= 0].all() and len(set(rows)) == 1024 + 37


@pytest.mark.slow
@pytest.mark.parametrize("conjugate", [True, False])
def test_a_search_on_an_accelerator_leaves_the_rows_there(conjugate, monkeypatch):
    y = np.float32(rng.normal(np.repeat([-8, 0, 8], 400)))
    base = bnp.families.Normal(0.0, 0.01, 2.0, 2.0) if conjugate else dist.Normal(0.0, 10.0)
    kernel = None if conjugate else lambda loc: dist.Normal(loc, 1.0)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 12)
        numpyro.sample("y", bnp.Mixture(G, kernel), obs=y)

    monkeypatch.setattr(births, "blocks_of", None)
    with policy.impose(policy.ACCELERATOR):
        samples = vi(model, y).sample_posterior(KEY, 50)
    assert (samples["G_weights"].mean(0) > 0.01).sum() == 3
