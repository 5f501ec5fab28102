"""A move of whole owners between the inner measures of a nested mixture."""

from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs.order import reorder
from numpyro_bnp.models.mixture.gibbs.turns import redraw_in_turn, redraw_together
from numpyro_bnp.models.nested.rows import NestedRows, PerOwner
from numpyro_bnp.ops.draws import categorical, open_uniform
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.ops.special import log_split_ways
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, PerRow, PyTree

#: How many owners, picked at random, have their label redrawn in a sweep. They take turns, and each
#: turn scores every inner measure. It bears only on speed: the others still get the blocked draw.
OFFERS = 16


def _summarize_cells(
    term: NestedRows, labels: PerRow, cells: PerOwner, size: int
) -> tuple[Array, PyTree]:
    """Put each owner in one of ``size`` cells, and sum the counts and statistics of each cell.

    Both are shaped (cells, atoms, ...). Inner measures that share their atoms need no statistics.
    """
    inner = term.measure
    family = None if inner.parent else take_rows(inner.flat_family, 0)
    by_cell = Measure(inner.name, jnp.zeros((size, inner.truncation)), None, (size,), family)
    term = replace(term.given(cells), measure=by_cell)
    statistics = None if family is None else term.row_statistics(labels)
    shaped = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), statistics)
    return term.row_counts(labels), shaped


def regroup(
    key: Key,
    hierarchy: Hierarchy,
    term: NestedRows,
    labels: PerRow,
    owner_labels: PerOwner,
) -> PerOwner:
    """Draw the labels of some owners in turn, each given the other owners' and all the rows'."""
    inner, size, count = term.measure, term.outer.truncation, min(OFFERS, term.num_groups)
    pick_key, key = split_key(key)
    picked = lax.top_k(open_uniform(pick_key, (term.num_groups,)) * term.is_real, count)[1]
    # Each picked owner gets a cell to itself. The others are summed by their label.
    cells = owner_labels.at[picked].set(size + jnp.arange(count, dtype=owner_labels.dtype))
    summaries = _summarize_cells(term, labels, cells, size + count)
    process = hierarchy.levels[inner.name].process
    log_prob_counts, family = process.log_prob_counts, None
    if inner.parent:  # the inner measures share their atoms, so only their counts differ
        base = hierarchy.parent_log_weights(inner.name, hierarchy.log_weights)
        log_prob_counts = partial(log_prob_counts, base)
    else:
        family = take_rows(inner.flat_family, slice(inner.truncation))

    # A summary is a pair of counts and statistics.
    def join(a: tuple, b: tuple) -> tuple:
        return a[0] + b[0], None if family is None else family.merge(a[1], b[1])

    def score(clusters: tuple) -> Array:
        log_prob = log_prob_counts(clusters[0])
        if family is None:
            return log_prob
        return log_prob + jax.vmap(family.log_marginal)(clusters[1]).sum(1)

    def choose(_: Array | None, turn: Array, without: tuple, joined: tuple) -> Array:
        gains, others, own = score(joined) - score(without), without[0], summaries[0][size + turn]
        # The scores are probabilities of counts. This turns them into those of labels.
        gains += log_split_ways(others.sum(1), own.sum()) - log_split_ways(others, own).sum(1)
        return categorical(u[turn], (gains + term.outer.group_log_weights)[:, None])[0]

    u = open_uniform(key, (count, 1))
    sets = jax.vmap(join), summaries, owner_labels[picked]
    if policy.current().speculates:
        drawn = redraw_together(*sets, choose)
    else:
        drawn = redraw_in_turn(*sets, lambda *offer: (None, choose(*offer)), None)[1]
    return owner_labels.at[picked].set(drawn)


def regrouping_obstacle(structure: Structure, site: str) -> str:
    """The site must be alone in using its measures, and they must integrate out."""
    inner, root = structure.terms[site], structure.root_of(site)
    node, outer = structure.nodes[inner], structure.nodes[structure.other_measures[site][0]]
    if node.has_children or list(structure.terms.values()).count(inner) > 1:
        return f"something else draws from {inner}"
    if inner != root and not node.process.dirichlet_child:
        return f"the weights of {inner} are not Dirichlet"
    atoms = (node.atoms_obstacle or node.family_obstacle) if inner == root else ""
    return node.weights_obstacle or outer.weights_obstacle or atoms


class Regroup(Move):
    """Redraws the labels of some owners with the inner measures integrated out.

    A measure drawn from the prior almost never fits an owner with many rows, so the draw given the
    measures opens no new cluster of owners. Here an owner keeps its rows' labels, and is scored by
    their marginal likelihood. That is its exact conditional given the outer weights, so nothing is
    rejected. The outer atoms are then reordered as any others are.

    The move is this package's own. It is nearest to algorithm 3 of Neal (2000), with owners in
    place of rows, though that also integrates the weights out.
    """

    name, stage = "regrouping", Stage.GIVEN_WEIGHTS
    site: str

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        return regrouping_obstacle(structure, self.site)

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        (outer,) = structure.other_measures[self.site]
        return f"{outer}_group", f"{outer}_order"

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, old = cast(NestedRows, clusters.terms[self.site]), partition.labels[self.site]
        term, outer = replace(term, rows=term.completed(old).rows), term.outer.name
        owner_labels = regroup(keys(), clusters.hierarchy, term, old.labels, old.owners)
        offers, moved = jnp.minimum(OFFERS, term.is_real.sum()), owner_labels != old.owners
        tally: Tally = {f"{outer}_group": (offers, (moved & term.is_real).sum())}
        if term.outer.truncation > 1:
            measures = Clusters(clusters.others[outer], {}, conjugate=False)
            order, accepted = reorder(keys(), measures, term.group_counts(owner_labels))
            owner_labels = jnp.argsort(order[0]).astype(jnp.int32)[owner_labels]
            tally[f"{outer}_order"] = len(accepted), accepted.sum()
        labels = partition.labels | {self.site: old._replace(owners=owner_labels)}
        return partition._replace(labels=labels), tally
