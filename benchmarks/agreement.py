"""The seconds that ``bnp.fit`` needs, at its defaults, to make four chains agree.

A problem is solved if ArviZ finds an R-hat of at most 1.01 and a bulk ESS of at least 400 for every
scalar site, each number of clusters and the log likelihood. Each fit has a new process.
"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import arviz as az
import jax
import numpy as np
from harness import Clock
from problems import PROBLEMS

import numpyro_bnp as bnp
from numpyro_bnp.fitting.diagnosis import watched


def worst_of(fit):
    """ArviZ's greatest R-hat and least bulk ESS."""
    series = [np.asarray(x, float) for x in watched(fit._draws, fit._progress.scalars).values()]
    varying = [x for x in series if np.ptp(x)]
    return max(map(az.rhat, varying)), min(map(az.ess, varying))


def solve(name, folder, seed):
    build, limit = PROBLEMS[name]
    model = build(folder)
    with warnings.catch_warnings(action="ignore"), Clock() as clock:
        fit = bnp.fit(jax.random.key(seed), model, max_seconds=limit, progress_bar=False)
    seconds, progress = clock.total, fit._progress
    r_hat, ess = worst_of(fit)
    solved = "yes" if r_hat <= 1.01 and ess >= 400 else "no"
    timing = f"{seconds:.0f} ({progress.compile_seconds:.0f})"
    print(f"| {name} | {seed} | {timing} | {r_hat:.3f} | {ess:.0f} | {solved} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the tables that problems.py names")
    parser.add_argument("names", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if len(args.names) == len(args.seeds) == 1:
        solve(args.names[0], args.folder, args.seeds[0])
    else:
        print("| Problem | Seed | Seconds (to compile) | R-hat | ESS | Solved |", flush=True)
        for name in args.names:
            for seed in args.seeds:
                command = [sys.argv[0], args.folder, name, f"--seeds={seed}"]
                subprocess.run([sys.executable, *command], check=True)
