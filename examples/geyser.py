"""States of Old Faithful, from 299 eruptions in time order, and a forecast of the next."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from infinite_hmm import model

import numpyro_bnp as bnp


def main(args):
    table = bnp.datasets.load("geyser")
    y, key = table.to_numpy(), jax.random.key(0)
    base, y = bnp.families.DiagonalNormal.from_data(y), y[None]
    fit = bnp.fit(key, model, base, y, max_seconds=args.seconds)
    print(f"{fit}\n\n{fit.summary().round(3).to_string()}")

    path = fit.best_paths(num_draws=1)["y"][0, 0]  # of the first draw, and of the only sequence
    table["state"] = pd.factorize(np.asarray(path))[0]
    print("\nThe best path under one draw, by state, and its transitions:")
    moves = pd.crosstab(table.state, table.state[1:].reset_index(drop=True))
    print(table.groupby("state").mean().round(1).join(moves))
    future = fit.forecast(3)["y"][:, 0, :, 0]
    print("\nThe next three waits, with 90% intervals:")
    print(np.quantile(future, [0.05, 0.5, 0.95], 0).T.round())

    figure, axes = plt.subplots(1, 2, figsize=(11, 3.5), width_ratios=[1, 2], layout="constrained")
    colours = [f"C{state}" for state in table.state]
    axes[0].scatter(table.waiting, table.duration, c=colours, s=12)
    axes[0].set(xlabel="wait before (minutes)", ylabel="duration (minutes)")
    axes[1].plot(table.duration[:100], color="0.85", zorder=0)
    axes[1].scatter(range(100), table.duration[:100], c=colours[:100], s=16)
    axes[1].set(xlabel="eruption", title="coloured by state")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="the most to spend")
    parser.add_argument("--output", default="geyser.png")
    main(cli.parse(parser, seconds=1))
