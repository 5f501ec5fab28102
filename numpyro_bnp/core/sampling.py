"""Drawing from any law, by a sampler that compiles quickly where there is one."""

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, Gamma, Normal

from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.ops.draws import log_gamma
from numpyro_bnp.ops.keys import sampler_key
from numpyro_bnp.types import Key, Shape


def draw_from(key: Key, law: Distribution, sample_shape: Shape = ()) -> Array:
    """A draw with the distribution of ``law.sample(key, sample_shape)``.

    JAX's samplers compile slowly, so the usual priors of atoms and of concentrations take ours.
    Any other law gets the key as it is, since its sampler may refuse a ``sampler_key``.
    """
    inner = unwrap(law)[0]
    if type(inner) is Gamma:
        shapes = jnp.broadcast_to(inner.concentration, law.shape(sample_shape))
        return jnp.exp(log_gamma(key, shapes) - jnp.log(inner.rate))
    return law.sample(sampler_key(key) if type(inner) is Normal else key, sample_shape)
