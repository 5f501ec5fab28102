"""Squared distances from every atom to every row, shaped (atoms, rows).

Expanding ``(x - loc)**2`` gives all the distances in one matrix product. For a tight cluster far
from the centre of the rows, the expansion would cancel too many digits. If there is such a cluster,
the differences ``x - loc`` are formed first instead, which is slower.
"""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.indexing import slowly_if
from numpyro_bnp.ops.linalg import MAX_UNROLLED, einsum, matmul, matvec, monomials, num_monomials
from numpyro_bnp.runtime import policy

# Squares are expanded only if the rounding error in a squared distance stays below about this. It
# bears on exactness: a label's probability is then off by under 0.1%.
_MOST_ROUNDING = 1e-3
# With fewer rows than this, or only so many features or atoms, the expansion saves no time.
_MANY_ROWS, _FEW_FEATURES, _FEW_ATOMS = 512, 3, 4
# Nor does it beat one fused kernel with so few features, where writing the result is half the cost.
_FEW_FUSED_FEATURES = 5


def _unless_rounded(squares: Array, offsets: Array, direct: Callable[[], Array]) -> Array:
    """The expanded ``squares``, or ``direct()`` if rounding may have spoilt them.

    ``offsets`` (atoms, features) bound each atom's whitened distance from the centre of the rows.
    """
    rounding = jnp.square(offsets).sum(1) * jnp.finfo(squares.dtype).eps
    nearest = squares.min(1) / offsets.shape[1]  # an atom that is far from all rows may round more
    safe = (rounding < _MOST_ROUNDING * jnp.maximum(nearest, 1)).all()
    return slowly_if(~safe, direct, squares)


def unrolled_products(
    matrices: Array, loc: Array, x: Array, kinds: Array | None
) -> Annotated[Array, "atoms features rows"]:
    """``matrices[k] @ (x[n] - loc[k])``, as elementwise sums that fuse into whatever reads them.

    :param kinds: if given, ``matrices`` has a further last axis, of which row ``n`` takes entry
        ``kinds[n]``.
    """
    # The features go first. Otherwise XLA copies each one out by a kernel of its own.
    columns, loc, x = lax.optimization_barrier((jnp.moveaxis(matrices, 2, 0), loc.T, x.T))
    terms = [columns[j][..., kinds] * (x[j] - loc[j, :, None, None]) for j in range(len(x))]
    return sum(terms[1:], terms[0])


@jax.custom_jvp
def fused_squares(matrices: Array, loc: Array, x: Array, kinds: Array | None) -> Array:
    """The squared lengths of :func:`unrolled_products`, by one kernel that needs no scratch."""
    return jnp.square(unrolled_products(matrices, loc, x, kinds)).sum(1)


@fused_squares.defjvp
def _fused_slope(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """A gradient does hold the products, so it takes fewer rows at a time."""
    (size, dim), kinds = primals[1].shape, primals[3]

    def in_chunks(matrices: Array, loc: Array, x: Array) -> Array:
        def step(chunk: tuple) -> Array:
            return fused_squares.fun(matrices, loc, *chunk).T

        return map_rows(step, (x, kinds), size * dim * (4 if kinds is None else 4 + dim)).T

    return jax.jvp(in_chunks, primals[:3], tangents[:3])


def _expands(size: int, dim: int) -> bool:
    few = _FEW_FEATURES if policy.current().loops_over_blocks else _FEW_FUSED_FEATURES
    return few < dim <= min(MAX_UNROLLED, size)


def _fuses(size: int, dim: int) -> bool:
    """With few atoms a matrix product needs little scratch, and fewer kernels."""
    return size > _FEW_ATOMS and dim <= MAX_UNROLLED and not policy.current().loops_over_blocks


def squares_width(size: int, dim: int) -> int:
    """The numbers that :func:`whitened_squares` holds for each row on an accelerator."""
    if not _fuses(size, dim):
        return size * (dim + 1)
    return size + (num_monomials(dim) if _expands(size, dim) else 0)


@jax.jit
def whitened_squares(whiten: Array, loc: Array, x: Array) -> Array:
    """``|whiten[k] @ (x[n] - loc[k])|**2`` for each atom ``k`` and row ``n``."""
    size, dim = loc.shape

    def direct() -> Array:
        if _fuses(size, dim):
            return fused_squares(whiten, loc, x, None)
        affine = jnp.concatenate([whiten, -matvec(whiten, loc)[..., None]], -1)
        ones = jnp.concatenate([x, jnp.ones_like(x[:, :1])], 1)
        if dim > MAX_UNROLLED:
            return jnp.square(einsum("kij,nj->nki", affine, ones)).sum(-1).T
        parts = matmul(jnp.swapaxes(affine, 0, 1).reshape(dim * size, -1), ones.T)
        parts = parts.reshape(dim, size, -1)
        return sum((parts[i] ** 2 for i in range(1, dim)), parts[0] ** 2)

    if len(x) < _MANY_ROWS or not _expands(size, dim):
        return direct()
    centre = lax.stop_gradient(x.mean(0))
    affine = jnp.concatenate([matvec(whiten, centre - loc)[..., None], whiten], -1)
    first, second = np.tril_indices(dim + 1)
    occurrences = np.where(first == second, 1, 2)  # of each entry in the symmetric matrix
    form = matmul(affine.mT, affine)[:, first, second] * occurrences
    offsets = matvec(jnp.abs(whiten), jnp.abs(loc - centre))
    return _unless_rounded(matmul(form, monomials(x - centre)), offsets, direct)


@jax.jit
def scaled_squares(inverse_scale: Array, loc: Array, x: Array, seen: Array) -> Array:
    """``|inverse_scale[k] * (x[n] - loc[k]) * seen[n]|**2``, for ``seen`` of ones and zeros."""
    dim = x.shape[1]

    def direct() -> Array:
        if dim > MAX_UNROLLED:
            return jnp.square((x - loc[:, None]) * inverse_scale[:, None] * seen).sum(-1)
        parts = jnp.square((x.T - loc[..., None]) * inverse_scale[..., None]) * seen.T
        return sum((parts[:, i] for i in range(1, dim)), parts[:, 0])

    if len(x) < _MANY_ROWS or dim <= _FEW_FEATURES or len(loc) <= _FEW_ATOMS:
        return direct()
    centre = lax.stop_gradient((x * seen).sum(0) / jnp.maximum(seen.sum(0), 1))
    offsets, gaps = (centre - loc) * inverse_scale, ((x - centre) * seen).T
    form = jnp.concatenate([offsets**2, 2 * offsets * inverse_scale, inverse_scale**2], 1)
    return _unless_rounded(matmul(form, jnp.concatenate([seen.T, gaps, gaps**2])), offsets, direct)
