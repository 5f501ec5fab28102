"""Lending a fit to its proposers, and turning their proposals into states."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.proposals import Fitted, Newborn, Proposal
from numpyro_bnp.core.summaries import Summaries
from numpyro_bnp.core.types import Arrays, PyTree, Scalar
from numpyro_bnp.engines.variational import levels
from numpyro_bnp.engines.variational.batches import LAYOUT, NO_ROWS, Batch
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.start import log_prior, prior_normals
from numpyro_bnp.engines.variational.state import Learned, Normals, State
from numpyro_bnp.ops.devices import BY_ROW, SHARED

T = TypeVar("T")


class Editor:
    """Compiles the functions that one hierarchy's proposers call, and applies their proposals."""

    def __init__(self, objective: Objective, root: str) -> None:
        self.objective, self.root = objective, root
        self.node = objective.layout.structure.nodes[root]
        self.without_rows = cache(lambda fn: jit(partial(self._trace, fn, NO_ROWS)))
        layout = LAYOUT, SHARED, BY_ROW, SHARED
        self.with_rows = cache(lambda fn: objective.compile(partial(self._on_rows, fn), layout))
        self._move_atoms = jit(self._trace_atoms)
        self._pool_of_group: np.ndarray | None = None

    def _trace(self, fn: Callable[..., T], batch: Batch, state: State, *args: PyTree) -> T:
        structure, run = self.objective.layout.structure, self.objective.centre(state, batch)
        if batch is NO_ROWS:
            clusters = run.clusters(structure, self.root, {})
        else:
            clusters = batch.clusters(run, structure, self.root)
        seating = partial(levels.seat, structure, run, state.summaries)
        means = {s: x for s, x in state.learned.normals.loc.items() if s in self.node.atom_sites}

        def atoms_at(by_slot: Arrays) -> tuple[PyTree, Scalar]:
            position = {site: x.reshape(means[site].shape) for site, x in by_slot.items()}
            run = self.objective.centre(state, batch, position)
            return run.measure(self.root).flat_atoms, log_prior(run, position)

        position = jax.tree.map(clusters.measure.flatten, means)
        return fn(Fitted(clusters, state.summaries, seating, position, atoms_at), *args)

    def _on_rows(
        self, fn: Callable[..., T], batch: Batch, state: State, by_device: PyTree, args: tuple
    ) -> T:
        return self._trace(fn, batch, state, by_device, *args)

    def sizes(self, state: State) -> np.ndarray:
        """The expected rows on each atom, shaped (pools, atoms)."""

        def note_pools() -> None:
            self._pool_of_group = self.objective.centre(state).measure(self.root).pool_of_group

        if self._pool_of_group is None:
            jax.eval_shape(note_pools)
        pools = np.asarray(self._pool_of_group)
        counts = np.asarray(self.objective.row_counts(state)[self.root], float)
        sizes = np.zeros((pools.max() + 1, counts.shape[-1]))
        np.add.at(sizes, pools, counts.reshape(-1, counts.shape[-1]))
        return sizes

    def apply(self, state: State, proposal: Proposal) -> State:
        """The trial state that a proposal describes."""
        state = state._replace(summaries=proposal.summaries)
        if self.node.conjugate or proposal.sources is None:
            return state
        emptied = (
            np.zeros(len(proposal.sources), bool) if proposal.emptied is None else proposal.emptied
        )
        return self._move_atoms(state, proposal.sources, emptied, proposal.newborn)

    def _trace_atoms(
        self,
        state: State,
        sources: Annotated[Array, "slots"],
        emptied: Annotated[Array, "slots"],
        newborn: Newborn | None,
    ) -> State:
        """Rearrange atoms that have no closed form, along with the optimiser's state for them.

        Slot ``k`` takes the normal law of slot ``sources[k]``, or returns to the prior if emptied.

        """
        sites, flatten = (
            self.node.atom_sites,
            self.objective.centre(state).measure(self.root).flatten,
        )
        shapes = {site: state.learned.normals.loc[site].shape for site in sites}

        def move(x: Array, shape: tuple[int, ...]) -> Array:
            if x.shape[-len(shape) :] != shape:  # optimiser state that is not kept by atom
                return x
            stacked = x.reshape(-1, *shape)  # an optimiser may remember several steps
            return jax.vmap(lambda x: flatten(x)[sources])(stacked).reshape(x.shape)

        def follow(learned: PyTree) -> PyTree:
            if not isinstance(learned, Learned):
                return learned
            parts = (q | {s: move(q[s], shapes[s]) for s in sites} for q in learned.normals)
            return learned._replace(normals=Normals(*parts))

        def reset(flags: Array | np.ndarray, old: Array, new: Array) -> Array:
            flags = flags.reshape(-1, *(1,) * (flatten(old).ndim - 1))
            return jnp.where(flags, new, flatten(old)).reshape(old.shape)

        learned, optimizer = jax.tree.map(
            follow, (state.learned, state.optimizer), is_leaf=lambda x: isinstance(x, Learned)
        )
        state = state._replace(learned=learned, optimizer=optimizer)
        prior = prior_normals(self.objective, jax.random.key(0), state, sites)
        loc, log_scale = (
            q | {s: reset(emptied, q[s], flatten(p[s])) for s in sites}
            for q, p in zip(learned.normals, prior, strict=True)
        )
        if newborn is not None:
            for site in sites:
                narrower = jnp.minimum(flatten(log_scale[site]), newborn.log_scale[site])
                loc[site] = reset(newborn.flags, loc[site], newborn.loc[site])
                log_scale[site] = reset(newborn.flags, log_scale[site], narrower)
        return state._replace(learned=learned._replace(normals=Normals(loc, log_scale)))


@dataclass(frozen=True)
class Bench:
    """The :class:`~numpyro_bnp.core.proposals.Workbench` of one state."""

    editor: Editor
    state: State
    batch: Batch
    surveys: Mapping[str, PyTree]

    @property
    def mesh(self) -> Mesh | None:
        return self.editor.objective.mesh

    @property
    def summaries(self) -> Summaries:
        return self.state.summaries

    def sizes(self) -> np.ndarray:
        return self.editor.sizes(self.state)

    def call(self, fn: Callable[..., T], *args: PyTree) -> T:
        return self.editor.without_rows(fn)(self.state, *args)

    def call_on_rows(self, fn: Callable[..., T], by_device: PyTree, *args: PyTree) -> T:
        return self.editor.with_rows(fn)(self.batch, self.state, by_device, args)
