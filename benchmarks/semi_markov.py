"""The hidden semi-Markov model, beside the sticky hidden Markov model."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import KEY, main, report, sweep_seconds

import numpyro_bnp as bnp


def simulate(size, seed=0):
    """States 0 and 1 emit alike, and last 5 and 25 steps. State 2 comes between any two of them."""
    rng = np.random.default_rng(seed)
    states = np.c_[rng.integers(2, size=size), np.full(size, 2)].ravel()
    path = np.repeat(states, 1 + rng.poisson(np.array([4, 24, 9])[states]))[:size]
    return rng.normal(3.0 * (path == 2)), path


def model(durations, y):
    base = bnp.families.Normal(1.0, 0.1, 2.0, 1.0)
    G = bnp.measure(
        "G", bnp.DirichletProcess(numpyro.sample("gamma", dist.Gamma(2.0, 2.0)), base), 12
    )
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 0.5))
    if durations is None:
        P = bnp.measure(
            "P", bnp.MarkovTransitions(alpha, G, numpyro.sample("kappa", dist.Gamma(2.0, 0.05)))
        )
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=y.shape[-1]), obs=y)
    else:
        P = bnp.measure("P", bnp.MarkovTransitions(alpha, G))
        numpyro.sample(
            "y", bnp.HiddenSemiMarkov(P, durations("D", P, 10), num_steps=y.shape[-1]), obs=y
        )


def alike(args):
    """The adjusted Rand index of the point partition, and the score of a new sequence."""
    from scipy.special import logsumexp
    from sklearn.metrics import adjusted_rand_score

    (y, path), new, found = simulate(1000), simulate(1000, 1)[0], {}
    for durations in None, bnp.poisson_durations, bnp.negative_binomial_durations:
        name = durations.__name__ if durations else "sticky"
        fit = bnp.fit(
            KEY,
            partial(model, durations),
            y,
            num_samples=250,
            max_seconds=float(args.seconds or 600),
            progress_bar=False,
        )
        some = {site: x[::10] for site, x in fit.get_samples().items()}
        scores = np.asarray(bnp.step_log_likelihood(fit.model, some, new)["y"]).sum(1)
        found[name] = adjusted_rand_score(path, bnp.clusters(KEY, fit.model, some, y).labels)
        print(
            f"{name}: new steps score {logsumexp(scores, b=1 / len(scores)):.1f}\n{fit}", flush=True
        )
        if durations:
            report(f"ARI under {name}", found[name], "sticky HMM", found["sticky"], more=True)


def length(args):
    """The cost of a step should not grow with the length."""
    for size in 1000, 10_000, 100_000:
        y = simulate(size)[0]
        (compiling, ours), (_, theirs) = (
            sweep_seconds(partial(model, x), y, max(3, 50_000 // size))
            for x in (bnp.negative_binomial_durations, None)
        )
        measure = f"Microseconds a step, {size:,} steps ({compiling:.0f} s to compile)"
        report(measure, 1e6 * ours / size, "sticky HMM", 1e6 * theirs / size)


if __name__ == "__main__":
    main(alike, length, seconds="the most to spend on a fit")
