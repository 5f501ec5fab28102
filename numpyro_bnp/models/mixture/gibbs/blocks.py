"""Sequential allocation in growing blocks, whose rows choose their sides side by side.

A block is scored by the predictors of the rows before it, so the number of steps grows only as the
logarithm of the number of rows. Dealing one by one would also let each row learn its group's shares
of the sides from the block's other rows. Without that, the proposal would stray further with each
group and block, and no split of many groups would succeed. So each group's shares take one of two
values, which stand for their beta law, and are summed out of the proposal's density.

This form of the proposal of Dahl and Newcomb (2022) is this package's own.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.predictor import scores
from numpyro_bnp.core.summaries import no_statistics
from numpyro_bnp.models.mixture.gibbs.allocation import Deal, GroupedUrn, Queue
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.types import Key, PerRow, Scalar

# The move is exact for any of these numbers.
# A block has one row for each so many that came before it. Smaller blocks take more steps, and come
# nearer to dealing in turn.
_EARLIER_ROWS = 2
# Every step does the work of the longest block. That has this share of all the rows, within the
# next two limits.
_LONGEST_SHARE, _FEW_ROWS, _LONGEST = 0.125, 64, 2**14


def two_shares(weights: Annotated[Array, "groups 2"]) -> tuple[Array, Array]:
    """The Gauss rule of two points for shares with the law ``Beta(weights)``.

    It has the same first three moments, so up to three rows take sides just as in a Polya urn.

    :return: the log probability of each point, shaped (groups, points), and its log shares, shaped
        (groups, points, sides).
    """
    total, raised = weights.sum(1, keepdims=True), weights + 1
    root = jnp.sqrt(raised.prod(1, keepdims=True) / (total + 1))
    high, low = (raised + root) / (total + 2), weights * raised / ((total + 1) * (raised + root))
    masses = jnp.log(weights) + jnp.log1p(total * root / (raised + root))
    shares = jnp.where(np.eye(2, dtype=bool), high[:, None], low[:, None])
    return masses - _log_sum(masses)[:, None], jnp.log(shares)


def _log_sum(x: Array) -> Array:
    """``logsumexp`` along a last axis of two, in a form that needs no kernel of its own."""
    return jnp.logaddexp(x[..., 0], x[..., 1])


def _choose(
    key: Key, fits: Annotated[Array, "rows 2"], groups: PerRow, urn: GroupedUrn, given: PerRow
) -> tuple[PerRow, Annotated[Array, "groups"]]:
    """Draw a block's sides where ``given`` is -1, and find each group's log probability of them.

    :param fits: each row's log density on each side.
    :param groups: that of each row, or -1 for a row that does not count.
    """
    size = len(urn.counts)
    u_point, u_side = jnp.split(open_uniform(key, (size + len(groups),)), [size])
    log_masses, log_shares = two_shares(urn.counts + urn.borrowed)
    joint = log_shares[groups] + (fits - _log_sum(fits)[:, None])[:, None]
    evidence = _log_sum(joint)
    points = log_masses + jax.ops.segment_sum(evidence, groups, size)
    points -= _log_sum(points)[:, None]
    log_probs = joint - evidence[..., None]
    on_second = (jnp.log(u_point) < points[:, 1])[groups]
    drawn = jnp.log(u_side) < jnp.where(on_second, log_probs[:, 1, 1], log_probs[:, 0, 1])
    sides = jnp.where(given < 0, drawn, given)
    chosen = jnp.where(sides[:, None] > 0, log_probs[..., 1], log_probs[..., 0])
    return sides, _log_sum(points + jax.ops.segment_sum(chosen, groups, size))


def deal_in_blocks(
    key: Key, term: MixtureRows, prior: Family, queue: Queue, urn: GroupedUrn
) -> Deal:
    """Deal the two anchors, and then each block given all those before it."""
    size = term.rows.size
    longest = int(np.clip(_LONGEST_SHARE * size, min(size, _FEW_ROWS), _LONGEST))

    def step(carry: tuple) -> tuple:
        start, sides, urn, statistics, log_prob = carry
        length = jnp.where(start == 0, 2, jnp.clip(start // _EARLIER_ROWS, 1, longest))
        places, end = start + jnp.arange(longest), jnp.minimum(start + length, queue.length)
        rows, inside = take_rows(term.rows, queue.numbers[places]), places < end
        groups = jnp.where(inside, 0 if rows.group is None else rows.group, -1)
        predictors = jax.vmap(type(prior).predictor, out_axes=-1)(prior.posterior(statistics))
        fits = jax.vmap(lambda row: scores(predictors, row)[0])(rows)
        new, log_probs = _choose(fold_in(key, start), fits, groups, urn, sides[places])
        joins = ((new == np.arange(2)[:, None]) & inside).astype(float)
        added = jax.ops.segment_sum(joins.T, groups, len(urn.counts))
        return (
            end,
            sides.at[jnp.where(inside, places, size)].set(new, mode="drop"),
            urn.seated_together(added),
            prior.merge(statistics, prior.statistics(rows, joins)),
            log_prob + jnp.where(added.any(1) & (start > 0), log_probs, 0.0).sum(),
        )

    def goes_on(carry: tuple) -> Scalar:
        return carry[0] < queue.length

    first = jnp.zeros_like(queue.length), queue.sides, urn, no_statistics(prior, term.rows)
    _, sides, urn, statistics, log_prob = lax.while_loop(goes_on, step, (*first, jnp.zeros(())))
    return Deal(sides, urn.counts, statistics, log_prob - queue.anchor_odds(sides))
