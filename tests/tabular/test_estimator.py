"""The scikit-learn estimator."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import same_partition
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from numpyro_bnp.estimators import DirichletProcessMixture

TRUTH = np.arange(90) % 3 == 0
X = np.random.default_rng(0).normal(10.0 * TRUTH, 1.0)
QUICK = {"engine": "variational", "truncation": 6, "num_samples": 50, "random_state": 0}


def test_a_data_frame():
    frame = pd.DataFrame({"x": X, "kind": np.where(TRUTH, "far", "near")})
    mixture = DirichletProcessMixture(**QUICK)
    assert_array_equal(mixture.fit_predict(frame), TRUTH)
    mixture = pickle.loads(pickle.dumps(mixture))
    assert_array_equal(mixture.predict(frame[["kind", "x"]]), TRUTH)
    assert_allclose(mixture.weights_, [2 / 3, 1 / 3], atol=0.03)
    exact = stats.norm(10.0 * TRUTH).logpdf(X) + np.log(np.where(TRUTH, 1 / 3, 2 / 3))
    assert_allclose(mixture.score(frame), exact.mean(), atol=0.06)
    rows, labels = mixture.sample(80)
    assert list(rows) == ["x", "kind"] and np.mean((rows["x"] > 5) == labels) > 0.95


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
    steps = make_pipeline(
        StandardScaler(), DirichletProcessMixture(random_state=0, max_seconds=300)
    )
    assert same_partition(steps.fit_predict(X[:, None]), TRUTH)
    assert steps[-1].engine_ == "gibbs" and steps[-1].converged_
    scaled = steps[0].transform(X[:, None])
    assert_array_equal(steps[-1].predict(sparse.csr_array(scaled)), steps[-1].labels_)


@pytest.mark.slow
def test_the_digits():
    images, digits = load_digits(return_X_y=True)
    labels = DirichletProcessMixture(random_state=0).fit_predict(images)
    assert adjusted_rand_score(digits, labels) >= 0.6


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
