"""Pictures of the clusters of any model."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from numpyro_bnp.core.table import CATEGORY
from numpyro_bnp.data import checks
from numpyro_bnp.plots.drawing import axes_or_current, plain, rows_to_show
from numpyro_bnp.posterior.clustering import Clustering
from numpyro_bnp.posterior.mixing import central_interval
from numpyro_bnp.posterior.partitions import summaries as partitions
from numpyro_bnp.types import Input

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Matplotlib's default cycle has this many colours.
_COLOURS = 10
# A prior is drawn where it is at least this share of its peak, which is about a line's thickness.
_VISIBLE_SHARE = 0.005


def _cluster_names(found: Clustering) -> list[str]:
    return [f"{k} ({n:,} {'row' if n == 1 else 'rows'})" for k, n in enumerate(found.sizes)]


def profiles(
    found: Clustering,
    *,
    num_clusters: int = 6,
    num_quantities: int = 20,
    prob: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot how each large cluster differs from the whole population, column by column.

    A point is the posterior mean of the gap between a cluster's mean and the mean over all the
    clusters, and a line is its central interval. A category has a point for the share of each
    level, or for the second level alone if it has two. The unit is the column's standard deviation,
    and the columns that separate the clusters most come first.

    :param found: the result of :meth:`Fit.clusters <numpyro_bnp.Fit.clusters>`.
    :param num_clusters: how many of the largest clusters to show.
    :param num_quantities: the most means and shares to show.
    :param prob: the posterior probability of each central interval.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    about, scores = found._profiles, dict[str, np.ndarray]()
    for column in about.separation():
        gaps = about.gaps(column)
        names = [f"{column.name} = {level}" for level in column.levels] or [str(column.name)]
        first = 1 if len(names) == 2 else 0  # the share of one of two levels says it all
        scores |= {names[i]: gaps[..., i] for i in range(first, len(names))}
    names = list(scores)[: checks.size("profiles: num_quantities", num_quantities)]
    ax, draws = axes_or_current(ax), np.stack([scores[name] for name in names], -1)
    titles = _cluster_names(found)[: checks.size("profiles: num_clusters", num_clusters)]
    for k, title in enumerate(titles):
        # The clusters are spread over the middle 60% of each quantity's line.
        y = np.arange(len(names)) + 0.6 * ((k + 0.5) / len(titles) - 0.5)
        ax.hlines(y, *central_interval(draws[:, k], prob), color=f"C{k}", linewidth=1.2)
        ax.plot(draws[:, k].mean(0), y, "o", color=f"C{k}", markersize=4, label=title)
    ax.axvline(0, color="0.7", linewidth=1, zorder=0)
    ax.set_yticks(np.arange(len(names)), list(map(plain, names)))
    ax.yaxis.set_inverted(True)
    ax.set_xlabel("standard deviations from the mean")
    ax.legend(title="cluster", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def scatter(
    found: Clustering, columns: Sequence[Hashable] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot two columns of the data against each other, with the rows coloured by cluster.

    It shows up to 1,000 rows, picked at random. Rows beyond the ten largest clusters are grey, and
    the levels of a category are jittered. Latent rows, such as random effects, are shown at their
    posterior means.

    :param found: the result of :meth:`Fit.clusters <numpyro_bnp.Fit.clusters>`.
    :param columns: the names of two columns. By default they are the two that separate the clusters
        most, with numbers before categories.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    table, ranked = found._profiles.table, found._profiles.separation()
    by_name = {x.name: x for x in sorted(ranked, key=lambda column: column.kind == CATEGORY)}
    columns = list(by_name)[:2] if columns is None else list(columns)
    if len(columns) != 2 or not by_name.keys() >= set(columns):
        raise ValueError(f"scatter needs two of the columns {list(by_name)}, but got {columns}.")
    ax, labels, rng = axes_or_current(ax), found.labels.ravel(), np.random.default_rng(0)
    values, points = np.asarray(table.values).reshape(len(labels), -1), []
    some = rows_to_show(len(labels))
    labels = labels[some]
    for axis, column in zip((ax.xaxis, ax.yaxis), map(by_name.__getitem__, columns), strict=True):
        points.append(values[some, table.columns.index(column.name)] + column.origin)
        axis.set_label_text(plain(column.name))
        if column.levels:
            points[-1] = points[-1] + rng.uniform(-0.25, 0.25, len(some))
            axis.set_ticks(range(len(column.levels)), list(map(plain, column.levels)))
    for k, title in enumerate(_cluster_names(found)[:_COLOURS]):
        ax.plot(*(x[labels == k] for x in points), ".", color=f"C{k}", label=title)
    ax.plot(*(x[labels >= _COLOURS] for x in points), ".", color="0.75")
    ax.legend(title="cluster", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def similarity(
    z: Input, labels: Input = None, *, names: Input = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot the posterior probability that two rows share a cluster, as a heat map.

    It shows up to 1,000 rows, picked at random and ordered by cluster.

    :param z: drawn labels shaped ``(draws, rows)``, such as ``Clustering.draws``. All but the last
        axis are taken as draws, unless ``labels`` has more axes. Rows labelled -1 are left out.
    :param labels: the partition that orders the rows, shaped ``(rows,)``. The default is the
        :func:`~numpyro_bnp.point_partition` of the rows that are shown. For several sequences,
        always pass it, shaped ``(sequences, steps)``.
    :param names: a name for each row, to write beside it. That suits up to a few dozen rows. By
        default there are none.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    shape = np.shape(z)[-1:] if labels is None else np.shape(labels)
    if np.shape(z)[-len(shape) :] != shape:
        raise ValueError(f"similarity needs {np.shape(z)[-1]} labels, but got shape {shape}.")
    if names is not None and np.shape(names) != shape:
        raise ValueError(f"similarity needs names shaped {shape}, but got {np.shape(names)}.")
    z = np.reshape(z, (-1, np.prod(shape)))
    live = np.flatnonzero(z[0] != -1)
    some = live[rows_to_show(len(live))]
    labels = partitions.point_partition(z[:, some]) if labels is None else np.ravel(labels)[some]
    matrix, ax = partitions.similarity(z[:, some]), axes_or_current(ax)
    # Within a cluster, the rows that most surely belong to it come first.
    order = np.lexsort((-(matrix * (labels == labels[:, None])).sum(1), labels))
    image = ax.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="probability of one cluster")
    ax.set(xlabel="rows, by cluster", xticks=[], yticks=[])
    if names is not None:
        ax.set_yticks(np.arange(len(some)), list(map(plain, np.ravel(names)[some][order])))
    return ax


def num_clusters(posterior: Input, prior: Input = None, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the posterior distribution of the number of clusters as bars, and its prior as a line.

    :param posterior: draws of the number, in any shape, such as ``G_num_clusters`` from
        :func:`~numpyro_bnp.to_arviz`.
    :param prior: the prior probabilities of 0, 1, 2, ... clusters along the last axis, as
        :func:`numpyro_bnp.priors.num_clusters` gives them. Leading axes are averaged. By default no
        prior is shown.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    checks.whole("num_clusters: posterior", counts := np.ravel(posterior))
    ax, shares = axes_or_current(ax), np.bincount(counts.astype(int)) / len(counts)
    ax.bar(np.flatnonzero(shares), shares[shares > 0], label="posterior")
    if prior is not None:
        prior = np.reshape(prior, (-1, np.shape(prior)[-1])).mean(0)
        shown = np.flatnonzero(prior > _VISIBLE_SHARE * prior.max())
        ax.plot(shown, prior[shown], "o-", color="C1", markersize=3, label="prior")
        ax.legend(frameon=False)
    ax.set(xlabel="clusters", ylabel="probability")
    ax.locator_params("x", integer=True)
    return ax


def weights(draws: Input, *, prob: float = 0.9, ax: "Axes | None" = None) -> "Axes":
    """Plot the mean and a central interval of the largest weight, the second largest, and so on.

    :param draws: weights shaped ``(draws, atoms)``, such as ``samples["G_weights"]``. All but the
        last axis are taken as draws.
    :param prob: the posterior probability of each central interval.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    ranked = -np.sort(-np.asarray(draws).reshape(-1, np.shape(draws)[-1]))
    ax, ranks = axes_or_current(ax), np.arange(ranked.shape[1]) + 1
    ax.bar(ranks, ranked.mean(0))
    ax.vlines(ranks, *central_interval(ranked, prob), color="k", linewidth=1)
    ax.set(xlabel="rank", ylabel="weight")
    ax.locator_params("x", integer=True)
    return ax
