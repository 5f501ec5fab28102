"""The seconds from a new process to converged draws and to answers, beside stock NUTS."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import harness
from harness import KEY, ROOT

import numpyro_bnp as bnp

IMPORTS = "import jax, numpy as np, numpyro, numpyro.distributions as dist\n"
GALAXIES = """
import numpyro_bnp as bnp

def model(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, bnp.families.Normal(20, 0.01, 2, 1)))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)

y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
assert bnp.fit(jax.random.key(0), model, y).converged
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


def process_seconds(code, cache=""):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache, "PYTHONHASHSEED": "0"}
    options = {"cwd": ROOT, "env": environment, "check": True, "capture_output": True}
    run = partial(subprocess.run, [sys.executable, "-c", IMPORTS + code], **options)
    return harness.median_seconds(run, 3)


def cold_start(_):
    ours, theirs = process_seconds(GALAXIES), process_seconds(EIGHT_SCHOOLS)
    harness.report("Galaxies, a new process to agreement, s", ours, "NUTS on eight schools", theirs)
    with tempfile.TemporaryDirectory() as folder:
        print(f"with JAX's cache on disk: {process_seconds(GALAXIES, folder):.1f} s")


def answers(_):
    y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    model = harness.mixture_model(bnp.families.Normal(20, 0.01, 2, 1))
    print(fit := bnp.fit(KEY, model, y, progress_bar=False))
    density = partial(bnp.plots.density, model, fit.get_samples(), y)
    for name, call in {"clusters": fit.clusters, "to_arviz": fit.to_arviz, "plot": density}.items():
        start = time.perf_counter()
        call()
        print(f"{name}: {time.perf_counter() - start:.1f} s, with its imports and compilation")


if __name__ == "__main__":
    harness.main(cold_start, answers)
