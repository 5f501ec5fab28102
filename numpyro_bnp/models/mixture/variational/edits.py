"""Births, merges and deletions as edits of one fixed shape, so that one program applies them all.

Each atom's new summary is the sum of two parts. A part is an old atom, half of a trial split, or
nothing.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.proposals import Fitted, Newborn, Proposal, is_cluster
from numpyro_bnp.core.summaries import Summaries, Summary
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.types import Arrays, PyTree, Scalar

# Sorting leaves atoms with fewer expected rows than this in their order, since a trial that only
# shuffled them would be wasted. It is too little to make a truncation bind.
_NEGLIGIBLE_ROWS = 0.01
# If no atom is empty, a birth may displace a cluster of less than this share of its own size. It
# only chooses what to propose.
_DISPLACED_SHARE = 0.25


class Edit(NamedTuple):
    """The two parts that make up each new slot. The first three arrays are shaped (slots, 2)."""

    sources: np.ndarray  #: the old slots whose counts are added
    shares: np.ndarray  #: the fraction of each source's counts that is taken, which may be zero
    #: Indices into the statistics of the old slots, followed by those of the trial splits' halves.
    #: An index of -1 adds nothing.
    statistics: np.ndarray
    #: Shaped as the root's counts: a further factor on each group's count of each new atom.
    group_shares: np.ndarray | None = None

    @property
    def changes_order(self) -> bool:
        return bool(np.any(self.sources[:, 0] != np.arange(len(self.sources))))

    def newborn(self, halves: tuple[Arrays, Arrays]) -> Newborn:
        """The atoms with no closed form that it takes from the halves of the trial splits."""
        half = self.statistics[:, 0] - len(self.sources)
        return Newborn(
            half >= 0, *jax.tree.map(lambda x: np.asarray(x)[np.maximum(half, 0)], halves)
        )

    def proposal(self, summaries: Summaries) -> Proposal:
        return Proposal(summaries, self.sources[:, 0], self.shares[:, 0] == 0)


def plan_edit(
    by_pool: np.ndarray,
    merges: Sequence[tuple[int, int]],
    births: Sequence[tuple[int, int, np.ndarray]],
    deleted: Sequence[int],
) -> Edit | None:
    """Make as many of these changes as do not clash, and then sort each pool's clusters by size.

    :param by_pool: the expected rows on each atom, shaped (pools, atoms).
    :param merges: pairs of slots.
    :param births: for each, the number of its trial split, the slot that is split, and the shares
        of the two halves.
    :param deleted: slots to empty.
    :return: ``None`` if merges or births were asked for and nothing could be done, as when a pool
        has no atom to spare for a birth.
    """
    sizes, size = by_pool.ravel(), by_pool.shape[1]
    slots = np.arange(len(sizes))
    sources, shares = np.c_[slots, slots], np.c_[np.ones(len(slots)), np.zeros(len(slots))]
    statistics, touched = np.c_[slots, np.full(len(slots), -1)], set(deleted)
    shares[list(deleted)], statistics[list(deleted)] = 0, -1
    # No slot takes part in two changes. In a merge, the larger cluster keeps its slot.
    for pair in merges:
        if touched.isdisjoint(pair):
            keep, drop = sorted(pair, key=lambda slot: -sizes[slot])
            sources[keep, 1], shares[keep, 1], statistics[keep, 1] = drop, 1, drop
            shares[drop], statistics[drop] = 0, -1
            touched.update(pair)
    # In a birth, the first half stays in its parent's slot, and the second takes a free one.
    for trial, parent, split in births:
        pool = slots[slots // size == parent // size]
        present = (sizes[sources] * shares).sum(1)
        free = pool[~is_cluster(present[pool])]
        if not len(free):  # a far smaller cluster may give up its atom
            small = pool[present[pool] < _DISPLACED_SHARE * sizes[parent] * min(split)]
            free = np.array(sorted(set(small) - touched, key=lambda slot: present[slot]))
        if parent not in touched and len(free):
            places = [parent, free[0]]
            sources[places, 0], shares[places, 0] = parent, split
            statistics[places, 0] = len(slots) + 2 * trial + np.arange(2)
            touched.update(places)
    if (merges or births) and not touched:
        return None
    new = (sizes[sources] * shares).sum(1).reshape(by_pool.shape)
    order = np.argsort(-np.where(new > _NEGLIGIBLE_ROWS, new, 0), 1, kind="stable")
    order = np.take_along_axis(slots.reshape(by_pool.shape), order, 1).ravel()
    return Edit(sources[order], shares[order], statistics[order])


def apply_edit(fitted: Fitted, edit: Edit, halves: PyTree) -> Summaries:
    """The summaries after an edit. ``halves`` has the statistics of the trial splits."""
    hierarchy, summaries = fitted.clusters.hierarchy, dict(fitted.summaries)
    root, size = fitted.clusters.measure, fitted.clusters.measure.truncation
    statistics = summaries[root.name].statistics
    for name, level in hierarchy.levels.items():
        sources, shares = (x.reshape(-1, size, 2)[level.measure.pool_of_group] for x in edit[:2])

        def edited(x: Array, sources: Array = sources, shares: Array = shares) -> Array:
            picked = jnp.take_along_axis(x.reshape(-1, size, 1), sources % size, 1)
            return (picked * shares).sum(-1).reshape(x.shape)

        counts = edited(summaries[name].counts)
        if edit.group_shares is not None:
            counts *= edit.group_shares[hierarchy.root_groups()[name]].reshape(counts.shape)
        if name in hierarchy.transitions:  # these also have a row for each atom
            counts = edited(counts.mT).mT
        summaries[name] = Summary(counts, None)
    if fitted.clusters.conjugate:
        options = jax.tree.map(
            lambda *x: jnp.concatenate([*x, jnp.zeros_like(x[0][:1])]), statistics, halves
        )
        statistics = root.flat_family.merge(*(take_rows(options, s) for s in edit.statistics.T))
    summaries[root.name] = summaries[root.name]._replace(statistics=statistics)
    return summaries


def copy_atom(fitted: Fitted, edit: Edit, atom: Scalar, shares: Annotated[Array, "2"]) -> Summaries:
    """Apply a birth whose two halves are these shares of one atom's statistics."""
    measure, halves = fitted.clusters.measure, None
    if fitted.clusters.conjugate:
        statistics = fitted.summaries[measure.name].statistics
        pair, both = take_rows((measure.flat_family, statistics), jnp.full(2, atom))
        halves = jax.vmap(lambda family, s, share: family.rescale(s, share))(pair, both, shares)
    return apply_edit(fitted, edit, halves)
