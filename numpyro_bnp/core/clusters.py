"""What an engine gives a move: one hierarchy with its terms, and their present partition."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.augmented import Augmented
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.core.reseat import reseat
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.types import Arrays, AtomCounts, Key, Order, PyTree, Scalar


class Partition(NamedTuple):
    """All that a move may change in one hierarchy. Its parts must agree with one another.

    :param labels: by site, the labels and whatever else its term drew.
    :param own: by measure, the counts of the rows that draw from it, shaped as its weights.
    :param tables: by child measure that is integrated out, its tables on each atom.
    :param statistics: the family's statistics, with a leading axis of slots, if the atoms are
        integrated out.
    :param auxiliary: the auxiliary variables of an :class:`Augmented` process, or ``None``.
    :param sites: by name, the latent sites that a move may change: those of atoms that are not
        integrated out, and any that a move has claimed.
    """

    labels: dict[str, PyTree]
    own: Arrays
    tables: Arrays
    statistics: PyTree
    auxiliary: PyTree = None
    sites: Arrays = {}


class AtomSpace(NamedTuple):
    """Atoms that are not integrated out, as vectors of unconstrained numbers."""

    #: Takes the atoms' latent sites, and gives a vector for each atom.
    encode: Callable[[Arrays], Array]
    #: Takes one vector. It gives the atom, the vector's log prior, and its entry in each site.
    decode: Callable[[Array], tuple[PyTree, Scalar, Arrays]]


@dataclass(frozen=True)
class Clusters:
    """A hierarchy, which may be a lone measure, and the terms that draw from it.

    Their weights and atoms are those at the start of the present stage of the sweep. For the
    atoms of a partition that an earlier move has changed, call ``given(partition.sites)``.

    :param hierarchy: the root measure and its descendants.
    :param terms: the terms that draw from them, by site name.
    :param conjugate: whether the atoms are integrated out.
    :param atom_sites: the names of the atoms' latent sites.
    :param others: by root, the other hierarchies that these terms draw from.
    :param given: a function that takes new values of latent sites, and returns these clusters at
        those values, and the log prior of each site.
    :param draw_atoms: a function of a key that draws the atoms' latent sites from their prior.
    :param atom_space: a function that gives the unconstrained coordinates of the atoms, if they
        have one pool and are not integrated out.
    :param base: the base of the root's process, as the model gave it.
    """

    hierarchy: Hierarchy
    terms: Mapping[str, Term]
    conjugate: bool
    atom_sites: tuple[str, ...] = ()
    others: Mapping[str, Hierarchy] = field(default_factory=dict)
    given: Callable[[Arrays], tuple[Self, Arrays]] = field(default=None, repr=False)  # type: ignore[assignment]
    draw_atoms: Callable[[Key], Arrays] = field(default=None, repr=False)  # type: ignore[assignment]

    atom_space: Callable[[], AtomSpace] = field(default=None, repr=False)  # type: ignore[assignment]
    base: Any = field(default=None, repr=False)

    @property
    def measure(self) -> Measure:
        """The root measure of the hierarchy."""
        return self.hierarchy.levels[self.hierarchy.root].measure

    @property
    def process(self) -> Process:
        return self.hierarchy.root_process

    def report(self, labels: Mapping[str, PyTree]) -> Arrays:
        """The labels that users see, by site name and suffix."""
        reports = {site: term.report(labels[site]) for site, term in self.terms.items()}
        return {site + end: x for site, report in reports.items() for end, x in report.items()}

    def own_counts(self, labels: Mapping[str, PyTree]) -> Arrays:
        """By level, the counts of the rows that draw directly from it, on all the devices."""
        own = {name: jnp.zeros(x.shape) for name, x in self.hierarchy.log_weights.items()}
        for site, term in self.terms.items():
            counts = term.counts(labels[site], self.hierarchy)
            own |= {name: own[name] + x for name, x in counts.items() if name in own}
        return self.hierarchy.sum_over_devices(own)

    def statistics(self, labels: Mapping[str, PyTree]) -> PyTree:
        """The family's statistics for each slot, over all terms and devices, if it is conjugate."""
        if not (self.conjugate and self.terms):
            return None
        parts = [term.statistics(labels[site]) for site, term in self.terms.items()]
        family = self.measure.flat_family
        return family.merge_devices(reduce(family.merge, parts))

    def root_counts(self, partition: Partition) -> AtomCounts:
        """The root's own rows together with its children's tables."""
        return self.hierarchy.counts(partition.own, partition.tables)[self.hierarchy.root]

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        """By pool, the log probability of the root's counts with its weights integrated out."""
        return self.measure.by_pool(self.process.log_prob_counts(counts))

    def relabel(
        self, key: Key, old: Partition, labels: dict[str, PyTree]
    ) -> tuple[Partition, Scalar]:
        """The partition with other labels: recounted, and with its tables drawn afresh.

        The root's process must not be ``Augmented``.

        :return: the new partition, and the weights' part of the log acceptance ratio. For a lone
            measure that part is the change in the log prior of the labels.
        """
        own = self.own_counts(labels)
        tables, log_ratio = reseat(key, self.hierarchy, old.own, old.tables, own)
        new = old._replace(
            labels=labels, own=own, tables=tables, statistics=self.statistics(labels)
        )
        priors = [self.log_prob_counts(self.root_counts(partition)) for partition in (new, old)]
        return new, log_ratio + (priors[0] - priors[1]).sum()

    def renumber(self, partition: Partition, order: Order) -> Partition:
        """The same clusters, with their atoms in another order."""
        auxiliary, sites = partition.auxiliary, partition.sites
        if isinstance(self.process, Augmented):
            auxiliary = self.process.renumber_auxiliary(auxiliary, order)
        atoms = {s: self._permute_site(x, order) for s, x in sites.items() if s in self.atom_sites}
        labels = {s: term.renumber(partition.labels[s], order) for s, term in self.terms.items()}
        return Partition(
            labels,
            self.hierarchy.permute(partition.own, order),
            self.hierarchy.permute(partition.tables, order),
            self._permute_slots(partition.statistics, order),
            auxiliary,
            sites | atoms,
        )

    def _permute_slots(self, tree: PyTree, order: Order) -> PyTree:
        slots = order + self.measure.truncation * np.arange(len(order))[:, None]
        return take_rows(tree, slots.reshape(-1))

    def _permute_site(self, value: Array, order: Order) -> Array:
        return self._permute_slots(self.measure.flatten(value), order).reshape(value.shape)

    def permute_counts(self, counts: AtomCounts, order: Order) -> AtomCounts:
        """Reorder the root's counts."""
        root = self.hierarchy.root
        return self.hierarchy.permute({root: counts}, order)[root]

    @property
    def pool_processes(self) -> Process:
        """The process of the first group of each pool, which stands for the pool in proposals."""
        batch = self.measure.group_log_weights.shape[:-1]
        first = np.unique(self.measure.pool_of_group, return_index=True)[1]
        process = self.process.expand(batch)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch) :])[first], process)
