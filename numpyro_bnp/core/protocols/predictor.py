"""The protocol of a predictor, which the moves that visit one row at a time need."""

from abc import ABC, abstractmethod
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.types import Scalar

#: Taking a row out of a cluster loses digits in proportion to the factor by which it stretches the
#: cluster. Beyond this factor, a row neither leaves nor joins on its own. That keeps three of
#: float32's seven digits, and bears on exactness only through such rounding.
MOST_STRETCH = 1e4


class Predictor(Parametric, ABC):
    """The law of one more row of one cluster, with the cluster's atom integrated out.

    It is a pytree of the arrays named in ``event_dims``. Its methods run inside a loop over rows,
    and each takes a single row, with no leading axis. On a CPU such a loop is one fast kernel only
    if it holds no factorisation and no product of two matrices.

    The collapsed sweeps, which are algorithm 3 of :cite:t:`neal2000`, need it.
    """

    @abstractmethod
    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        """The row's log density, and whether it is within :data:`MOST_STRETCH` of the cluster.

        :param own: 1 if the cluster holds this row and others, by which it is then scored; else 0.
        """

    @abstractmethod
    def updated(self, row: Rows, count: Scalar) -> Self:
        """The predictor after the row joins, if ``count`` is 1, or leaves, if it is -1.

        A count of 0 changes nothing.
        """


def scores(predictors: Predictor, row: Rows, own: Array | None = None) -> tuple[Array, Array]:
    """A row's score under predictors stacked along their last axis. By default none holds it."""
    if own is None:
        return jax.vmap(lambda predictor: predictor.score(row, jnp.zeros(())), -1)(predictors)
    return jax.vmap(lambda predictor, own: predictor.score(row, own), -1)(predictors, own)
