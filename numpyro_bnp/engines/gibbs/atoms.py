"""Atoms with no closed form, taken one at a time in unconstrained space."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to

from numpyro_bnp.core.clusters import AtomSpace
from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.types import Arrays, PyTree, Scalar, Shape


def log_priors(run: Run, name: str, position: Array | None, shape: Shape) -> Array:
    """The log prior of each atom of a site, whose atoms lie along the leading axes ``shape``.

    :param position: the site's unconstrained value, if the density of that is wanted.
    """
    law, value = unwrap(run.sites[name]["fn"])[0], run.latents[name]
    parts = jnp.where(law.support(value), law.log_prob(value), -jnp.inf)
    if position is not None:
        parts += biject_to(law.support).log_abs_det_jacobian(position, value)
    return parts.reshape(*shape, -1).sum(-1)


def atom_space(program: Program, z: Arrays, root: str, sites: Sequence[str]) -> AtomSpace:
    """The coordinates of the atoms of a measure with one pool, at the other sites' values ``z``."""

    def unconstrained(values: Arrays) -> Arrays:
        run = program.run(z | values)
        return {name: run.unconstrained(name) for name in sites}

    like = jax.eval_shape(unconstrained, {})
    size = len(like[sites[0]])
    unravel = ravel_pytree({name: jnp.zeros(x.shape[1:]) for name, x in like.items()})[1]

    @jax.jit
    def encode(values: Arrays) -> Array:
        return jax.vmap(lambda one: ravel_pytree(one)[0])(unconstrained(values))

    @jax.jit
    def decode(x: Array) -> tuple[PyTree, Scalar, Arrays]:
        position = {name: jnp.broadcast_to(v, like[name].shape) for name, v in unravel(x).items()}
        run = program.run(z, position)
        priors = sum(log_priors(run, name, position[name], (size,)) for name in sites)
        values = {name: run.latents[name] for name in sites}
        return take_rows((run.measure(root).flat_atoms, priors, values), 0)

    return AtomSpace(encode, decode)
