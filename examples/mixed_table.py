"""Cluster a table of numbers and strings with gaps, say what the clusters are, and fill the gaps.

The table is that of the Palmer penguins, with their species left out.
"""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def main(args):
    frame = bnp.datasets.load("penguins")
    table = bnp.as_table(frame, types={"species": "ignore", "year": "category"})
    base = bnp.families.Columns.from_data(table)

    def model(table):
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, base), truncation=30)
        with numpyro.plate("birds", len(table)):
            numpyro.sample("y", bnp.Mixture(G), obs=table)

    key = jax.random.key(0)
    print(fit := bnp.fit(key, model, table, num_samples=250, max_seconds=args.seconds))
    found = fit.clusters()
    birds = [frame["species"], frame["sex"].fillna("unknown")]
    print(pd.crosstab(birds, found.labels, colnames=["cluster"]), end="\n\n")
    print(found.describe().xs("mean", level="estimate").T.round(2).to_string(), end="\n\n")
    print("The share of each column's variance that lies between clusters:")
    print(found.separation().round(2))

    completed = fit.impute()["y"]
    female = pd.concat([draw["sex"] == "female" for draw in completed], axis=1).mean(axis=1)
    unsexed = frame.assign(female=female.round(2))[frame["sex"].isna()]
    print("\nThe probability that each bird of unknown sex is female:")
    print(unsexed[["species", "bill_depth_mm", "body_mass_g", "female"]])

    figure, axes = plt.subplots(1, 2, figsize=(13, 4.5), layout="constrained")
    bnp.plots.profiles(found, ax=axes[0])
    bnp.plots.scatter(found, ["bill_length_mm", "bill_depth_mm"], ax=axes[1])
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend")
    parser.add_argument("--output", default="mixed_table.png")
    main(cli.parse(parser, seconds=1))
