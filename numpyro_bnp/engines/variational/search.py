"""The search for better clusters, between the steps of a fit.

Steps alone end in a local optimum. So the model's proposers suggest births and merges of clusters,
like those of Hughes and Sudderth (2013). Each *proposal* takes a few steps, here called passes, and
is kept if its loss is then lower than that of the present state after as many. When no proposal
wins and the atoms are nearly all in use, their number is doubled, and a fresh start competes too.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import count, islice

import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core.structure import Node
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.engines.variational.steps import Pace
from numpyro_bnp.types import Key

# These numbers trade the cost of a search against the chance that it drops a good proposal.

# A proposal gets this many passes to overtake the present state: the first number if the atoms have
# a closed form, and the second if they move by gradients.
_TRIAL_PASSES, _GRADIENT_TRIAL_PASSES = 12, 30
# A proposal is dropped once it would need this many more passes at its present pace.
_MAX_PASSES_TO_CATCH_UP = 20
# With several levels, the expected tables need this many passes to follow an edit.
_PASSES_FOR_TABLES = 2
# At most this many proposals are kept between one step and the next.
_MAX_KEPT_PROPOSALS = 50
# A fresh start is compared with the present state by the mean loss of this many passes, if noisy.
_NOISY_PASSES = 8
#: After this many steps, the merges of a start are mostly done, and its clusters can be judged.
SETTLING_STEPS = 16

# A gain counts only if it exceeds this many nats, plus some rounding errors of the loss. Point
# estimates stall within many such errors of their best, so a fit that has any allows for more.
_LEAST_GAIN = 1e-3
_ROUNDINGS, _ROUNDINGS_OF_ESTIMATES = 2, 64


def is_search_step(i: int) -> bool:
    """Proposals are tried after 4, 8, 16, ... steps."""
    num_steps = i + 1
    return num_steps >= 4 and num_steps.bit_count() == 1


class Search:
    """Improves states by edits, which it judges on one batch of rows.

    :param rows_are_new: whether the states were fitted to other rows, so that a fresh start should
        compete with them once.
    """

    def __init__(
        self, stepper: Stepper, key: Key, batch: Batch, rows_are_new: bool = False
    ) -> None:
        self.stepper, self.key, self.batch, self.rows_are_new = stepper, key, batch, rows_are_new
        self.noisy = stepper.layout.has_gradients
        #: The loss of the last proposal that was kept. Without noise, the next must be lower still.
        #: So a proposal that only leads back to the present clusters cannot win again and again.
        self.loss_to_beat = np.inf

    def improve(self, rng: np.random.Generator, state: State, thorough: bool) -> State:
        """Keep proposals until none wins. If none does at all, the result is ``state`` itself."""
        for _ in range(_MAX_KEPT_PROPOSALS if self.stepper.layout.proposers else 0):
            if (winner := self._first_winner(rng, state, thorough)) is None:
                break
            state = winner
        return state

    def improve_and_grow(
        self, rng: np.random.Generator, state: State, roots: Collection[str], age: int
    ) -> State:
        """Improve it thoroughly, with more atoms for any of these ``roots`` that run out.

        :param age: how many steps the state has had.
        """
        state = self.improve(rng, state, thorough=True)
        while self._raise_truncations(state, roots) or self.rows_are_new:
            self.rows_are_new, self.loss_to_beat = False, np.inf
            state = self._or_fresh_start(rng, self.stepper.widened(state), age)
            state = self.improve(rng, state, thorough=True)
        return state

    def _raise_truncations(self, state: State, roots: Collection[str]) -> bool:
        lacking = [
            root
            for root, proposer in self.stepper.layout.proposers
            if proposer.lacks_atoms(self.stepper.bench(root, state, self.batch, {}))
        ]
        return self.stepper.raise_truncations(state, roots, lacking)

    def _passes(self, state: State) -> Iterator[tuple[float, State]]:
        """The loss before each of endless full steps, and the state after it."""
        for i in count():
            state, info = self.stepper.step(state, self.batch, Pace(self.key, i))
            yield np.inf if info.fault() else float(info.loss), state

    def _least_gain(self, loss: float) -> float:
        roundings = _ROUNDINGS_OF_ESTIMATES if self.stepper.layout.estimated else _ROUNDINGS
        return _LEAST_GAIN + roundings * float(jnp.finfo(jnp.result_type(float)).eps) * abs(loss)

    def _first_winner(self, rng: np.random.Generator, state: State, thorough: bool) -> State | None:
        """The state that follows from the first proposal to win its race, if any does."""
        surveyed, info = self.stepper.step(state, self.batch, Pace(self.key, surveying=True))
        if info.fault():
            return None
        state, losses = state._replace(summaries=surveyed.summaries), list[float]()
        passes = self._passes(state)

        def present_loss(i: int) -> float:
            while len(losses) <= i:
                losses.append(next(passes)[0])
            return losses[i]

        for root, proposer in self.stepper.layout.proposers:
            editor = self.stepper.editors[root]
            bench = self.stepper.bench(root, state, self.batch, info.surveys)
            for proposal in proposer(bench, rng, thorough):
                trial = editor.apply(state, proposal)
                winner = self._race(trial, present_loss, proposal.cost, editor.node)
                if winner is not None:
                    return winner
        return None

    def _race(
        self, trial: State, present_loss: Callable[[int], float], cost: float, node: Node
    ) -> State | None:
        """The trial after a few passes, if it then beats the present state by more than ``cost``.

        Both see the same noise, so sampled sites hardly blur the comparison.

        :param present_loss: from the number of a pass to the loss of the present state there.
        """
        num_passes = _TRIAL_PASSES if node.conjugate else _GRADIENT_TRIAL_PASSES
        by_gradients, lags = not (node.conjugate and node.collapsed), list[float]()
        for i, (loss, state) in enumerate(islice(self._passes(trial), num_passes)):
            if not np.isfinite(loss):
                return None
            goal = min(present_loss(i) - cost, self.loss_to_beat) - self._least_gain(loss)
            lags.append(loss - goal)
            if by_gradients or (len(node.levels) > 1 and i < _PASSES_FOR_TABLES):
                continue
            if lags[-1] < 0:
                self.loss_to_beat = np.inf if self.noisy else loss
                return state
            if i > 1 and lags[-1] > _MAX_PASSES_TO_CATCH_UP * (lags[-2] - lags[-1]):
                return None
        # Atoms or weights that move by gradients are judged only now, by the later passes.
        return state if by_gradients and np.mean(lags[num_passes // 2 :]) < 0 else None

    def _or_fresh_start(self, rng: np.random.Generator, state: State, age: int) -> State:
        """The present clusters, unless a fresh start overtakes them by the time it is as old.

        A fit that had too few atoms, or other rows, covers many clusters with one atom, and cutting
        that in two may gain nothing. A start with more atoms than clusters has only to merge. Where
        no proposer makes births, this is also how new atoms come to hold rows.
        """
        stepper, key, batch = self.stepper, self.key, self.batch
        if not stepper.layout.starts_from_labels:
            return state
        fresh, search = stepper.begin(key, batch), Search(stepper, key, batch)
        last = max(age, SETTLING_STEPS) - 1
        for i in range(last + 1):
            fresh, _ = stepper.step(fresh, batch, Pace(key, i))
            if self.noisy:  # the sites of its new atoms have yet to be fitted
                state, _ = stepper.step(state, batch, Pace(key, i))
            if is_search_step(i):
                fresh = search.improve(rng, fresh, thorough=False)
            if i == last or (is_search_step(i) and i + 1 >= SETTLING_STEPS):
                ours, theirs = self._loss(state), self._loss(fresh)
                if theirs < ours - self._least_gain(ours):
                    return fresh
        return state

    def _loss(self, state: State) -> float:
        passes = islice(self._passes(state), _NOISY_PASSES if self.noisy else 1)
        return float(np.mean([loss for loss, _ in passes]))
