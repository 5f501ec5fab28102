"""The nested Dirichlet process against enumeration."""

import itertools
from collections import defaultdict
from functools import cache

import jax
import jax.numpy as jnp
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_frequencies,
    assert_mean,
    assert_partitions,
    canonical,
    fit,
    franchise_prior,
    stick_prior,
    student_marginal,
    trace,
    vi,
)
from numpyro.infer import NUTS, Predictive
from scipy import special, stats

import numpyro_bnp as bnp
from numpyro_bnp.models.nested import regroup, term
from numpyro_bnp.runtime import policy

slow = pytest.mark.slow
Y, GROUP = np.array([-2.0, -1.2, 0.1, 1.5, 2.2]), np.array([0, 0, 1, 1, 2])


def model_of(shared, outer=3, inner=2, group=GROUP, base=NORMAL, kernel=None):
    def model(y=None):
        atoms = bnp.measure("G", bnp.DirichletProcess(2.0, base), inner) if shared else base
        process = bnp.DirichletProcess(1.0, bnp.DirichletProcess(1.5, atoms))
        Q = bnp.measure("Q", process, (outer, inner))
        numpyro.sample("y", bnp.NestedMixture(Q, group, kernel), obs=y)

    return model


@cache
def exact(shared):
    """The posteriors of the partitions of the groups and of the rows."""
    by_group, by_row = defaultdict(float), defaultdict(float)
    marginal = cache(lambda block: student_marginal(Y[list(block)]))
    for groups in map(np.array, itertools.product(range(3), repeat=3)):
        picks = groups[GROUP]
        for labels in map(np.array, itertools.product(range(2), repeat=5)):
            if shared:
                atoms, log_prob = labels, franchise_prior(2, 2.0, 0.0, [(1.5, picks)])(labels)
            else:
                atoms = 2 * picks + labels
                log_prob = sum(stick_prior(2, 1.5)(labels[picks == k]) for k in set(picks))
            log_prob += sum(marginal(tuple(np.flatnonzero(atoms == k))) for k in set(atoms))
            mass = np.exp(log_prob + stick_prior(3, 1.0)(groups))
            by_group[canonical(groups)] += mass
            by_row[canonical(atoms)] += mass
    return [{k: p / sum(by_row.values()) for k, p in t.items()} for t in (by_group, by_row)]


def check_labels(labels, shared):
    groups, rows = np.asarray(labels["y_groups"]), np.asarray(labels["y"])
    assert_partitions(groups, exact(shared)[0])
    assert_partitions(rows if shared else 2 * groups[:, GROUP] + rows, exact(shared)[1])


def check_gibbs(shared):
    kernel = bnp.AutoGibbs(model_of(shared), split_merge=1)
    mcmc = fit(kernel, Y, draws=20_000, extra_fields=["labels"])
    check_labels(mcmc.get_extra_fields()["labels"], shared)


@slow
@pytest.mark.parametrize("shared", [pytest.param(True, marks=pytest.mark.core), False])
def test_gibbs_has_the_posterior(shared):
    check_gibbs(shared)


@slow
def test_gibbs_has_the_posterior_when_only_some_groups_are_offered_a_move(monkeypatch):
    monkeypatch.setattr(regroup, "OFFERS", 2)
    check_gibbs(False)


@slow
def test_enumeration_catches_a_planted_bug(monkeypatch):
    monkeypatch.setattr(regroup, "log_split_ways", lambda a, b: 0 * a)
    with pytest.raises(AssertionError, match="z scores"):
        check_gibbs(True)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_a_fit_with_padded_groups_has_the_posterior(monkeypatch):
    monkeypatch.setattr(term, "padded_groups", lambda count: count + 2)

    def check():
        options = {"num_chains": 2, "num_samples": 5000, "ess": 2000, "progress_bar": False}
        found = bnp.fit(KEY, model_of(True), Y, **options)
        expected = np.zeros(3)
        for partition, mass in exact(True)[0].items():
            expected[max(partition)] += mass
        assert_mean(found._draws.num_clusters["Q"].reshape(-1, 1) == [1, 2, 3], expected)

    check()
    monkeypatch.setattr(term.NestedTerm, "is_real", jnp.ones(5, bool))  # padding that counts
    with pytest.raises(AssertionError, match="z scores"):
        check()


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("shared", [True, pytest.param(False, marks=pytest.mark.core)])
def test_nuts_has_the_posterior(shared):
    samples = fit(NUTS(model_of(shared)), Y, warmup=500, draws=10_000).get_samples()
    check_labels(bnp.sample_assignments(KEY, model_of(shared), samples, Y), shared)


@slow
@pytest.mark.core
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("in_turn", [True, False])
def test_regrouping_alone_has_its_conditional(shared, in_turn):
    """Given the rows' labels, the outer weights and any shared weights: sticks of one half."""
    labels, masses = np.array([0, 0, 1, 0, 1]), {}
    for groups in map(np.array, itertools.product(range(3), repeat=3)):
        log_prob = np.log([0.5, 0.25, 0.25])[groups].sum()
        for rows in (groups[GROUP] == k for k in set(groups)):
            z, y = labels[rows], Y[rows]
            if shared:
                ways = special.poch(1.5 / 2, np.bincount(z)).prod() / special.poch(1.5, len(z))
                log_prob += np.log(ways)
            else:
                log_prob += stick_prior(2, 1.5)(z) + sum(
                    student_marginal(y[z == k]) for k in set(z)
                )
        masses[tuple(groups)] = np.exp(log_prob)
    levels = ["G"] * shared + ["Q_inner"]
    with policy.impose(policy.CPU if in_turn else policy.ACCELERATOR):
        found = moves.regroup_chain(model_of(shared), (Y,), levels, labels, 20_000)
    assert_frequencies(found, masses)


@pytest.mark.parametrize("shared", [True, False])
def test_the_density_sums_over_both_labels(shared):
    sites = trace(model_of(shared), Y)
    values, pool = {n: site["value"] for n, site in sites.items()}, "G" if shared else "Q_inner"
    rows = stats.norm.pdf(Y[:, None, None], values[f"{pool}_loc"], values[f"{pool}_scale"])
    rows = (rows * values["Q_inner_weights"]).sum(-1)
    expected = np.log([rows[GROUP == j].prod(0) @ values["Q_weights"] for j in range(3)])
    np.testing.assert_allclose(sites["y"]["fn"].log_prob_pointwise(Y), expected, rtol=1e-4)
    np.testing.assert_allclose(sites["y"]["fn"].log_prob(Y), expected.sum(), rtol=1e-4)


@slow
def test_draws_share_an_atom_as_often_as_the_urns_say():
    model = model_of(False, 20, 30, base=dist.Normal(), kernel=dist.Delta)
    y = np.asarray(Predictive(model, num_samples=10_000, return_sites=["y"])(KEY)["y"])
    assert_mean(np.c_[y[:, 0] == y[:, 1], y[:, 0] == y[:, 2]], [1 / 2.5, 1 / 2 / 2.5])


def large_groups():
    """Twelve groups of 300 rows. Two of their three kinds differ in their weights alone."""
    rng, kinds = np.random.default_rng(0), np.arange(12) % 3
    shares = np.array([[0.7, 0.3, 0], [0.3, 0.7, 0], [0.3, 0.3, 0.4]])
    y = [rng.normal(rng.choice([-5.0, 0.0, 5.0], 300, p=shares[kind])) for kind in kinds]
    return np.concatenate(y), np.repeat(np.arange(12), 300), kinds


def assert_kinds(groups, kinds):
    """The first group splits 190 to 110 for an expected 210 to 90, and so may stand alone."""
    together = (groups[:, 1:, None] == groups[:, None, 1:]).mean(0)
    np.testing.assert_array_equal(together > 0.5, kinds[1:] == kinds[1:, None])


@slow
@pytest.mark.parametrize("shared", [True, False])
def test_large_groups_reach_one_posterior_from_either_end(shared):
    y, group, kinds = large_groups()
    together = []
    for start in 1, 12:
        kernel = bnp.AutoGibbs(model_of(shared, 12, 16, group), init_clusters=start)
        fields = fit(kernel, y, warmup=500, draws=2000, extra_fields=["labels"]).get_extra_fields()
        groups = np.asarray(fields["labels"]["y_groups"])
        together.append(groups[:, None] == groups[..., None])
        assert_kinds(groups, kinds)
    assert_mean(together[0], together[1].mean(0), 0.03)


@slow
@pytest.mark.parametrize("shared", [True, False])
def test_natural_svi_finds_the_kinds(shared):
    y, group, kinds = large_groups()
    model = model_of(shared, 10, 10, group)
    result = vi(model, y)
    assert result.counts["Q"][:3].sum() > 10.99
    groups = bnp.sample_assignments(KEY, model, result.sample_posterior(KEY, 5), y)["y_groups"]
    assert_kinds(np.asarray(groups), kinds)
    data = bnp.to_arviz(result, num_samples=20)
    assert dict(data.log_likelihood["y"].sizes) == {"chain": 1, "draw": 20, "y_group": 12}
    assert np.isin(data.posterior["Q_num_clusters"], [3, 4]).all()


@slow
@pytest.mark.parametrize("engine", ["gibbs", "svi"])
def test_atoms_that_are_not_conjugate(engine):
    y, group, kinds = large_groups()
    model = model_of(True, 10, 10, group, dist.Normal(0, 5), dist.Normal)
    if engine == "gibbs":
        samples = fit(bnp.AutoGibbs(model), y, warmup=300, draws=50).get_samples()
    else:
        samples = vi(model, y, steps=300).sample_posterior(KEY, 50)
    groups = np.asarray(bnp.sample_assignments(KEY, model, samples, y)["y_groups"])
    assert_kinds(groups, kinds)


def test_bad_groups_are_refused():
    def build(make):
        def model():
            make(bnp.measure("Q", bnp.DirichletProcess(1, bnp.DirichletProcess(1, NORMAL)), 3))

        jax.eval_shape(numpyro.handlers.seed(model, 0))

    with pytest.raises(
        ValueError, match=r"NestedMixture\(Q\): group.*0 to 1, but is 2.*num_groups"
    ):
        build(lambda Q: bnp.NestedMixture(Q, GROUP, num_groups=2))
    with pytest.raises(ValueError, match="group must be a whole number.*is -1"):
        build(lambda Q: bnp.NestedMixture(Q, [0, -1]))
    with pytest.raises(ValueError, match="one observation for each entry of group"):
        build(lambda Q: bnp.NestedMixture(Q, GROUP).log_prob(Y[:4]))
    with pytest.raises(ValueError, match="out of the plate"):
        build(lambda Q: bnp.NestedMixture(Q, GROUP).expand((5,)))
    with pytest.raises(ValueError, match=r"Use NestedMixture\(Q, group\)"):
        build(bnp.Mixture)
    with pytest.raises(
        ValueError, match="'y' has rows that cannot be taken in batches.*omit batch_size"
    ):
        bnp.NaturalSVI(model_of(True), 2).run(KEY, 1, Y)
