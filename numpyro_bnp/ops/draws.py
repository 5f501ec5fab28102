"""Vectorised random draws."""

import math
from functools import partial
from itertools import accumulate
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.typing import ArrayLike

from numpyro_bnp.ops.indexing import compact
from numpyro_bnp.ops.keys import fold_in, sampler_key, split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, Scalar, Shape

# A smaller concentration is raised to this, since its log-gamma draw could overflow float32. The
# draw itself is zero either way.
_MIN_CONCENTRATION = 1e-30
# Marsaglia and Tsang's sampler rejects under this share of its attempts. The buffer of retries has
# room for so many standard deviations more, so it overflows with a chance far below rounding error.
_REJECTED_SHARE, _SPARE_DEVIATIONS = 0.05, 12
# Attempts that are made at once all fail with a chance under this share of a rounding error.
_FAILURE_IN_ERRORS = 1e-3

# The rest choose between equivalent programs, and bear only on speed.
# From this many gamma draws up, it pays to pick out the rejected ones and retry only those.
# Where all the attempts are made at once, it pays only from the second number.
_MANY_DRAWS, _MANY_DRAWS_AT_ONCE = 2**11, 2**17
# Gamma draws that would overflow a CPU's cache are made in blocks that stay in it.
_BLOCK_DRAWS, _MOST_DRAWS_IN_CACHE = 2**14, 2**18
# Up to this many categories, the fastest cumulative sum is a product with a triangle of ones.
_MAX_CATEGORIES_FOR_MATMUL = 128
# But on a CPU it is written out, if it is short enough to compile quickly and has rows to repay it.
_MAX_UNROLLED_CATEGORIES, _MANY_ROWS = 64, 256


@partial(jax.jit, static_argnames="shape")
def open_uniform(key: Key, shape: Shape = ()) -> Array:
    """Uniform draws that are never exactly 0 or 1."""
    u = random.uniform(sampler_key(key), shape)
    return u + jnp.finfo(u.dtype).eps / 2


def round_at_random(key: Key, x: ArrayLike) -> Array:
    """One of the two whole numbers beside ``x``, with ``x`` as its mean."""
    whole = jnp.floor(x)
    return (whole + (open_uniform(key) < x - whole)).astype(jnp.int32)


def tour(u: Array, size: int) -> Array:
    """Every number below ``size`` once, from a random start and by a random stride.

    It takes two uniform draws, and unlike a shuffle needs no sort. The stride has no factor in
    common with ``size``, and is small enough not to overflow int32. Up to a size of 46,000 none
    overflows, so the reverse of a tour is as likely as the tour.
    """
    strides = np.arange(min(size, 2**31 // size - 1), dtype=np.int32)
    strides = strides[np.gcd(strides, size) == 1]
    start, which = (u * np.array([size, len(strides)])).astype(jnp.int32)
    return (start + jnp.asarray(strides)[which] * jnp.arange(size, dtype=jnp.int32)) % size


def _gamma_attempt(key: Key, a: Array) -> tuple[Array, Array]:
    """One attempt at each Gamma(a, 1) draw: the logarithms of the draws, and which to reject."""
    d = a - 1 / 3
    u, v = open_uniform(key, (2, *a.shape))
    x = 2**0.5 * lax.erf_inv(2 * v - 1)
    t = x * lax.rsqrt(9 * d)
    log_cube = 3 * jnp.log1p(t)
    accept = (t > -1) & (jnp.log(u) < x * x / 2 + d * (log_cube - t * (3 + t * (3 + t))))
    return jnp.log(d) + log_cube, ~accept & jnp.isfinite(a)


@jax.custom_jvp
def _log_gamma_above_one(key: Key, a: Array) -> Array:
    """Logarithms of Gamma(a, 1) draws for ``a >= 1``, by rejection.

    One loop retries the whole array until every entry is accepted. That would waste work on a large
    array, so there only the entries that the first attempt rejects enter the loop. A policy that
    speculates has no loop, but makes enough attempts at once.
    """
    at_once = policy.current().speculates
    if a.size >= (_MANY_DRAWS_AT_ONCE if at_once else _MANY_DRAWS):
        first_key, key = split_key(key)
        draws, rejected = _gamma_attempt(first_key, a.ravel())
        numbers, count = compact(rejected)
        mean = _REJECTED_SHARE * a.size
        numbers = numbers[: int(mean + _SPARE_DEVIATIONS * mean**0.5)]
        places = jnp.where(jnp.arange(len(numbers)) < count, numbers, a.size)
        again = _log_gamma_above_one(key, a.ravel()[numbers])
        return draws.at[places].set(again, mode="drop").reshape(a.shape)
    if at_once:
        number = math.ceil(math.log(_FAILURE_IN_ERRORS * jnp.finfo(a.dtype).eps, _REJECTED_SHARE))
        attempts, rejected = _gamma_attempt(key, jnp.broadcast_to(a, (number, *a.shape)))
        draws = jnp.log(a)
        for i in range(number):
            draws = jnp.where(rejected[i] | ~jnp.isfinite(a), draws, attempts[i])
        return draws

    def attempt(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        i, draws, pending = carry
        new, rejected = _gamma_attempt(fold_in(key, i), a)
        return i + 1, jnp.where(pending, new, draws), pending & rejected

    start = jnp.int32(0), a, jnp.isfinite(a)
    return lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


@_log_gamma_above_one.defjvp
def _implicit_derivative(
    primals: tuple[Key, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    key, a = primals
    draws = _log_gamma_above_one(key, a)
    return draws, tangents[1] * (lax.random_gamma_grad(a, jnp.exp(draws)) * jnp.exp(-draws))


@jax.jit
def log_gamma(key: Key, concentration: ArrayLike) -> Array:
    """Logarithms of Gamma(concentration, 1) draws, accurate even for a tiny concentration.

    This is the rejection sampler of Marsaglia and Tsang (2000), with a Gamma(a) draw made as
    ``Gamma(a + 1) * U ** (1 / a)``. The gradient is the implicit reparameterisation of Figurnov,
    Mohamed and Mnih (2018).
    """
    a = jnp.asarray(concentration, float)
    if a.size > _MOST_DRAWS_IN_CACHE and policy.current().loops_over_blocks:
        blocks = jnp.pad(a.ravel(), (0, -a.size % _BLOCK_DRAWS)).reshape(-1, _BLOCK_DRAWS)
        draws = lax.map(lambda x: log_gamma(*x), (split_key(key, len(blocks)), blocks))
        return draws.ravel()[: a.size].reshape(a.shape)
    a = jnp.where(a < 0, jnp.nan, jnp.maximum(a, _MIN_CONCENTRATION))
    key, boost_key = split_key(key)
    return _log_gamma_above_one(key, a + 1) + jnp.log(open_uniform(boost_key, a.shape)) / a


def invert_unrolled(
    u: Annotated[Array, "rows"], mass: Annotated[Array, "categories rows"]
) -> Annotated[Array, "rows"]:
    """Invert each row's CDF at the uniform ``u``, with its few running sums written out."""
    *sums, total = accumulate(mass)
    return sum((x < u * total for x in sums), jnp.zeros(len(u), jnp.int32))


@jax.jit
def categorical(
    u: Annotated[Array, "rows"], logits: Annotated[Array, "categories rows"]
) -> Annotated[Array, "rows"]:
    """Draw a category for each row, by inverting its CDF at the uniform ``u`` inside (0, 1)."""
    size = logits.shape[0]
    mass = jnp.exp(logits - logits.max(0))
    short = size <= _MAX_UNROLLED_CATEGORIES and len(u) >= _MANY_ROWS
    if short and policy.current().unrolls_short_loops:
        return invert_unrolled(u, lax.optimization_barrier(mass))
    if size <= _MAX_CATEGORIES_FOR_MATMUL:
        cumulative = matmul(jnp.tri(size, dtype=mass.dtype), mass)
    else:
        cumulative = jnp.cumsum(mass, 0)
    return (cumulative < u * cumulative[-1]).sum(0, dtype=jnp.int32)


def invert(u: Array, mass: Array) -> Array:
    """Invert the CDF of the unnormalised ``mass`` along its last axis, at the uniform ``u``.

    The running sum is built by doubling shifts, which inside a loop is faster than ``cumsum``.
    """
    total = mass
    for shift in 2 ** np.arange((mass.shape[-1] - 1).bit_length()):
        total += jnp.concatenate([jnp.zeros_like(total[..., :shift]), total[..., :-shift]], -1)
    # Sums taken in different orders may differ in rounding, so impossible states are ruled out.
    states = jnp.arange(mass.shape[-1], dtype=jnp.int32)
    slack = 8 * jnp.finfo(mass.dtype).eps  # so that the last possible state is always reached
    reached = (total >= u * total[..., -1:] * (1 - slack)) & (mass > 0)
    return jnp.where(reached, states, states[-1]).min(-1)


def seat_customers(key: Key, concentration: Scalar, discount: Scalar, size: int) -> Array:
    """The table of each of ``size`` customers, with tables numbered in order of first appearance.

    This is the two-parameter Chinese restaurant process (Pitman, 1995). A table of ``n`` customers
    has the weight ``n - discount``: ``1 - discount`` for the customer who opened it, and 1 for each
    guest who joined later. A uniform choice among the tables, or among the guests, therefore seats
    a customer in constant time.
    """

    def seat(
        carry: tuple[Scalar, Array], inputs: tuple[Scalar, Array]
    ) -> tuple[tuple[Scalar, Array], Scalar]:
        (tables, guests), (i, (u, v)) = carry, inputs
        num_guests = i - tables
        position = u * (concentration + i)
        new = (i == 0) | (position >= i - discount * tables)
        beside_guest = guests[(v * num_guests).astype(jnp.int32)]
        old = jnp.where(position < num_guests, beside_guest, (v * tables).astype(jnp.int32))
        table = jnp.where(new, tables, old)
        return (tables + new, guests.at[num_guests].set(table)), table

    inputs = jnp.arange(size, dtype=jnp.int32), random.uniform(sampler_key(key), (size, 2))
    return lax.scan(seat, (jnp.int32(0), jnp.zeros(size, jnp.int32)), inputs)[1]
