"""The conjugate family of a Bernoulli base: atoms are vectors of bits, read with error."""

from typing import Annotated, Self

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid, sigmoid

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.elementwise import dot, total
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.moments import sums_by_label
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.types import Key, PyTree

# Stands for the log of an error rate of zero, so that sums over rows stay finite. Its exponential
# is zero even in float64.
_LOG_OF_ZERO = -1e4


def _log_rates(error_rate: Array) -> tuple[Array, Array]:
    """The log probabilities of reading a bit rightly and wrongly."""
    return jnp.log1p(-error_rate), jnp.maximum(safe_log(error_rate), _LOG_OF_ZERO)


def _scores(rows: Rows) -> tuple[Array, Array]:
    """The log probability of each read if its bit is 1, and if it is 0."""
    (right, wrong), one = _log_rates(rows.covariates), rows.features > 0
    return jnp.where(one, right, wrong), jnp.where(one, wrong, right)


def _read(one: Array, zero: Array, error_rate: Array) -> tuple[Array, Array]:
    """The probabilities of reading a 1 and a 0, from those that the bit is a 1 and a 0."""
    return one + error_rate * (zero - one), zero + error_rate * (one - zero)


class Binary(Family):
    """Independent bits. Each row is a reading of them, and its covariates are the error rates."""

    event_dims = {"logits": 1}
    takes_covariates = True
    sums_features = True

    def __init__(self, logits: Annotated[Array, "*batch bits"]) -> None:
        self.logits = logits

    def atoms(self, sample: Sample, law: Self) -> PyTree:
        return sample("atoms", dist.Bernoulli(logits=law.logits, validate_args=False).to_event(1))

    def kernel(self, atom: PyTree, *covariates: Array) -> dist.Distribution:
        return dist.Bernoulli(jnp.abs(atom - covariates[0])).to_event(1)

    def statistics(self, rows: Rows, weights: Array) -> tuple[Array, ...]:
        return tuple(total(weights, score, rows) for score in _scores(rows))

    def statistics_by_label(self, rows: Rows, labels: Array) -> tuple[Array, ...]:
        scores = jnp.stack(_scores(rows), 1) * rows.present[:, None]
        sums = sums_by_label(scores.reshape(rows.size, -1), labels, self.batch_shape[0])
        return tuple(jnp.split(sums, 2, 1))

    def posterior(self, statistics: tuple[Array, Array]) -> Self:
        return self.replace(logits=self.logits + (statistics[0] - statistics[1]))

    def log_marginal(self, statistics: tuple[Array, Array]) -> Array:
        one, zero = log_sigmoid(self.logits), log_sigmoid(-self.logits)
        return jnp.logaddexp(one + statistics[0], zero + statistics[1]).sum(-1)

    def expected_log_likelihood(self, rows: Rows) -> Array:
        one, zero = _scores(rows)
        return dot(sigmoid(self.logits), one, rows) + dot(sigmoid(-self.logits), zero, rows)

    def predict(self, ones: Array, zeros: Array, error_rate: Array) -> tuple[Array, Array]:
        """The probabilities of next reading a 1 and a 0, after reading ``ones`` and ``zeros``."""
        logits = self._logits_after(ones, zeros, error_rate)
        return _read(sigmoid(logits), sigmoid(-logits), error_rate)

    def predict_by_draw(
        self, key: Key, ones: Array, zeros: Array, error_rate: Array
    ) -> tuple[Array, Array]:
        """As :meth:`predict`, but under one draw of the bits from their posterior."""
        chance = sigmoid(self._logits_after(ones, zeros, error_rate))
        bits = (open_uniform(key, chance.shape) < chance).astype(float)
        return _read(bits, 1 - bits, error_rate)

    def _logits_after(self, ones: Array, zeros: Array, error_rate: Array) -> Array:
        right, wrong = _log_rates(error_rate)
        return self.logits + (ones - zeros) * (right - wrong)
