"""The multivariate normal kernel, under the normal-inverse-Wishart prior."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_bnp.core import migrations
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.kernels import normal_log_likelihoods
from numpyro_bnp.core.protocols.family import Atoms
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.families import summaries
from numpyro_bnp.families.inverse_wishart import InverseWishartFamily, weak_covariance
from numpyro_bnp.families.learned_covariance import LearnedCovariance
from numpyro_bnp.families.predictors import RegressionStudent
from numpyro_bnp.ops import gaussian, linalg
from numpyro_bnp.ops.gaps import Gaps, fold_by_gaps
from numpyro_bnp.ops.moments import (
    Moments,
    full_moments,
    full_moments_by_label,
    moments_width,
    paired_moments,
    sums_by_label,
)
from numpyro_bnp.ops.special import safe_sqrt
from numpyro_bnp.ops.squares import squares_width
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import AtomsByRows, Input, PerAtom, PerRow


class MultivariateNormal(InverseWishartFamily):
    r"""The multivariate normal kernel, with its conjugate normal-inverse-Wishart prior.

    .. math::

        \Sigma \sim \mathrm{InverseWishart}(\nu, \Psi), \quad
        \mu \sim \mathrm{Normal}(m, \Sigma / \kappa), \quad
        y \sim \mathrm{Normal}(\mu, \Sigma)

    An atom has the fields ``loc``, which is :math:`\mu`, and ``scale_tril``, which is the lower
    Cholesky factor of :math:`\Sigma`. :meth:`from_data` chooses the parameters.

    :param loc: :math:`m`, the centre of the clusters' means, a scalar or shaped ``(features,)``.
    :param mean_precision: the scalar :math:`\kappa > 0`, how many rows the prior of a mean is
        worth.
    :param df: the degrees of freedom :math:`\nu`, greater than ``features - 1``.
    :param scale_matrix: :math:`\Psi`, positive definite and shaped ``(features, features)``.
    """

    event_dims = {"loc": 1, "mean_precision": 0, "df": 0, "scale_tril": 2}
    imputes = True
    signed_statistics = ("mean", "scatter")

    def __init__(self, loc: Input, mean_precision: Input, df: Input, scale_matrix: Input) -> None:
        dim = self._set_covariance(df, scale_matrix)
        loc = inputs.finite("MultivariateNormal: loc", loc)
        checks.broadcast("MultivariateNormal: parameters", loc=loc.shape[-1:], scale_matrix=(dim,))
        self.loc = loc + np.zeros(dim)
        self.mean_precision = inputs.positive("MultivariateNormal: mean_precision", mean_precision)

    @classmethod
    @migrations.width_was(0.4)
    def from_data(cls, y: Input, *, width: float | str = "learn") -> Self | LearnedCovariance:
        """Make a weak prior on the scale of the data.

        Call it once, outside the model. By default the data decide on a covariance for all the
        clusters, and on how closely each keeps to it.

        With a fixed width, each feature alone has the prior of :meth:`Normal.from_data`. That is
        poor with far outliers, many clusters or many columns.

        :param y: the data, shaped ``(rows, features)``. NaN is skipped.
        :param width: ``"learn"``, or a cluster's standard deviation as a multiple of the data's.
            With a few columns a smaller width finds more clusters, but from about a dozen columns
            it can give fewer or arbitrary ones.
        :return: a base for a process: a prior over this family, or with a fixed width the family.

        **Example**

        >>> import numpyro_bnp as bnp
        >>> y = [[1.0, 0.0], [2.0, 3.0], [4.0, 1.0], [9.0, 4.0]]
        >>> base = bnp.families.MultivariateNormal.from_data(y)
        >>> process = bnp.DirichletProcess(1.0, base)
        >>> bnp.families.MultivariateNormal.from_data(y, width=0.2).loc.tolist()
        [4.0, 2.0]
        """
        data = summaries.read(cls, y, (2,))
        if summaries.learns(width):
            scales = summaries.Scales.of(cls, data, correlated=True)
            template = cls(np.nanmedian(data, 0), 1.0, *weak_covariance(scales.spread, 1.0))
            shear = summaries.shear(data, scales.spread) if cls is MultivariateNormal else None
            return LearnedCovariance(
                template if shear is None else ShearedNormal(template, shear), scales
            )
        mean, spread = summaries.centre_and_spread(cls, data)
        return cls(mean, summaries.mean_precision(width), *weak_covariance(spread, width))

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        typical_tril, multiple = self._draw_scale(sample, law)
        root = jnp.sqrt(self.mean_precision)[..., None]
        spread = jnp.sqrt(self.mean_precision / law.mean_precision)[..., None, None] * multiple
        mean = root * linalg.matvec(self._whiten, law.loc - self.loc)
        standard = dist.MultivariateNormal(mean, scale_tril=spread, validate_args=False)
        loc = self.loc + linalg.matvec(typical_tril, sample("raw_loc", standard)) / root
        return {"loc": loc, "scale_tril": linalg.matmul(typical_tril, multiple)}

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        # The factor is valid as built, and NumPyro's check of it compiles dozens of programs.
        return dist.MultivariateNormal(
            atom["loc"], scale_tril=atom["scale_tril"], validate_args=False
        )

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return normal_log_likelihoods(linalg.inverse_tril(atoms["scale_tril"]), atoms["loc"], rows)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        gap = self._log_peak_gap - self.loc.shape[-1] / (2 * self.mean_precision)
        return normal_log_likelihoods(self._whiten, self.loc, rows) + gap[:, None]

    def _sheared(self, x: Annotated[Array, "any features ..."]) -> Array:
        """``x`` in the coordinates of the statistics."""
        return x

    def statistics(self, rows: Rows, weights: AtomsByRows) -> Moments:
        # The prior adds about this to the scatter, so rounding errors far below it do no harm.
        negligible = lax.stop_gradient(jnp.square(linalg.diagonal(self.scale_tril)))
        x = self._sheared(rows.features)
        return full_moments(x, weights, negligible, all_real=rows.active is None)

    def statistics_by_label(self, rows: Rows, labels: PerRow) -> Moments:
        if policy.current().sums_by_scatter:  # a scatter of so many products would be slow
            return super().statistics_by_label(rows, labels)
        return full_moments_by_label(self._sheared(rows.features), labels, *self.batch_shape)

    def scratch(self, size: int, rows: Rows, expecting: bool) -> int:
        dim = rows.depth
        if rows.missing is not None:
            return gaussian.conditioning_width(size, dim, rows.gaps, expecting)
        return max(2 * size, squares_width(size, dim), moments_width(size, dim))

    def expected_statistics(self, law: Self, rows: Rows, weights: AtomsByRows) -> Moments:
        if rows.missing is None:
            return self.statistics(rows, weights)
        whiten, gaps = law._whiten, rows.surveyed_gaps

        def completed(x: Array, gaps: Gaps, shares: AtomsByRows) -> Moments:
            found = gaussian.condition(whiten, law.loc, x, gaps)
            moments, factor = paired_moments(self._sheared(found.mean), shares), found.factor
            if found.pattern is not None:
                shares = sums_by_label(shares.T, found.pattern, factor.shape[-1]).T
            spread = linalg.einsum("kn,kimn,kjmn->kij", shares, *[self._sheared(factor)] * 2)
            return moments._replace(scatter=moments.scatter + spread)

        if not policy.current().loops_over_blocks:
            return completed(rows.features, gaps, weights)

        def add(total: Moments, x: Array, gaps: Gaps, numbers: Array) -> Moments:
            shares = weights.at[:, numbers].get(mode="fill", fill_value=0)
            return total.merge(completed(x, gaps, shares))

        filled = rows._replace(
            value=jnp.where(rows.missing, 0.0, rows.features), active=~gaps.incomplete
        ).whole
        return fold_by_gaps(
            add, self.statistics(filled, weights * ~gaps.incomplete), rows.features, gaps
        )

    def impute(self, noise: Array, atoms: Atoms, rows: Rows) -> Annotated[Array, "rows features"]:
        def one(noise: Array, atom: Atoms, row: Rows) -> Array:
            normal = atom["loc"], atom["scale_tril"]
            return gaussian.draw_missing(noise, *normal, row.features[0], row.surveyed_gaps)

        return jax.vmap(one)(noise, atoms, jax.tree.map(lambda x: x[:, None], rows))

    def merge(self, a: Moments, b: Moments) -> Moments:
        return a.merge(b)

    def rescale(self, statistics: Moments, factor: Any) -> Moments:
        return statistics.rescale(factor)

    def _pull(self, statistics: Moments) -> Annotated[Array, "atoms features"]:
        """The scale matrix gains the scatter and the outer product of this. They are kept apart,
        since for a cluster far from the prior mean their sum would round away the scatter."""
        size, prior = statistics.size, self.mean_precision[:, None]
        return (statistics.mean - self.loc) * jnp.sqrt(prior / (prior + size)) * safe_sqrt(size)

    def posterior(self, statistics: Moments) -> Self:
        size, mean, scatter = statistics
        precision = self.mean_precision[:, None] + size
        gap, shrink = mean - self.loc, self.mean_precision[:, None] / precision
        within = linalg.matmul(self.scale_tril, self.scale_tril.mT) + scatter
        return self.replace(
            loc=jnp.where(shrink < 0.5, mean - shrink * gap, self.loc + size / precision * gap),
            mean_precision=precision[:, 0],
            df=self.df + size[:, 0],
            scale_tril=linalg.cholesky_update(linalg.cholesky(within), self._pull(statistics)),
        )

    def predictor(self) -> RegressionStudent:
        root = jnp.sqrt(self.mean_precision).reshape(1, 1)
        return RegressionStudent.of(self.loc[:, None], root, self.df, self.scale_tril)

    def log_marginal(self, statistics: Moments) -> PerAtom:
        size, pull = statistics.size[:, 0], self._pull(statistics)
        growth = linalg.log_growth(self.scale_tril, statistics.scatter, pull)
        shrinkage = self.loc.shape[-1] / 2 * jnp.log1p(size / self.mean_precision)
        return self._covariance_log_marginal(growth, size) - shrinkage


def _times(matrix: Array, law: MultivariateNormal) -> MultivariateNormal:
    """The law of the atoms of ``matrix @ row``, for a lower triangular matrix."""
    return law.replace(
        loc=linalg.matvec(matrix, law.loc), scale_tril=linalg.matmul(matrix, law.scale_tril)
    )


class ShearedNormal(MultivariateNormal):
    """The same family, with the statistics of ``shear @ row`` in place of the row's.

    If a column is nearly a linear function of others, such as a rounded total, then float32 loses
    its residual in the sums of squares. The shear turns that column into its residual first.

    :param shear: lower triangular, with ones on its diagonal.
    """

    event_dims = MultivariateNormal.event_dims | {"shear": 2, "inverse_shear": 2}

    def __init__(self, family: MultivariateNormal, shear: Any) -> None:
        vars(self).update(vars(family))
        self.shear = shear
        self.inverse_shear: Any = np.tril(np.linalg.inv(shear))

    @property
    def unsheared(self) -> MultivariateNormal:
        kept = {name: x for name, x in vars(self).items() if not name.endswith("shear")}
        return object.__new__(MultivariateNormal).replace(**kept)

    def _sheared(self, x: Annotated[Array, "any features ..."]) -> Array:
        shared = jnp.reshape(self.shear, (-1, *self.shear.shape[-2:]))[0]  # by all the atoms
        return linalg.einsum("ij,kj...->ki...", shared, x)

    def posterior(self, statistics: Moments) -> Self:
        after = _times(self.shear, self.unsheared).posterior(statistics)
        return self.replace(**_times(self.inverse_shear, after).arrays())

    def log_marginal(self, statistics: Moments) -> PerAtom:
        """A shear keeps volumes, so the sheared rows have the same density."""
        return _times(self.shear, self.unsheared).log_marginal(statistics)

    # A subclass that changes the posterior loses its predictor, unless it names it.
    predictor = MultivariateNormal.predictor
