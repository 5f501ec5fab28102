"""The split-merge move of conjugate mixtures, with the weights and the atoms integrated out.

A split gives each row a *side*, which is one of the two clusters. One pass over the rows either
proposes the sides, or scores those of the split that would undo a merge. ``allocation.py`` deals
the rows in turn, and ``blocks.py`` in blocks. ``sides.py`` lets them choose independently, or as a
Markov chain if they are in time, given the *launch*: two trial clusters that are fitted without
regard to the present labels.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.moves import Clock
from numpyro_bnp.core.reseat import reseat
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.bisection import merge_gains, split_gain
from numpyro_bnp.models.mixture.gibbs import attempts
from numpyro_bnp.models.mixture.gibbs.allocation import Dealer, divide_by_dealing
from numpyro_bnp.models.mixture.gibbs.attempts import Candidate, Pair, RowAttempts
from numpyro_bnp.models.mixture.gibbs.order import fresh_order
from numpyro_bnp.models.mixture.gibbs.sides import Present, divide_by_launch
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import select, take_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import log_split_ways
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, Key, Order, PerAtom, PyTree, Scalar

# This share of merges picks its partner uniformly. It is small because the gain in marginal
# likelihood is a good guide. Any positive share is exact.
_UNIFORM_PARTNER_SHARE = 0.1
# Attempts side by side each hold several copies of the partition. At most this many are made, whose
# partitions hold this many numbers in all, so that a chain needs a few hundred MB. Speed only.
_MOST_AT_ONCE, _MOST_NUMBERS_AT_ONCE = 12, 2**22

#: Completes a proposal, chiefly by choosing where its clusters stand in the order of the atoms.
#: It takes a key, the old and the proposed partition, the pool, and the labels of the two clusters.
#: It returns the partition to keep if the move is accepted, the order to put it in, and the part
#: of the log acceptance ratio that comes from the root's prior and from its own choices.
Arrange = Callable[[Key, Partition, Partition, Scalar, Array], tuple[Partition, Order, Scalar]]


def _arrange(
    clusters: Clusters,
    clock: Clock | None,
    key: Key,
    old: Partition,
    new: Partition,
    pool: Scalar,
    places: Array,
) -> tuple[Partition, Order, Scalar]:
    """The usual :data:`Arrange`, which proposes a new order for the whole pool.

    :param clock: if given, the atoms of the only pool keep their numbers after the warm-up. A split
        then fills the first empty atom, so a merge must leave the atom that it empties as the
        first.
    """
    reordered = fresh_order(key, clusters, old, new, pool)
    if clock is None:
        return new, *reordered
    counts = jnp.stack([clusters.root_counts(old), clusters.root_counts(new)])
    before, after = jax.vmap(clusters.log_prob_counts)(counts)[:, 0]
    numbers = jnp.arange(counts.shape[1])
    reversible = ((counts[0] > 0) | (numbers >= places[1])).all()
    in_place = numbers[None], jnp.where(reversible, after - before, -jnp.inf)
    return new, *select(clock.in_warm_up, reordered, in_place)


def _partner_probs(family: Family, statistics: PyTree, sizes: PerAtom, first: Scalar) -> PerAtom:
    """Each cluster's chance of merging into ``first``, by how well their union would fit."""
    fit = merge_gains(family, statistics, first) - log_split_ways(sizes, sizes[first])
    return attempts.favour_near(fit, sizes, first, _UNIFORM_PARTNER_SHARE)


def _put(statistics: PyTree, slots: Array, new: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x.at[slots].set(y), statistics, new)


def _new_counts(hierarchy: Hierarchy, own: Arrays, by_side: Arrays, pair: Pair) -> Arrays:
    """Each level's own counts after the split or the merge, given its rows on each side."""
    new = {}
    for name, apart in by_side.items():
        measure = hierarchy.levels[name].measure
        columns = jnp.where(pair.split, apart, apart.sum(1, keepdims=True) * np.array([1, 0]))
        old = own[name].reshape(-1, measure.truncation)
        in_pool = (measure.pool_of_group == pair.pool)[:, None]
        counts = jnp.where(in_pool, old.at[:, pair.labels].set(columns), old)
        new[name] = counts.reshape(own[name].shape)
    return new


def split_merge(
    key: Key,
    clusters: Clusters,
    partition: Partition,
    earliness: Scalar,
    arrange: Arrange | None = None,
    by_group: bool = False,
    dealer: Dealer | None = None,
) -> tuple[Partition, Scalar, Scalar]:
    """Try one split or merge. The results are those of :func:`attempts.attempt`.

    :param earliness: from 0 to 1, how much to favour merges, so that redundant clusters join
        quickly however large they are. Above 0 it breaks detailed balance, and is for early warm-up
        only.
    :param by_group: let some splits divide the rows by their group of the root.
    :param dealer: deals the rows, with no launch.
    """
    keys, hierarchy, size = Keys(key), clusters.hierarchy, clusters.measure.truncation
    terms = cast(Mapping[str, MixtureRows], clusters.terms)
    old_labels = {site: drawn.labels for site, drawn in partition.labels.items()}
    all_sizes = hierarchy.sizes(partition.own)
    arrange = arrange or partial(_arrange, clusters, None)

    def of_pool(pool: Scalar) -> tuple[Family, PyTree, PerAtom]:
        by_slot = clusters.measure.flat_family, partition.statistics
        family, statistics = take_rows(by_slot, pool * size + jnp.arange(size))
        return family, statistics, all_sizes[pool]

    def partners(pool: Scalar, first: Scalar) -> PerAtom:
        return _partner_probs(*of_pool(pool), first)

    def propose(pair: Pair) -> Candidate:
        (family, statistics, sizes), places = of_pool(pair.pool), pair.labels
        prior = take_rows(family, places)
        if dealer:
            apart = divide_by_dealing(keys(), dealer, clusters, terms, old_labels, prior, pair)
        else:
            eager = (earliness > 0) & pair.merge
            present = Present(eager, take_rows(statistics, places), sizes[places])
            apart = divide_by_launch(
                keys(), clusters, terms, old_labels, prior, pair, present, by_group
            )
        gain, union = split_gain(prior, apart.statistics)
        log_odds = gain - apart.log_prob - attempts.early_margin(earliness, apart.sizes.sum())
        pool_apart = _put(statistics, places, apart.statistics), sizes.at[places].set(apart.sizes)
        partner_prob = _partner_probs(family, *pool_apart, pair.first)[pair.second]

        def new_labels() -> dict[str, Assignment]:
            new = {}
            for site, labels in apart.labels.items():
                slots = terms[site].measure.slots(terms[site].rows.group, labels)
                merged = pair.merge & (slots == pair.pool * size + pair.second)
                new[site] = Assignment(jnp.where(merged, pair.first, labels))
            return new

        if hierarchy.transitions:  # a state's transitions change the counts of other atoms too
            own = clusters.own_counts(new_labels())
        else:
            own = _new_counts(hierarchy, partition.own, apart.counts, pair)
        if hierarchy.seated:
            tables, log_seating = reseat(
                keys(), hierarchy, partition.own, partition.tables, own, pair.pool, places
            )
        else:
            # The prior in ``arrange`` is that of the counts. This turns it into that of the labels.
            tables, log_seating = partition.tables, jnp.zeros(())
            log_odds += log_split_ways(*apart.counts[hierarchy.root].T).sum()
        proposed = partition._replace(own=own, tables=tables)
        proposed, order, log_prior = arrange(keys(), partition, proposed, pair.pool, places)

        def make() -> Partition:
            together = jax.tree.map(lambda x: x.at[1].set(0), union)
            changed = select(pair.split, apart.statistics, together)
            new = _put(partition.statistics, pair.pool * size + places, changed)
            return clusters.renumber(proposed._replace(labels=new_labels(), statistics=new), order)

        valid = (apart.sizes > 0).all()
        return Candidate(make, log_odds, log_seating + log_prior, valid, partner_prob)

    u = open_uniform(keys(), (attempts.NUM_UNIFORMS,))
    return attempts.attempt(u, partition, all_sizes, propose, partners=partners)


class ConjugateSplitMerge(RowAttempts):
    """Splits one cluster in two, or merges two, by a Metropolis-Hastings step.

    The move is exact except in the first half of the warm-up, when it favours merges.

    :param rate: the mean number of attempts in a sweep. ``None`` leaves it to the warm-up.
    :param dealer: a form of the sequential allocation of Dahl and Newcomb (2022). Without one, it
        adapts the scheme of Jain and Neal (2004), with a launch that is fitted to a sample.
    :param most: the rate that the warm-up chooses if enough attempts succeed.
    """

    def __init__(self, rate: float | None, dealer: Dealer | None = None, most: float = 1.0) -> None:
        super().__init__(rate)
        self.dealer, self.most = dealer, most

    def obstacle(self, structure: Structure, root: str) -> str:
        kinds = structure.types_of(root)
        if not all(issubclass(kind, MixtureRows) and kind.splittable for kind in kinds):
            return "some of its rows are not those of a mixture"
        return super().obstacle(structure, root)

    def most_at_once(self, clusters: Clusters, partition: Partition) -> int:
        """One attempt on rows in time, or on a huge partition, already fills an accelerator."""
        in_time = any(cast(MixtureRows, term).run_lengths for term in clusters.terms.values())
        if in_time or not policy.current().speculates:
            return 1
        numbers = sum(x.size for x in jax.tree.leaves(partition))
        return int(np.clip(_MOST_NUMBERS_AT_ONCE // numbers, 1, _MOST_AT_ONCE))

    def attempt(
        self, key: Key, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Scalar, Scalar]:
        keeps_numbers = any(term.keeps_numbers for term in clusters.terms.values())
        arrange = partial(_arrange, clusters, clock if keeps_numbers else None)
        return split_merge(key, clusters, partition, clock.earliness, arrange, dealer=self.dealer)
