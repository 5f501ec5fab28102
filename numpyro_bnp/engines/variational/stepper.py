"""The compiled programs of one fit, as the host calls them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.types import Key
from numpyro_bnp.engines.start import require_finite
from numpyro_bnp.engines.truncation import raised
from numpyro_bnp.engines.variational import growth
from numpyro_bnp.engines.variational.batches import LAYOUT, Batch, Source
from numpyro_bnp.engines.variational.objective import Objective, Outcome
from numpyro_bnp.engines.variational.start import start
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.engines.variational.verdict import Sizes
from numpyro_bnp.engines.variational.workbench import Editor
from numpyro_bnp.ops.devices import BY_ROW, SHARED

# The starting labels are held for this many more steps if a base learns. They can narrow it about a
# hundredfold. With fewer, the first free step would blur many narrow clusters into a few.
_STEPS_FOR_BASES = 6


def culprits(outcome: Outcome) -> str:
    """Describe what was not finite in a step, for an error; empty if all was well."""
    parts, updates = (
        [n for n, good in f.items() if not good] for f in jax.device_get(outcome.finite)
    )
    if parts:
        return f"the ELBO's term for {', '.join(map(repr, parts))}"
    return f"the update of {', '.join(map(repr, updates))}" if updates else ""


class Stepper:
    """Compiles the start and the step, and does so again when it raises a truncation.

    A state from before that must pass through :meth:`widened` to be used again.
    """

    def __init__(self, source: Source, objective: Objective) -> None:
        self._adopt(source, objective)

    def _adopt(self, source: Source, objective: Objective) -> None:
        self.source, self.objective = source, objective
        self.editors = {root: Editor(objective, root) for root in source.structure.roots}
        self._widen = jit(lambda state: growth.widen(objective, self.blank(source.whole()), state))
        self._rescale = jit(partial(objective.rescale, source.observed))
        self._start = objective.compile(
            partial(start, objective), (SHARED, LAYOUT), (SHARED, BY_ROW, SHARED)
        )
        outcome = Outcome(SHARED, SHARED, SHARED, BY_ROW)  # type: ignore[arg-type]
        self._step = objective.compile(
            objective.step, (*[SHARED] * 3, LAYOUT, SHARED, SHARED), outcome
        )

    @property
    def layout(self) -> Layout:
        return self.objective.layout

    def sizes(self, state: State) -> Sizes:
        state = self.widened(state)
        return {root: editor.sizes(state) for root, editor in self.editors.items()}

    def widened(self, state: State) -> State:
        """The state with the present truncations."""
        roots = self.source.structure.roots.items()
        if all(state.summaries[n].counts.shape[-1] == node.shape[-1] for n, node in roots):
            return state
        return self._widen(state)

    def needed_truncations(self, state: State, roots: Iterable[str]) -> dict[str, int]:
        """Larger truncations for those of these roots that have too few atoms, and may get more."""
        sizes, nodes = self.sizes(state), self.source.structure.nodes
        binding = {root: growth.binding(sizes[root]) for root in roots if nodes[root].weight_sites}
        return raised(self.source.program(), binding)

    def raise_truncations(self, state: State, roots: Iterable[str]) -> bool:
        """Adopt the :meth:`needed_truncations`, and say whether there were any."""
        if sizes := self.needed_truncations(state, roots):
            source = self.source.with_truncations(sizes)
            layout = replace(self.layout, structure=source.structure)
            self._adopt(source, replace(self.objective, layout=layout, program=source.program))
        return bool(sizes)

    def rescale(self, state: State, factor: float) -> State:
        """Count each observed row ``factor`` times, to pass between a sample and all the data."""
        return self._rescale(self.widened(state), factor)

    def sample(self, rng: np.random.Generator) -> tuple[Batch, float]:
        """A sample of the rows as a data set of its own, and how many rows each stands for."""
        batch = self.source.sample(rng)
        return self.prepare(batch._replace(scales={})), max(batch.scales.values(), default=1.0)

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
        layout, free = self.layout, batch._replace(held={})
        if batch.held and self.objective.mesh is None:  # compile both programs side by side
            self._start.compile_ahead(key, free)
            self._step.compile_ahead(*self._arguments(key, 0, self.blank(free), batch, 1.0, False))
        state, labels, failures = self._start(key, free)
        require_finite(failures, layout.structure)
        if not (layout.starts_from_labels or labels):
            return state
        held = batch._replace(held=labels)
        outcome = self.step(key, 0, state, held)
        if fault := culprits(outcome):
            raise ValueError(
                f"The fit cannot start: {fault} is not finite. Look for NaN or infinite data not "
                "marked by missing=, a value outside the kernel's support, or a bad group index."
            )
        for _ in range(_STEPS_FOR_BASES if layout.estimated else 0):
            learned = state.learned._replace(bases=outcome.state.learned.bases)
            state = state._replace(learned=learned)
            outcome = self.step(key, 0, state._replace(summaries=outcome.state.summaries), held)
        summaries = dict(outcome.state.summaries)
        for root, node in layout.structure.roots.items():
            if not layout.keeps_labels(root):  # it keeps the summaries that its terms seeded
                summaries |= {name: state.summaries[name] for name in node.levels}
        return state._replace(summaries=summaries)

    def _arguments(
        self, key: Key, i: int, state: State, batch: Batch, rate: float, survey: bool
    ) -> tuple:
        surveying = np.bool_(survey) if batch.held and self.layout.proposers else None
        return key, np.int32(i), state, batch, np.asarray(rate, float), surveying

    def step(
        self, key: Key, i: int, state: State, batch: Batch, rate: float = 1.0, survey: bool = False
    ) -> Outcome:
        """:meth:`Objective.step`. If ``survey``, it also finds out what the proposers need."""
        return self._step(*self._arguments(key, i, state, batch, rate, survey))
