"""Days absent from school: a Poisson regression, its relaxation, and a mixture of regressions."""

import argparse

import cli
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp

import numpyro_bnp as bnp

TABLE = bnp.datasets.load("quine")
Y = TABLE.pop("Days").to_numpy()
X = np.c_[np.ones(len(Y)), pd.get_dummies(TABLE, drop_first=True).to_numpy(float)]
COEFFICIENTS = dist.Normal(np.eye(X.shape[1])[0] * 2.5, 1.0).to_event(1)


def poisson(held_out):
    response = dist.Poisson(jnp.exp(X @ numpyro.sample("b", COEFFICIENTS)))
    numpyro.sample("y", response.mask(~held_out), obs=Y)
    numpyro.deterministic("scores", response.log_prob(Y))


def relaxed(held_out):
    response = dist.Poisson(jnp.exp(X @ numpyro.sample("b", COEFFICIENTS)))
    concentration = jnp.exp(X @ numpyro.sample("c", COEFFICIENTS))
    urn = bnp.PolyaUrn(concentration, response, X, missing=held_out)
    numpyro.sample("y", urn, obs=Y)
    numpyro.deterministic("scores", urn.log_prob_pointwise(Y, held_out=True))


def mixture(held_out):
    def kernel(b, x):
        return dist.Poisson(jnp.exp(x @ b))

    G = bnp.measure("G", bnp.DirichletProcess(2.0, COEFFICIENTS), truncation=30)
    numpyro.sample("y", bnp.Mixture(G, kernel, covariates=X, missing=held_out), obs=Y)
    numpyro.deterministic("scores", bnp.Mixture(G, kernel, covariates=X).log_prob(Y))


KERNELS = {
    "poisson": NUTS(poisson),
    "relaxed": NUTS(relaxed),
    "mixture": bnp.AutoGibbs(mixture, max_tree_depth=5, verbose=False),
}


def main(args):
    fold = np.random.default_rng(0).permutation(len(Y)) % 5
    for name in args.models:
        sizes = {"num_warmup": args.sweeps // 2, "num_samples": args.sweeps}
        mcmc, scores = MCMC(KERNELS[name], **sizes, jit_model_args=True), []
        for i in range(args.folds):
            mcmc.run(jax.random.key(i), fold == i)
            draws = mcmc.get_samples()["scores"][:, fold == i]
            scores.extend(logsumexp(draws, 0, 1 / len(draws)))
        error = np.std(scores) / len(scores) ** 0.5
        print(f"{name}: held-out log score {np.mean(scores):.2f} ± {error:.2f} for each child")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--folds", type=int, default=5, choices=range(1, 6))
    parser.add_argument("--sweeps", type=int, default=2000)
    main(cli.parse(parser, sweeps=20, folds=1, models=["relaxed"]))
