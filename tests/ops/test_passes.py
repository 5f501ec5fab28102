"""The forms that passes over rows take on an accelerator, against those of a CPU."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops import chunks, linalg, moments, squares
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.runtime import policy

# Its chunks are so small that these few rows fill several.
SMALL = replace(policy.ACCELERATOR, chunk_numbers=2**16)


def on_both(fn, *args):
    """The leaves of the result in pairs: an accelerator's, and a CPU's."""
    found = []
    for chosen in SMALL, policy.CPU:
        with policy.impose(chosen):
            found.append(jax.tree.leaves(jax.jit(fn)(*args)))
    return zip(*found, strict=True)


def clusters(distance, size=2000, dim=6, count=8):
    rng = np.random.default_rng(0)
    loc, labels = distance * rng.normal(size=(count, dim)), rng.integers(count, size=size)
    whiten = np.eye(dim) + np.tril(rng.normal(0, 0.2, (count, dim, dim)))
    x = loc[labels] + rng.normal(size=(size, dim))
    return np.float32(whiten), np.float32(loc), np.float32(x), labels


@pytest.mark.parametrize("members, width", [(1, 40), (16, 40), (3, 2**12), (16, 2**20)])
def test_a_batch_shares_the_scratch_of_one_chunk(members, width):
    lengths = []

    def total(x):
        def add(total, chunk, fresh):
            lengths.append(len(chunk))
            return total + (chunk * fresh).sum()

        return chunks.fold_rows(add, 0, x, width)

    x = np.arange(members * 5003, dtype=np.int32).reshape(members, -1)
    with policy.impose(SMALL):
        assert (chunks.side_by_side(total, (0,))(x) == x.sum(1)).all()
    assert max(lengths) <= max(SMALL.chunk_numbers // (members * width), 1)


def test_a_batch_takes_one_branch_and_is_right_if_any_member_needs_the_slow_one():
    near, far = clusters(1.0), clusters(1e3)
    whiten, loc, x = (np.stack(pair) for pair in zip(near[:3], far[:3], strict=True))
    with policy.impose(SMALL):
        batched = jax.jit(jax.vmap(squares.whitened_squares))
        assert "cond[" in str(batched.trace(whiten, loc, x).jaxpr)
        found = batched(whiten, loc, x)
    gaps = np.float64(x)[:, None] - loc[:, :, None]
    exact = np.square(np.einsum("bkij,bknj->bkni", whiten, gaps)).sum(-1)
    assert_allclose(found, exact, rtol=1e-3, atol=3e-3)


def test_moments_are_mended_where_they_would_cancel():
    """Three clusters lie near the centre, and the rest are far and share their rows in pairs."""
    _, loc, x, labels = clusters(1e4)
    x = np.where(labels[:, None] < 3, x - loc[labels], x)
    x = np.float32(np.where(labels[:, None] < 3, x + x[labels >= 3].mean(0), x))
    hard = np.float32(labels == np.arange(9)[:, None])
    soft = np.r_[0.7 * hard, 0.3 * hard[3:8]]
    with policy.impose(SMALL):
        found = jax.jit(moments.full_moments)(x, soft, 0.0)
        by_label = jax.jit(moments.full_moments_by_label, static_argnums=2)(x, labels - 1, 8)
        diagonal = moments.moments_by_label(x, np.ones_like(x), labels - 1, 8)
    for k in range(8):
        scatter = np.cov(np.float64(x[labels == k]).T, ddof=0) * (labels == k).sum()
        assert_allclose(found.scatter[k], 0.7 * scatter, atol=0.05)
        assert_allclose(found.mean[k], np.float64(x[labels == k]).mean(0), atol=5e-3)
        if k:
            assert_allclose(by_label.scatter[k - 1], scatter, atol=0.05)
            assert_allclose(diagonal.scatter[k - 1], np.diag(scatter), atol=0.05)
    assert not found.scatter[8].any() and not by_label.scatter[7].any()


def test_gradients_pass_through_the_slow_branches():
    whiten, loc, x, labels = clusters(100.0, size=600)
    weights = np.float32(labels == np.arange(8)[:, None])

    def loss(whiten, loc, x):
        found = squares.whitened_squares(whiten, loc, x)
        mixed = linalg.log_matmul(-found.T, -jnp.abs(loc))
        return mixed.sum() + jnp.square(moments.full_moments(x, weights, 0.0).scatter).mean()

    for found, expected in on_both(jax.grad(loss, (0, 1, 2)), whiten, loc, x):
        assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("surveyed", [True, False])
def test_rows_with_gaps_have_the_same_scores_and_statistics(surveyed):
    whiten, loc, x, labels = clusters(3.0, size=300, dim=4, count=3)
    missing = np.random.default_rng(1).random(x.shape) < [0.3, 0.3, 0.3, 0]
    rows = Rows(np.where(missing, 1e6, x), missing=missing)
    rows = rows._replace(gaps=Gaps.of(missing) if surveyed else None)
    prior = bnp.families.MultivariateNormal(np.zeros(4), 1, 6, np.eye(4)).expand((3,))
    weights = 0.1 + jnp.float32(labels == np.arange(3)[:, None])

    def passes(loc, rows):
        def scores(loc):
            return prior.replace(loc=loc, scale_tril=whiten).expected_log_likelihood(rows)

        statistics = prior.expected_statistics(
            prior.replace(loc=loc, scale_tril=whiten), rows, weights
        )
        return scores(loc), statistics, jax.grad(lambda loc: scores(loc).mean())(loc)

    for found, expected in on_both(passes, loc, rows):
        assert_allclose(found, expected, rtol=2e-4, atol=2e-3)
