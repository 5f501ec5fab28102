"""Dividing the rows of a split between two sides by a launch, and the density of that proposal.

The *launch* is a pair of trial clusters, fitted to a sample of the rows without regard to their
labels. So it is the same for a split and for the merge that undoes it (Jain and Neal 2004). A split
is of one of three kinds, and the density of its sides is that of the mixture of them:

- *Informed*: each row picks a side by its odds under the launch.
- *Blind*: each row picks side 1 with the same probability, which is drawn uniformly.
- *By group*, if asked for: as blind, but each group of the root has its own probability.

A term whose rows depend on one another, as the steps of a sequence do, proposes its own sides.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.models.mixture.bisection import bisect
from numpyro_bnp.models.mixture.gibbs.attempts import Pair
from numpyro_bnp.models.mixture.rows import Launch, MixtureRows
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.chunks import fold_rows, map_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import compact, select, take_rows
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.ops.special import betaln
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, Key, PerRow, PyTree, Scalar

# The move is exact for any of these numbers. They bear on how many attempts are accepted.
# The launch is fitted to at most this many rows of each term, in this many iterations. That is
# enough to find two clear groups, and keeps its cost below that of a pass over many rows.
_LAUNCH_ROWS = 256
_LAUNCH_ITERATIONS = 5
# This share of splits is blind. A merge is accepted only if its reverse is a likely split, so these
# let clusters that overlap merge.
_BLIND_PROBABILITY = 0.2
# Steps in time make more use of them, since a blind split can still go by the neighbouring states.
_BLIND_PROBABILITY_IN_TIME = 0.4
# This share goes by group, so that clusters that lived at different times or places can merge.
_BY_GROUP_PROBABILITY = 0.4
# Each group sends a Beta(a, a) share of its rows to one side. A small a sends nearly all or none.
_GROUP_CONCENTRATION = 0.1


class Division(NamedTuple):
    """The rows of two clusters, divided between side 0 and side 1."""

    labels: Arrays  #: by site, the labels of all the rows, with the two clusters apart
    #: By level, shaped (groups, 2): the rows on each side, other than steps in time.
    counts: Arrays
    sizes: Annotated[Array, "2"]
    statistics: PyTree  #: the family's, of each side
    log_prob: Scalar  #: that a split proposes these sides


class Present(NamedTuple):
    """The two clusters as they are. Early in the warm-up, a merge takes them as its launch."""

    used: Scalar
    statistics: PyTree
    sizes: Annotated[Array, "2"]


class _Totals(NamedTuple):
    """What the pass over the rows adds up."""

    counts: Arrays  #: as in :class:`Division`
    steps: Annotated[Array, "2"]  #: the rows on each side, of terms that propose their own sides
    #: As ``Sides.log_probs``, summed over the terms. The blind entry covers only ``steps``.
    log_probs: Annotated[Array, "3"]
    statistics: PyTree


@dataclass(frozen=True)
class _Chooser:
    """How the rows of one attempt pick their sides, if they are independent."""

    prior: Family  #: of the pair's two atoms
    pair: Pair
    law: Family  #: of the launch's two atoms
    sizes: Annotated[Array, "2"]  #: of the launch's clusters
    sign: Scalar  #: 1 if side 1 is the launch's second cluster, and -1 if it is the first
    blind: Scalar  #: whether the rows ignore the launch
    shares: Arrays  #: by level and group, the probability of side 1 if they do

    def log_odds(self, term: MixtureRows, chunk: Rows) -> PerRow:
        """Each row's log likelihood ratio of side 1 to side 0."""
        logits = self.law.expected_log_likelihood(chunk)
        return self.sign * jnp.where(term.active(chunk), logits[1] - logits[0], 0.0)

    def pass_over(
        self,
        key: Key,
        term: MixtureRows,
        labels: PerRow,
        members: tuple[PerRow, Scalar],
        own_sides: PerRow | None,
        totals: _Totals,
    ) -> tuple[PerRow, _Totals]:
        """Give one term's rows their labels apart, and add them to the totals.

        :param members: the numbers of its rows in the pair, padded, and their count.
        :param own_sides: the sides of all its rows, if the term has proposed them itself.
        """
        level, log_prior_odds = term.measure.name, self.sign * jnp.diff(jnp.log1p(self.sizes))

        def choose(totals: _Totals, chunk: Rows, numbers: Array, fresh: Array) -> tuple:
            odds = self.log_odds(term, chunk) + log_prior_odds
            group = 0 if chunk.group is None else chunk.group
            chance = jnp.where(self.blind, self.shares[level][group], jax.nn.sigmoid(odds))
            drawn = open_uniform(fold_in(key, numbers[0]), numbers.shape) < chance
            present = labels[numbers] == self.pair.second
            sides = jnp.where(self.pair.split, drawn, present).astype(jnp.int32)
            either_way = np.array([[1], [-1]]) * (2 * sides - 1) * odds
            log_probs = jnp.where(fresh, jax.nn.log_sigmoid(either_way), 0.0).sum(1)
            counts = totals.counts[level].at[group, sides].add(fresh.astype(jnp.int32))
            return sides, totals._replace(
                counts=totals.counts | {level: counts},
                log_probs=totals.log_probs.at[:2].add(log_probs),
            )

        def step(carry: tuple[PerRow, _Totals], numbers: Array, fresh: Array) -> tuple:
            (apart, totals), chunk = carry, take_rows(term.rows, numbers)
            if own_sides is None:
                sides, totals = choose(totals, chunk, numbers, fresh)
            else:
                sides = own_sides[numbers]
            weights = (sides == jnp.arange(2)[:, None]) & fresh & term.active(chunk)
            added = self.prior.statistics(chunk, weights.astype(float))
            targets = jnp.where(fresh, numbers, len(labels))
            apart = apart.at[targets].set(self.pair.labels[sides], mode="drop")
            return apart, totals._replace(statistics=self.prior.merge(totals.statistics, added))

        width = 2 * term.depth
        if not policy.current().loops_over_blocks:
            width += self.prior.scratch(2, term.rows, expecting=True)
        return fold_rows(step, (labels, totals), members[0], width, limit=members[1])


def _fit_launch(
    key: Key,
    terms: Mapping[str, MixtureRows],
    prior: Family,
    members: Mapping[str, tuple[PerRow, Scalar]],
    run: Scalar | None,
) -> tuple[PyTree, Array]:
    """Fit two clusters to a stratified sample of the rows, and return their statistics and sizes.

    :param members: by site, the numbers of the rows in either cluster, padded, and their count.
    :param run: for sequences, the sample is taken in runs of this many consecutive rows.
    """
    u, samples = open_uniform(key, (_LAUNCH_ROWS + 2,)), []
    for site, (numbers, count) in members.items():
        size = min(_LAUNCH_ROWS, len(numbers))
        places = jnp.arange(size)
        offsets = 0 if run is None else places % run
        spread = ((places - offsets + u[places - offsets]) * (count / size)).astype(int) + offsets
        ranks = jnp.where(count > size, jnp.minimum(spread, count - 1), places)
        samples.append((take_rows(terms[site].rows, numbers[ranks]), ranks < count))
    return bisect(u[-2:], prior, samples, _LAUNCH_ITERATIONS, run)[:2]


def _log_prob(
    log_probs: Array, rows: Array, by_group: Array | None, blind_probability: float
) -> Scalar:
    """Sum over the kinds of split, and over the two ways to match the sides to the launch.

    :param log_probs: as in :class:`_Totals`.
    :param rows: how many independent rows each side has.
    :param by_group: the same for each group of the root, if some splits go by group.
    """
    blind, informed = betaln(*(rows + 1)) + np.log(blind_probability), 1 - blind_probability
    if by_group is not None:
        a = _GROUP_CONCENTRATION
        grouped = (betaln(*(by_group.T + a)) - betaln(a, a)).sum()
        blind = jnp.logaddexp(blind, grouped + np.log(_BY_GROUP_PROBABILITY))
        informed -= _BY_GROUP_PROBABILITY
    return logsumexp(log_probs + jnp.append(jnp.full(2, np.log(informed / 2)), blind))


def divide_by_launch(
    key: Key,
    clusters: Clusters,
    terms: Mapping[str, MixtureRows],
    labels: Arrays,
    prior: Family,
    pair: Pair,
    present: Present,
    go_by_group: bool,
) -> Division:
    """Draw the sides of the pair's rows for a split, or score their sides for a merge.

    :param prior: that of the pair's two atoms.
    :param go_by_group: whether some splits divide the rows by their group of the root.
    """
    keys, num_groups = Keys(key), clusters.measure.num_groups
    u_kind, u_share, u_sign, u_run = open_uniform(keys(), (4,))
    root_groups = clusters.hierarchy.root_groups()
    run_lengths = max(term.run_lengths for term in terms.values())
    blind_probability = _BLIND_PROBABILITY_IN_TIME if run_lengths else _BLIND_PROBABILITY
    blind, shares = u_kind < blind_probability, jnp.full(num_groups, u_share)
    if go_by_group:
        law = LogitBeta(_GROUP_CONCENTRATION, _GROUP_CONCENTRATION, 0.0)
        shares = jnp.where(blind, shares, jax.nn.sigmoid(law.sample(keys(), (num_groups,))))
        blind = u_kind < blind_probability + _BY_GROUP_PROBABILITY

    old_sides, members = {}, {}
    for site, term in terms.items():
        in_pool = term.labels_in_pool(labels[site], pair.pool)
        in_pair = (in_pool == pair.first) | (in_pool == pair.second)
        old_sides[site] = jnp.where(in_pair, in_pool == pair.second, 2)
        members[site] = compact(in_pair)
    run_choice = (u_run * len(run_lengths)).astype(int)
    run = jnp.asarray(run_lengths)[run_choice] if run_lengths else None
    fitted = _fit_launch(keys(), terms, prior, members, run)
    statistics, sizes = select(present.used, (present.statistics, present.sizes), fitted)
    sign = jnp.where(u_sign < 0.5, 1, -1)
    by_level = {name: shares[groups] for name, groups in root_groups.items()}
    chooser = _Chooser(prior, pair, prior.posterior(statistics), sizes, sign, blind, by_level)

    def divide(site: str, totals: _Totals) -> tuple[PerRow, _Totals]:
        term = terms[site]

        def log_odds() -> PerRow:
            return map_rows(lambda rows: chooser.log_odds(term, rows), term.rows, 2 * term.depth)

        launch = Launch(pair.split, blind, present.used, run_choice, members[site][1], labels[site])
        own = term.propose_sides(keys, old_sides[site], log_odds, launch)
        if own is not None:
            steps = totals.steps + (own.sides == np.arange(2)[:, None]).sum(1)
            totals = totals._replace(steps=steps, log_probs=totals.log_probs + own.log_probs)
        key, own_sides = devices.own(keys()), None if own is None else own.sides
        return chooser.pass_over(key, term, labels[site], members[site], own_sides, totals)

    no_rows = {name: jnp.zeros((len(x), 2), jnp.int32) for name, x in root_groups.items()}
    blank = no_statistics(prior, next(iter(terms.values())).rows)
    apart, totals = {}, _Totals(no_rows, jnp.zeros(2), jnp.zeros(3), blank)
    for site in terms:
        apart[site], totals = divide(site, totals)

    counts, steps, log_probs = devices.total((totals.counts, totals.steps, totals.log_probs))
    counts = {name: x.astype(float) for name, x in counts.items()}
    rows, by_group = jnp.concatenate(list(counts.values())), None
    if go_by_group:
        groups = jnp.concatenate([root_groups[name] for name in counts])
        by_group = jax.ops.segment_sum(rows, groups, num_groups)
    log_prob = _log_prob(log_probs, rows.sum(0), by_group, blind_probability)
    statistics = prior.merge_devices(totals.statistics)
    return Division(apart, counts, rows.sum(0) + steps, statistics, log_prob)
