"""Each family against SciPy, and against the identities that conjugacy implies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, student_marginal
from numpy.testing import assert_allclose
from scipy import stats

from numpyro_bnp import families
from numpyro_bnp.core import kernels
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.families.multivariate_normal import ShearedNormal

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 2)), RNG.normal(1, 2, size=(6, 3))
SCALE = np.array([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 3]])
PRECISION = np.array([[0.5, 0.2], [0.2, 0.4]])
COUNTS = RNG.poisson(3, size=(6, 3))
C = np.array([0.5, 1.0, 2.0])


def wishart_marginal(y, loc=C, precision=0.3, df=5.0, scale=SCALE):
    total = 0
    for row in y:
        shape = scale * (precision + 1) / precision / (df - 2)
        total += stats.multivariate_t(loc, shape, df=df - 2).logpdf(row)
        scale = scale + precision / (precision + 1) * np.outer(row - loc, row - loc)
        loc, precision, df = (precision * loc + row) / (precision + 1), precision + 1, df + 1
    return total


def sequentially(y, log_predictive):
    return sum(np.sum(log_predictive(row, y[:i].sum(0), i)) for i, row in enumerate(y))


def multinomial_marginal(y):
    return sequentially(
        y, lambda row, s, i: stats.dirichlet_multinomial(C + s, row.sum()).logpmf(row)
    )


def regression_marginal(y, x=X):
    shape = 1.5 / 3 * (np.eye(len(y)) + x @ np.linalg.inv(PRECISION) @ x.T)
    return stats.multivariate_t(x @ C[:2], shape, df=6).logpdf(y)


def matrix_marginal(y, covariates=X, loc=SCALE[:, :2], df=5.0):
    """By the chain rule, each row is Student given those before it."""
    total, precision, scale = 0, PRECISION, SCALE
    for x, row in zip(covariates, y, strict=True):
        spread, gap = 1 + x @ np.linalg.solve(precision, x), row - loc @ x
        total += stats.multivariate_t(0 * gap, scale * spread / (df - 2), df=df - 2).logpdf(gap)
        precision, scale, df = (
            precision + np.outer(x, x),
            scale + np.outer(gap, gap) / spread,
            df + 1,
        )
        loc = loc + np.outer(gap, np.linalg.solve(precision, x))
    return total


CASES = {
    "normal": (families.Normal(0, 0.1, 2, 1), Y[:, 0], student_marginal),
    "diagonal": (
        families.DiagonalNormal(C, 0.1, 2, C),
        Y,
        lambda y: sum(student_marginal(y[:, j], loc=C[j], rate=C[j]) for j in range(3)),
    ),
    "multivariate": (families.MultivariateNormal(C, 0.3, 5, SCALE), Y, wishart_marginal),
    "sheared": (
        ShearedNormal(
            families.MultivariateNormal(C, 0.3, 5, SCALE), np.tri(3) - np.eye(3, k=-2) * 3
        ),
        Y,
        wishart_marginal,
    ),
    "poisson": (
        families.Poisson(C, 0.5),
        COUNTS,
        lambda y: sequentially(
            y, lambda r, s, i: stats.nbinom(C + s, (i + 0.5) / (i + 1.5)).logpmf(r)
        ),
    ),
    "bernoulli": (
        families.Bernoulli(C, 1.5),
        COUNTS % 2,
        lambda y: sequentially(
            y, lambda r, s, i: stats.bernoulli((C + s) / (C + 1.5 + i)).logpmf(r)
        ),
    ),
    "categorical": (
        families.Categorical(C),
        COUNTS[:, 0] % 3,
        lambda y: multinomial_marginal(np.eye(3)[y]),
    ),
    "multinomial": (families.Multinomial(C), COUNTS, multinomial_marginal),
    "regression": (
        families.LinearRegression(C[:2], PRECISION, 3, 1.5),
        Y[:, 0],
        regression_marginal,
    ),
    "responses": (
        families.MultivariateRegression(SCALE[:, :2], PRECISION, 5, SCALE),
        Y,
        matrix_marginal,
    ),
}
each_family = pytest.mark.parametrize("family, y, marginal", CASES.values(), ids=CASES)


def rows_of(family, y):
    return Rows(jnp.asarray(y), jnp.asarray(X) if family.takes_covariates else None)


PREDICTED = {name: case for name, case in CASES.items() if case[0].has_predictor()}


@pytest.mark.parametrize("family, y, marginal", PREDICTED.values(), ids=PREDICTED)
def test_a_predictor_takes_rows_in_and_out(family, y, marginal):
    """Its scores multiply to the marginal, and a row scores the same whether it is held or not."""

    def join(predictor, row):
        joined = predictor.updated(row, 1.0)
        ways = (predictor, 0.0), (joined, 1.0), (joined.updated(row, -1.0), 0.0)
        return joined.updated(row, 0.0), jnp.stack([p.score(row, own)[0] for p, own in ways])

    scores = jax.jit(
        lambda: jax.lax.scan(
            join, jax.tree.map(jnp.asarray, family).predictor(), rows_of(family, y)
        )[1]
    )()
    assert_allclose(scores.sum(0), marginal(y), rtol=1e-4)


def draw(prior, law, key, values=None):
    """Atoms from ``law``, their latent sites, and the log density of those sites."""
    sites, log_probs = {}, []

    def sample(name, d):
        sites[name] = values[name] if values else d.sample(jax.random.fold_in(key, len(sites)))
        log_probs.append(d.log_prob(sites[name]))
        return sites[name]

    return prior.atoms(sample, law), sites, sum(log_probs)


@each_family
def test_marginal_likelihood(family, y, marginal):
    family, rows = family.expand((1,)), rows_of(family, y)

    @jax.jit
    def routes(first):
        whole, a, b = (family.statistics(rows, w) for w in (jnp.ones((1, 6)), first, 1 - first))
        half = family.rescale(whole, 0.5)
        empty = family.statistics(rows, 0 * first)
        options = (
            whole,
            family.merge(a, b),
            family.merge(half, half),
            family.merge(empty, whole),
            empty,
        )
        return jnp.concatenate([family.log_marginal(s) for s in options])

    expected = [marginal(y)] * 4 + [0]
    assert_allclose(routes(jnp.array([[1.0, 0, 1, 0, 0, 0]])), expected, rtol=1e-5, atol=1e-5)


@each_family
def test_posterior_obeys_bayes_rule_and_its_expectations(family, y, marginal):
    prior, rows = family.expand((20_000,)), rows_of(family, y)

    @jax.jit
    def run():
        law = prior.posterior(prior.statistics(rows, jnp.ones((20_000, 6))))
        atoms, sites, log_posterior = draw(prior, law, KEY)
        table = prior.log_likelihood(atoms, rows)
        evidence = table.sum(1) + draw(prior, prior, KEY, sites)[2] - log_posterior
        slow = kernels.log_likelihood(family.kernel, atoms, rows)
        return table, slow, evidence, law.expected_log_likelihood(rows)[0]

    table, slow, evidence, expected = run()
    assert_allclose(table, slow, rtol=1e-4, atol=1e-4)
    assert_allclose(evidence, marginal(y), atol=2e-3)
    assert_mean(table, expected)


def test_wishart_coordinates_have_the_prior_and_a_normalised_density():
    prior = families.MultivariateNormal(C, 0.3, 12, SCALE).expand((40_000,))
    other = families.MultivariateNormal(C, 0.3, 13, 1.1 * SCALE + 0.1).expand((40_000,))
    atoms, sites, log_prob = jax.jit(draw)(prior, prior, KEY)
    assert_mean(atoms["scale_tril"] @ atoms["scale_tril"].mT, SCALE / 8)
    assert_mean((atoms["loc"] - C) ** 2, np.diag(SCALE) / 8 / 0.3)
    assert_mean(np.exp(jax.jit(draw)(prior, other, KEY, sites)[2] - log_prob), 1)


@pytest.mark.parametrize("name", ["diagonal", "multivariate", "poisson", "bernoulli"])
def test_missing_features_are_marginalised(name):
    family, y, _ = CASES[name]
    prior, missing = family.expand((4,)), np.random.default_rng(0).random(y.shape) < 0.4
    rows = Rows(jnp.asarray(y), missing=jnp.asarray(missing))
    atoms = jax.jit(draw)(prior, prior, KEY)[0]
    found = jax.jit(prior.log_likelihood)(atoms, rows)
    assert_allclose(found, kernels.log_likelihood(family.kernel, atoms, rows), rtol=1e-4, atol=1e-4)
    other = rows._replace(value=jnp.where(missing, 1, y))
    assert_allclose(prior.log_likelihood(atoms, other), found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["normal", "diagonal", "multivariate", "regression", "responses"])
@pytest.mark.parametrize("unit, offset", [(1e-6, 0), (1e6, 0), (1, 1e3)])
def test_from_data_ignores_units_and_offsets(name, unit, offset):
    kind, y = type(CASES[name][0]), CASES[name][1]
    x = np.c_[np.ones(6), X[:, 0]]

    def score(y, x):
        extra = [x] * kind.takes_covariates
        family = kind.from_data(y, *extra, width=0.4).expand((1,))
        rows = Rows(jnp.asarray(y), *map(jnp.asarray, extra))
        return family.log_marginal(family.statistics(rows, jnp.array([[1.0, 1, 0, 1, 0, 1]])))

    moved = score(y * unit + offset, x * [1, unit] + [0, offset]) + 4 * y[0].size * np.log(unit)
    assert_allclose(moved, score(y, x), atol=2e-3)


@pytest.mark.parametrize("kind", [families.DiagonalNormal, families.MultivariateNormal])
def test_from_data_takes_constant_columns_and_gaps(kind):
    y = np.c_[Y[:, 0], np.full(6, 1e7), np.zeros(6)]
    gappy = y.copy()
    gappy[0, 0] = np.nan
    family = kind.from_data(gappy.tolist(), width=0.4).expand((1,))
    assert np.isfinite(family.log_marginal(family.statistics(Rows(jnp.array(y)), jnp.ones((1, 6)))))


def test_from_data_of_discrete_families_centres_on_the_data():
    poisson = families.Poisson.from_data(COUNTS, width=1.0)
    assert_allclose(poisson.concentration / poisson.rate, COUNTS.mean(0))
    assert_allclose(families.Bernoulli.from_data([1, 1, 1, 0]).concentration1, 2 * 4 / 6)
    assert_allclose(families.Categorical.from_data([0, 0, 2]).concentration, [1.5, 0.5, 1])
    assert families.Multinomial.from_data([[1, 2], [3, 0]]).total_count == 3


def test_poisson_keeps_its_digits_for_large_counts():
    counts, rate = np.array([0, 1e6, 1.002e6]), np.array([1.001e6])
    found = families.Poisson(1, 1).log_likelihood(
        {"rate": jnp.array(rate)}, Rows(jnp.array(counts))
    )
    assert_allclose(found[0], stats.poisson(rate).logpmf(counts), rtol=1e-4)
