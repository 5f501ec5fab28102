"""Sums over the devices that share out the rows. With one device, each function does nothing.

A sharded step is one program that every device runs on its own rows. Everything but the rows is the
same on every device, so all the devices take the same branches and reach each sum together.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.types import Key, PyTree, Scalar

T = TypeVar("T")

AXIS = "numpyro_bnp_rows"
#: The layouts of an argument or a result: divided among the devices by row, or the same on all.
BY_ROW, SHARED = PartitionSpec(AXIS), PartitionSpec()


def spread(
    fn: Callable[..., T], mesh: Mesh | None, inputs: PyTree, outputs: PyTree
) -> Callable[..., T]:
    """``fn`` as each device of the mesh runs it, given the layouts of its arguments and results."""
    if mesh is None:
        return fn
    return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def count() -> int:
    """The number of devices within a function made by :func:`spread`, and 1 outside."""
    return dict(jax.sharding.get_abstract_mesh().shape).get(AXIS, 1)


def total(tree: T) -> T:
    return tree if count() == 1 else lax.psum(tree, AXIS)


def mean(tree: T) -> T:
    return tree if count() == 1 else lax.pmean(tree, AXIS)


def largest(tree: T) -> T:
    return tree if count() == 1 else lax.pmax(tree, AXIS)


def merged(merge: Callable[[T, T], T], tree: T) -> T:
    """:func:`total`, for statistics that do not simply add."""
    if count() == 1:
        return tree
    parts = lax.all_gather(tree, AXIS)
    first, rest = (jax.tree.map(lambda x, s=s: x[s], parts) for s in (0, slice(1, None)))
    return lax.scan(lambda a, b: (merge(a, b), None), first, rest)[0]


def joined(tree: T) -> T:
    """Every device's rows, end to end. Each device gets them all, so use it on small samples."""
    return tree if count() == 1 else lax.all_gather(tree, AXIS, tiled=True)


def before(x: Scalar) -> Scalar | int:
    """The sum of a scalar over the earlier devices."""
    if count() == 1:
        return 0
    return (lax.all_gather(x, AXIS) * (jnp.arange(count()) < lax.axis_index(AXIS))).sum()


def own(key: Key) -> Key:
    """A key for draws that belong to this device's rows."""
    return key if count() == 1 else fold_in(key, lax.axis_index(AXIS))
