"""The loop of a variational fit: its restarts, its steps, and when it stops."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jax import random

from numpyro_bnp.core import names
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.summaries import combine
from numpyro_bnp.core.types import Key, Scalar
from numpyro_bnp.engines.bars import make_bar
from numpyro_bnp.engines.snapshot import Snapshot
from numpyro_bnp.engines.truncation import raised_in
from numpyro_bnp.engines.variational import growth, priors, storage, verdict
from numpyro_bnp.engines.variational.batches import Batch, Source
from numpyro_bnp.engines.variational.fit import Approximation
from numpyro_bnp.engines.variational.objective import Outcome, family_of
from numpyro_bnp.engines.variational.search import (
    NonFiniteStep,
    Search,
    Step,
    culprits,
    is_move_step,
)
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.engines.variational.verdict import Level, Restart, Sizes, Verdict

# Beyond this many rows, even a full-batch fit takes its start from a sample.
_MAX_ROWS_FOR_FULL_START = 2**18
# A start on a sample takes at most this many steps: the first number if every update has a closed
# form, and the second if some use gradients.
_START_STEPS, _GRADIENT_START_STEPS = 100, 16
# Minibatch fits try proposals on a fresh sample at this step, and each time that the count doubles.
_FIRST_MINIBATCH_PROPOSAL = 255
# Below this many rows, the verdict advises exact draws.
_FEW_ROWS = 1000

Fit = TypeVar("Fit", bound=Approximation)


class Progress(NamedTuple):
    state: State
    losses: list[float]
    stop: str = "steps"  #: as in :class:`Verdict`


def host_seed(key: Key) -> list[int]:
    return np.asarray(random.key_data(key)).tolist()


def _read_late(steps: Iterator[tuple[Outcome, State, State]]) -> Iterator[Step]:
    """Check each step only once the next has been sent, so that the device need not wait."""
    for (outcome, before, after), _ in pairwise(chain[Any](steps, [None])):
        if fault := culprits(outcome):
            raise NonFiniteStep(fault)
        yield Step(float(outcome.loss), before, after)


class Loop(Generic[Fit]):
    """One call of ``NaturalSVI.run`` or ``load``, whose result is of the class ``kind``."""

    def __init__(
        self,
        kind: type[Fit],
        search: Search,
        num_steps: int = 0,
        patience: int | None = None,
        progress_bar: bool = False,
    ) -> None:
        self.kind, self.search = kind, search
        self.num_steps, self.patience, self.progress_bar = num_steps, patience, progress_bar
        self.restarts: tuple[Restart, ...] = ()
        self._rescaled = jit(self._rescale)
        self.finished: list[Progress] = []  # the restarts that have ended
        self.current: Progress | None = None
        #: While the fit works on a sample, the rows that each of its rows stands for.
        self.factor = 1.0

    @property
    def source(self) -> Source:
        return self.search.source

    def result(self, progress: Progress) -> Fit:
        objective, source = self.search.objective, self.source
        state = self.search.widened(progress.state)
        losses, data = np.array(progress.losses, float), Snapshot.of(source.program())
        count = verdict.count_clusters(self._sizes(state))
        said = Verdict(progress.stop, count, self.restarts, tuple(self._notes()))
        recorded = priors.record(objective, state)
        sampled = source.streamed or source.mesh is not None
        return self.kind(losses, objective, state, source.size, recorded, data, sampled, said)

    def _notes(self) -> Iterator[str]:
        """What the run changed, and what one of its kind may have missed."""
        source = self.source
        for name, size in raised_in(source.original.model).items():
            yield f"The truncation of {name!r} was raised to {size}."
        if not self.search.proposers:
            return
        if source.batch_size and source.sample_size < source.size:
            yield (
                f"Clusters were sought in samples of {source.sample_size:,} of the {source.size:,} "
                "rows, so one that is both rare and near another may be missed. A run on arrays, "
                "without batch_size, looks at all the rows. It can take this fit as init_state=."
            )
        if source.size * source.rows_per_unit < _FEW_ROWS:
            yield (
                "With so few rows, a variational fit may join clusters that overlap, and bnp.fit "
                "is quick enough. It can take this fit as init_state=."
            )

    def _sizes(self, state: State) -> Sizes:
        state = self.search.widened(state)
        return {name: lender.sizes(state) for name, lender in self.search.lenders.items()}

    def _best(self, runs: list[Progress], noisy: bool) -> Progress:
        return min(runs, key=lambda run: Level.of(run.losses, noisy).loss)

    def latest(self) -> Progress | None:
        """What an interrupted run has reached, if it has begun."""
        runs = self.finished + [r for r in [self.current] if r and (r.losses or not self.finished)]
        if not runs:
            return None
        best = self._best(runs, self.search.noisy)
        if self.factor == 1:
            return best
        return Progress(self.rescale(best.state, self.factor), [])

    def rescale(self, state: State, factor: float) -> State:
        """Count each observed row ``factor`` times, to pass between a sample and all the data."""
        return self._rescaled(self.search.widened(state), factor)

    def _rescale(self, state: State, factor: Scalar) -> State:
        run = self.search.objective.centre(state)
        roots = self.source.structure.roots.values()
        names = {n for r in roots if set(r.terms) & set(self.source.observed) for n in r.levels}
        summaries = {
            name: combine(family_of(run, name), s, s, (factor, 0.0)) if name in names else s
            for name, s in state.summaries.items()
        }
        return state._replace(summaries=summaries)

    def last_occupied(self, fit: Approximation) -> dict[str, np.ndarray]:
        """By root with random weights, the probability that each pool's last atom holds a row."""
        nodes, sizes = self.source.structure.nodes, self._sizes(fit._state)
        return {n: growth.last_occupied(x) for n, x in sizes.items() if nodes[n].weight_sites}

    def _sample(self, rng: np.random.Generator) -> tuple[Batch, float] | None:
        """A sample of the rows as a data set of its own, and how many rows each stands for."""
        batch = self.source.pick(rng, self.source.sample_size, consume=False)
        if batch is None:
            return None
        return self.search.prepare(batch._replace(scales={})), max(
            batch.scales.values(), default=1.0
        )

    def restore(self, what: str, arrays: dict[str, Any]) -> State:
        state = storage.restore(what, arrays, self.search.blank(self.source.whole()))
        objective = self.search.objective
        priors.require_same(what, priors.stored(arrays), priors.record(objective, state))
        if stored := storage.under(storage.NAMES, arrays):
            names.require_same(what, stored, priors.names(objective, state))
        return state

    def _restarts(self, keys: list[Key], run: Callable[[Key], Progress], noisy: bool) -> Progress:
        for key in keys:
            self.finished.append(run(key))
        if len(keys) > 1:
            ends = [(Level.of(x.losses, noisy), self._sizes(x.state)) for x in self.finished]
            self.restarts = verdict.compare(ends)
        return self._best(self.finished, noisy)

    def from_scratch(self, keys: list[Key]) -> Progress:
        """Fit from each key's start, and return the best.

        With minibatches or many rows, the starts compete on a sample if they can, and only the
        winner goes on to all the data.
        """
        source, search = self.source, self.search
        rng, batch = np.random.default_rng(host_seed(keys[0])), None
        if source.batch_size is None and (
            source.size * source.rows_per_unit <= _MAX_ROWS_FOR_FULL_START
            or source.size == 1
            or not source.batchable
        ):
            batch, noisy = search.prepare(source.whole()), search.noisy
        elif not search.keeps_labels:
            # Terms with no labels are started on a sample, but every restart runs on all the rows.
            batch, noisy = source.pick(rng, source.sample_size, consume=False), True
        if (first := batch) is not None:
            return self._restarts(keys, lambda k: self.finish(k, search.begin(k, first), []), noisy)
        sample = self._sample(rng)
        assert sample is not None
        batch, factor = sample

        def start(key: Key) -> Progress:
            steps = range(_GRADIENT_START_STEPS if search.noisy else _START_STEPS)
            state, num_rows = (
                search.begin(key, batch),
                round(source.size / factor) * source.rows_per_unit,
            )
            results = search.climb(key, host_seed(key), state, batch, steps, num_rows)
            return self._record(results, state, [], False)

        self.factor = factor
        state = self.rescale(self._restarts(keys, start, search.noisy).state, factor)
        self.finished, self.current, self.factor = [], Progress(state, []), 1.0
        return self.finish(keys[0], state, [])

    def resume(self, key: Key, fit: Approximation) -> Progress:
        """Go on from an earlier fit, which may have had other rows."""
        source, state = (
            self.source,
            self.restore("init_state", storage.named(fit._state) | fit._description),
        )
        now = source.size, Snapshot.of(source.program()).checksums
        self.search.start_due = now != (fit._num_rows, fit._data.checksums)
        return self.finish(
            key, self.rescale(state, source.size / max(fit._num_rows, 1)), fit.losses
        )

    def finish(self, key: Key, state: State, losses: list[float] | np.ndarray) -> Progress:
        """Take the run's steps on all the data, after those whose ``losses`` are given."""
        source, steps = self.source, range(len(losses), len(losses) + self.num_steps)
        if source.batch_size is None:
            batch = self.search.prepare(source.whole())
            results = self.search.climb(
                key, host_seed(key), state, batch, steps, max(source.size, 1) * source.rows_per_unit
            )
        else:
            results = _read_late(self._minibatches(key, state, steps, source.batch_size))
        return self._record(results, state, list(losses), self.progress_bar)

    def _minibatches(
        self, key: Key, state: State, steps: range, size: int
    ) -> Iterator[tuple[Outcome, State, State]]:
        search, seed = self.search, host_seed(key)
        # The start has already seen a sample worth several batches, so the first steps are smaller.
        # If some sites move by gradients, its statistics go stale and count for only one.
        delay = 1.0 if search.noisy else max(self.source.sample_size / size, 1.0)
        for schedule in search.schedules:
            schedule.begin(steps.start, minibatch=True)
        for i in steps:
            rng = np.random.default_rng([*seed, i])
            if (batch := self.source.pick(rng, size)) is None:
                return
            rates = (schedule.step_size(i) for schedule in search.schedules)
            rate = min(rates, default=1 / (delay + (i + 1) / 4))
            outcome = search.step(key, i, state, search.paced(i, batch), rate)
            before, state = state, outcome.state
            # A fit that is continued has had no start on these rows, so it tries proposals at once.
            due = 0 < steps.start == i or (i >= _FIRST_MINIBATCH_PROPOSAL and is_move_step(i))
            if due and search.proposers and (sample := self._sample(rng)):
                batch, factor = sample
                trial = search.move(key, rng, self.rescale(state, 1 / factor), batch, True)[0]
                state = search.widened(state)
                # The trial's statistics come from one sample, and are noisier than the running
                # ones. So it is kept only if it changes the number of clusters.
                if search.num_clusters(trial) != search.num_clusters(
                    self.rescale(state, 1 / factor)
                ):
                    state = self.rescale(trial, factor)
            state = search.scheduled_edits(key, i, state, self.source.whole(), False)
            yield outcome, before, state

    def _record(
        self, results: Iterator[Step], state: State, losses: list[float], show: bool
    ) -> Progress:
        """Run the steps, keep their losses, and stop early if ``patience`` runs out."""
        good, window, first = state, self.patience, len(losses)
        least_gain = self.search.tolerance * self.source.size * self.source.rows_per_unit
        stop, earlier = "steps", state
        noisy = self.search.noisy or self.source.batch_size is not None
        self.current = Progress(state, losses)
        with make_bar(show, total=self.num_steps) as bar:
            try:
                for loss, good, state, settled in results:  # noqa: B007
                    losses.append(loss)
                    self.current = Progress(state, losses)
                    bar.set_postfix_str(f"loss {loss:.7g}", refresh=False)
                    bar.update()
                    done = len(losses) - first
                    stop = "tolerance" if settled else stop
                    earlier = state if 4 * done <= 3 * self.num_steps else earlier
                    if noisy and window and done % window == 0 and done > window:
                        gain = np.mean(losses[-2 * window : -window]) - np.mean(losses[-window:])
                        if gain < least_gain:
                            stop = "level"
                            break
            except NonFiniteStep as fault:
                error = FloatingPointError(
                    f"Step {len(losses)} stopped the fit: {fault} is not finite. Check the data "
                    "for NaN, or lower the optimizer's step size. The last good state is error.fit."
                )
                error.fit = self.result(Progress(good, losses, "not finite"))  # type: ignore[attr-defined]
                raise error from None
            bar.total = bar.n
        if stop == "steps" and (noisy or not least_gain):
            steady = verdict.have_like_sizes(self._sizes(earlier), self._sizes(state))
            if steady and verdict.has_levelled(losses[first:], least_gain):
                stop = "level"
        return Progress(state, losses, "steps" if self.search.is_forming(len(losses) - 1) else stop)
