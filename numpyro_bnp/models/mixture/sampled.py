"""The labels of a mixture's rows, as Gibbs draws and counts them.

It draws them all at once given the weights and atoms, as in the blocked sampler of Ishwaran and
James (2001). Where missing or censored values would break conjugacy, it draws them too, which is
the data augmentation of Tanner and Wong (1987).
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.terms import Items, Known, Report, Start, Term
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows, keep_held
from numpyro_bnp.models.mixture.seeds import all_first_labels, seed_labels
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.runtime import memory
from numpyro_bnp.types import Arrays, Key, Order, PerRow, PyTree, Shape

# About what the chains of a sampler need for each number in the data. It only decides whether
# weights so large that their copies would not fit in memory are refused.
_BYTES_FOR_A_NUMBER = 256


class SampledRows(MixtureRows, Term[Assignment]):
    """What ``AutoGibbs`` asks of any term that has a label for each row, but for its moves."""

    shardable: ClassVar[bool] = True

    @property
    def names_atoms(self) -> bool:
        # A mixture over one row of a transition matrix refers to that row's state by number.
        return self.rows.known is not None or self.measure.initial is not None

    @property
    def label_shapes(self) -> dict[str, Shape]:
        return {"": self.shape}

    @property
    def num_labels(self) -> int:
        weight = self.rows.weight
        if weight is None or checks.is_traced(weight):
            return super().num_labels
        return int(weight.sum())

    def with_copies(self, name: str) -> Self:
        if (weight := self.rows.weight) is None:
            return self
        cure = "Round them, or use NaturalSVI or NUTS, which take any weights."
        if checks.is_traced(weight):
            raise ValueError(
                f"The weights of {name} are traced or sharded, but Gibbs gives each copy of a row "
                "a label, and must count them. Pass them as plain data, or use NaturalSVI or NUTS."
            )
        checks.whole(
            f"For Gibbs, which gives each copy a label, a weight of {name}", weight, cure=cure
        )
        what = f"Giving a label to each of the {weight.sum():,.0f} copies in {name}"
        memory.require(what, _BYTES_FOR_A_NUMBER * self.depth * weight.sum(), "Use NaturalSVI.")
        numbers = np.repeat(np.arange(len(weight)), weight.astype(int))
        rows = take_rows(self.rows._replace(weight=None), numbers)
        return replace(self, rows=rows, shape=numbers.shape)

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> Assignment:
        labels = keep_held(held.get(""), self.draw_labels(devices.own(keys())))
        return self.redraw_imputed(keys, Assignment(labels), collapsed)

    def redraw_rows(self, keys: Keys, labels: Assignment) -> Assignment:
        """Draw the rows' labels again, and keep those of any owners of rows."""
        return self.draw(keys, {}, True)

    def redraw_imputed(self, keys: Keys, labels: Assignment, collapsed: bool) -> Assignment:
        imputed = self.impute(devices.own(keys()), labels.labels) if collapsed else None
        return labels._replace(imputed=imputed)

    def counts(self, labels: Assignment, hierarchy: Hierarchy) -> Arrays:
        return {self.measure.name: self.row_counts(labels.labels)}

    def statistics(self, labels: Assignment) -> PyTree:
        return self.completed(labels).row_statistics(labels.labels)

    def log_prob_given(self, labels: Assignment, collapsed: bool) -> Array:
        given = jnp.zeros(()) if collapsed else self.completed(labels).log_prob_rows(labels.labels)
        if self.rows.weight_features is None:
            return given
        return given + self._reweighting(labels.labels)

    def _reweighting(self, labels: Array) -> Array:
        """The log of each label's weight at its row's features, over the measure's own weight."""

        def step(pair: tuple[Array, Array]) -> Array:
            ratios = self.measure.log_weights_at(pair[0]) - self.measure.group_log_weights
            return jnp.take_along_axis(ratios, pair[1][:, None], 1)[:, 0]

        log_ratios = map_rows(step, (self.rows.weight_features, labels), self.width)
        return jnp.where(self.labelled, log_ratios, 0.0)

    def renumber(self, labels: Assignment, order: Order) -> Assignment:
        return labels._replace(labels=self.completed(labels).renumber_rows(labels.labels, order))

    def report(self, labels: Assignment) -> Arrays:
        return {"": labels.labels.reshape(self.shape)}

    def from_report(self, reported: Arrays) -> Assignment:
        return Assignment(reported[""].ravel())

    def other_inputs(self) -> PyTree:
        blind, first = replace(self, measure=self.measure.blank()), jnp.zeros(self.rows.size, int)
        return (
            None if self.kernel is None else blind.log_prob_rows(first),
            None if self.rows.weight_features is None else blind._reweighting(first),
        )

    @classmethod
    def start_chain(cls, keys: Keys, clusters: Clusters, known: Known) -> Start:
        """Start from k-means++ clusters, by default half as many as there are atoms.

        If the user gave the atoms, the labels are drawn from them instead.
        """
        terms, key = cast(Mapping[str, MixtureRows], clusters.terms), keys()

        def count(truncation: int) -> int:
            return known.num_clusters or max(truncation // 2, 1)

        if known.atoms:
            draw_keys, labels = Keys(key), {}
            log_weights = clusters.hierarchy.inherited_log_weights(known.weights)
            for site, term in terms.items():
                measure = term.measure.replace(group_log_weights=log_weights[term.measure.name])
                labels[site] = replace(term, measure=measure).draw_labels(devices.own(draw_keys()))
        else:
            size = clusters.measure.truncation
            labels = seed_labels(key, terms, min(count(size), clusters.process.usable_atoms(size)))
        return Start(all_first_labels(keys, terms, labels, count), {})

    # What the answers after a fit ask.

    def draw_by_weight(self, key: Key) -> PerRow:
        weights = jnp.exp(self.measure.group_log_weights).reshape(-1, self.measure.truncation)
        order = jnp.argsort(-weights.sum(0)).astype(jnp.int32)
        return order[self.draw_labels(key, order)]

    def draw_report(self, key: Key, hierarchy: Hierarchy) -> Report:
        labels = self.draw_by_weight(key)
        return Report({"": self.shaped(labels)}, {self.measure.name: self.sizes(labels)})

    @property
    def clustered_suffixes(self) -> Collection[str]:
        return list(self.reported)

    def cluster_items(self, labels: Arrays, suffix: str, hierarchy: Hierarchy) -> Items:
        root = hierarchy.levels[hierarchy.root].measure
        weights = root.pool_weights.ravel()
        if self.rows.weight_features is not None:  # average the weights over the rows
            counted = self.rows.weighted(self.labelled.astype(float))
            weights = matmul(counted, jnp.exp(self.predictive_log_weights(True))) / counted.sum()
        slots = self.shaped(self.measure.slots(self.rows.group, labels[""].ravel()))
        return Items(root.name, slots, weights, self.described_atoms(), self._memberships)

    def _memberships(self, shares: Array) -> Array:
        """Each row's probability of each cluster. Independent rows are taken a chunk at a time."""

        def of_rows(term: SampledRows) -> Array:
            by_atom = term.marginals().reshape(term.rows.size, -1)
            return matmul(term.spread(term.rows, by_atom.T).T, shares)

        def of_chunk(chunk: Rows) -> Array:
            return of_rows(replace(self, rows=chunk, shape=(chunk.size,)))

        found = of_rows(self) if self.run_lengths else map_rows(of_chunk, self.rows, self.width)
        return found.reshape(*self.shape, -1)
