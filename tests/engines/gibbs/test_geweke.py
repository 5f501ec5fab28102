"""Alternating a sweep with fresh data must leave the prior invariant."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_mean
from numpyro import handlers
from numpyro.infer import Predictive

import numpyro_bnp as bnp
from numpyro_bnp.engines.gibbs.sweep import Sweep

pytestmark = [pytest.mark.slow, pytest.mark.core]


def rows(d, y):
    with numpyro.plate("rows", 4):
        return numpyro.sample("y", d, obs=y)


def pitman_yor(y=None):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    discount = numpyro.sample("discount", dist.Beta(2.0, 4.0))
    base = bnp.families.Normal(0, 1, 3, 2)
    rows(bnp.Mixture(bnp.measure("G", bnp.PitmanYorProcess(alpha, discount, base), 5)), y)


def base_hyperparameters(y=None):
    loc, rate = numpyro.sample("loc", dist.Normal()), numpyro.sample("rate", dist.Gamma(4.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(loc, 1, 3, rate)), 4)
    rows(bnp.Mixture(G), y)


def not_conjugate(y=None):
    spread, slope = (
        numpyro.sample("spread", dist.LogNormal(0, 0.3)),
        numpyro.sample("b", dist.Normal()),
    )

    def base():
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.3))
        return {"loc": numpyro.sample("loc", dist.Laplace(0, spread * scale)), "scale": scale}

    def kernel(atom, x):
        return dist.StudentT(5, atom["loc"] + slope * x, atom["scale"])

    G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 4)
    rows(bnp.Mixture(G, kernel, covariates=np.linspace(-1, 1, 4)), y)


def random_effects(y=None):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Normal(0, 1, 4, 3)), 4)
    with numpyro.plate("rows", 4):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", bnp.Mixture(G)), 2.0), obs=y)


def read_elsewhere(y=None):
    alpha = numpyro.sample("alpha", dist.Gamma(6.0, 4.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, bnp.families.Normal(0, 1, 4, 3)), 3)
    centre = G.integrate(lambda atom: atom["loc"])
    rows(bnp.Mixture(G, lambda atom: dist.Normal(atom["loc"] + centre, 2 * atom["scale"])), y)


def three_levels(y=None):
    gamma, a, b = (numpyro.sample(name, dist.Gamma(3.0, 2.0)) for name in ("gamma", "a", "b"))
    G = bnp.measure("G", bnp.DirichletProcess(gamma, bnp.families.Normal(0, 1, 3, 2)), 4)
    with numpyro.plate("sections", 2):
        S = bnp.measure("S", bnp.DirichletProcess(a, G))
    with numpyro.plate("groups", 3):
        H = bnp.measure("H", bnp.DirichletProcess(b, S[np.array([0, 0, 1])]))
    rows(bnp.Mixture(H[np.array([0, 0, 1, 2])]), y)


def topics(y=None):
    gamma, alpha = (numpyro.sample(name, dist.Gamma(3.0, 2.0)) for name in ("gamma", "alpha"))
    G = bnp.measure("G", bnp.DirichletProcess(gamma, bnp.families.Categorical([1, 0.5, 2])), 3)
    with numpyro.plate("docs", 2):
        H = bnp.measure("H", bnp.DirichletProcess(alpha, G))
        numpyro.sample("y", bnp.BagOfWords(H, total_count=np.array([4, 2])), obs=y)


def sticky_chain(y=None):
    gamma, alpha, kappa = (numpyro.sample(n, dist.Gamma(2.0, 1.0)) for n in ("gamma", "a", "kappa"))
    G = bnp.measure("G", bnp.DirichletProcess(gamma, bnp.families.Normal(0, 1, 3, 2)), 3)
    P = bnp.measure("P", bnp.MarkovTransitions(alpha, G, kappa))
    numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=4).expand((2,)), obs=y)


def inverse_gaussian(y=None):
    alpha, base = numpyro.sample("alpha", dist.Gamma(2.0, 1.0)), bnp.families.Normal(0, 1, 3, 2)
    rows(bnp.Mixture(bnp.measure("G", bnp.NormalizedInverseGaussianProcess(alpha, base), 5)), y)


def nested(y=None):
    gamma, a, b = (numpyro.sample(name, dist.Gamma(3.0, 2.0)) for name in ("gamma", "a", "b"))
    G = bnp.measure("G", bnp.DirichletProcess(gamma, bnp.families.Normal(0, 1, 3, 2)), 3)
    Q = bnp.measure("Q", bnp.DirichletProcess(a, bnp.DirichletProcess(b, G)), 3)
    numpyro.sample("y", bnp.NestedMixture(Q, [0, 0, 1, 2]), obs=y)


def genotypes(y=None):
    alpha = numpyro.sample("alpha", dist.Gamma(3.0, 2.0))
    error_rate = numpyro.sample("error_rate", dist.Uniform(0.05, 0.4))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, bnp.families.Bernoulli([1, 2], 1)), 3)
    rows(bnp.Genotype(G, error_rate=error_rate), y)


def features(draws):
    """Bounded functions of every site, and of the data together with the measure."""
    columns = [
        np.tanh(np.reshape(draws[name], (len(draws[name]), -1))[:, :2]) for name in sorted(draws)
    ]
    atoms = draws["G_loc"] if "G_loc" in draws else draws["G_probs"][..., 0]
    centre = np.tanh((draws["G_weights"] * atoms).sum(1, keepdims=True))
    y = np.tanh(draws["y"]).reshape(len(centre), -1)
    table = np.hstack([*columns, centre * y, y[:, :1] * y[:, 1:]])
    return np.c_[table, table**2]


def spatial(y=None):
    gamma, alpha, rate = (numpyro.sample(n, dist.Gamma(4.0, 4.0)) for n in ("gamma", "a", "rate"))
    masses, membership = bnp.regions.lifetimes([0, 1, 3], dist.Exponential(rate))
    base = bnp.families.Normal(0, 1, 3, 2)
    D = bnp.measure("D", bnp.SpatialNormalizedGammaProcess(gamma * masses, membership, base), 30)
    with numpyro.plate("groups", 3):
        H = bnp.measure("H", bnp.DirichletProcess(alpha, D[np.array([0, 0, 1])]))
    rows(bnp.Mixture(H[np.array([0, 0, 1, 2])]), y)


def pooled_features(draws):
    """Pooled atoms are numbered by the engine, so these ignore their order."""
    weights, y = draws["D_weights"], np.tanh(draws["y"])
    centres = np.tanh((weights * draws["D_loc"][:, None]).sum(-1))
    ties = (weights * np.roll(weights, 1, 1)).sum(-1), (weights**2).sum(-1)
    scalars = np.tanh(np.c_[draws["gamma"], draws["a"], draws["rate"]])
    table = np.hstack([scalars, *ties, centres * y[:, 3:], y[:, :1] * y, ties[0] * scalars])
    return np.c_[table, table**2]


def geweke(model, size=30_000, features=features):
    prior = Predictive(model, num_samples=100_000, parallel=True)(KEY)
    y, kernel = prior["y"][0], bnp.AutoGibbs(model, split_merge=1, keep_local=True)

    def step(carry, key):
        state = kernel.sample(carry[0], (carry[1],), {})
        values = {name: state.z[name] for name in kernel.plan.structure.latents}
        y = handlers.trace(handlers.seed(handlers.substitute(model, values), key)).get_trace()["y"][
            "value"
        ]
        return (state, y), {**state.z, "y": carry[1]}

    start = kernel.init(jax.random.key(1), 500, None, (y,), {}), jnp.asarray(y)
    draws = jax.lax.scan(step, start, jax.random.split(jax.random.key(2), size + 500))[1]
    expected = features(prior)
    assert_mean(features(draws)[500:], expected.mean(0), expected.std(0) / len(expected) ** 0.5)


@pytest.mark.parametrize(
    "model",
    [
        pitman_yor,
        base_hyperparameters,
        not_conjugate,
        random_effects,
        read_elsewhere,
        three_levels,
        topics,
        sticky_chain,
        pytest.param(inverse_gaussian, marks=pytest.mark.optimised),
        nested,
        genotypes,
    ],
)
def test_geweke(model):
    geweke(model)


@pytest.mark.optimised
def test_geweke_on_groups_under_a_spatial_process():
    geweke(spatial, features=pooled_features)


def test_geweke_catches_a_missing_jacobian(monkeypatch):
    right = Sweep._log_densities
    monkeypatch.setattr(Sweep, "_log_densities", lambda *args: right(*args)[:-1])
    with pytest.raises(AssertionError, match="z scores"):
        geweke(pitman_yor)
