"""Pictures of the law of an observation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.fitting.base import BaseFit
from numpyro_bnp.plots.densities import Densities, densities
from numpyro_bnp.plots.drawing import axes_or_current, curve_with_band, rows_to_show
from numpyro_bnp.posterior.curves import Curves
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.types import Input

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These numbers choose only what is drawn and labelled.

# More curves with bands than this could not be told apart.
_MOST_CURVES = 20
# A spike, or the mass beyond the grid, gets a label if it holds 3% of the mass, which is enough to
# mislead. A spike must also hold four times what lies around it, which no smooth peak does.
_NOTABLE, _TOWERING = 0.03, 4.0
# The cells of a spike, and the cells of the window around it that it is compared with.
_SPIKE_CELLS, _WINDOW_CELLS = 3, 7
# The shares of the mass that lie outside the contours.
_OUTSIDE = np.array([0.05, 0.25, 0.5, 0.75])


def _contours(ax: "Axes", found: Densities) -> None:
    mean = found.draws.mean(0)
    masses = mean if found.volumes is None else mean * found.volumes
    order = np.argsort(mean, None)
    heights = mean.ravel()[order]
    cuts = np.searchsorted(masses.ravel()[order].cumsum() / masses.sum(), _OUTSIDE)
    # Just below a cell's height, a contour goes round that cell, even if it is the highest.
    levels = (heights[cuts] + heights[np.maximum(cuts - 1, 0)]) / 2
    ax.contour(*found.axes, mean.T, np.unique(levels), colors="C0", linewidths=1.2)


def _spikes(points: np.ndarray, masses: np.ndarray) -> Iterator[tuple[int, float]]:
    """The place of each spike along one feature, and the mass of its cells."""
    heights = masses / np.gradient(points)
    near = np.convolve(masses, np.ones(_SPIKE_CELLS), "same")
    around = np.convolve(masses, np.ones(_WINDOW_CELLS), "same") - near
    floor = around * _SPIKE_CELLS / (_WINDOW_CELLS - _SPIKE_CELLS)  # the cells' mass with no spike
    peaks = heights == scipy.ndimage.maximum_filter(heights, _WINDOW_CELLS)
    places = np.flatnonzero(peaks & (near - floor > _NOTABLE) & (near > _TOWERING * floor))
    return zip(places, near[places], strict=True)


def _label_hidden_mass(ax: "Axes", found: Densities) -> None:
    """Write down the masses that the eye cannot judge: those of spikes, and that off the grid."""
    mean = found.draws.mean(0)
    masses, notes = mean * found.volumes, []
    for j, points in enumerate(found.axes):
        if found.discrete[j]:
            continue
        along = np.moveaxis(masses, j, 0).reshape(len(points), -1).sum(1)
        for i, mass in _spikes(points, along):
            if mean.ndim == 1:
                options: dict[str, Any] = {"textcoords": "offset points", "va": "center"}
                ax.annotate(f"{mass:.0%}", (points[i], mean[i]), (6, 0), **options)
            else:
                digits = int(-np.ceil(np.log10(np.gradient(points)[i])))  # as many as the grid has
                place = round(points[i], digits) + 0  # which turns -0 into 0
                notes.append(f"{mass:.0%} near {'xy'[j]} = {place:g}")
    if (beyond := 1 - masses.sum()) > _NOTABLE:
        notes.append(f"{beyond:.0%} beyond the axes")
    if notes:
        ax.text(0.02, 0.98, "\n".join(notes), va="top", transform=ax.transAxes)


def density(
    fit: BaseFit | Model,
    /,
    *args: Any,
    site: str | None = None,
    row: int | None = None,
    features: Sequence[int] | int | None = None,
    grid: Input = None,
    prob: float = 0.9,
    label: str | None = None,
    ax: "Axes | None" = None,
    **kwargs: object,
) -> "Axes":
    """Plot the posterior mean density of a mixture or a sequence, with its data.

    One feature gets a curve with a pointwise band, from up to about 500 draws. Two get the contours
    that enclose 25%, 50%, 75% and 95% of the mass on the grid, from up to about 60 draws. The
    states of a sequence are weighted by the share of the steps that they take.

    A spike that is narrower than the default grid's step is spread over that step, so that it keeps
    its mass, and is labelled with that mass.

    :param fit: a :class:`~numpyro_bnp.Fit` or a :class:`~numpyro_bnp.VariationalFit`. For the draws
        of another engine, pass the model and then its draws by site, as in
        ``density(model, samples, y)``.
    :param args: positional arguments of the model, which hold the data. With no arguments for the
        model, a fit uses those that were fitted.
    :param site: the name of the site to plot. It is needed only if the model has several.
    :param row: the number of a row, for whose group and covariates the density is shown. A model
        with covariates needs it. By default the density is the mean over the rows of all groups.
    :param features: the numbers of one or two columns of the data. The others are integrated out.
        The default is all the columns, of which there must then be one or two.
    :param grid: a vector of points for one feature, or a pair of vectors for two. The density is
        then shown at just those points. By default it spans the data, with a margin.
    :param prob: the posterior probability of the band at each point.
    :param label: a name for the curve of one feature, for a legend. By default it has none.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :param kwargs: keyword arguments of the model.
    :return: the axes.

    **Example**

    >>> from matplotlib.figure import Figure
    >>> import jax
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> y = np.random.default_rng(0).normal(np.repeat([-10.0, 10.0], [60, 40]))
    >>> base = bnp.families.Normal.from_data(y)
    >>> def model(y):
    ...     G = bnp.measure("G", bnp.DirichletProcess(0.5, base), truncation=10)
    ...     with numpyro.plate("data", len(y)):
    ...         numpyro.sample("y", bnp.Mixture(G), obs=y)
    >>> key = jax.random.key(0)
    >>> fit = bnp.NaturalSVI(model, verbose=False).run(key, 50, y, progress_bar=False)
    >>> ax = bnp.plots.density(fit, ax=Figure().subplots())
    >>> ax.get_ylabel()
    'density'
    """
    if isinstance(fit, BaseFit):
        draws = fit._checked(args, kwargs)
    elif callable(fit) and args and isinstance(args[0], Mapping):
        draws = Draws(Program(fit, args[1:], kwargs), args[0])
    else:
        raise ValueError("Call density(fit), or density(model, samples, *args) for other draws.")
    found = densities(draws, site, row, features, grid)
    ax, data = axes_or_current(ax), found.data[rows_to_show(len(found.data))]
    if len(found.axes) == 2:
        ax.plot(*data.T, ".", color="0.5", markersize=3, zorder=0)
        _contours(ax, found)
    else:
        curve_with_band(ax, found.axes[0], found.draws, prob, label, found.discrete[0])
        ax.plot(data[:, 0], np.zeros(len(data)), "|", color="k", alpha=0.5)
        ax.set_ylabel("probability" if found.discrete[0] else "density")
    if found.volumes is not None:
        _label_hidden_mass(ax, found)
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
    """Plot posterior mean curves of a new observation, such as its survival function, with bands.

    It draws at most 20 curves. If all the rows have the same distribution, they share one curve.

    :param law: one entry of the result of :func:`~numpyro_bnp.predictive`.
    :param kind: ``"pdf"``, ``"cdf"``, ``"survival"`` or ``"hazard"``, for a curve over a grid for
        each row. Or ``"mean"`` or ``"quantile"``, for curves over the rows, as in a regression.
    :param x: the horizontal coordinates. For the first four kinds it is the grid, shaped
        ``(points,)``. For the other two it has a number for each row, such as its covariate.
    :param probs: for ``"quantile"``, the probabilities whose quantiles get a curve each.
    :param prob: the posterior probability of each band at each point.
    :param labels: a name for each curve, for a legend. By default quantiles are named by their
        probabilities, and other curves have no names.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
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
        if (draws[0] == draws[0, 0]).all():  # every row has the same curve
            draws = draws[:, :1]
    else:
        found = law.mean()[..., None] if kind == "mean" else law.quantile(np.ravel(probs))
        draws = found.reshape(-1, len(x), found.shape[-1]).swapaxes(1, 2)
        if labels is None and kind == "quantile":
            labels = [f"{100 * q:g}%" for q in np.ravel(probs)]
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
