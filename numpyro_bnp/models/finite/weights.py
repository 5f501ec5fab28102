"""The number of components and their weights, given counts.

Components take the first atoms. ``log_prior`` always holds the log probabilities of 1, 2, ...
components along its last axis.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, biject_to, constraints

from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.special import log_multichoose
from numpyro_bnp.types import AtomCounts, Key, LogWeights, Shape

# In a variational fit, an atom with fewer expected rows than this need not be a component. Any
# value between 0 and 1 is exact for a sampler, whose counts are whole.
_LEAST_COUNT = 0.5


def within_reach(counts: AtomCounts) -> Array:
    """True for the first atom, and for all up to the last that is occupied."""
    occupied_later = sticks.tail_sums((counts > _LEAST_COUNT).astype(int)) > 0
    return occupied_later | (np.arange(counts.shape[-1]) == 0)


def log_prior_given_total(log_prior: Array, concentration: Array, total: Array) -> Array:
    """For each number of components, its log prior over the normaliser of ``total`` draws."""
    k = np.arange(1.0, log_prior.shape[-1] + 1)
    total = jnp.asarray(total, float)[..., None]
    return log_prior - log_multichoose(concentration[..., None] * k, total)


@jax.jit
def log_joint(log_prior: Array, concentration: Array, counts: AtomCounts) -> Array:
    """For each number of components, the log probability of it and of the ``counts``."""
    reached = within_reach(counts)
    cells = log_multichoose(concentration[..., None], jnp.asarray(counts, float))
    joint = log_prior_given_total(log_prior, concentration, counts.sum(-1))
    joint += jnp.where(reached, cells, 0.0).sum(-1, keepdims=True)
    enough = np.arange(1, counts.shape[-1] + 1) >= reached.sum(-1, keepdims=True)
    return jnp.where(enough, joint, -jnp.inf)


class _Components(constraints.ParameterFreeConstraint):
    """Vectors whose first entry is a whole number, so that gradients cannot explore them."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return (x[..., 0] >= 0) & (x[..., 0] % 1 == 0)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


@biject_to.register(_Components)
def _refuse_gradients(constraint: _Components) -> NoReturn:
    raise ValueError(
        "MixtureOfFiniteMixtures has a whole number of components, which NUTS and other gradient "
        "methods cannot move. Use numpyro_bnp.fit, AutoGibbs or NaturalSVI, and let the model use "
        "its weights only through a likelihood such as Mixture."
    )


class ComponentsAndSticks(Distribution):
    """A value holds the number of components less one, and then the logit of each stick.

    Given ``k`` components, the first ``k - 1`` sticks break off Dirichlet weights. The later ones
    are standard logistic, and nothing reads them.
    """

    pytree_data_fields = ("log_prior", "concentration", "counts")
    support = _Components()

    def __init__(self, log_prior: Array, concentration: Array, counts: AtomCounts) -> None:
        self.log_prior, self.concentration, self.counts = log_prior, concentration, counts
        super().__init__(counts.shape[:-1], counts.shape[-1:], validate_args=False)

    def _log_probs(self) -> Array:
        return jax.nn.log_softmax(log_joint(self.log_prior, self.concentration, self.counts))

    def _sticks(self, extra: Array) -> LogitBeta:
        """The law of the sticks, if there are ``extra`` components after the first."""
        later, share = extra - np.arange(self.event_shape[0] - 1), self.concentration[..., None]
        a, b = sticks.posterior(share, share * later, self.counts)
        return LogitBeta(jnp.where(later > 0, a, 1.0), jnp.where(later > 0, b, 1.0), 0.0)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        first, second = split_key(key)
        u = open_uniform(first, (*sample_shape, *self.batch_shape, 1))
        extra = invert(u, jnp.exp(self._log_probs()))[..., None].astype(float)
        return jnp.concatenate([extra, self._sticks(extra).sample(second)], -1)

    def log_prob(self, value: Array) -> Array:
        extra, chosen = value[..., :1], value[..., :1] == np.arange(self.event_shape[0])
        log_prob = jnp.where(chosen, self._log_probs(), -jnp.inf).max(-1)
        return log_prob + self._sticks(extra).log_prob(value[..., 1:]).sum(-1)

    @staticmethod
    def read(value: Array) -> tuple[Array, LogWeights]:
        """The number of components, and the log weights, which are ``-inf`` after those."""
        used = np.arange(value.shape[-1] - 1) < value[..., :1]
        log_weights = sticks.log_weights(jnp.where(used, value[..., 1:], jnp.inf))
        return value[..., 0].astype(jnp.int32) + 1, log_weights
