"""What the families with an inverse-Wishart covariance have in common."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from numpyro_bnp.core.coordinates import Bartlett, Sample
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.data import checks, inputs, precision
from numpyro_bnp.families import summaries
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.special import log_rising
from numpyro_bnp.types import Input, PerAtom


def weak_covariance(spread: np.ndarray, width: Input) -> tuple[float, np.ndarray]:
    """The ``df`` and scale matrix that give each feature the variance prior of ``Normal``."""
    scale = 2 * (summaries.CONCENTRATION - 1) * (width * spread) ** 2
    return 2 * summaries.CONCENTRATION + len(spread) - 1, np.diag(scale)


class InverseWishartFamily(Family):
    """A family in which ``covariance ~ InverseWishart(df, scale_tril @ scale_tril.T)``."""

    def _set_covariance(self, df: Input, scale_matrix: Input) -> int:
        """Check and keep the covariance's hyperparameters, and return the number of features."""
        name = type(self).__name__
        self.scale_tril = inputs.cholesky(f"{name}: scale_matrix", scale_matrix)
        self.df, dim = inputs.finite(f"{name}: df", df), self.scale_tril.shape[-1]
        rule = f"greater than {dim - 1}, the number of features less one"
        checks.require(f"{name}: df", self.df, lambda x: x > dim - 1, rule)
        if not checks.is_traced(self.scale_tril):
            precision.require_scale(f"{name}: a scale in scale_matrix", self._prior_scales)
        return dim

    @property
    def _prior_scales(self) -> np.ndarray:
        return np.linalg.norm(self.scale_tril, axis=-1)

    def least_spread(self, num_rows: int) -> np.ndarray:
        spread = self._prior_scales / np.sqrt(np.asarray(self.df)[..., None] + num_rows)
        return spread.reshape(-1, spread.shape[-1]).min(0)

    @property
    def _whiten(self) -> Array:
        """The factor W of the mean precision ``W.T @ W``."""
        return linalg.inverse_tril(self.scale_tril) * jnp.sqrt(self.df)[..., None, None]

    @property
    def _half_dfs(self) -> Array:
        return (self.df[..., None] - np.arange(self.scale_tril.shape[-1])) / 2

    @property
    def _log_peak_gap(self) -> Array:
        """The mean of ``log_peak``, less its value at the mean precision."""
        return (digamma(self._half_dfs) - jnp.log(self.df / 2)[..., None]).sum(-1) / 2

    def _draw_scale(self, sample: Sample, law: Self) -> tuple[Array, Array]:
        """Two triangles whose product is the Cholesky factor of a covariance drawn from ``law``.

        The first is the prior's typical factor. The latent site gives the second, so it does not
        depend on the scale of the data.
        """
        typical_tril = self.scale_tril / jnp.sqrt(self.df)[..., None, None]
        factor = linalg.matmul(linalg.inverse_tril(law.scale_tril), typical_tril)
        raw = sample("raw_scale_tril", Bartlett(law.df, factor))
        return typical_tril, linalg.inverse_tril(Bartlett.triangle(raw))

    def _covariance_log_marginal(self, growth: PerAtom, size: PerAtom) -> PerAtom:
        """The covariance's part of the log marginal of ``size`` rows.

        :param growth: how far they raise the log determinant of ``scale_tril``.
        """
        log_det, dim = linalg.log_det(self.scale_tril) + growth, self.scale_tril.shape[-1]
        return (
            log_rising(self._half_dfs, size[:, None] / 2).sum(-1)
            - self.df * growth
            - size * (log_det + dim / 2 * math.log(math.pi))
        )
