"""The first topics of a chain, and of a variational fit."""

from collections.abc import Mapping
from itertools import pairwise
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.terms import Known, Start
from numpyro_bnp.core.summaries import Summary, combine
from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics import pruning
from numpyro_bnp.models.topics.expectation import first_summary
from numpyro_bnp.models.topics.groups import summed_groups
from numpyro_bnp.models.topics.rows import DocumentRows
from numpyro_bnp.models.topics.tallies import expected_tallies
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import Keys, fold_in, split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.tables import expected_tables
from numpyro_bnp.types import Key

# These shape the short fit that starts a chain, so they bear only on the length of its warm-up.
# A minibatch has this many documents, or more if they are short.
_BATCH = 128
# The topics are pruned after each of these minibatches: soon after they take shape, while spare
# ones are many, and then more rarely. The last also ends the fit.
_STAGES = 16, 24, 48, 96


def _fit_topics(key: Key, corpus: Counts, smoothing: Array, count: int) -> tuple[Array, Array]:
    """Fit a two-level topic model briefly, by minibatches, starting from ``count`` topics.

    :return: the word counts, shaped (words, topics), and each topic's share of the tables.
    """
    size, (seed_key, key, pruning_key) = smoothing.shape[1], split_key(key, 3)
    sample = corpus[pruning.enough_documents(pruning_key, corpus, pruning.JUDGED_DOCUMENTS)]

    def prior(tables: Array, rows: int) -> Array:
        return jnp.broadcast_to(pruning.FIRST_CONCENTRATION * tables / tables.sum(), (rows, size))

    # A state holds the running counts of the words and of the tables.
    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        some = corpus[pruning.enough_documents(fold_in(key, i), corpus, _BATCH)]
        start, probs = prior(state[1], len(some)), pruning.mean_topics(smoothing, state[0])
        iterations = pruning.local_iterations(corpus)
        by_document, words = expected_tallies(some, probs, start, iterations)[0]
        rate, scale = pruning.step_size(i), len(corpus) / len(some)
        words, tables = devices.total((words, expected_tables(start, by_document).sum(0)))
        return (
            state[0] + rate * (scale * words - state[0]),
            state[1] + rate * (scale * tables - state[1]),
        )

    def advance(state: tuple[Array, Array], stage: Array) -> tuple[tuple[Array, Array], None]:
        words, tables = lax.fori_loop(stage[0], stage[1], step, state)
        pruned = pruning.prune(sample, smoothing, words, prior(tables, len(sample)))
        return (pruned.words, matmul(tables[None], pruned.weights)[0]), None

    used = (jnp.arange(size) < count).astype(float)
    state = pruning.seed_topics(seed_key, corpus, size) * used * len(corpus) * devices.count(), used
    words, tables = lax.scan(advance, state, jnp.array(list(pairwise((0, *_STAGES)))))[0]
    return words, tables / tables.sum()


def start_chain(keys: Keys, clusters: Clusters, known: Known) -> Start:
    """Start from the expected counts under some topics.

    Those are fitted here, unless the user gave them or they are not conjugate.
    """
    hierarchy, terms = clusters.hierarchy, cast(list[DocumentRows], [*clusters.terms.values()])
    log_weights = hierarchy.inherited_log_weights(known.weights)
    probs, shares, fitting = terms[0].topics, jnp.ones(()), clusters.conjugate and not known.atoms
    if fitting:
        corpus, smoothing = max((term.rows.corpus for term in terms), key=len), terms[0].smoothing
        usable = clusters.process.usable_atoms(clusters.measure.truncation)
        count = min(known.num_clusters or usable, usable)
        words, shares = _fit_topics(keys(), corpus, smoothing, count)
        probs = pruning.mean_topics(smoothing, words)
    own = {name: jnp.zeros(x.shape) for name, x in log_weights.items()}
    words = jnp.zeros(probs.shape)
    for term in terms:
        name, corpus = term.measure.name, term.rows.corpus
        measure = term.measure.replace(group_log_weights=log_weights[name])
        weights = jnp.exp(measure.log_weights_of(term.rows.group))
        weights *= 1.0 if hierarchy.root in known.weights else shares
        prior = pruning.FIRST_CONCENTRATION * weights / weights.sum(1, keepdims=True)
        # This pass is made only once, so it can afford twice the updates of a step.
        tallies = expected_tallies(corpus, probs, prior, 2 * pruning.local_iterations(corpus))[0]
        own[name] += term.group_counts(tallies.documents)
        words += tallies.words
    summaries = {n: Summary(x, None) for n, x in hierarchy.sum_over_devices(own).items()}
    if fitting:
        statistics = {"counts": devices.total(words).T}
        summaries[hierarchy.root] = summaries[hierarchy.root]._replace(statistics=statistics)
    return Start({}, summaries)


def _seeds(keys: Keys, clusters: Clusters, term: DocumentRows) -> Array:
    """Word counts of a topic for each atom, which add up to about the term's tokens."""
    corpus, size = term.rows.corpus, term.measure.truncation
    num_rows = len(corpus) * devices.count()
    if not clusters.hierarchy.levels[term.measure.name].local:
        corpus = summed_groups(keys(), [term], pruning.JUDGED_DOCUMENTS).corpus
        num_rows = min(term.measure.num_groups, num_rows)
    return pruning.seed_topics(keys(), corpus, size) * num_rows


def start_fit(keys: Keys, clusters: Clusters, scales: Mapping[str, ArrayLike]) -> Start:
    """Seed a topic for every atom, and spread each document evenly over them.

    The sites take the atoms in turn, so that the topics of each are among the seeds.
    """
    root, terms = clusters.measure, cast(Mapping[str, DocumentRows], clusters.terms)
    summaries, seeds = {root.name: Summary(jnp.zeros(root.group_log_weights.shape), None)}, []
    for site, term in terms.items():
        name, scale = term.measure.name, scales.get(site, 1.0)
        first = devices.total(first_summary(clusters.hierarchy, term))
        before = summaries.get(name, jax.tree.map(jnp.zeros_like, first))
        summaries[name] = combine(None, before, first, (1.0, scale))
        if clusters.conjugate:
            seeds.append(_seeds(keys, clusters, term).T * (scale * len(terms)))
    if seeds:
        atoms = jnp.arange(root.truncation)
        statistics = {"counts": jnp.stack(seeds)[atoms % len(seeds), atoms]}
        summaries[root.name] = summaries[root.name]._replace(statistics=statistics)
    return Start({}, summaries)
