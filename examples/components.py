"""How many groups of galaxies are there? A mixture of finite mixtures.

The priors are those of Miller and Harrison (2018), and the result is set beside their table.
"""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp

Y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
MIDDLE, SPAN = (Y.max() + Y.min()) / 2, np.ptp(Y)
PUBLISHED = pd.Series(
    [0.060, 0.134, 0.187, 0.194, 0.158, 0.110, 0.069, 0.040, 0.023, 0.012], range(3, 13)
)


def kernel(atom):
    return dist.Normal(atom["loc"], atom["precision"] ** -0.5)


def model(y):
    b = numpyro.sample("b", dist.Gamma(0.2, 10 / SPAN**2))
    base = {"loc": dist.Normal(MIDDLE, SPAN), "precision": dist.Gamma(2.0, b)}
    G = bnp.measure("G", bnp.MixtureOfFiniteMixtures(dist.DiscreteUniform(0, 29), 1.0, base))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G, kernel), obs=y)


def main(args):
    sampler = bnp.AutoGibbs(model, target_accept_prob=0.95, verbose=False)
    options = {"ess": 2500, "num_samples": 5000, "max_seconds": args.seconds, "kernel": sampler}
    print(fit := bnp.fit(jax.random.key(0), model, Y, **options))
    k = fit.get_samples()["G_num_components"]
    table = pd.DataFrame(
        {"here": pd.Series(k).value_counts(normalize=True), "published": PUBLISHED}
    )
    print(table.loc[:12].T.round(3).to_string())
    print(f"The largest difference is {(table.here - table.published).abs().max():.3f}.")

    figure, axes = plt.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
    bnp.plots.density(fit, ax=axes[0]).set(xlabel="velocity (1000 km/s)")
    table.loc[:15].plot.bar(ax=axes[1], rot=0, xlabel="components", ylabel="posterior probability")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend")
    parser.add_argument("--output", default="components.png")
    main(cli.parse(parser, seconds=1))
