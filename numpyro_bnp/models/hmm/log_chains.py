"""The recursions of one hidden Markov chain in log space, where nothing underflows.

Given the filtered laws, the path is a Markov chain backwards in time. Smoothing, sampling and the
best path all follow those backward transitions. ``blocks`` says how to loop over time.

These are the forward-backward and Viterbi algorithms (Rabiner 1989), and forward filtering with
backward sampling (Chib 1996).
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_bnp.models.hmm.scans import Blocks, Guesses, Recursion, Summaries
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.draws import invert
from numpyro_bnp.ops.linalg import matmul, matvec
from numpyro_bnp.ops.special import finite_or_zero, floored
from numpyro_bnp.types import Scalar


class Chain(NamedTuple):
    """The log weights of one sequence, which need not be normalised."""

    initial: Annotated[Array, "states"]
    transitions: Annotated[Array, "from to"]
    emissions: Annotated[Array, "steps states"]
    live: Annotated[Array, "steps"]  #: true until the sequence ends

    @property
    def followed(self) -> Array:
        """Which steps have a successor."""
        return jnp.append(self.live[1:], False)

    @property
    def last(self) -> Scalar:
        return jnp.maximum(self.live.sum() - 1, 0)


class Smoothed(NamedTuple):
    """The posterior of one path. Steps beyond the end of the sequence contribute zeros."""

    steps: Annotated[Array, "steps"]  #: the log density of each step given those before it
    marginals: Annotated[Array, "steps states"]
    counts: Annotated[Array, "from to"]  #: the expected transitions


def _subtract(x: Array, level: Array) -> Array:
    """``x - level``, but ``-inf`` rather than NaN where both are ``-inf``."""
    return x - finite_or_zero(level)


def forward(
    chain: Chain, blocks: Blocks, total: Callable[..., Array] = logsumexp
) -> tuple[Array, Array]:
    """Each step's log density given those before it, and its filtered log probabilities.

    It makes no guesses, since the log mass of a most unlikely state has a very long memory.

    :param total: ``jnp.max`` in place of the sum over paths gives Viterbi's recursion.
    """

    def normalised(x: Array) -> tuple[Array, Array]:
        level = total(x, axis=-1)
        return _subtract(x, level[..., None]), level

    def through(x: Array, matrix: Array) -> Array:
        return total(x[..., None] + matrix, axis=-2)

    # A carry is a filtered law and an offset, which matters only among the rows of a summary. It is
    # kept apart so that a row far below the others loses no precision.
    def centred(offsets: Array) -> Array:
        return _subtract(offsets, offsets.max())

    def step(before: tuple[Array, Array], emission: Array) -> tuple[tuple, tuple[Array, Array]]:
        filtered, level = normalised(through(before[0], chain.transitions) + emission)
        return (filtered, centred(before[1] + level)), (filtered, level)

    def apply(before: tuple[Array, Array], summary: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, level = normalised(before[0] + summary[1])
        # A level far from zero is coarsely rounded, so the weights may not quite sum to 1.
        filtered, rest = normalised(through(weights, summary[0]))
        return filtered, centred(before[1] + level + rest)

    peaks = chain.emissions.max(1)
    emissions = _subtract(chain.emissions, peaks[:, None])
    first, level = normalised(chain.initial + emissions[0])
    summaries = Summaries((jnp.log(jnp.eye(len(first))), jnp.zeros_like(first)), apply)
    later = Recursion(step, (first, jnp.zeros_like(level)), emissions, chain.live.at[0].set(False))
    filtered, levels = later.outputs(blocks, summaries)
    return jnp.where(chain.live, levels.at[0].set(level) + peaks, 0.0), filtered.at[0].set(first)


def _mass(logits: Array, axis: int) -> Array:
    return jnp.exp(_subtract(logits, logits.max(axis, keepdims=True)))


def follow(choices: Recursion, size: int, blocks: Blocks) -> Array:
    """The path of a recursion that carries one of ``size`` states. It is the same for any blocks.

    Each step maps states to states, and a summary is the composition of those maps.
    """
    summaries = Summaries(jnp.arange(size, dtype=jnp.int32), lambda state, after: after[state])
    return choices.outputs(blocks, summaries, Guesses(choices.start, lambda a, b, _: a == b))


def trace_back(
    chain: Chain, choose: Callable[[Array, tuple], Array], end: Array, inputs: tuple, blocks: Blocks
) -> Array:
    """The path that ends in ``end``, where ``choose(next state, a step's inputs)`` gives a state.

    Beyond the end of the sequence it stays in its last state.
    """

    def step(state: Array, x: tuple) -> tuple[Array, None]:
        # The carry serves as the output. A separate output makes XLA's CPU loop 20 times slower
        # beyond 2^18 steps.
        return choose(state, x), None

    choices = Recursion(step, end, inputs, chain.followed, reverse=True)
    return jnp.where(chain.followed, follow(choices, len(chain.initial), blocks), end)


def sample_back(
    chain: Chain, filtered: Annotated[Array, "steps states"], u: Array, blocks: Blocks
) -> Array:
    """Draw a path, with a uniform for each step."""

    def choose(state: Array, inputs: tuple) -> Array:
        filtered, u = inputs
        return invert(u, _mass(filtered + chain.transitions.T[state], -1))

    end = invert(u[chain.last], _mass(filtered[chain.last], -1))
    return trace_back(chain, choose, end, (filtered, u), blocks)


def best_path(chain: Chain, blocks: Blocks) -> Array:
    def choose(state: Array, inputs: tuple) -> Array:
        (scores,) = inputs
        return (scores + chain.transitions.T[state]).argmax(-1).astype(jnp.int32)

    scores = forward(chain, blocks, jnp.max)[1]
    end = scores[chain.last].argmax().astype(jnp.int32)
    return trace_back(chain, choose, end, (scores,), blocks)


def smooth(chain: Chain, blocks: Blocks) -> Smoothed:
    steps, filtered = forward(chain, blocks)
    size, end = len(chain.initial), jnp.exp(filtered[chain.last])

    def backward_matrix(filtered: Array) -> Array:
        """The probability of each state at this step (row), given each at the next (column)."""
        mass = _mass(filtered[..., None] + chain.transitions, -2)
        return mass / floored(mass.sum(-2, keepdims=True))

    def step(after: Array, filtered: Array) -> tuple[Array, Array]:
        marginal = matvec(backward_matrix(filtered), after)
        return marginal, marginal

    backward = Recursion(step, end, filtered, chain.followed, reverse=True)
    marginals = backward.outputs(blocks, Summaries(jnp.eye(size), matmul))
    marginals = jnp.where(chain.followed[:, None], marginals, end)
    marginals *= (chain.live / floored(marginals.sum(1)))[:, None]

    def add(counts: Array, pairs: tuple[Array, Array], fresh: Array) -> Array:
        filtered, after = pairs
        return counts + (backward_matrix(filtered) * (fresh[:, None] * after)[:, None]).sum(0)

    after = jnp.roll(marginals, -1, 0) * chain.followed[:, None]
    counts = fold_rows(add, jnp.zeros((size, size)), (filtered, after), size * size)
    return Smoothed(steps, marginals, counts)
