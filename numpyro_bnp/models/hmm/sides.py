"""How a split divides the steps of a state in two.

The sides follow a two-state chain of their own, so that stretches of time stay whole. Its density
is known exactly, as the acceptance ratio of ``models/mixture/split_merge.py`` needs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.core.types import Key, PerRow, Scalar
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.mixture.rows import Launch, Sides
from numpyro_bnp.ops import devices, threefry
from numpyro_bnp.ops.chunks import select
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.special import betaln

#: Each split picks one run length at random, with the matching probability that a step takes the
#: other side from the step before. Its launch keeps that many consecutive steps on one side.
RUN_LENGTHS, _SWITCH_PROBABILITIES = (1, 4, 16, 32), np.array([0.5, 0.15, 0.03, 0.005])


# A blind split gives each context a share of side 1, from a symmetric beta law. The context of a
# step is the side of the step before, or else that step's state. A third of these splits treat all
# those states as one, with a uniform share. The rest tell them apart, forwards or backwards in
# time, with shares near 0 or 1. Those divide a state whose past predicts its future.
_DECISIVE = 0.1


def _previous(x: Array, outside: int) -> Array:
    return jnp.roll(x, 1, 1).at[:, 0].set(outside)


def _log_prob_blind(sides: Array, states: Array, size: int) -> Scalar:
    """The log probability of ``sides`` under a blind split, summed over its kinds and shares."""
    contexts = jnp.where(sides < 2, sides, 2 + states)
    before, after = _previous(contexts, 2 + size), _previous(contexts[:, ::-1], 2 + size)[:, ::-1]
    blank = jnp.zeros((2, 3 + size, 3), jnp.int32)
    counts = blank.at[np.arange(2)[:, None, None], jnp.stack([before, after]), sides].add(1)
    counts = devices.total(counts[..., :2]).astype(float)
    pooled = jnp.concatenate([counts[0, :2], counts[0, 2:].sum(0, keepdims=True)]) + 1
    apart = betaln(*jnp.moveaxis(counts + _DECISIVE, 2, 0)) - betaln(_DECISIVE, _DECISIVE)
    return jax.nn.logsumexp(jnp.append(apart.sum(1), betaln(*pooled.T).sum())) - np.log(3)


def chain_sides(
    key: Key,
    states: Array,
    size: int,
    parallel: bool,
    present: PerRow,
    odds: PerRow,
    launch: Launch,
) -> Sides:
    """Draw the sides for a split, or score the present ones for a merge.

    :param states: shaped (sequences, steps), with ``size`` beyond the end of a sequence.
    :param present: each step's side, or 2 for the steps of other states, which break the chain.
    """
    present, (share_key, kind_key, key) = present.reshape(states.shape), threefry.split(key, 3)
    in_pair, everywhere = present < 2, jnp.ones(states.shape, bool)
    odds = jnp.where(in_pair, odds.reshape(states.shape), 0.0)
    changes, length = devices.total(((_previous(present, 2) + present == 1).sum(), launch.num_rows))
    assumed = jnp.asarray(_SWITCH_PROBABILITIES)[launch.run_choice]
    switch = jnp.where(launch.from_present, (changes + 0.5) / (length + 1), assumed)

    def chain(logits: Array, odds: Array, in_pair: Array) -> Chain:
        """``logits`` are those of side 1 after side 0, side 1 and another state."""
        matrix = jnp.c_[jax.nn.log_sigmoid(jnp.c_[-logits, logits]), jnp.zeros(3)]
        sides = jnp.where(in_pair, jnp.minimum(jnp.stack([-odds, odds]), 0.0), -jnp.inf)
        emissions = jnp.stack([*sides, jnp.where(in_pair, -jnp.inf, 0.0)], -1)
        return Chain(matrix[2], matrix, emissions, everywhere)

    informed = chain(jnp.log(switch / (1 - switch)) * np.array([1, -1, 0]), odds, in_pair)

    def draw() -> Array:
        kind = (3 * open_uniform(kind_key)).astype(int)
        decisive = jnp.where(kind == 0, 1.0, _DECISIVE)
        logits = LogitBeta(decisive, decisive, 0.0).sample(share_key, (3 + size,))
        backwards = launch.blind & (kind == 2)
        mine, beside = select(backwards, (in_pair[:, ::-1], states[:, ::-1]), (in_pair, states))
        context = jnp.where(kind == 0, 0, _previous(beside, size))
        entering = jnp.where(_previous(mine, False), 0.0, logits[2 + context])
        source = select(launch.blind, chain(logits[:3].at[2].set(0), entering, mine), informed)
        sides = chains.sample(devices.own(key), source, parallel)
        return jnp.where(backwards, sides[:, ::-1], sides).astype(present.dtype)

    sides = lax.cond(launch.split, draw, lambda: present)
    log_transitions = informed.transitions[_previous(sides, 2), sides]
    log_transitions -= chains.log_prob_steps(informed, parallel)
    signed = np.array([1, -1])[:, None, None] * (2 * sides - 1) * odds
    fits = (jnp.minimum(signed, 0.0) + log_transitions).sum((1, 2))
    blind = _log_prob_blind(sides, states, size) / devices.count()
    return Sides(sides.ravel(), jnp.append(fits, blind))
