"""Moves by themselves, each against the conditional law that it must keep.

Split-merge, regrouping, rephasing and the spatial moves are checked beside their oracles.
"""

import itertools

import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import pytest
from helpers import (
    NORMAL,
    assert_frequencies,
    assert_mean,
    log_prob_labels,
    speculating,
    stick_prior,
    trace,
)
from scipy import stats

import numpyro_bnp as bnp

pytestmark = [pytest.mark.slow, pytest.mark.core]
ORDERED = "pitman_yor", "two_groups"
LABELS, GROUP = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 1, 0, 1, 1, 0])
A, B = np.array([[2, 0.5, 1], [0.3, 1, 4]]), np.array([[1, 2, 0.5], [3, 1, 1]])


@pytest.mark.parametrize("kind", ORDERED)
def test_reordering(kind, last_only=False):
    """Pitman-Yor proposals mostly skip the acceptance test, and those of two groups never do."""

    def model():
        if kind == "pitman_yor":
            G = bnp.measure("G", bnp.PitmanYorProcess(1.0, 0.3, NORMAL), 4)
        else:
            G = bnp.measure("G", bnp.StickBreakingProcess(A, B, NORMAL), 4)[GROUP]
        numpyro.sample("y", bnp.Mixture(G), obs=np.zeros(6))

    def log_prior(z):
        if kind == "pitman_yor":
            return stick_prior(4, 1.0, 0.3)(z)
        counts = [np.bincount(z[GROUP == j], minlength=4) for j in (0, 1)]
        return sum(map(log_prob_labels, counts, A, B))

    orders = (np.array(places)[LABELS] for places in itertools.permutations(range(4), 3))
    exact = {tuple(z): np.exp(log_prior(z)) for z in orders}
    assert_frequencies(moves.reorder_chain(model, (), LABELS, 40_000, last_only), exact)


def test_swaps_with_the_last_atom():
    test_reordering("pitman_yor", last_only=True)


@pytest.mark.parametrize("stickiness", [None, 1.5])
def test_table_counts(stickiness):
    """Customer ``i`` of a cell opens a table with a chance that the earlier choices leave alone."""
    counts, shared = np.array([[5, 0, 2], [1, 4, 3], [2, 6, 1]]), 2.0 * np.array([0.5, 0.25, 0.25])

    def model():
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 3)
        if stickiness:
            P = bnp.measure("G", bnp.MarkovTransitions(2.0, G0, stickiness))
            numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=3), obs=np.zeros(3))
        else:
            with numpyro.plate("groups", 3):
                G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
                numpyro.sample("y", bnp.Mixture(G), obs=np.zeros(3))

    tables = moves.table_counts(model, (), "G", counts, 10_000).astype(int)
    for (j, k), n in np.ndenumerate(counts):
        own, probs = (stickiness or 0) * (j == k), [1.0]
        for p in shared[k] / (shared[k] + own + np.arange(n)):
            probs = np.convolve(probs, [1 - p, p])
        assert_frequencies(tables[:, j, k, None], {(t,): p for t, p in enumerate(probs)})
        if own:  # the last column counts the stays that are owed to stickiness
            owed = stats.betabinom(n, own, shared[k]).pmf(np.arange(n + 1))
            assert_frequencies(tables[:, j, -1:], {(t,): p for t, p in enumerate(owed)})


def test_imputation():
    y = np.array([[0.5, np.nan, -1], [np.nan, 2, np.nan], [np.nan] * 3, [1, 0, 3], [np.nan, 1, 1]])
    labels, gaps = np.array([0, 1, 1, 0, 1]), np.isnan(y)

    def model():
        base = bnp.families.MultivariateNormal(np.zeros(3), 0.5, 6, np.eye(3) + 2)
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 2)
        numpyro.sample("y", bnp.Mixture(G, missing=gaps), obs=y)

    sites = trace(model)
    values = {n: s["value"] for n, s in sites.items() if s["type"] == "sample" and n != "y"}
    locs, trils = (np.asarray(sites[n]["value"], float) for n in ("G_loc", "G_scale_tril"))
    rows = moves.imputations(model, (), values, labels, 20_000)
    assert (rows[:, ~gaps] == y[~gaps]).all()
    for i in np.flatnonzero(gaps.any(1) & ~gaps.all(1)):  # an empty row counts for nothing
        loc, cov, gap = locs[labels[i]], trils[labels[i]] @ trils[labels[i]].T, gaps[i]
        slopes = np.linalg.solve(cov[~gap][:, ~gap], cov[~gap][:, gap]).T
        errors = rows[:, i, gap] - loc[gap] - slopes @ (y[i] - loc)[~gap]
        assert_mean(errors, 0)
        assert_mean(errors[:, None] * errors[..., None], (cov[gap] - slopes @ cov[~gap])[:, gap])


def assert_law(x, law):
    levels = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
    assert_mean(law.cdf(x)[..., None] < levels, levels)


@pytest.mark.parametrize("shape", [0.3, 20.0])
@pytest.mark.parametrize("size", [None, 1, 100_000])
def test_the_slice_step(shape, size):
    """The log of a gamma variable, both wider and narrower than the bracket.

    With a size, the candidates are scored at once: two from each bracket, or one.
    """
    law = stats.loggamma(shape)
    old = law.rvs(100_000, np.random.default_rng(0))
    with speculating(size is not None):
        new = moves.slice_steps(lambda x: shape * x - jnp.exp(x), old, size)
    assert_law(new, law)
    assert np.mean(np.abs(new - old) > 0.1 * law.std()) > 0.7


def test_the_nuts_step():
    """Three atoms, of which the second is empty. The steps are long, so that the weights matter."""
    shapes = np.array([4.0, 1.0, 0.8])
    law = stats.loggamma(shapes)
    old = law.rvs((40_000, 3), np.random.default_rng(0)).astype(np.float32)
    new = moves.nuts_steps(lambda x: (jnp.exp(x) - shapes * x).sum(), old, [3, 0, 1], 0.9)
    assert_law(new, law)
    assert (new[:, 1] == old[:, 1]).all() and (new != old)[:, ::2].mean() > 0.7
