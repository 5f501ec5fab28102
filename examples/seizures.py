"""Are patients' effects on their seizure counts Gaussian? Leaving out whole patients compares that
with a Dirichlet process mixture of effects."""

import argparse

import arviz
import cli
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_bnp as bnp

VISITS = bnp.datasets.load("epil")
PATIENT = pd.factorize(VISITS["subject"])[0]
X = np.c_[np.log(VISITS[["base", "age"]]), VISITS["trt"] == "progabide", VISITS["period"]]
X -= X.mean(0)


def counts_given(law):
    with numpyro.plate("patients", PATIENT.max() + 1):
        effect = numpyro.sample("effect", law)
    slopes = numpyro.sample("slopes", dist.Normal(np.zeros(X.shape[1]), 1.0).to_event(1))
    with numpyro.plate("visits", len(X)):
        rate = jnp.exp(effect[PATIENT] + X @ slopes)
        numpyro.sample("seizures", dist.Poisson(rate), obs=VISITS["y"].to_numpy())


def gaussian():
    loc = numpyro.sample("loc", dist.Normal(1.5, 1.0))
    counts_given(dist.Normal(loc, numpyro.sample("scale", dist.HalfNormal(1.0))))


def mixture():
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 4.0))
    base = bnp.families.Normal(loc=1.5, mean_precision=0.2, concentration=2.0, rate=0.15)
    counts_given(bnp.Mixture(bnp.measure("G", bnp.DirichletProcess(alpha, base), truncation=20)))


def main(args):
    fits, scored = {}, {}
    for model in gaussian, mixture:
        fit = bnp.fit(jax.random.key(0), model, num_samples=500, max_seconds=args.seconds)
        print(f"{model.__name__}: {fit}")
        fits[model], scored[model.__name__] = fit, fit.to_arviz(integrate_out="effect")
    print(arviz.compare(scored).to_string())

    figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    grid, normal = np.linspace(-0.5, 4, 91), fits[gaussian].get_samples()
    law = fits[mixture].predictive()["effect"]
    bnp.plots.curves(law, "pdf", grid, labels=["mixture"], ax=ax)
    density = np.exp(dist.Normal(normal["loc"], normal["scale"]).log_prob(grid[:, None]))
    ax.plot(grid, density.mean(1), "k--", label="Gaussian")
    ax.set_xlabel("a new patient's log seizures in a fortnight, at the mean covariates")
    ax.legend(frameon=False)
    figure.savefig(args.output, dpi=100)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the most to spend on each")
    parser.add_argument("--output", default="seizures.png")
    main(cli.parse(parser, seconds=40))
