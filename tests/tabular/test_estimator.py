"""The scikit-learn estimator."""

import io
import itertools
import pickle
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, same_partition
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import numpyro_bnp as bnp
from numpyro_bnp import estimator_fitting, estimators
from numpyro_bnp.engines.gibbs.chains import Chains
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.variational.loop import Loop
from numpyro_bnp.estimators import DirichletProcessMixture
from numpyro_bnp.fitting.reservoir import Reservoir
from numpyro_bnp.runtime import memory

TRUTH = np.arange(90) % 3 == 0
X = np.random.default_rng(0).normal(10.0 * TRUTH, 1.0)
QUICK = {"engine": "variational", "truncation": 6, "num_samples": 50, "random_state": 0}


class OnlyPlainData(pickle.Unpickler):
    def find_class(self, module, name):
        plain = module.split(".")[0] in ("numpy", "pandas", "pyarrow", "builtins")
        assert plain or name == "DirichletProcessMixture", f"{module}.{name}"
        return super().find_class(module, name)


def pickled(estimator):
    return OnlyPlainData(io.BytesIO(pickle.dumps(estimator))).load()


def assert_one_partition(mixture, rows):
    found, sizes = mixture.clustering_, np.bincount(mixture.labels_)
    assert sizes.min() > 0 and (np.diff(sizes) <= 0).all()
    assert len(sizes) == mixture.n_components_ == len(mixture.weights_) == len(found)
    assert_array_equal(found.labels, mixture.labels_)
    assert_array_equal(mixture.predict(rows), mixture.labels_)
    assert_array_equal(found.describe().xs("mean", level="estimate")["size", "rows"], sizes)


def test_a_data_frame():
    frame = pd.DataFrame({"x": X, "kind": np.where(TRUTH, "far", "near")})
    mixture = DirichletProcessMixture(**QUICK)
    assert_array_equal(mixture.fit_predict(frame), TRUTH)
    mixture = pickled(mixture)
    assert_array_equal(mixture.predict(frame[["kind", "x"]]), TRUTH)
    assert_allclose(mixture.weights_, [2 / 3, 1 / 3], atol=0.03)
    exact = stats.norm(10.0 * TRUTH).logpdf(X) + np.log(np.where(TRUTH, 1 / 3, 2 / 3))
    assert_allclose(mixture.score(frame), exact.mean(), atol=0.06)
    rows, labels = mixture.sample(80)
    assert list(rows) == ["x", "kind"] and np.mean((rows["x"] > 5) == labels) > 0.95


def test_a_cluster_that_is_no_rows_likeliest_is_given_up(monkeypatch):
    """The point partition is made to set apart one row, which every draw puts with its like."""
    atoms = {"G_sticks": np.tile([-0.7, 20.0], (10, 1)), "G_atoms": np.tile([10.0, 0, 99], (10, 1))}

    def model(table):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal()), 3)
        numpyro.sample(
            "y", bnp.Mixture(G, dist.Normal, missing=np.isnan(y := table.values[:, 0])), obs=y
        )

    monkeypatch.setattr(
        estimator_fitting.Labelled, "point_partition", lambda *_: np.r_[1, 2 * ~TRUTH[1:]]
    )
    samples = atoms | {"G_weights": np.tile([0.3318122, 0.6681878, 0], (10, 1))}
    program = Program(model, (bnp.as_table(X[:, None], verbose=False),))
    found = estimator_fitting.clustering(KEY, program, samples)
    assert_array_equal(found.labels, TRUTH)
    assert_allclose(found.weights.mean(0), [0.6681878, 0.3318122], rtol=1e-5)
    assert_allclose(found.atoms[0], [0, 10])


def test_a_pickle_of_a_later_version_is_refused():
    mixture = pickled(DirichletProcessMixture(truncation=7))
    assert mixture.get_params() == DirichletProcessMixture(truncation=7).get_params()
    with pytest.raises(ValueError, match="later version"):
        mixture.__setstate__(mixture.__getstate__() | {"version": 1000})


def exceptions(estimator):
    reason = "The check reads the tags of a classifier from any estimator with predict_proba."
    return {f"check_estimator_sparse_{kind}": reason for kind in ("array", "matrix")}


def test_bad_arguments():
    for options, message in ({"engine": "em"}, "engine must be"), ({"covariance": "tied"}, "cov"):
        with pytest.raises(ValueError, match=message):
            DirichletProcessMixture(**options).fit(X[:, None])


@pytest.mark.slow
def test_the_package_does_not_import_scikit_learn():
    code = "import sys, numpyro_bnp; assert not {'sklearn', 'pandas'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_gibbs_in_a_pipeline():
    steps = make_pipeline(StandardScaler(), DirichletProcessMixture(random_state=0))
    assert same_partition(steps.fit_predict(X[:, None]), TRUTH)
    assert steps[-1].engine_ == "gibbs" and steps[-1].converged_
    scaled = steps[0].transform(X[:, None])
    assert_array_equal(steps[-1].predict(sparse.csr_array(scaled)), steps[-1].labels_)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning", "ignore:The early and late")
def test_skewed_columns_give_one_partition_whatever_the_clock(monkeypatch):
    rows = np.random.default_rng(0).lognormal(size=(200, 3))
    monkeypatch.setattr(estimator_fitting, "_GIBBS_WORK", estimator_fitting._GIBBS_WORK // 20)
    first = DirichletProcessMixture(random_state=0).fit(rows)
    assert_one_partition(first, rows)
    clock = itertools.count(0.0, 100.0)  # a machine on which each step takes minutes
    monkeypatch.setattr("numpyro_bnp.fitting.run.now", lambda: next(clock))
    second = DirichletProcessMixture(random_state=0).fit(rows)
    assert_array_equal(first.labels_, second.labels_)
    assert_array_equal(first.samples_["G_weights"], second.samples_["G_weights"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning", "ignore:The early and late")
def test_the_default_draws_keep_within_their_bytes_when_the_truncation_is_raised(monkeypatch):
    monkeypatch.setattr(estimator_fitting, "_BYTES_OF_DRAWS", budget := 200_000)
    add, held = Reservoir.add, []

    def measured(self, block, last):
        add(self, block, last)
        held.append(memory.num_bytes(self.draws()))

    monkeypatch.setattr(Reservoir, "add", measured)
    mixture = DirichletProcessMixture(concentration=20.0, max_sweeps=300, random_state=0)
    samples = mixture.fit(X[:, None]).samples_
    assert max(held) <= 2 * budget  # a reservoir holds up to twice the draws of its result
    assert samples["G_weights"].shape[1] > 50
    assert 0.9 * budget < sum(x.nbytes for x in samples.values()) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gibbs", "variational"])
def test_ctrl_c_stops_a_cross_validation(engine, monkeypatch):
    owner, name = (Chains, "advance") if engine == "gibbs" else (Loop, "finish")
    original, calls = getattr(owner, name), itertools.count()

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if engine == "variational" or next(calls) == 3:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        cross_val_score(DirichletProcessMixture(**QUICK | {"engine": engine}), X[:, None], cv=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"covariance": "diagonal"}, {"process": "finite"}])
def test_a_pickle_keeps_the_priors_of_its_fit(options, monkeypatch):
    rng = np.random.default_rng(0)
    columns = {"x": X, "y": rng.normal(size=90), "n": rng.poisson(3, 90), "kind": TRUTH, "one": 1.5}
    frame = pd.DataFrame(columns).eval("total = x + y")
    mixture = DirichletProcessMixture(**QUICK | options).fit(frame)
    scores, probs = mixture.score_samples(frame), mixture.predict_proba(frame)
    monkeypatch.setattr(bnp.families.Columns, "from_data", None)
    monkeypatch.setattr(estimators, "_STOPPING_CHANCE", 0.5)
    again = pickled(mixture)
    assert again.model_.args[1] == mixture.model_.args[1] is not None
    assert_array_equal(again.score_samples(frame), scores)
    assert_array_equal(again.predict_proba(frame), probs)
    assert_one_partition(again, frame)


@pytest.mark.slow
def test_the_digits():
    images, digits = load_digits(return_X_y=True)
    labels = DirichletProcessMixture(random_state=0).fit_predict(images)
    assert adjusted_rand_score(digits, labels) >= 0.6


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")
@parametrize_with_checks([DirichletProcessMixture(**QUICK)], expected_failed_checks=exceptions)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_a_finite_mixture_gives_the_number_of_groups():
    X = np.random.default_rng(0).normal(np.repeat([[0.0, 0.0], [8.0, 8.0]], 60, 0))
    options = {"engine": "variational", "num_samples": 100, "random_state": 0}
    probs = DirichletProcessMixture(process="finite", **options).fit(X).num_components_probs_
    assert probs.sum() == pytest.approx(1) and probs[2] > 0.9
    with pytest.raises(ValueError, match='Pass process="finite"'):
        DirichletProcessMixture(num_components=3).fit(X)
