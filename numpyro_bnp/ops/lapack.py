"""Factorisations and solves that cannot deadlock on a CPU.

Before 0.11.1, jaxlib shares a large batch of matrices among its threads, and blocks the calling
thread until they finish. As many such calls at once as there are threads then wait for ever. With
those releases, the functions here pass it only batches that it does not share out.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from numpyro_bnp.runtime import policy

_FIXED = tuple(map(int, re.findall(r"\d+", version("jaxlib"))[:3])) >= (0, 11, 1)
# jaxlib shares out a batch among its threads if it takes this many operations in all.
_THREADING_THRESHOLD = 200_000
# LAPACK takes a microsecond or more for each matrix, however small. Up to this size, a CPU is 2 to
# 20 times as fast if it works on the whole batch at once. Speed only.
_MOST_ELIMINATED = 16

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)


def can_deadlock() -> bool:
    return not _FIXED and policy.platform() == "cpu"


def _in_small_batches(fn: Callable[..., Array]) -> Callable[..., Array]:
    """``fn`` applied to batches so small that jaxlib keeps each on one thread.

    The matrices must have the same leading axes. Axes that ``vmap`` adds count towards the batch.
    The result cannot be differentiated, so callers supply their own derivatives.
    """

    @custom_vmap
    def call(*matrices: Array) -> Array:
        *lead, rows, columns = matrices[-1].shape
        size = _THREADING_THRESHOLD // (2 * rows * columns * matrices[0].shape[-1] + 1) or 1
        if math.prod(lead) <= size:
            return fn(*matrices)
        flat = [x.reshape(-1, *x.shape[-2:]) for x in matrices]
        result = lax.map(lambda parts: fn(*parts), flat, batch_size=size)
        return result.reshape(*lead, *result.shape[1:])

    @call.def_vmap
    def _batched(size: int, mapped: list[bool], *matrices: Array) -> tuple[Array, bool]:
        pairs = zip(matrices, mapped, strict=True)
        return call(*(x if has_axis else lax.broadcast(x, (size,)) for x, has_axis in pairs)), True

    return call


def solve_tril(tril: Array, right: Array) -> Array:
    """``inverse(tril) @ right``, for matrices with the same leading axes."""
    if not can_deadlock():
        return _solve(tril, right)

    def solver(transposed: bool) -> Callable[[object, Array], Array]:
        return lambda _, b: _in_small_batches(partial(_solve, transpose_a=transposed))(tril, b)

    product = partial(_matmul, jnp.tril(tril))
    return lax.custom_linear_solve(product, right, solver(False), solver(True))


def _is_tiny(matrix: Array) -> bool:
    return policy.current().unrolls_short_loops and matrix.shape[-1] <= _MOST_ELIMINATED


def _by_elimination(matrix: Array) -> Array:
    """The Cholesky factors of a whole batch, by the outer-product form, one column at a time."""
    size = matrix.shape[-1]
    index = jnp.arange(size)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        column = jnp.where(index[:, None] >= j, rest[j] / jnp.sqrt(rest[j, j]), 0.0)
        return rest - column[:, None] * column, column

    batch_last = ((matrix + matrix.mT) / 2).reshape(-1, size, size).transpose(1, 2, 0)
    return lax.scan(eliminate, batch_last, index)[1].T.reshape(matrix.shape)


def cholesky(matrix: Array) -> Array:
    """The lower factor. If the matrix is not positive definite, its diagonal holds NaN."""
    is_own = can_deadlock() or _is_tiny(matrix)
    return _cholesky(matrix) if is_own else jnp.linalg.cholesky(matrix)


@jax.custom_jvp
def _cholesky(matrix: Array) -> Array:
    factorise = _by_elimination if _is_tiny(matrix) else _in_small_batches(jnp.linalg.cholesky)
    return factorise(matrix)


@_cholesky.defjvp
def _cholesky_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    tril, (step,) = _cholesky(*primals), tangents
    white = solve_tril(tril, solve_tril(tril, (step + step.mT) / 2).mT)
    return tril, _matmul(tril, jnp.tril(white) / (1 + jnp.eye(tril.shape[-1], dtype=tril.dtype)))


def qr_upper(matrix: Array) -> Array:
    """The factor R of a QR decomposition, with rows of either sign. It needs a custom gradient."""
    upper: Any = partial(jnp.linalg.qr, mode="r")
    return _in_small_batches(upper)(matrix) if can_deadlock() else upper(matrix)
