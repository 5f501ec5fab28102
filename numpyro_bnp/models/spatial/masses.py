"""The masses of the atoms of a gamma process over regions.

``membership`` is shaped (indices, regions) and ``counts`` (indices, atoms). ``regions`` has the
region of each atom. Within a region, atoms break sticks off its mass in the order of their numbers.
``log_left`` is the log of the fraction that each atom's stick leaves, and ``log_rest`` is the log
of the mass of each region that no atom holds.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import AtomCounts, PerAtom


def log_sums(
    mask: Annotated[Array, "sums values"], log_values: Annotated[Array, "values"]
) -> Annotated[Array, "sums"]:
    """For each row of ``mask``, the log of the sum of the values that it picks."""
    return logsumexp(jnp.where(mask, log_values, -jnp.inf), -1)


def outside(membership: Array, counts: AtomCounts) -> Array:
    """How many of each atom's rows each region would leave out, shaped (atoms, regions)."""
    if policy.current().loops_over_blocks:
        return matmul(counts.T, 1.0 - membership)
    # This is one fused kernel. For a batch of chains, XLA may find no GPU kernel for the product.
    return jnp.where(membership[:, None], 0.0, counts[..., None]).sum(0)


def _later(regions: PerAtom) -> Array:
    """A matrix whose entry ``[i, j]`` says whether atom ``j`` follows atom ``i`` in one region."""
    numbers = np.arange(len(regions))
    return (regions[:, None] == regions) & (jnp.asarray(numbers)[:, None] < numbers)


def _log_taken(log_left: PerAtom) -> Array:
    return jnp.log(floored(-jnp.expm1(log_left)))


def log_shares(regions: PerAtom, log_left: PerAtom) -> PerAtom:
    """The log of each atom's share of its region. A region's last atom takes all that is left."""
    later = _later(regions)
    before = jnp.where(later, log_left[:, None], 0.0).sum(0)
    return before + jnp.where(later.any(1), _log_taken(log_left), 0.0)


def log_left(regions: PerAtom, log_masses: PerAtom, log_rest: Array) -> PerAtom:
    """The log of the fraction that each atom's stick leaves, recovered from the atoms' masses."""
    after = jnp.logaddexp(log_sums(_later(regions), log_masses), log_rest[regions])
    return -jax.nn.softplus(log_masses - after)


def spend(
    u: PerAtom,
    membership: Array,
    log_concentrations: Annotated[Array, "regions"],
    log_rest: Array,
    log_importance: Annotated[Array, "regions"],
    atoms: tuple[PerAtom, PerAtom, PerAtom],
) -> tuple[PerAtom, PerAtom, Annotated[Array, "regions"]]:
    """Give each empty atom a region, and a stick broken off that region's unassigned mass.

    The region is the one whose unassigned mass, times its importance, is largest. While some index
    has no atom, only the regions that hold that index compete. The choice depends only on the
    sticks already broken, so each new stick is an exact draw from its beta law.

    :param u: a uniform draw for each atom's stick.
    :param atoms: whether each atom is occupied, and the regions and log masses of those that are.
    :return: the regions and log masses of all the atoms, and the new ``log_rest``.
    """
    membership, (occupied, regions, _) = jnp.asarray(membership), atoms

    def step(carry: tuple[Array, Array], x: tuple) -> tuple[tuple[Array, Array], tuple]:
        (rest, lacks_atom), (u, (occupied, own, own_mass)) = carry, x
        wanted = membership[jnp.argmax(lacks_atom)] | ~lacks_atom.any()
        region = jnp.argmax(jnp.where(wanted, rest + log_importance, -jnp.inf)).astype(own.dtype)
        left = jnp.where(occupied, 0.0, jnp.log(u) * jnp.exp(-log_concentrations[region]))
        mass = jnp.where(occupied, own_mass, rest[region] + _log_taken(left))
        carry = rest.at[region].add(left), lacks_atom & (occupied | ~membership[:, region])
        return carry, (jnp.where(occupied, own, region), mass)

    lacks_atom = ~(membership[:, regions] & occupied).any(1)
    (log_rest, _), (regions, log_masses) = lax.scan(step, (log_rest, lacks_atom), (u, atoms))
    return regions, log_masses, log_rest
