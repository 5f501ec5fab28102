"""Batches of hidden Markov chains, by the scaled recursions wherever those are provably right.

The scaled forward pass is fast, but may underflow. So it adds a small *floor* to every state's
mass, larger than all that underflow can lose, and each path then weighs at least what it should. It
also tracks the share of the total that came from floors. That share bounds the error of the
likelihood and of the law of the path. Unless it is below rounding error, the work is done again in
log space. Drawing a path needs no such bound: a path that owes nothing to a floor is a draw from
the true law, and any other is drawn again in log space.

Here every array of a :class:`Chain` has a leading axis of sequences, which shared initial and
transition weights may leave out. ``parallel`` runs blocks of time side by side, as ``scans.py``
describes. The scaled pass starts them by guesses, and also gives way to log space if those fail.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.models.hmm import log_chains
from numpyro_bnp.models.hmm.log_chains import Chain, Smoothed
from numpyro_bnp.models.hmm.scans import Blocks, Guesses, Recursion, Summaries
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.draws import categorical, invert, open_uniform
from numpyro_bnp.ops.indexing import any_in_batch, take_rows
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.linalg import loop_matmul, matmul
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, PyTree, Scalar, Shape

# The floors, as multiples of the smallest normal number. Both bear on exactness. Underflow loses at
# most one such number for each state, so the first is safe for up to 10,000 states. In drawing a
# path, underflow can change a probability by about the inverse of the second, which is below the
# rounding of a float32.
FLOOR, _SAMPLING_FLOOR = 1e4, 1e8
# Two guesses agree if they are within this many rounding errors. It bears on exactness, and is no
# more than the steps of a block may lose in any case.
_AGREEMENT_ERRORS = 32
# The rest bear only on speed and memory. They suit an H100 with four chains in a batch. Blocks of
# time run side by side only if the sequences have this many steps.
_MIN_PARALLEL_STEPS = 256
# Guesses triple the work. That outweighs the launches which they save if one step of all the
# sequences has more products than this. In reading memory, a state costs as much as that many.
_MAX_GUESSED_WORK, _PRODUCTS_FOR_A_READ = 2**22, 64
# A block of this many steps outlasts the memory of most chains.
_GUESSED_STEPS = 128
# Summaries cost the cube of the states at each step of each sequence, and beyond this many terms a
# step they are slower than the plain loop. With no more than that many states they beat guesses.
_MAX_SUMMARISED_WORK, _FEW_STATES = 2**23, 4
# A summarised block has this many steps, or more to keep all the summaries to that many numbers.
_SUMMARISED_STEPS, _MAX_SUMMARY_ENTRIES = 16, 2**24

T = TypeVar("T")


class _Filtered(NamedTuple):
    mass: Annotated[Array, "steps states"]  #: the filtered probabilities, times ``scales``
    scales: Annotated[Array, "steps"]
    emissions: Annotated[Array, "steps states"]  #: scaled to a largest entry of 1 at each step
    steps: Annotated[Array, "steps"]  #: the log density of each step given those before it
    exact: Scalar  #: whether the floors' share stayed below rounding error, and guesses settled


def prefers_parallel(num_sequences: int, num_steps: int, num_states: int) -> bool:
    work = num_sequences * num_states * max(num_states, _PRODUCTS_FOR_A_READ)
    pays = num_steps >= _MIN_PARALLEL_STEPS and work <= _MAX_GUESSED_WORK
    return policy.current().parallel_in_time and pays


def _blocks(shape: Shape, parallel: bool) -> Blocks:
    """How to loop over time, for a shape of (sequences, steps, states)."""
    if not parallel:
        return Blocks()
    (sequences, steps, size), root = shape, math.isqrt(shape[1])
    length = max(min(_SUMMARISED_STEPS, root), sequences * steps * size**2 // _MAX_SUMMARY_ENTRIES)
    if size <= _FEW_STATES:
        return Blocks(summarised=min(length, steps))
    pays = sequences * size**3 <= _MAX_SUMMARISED_WORK
    return Blocks(min(_GUESSED_STEPS, root), length if pays else 0)


def for_each(fn: Callable[..., T], chain: Chain, *args: Array | _Filtered) -> T:
    """Map a function of one chain, and of further arrays, over the sequences."""
    shared = None if chain.initial.ndim == 1 else 0
    if len(chain.live) > 1:
        return jax.vmap(fn, (Chain(shared, shared, 0, 0), *(0 for _ in args)))(chain, *args)  # type: ignore[arg-type]
    # A lone sequence is not batched, so that its loops keep their products of a vector and a
    # matrix.
    initial, transitions = chain[:2] if shared is None else take_rows(chain[:2], 0)
    emissions, live, args = take_rows((chain.emissions, chain.live, args), 0)
    return jax.tree.map(lambda x: x[None], fn(Chain(initial, transitions, emissions, live), *args))


def scaled_pass(
    step: Callable, start: Array, emissions: Array, live: Array, length: int
) -> tuple[PyTree, Scalar]:
    """The outputs of a scaled forward pass, and whether they may be used.

    :param start: the mass of each state, or that and then the part of it that came from floors.
    :param length: the steps in a block, or 0 for a plain loop.
    """
    if not length:
        return lax.scan(step, start, emissions)[1], jnp.array(True)
    precision = jnp.finfo(start.dtype)

    def agree(a: Array, b: Array, _: Array) -> Scalar:
        """Each state is held to its own mass, since later steps may favour the least of them."""
        slack = _AGREEMENT_ERRORS * precision.eps * jnp.atleast_2d(a)[0] + precision.tiny
        return (jnp.abs(a - b) <= slack).all()

    even = jnp.zeros_like(jnp.atleast_2d(start)).at[0].set(1 / start.shape[-1])
    guesses = Guesses(even.reshape(start.shape), agree)
    return Recursion(step, start, emissions, live).guessed_outputs(guesses, length)


def floors_are_negligible(totals: Annotated[Array, "steps 2"], live: Array) -> Scalar:
    """Whether the part of each live step's mass that came from floors is below rounding."""
    whole, floors = totals.T
    return ((floors < jnp.finfo(totals.dtype).eps * whole) | ~live).all()


def _forward(chain: Chain, blocks: Blocks) -> _Filtered:
    peaks, matrix = chain.emissions.max(1), jnp.exp(chain.transitions)
    emissions, precision = jnp.exp(chain.emissions - peaks[:, None]), jnp.finfo(matrix.dtype)

    def step(predicted: Array, emission: Array) -> tuple[Array, tuple[Array, Array]]:
        mass = predicted * emission + FLOOR * precision.tiny
        totals = mass.sum(1)
        # XLA compiles a loop as one kernel if its products are of a vector and a matrix.
        return jnp.stack([loop_matmul(row, matrix) for row in mass]) / totals[0], (mass[0], totals)

    # The first row is the whole mass, and the second the part of it that came from floors.
    start = jnp.stack([jnp.exp(chain.initial), jnp.zeros_like(chain.initial)])
    (mass, totals), settled = scaled_pass(step, start, emissions, chain.live, blocks.guessed)
    scales, exact = totals[:, 0], settled & floors_are_negligible(totals, chain.live)
    steps = jnp.where(chain.live, jnp.log(scales) + peaks, 0.0)
    return _Filtered(mass, scales, emissions, steps, exact)


def _smooth(chain: Chain, filtered: _Filtered, blocks: Blocks) -> Smoothed:
    matrix, (mass, scales, emissions) = jnp.exp(chain.transitions), filtered[:3]

    def step(future: Array, inputs: tuple) -> tuple[Array, Array]:
        emission, scale, _ = inputs
        return loop_matmul(emission * future / scale, matrix.T), future

    def agree(a: Array, b: Array, inputs: tuple) -> Scalar:
        """Whether they give the same marginals. No earlier marginals can differ by more."""
        a, b = a * inputs[2], b * inputs[2]
        return jnp.abs(a / a.sum() - b / b.sum()).sum() <= _AGREEMENT_ERRORS * jnp.finfo(a).eps

    end = jnp.ones(len(matrix))
    backward = Recursion(step, end, (emissions, scales, mass), chain.live, reverse=True)
    futures = backward.outputs(blocks, Summaries(jnp.eye(len(end)), matmul), Guesses(end, agree))
    # Normalising again removes the drift of rounding over a long sequence.
    futures = jnp.where(chain.live[:, None], futures / (mass * futures).sum(1, keepdims=True), 0.0)
    pairs = matmul((mass / scales[:, None])[:-1].T, (emissions * futures)[1:])
    return Smoothed(filtered.steps, mass * futures, matrix * pairs)


def _sample_scaled(chain: Chain, u: Array, blocks: Blocks) -> tuple[Array, Scalar]:
    """A path under the floored weights, and the probability that it owes nothing to a floor.

    That is given as 0 if the filter's guesses did not settle, which does not depend on ``u``.
    """
    matrix = jnp.exp(chain.transitions)
    emissions = jnp.exp(chain.emissions - chain.emissions.max(1, keepdims=True))
    floor, columns = _SAMPLING_FLOOR * jnp.finfo(matrix.dtype).tiny, matrix.T

    def step(predicted: Array, emission: Array) -> tuple[Array, Array]:
        mass = predicted * emission + floor
        return loop_matmul(mass, matrix) / mass.sum(), mass

    def choose(state: Array, inputs: tuple) -> Array:
        mass, u = inputs
        return invert(u, mass * columns[state])

    mass, settled = scaled_pass(step, jnp.exp(chain.initial), emissions, chain.live, blocks.guessed)
    end = invert(u[chain.last], mass[chain.last])
    path = log_chains.trace_back(chain, choose, end, (mass, u), blocks)
    shares = 1 - floor / jnp.take_along_axis(mass, path[:, None], 1)[:, 0]
    return path, jnp.where(chain.live, shares, 1.0).prod() * settled


def _run(
    scaled: Callable[..., T], in_log_space: Callable[..., T], chain: Chain, parallel: bool
) -> T:
    """``scaled(chain, filtered, blocks)`` if exact, or else ``in_log_space(chain, blocks)``."""
    blocks = _blocks(chain.emissions.shape, parallel)

    def slowly() -> T:
        return for_each(partial(in_log_space, blocks=blocks), chain)

    if parallel and not blocks.guessed:
        return slowly()
    filtered = for_each(partial(_forward, blocks=blocks), chain)
    return lax.cond(
        any_in_batch(~filtered.exact.all()),
        slowly,
        lambda: for_each(partial(scaled, blocks=blocks), chain, filtered),
    )


@partial(jax.jit, static_argnames="parallel")
def log_prob_steps(chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    """The log density of each step given those before it. Use :func:`log_prob` for gradients."""

    def in_log_space(chain: Chain, blocks: Blocks) -> Array:
        return log_chains.forward(chain, blocks)[0]

    return _run(lambda _, filtered, blocks: filtered.steps, in_log_space, chain, parallel)


@partial(jax.jit, static_argnames="parallel")
def smooth(chain: Chain, parallel: bool) -> Smoothed:
    return _run(_smooth, log_chains.smooth, chain, parallel)


@partial(jax.jit, static_argnames="parallel")
def sample(key: Key, chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    blocks = _blocks(chain.emissions.shape, parallel)

    def in_log_space(chain: Chain, u: Array) -> Array:
        filtered = log_chains.forward(chain, blocks)[1]
        return log_chains.sample_back(chain, filtered, u, blocks._replace(guessed=0))

    shape, (key, again_key) = chain.live.shape, split_key(key)
    if parallel and not blocks.guessed:
        return for_each(in_log_space, chain, open_uniform(key, shape))
    u = open_uniform(key, (shape[0], shape[1] + 1))
    paths, prob_unfloored = for_each(partial(_sample_scaled, blocks=blocks), chain, u[:, 1:])
    kept = (u[:, 0] < prob_unfloored)[:, None]

    def again() -> Array:
        return jnp.where(kept, paths, for_each(in_log_space, chain, open_uniform(again_key, shape)))

    return lax.cond(any_in_batch(~kept.all()), again, lambda: paths)


@partial(jax.jit, static_argnames="parallel")
def best_path(chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    blocks = _blocks(chain.emissions.shape, parallel)
    return for_each(partial(log_chains.best_path, blocks=blocks), chain)


@partial(jax.jit, static_argnames=("num_steps", "parallel"))
def walk(
    key: Key, transitions: Array, groups: Array, initial: Array, num_steps: int, parallel: bool
) -> Array:
    """Draw paths with no observations, shaped (sequences, steps).

    :param transitions: log transition matrices, shaped (..., states, states).
    :param groups: for each sequence, where its matrix starts among the stacked rows of them all.
    :param initial: each sequence's log weights of the first state.
    """
    size = transitions.shape[-1]
    rows, u = transitions.reshape(-1, size), open_uniform(key, (num_steps, len(groups)))

    def step(logits: Array, u: Array) -> tuple[Array, Array]:
        states = categorical(u, logits.T)
        return rows[groups + states], states

    def in_blocks(group: Scalar, first: Scalar, u: Array) -> Array:
        def choose(state: Array, u: Scalar) -> tuple[Array, None]:
            return invert(u, jnp.exp(rows[group + state])), None

        choices = Recursion(choose, first, u, jnp.arange(num_steps) > 0)
        return log_chains.follow(choices, size, _blocks((len(groups), num_steps, size), True))

    if parallel:
        return jax.vmap(in_blocks)(groups, categorical(u[0], initial.T), u.T)
    return lax.scan(step, initial, u)[1].T


def expectation(smoothed: Smoothed, chain: Chain) -> Array:
    """For each sequence, the log weight of a path under ``chain``, averaged over ``smoothed``."""

    def mean(weights: Array, x: Array) -> Array:
        return (weights * x).reshape(len(weights), -1).sum(1)

    weights = smoothed.marginals[:, 0], smoothed.counts, smoothed.marginals
    return sum(map(mean, weights, chain[:3]), jnp.zeros(()))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_prob(chain: Chain, parallel: bool) -> Array:
    """The log density of each sequence. Its gradient is the expected use of each weight."""
    return log_prob_steps(chain, parallel).sum(1)


@log_prob.defjvp
def _slope(parallel: bool, primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    smoothed = smooth(primals[0], parallel)
    return smoothed.steps.sum(1), expectation(smoothed, tangents[0])


def predicted(chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps states"]:
    """The log probability of each state at each step, given the steps before it."""
    sequences, blocks = len(chain.live), _blocks(chain.emissions.shape, parallel)

    def one(chain: Chain) -> Array:
        def onward(filtered: Array) -> Array:
            return jax.nn.logsumexp(filtered[..., None] + chain.transitions, 1)

        # The padding has no observations, so filtering through it goes on predicting.
        endless = chain._replace(live=jnp.ones_like(chain.live))
        filtered = log_chains.forward(endless, blocks)[1]
        after = map_rows(onward, filtered, sequences * chain.transitions.size)
        return jnp.concatenate([chain.initial[None], after[:-1]])

    return for_each(one, chain)
