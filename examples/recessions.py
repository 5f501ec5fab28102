"""How long do recessions last? A hidden semi-Markov model of changes in US unemployment.

A Markov chain would make one quarter the likeliest length of every state. Here each state learns
its own law of durations.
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

YEAR, RATE = bnp.datasets.load("unemployment").to_numpy().T
CHANGE = np.diff(RATE)
BASE = bnp.families.Normal.from_data(CHANGE, width=0.6)


def model(y):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, BASE), truncation=20)
    P = bnp.measure("P", bnp.MarkovTransitions(numpyro.sample("alpha", dist.Gamma(2.0, 0.5)), G))
    durations = bnp.negative_binomial_durations("D", P, typical=8, spread=1.0)
    numpyro.sample(
        "y", bnp.HiddenSemiMarkov(P, durations, num_steps=len(y), max_duration=120), obs=y
    )


def main(args):
    key = jax.random.key(0)
    print(fit := bnp.fit(key, model, CHANGE, num_samples=500, max_seconds=args.seconds))
    states = fit.clusters()
    print(states.summary().drop("weight", level="parameter").round(2))
    future = RATE[-1] + fit.forecast(8)["y"].cumsum(1)
    print(f"The rate passes 5% within two years with probability {(future > 5).any(1).mean():.2f}.")

    figure, axes = plt.subplots(1, 2, figsize=(12, 3.5), width_ratios=[2, 1], layout="constrained")
    axes[0].plot(YEAR, RATE, color="0.8", zorder=0)
    axes[0].scatter(YEAR[1:], RATE[1:], 12, [f"C{state}" for state in states.labels])
    axes[0].set(ylabel="unemployment (%)", title="coloured by state")
    quarters = np.arange(1, 31)
    for state in range(len(states)):
        mean, shape = (states.atoms[f"duration_{name}"][:, [state]] for name in ("mean", "shape"))
        probs = stats.nbinom.pmf(quarters - 1, shape, shape / (shape + mean - 1)).mean(0)
        axes[1].plot(quarters, probs, ".-", label=f"{states.atoms['loc'][:, state].mean():+.2f}")
    axes[1].set(xlabel="duration (quarters)", ylabel="probability")
    axes[1].legend(title="change a quarter")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend")
    parser.add_argument("--output", default="recessions.png")
    main(cli.parse(parser, seconds=1))
