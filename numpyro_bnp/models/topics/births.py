"""Splitting topics in two, where the evidence is against their being one."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.protocols.proposals import is_cluster
from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics import evidence, pruning
from numpyro_bnp.models.topics.tallies import word_totals
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import Key

# The passes over the sample that pull the two halves of each topic apart. They are most of the cost
# of a round of births.
_PASSES = 10
# At the start, a word of the seed document gives this share of its count to the new half, and any
# other word gives the rest. It has only to break the symmetry.
_SEED_SHARE = 0.7
# A split is kept only if each half holds more of the sample's tokens than this.
_LEAST_TOKENS = 2


def split(
    key: Key, corpus: Counts, smoothing: Array, word_counts: Array, prior: Array
) -> pruning.TopicEdit:
    """Try a split of each topic, while there are empty atoms. The largest topics go first.

    A new half starts from the words of one of the topic's documents. All the pairs of halves are
    then fitted together, and a pair is kept if the sample alone is evidence enough for it. The
    arguments are as for :func:`pruning.prune`.
    """
    sizes, numbers = word_counts.sum(0), jnp.arange(word_counts.shape[1])
    order_key, seed_key = split_key(key)
    # The topics in a random order that favours the large, each paired with an atom from the end.
    race = sizes / -jnp.log(open_uniform(order_key, sizes.shape))
    order = jnp.argsort(-jnp.where(is_cluster(sizes), race, 0.0))
    partners = numbers.at[order].set(order[::-1])
    is_parent = is_cluster(sizes) & ~is_cluster(sizes[partners])

    def transfers(given: Array) -> Array:
        """The fractions of each atom that stay and that go to its partner, as a matrix."""
        return jnp.diag(1 - given) + given[:, None] * (partners[:, None] == numbers)

    def halves(given: Array) -> Array:
        moved = word_counts * given
        return word_counts - moved + moved[:, partners]

    # A split gives the partner a fraction of each word's count, ``given``, and a ``share`` of the
    # topic's weight.
    def fit(given: Array, share: Array) -> evidence.Sample:
        words, parameters = halves(given * is_parent), matmul(prior, transfers(share * is_parent))
        return pruning.share_out(corpus, smoothing, words, parameters)

    def refine(_: Array, carry: tuple) -> tuple:
        sample = fit(*carry[:2])
        seen = devices.total(sample.tallies.words)
        share = seen.sum(0)[partners] / floored(seen.sum(0) + seen.sum(0)[partners])
        given = (seen[:, partners] + smoothing * share) / (seen + seen[:, partners] + smoothing)
        return given, share, sample[1:]

    whole = pruning.share_out(corpus, smoothing, word_counts, prior)
    # Each topic's seed is a document, drawn in proportion to its tokens of that topic.
    by_document = whole.tallies.documents
    seeds = (by_document / -jnp.log(open_uniform(seed_key, by_document.shape))).argmax(0)
    chosen = (jnp.arange(len(corpus))[:, None] == seeds).astype(float)
    in_seed = devices.total(word_totals(corpus, chosen)) > 0
    start = jnp.where(in_seed, _SEED_SHARE, 1 - _SEED_SHARE), jnp.full(sizes.shape, 0.5), whole[1:]
    given, share, rest = lax.fori_loop(0, _PASSES, refine, start)
    sample = evidence.Sample(corpus, *rest)
    seen = devices.total(sample.tallies.words)
    merge_gains = evidence.word_gains(smoothing, seen, partners)
    merge_gains += evidence.label_gains(sample, partners)
    smaller = jnp.minimum(seen.sum(0), seen.sum(0)[partners])
    born = is_parent & (merge_gains < 0) & (smaller > _LEAST_TOKENS)
    return pruning.by_size(transfers(share * born), halves(given * born), born.sum())
