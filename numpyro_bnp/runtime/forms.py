"""The *form* of some objects: all that could affect a program which is traced from them.

Two calls whose function and arguments have the same form trace to the same program, so the second
need not be traced. That holds only for code which cannot have changed in between. So a form can
name the functions and classes of this package and of its dependencies, whose files are part of
:data:`SOFTWARE`. Anything of the user's own has no form, and is traced anew each time. A model does
have one, once it has been recorded as plain operations.

A field of a dataclass with ``compare=False`` is no part of its form, and nor is an attribute that a
class lists in ``host_only``. No traced code may read those.
"""

import dataclasses
import hashlib
import sys
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform

from numpyro_bnp.runtime import compat

_LIBRARIES = "jax", "jaxlib", "numpy", "numpyro", "optax", "scipy"
_STANDARD_MODULES = "builtins", "collections", "copyreg", "functools", "operator"
_KNOWN_PACKAGES = {"numpyro_bnp", *_LIBRARIES, *_STANDARD_MODULES}
_FOLDERS = Path(__file__).parents[1], Path(numpyro.__file__).parent, Path(jax.__file__).parent
# A larger array is likely to be data, which should be passed as an argument. Refusing it a form
# costs only a trace, and keeps it out of the files of compiled programs.
_MOST_ENTRIES = 64


def _software() -> str:
    """The releases in use, and the state of the files that a contributor may be editing."""
    files = sorted(path for folder in _FOLDERS[:2] for path in folder.rglob("*.py"))
    stamps = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    found = sys.version, [*map(version, _LIBRARIES)], stamps
    return hashlib.sha256(repr(found).encode()).hexdigest()


#: This is taken on import, so that it describes the code that is running.
SOFTWARE = _software()


class Formless(Exception):
    """Some part of an object could change without its description changing."""


def _is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0].lstrip("_") in _KNOWN_PACKAGES


def _public_name(x: Any) -> str | None:
    """The name under which a known package holds this very class or function, if one does."""
    module = getattr(x, "__module__", None)
    name = getattr(x, "__qualname__", getattr(x, "__name__", None))
    if not (isinstance(name, str) and _is_known(module)):
        return None
    found = sys.modules.get(module or "")
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}.{name}" if found is x else None


def _function(x: FunctionType) -> Iterable[object]:
    """Which function of a known package this is, and the values that it closes over."""
    if not _is_known(module := x.__globals__.get("__name__")):
        raise Formless(x)
    try:
        closure = [cell.cell_contents for cell in x.__closure__ or ()]
    except ValueError as unassigned:
        raise Formless(x) from unassigned
    # Two lambdas may share a name and a line, but not their columns.
    place = repr((module, x.__code__.co_qualname, *x.__code__.co_positions()))
    return place, closure, x.__defaults__, x.__kwdefaults__


def _tree(x: Any) -> Iterable[object]:
    # NumPyro orders the fields of a distribution differently in each process.
    node = x.node_data()
    is_law = node is not None and issubclass(node[0], Distribution)
    return node, x.children(), node[0].gather_pytree_data_fields() if is_law else None


def _fields_left_out(x: object) -> set[str]:
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    unread = {name for name in getattr(type(x), "host_only", ()) if name in vars(x)}
    return unread | {field.name for field in fields if not field.compare}


def _attributes(x: object) -> Iterable[object]:
    """What an instance holds, without what it has cached or has marked as no part of its form."""
    # A transform's own state leaves out the inverse that it has cached.
    state: Any = x.__getstate__() if isinstance(x, Transform) else object.__getstate__(x)
    named: dict[str, object] = {}
    for part in state if isinstance(state, tuple) else [state]:  # its dict, and then its slots
        named |= part or {}
    left_out = _fields_left_out(x) | {"__annotations__"}  # which a wrapper takes from its function
    left_out |= {n for n in named if isinstance(getattr(type(x), n, None), cached_property)}
    return type(x), {name: named[name] for name in sorted(named.keys() - left_out)}


def _parts(x: Any) -> Iterable[object]:
    """Simpler objects that together describe ``x``."""
    if type(x) in (tuple, list):
        return x
    if type(x) is dict:
        return x.items()
    if type(x) in (set, frozenset):
        return sorted(map(_Describer().describe, x))
    if isinstance(x, compat.Tracer):
        raise Formless(x)
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        on_this_machine = getattr(x, "is_fully_addressable", True)
        if x.size > _MOST_ENTRIES or not (isinstance(x.dtype, np.dtype) and on_this_machine):
            raise Formless(x)
        return x.dtype, x.shape, np.asarray(x).tolist(), getattr(x, "weak_type", None)
    if isinstance(x, jax.tree_util.PyTreeDef):
        return _tree(x)
    if callable(x) and (name := _public_name(x)):
        return [name]
    if isinstance(x, FunctionType):
        return _function(x)
    if isinstance(x, type) and x.__module__ == "builtins":  # NoneType cannot be looked up there
        return [x.__qualname__]
    if isinstance(x, type) or type(x) is object or not _is_known(type(x).__module__):
        raise Formless(x)
    try:
        if (parts := compat.parts_of(x, _FOLDERS)) is not None:
            return parts
        if type(x).__new__ is object.__new__:
            return _attributes(x)
        reduced = x.__reduce_ex__(4)  # what pickle would keep of an object that has hidden state
    except TypeError as error:
        raise Formless(x) from error
    if isinstance(reduced, str):  # the name of a global, which was not found above
        raise Formless(x)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


#: The hashes of JAX's traced functions, and of objects whose class says ``never_changes``.
_remembered: WeakKeyDictionary[object, str] = WeakKeyDictionary()


class _Describer:
    def __init__(self, whole: bool = False) -> None:
        self.whole = whole
        #: By id, each object met so far, kept alive so that no other gets its id, and its text.
        self.seen: dict[int, tuple[object, str]] = {}
        self.depth = 0

    def describe(self, x: object) -> str:
        if x is None or type(x) in (bool, int, float, complex, str, bytes):
            return repr(x)
        if not self.whole and (isinstance(x, compat.Jaxpr) or hasattr(type(x), "never_changes")):
            if x not in _remembered:
                _remembered[x] = _Describer().hash_of_parts(x)
            return _remembered[x]
        if id(x) not in self.seen:
            self.seen[id(x)] = x, f"cycle {self.depth}"
            self.depth += 1
            self.seen[id(x)] = x, self.hash_of_parts(x)
            self.depth -= 1
        return self.seen[id(x)][1]

    def hash_of_parts(self, x: object) -> str:
        if self.whole and _fields_left_out(x):
            raise Formless(x)
        text = f"{type(x).__name__}({','.join(map(self.describe, _parts(x)))})"
        return hashlib.blake2b(text.encode(), digest_size=20).hexdigest()


def digest(*objects: object, whole: bool = False) -> str | None:
    """A hash of the objects' form, the same in every process; ``None`` if they have none.

    :param whole: whether to insist that it describes them wholly, with no field left out.
    """
    try:
        return _Describer(whole).describe(objects)
    except Formless:
        return None
