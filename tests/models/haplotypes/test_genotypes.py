"""Haplotype inference against enumeration."""

import itertools
from unittest import mock

import jax
import moves
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_mean, fit, franchise_prior, stick_prior, trace, vi
from numpyro.infer import NUTS
from scipy.special import betaln

import numpyro_bnp as bnp
from numpyro_bnp.models.haplotypes import alleles, pairs, rounds
from numpyro_bnp.models.haplotypes.answers.blocks import sample_blocks
from numpyro_bnp.models.haplotypes.answers.phasing import _join, _summarize
from numpyro_bnp.models.haplotypes.term import GenotypeTerm
from numpyro_bnp.runtime import policy

slow = pytest.mark.slow
PEOPLE = np.array([[1, 1, 0], [1, 1, np.nan], [2, 1, 1]])
POPULATION = np.array([0, 0, 1])
HAPLOTYPES = np.array(list(itertools.product([0, 1], repeat=3)))


def bits(markers):
    return dist.Bernoulli(0.3).expand([markers]).to_event(1)


def soft(markers):
    return bnp.families.Bernoulli(np.full(markers, 0.3), 0.4)


def model_of(base=bits, error_rate=0.0, size=3, population=None):
    def model(y, missing):
        G = bnp.measure("G0", bnp.DirichletProcess(1.5, base(y.shape[1])), size)
        if population is not None:
            with numpyro.plate("populations", 2):
                G = bnp.measure("G", bnp.DirichletProcess(2.0, G))[population]
        with numpyro.plate("people", len(y)):
            numpyro.sample("y", bnp.Genotype(G, error_rate=error_rate, missing=missing), obs=y)

    return model


def prob_of_reads(genotypes, first, second, error_rate):
    """At each marker, by summing over the four ways in which two alleles can be read."""
    p, q = abs(first - error_rate), abs(second - error_rate)
    table = [(1 - p) * (1 - q), p * (1 - q) + q * (1 - p), p * q]
    return np.select([genotypes == g for g in range(3)], table, 1.0)


def exact_moments(base, error_rate, log_prior, size, with_labels=False):
    """The means of products of one chromosome's alleles at two markers, by person. Given the
    labels the markers are independent, and each has 64 ways to give the alleles.

    ``with_labels`` adds the mean number of each person's chromosomes on each atom."""
    alleles = np.array(list(itertools.product([0, 1], repeat=6)))
    error_rate = np.reshape(error_rate, (-1, 1, 1))
    reads = prob_of_reads(PEOPLE.T[:, None], alleles[:, ::2], alleles[:, 1::2], error_rate).prod(2)
    total, moments, members = 0.0, np.zeros((6, 3, 3)), np.zeros((6, size))
    for labels in map(np.array, itertools.product(range(size), repeat=6)):
        member = labels[:, None] == np.arange(size)
        ones, zeros = alleles @ member, (1 - alleles) @ member
        prior = 0.3 * (zeros == 0) + 0.7 * (ones == 0)
        if base is soft:
            prior = np.exp(betaln(0.3 + ones, 0.4 + zeros) - betaln(0.3, 0.4))
        mass = reads * prior.prod(1)
        if weight := mass.sum(1).prod() * np.exp(log_prior(labels)):
            means = (mass @ alleles / mass.sum(1, keepdims=True)).T
            products = np.where(np.eye(3), means[:, None], means[:, None] * means[..., None])
            total, moments = total + weight, moments + weight * products
            members += weight * member
    moments = moments.reshape(3, 2, 3, 3).sum(1) / total
    return (moments, members.reshape(3, 2, size).sum(1) / total) if with_labels else moments


# With so few atoms, only shortlists of two leave any out. Three markers make two runs of two.
short = mock.patch.multiple(pairs, SHORTLIST=2, RUN=2)


@short
def check_posterior(base, error_rate, population=None, kernel=bnp.AutoGibbs, draws=20_000):
    size = 3 if np.any(error_rate) else 5  # exact reads need spare atoms to change their phase
    model, args = model_of(base, error_rate, size, population), (PEOPLE, np.isnan(PEOPLE))
    samples = fit(kernel(model), *args, warmup=300, draws=draws).get_samples()
    with pytest.warns(bnp.TruncationWarning):
        found = bnp.phase(KEY, model, samples, *args).draws
    prior = stick_prior(size, 1.5)
    if population is not None:
        prior = franchise_prior(size, 1.5, 0.0, [(2.0, np.repeat(population, 2))])
    expected = exact_moments(base, error_rate, prior, size)
    assert_mean(np.einsum("spcm,spcn->spmn", found, found), expected, 1 / draws)


@slow
@pytest.mark.parametrize(
    "base, error_rate, population",
    [
        pytest.param(bits, 0.05, None, marks=pytest.mark.core),
        (bits, 0.0, None),
        (bits, np.array([0.1, 0.0, 0.02]), POPULATION),
        (soft, 0.05, POPULATION),
    ],
)
def test_gibbs_has_the_posterior_on_three_markers(base, error_rate, population):
    check_posterior(base, error_rate, population)


@slow
@pytest.mark.core
@pytest.mark.parametrize("base, error_rate, size", [(soft, 0.05, 3), (bits, 0.0, 5)])
def test_rephasing_alone_has_its_conditional(base, error_rate, size):
    """Given the weights. In both cases the alleles that it draws are the true ones."""
    model, log_weights = model_of(base, error_rate, size), -np.log(2) * np.r_[1:size, size - 1]
    with short:
        labels, found = moves.rephase_chain(model, (PEOPLE, np.isnan(PEOPLE)), 20_000)
    expected, members = exact_moments(base, error_rate, lambda z: log_weights[z].sum(), size, True)
    assert_mean((labels[..., None] == np.arange(size)).sum(2), members)
    assert_mean(np.einsum("spcm,spcn->spmn", found, found), expected, 1 / len(found))


@slow
@pytest.mark.parametrize(
    "base, error_rate, size",
    [pytest.param(soft, 0.05, 3, marks=pytest.mark.core), (bits, 0.05, 3), (bits, 0.0, 5)],
)
def test_rephasing_in_rounds_has_the_same_conditional(base, error_rate, size):
    """In each of two rounds, two people move at once beside one who anchors atoms."""
    with policy.impose(policy.ACCELERATOR), mock.patch.object(rounds, "ROUNDS", 2):
        test_rephasing_alone_has_its_conditional(base, error_rate, size)


def test_a_person_with_no_data_contests_no_atom():
    """All three want the empty atom 1, and leave the anchored atom 0."""
    old, new, anchored = np.zeros((3, 2), int), np.ones((3, 2), int), np.array([True, False])
    for counted, moves_on in ([1, 0, 0], [1, 1, 1]), ([1, 1, 0], [0, 0, 1]):
        found = jax.jit(rounds.uncontested)(old, new, np.array(counted, bool), anchored, 0.0)
        assert found.tolist() == moves_on


@slow
def test_nuts_has_the_posterior_of_soft_haplotypes():
    check_posterior(soft, 0.05, kernel=NUTS, draws=6000)


@slow
def test_enumeration_catches_a_planted_bug(monkeypatch):
    right = pairs._in_turn
    monkeypatch.setattr(pairs, "_in_turn", lambda a, one, zero: right(a, one, one))
    with pytest.raises(AssertionError, match="z scores"):
        check_posterior(bits, 0.05)


def test_the_density_sums_over_pairs_and_the_draws_follow_it():
    weights, error_rate = np.random.default_rng(0).dirichlet(np.ones(8)), np.array([0.1, 0, 0.3])
    G = bnp.Measure("G", np.log(weights), HAPLOTYPES, (), None)
    genotypes = np.array(list(itertools.product(range(3), repeat=3)))
    pairs = prob_of_reads(genotypes[:, None, None], HAPLOTYPES[:, None], HAPLOTYPES, error_rate)
    expected, d = pairs.prod(-1) @ weights @ weights, bnp.Genotype(G, error_rate=error_rate)
    np.testing.assert_allclose(np.exp(d.log_prob(genotypes)), expected, rtol=1e-4)
    np.testing.assert_allclose(d.mean, expected @ genotypes, rtol=1e-5)
    assert_mean((np.asarray(d.sample(KEY, (20_000, 1))) == genotypes).all(-1), expected)
    gap = bnp.Genotype(G, error_rate=error_rate, missing=[[False, False, True]])
    np.testing.assert_allclose(np.exp(gap.log_prob([[0, 0, -9]])), expected[:3].sum(), rtol=1e-4)


def two_markers():
    y = np.array([[0, 2]] * 45 + [[1, 1]] * 5 + [[0, np.nan]] * 10)
    return y, np.isnan(y)


def check_two_markers(found):
    y, missing = two_markers()
    assert (found.genotype_probs[50:, 1, 2] > 0.9).all()
    assert (found.haplotypes[50:] == [0, 1]).all()
    assert ((found.draws.sum(2) == y) | missing).all()
    assert (found.haplotypes[45:50].sum(2) == 1).all() and (found.confidence[45:50] > 0.9).all()
    haplotypes, shares = found.frequencies()
    assert haplotypes[:2].tolist() == [[0, 1], [1, 0]]
    np.testing.assert_allclose(shares.mean(0)[:2], [115 / 120, 5 / 120], atol=0.01)


@slow
def test_gaps_are_imputed_and_every_pair_gives_back_its_genotype():
    model = model_of(size=20)
    samples = fit(bnp.AutoGibbs(model, split_merge=0), *two_markers(), draws=500).get_samples()
    check_two_markers(bnp.phase(KEY, model, samples, *two_markers()))


@slow
def test_natural_svi_phases_with_soft_haplotypes():
    model, (y, missing) = model_of(soft, size=10), two_markers()
    result = vi(model, y, missing=missing)
    assert (np.diff(result.losses) < 1e-3).all()
    check_two_markers(bnp.phase(KEY, model, result.sample_posterior(KEY, 500), y, missing))


@slow
def test_blocks_phase_a_long_mosaic():
    rng = np.random.default_rng(0)
    founders = rng.integers(2, size=(4, 60))
    sources = np.cumsum(rng.random((80, 2, 60)) < 0.005, -1) + rng.integers(4, size=(80, 2, 1))
    truth = founders[sources % 4, np.arange(60)]
    y = np.where(rng.random((80, 60)) < 0.05, np.nan, truth.sum(1))
    found = bnp.phase_blocks(KEY, model_of(error_rate=0.002, size=40), y)
    assert (found.genotypes == truth.sum(1)).mean() > 0.995
    for ours in found.haplotypes, found.draws[-1]:
        flips = [np.diff((a[0] != b[0])[b.sum(0) == 1]) for a, b in zip(ours, truth, strict=True)]
        assert np.concatenate(flips).mean() < 0.02


@slow
def test_a_short_block_has_the_posterior_of_its_own_markers():
    """It shares its program with a longer block, whose other markers it must not see."""
    y, base = np.c_[[2, 0, 0], np.nan_to_num(PEOPLE, nan=-1), [0, 2, 2]].astype(np.int8), bits
    with pytest.warns(bnp.TruncationWarning):
        blocks = sample_blocks(KEY, model_of(base, 0.05), y, [(1, 3), (0, 5)], 200, 20_000)
    found, expected = blocks[0][1], exact_moments(base, 0.05, stick_prior(3, 1.5), 3)
    assert_mean(np.einsum("spcm,spcn->spmn", found, found), expected, 1 / len(found))


def test_only_a_chain_that_nothing_disturbs_skips_the_table_of_all_pairs(monkeypatch):
    kernel, args = bnp.AutoGibbs(model_of(), split_merge=0), (PEOPLE, np.isnan(PEOPLE))
    state, tables = kernel.init(KEY, 10, None, args, {}), []

    def draw_pairs(*inputs, draw=alleles.draw_pairs):
        jax.debug.callback(lambda: tables.append(1))
        return draw(*inputs)

    def uses_the_table(state, sweep):
        tables.clear()
        state = jax.block_until_ready(sweep(state))
        jax.effects_barrier()
        return state, bool(tables)

    monkeypatch.setattr(alleles, "draw_pairs", draw_pairs)
    sweep = jax.jit(lambda state: kernel.sample(state, args, {}))
    state, at_first = uses_the_table(state, sweep)
    state, later = uses_the_table(state, sweep)
    state.z["G0_sticks"] += 1
    state, after_an_edit = uses_the_table(state, sweep)
    assert at_first and not later and after_an_edit and not uses_the_table(state, sweep)[1]
    # On other data it is used whatever the state, so no label of the last sweep is kept.
    monkeypatch.setattr(GenotypeTerm, "from_report", None)
    jax.eval_shape(lambda state: kernel.sample(state, (PEOPLE.copy(), args[1]), {}), state)


def test_blocks_that_are_right_in_any_order_join_to_the_truth():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=(30, 2, 40)).astype(np.int8)
    truth[..., ::5] = truth[:, :1, ::5] ^ np.array([[0], [1]])
    read = np.where((rng.random((30, 40)) < 0.2) & (np.arange(40) % 5 > 0), -1, truth.sum(1))
    swapped = [np.where(rng.random((3, 30, 1, 1)) < 0.5, truth, truth[:, ::-1]) for _ in range(8)]
    blocks = [(4 * i, x[..., 4 * i : 4 * i + 12]) for i, x in enumerate(swapped)]
    found = _summarize(read, blocks, _join(blocks))
    for ours in found.haplotypes, *found.draws:
        assert ((ours == truth).all((1, 2)) | (ours == truth[:, ::-1]).all((1, 2))).all()
    assert (found.confidence == 1).all()


@pytest.mark.parametrize("bad", [3, -1, 0.5, np.nan])
def test_other_genotypes_are_refused(bad):
    y, model = np.array([[0, 1], [2, bad]]), model_of()
    with pytest.raises(ValueError, match=r"Site 'y' must be 0, 1 or 2.*\(1, 1\).*missing="):
        bnp.AutoGibbs(model).init(KEY, 10, None, (y, None), {})
    with pytest.raises(ValueError, match="genotypes must be 0, 1 or 2"):
        bnp.phase_blocks(KEY, model, y, missing=np.zeros((2, 2), bool))


def test_what_cannot_be_done_names_its_cure():
    args = PEOPLE, np.isnan(PEOPLE)
    with pytest.raises(ValueError, match="binary atoms 'G0_atoms'.*families.Bernoulli"):
        bnp.NaturalSVI(model_of()).run(KEY, 1, *args)
    with pytest.raises(ValueError, match="index into measure 'G'.*from 0 to 1"):
        jax.eval_shape(lambda: trace(model_of(population=np.array([0, 1, 2])), *args) and 0)
    with pytest.raises(ValueError, match="error_rate must be in"):
        jax.eval_shape(lambda: trace(model_of(error_rate=0.7), *args) and 0)


@slow
@pytest.mark.filterwarnings("error::numpyro_bnp.TruncationWarning")
def test_blocks_with_over_fifty_haplotypes_raise_an_open_truncation():
    rng = np.random.default_rng(0)
    founders = rng.integers(2, size=(70, 24))
    truth = founders[np.r_[np.arange(70).repeat(4), rng.integers(70, size=200)].reshape(-1, 2)]
    found = bnp.phase_blocks(
        KEY, model_of(size=None, error_rate=0.002), truth.sum(1), block_sizes=24
    )
    assert (found.genotypes == truth.sum(1)).mean() > 0.999
    assert len(found.frequencies()[0]) >= 70


def test_atoms_that_are_probabilities_need_no_family():
    """A genotype has no kernel, so it gets no move that needs one."""

    def model(y):
        base = dist.Beta(1.0, 1.0).expand([3]).to_event(1)
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 4)
        with numpyro.plate("people", 3):
            numpyro.sample("y", bnp.Genotype(G, missing=np.isnan(y)), obs=y)

    kernel = bnp.AutoGibbs(model, verbose=False)
    state = kernel.init(KEY, 10, None, (PEOPLE,), {})
    new = jax.eval_shape(lambda state: kernel.sample(state, (PEOPLE,), {}), state)
    assert new.z["G_atoms"].shape == (4, 3)
