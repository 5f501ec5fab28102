"""The base class of families and processes."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.types import PyTree, Shape

# The names of the leaves, and the name and value of each other attribute.
_Static: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


def is_outdated(cls: type, derived: Collection[str], sources: Collection[str]) -> bool:
    """Whether a class overrides one of the ``sources``, but none of the ``derived`` attributes.

    The derived ones are closed forms, such as ``log_marginal``, that were worked out for the
    sources, such as ``kernel``. A subclass that changes a source would inherit a wrong formula.
    """
    for i, owner in enumerate(cls.__mro__):
        if not vars(owner).keys().isdisjoint(derived):
            return False
        for name in vars(owner).keys() & set(sources):
            replaced = next((vars(c)[name] for c in cls.__mro__[i + 1 :] if name in vars(c)), None)
            if replaced is not None and not getattr(replaced, "__isabstractmethod__", False):
                return True
    return False


@dataclass(frozen=True, eq=False)
class _HostOnly:
    """A static value that is no part of a form. JAX's own caches still tell two of them apart."""

    value: Any = field(compare=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HostOnly) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)


class Parametric:
    """A pytree whose leaves are the attributes named in ``event_dims``. The others are static."""

    #: For each array attribute, how many of its trailing axes belong to one entry of a batch. An
    #: attribute may also be another such object, whose entry is then 0.
    event_dims: Any = {}
    #: Static attributes that no step reads, so that a trace can serve other values of them.
    host_only: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _children(self) -> tuple[str, ...]:
        return tuple(self.event_dims)

    def _flatten(self) -> tuple[list[PyTree], _Static]:
        names = self._children()
        hidden = {k: _HostOnly(v) for k, v in vars(self).items() if k in self.host_only}
        static = tuple(sorted((k, v) for k, v in (vars(self) | hidden).items() if k not in names))
        return [getattr(self, name) for name in names], (names, static)

    @classmethod
    def _unflatten(cls, aux: _Static, children: Iterable[PyTree]) -> Self:
        new = object.__new__(cls)
        static = {k: v.value if isinstance(v, _HostOnly) else v for k, v in aux[1]}
        vars(new).update(static, **dict(zip(aux[0], children, strict=True)))
        return new

    def replace(self, **attributes: object) -> Self:
        """A copy with other attributes, which are not checked."""
        new = copy.copy(self)
        vars(new).update(attributes)
        return new

    def arrays(self) -> dict[str, jax.Array]:
        """The parameters by name. Those of a part have names such as ``first.rate``."""
        found: dict[str, jax.Array] = {}
        for name in self.event_dims:
            if isinstance(part := getattr(self, name), Parametric):
                found |= {f"{name}.{inner}": x for inner, x in part.arrays().items()}
            else:
                found[name] = part
        return found

    def _split_shape(self, name: str) -> tuple[Shape, Shape]:
        value = getattr(self, name)
        shape = value.batch_shape if isinstance(value, Parametric) else np.shape(value)
        cut = max(len(shape) - self.event_dims[name], 0)
        return shape[:cut], shape[cut:]

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(*(self._split_shape(name)[0] for name in self.event_dims))

    def expand(self, batch_shape: Shape, trailing: Shape = ()) -> Self:
        """Broadcast to ``batch_shape``, and then repeat along new ``trailing`` batch axes."""
        expanded: dict[str, Parametric | jax.Array] = {}
        for name in self.event_dims:
            if isinstance(part := getattr(self, name), Parametric):
                expanded[name] = part.expand(batch_shape, trailing)
                continue
            batch, event = self._split_shape(name)
            value = jnp.reshape(getattr(self, name), batch + (1,) * len(trailing) + event)
            expanded[name] = jnp.broadcast_to(value, batch_shape + trailing + event)
        return self.replace(**expanded)
