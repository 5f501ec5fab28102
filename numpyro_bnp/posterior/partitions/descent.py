"""A candidate partition that descends to a local optimum of its mean distance from some draws.

A *cell* is one cluster of one draw. Up to a constant, the loss is a sum of one *score* for each
candidate cluster: ``f`` of its size, less twice the mean over the draws of ``sum f`` of its
overlaps with their cells. So a move changes only the scores of the clusters that it touches.
"""

from collections.abc import Iterator
from copy import copy

import numpy as np
from scipy import sparse

#: A change in the loss counts only if it exceeds this, so that rounding cannot cause a cycle.
TINY = 1e-12
# A single item's gain counts only above this share of what a second item adds to a cluster's ``f``.
# Gains are summed in single precision, so smaller ones may be rounding.
_LEAST_GAIN = 1e-5
# Each cluster tries to merge with this many others: those that its items would join most cheaply.
# More would make a descent slower, and its end seldom better.
_PARTNERS = 2

# The numbers below bear only on time and memory.

# The most labels that one array operation reads, so that its arrays fit in the cache.
_CHUNK = 2**18
# Up to this many labels, or 64 MB, the sparse matrix of items by cells is kept between passes.
_KEPT_LABELS = 2**23
# From this many labels and items up, a pass is dear enough that the last moves are sought among the
# most doubtful quarter of the items. That begins once under a fifth of them would gain by moving.
_FOCUS_LABELS, _FOCUS_ITEMS, _FOCUS_PARTS = 2**16, 256, 4
# A pass that updates this many clusters counts as twice the work of one that updates few.
_CLUSTERS_PER_PASS = 32


def chunks(count: int, width: int) -> list[slice]:
    """Slices that cover ``count`` rows of ``width`` numbers, a bounded amount at a time."""
    step = max(_CHUNK // width, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _look_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``table.flat[places]``. This mode is the fastest, and no place is out of bounds."""
    return table.take(places, mode="wrap")


def _total(table: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of each row of look-ups. With ``@``, BLAS would waste time on threads."""
    return np.einsum("ij,j->i", _look_up(table, places), weights)


class TrialPartition:
    """A partition, at first the first draw, with the counts from which each change of loss follows.

    :param draws: shaped (draws, items). Each numbers its clusters from 0, with no gaps.
    :param f: its value at 0, 1, ..., ``items + 1``.
    :param room: the most clusters that the partition may have. Its labels stay below this.
    """

    def __init__(self, draws: np.ndarray, f: np.ndarray, room: int) -> None:
        # The cells of all the draws are numbered in one sequence. One extra cell holds every item,
        # so that its overlaps are the sizes of the clusters.
        starts, size = np.append(0, np.cumsum(draws.max(1) + 1)), draws.shape[1]
        # What each cell's overlap counts for in a score, the overlaps, and each item's cells.
        self._weights = np.append(np.full(starts[-1], -2 / len(draws)), 1.0)
        self._counts = np.zeros((room, len(self._weights)), np.int32)
        self._cells = np.zeros((size, len(starts)), np.int32 if self._counts.size < 2**31 else int)
        self._cells[:, :-1] = draws.T
        self._cells += starts.astype(self._cells.dtype)
        self._item_weights = self._weights[self._cells[0]].astype(np.float32)
        # ``_steps[n]`` is the rise in ``f`` as an item joins n others, less that if it stays alone.
        # These give the costs, which only propose moves, so single precision is enough.
        self._f, self._steps = f, (np.diff(f) - f[1]).astype(np.float32)
        self._joining = np.zeros((room, size), np.float32)
        self._staying = np.zeros(size, np.float32)
        self._last_steps = np.zeros(self._counts.shape, np.float32)
        self._stale = np.zeros(room, bool)  # the clusters whose costs are out of date
        self.optima: set[float] = set()  #: the losses at which descents have ended
        self.labels, self.sizes = draws[0].astype(int), self._counts[:, -1]
        self.scores = np.zeros(room)
        self.work = 0  #: the labels that the passes have read, which measures the time spent
        self._keep_incidence()
        self._count(np.arange(size), 1)
        self._score(self.used)
        #: What :attr:`loss` leaves out: the draws' own part of the distance.
        self.offset = f[self._counts[self.used, :-1].sum(0)].sum() / len(draws)

    @property
    def loss(self) -> float:
        """The mean distance from the draws, less the constant ``offset``."""
        return float(self.scores.sum())

    @property
    def loss_of_one_cluster(self) -> float:
        return float(_total(self._f, self._counts[self.used].sum(0)[None], self._weights)[0])

    @property
    def used(self) -> np.ndarray:
        return self.sizes.nonzero()[0]

    @property
    def free(self) -> np.ndarray:
        return (self.sizes == 0).nonzero()[0]

    def _incidence(self, cells: np.ndarray) -> sparse.csr_array:
        """The matrix that sums over each item's cells, with their weights."""
        weights = np.tile(self._item_weights, len(cells))
        pointers = np.arange(0, cells.size + 1, cells.shape[1], dtype=cells.dtype)
        return sparse.csr_array(
            (weights, cells.ravel(), pointers), (len(cells), len(self._weights))
        )

    def _keep_incidence(self) -> None:
        small = self._cells.size <= _KEPT_LABELS
        self._kept = self._incidence(self._cells).tocsc() if small else None

    def _places(self, items: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of the items at a time, and where each is counted in the flattened counts."""
        for part in chunks(len(items), self._cells.shape[1]):
            places = self._cells.take(items[part], 0)
            places += (self.labels[items[part], None] * len(self._weights)).astype(places.dtype)
            yield items[part], places

    def _count(self, items: np.ndarray, change: int) -> None:
        for _, places in self._places(items):
            np.add.at(self._counts.ravel(), places.ravel(), np.int32(change))

    def _score(self, clusters: np.ndarray) -> None:
        self.scores[clusters] = _total(self._f, self._counts[clusters], self._weights)
        self._stale[clusters] = True

    def move(self, items: np.ndarray, labels: np.ndarray) -> None:
        """Give these items these labels."""
        changed = labels != self.labels[items]
        items, labels, touched = items[changed], labels[changed], np.zeros(len(self.sizes), bool)
        touched[self.labels[items]] = touched[labels] = True
        self._count(items, -1)
        self.labels[items] = labels
        self._count(items, 1)
        self._score(touched.nonzero()[0])

    def adopt(self, labels: np.ndarray) -> None:
        self.move(np.arange(len(labels)), labels)

    def costs(self) -> tuple[np.ndarray, np.ndarray]:
        """What each item adds to the loss in each other cluster, and in its own.

        The first is shaped (clusters, items), and holds only for the clusters in use.
        """
        clusters = (self._stale & (self.sizes > 0)).nonzero()[0]
        if len(clusters):
            counts, items = self._counts[clusters], self._stale[self.labels].nonzero()[0]
            steps = _look_up(self._steps, counts.T)
            if self._kept is not None:
                self._joining[clusters] = (self._kept @ steps).T
            else:
                for part in chunks(*self._cells.shape):
                    self._joining[clusters, part] = (self._incidence(self._cells[part]) @ steps).T
            self._joining[self.labels[items], items] = np.inf
            self._last_steps[clusters] = _look_up(self._steps, np.maximum(counts - 1, 0))
            for some, places in self._places(items):
                self._staying[some] = _total(self._last_steps, places, self._item_weights)
            self._stale[:] = False
            self.work += self._cells.size * (1 + len(clusters) // _CLUSTERS_PER_PASS)
        return self._joining, self._staying

    def _gains(self) -> np.ndarray:
        """How far the loss falls if one item alone makes its best move."""
        (joining, staying), used = self.costs(), self.used
        cost_alone = 0 if len(used) < len(joining) else np.inf  # it needs an empty cluster
        return staying - joining[used].min(0, initial=cost_alone)

    def _proposals(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best moves of these items, ordered so that the first ones disturb each other least.

        Newcomers change a cluster in proportion to its size, so they take turns in that proportion.
        """
        used, free, old = self.used, self.free, self.labels[items]
        costs = self._joining[used[:, None], items]
        new = used[costs.argmin(0)]
        # Two lone items would only swap places.
        keep = (self.sizes[old] > 1) | (self.sizes[new] > 1) | (new < old)
        if len(free):  # items that are best alone get the empty clusters, while those last
            alone = np.flatnonzero(costs.min(0) > 0)
            new[alone[: len(free)]] = free[: len(alone)]
            keep[alone[len(free) :]] = False
        order = keep.nonzero()[0][new[keep].argsort(stable=True)]
        items, new = items[order], new[order]
        place_in_queue = np.arange(len(new)) - new.searchsorted(new)
        order = (place_in_queue / (self.sizes[new] + 1)).argsort(stable=True)
        return items[order], new[order]

    def _try(self, items: np.ndarray, new: np.ndarray) -> int:
        """Move the items at once, and move the later half back until the loss has fallen.

        :return: how many stay moved.
        """
        loss, old, count = self.loss, self.labels[items], len(items)
        self.move(items, new)
        while count and self.loss > loss - TINY:
            self.move(items[count // 2 : count], old[count // 2 : count])
            count //= 2
        return count

    def _focus(self, items: np.ndarray) -> None:
        """Settle these items while the others stay. The copy shares the counts and the scores."""
        part = copy(self)
        part._cells, part.labels = self._cells[items], self.labels[items]
        part._joining, part._staying = self._joining[:, items], self._staying[items]
        part._stale = self._stale.copy()
        part._keep_incidence()
        part._settle()
        moved = part.labels != self.labels[items]
        self._stale[self.labels[items[moved]]] = self._stale[part.labels[moved]] = True
        self.labels[items], self.work = part.labels, part.work

    @property
    def _is_known_optimum(self) -> bool:
        """Whether an earlier descent ended at this loss, to within :data:`TINY`."""
        return round(self.loss, 12) in self.optima

    def _settle(self) -> None:
        """Move items until none gains by moving.

        Moves that each gain alone may lose together. So a round moves at most ``at_once`` items,
        which is twice as many as the last round could.
        """
        at_once = size = len(self.labels)
        focusing, loss = False, np.inf
        while self.loss < loss - TINY and not self._is_known_optimum:
            loss, gains = self.loss, self._gains()
            items = (gains > _LEAST_GAIN * self._steps[1]).nonzero()[0]
            if not len(items):
                return
            if focusing and len(items) < size // (_FOCUS_PARTS + 1):
                count = size // _FOCUS_PARTS
                self._focus(np.argpartition(-gains, count)[:count])
                continue
            items, new = self._proposals(items[np.argsort(-gains[items], stable=True)])
            count = self._try(items[:at_once], new[:at_once])
            at_once = 2 * count if count < min(at_once, len(items)) else min(2 * at_once, size)
            focusing = self._cells.size >= _FOCUS_LABELS and size >= _FOCUS_ITEMS

    def mergers(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of near clusters, shaped (pairs, 2), and the change in loss if each merges."""
        used, joining = self.used, self.costs()[0]
        # Entry (j, k) is the summed cost for the items of cluster k to join cluster j one by one.
        totals = np.array([np.bincount(self.labels, joining[cluster])[used] for cluster in used])
        near, rows = np.zeros(totals.shape, bool), np.arange(len(used))
        near[totals.argsort(0, stable=True)[:_PARTNERS], rows] = True
        pairs = used[np.argwhere((near | near.T) & (rows[:, None] < rows))]
        merged = _total(
            self._f, self._counts[pairs[:, 0]] + self._counts[pairs[:, 1]], self._weights
        )
        return pairs, merged - self.scores[pairs].sum(1)

    def merge(self, pairs: np.ndarray) -> None:
        """Merge each pair that shares no cluster with one merged before it."""
        target, taken = np.arange(len(self.sizes)), set[int]()
        for pair in pairs.tolist():
            if taken.isdisjoint(pair):
                taken.update(pair)
                target[pair] = pair[self.sizes[pair].argmax()]
        self.adopt(target[self.labels])

    def descend(self) -> bool:
        """Move items and merge clusters while that helps, and tell whether the optimum is new."""
        while True:
            self._settle()
            if self._is_known_optimum:
                return False
            pairs, changes = self.mergers()
            if not (helpful := np.count_nonzero(changes < -TINY)):
                self.optima.add(round(self.loss, 12))
                return True
            self.merge(pairs[changes.argsort(stable=True)[:helpful]])
