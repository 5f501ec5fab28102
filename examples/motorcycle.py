"""Head acceleration in a crash: a mixture of Gaussian processes, against a single one."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, log_likelihood
from scipy.special import logsumexp

import numpyro_bnp as bnp

TIMES, Y = bnp.datasets.load("mcycle").to_numpy().T
BASIS = 20


def model(x, y, missing=None):
    """Each atom is a curve with its own noise. The curves vary around a common one."""
    length = numpyro.sample("length", dist.LogNormal(1.8, 0.5))
    gp = bnp.GaussianProcess(TIMES, length, 50.0, num_basis=BASIS)
    common = numpyro.sample("common", gp)
    spread = numpyro.sample("spread", dist.LogNormal(-3.0, 1.5))
    base = bnp.families.LinearRegression(common, spread**-2, 1.0, 10.0)
    G = bnp.measure("G", bnp.DirichletProcess(0.7, base), truncation=8)
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", bnp.Mixture(G, covariates=gp.features(x), missing=missing), obs=y)


def single(train, test):
    """Log densities under one exact GP with constant noise, averaged over a grid of parameters."""
    evidences, scores = [], []
    for length in np.geomspace(2, 15, 15):
        for scale in np.geomspace(20, 120, 8):
            for noise in np.geomspace(15, 35, 12):
                k = scale**2 * np.exp(-(((TIMES[:, None] - TIMES) / length) ** 2) / 2)
                k += noise**2 * np.eye(len(k))
                known, across = k[np.ix_(train, train)], k[np.ix_(train, test)]
                solved = np.linalg.solve(known, np.c_[Y[train], across])
                evidences.append(-(Y[train] @ solved[:, 0] + np.linalg.slogdet(known)[1]) / 2)
                variance = k.diagonal()[test] - (across * solved[:, 1:]).sum(0)
                squares = (Y[test] - solved[:, 0] @ across) ** 2
                scores.append(-(squares / variance + np.log(2 * np.pi * variance)) / 2)
    return logsumexp(np.array(scores) + np.c_[evidences], 0) - logsumexp(evidences)


def main(args):
    kernel = bnp.AutoGibbs(model, split_merge=1, max_tree_depth=4)
    sizes = {"num_warmup": args.sweeps // 2, "num_samples": args.sweeps, "thinning": 2}
    mcmc, gains = MCMC(kernel, **sizes, jit_model_args=True), []
    for fold in range(args.folds):
        test = np.arange(len(Y)) % 5 == fold
        mcmc.run(jax.random.key(fold), TIMES, Y, test)
        draws = log_likelihood(model, mcmc.get_samples(), TIMES, Y)["y"][:, test]
        ours, theirs = logsumexp(draws, 0, 1 / len(draws)), single(~test, test)
        print(f"fold {fold}: held-out log density {ours.mean():.2f}, one GP {theirs.mean():.2f}")
        gains.extend(ours - theirs)
    print(f"gain: {np.mean(gains):.2f} ± {np.std(gains) / len(gains) ** 0.5:.2f} nats a point")

    x, y = np.meshgrid(np.linspace(2, 58, 80), np.linspace(-160, 100, 130))
    some = {name: value[::10] for name, value in mcmc.get_samples().items()}
    density = np.exp(log_likelihood(model, some, x.ravel(), y.ravel())["y"]).mean(0)
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    ax.pcolormesh(x, y, np.sqrt(density).reshape(x.shape), cmap="Blues", shading="gouraud")
    ax.plot(TIMES, Y, "k.", markersize=4)
    ax.set(xlabel="time (ms)", ylabel="acceleration (g)", title="conditional density, last fold")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=5, choices=range(1, 6))
    parser.add_argument("--sweeps", type=int, default=500)
    parser.add_argument("--output", default="motorcycle.png")
    main(cli.parse(parser, sweeps=4, folds=1))
