"""A search for the partition of least mean distance from some draws.

Between partitions ``a`` and ``b``, both the variation of information and Binder's loss are
``sum f(a's sizes) + sum f(b's sizes) - 2 sum f(the sizes of their overlaps)``, each for its own
``f``. So the search needs only the overlaps of its clusters with those of the draws.

Like SALSO (Dahl, Johnson and Müller, 2022) it moves items and rebuilds whole clusters, from several
starts. But it moves many items at once, merges clusters, and keeps the best parts of each local
optimum. Throughout, ``draws`` is shaped (draws, items), and ``f`` comes from :func:`size_scores`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from numpyro_bnp.posterior.partition_descent import TINY, Candidate, chunks

# Bounds on the number of labels that the search may read before it begins its last descent.
_LEAST_WORK, _MOST_WORK = 2**15, 2**30
# A local optimum rivals the best if its expected loss is within this factor of it.
_RIVAL = 1.05


def size_scores(loss: str, size: int) -> np.ndarray:
    """``f`` at 0, 1, ..., ``size + 1`` items."""
    if loss not in ("vi", "binder"):
        raise ValueError(f"loss must be 'vi' or 'binder', but is {loss!r}.")
    share = np.arange(size + 2) / size
    return xlogy(share, share) / np.log(2) if loss == "vi" else share**2


def overlaps(a: np.ndarray, b: np.ndarray, width: int) -> np.ndarray:
    """How many items have each pair of labels, where those of ``b`` are below ``width``."""
    height = int(a.max()) + 1
    return np.bincount(a.astype(int) * width + b, minlength=height * width).reshape(height, width)


def distances(labels: np.ndarray, draws: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The distance from the partition ``labels`` to each of the draws."""
    result, width, height = [], int(draws.max()) + 1, int(labels.max()) + 1
    for part in (draws[some] for some in chunks(len(draws), max(len(labels), width * height))):
        cells = (np.arange(len(part))[:, None] * height + labels) * width + part
        counts = np.bincount(cells.ravel(), minlength=len(part) * height * width)
        overlap_counts = counts.reshape(len(part), height, width)
        result.append(f[overlap_counts.sum(1)].sum(1) - 2 * f[overlap_counts].sum((1, 2)))
    return np.maximum(np.concatenate(result) + f[np.bincount(labels)].sum(), 0)


class _Optimum(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray  #: each cluster's part of the loss


def _cross(a: _Optimum, b: _Optimum) -> np.ndarray:
    """The better of two partitions on each set of items that both make up of whole clusters."""
    most = len(a.scores)
    links = np.zeros((most, most), bool)
    links[a.labels, b.labels] = True
    # Each set takes the name of its first cluster in ``a``, which spreads along the links.
    (rows, columns), in_a, in_b = links.nonzero(), np.arange(most), np.full(most, most)
    while (in_a[rows] != in_b[columns]).any():
        np.minimum.at(in_b, columns, in_a[rows])
        np.minimum.at(in_a, rows, in_b[columns])
    better = np.bincount(in_b, b.scores, most + 1) < np.bincount(in_a, a.scores, most + 1) - TINY
    kept, taken = ~better[in_a] & links.any(1), better[in_b]
    names, clashes, free = (
        np.arange(most),
        (kept & taken).nonzero()[0],
        (~kept & ~taken).nonzero()[0],
    )
    if len(clashes) > len(free):
        return min(a, b, key=lambda x: x.scores.sum()).labels
    names[clashes] = free[: len(clashes)]
    return np.where(taken[b.labels], b.labels, names[a.labels])


def _regroup(state: Candidate, items: np.ndarray, draw: np.ndarray) -> None:
    """Group these items as a draw does. To spare work, most of them keep their labels."""
    pieces, free = draw[items], state.free
    table = overlaps(pieces, state.labels[items], len(state.sizes))
    names = table.argmax(1)
    outdone = (table.argmax(0)[names] != np.arange(len(names))) & table.any(1)
    renamed = outdone.nonzero()[0][: len(free)]
    names[renamed] = free[: len(renamed)]
    state.move(items, names[pieces])


def _shift(state: Candidate, ranks: np.ndarray, share: float) -> None:
    """Move a share of each cluster, its most doubtful, to their second choices of higher rank.

    Items at a border may gain by crossing it together, though none gains by crossing alone.
    """
    (joining, staying), used = state.costs(), state.used
    costs, sizes = joining[used], state.sizes
    order = np.lexsort((costs.min(0) - staying, state.labels))
    labels = state.labels[order]
    items = order[np.arange(len(order)) - labels.searchsorted(labels) < share * sizes[labels]]
    second = used[costs[:, items].argmin(0)]
    rising = ranks[second] > ranks[state.labels[items]]
    state.move(items[rising], second[rising])


def _dissolve(state: Candidate, chosen: np.ndarray) -> None:
    """Send the items of the chosen clusters to the best of the others."""
    items, others = chosen[state.labels].nonzero()[0], (~chosen & (state.sizes > 0)).nonzero()[0]
    if len(others):
        state.move(items, others[state.costs()[0][others[:, None], items].argmin(0)])


def _disturbances(state: Candidate, draws: np.ndarray, best: np.ndarray) -> Iterator[None]:
    """Set the state to one start after another. All but every fifth alter the current ``best``."""
    rng, most = np.random.default_rng(0), len(state.sizes)

    def some_clusters() -> np.ndarray:
        chosen, used = np.zeros(most, bool), state.used
        chosen[rng.permutation(used)[: -(-len(used) // 3)]] = True
        return chosen

    while True:
        _regroup(state, np.arange(len(best)), rng.choice(draws))
        yield
        for ranks in rng.random(most) * [[1], [-1]]:
            state.adopt(best)
            _shift(state, ranks, share=2 ** rng.uniform(-5, -1))
            yield
        state.adopt(best)
        _regroup(state, some_clusters()[best].nonzero()[0], rng.choice(draws))
        yield
        state.adopt(best)
        _dissolve(state, some_clusters())
        yield


def search(draws: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The best parts of many descents. ``draws`` number their clusters from 0, with no gaps.

    It stops when its passes are spent, or when several descents in a row find no new *rival*: a
    local optimum that is nearly as good as the best, or better. More items and more clusters make
    more local optima, and so get more passes.
    """
    state = Candidate(draws, f, most=max(64, 2 * int(draws.max()) + 2))
    state.descend()
    best = _Optimum(state.labels.copy(), state.scores.copy())
    starts, typical = _disturbances(state, draws, best.labels), draws.max(1).mean() + 1
    scale, failures, patience = np.clip(np.sqrt(draws.shape[1] / 100), 1, 3), 0, 7
    least, most = _LEAST_WORK / draws.size, _MOST_WORK / draws.size
    while failures + 1 <= min(max(patience, least / 8), most / 8):
        passes = scale * (20 + 3 * min(np.count_nonzero(best.scores), typical, 20))
        if state.work >= draws.size * min(max(passes, least), most):
            break
        next(starts)
        failures += 1
        if not state.descend():
            continue
        if state.loss + state.offset < _RIVAL * (best.scores.sum() + state.offset):
            failures, patience = 0, 10 * scale
        child = _cross(best, _Optimum(state.labels, state.scores))
        if (child != best.labels).any():
            state.adopt(child)
            state.descend()
            best.labels[:], best.scores[:] = state.labels, state.scores
    # The partition with a single cluster is a candidate too.
    return best.labels * (best.scores.sum() <= state.loss_of_one_cluster)
