"""The linear-Gaussian kernel, under the normal-inverse-gamma prior."""

from typing import Self

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_bnp.core import censoring, migrations
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import inputs
from numpyro_bnp.families import summaries
from numpyro_bnp.families.learned import LearnedNormal, LearnedVariance
from numpyro_bnp.families.multivariate_regression import MultivariateRegression
from numpyro_bnp.families.normal import draw_scale, log_peak_gap, variance_log_marginal
from numpyro_bnp.families.predictors import RegressionStudent
from numpyro_bnp.families.regression import RegressionFamily, design, fit_line, stack
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.special import safe_sqrt
from numpyro_bnp.types import AtomsByRows, Input, PerAtom


class LinearRegression(RegressionFamily):
    r"""The kernel of a linear regression, with its conjugate normal-inverse-gamma prior.

    .. math::

        \sigma^2 \sim \mathrm{InverseGamma}(a, b), \quad
        \beta \sim \mathrm{Normal}(m, \sigma^2 \Lambda^{-1}), \quad
        y \sim \mathrm{Normal}(x^\top \beta, \sigma^2)

    Pass :math:`x` to the likelihood as ``covariates``, with a column of ones for an intercept. A
    Dirichlet process mixture of these is a linear dependent Dirichlet process
    :cite:p:`deiorio2009`. An atom has the fields ``coefficients``, which is :math:`\beta`, and
    ``scale``, which is :math:`\sigma`.

    :param loc: :math:`m`, the centre of the coefficients, shaped ``(covariates,)``.
    :param mean_precision: :math:`\Lambda`, as a scalar, a diagonal shaped ``(covariates,)``, or a
        matrix shaped ``(covariates, covariates)``.
    :param concentration: :math:`a > 0`, the shape of the prior of the variance.
    :param rate: :math:`b > 0`, the rate of the gamma prior of :math:`1 / \sigma^2`.
    """

    event_dims = {"loc": 1, "precision_tril": 2, "concentration": 0, "rate": 0}
    censors = True

    def __init__(
        self, loc: Input, mean_precision: Input, concentration: Input, rate: Input
    ) -> None:
        self._set_coefficients(loc, mean_precision)
        self.concentration = inputs.positive("LinearRegression: concentration", concentration)
        self.rate = inputs.positive("LinearRegression: rate", rate)

    @classmethod
    @migrations.width_was(0.4)
    def from_data(
        cls, y: Input, covariates: Input, *, width: float | str = "learn"
    ) -> Family | LearnedNormal:
        r"""Make a weak prior that is centred on one regression of all the data.

        It is a g-prior: the precision of the coefficients is proportional to :math:`X^\top X`. Call
        it once, outside the model. By default the data decide how wide the clusters are, and the
        centre is a fit of least absolute deviations, which resists outliers. With a fixed width the
        centre is the least-squares fit.

        :param y: the responses, shaped ``(rows,)``. Responses shaped ``(rows, responses)`` give a
            :class:`MultivariateRegression`. Rows with any NaN are left out.
        :param covariates: :math:`X`, shaped ``(rows, covariates)`` or ``(rows,)``. No intercept is
            added.
        :param width: ``"learn"``, or the standard deviation of a cluster's residuals as a multiple
            of that of the single regression's.
        :return: a base for a process: a prior over a family, or with a fixed width the family.

        **Example**

        >>> import numpy as np
        >>> import numpyro_bnp as bnp
        >>> x, y = np.c_[np.ones(4), np.arange(4.0)], [1.5, 2.5, 4.5, 7.5]
        >>> base = bnp.families.LinearRegression.from_data(y, x)
        >>> fixed = bnp.families.LinearRegression.from_data(y, x, width=0.2)
        >>> [round(float(b), 3) for b in fixed.loc]  # the intercept and slope of least squares
        [1.0, 2.0]
        """
        y = summaries.read(cls, y, (1, 2))
        if y.ndim == 2:
            return MultivariateRegression.from_data(y, covariates, width=width)
        line = fit_line(cls, y, covariates, robust=summaries.learns(width))
        if summaries.learns(width):
            scales = summaries.Scales.of(cls, line.y, line.residuals)
            return LearnedVariance(cls(line.coefficients, line.gram, 1, scales.spread**2), scales)
        precision = summaries.mean_precision(width) * line.gram
        rate = (summaries.CONCENTRATION - 1) * (float(width) * line.spread) ** 2
        return cls(line.coefficients, precision, summaries.CONCENTRATION, rate)

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        typical_scale, multiple = draw_scale(sample, self, law)
        upper = self.precision_tril.mT
        spread = multiple[..., None, None] * self._reversed_spread(law)
        mean = linalg.matvec(upper, law.loc - self.loc) / typical_scale[..., None]
        standard = dist.MultivariateNormal(mean[..., ::-1], scale_tril=spread, validate_args=False)
        raw = sample("raw_coefficients", standard)[..., ::-1]
        step = linalg.matvec(linalg.inverse_tril(self.precision_tril).mT, raw)
        return {
            "coefficients": self.loc + typical_scale[..., None] * step,
            "scale": typical_scale * multiple,
        }

    def kernel(self, atom: Atoms, *covariates: Array) -> dist.Distribution:
        return dist.Normal(self._mean(atom["coefficients"], covariates[0]), atom["scale"])

    def _mean_kernel(self, rows: Rows) -> dist.Normal:
        """The kernel at the mean coefficients and precision, shaped (atoms, rows)."""
        scale = jnp.sqrt(self.rate / self.concentration)[:, None]
        return dist.Normal(linalg.matmul(self.loc, design(rows).T), scale, validate_args=False)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        kernel, gap = self._mean_kernel(rows), log_peak_gap(self, self._leverage(design(rows)).T).T
        if rows.bounds is None:
            return kernel.log_prob(rows.value) + gap
        return censoring.log_prob_between(kernel, *rows.bounds) + gap

    def expected_statistics(self, law: Self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        """A censored response counts at its mean. One further row carries all their variances."""
        if rows.bounds is None:
            return self.statistics(rows, weights)
        mean, variance = censoring.normal_moments_between(law._mean_kernel(rows), *rows.bounds)
        x = jnp.broadcast_to(design(rows).T, (len(mean), self.loc.shape[-1], rows.size))
        columns = safe_sqrt(weights)[:, None] * jnp.concatenate([x, mean[:, None]], 1)
        further = jnp.zeros_like(columns[..., :1])
        further = further.at[:, -1, 0].set(safe_sqrt((weights * variance).sum(1)))
        factor = linalg.triangularize(jnp.concatenate([columns, further], -1))
        return {"size": weights.sum(1), "factor": factor}

    def posterior(self, statistics: dict[str, Array]) -> Self:
        """Write the prior as extra rows of ``[x, y]``, and read the posterior off a QR factor."""
        upper = self.precision_tril.mT
        prior = jnp.concatenate([upper, linalg.matvec(upper, self.loc)[..., None]], -1)
        factor = stack(prior, statistics["factor"])
        tril = factor[:, :-1, :-1].mT
        return self.replace(
            loc=linalg.matvec(linalg.inverse_tril(tril).mT, factor[:, :-1, -1]),
            precision_tril=tril,
            concentration=self.concentration + statistics["size"] / 2,
            rate=self.rate + factor[:, -1, -1] ** 2 / 2,
        )

    def predictor(self) -> RegressionStudent:
        df, root = 2 * self.concentration, jnp.sqrt(2 * self.rate).reshape(1, 1)
        return RegressionStudent.of(self.loc[None], self.precision_tril, df, root)

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        after = self.posterior(statistics)
        return variance_log_marginal(self, after, statistics["size"]) + self._shrinkage(after)
