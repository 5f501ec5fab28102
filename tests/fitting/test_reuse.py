"""A second fit costs only its sampling, and an edited model is never taken for the old one."""

import gc
import json
import os
import subprocess
import sys
import weakref
from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, ROOT, compilations, two_bumps

import numpyro_bnp as bnp

pytestmark = [
    pytest.mark.reuse,
    pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning"),
]


@contextmanager
def traces_of_the_sampler():
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("jaxpr_trace_duration") and fun_name in ("init", "advance"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def briefly(model, *args):
    kernel = bnp.AutoGibbs(model, split_merge=0, verbose=False)
    options = {"num_chains": 2, "num_samples": 60, "ess": 50, "max_sweeps": 100}
    return bnp.fit(KEY, model, *args, kernel=kernel, progress_bar=False, **options)


def one_atom(y, base, kernel=None):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 1)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G, kernel), obs=y)


def location_of(y):
    base = bnp.families.MultivariateNormal.from_data(y)
    return briefly(one_atom, y, base).get_samples()["G_loc"].mean()


def test_other_rows_and_another_base_are_neither_traced_nor_compiled():
    noise = np.random.default_rng(0).normal(size=(50, 2))
    assert location_of(noise[:41]) == pytest.approx(noise[:41].mean(), abs=0.1)
    with traces_of_the_sampler() as traced, compilations() as compiled:
        assert location_of(3 * noise + 70) == pytest.approx(3 * noise.mean() + 70, abs=0.3)
    assert traced == compiled == []


SETTINGS = {"shift": 3.0}


def test_an_edited_model_is_followed():
    """The atom is near the value at which the kernel's mean is 0, as the rows' is."""
    y = np.random.default_rng(0).normal(size=60)
    y -= y.mean()

    def atom(kernel):
        with traces_of_the_sampler() as traced:
            fit = briefly(one_atom, y, dist.Normal(0.0, 30.0), kernel)
        return round(float(fit.get_samples()["G_atoms"].mean())), bool(traced)

    def by_global(loc):
        return dist.Normal(loc + SETTINGS["shift"])

    assert atom(lambda loc: dist.Normal(loc + 3.0))[0] == -3
    assert atom(lambda loc: dist.Normal(loc + 5.0)) == (-5, False)
    for shift in 4.0, 6.0:
        assert atom(lambda loc, shift=shift: dist.Normal(loc + shift)) == (-shift, False)
        SETTINGS["shift"] = shift + 3
        assert atom(by_global) == (-shift - 3, False)
    assert atom(lambda loc: dist.Normal(loc - 3.0))[0] == 3


def test_an_edited_class_is_followed():
    class Fixed(dist.Normal):
        def log_prob(self, value):
            return dist.Normal(self.centre, 0.01).log_prob(value)

    def model():
        numpyro.sample("x", Fixed())

    for Fixed.centre in 1, 2:
        with traces_of_the_sampler() as traced:
            assert briefly(model).get_samples()["x"].mean() == pytest.approx(Fixed.centre, abs=0.1)
        assert traced


def test_nothing_keeps_the_data_of_a_fit_that_is_gone():
    y = two_bumps(100).reshape(50, 2)
    fit = briefly(one_atom, y, bnp.families.MultivariateNormal.from_data(y))
    kept = weakref.ref(fit._data.program.args[0])
    del fit
    gc.collect()
    assert kept() is None


SCRIPT = """
import json, sys, numpy as np
from fitting.test_reuse import compilations, location_of, traces_of_the_sampler
y = np.random.default_rng(0).normal(float(sys.argv[1]), size=(int(sys.argv[1]), 2))
with traces_of_the_sampler() as traced, compilations() as compiled:
    print(json.dumps([round(float(location_of(y))), len(traced), len(compiled)]))
"""


@pytest.mark.slow
@pytest.mark.core
def test_a_second_process_neither_traces_nor_compiles(tmp_path):
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "NUMPYRO_"))}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}

    def run(rows):
        command, own = [sys.executable, "-c", SCRIPT, str(rows)], {"PYTHONHASHSEED": str(rows)}
        return json.loads(subprocess.check_output(command, env=env | own))

    assert run(40)[:2] == [40, 2]
    assert run(50) == [50, 0, 0]


@pytest.mark.slow
def test_a_model_that_prints_does_so_in_every_fit(capsys):
    def model():
        numpyro.sample("x", dist.Normal())
        jax.debug.print("ran")

    for _ in range(2):
        briefly(model)
        jax.effects_barrier()
        assert "ran" in capsys.readouterr().out
