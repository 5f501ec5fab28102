"""The stopping rule by itself: scripted diagnoses go in, and a schedule comes out."""

import math
from dataclasses import replace
from itertools import repeat

import pytest

from numpyro_bnp.fitting.diagnosis import Mixing
from numpyro_bnp.fitting.progress import Progress
from numpyro_bnp.fitting.stopping import StoppingRule

ASKED = Progress(num_chains=4, num_samples=1000, ess=400, r_hat=1.01)
GOOD, SLOW, APART = Mixing(1.0, 500), Mixing(1.02, 100), Mixing(1.5, 10)


def follow(diagnoses, max_sweeps=math.inf, progress=None):
    """The last progress, the lengths of the warm-ups, and the sweeps at each later decision."""
    rule, diagnoses, warm_ups, checks = StoppingRule(max_sweeps), iter(diagnoses), [], []
    progress = progress or rule.start(ASKED)
    while not progress.outcome:
        progress = replace(progress, sweeps=progress.sweeps + rule.sweeps_due(progress))
        (warm_ups if progress.warming else checks).append(progress.sweeps)
        progress = rule.decide(progress, GOOD if progress.warming else next(diagnoses))
    return progress, warm_ups, checks


def test_only_two_passes_in_a_row_stop_a_run():
    progress, warm_ups, checks = follow([GOOD, SLOW, GOOD, GOOD])
    assert (progress.outcome, warm_ups, checks) == ("converged", [500], [1000, 1300, 1690, 2197])


def test_the_goal_has_a_margin_unless_no_run_could_meet_it():
    assert follow(repeat(Mixing(1.0, 401)), 10_000)[0].outcome == "sweeps"
    greedy = StoppingRule().start(replace(ASKED, ess=4000))
    assert follow([Mixing(1.0, 4000)] * 2, progress=greedy)[0].outcome == "converged"


def test_chains_that_are_far_apart_get_two_longer_warm_ups():
    assert follow(repeat(APART), 10**6)[1] == [500, 2000, 8000]
    assert follow(repeat(SLOW), 10**6)[1] == [500]
    assert follow(repeat(APART), 6000)[1] == [500]


@pytest.mark.parametrize("max_sweeps", [1, 2, 150, 1500, 1501, 30_000])
def test_a_budget_is_spent_exactly_and_ends_with_draws(max_sweeps):
    progress, warm_ups, _ = follow(repeat(APART), max_sweeps)
    assert progress.outcome == "sweeps" and progress.sweeps > 0
    assert progress.earlier_sweeps + progress.sweeps == max_sweeps
    assert sum(warm_ups) <= max(0.4 * max_sweeps, 1)


def test_a_resumed_run_keeps_its_schedule_and_its_passes_for_the_same_goals():
    rule, stopped = StoppingRule(), follow(repeat(GOOD), 1700)[0]
    assert follow(repeat(GOOD), progress=rule.resume(stopped, 400, 1.01))[2] == [1300]
    assert follow(repeat(GOOD), progress=rule.resume(stopped, 450, 1.01))[2] == [1300, 1690]
    assert rule.resume(follow(repeat(GOOD))[0], 400, 1.01).outcome == "converged"
    assert follow([GOOD], 100, rule.resume(stopped, 400, 1.01))[0].sweeps == stopped.sweeps
