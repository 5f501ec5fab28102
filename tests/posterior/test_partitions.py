"""Point estimates of a partition against brute force, and the priors' calculators."""

import itertools
import tracemalloc

import numpy as np
import pytest
from helpers import NORMAL, canonical, same_partition
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.stats.contingency import crosstab

import numpyro_bnp as bnp
from numpyro_bnp import priors
from numpyro_bnp.posterior.partitions import descent, search

NIG = bnp.NormalizedInverseGaussianProcess
ALL = np.array(sorted({canonical(z) for z in itertools.product(*map(range, range(1, 7)))}))


def distance(a, b, loss):
    if loss == "binder":
        return ((a == a[:, None]) != (b == b[:, None])).mean()
    table = crosstab(a, b).count
    joint, first, second = (
        stats.entropy(x, base=2) for x in (table.ravel(), *map(table.sum, (0, 1)))
    )
    return 2 * joint - first - second


def noisy(truth, draws, rate, seed=0):
    rng, size = np.random.default_rng(seed), truth.max() + 2
    z = np.where(
        rng.random((draws, len(truth))) < rate, rng.integers(size, size=(draws, len(truth))), truth
    )
    return np.array([rng.permutation(size)[row] for row in z])


@pytest.mark.parametrize("loss", ["vi", "binder"])
@pytest.mark.parametrize("seed", range(6))
def test_the_search_finds_the_best_of_all_partitions(loss, seed):
    z = noisy(ALL[np.random.default_rng(seed).integers(len(ALL))], 7, 0.45, seed)
    losses = [np.mean([distance(c, draw, loss) for draw in z]) for c in ALL]
    ball = bnp.credible_ball(z, loss=loss)
    assert_allclose(ball.distances, [distance(ball.center, draw, loss) for draw in z], atol=1e-9)
    assert_allclose(ball.distances.mean(), min(losses), atol=1e-9)


def blurred(size, draws, seed=0):
    """Points on a line, cut in each draw at a few uncertain places."""
    rng = np.random.default_rng(seed)
    places = np.linspace(0, 4, size) + 0.25 * rng.normal(size=(draws, size))
    return np.clip(places + 0.3 * rng.normal(size=(draws, 1)), 0, 3).astype(int)


@pytest.mark.parametrize("loss", ["vi", "binder"])
@pytest.mark.parametrize("large", [False, True])
def test_no_single_move_improves_a_descent(loss, large, monkeypatch):
    if large:  # take the paths of a large input
        for name, value in {"CHUNK": 64, "KEPT_LABELS": 0, "FOCUS_LABELS": 0}.items():
            monkeypatch.setattr(descent, f"_{name}", value)
        monkeypatch.setattr(descent, "_FOCUS_ITEMS", 8)
    z, f = blurred(150, 12), search.size_scores(loss, 150)
    state = descent.TrialPartition(z, f, room=8)
    for start in z:
        state.optima.clear()
        state.adopt(start)
        state.descend()
        (joining, staying), labels = state.costs(), state.labels
        fresh = descent.TrialPartition(z, f, room=8)
        fresh.adopt(labels)
        assert_allclose(joining[state.used], fresh.costs()[0][state.used], atol=1e-7)
        assert_allclose(staying, fresh.costs()[1], atol=1e-7)
    least = np.mean([distance(labels, draw, loss) for draw in z])
    assert_allclose(state.loss + state.offset, least, atol=1e-12)
    for item, label in itertools.product(range(150), [*state.used, *state.free[:1]]):
        other = np.where(np.arange(150) == item, label, labels)
        assert search.distances(other, z, f).mean() > least - 1e-9


def test_crossing_keeps_the_better_half_of_each_partition():
    a = search._Optimum(np.array([0, 0, 1, 1, 2, 2]), np.array([-2.0, -2, -1, 0, 0]))
    b = search._Optimum(np.array([2, 3, 3, 2, 0, 1]), np.array([-1.0, -1, -3, 0, 0]))
    for pair in (a, b), (b, a):
        assert same_partition(search._best_of_both(*pair), np.array([0, 0, 1, 1, 2, 3]))


@pytest.mark.parametrize("loss", ["vi", "binder"])
def test_the_search_beats_every_way_to_cut_a_line(loss):
    z, f = blurred(24, 30), search.size_scores(loss, 24)
    cuts = (c for count in range(4) for c in itertools.combinations(range(1, 24), count))
    losses = [search.distances(np.searchsorted(c, range(24), "right"), z, f) for c in cuts]
    assert bnp.credible_ball(z, loss=loss).distances.mean() <= np.mean(losses, 1).min() + 1e-9


def test_the_estimate_need_not_be_a_draw_and_is_numbered_by_size():
    truth = np.repeat([2, 0, 1], [20, 50, 30])
    z = noisy(truth, 200, 0.1)
    assert not any(same_partition(draw, truth) for draw in z)
    assert_array_equal(bnp.point_partition(z), truth)
    assert_array_equal(bnp.point_partition(z.reshape(2, 100, 100).tolist(), "binder"), truth)


def test_summaries_ignore_the_names_of_the_labels():
    z = noisy(np.arange(40) % 4, 60, 0.6)
    renamed = np.array(
        [7 * np.random.default_rng(i).permutation(9)[row] for i, row in enumerate(z)]
    )
    assert_allclose(bnp.similarity(renamed), (z[:, None] == z[..., None]).mean(0))
    for loss in "vi", "binder":
        for other in renamed, renamed.astype(np.uint8), 10**7 * renamed, renamed.astype(float):
            assert_array_equal(bnp.point_partition(z, loss), bnp.point_partition(other, loss))


def test_a_hundred_thousand_items_need_no_square_matrix():
    truth = np.repeat(np.arange(4), [40_000, 30_000, 20_000, 10_000])
    z = noisy(truth, 40, 0.1)
    tracemalloc.start()
    labels, peak = bnp.point_partition(z), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * z.nbytes
    assert_array_equal(labels, truth)
    with pytest.raises(ValueError, match="similarity matrix of 2000000 items needs 48,000.0 GB"):
        bnp.similarity(np.zeros((1, 2_000_000), int))


def test_the_ball_holds_its_share_and_bounds_it():
    truth = np.arange(12) % 3
    z = noisy(truth, 200, 0.15)
    ball = bnp.credible_ball(z, truth, prob=0.8)
    assert (ball.distances < ball.radius).mean() < 0.8 <= (ball.distances <= ball.radius).mean()
    assert_allclose(distance(ball.farthest, truth, "vi"), ball.radius)
    counts = [len(set(draw)) for draw in z[ball.distances <= ball.radius]]
    assert (ball.coarsest.max() + 1, ball.finest.max() + 1) == (min(counts), max(counts))


def test_padding_stays_and_bad_labels_are_refused():
    paths = np.array([[[3, 3, 5], [5, 5, -1]], [[1, 1, 0], [0, 0, -1]]])
    assert bnp.point_partition(paths, item_ndims=2).tolist() == [[1, 1, 0], [0, 0, -1]]
    assert bnp.point_partition([[4]]).tolist() == [0]
    for z, message in [
        (paths, "pass item_ndims=2"),
        ([0, 1], "shaped draws x items"),
        ([[0, np.nan]], "whole number"),
        ([[0, 1], [0, -2]], "whole number"),
        ({"y": paths}, r"Pick one of \['y'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            bnp.point_partition(z)
    with pytest.raises(ValueError, match="'vi' or 'binder'"):
        bnp.point_partition([[0]], "rand")


def test_the_prior_number_of_clusters_has_the_published_values():
    probs = priors.num_clusters(bnp.PitmanYorProcess(1.2, [0, 0.8], NORMAL), 500)
    assert_allclose(probs[:, 10], [0.0984448739, 2.56237264e-5], rtol=1e-8)
    assert_allclose(probs.sum(1), 1, rtol=1e-10)
    process = bnp.DirichletProcess(30.0, NORMAL)
    probs = priors.num_clusters(process, 20_000)
    assert_allclose(probs @ np.arange(20_001), (30 / (30 + np.arange(20_000))).sum(), rtol=1e-9)


@pytest.mark.parametrize(
    "kind, parameters, expected",
    [
        (bnp.DirichletProcess, {}, 19.233),
        (bnp.PitmanYorProcess, {"discount": 0.25}, 12.216),
        (bnp.PitmanYorProcess, {"discount": 0.75}, 0.698),
        (NIG, {}, 11.074),
    ],
)
def test_concentrations_for_25_clusters_in_50(kind, parameters, expected):
    found = priors.concentration(kind, 25, 50, **parameters)
    assert abs(found - expected) < 1e-3  # the published values are cut off at that digit
    probs = priors.num_clusters(kind(found, base=NORMAL, **parameters), 50)
    assert_allclose(probs @ np.arange(51), 25, rtol=1e-7)


def test_truncations_and_what_cannot_be_had():
    level = priors.truncation(bnp.DirichletProcess(2.0, NORMAL), 1e-3, num_rows=100)
    assert (2 / 3) ** level <= 1e-5 < (2 / 3) ** (level - 1)
    # At a discount of a half, the remainder after k atoms is 3 / (k + 3).
    assert priors.truncation(bnp.PitmanYorProcess(1.0, 0.5, NORMAL), 0.0101) == 295
    with pytest.raises(ValueError, match="beyond even 10000 atoms.*power -0.25"):
        priors.truncation(bnp.PitmanYorProcess(1.0, 0.8, NORMAL), 1e-3)
    with pytest.raises(ValueError, match="expected must be between 7.9.*the least"):
        priors.concentration(NIG, 3, 50)
    with pytest.raises(ValueError, match="simulate the model"):
        priors.num_clusters(bnp.StickBreakingProcess(1.0, 2.0, NORMAL), 5)
