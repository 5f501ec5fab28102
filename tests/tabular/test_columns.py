"""The family of a table, and the answers that come in its words."""

import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import KEY, assert_mean, fit, mixture_model, plan_of, prior_draws, trace, vi
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import NUTS
from scipy import stats
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

import numpyro_bnp as bnp
from numpyro_bnp import families

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")

FRAME = pd.DataFrame(
    {
        "x": [0.3, np.nan, np.nan, 2.0, 1.1],
        "city": pd.Categorical(["Lima", "Oslo", None, "Pune", "Lima"]),
        "n": pd.array([0, None, 3, 7, 2]),
        "y": [1.0, 2.5, np.nan, np.nan, 0.2],
    }
)
PARTS = {
    ("x", "y"): families.MultivariateNormal(np.zeros(2), 0.5, 5.0, 3 * np.eye(2)),
    "n": families.Poisson(2.0, 1.0),
    "city": families.Categorical(np.ones(3)),
}


def expected_scores(weights, loc, tril, rates, probs):
    """The log density of each row of ``FRAME``, with its gaps integrated out."""
    scores = np.tile(np.log(weights), (len(FRAME), 1))
    for i, row in FRAME.iterrows():
        xy = row[["x", "y"]].to_numpy(float)
        seen, covariances = ~np.isnan(xy), tril @ tril.swapaxes(1, 2)
        for k in range(len(weights) * seen.any()):
            part = covariances[k][np.ix_(seen, seen)]
            scores[i, k] += stats.multivariate_normal(loc[k, seen], part).logpdf(xy[seen])
        if pd.notna(row["n"]):
            scores[i] += stats.poisson(rates).logpmf(row["n"])
        if pd.notna(row["city"]):
            scores[i] += np.log(probs[:, ["Lima", "Oslo", "Pune"].index(row["city"])])
    return logsumexp(scores, 1)


@pytest.mark.parametrize("learned", [False, True])
def test_the_density_of_rows_with_gaps(learned):
    table = bnp.as_table(FRAME)
    base = families.Columns.from_data(table) if learned else families.Columns(PARTS)
    names = ["numbers", "numbers", "counts", "levels"] if learned else ["x_y", "x_y", "n", "city"]
    fields = map("G_{}_{}".format, names, ["loc", "scale_tril", "rate", "probs"])

    @jax.jit
    def scores(traced):
        sites = trace(mixture_model(base, 3, 1.0), n=1)
        G = bnp.Mixture(sites["y"]["fn"].measure)
        own = bnp.Mixture(G.measure, base.kernel)
        found = [G.log_prob(x) for x in (table, traced, FRAME.iloc[:, ::-1])]
        return [sites[n]["value"] for n in ["G_weights", *fields]], [*found, own.log_prob(table)]

    (weights, loc, tril, rates, probs), found = jax.device_get(scores(table))
    expected = expected_scores(weights, loc, tril, rates.ravel(), probs)
    assert_allclose(found, np.tile(expected, (4, 1)), rtol=2e-4)


@pytest.mark.parametrize(
    "parts, frame, message",
    [
        (PARTS, FRAME.assign(z=1.5), r"Give both \['z'\], or neither"),
        (PARTS, FRAME.drop(columns="city"), r"Give both \['city'\]"),
        (PARTS, FRAME.drop(columns="x"), r"'x'"),
        (PARTS, FRAME.assign(city=pd.Categorical([*"aaaab"])), "'city'.*family of 2 levels"),
        (PARTS, FRAME.astype({"city": object}), "'city' holds strings.*as_table"),
        (PARTS, FRAME.assign(n=-2), "Column 'n' of Site 'y' must be a whole number"),
        (PARTS | {"n": PARTS["x", "y"]}, FRAME, "columns 'n' describes the shape"),
        (PARTS | {"x": PARTS["n"]}, FRAME, "'x' is given twice"),
        (PARTS | {"n": "Poisson"}, FRAME, "'n' needs one conjugate family"),
    ],
)
def test_a_table_that_does_not_match_is_refused(parts, frame, message):
    with pytest.raises(ValueError, match=message):
        plan_of(mixture_model(families.Columns(parts)), frame)


def test_a_family_of_numbers_refuses_categories():
    with pytest.raises(ValueError, match="has the categories 'city'.*families.Columns"):
        families.MultivariateNormal.from_data(bnp.as_table(FRAME))


def test_an_array_is_never_taken_for_centred():
    y = np.random.default_rng(0).normal([47.6, 0.0], [0.01, 1.0], (50, 2))
    assert_allclose(families.Columns.from_data(y).parts[0].template.loc, np.median(y, 0))
    with pytest.raises(ValueError, match="Column 0 of Site 'y' is not encoded.*like=table"):
        plan_of(mixture_model(families.Columns.from_data(bnp.as_table(y))), y)


def test_a_table_is_never_taken_for_uncentred():
    """The column is held as its distance from 1, so its 2 is held as a 1."""
    table = bnp.as_table({"x": np.where(np.arange(50) < 47, 1.0, 2.0)})
    base, last = families.Columns.from_data(table), table[[49]]
    assert table.schema[0].origin == last.values[0, 0] == 1

    def model():
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), 3)
        chain = bnp.HiddenMarkov(bnp.measure("P", bnp.MarkovTransitions(1.0, G)), num_steps=1)
        laws = bnp.Mixture(G), bnp.Mixture(G).mask(np.array([True])), chain
        return [law.log_prob(rows) for law in laws for rows in (last, last.to_frame())]

    jax.eval_shape(numpyro.handlers.seed(model, 0))
    plan_of(mixture_model(base), last)
    with pytest.raises(ValueError, match="Column 'x' of Site 'y' is not encoded"):
        plan_of(mixture_model(base), table.to_frame().to_numpy())


def two_groups(n=300):
    rng, group = np.random.default_rng(0), np.arange(n) % 3 == 0
    x = rng.normal(size=n)
    columns = {
        "noise": rng.normal(size=n),
        "weight": 1e7 + 8 * group + x,
        "length": 0.9 * x + 0.436 * rng.normal(size=n),
        "colour": np.where(rng.random(n) < np.where(group, 0.9, 0.2), "red", "blue"),
        "visits": rng.poisson(2, n),
    }
    return pd.DataFrame(columns, np.arange(n) + 100), group


@pytest.fixture(scope="module")
def fitted():
    whole, group = two_groups()
    frame = whole.assign(length=whole["length"].mask(np.arange(300) % 10 > 6))
    table = bnp.as_table(frame)
    model = mixture_model(families.Columns.from_data(table), 5, 1.0)
    result = vi(model, table)
    assert (np.diff(result.losses) < 0.02).all(), "every step must raise the bound"
    samples = result.sample_posterior(KEY, 200)
    return frame, group, model, samples, bnp.clusters(KEY, model, samples, table)


def test_answers_come_in_the_words_of_the_table(fitted):
    frame, group, model, samples, found = fitted
    assert_array_equal(found.labels, group)
    about, by_group = found.describe(), frame.groupby(group)
    mean, low, high = (about.xs(name, level="estimate") for name in ("mean", "5%", "95%"))
    assert mean["size", "rows"].tolist() == [200, 100]
    for column in "weight", "visits":
        assert (low[column, "mean"].values < by_group[column].mean().values).all()
        assert (high[column, "mean"].values > by_group[column].mean().values).all()
    assert_allclose(mean["weight", "sd"], by_group["weight"].std(), rtol=0.1)
    assert_allclose(
        mean["colour", "red"], (frame["colour"] == "red").groupby(group).mean(), atol=0.02
    )
    ranked = found.separation()["mean"]
    assert list(ranked.index[:2]) == ["weight", "colour"]
    between = 1 - by_group["weight"].transform("var").mean() / frame["weight"].var()
    assert_allclose(ranked["weight"], between, atol=0.01)

    _, (left, right) = plt.subplots(2)
    labels = bnp.plots.profiles(found, ax=left).get_yticklabels()
    assert [label.get_text() for label in labels[:2]] == ["weight", "colour = red"]
    assert bnp.plots.scatter(found, ["weight", "colour"], ax=right).get_xlim()[0] > 1e7 - 10
    with pytest.raises(ValueError, match="Column 'colour' has the level 'green'"):
        found.memberships(frame.assign(colour="green"))

    completed, gaps = bnp.impute(KEY, model, samples, frame)["y"], frame["length"].isna()
    assert len(completed) == 200 and completed[3].notna().all(axis=None)
    pd.testing.assert_frame_equal(completed[3][~gaps], frame[~gaps])
    x = (frame["weight"] - 1e7 - 8 * group)[gaps]
    drawn = np.array([table["length"][gaps] for table in completed[:50]])
    assert_allclose(np.polyfit(x, completed.point_estimate()["length"][gaps], 1)[0], 0.9, atol=0.08)
    assert_allclose(drawn.std(0).mean(), 0.436, atol=0.06)


def test_imputation_has_the_conditional_law():
    """One draw of the atoms, repeated. Row 2 has only its count."""
    model = mixture_model(families.Columns(PARTS), 3, 1.0)
    one = jax.jit(lambda: prior_draws(model, n=1, size=1))()
    samples = {name: np.repeat(x, 4000, 0) for name, x in one.items()}
    with pytest.warns(UserWarning, match="never move"):
        drawn = bnp.impute(KEY, model, samples, FRAME)["y"].values[:, 2]
    atom = {name: np.asarray(x[0]) for name, x in one.items()}
    shares = atom["G_weights"] * stats.poisson(atom["G_n_rate"]).pmf(3)
    assert (drawn[:, 2] == 3).all()
    assert_mean(drawn[:, :2], shares @ atom["G_x_y_loc"] / shares.sum())
    assert_mean(drawn[:, 3:] == np.arange(3), shares @ atom["G_city_probs"] / shares.sum())


def four_classes():
    rng, truth = np.random.default_rng(0), np.arange(300) % 4
    answers = rng.random((300, 6)) < np.where(truth % 2, 0.95, 0.05)[:, None]
    frame = pd.DataFrame(answers).add_prefix("q").assign(x=rng.normal(6.0 * (truth // 2)))
    return bnp.as_table(frame), truth


def draws_by(engine, model, table):
    if engine == "variational":
        return vi(model, table).sample_posterior(KEY, 200)
    kernel = bnp.AutoGibbs(model) if engine == "gibbs" else NUTS(model, max_tree_depth=6)
    return fit(kernel, table, warmup=300).get_samples()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gibbs", "variational", "nuts"])
def test_numbers_and_answers_are_clustered_together(engine):
    table, truth = four_classes()
    model = mixture_model(families.Columns.from_data(table), 12, 1.0)
    labels = bnp.clusters(KEY, model, draws_by(engine, model, table), table).labels
    assert adjusted_rand_score(truth, labels) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gibbs", "variational"])
@pytest.mark.parametrize("kind", ["hierarchy", "sequences", "nested"])
def test_tables_in_other_models(kind, engine):
    frame, truth = two_groups()
    table = bnp.as_table(frame.mask(np.random.default_rng(0).random(frame.shape) < 0.01))
    base, group = families.Columns.from_data(table), np.arange(300) // 100
    data = table[np.arange(300).reshape(3, 100)] if kind == "sequences" else table

    def model(y):
        process = bnp.DirichletProcess(1.0, base)
        if kind == "nested":
            Q = bnp.measure("Q", bnp.DirichletProcess(1.0, process), (3, 5))
            return numpyro.sample("y", bnp.NestedMixture(Q, group), obs=y)
        G0 = bnp.measure("G0", process, 8)
        if kind == "sequences":
            P = bnp.measure("P", bnp.MarkovTransitions(3.0, G0))
            return numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=100), obs=y)
        with numpyro.plate("groups", 3):
            G = bnp.measure("G", bnp.DirichletProcess(3.0, G0))
        return numpyro.sample("y", bnp.Mixture(G[group]), obs=y)

    samples = draws_by(engine, model, data)
    found = bnp.clusters(KEY, model, samples, data, site="y")
    if kind != "sequences":  # their states also count the steps, so some emit alike
        assert adjusted_rand_score(truth, found.labels) > 0.9
    assert found.separation().index[0] == "weight"
    completed = bnp.impute(KEY, model, samples, data)["y"].point_estimate()
    assert np.abs(completed["weight"].to_numpy() - frame["weight"].to_numpy()).mean() < 0.1


def test_an_unnamed_array_is_described_too():
    y = np.random.default_rng(0).normal(size=(6, 2))
    atoms = {"loc": jnp.array([[0.0, 0.0], [50.0, 1.0]]), "scale": jnp.full((2, 2), 2.0)}
    base = families.DiagonalNormal(np.zeros(2), 1, 1, 1)
    model = bnp.handlers.fix(mixture_model(base, 2, 1.0), "G", atoms=atoms)
    y[:2, 0] += 50
    samples = {"G_sticks": np.zeros((3, 1))}
    for data, name in (y, "y[0]"), (pd.DataFrame(y, columns=["u", "v"]), "u"):
        about = bnp.clusters(KEY, model, samples, data).describe().xs("mean", level="estimate")
        assert_allclose(about[name], [[0, 2], [50, 2]], atol=1e-5)


@pytest.mark.slow
def test_a_fit_of_a_table_is_saved_continued_and_streamed(tmp_path):
    table, truth = four_classes()
    model = mixture_model(families.Columns.from_data(table), 8, 1.0)
    result, engine = vi(model, table), bnp.NaturalSVI(model)
    result.save(tmp_path / "fit.npz")
    loaded = engine.load(tmp_path / "fit.npz", table)
    jax.tree.map(assert_array_equal, loaded.params, result.params)
    assert_allclose(
        engine.run(KEY, 2, table, init_state=loaded).losses[-1], result.losses[-1], 1e-4
    )
    guided = numpyro.infer.Predictive(
        model, guide=result.guide, params=result.params, num_samples=2
    )
    assert guided(KEY, n=3)["y"].shape == (2, 3, 7)
    stream = bnp.Stream([table[i : i + 70] for i in range(0, 300, 70)], 300)
    samples = vi(model, stream, batch_size=100, steps=30).sample_posterior(KEY, 50)
    assert adjusted_rand_score(truth, bnp.clusters(KEY, model, samples, table).labels) > 0.95


@pytest.mark.slow
def test_categories_alone_in_float64(x64, tmp_path):
    table, truth = four_classes()
    frame = table.to_frame().drop(columns="x").assign(same="always")
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.05)
    table = bnp.as_table(frame)
    model = mixture_model(families.Columns.from_data(table), 8, 1.0)
    bnp.fit(KEY, model, table, num_samples=100, ess=20, r_hat=1.2).save(tmp_path / "fit.npz")
    found = bnp.load(tmp_path / "fit.npz", model, table).clusters()
    assert adjusted_rand_score(truth % 2, found.labels) > 0.95
    assert (found.describe()["same", "always"] == 1).all()


def test_imputations_that_drift_earn_a_warning():
    model = mixture_model(families.Columns(PARTS), 3, 1.0)
    prior = jax.jit(lambda: prior_draws(model, n=1, size=400))()
    samples = {name: np.array(x) for name, x in prior.items() if "raw" in name or "sticks" in name}
    with warnings.catch_warnings(record=True, action="always") as caught:
        bnp.impute(KEY, model, samples, FRAME)
    assert not [w for w in caught if "have not mixed" in str(w.message)]
    samples["G_x_y_raw_loc"][:100, :, 0] += 20  # the first chain puts x somewhere else
    with pytest.warns(UserWarning, match="have not mixed.*column 'x'"):
        bnp.impute(KEY, model, samples, FRAME)
