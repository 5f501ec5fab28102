"""Three priors that expect as many clusters of galaxies, and a power law in tomato genes."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.optimize import minimize

import numpyro_bnp as bnp

BASE = bnp.families.Normal(loc=20.0, mean_precision=0.01, concentration=2.0, rate=1.0)
PRIORS = {
    "Dirichlet": (bnp.DirichletProcess, {}),
    "Pitman-Yor": (bnp.PitmanYorProcess, {"discount": 0.25}),
    "inverse-Gaussian": (bnp.NormalizedInverseGaussianProcess, {}),
}
# How many tomato genes were read once, twice, and so on, among 2,586 expressed sequence tags.
READS = np.r_[1:15, 16, 23, 27]
GENES = np.array([1434, 253, 71, 33, 11, 6, 2, 3, 1, 2, 2, 1, 1, 1, 2, 1, 1])


def model(process, y):
    G = bnp.measure("G", process, truncation=300)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G), obs=y)


def galaxies(name, y, seconds, axes):
    kind, others = PRIORS[name]
    process = kind(bnp.priors.concentration(kind, 12, len(y), **others), base=BASE, **others)
    fit = bnp.fit(jax.random.key(0), model, process, y, max_seconds=seconds, progress_bar=False)
    counts = fit.to_arviz(log_likelihood=False).posterior["G_num_clusters"].values
    print(f"{name}, concentration {process.concentration:.2f}: {counts.mean():.1f} clusters")
    bnp.plots.num_clusters(counts, bnp.priors.num_clusters(process, len(y)), ax=axes[0])
    axes[0].set(title=name, xlim=(0, 32), ylim=(0, 0.25))
    bnp.plots.density(fit, ax=axes[1])
    axes[1].set_xlabel("velocity (1,000 km/s)")


def tomatoes(ax, size):
    labels = np.repeat(np.arange(GENES.sum()), np.repeat(READS, GENES))

    def process(x, heavy):
        return bnp.PitmanYorProcess(
            jax.numpy.exp(x[0]), heavy * jax.nn.sigmoid(x[1]), dist.Normal()
        )

    ax.loglog(READS, GENES, "ko", label="tomato genes")
    for name, heavy in ("Dirichlet", 0.0), ("Pitman-Yor", 1.0):
        with jax.enable_x64():
            loss = jax.value_and_grad(lambda x, h=heavy: -process(x, h).log_prob_partition(labels))
            best = minimize(jax.jit(loss), [6.0, 0.0], jac=True)
            a, d = np.exp(best.x[0]), heavy / (1 + np.exp(-best.x[1]))
        new = (a + d * GENES.sum()) / (a + len(labels))
        print(f"Tomatoes, {name}: concentration {a:.0f}, discount {d:.3f}")
        print(f"  log probability {-best.fun:.1f}; the next tag is new with probability {new:.4f}")
        draws = bnp.ChineseRestaurant(a, len(labels), d).sample(jax.random.key(0), (size,))
        sizes = np.concatenate([np.bincount(draw) for draw in np.asarray(draws)])
        ax.loglog(np.arange(1, 28), np.bincount(sizes, minlength=28)[1:28] / size, label=name)
    ax.set(xlabel="times read", ylabel="genes", ylim=(0.01, 3000))
    ax.legend(frameon=False)


def main(args):
    y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    figure = plt.figure(figsize=(13, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[3, 1.2])
    for name, axes in zip(args.priors, left.subplots(2, 3).T, strict=False):
        galaxies(name, y, args.seconds, axes)
    tomatoes(right.subplots(), args.simulations)
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--priors", nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--seconds", type=float, default=120, help="the most for each prior")
    parser.add_argument("--simulations", type=int, default=2000, help="of the tomato counts")
    parser.add_argument("--output", default="tails.png")
    main(cli.parse(parser, seconds=1, simulations=10, priors=["inverse-Gaussian"]))
