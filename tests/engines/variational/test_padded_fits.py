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
