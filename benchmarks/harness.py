"""Clocks, data and the command line that the benchmarks share."""

import argparse
import contextlib
import importlib.util
import os
import resource
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnp as bnp

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
# Compiling is shown apart, so it must not be skipped. Name a folder to time a second process.
os.environ.setdefault("NUMPYRO_BNP_CACHE", "off")


class Clock(contextlib.AbstractContextManager):
    """Wall seconds in ``total``, of which ``compiling`` went on tracing, lowering and compiling."""

    def __enter__(self):
        self.spans = []
        jax.monitoring.register_event_time_span_listener(self._note)
        self.start = time.time()
        return self

    def _note(self, event, start, end, **_):
        if "/compile/" in event:
            self.spans.append((start, end))

    def __exit__(self, *_):
        self.total = time.time() - self.start
        jax.monitoring.unregister_event_time_span_listener(self._note)
        self.compiling, reached = 0.0, 0.0
        for start, end in sorted(self.spans):  # they nest
            self.compiling += max(end - max(start, reached), 0)
            reached = max(reached, end)
        self.running = self.total - self.compiling


def median_seconds(fn, repeats=7):
    def once():
        start = time.perf_counter()
        jax.block_until_ready(fn())
        return time.perf_counter() - start

    return float(np.median([once() for _ in range(repeats)]))


def report(measure, ours, peer, theirs, more=False):
    """A row of the table, whose ratio is above 1 if we win. ``more`` says that more is better."""
    ratio = ours / theirs if more else theirs / ours
    row = f"| {measure} | {ours:.4g} | {peer} | {theirs:.4g} | {ratio:.3g} |"
    print(row, flush=True)
    with open(os.environ.get("BENCHMARK_TABLE", os.devnull), "a") as table:
        print(row, file=table)


def prior_trace(model, *args):
    return numpyro.handlers.trace(numpyro.handlers.seed(model, KEY)).get_trace(*args)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def installed(peer):
    found = importlib.util.find_spec(peer) is not None
    if not found:
        print(f"{peer} is not installed, so it is skipped")
    return found


def installed_in_r(peer):
    command = ["Rscript", "-e", f"library({peer})"]
    found = shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode
    if not found:
        print(f"R's {peer} is not installed, so it is skipped")
    return found


def gaussians(size, dim=10, spread=6.0, seed=0):
    """20 unit Gaussians, whose means have the standard deviation ``spread``."""
    rng = np.random.default_rng(seed)
    means = (spread * rng.normal(size=(20, dim))).astype(np.float32)
    labels = rng.integers(20, size=size, dtype=np.int8)
    y = rng.standard_normal((size, dim), np.float32)
    for start in range(0, size, 100_000):
        y[start : start + 100_000] += means[labels[start : start + 100_000]]
    return y, labels


def mixture_model(base, truncation=50, concentration=None):
    def model(y):
        alpha = concentration or numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, base), truncation)
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", bnp.Mixture(G), obs=y)

    return model


def gaussian_model(y):
    return mixture_model(bnp.families.MultivariateNormal.from_data(y[:200_000], width=0.4))


def sweep_seconds(model, y, count):
    """The seconds to compile, and the mean seconds of a sweep after warm-up."""
    kernel, y = bnp.AutoGibbs(model, verbose=False), jax.device_put(y)
    sweep = jax.jit(lambda state, y: kernel.sample(state, (y,), {}))
    with Clock() as first:
        state = jax.block_until_ready(sweep(kernel.init(KEY, 0, None, (y,), {}), y))
    with Clock() as rest:
        for _ in range(count):
            state = jax.block_until_ready(sweep(state, y))
    return first.compiling, rest.total / count


def sklearn_fit(y, **options):
    from sklearn.mixture import BayesianGaussianMixture

    with warnings.catch_warnings(action="ignore"), Clock() as clock:
        fit = BayesianGaussianMixture(n_components=50, random_state=0, **options).fit(
            y.astype(float)
        )
    return fit, clock.total


def sklearn_iteration(y):
    """The difference between fits of 6 and 2 iterations leaves out the start."""
    short, long = (sklearn_fit(y, max_iter=n, tol=0, init_params="k-means++")[1] for n in (2, 6))
    return (long - short) / 4


def main(*benchmarks, **options):
    """Run the benchmarks named on the command line, or all. Each gets a fresh process."""
    by_name = {fn.__name__: fn for fn in benchmarks}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_name)}")
    for name, text in options.items():
        parser.add_argument(f"--{name}", help=text)
    args = parser.parse_args()
    if len(args.names) == 1:
        print(f"\n{args.names[0]}, on {jax.devices()[0].device_kind}", flush=True)
        return by_name[args.names[0]](args)
    flags = [f"--{name}={value}" for name in options if (value := getattr(args, name))]
    for name in args.names or by_name:
        subprocess.run([sys.executable, sys.argv[0], name, *flags], check=True)
