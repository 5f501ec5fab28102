"""Names for arrays that say what their axes are. A star marks any number of axes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from jax import Array

Key: TypeAlias = Annotated[Array, "a random key"]
Scalar: TypeAlias = Annotated[Array, ""]
Shape: TypeAlias = tuple[int, ...]
#: Arrays in dicts and tuples, whose layout belongs to whoever made them.
PyTree: TypeAlias = Any

#: How often each group of a measure drew each atom. They are floats, and may be fractional.
AtomCounts: TypeAlias = Annotated[Array, "*groups atoms"]
LogWeights: TypeAlias = Annotated[Array, "*groups atoms"]
PerAtom: TypeAlias = Annotated[Array, "atoms"]
PerRow: TypeAlias = Annotated[Array, "rows"]
AtomsByRows: TypeAlias = Annotated[Array, "atoms rows"]
PoolsByAtoms: TypeAlias = Annotated[Array, "pools atoms"]
#: A renumbering, in which the atom now at ``order[pool, k]`` moves to place ``k``.
Order: TypeAlias = Annotated[Array, "pools atoms"]

#: Arrays by the name of their site or measure.
Arrays: TypeAlias = dict[str, Array]
#: An array as a user may hold it: a number, a list, or a JAX, NumPy, pandas or SciPy object.
Input: TypeAlias = Any
#: One of NumPyro's messages, such as a site.
Message: TypeAlias = dict[str, Any]
#: The arguments of an engine that moves may read, such as ``split_merge``.
Options: TypeAlias = Mapping[str, Any]

# A process or a term offers moves and proposers, which in turn read processes and terms. So that
# imports run one way, the hooks that make the offer know the classes above them only by name. An
# override, which lies above them all, states the real types.
AnyStructure: TypeAlias = Annotated[Any, "Structure"]
AnyClusters: TypeAlias = Annotated[Any, "Clusters"]
Moves: TypeAlias = Sequence[Annotated[Any, "Move"]]
Proposers: TypeAlias = Sequence[Annotated[Any, "Proposer | Schedule"]]
