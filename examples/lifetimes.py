"""Ten Gaussians that come and go over five times, and how fast each set of moves finds them."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import numpyro_bnp as bnp

TIMES, MEANS = np.arange(1, 6), 8.0 * np.arange(10)
# The first and the last time of each Gaussian.
LIVES = np.array([[1, 5], [1, 1], [1, 2], [1, 3], [2, 3], [2, 4], [3, 3], [3, 5], [4, 5], [5, 5]])
MOVES = {
    "none": [],
    "within": ["within"],
    "region": ["region"],
    "across": ["across"],
    "all three": ["within", "region", "across"],
}


def simulate(seed=0):
    """60 points at each time, from the Gaussians that are alive then."""
    rng, alive = np.random.default_rng(seed), [(a <= TIMES) & (TIMES <= b) for a, b in LIVES]
    labels = np.concatenate([rng.choice(np.flatnonzero(now), 60) for now in np.transpose(alive)])
    return np.repeat(np.arange(5), 60), rng.normal(MEANS[labels])


def model(time, y):
    gamma = numpyro.sample("gamma", dist.Gamma(2.0, 1.0))
    masses, membership = bnp.regions.lifetimes(TIMES, dist.Exponential(0.5))
    base = bnp.families.Normal(36.0, 0.001, 5.0, 4.0)
    D = bnp.measure("D", bnp.SpatialNormalizedGammaProcess(gamma * masses, membership, base), 40)
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(D[time]), obs=y)


def recovered(samples):
    """In each draw, how many Gaussians have their own lifetime on the heaviest atom near them."""
    weights, loc = np.asarray(samples["D_weights"]), np.asarray(samples["D_loc"])
    near = np.abs(loc[:, None] - MEANS[:, None]) < 2
    atoms = (near * weights.sum(1)[:, None]).argmax(2)
    membership = bnp.regions.lifetimes(TIMES, dist.Exponential(0.5)).membership
    alive = membership.T[np.take_along_axis(np.asarray(samples["D_regions"]), atoms, 1)]
    return (alive == (LIVES[:, :1] <= TIMES) & (TIMES <= LIVES[:, 1:])).all(2).sum(1)


def main(args):
    data, key = simulate(), jax.random.key(0)
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    for ax, start in zip(axes, args.starts, strict=False):
        for name in args.moves:
            kernel = bnp.AutoGibbs(
                model, split_merge=2, region_moves=MOVES[name], init_regions=start, verbose=False
            )
            mcmc = MCMC(kernel, num_warmup=0, num_samples=args.sweeps, progress_bar=False)
            mcmc.run(key, *data, extra_fields=["proposed", "accepted"])
            right, fields = recovered(mcmc.get_samples()), mcmc.get_extra_fields()
            first = f"from sweep {np.argmax(right >= 9) + 1}" if right.max() >= 9 else "never"
            late = right[args.sweeps // 2 :].mean()
            print(f"{start} start, {name}: 9 of 10 right {first}; {late:.1f} in the later half")
            ax.plot(np.arange(args.sweeps) + 1, right, label=name, linewidth=1)
        ax.set(xscale="log", xlabel="sweep", ylabel="right lifetimes", title=f"{start} start")
        ax.set_ylim(-0.3, 10.3)
    axes[0].legend(title="moves")
    for move, proposed in fields["proposed"].items():
        print(f"{move}: {fields['accepted'][move].sum() / proposed.sum():.1%} accepted")

    later = {name: x[args.sweeps // 2 :: 5] for name, x in mcmc.get_samples().items()}
    found = bnp.lifetimes(key, model, later, *data, min_share=0.01)
    bnp.plots.lifetimes(found, TIMES, found.atoms["loc"].round().astype(int), ax=axes[2])
    axes[2].set(xlabel="time", ylabel="cluster mean", title="lifetimes", xticks=TIMES)
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", nargs="+", choices=MOVES, default=list(MOVES))
    parser.add_argument("--starts", nargs="+", default=["widest", "narrowest"])
    parser.add_argument("--sweeps", type=int, default=1000)
    parser.add_argument("--output", default="lifetimes.png")
    main(cli.parse(parser, sweeps=20, starts=["widest"], moves=["all three"]))
