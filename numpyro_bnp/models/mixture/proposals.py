"""Proposals of births, merges, deletions and reorderings for a variational fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from numpyro_bnp.core.proposals import Proposal, Proposer, Workbench
from numpyro_bnp.core.shards import blocks_of
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.births import log_prior_of_split, score_merges_and_splits
from numpyro_bnp.models.mixture.edits import OCCUPIED, apply_edit, plan_edit
from numpyro_bnp.models.mixture.gradient_births import score_splits
from numpyro_bnp.models.mixture.rows import MixtureRows

# Clusters overlap if merging them would lose this much label entropy for each row of the smaller.
_OVERLAP = 0.02
# A thorough search tries this many single merges, and as many single deletions and births.
_SINGLE_TRIES = 3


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

    def __call__(
        self, bench: Workbench, rng: np.random.Generator, thorough: bool
    ) -> Iterator[Proposal]:
        """Propose all the merges and births that look good at once, and then a mere sorting.

        A ``thorough`` search goes on to single merges, deletions and births, which may pay off only
        after some passes.
        """
        by_pool, surveys = bench.sizes(), bench.surveys
        sizes, size = by_pool.ravel(), by_pool.shape[1]
        occupied = np.flatnonzero(sizes > OCCUPIED)
        if size == 1 or not len(occupied):
            return
        entropy = np.sum([blocks_of(surveys[s].entropy)[0] for s in self.node.terms], 0)
        entropy = entropy.reshape(-1, size, size)
        entropy = (entropy + entropy.transpose(0, 2, 1)).reshape(-1, size)
        # List every pair of clusters in a pool once. In the end, a and b are both slots.
        a, b = np.nonzero((sizes[:, None] > OCCUPIED) & np.repeat(by_pool > OCCUPIED, size, 0))
        a, b = a[a % size < b], b[a % size < b]
        lost, b = entropy[a, b], a // size * size + b
        overlap = lost / np.minimum(sizes[a], sizes[b])
        if self.node.conjugate:
            found, splits = score_merges_and_splits(bench, rng, by_pool, occupied, self.in_runs)
            gains = found[a, b % size] - lost - log_prior_of_split(sizes[a], sizes[b])
        else:  # with no marginal likelihood to judge by, a merge looks good if the overlap is large
            gains = overlap - 10 * _OVERLAP
            splits = score_splits(bench, rng, occupied, self.node.terms)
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
                proposal = edit.proposal(bench.call(apply_edit, edit, splits.halves))
                yield (
                    proposal
                    if self.node.conjugate
                    else proposal._replace(newborn=edit.newborn(splits.halves))
                )

        merges = [m for m in order if gains[m] > 0]
        if merges or births:
            yield from edited(merges, births)
        yield from edited()
        if not thorough:
            return
        for m in [m for m in order if gains[m] > 0 or overlap[m] > _OVERLAP][:_SINGLE_TRIES]:
            yield from edited(merges=[m])
        # A cluster is worth deleting if it is small, or shares many of its rows with others.
        shared = np.bincount(np.r_[a, b], np.r_[lost, lost], len(sizes))[occupied] / sizes[occupied]
        small = sizes[occupied] < 0.1 * sizes[occupied].mean()
        deletable = [k for k in np.argsort(-shared - small) if shared[k] > 5 * _OVERLAP or small[k]]
        for k in deletable[:_SINGLE_TRIES]:
            yield from edited(deleted=[occupied[k]])
        for t in ranked[:_SINGLE_TRIES] if self.node.conjugate else births[:_SINGLE_TRIES]:
            yield from edited(births=[t])
