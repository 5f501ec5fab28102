"""The predictive laws of the families, in forms that take one row in or out quickly."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, vmap
from jax.custom_batching import custom_vmap

from numpyro_bnp.core.protocols.predictor import MOST_STRETCH, Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.indexing import at, put
from numpyro_bnp.ops.special import floored, gammaln, log_half_rising, log_rising
from numpyro_bnp.types import Scalar

_LOG_PI = math.log(math.pi)
# A longer reduction takes too long to compile when written out. It bears only on speed.
_MOST_UNROLLED = 32


def _fold(operation: Callable[[Array, Array], Array], x: Array) -> Array:
    """Reduce a vector. If it is short, that is written out, so that the slots run side by side."""
    if x.size > _MOST_UNROLLED:
        return lax.reduce(x.ravel(), jnp.zeros((), x.dtype), operation, (0,))
    return reduce(operation, x.ravel())


def _moderate(log_stretch: Array) -> Array:
    """Whether a row stretches or shrinks its cluster by less than ``MOST_STRETCH``."""
    return jnp.abs(log_stretch) < math.log(MOST_STRETCH)


def _present(row: Rows) -> Array | float:
    return 1.0 if row.missing is None else (~row.missing).astype(float)


class IndependentStudents(Predictor):
    """Each feature is Student, under its own normal-inverse-gamma law."""

    event_dims = dict.fromkeys(["loc", "size", "shape", "scatter", "log_peak", "own_gain"], 0)

    def __init__(self, loc: Array, size: Array, shape: Array, scatter: Array) -> None:
        self.loc, self.size, self.shape, self.scatter = loc, size, shape, scatter
        ratio = log_half_rising(shape)
        self.log_peak = ratio + jnp.log(size / ((size + 1) * math.pi * scatter)) / 2
        # How much higher the peak is for one of the cluster's own rows, if it has any.
        gain = jnp.square((shape - 0.5) / size) * (size - 1) * (size + 1)
        self.own_gain = jnp.log(floored(gain)) / 2 - 2 * ratio

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        present = _present(row)
        # A row's density is the ratio of the cluster's marginal likelihoods with it and without it.
        # For one of the cluster's own rows the scatter shrinks, which flips the signs below.
        sign = 1 - 2 * own * present
        curvature = present * sign * self.size / ((self.size + sign) * self.scatter)
        log_stretch = jnp.log(1 + curvature * jnp.square(row.value - self.loc))
        log_stretch = lax.optimization_barrier(log_stretch)
        parts = present * (self.log_peak + own * self.own_gain)
        parts -= (sign * self.shape + 0.5) * log_stretch
        return _fold(jnp.add, parts), _moderate(_fold(jnp.maximum, jnp.abs(log_stretch)))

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
    return whiten - linalg.outer(linalg.matvec(whiten, white), step), root


class RegressionStudent(Predictor):
    """A multivariate Student about ``coefficients @ x``, under a matrix-normal-inverse-Wishart law.

    With no covariates ``x`` is the single number 1, which gives the normal-inverse-Wishart case.
    ``x @ whiten_x`` is ``x`` whitened, and ``[x, y] @ whiten`` is the whitened residual.
    """

    event_dims = {"whiten_x": 2, "whiten": 2, "df": 0, "log_det": 0, "log_peaks": 1}

    def __init__(self, whiten_x: Array, whiten: Array, df: Scalar, log_det: Scalar) -> None:
        self.whiten_x, self.whiten, self.df, self.log_det = whiten_x, whiten, df, log_det
        # The log density at the mean, for a new row and for one of the cluster's own.
        ratios = log_half_rising((df - np.arange(whiten.shape[1] + 1)) / 2) - _LOG_PI / 2
        self.log_peaks = jnp.stack([ratios[:-1].sum(), ratios[1:].sum()]) - log_det

    @classmethod
    def of(cls, coefficients: Array, precision_tril: Array, df: Scalar, scale_tril: Array) -> Self:
        whiten = linalg.inverse_tril(scale_tril)
        whiten = jnp.concatenate([-linalg.matmul(whiten, coefficients), whiten], 1)
        return cls(linalg.inverse_tril(precision_tril).T, whiten.T, df, linalg.log_det(scale_tril))

    def _whitened(self, row: Rows) -> tuple[Array, Array]:
        x = jnp.ones(1) if row.covariates is None else jnp.asarray(row.covariates, float).ravel()
        both = jnp.concatenate([x, row.value.ravel()])
        return linalg.loop_matmul(x, self.whiten_x), linalg.loop_matmul(both, self.whiten)

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        (x, gap), sign = self._whitened(row), 1 - 2 * own
        width = 1 + sign * _fold(jnp.add, x * x)
        log_width = jnp.log(width)
        log_stretch = jnp.log(1 + sign * _fold(jnp.add, gap * gap) / width)
        fall = sign * len(gap) * log_width + (sign * self.df + 1) * log_stretch
        log_peak = jnp.where(own > 0, self.log_peaks[1], self.log_peaks[0])
        return log_peak - fall / 2, _moderate(log_width) & _moderate(log_stretch)

    def updated(self, row: Rows, count: Scalar) -> Self:
        x, gap = self._whitened(row)
        whiten_x, root = _add_outer(self.whiten_x, x, count)
        pull = jnp.pad(linalg.matvec(self.whiten_x, x), (0, len(gap))) * (count / root**2)
        whiten, growth = _add_outer(self.whiten - linalg.outer(pull, gap), gap / root, count)
        return type(self)(whiten_x, whiten, self.df + count, self.log_det + jnp.log(growth))


class IndependentCoins(Predictor):
    """Each feature is 1 or 0 in proportion to ``ones`` and ``zeros``, which include the prior."""

    event_dims = {"ones": 0, "zeros": 0}

    def __init__(self, ones: Array, zeros: Array) -> None:
        self.ones, self.zeros = ones, zeros

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        same, present = jnp.where(row.value > 0, self.ones, self.zeros) - own, _present(row)
        parts = jnp.where(present, jnp.log(same / (self.ones + self.zeros - own)), 0.0)
        near = jnp.where(present, same * MOST_STRETCH > 1, True)
        return _fold(jnp.add, lax.optimization_barrier(parts)), near.all()

    def updated(self, row: Rows, count: Scalar) -> Self:
        count = count * _present(row)
        return type(self)(self.ones + count * row.value, self.zeros + count * (1 - row.value))


def _add_row(table: Array, i: Scalar, amount: Array) -> Array:
    return put(table, i, at(table, i) + amount, 0)


_add_at = custom_vmap(_add_row)


@_add_at.def_vmap
def _add_at_each(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
    """Slots lie along the last axis. JAX's own rule would copy the table to move them first."""
    if batched == [True, False, True]:
        table, i, amount = args
        table = _add_row(jnp.moveaxis(table, 0, -1), i, jnp.moveaxis(amount, 0, -1))
        return jnp.moveaxis(table, -1, 0), True
    return vmap(_add_row, tuple(0 if x else None for x in batched))(*args), True


class CategoryPredictor(Predictor):
    """One symbol, in proportion to ``counts``, which include the prior and sum to ``total``."""

    event_dims = {"counts": 1, "total": 0}

    def __init__(self, counts: Array, total: Scalar) -> None:
        self.counts, self.total = counts, total

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        same = at(self.counts, row.value.astype(int)) - own
        return jnp.log(same / (self.total - own)), same * MOST_STRETCH > 1

    def updated(self, row: Rows, count: Scalar) -> Self:
        return type(self)(_add_at(self.counts, row.value.astype(int), count), self.total + count)


def log_prob_total(shape: Array, rate: Array, total: Array, size: Array | float) -> Array:
    """The log probability of ``size`` Poisson counts that sum to ``total``, times their
    factorials, if their mean is ``Gamma(shape, rate)``."""
    return log_rising(shape, total) - shape * jnp.log1p(size / rate) - total * jnp.log(rate + size)


class NegativeBinomials(Predictor):
    """Each feature is Poisson, with a mean that is ``Gamma(shape, rate)``."""

    event_dims = {"shape": 0, "rate": 0}

    def __init__(self, shape: Array, rate: Array) -> None:
        self.shape, self.rate = shape, rate

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        present = _present(row)
        x = present * row.value
        shape, rate = self.shape - own * x, self.rate - own * present
        parts = log_prob_total(shape, rate, x, present) - gammaln(x + 1)
        # Larger counts would lose too many digits in the terms above.
        near = (x < MOST_STRETCH * jnp.minimum(shape, 1)) & (MOST_STRETCH * rate > present)
        return _fold(jnp.add, lax.optimization_barrier(parts)), near.all()

    def updated(self, row: Rows, count: Scalar) -> Self:
        count = count * _present(row)
        return type(self)(self.shape + count * row.value, self.rate + count)
