"""How does a whole distribution change with a covariate? Straight lines, mixed by logit sticks.

The default data are head accelerations in a simulated motorcycle crash. With --folds, the fit is
also compared on held-out rows with the same mixture under weights that do not move.
"""

import argparse
from functools import partial

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, log_likelihood
from scipy.special import logsumexp

import numpyro_bnp as bnp


def model(base, x, y=None, missing=None, moving=True):
    features = x if moving else x[:, :1]
    coefficients = dist.Normal(np.zeros(features.shape[1]), 5.0)
    G = bnp.measure("G", bnp.LogitStickBreakingProcess(coefficients, base))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", bnp.Mixture(G.at(features), covariates=x, missing=missing), obs=y)


def cross_validate(base, x, y, folds, moving):
    """Each row's log density and CDF under a fit that left it out."""
    fitted = partial(model, base, moving=moving)
    sizes = {"num_warmup": 1000, "num_samples": 3000, "thinning": 6, "progress_bar": False}
    mcmc = MCMC(bnp.AutoGibbs(fitted, verbose=False), **sizes, jit_model_args=True)
    scores, levels = np.zeros((2, len(y)))
    for fold in range(folds):
        test = np.arange(len(y)) % folds == fold
        mcmc.run(jax.random.key(fold), x, y, test)
        draws = log_likelihood(fitted, mcmc.get_samples(), x, y)["y"][:, test]
        scores[test] = logsumexp(draws, 0, 1 / len(draws))
        law = bnp.predictive(fitted, mcmc.get_samples(), x[test])["y"]
        levels[test] = law.cdf(y[test]).mean(0).diagonal()
    return scores, levels


def main(args):
    table = pd.read_csv(args.data) if args.data else bnp.datasets.load("mcycle")
    t, y = table.to_numpy().T

    def design(points):
        return np.c_[np.ones(len(points)), (points - t.mean()) / t.std()]

    base = bnp.families.LinearRegression.from_data(y, design(t))
    fit = bnp.fit(jax.random.key(0), partial(model, base), design(t), y, max_seconds=args.seconds)
    print(fit)
    if args.folds:
        (moving, levels), (fixed, _) = (
            cross_validate(base, design(t), y, args.folds, m) for m in (True, False)
        )
        error = np.std(moving - fixed) / len(y) ** 0.5
        print(
            f"Held-out log density: {moving.mean():.2f}, or {fixed.mean():.2f} with fixed weights"
        )
        print(f"The gain has a standard error of {error:.2f}")
        below, above = np.mean(levels < 0.05), np.mean(levels > 0.95)
        print(f"Held-out rows below the 5% curve: {below:.1%}; above the 95% curve: {above:.1%}")

    grid = np.linspace(t.min(), t.max(), 80)
    law = fit.predictive(design(grid), num_draws=200)["y"]
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    bnp.plots.curves(law, "quantile", grid, probs=[0.05, 0.5, 0.95], ax=ax)
    ax.plot(t, y, "k.", markersize=4)
    ax.set(xlabel=table.columns[0], ylabel=table.columns[1])
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        help="a CSV file of a covariate and a response; by default, the motorcycle data",
    )
    parser.add_argument("--folds", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600, help="the most to spend on the fit")
    parser.add_argument("--output", default="experts.png")
    main(cli.parse(parser, seconds=1))
