"""Batches of hidden Markov chains, by the scaled recursions wherever those are provably right.

The scaled forward pass is fast, but may underflow. So it adds a small *floor* to every state's
mass, larger than all that underflow can lose, and each path then weighs at least what it should. It
also tracks the share of the total that came from floors. That share bounds the error of the
likelihood and of the law of the path. Unless it is below rounding error, the work is done again in
log space. Drawing a path needs no such bound: a path that owes nothing to a floor is a draw from
the true law, and any other is drawn again in log space.

Here every array of a :class:`Chain` has a leading axis of sequences, which shared initial and
transition weights may leave out. ``parallel`` chooses the log-space recursions in blocks of time.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.models.hmm import log_chains
from numpyro_bnp.models.hmm.log_chains import Chain, Smoothed
from numpyro_bnp.models.hmm.scans import scan_live
from numpyro_bnp.ops.draws import categorical, invert, open_uniform
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.linalg import loop_matmul, matmul
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, Scalar

# The floors, as multiples of the smallest normal number. Both bear on exactness. Underflow loses at
# most one such number for each state, so the first is safe for up to 10,000 states. In drawing a
# path, underflow can change a probability by about the inverse of the second, which is below the
# rounding of a float32.
_FLOOR, _SAMPLING_FLOOR = 1e4, 1e8
# The rest bear only on speed and memory. An accelerator runs blocks of time side by side only if
# the sequences are this long and this few. Otherwise there are few steps to save, or the sequences
# keep it busy by themselves.
_MIN_PARALLEL_STEPS, _MAX_PARALLEL_SEQUENCES = 256, 64
# Blocks cost the cube of the states at each step of each sequence. Beyond this many operations a
# step, that outweighs the launches which they save. A round of all the blocks holds at most this
# many numbers, which is half a gigabyte.
_MAX_PARALLEL_WORK, _MAX_PARALLEL_ENTRIES = 2**21, 2**27

T = TypeVar("T")


class _Filtered(NamedTuple):
    mass: Annotated[Array, "steps states"]  #: the filtered probabilities, times ``scales``
    scales: Annotated[Array, "steps"]
    emissions: Annotated[Array, "steps states"]  #: scaled to a largest entry of 1 at each step
    steps: Annotated[Array, "steps"]  #: the log density of each step given those before it
    exact: Scalar  #: whether the floors' share stayed below rounding error at every step


def prefers_parallel(num_sequences: int, num_steps: int, num_states: int) -> bool:
    work = num_sequences * num_states**3
    return (
        policy.current().parallel_in_time
        and num_steps >= _MIN_PARALLEL_STEPS
        and num_sequences <= _MAX_PARALLEL_SEQUENCES
        and work <= min(_MAX_PARALLEL_WORK, _MAX_PARALLEL_ENTRIES / num_steps**0.5)
    )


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


def _forward(chain: Chain) -> _Filtered:
    peaks, matrix = chain.emissions.max(1), jnp.exp(chain.transitions)
    emissions, precision = jnp.exp(chain.emissions - peaks[:, None]), jnp.finfo(matrix.dtype)

    def step(predicted: Array, emission: Array) -> tuple[Array, tuple[Array, Array]]:
        mass = predicted * emission + _FLOOR * precision.tiny
        totals = mass.sum(1)
        # XLA compiles a loop as one kernel if its products are of a vector and a matrix.
        return jnp.stack([loop_matmul(row, matrix) for row in mass]) / totals[0], (mass[0], totals)

    # The first row is the whole mass, and the second the part of it that came from floors.
    start = jnp.stack([jnp.exp(chain.initial), jnp.zeros_like(chain.initial)])
    mass, totals = lax.scan(step, start, emissions)[1]
    scales, floors = totals.T
    steps = jnp.where(chain.live, jnp.log(scales) + peaks, 0.0)
    exact = ((floors < precision.eps * scales) | ~chain.live).all()
    return _Filtered(mass, scales, emissions, steps, exact)


def _smooth(chain: Chain, filtered: _Filtered) -> Smoothed:
    matrix, (mass, scales, emissions) = jnp.exp(chain.transitions), filtered[:3]

    def step(future: Array, inputs: tuple) -> tuple[Array, Array]:
        emission, scale = inputs
        return loop_matmul(emission * future / scale, matrix.T), future

    end = jnp.ones(len(matrix))
    _, futures = scan_live(step, end, (emissions, scales), chain.live, reverse=True)
    # Normalising again removes the drift of rounding over a long sequence.
    futures = jnp.where(chain.live[:, None], futures / (mass * futures).sum(1, keepdims=True), 0.0)
    pairs = matmul((mass / scales[:, None])[:-1].T, (emissions * futures)[1:])
    return Smoothed(filtered.steps, mass * futures, matrix * pairs)


def _sample_scaled(chain: Chain, u: Array) -> tuple[Array, Scalar]:
    """A path under the floored weights, and the probability that it owes nothing to a floor."""
    matrix = jnp.exp(chain.transitions)
    emissions = jnp.exp(chain.emissions - chain.emissions.max(1, keepdims=True))
    floor, columns = _SAMPLING_FLOOR * jnp.finfo(matrix.dtype).tiny, matrix.T

    def step(predicted: Array, emission: Array) -> tuple[Array, Array]:
        mass = predicted * emission + floor
        return loop_matmul(mass, matrix) / mass.sum(), mass

    def choose(state: Array, inputs: tuple) -> Array:
        mass, u = inputs
        return invert(u, mass * columns[state])

    mass = lax.scan(step, jnp.exp(chain.initial), emissions)[1]
    end = invert(u[chain.last], mass[chain.last])
    path = log_chains.trace_back(chain, choose, end, (mass, u), False)
    shares = 1 - floor / jnp.take_along_axis(mass, path[:, None], 1)[:, 0]
    return path, jnp.where(chain.live, shares, 1.0).prod()


def _run(
    scaled: Callable[..., T], in_log_space: Callable[..., T], chain: Chain, parallel: bool
) -> T:
    """``scaled(chain, filtered)`` if exact, or else ``in_log_space(chain)``."""
    if parallel:
        return for_each(in_log_space, chain)
    filtered = for_each(_forward, chain)
    return lax.cond(
        filtered.exact.all(),
        lambda: for_each(scaled, chain, filtered),
        lambda: for_each(in_log_space, chain),
    )


@partial(jax.jit, static_argnames="parallel")
def log_prob_steps(chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    """The log density of each step given those before it. Use :func:`log_prob` for gradients."""
    return _run(lambda _, f: f.steps, lambda c: log_chains.forward(c, parallel)[0], chain, parallel)


@partial(jax.jit, static_argnames="parallel")
def smooth(chain: Chain, parallel: bool) -> Smoothed:
    return _run(_smooth, partial(log_chains.smooth, parallel=parallel), chain, parallel)


@partial(jax.jit, static_argnames="parallel")
def sample(key: Key, chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    def in_log_space(chain: Chain, u: Array) -> Array:
        return log_chains.sample_back(chain, log_chains.forward(chain, parallel)[1], u, parallel)

    shape, (key, again_key) = chain.live.shape, split_key(key)
    if parallel:
        return for_each(in_log_space, chain, open_uniform(key, shape))
    u = open_uniform(key, (shape[0], shape[1] + 1))
    paths, prob_unfloored = for_each(_sample_scaled, chain, u[:, 1:])
    kept = (u[:, 0] < prob_unfloored)[:, None]

    def again() -> Array:
        return jnp.where(kept, paths, for_each(in_log_space, chain, open_uniform(again_key, shape)))

    return lax.cond(kept.all(), lambda: paths, again)


@partial(jax.jit, static_argnames="parallel")
def best_path(chain: Chain, parallel: bool) -> Annotated[Array, "sequences steps"]:
    return for_each(partial(log_chains.best_path, parallel=parallel), chain)


@partial(jax.jit, static_argnames="num_steps")
def walk(key: Key, transitions: Array, groups: Array, initial: Array, num_steps: int) -> Array:
    """Draw paths with no observations, shaped (sequences, steps).

    :param transitions: log transition matrices, shaped (..., states, states).
    :param groups: for each sequence, where its matrix starts among the stacked rows of them all.
    :param initial: each sequence's log weights of the first state.
    """
    rows = transitions.reshape(-1, transitions.shape[-1])

    def step(logits: Array, u: Array) -> tuple[Array, Array]:
        states = categorical(u, logits.T)
        return rows[groups + states], states

    return lax.scan(step, initial, open_uniform(key, (num_steps, len(groups))))[1].T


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


def predicted(chain: Chain) -> Annotated[Array, "sequences steps states"]:
    """The log probability of each state at each step, given the steps before it."""

    def one(chain: Chain) -> Array:
        # The padding has no observations, so filtering through it goes on predicting.
        endless = chain._replace(live=jnp.ones_like(chain.live))
        filtered = log_chains.forward(endless, parallel=False)[1]
        after = lax.map(lambda x: jax.nn.logsumexp(x[:, None] + chain.transitions, 0), filtered)
        return jnp.concatenate([chain.initial[None], after[:-1]])

    return for_each(one, chain)
