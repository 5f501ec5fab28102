"""The term that engines run for genotypes: its expectations, its start and its moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.terms import Expectation, Known, Means, Start
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.families import Bernoulli
from numpyro_bnp.models.haplotypes import alleles as ops
from numpyro_bnp.models.haplotypes.rephase import Rephase
from numpyro_bnp.models.haplotypes.rows import GenotypeRows
from numpyro_bnp.models.mixture.gibbs.choice import choose_moves
from numpyro_bnp.models.mixture.variational.expectation import no_survey
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.padding import MOST_PADDED_ROWS, padded_groups
from numpyro_bnp.types import Arrays, LogWeights, Options, Scalar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GenotypeTerm(GenotypeRows):
    def padded(self) -> Self | None:
        if (size := self.rows.size) > MOST_PADDED_ROWS:
            return None
        people = padded_groups(size // 2)
        measure = self.measure.replace(index=None)  # the rows hold their groups
        rows = self.rows.padded(size, 2 * people)
        return replace(self, measure=measure, rows=rows, shape=(people, 2))

    def expect(self, means: Means) -> Expectation:
        """Expected counts are the ELBO's gradient in the log weights of labels and alleles."""
        mean, alleles = self.under(means), self._alleles
        law = cast(Bernoulli | None, means.law)
        if law is not None:
            a, b = law.concentration1, law.concentration0
            alleles = jnp.exp(digamma(a) - digamma(a + b)), jnp.exp(digamma(b) - digamma(a + b))
        frozen, fixed = lax.stop_gradient((mean, alleles))

        def bound(log_weights: LogWeights, alleles: ops.Alleles) -> Array:
            term = replace(frozen, measure=frozen.measure.replace(group_log_weights=log_weights))
            return term._log_prob(alleles).sum()

        counts, slopes = jax.grad(bound, (0, 1))(frozen.measure.group_log_weights, fixed)
        statistics = {"ones": slopes[0] * fixed[0], "zeros": slopes[1] * fixed[1]}
        return Expectation(
            mean._log_prob(alleles).sum(),
            Summary(counts, None),
            None if law is None else statistics,
            {},
            None if means.surveying is None else no_survey(self),
        )

    def log_prob_seeded(self, held: Arrays) -> Scalar:
        return self.log_prob_rows(held[""]).sum()

    @classmethod
    def start_chain(cls, keys: Keys, clusters: Clusters, known: Known) -> Start:
        """:class:`Rephase` makes its own start, so where it will run, any labels will do."""
        terms = clusters.terms
        if known.atoms or not clusters.conjugate or any(t.names_atoms for t in terms.values()):
            return super().start_chain(keys, clusters, known)
        size = clusters.process.usable_atoms(clusters.measure.truncation)
        rows = {site: jnp.arange(term.rows.size, dtype=jnp.int32) for site, term in terms.items()}
        return Start({site: numbers % size for site, numbers in rows.items()}, {})

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        others = choose_moves(structure, structure.root_of(site), options["split_merge"])
        return Rephase(site), *others
