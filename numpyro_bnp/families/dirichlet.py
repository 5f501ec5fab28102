"""Categorical and multinomial kernels, under a Dirichlet prior."""

from abc import abstractmethod
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import digamma, gammaln

from numpyro_bnp.core.coordinates import LogitBeta, Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.families import summaries
from numpyro_bnp.families.predictors import CategoryPredictor
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored, log_rising
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import AtomsByRows, Input, Key, PerAtom

# With this many categories a CPU scores one atom at a time, so that the work stays in its cache.
# It bears only on speed.
_MANY_CATEGORIES = 2**10


def _total_log_rising(c: Array, counts: Array) -> Array:
    """``log_rising`` summed over the categories."""
    large = jnp.ndim(counts) > 1 and c.shape[-1] >= _MANY_CATEGORIES
    if large and policy.current().loops_over_blocks:
        return lax.map(lambda pair: _total_log_rising(*pair), jnp.broadcast_arrays(c, counts))
    return log_rising(c, counts).sum(-1)


class _Dirichlet(Family):
    event_dims = {"concentration": 1}
    signed_statistics = ()
    sums_features = True

    def __init__(self, concentration: Input) -> None:
        name = f"{type(self).__name__}: concentration"
        self.concentration = inputs.positive(name, concentration)
        if self.concentration.ndim == 0 or self.concentration.shape[-1] < 2:
            raise ValueError(
                f"{name} must have one entry for each of two or more categories, but has shape "
                f"{self.concentration.shape}. For a symmetric prior, pass np.full(size, value)."
            )

    @staticmethod
    def smoothed_concentration(totals: np.ndarray, strength: float) -> np.ndarray:
        strength = inputs.positive("from_data: strength", strength)
        return strength * len(totals) * (totals + 1) / (totals + 1).sum()

    @abstractmethod
    def _log_likelihoods(self, log_probs: Array, rows: Rows) -> AtomsByRows:
        """Score the rows under log probabilities shaped (atoms, categories)."""

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        c = law.concentration
        # The latent site holds the logits of a Dirichlet's stick-breaking fractions. They are
        # shifted so that a value of all zeros stands for equal probabilities.
        shift = np.log(np.arange(c.shape[-1] - 1, 0, -1))
        fractions = LogitBeta(c[..., :-1], sticks.tail_sums(c)[..., 1:], shift)
        logits = sample("raw_probs", fractions.to_event(1)) - shift
        return {"probs": floored(jnp.exp(sticks.log_weights(logits)))}

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return self._log_likelihoods(jnp.log(floored(atoms["probs"])), rows)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        c = self.concentration
        return self._log_likelihoods(digamma(c) - digamma(c.sum(-1, keepdims=True)), rows)

    def posterior(self, statistics: dict[str, Array]) -> Self:
        return self.replace(concentration=self.concentration + statistics["counts"])

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        c, counts = self.concentration, statistics["counts"]
        return _total_log_rising(c, counts) - log_rising(c.sum(-1), counts.sum(-1))


class Categorical(_Dirichlet):
    r"""The categorical kernel for symbols numbered from 0, with its conjugate Dirichlet prior.

    .. math:: p \sim \mathrm{Dirichlet}(\alpha), \quad y \sim \mathrm{Categorical}(p)

    An atom has the field ``probs``, which is :math:`p`. It is also the base of a topic model, whose
    categories are the words.

    :param concentration: :math:`\alpha > 0`, shaped ``(categories,)`` with two or more entries. For
        a symmetric prior, pass ``np.full(size, value)``.
    """

    @classmethod
    def from_data(
        cls, y: Input, *, strength: float = 1.0, num_categories: int | None = None
    ) -> Self:
        """Make a prior that is centred on the smoothed frequencies of the categories.

        Call it once, outside the model.

        :param y: the categories, numbered from 0 and shaped ``(rows,)``. NaN is skipped.
        :param strength: how many observations the prior is worth for each category, on average. The
            default is as strong as a uniform prior.
        :param num_categories: the number of categories. The default is one more than the largest in
            ``y``, and at least 2.
        :return: the family, as a base for a process.
        """
        data = summaries.read(cls, y, (1,))
        data = data[~np.isnan(data)]
        checks.whole("Categorical.from_data: y", data, below=num_categories or np.inf)
        totals = np.bincount(data.astype(int), minlength=num_categories or 2)
        return cls(cls.smoothed_concentration(totals, strength))

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        return dist.Categorical(atom["probs"])

    def predictor(self) -> CategoryPredictor:
        return CategoryPredictor(self.concentration, self.concentration.sum())

    def _log_likelihoods(self, log_probs: Array, rows: Rows) -> AtomsByRows:
        return log_probs[:, rows.value.astype(int)]

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        counts = jnp.zeros((self.concentration.shape[-1], len(weights)))
        return {"counts": counts.at[rows.value.astype(int)].add(weights.T).T}


class _AnyTotal(dist.Distribution):
    """A multinomial that scores each row given the row's own total."""

    arg_constraints = {"probs": dist.constraints.simplex}
    support = dist.constraints.independent(dist.constraints.nonnegative_integer, 1)
    pytree_aux_fields = ("total_count",)

    def __init__(self, probs: Array, total_count: int | None) -> None:
        self.probs, self.total_count = probs, total_count
        super().__init__(probs.shape[:-1], probs.shape[-1:], validate_args=False)

    def _sized(self) -> dist.Distribution:
        if self.total_count is None:
            raise ValueError("Multinomial: give total_count= to simulate rows or take moments.")
        return dist.Multinomial(self.total_count, self.probs, validate_args=False)

    def sample(self, key: Key, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._sized().sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        return (value * jnp.log(floored(self.probs))).sum(-1) + _log_coefficient(value)

    @property
    def mean(self) -> Array:
        return self._sized().mean

    @property
    def variance(self) -> Array:
        return self._sized().variance


def _log_coefficient(counts: Array) -> Array:
    return gammaln(counts.sum(-1) + 1.0) - gammaln(counts + 1.0).sum(-1)


class Multinomial(_Dirichlet):
    r"""The multinomial kernel for rows of counts, with its conjugate Dirichlet prior.

    .. math:: p \sim \mathrm{Dirichlet}(\alpha), \quad y \sim \mathrm{Multinomial}(n, p)

    Each row is scored given its own total :math:`n`, and must be missing whole or not at all. An
    atom has the field ``probs``, which is :math:`p`.

    :param concentration: :math:`\alpha > 0`, shaped ``(categories,)`` with two or more entries.
    :param total_count: the total of simulated rows. It is needed only to simulate or to take
        moments.
    """

    def __init__(self, concentration: Input, total_count: int | None = None) -> None:
        super().__init__(concentration)
        if total_count is not None:
            total_count = checks.size("Multinomial: total_count", total_count, least=0)
        self.total_count = total_count

    @classmethod
    def from_data(cls, y: Input, *, strength: float = 1.0) -> Self:
        """Make a prior that is centred on the smoothed frequencies of the categories.

        Call it once, outside the model. If all the rows have the same total, that becomes
        ``total_count``.

        :param y: the counts, shaped ``(rows, categories)``. NaN counts as zero.
        :param strength: how many counts the prior is worth for each category, on average. The
            default is as strong as a uniform prior.
        :return: the family, as a base for a process.
        """
        data = np.nan_to_num(summaries.read(cls, y, (2,)))
        checks.whole("Multinomial.from_data: y", data)
        totals = np.unique(data.sum(1))
        return cls(
            cls.smoothed_concentration(data.sum(0), strength),
            int(totals[0]) if len(totals) == 1 else None,
        )

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        return _AnyTotal(atom["probs"], self.total_count)

    def _log_likelihoods(self, log_probs: Array, rows: Rows) -> AtomsByRows:
        return matmul(log_probs, rows.features.T) + _log_coefficient(rows.features)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        x = rows.features
        return {"counts": matmul(weights, x), "constant": matmul(weights, _log_coefficient(x))}

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        return super().log_marginal(statistics) + statistics["constant"]

    def check(self, name: str, present: np.ndarray) -> None:
        if (present.any(-1) & ~present.all(-1)).any():
            raise ValueError(
                f"{name} has a partly missing row, but a multinomial needs each row's total. Mark "
                "the whole row in missing=."
            )
