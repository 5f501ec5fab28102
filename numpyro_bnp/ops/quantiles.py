"""Quantiles of a continuous law from its CDF."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Function = Callable[[Array], Array]


def invert_cdf(cdf: Function, log_pdf: Function, to_support: Function, q: Array) -> Array:
    """The least ``x`` with ``cdf(x) >= q``, by bisection, with an implicit gradient.

    :param to_support: an increasing map from the real line onto the support.
    """
    limits = jnp.finfo(q.dtype)
    reach = jnp.log(limits.max) / 2
    num_halvings = limits.nmant + 8  # one for each bit of precision, and 8 for the bracket's width

    def point(t: Array) -> Array:
        """Map ``t`` to the support on a signed log scale, so any magnitude is found as fast."""
        return to_support(jnp.sign(t) * jnp.expm1(jnp.abs(t)) * jnp.exp(-reach))

    def halve(_: Array, bracket: tuple[Array, Array], point: Function) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        below = lax.stop_gradient(cdf(point(middle)) < q)
        return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

    def search(low: Array, high: Array, point: Function) -> list[Array]:
        ends = lax.fori_loop(0, num_halvings, lambda i, x: halve(i, x, point), (low, high))
        return [lax.stop_gradient(point(end)) for end in ends]

    # Bisection on the log scale finds the magnitude. Plain bisection then finds the last digits.
    span = jnp.full(q.shape, 1.99 * reach)  # just short of where exp overflows
    low, high = search(-span, span, point)
    x = search(low, high, lambda x: x)[1]
    excess = cdf(x) - q
    density = jnp.maximum(lax.stop_gradient(jnp.exp(log_pdf(x))), limits.tiny)
    return x - (excess - lax.stop_gradient(excess)) / density
