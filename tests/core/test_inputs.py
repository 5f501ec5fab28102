"""Arrays as users hold them mean what they seem to, or are refused with the cure."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, NORMAL, mixture_model, plan_of, trace, two_bumps, vi
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import sparse, stats

import numpyro_bnp as bnp
from numpyro_bnp import families
from numpyro_bnp.data import precision

Y, GROUP = two_bumps(30), np.arange(30) % 3
NAMES = np.array(["ash", "elm", "oak"])[GROUP]
GAPS = np.arange(30) == 4


def score(model, *args, **kwargs):
    """The log density of the data at one fixed draw, as NUTS would compute it."""
    site = trace(model, *args, **kwargs)["y"]
    return site["fn"].log_prob(site["value"]).sum()


def grouped(y, group=GROUP, plate=True, mask=True, **kwargs):
    with numpyro.plate("groups", 3):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 2)
    with numpyro.plate("data", len(y)) if plate else handlers.scope(hide_types=["sample"]):
        numpyro.sample("y", bnp.Mixture(G[group], **kwargs).mask(mask), obs=y)


def sequences(y, lengths):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 2)
    P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
    numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=10, lengths=lengths), obs=y)


def test_large_integers_are_read_as_floats():
    y = (Y * 1e9).astype("int64")
    model = mixture_model(families.Normal.from_data(y), 3)
    assert_allclose(score(model, y), score(model, y.astype(float)))
    assert_allclose(score(grouped, y, mask=~GAPS), score(grouped, y * 1.0, missing=GAPS), rtol=1e-6)
    assert_allclose(np.asarray(bnp.shard(y)), y, rtol=1e-6)
    x = np.c_[np.ones(30, "int64"), 1_700_000_000_000 + 10**10 * np.arange(30)]
    model = mixture_model(families.LinearRegression.from_data(Y, x), 3)
    assert_allclose(score(model, Y, x=x), score(model, Y, x=x.astype(float)))


@pytest.mark.parametrize("call", [score, plan_of])
@pytest.mark.parametrize("plate", [True, False])
@pytest.mark.parametrize(
    "column",
    [
        {"group": GROUP[:, None]},
        {"group": pd.DataFrame({"group": GROUP})},
        {"missing": GAPS[:, None]},
        {"mask": ~GAPS[:, None]},
    ],
)
def test_a_column_beside_a_vector_is_refused(call, plate, column):
    with pytest.raises(ValueError, match=r"is a column.*\(30, 30\).*ravel"):
        call(grouped, Y, plate=plate, **column)


def test_lengths_and_a_latent_mixture_refuse_a_column_too():
    with pytest.raises(ValueError, match="lengths.*is a column"):
        score(sequences, Y.reshape(3, 10), np.array([[10], [4], [7]]))

    def effects():
        with numpyro.plate("groups", 3):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 2)
        with numpyro.plate("data", 30):
            numpyro.sample("effect", bnp.Mixture(G[GROUP[:, None]]))

    with pytest.raises(ValueError, match="'effect' is a column"):
        plan_of(effects)


def test_a_column_of_groups_may_go_with_a_table_of_rows():
    table = score(grouped, Y.reshape(10, 3).T, np.arange(3)[:, None], plate=False)
    assert_allclose(table, score(grouped, Y), rtol=1e-6)


@pytest.mark.parametrize(
    "y", [np.ma.array(Y, mask=GAPS), pd.Series(Y, dtype="Float64").mask(GAPS)], ids=["ma", "pandas"]
)
def test_masked_and_nullable_cells_are_gaps(y):
    assert_allclose(score(grouped, y, missing=np.isnan(y)), score(grouped, Y, missing=GAPS))
    assert_allclose(families.Normal.from_data(y, width=0.4).loc, Y[~GAPS].mean())
    with pytest.raises(ValueError, match="index 4.*missing="):
        score(grouped, y)


@pytest.mark.parametrize(
    "group", [NAMES, NAMES.tolist(), pd.Series(NAMES), pd.Series(NAMES, dtype="category")]
)
def test_names_serve_as_groups(group):
    assert_allclose(score(grouped, Y, group), score(grouped, Y))


def test_names_that_do_not_show_every_group_need_their_levels():
    some = pd.Categorical(NAMES[1::3], ["ash", "elm", "oak"])
    assert_allclose(score(grouped, Y[1::3], some), score(grouped, Y[1::3], GROUP[1::3]))
    with pytest.raises(ValueError, match="'G' names 1 groups.*pd.Categorical"):
        score(grouped, Y[1::3], NAMES[1::3])
    with pytest.raises(ValueError, match="name of a group, but is .* at index 4"):
        score(grouped, Y, pd.Series(NAMES).mask(GAPS))


DATES = pd.date_range("2024-01-01", periods=30)
TIMES = np.c_[np.ones(30), 1.7e9 + 20 * np.arange(30)]
LINES = mixture_model(families.LinearRegression([0, 0], 1, 2, 1), 2)
TIGHT = 1e6 + np.repeat([-10, 10], 50) + 0.01 * np.random.default_rng(0).normal(size=100)
from_table = families.DiagonalNormal.from_data


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: from_table(pd.DataFrame({"a": Y, "tree": NAMES})), "Column 'tree'.*Categorical"),
        (lambda: from_table(pd.DataFrame({"a": Y, "day": DATES})), "Column 'day'.*dates"),
        (lambda: from_table(pd.DataFrame({"day": DATES.tz_localize("UTC")})), "'day'.*dates"),
        (lambda: score(LINES, Y, x=pd.DataFrame({"a": Y, "t": pd.Categorical(NAMES)})), "'t' of"),
        (lambda: score(grouped, NAMES), "real numbers.*ash"),
        (lambda: score(grouped, list(DATES.to_numpy())), "dates"),
        (lambda: score(sequences, [[1.0] * 10, [2.0]], [10, 1]), "rectangular.*pad"),
        (lambda: score(LINES, Y, x=TIMES), "Column 1 of covariates.*float32 cannot resolve"),
        (lambda: families.LinearRegression.from_data(Y, TIMES), "Column 1.*cannot resolve"),
        (lambda: score(mixture_model(families.Normal(1e6, 1e-6, 2, 1e-4)), TIGHT), "A cluster in"),
        (lambda: score(mixture_model(dist.Normal(1e6), 2, 1, dist.Normal), TIGHT), "A cluster in"),
        (lambda: families.Normal.from_data(1e-20 * Y), "deviation of Normal.from_data.*Rescale"),
        (lambda: families.Normal.from_data(1e20 * Y), "deviation of Normal.from_data.*Rescale"),
        (lambda: families.Normal(0, 1, 2, 1e-40), "rate.*Rescale"),
        (lambda: score(grouped, 1e20 * Y), "below.*Rescale"),
        (lambda: bnp.as_counts([{"word": 2}]), "word id"),
        (lambda: bnp.as_counts({"first": {1: 2}}), "list of documents"),
    ],
)
def test_what_cannot_be_read_names_the_column_and_the_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_float64_resolves_them(x64):
    assert np.isfinite(score(mixture_model(families.Normal(1e6, 1e-6, 2, 1e-4)), TIGHT))
    assert np.isfinite(score(mixture_model(families.Normal.from_data(1e-20 * Y)), 1e-20 * Y))


@pytest.mark.parametrize("seed", range(20))
def test_data_that_float32_resolves_are_never_taken_for_a_tight_cluster(seed):
    rng = np.random.default_rng(seed)
    size, offset = int(10 ** rng.uniform(1, 5)), 10 ** rng.uniform(0, 4.5)
    y = offset + rng.standard_t(rng.choice([1, 30]), size)
    for column in y, y.round(1) - (y - rng.integers(9, size=size) / 10).round(1), y.astype("f4"):
        precision.require_clusters("y", column, True, 0.0)
    with pytest.raises(ValueError, match="A cluster in y"):
        precision.require_clusters("y", np.r_[y, -2e6 * offset * (1 + 1e-8 * Y)], True, 0.0)


def test_dicts_map_words_to_counts():
    expected = np.zeros((2, 10))
    expected[[0, 0, 1, 1], [5, 9, 1, 7]] = 2, 1, 1, 3
    for corpus in [{5: 2, 9: 1}, {1: 1, 7: 3}], [Counter([5, 9, 5]), Counter([7, 7, 1, 7])]:
        assert_allclose(bnp.as_counts(corpus).tocsr().toarray(), expected)


def test_masked_documents_are_left_out_in_any_form():
    counts, kept = np.array([[2, 0, 1], [0, 3, 0]]), np.array([True, False])

    def model(y, mask):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, families.Categorical(np.ones(3))), 2)
        with handlers.mask(mask=mask), numpyro.plate("documents", y.shape[0]):
            with handlers.mask(mask=mask):
                numpyro.sample("y", bnp.BagOfWords(G), obs=y)

    for y in counts, sparse.csr_array(counts), bnp.as_counts(counts):
        assert_allclose(score(model, y, kept), score(model, counts[:1], True), rtol=1e-6)


def test_a_flat_prior_on_a_concentration():
    def model(y):
        alpha = numpyro.sample("alpha", dist.Exponential().mask(False))
        G = bnp.measure("G", bnp.DirichletProcess(alpha, NORMAL), 10)
        numpyro.sample("y", bnp.Mixture(G), obs=y)

    for seed in range(3):  # without reordering, alpha would depend on where the clusters began
        alpha = vi(model, Y, steps=50, seed=seed).sample_posterior(KEY)["alpha"]
        assert 0.1 < np.median(alpha) < 2


@pytest.mark.parametrize(
    "kernel, law",
    [(lambda a: dist.Normal(1e4 * a, 1e3), lambda a: stats.norm(1e4 * a, 1e3))]
    + [(lambda a: dist.Exponential(1e6 * a), lambda a: stats.expon(scale=1e-6 / a))],
)
def test_quantiles_invert_the_cdf_and_have_its_slope(kernel, law):
    weights, atoms, q = np.array([0.3, 0.7]), np.array([1.0, 2.0]), np.array([0.01, 0.2, 0.9])
    with bnp.handlers.fix(name="G", weights=weights, atoms=atoms):
        mixture = bnp.Mixture(bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal())), kernel)
    x, slope = jax.jit(lambda q: jax.jvp(mixture.icdf, [q], [jnp.ones(3)]))(q)
    assert_allclose(law(atoms).cdf(np.array(x)[:, None]) @ weights, q, rtol=1e-4)
    assert_allclose(law(atoms).pdf(np.array(x)[:, None]) @ weights, 1 / slope, rtol=1e-4)
