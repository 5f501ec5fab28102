"""The compiled programs of one fit, as the host calls them."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from numpyro_bnp.engines.start import require_finite
from numpyro_bnp.engines.tracing.params import compiled_params
from numpyro_bnp.engines.truncation import raised
from numpyro_bnp.engines.variational import growth, start, steps
from numpyro_bnp.engines.variational.batches import BATCH_LAYOUT, Batch, Source
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.engines.variational.steps import Pace, StepInfo
from numpyro_bnp.engines.variational.verdict import Sizes
from numpyro_bnp.engines.variational.workbench import Bench, Editor
from numpyro_bnp.ops.devices import BY_ROW, SHARED
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Key, PyTree

# The starting labels are held for this many more steps if a base learns. They can narrow it about a
# hundredfold. With fewer, the first free step would blur many narrow clusters into a few.
_STEPS_FOR_BASES = 6


class Stepper:
    """Compiles the start and the step, and does so again when it raises a truncation.

    A state from before that must pass through :meth:`widened` to be used again.
    """

    def __init__(self, source: Source, layout: Layout) -> None:
        self._adopt(source, layout)

    def _adopt(self, source: Source, layout: Layout) -> None:
        self.source, self.layout, spread = source, layout, source.problem.spread
        self.editors = {root: Editor(source, layout, root) for root in layout.structure.roots}
        inputs = SHARED, BY_ROW, BATCH_LAYOUT, SHARED
        info = StepInfo(SHARED, SHARED, SHARED, BY_ROW)  # type: ignore[arg-type]
        self._init = jit(spread(partial(start.init, layout), inputs, (SHARED, BY_ROW, SHARED)))
        self._step = jit(spread(partial(steps.step, layout), inputs, (SHARED, info)))
        self._first_params = compiled_params(source.program)
        self._rescale = jit(partial(steps.rescale, layout, source.observed))
        self._count = jit(partial(steps.counts, layout))

    def counts(self, state: State) -> Arrays:
        """By measure, the expected rows on each atom, with those of its descendants."""
        state = self.widened(state)
        if all(len(node.levels) == 1 for node in self.layout.structure.nodes.values()):
            return {name: summary.counts for name, summary in state.summaries.items()}
        return self._count(state, self.source.problem.small)

    def sizes(self, state: State) -> Sizes:
        counts = self.counts(state)
        return {root: editor.by_pool(counts[root]) for root, editor in self.editors.items()}

    def bench(self, root: str, state: State, batch: Batch, surveys: dict[str, PyTree]) -> Bench:
        return Bench(self.editors[root], state, batch, surveys, self.counts)

    def widened(self, state: State) -> State:
        """The state with the present truncations."""
        roots = self.layout.structure.roots.items()
        if all(state.summaries[n].counts.shape[-1] == node.shape[-1] for n, node in roots):
            return state
        return self._widen(state, self.source.problem.small)

    def needed_truncations(
        self, state: State, roots: Iterable[str], lacking: Collection[str] = ()
    ) -> dict[str, int]:
        """Larger truncations for those of these roots that have too few atoms, and may get more.

        :param lacking: roots that have too few, whatever their clusters' sizes.
        """
        sizes, nodes = self.sizes(state), self.layout.structure.nodes
        roots = (root for root in roots if nodes[root].weight_sites)
        binding = {root: root in lacking or growth.binding(sizes[root]) for root in roots}
        return raised(self.source.program, binding)

    def raise_truncations(
        self, state: State, roots: Iterable[str], lacking: Collection[str] = ()
    ) -> bool:
        """Adopt the :meth:`needed_truncations`, and say whether there were any."""
        if sizes := self.needed_truncations(state, roots, lacking):
            source = self.source.with_truncations(sizes)
            self._adopt(source, replace(self.layout, structure=source.structure))
            self._widen = jit(partial(growth.widen, self.layout, self.blank(Batch())))
        return bool(sizes)

    def rescale(self, state: State, factor: float) -> State:
        """Count each observed row ``factor`` times, to pass between a sample and all the data."""
        return self._rescale(self.widened(state), self.source.problem.small, factor)

    def sample(self, rng: np.random.Generator) -> tuple[Batch, float]:
        """A sample of the rows as a data set of its own, and how many rows each stands for."""
        batch = self.source.sample(rng)
        return self.prepare(batch._replace(scales={})), max(batch.scales.values(), default=1.0)

    def prepare(self, batch: Batch) -> Batch:
        """Give a batch held labels that are all -1, and so leave every row free.

        Its steps then share one compiled program with the first step, which does hold labels.
        """
        labels = self._init.eval_shape(*self._init_arguments(jax.random.key(0), batch))[1]
        mesh = self.source.problem.mesh

        def free(like: jax.ShapeDtypeStruct) -> jax.Array:
            if mesh is None:  # JAX would compile a program to fill it
                return jax.device_put(np.full(like.shape, -1, np.int32))
            return jnp.full(like.shape, -1, jnp.int32, device=NamedSharding(mesh, BY_ROW))

        return batch._replace(held=jax.tree.map(free, labels))

    def blank(self, batch: Batch) -> State:
        """The shapes of a state."""
        return self._init.eval_shape(*self._init_arguments(jax.random.key(0), batch))[0]

    def _init_arguments(self, key: Key, batch: Batch) -> tuple:
        params = self._first_params(key) if self.layout.constraints else {}
        return key, *self.source.problem_for(batch._replace(held={})), params

    def _step_arguments(self, state: State, batch: Batch, pace: Pace) -> tuple:
        key, number, rate, forming, surveying = pace
        surveying = np.bool_(surveying) if batch.held and self.layout.proposers else None
        pace = Pace(key, np.int32(number), np.asarray(rate, float), np.bool_(forming), surveying)  # type: ignore[arg-type]
        return state, *self.source.problem_for(batch), pace

    def step(self, state: State, batch: Batch, pace: Pace) -> tuple[State, StepInfo]:
        return self._step(*self._step_arguments(state, batch, pace))

    def begin(self, key: Key, batch: Batch) -> State:
        """The first state, whose summaries come from steps that hold the starting labels."""
        layout, arguments = self.layout, self._init_arguments(key, batch)
        if batch.held and self.source.problem.mesh is None:  # compile both programs side by side
            self._init.compile_ahead(*arguments)
            self._step.compile_ahead(*self._step_arguments(self.blank(batch), batch, Pace(key)))
        state, labels, failures = self._init(*arguments)
        require_finite(failures, layout.structure)
        if not (layout.starts_from_labels or labels):
            return state
        held = batch._replace(held=labels)
        fitted, info = self.step(state, held, Pace(key))
        if fault := info.fault():
            raise ValueError(
                f"The fit cannot start: {fault} is not finite. Look for NaN or infinite data not "
                "marked by missing=, a value outside the kernel's support, or a bad group index."
            )
        for _ in range(_STEPS_FOR_BASES if layout.estimated else 0):
            state = state._replace(learned=state.learned._replace(bases=fitted.learned.bases))
            fitted, _ = self.step(state._replace(summaries=fitted.summaries), held, Pace(key))
        summaries = dict(fitted.summaries)
        for root, node in layout.structure.roots.items():
            if not layout.keeps_labels(root):  # it keeps the summaries that its terms seeded
                summaries |= {name: state.summaries[name] for name in node.levels}
        return state._replace(summaries=summaries)
