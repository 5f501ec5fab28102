"""The times that a state would have followed itself, before each change to another.

Given those unseen *returns*, the transitions have the closed forms of an ordinary Markov chain
(Johnson and Willsky 2013).
"""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.hmm.transitions import MOST_STAYS
from numpyro_bnp.models.hsmm.rows import SegmentRows
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.draws import log_gamma
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.types import AtomCounts, Key

# More returns than this are drawn from a normal law, since JAX's Poisson sampler loses accuracy.
# The skewness that this ignores is at most 0.01.
_MANY_RETURNS = 1e4
# The log of the factor beyond MOST_STAYS is capped here, so that its code still fits in a float32.
_MOST_LOG_EXCESS = 1e6


def draw_returns(key: Key, changes: AtomCounts, log_odds: Array, in_logs: bool = False) -> Array:
    """For each state, the sum of a geometric number of returns for each of its ``changes``.

    :param log_odds: those of a return against a change.
    :param in_logs: whether to store a number beyond ``MOST_STAYS`` by its log, as described there.
        Otherwise it is capped.
    """
    (gamma_key, poisson_key, normal_key), total = split_key(key, 3), changes.sum(-1)
    # A sum of geometric variables is Poisson, at a rate that is a gamma variable times the odds.
    log_gammas = log_gamma(gamma_key, jnp.maximum(total, 1))
    log_rates = jnp.where(total > 0, log_gammas + log_odds, -jnp.inf)
    rates = jnp.minimum(jnp.exp(log_rates), MOST_STAYS)
    few = random.poisson(poisson_key, jnp.minimum(rates, _MANY_RETURNS))
    many = jnp.round(rates + jnp.sqrt(rates) * random.normal(normal_key, rates.shape))
    if in_logs:
        many *= 1 + jnp.clip(log_rates - math.log(MOST_STAYS), 0, _MOST_LOG_EXCESS)
    return jnp.where(rates < _MANY_RETURNS, few, many)


def prior_of_changes(clusters: Clusters, term: SegmentRows) -> tuple[Array, Array]:
    """The Dirichlet parameters of the transitions, and each row's sum without its own state."""
    hierarchy, name = clusters.hierarchy, term.measure.name
    base = hierarchy.parent_log_weights(name, hierarchy.log_weights)
    prior = hierarchy.levels[name].process.parameters(base)
    return prior, jnp.where(np.eye(term.measure.truncation), 0.0, prior).sum(-1)


class RedrawReturns(Move):
    """Draws the returns with each state's chance of one integrated out.

    The data say nothing of that chance. Johnson and Willsky (2013) draw it and the returns in turn,
    but the two hold each other in place, and the concentration with them.

    This move is this package's own. It is a blocked Gibbs step on their auxiliary variables: it
    draws the chance given the changes alone, and then the returns given the chance.
    """

    name, stage = "unseen returns", Stage.GIVEN_WEIGHTS
    counter_suffixes = ()
    site: str

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[name := structure.terms[self.site]]
        shared = node.has_children or node.guests or list(structure.terms.values()).count(name) > 1
        if shared or structure.row_sites:
            return f"something else draws from {name}, or the rows are sharded"
        return node.weights_obstacle

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, drawn = cast(SegmentRows, clusters.terms[self.site]), partition.labels[self.site]
        prior, others = prior_of_changes(clusters, term)
        stays, leaves = log_gamma(keys(), jnp.stack([linalg.diagonal(prior), others]))
        returns = draw_returns(keys(), term.changes(drawn.labels), stays - leaves, in_logs=True)
        labels = partition.labels | {self.site: drawn._replace(returns=returns)}
        return partition._replace(labels=labels), {}
