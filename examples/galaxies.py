"""How many clusters do the galaxy velocities hold? A Dirichlet process mixture, by Gibbs."""

import argparse
from pathlib import Path

import arviz as az
import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import numpyro_bnp as bnp

BASE = bnp.families.Normal(loc=20.0, mean_precision=0.01, concentration=2.0, rate=1.0)


def model(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, BASE), truncation=30)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def plot_density(samples, y, path):
    figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    bnp.plots.density(model, samples, y, ax=ax).set_xlabel("velocity (1,000 km/s)")
    figure.savefig(path, dpi=110)
    print(f"\nSaved {path}")


def main(args):
    numpyro.set_host_device_count(2)
    y = np.loadtxt(Path(__file__).parent / "data/galaxies.csv", skiprows=1) / 1000
    kernel = NUTS(model) if args.nuts else bnp.AutoGibbs(model)
    mcmc = MCMC(
        kernel,
        num_warmup=min(args.sweeps, 1000),
        num_samples=args.sweeps,
        thinning=10,
        num_chains=2,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), y)

    data = bnp.to_arviz(mcmc, y)
    print(f"\n{az.summary(data).to_string()}\n\nPosterior of the number of clusters:")
    counts = data.posterior["G_num_clusters"].values
    for count, share in enumerate(np.bincount(counts.ravel()) / counts.size):
        if share >= 0.001:
            print(f"{count:4d}  {share:.3f}  {'#' * round(100 * share)}")
    plot_density(mcmc.get_samples(), y, args.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nuts", action="store_true", help="use NumPyro's NUTS instead")
    parser.add_argument("--sweeps", type=int, default=40_000, help="for each of two chains")
    parser.add_argument("--output", default="galaxies.png")
    main(cli.parse(parser, sweeps=500))
