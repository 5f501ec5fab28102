"""Checks of the engines on an accelerator, and their sweeps against the same machine's CPU.

Most of the time goes on compiling, so the checks run side by side, and so do the preparations of
the timings. The timings themselves take turns. Whatever misses the deadline is stopped and named.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from threading import Timer

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the device

import harness
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import semi_markov
import sequences
import topic_models

import numpyro_bnp as bnp
from numpyro_bnp.core.table import CATEGORY, COUNT, Column, Table
from numpyro_bnp.runtime import policy

# The checks may take this share of the time. A timing has at least two sweeps and these seconds.
CHECKS_SHARE, TIMED_SECONDS = 0.4, 2.0

# Each case gives a model and its data, for a number of rows, documents or sequences.


def rows(size):
    y = harness.gaussians(size)[0]
    return harness.gaussian_model(y), y


def documents(size):
    """At 1,500 documents, a made-up corpus of 2 million tokens, like the NIPS papers."""
    rng = np.random.default_rng(0)
    mixes = rng.dirichlet(np.full(50, 0.1), size) @ rng.dirichlet(np.full(5000, 0.02), 50)
    return topic_models.model, bnp.as_counts(rng.multinomial(1300, mixes))


def markov_chains(size):
    y = sequences.simulate(1000 * size, 20)[0]
    return sequences.sticky_model(y, 20), y.reshape(size, 1000)


def semi_markov_chains(size):
    y = semi_markov.simulate(200 * size)[0].reshape(size, 200)
    return partial(semi_markov.model, bnp.negative_binomial_durations), y


def finite_mixture(size):
    y = harness.gaussians(size)[0]
    base = bnp.families.MultivariateNormal.from_data(y)

    def model(y):
        G = bnp.measure("G", bnp.MixtureOfFiniteMixtures(dist.Poisson(20.0), 1.0, base), 50)
        numpyro.sample("y", bnp.Mixture(G), obs=y)

    return model, y


def logit_sticks(size):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(size), rng.normal(size=(size, 3))]
    process = bnp.LogitStickBreakingProcess(
        dist.Normal(np.zeros(4), 5.0), bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    )

    def model(data):
        numpyro.sample("y", bnp.Mixture(bnp.measure("G", process, 12).at(data[0])), obs=data[1])

    return model, (x, rng.normal(4.0 * np.round(x[:, 1])))


def pitman_yor_children(size):
    y, group = harness.gaussians(size, dim=2)[0], np.arange(size) % max(size // 1000, 2)
    base = bnp.families.MultivariateNormal.from_data(y)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, base), 30)
        discount = numpyro.sample("discount", dist.Beta(2.0, 2.0))
        with numpyro.plate("groups", group.max() + 1):
            H = bnp.measure("H", bnp.PitmanYorProcess(1.0, discount, G))
        numpyro.sample("y", bnp.Mixture(H[group]), obs=y)

    return model, y


def table(size):
    """Four numbers with a tenth missing, a count and a category."""
    (y, labels), rng = harness.gaussians(size, dim=4), np.random.default_rng(0)
    cells = np.c_[np.where(rng.random(y.shape) < 0.1, np.nan, y), rng.poisson(labels), labels % 5]
    # as_table would need pandas.
    schema = *map(Column, range(4)), Column(4, COUNT), Column(5, CATEGORY, tuple(range(5)))
    found = Table(cells.astype(np.float32), schema)
    return harness.mixture_model(bnp.families.Columns.from_data(found), 30), found


CASES = {
    case.__name__: (case, size)
    for case, size in [
        (rows, 10_000_000),
        (documents, 1500),
        (markov_chains, 1000),
        (semi_markov_chains, 1000),
        (finite_mixture, 1_000_000),
        (logit_sticks, 100_000),
        (pitman_yor_children, 100_000),
        (table, 1_000_000),
    ]
}


def size_of(name, args):
    return max(round(CASES[name][1] * args.scale), 4)


def time_sweeps(name, args):
    """Prepare, print the seconds of compiling, wait for a line, and print those of a sweep."""
    model, y = CASES[name][0](size_of(name, args))
    kernel, y = bnp.AutoGibbs(model, verbose=False), jax.device_put(y)
    sweep = jax.jit(lambda state, y: kernel.sample(state, (y,), {}))
    with harness.Clock() as clock:
        state = kernel.init(harness.KEY, 0, None, (y,), {})
        for _ in range(2):  # the first keeps the starting labels
            state = jax.block_until_ready(sweep(state, y))
    print(clock.compiling, flush=True)
    input()
    start, count = time.perf_counter(), 0
    while count < 2 or time.perf_counter() - start < TIMED_SECONDS:
        state, count = jax.block_until_ready(sweep(state, y)), count + 1
    print((time.perf_counter() - start) / count, flush=True)
    assert all(np.isfinite(x).all() for n, x in state.z.items() if n.endswith("G_weights"))


def launch(command, deadline, **environment):
    """A process that is killed at the deadline."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [sys.executable, *command], cwd=harness.ROOT, env=os.environ | environment, **pipes
    )
    timer = Timer(deadline - time.time(), process.kill)
    timer.daemon = True
    timer.start()
    return process


def checks(args, deadline):
    """Run each test in its own process, and return the names of those that did not pass."""
    pytest, own = (
        ["-m", "pytest", "-q", "-p", "no:cacheprovider"],
        {"REHEARSE": "1" if args.rehearse else ""},
    )
    listing = launch([*pytest, "--collect-only", "tests/engines/test_on_a_device.py"], deadline)
    names = [line for line in listing.communicate()[0].splitlines() if "::" in line]

    def passes(name):
        start, process = time.time(), launch([*pytest, name], deadline, **own)
        output = process.communicate()[0]
        passed = process.returncode == 0 and "1 passed" in output
        outcome = "passed" if passed else "out of time" if time.time() > deadline else "FAILED"
        details = "" if passed else output
        print(
            f"{name.split('::')[1]}: {outcome} in {time.time() - start:.0f} s{details}", flush=True
        )
        return passed

    with ThreadPoolExecutor(args.jobs) as pool:
        missed = [name for name, ok in zip(names, pool.map(passes, names), strict=True) if not ok]
    return missed if names else ["the listing of the checks"]


def timings(names, args, deadline):
    """Time some cases on both devices, and return the names of those that did not finish.

    The back end sets chunk sizes and moves, so each device gets a process of its own.
    """
    command = [Path(__file__).resolve(), f"--scale={args.scale}"]
    sides = (["--rehearse"] if args.rehearse else [], {}), ([], {"JAX_PLATFORMS": "cpu"})
    # A case that is not ready in time must leave the others their turns.
    ready = deadline - min(
        4 * TIMED_SECONDS * len(sides) * len(names), (deadline - time.time()) / 2
    )
    jobs = {
        name: [launch([*command, *more, f"--child={name}"], deadline, **env) for more, env in sides]
        for name in names
    }
    everyone, missed = [job for pair in jobs.values() for job in pair], []
    with ThreadPoolExecutor(len(everyone)) as pool:
        lines = {job: pool.submit(job.stdout.readline) for job in everyone}
        wait(lines.values(), max(ready - time.time(), 0))
        for job in (job for job, line in lines.items() if not line.done()):
            job.kill()
    for name, pair in jobs.items():
        seconds = [job.communicate("\n")[0].strip() for job in pair]
        measure = f"{name}, {size_of(name, args):,}"
        if any(job.returncode for job in pair):
            print(f"{measure} did not finish. Seconds a sweep on the device and the CPU: {seconds}")
            missed.append(name)
        else:
            measure += f": ms a sweep, after {float(lines[pair[0]].result()):.0f} s of compiling"
            ours, theirs = (1e3 * float(x) for x in seconds)
            harness.report(measure, ours, "this machine's CPU", theirs)
    return missed


def main(args):
    if args.child:
        with policy.impose(policy.ACCELERATOR if args.rehearse else policy.current()):
            return time_sweeps(args.child, args)
    if policy.platform() == "cpu" and not args.rehearse:
        sys.exit("JAX finds no accelerator. To try this script on a CPU, pass --rehearse.")
    if unknown := set(args.names) - {"checks", *CASES}:
        sys.exit(f"There is no case {sorted(unknown)}. Choose from checks, {', '.join(CASES)}.")
    start, names, missed = time.time(), args.names or ["checks", *CASES], []
    print(f"On {jax.devices()[0].device_kind}, with {os.cpu_count()} host cores", flush=True)
    cases, together = [name for name in names if name in CASES], max(args.jobs // 2, 1)
    if "checks" in names:
        missed += checks(args, start + args.seconds * (CHECKS_SHARE if cases else 1))
    print(f"\n| Measure | Ours | Peer | Its figure | Ratio |\n{'|---' * 5}|", flush=True)
    for first in range(0, len(cases), together):
        missed += timings(cases[first : first + together], args, start + args.seconds)
    print(f"\n{time.time() - start:.0f} s in all")
    sys.exit(f"Failed or unfinished: {missed}" if missed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of checks, {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=570, help="the deadline for everything")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes of the data")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    parser.add_argument("--rehearse", action="store_true", help="let the CPU play the accelerator")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    main(parser.parse_args())
