"""A saved variational fit keeps the defaults and the names that it was made with."""

import numpy as np
import numpyro
import pytest
import stored
from helpers import KEY, NORMAL, canonical, vi
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp

slow = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in stored.NAMES])
def test_fits_of_the_release_open_continue_and_can_be_saved_again(name, tmp_path):
    model, y = stored.program(name)
    engine, expected = (
        bnp.NaturalSVI(model),
        np.load(stored.FOLDER / f"{name}_variational_answers.npz"),
    )
    engine.load(stored.FOLDER / f"{name}_variational.npz", y).save(tmp_path / "again.npz")
    fit = engine.load(tmp_path / "again.npz", y)
    assert_array_equal(fit.counts["G"], expected["counts"])
    found = stored.fitted_answers(fit)
    assert canonical(found["labels"]) == canonical(expected["labels"])
    assert_allclose(found["weights"], expected["weights"], atol=0.02)
    further = engine.run(KEY, 1, y, init_state=fit)
    assert_allclose(further.losses[-1], fit.losses[-1], rtol=1e-4)


@slow
def test_other_names_of_groups_are_refused(tmp_path):
    def model(y, group):
        with numpyro.plate("groups", 2):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 4)
        numpyro.sample("y", bnp.Mixture(G[group]), obs=y)

    y, engine = np.arange(6.0) % 2, bnp.NaturalSVI(model)
    ours, others = np.array(["east", "north"] * 3), np.array(["north", "west"] * 3)
    vi(model, y, ours, steps=0).save(path := tmp_path / "fit.npz")
    fit = engine.load(path, y, ours)
    with pytest.raises(ValueError, match="'east', 'north'.*'north', 'west'"):
        engine.load(path, y, others)
    with pytest.raises(ValueError, match="but the fit had"):
        engine.run(KEY, 1, y, others, init_state=fit)
