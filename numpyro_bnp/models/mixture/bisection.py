"""Cutting a cluster in two and joining two, as both engines' splits and merges do."""

from collections.abc import Sequence
from functools import reduce
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import entr

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.indexing import put, select, take_rows
from numpyro_bnp.types import PerAtom, PyTree, Scalar


def split_gain(pair: Family, halves: PyTree) -> tuple[Scalar, PyTree]:
    """How much the log marginal likelihood of two clusters exceeds that of their union.

    :param pair: the prior of the two atoms.
    :param halves: the statistics of the two clusters.
    :return: that gain, and the union's statistics, repeated to have the shape of ``halves``.
    """
    whole = pair.merge(halves, take_rows(halves, np.array([1, 0])))
    both = jax.tree.map(lambda *x: jnp.stack(x), halves, whole)
    apart, together = jax.vmap(pair.log_marginal)(both)
    return apart.sum() - together[0], whole


def merge_gains(family: Family, statistics: PyTree, i: Scalar) -> PerAtom:
    """The change in log marginal likelihood from merging cluster ``i`` with each in its pool."""
    alone = family.log_marginal(statistics)
    joined = family.merge(statistics, take_rows(statistics, jnp.full(len(alone), i)))
    return family.log_marginal(joined) - alone - alone[i]


class Bisection(NamedTuple):
    statistics: PyTree  #: the family's, of the two halves
    sizes: Annotated[Array, "2"]  #: the expected rows in each half
    entropy: Scalar  #: of the rows' choices between the halves


class Anchor(NamedTuple):
    """A whole cluster, which is held fixed as the first half of a bisection if ``used``."""

    used: Scalar
    statistics: PyTree  #: of one atom
    size: Scalar
    num_seeds: int  #: the second half starts from this many of the first rows of each sample


def _two_rows(u: Array, valid: Array, valid_before: Array) -> Annotated[Array, "2 rows"]:
    """Flag two different valid rows, which ``u`` picks uniformly from those of all the devices."""
    count = devices.total(valid.sum())
    first = (u[0] * count).astype(int)
    second = (first + 1 + (u[1] * (count - 1)).astype(int)) % jnp.maximum(count, 1)
    ranks = valid_before + devices.before(valid.sum())
    return (ranks == jnp.stack([first, second])[:, None]) & valid


def bisect(
    u: Array,
    family: Family,
    samples: Sequence[tuple[Rows, Array]],
    iterations: int,
    run: Array | None = None,
    anchor: Anchor | None = None,
) -> Bisection:
    """Fit two clusters to a few rows by variational EM, starting each from one of the rows.

    :param u: two uniform draws, which pick the starting rows.
    :param family: the prior of two atoms.
    :param samples: for each term, some rows and a flag for each. The rows that count come first and
        are flagged true; the rest are padding.
    :param run: this many consecutive rows choose their side together, which suits steps in time.
    :param anchor: if it is used, the rows can only leave it for a second, rare cluster.
    """
    valid = jnp.concatenate([flags for _, flags in samples])
    numbers, cuts = jnp.arange(len(valid)), np.cumsum([rows.size for rows, _ in samples])[:-1]
    copies = jnp.concatenate([rows.weighted(jnp.ones(rows.size)) for rows, _ in samples])

    def sum_over_runs(x: Array) -> Array:
        if run is None:
            return x
        runs = numbers // run
        return jax.ops.segment_sum(jnp.where(valid, x, 0.0).T, runs, len(runs))[runs].T

    def refine(carry: tuple, _: None) -> tuple[tuple, None]:
        """Fit the halves to the rows' shares, and then share the rows out again."""
        shares, _, law = carry
        weights = shares * copies
        parts = zip(samples, jnp.split(weights, cuts, 1), strict=True)
        statistics = reduce(
            family.merge, [family.expected_statistics(law, rows, w) for (rows, _), w in parts]
        )
        statistics = family.merge_devices(statistics)
        halves = Bisection(
            statistics, *devices.total((weights.sum(1), (entr(shares) * copies).sum()))
        )
        if anchor is not None:
            free, whole = (halves.statistics, halves.sizes), (anchor.statistics, anchor.size)
            held = select(anchor.used, put(free, 0, whole, axis=0), free)
            halves = Bisection(*held, halves.entropy)
        law = family.posterior(halves.statistics)
        logits = jnp.concatenate([law.expected_log_likelihood(rows) for rows, _ in samples], 1)
        logits = sum_over_runs(logits) + jnp.log1p(halves.sizes)[:, None]
        return (jnp.where(valid, jax.nn.sigmoid(logits - logits[::-1]), 0.0), halves, law), None

    valid_before = numbers if len(samples) == 1 else jnp.cumsum(valid) - 1
    seeds = sum_over_runs(_two_rows(u, valid, valid_before).astype(float)) * valid
    if anchor is not None:
        first_rows = np.concatenate(
            [np.arange(rows.size) < anchor.num_seeds for rows, _ in samples]
        )
        seeds = jnp.where(anchor.used, valid & first_rows, seeds)
    blank = Bisection(no_statistics(family, samples[0][0]), jnp.zeros(2), jnp.zeros(()))
    return lax.scan(refine, (seeds, blank, family), length=iterations)[0][1]
