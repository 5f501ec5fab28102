"""A realised random measure."""

import math
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.names import Names
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.draws import categorical, open_uniform
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.types import Input, Key, LogWeights, PoolsByAtoms, PyTree, Shape


def _zeros(x: Array) -> Array:
    return jnp.zeros(x.shape, x.dtype)


class Measure(Parametric):
    """A discrete measure, made of weights on atoms, as :func:`numpyro_bnp.measure` returns it.

    A batch of measures has one weight vector for each *group*. Each group draws on one *pool* of
    atoms: there is a single pool when the atoms are shared, and one for each entry of a plate
    otherwise. ``G[group]`` selects along the batch axes as in NumPy. It only records which groups
    are meant, and copies nothing. A measure is a JAX pytree. You do not need to construct one
    yourself.

    :param name: the name of the measure in the model.
    :param table: the log weights, shaped ``(*groups, truncation)``.
    :param pools: the atoms, as an array or a dict of arrays with the leading axes
        ``(*pool_shape, truncation)``.
    :param pool_shape: the shape of the plates whose entries have their own atoms, or ``()``.
    :param family: the conjugate family of the atoms, or ``None`` if they have none.
    """

    #: Whether the weights sum to 1.
    normalized = True

    def __init__(
        self,
        name: str,
        table: LogWeights,
        pools: PyTree,
        pool_shape: Shape,
        family: Family | None,
    ) -> None:
        self.name, self.pool_shape = name, pool_shape
        # ``pools`` holds the atoms, with the leading axes ``pool_shape + (truncation,)``.
        self.group_log_weights, self.pools, self.family = table, pools, family
        #: The group of each entry of the batch, if this measure came from indexing another.
        self.index: Any = None
        #: For a child measure, its parent's name, and the parent's group for each of its own.
        self.parent: str | None = None
        self.parent_groups: Any = None
        #: For a child measure with several pools, the pool of each of its groups.
        self.group_pools: Array | None = None
        #: If there is a group for each atom, as for transitions: the log weights of the first draw.
        self.initial: Any = None
        #: For a child measure, what its tables depend on besides its parent's weights, if anything.
        self.seating_state: Any = None
        self.names = Names()

    def _children(self) -> tuple[str, ...]:
        return (
            "group_log_weights",
            "pools",
            "family",
            "index",
            "parent_groups",
            "group_pools",
            "initial",
            "seating_state",
        )

    @property
    def truncation(self) -> int:
        """The number of atoms."""
        return self.group_log_weights.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        return self.group_log_weights.shape[:-1] if self.index is None else self.index.shape

    @property
    def log_weights(self) -> Array:
        """The logarithms of the weights, shaped ``(*batch_shape, truncation)``."""
        return self.group_log_weights if self.index is None else self.log_weights_of(self.index)

    @property
    def weights(self) -> Array:
        """The weight of each atom, shaped ``(*batch_shape, truncation)``."""
        return jnp.exp(self.log_weights)

    @property
    def atoms(self) -> PyTree:
        """The atoms, as an array or a dict of arrays shaped ``(*plates, truncation, *atom)``.

        There are no plate axes if all the groups share their atoms.
        """
        if not self.pool_shape or (self.index is None and self.parent is None):
            return self.pools
        return self.atoms_of(self.groups[..., None], jnp.arange(self.truncation))

    def __getitem__(self, index: Input) -> Self:
        """The measures at ``index``, which selects along the batch axes as in NumPy.

        It may hold the names of groups. The draws keep those, so that later calls can take any of
        the fitted names, in any order.
        """
        parts = index if isinstance(index, tuple) else (index,)
        if sum(p is not None and p is not Ellipsis for p in parts) > len(self.batch_shape):
            raise ValueError(
                f"Measure {self.name!r} has batch shape {self.batch_shape}, so it cannot take that "
                "index. Declare it inside a plate to get one for each group; atoms are in .atoms."
            )
        parts = tuple(self._checked(parts, i) for i in range(len(parts)))
        if not checks.is_traced((parts, self.index)):
            return self.replace(index=np.asarray(np.asarray(self.groups)[parts]))
        # JAX would clamp a bad index. It becomes -1 here, a measure that has no mass.
        at = jnp.asarray(self.groups).at[parts]
        return self.replace(index=at.get(mode="fill", fill_value=-1, wrap_negative_indices=False))

    def _checked(
        self, parts: tuple[Input, ...], position: int
    ) -> ArrayLike | slice | EllipsisType | None:
        """One part of an index, with its names turned into numbers and its numbers checked."""
        part = parts[position]
        if part is None or part is Ellipsis or isinstance(part, slice):
            return part
        if any(p is Ellipsis for p in parts[:position]):
            axis = len(self.batch_shape) - sum(p is not None for p in parts[position:])
        else:
            axis = sum(p is not None for p in parts[:position])
        size = self.batch_shape[axis]
        if self.index is None and inputs.are_names(part):
            return self.names.numbers(self.name, axis, part, size)
        part = part + size if isinstance(part, int) and -size <= part < 0 else part
        return inputs.index(f"The index into measure {self.name!r}", part, size)

    def sample(self, key: Key, sample_shape: Shape = ()) -> PyTree:
        """Draw atoms with probabilities equal to their weights.

        :param key: a JAX random key.
        :param sample_shape: the shape of the independent draws. The default is a single draw.
        :return: an array or a dict of arrays, shaped ``(*sample_shape, *batch_shape, *atom)``.
        """
        groups = jnp.broadcast_to(self.groups, sample_shape + self.batch_shape)
        return self.atoms_of(groups, self.sample_labels(key, groups))

    def integrate(self, fn: Callable[[PyTree], PyTree] = lambda atom: atom) -> PyTree:
        r"""Integrate a function :math:`f` of the atoms, which gives :math:`\sum_k w_k f(\theta_k)`.

        :param fn: the function :math:`f`, from one atom to an array or a pytree of arrays. The
            default is the identity, which gives the mean of the atoms.
        :return: what ``fn`` returns, with the leading axes ``batch_shape``.
        """
        by_group = jnp.exp(self.group_log_weights).reshape(-1, self.truncation)

        def average(values: Array) -> Array:
            values = values.reshape(-1, self.truncation, *values.shape[1:])
            values = values[self.pool_of_group] if self.pool_shape else values
            weights = by_group.reshape(by_group.shape + (1,) * (values.ndim - 2))
            # An atom with no weight adds nothing, even if its value has overflowed.
            values = jnp.where((weights > 0) | jnp.isfinite(values), values, 0)
            return (weights * values).sum(1)[self.groups]

        return jax.tree.map(average, jax.vmap(fn)(self.flat_atoms))

    # The rest serves likelihoods and engines. Groups are numbered in row-major order.

    @property
    def features(self) -> Any:
        """If its weights vary with features, those of each entry of the batch. Else ``None``."""
        return None

    def log_weights_at(self, features: Array) -> LogWeights:
        """Only a measure that can have :attr:`features` gives this."""
        raise NotImplementedError

    def by_row(self) -> "Measure":
        """A measure with :attr:`features` as one with a group for each entry of its batch."""
        return Measure(self.name, self.log_weights, self.pools, self.pool_shape, self.family)

    def require_normalized(self, owner: str) -> None:
        if not self.normalized:
            raise ValueError(f"{owner} needs weights that sum to 1. Pass {self.name}.normalize().")

    def blank(self) -> Self:
        """A copy with zeros for weights and atoms, so that it depends on none of their sites."""
        parts = "group_log_weights", "pools", "initial"
        return self.replace(**{n: jax.tree.map(_zeros, getattr(self, n)) for n in parts})

    def child(self, name: str, group_log_weights: LogWeights) -> "Measure":
        """A measure with other weights on the same atoms. This batch must broadcast to theirs."""
        child = Measure(name, group_log_weights, self.pools, self.pool_shape, self.family)
        child.parent = self.name
        child.parent_groups = jnp.broadcast_to(self.groups, group_log_weights.shape[:-1])
        if self.num_pools > 1:
            child.group_pools = jnp.asarray(self.pool_of_group)[child.parent_groups.ravel()]
        return child

    @property
    def num_groups(self) -> int:
        return math.prod(self.group_log_weights.shape[:-1])

    @property
    def num_pools(self) -> int:
        return math.prod(self.pool_shape)

    @property
    def groups(self) -> Any:
        """The group of each entry of the batch."""
        if self.index is not None:
            return self.index
        return np.arange(self.num_groups, dtype=np.int32).reshape(self.batch_shape)

    @property
    def pool_of_group(self) -> Any:
        if self.group_pools is not None:
            return self.group_pools
        if self.num_pools == 1:
            return np.zeros(self.num_groups, np.int32)
        pools = np.arange(self.num_pools, dtype=np.int32).reshape(self.pool_shape)
        return np.broadcast_to(pools, self.group_log_weights.shape[:-1]).reshape(-1)

    def by_pool(self, values: Array) -> Array:
        """Sum over the groups of each pool. ``values`` leads with the groups' axes."""
        flat = values.reshape(self.num_groups, *values.shape[self.group_log_weights.ndim - 1 :])
        if self.num_pools == 1:
            return flat.sum(0, keepdims=True)
        return jax.ops.segment_sum(flat, self.pool_of_group, self.num_pools)

    @property
    def pool_weights(self) -> PoolsByAtoms:
        """The mean weights of each pool's groups, shaped (pools, K)."""
        totals = self.by_pool(jnp.exp(self.group_log_weights))
        return totals / totals.sum(-1, keepdims=True)

    def flatten(self, tree: PyTree) -> PyTree:
        """Merge the leading pool axes and atom axis of each array into one axis of slots."""
        size, axes = self.num_pools * self.truncation, len(self.pool_shape) + 1
        return jax.tree.map(lambda x: jnp.reshape(x, (size, *jnp.shape(x)[axes:])), tree)

    @property
    def flat_atoms(self) -> PyTree:
        return self.flatten(self.pools)

    @property
    def flat_family(self) -> Family:
        """The prior of the atom in each slot."""
        assert self.family is not None
        return self.flatten(self.family.expand(self.pool_shape, (self.truncation,)))

    def slots(self, groups: ArrayLike | None, labels: Any) -> Array:
        """The slot of each label, which numbers its atom across all pools, given its group."""
        if self.num_pools == 1:
            return labels
        groups = 0 if groups is None else groups
        return jnp.asarray(self.pool_of_group)[groups] * self.truncation + labels

    def atoms_of(self, groups: ArrayLike | None, labels: Array) -> PyTree:
        slots = self.slots(groups, labels)
        return jax.tree.map(lambda x: x[slots], self.flat_atoms)

    def log_weights_of(self, groups: ArrayLike) -> LogWeights:
        """The log weights of these groups. Group -1, which marks a bad index, has no mass."""
        by_group = jnp.reshape(self.group_log_weights, (-1, self.truncation))
        return jnp.where(jnp.expand_dims(groups, -1) < 0, -jnp.inf, by_group[groups])

    def sample_labels(self, key: Key, groups: Array) -> Array:
        # With a single group, one vector of weights serves all the draws.
        needed = groups.reshape(-1) if self.num_groups > 1 else np.zeros(1, int)
        logits = self.log_weights_of(needed)
        return categorical(open_uniform(key, (groups.size,)), logits.T).reshape(groups.shape)

    def __repr__(self) -> str:
        return f"<Measure {self.name!r} of {self.truncation} atoms, batch shape {self.batch_shape}>"


class NestedMeasure(Measure):
    """Weights on atoms that are measures. ``atoms`` is their batch, one for each weight."""

    def __init__(self, name: str, group_log_weights: Array, inner: Measure) -> None:
        super().__init__(name, group_log_weights, None, (), None)
        self.inner = inner

    def _children(self) -> tuple[str, ...]:
        return *super()._children(), "inner"

    @property
    def atoms(self) -> Measure:
        return self.inner

    def atoms_of(self, groups: ArrayLike | None, labels: Array) -> Measure:
        return self.inner[labels]

    def integrate(self, fn: Callable[[PyTree], PyTree] = lambda atom: atom) -> PyTree:
        """The mean, over the inner measures, of their integrals of ``fn``."""
        integrals = self.inner.integrate(fn)
        return Measure(self.name, self.group_log_weights, integrals, (), None).integrate()

    def require_normalized(self, owner: str) -> None:
        raise ValueError(
            f"{owner} cannot draw from {self.name!r}, whose atoms are measures. Use "
            f"NestedMixture({self.name}, group), or one of {self.name}.atoms."
        )
