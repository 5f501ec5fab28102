"""How many kinds of penguin do four measurements show? This is the example of the README."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp

BIRDS = bnp.datasets.load("penguins").dropna(subset="body_mass_g")
Y = BIRDS[["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]]
BASE = bnp.families.MultivariateNormal.from_data(Y)


def model(y):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, BASE))
    with numpyro.plate("birds", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def main(args):
    print(fit := bnp.fit(jax.random.key(0), model, Y, max_seconds=args.seconds))
    found = fit.clusters()
    print(pd.crosstab(BIRDS["species"], found.labels, colnames=["cluster"]))

    figure, axes = plt.subplots(1, 2, figsize=(10, 2.8), layout="constrained")
    bnp.plots.scatter(found, ["bill_length_mm", "flipper_length_mm"], ax=axes[0])
    bnp.plots.profiles(found, ax=axes[1]).get_legend().remove()
    figure.savefig(args.output, dpi=90)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="the most to spend")
    parser.add_argument("--output", default="penguins.png")
    main(cli.parse(parser, seconds=1))
