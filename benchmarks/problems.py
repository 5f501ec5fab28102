"""Eleven ordinary problems. Each takes a folder of tables, and returns a model with its data.

The tables are galaxies.csv, penguins.csv, quine.csv, geyser.csv, math_achieve.csv and
well_log/well_log.csv.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro import plate, sample
from numpyro.distributions import Gamma, HalfNormal, LogNormal, Normal, Poisson, StudentT

import numpyro_bnp as bnp
from numpyro_bnp import families

#: By name, the function that builds a problem, and the seconds that its fit may take.
PROBLEMS = {}


def within(seconds):
    return lambda build: PROBLEMS.setdefault(build.__name__, (build, seconds))


def dirichlet_process(base, concentration="alpha"):
    return bnp.DirichletProcess(sample(concentration, Gamma(2.0, 2.0)), base)


def observe_mixture(y, base, truncation=40, **options):
    G = bnp.measure("G", dirichlet_process(base), truncation)
    with plate("data", len(y)):
        sample("y", bnp.Mixture(G, **options), obs=y)


def sticky_model(y, truncation):
    base = families.Normal.from_data(y, width=0.4)

    def model():
        states, alpha = dirichlet_process(base, "gamma"), sample("alpha", Gamma(2.0, 2.0))
        kappa = sample("kappa", LogNormal(3.0, 1.5))
        G0 = bnp.measure("G0", states, truncation)
        P = bnp.measure("P", bnp.MarkovTransitions(alpha, G0, kappa))
        sample("y", bnp.HiddenMarkov(P, num_steps=len(y)), obs=y)

    return model


def velocities(folder):
    return pd.read_csv(folder / "galaxies.csv").velocity.to_numpy() / 1000


def pupils(folder):
    """Each pupil's score, the number of their school, and their social status."""
    table = pd.read_csv(folder / "math_achieve.csv")
    return table.MathAch.to_numpy(), table.School.factorize()[0], table.SES.to_numpy()


@within(60)
def galaxies(folder):
    y = velocities(folder)
    return lambda: observe_mixture(y, families.Normal(20.0, 0.01, 2.0, 1.0))


@within(60)
def independent_priors(folder):
    """The prior of Richardson and Green (1997)."""
    y = velocities(folder)

    def model():
        precision = Gamma(2.0, sample("rate", Gamma(0.2, 10 / np.ptp(y) ** 2)))
        base = {"loc": Normal((y.min() + y.max()) / 2, np.ptp(y)), "precision": precision}
        observe_mixture(y, base, kernel=lambda atom: Normal(atom["loc"], atom["precision"] ** -0.5))

    return model


@within(60)
def penguins(folder):
    y = pd.read_csv(folder / "penguins.csv").filter(regex="_(mm|g)$").to_numpy()
    base = families.MultivariateNormal.from_data(y, width=0.4)
    return lambda: observe_mixture(y, base, missing=np.isnan(y))


@within(60)
def heavy_tails(_):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 4, (8, 6))
    y = centres[rng.integers(8, size=600)] + rng.standard_t(4, (600, 6))
    base = {"loc": Normal(np.zeros(6), 5), "scale": LogNormal(0, 0.5)}
    return lambda: observe_mixture(y, base, 30, kernel=lambda a: StudentT(4, **a).to_event(1))


@within(60)
def poisson_regressions(folder):
    table = pd.read_csv(folder / "quine.csv")
    x = pd.get_dummies(table.drop(columns="Days"), drop_first=True).to_numpy(float)
    x, y = np.insert(x, 0, 1.0, 1), table.Days.to_numpy()
    base = Normal(2.5 * (np.arange(x.shape[1]) == 0), 1.0)
    return lambda: observe_mixture(
        y, base, kernel=lambda b, x: Poisson(jnp.exp(x @ b)), covariates=x
    )


@within(60)
def random_effects(folder):
    score, school, status = pupils(folder)
    y = (score - score.mean()) / score.std()

    def model():
        G = bnp.measure("G", dirichlet_process(families.Normal(0.0, 0.2, 2.0, 0.05)), 20)
        with plate("schools", school.max() + 1):
            intercepts = sample("effect", bnp.Mixture(G))
        mean = intercepts[school] + sample("slope", Normal()) * status
        noise = sample("noise", HalfNormal())
        with plate("data", len(y)):
            sample("y", Normal(mean, noise), obs=y)

    return model


@within(60)
def geyser(folder):
    return sticky_model(pd.read_csv(folder / "geyser.csv").waiting.to_numpy(float), 20)


@within(300)
def overlapping(_):
    rng = np.random.default_rng(0)
    cluster = rng.choice(6, 20_000, p=np.array([35, 25, 20, 10, 7, 3]) / 100)
    y = rng.normal(0, 1.3, (6, 5))[cluster] + rng.normal(size=(len(cluster), 5))
    base = families.MultivariateNormal.from_data(y, width=0.4)
    return lambda: observe_mixture(y, base, 30)


@within(300)
def schools(folder):
    y, school, _ = pupils(folder)
    base = families.Normal.from_data(y, width=0.4)

    def model():
        G0 = bnp.measure("G0", dirichlet_process(base, "gamma"), 40)
        each = bnp.DirichletProcess(sample("alpha", Gamma(2.0, 0.5)), G0)
        with plate("schools", school.max() + 1):
            G = bnp.measure("G", each)
        with plate("data", len(y)):
            sample("y", bnp.Mixture(G[school]), obs=y)

    return model


@within(300)
def school_types(folder):
    y, school, _ = pupils(folder)
    base = families.Normal.from_data(y, width=0.4)

    def model():
        G0 = bnp.measure("G0", dirichlet_process(base, "gamma"), 30)
        Q = bnp.measure("Q", dirichlet_process(dirichlet_process(G0, "beta")), 30)
        sample("y", bnp.NestedMixture(Q, school), obs=y)

    return model


@within(300)
def well_log(folder):
    y = pd.read_csv(folder / "well_log/well_log.csv").response.to_numpy(float)
    return sticky_model((y - y.mean()) / y.std(), 30)
