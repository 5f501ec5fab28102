"""Algebra on small matrices, which lie along the last two axes.

Every product asks for full precision. By default a GPU may multiply in TF32, whose 10-bit mantissa
is too coarse for a likelihood.
"""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.ops import lapack
from numpyro_bnp.ops.indexing import slowly_if
from numpyro_bnp.runtime import policy

matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

# Up to this many features, sums over them are unrolled, which lets XLA fuse them. Longer ones take
# too long to compile. It bears only on speed.
MAX_UNROLLED = 24
# A diagonal that fails to factorise is raised by this many rounding errors, which is more than a
# sum over many rows loses. In float32 it changes a variance by about 0.01%.
_JITTER_ERRORS = 1000
# A squared length below the smallest float to this power counts as zero. The gradient of its
# inverse root goes as the power -1.5, which would overflow beyond two thirds.
_LEAST_SQUARE_POWER = 0.65


def diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def matvec(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(-1)


def loop_matmul(a: Array, b: Array) -> Array:
    """A product of a vector and a matrix, in either order, for use inside a long loop.

    A CPU always multiplies at full precision, but asking for that makes this four times as slow.
    """
    precision = lax.Precision.HIGHEST if policy.current().rounds_products else lax.Precision.DEFAULT
    return jnp.matmul(a, b, precision=precision)


def outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def log_matmul(a: Array, b: Array) -> Array:
    """``log(exp(a) @ exp(b))`` for two matrices, by one product of scaled entries.

    A result that lies more than about 70 below the sum of the peaks of its row and its column would
    underflow. If there is one, the sums are made term by term instead.
    """
    peaks = [lax.stop_gradient(x.max(axis, keepdims=True)) for x, axis in ((a, 1), (b, 0))]
    peaks = [jnp.where(jnp.isfinite(x), x, 0.0) for x in peaks]
    sums, limits = matmul(jnp.exp(a - peaks[0]), jnp.exp(b - peaks[1])), jnp.finfo(a.dtype)
    least = limits.tiny / limits.eps

    def slowly() -> Array:
        column = jax.checkpoint(lambda column: jax.nn.logsumexp(a + column, 1))
        return (
            lax.map(column, b.T) if policy.current().loops_over_blocks else jax.vmap(column)(b.T)
        ).T

    quick = jnp.log(jnp.maximum(sums, least)) + peaks[0] + peaks[1]
    return slowly_if(~(sums.min() > least), slowly, quick)


def log_det(triangle: Array) -> Array:
    return jnp.log(diagonal(triangle)).sum(-1)


def inverse_tril(tril: Array) -> Array:
    eye = jnp.broadcast_to(jnp.eye(tril.shape[-1], dtype=tril.dtype), tril.shape)
    return lapack.solve_tril(tril, eye)


def cholesky(matrix: Array, rounding: Array | None = None) -> Array:
    """The Cholesky factor of a matrix that is positive definite but for rounding.

    Only where the plain factorisation fails is the diagonal raised a little.

    :param rounding: a matrix to add a little of too, if it bounds further errors in this one.
    """
    failed = ~(diagonal(lapack.cholesky(lax.stop_gradient(matrix))) > 0).all(-1)
    jitter = failed[..., None, None] * _JITTER_ERRORS * jnp.finfo(matrix.dtype).eps
    raised = matrix * (1 + jitter * jnp.eye(matrix.shape[-1]))
    return lapack.cholesky(raised if rounding is None else raised + jitter * rounding)


def log_growth(tril: Array, added: Array, vector: Array) -> Array:
    """How far :func:`log_det` of a Cholesky factor rises, if its matrix gains ``added`` and the
    outer product of ``vector``.

    It works in the units of ``tril``, and so keeps its digits when the rise is small.
    """
    whiten = inverse_tril(tril)
    rounding = matmul(whiten * diagonal(added)[..., None, :], whiten.mT)
    root = cholesky(jnp.eye(tril.shape[-1]) + matmul(matmul(whiten, added), whiten.mT), rounding)
    pull = lapack.solve_tril(root, matvec(whiten, vector)[..., None])
    return log_det(root) + jnp.log1p(jnp.square(pull).sum((-2, -1))) / 2


def cholesky_update(tril: Array, vector: Array) -> Array:
    """The factor of ``tril @ tril.T + outer(vector, vector)``, without forming that sum."""
    w = matvec(inverse_tril(tril), vector)
    size = w.shape[-1]
    before = 1 + matvec(jnp.tri(size, k=-1), w * w)
    after = before + w * w
    below = jnp.tril(outer(w, w * lax.rsqrt(after) * lax.rsqrt(before)), -1)
    return matmul(tril, below + jnp.eye(size) * jnp.sqrt(after / before)[..., None, :])


@jax.custom_jvp
def triangularize(columns: Array) -> Array:
    """The factor R of a QR decomposition, from the matrix's transpose (..., columns, rows)."""
    if not policy.current().has_fast_qr or columns.shape[-1] < columns.shape[-2]:
        return _gram_schmidt(columns)
    upper = lapack.qr_upper(columns.mT)
    return jnp.where(diagonal(upper)[..., None] < 0, -upper, upper)


@triangularize.defjvp
def _triangularize_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(_gram_schmidt, primals, tangents)


def _gram_schmidt(columns: Array) -> Array:
    """R by modified Gram-Schmidt: slower than LAPACK, but with a finite gradient at any rank."""
    index = jnp.arange(columns.shape[-2])

    def project(rest: Array, j: Array) -> tuple[Array, Array]:
        pivot = rest[..., j, :]
        square = (pivot * pivot).sum(-1, keepdims=True)
        usable = square > jnp.finfo(square.dtype).tiny ** _LEAST_SQUARE_POWER
        direction = jnp.where(usable, pivot * lax.rsqrt(jnp.where(usable, square, 1.0)), 0.0)
        row = jnp.where(index >= j, matvec(rest, direction), 0.0)
        return rest - outer(row, direction), row

    return jnp.moveaxis(lax.scan(project, columns, index)[1], 0, -2)


def num_monomials(dim: int) -> int:
    return (dim + 1) * (dim + 2) // 2


def monomials(x: Annotated[Array, "rows features"]) -> Annotated[Array, "pairs rows"]:
    """Each row's products of degree up to 2: the lower triangle of ``outer([1, *x], [1, *x])``."""
    # The barrier makes the transpose happen once, and not again for each product.
    ones = lax.optimization_barrier(jnp.concatenate([jnp.ones_like(x[:, :1]), x], 1).T)
    first, second = np.tril_indices(len(ones))
    return ones[first] * ones[second]
