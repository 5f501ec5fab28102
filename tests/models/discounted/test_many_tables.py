"""Cells with too many tables for the recursion, against Cauchy's integral in float64."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_mean
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import gammaln, logsumexp, softmax

from numpyro_bnp.models.discounted import saddle, stirling

pytestmark = pytest.mark.slow


def on_a_circle(log_f, n, d):
    """A log scale, the terms whose mean is the coefficient of ``z ** n`` in ``f(g(z))``, and g.

    ``g(z) = (1 - (1 - z) ** d) / d`` generates the weights of one table. The rule is exact but for
    the coefficients beyond ``9 n``, which the radius damps.
    """

    def exponent(log_z):
        g = -np.expm1(d * np.log1p(-np.exp(log_z))) / d
        return log_f(g) - n * log_z, g

    best = optimize.minimize_scalar(lambda x: exponent(-np.exp(x))[0], bounds=(np.log(3 / n), 3))
    logs, g = exponent(-np.exp(best.x) + 2j * np.pi * np.arange(8 * n) / (8 * n))
    return logs[0].real, np.exp(logs - logs[0].real), g


def exact_log_stirling(n, t, d):
    top, terms, _ = on_a_circle(lambda g: t * np.log(g), n, d)
    return top + np.log(terms.mean().real) - gammaln(t + 1)


def test_the_oracle_matches_the_recursion():
    n, d, logs = 60, 0.3, np.r_[-np.inf, 0.0, np.full(59, -np.inf)]
    for i in range(1, n):
        logs[1 : i + 2] = logsumexp(
            [logs[: i + 1], logs[1 : i + 2]],
            0,
            [np.ones(i + 1), np.abs(i - d * np.arange(1, i + 2))],
        )
    assert_allclose(exact_log_stirling(n, 20, d), logs[20] - gammaln(n + 1), 1e-9)


#: From nearly all alone to nearly all at one table, which is where the plain saddle point fails.
CELLS = [
    (70_003, 70_000, 0.5),
    (100_000, 70_000, 0.5),
    (200_000, 9_000, 0.001),
    (200_000, 70_000, 0.9),
    (300_000, 70_000, 0.9),
    (300_000, 9_000, 0.8),
    (100_000, 88_000, 0.99),
]


@pytest.mark.parametrize("n, t, d", CELLS)
def test_stirling_numbers(n, t, d):
    def found(d):
        return stirling.log_stirling(np.array([n, 1.0]), np.array([t, 1.0]), d)[0]

    d, step = float(np.float32(d)), 1e-5 * (1 - d)
    value, slope = jax.value_and_grad(found)(d)
    low, exact, high = (exact_log_stirling(n, t, d + x) for x in (-step, 0, step))
    assert_allclose(value, exact, 1e-6)
    assert_allclose(slope, (high - low) / (2 * step), 1e-3, 1.0)
    with jax.enable_x64():
        assert_allclose(found(d), exact, 0, 1 / (t * (1 - d)))


@pytest.mark.parametrize("n, t, d", CELLS)
def test_the_law_of_the_tables(n, t, d):
    d = float(np.float32(d))
    log_rate = np.float32(exact_log_stirling(n, t - 1, d) - exact_log_stirling(n, t, d))
    rate = np.exp(float(log_rate))
    top, terms, g = on_a_circle(lambda g: rate * g, n, d)
    mean, pairs = (((rate * g) ** i * terms).sum().real / terms.sum().real for i in (1, 2))
    total = stirling.log_normalizers(np.array([n]), log_rate, d)
    assert_allclose(total, top + np.log(terms.mean().real), 0, 1e-6 * gammaln(t + 1))
    variance = pairs + mean - mean**2
    tables, log_weights = np.array(
        jax.jit(saddle._TablesOnGrid.of)(float(n), log_rate, d, float(n)), float
    )
    found = [softmax(log_weights) @ (tables - mean) ** i / variance ** (i / 2) for i in (1, 2)]
    assert_allclose(found, [0, 1], 0, 0.01)
    drawn = np.asarray(stirling.draw_tables(KEY, np.full(300, n), log_rate, d), float)
    assert (drawn % 1 == 0).all() and drawn.max() <= n
    assert_mean(np.c_[drawn - mean, (drawn - mean) ** 2], [0, variance])
