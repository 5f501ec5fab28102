"""The Poisson kernel, under a gamma prior."""

from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma

from numpyro_bnp.core import migrations
from numpyro_bnp.core.coordinates import LogGamma, Sample
from numpyro_bnp.core.elementwise import Elementwise, dot, total
from numpyro_bnp.core.protocols.family import Atoms
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.families import summaries
from numpyro_bnp.families.learned import LearnedRates
from numpyro_bnp.families.predictors import NegativeBinomials, log_prob_total
from numpyro_bnp.ops.special import floored, gammaln, log_gamma_peak
from numpyro_bnp.types import AtomsByRows, Input, PerAtom


def _log_prob(count: Array, rate: Array) -> Array:
    """The Poisson log mass, as its value at ``rate = count`` less half the deviance.

    The usual formula subtracts huge numbers, and loses its digits when counts are in the millions.
    """
    safe = jnp.maximum(count, 1.0)
    excess = (rate - safe) / safe
    near = excess > -0.5  # further down, ``1 + excess`` would lose the digits of a small rate
    log_ratio = jnp.where(
        near, jnp.log1p(jnp.where(near, excess, 0.0)), jnp.log(rate) - jnp.log(safe)
    )
    peak = log_gamma_peak(safe) - jnp.log(safe)
    return jnp.where(count > 0, safe * (log_ratio - excess) + peak, -rate)


def _log_likelihoods(rate: Array, rows: Rows) -> AtomsByRows:
    return (_log_prob(rows.features, rate.reshape(len(rate), 1, -1)) * rows.present).sum(-1)


class Poisson(Elementwise):
    r"""The Poisson kernel for counts, with its conjugate gamma prior.

    .. math:: \lambda \sim \mathrm{Gamma}(a, b), \quad y \sim \mathrm{Poisson}(\lambda)

    An atom has the field ``rate``, which is :math:`\lambda`. Parameters shaped ``(features,)`` give
    independent features.

    :param concentration: the shape :math:`a > 0` of the gamma prior.
    :param rate: the rate :math:`b > 0` of the gamma prior.
    :param event_dim: how many trailing axes of the parameters are features. The other axes are left
        to plates. By default all the axes are features.
    """

    parameters = ("concentration", "rate")
    concentration: Array
    rate: Array

    def __init__(self, concentration: Input, rate: Input, *, event_dim: int | None = None) -> None:
        super().__init__(concentration, rate, event_dim)

    @classmethod
    @migrations.width_was(1.0)
    def from_data(cls, y: Input, *, width: float | str = "learn") -> Self | LearnedRates:
        """Make a prior whose rates lie around the mean of the data.

        Call it once, outside the model. By default the data decide how far apart the rates lie.

        :param y: the counts, shaped ``(rows,)`` or ``(rows, features)``. NaN is skipped.
        :param width: ``"learn"``, or the standard deviation of the clusters' rates as a multiple of
            their mean. A width of 1 is an exponential prior.
        :return: a base for a process: a prior over this family, or with a fixed width the family.
        """
        data = summaries.read(cls, y, (1, 2))
        checks.whole("Poisson.from_data: y", np.nan_to_num(data))
        mean = np.maximum(np.nanmean(data, 0), 1 / len(data))
        if summaries.learns(width):
            return LearnedRates(cls(1.0, 1 / mean))
        concentration = inputs.positive("from_data: width", width) ** -2
        return cls(concentration, concentration / mean)

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        prior_mean = self.concentration / self.rate
        log_ratio = LogGamma(law.concentration, jnp.log(law.concentration / law.rate / prior_mean))
        raw = sample("raw_rate", log_ratio.to_event(self.event_dim))
        return {"rate": floored(prior_mean * jnp.exp(raw))}

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        return dist.Poisson(atom["rate"]).to_event(self.event_dim)

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return _log_likelihoods(atoms["rate"], rows)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        # This is E[log rate] - log E[rate], which corrects the log likelihood at the mean rate.
        log_mean_gap = digamma(self.concentration) - jnp.log(self.concentration)
        at_mean_rate = _log_likelihoods(self.concentration / self.rate, rows)
        return at_mean_rate + dot(log_mean_gap, rows.features, rows)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        x = rows.features
        columns = {"size": jnp.ones_like(x), "total": x, "log_factorials": gammaln(x + 1)}
        return {name: total(weights, column, rows) for name, column in columns.items()}

    def posterior(self, statistics: dict[str, Array]) -> Self:
        return self.replace(
            concentration=self.concentration + statistics["total"],
            rate=self.rate + statistics["size"],
        )

    def predictor(self) -> NegativeBinomials:
        return NegativeBinomials(self.concentration, self.rate)

    def log_marginal_by_feature(self, statistics: dict[str, Array]) -> Array:
        parts = log_prob_total(
            self.concentration, self.rate, statistics["total"], statistics["size"]
        )
        return parts - statistics["log_factorials"]

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        parts = self.log_marginal_by_feature(statistics)
        return parts.reshape(len(parts), -1).sum(-1)
