"""Do other sections' papers help to predict vision papers? Three levels, pooled, or left out."""

import argparse
from pathlib import Path

import cli
import corpora
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp

KEY, TARGET = jax.random.key(0), "VS"
DESIGNS = ["left out", "pooled", "three levels"]


def model(counts, section, num_sections, truncation):
    """With no sections, the papers hang directly from the root."""
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.2)) for name in ("gamma", "alpha"))
    base = bnp.families.Categorical(np.full(counts.shape[1], 0.05))
    parent = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation)
    if num_sections:
        tie = numpyro.sample("tie", dist.Gamma(2.0, 0.2))
        with numpyro.plate("sections", num_sections):
            parent = bnp.measure("S", bnp.DirichletProcess(tie, parent))[section]
    with numpyro.plate("papers", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, parent))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def load(folder):
    if folder:
        return *corpora.read(folder), pd.read_csv(Path(folder) / "docs.csv")["section"]
    # Each made-up section has four topics, and shares two with the next.
    section = np.arange(450) % 3
    used = (np.arange(8) - 2 * section[:, None]) % 8 < 4
    return *corpora.simulate(0.5 * used + 1e-6, 60), pd.Series(["AA", TARGET, "NS"])[section]


def main(args):
    counts, vocabulary, labels = load(args.corpus)
    section, names = pd.factorize(labels)
    target = names.get_loc(TARGET)
    own = np.random.default_rng(0).permutation(np.flatnonzero(section == target))
    own, test = own[: args.papers], own[args.papers :]
    everything = np.r_[own, np.flatnonzero((section >= 0) & (section != target))]
    print(
        f"{len(own)} {TARGET} papers and {len(everything) - len(own)} others; {len(test)} to test"
    )

    designs = {
        "left out": (own, 0),
        "pooled": (everything, 0),
        "three levels": (everything, len(names)),
    }
    for design in sorted(args.designs):
        train, levels = designs[design]
        sizes = levels, args.truncation
        engine = bnp.NaturalSVI(model, batch_size=128)
        fit = engine.run(KEY, args.steps, counts[train], section[train], *sizes, progress_bar=False)
        score = fit.perplexity(counts[test], section[test], *sizes, num_draws=30)
        print(f"{design:>12}: held-out perplexity {score:.1f}")

    if not levels:
        return
    found, words = fit.topics(), np.asarray(fit.counts["S"])
    shares = (words / words.sum(1, keepdims=True))[:, found.atoms]
    top = found.top_words(7, vocabulary)
    print(f"\nThe topic that {TARGET} shares most with each section, and its share in both:")
    for other in np.flatnonzero(names != TARGET):
        k = np.minimum(shares[target], shares[other]).argmax()
        print(
            f"  {names[other]}  {shares[target, k]:.3f} {shares[other, k]:.3f}  {' '.join(top[k])}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="an LDA-C folder whose docs.csv has a section column")
    parser.add_argument("--papers", type=int, default=20, help="vision papers to train on")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--truncation", type=int, default=60)
    parser.add_argument("--steps", type=int, default=200)
    main(cli.parse(parser, truncation=10, steps=10, designs=["three levels"]))
