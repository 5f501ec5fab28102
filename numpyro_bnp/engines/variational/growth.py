"""When a variational fit needs more atoms, and how it carries its clusters over to them."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.protocols.proposals import is_cluster
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.engines.tracing.params import first_params
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.start import prior_normals
from numpyro_bnp.engines.variational.state import Layout, Normals, State

# Births need empty atoms. A pool is crowded if a smaller share of its atoms than this is empty.
# A larger share would double more fits that do not need it, which costs only time.
_SPARE_SHARE = 0.2


def last_occupied(sizes: Annotated[np.ndarray, "pools atoms"]) -> Annotated[np.ndarray, "pools"]:
    """The probability that the last atom holds a row, if its rows are Poisson with their mean."""
    return -np.expm1(-sizes[:, -1])


def binding(sizes: Annotated[np.ndarray, "pools atoms"]) -> float:
    """How probable it is that some pool has too few atoms.

    Clusters are sorted by size, so one merge empties the last atom of a fit that has far too few.
    A crowded pool therefore counts as binding too.
    """
    crowded = (~is_cluster(sizes)).mean(1) < _SPARE_SHARE
    return float(np.where(crowded, 1.0, last_occupied(sizes)).max())


def _embed(old: Array, new: Array) -> Array:
    """``new``, with ``old`` in place of its first entries along every axis."""
    if old.shape == new.shape:
        return old
    if old.ndim != new.ndim or np.greater(old.shape, new.shape).any():
        return new  # an optimiser that lays out its state differently for larger arrays
    return lax.dynamic_update_slice(new, old, (0,) * old.ndim)


def _widen_root(old: Summary, empty: Summary) -> Summary:
    """A root's statistics are by slot, so the new atoms go at the end of each pool."""
    old_size, size = old.counts.shape[-1], empty.counts.shape[-1]

    def by_pool(x: Array, zeros: Array) -> Array:
        pools = x.reshape(-1, old_size, *x.shape[1:]), zeros.reshape(-1, size, *x.shape[1:])
        return _embed(*pools).reshape(zeros.shape)

    statistics = jax.tree.map(by_pool, old.statistics, empty.statistics)
    return Summary(_embed(old.counts, empty.counts), statistics)


def widen(layout: Layout, blank: State, state: State, problem: Problem) -> State:
    """A state with the shapes of ``blank``. Its new atoms hold no rows, and have their priors."""
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), blank._replace(optimizer=None))
    summaries = {
        name: _widen_root(old, empty.summaries[name])
        if name in layout.structure.roots
        else jax.tree.map(_embed, old, empty.summaries[name])
        for name, old in state.summaries.items()
    }
    params = layout.unconstrain(first_params(problem.program, jax.random.key(0)))
    learned = jax.tree.map(_embed, state.learned, empty.learned._replace(params=params))
    wide, old = State(summaries, state.concentrations, learned, None), state.learned.normals
    # A site that has grown keeps its old entries, and takes the rest from its prior.
    longer = tuple(n for n, x in old.loc.items() if x.shape != learned.normals.loc[n].shape)
    priors = prior_normals(Objective(layout, problem.program).centre(wide), longer)
    priors = Normals(old.loc | priors.loc, old.log_scale | priors.log_scale)
    learned = learned._replace(normals=jax.tree.map(_embed, old, priors))
    optimizer = jax.tree.map(_embed, state.optimizer, layout.optimizer.init(learned))
    return wide._replace(learned=learned, optimizer=optimizer)
