"""The answers for a second data set are neither traced nor compiled, and are as if they were."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, compilations, mixture_model, prior_draws, two_bumps
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.engines import pieces
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.runner import Steps, Stretch, iterate
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.models.topics.answers.perplexity import _halves
from numpyro_bnp.models.topics.answers.topics import topics_from
from numpyro_bnp.plots.densities import densities
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.gathering import gather
from numpyro_bnp.posterior.playback import Playback
from numpyro_bnp.posterior.prediction import _row_terms, predict
from numpyro_bnp.runtime import compat, compiled, policy

pytestmark = pytest.mark.reuse


@contextmanager
def nothing_is_traced_or_compiled():
    traces, batch_size = [], pieces._batch_size  # each trace of some work on draws calls it
    pieces._batch_size = lambda jaxpr: traces.append(1) or batch_size(jaxpr)
    try:
        with compilations() as programs:
            yield
    finally:
        pieces._batch_size = batch_size
    assert not traces and not programs


@contextmanager
def calling_the_model():
    """With no recording there is no padding, and a model of the user's is traced each time."""
    recording = vars(Playback)["recording"]
    Playback.recording = None
    try:
        yield
    finally:
        Playback.recording = recording


def rows(size):
    """A mixture with its own base, some rows missing, and its own number of draws."""
    y = two_bumps(size, seed=size)
    model = mixture_model(bnp.families.Normal.from_data(y, width=0.3), truncation=4)
    samples = jax.device_get(prior_draws(model, y, size=size - 8))
    return model, samples, y, None, None, np.arange(size) % 7 == 0


def grouped(size):
    """Rows with covariates and censored values, in the groups of a hierarchy."""
    y, x = two_bumps(size, seed=size), np.random.default_rng(size).normal(size=(size, 1))
    bounds = y, np.where(np.arange(size) % 5, y, np.inf)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal(y.mean(), y.std())), 4)
        with numpyro.plate("groups", 3):
            H = bnp.measure("H", bnp.DirichletProcess(5.0, G))
        options = {"kernel": lambda atom, x: dist.Normal(atom + x[0], 3.0), "covariates": x}
        with numpyro.plate("data", size):
            numpyro.sample(
                "y", bnp.Mixture(H[np.arange(size) % 3], bounds=bounds, **options), obs=y
            )

    return model, jax.device_get(prior_draws(model, y, size=size - 8)), y


def steps(size, lengths=None):
    y = two_bumps(size * np.size(lengths), seed=size).reshape(*np.shape(lengths), size)
    base = bnp.families.Normal.from_data(y.ravel(), width=0.3)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 3)
        P = bnp.measure("P", bnp.MarkovTransitions(3.0, G))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=size, lengths=lengths), obs=y)

    return model, jax.device_get(prior_draws(model, y, size=size - 8)), y


def sequences(size):
    return steps(size, lengths=np.array([size, 5, size - 3]))


def regression(size):
    """New rows that have covariates and no outcome, with weights that vary, and a param."""
    x = np.random.default_rng(size).normal(size=(size, 1))

    def model(y=None):
        process = bnp.LogitStickBreakingProcess(
            dist.Normal(np.zeros(2), 1.0), dist.Normal(0.0, 3.0)
        )
        G, slope = bnp.measure("G", process, 3), numpyro.param("slope", 2.0)
        law = bnp.Mixture(
            G.at(np.c_[np.ones(size), x]), lambda a, x: dist.Normal(a + slope * x[0]), covariates=x
        )
        with numpyro.plate("data", size):
            numpyro.sample("y", law, obs=y)

    return model, jax.device_get(prior_draws(model, size=size - 8))


def with_gaps(size):
    y = np.c_[two_bumps(size, seed=size), two_bumps(size)]
    missing = np.arange(2 * size).reshape(size, 2) % 5 == 0
    model = mixture_model(bnp.families.MultivariateNormal.from_data(y, width=0.3), truncation=3)
    return model, jax.device_get(prior_draws(model, y, size=size - 8)), y, None, None, missing


def documents(size):
    """Between 33 and 36 documents on two topics, whose own weights the draws leave out."""
    rng, size = np.random.default_rng(size), 33 + size % 4
    probs = np.kron(np.eye(2), np.ones(2) / 2)
    counts = bnp.as_counts(rng.multinomial(38, rng.dirichlet([3, 3], size) @ probs))

    def model(counts):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical(np.ones(4))), 3)
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
            numpyro.sample("y", bnp.BagOfWords(G), obs=counts)

    drawn = jax.device_get(prior_draws(model, counts, size=size - 8))
    return model, {name: x for name, x in drawn.items() if name.startswith("G0")}, counts


def subjects(size):
    """Random effects of six subjects, whose number of rows is always the same."""
    y, subject = two_bumps(18, seed=size), np.arange(18) % 6

    def model():
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal(y.mean(), y.std())), 3)
        with numpyro.plate("subjects", 6):
            b = numpyro.sample("b", bnp.Mixture(G, lambda atom: dist.Normal(atom, 0.7)))
        with numpyro.plate("data", 18):
            numpyro.sample("y", dist.Normal(b[subject], 3.0), obs=y)

    return model, jax.device_get(prior_draws(model, size=size - 8))


def as_draws(model, samples, *args):
    return Draws(Program(model, args), {name: x[None] for name, x in samples.items()})


def clustered(model, samples, *args):
    found = bnp.clusters(KEY, model, samples, *args)
    return found.draws, found.labels, found.weights, found.memberships(*args)


def scored(*given, **options):
    return gather(as_draws(*given), KEY, log_likelihood=True, **options).groups


def replicated(*given):
    return gather(as_draws(*given), KEY, posterior_predictive=True).groups


def predicted(model, samples, *args):
    program = Program(model, args)
    return predict(KEY, program, samples, ["y"], program)


def plotted(model, samples, *args, row=None):
    some = {name: x[:9] for name, x in samples.items()}  # fewer draws each simulate more rows
    return densities(as_draws(model, some, *args), None, row, None, None)[:3]


def counted(*given):
    return topics_from(as_draws(*given), "G0").shares, scored(*given)["posterior"]


ANSWERS = {
    "clusters": (rows, clustered),
    "densities": (rows, lambda *given: as_draws(*given).log_predictive_density("y")),
    "labels": (rows, lambda *given: bnp.sample_assignments(KEY, *given)),
    "impute": (rows, lambda *given: bnp.impute(KEY, *given)),
    "curves": (rows, lambda *given: bnp.predictive(*given)["y"].hazard(given[2].mean() + GRID)),
    "scores": (rows, scored),
    "truncation": (rows, lambda *given: bnp.check_truncation(*given)),
    "describe": (rows, lambda *given: bnp.clusters(KEY, *given).describe().to_numpy()),
    "groups": (grouped, clustered),
    "regimes": (steps, clustered),
    "marginals": (sequences, lambda *given: bnp.state_marginals(*given)),
    "paths": (steps, lambda *given: bnp.best_paths(*given)),
    "scores of steps": (steps, scored),
    "forecast": (steps, lambda model, samples, y: bnp.forecast(KEY, model, samples, 3, y)),
    "replicates": (grouped, replicated),
    "new rows": (regression, predicted),
    "blank cells": (with_gaps, predicted),
    "mean weights": (grouped, lambda *given: bnp.mean_weights(KEY, *given)),
    "tokens": (documents, counted),
    "subjects": (subjects, partial(scored, integrate_out="b")),
    "plot": (rows, plotted),
    "plot of a row": (grouped, partial(plotted, row=4)),
    "plot of a step": (steps, partial(plotted, row=4)),
}
QUICK, GRID = ("clusters", "densities", "new rows"), np.linspace(-5, 5, 70)
CASES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ANSWERS]


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("name", CASES)
def test_other_data_and_priors_reuse_an_answer_and_padding_does_not_show(name):
    make, answer = ANSWERS[name]
    first, second = make(17), make(18 + list(ANSWERS).index(name) % 14)  # a size that is new
    answer(*first)
    with nothing_is_traced_or_compiled():
        found = answer(*second)
    with calling_the_model():
        expected = answer(*second)

    def check(x, y):
        assert (np.shape(x), np.asarray(x).dtype) == (np.shape(y), np.asarray(y).dtype)
        assert_allclose(x, y, rtol=1e-4, atol=1e-6)

    jax.tree.map(check, found, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_paths_of_several_padded_sequences_have_their_law():
    """Their random numbers depend on the padded length, so only the law can be compared."""
    model, samples, y = sequences(19)
    first, size = {name: x[:1] for name, x in samples.items()}, 4000
    copies = {name: x.repeat(size, 0) for name, x in first.items()}
    paths = np.asarray(bnp.sample_assignments(KEY, model, copies, y)["y"])
    with calling_the_model():
        expected = bnp.state_marginals(model, first, y)["y"][0]
    four_errors = 4 * np.sqrt(0.25 / size)
    assert_allclose((paths[..., None] == np.arange(3)).mean(0), expected, atol=four_errors)


def test_other_groups_reuse_their_chains_and_get_the_weights_of_a_dirichlet_posterior():
    """The atoms are so far apart that each row's label is known."""
    atoms, size = np.array([-50.0, 0.0, 50.0]), 2000
    samples = {"G_sticks": np.zeros((size, 2)), "G_atoms": np.tile(atoms, (size, 1))}

    def model(y, group, count):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal(0.0, 50.0)), 3)
        with numpyro.plate("groups", count):
            H = bnp.measure("H", bnp.DirichletProcess(4.0, G))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(H[group], lambda atom: dist.Normal(atom)), obs=y)

    def drawn(count, rows):
        labels, group = np.random.default_rng(rows).integers(3, size=rows), np.arange(rows) % count
        own = np.zeros((count, 3))
        np.add.at(own, (group, labels), 1)
        found = bnp.sample_local(KEY, model, samples, atoms[labels], group, count, num_sweeps=4)
        return np.asarray(found["H_weights"]), own + 4 * np.asarray(found["G_weights"])[0]

    drawn(20, 50)
    with nothing_is_traced_or_compiled():
        weights, shapes = drawn(17, 41)
    errors = (weights.mean(0) - shapes / shapes.sum(1, keepdims=True)) / weights.std(0)
    assert weights.shape == (size, 17, 3) and abs(errors).max() * np.sqrt(size) < 4.5


@pytest.mark.slow
def test_other_documents_reuse_perplexity_and_their_padding_is_not_scored():
    """If all the topics are one law, no weights change a word's probability."""

    def inputs(size):
        model, samples, counts = documents(size)
        raw = np.zeros_like(samples["G0_raw_probs"]) + np.float32([1.0, -1.0, 0.5])
        return model, {"G0_sticks": samples["G0_sticks"], "G0_raw_probs": raw}, counts

    (model, samples, counts), first = inputs(18), inputs(17)
    bnp.perplexity(KEY, *first)
    with nothing_is_traced_or_compiled():
        found = bnp.perplexity(KEY, model, samples, counts)
    run = Program(model, (counts,)).run({n: x[0] for n, x in samples.items()}, draw=placeholder)
    words = _halves(KEY, Program(model, (counts,)))["y"][1].tocsr().sum(0)
    assert_allclose(np.log(found), -words @ np.log(run.records["G0_probs"][0]) / words.sum(), 1e-5)


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
def test_an_answer_keeps_nothing_of_its_model_or_its_data():
    model, samples, *args = rows(23)
    bnp.clusters(KEY, model, samples, *args)
    draws = as_draws(model, samples, *args).padded()
    draws.log_predictive_density("y")
    watched = [*map(weakref.ref, (model, args[0], draws._playback.recording.staged.code))]
    del model, samples, args, draws
    gc.collect()
    assert [x() for x in watched] == [None] * 3


def test_a_problem_that_was_traced_is_not_kept():
    def step(state, problem):
        return state + problem.program.run(draw=placeholder).log_prob("y").sum(), ()

    def advance(problem):
        steps = Steps(None, step, lambda state, *_: state)
        return iterate(steps, 0.0, problem, Stretch(1))[0]

    problem = Problem.of(Program(mixture_model(truncation=3), (two_bumps(5),)))
    compiled.jit(advance).eval_shape(problem)
    watched = weakref.ref(problem.arrays.staged.code)
    del problem
    gc.collect()
    assert watched() is None


def test_the_traces_of_many_sizes_are_let_go():
    watched = weakref.ref(jax.make_jaxpr(jnp.cumsum)(np.zeros(1234)).eqns[0].params["jaxpr"])
    for size in range(2100):  # JAX's other caches have limits, which this passes
        jax.eval_shape(jnp.negative, jax.ShapeDtypeStruct((size,), np.float32))
    compat.bound_traces(2000)
    gc.collect()
    assert watched() is None


def test_an_accelerator_joins_its_pieces_as_a_cpu_does(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    x = np.random.default_rng(0).normal(size=(11, 3)).astype(np.float32)
    for by in np.add, np.logaddexp:
        with policy.impose(policy.ACCELERATOR):
            found = pieces.reduce_in_pieces(by, lambda key, x: 2 * x, KEY, 11, x)
        assert_allclose(found, by.reduce(2 * x), rtol=1e-5)


def test_rows_in_two_plates_keep_their_shape_and_work_that_needs_numbers_gets_them():
    y, weights = two_bumps(12).reshape(3, 4), np.arange(12.0).reshape(3, 4)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(0.0, 0.1, 2.0, 1.0)), 3)
        with numpyro.plate("rows", 3, dim=-2), numpyro.plate("columns", 4):
            numpyro.sample("y", bnp.Mixture(G, weights=weights), obs=y)

    samples = prior_draws(model, y)
    expected = np.log(
        np.exp(np.float64(numpyro.infer.log_likelihood(model, samples, y)["y"])).mean(0)
    )
    draws = as_draws(model, samples, y).padded()
    assert_allclose(as_draws(model, samples, y).log_predictive_density("y"), expected, 1e-4, 1e-6)
    copies = draws.map(KEY, lambda key, run: np.int32(run.sampled_term("y").rows.size))
    assert (copies == weights.sum()).all()


@pytest.mark.parametrize("is_plain", [True, False])
def test_rows_are_laid_out_as_jax_would_and_plain_ones_with_no_compiling(is_plain):
    def lay_out():
        x = jnp.asarray(np.float32([[1.5, np.nan], [np.inf, -2.0], [0.0, 3.0]]))
        whole = jnp.isfinite(x).all(1).reshape(3, 1)
        filled = jnp.where(whole | ~(x < 0), (x - 1) / 4 + 2, 7)
        flags = ((x == x) & (x != 0)) if is_plain else x  # JAX converts infinity in its own way
        return jax.lax.reshape(filled, (6,), (1, 0)), flags.astype(int)

    staged, expected = Staged.of(lay_out), jax.jit(lay_out)()
    with compilations() as programs:
        found = staged.fixed(staged.code.result)
    assert not (is_plain and programs)
    jax.tree.map(partial(assert_array_equal, strict=True), found, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_folds_of_a_model_with_a_param_share_their_programs_and_use_what_was_learned():
    def model(x, y=None):
        slope = numpyro.param("slope", 0.0)
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal()), 2)
        law = bnp.Mixture(G, lambda atom, x: dist.Normal(atom + slope * x), covariates=x)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", law, obs=y)

    def fold(size):
        x = np.random.default_rng(size).normal(0.0, 100.0, 190)
        engine = bnp.NaturalSVI(model, moves=False, verbose=False)
        fit = engine.run(KEY, 20, x[size:], 3 * x[size:], progress_bar=False)
        drawn = np.concatenate([fit.predict(x[:size])["y"], fit.predict()["y"]], 1)
        slope = float(fit.get_samples()["slope"][0])
        error = drawn.std(0).mean() / np.sqrt(drawn.size) / x.std()
        assert abs(np.polyfit(x, drawn.mean(0), 1)[0] - slope) < 5 * error < slope / 10

    fold(37)
    with compilations("jaxpr_to_mlir_module") as traced:
        fold(38), fold(41)
    assert not traced


def test_a_prediction_of_few_rows_holds_little_of_their_padding():
    def model(dim):
        base = bnp.families.Bernoulli(np.ones(dim), 1.0)
        with numpyro.plate("rows", 1):
            numpyro.sample("y", bnp.Mixture(bnp.measure("G", bnp.DirichletProcess(1.0, base), 2)))

    for dim in 2, 784:
        program = Program(model, (dim,))
        playback = Playback(program, program)
        padded = playback.padded({"y": _row_terms(program, ["y"])["y"]}, with_laws=True)
        assert bool(padded._shapes) == (dim == 2)
        if dim == 2:
            found = padded.own_rows("y", np.zeros((5, 64, dim)), 1)
            assert found.shape == (5, 1, dim) and found.base.size == found.size
