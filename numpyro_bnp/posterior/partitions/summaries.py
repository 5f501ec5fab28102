"""Summaries of drawn partitions that do not depend on how each draw numbers its clusters."""

import math
from dataclasses import dataclass

import numpy as np

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.posterior.partitions.descent import chunks
from numpyro_bnp.posterior.partitions.search import distances, search, size_scores
from numpyro_bnp.runtime import memory
from numpyro_bnp.types import Input

# Both bear only on speed. Labels are sorted if they range over more than this many for each item.
_MOST_LABELS_PER_ITEM = 4
# ``similarity`` multiplies the indicators of about this many clusters at once.
_CLUSTERS_AT_ONCE = 2048


def _by_appearance(labels: np.ndarray) -> np.ndarray:
    """The labels along the last axis, renumbered from 0 in order of first appearance."""
    rows, size = np.atleast_2d(labels), labels.shape[-1]
    # The table below has a column for each label, so sparse labels are first replaced by ranks.
    if (
        rows.dtype.kind not in "biu"
        or rows.min() < 0
        or int(rows.max()) >= _MOST_LABELS_PER_ITEM * size
    ):
        order = rows.argsort(1)
        ordered, rows = np.take_along_axis(rows, order, 1), np.zeros(rows.shape, int)
        np.put_along_axis(rows, order[:, 1:], (ordered[:, 1:] != ordered[:, :-1]).cumsum(1), 1)
    # Where in its row each label first appears.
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
    z = np.asarray(inputs.codes(f"{owner}: z", z))
    item_ndims = checks.size(f"{owner}: item_ndims", item_ndims)
    if z.ndim <= item_ndims or not z.size or z.dtype.kind not in "biuf":
        raise ValueError(
            f"{owner} needs integer labels shaped draws x items, as sample_assignments gives, but "
            f"got shape {z.shape} and type {z.dtype}."
        )
    z = z.reshape(-1, *z.shape[-item_ndims:])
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
    r"""Compute the posterior probability that each pair of items shares a cluster.

    For :math:`S` draws of the labels :math:`z`, the entry for items :math:`i` and :math:`j` is

    .. math::

        \frac{1}{S} \sum_{s=1}^S \mathbf{1}[z_{si} = z_{sj}].

    It does not depend on how each draw numbers its clusters. Memory grows as the square of the
    number of items, and a matrix that would take over half of the memory is refused.

    :param z: integer labels, shaped ``(draws, items)`` or ``(chains, draws, items)``, such as one
        entry of the result of :func:`~numpyro_bnp.sample_assignments`. The label -1 marks padding,
        and must mark the same items in every draw.
    :param item_ndims: how many trailing axes of ``z`` hold the items. Pass 2 for labels shaped
        ``(draws, sequences, steps)``.
    :return: a symmetric matrix shaped ``(items, items)``. The items are flattened, and padding is
        left out.

    **Example**

    >>> import numpy as np
    >>> import numpyro_bnp as bnp
    >>> z = np.array([[0, 0, 1], [1, 1, 0], [0, 1, 1], [2, 2, 0]])  # 4 draws of 3 items
    >>> bnp.similarity(z).tolist()
    [[1.0, 0.75, 0.0], [0.75, 1.0, 0.25], [0.0, 0.25, 1.0]]
    """
    draws = _read("similarity", z, item_ndims)[0]
    size, cure = draws.shape[1], "Pass some columns. point_partition needs no such matrix."
    # It is counted in 4 bytes an entry, and returned in 8.
    memory.require(f"The similarity matrix of {size} items", (4 + 8) * size**2, cure)
    counts = np.zeros((size, size), np.float32)
    num_parts = math.ceil((draws.max(1) + 1).sum() / _CLUSTERS_AT_ONCE)
    for part in np.array_split(draws, min(num_parts, len(draws))):
        indicators = np.concatenate([np.c_[: x.max() + 1] == x for x in part], dtype=np.float32)
        counts += indicators.T @ indicators
    return counts.astype(float) / len(draws)


def point_partition(z: Input, loss: str = "vi", *, item_ndims: int = 1) -> np.ndarray:
    r"""Find the one partition that best represents a set of drawn partitions.

    This is the estimate of :cite:t:`wade2018`. For :math:`S` draws :math:`z_s` and a loss
    :math:`L`, it is the partition of least posterior expected loss,

    .. math::

        \hat{c} = \arg\min_c \frac{1}{S} \sum_{s=1}^S L(c, z_s).

    It need not be one of the draws. The search, which is like that of :cite:t:`dahl2022b`, moves
    items, merges clusters and rebuilds them from several starts, and may end at a local optimum.
    The same draws always give the same result. Time and memory grow as draws times items. The
    result has at most 64 clusters, or twice the most in any draw if that is more.

    :param z: integer labels, shaped ``(draws, items)`` or ``(chains, draws, items)``, such as one
        entry of the result of :func:`~numpyro_bnp.sample_assignments`. The label -1 marks padding,
        and must mark the same items in every draw.
    :param loss: ``"vi"``, the variation of information :cite:p:`meila2007`, or ``"binder"``, the
        loss of :cite:t:`binder1978`, which counts the pairs of items that are together in one
        partition and apart in the other. The second favours more small clusters.
    :param item_ndims: how many trailing axes of ``z`` hold the items. Pass 2 for labels shaped
        ``(draws, sequences, steps)``.
    :return: a label for each item, shaped ``(items,)`` or as the trailing axes of ``z``. The
        clusters are numbered from 0 with the largest first, and padding stays -1.

    **Example**

    >>> import numpy as np
    >>> import numpyro_bnp as bnp
    >>> z = np.array([[0, 0, 1, 1, 1], [2, 2, 0, 0, 0], [1, 1, 1, 0, 0]])  # 3 draws of 5 items
    >>> bnp.point_partition(z).tolist()
    [1, 1, 0, 0, 0]
    """
    draws, live = _read("point_partition", z, item_ndims)
    return _by_size(search(draws, size_scores(loss, draws.shape[1])), live)


@dataclass(frozen=True, eq=False)
class CredibleBall:
    """The partitions within some distance of a point estimate, and three extreme draws among them.

    :func:`~numpyro_bnp.credible_ball` returns it. Each partition is a label for each item, shaped
    ``(items,)`` or as the trailing axes of the drawn labels.
    """

    #: The partition at the centre, which is the point estimate.
    center: np.ndarray
    #: The distance to the edge. It is in bits for ``"vi"``. For ``"binder"`` it is the share of the
    #: ordered pairs of items on which two partitions disagree.
    radius: float
    #: The distance of each draw from the centre, shaped ``(draws,)``. Their mean is the expected
    #: loss.
    distances: np.ndarray
    #: The draw in the ball that is farthest from the centre.
    farthest: np.ndarray
    #: The farthest of the draws in the ball that have the fewest clusters.
    coarsest: np.ndarray
    #: The farthest of the draws in the ball that have the most clusters.
    finest: np.ndarray


def credible_ball(
    z: Input, center: Input = None, *, prob: float = 0.95, loss: str = "vi", item_ndims: int = 1
) -> CredibleBall:
    """Find the smallest ball around a partition that holds a given share of the drawn partitions.

    It describes the uncertainty of a clustering, as a credible interval does that of a number. The
    ball and its three extremes are those of :cite:t:`wade2018`.

    :param z: integer labels, shaped ``(draws, items)`` or ``(chains, draws, items)``, such as one
        entry of the result of :func:`~numpyro_bnp.sample_assignments`. The label -1 marks padding,
        and must mark the same items in every draw.
    :param center: a label for each item, shaped as one draw. The default is the
        :func:`~numpyro_bnp.point_partition`.
    :param prob: the least share of the draws that the ball must hold.
    :param loss: the distance between partitions, ``"vi"`` or ``"binder"``, as for
        :func:`~numpyro_bnp.point_partition`.
    :param item_ndims: how many trailing axes of ``z`` hold the items. Pass 2 for labels shaped
        ``(draws, sequences, steps)``.
    :return: a :class:`~numpyro_bnp.CredibleBall`.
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

    def farthest(numbers: np.ndarray) -> np.ndarray:
        return _by_size(draws[numbers[gaps[numbers].argmax()]], live)

    coarse, fine = inside[counts == counts.min()], inside[counts == counts.max()]
    return CredibleBall(center, float(radius), gaps, *map(farthest, (inside, coarse, fine)))
