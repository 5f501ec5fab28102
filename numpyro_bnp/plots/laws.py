"""Pictures of the law of an observation."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from numpyro_bnp.core.types import Input
from numpyro_bnp.engines.program import Program
from numpyro_bnp.plots.drawing import axes_or_current, curve_with_band, rows_to_show
from numpyro_bnp.posterior import Curves
from numpyro_bnp.posterior.densities import densities

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CURVES = 20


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
    ax, mean, data = (
        axes_or_current(ax),
        found.draws.mean(0),
        found.data[rows_to_show(len(found.data))],
    )
    if len(found.axes) == 2:
        heights = np.sort(mean.ravel())
        levels = heights[np.searchsorted(heights.cumsum() / heights.sum(), [0.05, 0.25, 0.5, 0.75])]
        ax.plot(*data.T, ".", color="0.5", markersize=3, zorder=0)
        ax.contour(*found.axes, mean.T, np.unique(levels), colors="C0", linewidths=1.2)
        return ax
    curve_with_band(ax, found.axes[0], found.draws, prob, label, found.discrete)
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
        labels = (
            labels
            if labels is not None
            else ([f"{100 * q:g}%" for q in np.ravel(probs)] if kind == "quantile" else None)
        )
    if draws.shape[1] > _MOST_CURVES:
        raise ValueError(f"curves would draw {draws.shape[1]} curves. Give predictive fewer rows.")
    if labels is not None and len(labels) != draws.shape[1]:
        raise ValueError(f"curves needs {draws.shape[1]} labels, but got {len(labels)}.")
    ax, order, steps = axes_or_current(ax), np.argsort(x), law.is_discrete and kind in on_grid
    for i, label in enumerate([None] * draws.shape[1] if labels is None else labels):
        curve_with_band(ax, x[order], draws[:, i, order], prob, label, steps)
    if labels is not None:
        ax.legend(frameon=False)
    ax.set_ylabel({"pdf": "probability" if steps else "density", "cdf": "CDF"}.get(kind, kind))
    return ax
