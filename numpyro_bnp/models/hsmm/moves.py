"""The Gibbs update of learned durations."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.hsmm.durations import Coordinates
from numpyro_bnp.models.hsmm.rows import SegmentRows
from numpyro_bnp.models.hsmm.tables import Spells
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.ops.slice import slice_step
from numpyro_bnp.ops.special import LOG_2PI
from numpyro_bnp.types import PerAtom, Scalar


def log_joint(term: SegmentRows, spells: Spells, coordinates: Coordinates) -> PerAtom:
    """For each state, the log of its parameters' prior times the probability of its durations."""
    table = term.durations.at(coordinates).table(term.max_duration)
    return table.log_prob(spells) - (jnp.square(coordinates) + LOG_2PI).sum(1) / 2


def durations_obstacle(structure: Structure, root: str, durations: str) -> str:
    """Why a move cannot update this latent site from the segments alone; empty if it can."""
    if len(structure.nodes[root].terms) > 1 or structure.row_sites:
        return "it needs one site, whose rows are not sharded"
    readers = set(structure.factors_of([durations])) - {("site", durations), ("atoms", root)}
    return f"{min(readers)[1]} reads its durations" if readers else ""


class RedrawDurations(Move):
    """Redraws each state's mean and shape given its segments, by slice sampling (Neal 2003).

    :param durations: the latent site of the term's ``LearnedDurations``.
    """

    name = "slice sampling of durations"
    counter_suffixes = ()
    site: str

    def __init__(self, site: str, durations: str) -> None:
        self.site, self.durations = site, durations

    def obstacle(self, structure: Structure, root: str) -> str:
        return durations_obstacle(structure, root, self.durations)

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        return (self.durations,)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, site, key = cast(SegmentRows, clusters.terms[self.site]), self.durations, keys()
        spells = term.spells(partition.labels[self.site].labels)

        def update(j: Scalar, coordinates: Coordinates) -> Coordinates:
            """Redraw parameter ``j`` of all the states at once, as they are independent."""

            def moved(x: PerAtom) -> Array:
                return jnp.where(np.arange(coordinates.shape[1]) == j, x[:, None], coordinates)

            def log_density(x: PerAtom) -> PerAtom:
                return log_joint(term, spells, moved(x))

            return moved(slice_step(fold_in(key, j), log_density, coordinates[:, j]))

        new = lax.fori_loop(0, partition.sites[site].shape[1], update, partition.sites[site])
        return partition._replace(sites=partition.sites | {site: new}), {}
