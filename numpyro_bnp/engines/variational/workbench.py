"""What a proposer may see of a fit, and how its proposal becomes a state.

A proposer is ordinary Python, but must often compute with the model: to score a merge, say, it
needs the family and the statistics. So it hands a function to a :class:`Bench`, which compiles
that function and calls it on the present fit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_bnp.core.protocols.proposals import Fitted, Newborn, Proposal
from numpyro_bnp.core.summaries import Summaries
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational import levels
from numpyro_bnp.engines.variational.batches import BATCH_LAYOUT, Batch, Source
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.start import log_prior, prior_normals
from numpyro_bnp.engines.variational.state import Layout, Learned, Normals, State
from numpyro_bnp.ops.devices import BY_ROW, SHARED
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, AtomCounts, PyTree, Scalar

T = TypeVar("T")
PerSlot = Annotated[Array, "slots"]


def _view(layout: Layout, root: str, state: State, problem: Problem, batch: Batch | None) -> Fitted:
    """One hierarchy of the fit, as a proposer's function sees it. Only a batch gives it terms."""
    structure, objective = layout.structure, Objective(layout, problem.program)
    run, sites = objective.centre(state), structure.nodes[root].atom_sites
    if batch is None:
        clusters = run.clusters(structure, root, {})
    else:
        clusters = batch.clusters(run, structure, root)
    seating = partial(levels.seat, structure, run, state.summaries)
    means = {site: x for site, x in state.learned.normals.loc.items() if site in sites}

    def atoms_at(by_slot: Arrays) -> tuple[PyTree, Scalar]:
        position = {site: x.reshape(means[site].shape) for site, x in by_slot.items()}
        run = objective.centre(state, position)
        return run.measure(root).flat_atoms, log_prior(run, position)

    position = jax.tree.map(clusters.measure.flatten, means)
    return Fitted(clusters, state.summaries, seating, position, atoms_at)


def _move_atoms(
    layout: Layout,
    root: str,
    state: State,
    problem: Problem,
    sources: PerSlot,
    emptied: PerSlot,
    newborn: Newborn | None,
) -> State:
    """Rearrange atoms that have no closed form, along with the optimiser's state for them.

    Slot ``k`` takes the normal law of slot ``sources[k]``. It then returns to the prior if it is
    emptied, or takes the law of a newborn atom.
    """
    objective, sites = Objective(layout, problem.program), layout.structure.nodes[root].atom_sites
    flatten = objective.centre(state).measure(root).flatten

    def copy_slots(site: str, x: Array) -> Array:
        shape = state.learned.normals.loc[site].shape
        if x.shape[-len(shape) :] != shape:  # optimiser state that is not kept by atom
            return x
        stacked = x.reshape(-1, *shape)  # an optimiser may remember several steps
        return jax.vmap(lambda x: flatten(x)[sources])(stacked).reshape(x.shape)

    def follow(tree: PyTree) -> PyTree:
        if not isinstance(tree, Learned):
            return tree
        parts = (q | {site: copy_slots(site, q[site]) for site in sites} for q in tree.normals)
        return tree._replace(normals=Normals(*parts))

    def overwrite(flags: Array | np.ndarray, old: Array, new: Array) -> Array:
        flags = flags.reshape(-1, *(1,) * (flatten(old).ndim - 1))
        return jnp.where(flags, new, flatten(old)).reshape(old.shape)

    moved = jax.tree.map(follow, state, is_leaf=lambda x: isinstance(x, Learned))
    prior = prior_normals(objective.centre(moved), sites)
    loc, log_scale = map(dict, moved.learned.normals)
    for site in sites:
        loc[site] = overwrite(emptied, loc[site], flatten(prior.loc[site]))
        log_scale[site] = overwrite(emptied, log_scale[site], flatten(prior.log_scale[site]))
        if newborn is not None:
            narrower = jnp.minimum(flatten(log_scale[site]), newborn.log_scale[site])
            loc[site] = overwrite(newborn.flags, loc[site], newborn.loc[site])
            log_scale[site] = overwrite(newborn.flags, log_scale[site], narrower)
    return moved._replace(learned=moved.learned._replace(normals=Normals(loc, log_scale)))


class Editor:
    """Keeps the compiled functions of one hierarchy's proposers, and applies their proposals."""

    def __init__(self, source: Source, layout: Layout, root: str) -> None:
        self.source, self.layout, self.root = source, layout, root
        self.node = layout.structure.nodes[root]
        self.compiled = cache(self._compile)
        self._move_atoms = jit(partial(_move_atoms, layout, root))

    def _compile(self, fn: Callable[..., PyTree], on_rows: bool) -> jit:
        layout, root = self.layout, self.root  # ``self`` holds the data, and so has no form

        def call(
            state: State, problem: Problem, batch: Batch | None, by_device: tuple, args: tuple
        ) -> PyTree:
            return fn(_view(layout, root, state, problem, batch), *by_device, *args)

        inputs = SHARED, BY_ROW, BATCH_LAYOUT, BY_ROW, SHARED
        return jit(self.source.problem.spread(call, inputs, SHARED) if on_rows else call)

    @cached_property
    def _pool_of_group(self) -> np.ndarray:
        return np.asarray(self.source.program.outline.measure(self.root).pool_of_group)

    def by_pool(self, counts: AtomCounts) -> Annotated[np.ndarray, "pools atoms"]:
        """Sum the root's counts over the groups that share a pool."""
        sizes = np.zeros((self._pool_of_group.max() + 1, counts.shape[-1]))
        np.add.at(sizes, self._pool_of_group, np.asarray(counts).reshape(-1, counts.shape[-1]))
        return sizes

    def apply(self, state: State, proposal: Proposal) -> State:
        """The trial state that a proposal describes."""
        learned = state.learned._replace(normals=state.learned.normals.with_laws(proposal.laws))
        state = state._replace(summaries=proposal.summaries, learned=learned)
        sources, emptied = proposal.sources, proposal.emptied
        if self.node.conjugate or sources is None:
            return state
        emptied = np.zeros(len(sources), bool) if emptied is None else emptied
        problem = self.source.problem.small
        return self._move_atoms(state, problem, sources, emptied, proposal.newborn)


@dataclass(frozen=True)
class Bench:
    """The :class:`~numpyro_bnp.core.protocols.proposals.Workbench` of one state."""

    editor: Editor
    state: State
    batch: Batch
    surveys: Mapping[str, PyTree]
    count: Callable[[State], Arrays]  #: from a state to the rows on each atom, by measure

    @property
    def mesh(self) -> Mesh | None:
        return self.editor.source.problem.mesh

    @property
    def summaries(self) -> Summaries:
        return self.state.summaries

    def sizes(self) -> np.ndarray:
        return self.editor.by_pool(self.count(self.state)[self.editor.root])

    def call(self, fn: Callable[..., T], *args: PyTree) -> T:
        problem = self.editor.source.problem.small
        return self.editor.compiled(fn, False)(self.state, problem, None, (), args)

    def call_on_rows(self, fn: Callable[..., T], by_device: PyTree, *args: PyTree) -> T:
        problem, batch = self.editor.source.problem_for(self.batch)
        return self.editor.compiled(fn, True)(self.state, problem, batch, (by_device,), args)
