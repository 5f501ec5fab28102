"""What the pictures share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_bnp.posterior.mixing import central_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A picture shows at most this many rows of data. More would hide one another, and draw slowly.
_MOST_ROWS = 1000


def axes_or_current(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt  # an optional dependency

    return plt.gca() if ax is None else ax


def plain(text: object) -> str:
    """A user's text, written so that Matplotlib shows it as it is, whenever the figure is drawn.

    Matplotlib reads what lies between dollar signs as mathematics, and leaves a label out of a
    legend if it starts with an underscore.
    """
    from matplotlib import rcParams

    shown = str(text)
    if rcParams["text.parse_math"] or rcParams["text.usetex"]:
        shown = shown.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + shown if shown.startswith("_") else shown


def rows_to_show(size: int) -> np.ndarray:
    """The numbers of the rows to show: all, or a random subset that is the same every time."""
    return np.sort(np.random.default_rng(0).permutation(size)[:_MOST_ROWS])


def curve_with_band(
    ax: "Axes", x: np.ndarray, draws: np.ndarray, prob: float, label: object, steps: bool = False
) -> None:
    """The mean of the draws, with a band."""
    style: dict[str, Any] = {"drawstyle": "steps-mid"} if steps else {}
    label = None if label is None else plain(label)
    colour = ax.plot(x, draws.mean(0), label=label, **style)[0].get_color()
    band, step = central_interval(draws, prob), "mid" if steps else None
    ax.fill_between(x, *band, step=step, color=colour, alpha=0.25, linewidth=0)  # type: ignore[arg-type, misc]
