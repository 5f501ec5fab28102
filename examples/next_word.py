"""Which word comes next? A hierarchical Pitman-Yor language model, against one with no discounts.

The default text is the language reference that comes with Python. Every fifth block of 50 words is
held out.
"""

import argparse
import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import cli
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp


def model(discounted, num_words, num_contexts, context, word=None):
    def level(name, parent):
        concentration = numpyro.sample(f"{name}_concentration", dist.LogNormal(2.0, 3.0))
        discount = numpyro.sample(f"{name}_discount", dist.Uniform()) if discounted else 0.0
        return bnp.PitmanYorProcess(concentration, discount, parent)

    overall = bnp.measure("overall", level("overall", bnp.measure("U", bnp.Vocabulary(num_words))))
    process = level("after", overall)
    with numpyro.plate("contexts", num_contexts):
        after = bnp.measure("after", process)
    with numpyro.plate("tokens", len(context)):
        numpyro.sample("word", bnp.Symbols(after[context]), obs=word)


def main(args):
    text = Path(args.text).read_text() if args.text else " ".join(dict.fromkeys(topics.values()))
    tokens = pd.Series(re.findall("[a-z]+", text.lower())[: args.tokens])
    vocabulary = tokens.value_counts().index
    ids = vocabulary.get_indexer(tokens)
    # Each of the commonest words is a context of its own, and all the others share the last.
    context, word = np.minimum(ids[:-1], args.contexts - 1), ids[1:]
    test = np.arange(len(word)) // 50 % 5 == 4
    data, key = (len(vocabulary), args.contexts, context[~test], word[~test]), jax.random.key(0)
    seen = np.zeros((args.contexts, len(vocabulary)), int)
    np.add.at(seen, (context[~test], word[~test]), 1)
    bins = np.digitize(seen, [1, 2, 3, 6])
    print(f"{len(word):,} tokens of {len(vocabulary):,} words")

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    predicted = {}
    for name, discounted in ("Dirichlet", False), ("Pitman-Yor", True):
        options = {
            "num_chains": 2,
            "num_samples": 50,
            "ess": 30,
            "r_hat": 1.1,
            "max_seconds": args.seconds,
        }
        fit = bnp.fit(key, partial(model, discounted), *data, **options)
        weights = fit.mean_weights()["after"].mean(0)
        perplexity = np.exp(-np.log(weights[context[test], word[test]]).mean())
        print(f"\n{name}: held-out perplexity {perplexity:.1f}\n{fit}")
        print(fit.summary().round(2).to_string())
        chances = np.bincount(context[test], minlength=args.contexts)[:, None] * weights
        predicted[name] = np.bincount(bins.ravel(), chances.ravel(), 5)

    predicted["held out"] = np.bincount(bins[context[test], word[test]], minlength=5)
    axes[0].loglog(np.arange(1, len(vocabulary) + 1), np.bincount(ids), ".")
    axes[0].set(xlabel="rank of the word", ylabel="count", title="A power law is a straight line")
    pd.DataFrame(predicted, ["0", "1", "2", "3-5", "6+"]).plot.bar(ax=axes[1], rot=0)
    axes[1].set(xlabel="times that the pair was seen in training", ylabel="held-out tokens")
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a file of English text")
    parser.add_argument("--tokens", type=int, default=30_000, help="the most to read")
    parser.add_argument("--contexts", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend on a fit")
    parser.add_argument("--output", default="next_word.png")
    main(cli.parse(parser, tokens=2000, contexts=5, seconds=1))
