"""One transition of the no-U-turn sampler (Hoffman and Gelman 2014) inside a sweep.

NumPyro's adaptation sets the metric from each coordinate's variance over the warm-up. That would be
wrong here, since the target is a conditional given the labels, and atoms change places. So the
variances are estimated from the steps taken instead. All the atoms of a site share one estimate,
which each divides by the size of its cluster.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, random
from jax.flatten_util import ravel_pytree

from numpyro_bnp.ops.indexing import select
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.runtime.compat import hmc_util
from numpyro_bnp.types import Arrays, Key, Scalar, Shape

_start_averaging, _update_averaging = hmc_util.dual_averaging()

# These tune the warm-up, and so bear on speed alone.
# The first step size, which dual averaging corrects within a few sweeps. Each round of averaging is
# drawn towards ten times the step size that it starts from, as in Hoffman and Gelman.
_FIRST_STEP_SIZE, _AIM_ABOVE = 0.1, 10
# The weight of one sweep in the variances: at first high, so that a poor scale is soon forgotten,
# and then low enough to average over some thirty sweeps.
_QUICK_RATE, _SLOW_RATE = 0.2, 0.03
# One squared step counts as at most this many variances, so that a rare leap cannot spoil them.
_LARGEST_RATIO = 10.0


class Adaptation(NamedTuple):
    step_size: Scalar
    #: The diagonal of the inverse metric, by site. For atoms, it is that of a cluster of one row.
    variances: Arrays
    averaging: tuple[Array, ...]  #: the state of NumPyro's dual averaging of the log step size


class Transition(NamedTuple):
    accept_prob: Scalar
    num_steps: Scalar
    diverging: Scalar


def _restart_averaging(step_size: Scalar) -> tuple[Array, ...]:
    return tuple(
        jnp.asarray(x, jnp.result_type(x))
        for x in _start_averaging(jnp.log(_AIM_ABOVE * step_size))
    )


def start_adaptation(shapes: dict[str, Shape]) -> Adaptation:
    step_size = jnp.full((), _FIRST_STEP_SIZE, float)
    return Adaptation(
        step_size, {n: jnp.ones(s) for n, s in shapes.items()}, _restart_averaging(step_size)
    )


def _per_atom(sizes: Array, x: Array) -> Array:
    """Give cluster sizes trailing axes, so that they broadcast against the atoms ``x``."""
    return sizes.reshape(sizes.shape + (1,) * (x.ndim - sizes.ndim))


def nuts_step(
    key: Key,
    potential: Callable[[Arrays], Scalar],
    position: Arrays,
    sizes: Arrays,
    adaptation: Adaptation,
    max_tree_depth: int,
) -> tuple[Arrays, Transition]:
    """Move ``position``, which holds unconstrained values by site.

    :param sizes: for each atom site, the rows on each atom, shaped ``(*pools, atoms)``. Empty atoms
        do not move.
    """
    scales = {}
    for name, x in position.items():
        size = _per_atom(sizes.get(name, jnp.ones(())), x)
        scale = jnp.sqrt(adaptation.variances[name] / jnp.maximum(size, 1))
        scales[name] = jnp.broadcast_to(jnp.where(size > 0, scale, 0.0), x.shape)
    (origin, unravel), scale = ravel_pytree(position), ravel_pytree(scales)[0]

    def moved(step: Array) -> Arrays:
        return unravel(origin + jnp.where(scale > 0, scale * step, 0.0))

    momentum_key, tree_key = split_key(key)
    start, leapfrog = hmc_util.velocity_verlet(
        lambda step: potential(moved(jnp.where(scale > 0, step, 0.0))),
        hmc_util.euclidean_kinetic_energy,
    )
    state = start(
        jnp.zeros_like(origin),
        random.normal(sampler_key(momentum_key), origin.shape) * (scale > 0),
    )
    tree = hmc_util.build_tree(
        leapfrog,
        hmc_util.euclidean_kinetic_energy,
        state,
        jnp.ones_like(origin),
        adaptation.step_size,
        tree_key,
        max_tree_depth=max_tree_depth,
    )
    accept_prob = tree.sum_accept_probs / tree.num_proposals
    return moved(tree.z_proposal), Transition(accept_prob, tree.num_proposals, tree.diverging)


def adapt(
    old: Adaptation, steps: Arrays, sizes: Arrays, shortfall: Scalar, i: Scalar, num_warmup: Scalar
) -> Adaptation:
    """Tune on the ``steps`` of sweep ``i``, whose acceptance rate fell short by ``shortfall``.

    The metric moves quickly in the first 40% of warm-up and slowly in the next 40%. The rest is
    left to the step size.
    """
    stage, next_stage = (5 * i) // (2 * num_warmup), (5 * (i + 1)) // (2 * num_warmup)
    rate = jnp.where(stage == 0, _QUICK_RATE, jnp.where(stage == 1, _SLOW_RATE, 0.0))
    variances = {}
    for name, step in steps.items():
        size = sizes.get(name, jnp.ones(()))
        squares = (step**2 * _per_atom(size, step)).sum(tuple(range(size.ndim)))
        # Between independent draws, the mean squared step is twice the variance.
        ratio = squares / (2 * jnp.maximum((size > 0).sum(), 1) * old.variances[name])
        variance = old.variances[name] * (1 + rate * (jnp.minimum(ratio, _LARGEST_RATIO) - 1))
        variances[name] = jnp.where(ratio > 0, variance, old.variances[name])
    averaging = _update_averaging(shortfall, old.averaging)
    step_size = jnp.exp(jnp.where(i == num_warmup - 1, averaging[1], averaging[0]))
    averaging = select(stage != next_stage, _restart_averaging(jnp.exp(averaging[1])), averaging)
    return select(i < num_warmup, Adaptation(step_size, variances, averaging), old)
