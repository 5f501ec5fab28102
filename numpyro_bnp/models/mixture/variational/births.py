"""Trial splits of the clusters of a variational fit, for atoms that have a closed form."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from scipy.special import betaln

from numpyro_bnp.core.protocols.proposals import Fitted, Workbench, is_cluster
from numpyro_bnp.data.shards import blocks_of, from_blocks
from numpyro_bnp.models.mixture.bisection import Anchor, bisect, merge_gains, split_gain
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.chunks import map_each
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, PerRow, PyTree

# These numbers trade the cost of a search against its chance of finding a good split. The engine
# judges each birth on all the rows, so they cannot make it keep a bad one.

# A search fits this many trial splits, or one for each atom of a pool if that is more. Each uses at
# most this many rows of each term, and takes this many iterations.
_LEAST_SPLITS = 64
_SPLIT_ROWS = 512
_SPLIT_ITERATIONS = 10
# In half of the trial splits of a state, this many consecutive steps choose their side together.
# That finds states which differ little, but persist.
_RUN = 16
# A search for a rare cluster inside a large one starts from this many of its worst fitted rows.
_WORST_ROWS = 16
# About how many copies of its rows or statistics a trial holds. It only sizes batches of trials.
_COPIES = 16


class Splits(NamedTuple):
    """Trial splits, each fitted to a sample of one cluster's rows. A birth adopts one of them."""

    parents: Annotated[np.ndarray, "splits"]  #: the slot that each splits
    #: For each trial's two halves in turn, their statistics, scaled to the whole cluster. Atoms
    #: with no closed form have the means and log scales of their sites instead.
    halves: PyTree
    counts: Annotated[np.ndarray, "splits 2"]  #: the sampled rows in each half
    promise: Annotated[np.ndarray, "splits"]  #: about how much the ELBO of those rows would rise

    def shares(self, trial: int) -> Annotated[np.ndarray, "2"]:
        return self.counts[trial] / max(self.counts[trial].sum(), 1)

    def ranked(self) -> list[int]:
        """The best trial of each cluster, the most promising first."""
        trials = [t for t in np.argsort(-self.promise) if is_cluster(self.counts[t]).all()]
        return [t for n, t in enumerate(trials) if self.parents[t] not in self.parents[trials[:n]]]


NO_SPLITS = Splits(np.zeros(0, int), None, np.zeros((0, 2)), np.zeros(0))


def log_prior_of_split(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The log prior odds of clusters of sizes ``a`` and ``b`` against their union.

    They only rank proposals, so a Dirichlet process of concentration 1 stands in for the prior.
    """
    return betaln(np.maximum(a, 1.0), np.maximum(b, 1.0))


class Unpicked(NamedTuple):
    """The part of a survey from which a device is to pick rows by itself."""

    slots: PerRow
    scores: PerRow


def by_cluster(slots: PerRow, priorities: PerRow | None = None) -> tuple[PerRow, PerRow]:
    """The rows in order of slot, priority and number, and the rank of each within its slot."""
    places = jnp.arange(len(slots), dtype=jnp.int32)
    # Two sorts by one key each are radix sorts on a GPU, and far faster than one by two keys.
    order = places if priorities is None else jnp.argsort(priorities).astype(jnp.int32)
    order = order[jnp.argsort(slots[order])]
    is_first = slots[order] != jnp.roll(slots[order], 1)
    return order, places - lax.cummax(jnp.where(is_first, places, 0))


def pick_rows(
    bench: Workbench,
    sites: Collection[str],
    pick: Callable[[str, np.ndarray, np.ndarray], np.ndarray],
) -> Mapping[str, Array | np.ndarray | Unpicked]:
    """By site, ``pick(site, slots, scores)`` of the survey of each device's rows.

    Where that would copy the survey to the host, it is left :class:`Unpicked`. A CPU would sort it
    far more slowly than NumPy picks from it.
    """
    if not policy.current().shares_host_memory:
        return {s: Unpicked(bench.surveys[s].slots, bench.surveys[s].scores) for s in sites}
    picked = {}
    for site in sites:
        survey = bench.surveys[site]
        parts = zip(blocks_of(survey.slots), blocks_of(survey.scores), strict=True)
        blocks = [pick(site, *part) for part in parts]
        picked[site] = blocks[0] if bench.mesh is None else from_blocks(bench.mesh, blocks)
    return picked


def own_generator(bench: Workbench, rng: np.random.Generator) -> np.random.Generator:
    """A generator for picking this process's rows.

    Every process must draw the same numbers from ``rng``, however many rows it has to pick from.
    """
    return rng if bench.mesh is None else np.random.default_rng(rng.integers(2**32))


def _sample(rng: np.random.Generator, rows: np.ndarray, in_runs: bool) -> np.ndarray:
    """Some of a cluster's rows. For steps in time, they come in runs of consecutive ones."""
    if not in_runs:
        return rng.choice(rows, min(len(rows), _SPLIT_ROWS), replace=False)
    if len(rows) <= _SPLIT_ROWS:
        return rows
    runs = rows[: len(rows) // _RUN * _RUN].reshape(-1, _RUN)
    return rng.choice(runs, _SPLIT_ROWS // _RUN, replace=False).ravel()


def _run_priorities(u: PerRow, slots: PerRow) -> PerRow:
    """One of the uniforms for each run of a cluster's rows. A run that is cut short comes last."""
    order, ranks = by_cluster(slots)
    starts = jnp.arange(len(slots)) - ranks % _RUN
    ends = ranks.at[starts + _RUN - 1].get(mode="fill", fill_value=0)
    return u.at[order].set(jnp.where(ends == ranks[starts] + _RUN - 1, u[starts], 2.0))


def _sample_on_device(
    key: Key, survey: Unpicked, num_slots: int, parents: Array, rare: Array, in_runs: bool
) -> Annotated[Array, "splits rows"]:
    """For each trial, what :func:`_sample` gives or else the worst rows, padded with -1."""
    slots, u = survey.slots, open_uniform(devices.own(key), survey.slots.shape)

    def first(priorities: PerRow) -> Array:
        order, ranks = by_cluster(slots, priorities)
        table = jnp.full((num_slots, min(_SPLIT_ROWS, len(slots))), -1, jnp.int32)
        cells = table.at[slots[order], ranks]
        return cells.set(order, mode="drop", wrap_negative_indices=False)[parents]

    if in_runs:
        return first(_run_priorities(u, slots))
    return jnp.where(rare[:, None], first(survey.scores), first(u))


def _score(fitted: Fitted, sampled: PyTree, trials: tuple, key: Key | None) -> tuple[Array, tuple]:
    """The merges' gains, and each trial's halves, their sizes, and the gain of the sampled rows."""
    measure = fitted.clusters.measure
    statistics, family = fitted.summaries[measure.name].statistics, measure.flat_family
    size, rows = measure.truncation, {s: term.rows for s, term in fitted.clusters.terms.items()}
    if key is not None:
        keys, terms = Keys(key), fitted.clusters.terms
        wanted = measure.num_pools * size, trials[0], trials[-1]
        sampled = {
            site: _sample_on_device(
                keys(), x, *wanted, bool(getattr(terms[site], "run_lengths", ()))
            )
            for site, x in sampled.items()
        }

    def merges(slot: Array) -> Array:
        pool = slot // size * size + jnp.arange(size)
        return merge_gains(take_rows(family, pool), take_rows(statistics, pool), slot % size)

    def split(inputs: tuple) -> tuple:
        sampled, (parent, full, u, length, rare) = inputs
        pair = take_rows(family, jnp.stack([parent, parent]))
        samples = [(take_rows(rows[site], m), m >= 0) for site, m in sampled.items()]
        anchor = Anchor(rare, take_rows(statistics, parent), full, _WORST_ROWS)
        halves, counts, entropy = bisect(u, pair, samples, _SPLIT_ITERATIONS, length, anchor)
        gain = split_gain(pair, halves)[0] + entropy
        return pair.rescale(halves, full / jnp.maximum(counts.sum(), 1)), counts, gain

    width = _COPIES * sum(x[0].size for x in jax.tree.leaves(statistics))
    of_rows = _COPIES * _SPLIT_ROWS * sum(x.depth for x in rows.values())
    halves, counts, gains = map_each(split, (sampled, trials), width + of_rows)
    halves = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), halves)
    slots = jnp.arange(measure.num_pools * size)
    return map_each(merges, slots, size * width), (halves, counts, gains)


def score_merges_and_splits(
    bench: Workbench,
    rng: np.random.Generator,
    by_pool: Annotated[np.ndarray, "pools atoms"],
    occupied: np.ndarray,
    in_runs: Mapping[str, bool],
) -> tuple[Annotated[np.ndarray, "slots atoms"], Splits]:
    """The gain in log marginal likelihood from each merge, and some trial splits.

    Most trials cut a random sample of a cluster in two. That would miss a rare cluster inside a
    large one, so others fit a new cluster to the rows that the large one fits worst.

    :param in_runs: by site, whether its rows are steps in time.
    """
    sizes, count = by_pool.ravel(), max(_LEAST_SPLITS, by_pool.shape[1])
    parents = np.resize(rng.permutation(occupied), count)
    own, timed = own_generator(bench, rng), any(in_runs.values())
    # The clusters take turns. The second trial of each large one looks for a rare cluster.
    second_turn = np.arange(count) // len(occupied) == 1
    rare = second_turn & (sizes[parents] > _SPLIT_ROWS / 2) & (not timed)

    def pick(site: str, slots: np.ndarray, scores: np.ndarray) -> np.ndarray:
        picked = np.full((count, min(_SPLIT_ROWS, len(slots))), -1, np.int32)
        for parent in np.unique(parents):
            rows, mine = np.flatnonzero(slots == parent), parents == parent
            some = _sample(own, rows, in_runs[site])
            picked[mine, : len(some)] = some
            if (mine & rare).any():
                picked[mine & rare, : len(some)] = rows[np.argsort(scores[rows])[: len(some)]]
        return picked

    sampled = pick_rows(bench, in_runs, pick)
    runs = rng.choice([1, _RUN], count) if timed else None
    trials = parents, sizes[parents], rng.random((count, 2)), runs, rare
    key = None if policy.current().shares_host_memory else random.key(rng.integers(2**31))
    merges, (halves, counts, gains) = bench.call_on_rows(_score, sampled, trials, key)
    counts = np.asarray(counts)
    promise = np.asarray(gains) + log_prior_of_split(*counts.T / (1 if runs is None else runs))
    return np.asarray(merges), Splits(parents, halves, counts, promise)
