"""Proposals for the clusters of owners in a nested mixture: reordering and deletion."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.proposals import Fitted, Proposal, Proposer, Workbench, is_cluster
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summaries
from numpyro_bnp.models.mixture.variational.edits import plan_edit
from numpyro_bnp.models.nested.regroup import regrouping_obstacle
from numpyro_bnp.types import PerAtom


class GroupEdits(Proposer):
    """Proposes to sort the clusters of owners by size and, if thorough, to delete each in turn.

    An outer atom is an inner measure, so the whole summary of that measure follows it. The owners
    of a deleted one find another in the next pass. The engine keeps a proposal only if it raises
    the ELBO. This is the package's own, after the deletions of Hughes, Kim and Sudderth (2015).
    """

    name = "deletions of groups' clusters"
    site: str

    def __init__(self, site: str, structure: Structure) -> None:
        self.site, self.inner = site, structure.terms[site]
        (self.outer,) = structure.other_measures[site]

    def obstacle(self, structure: Structure, root: str) -> str:
        return regrouping_obstacle(structure, self.site)

    def _apply(self, fitted: Fitted, order: PerAtom, kept: PerAtom) -> Summaries:
        def edited(x: Array) -> Array:
            return jnp.where(kept[:, None], x.reshape(len(order), -1)[order], 0).reshape(x.shape)

        changed = {name: fitted.summaries[name] for name in (self.outer, self.inner)}
        return fitted.summaries | jax.tree.map(edited, changed)

    def __call__(
        self, bench: Workbench, rng: np.random.Generator, thorough: bool
    ) -> Iterator[Proposal]:
        sizes = np.asarray(bench.summaries[self.outer].counts)
        deletable = [[int(k)] for k in np.argsort(sizes) if is_cluster(sizes[k])]
        if not thorough or len(deletable) == 1:
            deletable = []
        for deleted in [[], *deletable]:
            edit = plan_edit(sizes[None], [], [], deleted)
            if edit is not None and (deleted or edit.changes_order):
                yield Proposal(bench.call(self._apply, edit.sources[:, 0], edit.shares[:, 0] > 0))
