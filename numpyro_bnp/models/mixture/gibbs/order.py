"""A Metropolis-Hastings move over the order of the sticks, with the weights integrated out.

Stick breaking favours large clusters early, so the numbering of the clusters is part of the state,
and draws of single labels change it slowly.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.types import AtomCounts, Key, Order, Scalar

# This share of proposals swaps two atoms, and the rest draw a whole new order. Any share is exact.
# It is small because swaps are needed only where the proposal of a whole order fits badly.
_SWAP_PROBABILITY = 0.1


def draw_orders(key: Key, clusters: Clusters, counts: AtomCounts) -> Order:
    """Draw an order for each pool from the process's own proposal, given its clusters' sizes."""
    sizes = clusters.measure.by_pool(counts)
    draw = jax.vmap(lambda process, *args: process.draw_order(*args))
    return draw(clusters.pool_processes, split_key(key, len(sizes)), sizes)


def log_ratios(clusters: Clusters, old: AtomCounts, new: AtomCounts) -> tuple[Array, Array]:
    """By pool, new less old: the log prior of the counts, and the log proposal of their order."""

    def scores(counts: Array) -> Array:
        score = jax.vmap(lambda process, sizes: process.log_prob_order(sizes))
        proposal = score(clusters.pool_processes, clusters.measure.by_pool(counts))
        return jnp.stack([clusters.log_prob_counts(counts), proposal])

    before, after = jax.vmap(scores)(jnp.stack([old, new]))
    prior, proposal = after - before
    return prior, proposal


def fresh_order(
    key: Key, clusters: Clusters, old: Partition, new: Partition, pool: Scalar
) -> tuple[Order, Scalar]:
    """Propose an order for the clusters of one pool, which a move has changed from ``old``.

    :return: the order of every pool, and the part of the move's log acceptance ratio that comes
        from this proposal and from the prior of the root's counts.
    """
    measure, counts = clusters.measure, clusters.root_counts(new)
    stay = (jnp.arange(measure.num_pools) != pool)[:, None]
    order = jnp.where(stay, jnp.arange(measure.truncation), draw_orders(key, clusters, counts))
    moved = clusters.permute_counts(counts, order)
    prior, proposal = log_ratios(clusters, clusters.root_counts(old), moved)
    return order, (prior - proposal)[pool]


def _swapped(size: int, i: Array, j: Array | int) -> Order:
    places = jnp.arange(size)
    return jnp.where(places == i, j, jnp.where(places == j, i, places))


def swap_last(key: Key, clusters: Clusters, counts: AtomCounts) -> Order:
    """The order after a Metropolis test, in each pool, of swapping the last atom with any other."""
    size = clusters.measure.truncation
    other, accept = open_uniform(key, (2, clusters.measure.num_pools, 1))
    order = _swapped(size, (other * (size - 1)).astype(int), size - 1)
    both = jnp.stack([counts, clusters.permute_counts(counts, order)])
    before, after = jax.vmap(clusters.log_prob_counts)(both)
    return jnp.where(jnp.log(accept) < (after - before)[:, None], order, jnp.arange(size))


def reorder(key: Key, clusters: Clusters, counts: AtomCounts) -> tuple[Order, Array]:
    """A new order for every pool, and whether each was accepted.

    Most proposals are the process's own, for the whole order. The rest swap two atoms. Half of the
    swaps involve the last atom, which takes the truncated mass and so differs from all the others.
    """
    size, (order_key, key) = clusters.measure.truncation, split_key(key)
    kind, first, second, last, accept = open_uniform(key, (5, clusters.measure.num_pools, 1))
    i = (first * size).astype(int)
    j = jnp.where(last < 0.5, size - 1, (second * size).astype(int))
    places, swap = jnp.arange(size), kind < _SWAP_PROBABILITY
    order = jnp.where(swap, _swapped(size, i, j), draw_orders(order_key, clusters, counts))
    new = clusters.permute_counts(counts, order)

    def test() -> Array:
        prior, proposal = log_ratios(clusters, counts, new)
        return jnp.log(accept[:, 0]) < prior - jnp.where(swap[:, 0], 0.0, proposal)

    measure = clusters.measure
    if clusters.process.exact_order and measure.num_groups == measure.num_pools:
        # The proposal is the exact conditional, unless it is a swap or the last atom has rows.
        needs_test = swap.any() | (counts[..., -1] + new[..., -1] > 0).any()
        accepted = lax.cond(needs_test, test, lambda: jnp.ones(len(order), bool))
    else:
        accepted = test()
    return jnp.where(accepted[:, None], order, places), accepted


class Reorder(Move):
    """A Metropolis-Hastings move that renumbers the clusters of each pool.

    Renumbering leaves the likelihood as it is, so the acceptance ratio holds only the prior of the
    counts and the density of the proposal. Swaps of labels are due to
    :cite:t:`papaspiliopoulos2008`. Proposing a whole order at once is this package's own extension
    of them.

    :param carried: latent sites with an entry for each atom, which then move with the atoms.
        Only the term may read them, and another move must claim them. By default there are none.
    """

    name = "reordering"
    counter_suffixes = ("order",)
    carried: Sequence[str] = ()  # for a subclass whose constructor does not call this one

    def __init__(self, carried: Sequence[str] = ()) -> None:
        self.carried = carried

    def obstacle(self, structure: Structure, root: str) -> str:
        if self.carried:
            return structure.carrying_obstacle(root)
        return super().obstacle(structure, root)

    def propose(self, key: Key, clusters: Clusters, counts: AtomCounts) -> tuple[Order, Array]:
        return reorder(key, clusters, counts)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        if clusters.measure.truncation == 1:
            return partition, {}
        order, accepted = self.propose(keys(), clusters, clusters.root_counts(partition))
        if any(term.keeps_numbers for term in clusters.terms.values()):
            accepted &= clock.in_warm_up
            order = jnp.where(accepted[:, None], order, jnp.arange(order.shape[1]))
        tally: Tally = {f"{clusters.measure.name}_order": (len(accepted), accepted.sum())}
        sites = partition.sites | {name: partition.sites[name][order[0]] for name in self.carried}
        return clusters.renumber(partition._replace(sites=sites), order), tally
