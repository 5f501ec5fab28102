"""Cluster 160 schools by their whole distributions of scores, with a nested Dirichlet process."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def model(base, school, y):
    gamma, alpha, beta = (
        numpyro.sample(n, dist.Gamma(2.0, 1.0)) for n in ("gamma", "alpha", "beta")
    )
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation=40)
    Q = bnp.measure("Q", bnp.DirichletProcess(alpha, bnp.DirichletProcess(beta, G0)), truncation=50)
    numpyro.sample("y", bnp.NestedMixture(Q, school), obs=y)


def main(args):
    table = bnp.datasets.load("schools")
    school, y, key = (
        pd.factorize(table["School"])[0],
        table["MathAch"].to_numpy(),
        jax.random.key(0),
    )
    data = bnp.families.Normal.from_data(y), school, y
    fit = bnp.fit(key, model, *data, num_samples=250, max_seconds=args.seconds)
    print(fit)
    found = fit.clusters(site="y_groups")

    table["type"], table["catholic"] = found.labels[school], table["Sector"] == "Catholic"
    print(
        table.groupby("type")
        .agg(
            schools=("School", "nunique"),
            mean=("MathAch", "mean"),
            sd=("MathAch", "std"),
            catholic=("catholic", "mean"),
        )
        .round(2)
    )
    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    bnp.plots.similarity(found.draws, found.labels, ax=axes[0]).set_xlabel("schools, by type")
    for kind in np.flatnonzero(found.sizes >= 5):
        scores = y[table["type"] == kind]
        label = f"type {kind}: {found.sizes[kind]} schools"
        axes[1].ecdf(scores, label=label)
    axes[1].set(xlabel="score", ylabel="share of pupils below it")
    axes[1].legend(frameon=False)
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="the most to spend")
    parser.add_argument("--output", default="school_types.png")
    main(cli.parse(parser, seconds=1))
