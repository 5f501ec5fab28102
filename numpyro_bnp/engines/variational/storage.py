"""A fit on disk: an ``.npz`` archive of plain arrays, described in ``docs/reference/files.md``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.archives import Format, PathLike
from numpyro_bnp.core.migrations import as_in_variational_file
from numpyro_bnp.core.types import Arrays
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.engines.variational.state import State

FORMAT = Format("NaturalSVI", 1, required=("losses", "num_rows"))
#: Prefixes of the keys of raised truncations, and of the names of groups and levels. A file lacks
#: them if its fit had none.
TRUNCATION, NAMES = "truncation:", "names:"


def under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays whose keys have this prefix, by the rest of their keys."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def as_stored(program: Program, arrays: Mapping[str, Any]) -> Program:
    """The user's program, with the defaults and the raised truncations of a stored fit."""
    sizes = {name: int(size) for name, size in under(TRUNCATION, arrays).items()}
    return with_raised(replace(program, model=as_in_variational_file(program.model, arrays)), sizes)


def named(state: State) -> Arrays:
    """The leaves by name. The optimiser's are numbered, as their layout belongs to Optax."""
    leaves = jax.tree_util.tree_leaves_with_path(state._replace(optimizer=None))
    arrays = {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}
    return arrays | {f"optimizer:{i}": x for i, x in enumerate(jax.tree.leaves(state.optimizer))}


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def write(path: PathLike, state: State, extras: dict[str, Any]) -> None:
    arrays = {n: jax.random.key_data(x) if _is_key(x) else x for n, x in named(state).items()}
    FORMAT.write(path, arrays | extras)


def restore(what: str, arrays: dict[str, Any], like: State) -> State:
    """Fill a state shaped as ``like``, refusing arrays that belong to another model.

    :param what: how errors name the source of the arrays.
    """
    wanted = named(like)
    keys = [name for name in wanted if name in arrays and _is_key(wanted[name])]
    arrays = arrays | {
        n: jax.random.wrap_key_data(arrays[n]) for n in keys if not _is_key(arrays[n])
    }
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
