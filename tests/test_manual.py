"""The reference is complete, fits answer for themselves, and every citation is known."""

import inspect
import pkgutil
import re
import unicodedata

import pytest
from helpers import ROOT

from numpyro_bnp.fitting.base import BaseFit

REFERENCE = "\n".join(path.read_text() for path in ROOT.glob("docs/reference/*.rst"))
KEYS = set(re.findall(r"^@\w+\{(\w+),", (ROOT / "docs/references.bib").read_text(), re.MULTILINE))
MODULES = "", ".families", ".handlers", ".plots", ".priors", ".regions"
PUBLIC = {
    f"numpyro_bnp{module}.{name}": member
    for module in MODULES
    for name in pkgutil.resolve_name(f"numpyro_bnp{module}").__all__
    if not inspect.ismodule(member := pkgutil.resolve_name(f"numpyro_bnp{module}.{name}"))
} | {(name := "numpyro_bnp.estimators.DirichletProcessMixture"): pkgutil.resolve_name(name)}
# Users get these from a call, and never construct them. The last two take no arguments.
UNBUILT = set(
    "Clustering CompletedTables ConvergenceWarning CredibleBall Curves Fit Lifetimes Phasing "
    "Topics TruncationCheck TruncationWarning VariationalFit Family StickBreakingReparam".split()
)


def unexplained(function):
    names = set(inspect.signature(function).parameters) - {"self"}
    return names - set(re.findall(r":param (\w+):", function.__doc__ or ""))


def test_every_public_name_is_in_the_reference():
    whole = re.findall(r"automodule:: (\S+)", REFERENCE)
    listed = re.findall(r"auto(?:class|function):: ([\w.]+)", REFERENCE)
    assert not [
        name for name in PUBLIC if name not in listed and name.rsplit(".", 1)[0] not in whole
    ]


def test_every_argument_is_explained():
    functions = {name: x for name, x in PUBLIC.items() if x.__name__ not in UNBUILT}
    for name, members in re.findall(r"autoclass:: ([\w.]+)\S*\n +:members:(.*)", REFERENCE):
        if name in PUBLIC and not name.endswith(".Family"):
            ours = (c for c in PUBLIC[name].__mro__ if c in (PUBLIC[name], BaseFit))
            own = [x for c in ours for x in vars(c) if x[0] != "_" and "_request" not in x]
            for member in re.findall(r"\w+", members) or own:
                if inspect.isroutine(method := getattr(PUBLIC[name], member, None)):
                    functions[f"{name}.{member}"] = method
    assert not {name: lacks for name, x in functions.items() if (lacks := unexplained(x))}


def test_an_unexplained_argument_is_found():
    def function(a, b):
        """:param a: the first."""

    assert unexplained(function) == {"b"}


def test_every_answer_of_a_fit_is_in_the_table_of_methods():
    methods = {
        name for name, x in vars(BaseFit).items() if inspect.isfunction(x) and name[0] != "_"
    }
    assert methods - set(re.findall(r":meth:`~numpyro_bnp.Fit.(\w+)`", REFERENCE)) == {
        "get_samples"
    }


def draws_passed_back(text):
    """The calls of this package that are given a fit's draws, directly or through a variable."""
    draws = r"\bfits?(?:\[[^]]+\])?\.(?:get_samples|sample_posterior)\([^()]*\)(?!\[)"
    names = re.findall(rf"(\w+)(?:, \w+)* = {draws}", text)
    given = "|".join([draws, *(rf"\b{name}\b(?!\[)" for name in names)])
    return re.findall(rf"\bbnp\.[\w.]+\((?:[^()]|\([^()]*\))*?(?:{given})", text)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('bnp.impute(jax.random.key(0), model,\n fits["a"].get_samples(), y)', 1),
        ("some = fit.sample_posterior(key, 20)\nbnp.plots.density(model, some, y)", 1),
        ("bnp.clusters(key, model, mcmc.get_samples(), y)", 0),
        ('bnp.plots.weights(fit.get_samples()["G_weights"])', 0),
    ],
)
def test_draws_that_are_passed_back_are_found(text, count):
    assert len(draws_passed_back(text)) == count


@pytest.mark.parametrize(
    "pattern", ["README.md", "docs/**/*.md", "examples/*.py", "numpyro_bnp/**/*.py"]
)
def test_a_fit_is_never_given_its_own_draws(pattern):
    found = {path.name: draws_passed_back(path.read_text()) for path in ROOT.glob(pattern)}
    assert found and not {name: calls for name, calls in found.items() if calls}


@pytest.mark.parametrize("pattern", ["numpyro_bnp/**/*.py", "docs/**/*.md"])
def test_every_citation_is_in_the_bibliography(pattern):
    unknown = set()
    for path in ROOT.glob(pattern):
        text = " ".join(unicodedata.normalize("NFKD", path.read_text()).replace("#", "").split())
        for keys in re.findall(r"cite:[tp][:}]`([^`]+)`", text):
            unknown |= set(keys.split(",")) - KEYS
        # A citation in plain words must have the name of a first author shortly before its year.
        for words, year in re.findall(r"(.{0,70}[a-z.]),? \(?(19\d\d|20[012]\d)\)", text):
            words = re.sub("[^a-z]", "", words.lower())
            if not any(year in key and key.split(year)[0] in words for key in KEYS):
                unknown.add(f"{path.name}: {words[-40:]} {year}")
    assert not unknown
