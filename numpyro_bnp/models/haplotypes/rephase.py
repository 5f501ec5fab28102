"""The Gibbs move that redraws each person's haplotypes."""

from dataclasses import replace
from typing import cast

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.haplotypes.rows import GenotypeRows
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.ops.keys import Keys


class Rephase(Move):
    """Draws each person's pair of labels and alleles given everyone else's.

    There are so many possible haplotypes that an atom drawn from the prior almost never fits
    anyone. With the atoms integrated out, an empty atom can take whichever haplotype a person
    needs. Each draw is an exact conditional given the weights and a shortlist of atoms, so nothing
    is rejected, and its cost is linear in the truncation.

    On an accelerator the people go in a few rounds, as ``rounds`` describes, and not one by one.

    One person seldom pays for a new haplotype, even if many would share it. So the first half of
    the warm-up favours empty atoms, less and less, and is not exact.

    The move is this package's own. It is nearest to the sampler of Xing, Sharan and Jordan (2004),
    and its shortlist is an auxiliary variable like those of algorithm 8 of Neal (2000).
    """

    name, stage = "rephasing", Stage.GIVEN_WEIGHTS
    site: str
    redraws_labels = True
    counter_suffixes = ()

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        return structure.nodes[root].atoms_obstacle or structure.nodes[root].family_obstacle

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, old = cast(GenotypeRows, clusters.terms[self.site]), partition.labels[self.site]
        law = term.measure.flat_family
        if others := {site: t for site, t in clusters.terms.items() if site != self.site}:
            law = law.posterior(replace(clusters, terms=others).statistics(partition.labels))
        new = term.rephase(keys(), old.labels, old.imputed, law, clock.holding, clock.earliness)
        return partition._replace(labels=partition.labels | {self.site: Assignment(*new)}), {}
