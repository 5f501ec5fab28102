"""What the package assumes of NumPyro, JAX and Optax."""

import ast
import os
import re
import subprocess
import sys
import tomllib

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, ROOT, mixture_model, trace, two_bumps, vi
from numpy.testing import assert_allclose
from packaging.requirements import Requirement

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.runtime import compat
from numpyro_bnp.runtime.compiled import jit

Y = two_bumps(40)
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


def test_private_names_of_dependencies_appear_in_one_module():
    sources = {p: ast.parse(p.read_text()) for p in (ROOT / "numpyro_bnp").rglob("*.py")}
    sources.pop(ROOT / "numpyro_bnp/runtime/compat.py")
    nodes = [(path, node) for path, tree in sources.items() for node in ast.walk(tree)]
    ours = {"_replace", "_asdict", "_fields", "_make"}  # a named tuple's, which are documented
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    for _, node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", getattr(node, "id", "")))
    ours -= {"_batch_shape", "_event_shape", "_mask"}
    # jax.extend.random is the documented way to define a generator.
    hidden = re.compile(r"jax\.(_src|core|extend(?!\.random))|numpyro\.ops|hmc_util|\._[a-zA-Z]")
    for path, node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("numpyro_bnp"):
            assert not any(hidden.search(f"{node.module}.{a.name}") for a in node.names), path
        elif isinstance(node, ast.Attribute):
            assert node.attr in ours or not re.match("_[a-z]", node.attr), (path, node.attr)
            assert not re.match(r"jax\.(_src|core|extend)", ast.unparse(node)), path


def test_the_bounds_leave_out_the_releases_that_we_refuse():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = {r.name: r.specifier for r in map(Requirement, listed)}
    for release in compat.FAULTY_JAXLIBS:
        assert release not in bounds["jax"] and release not in bounds["jaxlib"]
    assert str(bounds["optax"]) == f">={compat.OLDEST_OPTAX}"


def test_releases_that_do_not_work_say_what_to_upgrade(monkeypatch):
    good = {"numpyro": "0.21.0", "jax": "0.11.2", "optax": "0.2.9"}
    compat.require_compatible(good.get)
    for change, cure in ({"jax": "0.12.0.1"}, "numpyro>=0.22"), ({"optax": "0.2.0"}, "optax>="):
        with pytest.raises(ImportError, match=cure):
            compat.require_compatible((good | change).get)
    monkeypatch.setattr(compat, "JAXLIB", "0.10.2")
    with pytest.warns(RuntimeWarning, match="jaxlib 0.10.2 computes some sums wrongly"):
        trace(mixture_model(), Y)


def test_a_kept_program_follows_the_default_device():
    double, x = jit(lambda x: 2 * x + np.arange(3.0)), np.ones(3)
    assert double(x).devices() == {jax.devices()[0]}
    with jax.default_device(jax.devices()[1]):
        for fn in double, jit(lambda x: 2 * x + np.arange(3.0)):
            assert fn(x).devices() == {jax.devices()[1]}


def point_estimate():
    numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0), 1.0), obs=np.array([1.0, 3.0]))


OPTIMIZERS = {
    "lbfgs": lambda: optax.lbfgs(),
    "polyak": lambda: optax.polyak_sgd(f_min=1 + np.log(2 * np.pi), max_learning_rate=0.3),
    "plateau": lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
    "accumulated": lambda: optax.MultiSteps(optax.sgd(0.2), 2),
    "noisy": lambda: optax.noisy_sgd(0.1, 1e-6, 0.55, 0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_fits_saves_and_continues(name, tmp_path):
    engine = bnp.NaturalSVI(point_estimate, optimizer=OPTIMIZERS[name]())
    engine.run(KEY, 3).save(tmp_path / "fit")
    result = engine.run(KEY, 60, init_state=engine.load(tmp_path / "fit"))
    assert_allclose(result.params["mean"], 2.0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lbfgs", "accumulated"])
def test_an_optimisers_memory_follows_the_atoms(name):
    model = mixture_model(dist.Normal(0, 5), 4, 1.0, lambda atom: dist.Normal(atom, 0.5))
    optimizer = {"accumulated": optax.MultiSteps(optax.adam(0.1), 2), "lbfgs": optax.lbfgs()}[name]
    result = vi(model, Y, steps=100, optimizer=optimizer)
    assert_allclose(np.sort(result.counts["G"]), [0, 0, 20, 20], atol=0.5)


def test_an_interrupted_run_returns_the_fit_so_far(monkeypatch):
    step = Stepper.step

    def interrupted(self, state, batch, pace):
        if pace.number == 5:
            raise KeyboardInterrupt
        return step(self, state, batch, pace)

    whole = vi(point_estimate, steps=5)
    monkeypatch.setattr(Stepper, "step", interrupted)
    with pytest.warns(UserWarning, match="interrupted after 5 steps"):
        result = vi(point_estimate, steps=100, num_restarts=3)
    assert_allclose(result.losses, whole.losses)
    assert result.params["mean"] == whole.params["mean"]


def test_the_plan_is_printed_and_tqdm_can_be_turned_off():
    code = "from test_dependencies import *; bnp.NaturalSVI(point_estimate).run(KEY, 3)"
    code += "; from numpyro_bnp.fitting.progress import Bar; Bar(True).show('warming up', 0.5)"
    command, env = [sys.executable, "-c", code], os.environ | {"TQDM_DISABLE": "1"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True)
    assert "NaturalSVI plan" in done.stdout and "3/3" not in done.stderr and not done.returncode
    assert "warming up" not in done.stderr
