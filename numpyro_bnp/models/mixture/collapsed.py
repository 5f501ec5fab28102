"""Collapsed sweeps and sequential split-merge, for one mixture over a Gibbs-type urn.

``seating.py`` moves the partition under the urn. The clusters then get a fresh order,
and a Metropolis-Hastings test makes the whole exact for the truncated prior.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.types import AtomCounts, Key, Order, Scalar
from numpyro_bnp.models.mixture.order import draw_orders, log_ratios, swap_last
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.mixture.seating import Restaurant, Seating
from numpyro_bnp.models.mixture.split_merge import EARLY_ATTEMPTS
from numpyro_bnp.models.sticks.urn import GibbsTypeUrn
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import select, take_rows
from numpyro_bnp.ops.draws import open_uniform, round_at_random
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import gammaln, log_rising

#: With more rows than this, drawing all the labels at once does more in the same time.
MOST_ROWS = 40_000
# At full effort, a sweep has this many rounds of attempts, each between two passes over the rows.
_ROUNDS, _ATTEMPTS = 2, 8
# The passes visit this many rows between them, or all the rows if those are more. With fewer visits
# than rows to a pass, the attempts are cut in proportion, but to no fewer than this in a sweep.
_VISITS, _FEWEST_ATTEMPTS = 1600, 1.0
# The shares of visits that move a row, and of attempts that succeed, which deserve full effort.
_ENOUGH_MOVED, _ENOUGH_ACCEPTED = 0.02, 0.002


def _order(
    key: Key, clusters: Clusters, restaurant: Restaurant, old: AtomCounts, new: AtomCounts
) -> tuple[Order, Scalar]:
    """An order for the clusters of sizes ``new``, and whether to accept them in place of ``old``.

    While the last atom is empty, the truncated prior of the labels is the urn's probability of the
    partition times that of its order, so the ratio is 1.
    """
    order_key, key = threefry.split(key)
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


class CollapsedSweeps(Move):
    """Redraws labels one at a time, and tries splits and merges, with all else integrated out.

    These are algorithm 3 of Neal (2000) and the sequentially allocated merge-split of Dahl and
    Newcomb (2022). A row is scored against its own cluster without itself, so the cluster's fit
    does not hold it in place, and a new cluster needs no lucky draw from the prior.

    :param rate: the mean number of split-merge attempts in a sweep. ``None`` leaves it to the
        warm-up.
    """

    def __init__(self, rate: float | None) -> None:
        self.rate, self.name = rate, "reordering, collapsed sweeps" + ", split-merge" * (rate != 0)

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
        if not (1 < structure.num_rows[node.terms[0]] <= MOST_ROWS and node.shape[-1] > 1):
            return f"it needs several atoms, and from 2 to {MOST_ROWS} rows"
        return structure.sequential_obstacle()

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        return f"{root}_split", f"{root}_merge", f"{root}_row", f"{root}_order"

    def _effort(self, key: Key, root: str, size: int, clock: Clock) -> tuple[Scalar, Scalar]:
        """How many rows each pass visits, and how many attempts each round makes."""
        most = min(size, max(_VISITS, size) // (_ROUNDS + 1))
        visits = jnp.ceil(most * clock.effort([f"{root}_row"], _ENOUGH_MOVED)).astype(jnp.int32)
        tuned = clock.effort([f"{root}_split", f"{root}_merge"], _ENOUGH_ACCEPTED)
        full = max(_ATTEMPTS * min(_VISITS / (_ROUNDS + 1) / size, 1), _FEWEST_ATTEMPTS)
        rate = full * tuned if self.rate is None else self.rate
        rate = jnp.where(clock.early, jnp.maximum(rate, EARLY_ATTEMPTS), rate)
        return visits, round_at_random(key, rate / _ROUNDS)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        # A fresh order hardly ever puts a large cluster on the last atom, so its test would hardly
        # ever let one go, and would undo every sweep. A swap takes the cluster off.
        swap = swap_last(keys(), clusters, clusters.root_counts(partition))
        partition = clusters.renumber(partition, swap)
        ((site, drawn),), root = partition.labels.items(), clusters.measure.name
        term = cast(MixtureRows, clusters.terms[site]).completed(drawn)
        family, process = clusters.measure.flat_family, cast(GibbsTypeUrn, clusters.process)
        predictors = jax.vmap(type(family).predictor, out_axes=-1)(
            family.posterior(partition.statistics)
        )
        prior, rows = take_rows(family, 0).predictor(), jax.tree.map(jnp.asarray, term.rows)
        urn = process.urn_weights(partition.own[root].sum(), clusters.measure.truncation)
        restaurant = Restaurant(rows, term.labelled, prior, *map(jnp.asarray, urn))
        (visits, attempts), key = self._effort(keys(), root, rows.size, clock), keys()

        def round_of_both(i: Scalar, carry: tuple[Seating, Array]) -> tuple[Seating, Array]:
            visit_key, attempt_key = threefry.split(threefry.fold_in(key, i))

            def attempt(j: Scalar, carry: tuple[Seating, Array]) -> tuple[Seating, Array]:
                seating, split, accepted = restaurant.split_merge(
                    threefry.fold_in(attempt_key, j), carry[0], clock.earliness
                )
                tried = jnp.arange(3) == ~split
                return seating, carry[1] + tried[:, None] * jnp.stack([1, accepted])

            # The first round makes no attempts, so the whole reads the same in both directions.
            if self.rate != 0:
                carry = lax.fori_loop(0, (i > 0) * attempts, attempt, carry)
            seating, moved = restaurant.visit(visit_key, carry[0], visits)
            return seating, carry[1] + (np.arange(3) == 2)[:, None] * jnp.stack([visits, moved])

        start = Seating(drawn.labels, partition.own[root], predictors), jnp.zeros((3, 2), int)
        seating, counts = lax.fori_loop(0, _ROUNDS + 1, round_of_both, start)
        order, accepted = _order(keys(), clusters, restaurant, partition.own[root], seating.sizes)
        new = term.renumber_rows(seating.labels, order), seating.sizes[order[0]]
        labels, sizes = select(accepted, new, (drawn.labels, partition.own[root]))
        moved = {site: drawn._replace(labels=labels)}
        partition = partition._replace(
            labels=moved, own={root: sizes}, statistics=clusters.statistics(moved)
        )
        kinds = "split", "merge", "row"
        tally: Tally = {f"{root}_{k}": tuple(counts[i]) for i, k in enumerate(kinds)}
        return partition, tally | {f"{root}_order": (1, accepted)}
