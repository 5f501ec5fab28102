"""The arrays within a model's objects, whether or not those objects are complete pytrees.

A user's distribution or term often holds arrays that it has not declared to JAX. Flattening it as a
pytree would drop them, so objects of those kinds are copied attribute by attribute.
"""

import dataclasses
import gc
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.runtime import compat


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in for an array that has been taken out of an object."""

    number: int
    #: The shape and type of a traced array, or ``None`` for a constant.
    like: jax.ShapeDtypeStruct | None

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.like is not None
        return self.like.shape

    def with_shape(self, shape: tuple[int, ...]) -> "Slot":
        """A new slot to take the place of this argument. No other has a negative number."""
        assert self.like is not None
        return Slot(-1 - self.number, jax.ShapeDtypeStruct(shape, self.like.dtype))


def _is_array(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "biuf"
    return isinstance(x, jax.Array | float | np.floating | jax.ShapeDtypeStruct | Slot)


def _declared_attributes(x: object) -> Collection[str] | None:
    """The attributes of ``x`` that JAX may trace, or ``None`` if ``x`` is not copied by them."""
    if isinstance(x, Distribution):
        # A user's class inherits its declarations, and may yet read a constant with NumPy.
        is_stock = type(x).__module__.partition(".")[0] in ("numpyro", "numpyro_bnp")
        return x.gather_pytree_data_fields() if is_stock else ()
    if isinstance(x, Parametric):
        return x._children()
    if isinstance(x, Transform | Constraint):
        return ()
    is_plain = isinstance(x, Term) or (dataclasses.is_dataclass(x) and not isinstance(x, type))
    return () if is_plain and hasattr(x, "__dict__") and jax.tree_util.all_leaves([x]) else None


def map_arrays(
    fn: Callable[[Any, bool], Any], tree: Any, replace: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A copy of ``tree`` in which each array or float ``x`` has become ``fn(x, declared)``.

    ``declared`` says whether JAX knows of ``x``, in which case its owner expects it to be traced.

    :param replace: may put another object in the place of each, before that is entered.
    """

    def visit(x: Any, declared: bool) -> Any:
        x = replace(x)
        if _is_array(x):
            return fn(x, declared)
        if type(x) is dict:  # JAX would sort the keys
            return {name: visit(value, declared) for name, value in x.items()}
        if (names := _declared_attributes(x)) is not None:
            # A transform's own state leaves out the inverse that it has cached.
            old: Any = (x.__getstate__() or {}) if isinstance(x, Transform) else vars(x)
            # NumPyro may set these attributes in an order that differs between processes.
            new = {name: visit(old[name], declared and name in names) for name in sorted(old)}
            if all(new[name] is value for name, value in old.items()):
                return x  # some constraints are compared by identity
            vars(copied := object.__new__(type(x))).update(new)
            return copied
        children, node = jax.tree.flatten(x, is_leaf=lambda part: part is not x)
        if not children or children[0] is x:
            return x
        return jax.tree.unflatten(node, [visit(child, declared) for child in children])

    return visit(tree, True)


def arrays_in(tree: Any) -> list[Any]:
    """Each array and float that :func:`map_arrays` finds."""
    found = []

    def note(x: Any, _: bool) -> Any:
        found.append(x)
        return x

    map_arrays(note, tree)
    return found


def holds_tracer(root: object) -> bool:
    """Whether a traced array can be reached from ``root``, as through a function's closure."""
    pending, seen = [root], set()
    while pending:
        if isinstance(x := pending.pop(), compat.Tracer):
            return True
        if id(x) not in seen and not isinstance(x, type | ModuleType | compat.Instruction):
            seen.add(id(x))
            if isinstance(x, FunctionType):  # whose module is no part of it
                pending += x.__closure__, x.__defaults__
            else:
                pending += gc.get_referents(x)
    return False
