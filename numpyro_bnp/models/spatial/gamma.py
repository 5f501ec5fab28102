"""The gamma process over a space that is cut into regions."""

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.process import Process, Weights
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.spatial.region_sticks import RegionSticks, fix_regions
from numpyro_bnp.types import Arrays, Input, PerAtom, Shape


def check_masses(owner: str, masses: Input) -> Annotated[Array, "regions"]:
    masses = inputs.finite(f"{owner}: masses", masses)
    if masses.ndim != 1 or not masses.size:
        raise ValueError(
            f"{owner}: masses must have one entry for each region, but has shape {masses.shape}."
        )
    checks.require(f"{owner}: masses", masses, lambda x: x >= 0, "zero or more")
    return masses


def check_membership(
    name: str, membership: Input, num_regions: int
) -> Annotated[Array, "*indices regions"]:
    membership = inputs.as_array(name, membership)
    if membership.shape[-1:] != (num_regions,):
        raise ValueError(
            f"{name} must have a column for each of the {num_regions} masses, but has shape "
            f"{membership.shape}. Put the indices first and the regions last."
        )
    checks.require(name, membership, lambda x: (x == 0) | (x == 1), "boolean")
    return membership.astype(bool)


class GammaMeasure(Measure):
    """A measure whose weights are masses, which need not sum to 1."""

    normalized = False
    regions: PerAtom  #: the region in which each atom lives
    num_regions: int

    def _children(self) -> tuple[str, ...]:
        return *super()._children(), "regions"

    def restrict(self, membership: Input) -> "GammaMeasure":
        """Keep the atoms of the regions where ``membership`` is true.

        The regions lie along its last axis. Any leading axes give a batch of measures.
        """
        membership = check_membership("restrict: membership", membership, self.num_regions)
        kept = jnp.asarray(membership)[..., self.regions]
        log_weights = jnp.where(kept, self.log_weights, -jnp.inf)
        return self.replace(group_log_weights=log_weights, index=None)

    def normalize(self) -> Measure:
        """Divide by the total mass. That gives a Dirichlet process."""
        log_weights = self.log_weights
        has_mass = jnp.isfinite(log_weights).any(-1, keepdims=True)
        what, cure = f"That measure {self.name!r} has mass", "Keep a region of positive mass."
        checks.require(what, has_mass[..., 0], lambda x: x, "true", cure)
        log_weights -= logsumexp(jnp.where(has_mass, log_weights, 0.0), -1, keepdims=True)
        return Measure(self.name, log_weights, self.pools, self.pool_shape, self.family)


class GammaProcess(Process):
    r"""The gamma process, an unnormalised random measure, over one or more regions.

    .. math::

        \Gamma = \sum_r T_r G_r, \quad T_r \sim \mathrm{Gamma}(m_r, 1), \quad
        G_r \sim \mathrm{DP}(m_r, H),

    with all the parts independent :cite:p:`ferguson1973,rao2009`. Its measure has two more methods.
    ``restrict(membership)`` keeps the atoms of the regions where the booleans ``membership``,
    shaped ``(..., regions)``, are true. ``normalize()`` divides by the total mass, which gives a
    Dirichlet process that a likelihood can draw from.

    Under every engine, atom ``k`` of a process with ``R`` regions lives in region ``k % R``. The
    measure cannot be in a plate.

    :param masses: :math:`m_r \ge 0`, shaped ``(regions,)``. A scalar is one region.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.
    """

    event_dims = {"masses": 1}
    collapsible, plated = False, False

    def __init__(self, masses: Input, base: Any) -> None:
        masses = inputs.as_array("GammaProcess: masses", masses)
        self.masses = check_masses("GammaProcess", masses if masses.ndim else masses[None])
        super().__init__(base)

    def realize(self, name: str, sample: Sample, shape: Shape, evidence: object) -> Weights:
        law = RegionSticks(name, self.masses, shape[-1])
        fix_regions(law.support)
        _, log_masses, regions = law.decode(sample("raw_weights", law))
        log_weights = jnp.where(jnp.asarray(self.masses)[regions] > 0, log_masses, -jnp.inf)
        # The last atom of each region takes what is left of that region's mass.
        last = np.arange(shape[-1])[::-1] < len(self.masses)
        return Weights(log_weights, {"regions": regions}, last)

    def finish(self, measure: Measure, records: Arrays) -> Measure:
        if not records:  # the weights are fixed, and so already normalised
            return measure
        new = GammaMeasure(
            measure.name, measure.group_log_weights, measure.pools, (), measure.family
        )
        return new.replace(regions=records["regions"], num_regions=len(self.masses))
