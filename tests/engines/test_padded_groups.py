"""Groups, documents, sequences and people are padded, and nothing that a user sees can tell."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, assert_mean, franchise_prior, student_marginal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import numpyro_bnp as bnp
from numpyro_bnp.core import names
from numpyro_bnp.data import counts as corpora
from numpyro_bnp.engines.gibbs.chains import Chains
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.runtime import forms

slow, core = pytest.mark.slow, pytest.mark.core
pytestmark = [
    pytest.mark.reuse,
    pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning"),
]
WORDS = bnp.families.Categorical(np.full(40, 0.1))


def children(count, base=NORMAL, process=None, truncation=4):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation)
    with numpyro.plate("groups", count):
        return bnp.measure("G", process(G0) if process else bnp.DirichletProcess(2.0, G0))


def observe(G, group):
    with numpyro.plate("data", len(group)):
        numpyro.sample("y", bnp.Mixture(G[group]), obs=np.sin(np.arange(len(group))))


def named(count):
    observe(children(count), np.array([f"school {i * count**2}" for i in range(count)]))


def discounted(count):
    observe(
        children(count, process=lambda G0: bnp.PitmanYorProcess(1.0, 0.3, G0)), np.arange(count)
    )


def three_levels(count):
    sections = children(2)
    with numpyro.plate("classes", count):
        C = bnp.measure("C", bnp.DirichletProcess(1.0, sections[np.arange(count) % 2]))
    observe(C, np.arange(count))


def corpus(count):
    return np.random.default_rng(count).multinomial(54, np.full(40, 1 / 40), count)


def documents(count):
    G = children(count, WORDS)
    with numpyro.plate("groups", count):
        numpyro.sample("y", bnp.BagOfWords(G), obs=corpus(count))


def authors(count):
    G = children(3, WORDS)
    with numpyro.plate("documents", count):
        numpyro.sample("y", bnp.BagOfWords(G[np.arange(count) % 3]), obs=corpus(count))


def sequences(count):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 4)
    P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0))
    y = np.random.default_rng(0).normal(size=(count, 5))
    with numpyro.plate("sequences", count):
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=5), obs=y)


def people(count):
    base = bnp.families.Bernoulli(np.ones(3), np.ones(3))
    G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 4)
    y = np.random.default_rng(0).integers(3, size=(count, 3))
    with numpyro.plate("people", count):
        numpyro.sample("y", bnp.Genotype(G), obs=y)


def nested(count):
    Q = bnp.measure("Q", bnp.DirichletProcess(1.0, bnp.DirichletProcess(1.0, NORMAL)), (3, 2))
    numpyro.sample("y", bnp.NestedMixture(Q, np.arange(count)), obs=np.sin(np.arange(count)))


def problems(model, *args):
    """The problem as it is, and with all the padding that it allows."""
    exact = Problem.of(Program(model, args), copies=True)
    return exact, exact.padded(exact.structure.nodes)


def form(problem):
    leaves, tree = jax.tree.flatten(problem)
    return forms.digest(tree, [(np.shape(x), np.result_type(x).name) for x in leaves])


@pytest.mark.parametrize(
    "model, sizes",
    [(model, (21, 23)) for model in (named, discounted, three_levels, sequences, people, nested)]
    + [(documents, (180, 190)), (authors, (180, 190))],
)
def test_near_sizes_have_one_form(model, sizes):
    first, second = (form(problems(model, size)[1]) for size in sizes)
    assert first is not None and first == second


@pytest.mark.parametrize("model", [three_levels, documents, sequences, people, nested])
def test_padding_adds_nothing_to_the_likelihood(model):
    exact, padded = problems(model, 9)
    rng = np.random.default_rng(0)
    shapes = exact.structure.latents.items()
    values = {name: rng.uniform(0.2, 0.8, shape).astype(np.float32) for name, shape in shapes}

    @jax.jit
    def log_probs(values, extended):
        runs = exact.program.run(values), padded.program.run(extended)
        return [run.log_prob("y").sum() for run in runs], [run.records for run in runs]

    totals, (records, longer) = log_probs(values, padded.extended(values))
    assert_allclose(*totals, rtol=1e-5)
    assert records.keys() == longer.keys()
    for name, x in padded.cut(longer).items():
        assert_allclose(x, records[name], rtol=1e-5)


def recorded(G, group):
    numpyro.deterministic("mean_weights", G.weights.mean(0))
    observe(G, group)


def printed(G, group):
    jax.debug.print("{}", G.weights.sum())
    observe(G, group)


def with_a_child(G, group):
    bnp.measure("H", bnp.DirichletProcess(1.0, G[0]))
    observe(G, group)


def with_moving_rows(G, group):
    y = np.ones(len(group)) - numpyro.sample("shift", dist.Normal())
    with numpyro.plate("data", len(group)):
        numpyro.sample("y", bnp.Mixture(G[group]), obs=y)


@pytest.mark.parametrize("use", [recorded, printed, with_a_child, with_moving_rows])
def test_a_measure_that_something_else_reads_keeps_its_groups(use):
    padded = problems(lambda: use(children(9), np.arange(9)))[1]
    assert padded.structure.nodes["G"].shape == (9, 4)


def test_groups_with_their_own_concentrations_are_not_padded():
    def model():
        G = children(9, process=lambda G0: bnp.DirichletProcess(np.arange(1.0, 10), G0))
        observe(G, np.arange(9))

    assert problems(model)[1].structure.nodes["G"].shape == (9, 4)


@pytest.mark.parametrize("sign, rows", [(1, 64), (-1, 3)])
def test_computed_data_are_padded_only_if_they_are_possible(sign, rows):
    def model(counts):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Poisson(1.0, 1.0)), 4)
        with numpyro.plate("data", 3):
            numpyro.sample("y", bnp.Mixture(G), obs=jnp.multiply(counts, sign))

    assert problems(model, np.arange(3))[1].structure.num_rows == {"y": rows}


@slow
def test_draws_starts_and_checkpoints_have_the_true_groups():
    def chains(**options):
        found = Chains(bnp.AutoGibbs(named, verbose=False), Program(named, (9,)))
        given = {"G_raw_weights": np.random.default_rng(0).normal(size=(2, 9, 2, 4))}
        found.start(jax.random.split(KEY), given, lambda size: None, **options)
        return found

    first = chains()
    assert first.plan.structure.nodes["G"].shape == (10, 4)
    first.states, draws, _ = first.advance(3, 1)
    assert draws.sites["G_weights"].shape == (2, 3, 9, 4)
    expected = names.encode(sorted(f"school {81 * i}" for i in range(9)))
    assert_array_equal(draws.sites["G_group_names"][1, 2], expected)
    stored = first.arrays()
    assert stored["z:G_raw_weights"].shape == (2, 9, 2, 4)
    resumed = chains(stored=stored)
    jax.tree.map(assert_array_equal, first.advance(3, 1)[1], resumed.advance(3, 1)[1])


# Nine groups become ten. The first and the last have rows, as they lie next to the padding.
Y, GROUP = np.array([-1.5, -1.0, 0.3, 1.2, -1.2]), np.array([0, 0, 0, 8, 8])
TOKENS, SMOOTHING = np.array([0, 0, 1, 1, 2]), np.array([0.3, 0.6, 0.4])
ALPHAS, ALPHA_WEIGHTS = special.roots_genlaguerre(8, 1.0)  # quadrature for a Gamma(2, 1) prior


def learned(base):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    return children(9, base, lambda G0: bnp.DirichletProcess(alpha, G0), 3)


def tiny_hierarchy():
    G = learned(NORMAL)
    with numpyro.plate("data", 5):
        numpyro.sample("y", bnp.Mixture(G[GROUP]), obs=Y)


def tiny_corpus():
    G, counts = learned(bnp.families.Categorical(SMOOTHING)), np.zeros((9, 3), int)
    np.add.at(counts, (GROUP, TOKENS), 1)
    with numpyro.plate("groups", 9):
        numpyro.sample("y", bnp.BagOfWords(G), obs=counts)


def word_marginal(rows):
    counts = np.bincount(TOKENS[rows], minlength=3)
    return special.poch(SMOOTHING, counts).prod() / special.poch(SMOOTHING.sum(), len(rows))


def row_marginal(rows):
    return np.exp(student_marginal(Y[rows])) if len(rows) else 1.0


def exact_means(marginal):
    """The concentration, and whether there are 1, 2 or 3 clusters."""
    priors = [franchise_prior(3, 1.0, 0.0, [(alpha, GROUP)]) for alpha in ALPHAS]
    totals = np.zeros(4)
    for labels in map(np.array, itertools.product(range(3), repeat=5)):
        masses = ALPHA_WEIGHTS * np.exp([prior(labels) for prior in priors])
        masses *= np.prod([marginal(np.flatnonzero(labels == k)) for k in range(3)])
        totals[0] += masses @ ALPHAS
        totals[len(set(labels))] += masses.sum()
    return totals / totals[1:].sum()


def fit_matches_enumeration(model, marginal):
    assert problems(model)[1].structure.nodes["G"].shape == (10, 3)
    options = {"num_chains": 2, "num_samples": 10_000, "ess": 4000, "progress_bar": False}
    fit = bnp.fit(KEY, model, **options)
    clusters = np.ravel(fit._draws.num_clusters["G0"])[:, None] == [1, 2, 3]
    assert_mean(np.c_[fit.get_samples()["alpha"], clusters], exact_means(marginal))


@slow
@core
@pytest.mark.parametrize(
    "model, marginal", [(tiny_hierarchy, row_marginal), (tiny_corpus, word_marginal)]
)
def test_a_padded_fit_matches_enumeration(model, marginal):
    fit_matches_enumeration(model, marginal)


@slow
def test_enumeration_catches_a_padded_document_that_counts(monkeypatch):
    right = corpora.padded_counts

    def wrong(csr, num_documents, capacity):
        """The added document repeats the first."""
        return right(csr[np.arange(num_documents) % 9], num_documents, capacity)

    monkeypatch.setattr(corpora, "padded_counts", wrong)
    with pytest.raises(AssertionError, match="z scores"):
        fit_matches_enumeration(tiny_corpus, word_marginal)
