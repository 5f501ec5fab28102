"""Fits that the release stored open under the same programs, and give the same answers."""

import ast
import pickle
import re

import jax
import numpy as np
import pytest
import stored
import stored_untidy
from helpers import canonical, mixture_model, prior_draws, trace
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import log_likelihood
from stored import FOLDER, KEY

import numpyro_bnp as bnp

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
each_program = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "mixture" else [pytest.mark.slow, pytest.mark.core])
        for name in stored.NAMES
    ],
)


def assert_same(found, file):
    """To rounding. The ``rough`` answers, and a mean of fresh draws, have Monte Carlo errors."""
    with np.load(FOLDER / file) as expected:
        for name, value in expected.items():
            if name in ("labels", "predicted"):
                assert canonical(found[name]) == canonical(value), name
            else:
                atol = 0.02 if name.startswith("rough") or name == "weights" else 1e-4
                assert_allclose(found[name], value, rtol=1e-4, atol=atol, err_msg=name)


def stored_draws(name):
    with np.load(FOLDER / f"{name}_chains.npz") as arrays:
        sites = {n.removeprefix("sites:"): x for n, x in arrays.items() if n.startswith("sites:")}
    return {n: x.reshape(-1, *x.shape[2:]) for n, x in sites.items()}


@each_program
def test_chains_open_whole_and_can_be_saved_again(name, tmp_path):
    model, y = stored.program(name)
    bnp.load(FOLDER / f"{name}_chains.npz", model, y).save(tmp_path / "again.npz")
    fit = bnp.load(tmp_path / "again.npz", model, y)
    jax.tree.map(assert_array_equal, fit.get_samples(), stored_draws(name))
    assert_same(stored.answers(fit.model, fit.get_samples(), y), f"{name}_answers.npz")
    assert fit.converged and np.isfinite(fit.predict(KEY)["y"]).all()


@each_program
def test_bare_draws_keep_their_meaning(name):
    model, y = stored.program(name)
    assert_same(stored.answers(model, stored_draws(name), y), f"{name}_answers.npz")


def test_only_whole_draws_of_the_fixed_width_change_the_base():
    (model, y), draws = stored.program("mixture"), stored_draws("mixture")
    with pytest.raises(ValueError, match="lack the latent sites.*G_width"):
        bnp.clusters(KEY, model, {n: x for n, x in draws.items() if n != "G_loc"}, y)
    assert "G_width" in trace(handlers.substitute(model, {"G_weights": draws["G_weights"][0]}), y)
    asked = stored.mixture_of(bnp.families.Normal.from_data(y, width="learn"))
    with pytest.raises(ValueError, match="does not match this model"):
        bnp.load(FOLDER / "mixture_chains.npz", asked, y)
    new = mixture_model(bnp.families.Normal.from_data(y), 4)
    one = {name: x[0] for name, x in prior_draws(new, n=2).items()}
    assert_allclose(trace(handlers.substitute(new, one), n=2)["G_width"]["value"], one["G_width"])


def test_a_pickled_estimator_opens_and_can_be_pickled_again():
    estimator = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    again = pickle.loads(pickle.dumps(estimator))
    assert_same(stored.estimator_answers(again), "estimator_answers.npz")
    assert len(estimator.clustering_.describe()) == 3 * estimator.n_components_


def test_chains_of_an_untidy_table_keep_its_earlier_levels(tmp_path):
    model, table = stored_untidy.program("text")
    assert [len(column.levels) for column in table.schema] == [0, 2, 0, 2]
    bnp.load(FOLDER / "text_chains.npz", model, table).save(tmp_path / "again.npz")
    fit = bnp.load(tmp_path / "again.npz", model, table)
    assert_same(stored.answers(fit.model, fit.get_samples(), table), "text_answers.npz")


def test_bare_draws_of_an_untidy_table_score_its_rows_in_any_form():
    (model, table), frame = stored_untidy.program("text"), stored_untidy.frame("text")
    with np.load(FOLDER / "text_answers.npz") as arrays:
        expected, rows = arrays["log_likelihood"], [15, 0, 1]
    forms = table[rows], frame.iloc[rows], bnp.as_table(frame.iloc[rows], like=table)
    score = jax.jit(lambda draws: [log_likelihood(model, draws, y)["y"] for y in forms])
    for found in score(stored_draws("text")):
        assert_allclose(found, expected[:, rows], rtol=1e-4)


def test_new_draws_of_an_untidy_table_have_the_tidy_levels():
    model, table = stored_untidy.program("text")

    def replayed():
        values = {name: site["value"] for name, site in trace(model, table).items()}
        latents = {name: x for name, x in values.items() if name.startswith("G_")}
        return trace(handlers.substitute(model, latents), table)["G_levels_probs"]["value"]

    assert jax.eval_shape(replayed).shape == (8, 4)


def test_a_family_that_counts_every_spelling_still_gets_them():
    frame, families = stored_untidy.frame("text")[["sex"]], bnp.families
    tidy = bnp.as_table(frame)
    for table in tidy, bnp.as_table(frame, types={"sex": "category"}):
        base = families.Columns({"sex": families.Categorical(np.ones(len(table.schema[0].levels)))})
        assert_array_equal(base.as_table("y", tidy).values, table.values)


def assert_opens(name, model, table):
    fit = bnp.NaturalSVI(model).load(FOLDER / f"{name}_variational.npz", table)
    labels = {"labels": fit.clusters().labels} if name == "text" else {}
    assert_same({"counts": fit.counts["G"]} | labels, f"{name}_variational_answers.npz")


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("name", ["text", "dictionary"])
def test_a_variational_fit_of_an_untidy_table_opens(name):
    pytest.importorskip("pyarrow")
    assert_opens(name, *stored_untidy.program(name))


@pytest.mark.slow
@pytest.mark.core
def test_a_column_that_is_now_refused_names_the_type_that_opens_its_fit():
    pytest.importorskip("pyarrow")
    types = {}
    for column in "day", "row":
        with pytest.raises(ValueError, match=f"Column '{column}'") as error:
            stored_untidy.program("refused", types=types)
        types |= ast.literal_eval(re.findall(r"types=({.*?})", str(error.value))[-1])
    assert_opens("refused", *stored_untidy.program("refused", types=types))


def test_only_columns_that_were_read_differently_are_kept_twice():
    def kept(frame, **options):
        return [column.name for column in bnp.as_table(frame, **options).earlier_columns]

    frame = stored_untidy.frame("text")
    assert kept(frame) == ["sex", "dose", "town"] and not kept(stored.read_frame())
    assert kept(frame, types={"dose": "number", "sex": "category"}) == ["town"]
    assert not kept(frame.assign(size=frame["size"].astype(str)))  # which the release refused
