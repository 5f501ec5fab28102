"""A local search for the partition of least mean distance from some draws.

Both distances are ``sum f(a's sizes) + sum f(b's sizes) - 2 sum f(the sizes of their overlaps)``,
so the search needs only the overlaps of its clusters with those of the draws.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.special import xlogy

_TINY = 1e-12
# Of the items placed together, this many go one by one, and the rest follow them all at once.
_LEADERS = 300
# Labels read in one chunk, and by all the starts together.
_CHUNK, _EFFORT = 2**22, 2**24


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
    result, width, height = [], int(draws.max()) + 1, int(labels.max()) + 1
    step = max(_CHUNK // max(len(labels), width * height), 1)
    for part in np.split(draws, range(step, len(draws), step)):
        cells = (np.arange(len(part))[:, None] * height + labels) * width + part
        counts = np.bincount(cells.ravel(), minlength=len(part) * height * width)
        tables = counts.reshape(len(part), height, width)
        result.append(f[tables.sum(1)].sum(1) - 2 * f[tables].sum((1, 2)))
    return np.maximum(np.concatenate(result) + f[np.bincount(labels)].sum(), 0)


class _Search:
    """A partition under change. Clusters are numbered below ``top``, which itself is empty."""

    def __init__(self, draws: np.ndarray, f: np.ndarray, most: int) -> None:
        starts = np.r_[0, np.cumsum(draws.max(1) + 1)].astype(np.int32)
        # A cell is one cluster of one draw. The last holds every item, and so counts the sizes.
        self.cells = np.empty((draws.shape[1], len(starts)), np.int32)
        self.cells[:, :-1], self.cells[:, -1] = draws.T, 0
        self.cells += starts
        self.weights = np.r_[np.full(starts[-1], -2 / len(draws)), 1.0]
        self.f, self.steps, self.most = f, np.diff(f), most
        self.table = np.zeros((max(most, int(draws.max()) + 1) + 1, len(self.weights)), np.int32)
        self.labels, self.top = np.zeros(draws.shape[1], int), 0
        self.item_weights = self.weights[self.cells[0]]
        self.rng = np.random.default_rng(0)

    @property
    def loss(self) -> float:
        return float(self.f[self.table[: self.top]].sum(0) @ self.weights)

    @property
    def _open(self) -> np.ndarray:
        return self.table[: min(self.top + 1, self.most)]

    def _chunks(self, items: np.ndarray) -> Iterator[np.ndarray]:
        step = max(_CHUNK // self.cells.shape[1], 1)
        return (items[start : start + step] for start in range(0, len(items), step))

    def _put(self, items: np.ndarray) -> None:
        self.top = max(self.top, int(self.labels[items].max(initial=-1)) + 1)
        view = self.table[: self.top]
        for part in self._chunks(items):
            places = self.labels[part, None] * view.shape[1] + self.cells[part]
            view += np.bincount(places.ravel(), minlength=view.size).reshape(view.shape)

    def _costs(self, items: np.ndarray) -> np.ndarray:
        """Of adding each item to each cluster."""
        gains, costs = np.ascontiguousarray((self.steps[self._open] * self.weights).T), []
        for part in self._chunks(items):
            cells = self.cells[part]
            layout = np.ones(cells.size), cells.ravel(), np.arange(len(part) + 1) * cells.shape[1]
            costs.append(sparse.csr_array(layout, (len(part), len(gains))) @ gains)
        return np.concatenate(costs)

    def _place(self, item: int | np.integer) -> None:
        cells = self.cells[item]
        self.labels[item] = label = (self.steps[self._open[:, cells]] @ self.item_weights).argmin()
        self.table[label, cells] += 1
        self.top = max(self.top, int(label) + 1)

    def _allocate(self, items: np.ndarray) -> None:
        leaders, rest = np.split(self.rng.permutation(items), [_LEADERS])
        for item in leaders:
            self._place(item)
        if len(rest):
            self.labels[rest] = self._costs(rest)[:, : self.top].argmin(1)
            self._put(rest)

    def _move_items(self) -> None:
        items, costs = np.arange(len(self.labels)), self._costs(np.arange(len(self.labels)))
        costs[items, self.labels] = np.inf
        leaving = self.steps[self.table[: self.top] - 1] * self.weights
        own = [leaving[self.labels[p, None], self.cells[p]].sum(1) for p in self._chunks(items)]
        for item in np.flatnonzero(costs.min(1) < np.concatenate(own) - _TINY):
            self.table[self.labels[item], self.cells[item]] -= 1
            self._place(item)

    def _merge_costs(self, cluster: int) -> np.ndarray:
        """Of joining each later cluster."""
        cells = np.flatnonzero(self.table[cluster])
        this, later = self.table[cluster, cells], self.table[cluster + 1 : self.top, cells]
        return (self.f[this + later] - self.f[this] - self.f[later]) @ self.weights[cells]

    def _merge(self) -> None:
        for a in range(self.top - 1):
            changes = self._merge_costs(a)
            if changes.min() < -_TINY:
                b = a + 1 + changes.argmin()
                self.table[b] += self.table[a]
                self.table[a], self.labels[self.labels == a] = 0, b

    def _rebuild(self, cluster: int) -> None:
        """Place a cluster's items afresh, and keep that if it helps."""
        items, loss = np.flatnonzero(self.labels == cluster), self.loss
        table, top = self.table[: self.top + 1].copy(), self.top
        self.table[cluster] = 0
        self._allocate(items)
        if self.loss > loss - _TINY:
            self.table[top : self.top], self.table[: top + 1] = 0, table
            self.labels[items], self.top = cluster, top

    def _compact(self) -> None:
        used, self.labels = np.unique(self.labels, return_inverse=True)
        self.table[: len(used)], self.top = self.table[used], len(used)
        self.table[self.top :] = 0

    def _start(self, start: np.ndarray | None) -> None:
        self.table[:], self.top, items = 0, 0, np.arange(len(self.labels))
        if start is None:
            self._allocate(items)
        else:
            self.labels = start.astype(int)
            self._put(items)

    def mergers(self, labels: np.ndarray, count: int) -> list[np.ndarray]:
        """The partitions that join two clusters at the least cost for each item of the smaller.
        Such a merger may pay once the items at its edges have moved."""
        self._start(labels)
        sizes = self.table[: self.top, -1]
        costs = [
            (cost / min(sizes[a], sizes[b]), a, b)
            for a in range(self.top - 1)
            for b, cost in enumerate(self._merge_costs(a), a + 1)
            if min(sizes[a], sizes[b]) > 1
        ]
        return [np.where(labels == a, b, labels) for _, a, b in sorted(costs)[:count]]

    def descend(self, start: np.ndarray | None) -> tuple[float, np.ndarray]:
        """The local optimum from a partition, or from the items placed in a random order."""
        self._start(start)
        rebuilt = False
        while True:
            loss = self.loss
            self._move_items()
            self._merge()
            self._compact()
            if self.loss < loss - _TINY:
                continue
            if rebuilt:
                return self.loss, self.labels.copy()
            for cluster in self.rng.permutation(self.top):
                self._rebuild(cluster)
            rebuilt = self.loss > loss - _TINY or self.cells.size > _EFFORT


def search(draws: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The best of several descents. ``draws`` number their clusters from 0, with no gaps."""
    effort = _EFFORT // draws.size
    candidates = draws[:: -(-len(draws) // max(8 * effort, 4))]
    ranks = np.argsort([distances(c, draws, f).mean() for c in candidates], stable=True)
    count = int(np.clip(effort // 4, 1, 16))
    starts = [*candidates[ranks[:count]], *[None] * (count * (effort > 0))]
    state = _Search(draws, f, most=max(64, 2 * int(draws.max()) + 2))

    def best_of(ends: list[tuple[float, np.ndarray]]) -> tuple[float, np.ndarray]:
        return min(ends, key=lambda end: round(end[0], 10))

    end = best_of([*map(state.descend, starts)])
    best = best_of([end, *map(state.descend, state.mergers(end[1], min(effort // 4, 4)))])[1]
    return min(best, 0 * best, key=lambda labels: distances(labels, draws, f).mean())
