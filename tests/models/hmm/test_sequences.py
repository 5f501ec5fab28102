"""The infinite hidden Markov model: its distribution, and what follows a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, assert_mean, trace
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive, log_likelihood
from scipy import stats

import numpyro_bnp as bnp

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
INITIAL, MEANS = np.array([0.5, 0.3, 0.2]), np.array([-2.0, 0.0, 3.0])
MATRIX = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.4, 0.1, 0.5]])
LENGTHS, Y = np.array([1, 7, 40]), np.random.default_rng(0).normal(0, 2, size=(3, 40))


def transitions(matrix=MATRIX, means=MEANS):
    with bnp.handlers.fix(name="G0", weights=INITIAL, atoms=means):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, dist.Normal()))
    with bnp.handlers.fix(name="P", weights=matrix):
        return bnp.measure("P", bnp.MarkovTransitions(np.ones(np.shape(matrix)[:-2]), G0))


def known(y, lengths=None, missing=None, x=None):
    kernel = dist.Normal if x is None else lambda mean, x: dist.Normal(mean + 0.5 * x)
    options = {"lengths": lengths, "missing": missing, "covariates": x}
    chain = bnp.HiddenMarkov(transitions(), kernel, num_steps=np.shape(y)[-1], **options)
    numpyro.sample("y", chain, obs=y)


def filtered(y, matrix=MATRIX):
    """The log density of each step, and the law of the state after the last."""
    law, steps = INITIAL, []
    for value in y:
        law = law * (1 if np.isnan(value) else stats.norm(MEANS).pdf(value))
        steps.append(np.log(law.sum()))
        law = law / law.sum() @ matrix
    return np.array(steps), law


def test_unequal_sequences_add_up_whatever_the_padding_holds():
    y = np.where(np.arange(40) < LENGTHS[:, None], Y, np.inf)
    y[2, 10:13] = np.nan

    def chain(matrix, means):
        P = transitions(matrix, means)
        return bnp.HiddenMarkov(P, dist.Normal, num_steps=40, lengths=LENGTHS, missing=np.isnan(y))

    expected = [filtered(row[:n])[0].sum() for row, n in zip(y, LENGTHS, strict=True)]
    assert_allclose(chain(MATRIX, MEANS).log_prob(y), expected, rtol=1e-5)
    slopes = jax.grad(lambda *args: chain(*args).log_prob(y).sum(), (0, 1))(MATRIX, MEANS)
    assert np.isfinite(slopes[1]).all()
    assert_allclose((slopes[0] * MATRIX).sum(), 0 + 6 + 39, rtol=1e-5)
    term = chain(MATRIX, MEANS).bind(y)
    labels = term.draw_labels(KEY)
    assert (term.row_counts(labels).sum(), term.first_counts(labels).sum()) == (45, 3)
    for path in chain(MATRIX, MEANS).sample_path(KEY, y), chain(MATRIX, MEANS).best_path(y):
        assert_array_equal((path >= 0).sum(1), LENGTHS)


def test_each_sequence_follows_the_matrix_of_its_group():
    matrices = np.stack([MATRIX, MATRIX[::-1]])
    chain = bnp.HiddenMarkov(transitions(matrices)[[1, 0, 1]], dist.Normal, num_steps=40)
    expected = [filtered(row, matrices[g])[0].sum() for row, g in zip(Y, [1, 0, 1], strict=True)]
    assert_allclose(jax.jit(lambda d: d.log_prob(Y))(chain), expected, rtol=1e-5)
    y = np.asarray(chain.sample(KEY, (8000,)))
    assert_mean(y[:, :, 1], (INITIAL @ matrices @ MEANS)[[1, 0, 1]])
    assert_mean(y[:, 1, 0] * y[:, 1, 1], INITIAL * MEANS @ MATRIX @ MEANS)


def test_plates_masks_and_predictive():
    def model(y=None, mask=True):
        G0 = bnp.measure("G0", bnp.DirichletProcess(2.0, NORMAL), 4)
        with numpyro.plate("people", 3):
            P = bnp.measure("P", bnp.MarkovTransitions(3.0, G0, stickiness=5.0))
            with numpyro.handlers.mask(mask=mask):
                numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=40), obs=y)

    draws = Predictive(model, num_samples=4000)(KEY)
    assert (draws["y"].shape, draws["P_weights"].shape) == ((4000, 3, 40), (4000, 3, 4, 4))
    expected = (3 * draws["G0_weights"][:, None] + 5 * np.eye(4)) / 8
    assert_mean(draws["P_weights"][:, 0] - expected, 0.0)
    few = {name: x[:2] for name, x in draws.items() if name != "y"}
    mask = np.array([True, False, True])
    whole, masked = (log_likelihood(model, few, Y, m)["y"] for m in (True, mask))
    assert_allclose(masked, whole * mask, rtol=1e-6)
    steps = bnp.step_log_likelihood(model, few, Y, mask)["y"]
    assert_allclose(steps.sum(-1), masked, rtol=1e-5)


def test_paths_from_the_prior_follow_the_transitions():
    paths = trace(known, Y[0, :3])["y"]["fn"].sample_path(KEY, None, (4000,))
    expected = np.stack([INITIAL, INITIAL @ MATRIX, INITIAL @ MATRIX @ MATRIX])
    assert_mean(paths[..., None] == np.arange(3), expected)


def test_marginals_paths_and_scores_from_draws():
    draws, args = {}, (Y, LENGTHS)
    marginals = bnp.state_marginals(known, draws, *args)["y"][0]
    assert_allclose(marginals.sum(-1), np.arange(40) < LENGTHS[:, None], atol=1e-5)
    paths = trace(known, *args)["y"]["fn"].sample_path(KEY, Y, (4000,))
    assert_mean(paths[:, 1, :7, None] == np.arange(3), marginals[1, :7], 1 / 4000)
    assert bnp.best_paths(known, draws, *args)["y"][0, 0, 0] == marginals[0, 0].argmax()
    assert (bnp.sample_assignments(KEY, known, draws, *args)["y"][0, 1, 7:] == -1).all()
    steps = bnp.step_log_likelihood(known, draws, *args)["y"][0]
    assert_allclose(steps[2], filtered(Y[2])[0], rtol=1e-5)


@pytest.mark.slow
def test_forecasts_have_the_exact_means():
    def model(*args, **kwargs):
        numpyro.sample("unused", dist.Normal())
        known(*args, **kwargs)

    draws, x = {"unused": np.zeros(8000)}, np.zeros((3, 40))
    laws = np.array([filtered(row[:n])[1] for row, n in zip(Y, LENGTHS, strict=True)])
    means = np.stack([laws @ MEANS, laws @ MATRIX @ MEANS], 1)
    assert_mean(bnp.forecast(KEY, model, draws, 2, Y, LENGTHS)["y"], means)
    given = bnp.forecast(KEY, model, draws, 2, Y, LENGTHS, x=x, future=[2.0, 4.0])["y"]
    assert_mean(given, means + [1, 2])
    lagged = bnp.forecast(KEY, model, draws, 2, Y, LENGTHS, x=x, future=lambda x, y: y)["y"]
    first = means[:, 0] + 0.5 * Y[np.arange(3), LENGTHS - 1]
    assert_mean(lagged, np.c_[first, means[:, 1] + 0.5 * first])
    with pytest.raises(ValueError, match="future= exactly when"):
        bnp.forecast(KEY, model, draws, 2, Y, LENGTHS, x=x)


def symbols(y, lengths=None):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, bnp.families.Categorical(np.ones(3))), 4)
    P = bnp.measure("P", bnp.MarkovTransitions(1.0, G0))
    return bnp.HiddenMarkov(P, num_steps=4, lengths=lengths).log_prob(y)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: known(Y, [1, 41, 3]), "lengths must be .* 0 to 40, but is 41 at index 1"),
        (lambda: known(Y, [1, 2]), "lengths.* do not match"),
        (lambda: symbols([0, 1, 3, 2]), "support.* but is 3 at index 2"),
        (lambda: symbols([0, 1, 2]), r"one sequence has shape \(4,\)"),
        (lambda: known(np.where(Y > 3, np.nan, Y)), "finite.*missing="),
        (lambda: known(Y, missing=np.zeros(3, bool)), "missing must end in"),
        (lambda: known(Y, x=np.zeros((3, 39))), "covariates need one time axis"),
        (lambda: known(Y[:, :3], x=np.zeros((3, 3))), "say so with lengths="),
        (lambda: bnp.MarkovTransitions(1.0, NORMAL), "needs a measure"),
        (lambda: bnp.MarkovTransitions(1.0, transitions(), -1.0), "stickiness must be zero or"),
        (lambda: bnp.HiddenMarkov(transitions()[0], num_steps=2), "whole transition matrices"),
        (lambda: bnp.HiddenMarkov(transitions(), num_steps=2), r"HiddenMarkov\(P\) needs kernel="),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        for site in trace(call).values():
            if site.get("is_observed") and site["type"] == "sample":
                site["fn"].log_prob(site["value"])


def test_traced_symbols_and_lengths_out_of_range_are_impossible():
    y = jnp.array([[0, 1, 2, 0], [0, 1, 3, 0], [0, 1, 2, 0], [0, 1, 9, 9]])
    scores = jax.jit(numpyro.handlers.seed(symbols, 0))(y, jnp.array([4, 4, 5, 2]))
    assert_array_equal(np.isneginf(scores), [False, True, True, False])
