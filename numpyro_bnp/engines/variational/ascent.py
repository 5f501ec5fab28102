"""The steps of a fit from a given state: their sizes, the searches between them, and their end."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from jax import random

from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.search import SETTLING_STEPS, Search, is_search_step
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.engines.variational.steps import Pace, StepInfo
from numpyro_bnp.engines.variational.verdict import count_clusters
from numpyro_bnp.types import Key

# Noisy steps have the size 1 / (1 + i / _MEMORY), or less with minibatches. That averages the noise
# of about the last quarter of the steps, and forgets the early ones. Any such size converges, so it
# bears only on speed.
_MEMORY = 4
# Steps alone empty spare atoms slowly. So a root that no proposer edits is not judged to have too
# few atoms until the fit ends or has taken this many steps. Minibatch fits wait as long to search,
# since a search takes dozens of passes over a sample of many batches.
_MANY_STEPS = 256


class Step(NamedTuple):
    loss: float
    before: State
    after: State
    settled: bool = False  #: whether it gained less than the tolerance, and no edit helped


class NonFiniteStep(Exception):
    """Carries a description of the sites at fault."""


def host_seed(key: Key) -> list[int]:
    return np.asarray(random.key_data(key)).tolist()


def _checked_loss(info: StepInfo) -> float:
    if fault := info.fault():
        raise NonFiniteStep(fault)
    return float(info.loss)


class Ascent:
    """Takes numbered steps. A step's noise depends only on the key and on its number.

    :param rows_are_new: whether the first state was fitted to other rows.
    """

    def __init__(
        self, stepper: Stepper, key: Key, steps: range, rows_are_new: bool = False
    ) -> None:
        self.stepper, self.key, self.steps = stepper, key, steps
        self.rows_are_new = rows_are_new and bool(stepper.layout.proposers)
        self.schedules = [schedule for _, schedule, _ in stepper.layout.schedules]
        self.seed = host_seed(key)

    def is_forming(self, i: int) -> bool:
        return any(schedule.is_forming(i) for schedule in self.schedules)

    def full_batches(self, state: State, batch: Batch, least_gain: float) -> Iterator[Step]:
        """Steps on one batch, until one gains less than ``least_gain`` and no edit helps."""
        layout, search, previous = self.stepper.layout, self._search(batch), np.inf
        for schedule in self.schedules:
            schedule.begin(self.steps.start, minibatch=False)
        for i in self.steps:
            rate = 1 / (1 + i / _MEMORY) if layout.sampled else 1.0
            stepped, info = self._step(i, state, batch, rate)
            loss, before, state = _checked_loss(info), state, stepped
            gain = previous - loss if layout.is_monotone else abs(previous - loss)
            converged = not layout.has_gradients and least_gain > 0 and gain < least_gain
            if converged or (is_search_step(i) and i + 1 >= SETTLING_STEPS):
                state = self._grow(search, self._rng(i), i, state, final=converged)
            elif is_search_step(i):
                state = search.improve(self._rng(i), state, thorough=False)
            previous, edited = loss, state is not stepped
            state = self._scheduled_edits(i, state, batch, converged and not self.is_forming(i))
            settled = converged and not (edited or self.is_forming(i))
            yield Step(loss, before, state, settled)
            if settled:
                return

    def minibatches(self, state: State, size: int) -> Iterator[Step]:
        """Each step is checked only once the next has been sent, so the device need not wait."""
        for (info, before, after), _ in pairwise(chain[Any](self._send(state, size), [None])):
            yield Step(_checked_loss(info), before, after)

    def with_enough_atoms(self, i: int, state: State) -> State:
        """The last state, from step ``i``, grown if the fit ended before its atoms were judged."""
        stepper = self.stepper
        if not stepper.needed_truncations(state, stepper.layout.searched_roots(final=True)):
            return state
        if stepper.source.batch_size is not None:
            return self._grow_on_sample(self._rng(i), i, state, final=True)
        search = self._search(stepper.prepare(Batch()))
        return self._grow(search, self._rng(i), i, state, final=True)

    def _send(self, state: State, size: int) -> Iterator[tuple[StepInfo, State, State]]:
        layout, source = self.stepper.layout, self.stepper.source
        # The start has already seen a sample worth several batches, so the first steps are smaller.
        # If some sites move by gradients, its statistics go stale and count for only one.
        delay = 1.0 if layout.has_gradients else max(source.sample_size / size, 1.0)
        for schedule in self.schedules:
            schedule.begin(self.steps.start, minibatch=True)
        for i in self.steps:
            rng = self._rng(i)
            if (batch := self.stepper.source.pick(rng, size)) is None:
                return
            rates = (schedule.step_size(i) for schedule in self.schedules)
            rate = min(rates, default=1 / (delay + (i + 1) / _MEMORY))
            before, (state, info) = state, self._step(i, state, batch, rate)
            # A fit that is continued has had no start on these rows, so it searches at once.
            if 0 < self.steps.start == i or (is_search_step(i) and i + 1 >= _MANY_STEPS):
                roots = layout.searched_roots(final=i + 1 >= _MANY_STEPS)
                if layout.proposers or self.stepper.needed_truncations(state, roots):
                    state = self._grow_on_sample(rng, i, state, final=False)
            state = self._scheduled_edits(i, state, Batch(), converged=False)
            yield info, before, state

    def _rng(self, i: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, i])

    def _step(self, i: int, state: State, batch: Batch, rate: float) -> tuple[State, StepInfo]:
        return self.stepper.step(state, batch, Pace(self.key, i, rate, self.is_forming(i)))

    def _search(self, batch: Batch) -> Search:
        search = Search(self.stepper, self.key, batch, self.rows_are_new)
        self.rows_are_new = False
        return search

    def _grow(
        self, search: Search, rng: np.random.Generator, i: int, state: State, final: bool
    ) -> State:
        roots = self.stepper.layout.searched_roots(final or i + 1 >= _MANY_STEPS)
        return search.improve_and_grow(rng, state, roots, age=min(i + 1, len(self.steps)))

    def _grow_on_sample(self, rng: np.random.Generator, i: int, state: State, final: bool) -> State:
        """Search on a sample of the rows, and keep the result if it has another number of clusters.

        Otherwise it is no better than the state, whose statistics come from more rows. But if new
        atoms have brought sampled sites, only the search has fitted those.
        """
        stepper = self.stepper
        batch, factor = stepper.sample(rng)
        shrunk = stepper.rescale(state, 1 / factor)
        trial = self._grow(self._search(batch), rng, i, shrunk, final)
        widened = stepper.widened(state)
        changed = count_clusters(stepper.sizes(trial)) != count_clusters(stepper.sizes(shrunk))
        has_new_sites = widened is not state and bool(stepper.layout.sampled)
        return stepper.rescale(trial, factor) if changed or has_new_sites else widened

    def _scheduled_edits(self, i: int, state: State, batch: Batch, converged: bool) -> State:
        """Apply the schedules' edits after step ``i``, and add atoms if too few are left."""
        for root, schedule, may_edit in self.stepper.layout.schedules:
            if not may_edit:
                continue
            bench = self.stepper.bench(root, state, batch, {})
            if (summaries := schedule.edit(bench, self.key, i, converged)) is not None:
                state = state._replace(summaries=summaries)
            changed = summaries is not None or schedule.is_forming(i - 1)
            formed = changed and not schedule.is_forming(i)
            if formed and self.stepper.raise_truncations(state, [root]):
                state = self.stepper.widened(state)
                schedule.note_more_atoms(i)
        return state
