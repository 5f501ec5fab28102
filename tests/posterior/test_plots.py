"""Pictures show a user's text as it is, and all of a density's mass."""

import io
import pickle
import re
from types import SimpleNamespace

import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, mixture_model
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose

import numpyro_bnp as bnp

TEXTS = ["$$", "$0 - $25,000", "_other", r"a\$b$"]
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def axes():
    return Figure().subplots()


def known(weights, atoms, kernel):
    """A model whose measure is given, and its draws."""
    base = {name: dist.Normal().expand(np.shape(x)[1:]).to_event() for name, x in atoms.items()}
    model = mixture_model(base, len(weights), 1.0, kernel)
    return bnp.handlers.fix(model, "G", weights=weights, atoms=atoms), {"unused": np.zeros(20)}


def normal(atom):
    return dist.Normal(atom["loc"], atom["scale"]).to_event()


def assert_shown(ax, texts):
    """The figure is saved after a copy, which makes its ticks anew."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        pickle.loads(pickle.dumps(ax.figure)).savefig(file := io.StringIO(), format="svg")
    assert [text for text in texts if f"{text}</text>" not in file.getvalue()] == []


def test_names_stay_text(rng):
    assert_shown(bnp.plots.similarity([[0, 0, 1, 1]], [0, 0, 1, 1], names=TEXTS, ax=axes()), TEXTS)
    topics = SimpleNamespace(shares=np.ones(4), top_words=lambda *_: [[x] for x in TEXTS])
    assert_shown(bnp.plots.top_words(topics, ax=axes()), TEXTS)
    law = SimpleNamespace(num_rows=4, is_discrete=False, pdf=lambda x: rng.random((3, 4, len(x))))
    assert_shown(bnp.plots.curves(law, "pdf", [0, 1], labels=TEXTS, ax=axes()), TEXTS)


@pytest.mark.slow
def test_a_table_is_shown_in_its_own_words_and_units(rng):
    frame = {"$ in $": 1e6 + rng.normal(size=40), "_income": TEXTS * 10, "n": rng.poisson(2, 40)}
    table = bnp.as_table(frame)
    model = mixture_model(bnp.families.Columns.from_data(table), 4, 1.0)
    fit = bnp.NaturalSVI(model, verbose=False).run(KEY, 20, table, progress_bar=False)
    samples = fit.sample_posterior(KEY, 20)
    found = bnp.clusters(KEY, model, samples, table)
    assert_shown(bnp.plots.profiles(found, ax=axes()), ["$ in $", *TEXTS])
    assert_shown(bnp.plots.scatter(found, [*frame][:2], ax=axes()), [*frame][:2] + TEXTS)
    x, heights = bnp.plots.density(model, samples, table, features=0, ax=axes()).lines[0].get_data()
    assert_allclose(np.trapezoid(heights * (x - 1e6), x), 0, atol=0.5)
    x, probs = bnp.plots.density(model, samples, table, features=2, ax=axes()).lines[0].get_data()
    assert (x % 1 == 0).all() and abs(probs.sum() - 1) < 0.02


@pytest.mark.parametrize("shape", ["spike", pytest.param("tails", marks=pytest.mark.slow)])
def test_a_curve_has_all_the_mass(shape, rng):
    if shape == "spike":
        atoms = {"loc": np.array([1.0, 0.6]), "scale": np.array([1e-5, 0.1])}
        y, kernel = np.r_[np.ones(44), rng.normal(0.6, 0.1, 56)], normal
    else:
        atoms = {"loc": np.zeros(2), "scale": np.ones(2)}
        y, kernel = np.r_[rng.standard_cauchy(99), 5000], lambda atom: dist.Cauchy(**atom)
    ax = bnp.plots.density(*known([0.44, 0.56], atoms, kernel), y, ax=axes())
    x, heights = ax.lines[0].get_data()
    assert_allclose(np.trapezoid(heights, x), 1, atol=0.02)
    if shape == "spike":
        (label,) = ax.texts
        assert abs(int(label.get_text().removesuffix("%")) - 44) <= 1
    else:
        assert_allclose(heights.max(), 1 / np.pi, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [(1e-5, 1e-5), (1e-5, 1.0)])
def test_contours_enclose_their_shares_of_the_mass(scale, rng):
    atoms = {"loc": np.array([[4.0, 4.0], [0, 0]]), "scale": np.array([scale, (1, 1)])}
    labels = (rng.random(4000) > 0.44).astype(int)
    y = rng.normal(atoms["loc"][labels], atoms["scale"][labels])
    ax = bnp.plots.density(*known([0.44, 0.56], atoms, normal), y, ax=axes())
    shares = [
        np.any([Path(ring).contains_points(y) for ring in path.to_polygons()], 0).mean()
        for path in ax.collections[0].get_paths()
    ]
    assert_allclose(shares[:3], [0.95, 0.75, 0.5], atol=0.03)
    assert re.match("4[345]% near x = 4", ax.texts[0].get_text())
