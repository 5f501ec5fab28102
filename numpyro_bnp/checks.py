"""Conversion and checking of user input. Traced values pass unchecked."""

import numbers
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(x: Any) -> Any:
    """An array from a number, list, pandas or SciPy sparse object, kept on the host if it is."""
    if isinstance(x, jax.Array | np.ndarray):
        return x
    if hasattr(x, "toarray"):
        return x.toarray()
    if is_traced(x):
        return jnp.asarray(x)
    array = np.asarray(x)
    if array.dtype == object and hasattr(x, "to_numpy"):  # mixed or nullable pandas columns
        return x.to_numpy(float, na_value=np.nan)
    return array.astype(float) if array.dtype == object else array


def as_arrays(tree: Any) -> Any:
    """:func:`as_array` on the members of dicts and tuples. A list is one array."""
    return jax.tree.map(as_array, tree, is_leaf=lambda x: isinstance(x, list))


def as_float(x: Any) -> Any:
    x = as_array(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def require(name: str, value: Any, test: Callable[[Any], Any], rule: str, cure: str = "") -> None:
    """Raise an error that names the argument and the first entry that fails ``test``."""
    if is_traced(value):
        return
    value = np.asarray(value)
    with np.errstate(invalid="ignore"):
        good = np.asarray(test(value))
    if not good.all():
        where = tuple(int(i) for i in np.argwhere(~good)[0])
        found = np.broadcast_to(value, good.shape)[where]
        place = f" at index {where[0] if len(where) == 1 else where}" if where else ""
        raise ValueError(f"{name} must be {rule}, but is {found}{place}. {cure}".rstrip())


def finite(name: str, value: Any) -> Any:
    value = as_float(value)
    require(name, value, np.isfinite, "finite")
    return value


def positive(name: str, value: Any) -> Any:
    value = as_float(value)
    require(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")
    return value


def whole(name: str, value: Any, below: float = np.inf, least: int = 0, cure: str = "") -> None:
    span = f"of {least} or more" if below == np.inf else f"from {least} to {below - 1}"

    def test(x: Any) -> Any:
        return (x >= least) & (x < below) & (x % 1 == 0)

    require(name, value, test, f"a whole number {span}", cure)


def groups(name: str, value: Any) -> Any:
    """A vector of group numbers."""
    value = as_array(value)
    if value.ndim != 1 or not value.size or not jnp.issubdtype(value.dtype, jnp.number):
        raise ValueError(
            f"{name} must be a vector with a group number for each draw, but has shape "
            f"{value.shape} and type {value.dtype}."
        )
    whole(name, value, cure="Number the groups from 0.")
    return value.astype(np.int32)


def in_support(name: str, value: np.ndarray, support: Any, used: np.ndarray) -> None:
    """Refuse values outside a NumPyro constraint, wherever ``used`` is true."""
    while hasattr(support, "reinterpreted_batch_ndims"):
        support = support.base_constraint
    if is_traced(support):
        return
    with jax.ensure_compile_time_eval():
        inside = np.asarray(support(value.astype(int) if value.dtype == bool else value))
    inside = inside.reshape(inside.shape + (1,) * support.event_dim)
    rule = f"{'a whole number ' if support.is_discrete else ''}in the kernel's support, {support}"
    require(name, value, lambda _: inside | ~used, rule, "Correct it, or use another kernel.")


def size(name: str, value: Any, least: int = 1) -> int:
    """A static size."""
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a Python integer of {least} or more, but is {value!r}.")
    return int(value)


def num_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def fits(what: str, needed: int, cure: str) -> None:
    """Refuse a number of bytes that is over half the memory of the host or of all the devices."""
    if os.name != "posix":
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        memory = min(memory, limit * jax.device_count())
    if needed > memory / 2:
        raise ValueError(
            f"{what} needs {needed / 1e9:,.1f} GB, which is over half of the {memory / 1e9:,.1f} "
            f"GB of memory here. {cure}"
        )


def broadcast(what: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return tuple(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{what} have shapes that do not match: {found}.") from None


def cholesky(name: str, matrix: Any) -> Any:
    """The factor of a matrix that must be symmetric positive definite."""
    matrix = finite(name, matrix)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    if is_traced(matrix):
        return jnp.linalg.cholesky(matrix)
    matrix = np.asarray(matrix, float)
    try:
        tril = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} must be positive definite. Add a positive amount to its diagonal."
        ) from None
    scale = np.linalg.norm(tril, axis=-1)
    skew = np.abs(matrix - np.swapaxes(matrix, -1, -2))
    if (skew > 1e-4 * scale[..., None] * scale[..., None, :]).any():
        raise ValueError(f"{name} must be symmetric. If it is a factor L, pass L @ L.T.")
    return tril


def resolvable(name: str, table: np.ndarray, present: Any = True) -> None:
    """Refuse columns whose spread is lost in the rounding of their offset."""
    if len(table) < 8:  # too few to tell a spread from chance
        return
    present = np.broadcast_to(present, table.shape).reshape(len(table), -1)
    precision = np.finfo(jnp.result_type(float))
    for column, keep in zip(table.reshape(len(table), -1).T, present.T, strict=True):
        column = column[keep].astype(float)
        if (
            column.size
            and 0 < np.ptp(column)
            and column.std() < 64 * precision.eps * abs(column.mean())
        ):
            raise ValueError(
                f"{name} has a spread of {column.std():.3g} around {column.mean():.3g}, which "
                f"{precision.dtype} cannot resolve. Centre the data, or enable float64 with "
                "numpyro.enable_x64()."
            )


def pitman_yor(owner: str, concentration: Any, discount: Any) -> tuple[Any, Any]:
    """Parameters with ``0 <= discount < 1`` and ``concentration > -discount``."""
    name = f"{owner}: concentration"
    concentration, discount = finite(name, concentration), as_float(discount)
    broadcast(f"{owner}: parameters", concentration=concentration.shape, discount=discount.shape)
    require(f"{owner}: discount", discount, lambda d: (d >= 0) & (d < 1), "in [0, 1)")
    if not is_traced(discount):
        rule = "greater than -discount" if np.any(np.asarray(discount)) else "positive"
        require(name, concentration, lambda a: a > -np.asarray(discount), rule)
    return concentration, discount
