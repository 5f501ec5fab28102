"""Steps on a fixed set of rows, and the trials that decide on proposals.

The proposals are births and merges of clusters, like those of Hughes and Sudderth (2013).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.structure import Node
from numpyro_bnp.core.types import Key
from numpyro_bnp.engines.start import require_finite
from numpyro_bnp.engines.truncation import raised
from numpyro_bnp.engines.variational import growth
from numpyro_bnp.engines.variational.batches import LAYOUT, Batch, Source
from numpyro_bnp.engines.variational.objective import Objective, Outcome
from numpyro_bnp.engines.variational.start import start
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.engines.variational.workbench import Bench, Lender
from numpyro_bnp.ops.devices import BY_ROW, SHARED

# A proposal gets this many passes to overtake the present state: the first number if the atoms have
# a closed form, and the second if they move by gradients.
_TRIAL_PASSES, _GRADIENT_TRIAL_PASSES = 12, 30
# A proposal is dropped once it would need this many more passes at its present pace.
_MAX_PASSES_TO_CATCH_UP = 20
# At most this many proposals are kept between one step and the next.
_MAX_KEPT_PROPOSALS = 50
# A fresh start that competes with the present clusters takes these numbers of passes, with
# proposals after each.
_FRESH_ROUNDS = 4, 4, 8
# The starting labels are held for this many more steps if a base learns. They can narrow it about a
# hundredfold.
_STEPS_FOR_BASES = 6


class Step(NamedTuple):
    loss: float
    before: State
    after: State
    settled: bool = False  #: whether it gained less than the tolerance, and no edit helped


class NonFiniteStep(Exception):
    """Carries a description of the sites at fault."""


def culprits(outcome: Outcome) -> str:
    """Describe what was not finite in a step, for an error; empty if all was well."""
    parts, updates = (
        [n for n, good in f.items() if not good] for f in jax.device_get(outcome.finite)
    )
    if parts:
        return f"the ELBO's term for {', '.join(map(repr, parts))}"
    return f"the update of {', '.join(map(repr, updates))}" if updates else ""


def _came_back(lender: Lender, start: State, trial: State, end: State) -> bool:
    """Whether a trial's clusters returned to those of the start. It then won only by rounding."""
    before, during, after = map(lender.sizes, (start, trial, end))
    edited = (before > 0.5).sum() != (during > 0.5).sum()
    return bool(edited and np.allclose(after, before, rtol=1e-4, atol=0.05))


class Search:
    """Holds the compiled programs of one fit, and replaces them when it raises a truncation.

    A state from before that must pass through :meth:`widened` to be used again.
    """

    def __init__(self, source: Source, objective: Objective, tolerance: float) -> None:
        self.tolerance = tolerance
        #: Whether the next thorough search should try a fresh start, as the rows are new to it.
        self.start_due = False
        #: Whether some sites or params move by gradients, so that the loss need not fall steadily.
        self.noisy = objective.layout.has_gradients
        layout, structure = objective.layout, objective.layout.structure
        self.proposers = [(root, x) for root, all_ in layout.proposers.items() for x in all_]
        self.schedules = [x for pairs in layout.schedules.values() for x, _ in pairs]
        #: Whether every hierarchy starts from labels. Only then can the first steps be taken on a
        #: sample of the rows.
        self.keeps_labels = all(map(layout.keeps_labels, structure.roots))
        #: Whether a step can raise the loss even without noise. Expected tables and auxiliary
        #: variables are approximations, and some terms give no bound.
        self.approximate = not all(map(layout.bounds_evidence, structure.roots)) or any(
            node.has_auxiliary or not node.levels for node in structure.nodes.values()
        )
        self._adopt(source, objective)

    def _adopt(self, source: Source, objective: Objective) -> None:
        self.source, self.objective = source, objective
        self.lenders = {root: Lender(objective, root) for root in source.structure.roots}
        self._widen = jit(lambda state: growth.widen(objective, self.blank(source.whole()), state))
        self._start = objective.compile(
            partial(start, objective), (SHARED, LAYOUT), (SHARED, BY_ROW, SHARED)
        )
        outcome = Outcome(SHARED, SHARED, SHARED, BY_ROW)  # type: ignore[arg-type]
        self._step = objective.compile(
            objective.step, (*[SHARED] * 3, LAYOUT, SHARED, SHARED), outcome
        )

    def widened(self, state: State) -> State:
        """The state with the present truncations."""
        roots = self.source.structure.roots.items()
        if all(state.summaries[n].counts.shape[-1] == node.shape[-1] for n, node in roots):
            return state
        return self._widen(state)

    def _raise_truncations(self, state: State, roots: Iterable[str]) -> dict[str, int]:
        """Give more atoms to those of these roots that need them. Returns their new truncations.

        A fit starts with every atom in use, so ask only once its edits have found no more to do.
        """
        nodes = self.source.structure.nodes
        weighted = (root for root in roots if nodes[root].weight_sites)
        binding = {root: growth.binding(self.lenders[root].sizes(state)) for root in weighted}
        if sizes := raised(self.source.program(), binding):
            source = self.source.with_truncations(sizes)
            layout = replace(self.objective.layout, structure=source.structure)
            self._adopt(source, replace(self.objective, layout=layout, program=source.program))
        return sizes

    def prepare(self, batch: Batch) -> Batch:
        """Give a batch held labels that are all -1, and so leave every row free.

        Its steps then share one compiled program with the first step, which does hold labels.
        """
        labels = self._start.eval_shape(jax.random.key(0), batch._replace(held={}))[1]
        place = self.objective.mesh and NamedSharding(self.objective.mesh, BY_ROW)
        held = {n: jnp.full(x.shape, -1, jnp.int32, device=place) for n, x in labels.items()}
        return batch._replace(held=held)

    def blank(self, batch: Batch) -> State:
        """The shapes of a state."""
        return self._start.eval_shape(jax.random.key(0), batch)[0]

    def begin(self, key: Key, batch: Batch) -> State:
        """The first state, whose summaries come from steps that hold the starting labels."""
        free = batch._replace(held={})
        if batch.held and self.objective.mesh is None:  # compile both programs side by side
            self._start.compile_ahead(key, free)
            self._step.compile_ahead(*self._arguments(key, 0, self.blank(free), batch, 1.0, False))
        state, labels, failures = self._start(key, free)

        require_finite(failures, self.objective.layout.structure)
        if not (self.keeps_labels or labels):
            return state
        layout, held = self.objective.layout, batch._replace(held=labels)
        outcome = self.step(key, 0, state, held, 1.0)
        if fault := culprits(outcome):
            raise ValueError(
                f"The fit cannot start: {fault} is not finite. Look for NaN or infinite data not "
                "marked by missing=, a value outside the kernel's support, or a bad group index."
            )
        # Under its prior median, a base that learns would blur many narrow clusters into a few.
        for _ in range(_STEPS_FOR_BASES if layout.estimated else 0):
            learned = state.learned._replace(bases=outcome.state.learned.bases)
            state = state._replace(learned=learned)
            fitted = state._replace(summaries=outcome.state.summaries)
            outcome = self.step(key, 0, fitted, held, 1.0)
        roots = (
            node for name, node in layout.structure.roots.items() if not layout.keeps_labels(name)
        )
        seeded = {name: state.summaries[name] for root in roots for name in root.levels}
        return state._replace(summaries=outcome.state.summaries | seeded)

    def _arguments(
        self, key: Key, i: int, state: State, batch: Batch, rate: float, survey: bool
    ) -> tuple:
        surveying = np.bool_(survey) if batch.held and self.proposers else None
        return key, np.int32(i), state, batch, np.asarray(rate, float), surveying

    def step(
        self, key: Key, i: int, state: State, batch: Batch, rate: float, survey: bool = False
    ) -> Outcome:
        return self._step(*self._arguments(key, i, state, batch, rate, survey))

    def rate(self, i: int) -> float:
        """The size of full-batch step ``i``. It decays if sites are sampled, to average noise."""
        return 4 / (4 + i) if self.objective.layout.sampled else 1.0

    def _passes(self, key: Key, state: State, batch: Batch) -> Iterator[tuple[float, State]]:
        for i in range(_GRADIENT_TRIAL_PASSES):
            outcome = self.step(key, i, state, batch, 1.0)
            state = outcome.state
            yield np.inf if culprits(outcome) else float(outcome.loss), state

    def _rounding(self, loss: float) -> float:
        """The least gain that counts."""
        # Point estimates stall within some rounding errors of their best, so that a trial which
        # comes back to the present clusters could win again and again.
        steps = 64 if self.objective.layout.estimated else 2
        return 1e-3 + steps * float(jnp.finfo(jnp.result_type(float)).eps) * abs(loss)

    def _race(
        self, key: Key, trial: State, batch: Batch, rival: Callable[[int], float], node: Node
    ) -> State | None:
        """The trial after a few passes, if it then beats the present state after as many.

        Both see the same noise, so sampled sites hardly blur the comparison.

        :param rival: from the number of a pass to the loss that the trial must beat there.
        """
        gaps: list[float] = []
        for i, (loss, state) in enumerate(self._passes(key, trial, batch)):
            gaps.append(loss - rival(i) + self._rounding(loss))
            if not np.isfinite(loss):
                return None
            # Atoms that move by gradients are judged only at the end, by the mean gap. With several
            # levels, the loss is not to be trusted until two passes after an edit.
            if not node.conjugate or (len(node.levels) > 1 and i < 2):
                continue
            if gaps[-1] < 0:
                return state
            if i + 1 == _TRIAL_PASSES or (
                i > 1 and gaps[-1] > _MAX_PASSES_TO_CATCH_UP * (gaps[-2] - gaps[-1])
            ):
                return None
        return state if np.mean(gaps[len(gaps) // 2 :]) < 0 else None

    def _round(
        self, key: Key, rng: np.random.Generator, state: State, batch: Batch, thorough: bool
    ) -> State | None:
        """The state that follows from the first proposal to win its trial, if any does."""
        outcome = self.step(key, 0, state, batch, 1.0, survey=True)
        if culprits(outcome):
            return None
        state, losses = state._replace(summaries=outcome.state.summaries), list[float]()
        passes = self._passes(key, state, batch)

        def rival(i: int) -> float:
            while len(losses) <= i:
                losses.append(next(passes)[0])
            return losses[i]

        for root, proposer in self.proposers:
            lender = self.lenders[root]
            for proposal in proposer(Bench(lender, state, batch, outcome.surveys), rng, thorough):
                trial, cost = lender.apply(state, proposal), proposal.cost
                winner = self._race(key, trial, batch, lambda i, c=cost: rival(i) - c, lender.node)  # type: ignore[misc]
                if winner is not None and not _came_back(lender, state, trial, winner):
                    return winner
        return None

    def move(
        self, key: Key, rng: np.random.Generator, state: State, batch: Batch, thorough: bool
    ) -> tuple[State, bool]:
        """Keep proposals until none raises the ELBO. Returns the state, and whether any did.

        A ``thorough`` search that ends with too few atoms to spare goes on with more.
        """
        kept, roots = 0, dict.fromkeys(root for root, _ in self.proposers)
        while self.proposers and kept < _MAX_KEPT_PROPOSALS:
            if (winner := self._round(key, rng, state, batch, thorough)) is not None:
                state, kept = winner, kept + 1
            elif thorough and (self._raise_truncations(state, roots) or self.start_due):
                self.start_due = False
                state, kept = self._or_fresh_start(key, rng, self.widened(state), batch), 1
            else:
                break
        return state, kept > 0

    def _or_fresh_start(
        self, key: Key, rng: np.random.Generator, state: State, batch: Batch
    ) -> State:
        """The present clusters, unless a fresh start soon overtakes them.

        A fit that had too few atoms, or other rows, covers many clusters with one atom, and cutting
        that in two may gain nothing. A start with more atoms than clusters has only to merge.
        """
        if not self.keeps_labels:
            return state
        fresh = self.begin(key, batch)
        for steps in _FRESH_ROUNDS:
            for i in range(steps):
                fresh = self.step(key, i, fresh, batch, 1.0).state
            fresh = self.move(key, rng, fresh, batch, thorough=False)[0]
        ours, theirs = (next(self._passes(key, x, batch))[0] for x in (state, fresh))
        return fresh if theirs < ours - self._rounding(ours) else state

    def num_clusters(self, state: State) -> list[int]:
        return [int((lender.sizes(state) > 0.5).sum()) for lender in self.lenders.values()]

    def is_forming(self, i: int) -> bool:
        return any(schedule.is_forming(i) for schedule in self.schedules)

    def paced(self, i: int, batch: Batch) -> Batch:
        """The batch, with a flag for whether the clusters are still forming at step ``i``."""
        return batch._replace(forming=np.bool_(self.is_forming(i)))

    def scheduled_edits(
        self, key: Key, i: int, state: State, whole: Batch, converged: bool
    ) -> State:
        """Apply the schedules' edits after step ``i``, and add atoms if too few are left."""
        for root, pairs in self.objective.layout.schedules.items():
            for schedule in (schedule for schedule, edits in pairs if edits):
                bench = Bench(self.lenders[root], state, whole, {})
                if (summaries := schedule.edit(bench, key, i, converged)) is not None:
                    state = state._replace(summaries=summaries)
                changed = summaries is not None or schedule.is_forming(i - 1)
                formed = changed and not schedule.is_forming(i)
                if formed and self._raise_truncations(state, [root]):
                    state = self.widened(state)
                    schedule.note_more_atoms(i)
        return state

    def climb(
        self, key: Key, seed: list[int], state: State, batch: Batch, steps: range, num_rows: int
    ) -> Iterator[Step]:
        """Full-batch steps, until one is settled."""
        previous = np.inf
        for schedule in self.schedules:
            schedule.begin(steps.start, minibatch=False)
        for i in steps:
            outcome = self.step(key, i, state, self.paced(i, batch), self.rate(i))
            if fault := culprits(outcome):
                raise NonFiniteStep(fault)
            loss, before, state = float(outcome.loss), state, outcome.state
            gain = abs(previous - loss) if self.approximate else previous - loss
            converged = not self.noisy and self.tolerance > 0 and gain < self.tolerance * num_rows
            previous, moved = loss, False
            if converged or is_move_step(i):
                rng = np.random.default_rng([*seed, i])
                state, moved = self.move(key, rng, state, batch, converged or i >= 15)
            state = self.scheduled_edits(key, i, state, batch, converged and not self.is_forming(i))
            settled = converged and not (moved or self.is_forming(i))
            yield Step(loss, before, state, settled)
            if settled:
                return


def is_move_step(i: int) -> bool:
    """Proposals are tried after 4, 8, 16, ... steps."""
    return i >= 3 and i & (i + 1) == 0
