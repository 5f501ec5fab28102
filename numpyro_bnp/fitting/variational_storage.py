"""A variational fit as plain arrays, in the format that ``docs/reference/files.md`` describes.

A state holds statistics, not posteriors. Under another prior they would silently give another
answer, so a fingerprint describes the priors. It leaves out the rows, which may change.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.migrations import as_in_variational_file
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing import groups
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.objective import Objective, family_of
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.posterior.fingerprint import require_same
from numpyro_bnp.runtime.archives import Format, flattened, group
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Scalar

FORMAT = Format("NaturalSVI", 1, required=("losses", "num_rows"))
# The probes lie this many standard deviations from the fitted means, and so span the posterior.
_PROBE_OFFSETS = np.array([-3.0, 0.0, 3.0])


def as_stored(program: Program, arrays: Mapping[str, Any]) -> Program:
    """The user's program, with the defaults and the raised truncations of a stored fit."""
    sizes = {name: int(size) for name, size in group(arrays, "truncation").items()}
    return with_raised(replace(program, model=as_in_variational_file(program.model, arrays)), sizes)


def _named(state: State) -> Arrays:
    """The leaves by name. The optimiser's are numbered, as their layout belongs to Optax."""
    leaves = jax.tree_util.tree_leaves_with_path(state._replace(optimizer=None))
    arrays = {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}
    return arrays | {f"optimizer:{i}": x for i, x in enumerate(jax.tree.leaves(state.optimizer))}


def _priors(layout: Layout, state: State, problem: Problem) -> Arrays:
    """The part of a fingerprint that describes the model's priors.

    Processes and families are described by their parameters. A site's prior may be of any class,
    so it is described by *probes*: its log density at a few points near the fit. Atoms with no
    closed form are also probed by their recorded values there.
    """
    structure, objective = layout.structure, Objective(layout, problem.program)

    def probe(offset: Scalar) -> Arrays:
        position = Arrays()
        for normals in state.concentrations, state.learned.normals:
            position |= normals.at(dict.fromkeys(normals.loc, offset))
        run = objective.run(state.learned, position)
        found = {n: run.log_prob(n).mean() for n in position if n not in structure.terms}
        for node in (node for node in structure.nodes.values() if not node.conjugate):
            records = (name for name in node.atom_records if name in run.records)
            found |= {name: jnp.arcsinh(run.records[name]).mean() for name in records}
        return {name: jnp.nan_to_num(x) for name, x in found.items()}

    run = objective.centre(state)
    parts = [(n, part) for n in run.messages for part in (run.process(n), family_of(run, n))]
    parameters = {
        f"{name}:{type(part).__name__}:{field}": value
        for name, part in parts
        if part is not None
        for field, value in part.arrays().items()
    }
    return flattened({"prior": parameters, "probe": jax.vmap(probe)(cast(Array, _PROBE_OFFSETS))})


def fingerprint_of(
    layout: Layout, state: State, problem: Problem, program: Program
) -> dict[str, np.ndarray]:
    """The fingerprint of a problem's priors, and of the names of its groups and levels.

    :param program: the user's own, from which the problem was made.
    """
    priors = jit(partial(_priors, layout))(state, problem)
    return jax.device_get(priors | flattened({"names": program.outline.names}))


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def with_groups(counts: Arrays, structure: Structure) -> Arrays:
    """Counts by measure, with empty groups added or dropped at the end to suit a structure."""
    shapes = {name: x.shape for name, x in structure.nodes.items() if not (x.local or x.levels)}
    new = groups.resized(counts, shapes, "constant")
    # The unchanged counts may span several machines, and device_put would refuse those.
    return counts | jax.device_put({name: x for name, x in new.items() if x is not counts[name]})


def state_with_groups(state: State, structure: Structure) -> State:
    counts = with_groups({name: x.counts for name, x in state.summaries.items()}, structure)
    summaries = {name: x._replace(counts=counts[name]) for name, x in state.summaries.items()}
    return state._replace(summaries=summaries)


def to_arrays(state: State, raised: Mapping[str, int]) -> dict[str, Any]:
    """The state, and the truncations that were raised."""
    arrays = {n: jax.random.key_data(x) if _is_key(x) else x for n, x in _named(state).items()}
    return arrays | flattened({"truncation": raised})


def restored(what: str, arrays: Mapping[str, Any], stepper: Stepper) -> State:
    """The state in these arrays. Their fingerprint must be that of the stepper's model.

    :param what: how errors name the source of the arrays.
    """
    blank = stepper.blank(Batch())
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), blank.summaries)
    like = state_with_groups(blank._replace(summaries=zeros), stepper.source.problem.true_structure)
    state = state_with_groups(_filled(what, dict(arrays), like), stepper.layout.structure)
    now = fingerprint_of(
        stepper.layout, state, stepper.source.problem.small, stepper.source.program
    )
    if not group(arrays, "probe"):  # the files of release 0.1.0 have none
        now = {key: x for key, x in now.items() if not key.startswith("probe:")}
    require_same(what, arrays, now, "Use the priors of the fit.")
    return state


def _filled(what: str, arrays: dict[str, Any], like: State) -> State:
    wanted = _named(like)
    for name, leaf in wanted.items():
        if name in arrays and _is_key(leaf):
            arrays[name] = jax.random.wrap_key_data(arrays[name])
    stored = {name for name in arrays if name.split(":")[0] in State._fields}
    for name in sorted(wanted.keys() | stored):
        found = np.shape(arrays[name]) if name in stored else "absent"
        needed = wanted[name].shape if name in wanted else "absent"
        if found != needed:
            raise ValueError(
                f"{what} does not match this model: {name!r} is {found} there and {needed} here. "
                "Use the model, truncation and optimizer of the fit."
            )
    leaves = [jnp.asarray(arrays[name], leaf.dtype) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
