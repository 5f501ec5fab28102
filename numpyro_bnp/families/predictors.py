"""The predictive laws of the families, in forms that take one row in or out quickly."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.predictor import MOST_STRETCH, Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Scalar
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.special import log_half_rising

_LOG_PI = math.log(math.pi)


def _present(row: Rows) -> Array | float:
    return 1.0 if row.missing is None else (~row.missing).astype(float)


class IndependentStudents(Predictor):
    """Each feature is Student, under its own normal-inverse-gamma law."""

    event_dims = dict.fromkeys(["loc", "size", "shape", "scatter", "curvature", "log_peak"], 0)

    def __init__(self, loc: Array, size: Array, shape: Array, scatter: Array) -> None:
        self.loc, self.size, self.shape, self.scatter = loc, size, shape, scatter
        self.curvature = size / ((size + 1) * scatter)
        self.log_peak = log_half_rising(shape) + (jnp.log(self.curvature) - _LOG_PI) / 2

    def score(self, row: Rows) -> tuple[Scalar, Scalar]:
        stretch = 1 + _present(row) * self.curvature * jnp.square(row.value - self.loc)
        parts = _present(row) * self.log_peak - (self.shape + 0.5) * jnp.log(stretch)
        return parts.sum(), ((stretch < MOST_STRETCH) & (self.scatter > 0)).all()

    def updated(self, row: Rows, count: Scalar) -> Self:
        count, gap = count * _present(row), row.value - self.loc
        share = count / (self.size + count)
        scatter = self.scatter + self.size * share * gap * gap
        return type(self)(
            self.loc + share * gap, self.size + count, self.shape + count / 2, scatter
        )


def _add_outer(whiten: Array, white: Array, count: Scalar) -> tuple[Array, Scalar]:
    """A whitening matrix once its covariance gains ``count * outer(x, x)``, and the factor by
    which the square root of that determinant grows. ``white`` is ``x`` whitened."""
    root = jnp.sqrt(1 + count * jnp.square(white).sum())
    step = count / (root * (1 + root)) * white
    return whiten - linalg.outer(step, (white[:, None] * whiten).sum(0)), root


class RegressionStudent(Predictor):
    """A multivariate Student about ``coefficients @ x``, under a matrix-normal-inverse-Wishart law.

    With no covariates ``x`` is the single number 1, which gives the normal-inverse-Wishart case.
    ``whiten_x`` whitens ``x``, and ``whiten`` turns ``[x, y]`` into the whitened residual.
    """

    event_dims = {"whiten_x": 2, "whiten": 2, "df": 0, "log_det": 0, "log_peak": 0}

    def __init__(self, whiten_x: Array, whiten: Array, df: Scalar, log_det: Scalar) -> None:
        self.whiten_x, self.whiten, self.df, self.log_det = whiten_x, whiten, df, log_det
        ratios = log_half_rising((df - np.arange(len(whiten))) / 2)
        self.log_peak = (ratios - _LOG_PI / 2).sum() - log_det

    @classmethod
    def of(cls, coefficients: Array, precision_tril: Array, df: Scalar, scale_tril: Array) -> Self:
        whiten = linalg.inverse_tril(scale_tril)
        whiten = jnp.concatenate([-linalg.matmul(whiten, coefficients), whiten], 1)
        return cls(linalg.inverse_tril(precision_tril), whiten, df, linalg.log_det(scale_tril))

    def _whitened(self, row: Rows) -> tuple[Array, Array]:
        x = jnp.ones(1) if row.covariates is None else jnp.asarray(row.covariates, float).ravel()
        both = jnp.concatenate([x, row.value.ravel()])
        return linalg.loop_matmul(self.whiten_x, x), linalg.loop_matmul(self.whiten, both)

    def score(self, row: Rows) -> tuple[Scalar, Scalar]:
        x, gap = self._whitened(row)
        width = 1 + jnp.square(x).sum()
        stretch = 1 + jnp.square(gap).sum() / width
        fall = len(gap) * jnp.log(width) + (self.df + 1) * jnp.log(stretch)
        return self.log_peak - fall / 2, jnp.maximum(width, stretch) < MOST_STRETCH

    def updated(self, row: Rows, count: Scalar) -> Self:
        x, gap = self._whitened(row)
        whiten_x, root = _add_outer(self.whiten_x, x, count)
        pull = jnp.pad((x[:, None] * self.whiten_x).sum(0), (0, len(gap))) * (count / root**2)
        whiten, growth = _add_outer(self.whiten - linalg.outer(gap, pull), gap / root, count)
        return type(self)(whiten_x, whiten, self.df + count, self.log_det + jnp.log(growth))


class IndependentCoins(Predictor):
    """Each feature is 1 or 0 in proportion to ``ones`` and ``zeros``, which include the prior."""

    event_dims = {"ones": 0, "zeros": 0}

    def __init__(self, ones: Array, zeros: Array) -> None:
        self.ones, self.zeros = ones, zeros

    def score(self, row: Rows) -> tuple[Scalar, Scalar]:
        same, present = jnp.where(row.value > 0, self.ones, self.zeros), _present(row)
        parts = jnp.where(present, jnp.log(same / (self.ones + self.zeros)), 0.0)
        return parts.sum(), (same * MOST_STRETCH > present).all()

    def updated(self, row: Rows, count: Scalar) -> Self:
        count = count * _present(row)
        return type(self)(self.ones + count * row.value, self.zeros + count * (1 - row.value))
