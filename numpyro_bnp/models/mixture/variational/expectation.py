"""One variational pass over the rows of a mixture: the label update of Blei and Jordan (2006)."""

from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from numpyro_bnp.core.protocols.terms import Expectation, Means
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import Summary, combine
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.draws import categorical
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored
from numpyro_bnp.runtime import memory
from numpyro_bnp.types import AtomsByRows, PerRow

# Multiples of this, modulo 1, cover the unit interval evenly. They start again after a Fibonacci
# number of rows, where they nearly repeat, and before float32 would lose their fractions.
_INVERSE_GOLDEN_RATIO, _PERIOD = 0.6180339887, 4181
# About what a search needs for each pair of atoms. It only decides when to refuse a truncation.
_BYTES_FOR_A_PAIR = 64


class Survey(NamedTuple):
    """What births, merges and deletions need to know of one term's rows."""

    slots: PerRow  #: a slot drawn from each row's q(label); -1 if the row is inactive
    scores: PerRow  #: each row's part of the ELBO, for one copy of it
    #: The entropy of the labels that merging two clusters would lose, summed over the rows whose
    #: likeliest cluster is the first. Every device holds the total over all devices.
    entropy: Annotated[Array, "slots atoms"]


def no_survey(term: MixtureRows) -> Survey:
    """An empty survey. It refuses a truncation whose pairs of atoms would not fit in memory."""
    size, pools = term.measure.truncation, term.measure.num_pools
    what, cure = f"Comparing all pairs of {size} atoms", "Lower truncation=, or pass moves=False."
    memory.require(what, _BYTES_FOR_A_PAIR * pools * size * size, cure)
    slots = jnp.full(term.rows.size, -1, jnp.int32)
    return Survey(slots, jnp.zeros(slots.shape), jnp.zeros((pools * size, size)))


def _survey(
    term: MixtureRows, chunk: Rows, numbers: PerRow, weights: AtomsByRows, log_probs: Array
) -> Survey:
    """The survey of one chunk, given its rows' numbers, their q(label) and their ELBOs."""
    measure, best = term.measure, weights.max(0)
    lost = xlogy(best + weights, best + weights) - xlogy(best, best) - xlogy(weights, weights)
    entropy = matmul(term.spread(chunk, (weights == best).astype(float)), lost.T)
    # These labels only choose rows for trial splits, so evenly spread numbers serve as uniforms.
    u = ((numbers % _PERIOD) * _INVERSE_GOLDEN_RATIO + 0.5) % 1
    slots = measure.slots(chunk.group, categorical(u, jnp.log(weights)))
    return Survey(jnp.where(best > 0, slots, -1), log_probs / floored(weights.sum(0)), entropy)


def expect_rows(term: MixtureRows, means: Means, marginals: Array | None = None) -> Expectation:
    """One pass: the rows' part of the ELBO, and their expected counts and statistics.

    :param marginals: each row's q(label), shaped (rows, atoms), if the caller has already found it.
        The objective is then left at zero.
    """
    law, surveying = means.law, means.surveying
    zeros = jnp.zeros(term.measure.group_log_weights.shape)
    blank = Summary(zeros, jax.tree.map(jnp.zeros_like, means.statistics))

    def step(carry: tuple, inputs: tuple, fresh: PerRow) -> tuple:
        (elbo, summary, survey), (chunk, numbers, given_marginals) = carry, inputs
        active = term.active(chunk) & fresh
        if given_marginals is None:
            weights, log_probs = term.responsibilities(chunk._replace(active=active), law)
        else:
            weights, log_probs = given_marginals.T * active, jnp.zeros(())
        frozen = lax.stop_gradient(chunk)
        summary = combine(law, summary, term.summarize(frozen, weights, law), (1.0, 1.0))
        if surveying is not None:
            # Only this chunk's slots pass through lax.cond, which would copy those of all the rows.
            none = Survey(
                jnp.full_like(numbers, -1), jnp.zeros(numbers.shape), jnp.zeros_like(survey.entropy)
            )
            found = weights, lax.stop_gradient(log_probs)
            new = lax.cond(surveying, partial(_survey, term, frozen, numbers, *found), lambda: none)
            survey = Survey(
                survey.slots.at[numbers].max(new.slots),
                survey.scores.at[numbers].add(new.scores),
                survey.entropy + new.entropy,
            )
        # Kahan summation: a float32 total over millions of rows would lose whole nats.
        addend = log_probs.sum() - elbo[1]
        total = elbo[0] + addend
        return (
            (total, lax.stop_gradient((total - elbo[0]) - addend)),
            lax.stop_gradient(summary),
            survey,
        )

    survey = None if surveying is None else no_survey(term)
    rows, zero = (term.rows, jnp.arange(term.rows.size, dtype=jnp.int32), marginals), jnp.zeros(())
    start = (zero, zero), blank, survey
    (elbo, _), summary, survey = fold_rows(step, start, rows, term.pass_width(expecting=True))
    if survey is not None:
        survey = survey._replace(entropy=devices.total(survey.entropy))
    return Expectation(elbo, Summary(summary.counts, None), summary.statistics, {}, survey)
