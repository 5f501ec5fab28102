"""Paths from the prior of the infinite hidden Markov model, in four regimes."""

import argparse

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp

# The root's concentration, each row's concentration, and the stickiness.
REGIMES = {
    "explorative": (100.0, 1000.0, 0.1),
    "repetitive": (100.0, 0.1, 0.0),
    "self-transitioning": (20.0, 2.0, 10.0),
    "ramping": (np.inf, 20.0, 40.0),
}
STEPS = 200


def path(states, gamma, alpha, kappa):
    # A ramp never returns, which takes a root with endless tiny weights. Equal ones come close.
    root = bnp.DirichletProcess(min(gamma, 1e6), dist.Normal())
    if np.isinf(gamma):
        with bnp.handlers.fix(name="G0", weights=np.full(states, 1 / states)):
            G0 = bnp.measure("G0", root)
    else:
        G0 = bnp.measure("G0", root, states)
    P = bnp.measure("P", bnp.MarkovTransitions(alpha, G0, stickiness=kappa))
    return bnp.HiddenMarkov(P, dist.Normal, num_steps=STEPS).sample_path(numpyro.prng_key())


def main(args):
    figure, axes = plt.subplots(1, 4, figsize=(12, 3), layout="constrained")
    for ax, (name, parameters) in zip(axes, REGIMES.items(), strict=True):
        states = numpyro.handlers.seed(path, jax.random.key(0))(args.states, *parameters)
        states = pd.factorize(np.asarray(states))[0]
        print(f"{name}: {states.max() + 1} states, {(np.diff(states) == 0).mean():.0%} stays")
        ax.plot(states, ".", markersize=3)
        ax.set(title="{}\nγ={:g}, α={:g}, κ={:g}".format(name, *parameters), xlabel="step")
    axes[0].set_ylabel("state, in order of first visit")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=2000, help="the truncation")
    parser.add_argument("--output", default="regimes.png")
    main(cli.parse(parser, states=200))
