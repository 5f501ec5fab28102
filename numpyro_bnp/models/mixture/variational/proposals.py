"""Proposals of births, merges, deletions and reorderings for a variational fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from numpyro_bnp.core.protocols.proposals import Proposal, Proposer, Workbench, is_cluster
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.data.shards import blocks_of
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.mixture.variational.births import (
    NO_SPLITS,
    Splits,
    log_prior_of_split,
    score_merges_and_splits,
)
from numpyro_bnp.models.mixture.variational.edits import Edit, apply_edit, plan_edit
from numpyro_bnp.models.mixture.variational.gradient_births import score_splits

# These rules of thumb only choose what to propose, and so bear on the speed and the reach of a
# search. They are losses of the labels' entropy, in nats for each row of the smaller cluster.

# A merge is worth a trial of its own from this overlap up.
_SLIGHT_OVERLAP = 0.02
# So is the deletion of a cluster that overlaps this much with all the others together.
_DELETABLE_OVERLAP = 0.1
# Without a marginal likelihood to judge by, a merge looks good from this overlap up.
_LARGE_OVERLAP = 0.2
# A cluster with less than this share of the mean size is worth deleting too.
_SMALL_SHARE = 0.1
# A thorough search tries this many single merges, and as many single deletions and births.
_SINGLE_TRIES = 3


def _pairs(by_pool: np.ndarray, entropy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of clusters that share a pool: their slots, and the entropy that a merge loses.

    :param entropy: as in a ``Survey``, which credits a pair's entropy partly to each member.
    """
    size, occupied = by_pool.shape[1], is_cluster(by_pool)
    entropy = entropy.reshape(-1, size, size)
    pool, a, b = np.nonzero(np.triu(occupied[:, :, None] & occupied[:, None, :], 1))
    return pool * size + a, pool * size + b, entropy[pool, a, b] + entropy[pool, b, a]


class ClusterEdits(Proposer):
    """Proposes to split, merge, delete and sort the clusters of a mixture.

    A proposal edits only the summaries, and the engine keeps it only if it raises the ELBO. So a
    poor one costs time but never accuracy. A birth splits a cluster in two.

    Births and merges of summaries are due to Hughes and Sudderth (2013), and deletions to Hughes,
    Kim and Sudderth (2015). The rules that pick the candidates are this package's own.
    """

    name = "births, merges, deletions, reordering"

    def __init__(self, structure: Structure, root: str) -> None:
        self.node = structure.nodes[root]
        kinds = {site: structure.term_types[site] for site in self.node.terms}
        self.has_kernels = all(issubclass(kind, RowTerm) for kind in kinds.values())
        self.in_runs = {
            site: bool(getattr(kind, "run_lengths", ())) for site, kind in kinds.items()
        }

    def obstacle(self, structure: Structure, root: str) -> str:
        if not all(issubclass(kind, MixtureRows) for kind in structure.types_of(root)):
            return "some of its rows are not those of a mixture"
        return super().obstacle(structure, root)

    def prior_gains(self, bench: Workbench) -> np.ndarray | None:
        """What the prior adds to each merge's gain besides the sizes, shaped (slots, slots)."""
        return None

    def first_proposals(self, bench: Workbench, by_pool: np.ndarray) -> Iterator[Proposal]:
        """Proposals that a subclass puts before all the others in a thorough search."""
        return iter(())

    def proposal(self, bench: Workbench, edit: Edit, splits: Splits) -> Proposal:
        """The trial state after an edit, whose births come from ``splits``."""
        proposal = edit.proposal(bench.call(apply_edit, edit, splits.halves))
        if self.node.conjugate or not self.has_kernels:
            return proposal
        return proposal._replace(newborn=edit.newborn(splits.halves))

    def __call__(
        self, bench: Workbench, rng: np.random.Generator, thorough: bool
    ) -> Iterator[Proposal]:
        """Propose all the merges and births that look good at once, and then a mere sorting.

        A ``thorough`` search goes on to single merges, deletions and births, which may pay off only
        after some passes.
        """
        by_pool = bench.sizes()
        sizes, size = by_pool.ravel(), by_pool.shape[1]
        occupied = np.flatnonzero(is_cluster(sizes))
        if size == 1 or not len(occupied):
            return
        entropy = np.sum([blocks_of(bench.surveys[s].entropy)[0] for s in self.node.terms], 0)
        a, b, lost = _pairs(by_pool, entropy)
        overlap = lost / np.minimum(sizes[a], sizes[b])
        if self.node.conjugate:
            found, splits = score_merges_and_splits(bench, rng, by_pool, occupied, self.in_runs)
            gains = found[a, b % size] - lost - log_prior_of_split(sizes[a], sizes[b])
        else:
            gains, splits = overlap - _LARGE_OVERLAP, NO_SPLITS
            if self.has_kernels:
                splits = score_splits(bench, rng, occupied, len(sizes), self.node.terms)
        ranked = splits.ranked()
        births = [t for t in ranked if splits.promise[t] > 0]
        if (prior_gains := self.prior_gains(bench)) is not None:
            gains = gains + prior_gains[a, b]
        if thorough:
            yield from self.first_proposals(bench, by_pool)
        order = np.argsort(-gains)

        def edited(
            merges: Sequence[int] = (), births: Sequence[int] = (), deleted: Sequence[int] = ()
        ) -> Iterator[Proposal]:
            pairs = [(a[m], b[m]) for m in merges]
            born = [(t, splits.parents[t], splits.shares(t)) for t in births]
            edit = plan_edit(by_pool, pairs, born, deleted)
            if edit is not None and (merges or births or deleted or edit.changes_order):
                yield self.proposal(bench, edit, splits)

        merges = [m for m in order if gains[m] > 0]
        if merges or births:
            yield from edited(merges, births)
        if self.node.collapsed:  # the best order of other weights need not be that of their sizes
            yield from edited()
        if not thorough:
            return
        for m in [m for m in order if gains[m] > 0 or overlap[m] > _SLIGHT_OVERLAP][:_SINGLE_TRIES]:
            yield from edited(merges=[m])
        # A cluster is worth deleting if it is small, or shares many of its rows with others. In
        # their ranking, being small counts as one more nat of overlap.
        shared = np.bincount(np.r_[a, b], np.r_[lost, lost], len(sizes))[occupied] / sizes[occupied]
        small = sizes[occupied] < _SMALL_SHARE * sizes[occupied].mean()
        deletable = small | (shared > _DELETABLE_OVERLAP)
        for k in [k for k in np.argsort(-shared - small) if deletable[k]][:_SINGLE_TRIES]:
            yield from edited(deleted=[occupied[k]])
        for t in ranked[:_SINGLE_TRIES] if self.node.conjugate else births[:_SINGLE_TRIES]:
            yield from edited(births=[t])
