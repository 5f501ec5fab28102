"""The linear-Gaussian kernel of many responses, under a matrix-normal-inverse-Wishart prior."""

from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_bnp.core import migrations
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Atoms
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks
from numpyro_bnp.families import summaries
from numpyro_bnp.families.inverse_wishart import InverseWishartFamily, weak_covariance
from numpyro_bnp.families.learned_covariance import LearnedCovariance
from numpyro_bnp.families.predictors import RegressionStudent
from numpyro_bnp.families.regression import RegressionFamily, design, fit_line, stack
from numpyro_bnp.ops.gaussian import log_peak
from numpyro_bnp.ops.linalg import diagonal, einsum, inverse_tril, matmul
from numpyro_bnp.types import AtomsByRows, Input, PerAtom


def _log_likelihoods(whiten: Array, coefficients: Array, rows: Rows) -> AtomsByRows:
    residuals = rows.features.T - einsum("kdp,np->kdn", coefficients, design(rows))
    return log_peak(whiten)[:, None] - jnp.square(matmul(whiten, residuals)).sum(1) / 2


class MultivariateRegression(RegressionFamily, InverseWishartFamily):
    r"""The kernel of a linear regression with several responses, with its conjugate prior.

    .. math::

        \Sigma \sim \mathrm{InverseWishart}(\nu, \Psi), \quad
        B \sim \mathrm{MatrixNormal}(M, \Sigma, \Lambda^{-1}), \quad
        y \sim \mathrm{Normal}(B x, \Sigma)

    Pass :math:`x` to the likelihood as ``covariates``. An atom has the fields ``coefficients``,
    which is :math:`B`, and ``scale_tril``, which is the lower Cholesky factor of :math:`\Sigma`. A
    row of responses must be missing whole or not at all.

    :param loc: :math:`M`, the centre of the coefficients, shaped ``(responses, covariates)``.
    :param mean_precision: :math:`\Lambda`, as a scalar, a diagonal shaped ``(covariates,)``, or a
        matrix shaped ``(covariates, covariates)``.
    :param df: the degrees of freedom :math:`\nu`, greater than ``responses - 1``.
    :param scale_matrix: :math:`\Psi`, positive definite and shaped ``(responses, responses)``.
    """

    event_dims = {"loc": 2, "precision_tril": 2, "df": 0, "scale_tril": 2}

    def __init__(self, loc: Input, mean_precision: Input, df: Input, scale_matrix: Input) -> None:
        dim = self._set_covariance(df, scale_matrix)
        self._set_coefficients(loc, mean_precision)
        what = "MultivariateRegression: the responses"
        checks.broadcast(what, loc=self.loc.shape[-2:-1], scale_matrix=(dim,))
        self.loc = self.loc + np.zeros((dim, 1))

    @classmethod
    @migrations.width_was(0.4)
    def from_data(
        cls, y: Input, covariates: Input, *, width: float | str = "learn"
    ) -> Self | LearnedCovariance:
        """Make a weak prior that is centred on one regression of all the data.

        Each response alone has the prior of :meth:`LinearRegression.from_data`. Call it once,
        outside the model. By default the data decide how wide the clusters are.

        :param y: the responses, shaped ``(rows, responses)``. Rows with any NaN are left out.
        :param covariates: shaped ``(rows, covariates)`` or ``(rows,)``. No intercept is added.
        :param width: ``"learn"``, or the standard deviation of a cluster's residuals as a multiple
            of that of the single regression's.
        :return: a base for a process: a prior over this family, or with a fixed width the family.
        """
        line = fit_line(cls, summaries.read(cls, y, (2,)), covariates, summaries.learns(width))
        if summaries.learns(width):
            scales = summaries.Scales.of(cls, line.y, line.residuals, correlated=True)
            template = cls(line.coefficients, line.gram, *weak_covariance(scales.spread, 1.0))
            return LearnedCovariance(template, scales)
        precision = summaries.mean_precision(width) * line.gram
        return cls(line.coefficients, precision, *weak_covariance(line.spread, width))

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        typical_tril, multiple = self._draw_scale(sample, law)
        mean = matmul(matmul(self._whiten, law.loc - self.loc), self.precision_tril)
        standard = dist.MatrixNormal(
            mean[..., ::-1], multiple, self._reversed_spread(law), validate_args=False
        )
        raw = sample("raw_coefficients", standard)[..., ::-1]
        step = matmul(matmul(typical_tril, raw), inverse_tril(self.precision_tril))
        return {"coefficients": self.loc + step, "scale_tril": matmul(typical_tril, multiple)}

    def kernel(self, atom: Atoms, *covariates: Array) -> dist.Distribution:
        mean = self._mean(atom["coefficients"], covariates[0])
        return dist.MultivariateNormal(mean, scale_tril=atom["scale_tril"], validate_args=False)

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return _log_likelihoods(inverse_tril(atoms["scale_tril"]), atoms["coefficients"], rows)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        spread = self.loc.shape[-2] / 2 * self._leverage(design(rows))
        return _log_likelihoods(self._whiten, self.loc, rows) + self._log_peak_gap[:, None] - spread

    def posterior(self, statistics: dict[str, Array]) -> Self:
        """Write the prior as extra rows of ``[x, y]``, and read the posterior off a QR factor."""
        size, upper = self.loc.shape[-1], self.precision_tril.mT
        top = jnp.concatenate([upper, matmul(upper, self.loc.mT)], -1)
        bottom = jnp.concatenate([jnp.zeros_like(self.loc), self.scale_tril.mT], -1)
        lower = stack(jnp.concatenate([top, bottom], -2), statistics["factor"]).mT
        return self.replace(
            loc=matmul(lower[:, size:, :size], inverse_tril(lower[:, :size, :size])),
            precision_tril=lower[:, :size, :size],
            df=self.df + statistics["size"],
            scale_tril=lower[:, size:, size:],
        )

    def predictor(self) -> RegressionStudent:
        return RegressionStudent.of(self.loc, self.precision_tril, self.df, self.scale_tril)

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        after = self.posterior(statistics)
        shrinkage = self.loc.shape[-2] * self._shrinkage(after)
        growth = jnp.log(diagonal(after.scale_tril) / diagonal(self.scale_tril))
        return self._covariance_log_marginal(growth.sum(-1), statistics["size"]) + shrinkage

    def check(self, name: str, present: np.ndarray) -> None:
        if (present.any(-1) & ~present.all(-1)).any():
            raise ValueError(
                f"{name} has a partly missing row, which MultivariateRegression cannot integrate "
                "out. Mark the whole row in missing=, or pass kernel=family.kernel."
            )
