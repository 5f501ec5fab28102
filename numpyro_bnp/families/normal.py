"""Normal kernels with independent features, under the normal-inverse-gamma prior."""

from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import digamma

from numpyro_bnp.core import censoring, migrations
from numpyro_bnp.core.coordinates import LogGamma, Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs, precision
from numpyro_bnp.families import summaries
from numpyro_bnp.families.learned import LearnedVariance
from numpyro_bnp.families.predictors import IndependentStudents
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.moments import (
    Moments,
    diagonal_moments,
    moments_by_label,
    paired_diagonal_moments,
)
from numpyro_bnp.ops.special import LOG_2PI, log_rising
from numpyro_bnp.ops.squares import scaled_squares
from numpyro_bnp.types import AtomsByRows, Input, PerAtom, PerRow


class _VarianceLaw(Protocol):
    """A family in which ``variance ~ InverseGamma(concentration, rate)``."""

    concentration: Array
    rate: Array


def draw_scale(
    sample: Sample, prior: _VarianceLaw, law: _VarianceLaw, event_dim: int = 0
) -> tuple[Array, Array]:
    """The prior's typical standard deviation, and a draw from ``law`` as a multiple of it."""
    typical_variance = prior.rate / prior.concentration
    log_precision = LogGamma(
        law.concentration, jnp.log(typical_variance * law.concentration / law.rate)
    )
    raw = sample("raw_scale", log_precision.to_event(event_dim))
    return jnp.sqrt(typical_variance), jnp.exp(-raw / 2)


def variance_log_marginal(prior: _VarianceLaw, posterior: _VarianceLaw, size: Array) -> Array:
    """The part of a normal marginal likelihood that the inverse-gamma variance contributes."""
    return (
        log_rising(prior.concentration, size / 2)
        - prior.concentration * jnp.log(posterior.rate / prior.rate)
        - size / 2 * (jnp.log(posterior.rate) + LOG_2PI)
    )


def log_peak_gap(law: _VarianceLaw, leverage: Array) -> Array:
    """The mean of a normal log density, less its value at the mean location and precision.

    :param leverage: the variance of the location, as a multiple of the kernel's.
    """
    return (digamma(law.concentration) - jnp.log(law.concentration) - leverage) / 2


def _log_likelihoods(loc: Array, inverse_scale: Array, log_peak: Array, rows: Rows) -> AtomsByRows:
    """Sum over the features that are present. ``log_peak`` is the log density at the mean."""
    loc, inverse_scale, log_peak = (p.reshape(len(p), -1) for p in (loc, inverse_scale, log_peak))
    whole = rows.missing is None
    peaks = log_peak.sum(1, keepdims=True) if whole else matmul(log_peak, rows.present.T)
    return peaks - 0.5 * scaled_squares(inverse_scale, loc, rows.features, rows.present)


def _shaped_as_rows(moments: Moments, rows: Rows) -> Moments:
    """Moments of flattened features, with the shape of one row after the atoms' axis."""
    return Moments(*(m.reshape(len(m), *rows.value.shape[1:]) for m in moments))


class Normal(Family):
    r"""The normal kernel for scalars, with its conjugate normal-inverse-gamma prior.

    .. math::

        \sigma^2 \sim \mathrm{InverseGamma}(a, b), \quad
        \mu \sim \mathrm{Normal}(m, \sigma^2 / \kappa), \quad
        y \sim \mathrm{Normal}(\mu, \sigma^2)

    This is the base of :cite:t:`escobar1995`. An atom has the fields ``loc``, which is :math:`\mu`,
    and ``scale``, which is :math:`\sigma`. The parameters are scalars, or arrays along the plates
    of the measure, and may be latent sites. :meth:`from_data` chooses them.

    :param loc: :math:`m`, the centre of the clusters' means.
    :param mean_precision: :math:`\kappa > 0`, how many rows the prior of a mean is worth. A smaller
        value spreads the means more widely.
    :param concentration: :math:`a > 0`, the shape of the prior of the variance.
    :param rate: :math:`b > 0`, the rate of the gamma prior of :math:`1 / \sigma^2`.
    """

    event_dims = dict.fromkeys(("loc", "mean_precision", "concentration", "rate"), 0)
    signed_statistics = ("mean",)
    censors = True
    sums_features = True

    def __init__(
        self, loc: Input, mean_precision: Input, concentration: Input, rate: Input
    ) -> None:
        name = type(self).__name__
        self.loc = inputs.finite(f"{name}: loc", loc)
        self.mean_precision = inputs.positive(f"{name}: mean_precision", mean_precision)
        self.concentration = inputs.positive(f"{name}: concentration", concentration)
        self.rate = inputs.positive(f"{name}: rate", rate)
        precision.require_scale(f"{name}: the square root of rate", self.rate**0.5)
        shapes = {field: getattr(self, field).shape for field in self.event_dims}
        shape = checks.broadcast(f"{name}: parameters", **shapes)
        if self._event_dim and not shape:
            raise ValueError(f"{name}: loc must have one entry for each feature, but is a scalar.")
        for field in self.event_dims:
            setattr(self, field, getattr(self, field) + np.zeros(shape))

    @property
    def _event_dim(self) -> int:
        return self.event_dims["loc"]

    @classmethod
    @migrations.width_was(0.4)
    def from_data(cls, y: Input, *, width: Input = migrations.LEARN) -> Self | LearnedVariance:
        """Make a weak prior on the scale of the data.

        Call it once, outside the model. By default the data decide how wide the clusters are, and
        how alike their spreads are, through the latent sites ``<measure>_width``,
        ``<measure>_pooling`` and ``<measure>_mean_precision``.

        With a fixed width, the prior is centred on the mean of ``y``. A cluster's variance has the
        shape 2 and the mean ``(width * std(y)) ** 2``, and the clusters' means spread twice as
        widely as the data. That is poor with far outliers, many clusters or many columns.

        :param y: the data, shaped ``(rows,)`` for ``Normal`` and ``(rows, features)`` for
            ``DiagonalNormal``. NaN is skipped.
        :param width: ``"learn"``, or a cluster's standard deviation as a multiple of the data's.
            With a few columns a smaller width finds more clusters, but from about a dozen columns
            it can give fewer or arbitrary ones.
        :return: a base for a process: a prior over this family, or with a fixed width the family.

        **Example**

        >>> import numpyro_bnp as bnp
        >>> y = [1.0, 2.0, 4.0, 9.0]
        >>> process = bnp.DirichletProcess(1.0, bnp.families.Normal.from_data(y))
        >>> float(bnp.families.Normal.from_data(y, width=0.2).loc)
        4.0
        """
        data = summaries.read(cls, y, (1 + cls.event_dims["loc"],))
        if summaries.learns(width):
            scales = summaries.Scales.of(cls, data)
            if width is migrations.LEARN and data.ndim == 1:
                scales = scales.allowing_for_bins(data)
            return LearnedVariance(cls(np.nanmedian(data, 0), 1, 1, scales.spread**2), scales)
        mean, spread = summaries.centre_and_spread(cls, data)
        mean_precision = summaries.mean_precision(width)
        rate = (summaries.CONCENTRATION - 1) * (np.asarray(width) * spread) ** 2
        return cls(mean, mean_precision, summaries.CONCENTRATION, rate)

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        typical_scale, multiple = draw_scale(sample, self, law, self._event_dim)
        loc_scale = typical_scale / jnp.sqrt(self.mean_precision)
        spread = multiple * jnp.sqrt(self.mean_precision / law.mean_precision)
        standard = dist.Normal((law.loc - self.loc) / loc_scale, spread, validate_args=False)
        raw = sample("raw_loc", standard.to_event(self._event_dim))
        return {"loc": self.loc + loc_scale * raw, "scale": typical_scale * multiple}

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        return dist.Normal(atom["loc"], atom["scale"]).to_event(self._event_dim)

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        scale = atoms["scale"]
        return _log_likelihoods(atoms["loc"], 1 / scale, -jnp.log(scale) - LOG_2PI / 2, rows)

    @property
    def _mean_kernel(self) -> dist.Normal:
        """The kernel at the mean location and precision, with an axis for rows after the atoms'."""
        scale = jnp.sqrt(self.rate / self.concentration)
        return dist.Normal(self.loc[:, None], scale[:, None], validate_args=False)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        gap = log_peak_gap(self, 1 / self.mean_precision)
        if rows.bounds is not None:
            parts = censoring.log_prob_between(self._mean_kernel, *rows.bounds) + gap[:, None]
            return (parts.reshape(len(parts), rows.size, -1) * rows.present).sum(-1)
        root = jnp.sqrt(self.concentration / self.rate)
        return _log_likelihoods(self.loc, root, gap + jnp.log(root) - LOG_2PI / 2, rows)

    def expected_statistics(self, law: Self, rows: Rows, weights: AtomsByRows) -> Moments:
        if rows.bounds is None:
            return self.statistics(rows, weights)
        found = censoring.normal_moments_between(law._mean_kernel, *rows.bounds)
        mean, variance = (x.reshape(len(x), rows.size, -1) for x in found)
        moments = paired_diagonal_moments(mean, variance, weights[..., None] * rows.present)
        return _shaped_as_rows(moments, rows)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> Moments:
        # The prior adds this to the scatter, so rounding errors far below it do no harm.
        negligible = lax.stop_gradient(2 * self.rate).reshape(-1, rows.features.shape[1])
        moments = diagonal_moments(rows.features, weights, rows.present, negligible)
        return _shaped_as_rows(moments, rows)

    def statistics_by_label(self, rows: Rows, labels: PerRow) -> Moments:
        moments = moments_by_label(rows.features, rows.present, labels, *self.batch_shape)
        return _shaped_as_rows(moments, rows)

    def least_spread(self, num_rows: int) -> np.ndarray:
        variance = np.asarray(self.rate) / (np.asarray(self.concentration) + num_rows / 2)
        return np.sqrt(variance.min(tuple(range(variance.ndim - self._event_dim))))

    def merge(self, a: Moments, b: Moments) -> Moments:
        return a.merge(b)

    def rescale(self, statistics: Moments, factor: Any) -> Moments:
        return statistics.rescale(factor)

    def posterior(self, statistics: Moments) -> Self:
        prior = Moments(self.mean_precision, self.loc, 2 * self.rate)
        size, mean, scatter = prior.merge(statistics)
        concentration = self.concentration + statistics.size / 2
        return self.replace(
            loc=mean, mean_precision=size, concentration=concentration, rate=scatter / 2
        )

    def predictor(self) -> IndependentStudents:
        return IndependentStudents(self.loc, self.mean_precision, self.concentration, 2 * self.rate)

    def log_marginal_by_feature(self, statistics: Moments) -> Array:
        parts = variance_log_marginal(self, self.posterior(statistics), statistics.size)
        return parts - jnp.log1p(statistics.size / self.mean_precision) / 2

    def log_marginal(self, statistics: Moments) -> PerAtom:
        parts = self.log_marginal_by_feature(statistics)
        return parts.reshape(len(parts), -1).sum(-1)


class DiagonalNormal(Normal):
    r"""The normal kernel for vectors whose features are independent within a cluster.

    Each feature :math:`j` has the conjugate prior of :class:`Normal`:

    .. math::

        \sigma_j^2 \sim \mathrm{InverseGamma}(a_j, b_j), \quad
        \mu_j \sim \mathrm{Normal}(m_j, \sigma_j^2 / \kappa_j), \quad
        y_j \sim \mathrm{Normal}(\mu_j, \sigma_j^2).

    The parameters must broadcast together to ``(features,)``. An atom has the fields ``loc`` and
    ``scale``, each shaped ``(features,)``.

    :param loc: :math:`m`, the centre of the clusters' means.
    :param mean_precision: :math:`\kappa > 0`, how many rows the prior of a mean is worth.
    :param concentration: :math:`a > 0`, the shape of the prior of a variance.
    :param rate: :math:`b > 0`, the rate of the gamma prior of :math:`1 / \sigma^2`.
    """

    event_dims = dict.fromkeys(Normal.event_dims, 1)
