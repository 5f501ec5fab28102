"""How well chains have mixed, and central intervals of their draws.

The diagnostics take draws shaped ``(chains, draws, ...)``, and give a result for each entry of the
further axes. They are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and agree
with ArviZ, which is an optional dependency.
"""

from typing import Annotated, TypeAlias

import numpy as np
from jax.typing import ArrayLike
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from numpyro_bnp.data import checks

Series: TypeAlias = Annotated[np.ndarray, "chains draws *entries"]

#: The diagnostics need this many draws of a chain, so that each half of it has a variance.
FEWEST_DRAWS = 4


def evenly_spread(total: int, most: int) -> np.ndarray:
    """The numbers of up to ``most`` of ``total`` draws, from the first to the last."""
    return np.linspace(0, total - 1, min(most, total)).round().astype(int)


def _halves(x: Series) -> Series:
    """Each chain cut in two, so that a drift shows as a disagreement between chains."""
    x, half = np.asarray(x, float), x.shape[1] // 2
    return np.concatenate([x[:, :half], x[:, -half:]])


def _ranks(x: np.ndarray) -> np.ndarray:
    """Ranks from 1, with ties averaged. Importing ``scipy.stats`` would add a third of a second."""
    _, places, ties = np.unique(x, return_inverse=True, return_counts=True)
    return np.where(np.isnan(x), np.nan, (ties.cumsum() - (ties - 1) / 2)[places])


def _normal_scores(x: Series) -> Series:
    """Each draw as the normal quantile of its rank among all chains, with Blom's offsets."""
    pooled = x.reshape(-1, *x.shape[2:])
    ranks = np.apply_along_axis(_ranks, 0, pooled) if pooled.size else pooled
    return ndtri((ranks - 3 / 8) / (len(pooled) + 1 / 4)).reshape(x.shape)


def _r_hat(x: Series) -> np.ndarray:
    return np.where(np.ptp(x, (0, 1)) == 0, 1.0, gelman_rubin(x))


def _ess(x: Series) -> np.ndarray:
    """Stan's estimate, with Stan's cap for chains that alternate. A constant counts in full."""
    size = x.shape[0] * x.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        found = effective_sample_size(x)
    estimated = (np.ptp(x, (0, 1)) > 0) & (found > 0)
    return np.where(estimated, np.minimum(found, size * np.log10(size)), size)


def split_r_hat(x: Series) -> np.ndarray:
    """The R-hat of the halves of the chains. It is 1 for a constant."""
    return _r_hat(_halves(x))


def rank_r_hat(x: Series) -> np.ndarray:
    """The split R-hat of the ranks, or of the ranks of the distance from the median if greater.

    It needs no finite variance, and also sees chains that differ only in their spread. It sorts
    the draws, so for thousands of entries :func:`split_r_hat` is much faster.
    """
    x = _halves(x)
    distances = np.abs(x - np.median(x, (0, 1)))
    return np.maximum(_r_hat(_normal_scores(x)), _r_hat(_normal_scores(distances)))


def bulk_ess(x: Series) -> np.ndarray:
    """The effective sample size of the ranks."""
    return _ess(_normal_scores(_halves(x)))


def standard_error(x: Series) -> np.ndarray:
    """The Monte Carlo error of the mean. It is infinite if there are too few draws to say."""
    if x.shape[1] < FEWEST_DRAWS:
        return np.full(x.shape[2:], np.inf)
    with np.errstate(invalid="ignore"):
        return x.std((0, 1), dtype=float) / np.sqrt(_ess(_halves(x)))


def central_interval(draws: ArrayLike, prob: float) -> np.ndarray:
    """The two ends of the interval that holds ``prob`` of the draws along the first axis."""
    checks.require("prob", prob, lambda p: 0 < p <= 1, "in (0, 1]")
    return np.quantile(np.asarray(draws), [(1 - prob) / 2, (1 + prob) / 2], 0)


def named_interval(draws: ArrayLike, prob: float) -> dict[str, np.ndarray]:
    """The ends of the central interval, under names such as ``"5%"`` and ``"95%"``."""
    lower, upper = central_interval(draws, prob)
    return {f"{50 * (1 - prob):.3g}%": lower, f"{50 * (1 + prob):.3g}%": upper}
