"""The update of a base that learns its own parameters."""

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.ops.keys import Keys


class RedrawBase(Move):
    """Lets a base that is a ``Hyperprior`` update its own sites, in place of NUTS."""

    name, stage, site = "drawn with the atoms integrated out", Stage.LAST, "the base"

    def obstacle(self, structure: Structure, root: str) -> str:
        return "" if structure.learned_base_sites(root) else "its base learns nothing by itself"

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        return structure.learned_base_sites(root)

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return ()

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        prefix, occupied = f"{clusters.measure.name}_", clusters.hierarchy.sizes(partition.own) > 0
        old = {name.removeprefix(prefix): x for name, x in partition.sites.items()}
        new = clusters.base.redraw(keys, old, partition.statistics, occupied.ravel())
        sites = partition.sites | {prefix + suffix: x for suffix, x in new.items()}
        return partition._replace(sites=sites), {}
