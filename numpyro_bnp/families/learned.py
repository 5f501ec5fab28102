"""Priors that learn how wide the clusters are: what ``from_data(y)`` returns.

Each learned parameter is positive, and free of the data's units. Its prior is log-logistic, whose
tails are heavy enough for the data to move it by orders of magnitude. The medians and tails below
are part of the model, so a change to one needs a migration of stored fits.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.families.summaries import WIDTH, Scales
from numpyro_bnp.ops.indexing import compact, take_rows
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.ops.slice import slice_step
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, PyTree, Scalar, Shape

# A CPU scores the occupied slots in blocks of this many, and skips the empty ones. Most fits then
# need one or two blocks. It bears only on speed.
_BLOCK_SLOTS = 8
# On the log scale, no slice step moves a parameter further than this, which is a factor of 20. Any
# width is exact.
SLICE_WIDTH = 3.0
# A shared variance counts for at most this many rows. Clusters then differ in width by about 1%,
# and with more, rounding in float32 would swamp the marginal likelihood.
_MOST_POOLING = 3000.0


def log_logistic(median: float, tail: float, shape: Shape = ()) -> dist.Logistic:
    """The law of the logarithm of a parameter.

    :param tail: its scale. The parameter lies within a factor ``19 ** tail`` of its median with
        probability 0.9: a factor of 4 for a tail of 0.5, and of 8 for 0.7.
    """
    return dist.Logistic(np.full(shape, np.log(median)), tail, validate_args=False)


class LearnedFamily(Hyperprior):
    """A family with some parameters learned, by slice sampling with the atoms integrated out.

    :param template: the family with its fixed parameters.
    """

    event_dims = {"template": 0}
    #: Each slice step multiplies one of these sets of parameters by a common factor.
    directions: ClassVar[tuple[tuple[str, ...], ...]]

    def __init__(self, template: Any) -> None:
        self.template = template

    def kernel(self, atom: Atoms, *covariates: PyTree) -> dist.Distribution:
        return self.template.kernel(atom, *covariates)

    @property
    @abstractmethod
    def log_laws(self) -> dict[str, dist.Logistic]:
        """By suffix, the prior of each parameter's logarithm."""

    @property
    def features(self) -> Shape:
        """The shape of the features, if each has its own parameters and so moves by itself."""
        return ()

    def _parameters(self, sample: Sample) -> list[Array]:
        exp = dist.transforms.ExpTransform()
        return [
            sample(suffix, dist.TransformedDistribution(law, exp, validate_args=False).to_event())
            for suffix, law in self.log_laws.items()
        ]

    def _log_marginal(
        self, values: Arrays, statistics: PyTree, order: Array, count: Scalar
    ) -> Array:
        """The sum over the first ``count`` slots in ``order``, shaped as :attr:`features`."""
        size = min(_BLOCK_SLOTS, len(order)) if policy.current().loops_over_blocks else len(order)
        family: Any = self.at(values).expand((), (size,))
        score = family.log_marginal_by_feature if self.features else family.log_marginal

        def add(block: Scalar, total: Array) -> Array:
            places = block * size + jnp.arange(size)
            parts = score(take_rows(statistics, order[jnp.minimum(places, len(order) - 1)]))
            return total + jnp.where(places < count, parts.T, 0.0).T.sum(0)

        return lax.fori_loop(0, -(-count // size), add, jnp.zeros(self.features))

    def redraw(
        self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Annotated[Array, "slots"]
    ) -> Arrays:
        """Update the parameters along each direction in turn, by slice sampling (Neal 2003)."""
        laws, key, slots = self.log_laws, keys(), compact(occupied)
        moved = jnp.array([[name in names for name in laws] for names in self.directions])

        def step(i: Scalar, logs: Arrays) -> Arrays:
            def shifted(shift: Array) -> Arrays:
                return {name: logs[name] + moved[i, j] * shift for j, name in enumerate(laws)}

            def log_density(shift: Array) -> Array:
                new = shifted(shift)
                total = self._log_marginal(values | jax.tree.map(jnp.exp, new), statistics, *slots)
                priors = (laws[name].log_prob(x) for name, x in new.items())
                return sum((x if self.features else x.sum() for x in priors), total)

            start = jnp.zeros(self.features)
            return shifted(slice_step(fold_in(key, i), log_density, start, SLICE_WIDTH))

        logs = lax.fori_loop(0, len(moved), step, {name: jnp.log(values[name]) for name in laws})
        return jax.tree.map(jnp.exp, logs)


class LearnedNormal(LearnedFamily):
    """What the normal and regression families share.

    The learned ``mean_precision`` is a multiple of the template's.
    """

    event_dims = {"template": 0, "spread": 1, "step": 1, "ties": 1}

    def __init__(self, template: Any, scales: Scales) -> None:
        self.template = template.replace(most_ties=float(scales.ties.min()))
        self.spread, self.step, self.ties = scales

    def _log_laws(self, pooling: float) -> dict[str, dist.Logistic]:
        return {
            "width": log_logistic(WIDTH, 0.5, np.shape(self.spread)),
            "pooling": log_logistic(pooling, 0.7, self.features),
            "mean_precision": log_logistic(0.1, 0.8, self.features),
        }

    @staticmethod
    def _df(least: int, pooling: Array) -> Array:
        """The degrees of freedom of the clusters' variances about the shared one."""
        return least + pooling / (1 + pooling / _MOST_POOLING)

    def _variance(self, width: Array, df: Array) -> Array:
        """The harmonic mean of the clusters' variances, in units of the squared spread.

        It has a floor, since a cluster of equal values could otherwise have any density, and win
        over the true ones. The floor gives the prior a sum of squares of ``df / 4 + ties / 16``
        squared steps. A cluster of as many equal values as the data have thus keeps a standard
        deviation of about a quarter of a step, and a density of about one over the step.
        """
        return width**2 + (self.step / self.spread) ** 2 * (df / 4 + self.ties / 16) / df

    def _with_mean_precision(self, factor: Array) -> Family:
        if self.template.takes_covariates:
            return self.template.replace(precision_tril=self.template.precision_tril * factor**0.5)
        return self.template.replace(mean_precision=factor)


class LearnedVariance(LearnedNormal):
    """Each feature's variance is inverse-gamma about a learned width, with about ``2 + pooling``
    degrees of freedom."""

    directions = ("width",), ("pooling",), ("mean_precision",)

    @property
    def features(self) -> Shape:
        return np.shape(self.spread)

    @property
    def log_laws(self) -> dict[str, dist.Logistic]:
        return self._log_laws(pooling=3.0)

    def family(self, sample: Sample) -> Family:
        width, pooling, mean_precision = self._parameters(sample)
        df = self._df(2, pooling)
        rate = df / 2 * self._variance(width, df) * self.spread**2
        return self._with_mean_precision(mean_precision).replace(concentration=df / 2, rate=rate)


class LearnedRates(LearnedFamily):
    """Poisson rates about the data's mean, with a standard deviation of ``width`` times that."""

    directions = (("width",),)

    @property
    def features(self) -> Shape:
        return np.shape(self.template.rate)

    @property
    def log_laws(self) -> dict[str, dist.Logistic]:
        return {"width": log_logistic(0.7, 0.4, self.features)}

    def family(self, sample: Sample) -> Family:
        (width,), old = self._parameters(sample), self.template
        shape = width**-2
        return old.replace(concentration=shape, rate=shape * old.rate / old.concentration)


class LearnedLevels(LearnedFamily):
    """Each column's probabilities are Dirichlet, ``pooling`` times as strong as the template's."""

    directions = (("pooling",),)

    @property
    def features(self) -> Shape:
        return (len(self.template.sizes),)

    @property
    def log_laws(self) -> dict[str, dist.Logistic]:
        return {"pooling": log_logistic(1.0, 0.7, self.features)}

    def family(self, sample: Sample) -> Family:
        (pooling,), old = self._parameters(sample), self.template
        return old.replace(concentration=old.concentration * pooling[old.column_of_level])
