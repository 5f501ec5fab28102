"""Padded rows and steps, on the very steps that ``fit`` runs, leave the posterior as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_partitions,
    exact_partitions,
    mixture_model,
    stick_prior,
    student_marginal,
)
from models.hmm import test_sequence_inference as sequences
from models.hsmm import test_hsmm as hsmm
from models.mixture import test_hierarchies as hierarchies
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_bnp as bnp
from numpyro_bnp.engines.gibbs.chains import Chains
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.runner import Runner, Stretch
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.ops.padding import padded_size
from numpyro_bnp.runtime import forms

pytestmark = [
    pytest.mark.reuse,
    pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning"),
]
Y = hierarchies.Y


def padded_labels(model, y, sweeps):
    chains = Chains(bnp.AutoGibbs(model, verbose=False), Program(model, (y,)))
    steps = chains.steps._replace(draw=lambda state, info, problem: state.labels["y"])
    keys = jax.random.split(KEY, 1)
    runner = Runner(steps, chains.problem, keys, {}, block_size=sweeps)
    crew = [x._replace(num_warmup=jnp.int32(100)) for x in runner.start(keys, {})[0]]
    labels = runner.advance(crew, Stretch(sweeps, skip=100))[1][0]
    assert labels[0].size > y.size
    return labels


def mixture():
    def model(y):
        G = bnp.measure("G", bnp.PitmanYorProcess(1.0, 0.3, NORMAL), 4)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(G), obs=y)

    exact = exact_partitions(5, 4, stick_prior(4, 1.0, 0.3), lambda b: student_marginal(Y[b]))[0]
    assert_partitions(padded_labels(model, Y, 30_000)[:, :5], exact)


def own_kernel():
    def log_marginal(block):
        return stats.multivariate_normal(np.zeros(len(block)), np.eye(len(block)) + 4).logpdf(
            Y[block]
        )

    model = mixture_model(dist.Normal(0.0, 2.0), 4, 1.0, lambda loc: dist.Normal(loc, 1.0))
    exact = exact_partitions(5, 4, stick_prior(4, 1.0), log_marginal)[0]
    assert_partitions(padded_labels(model, Y, 15_000)[:, :5], exact)


def hierarchy():
    labels = padded_labels(hierarchies.three_levels, Y, 30_000)
    assert_partitions(labels[:, :5], hierarchies.oracle(hierarchies.three_levels))


def sequence():
    labels = padded_labels(sequences.small, sequences.Y, 15_000)
    assert_partitions(labels[..., :4][:, sequences.LIVE], sequences.oracle())


def segments():
    labels = padded_labels(hsmm.model, hsmm.Y, 30_000)
    assert_partitions(labels[..., :4][:, hsmm.LIVE], hsmm.exact()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [*(pytest.param(x, marks=pytest.mark.core) for x in (mixture, sequence))]
    + [own_kernel, hierarchy, segments],
)
def test_padded_sweeps_match_enumeration(check):
    check()


def root(base=NORMAL):
    return bnp.measure("G", bnp.DirichletProcess(1.0, base), 4)


def transitions():
    return bnp.measure("P", bnp.MarkovTransitions(2.0, root(), 1.0))


def children():
    G = root()
    with numpyro.plate("groups", 3):
        return bnp.measure("H", bnp.DirichletProcess(1.0, G))


def semi_markov(y):
    P = transitions()
    durations = bnp.negative_binomial_durations("D", P, 3.0)
    return bnp.HiddenSemiMarkov(P, durations, num_steps=len(y), max_duration=6)


LIKELIHOODS = {
    "plain": lambda y: bnp.Mixture(root()),
    "gaps": lambda y: bnp.Mixture(root(), missing=y > 0.5),
    "weights": lambda y: bnp.Mixture(root(), weights=1 + (y > 0)),
    "censored": lambda y: bnp.Mixture(root(), bounds=(y, np.where(y > 0, np.inf, y))),
    "covariates": lambda y: bnp.Mixture(
        root(dist.Normal()), lambda slope, x: dist.Normal(slope * x), covariates=np.cos(y)
    ),
    "groups": lambda y: bnp.Mixture(children()[np.arange(len(y)) % 3]),
    "nested": lambda y: bnp.NestedMixture(
        root(bnp.DirichletProcess(1.0, NORMAL)), np.arange(len(y)) % 3
    ),
    "Markov": lambda y: bnp.HiddenMarkov(transitions(), num_steps=len(y)),
    "semi-Markov": semi_markov,
}


def bound(likelihood, size):
    def model(y):
        numpyro.sample("y", likelihood(y), obs=y)

    return Problem.of(Program(model, (np.random.default_rng(size).normal(size=size),)), copies=True)


def form_of(problem):
    return forms.digest(
        jax.tree.structure(problem), [np.shape(x) for x in jax.tree.leaves(problem)]
    )


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_padding_keeps_the_density_and_hides_the_number_of_rows(kind):
    exact, other = (bound(LIKELIHOODS[kind], size) for size in (9, 13))
    assert form_of(exact) != form_of(other)
    assert form_of(exact.padded()) == form_of(other.padded()) is not None

    @jax.jit
    def densities(*problems):
        values = exact.program.run(draw=lambda site: site["fn"].sample(KEY)).latents
        return [problem.program.run(values).log_prob("y").sum() for problem in problems]

    assert_allclose(*densities(exact, exact.padded()), rtol=1e-5)


def test_a_model_that_reads_its_number_of_rows_gets_the_true_one():
    def likelihood(y):
        return bnp.Mixture(bnp.measure("G", bnp.DirichletProcess(len(y) / 3, NORMAL), 4))

    assert (
        bound(likelihood, 9)
        .padded()
        .program.run(draw=lambda site: site["fn"].sample(KEY))
        .process("G")
        .concentration
        == 3
    )


def test_rows_that_a_latent_site_changes_keep_their_number():
    def model(y):
        shift = numpyro.sample("shift", dist.Normal())
        numpyro.sample("y", bnp.Mixture(root()), obs=y - shift)

    assert Problem.of(Program(model, (Y,))).padded().structure.num_rows == {"y": 5}


def test_the_sizes_are_few_and_waste_little():
    sizes = np.arange(1, 2**17)
    padded = np.array([padded_size(int(size), 64) for size in sizes])
    assert (padded >= sizes).all() and (padded < np.maximum(sizes + 64, sizes * 17 / 16)).all()
    assert len(set(padded)) <= 128
