"""What a measure learns from its rows: counts and sufficient statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import Arrays, AtomCounts, PerRow, PyTree, Scalar

# A histogram of the sizes of local groups has its bins at equal steps of log(1 + size). They lie
# 28% apart and reach 7 million, and a size is shared between its two neighbours. Saved fits hold
# these bins, so they must not change.
_BIN_WIDTH = 0.25
_BIN_SIZES = np.expm1(_BIN_WIDTH * np.arange(64))


class Summary(NamedTuple):
    """All that one measure learns from the rows that draw directly from it.

    A variational fit keeps nothing for each group of a local measure. That measure's ``counts`` are
    totals by the group of its parent, and its ``statistics`` come from :func:`local_totals`.

    :param counts: how often each atom was drawn, with the atoms along the last axis.
    :param statistics: the family's statistics, with a leading axis of slots. It is ``None`` for a
        child, or without conjugacy.
    """

    counts: AtomCounts
    statistics: PyTree


Summaries = dict[str, Summary]  #: by measure


def no_statistics(family: Family, rows: Rows) -> PyTree:
    """The statistics of no rows, for each atom of a flat family."""
    shapes = jax.eval_shape(
        lambda row: family.statistics(row, jnp.zeros((*family.batch_shape, 1))),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), rows),
    )
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)


def combine(
    family: Family | None, a: Summary, b: Summary, factors: tuple[ArrayLike, ArrayLike]
) -> Summary:
    """The weighted sum of two summaries."""
    if family is None or a.statistics is None:
        return jax.tree.map(lambda x, y: factors[0] * x + factors[1] * y, a, b)
    counts = factors[0] * a.counts + factors[1] * b.counts
    parts = (family.rescale(s.statistics, f) for s, f in zip((a, b), factors, strict=True))
    return Summary(counts, family.merge(*parts))


def local_totals(tables: AtomCounts, group_sizes: PerRow) -> Arrays:
    """Totals over the groups of a local measure: their tables, and a histogram of their sizes.

    Its concentration can be updated from these alone, so nothing is stored for each group.
    """
    spots = jnp.minimum(jnp.log1p(group_sizes) / _BIN_WIDTH, len(_BIN_SIZES) - 1)
    shares = jnp.maximum(1 - jnp.abs(spots[:, None] - np.arange(len(_BIN_SIZES))), 0.0)
    histogram = jnp.where(group_sizes[:, None] > 0, shares, 0.0).sum(0)  # the rest may be padding
    return {"tables": tables, "lengths": histogram}


def log_prob_local(child: Child, totals: Arrays) -> Scalar:
    """The log likelihood of the groups' shared concentration, given :func:`local_totals`."""
    histogram = totals["lengths"]
    mean_tables = totals["tables"].sum() / floored(histogram.sum())
    return (histogram * child.log_prob_tables(mean_tables, _BIN_SIZES)).sum()
