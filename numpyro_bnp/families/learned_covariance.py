"""The prior that learns a covariance for all the clusters, and how closely each keeps to it."""

from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, random

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.families.learned import SLICE_WIDTH, LearnedNormal, log_logistic
from numpyro_bnp.ops import lapack, linalg
from numpyro_bnp.ops.keys import Keys, sampler_key
from numpyro_bnp.ops.slice import slice_step
from numpyro_bnp.types import Arrays, PyTree, Scalar


def _lower_root(matrix: Array) -> Array:
    """The lower triangle ``B`` with ``B.T @ B = matrix.T @ matrix``."""
    return jnp.flip(linalg.triangularize(matrix[:, ::-1].T))


class Slants(NamedTuple):
    """The entries below the diagonal of the shared factor ``M``, given its diagonal.

    Their likelihood is ``exp(-|root @ M| ** 2 / 2)``, and their prior is normal with the standard
    deviation ``slant``. So they are normal, and can be integrated out. That leaves each diagonal
    entry ``m`` the factor ``exp(-precision * m ** 2 / 2)``.

    The textbook form of that precision subtracts ``1 / slant ** 2``, which for uncorrelated columns
    is far larger than the result. Nothing here subtracts large numbers.
    """

    slant: Scalar
    factor: Array  #: lower triangular, and ``factor.T @ factor`` is the entries' precision
    means: Array  #: of the entries below the diagonal, if the diagonal holds ones
    precision: Array  #: of each diagonal entry

    @classmethod
    def of(cls, root: Array, slant: Scalar) -> Self:
        eye = jnp.eye(len(root))
        factor = _lower_root(jnp.concatenate([root, eye / slant]))
        means = jnp.tril(linalg.inverse_tril(factor) * linalg.diagonal(factor), -1)
        misfit = jnp.square(linalg.matmul(root, eye + means)) + jnp.square(means / slant)
        return cls(slant, factor, means, misfit.sum(0))

    def log_likelihood_ratio(self, other: Self, variance: Array) -> Scalar:
        """The log likelihood of this ``slant``, less that of the other's.

        The entries below the diagonal are integrated out. The squares of those on it are
        ``variance``.
        """
        slants = self.slant * other.slant
        change = (other.slant - self.slant) * (other.slant + self.slant) / slants
        gain = change * (self.means * other.means / slants).sum(0)  # in the precision
        ours, theirs = (jnp.log1p(x.precision * x.slant**2) for x in (self, other))
        return -(variance * gain + np.arange(len(gain)) * (ours - theirs)).sum() / 2


class LearnedCovariance(LearnedNormal):
    """Each covariance is inverse-Wishart about a shared one, with about ``features + 1 + pooling``
    degrees of freedom.

    The shared covariance is given by its Cholesky factor, in units of each feature's spread. The
    diagonal holds the ``width`` of each feature given those before it. The entries below it are
    ``slant * raw_slants``, which are normal with a learned scale. So with few rows for many
    features, the shared covariance is drawn towards a diagonal one.
    """

    directions = ("width", "slant"), ("slant",), ("pooling",), ("mean_precision",)
    coordinate_sites = ("raw_slants",)

    @property
    def _dim(self) -> int:
        return np.shape(self.spread)[-1]

    @property
    def log_laws(self) -> dict[str, dist.Logistic]:
        return self._log_laws(pooling=self._dim + 2.0) | {"slant": log_logistic(0.2, 0.6)}

    def family(self, sample: Sample) -> Family:
        width, pooling, mean_precision, slant = self._parameters(sample)
        df, below = self._df(self._dim + 1, pooling), np.tril_indices(self._dim, -1)
        factor = jnp.diag(jnp.sqrt(self._variance(width, df)))
        if self._dim > 1:
            standard = dist.Normal(np.zeros(len(below[0])), 1.0, validate_args=False)
            position = np.zeros(factor.shape, int)
            position[below] = np.arange(len(below[0]))
            factor += jnp.tril(slant * sample("raw_slants", standard.to_event())[position], -1)
        scale_tril = jnp.sqrt(df) * self.spread[:, None] * factor
        return self._with_mean_precision(mean_precision).replace(df=df, scale_tril=scale_tril)

    def log_volume(self, values: Arrays, statistics: PyTree) -> Scalar:
        """Laplace's approximation for the entries below the diagonal, taken as independent."""
        family = self.at(values).expand((), jax.tree.leaves(statistics)[0].shape[:1])
        df = self._df(self._dim + 1, values["pooling"])
        sizes = lax.stop_gradient(family.posterior(statistics).df - family.df)  # type: ignore[attr-defined]
        information = (sizes * df / (sizes + df)).sum() / self._variance(values["width"], df)
        return -(jnp.arange(self._dim) * jnp.log1p(values["slant"] ** 2 * information)).sum() / 2

    def redraw(
        self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Annotated[Array, "slots"]
    ) -> Arrays:
        """Draw the clusters' covariances, the shared one given those, and then forget them.

        This is this package's own construction, a case of data augmentation (Tanner and Wong 1987)
        with the clusters' covariances as the auxiliary variables.
        """
        family = self.at(values).expand((), occupied.shape)
        atoms = family.atoms(lambda _, law: law.sample(keys()), family.posterior(statistics))
        whiten = linalg.inverse_tril(atoms["scale_tril"] / self.spread[:, None])
        whiten = jnp.where(occupied[:, None, None], whiten, 0.0).reshape(-1, self._dim)
        new = self._redraw_shared(keys, values, _lower_root(whiten), occupied.sum())
        return new | super().redraw(keys, values | new, statistics, occupied)

    def _redraw_shared(self, keys: Keys, values: Arrays, root: Array, count: Scalar) -> Arrays:
        """The shared factor ``M``, given ``count`` precisions that sum to ``root.T @ root``.

        Its likelihood is ``det(M) ** (count * df) * exp(-df * |root @ M| ** 2 / 2)``. The entries
        below the diagonal are then normal, so they are integrated out while the rest moves.
        """
        laws, df = self.log_laws, self._df(self._dim + 1, values["pooling"])
        root, variance = jnp.sqrt(df) * root, self._variance(values["width"], df)
        before = Slants.of(root, values["slant"])

        # Each density is a ratio to that of the present value, which keeps its terms small.
        def of_slant(x: Scalar) -> Scalar:
            ratio = Slants.of(root, jnp.exp(x)).log_likelihood_ratio(before, variance)
            return ratio + laws["slant"].log_prob(x)

        slant = jnp.exp(slice_step(keys(), of_slant, jnp.log(values["slant"]), SLICE_WIDTH))
        below = Slants.of(root, slant)

        def of_widths(x: Array) -> Array:
            growth = self._variance(jnp.exp(x), df) / variance
            ratio = count * df * jnp.log(growth) - below.precision * variance * (growth - 1)
            return ratio / 2 + laws["width"].log_prob(x)

        width = jnp.exp(slice_step(keys(), of_widths, jnp.log(values["width"]), SLICE_WIDTH))
        noise = jnp.tril(random.normal(sampler_key(keys()), root.shape), -1)
        entries = below.means * jnp.sqrt(self._variance(width, df))
        entries += lapack.solve_tril(below.factor, noise)
        slants = entries[np.tril_indices(self._dim, -1)] / slant
        return {"width": width, "slant": slant} | ({"raw_slants": slants} if self._dim > 1 else {})
