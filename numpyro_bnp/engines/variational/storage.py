"""A fit as plain arrays, for its file and for ``init_state=``. See ``docs/reference/files.md``.

A state holds statistics, not posteriors. Under another prior they would silently give another
answer, so the arrays also describe the priors. They do not describe the rows, which may change.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core import names
from numpyro_bnp.core.migrations import as_in_variational_file
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.engines.variational.objective import Objective, family_of
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.runtime.archives import Format
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Scalar

FORMAT = Format("NaturalSVI", 1, required=("losses", "num_rows"))
#: Prefixes of the keys of raised truncations, and of the names of groups and levels. A file lacks
#: them if its fit had none.
TRUNCATION, NAMES = "truncation:", "names:"
#: Prefixes of the keys that describe the priors. Processes and families are described by their
#: parameters, and any other prior by probes. Files of release 0.1.0 have no probes.
PARAMETERS, PROBES = "prior:", "probe:"
# The probes lie this many standard deviations from the fitted means, and so span the posterior.
_PROBE_OFFSETS = np.array([-3.0, 0.0, 3.0])
# Priors differ if their numbers do by this fraction. It allows for float32, and for other devices.
_TOLERANCE = 1e-4


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays whose keys have this prefix, by the rest of their keys."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def as_stored(program: Program, arrays: Mapping[str, Any]) -> Program:
    """The user's program, with the defaults and the raised truncations of a stored fit."""
    sizes = {name: int(size) for name, size in _under(TRUNCATION, arrays).items()}
    return with_raised(replace(program, model=as_in_variational_file(program.model, arrays)), sizes)


def _named(state: State) -> Arrays:
    """The leaves by name. The optimiser's are numbered, as their layout belongs to Optax."""
    leaves = jax.tree_util.tree_leaves_with_path(state._replace(optimizer=None))
    arrays = {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}
    return arrays | {f"optimizer:{i}": x for i, x in enumerate(jax.tree.leaves(state.optimizer))}


def _priors(objective: Objective, state: State) -> dict[str, np.ndarray]:
    """A description of the model's priors.

    A site's prior may be of any class, so it is identified by probes: its log density at a few
    points near the fit. Atoms with no closed form are also probed by their recorded values there.
    """
    structure = objective.layout.structure

    def probe(state: State, offset: Scalar) -> Arrays:
        position = Arrays()
        for normals in state.concentrations, state.learned.normals:
            position |= normals.at(dict.fromkeys(normals.loc, offset))
        run = objective.run(state.learned, position)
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


def _names(objective: Objective, state: State) -> dict[str, np.ndarray]:
    """The names of the model's groups and levels, which give the summaries their meaning too."""
    read = jit(lambda state: objective.centre(state).names)
    return jax.device_get(read(state)) if read.eval_shape(state) else {}


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_arrays(objective: Objective, state: State, raised: Mapping[str, int]) -> dict[str, Any]:
    """The state, and what a model must match to read it: its priors, truncations and names."""
    arrays = {n: jax.random.key_data(x) if _is_key(x) else x for n, x in _named(state).items()}
    return (
        arrays
        | _priors(objective, state)
        | {TRUNCATION + name: size for name, size in raised.items()}
        | {NAMES + site: x for site, x in _names(objective, state).items()}
    )


def from_arrays(what: str, arrays: Mapping[str, Any], objective: Objective, like: State) -> State:
    """Fill a state shaped as ``like``, refusing arrays that belong to another model.

    :param what: how errors name the source of the arrays.
    """
    state = _filled(what, dict(arrays), like)
    _require_same_priors(what, arrays, _priors(objective, state))
    if stored := _under(NAMES, arrays):
        names.require_same(what, stored, _names(objective, state))
    return state


def _require_same_priors(what: str, arrays: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    prefixes = (PARAMETERS, PROBES) if _under(PROBES, arrays) else (PARAMETERS,)
    for name in sorted(name for name in arrays.keys() | now.keys() if name.startswith(prefixes)):
        ours, theirs = (np.asarray(x.get(name, np.nan), float) for x in (now, arrays))
        scale, part = np.abs(ours).max(), repr(name)
        if name.startswith(PROBES):  # a log density near zero has no relative precision
            scale, part = scale + 1, f"the prior of {name.removeprefix(PROBES)!r}"
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= _TOLERANCE * scale:
            raise ValueError(
                f"{what} does not match this model: {part} differs. Use the priors of the fit."
            )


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
