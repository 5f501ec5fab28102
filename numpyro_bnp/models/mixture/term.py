"""A mixture bound to its observations, as the engines run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.proposals import Proposer
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.protocols.terms import Expectation, Expecting, Means, Start
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs.choice import choose_moves
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows
from numpyro_bnp.models.mixture.sampled import SampledRows
from numpyro_bnp.models.mixture.seeds import all_first_labels, seed_labels
from numpyro_bnp.models.mixture.variational.expectation import expect_rows
from numpyro_bnp.models.mixture.variational.proposals import ClusterEdits
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.padding import MOST_PADDED_ROWS, STEP_OF_ROWS, padded_size
from numpyro_bnp.types import Arrays, Options, Scalar

# A variational fit starts atoms that have no closed form by maximising the density of at most this
# many rows under their starting labels. That is dozens for each atom, and bears only on the start.
_SEEDED_ROWS = 4096
# Beyond this many features, conditioning on the rest of a row with gaps costs about this many
# times as much as scoring a whole row. Speed only.
_FEW_FEATURES, _COST_OF_GAPS = 4, 4


class ExpectingRows(SampledRows, Expecting[Assignment]):
    """What ``NaturalSVI`` also asks of a term that has a label for each row."""

    @property
    def num_units(self) -> int:
        return self.rows.size // self.rows_per_unit

    @property
    def row_cost(self) -> int:
        """Conditioning on the rest of a row takes a factorisation for each atom."""
        imputes = self.measure.family is not None and self.measure.family.imputes
        costly = imputes and self.rows.missing is not None and self.depth > _FEW_FEATURES
        return _COST_OF_GAPS if costly else 1

    def take_units(self, units: Array) -> Self:
        if self.rows_per_unit == 1 and not self.run_lengths:
            return self.take(units)
        rows = units[:, None] * self.rows_per_unit + np.arange(self.rows_per_unit)
        return replace(self.take(rows.reshape(-1)), shape=rows.shape)

    def holding(self, held: Arrays) -> Self:
        if "" not in held:
            return self
        known = held[""] if self.rows.known is None else jnp.maximum(self.rows.known, held[""])
        return replace(self, rows=self.rows._replace(known=known))

    def under(self, means: Means) -> Self:
        """The term with mean log weights in place of the drawn ones."""
        log_weights = means.log_weights[self.measure.name]
        return replace(self, measure=self.measure.replace(group_log_weights=log_weights))

    def expect(self, means: Means) -> Expectation:
        return expect_rows(self.under(means), means)

    def log_prob_seeded(self, held: Arrays) -> Scalar:
        count = min(self.rows.size, _SEEDED_ROWS)
        some = np.linspace(0, self.rows.size - 1, count).round().astype(int)
        return self.take(jnp.asarray(some)).log_prob_rows(held[""][some]).sum()

    @classmethod
    def start_fit(cls, keys: Keys, clusters: Clusters, scales: Mapping[str, ArrayLike]) -> Start:
        """Start with as many clusters as atoms. Merges and deletions remove those not needed.

        The seeds ignore the weights' features. Along any that do not matter they would be wasted,
        and leave one atom for several clusters.
        """
        terms = cast(Mapping[str, MixtureRows], clusters.terms)
        count = clusters.process.usable_atoms(clusters.measure.truncation)
        plain = {
            s: replace(x, rows=x.rows._replace(weight_features=None)) for s, x in terms.items()
        }
        labels = seed_labels(keys(), plain, count)
        return Start(all_first_labels(keys, terms, labels, lambda truncation: truncation), {})

    @classmethod
    def proposers(cls, site: str, structure: Structure) -> Sequence[Proposer]:
        return (ClusterEdits(structure, structure.root_of(site)),)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixtureTerm(ExpectingRows, RowTerm[Assignment]):
    """Given the weights and atoms, each row's label is independent of the others'."""

    def padded(self) -> Self | None:
        if (size := self.rows.size) > MOST_PADDED_ROWS:
            return None
        numbers = sum(x.size for x in jax.tree.leaves(self.rows._replace(active=None)))
        # Twice the step costs 2% of a sweep, if each row is one number under a conjugate kernel.
        is_cheap = self.conjugate and numbers == size > STEP_OF_ROWS
        step = 2 * STEP_OF_ROWS if is_cheap else STEP_OF_ROWS
        rows = self.rows.padded(size, padded_size(size, step))
        measure = self.measure.replace(index=None)  # the rows hold their groups
        return replace(self, measure=measure, rows=rows, shape=(rows.size,))

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        plain = structure.term_types[site] is MixtureTerm
        return choose_moves(structure, structure.root_of(site), options["split_merge"], plain)
