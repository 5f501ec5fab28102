"""A user's distribution of whole numbers, as a table of log probabilities."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Delta, Distribution

from numpyro_bnp.core.kernels import safe_log_prob
from numpyro_bnp.data import checks
from numpyro_bnp.ops.special import IMPOSSIBLE

# A tail with less mass than this would be lost in rounding if it were taken as 1 less the rest.
# At this size, float32 still gives it to four digits.
_SMALL_TAIL = 1e-3


def require_whole_numbers(name: str, law: object, meaning: str) -> None:
    """Refuse all but a distribution of scalars in 0, 1, 2, ... ``meaning`` says what it counts."""
    if (
        not isinstance(law, Distribution)
        or law.event_shape
        or not (law.support.is_discrete or isinstance(law, Delta))
    ):
        raise ValueError(
            f"{name} must be a NumPyro distribution of {meaning}, which is a whole number from 0 "
            f"up, such as Poisson(3.0). It is a {type(law).__name__}."
        )
    least = law.v if isinstance(law, Delta) else getattr(law.support, "lower_bound", 0)
    checks.whole(f"{name}: its least value", least, cure=f"It is the law of {meaning}.")


def log_probs_of(law: Distribution, size: int) -> Annotated[Array, "*batch size"]:
    """The log probabilities of 0, 1, ..., ``size - 1``."""
    values = np.arange(size).reshape(-1, *(1,) * len(law.batch_shape))
    found = safe_log_prob(law, jnp.broadcast_to(values, (size, *law.batch_shape)))
    return jnp.moveaxis(found, 0, -1)


def with_tail(
    log_probs: Annotated[Array, "*batch values"], size: int
) -> Annotated[Array, "*batch size"]:
    """The log probabilities of the first ``size - 1`` values, and then that of all the others.

    :param log_probs: those of 0, 1, 2, ..., up to well beyond ``size``. If little mass lies further
        out still, it is taken to fall geometrically.
    """
    log_probs = jnp.maximum(log_probs, IMPOSSIBLE)
    left = 1 - jnp.exp(log_probs).sum(-1, keepdims=True)
    ratio = jnp.minimum(log_probs[..., -1:] - log_probs[..., -2:-1], -_SMALL_TAIL)
    geometric = log_probs[..., -1:] + ratio - jnp.log(-jnp.expm1(ratio))
    beyond = jnp.where(left > _SMALL_TAIL, jnp.log(jnp.maximum(left, _SMALL_TAIL)), geometric)
    tail = jnp.concatenate([log_probs[..., size - 1 :], beyond], -1)
    log_tail = jax.nn.logsumexp(tail, -1, keepdims=True)
    return jnp.concatenate([log_probs[..., : size - 1], log_tail], -1)
