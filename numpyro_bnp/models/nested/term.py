"""A nested mixture bound to its observations.

Each owner draws its label with its rows' labels summed out, and then the rows draw theirs. This is
the truncated sampler of Rodriguez, Dunson and Gelfand (2008).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.proposals import Proposer
from numpyro_bnp.core.protocols.terms import Expectation, Items, Means, Report
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary, no_statistics
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows, keep_held
from numpyro_bnp.models.mixture.seeds import seed_labels
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.models.mixture.variational.expectation import Survey, expect_rows, no_survey
from numpyro_bnp.models.nested.proposals import GroupEdits
from numpyro_bnp.models.nested.regroup import Regroup
from numpyro_bnp.models.nested.rows import NestedRows, PerOwner
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.padding import padded_groups
from numpyro_bnp.types import Arrays, Key, Options, PerRow, Scalar, Shape

# A smaller probability of a label is set to zero. It changes no sum, and its products with the data
# could be subnormal numbers, which are slow.
_NEGLIGIBLE_WEIGHT = 1e-20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NestedTerm(NestedRows, MixtureTerm):
    """A nested mixture has a label for each owner, as well as for each row."""

    reported: ClassVar[Mapping[str, str]] = {"": "labels", "_groups": "groups"}
    shardable: ClassVar[bool] = False
    batchable: ClassVar[bool] = False
    pointwise_axis: ClassVar[str] = "group"

    @property
    def rows_per_unit(self) -> int:
        return self.rows.size

    def take_units(self, units: Array) -> Self:
        return self

    def padded(self) -> Self | None:
        """The added owners have no rows, and their labels are not counted."""
        if (longer := super().padded()) is None or self.owner.max() >= self.num_groups:
            return None
        real = np.arange(padded_groups(self.num_groups)) < self.num_groups
        return replace(longer, num_groups=len(real), real_groups=cast(Array, real))

    def _expect(self, law: Family | None) -> tuple[Array, Summary, Arrays]:
        """The rows' part of the ELBO, the inner measures' summary and the outer measure's counts.

        In the variational law, each row's label depends on its owner's.
        """
        logits, frozen = self.group_logits(law), lax.stop_gradient(self)
        shares = jax.nn.softmax(lax.stop_gradient(logits)) * self.is_real[:, None]
        measure = frozen.measure
        family = None if law is None else measure.flat_family

        def step(total: Summary, chunk: Rows, fresh: Array) -> Summary:
            weights = jnp.nan_to_num(jax.nn.softmax(frozen._joint(chunk, law), 1))
            weights *= shares[chunk.owner].T[:, None] * (fresh & frozen.active(chunk))
            weights = jnp.where(weights < _NEGLIGIBLE_WEIGHT, 0.0, weights)
            counts = total.counts + weights.sum(-1)
            if family is None or law is None:
                return Summary(counts, None)
            by_slot = measure.by_pool(weights).reshape(-1, chunk.size)
            statistics = family.expected_statistics(law, chunk, by_slot)
            return Summary(counts, family.merge(total.statistics, statistics))

        blank = None if family is None else no_statistics(family, self.rows)
        start = Summary(jnp.zeros(measure.group_log_weights.shape), blank)
        summary = fold_rows(step, start, frozen.rows, self._joint_width)
        elbo = jnp.where(self.is_real, logsumexp(logits, 1), 0.0).sum()
        return elbo, summary, {self.outer.name: shares.sum(0)}

    def expect(self, means: Means) -> Expectation:
        log_weights = means.log_weights.get(self.outer.name, self.outer.group_log_weights)
        term = replace(self.under(means), outer=self.outer.replace(group_log_weights=log_weights))
        (elbo, summary, outer), frozen = term._expect(means.law), lax.stop_gradient(term)

        def survey() -> Survey:
            """Proposals see the rows as a plain mixture, with each owner at its likeliest label."""
            return expect_rows(frozen.given(frozen.group_logits(means.law).argmax(1)), means).survey

        found = None
        if means.surveying is not None:
            found = lax.cond(means.surveying, survey, lambda: no_survey(term))
        return Expectation(elbo, Summary(summary.counts, None), summary.statistics, outer, found)

    def holding(self, held: Arrays) -> Self:
        return replace(super().holding(held), known_groups=held.get("_groups"))

    def log_prob_seeded(self, held: Arrays) -> Scalar:
        return self.given(held["_groups"]).log_prob_rows(held[""]).sum()

    def seeded(self, keys: Keys, labels: PerRow, count: Callable[[int], int]) -> Arrays:
        """Start the owners by k-means++ on the distribution of each one's rows over the clusters.

        The clusters are ordered by the mean of the first feature, and the shares are cumulated,
        because cumulative shares vary less by chance than single ones.
        """
        size, rows, active = self.measure.truncation, self.rows, self.labelled.astype(float)
        counts = jnp.zeros((self.num_groups, size)).at[self.owner, labels].add(active)
        means = jax.ops.segment_sum(rows.features[:, 0] * active, labels, size) / counts.sum(0)
        shares = jnp.cumsum(counts[:, jnp.argsort(means)], 1) / counts.sum(1, keepdims=True)
        profiles = {"": MixtureTerm(self.outer, None, Rows(shares), (self.num_groups,))}
        owner_labels = seed_labels(keys(), profiles, count(self.outer.truncation))[""]
        return {"": labels, "_groups": owner_labels}

    @property
    def label_shapes(self) -> dict[str, Shape]:
        return {"": self.shape, "_groups": (self.num_groups,)}

    def _plain(self, owners: PerOwner | None) -> MixtureTerm:
        assert owners is not None
        return MixtureTerm(self.measure, self.kernel, self.given(owners).rows, self.shape)

    def completed(self, drawn: Assignment) -> MixtureRows:
        return self._plain(drawn.owners).completed(drawn)

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> Assignment:
        owners = keep_held(held.get("_groups"), self.draw_groups(keys()))
        plain = self._plain(owners)
        return plain.draw(keys, held, collapsed)._replace(owners=owners)

    def redraw_rows(self, keys: Keys, labels: Assignment) -> Assignment:
        return self._plain(labels.owners).draw(keys, {}, True)._replace(owners=labels.owners)

    def redraw_imputed(self, keys: Keys, labels: Assignment, collapsed: bool) -> Assignment:
        return self._plain(labels.owners).redraw_imputed(keys, labels, collapsed)

    def counts(self, labels: Assignment, hierarchy: Hierarchy) -> Arrays:
        assert labels.owners is not None
        outer = {self.outer.name: self.group_counts(labels.owners)}
        return self._plain(labels.owners).counts(labels, hierarchy) | outer

    def report(self, labels: Assignment) -> Arrays:
        assert labels.owners is not None
        return super().report(labels) | {"_groups": labels.owners}

    def from_report(self, reported: Arrays) -> Assignment:
        return Assignment(reported[""], owners=reported["_groups"])

    def given_other_labels(self, key: Key) -> MixtureTerm:
        return self._plain(self.draw_groups(key))

    def draw_report(self, key: Key, hierarchy: Hierarchy) -> Report:
        owners_key, rows_key = split_key(key)
        owners = self.draw_groups(owners_key)
        labels, sizes = self._plain(owners).draw_report(rows_key, hierarchy)
        outer_sizes = {self.outer.name: self.group_counts(owners)[None]}
        return Report(labels | {"_groups": owners}, sizes | outer_sizes)

    def cluster_items(self, labels: Arrays, suffix: str, hierarchy: Hierarchy) -> Items:
        """A cluster of owners has the mean atom of its inner measure."""
        owners, outer = labels["_groups"], self.outer
        if suffix == "":
            return self._plain(owners).cluster_items(labels, suffix, hierarchy)

        def memberships(shares: Array) -> Array:
            return matmul(jax.nn.softmax(self.group_logits()), shares)

        return Items(outer.name, owners, outer.weights, self.measure.integrate(), memberships)

    def log_prob_pointwise(self) -> PerOwner:
        return self.log_prob()

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        return Regroup(site), *super().moves(site, structure, options)

    @classmethod
    def proposers(cls, site: str, structure: Structure) -> Sequence[Proposer]:
        return *super().proposers(site, structure), GroupEdits(site, structure)
