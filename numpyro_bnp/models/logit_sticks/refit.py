"""The order and the variational law of the sticks, after an edit of the clusters.

A stick sees the rows of all the later clusters, so an edit leaves the old sticks far from their
best. Gradient steps would take much longer to mend that than a proposal is given.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.core.protocols.proposals import Fitted, is_cluster
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.models.logit_sticks.regressions import Modes, Regressions
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.mixture.variational.edits import Edit
from numpyro_bnp.ops import devices, linalg, rprop, sticks
from numpyro_bnp.ops.chunks import fold_rows, map_rows
from numpyro_bnp.ops.draws import categorical, open_uniform
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.special import floored
from numpyro_bnp.types import AtomsByRows, PerAtom, PerRow, PyTree, Scalar

# The steps of Rprop from Laplace's approximation, each of which is a pass over the rows. They can
# move a coefficient by several units and then settle. They bear only on how good a proposal is.
_STEPS = 40

#: The means and the log scales of the coefficients, each shaped (sticks, features).
Law = tuple[Array, Array]


class Cut(NamedTuple):
    """A plane through the mean features of an atom's rows. Those beyond it go to another atom."""

    atom: int
    other: int
    direction: Annotated[np.ndarray, "features"]


def mean_field(regressions: Regressions, modes: Modes) -> Law:
    """The independent normals that are nearest to Laplace's approximation."""
    roots = linalg.matmul(modes.tril.mT, linalg.inverse_tril(regressions.scale_tril))
    return regressions.site(modes.mean), -jnp.log(jnp.square(roots[:-1]).sum(1)) / 2


def _centres(regressions: Regressions, labels: PerRow) -> Annotated[Array, "atoms features"]:
    """The mean features of each atom's rows."""
    x = jnp.c_[jnp.ones(len(labels)), regressions.design] * regressions.active[:, None]
    totals = devices.total(jax.ops.segment_sum(x, labels, regressions.size))
    return totals[:, 1:] / floored(totals[:, :1])


def _leverages(regressions: Regressions, labels: PerRow) -> PerAtom:
    """How far each atom's mean features lie from those of all the rows, in their own metric."""
    x = regressions.design * regressions.active[:, None]
    tril = linalg.cholesky(devices.total(linalg.matmul(x.T, x)) + np.eye(x.shape[1]))
    standard = linalg.matmul(_centres(regressions, labels), linalg.inverse_tril(tril).T)
    return jnp.square(standard).sum(1)


def _best_order(
    regressions: Regressions, labels: PerRow, sizes: PerAtom, places: PerAtom
) -> tuple[PerAtom, Modes]:
    """The one of three orders that makes the labels likeliest, by Laplace's approximation.

    The clusters keep their ``places``, or go by size, or go from the outside inwards. In that last
    order each lies at the edge of those that are left, where a plane can cut it off.
    """

    def fit(order: PerAtom) -> tuple[Scalar, Modes]:
        renumbered = jnp.argsort(order)[labels]
        modes = regressions.approximate(renumbered)
        evidence = regressions.log_joint(renumbered, modes.mean) - linalg.log_det(modes.tril)
        return jnp.nan_to_num(evidence.sum(), nan=-jnp.inf), modes

    ranks = jnp.stack([places, -sizes, -_leverages(regressions, labels)])
    orders = jnp.argsort(jnp.where(is_cluster(sizes), ranks, jnp.inf))
    evidences, modes = lax.map(fit, orders)
    return take_rows((orders, modes), jnp.argmax(evidences))


def _mean_log_weights(law: Law, features: Annotated[Array, "rows features"]) -> AtomsByRows:
    """A lower bound on the mean log weights, by the tilted bound of Knowles and Minka (2011).

    It is tight for narrow laws, and in both far tails.
    """
    mean = linalg.matmul(features, law[0].T)
    half_variance = linalg.matmul(jnp.square(features), jnp.exp(2 * law[1]).T) / 2
    tilt = jax.nn.sigmoid(mean)
    left = -(tilt**2) * half_variance - jax.nn.softplus(mean + (1 - 2 * tilt) * half_variance)
    return sticks.assemble(mean + left, left).T


def _polish(
    regressions: Regressions,
    terms: list[MixtureRows],
    log_likelihood: Callable[[MixtureRows, Rows], AtomsByRows],
    law: Law,
) -> Law:
    """Raise the ELBO over the sticks' law and the labels, with the atoms held.

    Laplace's approximation is poor for a stick that separates its rows, as that of the last cluster
    always does. Its draws would often cost more than a merge gains.
    """
    whitening = linalg.inverse_tril(regressions.scale_tril)

    def loss(law: Law, carry: None, _: Scalar) -> tuple[Scalar, None]:
        def add(term: MixtureRows, total: Scalar, chunk: Rows, fresh: PerRow) -> Scalar:
            joint = log_likelihood(term, chunk) + _mean_log_weights(law, chunk.weight_features)
            scores = jnp.where(term.active(chunk) & fresh, jax.nn.logsumexp(joint, 0), 0.0)
            return total + chunk.weighted(scores).sum()

        fit = sum(fold_rows(partial(add, t), jnp.zeros(()), t.rows, t.width) for t in terms)
        squares = jnp.square(linalg.matmul(law[0], whitening.T) - regressions.prior_mean)
        variances = jnp.exp(2 * law[1]) * jnp.square(whitening).sum(0)
        return ((squares + variances) / 2 - law[1]).sum() - devices.count() * fit, carry

    return rprop.descend(loss, law, None, _STEPS)[0]


def refit(fitted: Fitted, _: None, edit: Edit, statistics: PyTree, cut: Cut) -> tuple[PerAtom, Law]:
    """A good order for the atoms that an edit makes, and the sticks' law in that order.

    :param statistics: those of the new atoms. Without any, an atom is taken to be like its source.
    :param cut: it does nothing if its two atoms are the same.
    """
    clusters, measure = fitted.clusters, fitted.clusters.measure
    terms, regressions = (
        cast(list[MixtureRows], [*clusters.terms.values()]),
        Regressions.of(clusters),
    )
    sizes = (fitted.summaries[measure.name].counts[edit.sources] * edit.shares).sum(1)
    atoms = None if statistics is None else measure.flat_family.posterior(statistics)

    def log_likelihood(term: MixtureRows, chunk: Rows) -> AtomsByRows:
        found = term.log_likelihood(chunk, atoms)
        found = found[edit.sources[:, 0]] if atoms is None else found
        return jnp.where(is_cluster(sizes)[:, None], found, -jnp.inf)

    def draw(term: MixtureRows, pair: tuple[Rows, PerRow]) -> PerRow:
        """Each new atom has the present weights of its sources."""
        old = measure.log_weights_at(pair[0].weight_features).T
        log_weights = jax.nn.logsumexp(old[edit.sources] + jnp.log(edit.shares)[..., None], 1)
        return categorical(pair[1], log_weights + log_likelihood(term, pair[0]))

    # The labels only choose an order and a place to start, so any fixed key serves.
    pairs = [(term.rows, open_uniform(random.key(0), (term.rows.size,))) for term in terms]
    labels = jnp.concatenate(
        [map_rows(partial(draw, t), pair, t.width) for t, pair in zip(terms, pairs, strict=True)]
    )
    labels = jnp.where(labels == cut.other, cut.atom, labels)
    offsets = regressions.design - _centres(regressions, labels)[cut.atom]
    beyond = linalg.matvec(offsets, jnp.asarray(cut.direction)) > 0
    labels = jnp.where((labels == cut.atom) & beyond, cut.other, labels)
    order, modes = _best_order(regressions, labels, sizes, jnp.asarray(edit.sources[:, 0]))
    law = mean_field(regressions, modes)
    return order, _polish(regressions, terms, lambda *x: log_likelihood(*x)[order], law)
