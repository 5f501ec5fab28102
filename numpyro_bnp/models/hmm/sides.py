"""How a split divides the steps of a state between two sides, and the density of that proposal.

The sides are the path of a small Markov chain, so that stretches of time can stay whole. Its states
are side 0, side 1, and 2 for the steps of all the other states, which cannot change. A split is of
one of two kinds, as in ``models/mixture/gibbs/sides.py``.

An *informed* split draws the path given each step's odds under the launch, with a fixed probability
of changing sides from one step to the next.

A *blind* split ignores the data. It draws a step's side by a coin, whose bias depends on the step's
*context*. If the step before is also being divided, the context is its side. Otherwise it is that
step's state. Each context's bias is drawn from a symmetric beta law, in one of three equally likely
ways:

0. All the other states are one context, and the biases are uniform.
1. Each state is its own context, and the biases are near 0 or 1. This can divide a state according
   to where the chain came from.
2. The same, backwards in time. This can divide a state according to where the chain goes next.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.mixture.rows import Launch, Sides
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import any_in_batch, select
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.special import betaln
from numpyro_bnp.types import Key, PerRow, Scalar

BySequence = Annotated[Array, "sequences steps"]

# The move is exact for any of these numbers. They bear on how often it succeeds.
#: Each attempt picks one of these lengths, and fits its launch with that many consecutive steps
#: tied to one side. They range from states that alternate to states that persist.
RUN_LENGTHS = 1, 4, 16, 32
# For each run length, the probability that an informed split changes sides at a step.
_SWITCH_PROBABILITIES = np.array([0.5, 0.15, 0.03, 0.005])
# Both parameters of the beta law of a bias that is near 0 or 1.
_DECISIVE = 0.1


def _previous(x: BySequence, before_start: int) -> BySequence:
    return jnp.roll(x, 1, 1).at[:, 0].set(before_start)


def _small_chain(logits: Annotated[Array, "3"], odds: BySequence, in_pair: BySequence) -> Chain:
    """The chain of the sides.

    :param logits: the log odds of side 1 after side 0, after side 1, and after another state.
    :param odds: each step's own log odds for side 1.
    """
    matrix = jnp.c_[jax.nn.log_sigmoid(jnp.c_[-logits, logits]), jnp.zeros(3)]
    sides = jnp.where(in_pair, jnp.minimum(jnp.stack([-odds, odds]), 0.0), -jnp.inf)
    emissions = jnp.stack([*sides, jnp.where(in_pair, -jnp.inf, 0.0)], -1)
    return Chain(matrix[2], matrix, emissions, jnp.ones(in_pair.shape, bool))


def _blind_chain(
    key: Key, way: Scalar, states: BySequence, size: int, in_pair: BySequence
) -> Chain:
    """Draw the biases of a blind split, and give its chain. For way 2, time must be reversed."""
    concentration = jnp.where(way == 0, 1.0, _DECISIVE)
    logits = LogitBeta(concentration, concentration, 0.0).sample(key, (3 + size,))
    after_side, after_state = logits[:2], logits[2:]
    # The small chain does not know which state a stretch follows, so that bias enters as the odds
    # of the stretch's first step.
    context = jnp.where(way == 0, 0, _previous(states, size))
    odds = jnp.where(_previous(in_pair, False), 0.0, after_state[context])
    return _small_chain(jnp.append(after_side, 0.0), odds, in_pair)


def _log_prob_blind(sides: BySequence, states: BySequence, size: int) -> Scalar:
    """The log probability of ``sides`` under a blind split, summed over its ways and biases."""
    # Contexts 0 and 1 are the sides, the next are the states, and the last is a sequence's end.
    contexts = jnp.where(sides < 2, sides, 2 + states)
    before, after = _previous(contexts, 2 + size), _previous(contexts[:, ::-1], 2 + size)[:, ::-1]
    blank = jnp.zeros((2, 3 + size, 3), jnp.int32)  # by direction of time, context and side
    counts = blank.at[np.arange(2)[:, None, None], jnp.stack([before, after]), sides].add(1)
    counts = devices.total(counts[..., :2]).astype(float)
    pooled = jnp.concatenate([counts[0, :2], counts[0, 2:].sum(0, keepdims=True)])
    uniform = betaln(*(pooled + 1).T).sum()
    decisive = betaln(*jnp.moveaxis(counts + _DECISIVE, 2, 0)) - betaln(_DECISIVE, _DECISIVE)
    return jax.nn.logsumexp(jnp.append(decisive.sum(1), uniform)) - np.log(3)


def chain_sides(
    key: Key,
    states: BySequence,
    size: int,
    parallel: bool,
    present: PerRow,
    odds: PerRow,
    launch: Launch,
) -> Sides:
    """Draw the sides for a split, or score the present ones for a merge.

    :param states: the present path, with ``size``, the number of states, beyond a sequence's end.
    :param present: each step's side, or 2 for the steps of other states.
    :param odds: each step's log odds for side 1 under the launch.
    """
    present, (bias_key, way_key, key) = present.reshape(states.shape), split_key(key, 3)
    in_pair = present < 2
    odds = jnp.where(in_pair, odds.reshape(states.shape), 0.0)
    # If the launch is the two states as they are, so is the rate at which the sides change.
    changes, length = devices.total(((_previous(present, 2) + present == 1).sum(), launch.num_rows))
    assumed = jnp.asarray(_SWITCH_PROBABILITIES)[launch.run_choice]
    switch = jnp.where(launch.from_present, (changes + 0.5) / (length + 1), assumed)
    informed = _small_chain(jnp.log(switch / (1 - switch)) * np.array([1, -1, 0]), odds, in_pair)

    def draw() -> Array:
        way = (3 * open_uniform(way_key)).astype(int)
        backwards = launch.blind & (way == 2)
        path, members = select(backwards, (states[:, ::-1], in_pair[:, ::-1]), (states, in_pair))
        chain = select(launch.blind, _blind_chain(bias_key, way, path, size, members), informed)
        sides = chains.sample(devices.own(key), chain, parallel)
        sides = jnp.where(backwards, sides[:, ::-1], sides).astype(present.dtype)
        return jnp.where(launch.split, sides, present)

    sides = lax.cond(any_in_batch(launch.split), draw, lambda: present)
    log_transitions = informed.transitions[_previous(sides, 2), sides]
    log_transitions -= chains.log_prob_steps(informed, parallel)
    either_way = np.array([1, -1])[:, None, None] * (2 * sides - 1) * odds
    log_informed = (jnp.minimum(either_way, 0.0) + log_transitions).sum((1, 2))
    # The caller adds up the devices' results, and this one already covers them all.
    log_blind = _log_prob_blind(sides, states, size) / devices.count()
    return Sides(sides.ravel(), jnp.append(log_informed, log_blind))
