"""The two promises: released calls keep working, and saved draws and fits keep their meaning.

``data/released`` records version 0.1.0. If a test here fails, mend the library and not the files.
"""

import inspect
import json
import pkgutil
import re

import jax
import numpy as np
import pytest
import released
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from released import FOLDER, KINDS, MEASURES, SAVED

import numpyro_bnp as bnp

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
SIGNATURES, SITES, FIELDS = (
    json.loads((FOLDER / f"{name}.json").read_text()) for name in ("signatures", "sites", "fields")
)


CHANGED_DEFAULTS = {
    # The warm-up chooses this rate. That changes how fast a chain mixes, and not its posterior.
    "split_merge KEYWORD_ONLY 0.1": "split_merge KEYWORD_ONLY None",
    # CHANGELOG.md has the upgrade step, and test_stored.py opens fits of the fixed widths.
    "width KEYWORD_ONLY 0.4": "width KEYWORD_ONLY 'learn'",
    "width KEYWORD_ONLY 1.0": "width KEYWORD_ONLY 'learn'",
    # The estimator keeps as many of these draws as fit in its memory.
    "num_samples KEYWORD_ONLY 1000": "num_samples KEYWORD_ONLY None",
}
#: These take further forms of call. The tests in ``fitting/`` make the released ones too.
OVERLOADED = {"numpyro_bnp.plots.density"} | {
    f"numpyro_bnp.{fit}.{method}"
    for fit in ("Fit", "VariationalFit")
    for method in ("predict", "clusters")
}

#: Users only defined this, for an engine to call. None calls it now, so their programs still run.
NO_LONGER_NEEDED = {"numpyro_bnp.protocols.Likelihood.over"}


def keeps(old, new):
    """Whether the old parameters remain, in order, and every new one can be left out."""
    old = [p if p in new else CHANGED_DEFAULTS.get(p, p) for p in old]
    with_default = {" ".join(p.split()[:2]): p for p in new}  # a required one may gain a default
    old = [with_default.get(p, p) for p in old]
    added = [p.split(" ", 2) for p in new if p not in old]
    positional = [p for p in old if "POSITIONAL" in p.split()[1]]
    return (
        [p for p in new if p in old] == old
        and new[: len(positional)] == positional
        and all(default or kind.startswith("VAR") for _, kind, *default in added)
    )


def has_member(owner, name):
    """An attribute of instances shows in its class only as an annotation or an assignment."""
    classes = owner.__mro__ if inspect.isclass(owner) else ()
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(c)
        or re.search(rf"self\.{name}\b.* = ", inspect.getsource(c))
        for c in classes
        if c.__module__.startswith("numpyro_bnp")
    )


def test_the_names_in_the_released_manual_keep_their_parameters():
    broken = []
    for name, old in SIGNATURES.items():
        if name in NO_LONGER_NEEDED:
            continue
        path, member = name.rsplit(".", 1)
        if not has_member(owner := pkgutil.resolve_name(path), member):
            broken.append(f"{name} is gone")
        elif old is None or name in OVERLOADED:
            continue
        elif not keeps(old, new := released.parameters(getattr(owner, member))):
            broken.append(f"{name} took {old}, and now takes {new}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "function, allowed",
    [
        (lambda a, b=1, c=0, *, d=2, e=3, **more: 0, True),
        (lambda a=0, b=1, *, d=2: 0, True),
        (lambda a, c=0, b=1, *, d=2: 0, False),
        (lambda a, b=2, *, d=2: 0, False),
        (lambda a, *, b=1, d=2: 0, False),
        (lambda x, b=1, *, d=2: 0, False),
        (lambda a, b=1, *, d=2, e: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_optional_parameters_may_be_added(function, allowed):
    old = released.parameters(lambda a, b=1, *, d=2: 0)
    assert keeps(old, released.parameters(function)) == allowed


@pytest.mark.parametrize("kind", SITES)
def test_sites_keep_their_names_and_shapes(kind):
    assert released.sites((KINDS | MEASURES)[kind]) == SITES[kind]


@pytest.mark.parametrize("kind", FIELDS)
def test_gibbs_keeps_its_extra_fields(kind):
    found = released.fields(KINDS[kind])
    assert {name: found.get(name) for name in FIELDS[kind]} == FIELDS[kind]
    defaults = {"proposed", "accepted", "accept_prob", "num_steps", "diverging"}
    assert defaults <= set(bnp.AutoGibbs(KINDS[kind]).default_fields)


def stored(name, part):
    with np.load(FOLDER / f"{name}_{part}.npz") as arrays:
        return dict(arrays)


def assert_same(found, expected):
    """To float32's rounding, or for ``rough_*`` to what a few rows with other labels would move."""
    for name, value in expected.items():
        assert np.shape(found[name]) == value.shape, name
        atol = 0.05 if name.startswith("rough") else 1e-5
        assert_allclose(found[name], value, rtol=1e-4, atol=atol, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("name", SAVED)
def test_saved_latent_sites_give_the_recorded_ones(name):
    draws, y = stored(name, "draws"), stored(name, "answers")["y"]
    latents = {site: x for site, x in draws.items() if SITES[name][site].startswith("sample")}
    assert latents.keys() < draws.keys()

    def replay(values):
        sites = handlers.trace(handlers.substitute(SAVED[name], values)).get_trace(y)
        return {site: sites[site]["value"] for site in draws}

    assert_same(jax.jit(jax.vmap(replay))(latents), draws)


@pytest.mark.parametrize("name", SAVED)
def test_saved_draws_give_the_same_answers(name):
    expected = stored(name, "answers")
    assert_same(released.answers(name, stored(name, "draws"), expected.pop("y")), expected)


@pytest.mark.parametrize("name", SAVED)
def test_saved_fits_load_whole_and_continue(name):
    expected, y = stored(name, "contents"), stored(name, "answers")["y"]
    further = expected.pop("further")
    fit = bnp.NaturalSVI(SAVED[name]).load(FOLDER / f"{name}_fit.npz", y)
    assert_same(released.contents(name, fit), expected)
    losses = released.continued(name, fit, y).losses
    assert_array_equal(losses[:-2], expected["losses"])
    assert_allclose(losses, further, rtol=1e-4)
