"""The recursions of semi-Markov chains, in log space.

The filter holds a mass for each state and each age, so a step costs states x (ages + states), and a
sequence is linear in its length. A sequence begins with a new segment, and its end censors its last
one (Johnson and Willsky 2013). An accelerator first tries the filter of ``scaled.py`` for densities
and draws of long sequences.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.models.hmm.chains import for_each
from numpyro_bnp.models.hmm.log_chains import Chain
from numpyro_bnp.models.hmm.scans import Guesses, Recursion
from numpyro_bnp.models.hsmm import scaled
from numpyro_bnp.models.hsmm.tables import DurationTable, FilteredAges
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.indexing import any_in_batch, at, put, select
from numpyro_bnp.ops.special import IMPOSSIBLE
from numpyro_bnp.types import Key, PerAtom, Scalar

# A gradient stores the filter only at every this many steps, and recomputes those between. That
# divides its memory by as much, for one more pass.
_BLOCK_STEPS = 64
# In a sum, a log term is raised to this far below the largest. It still adds nothing, but its
# exponential is not a subnormal float32, which would be slow.
_LEAST_LOG_TERM = -80.0
# What a path chooses at a step: a segment's state, its age, or both for the last segment.
_STATE, _AGE, _STATE_AND_AGE = _CHOICES = range(3)


def _log_sum(x: Array, axis: int = 0) -> Array:
    peak = lax.stop_gradient(x.max(axis, keepdims=True))
    return jnp.log(jnp.exp(jnp.maximum(x - peak, _LEAST_LOG_TERM)).sum(axis)) + peak.squeeze(axis)


def _forward(
    chain: Chain, table: DurationTable, total: Callable[..., Array], scored: bool
) -> FilteredAges:
    """Filter one sequence.

    The masses of the recent segments lie in a *ring*, with a slot for each age but the last. A mass
    keeps its slot as it ages, and the table of durations turns against the ring. Each step moves
    the oldest slot's mass to the last age, and gives the slot to the segments that begin now. The
    masses leave out the probability of their duration, which is applied as they end.

    :param total: sums over the paths, or takes the best.
    :param scored: whether ``levels`` and ``predicted`` must be exact, which doubles the work.
    """
    steps, size = chain.emissions.shape
    span = min(table.ends.shape[1] - 1, steps)

    def by_state(weights: Array) -> Callable[[Scalar, Array, PerAtom], PerAtom]:
        """A function that totals each state's masses, with these log weights for their ages."""
        twice = jnp.tile(weights[:, span - 1 :: -1], 2)

        def weigh(slot: Scalar, ring: Array, oldest: PerAtom) -> PerAtom:
            young = total(ring + lax.dynamic_slice_in_dim(twice, span - 1 - slot, span, 1), 1)
            return total(jnp.stack([young, oldest + weights[:, span]]), 0)

        return weigh

    ending, reaching = by_state(table.ends), by_state(table.reaches)

    def step(carry: tuple, emission: PerAtom) -> tuple[tuple, FilteredAges]:
        slot, ring, oldest, entries, exits = carry
        oldest = total(jnp.stack([at(ring, slot, 1), oldest + table.stays]), 0)
        ring = put(ring, slot, entries)
        if scored:
            predicted = reaching(slot, ring, oldest)
            level = total(predicted + emission, 0)
        else:
            # Any level that keeps the masses in range will do, so this one is a cheap guess.
            predicted = jnp.maximum(entries, exits)
            level = (predicted + emission).max()
            level = jnp.where(level > IMPOSSIBLE / 2, level, emission.max())
        emission -= level
        ring, oldest = ring + emission[:, None], oldest + emission
        exits = ending(slot, ring, oldest)
        following = total(exits[:, None] + chain.transitions, 0)
        filtered = FilteredAges(level, predicted, entries, exits, oldest, emission)
        return ((slot + 1) % span, ring, oldest, following, exits), filtered

    length = min(_BLOCK_STEPS, steps)
    blocks = jnp.pad(chain.emissions, [(0, -steps % length), (0, 0)]).reshape(-1, length, size)
    nothing = jnp.full(size, IMPOSSIBLE, float)
    start = jnp.int32(0), jnp.repeat(nothing[:, None], span, 1), nothing, chain.initial, nothing
    found = lax.scan(jax.checkpoint(partial(lax.scan, step), prevent_cse=False), start, blocks)[1]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:steps], found)


def _trace_back(
    chain: Chain,
    table: DurationTable,
    filtered: FilteredAges,
    choose: Callable[[Scalar, int, Array], Scalar],
    length: int = 0,
) -> tuple[Array, Scalar, Scalar]:
    """Pick the segments from the last to the first.

    :param choose: ``choose(step, what, logits)`` picks an index. ``what`` tells apart the three
        choices that one step may need.
    :param length: the steps in a block of time, or 0 to go segment by segment.
    :return: the path, the log sum over all paths, and whether the blocks' guesses settled.
    """
    steps, size = filtered.exits.shape
    ends, reaches = (x[:, : steps + 1] for x in table[:2])
    span = ends.shape[1] - 1
    entries = jnp.pad(filtered.entries.T, [(0, 0), (span - 1, 0)], constant_values=IMPOSSIBLE)
    emissions = jnp.pad(filtered.emissions.T, [(0, 0), (span - 1, 0)])
    # The step before one at the last age was either one short of that age, or at it already.
    overtime = jnp.full(span + 1, 2 * IMPOSSIBLE).at[-2].set(0.0).at[-1].set(table.stays)

    def masses(t: Scalar, state: Scalar) -> Array:
        """The log mass of each age of a state at a step, without the law of its duration."""
        begun, seen = (
            lax.dynamic_slice(x, (state, t), (1, span))[0, ::-1] for x in (entries, emissions)
        )
        return jnp.append(begun + jnp.cumsum(seen), filtered.oldest[t, state])

    def segment(t: Scalar, state: Scalar, closing: Array) -> tuple[Scalar, Scalar, Scalar]:
        """The last step before the segment at ``t``, its state, and whether it is the same segment.

        :param closing: weighs each age by what came next.
        """
        age = choose(t, _AGE, masses(t, state) + closing)
        # At the last age, step back once, and ask again whether the segment had reached it.
        old, first = age == span, jnp.where(age == span, t, t - age)
        logits = at(filtered.exits, first - 1) + at(chain.transitions, state, 1)
        return first - 1, jnp.where(old, state, choose(first - 1, _STATE, logits)), old

    def by_segment(carry: tuple[Scalar, Scalar, Array, Array]) -> tuple:
        """``marks`` has the state where each segment begins, and -1 elsewhere."""
        t, state, closing, marks = carry
        t, before, old = segment(t, state, closing)
        marks = put(marks, jnp.maximum(t + 1, 0), state)
        return t, before, jnp.where(old, overtime, at(ends, before)), marks

    def by_step(carry: tuple, t: Scalar) -> tuple[tuple, Scalar]:
        """The carry holds the present state, and what ``segment`` last gave."""
        _, due, state, old = carry
        # Only a guess is overdue. It ends a segment here, of a state that may well end one.
        state = jnp.where(t < due, filtered.exits[t].argmax().astype(jnp.int32), state)
        closing = jnp.where(old, overtime, jnp.where(t == last, reaches[state], ends[state]))
        carry = select(t <= due, (state, *segment(t, state, closing)), carry)
        return carry, carry[0]

    last, states = chain.last.astype(jnp.int32), jnp.arange(size, dtype=jnp.int32)
    final = jax.vmap(partial(masses, last))(states) + reaches
    state = choose(last, _STATE_AND_AGE, final.ravel()) // (span + 1)
    if length:
        end, times = (state, last, state, jnp.array(False)), jnp.arange(steps, dtype=jnp.int32)
        guesses = Guesses(end, lambda a, b, _: jnp.array_equal(jnp.stack(a), jnp.stack(b)))
        backward = Recursion(by_step, end, times, chain.live, reverse=True)
        path, settled = backward.guessed_outputs(guesses, length)
        path = jnp.where(chain.live, path, state)
    else:
        start = last, state, reaches[state], jnp.full(steps, -1, jnp.int32)
        marks = lax.while_loop(lambda carry: carry[0] >= 0, by_segment, start)[3]
        path = marks[lax.cummax(jnp.where(marks >= 0, np.arange(steps), 0))]
        settled = jnp.array(True)
    log_total = (filtered.levels * chain.live).sum() + _log_sum(final.ravel())
    return path, jnp.where(chain.live[0], log_total, 0.0), settled


class SemiChain(NamedTuple):
    """A batch of sequences, as in ``hmm.chains``, whose transitions never stay in their state."""

    chain: Chain
    table: DurationTable

    @classmethod
    def of(cls, chain: Chain, table: DurationTable) -> Self:
        """Drop the chain's self-transitions, and make its log weights finite."""
        initial, emissions = (jnp.maximum(x, IMPOSSIBLE) for x in (chain.initial, chain.emissions))
        return cls(Chain(initial, leaving(chain.transitions), emissions, chain.live), table)

    @property
    def block_length(self) -> int:
        return scaled.block_length(self.chain.emissions.shape, self.table)

    def _filter(self) -> FilteredAges:
        return for_each(
            partial(_forward, table=self.table, total=_log_sum, scored=True), self.chain
        )

    @jax.jit
    def log_prob_steps(self) -> Annotated[Array, "sequences steps"]:
        """The log density of each step given those before it."""
        levels = _levels_in_blocks(self) if self.block_length else self._filter().levels
        return jnp.where(self.chain.live, jnp.where(levels < IMPOSSIBLE / 2, -jnp.inf, levels), 0.0)

    @jax.jit
    def predicted(self) -> Annotated[Array, "sequences steps states"]:
        """The log probability of each state, given the steps before it."""
        return jax.nn.log_softmax(self._filter().predicted)

    @jax.jit
    def marginals(self) -> Annotated[Array, "sequences steps states"]:
        """The probability of a state is the slope of the log density in its emission."""

        def log_prob(emissions: Array) -> Scalar:
            chain = self.chain._replace(emissions=emissions)
            return SemiChain(chain, self.table).log_prob_steps().sum()

        slopes = jnp.maximum(jax.grad(log_prob)(self.chain.emissions), 0.0)
        return jnp.where(self.chain.live[..., None], slopes / slopes.sum(-1, keepdims=True), 0.0)

    @jax.jit
    def sample(self, key: Key) -> tuple[Array, Array]:
        """Draw the paths. The second result is each sequence's log density."""

        def one(chain: Chain, u: Array, length: int = 0) -> tuple[tuple[Array, Scalar], Scalar]:
            def choose(t: Scalar, which: int, logits: Array) -> Scalar:
                return invert(u[t, which], jnp.exp(logits - logits.max()))

            if length:
                filtered, exact = scaled.forward(chain, self.table, length)
            else:
                filtered, exact = _forward(chain, self.table, _log_sum, False), jnp.array(True)
            path, log_total, settled = _trace_back(chain, self.table, filtered, choose, length)
            return (path, log_total), exact & settled

        u = open_uniform(key, (*self.chain.live.shape, len(_CHOICES)))
        drawn, right = for_each(partial(one, length=self.block_length), self.chain, u)
        if not self.block_length:
            return drawn
        # Both ways make the same path of ``u``, so it does no harm that the choice depends on it.
        return lax.cond(
            any_in_batch(~right.all()), lambda: for_each(one, self.chain, u)[0], lambda: drawn
        )

    @jax.jit
    def best_paths(self) -> Array:
        def choose(t: Scalar, which: int, logits: Array) -> Scalar:
            return logits.argmax().astype(jnp.int32)

        def one(chain: Chain) -> Array:
            filtered = _forward(chain, self.table, jnp.max, scored=False)
            return _trace_back(chain, self.table, filtered, choose)[0]

        return for_each(one, self.chain)


@jax.custom_jvp
def _levels_in_blocks(semi: SemiChain) -> Annotated[Array, "sequences steps"]:
    forward = partial(scaled.forward, table=semi.table, length=semi.block_length)
    filtered, exact = for_each(forward, semi.chain)
    levels = filtered.levels
    return lax.cond(any_in_batch(~exact.all()), lambda: semi._filter().levels, lambda: levels)


@_levels_in_blocks.defjvp
def _slope_of_levels(primals: tuple[SemiChain], tangents: tuple[SemiChain]) -> tuple[Array, Array]:
    """Passes that go on until guesses settle have no reverse mode, so a gradient goes by steps."""
    return jax.jvp(lambda semi: semi._filter().levels, primals, tangents)


def leaving(transitions: Array) -> Array:
    """The log probability of each next state, given that it is another."""
    others = ~np.eye(transitions.shape[-1], dtype=bool) & (transitions > -jnp.inf)
    logits = jax.nn.log_softmax(jnp.where(others, transitions, np.finfo(np.float32).min))
    return jnp.where(others, jnp.maximum(logits, IMPOSSIBLE), IMPOSSIBLE)


def walk(
    key: Key,
    transitions: Array,
    table: DurationTable,
    groups: Array,
    states: Array,
    ages: Array,
    num_steps: int,
) -> Array:
    """Draw the ``num_steps`` that follow these ``states`` and ``ages``, with no observations.

    :param transitions: as for ``hmm.chains.walk``, as is ``groups``.
    """
    rows = leaving(transitions).reshape(-1, transitions.shape[-1])
    hazards = table.ends - table.reaches

    def step(carry: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], Array]:
        states, ages = carry
        leaves = jnp.log(u[0]) < hazards[states, jnp.minimum(ages, hazards.shape[1] - 1)]
        leaves &= rows[groups + states].max(1) > IMPOSSIBLE / 2  # it has somewhere to go
        states = jnp.where(leaves, invert(u[1][:, None], jnp.exp(rows[groups + states])), states)
        return (states, jnp.where(leaves, 0, ages + 1)), states

    return lax.scan(step, (states, ages), open_uniform(key, (num_steps, 2, len(groups))))[1].T
