"""Given the labels, stick ``k`` is a logistic regression of "is k" on the rows of ``k`` or later.

Coefficients are whitened here, so that their prior is standard normal. The last atom has no stick.
It is given a spare one that no row informs, so that any two atoms can trade places.
"""

from typing import Annotated, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops import devices, linalg
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.types import PerAtom, PerRow

# Newton's method ends once no stick gains more than about this many nats, or after this many steps.
# Its result only shapes proposals, so stopping early costs acceptance and not exactness.
_SETTLED, _MOST_STEPS = 0.02, 25

Coefficients = Annotated[Array, "atoms features"]


class Modes(NamedTuple):
    """A normal approximation to each stick's posterior. It depends on the labels alone."""

    mean: Coefficients
    tril: Annotated[Array, "atoms features features"]  #: the Cholesky factor of the precision

    def shifted(self, standard: Coefficients) -> Coefficients:
        return self.mean + linalg.matvec(linalg.inverse_tril(self.tril).mT, standard)

    def standardized(self, coefficients: Coefficients) -> Coefficients:
        return linalg.matvec(self.tril.mT, coefficients - self.mean)


class Regressions(NamedTuple):
    """The rows' features and the sticks' prior: all that stays fixed while the labels move."""

    design: Annotated[Array, "rows features"]  #: the features, times the prior's Cholesky factor
    active: PerRow
    prior_mean: Annotated[Array, "features"]
    scale_tril: Array
    size: int  #: the number of atoms

    @classmethod
    def of(cls, clusters: Clusters) -> Self:
        """The rows of all the terms, end to end."""
        terms, prior = cast(list[MixtureRows], clusters.terms.values()), clusters.process.arrays()
        tril = jnp.asarray(prior["scale_tril"])
        features = jnp.concatenate([term.rows.weight_features for term in terms])
        active = jnp.concatenate([term.labelled for term in terms])
        mean = linalg.matvec(linalg.inverse_tril(tril), prior["loc"])
        return cls(linalg.matmul(features, tril), active, mean, tril, clusters.measure.truncation)

    @staticmethod
    def labels_of(clusters: Clusters, partition: Partition) -> PerRow:
        return jnp.concatenate([partition.labels[site].labels for site in clusters.terms])

    def whiten(self, site: Array, noise: Array) -> Coefficients:
        """The coefficients of a latent site, and the spare stick from standard normal ``noise``."""
        whitened = linalg.matmul(site, linalg.inverse_tril(self.scale_tril).T)
        return jnp.concatenate([whitened, (self.prior_mean + noise)[None]])

    def site(self, coefficients: Coefficients) -> Array:
        return linalg.matmul(coefficients[:-1], self.scale_tril.T)

    def _signs(self, labels: PerRow, counted: PerRow) -> Annotated[Array, "atoms rows"]:
        """1 where a row stops at a stick, -1 where it passes, and 0 where it does not reach it."""
        atoms = np.arange(self.size)[:, None]
        reaches = counted & (labels >= atoms) & (atoms < self.size - 1)
        return jnp.where(reaches, jnp.where(labels == atoms, 1.0, -1.0), 0.0)

    def log_joint(self, labels: PerRow, coefficients: Coefficients) -> PerAtom:
        """For each stick, the log of its prior times the probability of its rows' choices."""

        def add(total: PerAtom, chunk: tuple[Array, PerRow, PerRow], fresh: PerRow) -> PerAtom:
            signs = self._signs(chunk[1], chunk[2] & fresh)
            logits = signs * linalg.matmul(coefficients, chunk[0].T)
            return total + (jnp.abs(signs) * jax.nn.log_sigmoid(logits)).sum(1)

        rows = self.design, labels, self.active
        fit = devices.total(fold_rows(add, jnp.zeros(self.size), rows, self.size))
        return fit - jnp.square(coefficients - self.prior_mean).sum(1) / 2

    def _derivatives(self, labels: PerRow, coefficients: Coefficients) -> tuple[Array, Array]:
        """For each stick, the gradient of :meth:`log_joint` and minus its Hessian."""
        dim = self.design.shape[1]

        def add(total: tuple, chunk: tuple[Array, PerRow, PerRow], fresh: PerRow) -> tuple:
            x, signs = chunk[0], self._signs(chunk[1], chunk[2] & fresh)
            missed = jax.nn.sigmoid(-signs * linalg.matmul(coefficients, x.T))
            variances = jnp.abs(signs) * missed * (1 - missed)
            curvature = linalg.matmul(variances, linalg.outer(x, x).reshape(len(x), -1))
            return total[0] + linalg.matmul(signs * missed, x), total[1] + curvature

        blank = jnp.zeros_like(coefficients), jnp.zeros((self.size, dim * dim))
        rows = self.design, labels, self.active
        slope, curvature = devices.total(fold_rows(add, blank, rows, self.size + dim * dim))
        return slope + self.prior_mean - coefficients, curvature.reshape(-1, dim, dim) + np.eye(dim)

    def approximate(self, labels: PerRow) -> Modes:
        """Laplace's approximation, by Newton's method from zero."""

        def step(carry: tuple[Array, Modes, Array]) -> tuple[Array, Modes, Array]:
            count, (mean, _), _ = carry
            slope, precision = self._derivatives(labels, mean)
            tril = linalg.cholesky(precision)
            inverse = linalg.inverse_tril(tril)
            standard = linalg.matvec(inverse, slope)
            mean += linalg.matvec(inverse.mT, standard)
            return count + 1, Modes(mean, tril), jnp.square(standard).sum(1).max() / 2

        def unsettled(carry: tuple[Array, Modes, Array]) -> Array:
            count, _, gain = carry
            return (count < _MOST_STEPS) & (gain > _SETTLED)

        dim = self.design.shape[1]
        blank = Modes(jnp.zeros((self.size, dim)), jnp.zeros((self.size, dim, dim)))
        return lax.while_loop(unsettled, step, (jnp.int32(0), blank, jnp.full((), jnp.inf)))[1]
