"""The Gibbs moves of clusters that live in regions.

They are the three moves of Rao and Teh (2009): split-merge within a region, a change of a
cluster's region, and split-merge across regions. They propose a neighbouring region, whereas here
a region is drawn from its full conditional. ``docs/methods/spatial.md`` derives the
acceptance ratios.
"""

from collections.abc import Collection
from functools import partial
from typing import Annotated, Protocol, cast

import jax.numpy as jnp
from jax import Array, random

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs.order import Reorder
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge, split_merge
from numpyro_bnp.ops.keys import Keys, sampler_key, split_key
from numpyro_bnp.types import AtomCounts, Key, Order, PerAtom, PyTree, Scalar


class _Regional(Protocol):
    """What these moves ask of ``SpatialNormalizedGammaProcess``, which describes each method."""

    def possible_counts(self, counts: AtomCounts, auxiliary: PyTree) -> AtomCounts: ...

    def log_prob_clusters(
        self, counts: AtomCounts, auxiliary: PyTree, summed: PerAtom
    ) -> Array: ...

    def draw_regions(
        self, key: Key, counts: AtomCounts, auxiliary: PyTree, which: PerAtom
    ) -> PyTree: ...


class SortBySize(Reorder):
    """Number the clusters from the largest down.

    With the weights integrated out, the probability of a partition does not depend on how its
    clusters are numbered. So any renumbering is valid, and this one is always accepted.

    It is this package's own bookkeeping, and leaves the partition as it is.
    """

    def propose(self, key: Key, clusters: Clusters, counts: AtomCounts) -> tuple[Order, Array]:
        return jnp.argsort(-clusters.measure.by_pool(counts)), jnp.ones(1, bool)


def assign_regions(
    clusters: Clusters,
    across: Scalar,
    key: Key,
    old: Partition,
    new: Partition,
    pool: Scalar,
    places: Annotated[Array, "2"],
) -> tuple[Partition, Order, Scalar]:
    """Give regions to the two atoms of a split or a merge. This is the move's ``Arrange``.

    Within a region, a split leaves both halves in the old cluster's region, and a merge of clusters
    from different regions is refused. Across regions, the new regions are drawn from their
    conditionals. Those draws cancel from the acceptance ratio, so it has the regions summed out.

    :param across: whether this attempt is across regions.
    :param places: the labels of the two atoms.
    :return: the proposed partition, an order that renumbers nothing, and the log prior ratio.
    """
    process = cast(_Regional, clusters.process)
    before, after = clusters.root_counts(old), clusters.root_counts(new)
    regions = old.auxiliary.regions
    first, second = regions[places]
    summed = jnp.zeros(before.shape[1], bool).at[places].set(across)
    auxiliary = old.auxiliary._replace(regions=regions.at[places[1]].set(first))
    changes = process.log_prob_clusters(after, auxiliary, summed)
    changes -= process.log_prob_clusters(before, old.auxiliary, summed)
    allowed = across | (first == second) | ~before[:, places[1]].any()
    new = new._replace(auxiliary=process.draw_regions(key, after, auxiliary, summed))
    return new, jnp.arange(len(regions))[None], jnp.where(allowed, changes.sum(), -jnp.inf)


class RegionSplitMerge(ConjugateSplitMerge):
    """Split or merge clusters, within one region or across regions.

    These are the first and third Metropolis-Hastings moves of Rao and Teh (2009). The rows are
    divided as for any mixture, and :func:`assign_regions` gives the prior's part of the ratio. The
    choice between the two kinds ignores the state, so their mixture keeps the posterior too.

    :param wanted: holds ``"within"``, ``"across"`` or both, which then share the attempts equally.
    """

    counter_suffixes = "split", "merge", "split_across", "merge_across"

    def __init__(self, rate: float | None, wanted: Collection[str]) -> None:
        super().__init__(rate)
        self.enabled &= "within" in wanted or "across" in wanted
        self.share_across = 0.0
        if "across" in wanted:
            self.share_across = 0.5 if "within" in wanted else 1.0

    def attempt(
        self, key: Key, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Scalar, Scalar]:
        key, coin_key = split_key(key)
        across = random.uniform(sampler_key(coin_key)) < self.share_across
        arrange = partial(assign_regions, clusters, across)
        new, kind, accepted = split_merge(
            key, clusters, partition, clock.earliness, arrange, by_group=True
        )
        # The second result is an index into the counters.
        return new, jnp.where(across, 2 + kind, kind), accepted


class DrawRegions(Move):
    """Draw each cluster's region from its full conditional.

    Given the auxiliary variables ``u`` the clusters' regions are independent, so this is an exact
    Gibbs step. It replaces the second Metropolis-Hastings move of Rao and Teh (2009).

    The parameters of the masses are updated with the regions summed out. That is valid only if the
    regions are redrawn before anything reads them, which is why this move runs last.
    """

    name, stage = "a draw of each region", Stage.LAST
    counter_suffixes = ("region",)

    def __init__(self, wanted: Collection[str]) -> None:
        self.enabled = "region" in wanted

    def obstacle(self, structure: Structure, root: str) -> str:
        return structure.nodes[root].weights_obstacle

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        process, old = cast(_Regional, clusters.process), partition.auxiliary
        counts = process.possible_counts(clusters.root_counts(partition), old)
        occupied = counts.any(0)
        new = process.draw_regions(keys(), counts, old, occupied)
        changed = (new.regions != old.regions).sum()
        tally: Tally = {f"{clusters.measure.name}_region": (occupied.sum(), changed)}
        return partition._replace(auxiliary=new), tally
