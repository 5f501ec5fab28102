"""The warning for quantities whose draws overflow, or have no mean to estimate."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from numpyro_bnp.engines.program import Program
from numpyro_bnp.runtime import compat, notices
from numpyro_bnp.types import Arrays, Input

# A draw is wild if it is this many times the median size of its entry, and also above this number.
# One such draw in a thousand makes the mean a thousand times too large, and earns a warning.
_WILD = 1e6


def _is_small(draws: np.ndarray) -> bool:
    return draws.dtype.kind != "f" or not draws.size or -_WILD < draws.min() <= draws.max() < _WILD


def _share_of_wild(draws: np.ndarray) -> float:
    """The share of the draws, along the first axis, in which an entry is wild or not finite."""
    if _is_small(draws):
        return 0.0
    sizes = np.nan_to_num(np.abs(draws.reshape(len(draws), -1)), nan=np.inf, posinf=np.inf)
    tame = sizes / _WILD < np.quantile(sizes, 0.5, 0, method="lower").clip(1)
    return float((~tame).any(1).mean())


def warn_if_wild(what: str, draws: np.ndarray, measures: list[str]) -> None:
    """Warn if draws that depend on the atoms of some measures are not finite, or are vast."""
    if measures and (share := _share_of_wild(draws)):
        notices.warn(
            f"{what} is not finite, or is over a million times its usual size, in {share:.2%} of "
            f"the draws. It depends on the atoms of {' and '.join(map(repr, measures))}, and those "
            "that hold no rows are drawn from the base. A base with heavy tails gives a few of "
            "them vast values, so an integral over the measure may have no finite mean, or "
            "overflow. Report its median and quantiles, or use a base with lighter tails."
        )


def warn_of_wild_sites(program: Program, samples: Mapping[str, Input]) -> None:
    """Warn of each of the user's deterministic sites that the atoms make wild.

    :param samples: by site, draws along one leading axis.
    """
    if compat.is_tracing():
        return
    suspects = {name for name, x in samples.items() if not _is_small(np.asarray(x))}
    if not suspects:
        return
    outline = program.outline
    for msg in outline.messages.values():
        suspects.difference_update(msg["weights"].records, msg["atoms"].records)
    if not (suspects := suspects & outline.records.keys()):
        return

    def records(**latents: Array) -> Arrays:
        return {name: x for name, x in program.run(latents).records.items() if name in suspects}

    for name, reads in compat.eval_provenance(records, **outline.latents).items():
        measures = [n for n, msg in outline.messages.items() if reads & set(msg["atoms"].sites)]
        warn_if_wild(f"Site {name!r}", np.asarray(samples[name]), measures)
