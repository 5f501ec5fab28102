"""Segment recordings of motion into autoregressive states, sticky against plain."""

import argparse

import cli
import jax
import numpy as np
import pandas as pd
from infinite_hmm import model
from numpyro.infer import MCMC
from scipy.optimize import linear_sum_assignment
from scipy.stats import contingency

import numpyro_bnp as bnp

MODELS = ["sticky", "plain"]


def simulate():
    """Three recordings that switch between four rotations."""
    rng, rows = np.random.default_rng(0), []
    turns = 0.95 * np.linalg.qr(rng.normal(size=(4, 3, 3)))[0]
    for sequence, stretches in enumerate((6, 4, 5)):
        y = np.zeros(3)
        for action in np.repeat(rng.integers(4, size=stretches), 60):
            y = turns[action] @ y + rng.normal(size=3)
            rows.append((sequence, action, *y))
    return pd.DataFrame(rows, columns=["seq_id", "action_name", "x", "y", "z"])


def hamming(paths, truth):
    """The share of steps that are wrong under the best one-to-one matching of labels."""
    table = contingency.crosstab(paths, truth).count
    return 1 - table[linear_sum_assignment(-table)].sum() / len(truth)


def main(args):
    table = pd.read_csv(args.csv) if args.csv else simulate()
    recordings = [part.select_dtypes(float).to_numpy() for _, part in table.groupby("seq_id")]
    truth = table.sort_values("seq_id", kind="stable").groupby("seq_id").tail(-1)["action_name"]
    lengths = np.array([len(r) - 1 for r in recordings])
    padded = np.array([np.pad(r, [(0, lengths.max() + 1 - len(r)), (0, 0)]) for r in recordings])
    x, y, live = padded[:, :-1], padded[:, 1:], np.arange(lengths.max()) < lengths[:, None]
    # A state's noise is on the scale of the changes from one step to the next.
    dim, steps = y.shape[-1], np.cov((y - x)[live].T)
    base = bnp.families.MultivariateRegression(np.zeros((dim, dim)), 0.5, dim + 2, steps / 2)

    for name in args.models:
        sticky = name == "sticky"
        options = {"sticky": sticky, "truncation": 64, "lengths": lengths, "covariates": x}
        kernel = bnp.AutoGibbs(model, split_merge=1, init_clusters=64, verbose=False)
        mcmc = MCMC(
            kernel,
            num_warmup=args.sweeps,
            num_samples=100,
            thinning=10,
            num_chains=args.chains,
            chain_method="sequential",
        )
        mcmc.run(jax.random.key(0), base, y, **options)
        samples = mcmc.get_samples(group_by_chain=True)
        paths = bnp.sample_assignments(jax.random.key(1), model, samples, base, y, **options)["y"]
        for chain in np.asarray(paths)[..., live]:
            error = np.mean([hamming(path, truth) for path in chain])
            states = np.mean([len(set(path)) for path in chain])
            changes = (np.diff(chain) != 0).sum(1).mean()
            print(f"{name}: Hamming error {error:.3f}, {states:.1f} states, {changes:.0f} changes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", help="columns seq_id and action_name, and channels of floats")
    parser.add_argument("--sweeps", type=int, default=300, help="of warm-up")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--chains", type=int, default=1)
    main(cli.parse(parser, sweeps=5, models=["sticky"]))
