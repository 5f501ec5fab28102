"""Segments that last far longer than the default ``max_duration``."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, assert_mean, trace
from numpyro.infer import log_likelihood

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.truncation import raised, with_raised

STAYS = [190, 210, 200, 195, 205, 100]
Y = np.random.default_rng(0).normal(np.repeat([-5.0, 5.0] * 3, STAYS), 0.5)


def model(y, max_duration=None):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 4)
    P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
    durations = bnp.negative_binomial_durations("D", P, typical=6.0)
    law = bnp.HiddenSemiMarkov(P, durations, num_steps=len(y), max_duration=max_duration)
    numpyro.sample("y", law, obs=y)


def test_only_an_open_limit_is_raised():
    def after_binding(program):
        (name,) = program.survey(lambda run: list(run.term("y").limits))
        return raised(program, {name: 1.0})

    program = Program(model, (Y,))
    for size in 128, 256, 512, 1024:
        assert list((sizes := after_binding(program)).values()) == [size]
        program = with_raised(program, sizes)
    assert not after_binding(Program(model, (Y, 64)))


def test_a_simulation_is_not_cut_at_an_open_limit():
    def two_states():
        G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 2)
        P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
        numpyro.sample(
            "y", bnp.HiddenSemiMarkov(P, dist.Poisson(300.0), num_steps=400), obs=Y[:400]
        )

    paths = np.asarray(trace(two_states)["y"]["fn"].sample_path(KEY, None, (1000,)))
    first_stays = (paths != paths[:, :1]).argmax(1)
    assert_mean(np.c_[first_stays, (first_stays - 301) ** 2], [301, 300])


@pytest.mark.slow
def test_fit_raises_the_limit_and_its_draws_remember_it(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The truncation of measure")  # few atoms, for speed
        warnings.filterwarnings("error", "The limit")
        options = {"num_chains": 2, "num_samples": 100, "ess": 30, "r_hat": 1.2}
        fit = bnp.fit(KEY, model, Y, progress_bar=False, **options)
        fit.save(tmp_path / "fit.npz")
        draws = fit.get_samples()
        assert "P_max_duration was raised to 256" in " ".join(str(fit).split())

        # Each state's whole stays have a mean near 200, and so its posterior must cover that.
        means = np.asarray(fit.clusters().atoms["duration_mean"])
        low, high = np.quantile(means, [0.05, 0.95], axis=0)
        assert means.shape[1] == 2 and ((low > 100) & (low < 200) & (high > 200)).all()

        some = {name: x[:3] for name, x in draws.items()}
        bare = {name: x for name, x in some.items() if "max_duration" not in name}
        expected = log_likelihood(model, bare, Y, 256)["y"]
        np.testing.assert_allclose(log_likelihood(model, some, Y)["y"], expected, 1e-5)
        steps = bnp.step_log_likelihood(model, some, Y)["y"]
        np.testing.assert_allclose(steps.sum(1), expected, 1e-4)

        again = bnp.load(tmp_path / "fit.npz", model, Y).get_samples()
        np.testing.assert_array_equal(again["D_mean"], draws["D_mean"])

    # Draws that do not list the limits were made with the first, and are read with it.
    with pytest.warns(bnp.TruncationWarning, match="P_max_duration binds"):
        earlier = bnp.step_log_likelihood(model, bare, Y)["y"].sum(1)
    np.testing.assert_allclose(earlier, log_likelihood(model, bare, Y, 64)["y"], 1e-4)
