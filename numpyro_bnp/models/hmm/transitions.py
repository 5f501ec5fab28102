"""The transitions of the infinite hidden Markov model, plain and sticky.

The plain prior is that of Teh, Jordan, Beal and Blei (2006), and the sticky one that of Fox,
Sudderth, Jordan and Willsky (2011).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.nn import sigmoid

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.sticks.pitman_yor import DirichletProcess
from numpyro_bnp.ops import tables
from numpyro_bnp.ops.draws import log_gamma
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.ops.linalg import diagonal
from numpyro_bnp.ops.special import digamma, floored, inverse_digamma, log_multichoose, safe_log
from numpyro_bnp.types import AtomCounts, Input, Key, LogWeights

# Float32 cannot count further, so any stays beyond these are shared out in proportion. Only the
# unseen returns of a semi-Markov chain are so many.
_MANY_STAYS = 2.0**24
#: Those returns can even overflow a float32, whose limit lies a little above this. So a number
#: ``MOST_STAYS * exp(x)`` is stored as ``MOST_STAYS * (1 + x)``, for positive ``x``.
MOST_STAYS = 1e30
# A stickiness of zero counts as this in a digamma function, whose result is then not used.
_LEAST_STICKINESS = 1e-10


def _read_stays(counts: AtomCounts) -> tuple[AtomCounts, Array]:
    """The counts up to ``MOST_STAYS``, and for each row the log of the factor beyond that."""
    return jnp.minimum(counts, MOST_STAYS), jnp.maximum(diagonal(counts) / MOST_STAYS - 1, 0.0)


class Sticky(Child):
    """Transition matrices whose row ``j`` has ``stickiness`` added to its parameter ``j``.

    Of the ``n`` draws that stay in a state, a beta-binomial number come from the parent measure and
    sit at tables. The rest are due to stickiness and say nothing of the parent. They are counted in
    an extra last column, so arrays of tables are shaped (..., states, states + 1).

    The sticky draws play the part of the override variables of Fox, Sudderth, Jordan and Willsky
    (2011). Separating them before the tables are drawn is this package's own arrangement.
    """

    event_dims = {"concentration": 0, "stickiness": 0}

    def __init__(self, concentration: Array, stickiness: Array) -> None:
        self.concentration, self.stickiness = concentration, stickiness

    @property
    def total(self) -> Array:
        return jnp.add(self.concentration, self.stickiness)

    def _log_parameters(self, base: LogWeights) -> Array:
        shared, same = self._log_shared(base), np.eye(base.shape[-1], dtype=bool)
        return jnp.where(same, jnp.logaddexp(shared, safe_log(self.stickiness)[..., None]), shared)

    def log_weights(
        self, sample: Sample, base: LogWeights, counts: AtomCounts | None
    ) -> LogWeights:
        return super().log_weights(sample, base, None if counts is None else _read_stays(counts)[0])

    def least_tables(self, counts: AtomCounts) -> Array:
        return jnp.concatenate([super().least_tables(counts), jnp.zeros_like(counts[..., :1])], -1)

    def draw_tables(self, key: Key, base: LogWeights, counts: AtomCounts) -> Array:
        (share_key, stay_key, key), (counts, excess) = split_key(key, 3), _read_stays(counts)
        shared, stays = jnp.exp(self._log_shared(base)), diagonal(counts)
        shapes = jnp.stack(jnp.broadcast_arrays(diagonal(shared), self.stickiness))
        gammas = log_gamma(share_key, shapes)
        share = sigmoid(gammas[0] - gammas[1])
        seated = random.binomial(stay_key, jnp.minimum(stays, _MANY_STAYS), share)
        seated += jnp.round(share * jnp.maximum(stays - _MANY_STAYS, 0))
        sticky = jnp.where(self.stickiness > 0, stays - seated, 0.0)[..., None]
        seated = jnp.where(self.stickiness > 0, seated, stays)[..., None]
        drawn = tables.draw_tables(key, shared, jnp.where(np.eye(counts.shape[-1]), seated, counts))
        # So many stays open new tables at a constant rate in their log.
        later = random.poisson(fold_in(stay_key, 1), diagonal(shared) * excess)
        return jnp.concatenate([drawn + later[..., None] * np.eye(counts.shape[-1]), sticky], -1)

    def expected_tables(self, base: LogWeights, counts: AtomCounts) -> Array:
        """The expected tables, with a last column that is not a mean.

        It is the count of sticky draws at which :meth:`log_prob_seating` has the same derivative in
        ``stickiness`` as the log probability of ``counts``.
        """
        c, kappa = self.parameters(base), jnp.maximum(self.stickiness, _LEAST_STICKINESS)
        slopes = tables.expected_tables(c, counts) / c
        sticky = inverse_digamma(digamma(kappa) + diagonal(slopes)) - kappa
        sticky = jnp.where(self.stickiness > 0, jnp.clip(sticky, 0.0, diagonal(counts)), 0.0)
        return jnp.concatenate([slopes * jnp.exp(self._log_shared(base)), sticky[..., None]], -1)

    def log_prob_seating(self, tables: Array, counts: AtomCounts) -> Array:
        sticky, shared = tables[..., -1], tables[..., :-1].sum(-1)
        kappa = jnp.where(sticky > 0, floored(self.stickiness), 1.0)
        counts, excess = _read_stays(counts)
        log_prob = self.log_prob_tables(shared, counts.sum(-1)) + log_multichoose(kappa, sticky)
        return log_prob - self.concentration * excess


class MarkovTransitions(DirichletProcess):
    r"""The prior of the transition matrix of an infinite hidden Markov model.

    The states are the atoms of a base measure with the weights :math:`\beta`. Row :math:`j` of the
    matrix is

    .. math:: \pi_j \sim \mathrm{Dirichlet}(\alpha \beta + \kappa e_j),

    where :math:`e_j` is 1 at state :math:`j` and 0 elsewhere. The first state of a sequence follows
    :math:`\beta`. The model is that of :cite:t:`beal2001` and :cite:t:`teh2006`, with the
    stickiness of :cite:t:`fox2011`. The weights of its measure are shaped
    ``(*plates, states, states)``. Pass that measure to :class:`HiddenMarkov`.

    :param concentration: :math:`\alpha > 0`. A larger value keeps the rows closer to :math:`\beta`.
    :param base: a measure, such as ``measure("G0", DirichletProcess(gamma, family))``.
    :param stickiness: :math:`\kappa \ge 0`. A larger value makes states last longer. The default
        gives no extra weight to staying in a state.
    """

    event_dims = {"concentration": 0, "discount": 0, "stickiness": 0}
    square = True

    def __init__(self, concentration: Input, base: Measure, stickiness: Input = 0.0) -> None:
        if not isinstance(base, Measure):
            raise ValueError(
                f"MarkovTransitions needs a measure as its base, but got a {type(base).__name__}. "
                'Pass measure("G0", DirichletProcess(gamma, base)), whose atoms are the states.'
            )
        name = "MarkovTransitions: stickiness"
        self.stickiness = inputs.finite(name, stickiness)
        checks.require(name, self.stickiness, lambda x: x >= 0, "zero or more")
        super().__init__(concentration, base)
        shapes = {"concentration": self.concentration.shape, "stickiness": self.stickiness.shape}
        checks.broadcast("MarkovTransitions: parameters", **shapes)

    def child(self) -> Child:
        return Sticky(self.concentration[..., None], self.stickiness[..., None])
