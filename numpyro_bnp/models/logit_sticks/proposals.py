"""What a variational fit proposes for clusters whose weights vary with features."""

from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import random

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.proposals import Fitted, Proposal, SiteLaws, Workbench, is_cluster
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.logit_sticks.moves import sticks_obstacle
from numpyro_bnp.models.logit_sticks.refit import Cut, mean_field, refit
from numpyro_bnp.models.logit_sticks.regressions import Regressions
from numpyro_bnp.models.mixture.seeds import has_more_clumps
from numpyro_bnp.models.mixture.variational.births import Splits
from numpyro_bnp.models.mixture.variational.edits import Edit, copy_atom, plan_edit
from numpyro_bnp.models.mixture.variational.proposals import ClusterEdits
from numpyro_bnp.types import Arrays, Scalar

# These bear on the speed and the reach of a search.
# A thorough search cuts this many clusters by a plane, one at a time. The next search picks others.
_CUTS = 3
# New sticks for the same clusters must gain this many nats, or noise would often make them win.
_REFIT_COST = 1.0


def _has_more_clumps(fitted: Fitted, _: None) -> Scalar:
    """Its key is fixed, so that asking again does not add to the chance of a false alarm."""
    rows = [term.rows._replace(weight_features=None) for term in fitted.clusters.terms.values()]
    size = fitted.clusters.measure.truncation
    return jnp.stack([has_more_clumps(random.key(0), x, size) for x in rows]).any()


class StickEdits(ClusterEdits):
    """The proposals of any mixture, each with its clusters put in order and its sticks refitted.

    It also cuts clusters by a plane in the features, since one stick cannot give an atom two
    separate regions. That and the refitting are this package's own. The engine keeps a proposal
    only if it raises the ELBO.
    """

    def __init__(self, structure: Structure, root: str) -> None:
        super().__init__(structure, root)
        self.root, self.sticks = root, f"{root}_sticks"
        self.num_features = structure.latents.get(self.sticks, (0,))[-1]

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        pinned = "known labels refer to its atoms by number" if node.pinned else ""
        return sticks_obstacle(structure, root) or node.atoms_obstacle or pinned

    def first_laws(self, clusters: Clusters, labels: Arrays) -> SiteLaws:
        """Under the prior, atom ``k`` would have a weight of about ``2**-k``, and lose its rows."""
        regressions = Regressions.of(clusters)
        modes = regressions.approximate(jnp.concatenate([labels[site] for site in clusters.terms]))
        return {self.sticks: mean_field(regressions, modes)}

    def lacks_atoms(self, bench: Workbench) -> bool:
        """The default truncation is small, so a start may put several clusters on every atom.

        Those look like one smooth density, and merge into a few wide clusters that no split helps.
        """
        return bool(bench.call_on_rows(_has_more_clumps, None))

    def _refitted(
        self, bench: Workbench, edit: Edit, make: Callable[[Edit], Proposal], cut: Cut | None = None
    ) -> Proposal:
        """The proposal that ``make`` gives for the edit in its best order, with its sticks."""
        statistics = make(edit).summaries[self.root].statistics
        cut = cut or Cut(0, 0, np.zeros(self.num_features))
        order, law = bench.call_on_rows(refit, None, edit, statistics, cut)
        ordered = Edit(*(x[np.asarray(order)] for x in edit[:3]))
        return make(ordered)._replace(laws={self.sticks: law})

    def proposal(self, bench: Workbench, edit: Edit, splits: Splits) -> Proposal:
        return self._refitted(bench, edit, partial(super().proposal, bench, splits=splits))

    def __call__(
        self, bench: Workbench, rng: np.random.Generator, thorough: bool
    ) -> Iterator[Proposal]:
        """First refit the present clusters, so that no other edit wins by its sticks alone."""
        by_pool, halves = bench.sizes(), np.full(2, 0.5)
        occupied = np.flatnonzero(is_cluster(by_pool))

        def copying(atom: int, edit: Edit) -> Proposal:
            return edit.proposal(bench.call(copy_atom, edit, atom, halves))

        if len(occupied) and (same := plan_edit(by_pool, [], [], [])) is not None:
            yield self._refitted(bench, same, partial(copying, 0))._replace(cost=_REFIT_COST)
        yield from super().__call__(bench, rng, thorough)
        for atom in rng.permutation(occupied)[: _CUTS if thorough else 0].tolist():
            if (edit := plan_edit(by_pool, [], [(0, atom, halves)], [])) is not None:
                first, second = np.flatnonzero(edit.statistics[:, 0] >= by_pool.size).tolist()
                cut = Cut(first, second, rng.normal(size=self.num_features))
                yield self._refitted(bench, edit, partial(copying, atom), cut)
