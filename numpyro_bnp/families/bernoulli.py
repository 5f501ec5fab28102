"""The Bernoulli kernel, under a beta prior."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma

from numpyro_bnp.core.coordinates import LogitBeta, Sample
from numpyro_bnp.core.elementwise import Elementwise, dot, total
from numpyro_bnp.core.protocols.family import Atoms
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.families import summaries
from numpyro_bnp.families.predictors import IndependentCoins
from numpyro_bnp.ops.special import betaln
from numpyro_bnp.types import AtomsByRows, Input, Key, PerAtom


def _log_likelihoods(log_one: Array, log_zero: Array, rows: Rows) -> AtomsByRows:
    return dot(log_one, rows.features, rows) + dot(log_zero, 1 - rows.features, rows)


def _clip_probs(probs: Array) -> Array:
    """Keep probabilities off 0 and 1, so that both logarithms are finite."""
    limits = jnp.finfo(probs.dtype)
    return jnp.clip(probs, limits.tiny, 1 - limits.epsneg)


class Bernoulli(Elementwise):
    r"""The Bernoulli kernel for binary data, with its conjugate beta prior.

    .. math:: p \sim \mathrm{Beta}(a, b), \quad y \sim \mathrm{Bernoulli}(p)

    An atom has the field ``probs``, which is :math:`p`. Parameters shaped ``(features,)`` give
    independent features.

    :param concentration1: :math:`a > 0`, the prior count of ones.
    :param concentration0: :math:`b > 0`, the prior count of zeros.
    :param event_dim: how many trailing axes of the parameters are features. The other axes are left
        to plates. By default all the axes are features.
    """

    parameters = ("concentration1", "concentration0")
    concentration1: Array
    concentration0: Array

    def __init__(
        self, concentration1: Input, concentration0: Input, *, event_dim: int | None = None
    ) -> None:
        super().__init__(concentration1, concentration0, event_dim)

    @classmethod
    def from_data(cls, y: Input, *, strength: float = 2.0) -> Self:
        """Make a prior that is centred on each feature's smoothed frequency of ones.

        Call it once, outside the model.

        :param y: zeros and ones, shaped ``(rows,)`` or ``(rows, features)``. NaN is skipped.
        :param strength: how many observations the prior is worth, which is :math:`a + b`. The
            default is as strong as a uniform prior.
        :return: the family, as a base for a process.
        """
        data = summaries.read(cls, y, (1, 2))
        checks.whole("Bernoulli.from_data: y", np.nan_to_num(data), below=2)
        strength = inputs.positive("from_data: strength", strength)
        mean = (np.nansum(data, 0) + 1) / ((~np.isnan(data)).sum(0) + 2)
        return cls(strength * mean, strength * (1 - mean))

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        logits = LogitBeta(law.concentration1, law.concentration0, 0.0).to_event(self.event_dim)
        return {"probs": _clip_probs(jax.nn.sigmoid(sample("raw_probs", logits)))}

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        return dist.Bernoulli(atom["probs"]).to_event(self.event_dim)

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        probs = _clip_probs(atoms["probs"])
        return _log_likelihoods(jnp.log(probs), jnp.log1p(-probs), rows)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        a, b = self.concentration1, self.concentration0
        return _log_likelihoods(digamma(a) - digamma(a + b), digamma(b) - digamma(a + b), rows)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        x = rows.features
        return {"ones": total(weights, x, rows), "zeros": total(weights, 1 - x, rows)}

    def posterior(self, statistics: dict[str, Array]) -> Self:
        return self.replace(
            concentration1=self.concentration1 + statistics["ones"],
            concentration0=self.concentration0 + statistics["zeros"],
        )

    def predict(self, ones: Array, zeros: Array) -> tuple[Array, Array]:
        """The probabilities of a 1 and of a 0 after so many of each."""
        a, b = self.concentration1 + ones, self.concentration0 + zeros
        return a / (a + b), b / (a + b)

    def predict_by_draw(self, key: Key, ones: Array, zeros: Array) -> tuple[Array, Array]:
        """As :meth:`predict`, but under one draw of the probabilities from their posterior."""
        logits = LogitBeta(self.concentration1 + ones, self.concentration0 + zeros, 0.0).sample(key)
        return jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)

    def predictor(self) -> IndependentCoins:
        return IndependentCoins(self.concentration1, self.concentration0)

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        after = self.posterior(statistics)
        parts = betaln(after.concentration1, after.concentration0)
        parts -= betaln(self.concentration1, self.concentration0)
        return parts.reshape(len(parts), -1).sum(-1)
