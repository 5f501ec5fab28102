"""Observations and what goes with them, flattened to one axis of rows."""

import math
from types import ModuleType
from typing import Any, NamedTuple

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

    :param value: the observations, shaped ``(rows, *features)``.
    :param covariates: a pytree of arrays shaped ``(rows, ...)``.
    :param missing: booleans shaped as ``value`` that mark the missing features.
    :param active: whether each row counts, shaped ``(rows,)``.
    :param group: the weight vector that each row draws from, shaped ``(rows,)``.
    :param known: each row's known label or -1, shaped ``(rows,)``.
    :param live: whether each step lies within its sequence, shaped ``(rows,)``.
    :param owner: the subject that each row of nested data belongs to, shaped ``(rows,)``.
    :param gaps: the family's survey of ``missing``.
    :param weight: how many copies each row stands for, shaped ``(rows,)``.
    :param bounds: the lower and upper bounds of censored data, each shaped as ``value``.
    :param weight_features: the features on which the weights depend, shaped ``(rows, features)``.
    """

    value: Array  #: the observations, with a harmless number wherever one is missing
    covariates: PyTree = None
    missing: Array | None = None  #: shaped as ``value``; ``None`` when the rows are scalars
    active: Array | None = None  #: false for rows that are masked or wholly missing
    group: Array | None = None  #: which weight vector of the measure the row draws from
    known: Array | None = None  #: the row's label, or -1 where it is summed out
    live: Array | None = None  #: for the steps of padded sequences, false beyond a sequence's end
    #: For nested data, the number of the subject, such as a school, that the row belongs to.
    owner: Array | None = None
    #: The family's survey of ``missing``, if one was made. Read it through :attr:`surveyed_gaps`.
    gaps: PyTree = None
    weight: Any = None  #: how many copies the row stands for
    #: Lower and upper bounds, each shaped as ``value``. They are equal where it is known exactly.
    bounds: tuple[Array, Array] | None = None
    weight_features: Any = None  #: where the row is, if the measure's weights vary with that

    @property
    def size(self) -> int:
        return self.value.shape[0]

    def weighted(self, x: Array) -> Array:
        """``x``, whose last axis is the rows', times their weights."""
        return x if self.weight is None else x * self.weight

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
