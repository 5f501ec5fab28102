"""The distribution of mathematics scores in each of 160 schools, from shared clusters."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def model(base, sector, school, y=None):
    gamma, a, b = (numpyro.sample(name, dist.Gamma(2.0, 0.5)) for name in ("gamma", "a", "b"))
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation=50)
    with numpyro.plate("sectors", 2):
        S = bnp.measure("S", bnp.DirichletProcess(a, G0))
    with numpyro.plate("schools", len(sector)):
        G = bnp.measure("G", bnp.DirichletProcess(b, S[sector]))
    with numpyro.plate("pupils", len(school)):
        numpyro.sample("y", bnp.Mixture(G[school]), obs=y)


def main(args):
    table = bnp.datasets.load("schools")
    school, y = pd.factorize(table["School"])[0], table["MathAch"].to_numpy()
    sector, names = pd.factorize(table.groupby(school)["Sector"].first())
    base = bnp.families.Normal.from_data(y)
    sizes = {"num_samples": 250, "max_seconds": args.seconds}  # a draw holds every school's weights
    fit = bnp.fit(jax.random.key(0), model, base, sector, school, y, **sizes)
    print(f"{fit}\n\n{fit.summary().round(3).to_string()}")

    grid, ranked = np.linspace(-5, 28, 150), table.groupby(school)["MathAch"].mean().argsort()
    figure, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
    for ax, j in zip(axes, ranked.iloc[[0, -1]], strict=False):
        bnp.plots.density(fit, row=np.argmax(school == j), grid=grid, ax=ax)
        title = f"a {names[sector[j]].lower()} school of {(school == j).sum()} pupils"
        ax.set(title=title, xlabel="score")
    both = np.arange(2)  # a school from each sector, of which nothing has been seen
    unseen = fit.sample_local(base, both, both)
    for ax, j in zip(axes[2:], both, strict=True):
        law = bnp.predictive(model, unseen, base, both, both[[j]])["y"]
        bnp.plots.curves(law, "pdf", grid, ax=ax)
        ax.set(title=f"a new {names[j].lower()} school", xlabel="score")
    axes[0].set_ylabel("density, with a 90% band")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="the most to spend")
    parser.add_argument("--output", default="schools.png")
    main(cli.parse(parser, seconds=1))
