"""The spatial process beside our HDP on a dated corpus, and at 50 time points."""

import warnings
from pathlib import Path

import harness
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import topic_models
from harness import KEY, Clock
from jax import random

import numpyro_bnp as bnp


def spatial(size, base, truncation, rate):
    gamma = numpyro.sample("gamma", dist.Gamma(2.0, rate))
    half_width = numpyro.sample("half_width", dist.LogNormal(1.5, 1.0))
    masses, membership = bnp.regions.lifetimes(np.arange(size), dist.Exponential(1 / half_width))
    process = bnp.SpatialNormalizedGammaProcess(gamma * masses, membership, base)
    return bnp.measure("G0", process, truncation)


def dated_model(counts, year):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 0.2))
    base = bnp.families.Categorical(np.full(counts.shape[1], topic_models.SMOOTHING))
    G0 = spatial(year.max() + 1, base, topic_models.TRUNCATION, 0.2)
    with numpyro.plate("docs", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0[year]))
        numpyro.sample("words", bnp.BagOfWords(G), obs=counts)


def perplexity(args):
    """Both models are scored year by year, and the scores are pooled by the years' tokens."""
    if not (args.yardstick and args.corpus):
        return print("no --yardstick and --corpus were given, so it is skipped")
    yardstick, folder = topic_models.load_yardstick(args.yardstick), Path(args.corpus)
    train, test = yardstick.split(yardstick.read_corpus(folder))
    year = pd.factorize(pd.read_csv(folder / "docs.csv")["year"], sort=True)[0]
    (train_year, test_year), counts = yardstick.split(year), bnp.as_counts(train)
    tests = [test[test_year == t] for t in range(year.max() + 1)]
    models = {"HDP": (topic_models.model, counts), "spatial": (dated_model, counts, train_year)}

    def score(found, weights):
        pairs = zip(weights, tests, strict=True)
        scores = np.log([yardstick.perplexity(found.probs, *pair) for pair in pairs])
        return np.exp(np.average(scores, weights=[part.sum() for part in tests]))

    for seed in range(3):
        for name, (model, *data) in models.items():
            with Clock() as clock:
                engine = bnp.NaturalSVI(model, 128)
                fit = engine.run(random.key(seed), 240, *data, progress_bar=False)
            found = bnp.topics(fit, "G0", min_share=0)
            weights = np.mean(fit.sample_posterior(KEY, 20)["G0_weights"], 0)[..., found.atoms]
            weights = np.broadcast_to(weights, (len(tests), len(found)))
            print(
                f"seed {seed} {name}: {score(found, weights):.1f} after {clock.running:.1f} s + "
                f"{clock.compiling:.0f} s compiling; {(weights > 1e-4).sum(1).mean():.0f} topics "
                "in a year",
                flush=True,
            )


def fifty_times(_, size=200):
    """Points at each of 50 times, from 40 Gaussians that each live for up to 13 of them."""
    rng, time = np.random.default_rng(0), np.repeat(np.arange(50), size)
    alive = np.abs(np.arange(50) - np.linspace(0, 49, 40)[:, None]) <= rng.uniform(2, 6, (40, 1))
    means = 10 * rng.normal(size=(40, 5))
    y = rng.normal(means[np.concatenate([rng.choice(np.flatnonzero(a), size) for a in alive.T])])
    base = bnp.families.DiagonalNormal.from_data(y, width=0.1)

    def model(y):
        numpyro.sample("y", bnp.Mixture(spatial(50, base, 120, 1.0)[time]), obs=y)

    def report(name, clock, samples):
        found = bnp.lifetimes(KEY, model, samples, y)
        nearest = np.square(means[:, None] - found.atoms["loc"]).sum(2).argmin(1)
        right = ((found.probability[nearest] > 0.5) == alive).all(1).sum()
        print(
            f"{name}: {len(found)} clusters, {right} of 40 lifetimes right, {clock.running:.1f} s "
            f"+ {clock.compiling:.0f} s compiling, peak {harness.peak_gigabytes():.2f} GB so far"
        )

    with Clock() as clock:
        kernel = bnp.AutoGibbs(model, verbose=False)
        mcmc = numpyro.infer.MCMC(
            kernel, num_warmup=400, num_samples=100, thinning=2, progress_bar=False
        )
        mcmc.run(KEY, y)
        samples = {name: np.asarray(x) for name, x in mcmc.get_samples().items()}
    report("500 Gibbs sweeps", clock, samples)
    with Clock() as clock:
        fit = bnp.NaturalSVI(model).run(KEY, 200, y, progress_bar=False)
    report("NaturalSVI", clock, fit.sample_posterior(KEY, 50))


def larger(args):
    fifty_times(args, 2000)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    harness.main(
        perplexity,
        fifty_times,
        larger,
        yardstick="a Python file with read_corpus, split and perplexity",
        corpus="an LDA-C folder whose docs.csv has a year column",
    )
