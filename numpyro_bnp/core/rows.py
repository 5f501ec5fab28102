"""Observations and what goes with them, flattened to one axis of rows."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.types import PyTree, Shape


class Rows(NamedTuple):
    """Observations and what goes with them, flattened to one axis of rows.

    Every array has one entry for each row along its first axis. ``None`` means "not used", and is
    the default of every field but ``value``.

    :param value: the observations, shaped ``(rows, *features)``, with a harmless number wherever
        one is missing.
    :param covariates: a pytree of arrays shaped ``(rows, ...)``.
    :param missing: booleans shaped as ``value`` that mark the missing features. It is ``None`` when
        the rows are scalars.
    :param active: whether each row counts, which a masked or wholly missing one does not.
    :param group: the weight vector of the measure that each row draws from.
    :param known: each row's known label, or -1 where it is summed out.
    :param live: for padded sequences, whether each step lies within its sequence.
    :param owner: for nested data, the subject, such as a school, that each row belongs to.
    :param gaps: the family's survey of ``missing``, if one was made. Read it through
        ``surveyed_gaps``.
    :param weight: how many copies each row stands for.
    :param bounds: the lower and upper bounds of censored data, each shaped as ``value``. They are
        equal where it is known exactly.
    :param weight_features: the features on which the weights depend, shaped ``(rows, features)``.
    """

    value: Array
    covariates: PyTree = None
    missing: Array | None = None
    active: Array | None = None
    group: Array | None = None
    known: Array | None = None
    live: Array | None = None
    owner: Array | None = None
    gaps: PyTree = None
    weight: Any = None
    bounds: tuple[Array, Array] | None = None
    weight_features: Any = None

    @property
    def size(self) -> int:
        return self.value.shape[0]

    @property
    def depth(self) -> int:
        """How many numbers each row has in its observation and its covariates."""
        return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves((self.value, self.covariates)))

    def weighted(self, x: Array) -> Array:
        """``x``, whose last axis is the rows', times their weights."""
        return x if self.weight is None else x * self.weight

    def padded(self, length: int, size: int) -> "Rows":
        """Lengthen each run of ``length`` rows to ``size``, by inactive copies of its last row."""
        steps = np.arange(size)
        numbers = (np.arange(0, self.size, length)[:, None] + np.minimum(steps, length - 1)).ravel()
        real = np.resize(steps < length, len(numbers))
        rows = jax.tree.map(lambda x: x[numbers], self)
        return rows._replace(
            active=real if rows.active is None else real & rows.active,
            known=None if rows.known is None else np.where(real, rows.known, -1),
            live=None if rows.live is None else real & rows.live,
        )

    def columns(self, index: int | slice | np.ndarray) -> "Rows":
        """The same rows with some of their features."""
        missing = None if self.missing is None else self.missing[:, index]
        return self._replace(value=self.value[:, index], missing=missing, gaps=None)

    @property
    def whole(self) -> "Rows":
        """The same rows, taken to have no missing features."""
        return self._replace(missing=None, gaps=None)

    @property
    def surveyed_gaps(self) -> Gaps:
        assert self.missing is not None
        return self.gaps or Gaps.of(jnp.asarray(self.missing).reshape(self.size, -1))

    @property
    def features(self) -> Array:
        """The observations as a float matrix, shaped ``(rows, features)``."""
        return jnp.asarray(self.value, float).reshape(self.size, -1)

    @property
    def present(self) -> Array:
        """Ones shaped as :attr:`features`, with zeros where they are missing."""
        if self.missing is None:
            return jnp.ones_like(self.features)
        return jnp.asarray(~self.missing, float).reshape(self.size, -1)


def as_rows(x: ArrayLike, shape: Shape, trailing: int = 0, xp: ModuleType = jnp) -> Any:
    """Broadcast the leading axes of ``x`` to ``shape``, and merge them into one axis of rows.

    :param trailing: how many of the last axes belong to one row.
    :param xp: ``jax.numpy``, or ``numpy`` to keep the result on the host.
    """
    rest = np.shape(x)[np.ndim(x) - trailing :]
    return xp.broadcast_to(x, shape + rest).reshape(math.prod(shape), *rest)
