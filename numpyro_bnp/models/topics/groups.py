"""Documents that share their weights, as one row for each group.

Their tokens are exchangeable, so adding up their counts changes the likelihood only by a constant.
The edits of a variational fit count a row's weights as its own parameters, and so need such rows.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics.rows import DocumentRows, Documents
from numpyro_bnp.models.topics.tallies import Window, fold_windows
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.types import Key

# The sums are gathered in a dense table. It has at most this many cells, or 128 MB, so that a large
# vocabulary is judged by fewer groups.
_MOST_CELLS = 2**25


def _add_up(table: Array, corpus: Counts, row_of_document: Array) -> Array:
    """Add each document's counts to its row of the table, if the table has that row."""

    def step(table: Array, w: Window) -> Array:
        rows = row_of_document[w.documents[w.document_index], None]
        return table.at[rows, w.words].add(w.counts.astype(table.dtype), mode="drop")

    wanted = corpus.replace(sizes=corpus.sizes * (row_of_document < len(table)))
    return fold_windows(step, table, wanted, 4)


def _as_sparse(table: Array, capacity: int) -> Counts:
    """A table with at most ``capacity`` cells that are not zero, as a corpus."""
    rows, words = jnp.nonzero(table, size=min(capacity, table.size))
    sizes = (table > 0).sum(1, dtype=jnp.int32)
    starts = jnp.cumsum(sizes) - sizes
    return Counts(starts, sizes, words.astype(jnp.int32), table[rows, words], table.shape[1])


def summed_groups(key: Key, terms: Sequence[DocumentRows], size: int) -> Documents:
    """Up to ``size`` random groups of one measure, with the documents of all these terms added up.

    A group's documents may lie on several devices. Each device gets its share of the whole rows.
    """
    total, num_words = terms[0].measure.num_groups, terms[0].rows.corpus.num_words
    each = -(-min(size, total, max(_MOST_CELLS // num_words, 1)) // devices.count())
    size = each * devices.count()
    entries = (jax.ops.segment_sum(t.rows.corpus.sizes, t.rows.group, total) for t in terms)
    has_words = devices.total(sum(entries, jnp.zeros(total, jnp.int32))) > 0
    shuffled = jnp.argsort(jnp.where(has_words, open_uniform(key, (total,)), 1.0))
    chosen = jnp.resize(shuffled, (size,))
    # If there are too few groups to go round, one is listed again, and has an empty row there.
    row_of_group = jnp.full(total, size).at[chosen].min(jnp.arange(size))
    table = jnp.zeros((size, num_words), jnp.int32)
    for corpus, group in (term.rows for term in terms):
        table = _add_up(table, corpus, row_of_group[group])
    mine = devices.before(jnp.int32(each)) + jnp.arange(each)
    capacity = devices.count() * sum(term.rows.corpus.capacity for term in terms)
    return Documents(_as_sparse(devices.total(table)[mine], capacity), chosen[mine])


def one_after_another(corpora: Sequence[Counts]) -> Counts:
    """The documents of several corpora, as one."""
    whole, *rest = corpora
    for part in rest:
        whole = whole.replace(
            starts=jnp.r_[whole.starts, part.starts + len(whole.words)],
            sizes=jnp.r_[whole.sizes, part.sizes],
            words=jnp.r_[whole.words, part.words],
            counts=jnp.r_[whole.counts, part.counts],
            longest=max(whole.longest, part.longest),
            capacity=whole.capacity + part.capacity,
            num_tokens=0,
        )
    return whole
