"""The seconds from a new process to converged draws and to answers, beside stock NUTS."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import harness
import numpy as np
from harness import KEY, ROOT

import numpyro_bnp as bnp

IMPORTS = "import jax, numpy as np, numpyro, numpyro.distributions as dist\n"
MIXTURE = """
import numpyro_bnp as bnp

def model(y, base):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, base))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)
"""
GALAXIES = f"""{MIXTURE}
y = np.loadtxt("numpyro_bnp/datasets/galaxies.csv", skiprows=1) / 1000
assert bnp.fit(jax.random.key(0), model, y, bnp.families.Normal(20, 0.01, 2, 1)).converged
"""
TWENTY_FITS = f"""{MIXTURE}
rng = np.random.default_rng(0)
for seed in range(20):
    y = rng.normal(rng.choice([-5.0, 0.0, 6.0], rng.integers(170, 231)))
    fit = bnp.fit(jax.random.key(seed), model, y, bnp.families.Normal.from_data(y))
    assert fit.converged and len(fit.clusters())
"""
EIGHT_SCHOOLS = """
def model(y, error):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        effect = numpyro.sample("effect", dist.Normal(mean, scale))
        numpyro.sample("y", dist.Normal(effect, error), obs=y)

sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4, "chain_method": "sequential"}
mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **sizes)
data = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
mcmc.run(jax.random.key(0), *data)
jax.block_until_ready(mcmc.get_samples())
"""


def process_seconds(code, processes=1):
    """The seconds of each of some processes in turn, the first of which finds no programs."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": "", "NUMPYRO_BNP_CACHE": folder}
        options = {"cwd": ROOT, "env": environment, "check": True, "capture_output": True}
        run = partial(subprocess.run, [sys.executable, "-c", IMPORTS + code], **options)
        return [harness.median_seconds(run, 1) for _ in range(processes)]


def new_processes(_):
    rounds = [process_seconds(EIGHT_SCHOOLS) + process_seconds(GALAXIES, 2) for _ in range(3)]
    unit, first, second = np.median(rounds, 0)
    for work, seconds in {
        "The galaxies, first process": first,
        "The galaxies, second process": second,
        "20 fits and their clusters, first process": process_seconds(TWENTY_FITS)[0],
    }.items():
        harness.report(f"{work}, s", seconds, "NUTS on eight schools", unit)


def answers(_):
    y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    model = harness.mixture_model(bnp.families.Normal(20, 0.01, 2, 1))
    print(fit := bnp.fit(KEY, model, y, progress_bar=False))
    density = partial(bnp.plots.density, fit)
    for name, call in {"clusters": fit.clusters, "to_arviz": fit.to_arviz, "plot": density}.items():
        start = time.perf_counter()
        call()
        print(f"{name}: {time.perf_counter() - start:.1f} s, with its imports and compilation")


if __name__ == "__main__":
    harness.main(new_processes, answers)
