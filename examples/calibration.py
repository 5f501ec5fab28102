"""Simulation-based calibration of AutoGibbs.

Draw parameters and data from a model, and fit the data. If the sampler is right, the rank of each
true quantity among the draws is uniform. To check your own model, add it to ``MODELS``.
"""

import argparse
import sys

import cli
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from scipy import stats

import numpyro_bnp as bnp

ROWS, DRAWS, BINS = 24, 39, 10
BASE = bnp.families.Normal(0, 0.2, 3, 2)


def root():
    gamma = numpyro.sample("gamma", dist.Gamma(3.0, 2.0))
    return bnp.measure("G", bnp.DirichletProcess(gamma, BASE), 12)


def dp(y=None):
    G = root()
    with numpyro.plate("data", ROWS):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def hdp(y=None):
    G, alpha = root(), numpyro.sample("alpha", dist.Gamma(3.0, 1.0))
    with numpyro.plate("groups", 3):
        H = bnp.measure("H", bnp.DirichletProcess(alpha, G))
    with numpyro.plate("data", ROWS):
        numpyro.sample("y", bnp.Mixture(H[np.arange(ROWS) % 3]), obs=y)


def hmm(y=None):
    alpha, kappa = (numpyro.sample(name, dist.Gamma(3.0, 1.0)) for name in ("alpha", "kappa"))
    P = bnp.measure("P", bnp.MarkovTransitions(alpha, root(), stickiness=kappa))
    numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=ROWS), obs=y)


def finite(y=None):
    concentration = numpyro.sample("concentration", dist.Gamma(3.0, 2.0))
    G = bnp.measure("G", bnp.MixtureOfFiniteMixtures(dist.Poisson(2.0), concentration, BASE), 12)
    with numpyro.plate("data", ROWS):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def logit_sticks(y=None):
    G = bnp.measure("G", bnp.LogitStickBreakingProcess(dist.Normal(np.zeros(2), 2.0), BASE), 8)
    x = np.c_[np.ones(ROWS), np.linspace(-1.5, 1.5, ROWS)]
    numpyro.deterministic("mean at the last row", G.at(x[-1]).integrate()["loc"])
    with numpyro.plate("data", ROWS):
        numpyro.sample("y", bnp.Mixture(G.at(x)), obs=y)


def hsmm(y=None):
    G = root()
    P = bnp.measure("P", bnp.MarkovTransitions(numpyro.sample("alpha", dist.Gamma(3.0, 1.0)), G))
    durations = bnp.negative_binomial_durations("D", P, typical=3, spread=0.7)
    numpyro.deterministic("mean duration", G.weights @ durations.mean)
    numpyro.sample("y", bnp.HiddenSemiMarkov(P, durations, num_steps=ROWS, max_duration=12), obs=y)


def hpy(y=None):
    G, alpha = root(), numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    discount = numpyro.sample("discount", dist.Beta(2.0, 2.0))
    with numpyro.plate("groups", 3):
        H = bnp.measure("H", bnp.PitmanYorProcess(alpha, discount, G))
    with numpyro.plate("data", ROWS):
        numpyro.sample("y", bnp.Mixture(H[np.arange(ROWS) % 3]), obs=y)


MODELS = {model.__name__: model for model in (dp, hdp, hmm, finite, logit_sticks, hsmm, hpy)}


def quantities(model, values, y):
    """The scalar sites, and functions of the rest that do not depend on the labels."""
    sites = handlers.trace(handlers.substitute(model, values)).get_trace(y)
    values = {name: site["value"] for name, site in sites.items() if site["type"] != "plate"}
    return {name: x for name, x in values.items() if not jnp.ndim(x)} | {
        "largest weight": values["G_weights"].max(),
        "mean": values["G_weights"] @ values["G_loc"],
        "mean scale": values["G_weights"] @ values["G_scale"],
        "log likelihood": sites["y"]["fn"].log_prob(y).sum(),
    }


def ranks(model, key, thinning):
    prior_key, key = jax.random.split(key)
    sites = handlers.trace(handlers.seed(model, prior_key)).get_trace()
    truth = {name: site["value"] for name, site in sites.items() if site["type"] == "sample"}
    y, kernel = truth.pop("y"), bnp.AutoGibbs(model, verbose=False)

    def advance(state, _):
        state = jax.lax.fori_loop(0, thinning, lambda _, s: kernel.sample(s, (y,), {}), state)
        return state, quantities(model, {name: state.z[name] for name in truth}, y)

    start = kernel.init(key, 5 * thinning, None, (y,), {})
    draws = jax.lax.scan(advance, start, length=5 + DRAWS)[1]

    def rank(x, true):
        """Ties, as of a number of components, are broken at random."""
        ties = jax.random.randint(
            jax.random.fold_in(prior_key, 2**20), (), 0, (x[5:] == true).sum() + 1
        )
        return (x[5:] < true).sum() + ties

    return jax.tree.map(rank, draws, quantities(model, truth, y))


def main(args):
    figure = plt.figure(figsize=(13, 2 * len(args.models)), layout="constrained")
    rows, p_values = figure.subplots(len(args.models), 7, squeeze=False, sharey=True), []
    keys = jax.random.split(jax.random.key(args.seed), args.replicates)
    for name, axes in zip(args.models, rows, strict=True):
        found = jax.lax.map(lambda key, name=name: ranks(MODELS[name], key, args.thinning), keys)
        for (quantity, x), ax in zip(found.items(), axes, strict=False):
            counts = np.bincount(x * BINS // (DRAWS + 1), minlength=BINS)
            p_values.append(stats.chisquare(counts).pvalue)
            print(f"{name}, {quantity}: p = {p_values[-1]:.3f}", flush=True)
            ax.axhspan(*stats.binom.interval(0.99, args.replicates, 1 / BINS), color="0.9")
            ax.bar(range(BINS), counts)
            ax.set(title=f"{name}:\n{quantity}", xticks=[])
        for ax in axes[len(found) :]:
            ax.remove()
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")
    if min(p_values) * len(p_values) < 0.001:
        sys.exit("Some ranks are not uniform. Raise --thinning to rule out slow mixing.")
    print("The ranks are consistent with a right sampler.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--thinning", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="calibration.png")
    main(cli.parse(parser, replicates=50, thinning=10, models=["dp"]))
