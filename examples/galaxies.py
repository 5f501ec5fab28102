"""How many clusters do the galaxy velocities hold? A Dirichlet process mixture, by Gibbs."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnp as bnp

BASE = bnp.families.Normal(loc=20.0, mean_precision=0.01, concentration=2.0, rate=1.0)


def model(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, BASE))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def plot_density(fit, path):
    figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    bnp.plots.density(fit, ax=ax).set_xlabel("velocity (1,000 km/s)")
    figure.savefig(path, dpi=110)
    print(f"\nSaved {path}")


def main(args):
    y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    fit = bnp.fit(jax.random.key(0), model, y, ess=args.ess, max_seconds=args.seconds)
    print(f"\n{fit}\n\n{fit.summary().round(3).to_string()}")
    print("\nPosterior of the number of clusters:")
    counts = fit.to_arviz().posterior["G_num_clusters"].values
    for count, share in enumerate(np.bincount(counts.ravel()) / counts.size):
        if share >= 0.001:
            print(f"{count:4d}  {share:.3f}  {'#' * round(100 * share)}")
    plot_density(fit, args.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ess", type=int, default=400, help="the effective draws wanted")
    parser.add_argument("--seconds", type=float, default=600, help="the most to spend")
    parser.add_argument("--output", default="galaxies.png")
    main(cli.parse(parser, seconds=1))
