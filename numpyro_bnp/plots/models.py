"""Pictures for topics, sequences and spatial processes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from numpyro_bnp.data import checks
from numpyro_bnp.models.spatial.answers import Lifetimes
from numpyro_bnp.models.topics.answers.topics import Topics
from numpyro_bnp.plots.drawing import axes_or_current, plain
from numpyro_bnp.types import Input

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def top_words(
    topics: Topics,
    vocabulary: Sequence[str] | Mapping | None = None,
    *,
    count: int = 6,
    num_topics: int = 15,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the shares of the largest topics as bars, each labelled by its most probable words.

    :param topics: the result of :meth:`Fit.topics <numpyro_bnp.Fit.topics>`.
    :param vocabulary: the words in order of their ids, or a dict from words to ids or from ids to
        words. By default the ids are shown.
    :param count: how many words to show for each topic.
    :param num_topics: the most topics to show.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    shown = slice(checks.size("top_words: num_topics", num_topics))
    words = [" ".join(map(str, row)) for row in topics.top_words(count, vocabulary)[shown]]
    ax = axes_or_current(ax)
    ax.barh(np.arange(len(words)), topics.shares[shown], tick_label=list(map(plain, words)))
    ax.set_xlabel("share")
    ax.yaxis.set_inverted(True)
    return ax


def state_paths(paths: Input, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a strip for each sequence, coloured by its state at each step.

    Colours repeat after 20 states.

    :param paths: states shaped ``(sequences, steps)`` or ``(steps,)``, such as
        ``clusters(...).labels`` or one draw of :func:`~numpyro_bnp.best_paths`. Padding is -1, and
        is left blank.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    from matplotlib import colormaps

    paths, ax = np.atleast_2d(paths), axes_or_current(ax)
    if paths.ndim != 2:
        raise ValueError(f"state_paths needs sequences x steps, not {paths.shape}. Pass one draw.")
    checks.whole("state_paths: a state", paths, least=-1)
    paths = paths.astype(int)
    # This map alternates dark and pale shades. The first ten states take the dark ones.
    shades = 2 * (paths % 10) + paths // 10 % 2
    colours = colormaps["tab20"](shades, alpha=np.where(paths >= 0, 1.0, 0.0))
    ax.imshow(colours, aspect="auto", interpolation="nearest")
    ax.hlines(np.arange(1, len(paths)) - 0.5, *ax.get_xlim(), colors="white", linewidth=2)
    ax.set(xlabel="step", ylabel="sequence")
    ax.locator_params("y", integer=True, min_n_ticks=1)
    return ax


def lifetimes(
    found: Lifetimes, times: Input = None, labels: Input = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot when each cluster of a spatial process is alive, as strips in order of birth.

    A dot's area is proportional to the cluster's mean weight at that time. The band behind it is
    darker where the cluster is more likely to be alive.

    :param found: the result of :meth:`Fit.lifetimes <numpyro_bnp.Fit.lifetimes>`.
    :param times: the time of each index, shaped ``(indices,)``. The default is 0, 1, 2, ...
    :param labels: a name for each cluster, shaped ``(clusters,)``. The default is its number.
    :param ax: the Matplotlib axes to draw on. The default is the current axes.
    :return: the axes.
    """
    ax, order = axes_or_current(ax), np.lexsort(found.ends(times).mean(0).T[::-1])
    times = np.arange(found.alive.shape[2]) if times is None else times
    times, columns = np.unique(times, return_index=True)
    rows, cells = np.arange(len(found)), np.ix_(order, columns)
    shade = found.probability[cells]
    ax.pcolormesh(times, rows, shade, shading="nearest", cmap="Blues", vmin=0, vmax=2.5)
    ax.hlines(rows[1:] - 0.5, *ax.get_xlim(), colors="white", linewidth=3)
    prevalence = found.prevalence.mean(0)[cells]
    ax.scatter(*np.meshgrid(times, rows), s=120 * prevalence / prevalence.max(), linewidths=0)
    names = rows if labels is None else np.asarray(labels)
    ax.set_yticks(rows, list(map(plain, names[order])))
    ax.yaxis.set_inverted(True)
    return ax
