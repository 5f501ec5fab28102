"""The filter of a semi-Markov chain in blocks of time, for an accelerator.

It is the scaled forward pass of ``hmm/chains.py``, floors and all, for the Markov chain whose state
is a pair of a state and an age. Its blocks start from guesses. Summaries would multiply the work by
the number of those pairs, and never pay. So where this filter is not provably right, the work is
done again step by step.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_bnp.models.hmm.chains import FLOOR, floors_are_negligible, scaled_pass
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hsmm.tables import DurationTable, FilteredAges
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import IMPOSSIBLE
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Scalar, Shape

# These bear only on speed and memory, and suit an H100 with four chains in a batch. A block has at
# least this many steps, and more to keep the masses of all the blocks to that many numbers.
_LEAST_STEPS, _MOST_MASSES = 128, 2**23
# Guesses take about five passes. So they need this many blocks in a sequence, and at most that many
# masses in a step of all the sequences, beyond which the passes cost more than the launches saved.
_FEWEST_BLOCKS, _MOST_MASSES_IN_A_STEP = 8, 2**17


def block_length(shape: Shape, table: DurationTable) -> int:
    """The steps in a block, for a shape of (sequences, steps, states). It is 0 if none pay."""
    (sequences, steps, size), ages = shape, table.ends.shape[1]
    masses = sequences * size * ages
    length = max(_LEAST_STEPS, ages, masses * steps // _MOST_MASSES)
    pays = steps >= _FEWEST_BLOCKS * length and masses <= _MOST_MASSES_IN_A_STEP
    return length if pays and policy.current().parallel_in_time else 0


def forward(chain: Chain, table: DurationTable, length: int) -> tuple[FilteredAges, Scalar]:
    """Filter the live steps of one sequence, and say whether the result is exact."""
    peaks, matrix = chain.emissions.max(1), jnp.exp(chain.transitions)
    emissions, precision = chain.emissions - peaks[:, None], jnp.finfo(matrix.dtype)
    reached, first = table.reaches > IMPOSSIBLE / 2, jnp.exp(table.reaches[:, :1])
    onward = jnp.concatenate([table.reaches[:, 1:], table.reaches[:, -1:] + table.stays], 1)
    ending, lasting = (
        jnp.where(reached, jnp.exp(x - table.reaches), 0.0) for x in (table.ends, onward)
    )

    def step(predicted: Array, emission: Array) -> tuple[Array, tuple]:
        predicted = predicted.reshape(2, *ending.shape)
        mass = predicted * jnp.exp(emission)[:, None] + (FLOOR + ending.size) * precision.tiny
        totals = mass.sum((1, 2))
        exits, aged = (mass * ending).sum(2) / totals[0], mass * lasting / totals[0]
        entries = matmul(exits, matrix)[..., None] * first
        after = jnp.concatenate([entries, aged[..., :-2], aged[..., -2:].sum(2, keepdims=True)], 2)
        kept = predicted[0].sum(1), predicted[0, :, 0], exits[0], mass[0, :, -1] / totals[0]
        return after.reshape(2, -1), (totals, kept)

    # The first row is the whole mass, and the second the part of it that came from floors.
    start = jnp.zeros((2, *ending.shape)).at[0, :, 0].set(jnp.exp(chain.initial) * first[:, 0])
    (totals, kept), settled = scaled_pass(step, start.reshape(2, -1), emissions, chain.live, length)
    predicted, entries, exits, oldest = (jnp.maximum(jnp.log(x), IMPOSSIBLE) for x in kept)
    scales = totals[:, 0]
    filtered = FilteredAges(
        levels=jnp.log(scales) + peaks,
        predicted=predicted,
        entries=entries - table.reaches[:, 0],
        exits=exits,
        oldest=jnp.where(reached[:, -1], oldest - table.reaches[:, -1], IMPOSSIBLE),
        emissions=emissions - jnp.log(scales)[:, None],
    )
    return filtered, settled & floors_are_negligible(totals, chain.live)
