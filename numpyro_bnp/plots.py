"""Pictures of a fit. Each draws on the Matplotlib axes ``ax``, or the current ones, and returns
them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_bnp.core import checks
from numpyro_bnp.core.table import CATEGORY
from numpyro_bnp.core.types import Input
from numpyro_bnp.engines.program import Program
from numpyro_bnp.posterior import Clustering, Curves, Lifetimes, Topics, partitions
from numpyro_bnp.posterior.densities import densities

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "curves",
    "density",
    "lifetimes",
    "num_clusters",
    "profiles",
    "scatter",
    "similarity",
    "state_paths",
    "top_words",
    "weights",
]

# A picture shows at most this many rows of data, and this many curves.
_MOST_ROWS, _MOST_CURVES = 1000, 20


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt  # an optional dependency

    return plt.gca() if ax is None else ax


def _band(draws: np.ndarray, prob: float) -> np.ndarray:
    """The ends of the pointwise central interval that holds ``prob`` of the draws."""
    checks.require("prob", prob, lambda p: 0 < p <= 1, "in (0, 1]")
    return np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], 0)


def _curve(
    ax: "Axes", x: np.ndarray, draws: np.ndarray, prob: float, label: object, steps: bool = False
) -> None:
    """The mean of the draws, with a band."""
    style: dict[str, Any] = {"drawstyle": "steps-mid"} if steps else {}
    colour = ax.plot(x, draws.mean(0), label=label, **style)[0].get_color()
    band, step = _band(draws, prob), "mid" if steps else None
    ax.fill_between(x, *band, step=step, color=colour, alpha=0.25, linewidth=0)  # type: ignore[arg-type, misc]


def _some(size: int) -> np.ndarray:
    """The numbers of the rows to show: all, or a random subset that is the same every time."""
    return np.sort(np.random.default_rng(0).permutation(size)[:_MOST_ROWS])


def density(
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    site: str | None = None,
    row: int | None = None,
    features: Sequence[int] | int | None = None,
    grid: Input = None,
    prob: float = 0.9,
    label: str | None = None,
    ax: "Axes | None" = None,
    **kwargs: object,
) -> "Axes":
    """The mean density of a site, with its data. ``args`` and ``kwargs`` go to the model.

    One feature gets a pointwise band that holds ``prob``. Two get the contours that enclose 25%,
    50%, 75% and 95% of the mass. The states of a sequence are weighted by their use.

    :param site: its name, if the model has several.
    :param row: show the density for this row's group and covariates. By default it is the mean
        over the rows of all groups.
    :param features: one or two columns of the data. The others are integrated out.
    :param grid: a vector of points for each of them. By default it spans the data.
    :param label: of the curve, for a legend.
    """
    found = densities(Program(model, args, kwargs), samples, site, row, features, grid)
    ax, mean, data = _axes(ax), found.draws.mean(0), found.data[_some(len(found.data))]
    if len(found.axes) == 2:
        heights = np.sort(mean.ravel())
        levels = heights[np.searchsorted(heights.cumsum() / heights.sum(), [0.05, 0.25, 0.5, 0.75])]
        ax.plot(*data.T, ".", color="0.5", markersize=3, zorder=0)
        ax.contour(*found.axes, mean.T, np.unique(levels), colors="C0", linewidths=1.2)
        return ax
    _curve(ax, found.axes[0], found.draws, prob, label, found.discrete)
    ax.plot(data[:, 0], np.zeros(len(data)), "|", color="k", alpha=0.5)
    ax.set_ylabel("probability" if found.discrete else "density")
    return ax


def curves(
    law: Curves,
    kind: str,
    x: Input,
    *,
    probs: Sequence[float] = (0.05, 0.5, 0.95),
    prob: float = 0.9,
    labels: Sequence[object] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Mean curves of a site of ``predictive``, each with a pointwise band that holds ``prob``.

    :param kind: ``"pdf"``, ``"cdf"``, ``"survival"`` or ``"hazard"``, for a curve over the grid
        ``x`` for each row. Or ``"mean"`` or ``"quantile"``, for curves over the rows, where ``x``
        has a number for each row, such as its covariate.
    :param probs: which quantiles to show.
    :param labels: a name for each curve, for a legend.
    """
    on_grid, x = ("pdf", "cdf", "survival", "hazard"), np.asarray(x)
    if kind not in (kinds := (*on_grid, "mean", "quantile")):
        raise ValueError(f"curves: kind must be one of {kinds}, but is {kind!r}.")
    if x.ndim != 1 or (kind not in on_grid and len(x) != law.num_rows):
        raise ValueError(
            f"curves: x must be a grid, or have one entry for each of {law.num_rows} rows."
        )
    if kind in on_grid:
        draws = getattr(law, kind)(x).reshape(-1, law.num_rows, len(x))
        draws = draws[:, :1] if (draws[:1] == draws[:1, :1]).all() else draws
    else:
        found = law.mean()[..., None] if kind == "mean" else law.quantile(np.ravel(probs))
        draws = found.reshape(-1, len(x), found.shape[-1]).swapaxes(1, 2)
        labels = labels or (
            [f"{100 * q:g}%" for q in np.ravel(probs)] if kind == "quantile" else None
        )
    if draws.shape[1] > _MOST_CURVES:
        raise ValueError(f"curves would draw {draws.shape[1]} curves. Give predictive fewer rows.")
    if labels is not None and len(labels) != draws.shape[1]:
        raise ValueError(f"curves needs {draws.shape[1]} labels, but got {len(labels)}.")
    ax, order, steps = _axes(ax), np.argsort(x), law.is_discrete and kind in on_grid
    for i, label in enumerate([None] * draws.shape[1] if labels is None else labels):
        _curve(ax, x[order], draws[:, i, order], prob, label, steps)
    if labels is not None:
        ax.legend(frameon=False)
    ax.set_ylabel({"pdf": "probability" if steps else "density", "cdf": "CDF"}.get(kind, kind))
    return ax


def _cluster_names(found: Clustering) -> list[str]:
    return [f"{k} ({size:,} row{'s' * int(size != 1)})" for k, size in enumerate(found.sizes)]


def profiles(
    found: Clustering,
    *,
    num_clusters: int = 6,
    num_quantities: int = 20,
    prob: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """How far each large cluster's means and shares of levels lie from those of all the rows.

    The unit is the column's standard deviation, and the columns that separate most come first.
    """
    about, scores = found._profiles, dict[str, np.ndarray]()
    for column in about.separation():
        mean, variance = (x[:, None] for x in about.overall(column))
        gaps = (about.moments[column][0] - mean) / np.sqrt(variance + 1e-300)
        names = [f"{column.name} = {level}" for level in column.levels] or [str(column.name)]
        scores |= {name: gaps[..., i] for i, name in enumerate(names) if i or len(names) != 2}
    names = list(scores)[: checks.size("profiles: num_quantities", num_quantities)]
    ax, draws = _axes(ax), np.stack([scores[name] for name in names], -1)
    titles = _cluster_names(found)[: checks.size("profiles: num_clusters", num_clusters)]
    for k, title in enumerate(titles):
        y = np.arange(len(names)) + 0.6 * ((k + 0.5) / len(titles) - 0.5)
        ax.hlines(y, *_band(draws[:, k], prob), color=f"C{k}", linewidth=1.2)
        ax.plot(draws[:, k].mean(0), y, "o", color=f"C{k}", markersize=4, label=title)
    ax.axvline(0, color="0.7", linewidth=1, zorder=0)
    ax.set_yticks(np.arange(len(names)), names)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel("standard deviations from the mean")
    ax.legend(title="cluster", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def scatter(
    found: Clustering, columns: Sequence[Hashable] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Up to 1,000 rows, coloured by cluster. Those beyond the ten largest clusters are grey.

    :param columns: the names of two. By default they are the two that separate most, with numbers
        before categories. Levels are jittered.
    """
    table, ranked = found._profiles.table, found._profiles.separation()
    by_name = {x.name: x for x in sorted(ranked, key=lambda column: column.kind == CATEGORY)}
    columns = list(by_name)[:2] if columns is None else list(columns)
    if len(columns) != 2 or not by_name.keys() >= set(columns):
        raise ValueError(f"scatter needs two of the columns {list(by_name)}, but got {columns}.")
    ax, labels, rng = _axes(ax), found.labels.ravel(), np.random.default_rng(0)
    values, points = np.asarray(table.values).reshape(len(labels), -1), []
    labels = labels[some := _some(len(labels))]
    for axis, column in zip((ax.xaxis, ax.yaxis), map(by_name.__getitem__, columns), strict=True):
        points.append(values[some, table.columns.index(column.name)] + column.origin)
        axis.set_label_text(str(column.name))
        if column.levels:
            points[-1] = points[-1] + rng.uniform(-0.25, 0.25, len(some))
            axis.set_ticks(range(len(column.levels)), list(map(str, column.levels)))
    for k, title in enumerate(_cluster_names(found)[:10]):
        ax.plot(*(x[labels == k] for x in points), ".", color=f"C{k}", label=title)
    ax.plot(*(x[labels >= 10] for x in points), ".", color="0.75")
    ax.legend(title="cluster", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def similarity(z: Input, labels: Input = None, *, ax: "Axes | None" = None) -> "Axes":
    """How often two rows share a cluster, for up to 1,000 rows picked at random.

    :param z: labels shaped draws x rows.
    :param labels: the partition that orders the rows; the point partition by default.
    """
    z = np.asarray(z).reshape(-1, np.shape(z)[-1])
    if labels is not None and np.shape(labels) != z.shape[1:]:
        raise ValueError(f"similarity needs {z.shape[1]} labels, but got shape {np.shape(labels)}.")
    live = np.flatnonzero(z[0] != -1)
    some = live[_some(len(live))]
    labels = partitions.point_partition(z[:, some]) if labels is None else np.asarray(labels)[some]
    matrix, ax = partitions.similarity(z[:, some]), _axes(ax)
    order = np.lexsort((-(matrix * (labels == labels[:, None])).sum(1), labels))
    image = ax.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="probability of one cluster")
    ax.set(xlabel="rows, by cluster", xticks=[], yticks=[])
    return ax


def num_clusters(posterior: Input, prior: Input = None, *, ax: "Axes | None" = None) -> "Axes":
    """The law of the number of clusters after the data, against that before.

    :param posterior: draws of the number, such as ``G_num_clusters`` from ``to_arviz``.
    :param prior: probabilities from ``priors.num_clusters``. Leading axes are averaged.
    """
    checks.whole("num_clusters: posterior", counts := np.ravel(posterior))
    ax, shares = _axes(ax), np.bincount(counts.astype(int)) / len(counts)
    ax.bar(np.flatnonzero(shares), shares[shares > 0], label="posterior")
    if prior is not None:
        prior = np.reshape(prior, (-1, np.shape(prior)[-1])).mean(0)
        shown = np.flatnonzero(prior > 0.005 * prior.max())
        ax.plot(shown, prior[shown], "o-", color="C1", markersize=3, label="prior")
        ax.legend(frameon=False)
    ax.set(xlabel="clusters", ylabel="probability")
    ax.locator_params("x", integer=True)
    return ax


def weights(draws: Input, *, prob: float = 0.9, ax: "Axes | None" = None) -> "Axes":
    """The mean and a central interval of the largest weight, the second largest, and so on.

    :param draws: such as ``samples["G_weights"]``. All but the last axis are taken as draws.
    """
    ranked = -np.sort(-np.asarray(draws).reshape(-1, np.shape(draws)[-1]))
    ax, ranks = _axes(ax), np.arange(ranked.shape[1]) + 1
    ax.bar(ranks, ranked.mean(0))
    ax.vlines(ranks, *_band(ranked, prob), color="k", linewidth=1)
    ax.set(xlabel="rank", ylabel="weight")
    ax.locator_params("x", integer=True)
    return ax


def top_words(
    topics: Topics,
    vocabulary: Sequence[str] | Mapping | None = None,
    *,
    count: int = 6,
    num_topics: int = 15,
    ax: "Axes | None" = None,
) -> "Axes":
    """The shares of the largest topics, each labelled by its ``count`` most probable words."""
    shown = slice(checks.size("top_words: num_topics", num_topics))
    words = [" ".join(map(str, row)) for row in topics.top_words(count, vocabulary)[shown]]
    ax = _axes(ax)
    ax.barh(np.arange(len(words)), topics.shares[shown], tick_label=words)
    ax.set_xlabel("share")
    ax.yaxis.set_inverted(True)
    return ax


def state_paths(paths: Input, *, ax: "Axes | None" = None) -> "Axes":
    """A strip for each sequence, coloured by state. Colours repeat after 20 states.

    :param paths: shaped sequences x steps, such as ``clusters(...).labels``. Padding is -1.
    """
    from matplotlib import colormaps

    paths, ax = np.atleast_2d(paths), _axes(ax)
    if paths.ndim != 2:
        raise ValueError(f"state_paths needs sequences x steps, not {paths.shape}. Pass one draw.")
    checks.whole("state_paths: a state", paths, least=-1)
    paths = paths.astype(int)
    colours = colormaps["tab20"](2 * (paths % 10) + paths // 10 % 2, alpha=1.0 * (paths >= 0))
    ax.imshow(colours, aspect="auto", interpolation="nearest")
    ax.hlines(np.arange(1, len(paths)) - 0.5, *ax.get_xlim(), colors="white", linewidth=2)
    ax.set(xlabel="step", ylabel="sequence")
    ax.locator_params("y", integer=True, min_n_ticks=1)
    return ax


def lifetimes(
    found: Lifetimes, times: Input = None, labels: Input = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A strip for each cluster, in order of birth.

    A dot's area is the mean prevalence. The band behind it is darker where the cluster is more
    likely to be alive.

    :param times: the time of each index; its number by default.
    :param labels: a name for each cluster; its number by default.
    """
    ax, order = _axes(ax), np.lexsort(found.ends(times).mean(0).T[::-1])
    times = np.arange(found.alive.shape[2]) if times is None else times
    times, columns = np.unique(times, return_index=True)
    rows, cells = np.arange(len(found)), np.ix_(order, columns)
    shade = found.probability[cells]
    ax.pcolormesh(times, rows, shade, shading="nearest", cmap="Blues", vmin=0, vmax=2.5)
    ax.hlines(rows[1:] - 0.5, *ax.get_xlim(), colors="white", linewidth=3)
    prevalence = found.prevalence.mean(0)[cells]
    ax.scatter(*np.meshgrid(times, rows), s=120 * prevalence / prevalence.max(), linewidths=0)
    ax.set_yticks(rows, (rows if labels is None else np.asarray(labels))[order])
    ax.yaxis.set_inverted(True)
    return ax
