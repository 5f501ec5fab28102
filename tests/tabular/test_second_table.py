"""A second table with the same kinds of columns uses the traces and the programs of the first."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, compilations, mixture_model
from sklearn.metrics import adjusted_rand_score

import numpyro_bnp as bnp
from numpyro_bnp.core import names
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.estimators import DirichletProcessMixture
from numpyro_bnp.runtime import forms

pytestmark = [
    pytest.mark.reuse,
    pytest.mark.filterwarnings(
        "ignore::numpyro_bnp.ConvergenceWarning", "ignore:The early and late"
    ),
]


def untidy_frame(size):
    """Two clusters, whose rows alternate. Names, levels, origins and ties depend on the size."""
    rng, far = np.random.default_rng(size), np.arange(size) % 2
    columns = {
        f"time {size}": 1e7 * size + rng.normal(10 * far).round(1),
        "rounded": rng.normal(5 * far).round(1),
        "kind": pd.Categorical(np.where(far, f"far {size}", "near")),
    }
    frame = pd.DataFrame(columns)
    for name in frame:
        frame.loc[rng.choice(size, 4), name] = np.nan
    return frame


def base_of(frame):
    return bnp.families.Columns.from_data(bnp.as_table(frame, verbose=False))


def test_the_encoding_of_a_table_is_no_part_of_its_form():
    def form(frame):
        problem = Problem.of(Program(mixture_model(base_of(frame), 6), (frame,))).padded()
        return forms.digest(jax.tree.structure(problem), [*map(np.shape, jax.tree.leaves(problem))])

    assert form(untidy_frame(80)) == form(untidy_frame(120)) is not None


def test_a_jitted_function_still_tells_two_encodings_apart():
    same = jax.jit(lambda base: base)
    for base in map(base_of, map(untidy_frame, (80, 120))):
        assert same(base).schema == base.schema and same(base).names == base.names


@pytest.mark.slow
def test_fit_traces_nothing_and_answers_in_the_new_words(tmp_path):
    def use(frame):
        model = mixture_model(base_of(frame), 6)
        fit = bnp.fit(KEY, model, frame, max_sweeps=100, progress_bar=False)
        return fit, fit.clusters().describe()

    use(untidy_frame(80))[0].save(tmp_path / "fit.npz")
    with compilations("jaxpr_to_mlir_module") as traced:
        fit, described = use(untidy_frame(120))
    assert not traced
    np.testing.assert_allclose(described["time 120", "mean"], 1.2e9, atol=20, rtol=0)
    fit.save(tmp_path / "fit.npz")
    stored = np.load(tmp_path / "fit.npz")
    (levels,) = (stored[key] for key in stored if key.endswith("names:y"))
    assert names.decode(levels)[0].endswith("far 120")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gibbs", "variational"])
def test_the_estimator_traces_nothing(engine):
    def use(frame):
        mixture = DirichletProcessMixture(
            engine=engine, truncation=6, num_samples=50, max_sweeps=100, random_state=0
        )
        assert adjusted_rand_score(mixture.fit_predict(frame), np.arange(len(frame)) % 2) > 0.9
        assert np.isfinite(mixture.score(frame))

    use(untidy_frame(80))
    with compilations("jaxpr_to_mlir_module") as traced:
        use(untidy_frame(120))
    assert not traced
