"""How a split divides the rows of a cluster in two, and the density of that proposal."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.core.types import Arrays, Key, PerRow, PyTree, Scalar
from numpyro_bnp.models.mixture.bisection import bisect
from numpyro_bnp.models.mixture.rows import Launch, MixtureRows
from numpyro_bnp.ops import devices, threefry
from numpyro_bnp.ops.chunks import compact, fold_rows, map_rows, select, take_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import betaln

# The launch is fitted to at most this many rows of each term, in this many iterations.
_LAUNCH_ROWS = 256
_LAUNCH_ITERATIONS = 5
# This fraction of splits is blind: it ignores the data. A merge is accepted only if its reverse is
# a likely split, so these let clusters that overlap merge.
_BLIND_PROBABILITY = 0.2
# Steps in time make more use of them, since a blind split can still go by the neighbouring states.
_BLIND_PROBABILITY_IN_TIME = 0.4
# If asked for, this further fraction divides the rows by their group of the root, ignoring their
# values. The reverse move can then merge two clusters that lived at different times or places.
_BY_GROUP_PROBABILITY = 0.4
# Each group sends a Beta(a, a) share of its rows to one side. A small a sends nearly all or none.
_GROUP_SHARE_CONCENTRATION = 0.1


class Division(NamedTuple):
    """The rows of two clusters, divided between side 0 and side 1."""

    labels: Arrays  #: by site, the labels of all the rows, with the two clusters apart
    #: By level, shaped (groups, 2): the rows on each side, other than steps in time.
    counts: Arrays
    sizes: Annotated[Array, "2"]
    statistics: PyTree  #: the family's, of each side
    log_prob: Scalar  #: that a split proposes these sides


class _Halves(NamedTuple):
    """A :class:`Division` as it is being made."""

    labels: Arrays
    counts: Arrays
    steps: Annotated[Array, "2"]  #: the rows on each side, of terms that propose their own sides
    statistics: PyTree
    #: As ``Sides.log_probs``, summed over the terms. The blind entry covers only ``steps``.
    log_probs: Annotated[Array, "3"]
    #: The rows on each side in each group of the root, if splits may go by group.
    by_group: Annotated[Array, "groups 2"] | None = None
    blind_probability: float = _BLIND_PROBABILITY

    @property
    def sizes(self) -> Array:
        return jnp.concatenate(list(self.counts.values())).sum(0) + self.steps

    @property
    def log_prob(self) -> Scalar:
        """The log probability that a split proposes these sides.

        It sums over the kinds of split, and over the two ways to match the sides to the launch.
        """
        blind = betaln(*(self.sizes - self.steps + 1)) + np.log(self.blind_probability)
        informed = 1 - self.blind_probability
        if self.by_group is not None:
            ways = betaln(*(self.by_group.T + _GROUP_SHARE_CONCENTRATION)) - betaln(
                _GROUP_SHARE_CONCENTRATION, _GROUP_SHARE_CONCENTRATION
            )
            blind = jnp.logaddexp(blind, ways.sum() + np.log(_BY_GROUP_PROBABILITY))
            informed -= _BY_GROUP_PROBABILITY
        return logsumexp(self.log_probs + jnp.append(jnp.full(2, np.log(informed / 2)), blind))


def _launch(
    key: Key,
    terms: Mapping[str, MixtureRows],
    pair: Family,
    concerned: Mapping[str, tuple[PerRow, Scalar]],
    run: Scalar | None,
) -> tuple[PyTree, Array]:
    """Fit two clusters to a stratified sample of the rows, and return their statistics and sizes.

    :param concerned: by site, the numbers of the rows in either cluster, padded, and their count.
    :param run: for sequences, the sample is taken in runs of this many consecutive rows.
    """
    u, samples = open_uniform(key, (_LAUNCH_ROWS + 2,)), []
    for name, (numbers, count) in concerned.items():
        term, size = terms[name], min(_LAUNCH_ROWS, len(numbers))
        places = jnp.arange(size)
        offsets = 0 if run is None else places % run
        spread = ((places - offsets + u[places - offsets]) * (count / size)).astype(int) + offsets
        ranks = jnp.where(count > size, jnp.minimum(spread, count - 1), places)
        samples.append((take_rows(term.rows, numbers[ranks]), ranks < count))
    return bisect(u[-2:], pair, samples, _LAUNCH_ITERATIONS, run)[:2]


def divide(
    key: Key,
    clusters: Clusters,
    terms: Mapping[str, MixtureRows],
    labels: Arrays,
    pair: Family,
    slots: Array,
    split: Scalar,
    present: tuple[Scalar, tuple[PyTree, Array]],
    go_by_group: bool,
) -> Division:
    """Draw the sides of the rows of two clusters for a split, or else read them off their labels.

    :param pair: the prior of the atoms in the two ``slots``.
    :param present: whether to launch from the clusters as they are, and their statistics and sizes.
    :param go_by_group: whether some splits divide the rows by their group of the root.
    """
    keys, places = Keys(key), (slots % clusters.measure.truncation).astype(jnp.int32)
    blind, share, flip, run_choice = open_uniform(keys(), (4,))
    root_groups, size = clusters.hierarchy.root_groups(), clusters.measure.num_groups
    shares, run_lengths = jnp.full(size, share), max(term.run_lengths for term in terms.values())
    chance = _BLIND_PROBABILITY_IN_TIME if run_lengths else _BLIND_PROBABILITY
    if go_by_group:
        group_logits = LogitBeta(
            _GROUP_SHARE_CONCENTRATION, _GROUP_SHARE_CONCENTRATION, 0.0
        ).sample(keys(), (size,))
        shares = jnp.where(blind < chance, share, jax.nn.sigmoid(group_logits))
    blind = blind < chance + _BY_GROUP_PROBABILITY * go_by_group
    run_choice, sides, concerned = (run_choice * len(run_lengths)).astype(int), {}, {}
    for name, term in terms.items():
        slot = term.measure.slots(term.rows.group, labels[name])
        in_pair = ((slot == slots[0]) | (slot == slots[1])) & term.labelled
        sides[name], concerned[name] = jnp.where(in_pair, slot == slots[1], 2), compact(in_pair)
    run = jnp.asarray(run_lengths)[run_choice] if run_lengths else None
    launch = select(*present, _launch(keys(), terms, pair, concerned, run))
    law, sign = pair.posterior(launch[0]), jnp.where(flip < 0.5, 1, -1)

    def log_odds(chunk: Rows, term: MixtureRows) -> PerRow:
        logits = law.expected_log_likelihood(chunk)
        return sign * jnp.where(term.active(chunk), logits[1] - logits[0], 0.0)

    rows, levels = next(iter(terms.values())).rows, clusters.hierarchy.levels.items()
    counts = {name: jnp.zeros((level.measure.num_groups, 2), jnp.int32) for name, level in levels}
    halves = _Halves(labels, counts, jnp.zeros(2), no_statistics(pair, rows), jnp.zeros(3))
    for name, term in terms.items():

        def all_odds(term: MixtureRows = term) -> Array:
            return map_rows(partial(log_odds, term=term), term.rows, 2 * term.depth)

        how = Launch(split, blind, present[0], run_choice, concerned[name][1], labels[name])
        term_sides, log_probs = term.propose_sides(keys, sides[name], all_odds, how) or (None, None)
        if term_sides is not None and log_probs is not None:
            steps = halves.steps + (term_sides == np.arange(2)[:, None]).sum(1)
            halves = halves._replace(steps=steps, log_probs=halves.log_probs + log_probs)

        def step(
            halves: _Halves,
            numbers: Array,
            fresh: Array,
            name: str = name,
            term_sides: Array | None = term_sides,
            key: Key = devices.own(keys()),  # noqa: B008
        ) -> _Halves:
            term, labels = terms[name], halves.labels[name]
            chunk = take_rows(term.rows, numbers)
            if term_sides is None:
                odds = log_odds(chunk, term) + sign * jnp.diff(jnp.log1p(launch[1]))
                u = open_uniform(threefry.fold_in(key, numbers[0]), numbers.shape)
                group, level = 0 if chunk.group is None else chunk.group, term.measure.name
                drawn = u < jnp.where(
                    blind, shares[root_groups[level][group]], jax.nn.sigmoid(odds)
                )
                side = jnp.where(split, drawn, labels[numbers] == places[1]).astype(jnp.int32)
                signed = np.array([[1], [-1]]) * (2 * side - 1) * odds
                log_probs = jnp.where(fresh, jax.nn.log_sigmoid(signed), 0.0).sum(1)
                counts = halves.counts[level].at[group, side].add(fresh.astype(jnp.int32))
                halves = halves._replace(
                    counts={**halves.counts, level: counts},
                    log_probs=halves.log_probs.at[:2].add(log_probs),
                )
            else:
                side = term_sides[numbers]
            weights = ((side == jnp.arange(2)[:, None]) & fresh & term.active(chunk)).astype(float)
            targets = jnp.where(fresh, numbers, len(labels))
            return halves._replace(
                labels={**halves.labels, name: labels.at[targets].set(places[side], mode="drop")},
                statistics=pair.merge(halves.statistics, pair.statistics(chunk, weights)),
            )

        numbers, count = concerned[name]
        halves = fold_rows(step, halves, numbers, 2 * term.depth, limit=count)
    counts, steps, log_probs = devices.total((halves.counts, halves.steps, halves.log_probs))
    counts = {name: n.astype(float) for name, n in counts.items()}
    statistics = pair.merge_devices(halves.statistics)
    by_group = cast(
        Array, sum(jax.ops.segment_sum(n, root_groups[name], size) for name, n in counts.items())
    )
    halves = _Halves(
        halves.labels,
        counts,
        steps,
        statistics,
        log_probs,
        by_group if go_by_group else None,
        chance,
    )
    return Division(halves.labels, counts, halves.sizes, statistics, halves.log_prob)
