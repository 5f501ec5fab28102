"""A record of a fit's priors, so that it is never read or continued under different ones.

A fit stores statistics, not posteriors. With another prior they would silently give another answer.
"""

from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.types import Arrays, Scalar
from numpyro_bnp.engines.variational.batches import NO_ROWS
from numpyro_bnp.engines.variational.objective import Objective, family_of
from numpyro_bnp.engines.variational.state import State

#: Prefixes of the record's keys. Processes and families are recorded by their parameters, and any
#: other prior by probes. Files that were written by release 0.1.0 have no probes.
PARAMETERS, PROBES = "prior:", "probe:"
# The probes lie this many standard deviations from the fitted means.
_PROBE_OFFSETS = np.array([-3.0, 0.0, 3.0])


def record(objective: Objective, state: State) -> dict[str, np.ndarray]:
    """The record of the model's present priors.

    A site's prior may be of any class, so it is identified by probes: its log density at a few
    points near the fit. Atoms with no closed form are also probed by their recorded values there.
    """
    structure = objective.layout.structure

    def probe(state: State, offset: Scalar) -> Arrays:
        position = Arrays()
        for normals in state.concentrations, state.learned.normals:
            position |= normals.at(dict.fromkeys(normals.loc, offset))
        run = objective.run(NO_ROWS, state.learned, position)
        found = {n: run.log_prob(n).mean() for n in position if n not in structure.terms}
        for node in (node for node in structure.nodes.values() if not node.conjugate):
            records = (name for name in node.atom_records if name in run.records)
            found |= {name: jnp.arcsinh(run.records[name]).mean() for name in records}
        return {PROBES + name: jnp.nan_to_num(x) for name, x in found.items()}

    def read(state: State) -> Arrays:
        run = objective.centre(state)
        parts = [(n, part) for n in run.messages for part in (run.process(n), family_of(run, n))]
        return jax.vmap(probe, (None, 0))(state, cast(Array, _PROBE_OFFSETS)) | {
            f"{PARAMETERS}{name}:{type(part).__name__}:{field}": value
            for name, part in parts
            if part is not None
            for field, value in part.arrays().items()
        }

    return jax.device_get(jit(read)(state))


def names(objective: Objective, state: State) -> dict[str, np.ndarray]:
    """The names of the model's groups and levels, which give the summaries their meaning too."""
    read = jit(lambda state: objective.centre(state).names)
    return jax.device_get(read(state)) if read.eval_shape(state) else {}


def stored(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The record, out of all the arrays of a saved fit."""
    return {name: x for name, x in arrays.items() if name.startswith((PARAMETERS, PROBES))}


def require_same(what: str, then: Mapping[str, np.ndarray], now: Mapping[str, np.ndarray]) -> None:
    names = then.keys() | now.keys()
    if not any(name.startswith(PROBES) for name in then):
        names = {name for name in names if not name.startswith(PROBES)}
    for name in sorted(names):
        ours, theirs = (np.asarray(x.get(name, np.nan), float) for x in (now, then))
        scale = np.abs(ours).max() + name.startswith(PROBES)
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= 1e-4 * scale:
            part = f"the prior of {name.removeprefix(PROBES)!r}" if PROBES in name else repr(name)
            raise ValueError(
                f"{what} does not match this model: {part} differs. Use the priors of the fit."
            )
