"""Recursions over time: step by step, or in blocks that run side by side.

Blocks can run at once when the carry at the start of each is known. There are two ways to find it.

*Guesses* cost the work of a few plain passes. Every block runs from a guess, and then again from
where the block before it ended. Once each block ends where the next one began, together they are
the plain recursion. That takes two passes if the chain forgets its past within a block, and more if
its memory is longer. This is the scheme of Maleki, Musuvathi and Mytkowicz (2014).

*Summaries* take a fixed number of rounds whatever the chain, but multiply the work by the number of
states. Every block runs from each state, and the results are joined by doubling, as in Sarkka and
Garcia-Fernandez (2021).
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.ops.indexing import any_in_batch, select, take_rows
from numpyro_bnp.types import PyTree, Scalar

# Guesses are given up after passes of this many steps in all, but not before that many passes. By
# then they have taken about as long as the surer way would. Speed only.
_LONGEST_MEMORY, _FEWEST_PASSES = 1536, 6


class Blocks(NamedTuple):
    """The number of steps in a block, for each way to start them. It is 0 if that does not pay."""

    guessed: int = 0
    summarised: int = 0


class Guesses(NamedTuple):
    """How to start blocks by guesses."""

    first: PyTree  #: the carry from which every block but the first one starts
    #: Whether two carries are the same but for rounding, given the inputs of the step to come.
    agree: Callable[[PyTree, PyTree, PyTree], Scalar]


class Summaries(NamedTuple):
    """How to summarise a block. The step and ``apply`` must broadcast over a carry's first axis."""

    #: One starting carry for each state, stacked. A block turns this into its summary.
    basis: PyTree
    #: From the carry before a block, and the block's summary, to the carry after it.
    apply: Callable[[PyTree, PyTree], PyTree]


def _copies(carry: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), carry)


def _hand_on(start: PyTree, ends: PyTree) -> PyTree:
    """The start of each block, if it is the end of the block before."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), start, ends)


class Recursion(NamedTuple):
    """A ``lax.scan``, in which the carry passes unchanged through steps that are not ``live``."""

    #: If it gives ``None`` as its output, the new carry is the output.
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
    start: PyTree
    inputs: PyTree
    live: Annotated[Array, "steps"]
    reverse: bool = False

    def outputs(
        self, blocks: Blocks, summaries: Summaries, guesses: Guesses | None = None
    ) -> PyTree:
        """The output of each step, by the quickest of the ways that ``blocks`` allows."""

        def surely() -> PyTree:
            if length := blocks.summarised:
                return self._from(self._summarise(summaries, length), length)
            pairs = self.inputs, self.live
            return lax.scan(self._guarded, self.start, pairs, reverse=self.reverse)[1]

        if guesses is None or not blocks.guessed:
            return surely()
        starts, settled = self._settle(guesses, blocks.guessed)
        return lax.cond(any_in_batch(~settled), surely, lambda: self._from(starts, blocks.guessed))

    def guessed_outputs(self, guesses: Guesses, length: int) -> tuple[PyTree, Scalar]:
        """The outputs by guesses alone, and whether those settled. If not, they are wrong."""
        starts, settled = self._settle(guesses, length)
        return self._from(starts, length), settled

    def _guarded(self, carry: PyTree, pair: tuple[PyTree, Scalar]) -> tuple[PyTree, PyTree]:
        new, output = self.step(carry, pair[0])
        carry = select(pair[1], new, carry)
        return carry, carry if output is None else output

    def _num_blocks(self, length: int) -> int:
        return -(-len(self.live) // length)

    def _round(self, i: Scalar | int, length: int) -> tuple[PyTree, Array]:
        """The inputs of each block's step ``i``, and which of those are live.

        The last block is filled up with copies of the last step. Nothing reads what it then gives.
        """
        last = len(self.live) - 1
        turns = jnp.minimum(jnp.arange(self._num_blocks(length)) * length + i, last)
        return take_rows((self.inputs, self.live), last - turns if self.reverse else turns)

    def _pass(self, starts: PyTree, length: int) -> tuple[PyTree, PyTree]:
        """Run all the blocks once, for their ends and for outputs shaped (length, blocks, ...)."""

        def step(carries: PyTree, i: Scalar) -> tuple[PyTree, PyTree]:
            return jax.vmap(self._guarded)(carries, self._round(i, length))

        return lax.scan(step, starts, jnp.arange(length))

    def _from(self, starts: PyTree, length: int) -> PyTree:
        """The outputs in order of time, given the right start of each block."""
        turns = jnp.arange(len(self.live))[:: -1 if self.reverse else 1]
        outputs = self._pass(starts, length)[1]
        return jax.tree.map(lambda x: x[turns % length, turns // length], outputs)

    def _summarise(self, summaries: Summaries, length: int) -> PyTree:
        """The start of each block."""
        count = self._num_blocks(length)

        def double(i: Scalar, spans: PyTree) -> PyTree:
            """From summaries of the ``2 ** i`` blocks up to each one, to those of twice as many."""
            before = jnp.arange(count) - (1 << i)
            joined = jax.vmap(summaries.apply)(take_rows(spans, jnp.maximum(before, 0)), spans)
            return jax.vmap(select)(before >= 0, joined, spans)

        spans = self._pass(_copies(summaries.basis, count), length)[0]
        spans = lax.fori_loop(0, (count - 1).bit_length(), double, spans)
        return _hand_on(self.start, jax.vmap(summaries.apply, (None, 0))(self.start, spans))

    def _settle(self, guesses: Guesses, length: int) -> tuple[PyTree, Scalar]:
        """The start of each block, and whether each is where the block before it ends."""
        count, first_inputs = self._num_blocks(length), self._round(0, length)[0]
        live = self.live[::-1] if self.reverse else self.live
        needed = jnp.arange(count) * length < jnp.where(live, jnp.arange(len(live)) + 1, 0).max()

        def again(carry: tuple[Scalar, PyTree, Scalar]) -> tuple[Scalar, PyTree, Scalar]:
            steps, old, _ = carry
            new = _hand_on(self.start, self._pass(old, length)[0])
            settled = (jax.vmap(guesses.agree)(new, old, first_inputs) | ~needed).all()
            # It is the old starts that this pass has checked.
            return steps + length, select(settled, old, new), settled

        def unsettled(carry: tuple[Scalar, PyTree, Scalar]) -> Scalar:
            patience = max(_LONGEST_MEMORY, _FEWEST_PASSES * length)
            return (carry[0] < patience) & any_in_batch(~carry[2])

        first = _hand_on(self.start, _copies(guesses.first, count))
        return lax.while_loop(unsettled, again, (jnp.int32(0), first, jnp.array(False)))[1:]
