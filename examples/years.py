"""Topics that come and go over the years of a corpus, with the years and top words of each."""

import argparse
from pathlib import Path

import cli
import corpora
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def model(counts, year, years, truncation):
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.2)) for name in ("gamma", "alpha"))
    half_width = numpyro.sample("half_width", dist.LogNormal(1.5, 1.0))
    masses, membership = bnp.regions.lifetimes(years, dist.Exponential(1 / half_width))
    base = bnp.families.Categorical(np.full(counts.shape[1], 0.05))
    process = bnp.SpatialNormalizedGammaProcess(gamma * masses, membership, base)
    D = bnp.measure("D", process, truncation)
    with numpyro.plate("papers", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, D[year]))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def load(folder):
    if folder:
        return *corpora.read(folder), pd.read_csv(Path(folder) / "docs.csv")["year"]
    # Each made-up topic lives for up to five years, but the first two throughout.
    year = np.arange(800) % 8
    alive = (np.abs(year[:, None] - np.arange(-3, 9)) <= 2) | (np.arange(12) < 2)
    return *corpora.simulate(0.4 * alive + 1e-9, 100), 2000 + year


def main(args):
    counts, vocabulary, dates = load(args.corpus)
    years, year = np.unique(dates, return_inverse=True)
    data, key = (counts, year, years, args.truncation), jax.random.key(0)
    fit = bnp.NaturalSVI(model, batch_size=128).run(key, args.steps, *data)
    found = fit.lifetimes(num_draws=40)
    top = np.asarray(vocabulary)[np.argsort(-found.atoms["probs"])[:, :7]]
    ends = np.median(found.ends(years), 0)
    for (first, last), words, share in zip(ends, top, found.prevalence.mean((0, 2)), strict=True):
        print(f"{first:.0f}-{last:.0f}  {share:.3f}  {' '.join(words)}")

    figure, ax = plt.subplots(figsize=(10, 1 + 0.2 * len(found)), layout="constrained")
    bnp.plots.lifetimes(found, years, [" ".join(words[:4]) for words in top], ax=ax)
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="an LDA-C folder whose docs.csv has a year column")
    parser.add_argument("--truncation", type=int, default=60)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--output", default="years.png")
    main(cli.parse(parser, truncation=15, steps=20))
