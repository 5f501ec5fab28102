"""Each function of a model and its draws is also a method of both kinds of fit, new or loaded."""

import dataclasses
import functools
import inspect
import re

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import KEY, NORMAL, mixture_model, two_bumps, vi
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

import numpyro_bnp as bnp

# The fits are only a few steps long, as it does not matter here whether their draws are right.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG, OTHER_KEY, DRAWS = np.random.default_rng(0), jax.random.key(1), 8
Y, GROUP = two_bumps(12), np.arange(12) % 2
NAMES = np.array(["north", "south"])[GROUP]
FRAME = pd.DataFrame({"a": Y, "b": np.where(np.arange(12) == 3, np.nan, 100 + Y)})
WORDS = bnp.as_counts(RNG.poisson(3, (6, 5)))
GENOTYPES = RNG.integers(3, size=(8, 3))
DP = bnp.DirichletProcess


def table(rows):
    base = bnp.families.DiagonalNormal(np.array([0.0, 100.0]), 0.1, 2.0, 1.0)
    G = bnp.measure("G", DP(1.0, base), 5)
    with numpyro.plate("rows", len(rows)):
        numpyro.sample("y", bnp.Mixture(G, missing=np.isnan(np.asarray(rows))), obs=rows)


def groups(site, y=None):
    """Its first argument shares a name with an option of several methods."""
    G0 = bnp.measure("G0", DP(1.0, NORMAL), 5)
    with numpyro.plate("groups", len(set(site))):
        G = bnp.measure("G", DP(1.0, G0))
    with numpyro.plate("rows", len(site)):
        numpyro.sample("y", bnp.Mixture(G[site]), obs=y)


def documents(words):
    G0 = bnp.measure("G0", DP(1.0, bnp.families.Categorical(np.full(5, 0.3))), 4)
    with numpyro.plate("documents", len(words)):
        numpyro.sample("y", bnp.BagOfWords(bnp.measure("G", DP(1.0, G0))), obs=words)


def sequence(y):
    P = bnp.measure("P", bnp.MarkovTransitions(1.0, bnp.measure("G", DP(1.0, NORMAL), 4)))
    numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=len(y)), obs=y)


def places(place, y):
    process = bnp.SpatialNormalizedGammaProcess([1.0] * 3, np.array([[1, 1, 0], [0, 1, 1]]), NORMAL)
    numpyro.sample("y", bnp.Mixture(bnp.measure("G", process, 6)[place]), obs=y)


def people(y):
    G = bnp.measure("G", DP(1.0, bnp.families.Bernoulli(np.full(3, 0.1), 0.1)), 4)
    with numpyro.plate("people", len(y)):
        numpyro.sample("y", bnp.Genotype(G, error_rate=0.01), obs=y)


PLAIN = mixture_model(truncation=5, concentration=1.0)
FITTED = {
    PLAIN: (Y,),
    table: (FRAME,),
    groups: (NAMES, Y),
    documents: (WORDS,),
    sequence: (Y,),
    places: (GROUP, Y),
    people: (GENOTYPES,),
}
#: By method: its model, any new arguments for the model, and its options.
CALLS = {
    "predictive": (PLAIN, (None, 3), {}),
    "sample_assignments": (PLAIN, (), {}),
    "check_truncation": (PLAIN, (), {}),
    "impute": (table, (), {}),
    "mean_weights": (groups, (), {}),
    "sample_local": (groups, (["east", "west"], Y[:2]), {"num_sweeps": 2}),
    "perplexity": (documents, (WORDS[:2],), {"num_sweeps": 2}),
    "forecast": (sequence, (), {}),
    "state_marginals": (sequence, (), {}),
    "best_paths": (sequence, (), {}),
    "step_log_likelihood": (sequence, (), {}),
    "lifetimes": (places, (), {"min_share": 0.2}),
    "phase": (people, (), {"site": "y"}),
}
KINDS = "chains", "variational"
long = pytest.mark.slow, pytest.mark.core


def short_chains(model, *args, **options):
    kernel = bnp.AutoGibbs(model, split_merge=0, verbose=False)
    sizes = {"num_chains": 2, "num_samples": 8, "ess": 1, "max_sweeps": 20}
    return bnp.fit(KEY, model, *args, kernel=kernel, progress_bar=False, **sizes, **options)


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """A function from a model and a kind to its fit, and to that fit as read from a file."""

    @functools.cache
    def make(model, kind):
        args, path = FITTED[model], tmp_path_factory.mktemp("fits") / "fit.npz"
        if kind == "chains":
            (fit := short_chains(model, *args)).save(path)
            return fit, bnp.load(path, model, *args)
        (fit := vi(model, *args, steps=3, moves=False, verbose=False)).save(path)
        return fit, bnp.NaturalSVI(model, moves=False).load(path, *args)

    return make


def arrays(answer):
    """The numbers in an answer."""
    if isinstance(answer, dict):
        return {name: arrays(x) for name, x in answer.items()}
    if isinstance(answer, bnp.Curves):
        return answer.pdf([-3.0, 0.0])
    if dataclasses.is_dataclass(answer):
        return {name: x for name, x in vars(answer).items() if not name.startswith("_")}
    return answer


def assert_same(found, expected):
    assert jax.tree.leaves(arrays(expected))
    jax.tree.map(assert_array_equal, arrays(found), arrays(expected))


def some_draws(fit):
    if isinstance(fit, bnp.VariationalFit):
        return {name: x[:DRAWS] for name, x in fit.get_samples().items()}
    return {
        name: x[np.linspace(0, len(x) - 1, DRAWS).round().astype(int)]
        for name, x in fit.get_samples().items()
    }


def test_every_function_of_a_model_and_its_draws_is_tested_here():
    functions = (x for name in bnp.__all__ if inspect.isfunction(x := getattr(bnp, name)))
    found = {x.__name__ for x in functions if "samples" in inspect.signature(x).parameters}
    assert found == {*CALLS, "clusters"}


def test_a_method_has_a_signature_and_a_docstring_of_its_own():
    names = "self horizon args future key num_draws kwargs".split()
    assert list(inspect.signature(bnp.Fit.forecast).parameters) == names
    assert re.findall(r":param (\w+):", bnp.Fit.forecast.__doc__) == names[1:]
    assert "key" not in inspect.signature(bnp.VariationalFit.predictive).parameters
    with pytest.raises(TypeError, match="horizon"):
        bnp.Fit.forecast(None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name", [name if x[0] is PLAIN else pytest.param(name, marks=long) for name, x in CALLS.items()]
)
def test_a_method_gives_what_its_function_gives(name, kind, fits):
    (model, new, options), function = CALLS[name], getattr(bnp, name)
    fit, loaded = fits(model, kind)
    horizon = (3,) if name == "forecast" else ()
    key = {"key": OTHER_KEY} if "rng_key" in inspect.signature(function).parameters else {}
    args = *key.values(), model, some_draws(fit), *horizon, *(new or FITTED[model])
    expected = function(*args, **options)
    for result in fit, loaded:
        found = getattr(result, name)(*horizon, *new, num_draws=DRAWS, **key, **options)
        assert_same(found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_clusters_and_densities_are_those_of_the_functions(kind, fits):
    fit, loaded = fits(PLAIN, kind)
    samples = fit.get_samples(group_by_chain=kind == "chains")
    assert_same(loaded.clusters(), bnp.clusters(KEY, PLAIN, samples, Y))
    assert_same(fit.clusters(-Y, key=OTHER_KEY), bnp.clusters(OTHER_KEY, PLAIN, samples, -Y))

    def curve(*args):
        return (
            bnp.plots.density(*args, grid=[-3, 0, 3], ax=Figure().subplots()).lines[0].get_ydata()
        )

    assert_array_equal(curve(loaded), curve(PLAIN, fit.get_samples(), Y))
    with pytest.raises(ValueError, match=r"density\(fit\), or"):
        curve(PLAIN, Y)


@pytest.mark.parametrize("kind", KINDS)
def test_the_key_is_optional_and_may_come_first(kind, fits):
    fit = fits(PLAIN, kind)[0]
    assert_same(fit.predict(), fit.predict(KEY))
    assert_same(fit.predict(n=3, key=OTHER_KEY), fit.predict(OTHER_KEY, None, 3))
    assert (fit.predict(key=OTHER_KEY)["y"] != fit.predict()["y"]).all()
    assert not fit.interrupted


@pytest.mark.parametrize("kind", KINDS)
def test_a_prediction_may_use_only_some_of_the_draws(kind, fits):
    assert fits(PLAIN, kind)[0].predict(num_draws=DRAWS)["y"].shape == (DRAWS, len(Y))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("topics", "BagOfWords"),
        ("perplexity", "BagOfWords"),
        ("forecast", "HiddenMarkov"),
        ("state_marginals", "HiddenMarkov"),
        ("best_paths", "HiddenMarkov"),
        ("step_log_likelihood", "HiddenMarkov"),
        ("lifetimes", "[Ss]patial"),
        ("phase", "Genotype"),
        ("mean_weights", "another measure"),
        ("sample_local", "in a plate"),
    ],
)
def test_a_method_that_does_not_suit_the_model_says_what_it_needs(name, needed, kind, fits):
    with pytest.raises(ValueError, match=needed):
        getattr(fits(PLAIN, kind)[0], name)(*([4] if name == "forecast" else []))


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_topics_need_no_name(kind, fits):
    fit, loaded = fits(documents, kind)
    assert_same(loaded.topics(), bnp.topics(fit, "G0"))
    assert_same(bnp.topics(fit), fit.topics("G0"))
    assert len(fit.topics(min_share=1.1)) == 0 < len(fit.topics())


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_new_data_are_matched_to_the_fitted_names(kind, fits):
    fit = fits(table, kind)[1]
    assert_same(fit.impute(FRAME[["b", "a"]], num_draws=DRAWS), fit.impute(num_draws=DRAWS))
    with pytest.raises(ValueError, match="Rename them"):
        fit.impute(rows=FRAME.rename(columns={"b": "c"}))
    fit = fits(groups, kind)[1]
    forth, back = (
        fit.predictive(x, num_draws=DRAWS)["y"].mean() for x in (NAMES[:2], NAMES[1::-1])
    )
    assert_array_equal(forth, back[:, ::-1])
    with pytest.raises(ValueError, match="sample_local"):
        fit.predictive(["east", "west"])


@pytest.mark.slow
@pytest.mark.core
def test_a_fitted_keyword_may_share_its_name_with_an_option(fits):
    fit = short_chains(groups, model_kwargs={"site": NAMES, "y": Y})
    assert_same(fit.clusters(site="y"), fits(groups, "chains")[0].clusters())


@pytest.mark.slow
def test_a_fitted_table_is_completed_as_data_frames():
    frame = FRAME.assign(kind=NAMES)
    rows = bnp.as_table(frame, verbose=False)
    fit = short_chains(mixture_model(bnp.families.Columns.from_data(rows), 5, 1.0), rows)
    fitted, new = (fit.impute(*args)["y"][0] for args in ((), (frame[["kind", "b", "a"]],)))
    assert fitted.equals(new) and fitted.notna().all(axis=None) and list(fitted["kind"]) == [*NAMES]


@pytest.mark.slow
def test_a_model_with_its_data_inside_needs_no_arguments():
    def effects():
        G = bnp.measure("G", DP(1.0, NORMAL), 5)
        with numpyro.plate("subjects", 2):
            effect = numpyro.sample("effect", bnp.Mixture(G))
        numpyro.sample("y", numpyro.distributions.Normal(effect[GROUP]), obs=Y)

    fit = short_chains(effects)
    assert_same(fit.predictive()["effect"], bnp.predictive(effects, fit.get_samples())["effect"])
