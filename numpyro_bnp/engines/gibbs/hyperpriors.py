"""The update of a base that learns its own parameters."""

import jax.numpy as jnp
from jax import lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, Scalar

# While the starting labels are held, the base is updated this many times, to fit them. A base that
# was still as wide as its prior would join tight clusters, and a chain seldom parts many again.
# This bears on the speed of the warm-up alone.
_SETTLING_UPDATES = 30


def settles_over_sweeps() -> bool:
    """Whether to hold the starting labels for many sweeps instead, with one update in each.

    A loop of unknown length would make an accelerator wait in every later sweep.
    """
    return policy.current().batches_chains


class RedrawBase(Move):
    """Lets a base that is a ``Hyperprior`` update its own sites, in place of NUTS."""

    name, stage, site = "drawn with the atoms integrated out", Stage.LAST, "the base"
    counter_suffixes = ()

    def obstacle(self, structure: Structure, root: str) -> str:
        return "" if structure.learned_base_sites(root) else "its base learns nothing by itself"

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        return structure.learned_base_sites(root)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        prefix, occupied = f"{clusters.measure.name}_", clusters.hierarchy.sizes(partition.own) > 0
        old = {name.removeprefix(prefix): x for name, x in partition.sites.items()}
        key = keys()

        def update(i: Scalar, values: Arrays) -> Arrays:
            own = Keys(fold_in(key, i))
            return values | clusters.base.redraw(
                own, values, partition.statistics, occupied.ravel()
            )

        count = 1 if settles_over_sweeps() else jnp.where(clock.holding, _SETTLING_UPDATES, 1)
        new = lax.fori_loop(0, count, update, old)
        sites = partition.sites | {prefix + suffix: x for suffix, x in new.items()}
        return partition._replace(sites=sites), {}
