"""Work at each draw with more than its sites, and means that need no array of draws x rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import logsumexp

from numpyro_bnp.core.types import Key, PyTree
from numpyro_bnp.engines.pieces import map_in_pieces, reduce_in_pieces
from numpyro_bnp.engines.program import Run, placeholder
from numpyro_bnp.posterior.draws import Draws

_Task = tuple[Callable[[Key, PyTree], PyTree], Key, int, PyTree]


def _task(draws: Draws, fn: Callable[..., PyTree], *others: np.ndarray) -> _Task:
    """The function, the key, the number of draws and the draws, as ``pieces`` takes them."""

    def one(key: Key, draw: PyTree) -> PyTree:
        return fn(key, draws.program.run(draw[0], draw=placeholder), *draw[1])

    return one, random.key(0), draws.size, (draws.values, others)


def at_each_draw(draws: Draws, fn: Callable[..., PyTree], *others: np.ndarray) -> PyTree:
    """``fn(key, run, *others)`` along one axis of draws. The others have an entry for each draw."""
    what, cure = f"The result for {draws.size} draws", "Pass fewer draws."
    return jax.device_get(map_in_pieces(*_task(draws, fn, *others), what, cure))


def posterior_mean(draws: Draws, fn: Callable[..., PyTree], *others: np.ndarray) -> PyTree:
    """The mean over the draws of what :func:`at_each_draw` gives."""
    totals = reduce_in_pieces(jnp.sum, *_task(draws, fn, *others))
    return jax.tree.map(lambda x: x / draws.size, totals)


def log_predictive_density(draws: Draws, site: str) -> np.ndarray:
    """The logarithm of each row's mean density over the draws."""

    def score(key: Key, run: Run) -> Array:
        return run.log_prob(site)

    return reduce_in_pieces(logsumexp, *_task(draws, score)).astype(float) - np.log(draws.size)
