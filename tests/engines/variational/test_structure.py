"""``NaturalSVI`` finds clusters that its start lacks, and says what it may have missed."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, mixture_model, two_bumps, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational import verdict
from numpyro_bnp.engines.variational.search import Search
from numpyro_bnp.engines.variational.verdict import FinalLoss

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def births_alone(monkeypatch):
    """A fit that is continued on other rows would also try a fresh start."""
    monkeypatch.setattr(Search, "_or_fresh_start", lambda self, rng, state, age: state)


def sizes(fit):
    counts = np.sort(fit.counts["G"])[::-1]
    return counts[counts > 0.5]


def grown(model, lump, *args, steps=300):
    """A fit that begins with the single cluster of a fit to ``lump``."""
    engine = bnp.NaturalSVI(model, verbose=False)
    start = engine.run(KEY, steps, lump, *args[1:], progress_bar=False)
    assert len(sizes(start)) == 1
    return engine.run(KEY, steps, *args, progress_bar=False, init_state=start)


@slow
def test_atoms_with_no_closed_form_get_births():
    rng = np.random.default_rng(0)
    noise, truth = rng.standard_t(6, 600), np.arange(600) % 3
    model = mixture_model(dist.Normal(0, 30), 10, kernel=lambda a: dist.StudentT(6, a))
    fit = grown(model, noise + 15, noise + 15 * truth)
    assert_allclose(sizes(fit), [200] * 3, atol=2)
    assert_allclose(np.sort(fit.get_samples()["G_atoms"][:, :3].mean(0)), [0, 15, 30], atol=0.3)
    assert "births" in str(fit._layout)


@slow
def test_births_tell_regressions_with_no_closed_form_apart():
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(1000), rng.normal(size=1000)]
    lines = np.array([[2.0, 0.7], [2.0, -0.7]])

    def model(y, x):
        G = bnp.measure("G", bnp.DirichletProcess(0.5, dist.Normal(np.zeros(2), 2).to_event()), 6)
        kernel = lambda beta, x: dist.Poisson(jax.numpy.exp(x @ beta))  # noqa: E731
        numpyro.sample("y", bnp.Mixture(G, kernel, covariates=x), obs=y)

    y = rng.poisson(np.exp((x * lines[np.arange(1000) % 2]).sum(1)))
    fit = grown(model, rng.poisson(np.exp(2.0), 1000), y, x, steps=500)
    found = fit.get_samples()["G_atoms"][:, :2].mean(0)
    assert_allclose(sizes(fit), [500, 500], atol=40)
    assert_allclose(found[np.argsort(-found[:, 1])], lines, atol=0.08)


def with_a_rare_cluster(size, share, distance, dim=4):
    """Two large clusters, and a rare one at this distance from the first."""
    rng = np.random.default_rng(2)
    y = rng.standard_normal((size, dim), np.float32)
    y[1::2, 0] += 30
    plain = y.copy()
    y[: 2 * round(share * size) : 2, 1] += distance
    order = rng.permutation(size)
    return plain[order], y[order]


@slow
def test_a_rare_cluster_is_born_from_the_worst_fitted_rows():
    plain, y = with_a_rare_cluster(30_000, 0.001, 9)
    base = bnp.families.DiagonalNormal(np.zeros(4), 0.01, 2, 2)
    engine = bnp.NaturalSVI(mixture_model(base, 6, 1.0), verbose=False)
    start = engine.run(KEY, 50, plain, progress_bar=False)
    fit = engine.run(KEY, 50, y, progress_bar=False, init_state=start)
    assert len(sizes(start)) == 2
    assert_allclose(sizes(fit), [15_000, 14_970, 30], atol=1)


@slow
@pytest.mark.parametrize("batch_size", [None, 4096])
def test_a_thousandth_of_a_million_rows_is_found(batch_size):
    y = with_a_rare_cluster(1_000_000, 0.001, 8)[1]
    base = bnp.families.MultivariateNormal.from_data(y[:50_000])
    fit = vi(mixture_model(base, 10), y, batch_size=batch_size)
    assert_allclose(sizes(fit), [500_000, 499_000, 1000], rtol=0.2 if batch_size else 0.01)
    assert ("may be missed" in " ".join(str(fit).split())) == bool(batch_size)


class Nothing(bnp.protocols.Proposer):
    """Proposes the present state, with a head start that stands for an error of rounding."""

    name, calls = "nothing", 0

    def __call__(self, bench, rng, thorough):
        self.calls += 1
        yield bnp.protocols.Proposal(bench.summaries, cost=-0.01)


def test_a_proposal_that_changes_nothing_cannot_win_again_and_again():
    fit = vi(mixture_model(truncation=4, concentration=1.0), two_bumps(40), moves=[x := Nothing()])
    assert fit.converged and len(fit.losses) < 20 and x.calls < 20


# The verdict.


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_loss_is_level_only_without_a_trend(seed):
    noise = np.random.default_rng(seed).normal(0, 5, 400)
    assert verdict.has_levelled(list(noise + 300 * 0.9 ** np.arange(400)), 0.0)
    assert not verdict.has_levelled(list(noise - 0.1 * np.arange(400)), 0.0)
    assert not verdict.has_levelled([1.0] * 5, 0.0)


def test_restarts_agree_in_their_losses_their_numbers_of_clusters_and_their_sizes():
    def end(loss, *counts):
        return FinalLoss(loss, 0.0), {"G": np.array([counts], float)}

    ends = end(10.5, 39, 0, 61), end(10, 60, 40, 0), end(20, 60, 40, 0), end(10.1, 80, 20, 0)
    found = verdict.compare([*ends, end(10.2, 60, 39, 1)])
    assert [(x.loss, x.agrees) for x in found] == [
        (10, True), (10.1, False), (10.2, False), (10.5, True), (20, False)
    ]  # fmt: skip
    assert "3 of 5" in verdict.Verdict("steps", {}, found).describe(1)
