"""Collapsed sweeps and sequential split-merge, for one mixture over a Gibbs-type urn.

``seating.py`` moves the partition under the urn. The clusters then get a fresh order, and a
Metropolis-Hastings test makes the whole exact for the truncated prior.
"""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs import attempts
from numpyro_bnp.models.mixture.gibbs.order import draw_orders, log_ratios, swap_last
from numpyro_bnp.models.mixture.gibbs.seating import Restaurant, Seating
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.sticks.urn import GibbsTypeUrn
from numpyro_bnp.ops.draws import open_uniform, round_at_random
from numpyro_bnp.ops.indexing import select, take_rows
from numpyro_bnp.ops.keys import Keys, fold_in, split_key
from numpyro_bnp.ops.special import gammaln, log_rising
from numpyro_bnp.types import AtomCounts, Key, Order, Scalar

# These set how much work a sweep does, and none bears on exactness.
# A sweep has this many passes over the rows, with a round of attempts between each and the next.
_PASSES = 3
# At full effort the passes visit this many rows between them, or all the rows if those are more.
# On fewer rows, the rest of the sweep would cost more than the visits.
_VISITS = 1600
# At full effort a sweep makes this many attempts. Each deals the rows of up to two clusters, so
# they are cut in proportion once a pass no longer visits every row, but to no fewer than the
# second.
_MOST_ATTEMPTS, _FEWEST_ATTEMPTS = 8, 1.0
# The shares of visits that move a row, and of attempts that succeed, which deserve full effort. The
# second is the smaller because one success moves many rows.
_ENOUGH_MOVED, _ENOUGH_ACCEPTED = 0.02, 0.002


def _order(
    key: Key, clusters: Clusters, restaurant: Restaurant, old: AtomCounts, new: AtomCounts
) -> tuple[Order, Scalar]:
    """An order for the clusters of sizes ``new``, and whether to accept them in place of ``old``.

    While the last atom is empty, the truncated prior of the labels is the urn's probability of the
    partition times that of its order, so the ratio is 1.
    """
    order_key, key = split_key(key)
    order = draw_orders(order_key, clusters, new)
    new = clusters.permute_counts(new, order)

    def test() -> Scalar:
        prior, proposal = log_ratios(clusters, old, new)
        both, numbers = jnp.stack([old, new]), np.arange(len(old))
        opened = (numbers > 0) & (numbers < (both > 0).sum(1, keepdims=True))
        urn = jnp.where(opened, restaurant.log_openings[:-1], 0.0).sum(1)
        joined = log_rising(1 - restaurant.discount, jnp.maximum(both - 1, 0))
        urn += (joined - gammaln(both + 1)).sum(1)  # the prior above is that of the counts
        return jnp.log(open_uniform(key)) < (prior - proposal)[0] - (urn[1] - urn[0])

    return order, lax.cond(old[-1] + new[-1] > 0, test, lambda: jnp.array(True))


def _set_up(
    clusters: Clusters, partition: Partition, term: MixtureRows
) -> tuple[Restaurant, Seating]:
    """The prior and the partition, in the forms that ``seating.py`` works on."""
    (drawn,), sizes = partition.labels.values(), partition.own[clusters.measure.name]
    family, process = clusters.measure.flat_family, cast(GibbsTypeUrn, clusters.process)
    posteriors = family.posterior(partition.statistics)
    predictors = jax.vmap(type(family).predictor, out_axes=-1)(posteriors)
    prior, rows = take_rows(family, 0).predictor(), jax.tree.map(jnp.asarray, term.rows)
    urn = process.urn_weights(sizes.sum(), clusters.measure.truncation)
    restaurant = Restaurant(rows, term.labelled, prior, *map(jnp.asarray, urn))
    return restaurant, Seating(drawn.labels, sizes, predictors)


class CollapsedSweeps(Move):
    """Redraws labels one at a time, and tries splits and merges, with all else integrated out.

    These are algorithm 3 of Neal (2000) and the sequentially allocated merge-split of Dahl and
    Newcomb (2022). A row is scored against its own cluster without itself, so the cluster's fit
    does not hold it in place, and a new cluster needs no lucky draw from the prior.

    :param rate: the mean number of split-merge attempts in a sweep. ``None`` leaves it to the
        warm-up.
    """

    counter_suffixes = "split", "merge", "row", "order"

    def __init__(self, rate: float | None) -> None:
        self.rate, self.name = rate, "reordering, collapsed sweeps"
        if rate != 0:
            self.name += ", split-merge"

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if obstacle := super().obstacle(structure, root) or node.family_obstacle:
            return obstacle
        if len(node.terms) > 1 or node.has_children or len(node.shape) > 1:
            return "it is not one measure with one site"
        if not (issubclass(node.process, GibbsTypeUrn) and node.process.exact_order):
            return "its process has no Gibbs-type urn"
        if not node.has_predictor:
            return "its family has no predictor"
        if structure.num_rows[node.terms[0]] < 2 or node.shape[-1] < 2:
            return "it needs two rows and two atoms"
        return structure.sequential_obstacle()

    def _effort(self, key: Key, root: str, size: Scalar, clock: Clock) -> tuple[Scalar, Scalar]:
        """How many rows each pass visits, and how many attempts each round makes."""
        most = jnp.minimum(size, jnp.maximum(_VISITS, size) // _PASSES)
        visits = jnp.ceil(most * clock.effort([f"{root}_row"], _ENOUGH_MOVED)).astype(jnp.int32)
        full = jnp.clip(_MOST_ATTEMPTS * _VISITS / _PASSES / size, _FEWEST_ATTEMPTS, _MOST_ATTEMPTS)
        tuned = full * clock.effort([f"{root}_split", f"{root}_merge"], _ENOUGH_ACCEPTED)
        rate = attempts.attempt_rate(self.rate, tuned, clock)
        return visits, round_at_random(key, rate / (_PASSES - 1))

    def _reseat(
        self, keys: Keys, root: str, restaurant: Restaurant, seating: Seating, clock: Clock
    ) -> tuple[Seating, Tally]:
        """Alternate passes and attempts. It begins and ends with a pass, and so is reversible."""
        (visits, count), key = self._effort(keys(), root, restaurant.active.sum(), clock), keys()
        counters, row_counter = (f"{root}_split", f"{root}_merge"), f"{root}_row"
        attempt = partial(restaurant.split_merge, earliness=clock.earliness)
        nothing: Tally = dict.fromkeys((*counters, row_counter), (jnp.int32(0), jnp.int32(0)))

        def attempts_then_pass(i: Scalar, carry: tuple[Seating, Tally]) -> tuple[Seating, Tally]:
            (seating, total), tally = carry, nothing
            visit_key, attempt_key = split_key(fold_in(key, i))
            if self.rate != 0:
                wanted = jnp.where(i > 0, count, 0)
                seating, tally = attempts.repeat(attempt_key, wanted, attempt, seating, counters)
            seating, moved = restaurant.visit(visit_key, seating, visits)
            return seating, jax.tree.map(jnp.add, total, tally | {row_counter: (visits, moved)})

        return lax.fori_loop(0, _PASSES, attempts_then_pass, (seating, nothing))

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        # A fresh order hardly ever puts a large cluster on the last atom, so its test would hardly
        # ever let one go, and would undo every sweep. A swap takes the cluster off.
        swap = swap_last(keys(), clusters, clusters.root_counts(partition))
        partition = clusters.renumber(partition, swap)
        ((site, drawn),), root = partition.labels.items(), clusters.measure.name
        term = cast(MixtureRows, clusters.terms[site]).completed(drawn)
        restaurant, old = _set_up(clusters, partition, term)
        new, tally = self._reseat(keys, root, restaurant, old, clock)
        order, accepted = _order(keys(), clusters, restaurant, old.sizes, new.sizes)
        ordered = term.renumber_rows(new.labels, order), new.sizes[order[0]]
        labels, sizes = select(accepted, ordered, (old.labels, old.sizes))
        moved = {site: drawn._replace(labels=labels)}
        statistics = clusters.statistics(moved)
        partition = partition._replace(labels=moved, own={root: sizes}, statistics=statistics)
        return partition, tally | {f"{root}_order": (1, accepted)}
