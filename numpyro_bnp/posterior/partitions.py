"""Summaries of drawn partitions that do not depend on how each draw numbers its clusters."""

from dataclasses import dataclass

import numpy as np

from numpyro_bnp.core import checks, inputs, memory
from numpyro_bnp.core.types import Input
from numpyro_bnp.posterior.partition_descent import chunks
from numpyro_bnp.posterior.partition_search import distances, search, size_scores


def _by_appearance(labels: np.ndarray) -> np.ndarray:
    """The labels along the last axis, renumbered from 0 in order of first appearance."""
    rows, size = np.atleast_2d(labels), labels.shape[-1]
    if rows.dtype.kind not in "biu" or rows.min() < 0 or int(rows.max()) >= 4 * size:
        order = rows.argsort(1)
        ordered, rows = np.take_along_axis(rows, order, 1), np.zeros(rows.shape, int)
        np.put_along_axis(rows, order[:, 1:], (ordered[:, 1:] != ordered[:, :-1]).cumsum(1), 1)
    first = np.full((len(rows), int(rows.max()) + 1), size)
    places = rows.astype(int) + first.shape[1] * np.arange(len(rows))[:, None]
    np.minimum.at(first.ravel(), places.ravel(), np.tile(np.arange(size), len(rows)))
    return first.argsort(1).argsort(1).astype(np.int32).take(places).reshape(labels.shape)


def _read(owner: str, z: Input, item_ndims: int) -> tuple[np.ndarray, np.ndarray]:
    """Check drawn labels.

    :return: the labels without padding, renumbered and shaped (draws, items), and a mask of the
        given items that is false in the padding.
    """
    if isinstance(z, dict):
        raise ValueError(f"{owner} takes the labels of one site. Pick one of {list(z)}.")
    z, cut = (
        np.asarray(inputs.codes(f"{owner}: z", z)),
        -checks.size(f"{owner}: item_ndims", item_ndims),
    )
    if z.ndim <= item_ndims or not z.size or z.dtype.kind not in "biuf":
        raise ValueError(
            f"{owner} needs integer labels shaped draws x items, as sample_assignments gives, but "
            f"got shape {z.shape} and type {z.dtype}."
        )
    z = z.reshape(-1, *z.shape[cut:])
    live = z[0] != -1
    draws = np.empty((len(z), live.sum()), np.int32)
    for part in chunks(len(z), live.size):
        if z.dtype.kind == "f" or z[part].min() < -1:
            for draw in z[part]:
                checks.whole(f"{owner}: a label", draw, least=-1)
        if ((z[part] != -1) != live).any() or not live.any():
            raise ValueError(
                f"{owner}: the label -1 marks padding, so it must mark the same few items in every "
                "draw. For draws x sequences x steps, pass item_ndims=2."
            )
        draws[part] = _by_appearance(z[part].reshape(-1, live.size).compress(live.ravel(), 1))
    return draws, live


def _by_size(labels: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The labels, renumbered from the largest cluster down, with the padding put back."""
    labels, result = _by_appearance(labels), np.full(live.shape, -1)
    result[live] = np.argsort(np.argsort(-np.bincount(labels), stable=True))[labels]
    return result


def similarity(z: Input, *, item_ndims: int = 1) -> np.ndarray:
    """The share of the draws in which each pair of items has one label. Padding is left out.

    The arguments are those of :func:`point_partition`.
    """
    draws = _read("similarity", z, item_ndims)[0]
    size, cure = draws.shape[1], "Pass some columns. point_partition needs no such matrix."
    memory.require(f"The similarity matrix of {size} items", 12 * size**2, cure)
    counts = np.zeros((size, size), np.float32)
    for part in np.array_split(draws, -(-int((draws.max(1) + 1).sum()) // 2048)):
        indicators = np.concatenate([np.c_[: x.max() + 1] == x for x in part], dtype=np.float32)
        counts += indicators.T @ indicators
    return counts.astype(float) / len(draws)


def point_partition(z: Input, loss: str = "vi", *, item_ndims: int = 1) -> np.ndarray:
    """The partition of least posterior expected loss that a search finds, numbered from 0 by size.

    This is the estimate of Wade and Ghahramani (2018). It need not be one of the draws. Time and
    memory grow as draws x items.

    :param z: labels shaped draws x items, or chains x draws x items. Padding of -1 stays -1.
    :param loss: ``"vi"``, the variation of information, or ``"binder"``, which counts the pairs
        that disagree and favours more small clusters.
    :param item_ndims: how many trailing axes hold the items: 2 for a batch of sequences.
    """
    draws, live = _read("point_partition", z, item_ndims)
    return _by_size(search(draws, size_scores(loss, draws.shape[1])), live)


@dataclass(frozen=True, eq=False)
class CredibleBall:
    """The partitions within ``radius`` of ``center``, and three extreme draws among them."""

    center: np.ndarray  #: the point estimate
    radius: float  #: in bits for ``"vi"``; for ``"binder"``, a share of the ordered pairs
    distances: np.ndarray  #: of each draw from the center. Their mean is the expected loss
    farthest: np.ndarray  #: the draw at the edge
    coarsest: np.ndarray  #: the farthest of those with the fewest clusters
    finest: np.ndarray  #: the farthest of those with the most


def credible_ball(
    z: Input, center: Input = None, *, prob: float = 0.95, loss: str = "vi", item_ndims: int = 1
) -> CredibleBall:
    """The smallest ball around a partition that holds ``prob`` of the draws.

    The ball and its three extremes are those of Wade and Ghahramani (2018).

    :param center: a label for each item. By default it is the :func:`point_partition`, which
        describes the other arguments.
    """
    checks.require("credible_ball: prob", prob, lambda p: 0 < p <= 1, "in (0, 1]")
    draws, live = _read("credible_ball", z, item_ndims)
    f = size_scores(loss, draws.shape[1])
    center = _by_size(search(draws, f), live) if center is None else np.asarray(center)
    if center.shape != live.shape:
        raise ValueError(f"credible_ball: center has shape {center.shape}, but needs {live.shape}.")
    gaps = distances(_by_appearance(center[live]), draws, f).round(12)
    radius = np.quantile(gaps, prob, method="inverted_cdf")
    inside = np.flatnonzero(gaps <= radius)
    counts = draws.max(1)[inside]
    bounds = (draws[inside[np.lexsort((gaps[inside], sign * counts))[-1]]] for sign in (0, -1, 1))
    return CredibleBall(center, float(radius), gaps, *(_by_size(x, live) for x in bounds))
