import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, log_prob_labels, speculating
from numpy.testing import assert_allclose
from scipy import special, stats

from numpyro_bnp.ops import chunks, draws, gaussian, linalg, moments, squares, sticks
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.keys import fold_in, sampler_key, split_key
from numpyro_bnp.ops.special import betaln, digamma, gammaln, log_rising
from numpyro_bnp.runtime import compiled


@pytest.mark.parametrize("a", [1e-8, 1e-3, 0.3, 1.0, 7.5, 1e6])
def test_log_gamma_has_the_right_mean_and_mean_gradient(a):
    values, slopes = jax.jvp(
        lambda a: draws.log_gamma(KEY, a), [jnp.full(40_000, a)], [jnp.ones(40_000)]
    )
    assert_mean(values, special.digamma(a), 2e-7 * abs(special.digamma(a)))
    if a < 1e6:
        assert_mean(slopes, special.polygamma(1, a))
    if a > 0.1:
        assert stats.kstest(np.asarray(values, float), stats.loggamma(a).cdf).pvalue > 1e-4


@pytest.mark.parametrize("speculates, size", [(False, 400_000), (True, 80_000), (True, 40_000)])
def test_log_gamma_redraws_what_it_rejects_in_a_large_array(speculates, size):
    a = np.array([[1e-6], [0.3], [50.0]])
    with speculating(speculates):
        values = np.asarray(draws.log_gamma(KEY, np.repeat(a, size, 1)), float)
    for row, shape in zip(values[1:], a[1:, 0], strict=True):
        assert stats.kstest(row, stats.loggamma(shape).cdf).pvalue > 1e-4
    assert_mean(values[0], special.digamma(1e-6))


@pytest.mark.parametrize("wide", [False, True])
def test_the_beta_function_and_its_slope_match_scipy(wide):
    a, b = np.meshgrid(*[np.r_[1e-26, 1e-5, 0.3, 1, 2, 7.9, 8, 8.1, 50, 3e3]] * 2)
    with jax.enable_x64(wide):
        values, slopes = jax.vmap(jax.value_and_grad(betaln))(a.ravel(), b.ravel())
    slope, error = special.digamma(a) - special.digamma(a + b), 1e-11 if wide else 1e-5
    np.testing.assert_allclose(values, special.betaln(a, b).ravel(), error, error)
    np.testing.assert_allclose(slopes, slope.ravel(), error, error)
    np.testing.assert_allclose(betaln(0.5, 1e9), special.betaln(0.5, 1e9), 1e-6)


@pytest.mark.parametrize("size", [4, 200])
def test_categorical_inverts_the_cdf_and_skips_impossible_labels(size):
    probs = np.zeros(size)
    probs[1:3] = 0.25, 0.75
    u = jnp.array([2.0**-24, 0.2, 0.3, 1 - 2.0**-24])
    assert draws.categorical(u, jnp.log(probs)[:, None]).tolist() == [1, 1, 2, 2]


def test_counts_probability_keeps_its_digits_in_the_millions():
    counts = np.array([5e6, 0, 3e6, 12, 0])
    ways = special.gammaln(counts.sum() + 1) - special.gammaln(counts + 1).sum()
    found = sticks.log_prob_counts(jnp.full(4, 0.7), jnp.full(4, 2.5), counts)
    assert_allclose(found, log_prob_labels(counts, 0.7, 2.5) + ways, atol=1e-3)


@pytest.mark.parametrize("sizes", [[0.0, 5, 1, 2], [0.0, 2, 0, 1]])
def test_order_proposal_matches_its_density(sizes):
    a, b, sizes = jnp.full(3, 0.6), jnp.array([0.9, 3.0, 0.4]), jnp.array(sizes)
    orders = jax.vmap(lambda k: sticks.draw_order(k, a, b, sizes))(jax.random.split(KEY, 40_000))
    options = jnp.array(sorted(set(itertools.permutations(sizes.tolist()))))
    probs = np.exp(jax.vmap(lambda s: sticks.log_prob_order(a, b, s))(options))
    assert_allclose(probs.sum(), 1, rtol=1e-5)
    assert_mean((sizes[orders][:, None] == options).all(-1), probs)


def test_order_proposal_is_exact_for_pitman_yor_while_the_last_atom_is_empty():
    a, b = sticks.pitman_yor(np.array(-0.2), np.array(0.4), 6)
    options = np.array([[*p, 0] for p in set(itertools.permutations([4.0, 2, 1, 0, 0]))])
    gaps = [log_prob_labels(s, a, b) - sticks.log_prob_order(a, b, s) for s in options]
    assert np.ptp(gaps) < 1e-5


@pytest.mark.parametrize("size", [1, 16, 17, 1003])
def test_chunks_visit_each_row_once(size):
    x = jnp.arange(size)
    assert_allclose(chunks.map_rows(lambda c: 2 * c, x, 2**21), 2 * x)

    def add(total, chunk, fresh):
        return total + (chunk * fresh).sum()

    assert chunks.fold_rows(add, 0, x, 2**21) == x.sum()
    assert chunks.fold_rows(add, 0, x, 2**21, jnp.array(size // 2)) == x[: size // 2].sum()


@pytest.mark.parametrize("distance", [1.0, 1e4])
def test_moments_keep_tight_clusters_far_apart(distance):
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=6000)
    x = np.float32(distance * rng.normal(size=(6, 4))[labels] + rng.normal(size=(6000, 4)))
    weights = np.float32(labels == np.arange(7)[:, None])
    halves = [moments.full_moments(x[s], weights[:, s], 0.0) for s in np.s_[:3000, 3000:]]
    full = halves[0].merge(halves[1])
    each = moments.diagonal_moments(x, weights, jnp.ones_like(x), 0.0)
    for k in range(6):
        scatter = np.cov(np.float64(x[labels == k]).T, ddof=0) * (labels == k).sum()
        assert_allclose(full.scatter[k], scatter, atol=0.2)
        assert_allclose(each.scatter[k], np.diag(scatter), atol=0.2)
    assert not np.any(full.scatter[6])


@pytest.mark.parametrize("distance", [1.0, 10.0, 30.0, 1e3])
def test_squares_keep_tight_clusters_far_apart(distance):
    rng = np.random.default_rng(0)
    loc = np.float32(distance * rng.normal(size=(6, 4)))
    whiten = np.float32(np.eye(4) + np.tril(rng.normal(0, 0.3, (6, 4, 4))))
    x = np.float32(loc[rng.integers(6, size=600)] + rng.normal(size=(600, 4)))
    exact = np.square(np.einsum("kij,knj->kni", whiten, np.float64(x) - loc[:, None])).sum(-1)
    assert_allclose(squares.whitened_squares(whiten, loc, x), exact, rtol=1e-3, atol=3e-3)
    scales, seen = whiten[:, 3] + 1, np.float32(rng.random(x.shape) < 0.9)
    exact = np.square((np.float64(x) - loc[:, None]) * scales[:, None] * seen).sum(-1)
    assert_allclose(squares.scaled_squares(scales, loc, x, seen), exact, rtol=1e-3, atol=3e-3)


def test_cholesky_update_and_triangularize_agree_with_numpy():
    rng = np.random.default_rng(0)
    a, v = rng.normal(size=(4, 9)), rng.normal(size=4)
    tril = np.linalg.cholesky(a @ a.T)
    expected = np.linalg.cholesky(a @ a.T + np.outer(v, v))
    assert_allclose(linalg.cholesky_update(jnp.array(tril), jnp.array(v)), expected, atol=1e-5)
    assert_allclose(linalg.triangularize(jnp.array(a)), tril.T, atol=1e-5)


def test_conditioning_a_normal_agrees_with_the_covariance_formulas():
    rng = np.random.default_rng(0)
    tril, loc, x = (
        np.tril(rng.normal(size=(4, 4)), -1) + np.eye(4),
        rng.normal(size=4),
        rng.normal(size=4),
    )
    cov, gap = tril @ tril.T, np.array([True, False, True, False])
    whiten, gaps = jnp.array([np.linalg.inv(tril)]), Gaps.of(gap[None])
    found = jax.tree.map(
        lambda x: x[0, ..., 0], gaussian.condition(whiten, loc[None], x[None], gaps)
    )
    seen = cov[~gap][:, ~gap]
    slope = cov[gap][:, ~gap] @ np.linalg.inv(seen)
    assert_allclose(
        found.log_prob, stats.multivariate_normal(loc[~gap], seen).logpdf(x[~gap]), 1e-5
    )
    assert_allclose(found.mean[gap], loc[gap] + slope @ (x - loc)[~gap], atol=1e-5)
    spread = np.asarray(found.factor @ found.factor.T)
    assert_allclose(spread[gap][:, gap], cov[gap][:, gap] - slope @ cov[~gap][:, gap], atol=1e-5)


@pytest.mark.parametrize("x", [1e-20, 0.01, 1.0, 7.9, 8.0, 300.0, 1e7])
def test_the_gamma_functions_agree_with_scipy(x):
    n, x = np.array([0.0, 0.5, 3.0, 9.0, 1e6]), jnp.array(x)
    assert_allclose(gammaln(x), special.gammaln(float(x)), 2e-6, 1e-5)
    assert_allclose(digamma(x), special.digamma(float(x)), 2e-6, 2e-6)
    expected = special.gammaln(float(x) + n) - special.gammaln(float(x))
    assert_allclose(log_rising(x, n), expected, 2e-6, 1e-5)


@pytest.mark.parametrize("size", [1, 2, 12, 100_003])
def test_a_tour_visits_every_row_once(size):
    assert (np.sort(draws.tour(jnp.array([0.999, 0.999]), size)) == np.arange(size)).all()


def test_a_program_is_compiled_once_for_any_data_and_never_stale():
    def scaled(data, factor):
        return compiled.jit(lambda x: factor * x * data)(np.float32(2))

    assert scaled(np.ones(5), 3).tolist() == [6] * 5
    programs = set(compiled._programs.values())
    assert scaled(np.arange(5.0), 3).tolist() == [0, 6, 12, 18, 24]
    assert set(compiled._programs.values()) == programs
    assert scaled(np.ones(5), 4).tolist() == [8] * 5
    pair = np.float32(1), np.float32(2)
    assert [compiled.jit(lambda *x, i=i: -x[i])(*pair) for i in range(2)] == [-1, -2]
    for data in np.ones(500), np.zeros(500):  # JAX keeps an inner jit's arrays out of the text
        inner = jax.jit(lambda x, data=data: (x * data).max())
        assert compiled.jit(lambda x, inner=inner: inner(x))(np.float32(1)) == data[0]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_the_unrolled_generator_gives_jaxs_own_bits(kind, wide):
    def draws(key, ours):
        split, fold = (split_key, fold_in) if ours else (jax.random.split, jax.random.fold_in)
        cast = sampler_key if ours else lambda key: key
        (key,) = split(key, 1)
        keys = split(fold(key, jax.random.bits(cast(key), (), "uint32")), (2, 3))
        many = jax.vmap(lambda key: jax.random.normal(cast(key), (3, 5)))(keys[1])
        return (
            jax.random.key_data(keys),
            many,
            jax.random.poisson(keys[0, 0], 9.0) if kind != "rbg" else 0,
        )

    with jax.enable_x64(wide):
        key = jax.random.key(7, impl=kind)
        ours, theirs = (jax.jit(draws, static_argnums=1)(key, flag) for flag in (True, False))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
