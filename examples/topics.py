"""Topics with no choice of their number, against finite LDA over a range of numbers."""

import argparse

import cli
import corpora
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_bnp as bnp

KEY = jax.random.key(0)


def hdp(counts, truncation):
    gamma, alpha = (numpyro.sample(name, dist.Gamma(2.0, 0.2)) for name in ("gamma", "alpha"))
    base = bnp.families.Categorical(np.full(counts.shape[1], 0.01))
    G0 = bnp.measure("G0", bnp.DirichletProcess(gamma, base), truncation)
    with numpyro.plate("docs", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def lda(size):
    """With equal weights at the root, the same model is symmetric LDA."""
    return bnp.handlers.fix(hdp, "G0", weights=np.full(size, 1 / size))


def fit_and_score(model, size, steps, train, test):
    fit = bnp.NaturalSVI(model, batch_size=128).run(KEY, steps, train, size, progress_bar=False)
    return fit, fit.perplexity(test, size, num_draws=20)


def main(args):
    made_up = np.full((1000, 12), 0.2)
    counts, vocabulary = corpora.read(args.corpus) if args.corpus else corpora.simulate(made_up)
    held_out = np.arange(len(counts)) % 10 == 9
    train, test = counts[~held_out], counts[held_out]

    fit, ours = fit_and_score(hdp, args.truncation, args.steps, train, test)
    found = fit.topics()
    print(f"HDP: {len(found)} topics, held-out perplexity {ours:.1f}. The largest:")
    for share, words in zip(found.shares[:12], found.top_words(8, vocabulary), strict=False):
        print(f"  {share:.3f}  {' '.join(words)}")

    theirs = []
    for size in args.sizes:
        theirs.append(fit_and_score(lda(size), size, args.steps, train, test)[1])
        print(f"LDA with {size} topics: {theirs[-1]:.1f}")
    figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.plot(args.sizes, theirs, "o-", label="LDA")
    ax.axhline(ours, color="C1", label=f"HDP, which finds {len(found)}")
    ax.set(xlabel="topics", ylabel="held-out perplexity")
    ax.legend(frameon=False)
    figure.savefig(args.output, dpi=110)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="an LDA-C folder; by default 12 topics are simulated")
    parser.add_argument("--truncation", type=int, default=60)
    parser.add_argument("--sizes", type=int, nargs="+", default=[6, 12, 24, 48], help="for LDA")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", default="topics.png")
    main(cli.parse(parser, truncation=15, steps=10, sizes=[]))
