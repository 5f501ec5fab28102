"""The draw of the tokens' topics, and the paths that a large vocabulary takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import numpyro_bnp as bnp
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.families.predictors import CategoryPredictor
from numpyro_bnp.models.topics.tallies import draw_tallies
from numpyro_bnp.ops import sticks


@pytest.mark.parametrize("size", [1, 5, 203])
def test_each_entry_is_multinomial_even_for_a_word_that_would_underflow(size):
    rng, x = np.random.default_rng(0), np.array([[20_000, 0, 20_000], [0, 0, 0], [1, 20_000, 0]])
    topics, weights = rng.uniform(0.1, 1, (3, size)), rng.uniform(0.1, 1, (3, size))
    topics[2] *= 20 * jnp.finfo(jnp.result_type(float)).tiny
    weights[:, 1::3] = 0
    weights /= weights.sum(1, keepdims=True)
    draw = jax.jit(draw_tallies, static_argnums=4)
    drawn = draw(jax.random.key(0), bnp.as_counts(x), topics, weights, int(x.sum()))
    found = np.zeros((3, 3, size))
    np.add.at(found, tuple(np.asarray(drawn.tokens)), 1)
    assert_array_equal(found.sum(2), x)
    assert_array_equal(found.sum(1), drawn.documents)
    assert_array_equal(found.sum(0), drawn.words)
    assert not found[..., 1::3].any()
    for document, word in np.argwhere(x > 1) if size > 1 else ():
        mass = weights[document] * (topics[word] / topics[word].max())
        expected = 20_000 * mass[mass > 0] / mass.sum()
        assert stats.chisquare(found[document, word, mass > 0], expected).pvalue > 1e-4


def test_tables_too_large_to_index_are_refused():
    topics, weights = (jax.ShapeDtypeStruct((rows, 2**16), "float32") for rows in (2**17, 1))
    with pytest.raises(ValueError, match="truncation of 65536 is too large.*Lower it"):
        jax.eval_shape(draw_tallies, jax.random.key(0), bnp.as_counts([[1, 2]]), topics, weights)


def test_a_large_vocabulary_has_the_same_closed_forms():
    rng = np.random.default_rng(0)
    c, counts = rng.uniform(0.01, 1, 6000), rng.poisson(0.5, (3, 6000)).astype(float)
    score = jax.jit(lambda c: bnp.families.Categorical(c).log_marginal({"counts": counts}))
    exact = (special.gammaln(c + counts) - special.gammaln(c)).sum(1)
    exact -= special.gammaln(c.sum() + counts.sum(1)) - special.gammaln(c.sum())
    assert_allclose(score(c), exact, rtol=1e-5)
    probs = rng.dirichlet(np.full(6000, 5.0), 3)
    assert_allclose(sticks.log_weights(sticks.logits(probs)), np.log(probs), atol=1e-4)


@pytest.mark.parametrize("same_symbol", [True, False])
def test_predictors_side_by_side_each_count_their_own_symbol(same_symbol):
    counts, symbols = np.arange(6.0).reshape(3, 2), np.array([2, 2 if same_symbol else 0])

    def update(counts, symbol, count):
        return CategoryPredictor(counts, counts.sum()).updated(Rows(symbol), count).counts

    each = jax.vmap(update, (1, None if same_symbol else 0, 0), 1)
    found = each(counts, symbols[0] if same_symbol else symbols, np.array([10.0, 20.0]))
    assert_array_equal(found, counts + np.eye(3)[:, symbols] * [10, 20])
