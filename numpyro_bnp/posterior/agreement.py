"""Warnings that draws cannot be trusted, because their chains do not move or do not agree."""

from collections.abc import Mapping

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.posterior.mixing import split_r_hat
from numpyro_bnp.runtime import notices
from numpyro_bnp.types import Shape

# These numbers bear only on the warnings.

# Fewer draws in a chain than this say nothing of whether it moves or mixes.
_LEAST_DRAWS = 20
# The R-hat that earns a warning. Between chains it is the traditional limit. The quarters of one
# list of draws are shorter and noisier, so their limit is wider.
_CHAINS_DISAGREE, _QUARTERS_DISAGREE = 1.1, 1.3
# A quantity whose range is under this share of its size is a constant with float32's rounding.
_CONSTANT = 1e-5


def warn_if_frozen(draws: Mapping[str, Array | np.ndarray], lead: Shape) -> None:
    """Warn of continuous latent sites that have one value throughout a chain."""
    if not lead or lead[-1] < _LEAST_DRAWS:
        return
    frozen = []
    for name, x in draws.items():
        if x.dtype.kind == "f" and x.size:
            chains = np.asarray(x).reshape(-1, lead[-1], x[0].size)[:, :: lead[-1] // _LEAST_DRAWS]
            if (chains == chains[:, :1]).all((1, 2)).any():
                frozen.append(name)
    if frozen:
        notices.warn(
            f"The sites {frozen} never move in a chain, so these are not posterior draws. Look for "
            "an improper or masked prior and for divergences, and lengthen the warm-up."
        )


def warn_if_unmixed(watched: Mapping[str, ArrayLike], lead: Shape) -> None:
    """Warn if the split R-hat of a watched scalar is high.

    A single chain is compared between its quarters.

    :param watched: draws of scalars that do not depend on how the clusters are numbered.
    :param lead: the shape of the draws, whose last axis runs along a chain.
    """
    several_chains = len(lead) > 1 and np.prod(lead[:-1]) > 1
    if not lead or lead[-1] < _LEAST_DRAWS * (1 if several_chains else 4):
        return
    r_hats = {}
    for name, x in watched.items():
        x = np.asarray(x, float).reshape(-1, lead[-1])
        if not several_chains:  # two halves, which the R-hat splits again
            x = x[0, : lead[-1] // 2 * 2].reshape(2, -1)
        if np.ptp(x) > _CONSTANT * np.abs(x).max():
            r_hats[name] = float(split_r_hat(x))
    worst = max(r_hats, key=r_hats.__getitem__, default=None)
    if worst and r_hats[worst] > (_CHAINS_DISAGREE if several_chains else _QUARTERS_DISAGREE):
        notices.warn(
            f"The {'chains' if several_chains else 'early and late draws'} disagree: R-hat is "
            f"{r_hats[worst]:.2f} for {worst}. This answer mixes them, so do not trust it. Run "
            "longer, with AutoGibbs(split_merge=10), and compare the chains through to_arviz."
        )
