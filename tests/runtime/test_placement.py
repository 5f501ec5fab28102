"""Small work stays on the CPU of a machine that has an accelerator.

JAX is made to name an accelerator that is not there, so any program that is compiled for it fails.
"""

import jax
import numpy as np
import numpyro
import pytest
from helpers import KEY, mixture_model, two_bumps
from numpyro.infer import MCMC

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.work import USUAL_SWEEPS, work_of
from numpyro_bnp.runtime import placement, policy

Y, MODEL = two_bumps(40), mixture_model()


@pytest.fixture(autouse=True)
def cpu(monkeypatch):
    """The device that plays the CPU. The default one plays the accelerator."""
    device = jax.devices("cpu")[1]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(placement, "host", lambda: device)
    return device


def chosen(rows, steps=USUAL_SWEEPS, batch_size=None, model=MODEL):
    program = Program(model, (np.zeros(rows, np.float32),))
    return placement.choose(lambda: work_of(program, batch_size), steps)


def test_the_size_of_a_step_and_the_number_of_steps_choose(cpu):
    assert chosen(82).device == cpu and chosen(82).row_by_row_pays
    assert chosen(5_000_000) == policy.ACCELERATOR
    assert chosen(5_000_000, steps=1).device == cpu
    assert chosen(5_000_000, batch_size=256).device == cpu


def test_a_network_makes_few_rows_large():
    def model(y):
        numpyro.param("network", np.zeros(100_000, np.float32))
        MODEL(y)

    assert chosen(1000, model=model) == policy.ACCELERATOR


def test_a_default_device_an_outer_choice_or_the_lack_of_a_cpu_settles_it(monkeypatch):
    with jax.default_device(jax.devices()[0]):
        assert chosen(82) is None
    with policy.impose(policy.ACCELERATOR):
        assert chosen(82) is None
    monkeypatch.setattr(placement, "host", lambda: None)
    assert chosen(82) is None


def test_sharded_rows_are_not_moved():
    assert work_of(Program(MODEL, (bnp.shard(Y),))) == np.inf


def test_arrays_of_another_platform_are_brought_whole(cpu):
    tree = jax.device_put({"key": KEY, "y": Y.astype(np.float32), "weak": 2.0}, jax.devices()[0])
    with jax.default_device(cpu):
        assert all(placement.brought(tree)[name] is x for name, x in tree.items())
        moved = placement.brought(tree, "gpu")
    for name, x in moved.items():
        assert x.devices() == {cpu} and not x.committed
        assert (x.dtype, jax.typeof(x).weak_type) == (tree[name].dtype, name == "weak")
    assert moved["key"] == KEY and (moved["y"] == tree["y"]).all()


def test_a_small_fit_has_the_draws_of_a_machine_with_no_accelerator(capsys, monkeypatch):
    def fit():
        goals = {"num_samples": 100, "ess": 20, "r_hat": 1.5, "progress_bar": False}
        return bnp.fit(KEY, MODEL, Y, kernel=bnp.AutoGibbs(MODEL), **goals)

    found = fit()
    assert "the CPU (the problem is too small" in (plan := capsys.readouterr().out)
    assert "collapsed sweeps" in plan and ((found.clusters().labels == 0) == (Y < 0)).std() == 0
    monkeypatch.undo()
    for name, x in fit().get_samples().items():
        np.testing.assert_allclose(found.get_samples()[name], x, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("data", [Y, bnp.Stream([Y], len(Y))], ids=["array", "stream"])
def test_a_small_variational_fit_and_its_answers_stay_on_the_cpu(data, cpu, tmp_path):
    engine = bnp.NaturalSVI(MODEL, verbose=False)
    fit = engine.run(KEY, 20, data, progress_bar=False)
    assert "the CPU (the problem is too small" in str(engine.plan)
    assert fit.counts["G"].devices() == {cpu}
    fit.save(tmp_path / "fit.npz")
    assert len(engine.load(tmp_path / "fit.npz", data).clusters(Y, num_draws=20)) == 2


def test_numpyro_runs_small_chains_on_the_cpu(cpu):
    kernel = bnp.AutoGibbs(MODEL, verbose=False)
    mcmc = MCMC(kernel, num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.run(KEY, Y)
    assert "collapsed sweeps" in str(kernel.plan)
    assert mcmc.get_samples()["G_weights"].devices() == {cpu}
