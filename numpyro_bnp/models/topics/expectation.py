"""One variational pass over documents.

Each document's weights are refitted from their prior by a few updates with expected counts, in the
manner of the zero-order collapsed method (CVB0) of Asuncion, Welling, Smyth and Teh (2009). So
nothing is kept for a document between steps, and the summary of their measure holds only totals.
Weights that documents share are kept, but under conjugate topics they are refitted likewise, so
that a full pass is the one that would be made if each group's documents were added up.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.core.protocols.terms import Expectation, Means
from numpyro_bnp.core.summaries import Summary, local_totals
from numpyro_bnp.models.topics import pruning
from numpyro_bnp.models.topics.rows import DocumentRows
from numpyro_bnp.models.topics.tallies import expected_tallies, word_lengths
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.special import floored, slope_only, weighted_logs
from numpyro_bnp.types import Arrays


def local_prior(
    hierarchy: Hierarchy, term: DocumentRows, log_weights: Arrays
) -> tuple[Child, Array]:
    """The process of a batch's documents, and their parents' log weights (documents, atoms)."""
    name, numbers = term.measure.name, term.rows.group
    child = hierarchy.levels[name].process
    alpha = jnp.broadcast_to(child.concentration, term.measure.batch_shape)
    child.require_dirichlet()
    return Child(alpha[numbers]), hierarchy.parent_log_weights(name, log_weights, numbers)


def group_prior(hierarchy: Hierarchy, name: str, log_weights: Arrays, ceiling: ArrayLike) -> Array:
    """The Dirichlet parameters of a child (groups, atoms), whose sum is cut to ``ceiling``."""
    child = hierarchy.levels[name].process
    prior = child.parameters(hierarchy.parent_log_weights(name, log_weights))
    return (prior * jnp.minimum(ceiling / child.total, 1.0)[..., None]).reshape(-1, prior.shape[-1])


def _refitted_weights(term: DocumentRows, means: Means, topics: Array, ceiling: Array) -> Array:
    """The weights of a batch's documents, once their groups' have been fitted to the batch.

    A group's tokens in the batch are shared out afresh. Its others, which are outside the batch or
    belong to other sites, keep their present shares among the topics.
    """
    name, (corpus, group) = term.measure.name, term.rows
    prior = group_prior(means.hierarchy, name, means.log_weights, ceiling)
    counts = means.counts[name].reshape(prior.shape)

    def by_group(values: Array) -> Array:
        return devices.total(jax.ops.segment_sum(values, group, len(prior)))

    outside = jnp.maximum(1 - by_group(word_lengths(corpus)) / floored(counts.sum(1)), 0.0)
    topics, fixed = lax.stop_gradient((topics, prior + outside[:, None] * counts))

    def update(_: Array, weights: Array) -> Array:
        return fixed + by_group(expected_tallies(corpus, topics, weights[group], 0)[0].documents)

    group_size = -(-len(corpus) * devices.count() // len(prior))
    return lax.fori_loop(0, pruning.local_iterations(corpus, group_size), update, fixed)[group]


def _local_summary(
    hierarchy: Hierarchy, term: DocumentRows, counts: Array, tables: Array
) -> Summary:
    """Sum ``counts`` and ``tables``, both shaped (documents, atoms), by the parent's group."""
    words, tables = (
        hierarchy.lift(term.measure.name, x, term.rows.group) for x in (counts, tables)
    )
    return Summary(words, local_totals(tables, counts.sum(1)))


def expect_documents(term: DocumentRows, means: Means) -> Expectation:
    """The expected counts of a batch, and its log likelihood at the mean weights and topics.

    That likelihood is computed without gradients. The parts under ``slope_only`` add nothing to its
    value, and supply the gradients for sites that have no closed form.
    """
    hierarchy, log_weights = means.hierarchy, means.log_weights
    probs = term.topics
    if means.law is not None:
        probs = pruning.mean_topics(term.smoothing, means.statistics["counts"].T)
    name = term.measure.name
    # While topics form, a large concentration would make the documents, and so them, alike.
    ceiling = jnp.where(means.forming, pruning.FIRST_CONCENTRATION, jnp.inf)
    if local := hierarchy.levels[name].local:
        child, parent_log_weights = local_prior(hierarchy, term, log_weights)
        capped = Child(jnp.minimum(child.concentration, ceiling))
        prior = capped.parameters(parent_log_weights)
        iterations = pruning.local_iterations(term.rows.corpus)
    elif name in hierarchy.seated and means.law is not None:
        prior, iterations = _refitted_weights(term, means, probs, ceiling), 0
    else:
        measure = term.measure.replace(group_log_weights=log_weights[name])
        prior, iterations = jnp.exp(measure.log_weights_of(term.rows.group)), 0
    tallies, log_likelihoods = expected_tallies(
        term.rows.corpus, *lax.stop_gradient((probs, prior)), iterations
    )
    total = log_likelihoods.sum()
    if local:
        tables = lax.stop_gradient(capped.expected_tables(parent_log_weights, tallies.documents))
        summary = _local_summary(hierarchy, term, tallies.documents, tables)
        if hierarchy.levels[name].process.batch_shape:  # each has its own concentration
            log_prob = child.log_prob_tables(tables.sum(1), tallies.documents.sum(1))
            total += slope_only(log_prob.sum())
    else:
        summary = Summary(term.group_counts(tallies.documents), None)
        total += slope_only(weighted_logs(summary.counts, log_weights[name]).sum())
    if means.law is None:
        total += slope_only(term.log_prob_given(tallies, False).sum())
    return Expectation(total, summary, None if means.law is None else term.statistics(tallies), {})


def first_summary(hierarchy: Hierarchy, term: DocumentRows) -> Summary:
    """A starting summary, with each document's tokens and tables spread evenly over the topics."""
    lengths, size = word_lengths(term.rows.corpus), term.measure.truncation
    counts = jnp.repeat(lengths[:, None] / size, size, 1)
    if not hierarchy.levels[term.measure.name].local:
        return Summary(term.group_counts(counts), None)
    share = pruning.FIRST_CONCENTRATION / size
    tables = share * jnp.log1p(counts / share)  # about the mean number in a Chinese restaurant
    return _local_summary(hierarchy, term, counts, tables)
