"""Padding changes nothing in a variational fit, and lets other data use the same programs."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, compilations, two_bumps, vi

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.variational.batches import Batch, Source
from numpyro_bnp.engines.variational.state import Layout
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.engines.variational.steps import Pace
from numpyro_bnp.fitting.variational_storage import state_with_groups

pytestmark = pytest.mark.reuse


def mixture(y, base):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, base), 8)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def hierarchy(y, base):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), 8)
    with numpyro.plate("groups", 3):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[np.arange(len(y)) % 3]), obs=y)


def regimes(y, base):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 8)
    P = bnp.measure("P", bnp.MarkovTransitions(2.0, G, stickiness=3.0))
    with numpyro.plate("sequences", 9):
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=len(y) // 9), obs=y.reshape(9, -1))


def data(size, seed=0):
    y = two_bumps(size, seed)
    return y, bnp.families.Normal.from_data(y)


def stepper_of(model, pads):
    source = Source(Program(model, data(45)), None, pads)
    return Stepper(source, Layout.make(source.structure, {}, True))


@pytest.mark.parametrize(
    "model", [mixture, *(pytest.param(x, marks=pytest.mark.slow) for x in (hierarchy, regimes))]
)
def test_padded_steps_equal_exact_ones(model, x64):
    def first_steps(stepper):
        batch = stepper.prepare(Batch())
        state, info = stepper.step(stepper.begin(KEY, batch), batch, Pace(KEY, surveying=True))
        return batch.held["y"].size, (state, info.loss, info.surveys["y"].entropy)

    exact, padded = stepper_of(model, False), stepper_of(model, True)
    (true_size, expected), (padded_size, found) = first_steps(exact), first_steps(padded)
    assert true_size == 45 < padded_size
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
    assert padded.source.size * padded.source.rows_per_unit == 45


def test_minibatches_take_no_padding_and_scale_by_the_true_rows():
    source, rng = stepper_of(mixture, True).source, np.random.default_rng(0)
    batches = [source.pick(rng, 10) for _ in range(50)]
    assert set(np.concatenate([x.numbers["y"] for x in batches])) == set(range(45))
    assert batches[0].scales == {"y": 4.5} and source.sample(rng).scales == {"y": 1.0}


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [
        (mixture, None),
        pytest.param(mixture, 20, marks=pytest.mark.slow),
        pytest.param(hierarchy, None, marks=pytest.mark.slow),
        pytest.param(regimes, None, marks=pytest.mark.slow),
    ],
)
def test_a_fit_to_other_data_traces_and_compiles_nothing(model, batch_size, tmp_path):
    def use(size, seed):
        fit = vi(model, *data(size, seed), steps=20, batch_size=batch_size)
        fit.save(tmp_path / "fit.npz")
        assert fit.sample_posterior(KEY, 10)
        np.testing.assert_allclose(np.asarray(fit.counts["G"]).sum(), size, rtol=1e-4)

    use(99, 0)
    with compilations("jaxpr_to_mlir_module") as names:
        use(117, 1)
    assert not names


def topics(count):
    counts = np.random.default_rng(count).multinomial(108, np.full(200, 1 / 200), count)
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    base = bnp.families.Categorical(np.full(200, 0.1))
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), 8)
    with numpyro.plate("documents", count):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
        numpyro.sample("y", bnp.BagOfWords(G), obs=counts)


def schools(count):
    y, base = data(2 * count)
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), 8)
    with numpyro.plate("groups", count):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[np.arange(len(y)) % count]), obs=y)


def nested_schools(count):
    y, base = data(2 * count)
    Q = bnp.measure("Q", bnp.DirichletProcess(1.0, bnp.DirichletProcess(1.0, base)), (3, 4))
    numpyro.sample("y", bnp.NestedMixture(Q, np.arange(len(y)) % count), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("model", [topics, schools, nested_schools])
def test_a_step_with_padded_groups_equals_the_exact_one(model, x64):
    sources = (Source(Program(model, (21,)), None, pads) for pads in (False, True))
    exact, padded = (Stepper(x, Layout.make(x.structure, {}, True)) for x in sources)
    assert padded.layout.structure != exact.layout.structure
    start = exact.begin(KEY, exact.prepare(Batch()))

    def step(stepper):
        state = state_with_groups(start, stepper.layout.structure)
        state, info = stepper.step(state, stepper.prepare(Batch()), Pace(KEY))
        return jax.tree.leaves((state_with_groups(state, exact.layout.structure), info.loss))

    for ours, theirs in zip(step(padded), step(exact), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("model", [topics, schools])
def test_a_fit_to_other_groups_shares_the_steps_and_shows_no_padding(model, tmp_path):
    vi(model, 21, steps=20).get_samples()
    with compilations("jaxpr_to_mlir_module") as names:
        fit = vi(model, 23, steps=20)
    assert not names
    fit.save(path := tmp_path / "fit.npz")
    engine = bnp.NaturalSVI(model, verbose=False)
    jax.tree.map(np.testing.assert_array_equal, engine.load(path, 23).params, fit.params)
    engine.run(KEY, 1, 23, init_state=fit, progress_bar=False)
    assert np.isfinite(jax.jit(lambda x: fit.elbo.loss(KEY, x, model, fit.guide, 23))(fit.params))
    if model is schools:
        assert fit.counts["G"].shape == fit.get_samples()["G_weights"].shape[1:] == (23, 8)
        with pytest.raises(ValueError, match=r"\(23, 8\) there and \(22, 8\) here"):
            engine.load(path, 22)
