"""Predict 4,000 characters of a text from the 1,000 before them, with no choice of state count."""

import argparse
import re
from pathlib import Path

import cli
import jax
import numpy as np
from infinite_hmm import model
from numpyro.infer import MCMC
from scipy.special import logsumexp

import numpyro_bnp as bnp

ALPHABET = " abcdefghijklmnopqrstuvwxyz"


def main(args):
    text = re.sub("[^a-z]+", " ", Path(args.text).read_text().lower()).strip()
    symbols = np.array([[ALPHABET.index(letter) for letter in text[:5000]]])
    train, test = symbols[:, :1000], symbols[:, 1000:]
    base = bnp.families.Categorical(np.full(len(ALPHABET), 0.3))
    mcmc = MCMC(
        bnp.AutoGibbs(model),
        num_warmup=min(args.sweeps, 2000),
        num_samples=args.sweeps,
        thinning=50,
    )
    mcmc.run(jax.random.key(args.seed), base, train, 50, False, extra_fields=["num_clusters.G0"])
    steps = bnp.step_log_likelihood(model, mcmc.get_samples(), base, test, 50, False)["y"][:, 0]
    print(f"states in use: {mcmc.get_extra_fields()['num_clusters.G0'].mean():.1f}")
    print(f"perplexity under a typical draw: {np.exp(-steps.mean()):.2f}")
    joint = logsumexp(steps.sum(1), b=1 / len(steps)) / test.size
    print(f"of the draws' mean probability of the whole text: {np.exp(-joint):.2f}")
    mean = logsumexp(steps, 0, b=1 / len(steps)).mean()
    print(f"of their mean prediction of each next character: {np.exp(-mean):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--sweeps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    main(cli.parse(parser, sweeps=50))
