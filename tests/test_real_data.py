"""Both engines on real data, with no ArviZ. CI also runs these on the accelerators' versions."""

import numpy as np
import numpyro
import pytest
from helpers import KEY, mixture_model, vi

import numpyro_bnp as bnp

pytestmark = [pytest.mark.slow, pytest.mark.core, pytest.mark.optimised]
ENGINES = {
    "gibbs": lambda *args, max_sweeps=None: bnp.fit(
        KEY, *args, num_samples=250, ess=100, r_hat=1.05, max_sweeps=max_sweeps
    ),
    "variational": lambda *args, max_sweeps=None: vi(*args),
}
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def agreement(truth, labels):
    """The share of the rows in the largest cell of their kind, if those cells' clusters differ."""
    cells = [np.bincount(labels[truth == kind]) for kind in np.unique(truth)]
    assert len({x.argmax() for x in cells}) == len(cells)
    return sum(x.max() for x in cells) / len(labels)


@each_engine
def test_the_penguins_fall_into_their_species(engine):
    birds = bnp.datasets.load("penguins").dropna(subset="body_mass_g")
    y = birds[["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]]
    fit = engine(mixture_model(bnp.families.MultivariateNormal.from_data(y), None), y)
    assert fit.converged and agreement(birds["species"].to_numpy(), fit.clusters().labels) > 0.9
    assert 3 <= fit.summary().loc["G_num_clusters", "mean"] < 10
    assert abs(np.median(fit.predict(KEY)["y"][..., 3]) - y["body_mass_g"].median()) < 200


@each_engine
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning")
def test_a_short_eruption_of_the_geyser_is_followed_by_a_long_one(engine):
    y = bnp.datasets.load("geyser")["duration"].to_numpy()
    base = bnp.families.Normal.from_data(y)

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(0.5, base), 10)
        P = bnp.measure("P", bnp.MarkovTransitions(2.0, G))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=len(y)), obs=y)

    new = engine(model, y, max_sweeps=2000).predict(KEY)["y"]
    assert abs((new < 3).mean() - (y < 3).mean()) < 0.05
    assert (new[:, 1:] > 3)[new[:, :-1] < 3].mean() > 0.9


def test_a_table_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="no table named 'iris'.*'penguins'"):
        bnp.datasets.load("iris")
