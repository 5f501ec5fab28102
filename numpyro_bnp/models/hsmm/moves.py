"""The Gibbs updates of learned durations, and of the order of the states that own them."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.types import PerAtom, Scalar
from numpyro_bnp.models.hsmm.durations import SITE_SUFFIX, Coordinates
from numpyro_bnp.models.hsmm.rows import SegmentRows
from numpyro_bnp.models.hsmm.tables import Spells
from numpyro_bnp.models.mixture.order import reorder
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.slice import slice_step
from numpyro_bnp.ops.special import LOG_2PI


def log_joint(term: SegmentRows, spells: Spells, coordinates: Coordinates) -> PerAtom:
    """For each state, the log of its parameters' prior times the probability of its durations."""
    table = term.durations.at(coordinates).table(term.max_duration)
    return table.log_prob(spells) - (jnp.square(coordinates) + LOG_2PI).sum(1) / 2


class DurationsMove(Move):
    """A move that takes over the latent site of one term's ``LearnedDurations``."""

    site: str

    def __init__(self, site: str) -> None:
        self.site = site

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        return tuple(
            name for name in structure.parents["atoms", root] if name.endswith(SITE_SUFFIX)
        )

    def obstacle(self, structure: Structure, root: str) -> str:
        node, sites = structure.nodes[root], self.claims(structure, root)
        if node.terms != (self.site,) or len(sites) != 1 or structure.row_sites:
            return "it needs one site, with latent durations and rows that are not sharded"
        others = set(structure.factors_of(sites)) - {("site", *sites), ("atoms", root)}
        return f"{min(others)[1]} reads its durations" if others else ""

    def renumbering_obstacle(self, structure: Structure, root: str) -> str:
        """The durations refer to the states by number, but move with them. Nothing else may."""
        nodes = [structure.nodes[name] for name in structure.nodes[root].levels]
        shared = any(node.guests or (node.process.square and node.has_children) for node in nodes)
        if shared or len(nodes[0].shape) > 1 or nodes[0].has_auxiliary:
            return "it needs one vector of sticks, whose atoms nothing else refers to"
        reasons = (node.weights_obstacle for node in nodes)
        return nodes[0].atoms_obstacle or next(filter(None, reasons), "")

    def term(self, clusters: Clusters) -> SegmentRows:
        return cast(SegmentRows, clusters.terms[self.site])

    @staticmethod
    def site_in(partition: Partition) -> str:
        return next(name for name in partition.sites if name.endswith(SITE_SUFFIX))


class RedrawDurations(DurationsMove):
    """Redraws each state's mean and shape given its segments, by slice sampling (Neal 2003)."""

    name = "slice sampling of durations"

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return ()

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, site, key = self.term(clusters), self.site_in(partition), keys()
        spells = term.spells(partition.labels[self.site].labels)

        def update(j: Scalar, coordinates: Coordinates) -> Coordinates:
            def moved(x: PerAtom) -> Array:
                return jnp.where(np.arange(coordinates.shape[1]) == j, x[:, None], coordinates)

            return moved(
                slice_step(
                    threefry.fold_in(key, j),
                    lambda x: log_joint(term, spells, moved(x)),
                    coordinates[:, j],
                )
            )

        new = lax.fori_loop(0, partition.sites[site].shape[1], update, partition.sites[site])
        return partition._replace(sites=partition.sites | {site: new}), {}


class ReorderStates(DurationsMove):
    """The mixture's ``Reorder``, in which each state takes its durations along.

    Like that move, it is this package's own extension of the label swaps of Papaspiliopoulos and
    Roberts (2008).
    """

    name = "reordering"

    def obstacle(self, structure: Structure, root: str) -> str:
        return super().obstacle(structure, root) or self.renumbering_obstacle(structure, root)

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return (f"{root}_order",)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        order, accepted = reorder(keys(), clusters, clusters.root_counts(partition))
        partition, site = clusters.renumber(partition, order), self.site_in(partition)
        sites = partition.sites | {site: partition.sites[site][order[0]]}
        return partition._replace(sites=sites), {f"{clusters.measure.name}_order": (1, accepted[0])}
