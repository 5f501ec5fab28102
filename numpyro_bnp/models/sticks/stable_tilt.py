"""The normalized inverse-Gaussian process, as a tilt of the stable process of index 1/2.

In size-biased order, the stable process leaves the mass ``X / (X + S[k])`` after ``k`` atoms, where
``X`` and each increment of ``S`` are independent ``Gamma(1/2)`` variables. The inverse-Gaussian
process of concentration ``a`` reweights that law by the tilt ``exp(a - c / X)``, with
``c = a^2 / 4``. So the probability of an event is the stable process's, times the mean of the tilt
given the event. Given counts, a partition or sticks, ``X`` is a product of gamma and beta
variables, for which ``mellin`` computes that mean.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.models.sticks.mellin import GammaProduct, log_gamma_laplace
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.draws import log_gamma, open_uniform
from numpyro_bnp.ops.keys import fold_in, sampler_key, split_key
from numpyro_bnp.types import AtomCounts, Key


def _log_c(concentration: Array) -> Array:
    return 2 * jnp.log(concentration / 2)


def stable_sticks(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The beta parameters of the stable process's sticks, for ``size`` atoms."""
    return np.full(size - 1, 0.5), np.arange(1, size) / 2


def _given_counts(counts: AtomCounts) -> GammaProduct:
    """The law of ``X`` under the truncated stable process, given the counts of its atoms."""
    size, tails = counts.shape[-1], sticks.tail_sums(jnp.asarray(counts, float))
    b = tails[..., 1:] + np.arange(1, size) / 2
    above = jnp.concatenate([jnp.full_like(b[..., -1:], size / 2), b[..., -1:]], -1)
    return GammaProduct(above, 1 + tails[..., :1], b[..., :-1])


def _given_partition(num_clusters: Array, num_draws: Array) -> GammaProduct:
    """The law of ``X`` under the stable process, given a partition of the draws."""
    k, n = (jnp.asarray(x, float)[..., None] for x in (num_clusters, num_draws))
    return GammaProduct((k + np.arange(2)) / 2, n, jnp.ones(0))


def log_tilt_counts(concentration: Array, counts: AtomCounts) -> Array:
    """The log ratio of the probability of ``counts`` to that under the stable process."""
    return concentration + _given_counts(counts).log_laplace(_log_c(concentration))


def log_tilt_partition(concentration: Array, num_clusters: Array, num_draws: Array) -> Array:
    """The log ratio of the probability of a partition to that under the stable process."""
    law = _given_partition(num_clusters, num_draws)
    return concentration + law.log_laplace(_log_c(concentration))


def log_tilt_sticks(concentration: Array, logits: Annotated[Array, "*groups sticks"]) -> Array:
    """The log ratio of the density of the sticks to that under the stable process."""
    log_c = _log_c(concentration) - jax.nn.log_sigmoid(-logits).sum(-1)
    return concentration + log_gamma_laplace((logits.shape[-1] + 1) / 2, log_c)


def nearest_pitman_yor(concentration: Array, sizes: AtomCounts) -> Array:
    """The concentration of the closest Pitman-Yor process of discount 1/2, given these clusters.

    A Pitman-Yor process of concentration ``s`` reweights the stable process by ``X^s``.
    """
    law = _given_partition(jnp.maximum((sizes > 0).sum(-1), 1), jnp.maximum(sizes.sum(-1), 1))
    return law.saddle(_log_c(concentration))


@jax.jit
def draw_sticks(
    key: Key, concentration: Array, counts: AtomCounts
) -> Annotated[Array, "*groups sticks"]:
    """Draw the logits of the sticks given ``counts``, exactly, by rejection sampling.

    The candidates come from the posterior of the closest Pitman-Yor process, which reweights the
    stable process by ``X^s``. The target's density over theirs is proportional to
    ``X^-s exp(-c / X)``, which is largest at ``X = c / s``. A candidate is accepted with that ratio
    over its largest value. This sampler is this package's own.
    """
    log_c, counts = lax.stop_gradient((_log_c(concentration), counts))
    size, s = counts.shape[-1], _given_counts(counts).saddle(log_c)
    a, b = sticks.posterior(*stable_sticks(size), counts)
    shapes = jnp.concatenate([a, b + s[..., None], size / 2 + s[..., None]], -1)

    def attempt(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        i, logits, pending = carry
        gamma_key, accept_key = split_key(fold_in(key, i))
        taken, left, total = jnp.split(log_gamma(gamma_key, shapes), [size - 1, 2 * size - 2], -1)
        gap = log_c - jnp.log(s) - total[..., 0] - jax.nn.log_sigmoid(left - taken).sum(-1)
        rejected = jnp.log(open_uniform(accept_key, s.shape)) > s * (gap - jnp.expm1(gap))
        return i + 1, jnp.where(pending[..., None], taken - left, logits), pending & rejected

    start = 0, jnp.full_like(a, jnp.nan), jnp.isfinite(log_c + counts.sum(-1))
    return lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


def log_inverse_gaussian(key: Key, a: Array) -> Array:
    """Logarithms of inverse-Gaussian draws with mean and variance ``a``.

    This is the method of Michael, Schucany and Haas (1976), in log space: a normal draw gives two
    roots, and a uniform draw picks one.
    """
    normal_key, root_key = split_key(key)
    normal = random.normal(sampler_key(normal_key), a.shape)
    spread = 2 * jnp.arcsinh(normal * lax.rsqrt(4 * a))
    smaller = open_uniform(root_key, a.shape) < jax.nn.sigmoid(spread)
    return jnp.log(a) + jnp.where(smaller, -spread, spread)


def seat_customers(key: Key, concentration: Array, size: int) -> Array:
    """Draw the tables of ``size`` customers, numbered in order of first appearance.

    That order is the size-biased order of the weights. So each customer picks an atom by those
    weights, and a pick beyond the occupied tables opens the next one.
    """
    total_key, step_key, seat_key = split_key(key, 3)
    a = jnp.asarray(concentration, float)
    twice_x = jnp.exp(2 * jnp.log(a) - log_inverse_gaussian(total_key, a))
    # A squared normal is twice a Gamma(1/2) variable. A uniform ``u`` picks the first atom after
    # which the mass that is left, X / (X + S[k]), is below 1 - u.
    twice_s = jnp.cumsum(random.normal(sampler_key(step_key), (size,)) ** 2)
    u = open_uniform(seat_key, (size,))
    picks = jnp.searchsorted(twice_s, twice_x * u / (1 - u)).astype(jnp.int32)

    def seat(tables: Array, pick: Array) -> tuple[Array, Array]:
        return tables + (pick >= tables), jnp.minimum(pick, tables)

    return lax.scan(seat, jnp.int32(0), picks)[1]
