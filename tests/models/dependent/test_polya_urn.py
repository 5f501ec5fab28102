"""The nonparametric relaxation of a GLM."""

import itertools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_mean, fit, vi
from numpyro.infer import NUTS
from scipy import stats

import numpyro_bnp as bnp

X, Y = np.array([0, 1, 0, 0, 1, 2, 0]), np.array([2, 0, 2, 1, 0, 3, 2])


def oracle(a, rates, x, y):
    """For counts, the rows of a group are Dirichlet-multinomial."""
    total = 0.0
    for i in range(len(y)):
        before = y[:i][x[:i] == x[i]]
        new = a[x[i]] * stats.poisson.pmf(y[i], rates[x[i]])
        total = total + np.log((new + (before == y[i]).sum()) / (a[x[i]] + len(before)))
    return total


A, RATES = np.array([0.5, 2.0, 7.0]), np.array([1.5, 0.4, 3.0])


def urn(**options):
    return bnp.PolyaUrn(A[X], dist.Poisson(RATES[X]), X, **options)


def test_the_density_is_the_urns_whether_traced_or_not():
    expected = oracle(A, RATES, X, Y)
    np.testing.assert_allclose(urn().log_prob(Y), expected, rtol=1e-5)
    traced = jax.jit(lambda x, y: bnp.PolyaUrn(A[X], dist.Poisson(RATES[X]), x).log_prob(y))
    np.testing.assert_allclose(traced(X, Y), expected, rtol=1e-5)
    rest = np.array([oracle(A, RATES, np.delete(X, i), np.delete(Y, i)) for i in range(7)])
    np.testing.assert_allclose(urn().log_prob_pointwise(Y), expected - rest, rtol=1e-4)
    gap = urn(missing=np.arange(7) == 2)
    np.testing.assert_allclose(gap.log_prob(np.where(gap.missing, np.nan, Y)), rest[2], rtol=1e-5)
    np.testing.assert_allclose(gap.log_prob_pointwise(Y, True)[2], expected - rest[2], rtol=1e-4)


def test_it_tends_to_the_glm():
    base = dist.Poisson(RATES[X])
    gaps = [bnp.PolyaUrn(a, base, X).log_prob(Y) - base.log_prob(Y).sum() for a in (1e2, 1e3, 1e9)]
    np.testing.assert_allclose(gaps[0] / gaps[1], 10, rtol=0.05)
    assert abs(gaps[2]) < 1e-4


def test_draws_and_imputations_follow_the_density():
    make = lambda **kw: bnp.PolyaUrn(1.0, dist.Bernoulli(0.3), [0, 0, 1, 0], **kw)  # noqa: E731
    values = np.array(list(itertools.product([0, 1], repeat=4)))
    probs = np.exp(make().log_prob(values))
    assert_mean((np.asarray(make().sample(KEY, (20_000, 1))) == values).all(-1), probs)
    gaps = make(missing=[True, True, False, False])
    filled = jax.vmap(lambda k: gaps.impute(k, [np.nan, 0, 0, 1]))(jax.random.split(KEY, 20_000))
    probs *= (values[:, 2:] == [0, 1]).all(1)
    assert_mean((np.asarray(filled)[:, None] == values).all(-1), probs / probs.sum())


def test_a_continuous_base_counts_a_tie_as_a_probability():
    log_prob = bnp.PolyaUrn(2.0, dist.Normal(), [0, 0, 0]).log_prob([0.5, 0.5, 1.0])
    np.testing.assert_allclose(np.exp(log_prob), stats.norm.pdf([0.5, 1]).prod() / 3 / 2, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [bnp.AutoGibbs, NUTS, bnp.NaturalSVI])
def test_every_engine_fits_the_coefficients(engine):
    def model(y):
        b = numpyro.sample("b", dist.Normal().expand([2]).to_event(1))
        base = dist.Poisson(jax.numpy.exp(b[0] * X))
        numpyro.sample("y", bnp.PolyaUrn(jax.numpy.exp(b[1] + X), base, X), obs=y)

    b = np.stack(np.meshgrid(*[np.linspace(-6, 6, 201)] * 2)).reshape(2, -1)
    levels = np.arange(3)[:, None]
    with np.errstate(divide="ignore"):
        fits = oracle(np.exp(b[1] + levels), np.exp(b[0] * levels), X, Y)
    mass = np.exp(fits - (b**2).sum(0) / 2)
    if engine is bnp.NaturalSVI:
        result = vi(model, Y, steps=2000)
        draws = result.sample_posterior(KEY, 4000)["b"]
        np.testing.assert_allclose(draws.mean(0), b @ mass / mass.sum(), atol=0.15)
    else:
        result = fit(engine(model), Y, warmup=500, draws=8000)
        assert_mean(result.get_samples()["b"], b @ mass / mass.sum())
    assert bnp.to_arviz(result).log_likelihood["y"].shape[2:] == (7,)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="base must be equal in rows with equal covariates"):
        bnp.PolyaUrn(1.0, dist.Poisson(np.arange(1.0, 8)), X)
    with pytest.raises(ValueError, match="out of the plate"):
        urn().expand((7,))
    with pytest.raises(ValueError, match="must be finite.*missing="):
        urn().log_prob(np.where(X, Y, np.nan))
    with pytest.raises(ValueError, match="must be a whole number"):
        urn().log_prob(Y + 0.5)


def test_new_rows_are_predicted_given_the_fitted_ones_of_their_name():
    def model(place, y=None):
        rate = numpyro.sample("rate", dist.LogNormal(0.0, 0.01))
        numpyro.sample("y", bnp.PolyaUrn(2.0, dist.Poisson(rate), place), obs=y)

    place, y = np.repeat(["a", "b", "c"], [8, 2, 3]), np.repeat([20, 30, 40], [8, 2, 3])
    fitted = vi(model, place, y, steps=1)
    new = fitted.predict(KEY, ["c", "b"])["y"]
    assert_mean(new == [40, 30], [3 / 5, 2 / 4])
    assert (fitted.predict(KEY)["y"] < 20).all()
