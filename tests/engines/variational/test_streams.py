"""The order of a stream's rows does not matter, and few of them are in memory at once."""

import itertools
import tracemalloc

import numpy as np
import pytest
from helpers import mixture_model, vi
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_bnp as bnp
from numpyro_bnp.engines.variational import ascent, shuffling
from numpyro_bnp.engines.variational.shuffling import Shuffler, uniform_sample

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::numpyro_bnp.ConvergenceWarning")
SIZE, SHARES = 200_000, np.array([0.4, 0.3, 0.2, 0.098, 0.002])
RNG = np.random.default_rng(0)
BY_CLUSTER = RNG.normal(np.repeat(10.0 * np.arange(5), (SIZE * SHARES).round().astype(int)))
ORDERS = {
    "by value": np.sort(BY_CLUSTER),
    "rare cluster last": BY_CLUSTER,
    "drifting": BY_CLUSTER[np.argsort(BY_CLUSTER + RNG.normal(0, 10, SIZE))],
    "shuffled": RNG.permutation(BY_CLUSTER),
}
MODEL = mixture_model(bnp.families.Normal(20.0, 1e-3, 2.0, 2.0), 10, 1.0)


@pytest.mark.parametrize(
    "order, kind, steps",
    [
        ("by value", iter, 200),
        pytest.param("rare cluster last", list, 200, marks=slow),
        ("rare cluster last", iter, 5),  # the steps use an eighth of the rows
        pytest.param("drifting", iter, 200, marks=slow),
        pytest.param("shuffled", list, 200, marks=slow),
    ],
)
def test_any_order_gives_the_same_clusters(order, kind, steps):
    fit = vi(MODEL, bnp.Stream(kind(np.split(ORDERS[order], 40)), SIZE), steps=steps)
    # Four standard errors of a share in the 32,768 rows that even the shortest run sees.
    error = 4 * np.sqrt(SHARES * (1 - SHARES) / 2**15)
    assert (np.abs(fit.counts["G"][:5] / SIZE - SHARES) < error).all()
    assert fit.counts["G"][5:].max() < 0.5
    assert_allclose(fit.params["G_auto_statistics_mean"][:5].ravel(), 10 * np.arange(5), atol=0.5)
    with pytest.raises(ValueError, match="has not kept its rows"):
        fit.clusters()


def test_a_batch_is_fetched_before_the_host_waits_for_the_last_step(monkeypatch):
    events, deal, wait = [], Shuffler.deal, ascent._checked_loss
    monkeypatch.setattr(Shuffler, "deal", lambda self: events.append("fetch") or deal(self))
    monkeypatch.setattr(ascent, "_checked_loss", lambda x: events.append("wait") or wait(x))
    vi(MODEL, bnp.Stream(np.split(ORDERS["shuffled"], 40), SIZE), steps=3)
    assert events[events.index("fetch") :] == ["fetch", "fetch", "wait", "fetch", "wait", "wait"]


def test_each_row_is_as_likely_at_each_place_of_the_sample():
    rng, repeats, seen = np.random.default_rng(0), 1500, np.zeros((5, 30))
    for _ in range(repeats):
        pieces = iter(np.split(np.arange(30), [1, 8, 9, 20]))
        rows, count = uniform_sample(rng, pieces, 5, np.inf)
        assert count == 30 and len(set(rows)) == 5
        seen[np.arange(5), rows] += 1
    chi_square = (np.square(seen - repeats / 30) / (repeats / 30)).sum()
    assert chi_square < 145 + 4 * np.sqrt(2 * 145)


def dealt(stream, batch_size, steps):
    shuffler = Shuffler(stream, batch_size, steps, [0])
    batches = (shuffler.deal() for _ in range(steps))
    return np.array(list(itertools.takewhile(lambda x: x is not None, batches)))


def numbered(count, length=100):
    return (np.arange(i * length, (i + 1) * length) for i in range(count))


@pytest.mark.parametrize("shuffled", [False, True])
def test_an_iterator_deals_each_row_once_and_a_list_restarts(shuffled):
    once = dealt(bnp.Stream(numbered(10), 1000, shuffled), 50, 99)
    assert_array_equal(np.sort(once, None), np.arange(1000))
    thrice = dealt(bnp.Stream(list(numbered(10)), 1000, shuffled), 30, 100)
    assert_array_equal(np.bincount(thrice.ravel()), [3] * 1000)


@pytest.mark.parametrize("kind, shuffled", [(iter, False), (list, False), (iter, True)])
def test_memory_stays_bounded_when_the_steps_need_more_rows(kind, shuffled, monkeypatch):
    monkeypatch.setattr(shuffling, "_MOST_BYTES", 2**18)
    stream = bnp.Stream(kind(numbered(1000, 1000)), 10**6, shuffled)
    tracemalloc.start()
    shuffler = Shuffler(stream, 5000, 20, [0])
    means = [shuffler.deal().mean() for _ in range(20)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21  # the stream has 8 MB
    if shuffled:
        assert next(stream.batches)[0] < 120_000
    else:
        assert_allclose(means, 500_000, atol=4 * 10**6 / np.sqrt(12 * 5000))


def test_a_size_that_is_only_roughly_right_and_an_endless_iterator():
    assert dealt(bnp.Stream(numbered(12), 1000), 100, 10).max() > 1100
    assert dealt(bnp.Stream(numbered(8), 1000), 100, 10).shape == (8, 100)
    assert dealt(bnp.Stream(numbered(10**9), 1000), 100, 50).shape == (50, 100)
    mixed = [np.zeros(0), np.zeros(3, int), np.full(3, 0.5)]
    assert dealt(bnp.Stream(mixed, 6), None, 2).sum() == 1.5
