"""Vectorised random draws."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.typing import ArrayLike

from numpyro_bnp.ops.chunks import compact
from numpyro_bnp.ops.linalg import matmul

# Below this concentration a log-gamma draw could overflow float32.
_MIN_CONCENTRATION = 1e-30
# A round rejects under 4.9% of gamma draws. Among this many, 8% is 18 deviations away.
_MANY_DRAWS, _MOST_REJECTED = 2**14, 0.08
# Up to this many categories, a triangular product is the fastest cumulative sum.
_MAX_TRIANGLE = 128


@partial(jax.jit, static_argnames="shape")
def open_uniform(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Uniform draws that are never exactly 0 or 1."""
    u = random.uniform(key, shape)
    return u + jnp.finfo(u.dtype).eps / 2


def _gamma_attempt(key: Array, a: Array) -> tuple[Array, Array]:
    """One round of Marsaglia and Tsang's sampler: logarithms of draws, and which are rejected."""
    d = a - 1 / 3
    u, v = open_uniform(key, (2, *a.shape))
    x = 2**0.5 * lax.erf_inv(2 * v - 1)
    t = x * lax.rsqrt(9 * d)
    log_cube = 3 * jnp.log1p(t)
    accept = (t > -1) & (jnp.log(u) < x * x / 2 + d * (log_cube - t * (3 + t * (3 + t))))
    return jnp.log(d) + log_cube, ~accept & jnp.isfinite(a)


@jax.custom_jvp
def _log_gamma_above_one(key: Array, a: Array) -> Array:
    """One loop serves the whole array. In a large one, only the rejected entries enter it."""
    if a.size >= _MANY_DRAWS:
        first_key, key = random.split(key)
        draws, rejected = _gamma_attempt(first_key, a.ravel())
        numbers, count = compact(rejected)
        numbers = numbers[: int(_MOST_REJECTED * a.size)]
        places = jnp.where(jnp.arange(len(numbers)) < count, numbers, a.size)
        again = _log_gamma_above_one(key, a.ravel()[numbers])
        return draws.at[places].set(again, mode="drop").reshape(a.shape)

    def attempt(carry: tuple) -> tuple:
        i, draws, pending = carry
        new, rejected = _gamma_attempt(random.fold_in(key, i), a)
        return i + 1, jnp.where(pending, new, draws), pending & rejected

    start = jnp.int32(0), a, jnp.isfinite(a)
    return lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


@_log_gamma_above_one.defjvp
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    key, a = primals
    draws = _log_gamma_above_one(key, a)
    return draws, tangents[1] * (lax.random_gamma_grad(a, jnp.exp(draws)) * jnp.exp(-draws))


@jax.jit
def log_gamma(key: Array, concentration: ArrayLike) -> Array:
    """Logarithms of Gamma(concentration, 1) draws, right in value and gradient when it is tiny."""
    a = jnp.asarray(concentration, float)
    if a.size > 16 * _MANY_DRAWS and jax.default_backend() == "cpu":  # blocks stay in the cache
        blocks = jnp.pad(a.ravel(), (0, -a.size % _MANY_DRAWS)).reshape(-1, _MANY_DRAWS)
        draws = lax.map(lambda x: log_gamma(*x), (random.split(key, len(blocks)), blocks))
        return draws.ravel()[: a.size].reshape(a.shape)
    a = jnp.where(a < 0, jnp.nan, jnp.maximum(a, _MIN_CONCENTRATION))
    key, boost_key = random.split(key)
    return _log_gamma_above_one(key, a + 1) + jnp.log(open_uniform(boost_key, a.shape)) / a


@jax.jit
def categorical(u: Array, logits: Array) -> Array:
    """Invert the CDF of each column of ``logits`` (categories, rows) at ``u``, inside (0, 1)."""
    size = logits.shape[0]
    mass = jnp.exp(logits - logits.max(0))
    if size <= _MAX_TRIANGLE:
        cumulative = matmul(jnp.tri(size, dtype=mass.dtype), mass)
    else:
        cumulative = jnp.cumsum(mass, 0)
    return (cumulative < u * cumulative[-1]).sum(0, dtype=jnp.int32)


def seat_customers(key: Array, concentration: Array, discount: Array, size: int) -> Array:
    """Tables of ``size`` customers of a Chinese restaurant, in order of first appearance.

    A table's weight ``n - d`` is ``1 - d`` for its founder and 1 for each later guest, so one
    uniform choice among tables or among guests seats a customer in constant time.
    """

    def seat(carry: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        (tables, guests), (i, (u, v)) = carry, inputs
        num_guests = i - tables
        position = u * (concentration + i)
        new = (i == 0) | (position >= i - discount * tables)
        beside_guest = guests[(v * num_guests).astype(jnp.int32)]
        old = jnp.where(position < num_guests, beside_guest, (v * tables).astype(jnp.int32))
        table = jnp.where(new, tables, old)
        return (tables + new, guests.at[num_guests].set(table)), table

    inputs = jnp.arange(size, dtype=jnp.int32), random.uniform(key, (size, 2))
    return lax.scan(seat, (jnp.int32(0), jnp.zeros(size, jnp.int32)), inputs)[1]
