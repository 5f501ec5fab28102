"""Squared distances from every atom to every row, shaped (atoms, rows).

Expanding ``(x - loc)**2`` gives all the distances in one matrix product. For a tight cluster far
from the centre of the rows, the expansion would cancel too many digits. If there is such a cluster,
the differences ``x - loc`` are formed first instead, which is slower.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops.linalg import MAX_UNROLLED, einsum, matmul, matvec, monomials

# Squares are expanded only if the rounding error in a squared distance stays below about this. It
# bears on exactness: a label's probability is then off by under 0.1%.
_MOST_ROUNDING = 1e-3
# With fewer rows than this, or only so many features or atoms, the expansion saves no time.
_MANY_ROWS, _FEW_FEATURES, _FEW_ATOMS = 512, 3, 4


def _unless_rounded(squares: Array, offsets: Array, direct: Callable[[], Array]) -> Array:
    """The expanded ``squares``, or ``direct()`` if rounding may have spoilt them.

    ``offsets`` (atoms, features) bound each atom's whitened distance from the centre of the rows.
    """
    rounding = jnp.square(offsets).sum(1) * jnp.finfo(squares.dtype).eps
    nearest = squares.min(1) / offsets.shape[1]  # an atom that is far from all rows may round more
    safe = (rounding < _MOST_ROUNDING * jnp.maximum(nearest, 1)).all()
    return lax.cond(safe, lambda: squares, direct)


@jax.jit
def whitened_squares(whiten: Array, loc: Array, x: Array) -> Array:
    """``|whiten[k] @ (x[n] - loc[k])|**2`` for each atom ``k`` and row ``n``."""
    size, dim = loc.shape

    def direct() -> Array:
        affine = jnp.concatenate([whiten, -matvec(whiten, loc)[..., None]], -1)
        ones = jnp.concatenate([x, jnp.ones_like(x[:, :1])], 1)
        if dim > MAX_UNROLLED:
            return jnp.square(einsum("kij,nj->nki", affine, ones)).sum(-1).T
        parts = matmul(jnp.swapaxes(affine, 0, 1).reshape(dim * size, -1), ones.T)
        parts = parts.reshape(dim, size, -1)
        return sum((parts[i] ** 2 for i in range(1, dim)), parts[0] ** 2)

    if len(x) < _MANY_ROWS or not _FEW_FEATURES < dim <= min(MAX_UNROLLED, size):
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
