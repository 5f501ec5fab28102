"""What a variational fit proposes for clusters that live in regions."""

from collections.abc import Iterator
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.proposals import Fitted, Proposal, Workbench, is_cluster
from numpyro_bnp.models.mixture.variational.edits import copy_atom, plan_edit
from numpyro_bnp.models.mixture.variational.proposals import ClusterEdits
from numpyro_bnp.models.spatial.relaxation import Relaxation
from numpyro_bnp.ops.chunks import map_each
from numpyro_bnp.types import AtomCounts

# A search proposes births for at most this many atoms: those with the most stray rows. Each
# costs a trial, and the next search goes on to the others.
_MOST_BIRTHS = 3
# The least share of a half, which only keeps a division finite.
_LEAST_SHARE = 1e-6


def _regions(
    fitted: Fitted,
) -> tuple[AtomCounts, Annotated[Array, "indices atoms"], Annotated[Array, "atoms atoms"]]:
    """What the proposals need to know of the fit's regions.

    :return: the root's counts, the probability that each atom's region holds each index, and what
        the regions add to the gain of merging each pair of atoms.
    """
    seating, name = fitted.seating(), fitted.clusters.measure.name
    counts, relaxed = seating.counts[name], cast(Relaxation, seating.relaxed[name])
    gains = map_each(relaxed.merge_gains, jnp.arange(counts.shape[1]), relaxed.fits.size)
    return counts, relaxed.alive, gains


class RegionEdits(ClusterEdits):
    """The proposals of any mixture, and births for rows that stray from their cluster's region.

    A *stray* is a row at an index that its atom's region does not hold, which ``relaxation`` allows
    at a price. These births are this package's own, and are nearest to those of Hughes and Sudderth
    (2013). The engine keeps one only if it improves the objective.
    """

    def prior_gains(self, bench: Workbench) -> Annotated[np.ndarray, "atoms atoms"]:
        gains = np.asarray(bench.call(_regions)[2])
        # Without conjugacy the data's part of a merge's gain is unknown, so the regions may count
        # against a merge but not for it.
        return gains if self.node.conjugate else np.minimum(gains, 0)

    def first_proposals(
        self, bench: Workbench, by_pool: Annotated[np.ndarray, "pools atoms"]
    ) -> Iterator[Proposal]:
        """Give the strays a copy of their atom, which can then take a region of its own."""
        counts, alive, _ = jax.device_get(bench.call(_regions))
        strays = (counts * (1 - alive)).sum(0)
        for k in [k for k in np.argsort(-strays)[:_MOST_BIRTHS] if is_cluster(strays[k])]:
            sides = np.stack([alive[:, k], 1 - alive[:, k]])
            shares = np.maximum(sides @ counts[:, k] / counts[:, k].sum(), _LEAST_SHARE)
            if (edit := plan_edit(by_pool, [], [(0, k, shares)], [])) is not None:
                # Divide the counts between the two halves index by index, not in one common ratio.
                half = edit.statistics[:, 0] - len(strays)
                by_index = np.where(half >= 0, (sides.T / shares)[:, np.maximum(half, 0)], 1.0)
                edit = edit._replace(group_shares=by_index)
                yield edit.proposal(bench.call(copy_atom, edit, k, shares))
