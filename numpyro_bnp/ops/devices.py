"""Sums over the devices that share out the rows. With one device, each function does nothing.

A sharded step is one program that every device runs on its own rows. All else that it holds is the
same on every device, so they take the same branches and reach each sum together.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.sharding import Mesh, PartitionSpec

AXIS = "numpyro_bnp_rows"
#: How an argument or a result is laid out.
BY_ROW, SHARED = PartitionSpec(AXIS), PartitionSpec()


def spread(fn: Callable, mesh: Mesh | None, inputs: Any, outputs: Any) -> Callable:
    """``fn`` as each device of the mesh runs it, given the layouts of its arguments and results."""
    if mesh is None:
        return fn
    return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def count() -> int:
    return dict(jax.sharding.get_abstract_mesh().shape).get(AXIS, 1)


def total(tree: Any) -> Any:
    return tree if count() == 1 else lax.psum(tree, AXIS)


def mean(tree: Any) -> Any:
    return tree if count() == 1 else lax.pmean(tree, AXIS)


def largest(tree: Any) -> Any:
    return tree if count() == 1 else lax.pmax(tree, AXIS)


def merged(merge: Callable[[Any, Any], Any], tree: Any) -> Any:
    """:func:`total`, for statistics that do not simply add."""
    if count() == 1:
        return tree
    parts = lax.all_gather(tree, AXIS)
    first, rest = (jax.tree.map(lambda x, s=s: x[s], parts) for s in (0, slice(1, None)))
    return lax.scan(lambda a, b: (merge(a, b), None), first, rest)[0]


def joined(tree: Any) -> Any:
    """Every device's rows, end to end. It is for small samples."""
    return tree if count() == 1 else lax.all_gather(tree, AXIS, tiled=True)


def before(x: Array) -> Any:
    """The sum of a scalar over the earlier devices."""
    if count() == 1:
        return 0
    return (lax.all_gather(x, AXIS) * (jnp.arange(count()) < lax.axis_index(AXIS))).sum()


def own(key: Array) -> Array:
    """A key for draws that belong to this device's rows."""
    return key if count() == 1 else random.fold_in(key, lax.axis_index(AXIS))
