"""A search for the partition of least mean distance from some draws.

Between partitions ``a`` and ``b``, both the variation of information and Binder's loss are
``sum f(a's sizes) + sum f(b's sizes) - 2 sum f(the sizes of their overlaps)``, each for its own
``f``. So the search needs only the overlaps of its clusters with those of the draws.

A *descent* (``descent.py``) improves a partition until it is a local optimum. As in SALSO
(Dahl, Johnson and Müller, 2022), the search makes many descents. Most start from a disturbed copy
of the best partition so far, which then takes over whichever of their clusters are better.

Throughout, ``draws`` is shaped (draws, items), and ``f`` comes from :func:`size_scores`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from numpyro_bnp.posterior.partitions.descent import TINY, TrialPartition, chunks

# These numbers trade time against the chance of missing the best partition.
# A *pass* reads each drawn label once.

# A search may always read the first number of labels, so that small inputs get a thorough one. It
# starts no descent after the second, so that large inputs end.
_LEAST_WORK, _MOST_WORK = 2**15, 2**30
# Within those bounds it may make so many passes, and so many more for each of the first 20
# clusters, since more clusters make more local optima.
_BASE_PASSES, _PASSES_PER_CLUSTER, _COUNTED_CLUSTERS = 20, 3, 20
# So do more items. Beyond the first number the effort grows as their square root, up to the factor.
_FEW_ITEMS, _MOST_EFFORT = 100, 3
# About how many passes a descent takes, which turns the bounds on work into numbers of descents.
_PASSES_PER_DESCENT = 8
# A local optimum is a *rival* of the best if its expected loss is within this factor of it.
_RIVAL = 1.05
# The search ends after this many descents in a row find no new rival: the first number if there has
# been none at all, and otherwise the second, times the effort.
_FIRST_PATIENCE, _PATIENCE = 7, 10
# A partition has room for this many clusters, or for twice the most in a draw.
_LEAST_ROOM = 64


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
    for some in chunks(len(draws), max(len(labels), width * height)):
        part = draws[some]
        cells = (np.arange(len(part))[:, None] * height + labels) * width + part
        counts = np.bincount(cells.ravel(), minlength=len(part) * height * width)
        overlap_counts = counts.reshape(len(part), height, width)
        result.append(f[overlap_counts.sum(1)].sum(1) - 2 * f[overlap_counts].sum((1, 2)))
    return np.maximum(np.concatenate(result) + f[np.bincount(labels)].sum(), 0)


class _Optimum(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray  #: each cluster's part of the loss


def _common_blocks(a: np.ndarray, b: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide the items into the smallest *blocks* that cut no cluster of either partition.

    Two clusters that share an item lie in one block. Each cluster of ``a`` starts as a block with
    its own number, and the lower number then spreads between such pairs until all agree.

    :param room: a bound on the labels.
    :return: the block of each cluster of ``a``, and of ``b``. Empty ones of ``b`` get ``room``.
    """
    share_items = np.zeros((room, room), bool)
    share_items[a, b] = True
    from_a, from_b = share_items.nonzero()
    blocks_of_a, blocks_of_b = np.arange(room), np.full(room, room)
    while (blocks_of_a[from_a] != blocks_of_b[from_b]).any():
        np.minimum.at(blocks_of_b, from_b, blocks_of_a[from_a])
        np.minimum.at(blocks_of_a, from_a, blocks_of_b[from_b])
    return blocks_of_a, blocks_of_b


def _best_of_both(a: _Optimum, b: _Optimum) -> np.ndarray:
    """A partition that is at least as good as either.

    The loss is a sum over the clusters, so each common block can be divided as ``a`` divides it or
    as ``b`` does, whichever costs less, with no effect on the other blocks.
    """
    room = len(a.scores)
    blocks_of_a, blocks_of_b = _common_blocks(a.labels, b.labels, room)
    loss_in_a = np.bincount(blocks_of_a, a.scores, room + 1)
    loss_in_b = np.bincount(blocks_of_b, b.scores, room + 1)
    b_is_better = loss_in_b < loss_in_a - TINY
    kept_from_a = ~b_is_better[blocks_of_a] & (np.bincount(a.labels, minlength=room) > 0)
    taken_from_b = b_is_better[blocks_of_b]

    # A kept cluster and a taken one may have the same label. The kept one then gets a free label.
    clashing = np.flatnonzero(kept_from_a & taken_from_b)
    free = np.flatnonzero(~kept_from_a & ~taken_from_b)
    if len(clashing) > len(free):
        return min(a, b, key=lambda x: x.scores.sum()).labels
    new_labels = np.arange(room)
    new_labels[clashing] = free[: len(clashing)]
    return np.where(taken_from_b[b.labels], b.labels, new_labels[a.labels])


def _regroup(state: TrialPartition, items: np.ndarray, draw: np.ndarray) -> None:
    """Group these items as a draw does.

    Moving an item takes work, so each of the draw's groups takes the label that most of its items
    have now. If several want one label, the group with most items there keeps it.
    """
    groups, free = draw[items], state.free
    table = overlaps(groups, state.labels[items], len(state.sizes))
    new_labels = table.argmax(1)
    outnumbered = (table.argmax(0)[new_labels] != np.arange(len(new_labels))) & table.any(1)
    displaced = np.flatnonzero(outnumbered)[: len(free)]
    new_labels[displaced] = free[: len(displaced)]
    state.move(items, new_labels[groups])


def _shift_borders(state: TrialPartition, ranks: np.ndarray, share: float) -> None:
    """Move the most doubtful ``share`` of each cluster's items to their second choices.

    Items at a border may gain by crossing it together, though none gains by crossing alone.

    :param ranks: an order of the clusters. Items move only up it, so a border moves one way.
    """
    (joining, staying), used = state.costs(), state.used
    costs = joining[used]
    # By cluster, and within each by what an item would lose by leaving.
    order = np.lexsort((costs.min(0) - staying, state.labels))
    labels = state.labels[order]
    place_in_cluster = np.arange(len(order)) - labels.searchsorted(labels)
    items = order[place_in_cluster < share * state.sizes[labels]]
    second_choices = used[costs[:, items].argmin(0)]
    rising = ranks[second_choices] > ranks[state.labels[items]]
    state.move(items[rising], second_choices[rising])


def _dissolve(state: TrialPartition, chosen: np.ndarray) -> None:
    """Send the items of the ``chosen`` clusters, a mask, to the best of the others."""
    items = np.flatnonzero(chosen[state.labels])
    others = np.flatnonzero(~chosen & (state.sizes > 0))
    if len(others):
        joining, _ = state.costs()
        state.move(items, others[joining[others[:, None], items].argmin(0)])


def _starts(state: TrialPartition, draws: np.ndarray, best: np.ndarray) -> Iterator[None]:
    """Set the state to one start after another, in a cycle of five.

    :param best: the labels of the best partition so far, which the caller updates in place.
    """
    rng, room = np.random.default_rng(0), len(state.sizes)

    def third_of_clusters() -> np.ndarray:
        chosen, used = np.zeros(room, bool), state.used
        chosen[rng.permutation(used)[: math.ceil(len(used) / 3)]] = True
        return chosen

    while True:
        _regroup(state, np.arange(len(best)), rng.choice(draws))
        yield
        order = rng.random(room)
        for ranks in order, -order:
            state.adopt(best)
            _shift_borders(state, ranks, share=2 ** rng.uniform(-5, -1))  # from 1/32 to 1/2
            yield
        state.adopt(best)
        _regroup(state, np.flatnonzero(third_of_clusters()[best]), rng.choice(draws))
        yield
        state.adopt(best)
        _dissolve(state, third_of_clusters())
        yield


def search(draws: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The best parts of many descents. ``draws`` number their clusters from 0, with no gaps.

    It stops when its passes are spent, or when several descents in a row find no new rival.
    """
    state = TrialPartition(draws, f, room=max(_LEAST_ROOM, 2 * (int(draws.max()) + 1)))
    state.descend()
    best = _Optimum(state.labels.copy(), state.scores.copy())
    effort = np.clip(np.sqrt(draws.shape[1] / _FEW_ITEMS), 1, _MOST_EFFORT)
    clusters_in_a_draw = draws.max(1).mean() + 1
    patience, fruitless_descents = _FIRST_PATIENCE, 0

    def within_bounds(passes: float) -> float:
        return min(max(passes * draws.size, _LEAST_WORK), _MOST_WORK) / draws.size

    def may_go_on() -> bool:
        clusters = min(np.count_nonzero(best.scores), clusters_in_a_draw, _COUNTED_CLUSTERS)
        passes = within_bounds(effort * (_BASE_PASSES + _PASSES_PER_CLUSTER * clusters))
        descents = within_bounds(patience * _PASSES_PER_DESCENT) / _PASSES_PER_DESCENT
        return state.work < passes * draws.size and fruitless_descents + 1 <= descents

    starts = _starts(state, draws, best.labels)
    while may_go_on():
        next(starts)
        fruitless_descents += 1
        if not state.descend():
            continue
        if state.loss + state.offset < _RIVAL * (best.scores.sum() + state.offset):
            patience, fruitless_descents = _PATIENCE * effort, 0
        combined = _best_of_both(best, _Optimum(state.labels, state.scores))
        if (combined != best.labels).any():
            state.adopt(combined)
            state.descend()
            best.labels[:], best.scores[:] = state.labels, state.scores
    if state.loss_of_one_cluster < best.scores.sum():
        return np.zeros_like(best.labels)
    return best.labels
