"""How many sweeps an effective draw takes with a CPU's moves, and with an accelerator's.

Both run on the CPU, so this counts sweeps and says nothing of a GPU's seconds. The effective sample
size is the least of those that agreement.py watches, from four chains.
"""

import argparse
import warnings
from pathlib import Path

import jax
from agreement import worst_of
from problems import PROBLEMS

import numpyro_bnp as bnp
from numpyro_bnp.runtime import policy

LARGE = "overlapping", "schools", "school_types", "well_log"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the tables that problems.py names")
    parser.add_argument("names", nargs="*", default=LARGE, help=", ".join(PROBLEMS))
    parser.add_argument("--policies", nargs="+", default=["CPU", "ACCELERATOR"])
    parser.add_argument("--sweeps", type=int, default=3000, help="of a chain, with its warm-up")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print("| Problem | Policy | Sweeps kept | R-hat | ESS | Sweeps for an effective draw |")
    for name in args.names:
        for chosen in args.policies:
            with policy.impose(getattr(policy, chosen)), warnings.catch_warnings(action="ignore"):
                key, model = jax.random.key(args.seed), PROBLEMS[name][0](args.folder)
                fit = bnp.fit(key, model, ess=4000, max_sweeps=args.sweeps, progress_bar=False)
            (r_hat, ess), sweeps = worst_of(fit), fit._progress.sweeps * fit._progress.num_chains
            cells = f"{sweeps} | {r_hat:.3f} | {ess:.0f} | {sweeps / ess:.0f}"
            print(f"| {name} | {chosen} | {cells} |", flush=True)
