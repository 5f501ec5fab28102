"""Checks that raise an error which names the argument. Traced values pass unchecked."""

import numbers
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, PyTree, Shape


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(tree))


def require(
    name: str, value: Input, test: Callable[[np.ndarray], ArrayLike], rule: str, cure: str = ""
) -> None:
    """Raise an error that names the argument and the first entry that fails ``test``.

    :param rule: what the entries must be, such as "positive".
    :param cure: a sentence that tells the user what to do about it.
    """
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


def whole(name: str, value: Input, below: float = np.inf, least: int = 0, cure: str = "") -> None:
    """Refuse any entry that is not a whole number with ``least <= value < below``."""
    span = f"of {least} or more" if below == np.inf else f"from {least} to {below - 1}"

    def test(x: np.ndarray) -> np.ndarray:
        return (x >= least) & (x < below) & (x % 1 == 0)

    require(name, value, test, f"a whole number {span}", cure)


def in_support(
    name: str, value: np.ndarray, support: constraints.Constraint, used: np.ndarray
) -> None:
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


def size(name: str, value: object, least: int = 1) -> int:
    """``value`` as a Python integer of at least ``least``, which can be the size of an array."""
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a Python integer of {least} or more, but is {value!r}.")
    return int(value)


def broadcast(what: str, **shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{what} have shapes that do not match: {found}.") from None
