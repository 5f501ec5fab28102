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
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.gathering import gather
from numpyro_bnp.posterior.playback import Playback

pytestmark = pytest.mark.reuse


@contextmanager
def nothing_is_traced_or_compiled():
    traces, batch_size = [], pieces._batch_size  # each trace of some work on draws calls it
    pieces._batch_size = lambda jaxpr: traces.append(1) or batch_size(jaxpr)
    try:
        with compilations() as compiled:
            yield
    finally:
        pieces._batch_size = batch_size
    assert not traces and not compiled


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


def as_draws(model, samples, *args):
    return Draws(Program(model, args), {name: x[None] for name, x in samples.items()})


def clustered(model, samples, *args):
    found = bnp.clusters(KEY, model, samples, *args)
    return found.draws, found.labels, found.weights, found.memberships(*args)


def scored(*given):
    return gather(as_draws(*given), KEY, log_likelihood=True).groups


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
}
QUICK, GRID = ("clusters", "densities"), np.linspace(-5, 5, 70)
CASES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ANSWERS]


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("name", CASES)
def test_other_data_and_priors_reuse_an_answer_and_padding_does_not_show(name):
    make, answer = ANSWERS[name]
    first, second = make(17), make(18 + list(ANSWERS).index(name))  # a size that is new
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
    with compilations() as compiled:
        found = staged.fixed(staged.code.result)
    assert not (is_plain and compiled)
    jax.tree.map(partial(assert_array_equal, strict=True), found, expected)
