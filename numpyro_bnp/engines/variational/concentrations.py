"""Deterministic updates of concentrations and discounts, with the weights integrated out."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.engines.variational.state import Normals
from numpyro_bnp.ops.indexing import at, select
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, Scalar

# By the number of concentrations, the quadrature nodes along each axis of their grid. The
# log density is nearly quadratic, so few nodes integrate it well.
_NODES_PER_AXIS = {1: 16, 2: 8, 3: 5}
# An update evaluates the grid this many times: at the present law, and then after each trial step.
# Later steps of the fit go on from there, so this and the next three numbers bear only on speed.
_NUM_EVALUATIONS = 5
# Where the density is flat or convex, a trial step divides the law's precision by at most ten.
_LEAST_PRECISION = 0.1
# It moves an unconstrained mean by at most this much.
_LARGEST_SHIFT = 2.0
# After a trial step fails, the next is this fraction of its size.
_BACKTRACKING = 0.25
# A policy that speculates takes one step, and tries this many sizes of it at once.
_SIZES_AT_ONCE = 3

T = TypeVar("T")

#: From unconstrained concentrations to their log density, and a pytree to be averaged over them.
Integrand = Callable[[Arrays], tuple[Scalar, T]]


def _grid(names: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Gauss-Hermite nodes and weights for independent standard normals."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_PER_AXIS.get(len(names), 1))
    index = np.array(list(itertools.product(range(len(nodes)), repeat=len(names))), int)
    return dict(zip(names, nodes[index].T, strict=True)), (weights / weights.sum())[index].prod(1)


def _evaluate(integrand: Integrand[T], q: Normals) -> tuple[Array, T]:
    """The log density at the nodes, and the average of the rest."""
    nodes, weights = _grid(list(q.loc))
    density, rest = jax.vmap(integrand, axis_size=len(weights))(q.at(nodes))  # type: ignore[arg-type]
    return density, jax.tree.map(lambda x: (jnp.moveaxis(x, 0, -1) * weights).sum(-1), rest)


def average(integrand: Integrand[T], q: Normals) -> T:
    """The mean under ``q`` of the integrand's second result."""
    return _evaluate(integrand, q)[1]


def improve(integrand: Integrand[T], q: Normals) -> tuple[Normals, T]:
    """A few natural-gradient steps, each kept only if the bound rises, and then :func:`average`.

    Stein's identities give the expected slope and curvature from the values at the nodes alone.
    """
    if not q.loc:
        return q, average(integrand, q)
    nodes, weights = _grid(list(q.loc))
    evaluate = jax.jit(lambda q: _evaluate(integrand, q), inline=True)
    at_once = policy.current().speculates

    def attempt(old: tuple, first: Any, rate: Array) -> tuple[Scalar, tuple]:
        best, density, _ = old
        # ``e`` is a node's deviate, and the precision is relative to that of the present law.
        centred, loc, log_scale = weights * (density - (weights * density).sum()), {}, {}
        for name, e in nodes.items():
            precision = jnp.maximum(-(centred * (e * e - 1)).sum(), _LEAST_PRECISION)
            shift = jnp.exp(best.log_scale[name]) * (centred * e).sum() / precision
            loc[name] = best.loc[name] + rate * jnp.clip(shift, -_LARGEST_SHIFT, _LARGEST_SHIFT)
            log_scale[name] = best.log_scale[name] - rate * jnp.log(precision) / 2
        trial = select(first, q, Normals(loc, log_scale))
        new = (trial, *evaluate(trial))
        return (weights * (new[1] - density)).sum() + trial.entropy() - best.entropy(), new

    def iterate(carry: tuple, first: Any) -> tuple[tuple, None]:
        old, rate = carry
        if at_once:
            rates = _BACKTRACKING ** jnp.arange(_SIZES_AT_ONCE)
            gains, each = jax.vmap(partial(attempt, old, first))(rates)
            gain, new = at((gains, each), jnp.argmax(jnp.where(gains > 0, gains, 0.0)))
        else:
            gain, new = attempt(old, first, rate)
        better = first | (gain > 0)
        return (select(better, new, old), jnp.where(better, 1.0, rate * _BACKTRACKING)), None

    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), evaluate.eval_shape(q))
    start: tuple = (q, *blank), jnp.ones(())
    is_first = np.arange(2 if at_once else _NUM_EVALUATIONS) == 0
    ((best, _, rest), _), _ = lax.scan(iterate, start, is_first)
    return best, rest
