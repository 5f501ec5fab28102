"""How long do lung cancer patients live, given their health? A mixture of log-normal regressions.

The nine who outlived the trial are censored on the right.
"""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import numpyro_bnp as bnp

PATIENTS = bnp.datasets.load("veteran")
SCORES = [30, 60, 80]


def design(score):
    return np.c_[np.ones(len(score)), (np.asarray(score) - 60) / 10]


def main(args):
    x, y, died = design(PATIENTS["karno"]), np.log(PATIENTS["time"]), PATIENTS["status"] == 1
    base = bnp.families.LinearRegression.from_data(y, x)

    def model(x, y=None, bounds=None):
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, base))
        with numpyro.plate("patients", len(x)):
            numpyro.sample("log_days", bnp.Mixture(G, covariates=x, bounds=bounds), obs=y)

    bounds = y, np.where(died, y, np.inf)
    key = jax.random.key(0)
    print(fit := bnp.fit(key, model, x, y, bounds, num_samples=250, max_seconds=args.seconds))
    law = fit.predictive(design(SCORES))["log_days"]
    for score, medians in zip(SCORES, np.exp(law.quantile(0.5)).T, strict=True):
        low, middle, high = np.quantile(medians, [0.05, 0.5, 0.95])
        print(f"At a score of {score}, half live {middle:.0f} days (90%: {low:.0f} to {high:.0f}).")

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    grid, labels = np.linspace(0, 7, 71), [f"score {score}" for score in SCORES]
    bnp.plots.curves(law, "survival", grid, labels=labels, ax=axes[0])
    for i, score in enumerate(SCORES):
        same = PATIENTS["karno"] == score
        kaplan_meier = stats.ecdf(stats.CensoredData.right_censored(y[same], ~died[same])).sf
        axes[0].step(grid, kaplan_meier.evaluate(grid), color=f"C{i}", linewidth=0.7)
    axes[0].set(xlabel="log days", title="With the Kaplan-Meier curve at each score")
    scores = np.linspace(10, 100, 19)
    by_score = fit.predictive(design(scores))["log_days"]
    bnp.plots.curves(by_score, "quantile", scores, probs=[0.1, 0.5, 0.9], ax=axes[1])
    axes[1].scatter(PATIENTS["karno"], y, 12, np.where(died, "k", "w"), edgecolors="k")
    axes[1].set(xlabel="Karnofsky score", ylabel="log days", title="Open circles are censored")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend")
    parser.add_argument("--output", default="survival.png")
    main(cli.parse(parser, seconds=1))
