"""Picking and setting entries of pytrees, in forms that compile well inside a loop."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from numpyro_bnp.runtime import policy
from numpyro_bnp.types import PyTree, Scalar

T = TypeVar("T")


def take_rows(rows: PyTree, index: ArrayLike | slice) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[index], rows)


def at(tree: PyTree, i: Scalar | int, axis: int = 0) -> PyTree:
    """Entry ``i`` of each array. Unlike indexing, it lets a CPU compile its loop as one kernel."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, axis % x.ndim, False), tree)


def put(tree: T, i: Scalar | int, new: PyTree, axis: int = -1) -> T:
    """The arrays with ``new`` as their entry ``i``. It is the counterpart of :func:`at`."""
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, i, axis % x.ndim), tree, new
    )


def pick(u: Scalar, member: Annotated[Array, "rows"]) -> Scalar:
    """The number of a row where ``member`` is true, chosen evenly by the uniform draw ``u``."""
    ranks = jnp.cumsum(member, dtype=jnp.int32)
    return (ranks < u * ranks[-1]).sum(dtype=jnp.int32)


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """``flag``, or under ``vmap`` whether it holds for any member of the batch.

    A ``cond`` on this still takes one branch, where one on a batch of flags would take both.
    """
    return flag


@any_in_batch.def_vmap
def _any_along_axis(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any(0)), False


def slowly_if(flag: Array, slowly: Callable[[], T], quick: T) -> T:
    """``slowly()`` if ``flag`` holds for any member of a batch of chains, or else ``quick``."""
    is_batched = policy.current().batches_chains
    return lax.cond(any_in_batch(flag) if is_batched else flag, slowly, lambda: quick)


def only_if(wanted: Array, make: Callable[[], T], otherwise: T) -> T:
    """``make()`` if it is ``wanted``. A batch skips it too, unless one of its members wants it."""
    return lax.cond(
        any_in_batch(wanted), lambda: select(wanted, make(), otherwise), lambda: otherwise
    )


def select(condition: Array, a: T, b: T) -> T:
    """``jnp.where`` for two pytrees of the same structure."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def compact(member: Annotated[Array, "rows"]) -> tuple[Array, Scalar]:
    """The row numbers where ``member`` is true, followed by zeros, and how many there are."""
    size = member.shape[0]
    rank = jnp.cumsum(member, dtype=jnp.int32)
    numbers = jnp.arange(size, dtype=jnp.int32)
    target = jnp.where(member, rank - 1, size)
    return jnp.zeros_like(numbers).at[target].set(numbers, mode="drop"), rank[-1]
