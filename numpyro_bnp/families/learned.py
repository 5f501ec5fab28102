"""Priors that learn how wide the clusters are: what ``from_data(y)`` returns.

Each learned parameter is positive, and free of the data's units. Its prior is log-logistic, whose
tails are heavy enough for the data to move it by orders of magnitude. The medians and tails below
are part of the model, so a change to one needs a migration of stored fits.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.families.summaries import WIDTH, Scales
from numpyro_bnp.ops.candidates import Candidates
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
# The lengths that a step uphill tries along each direction, on the log scale: the longest, the
# ratio of each to the next, and their number. They bear on how fast and how near a fit converges.
_LADDER = 1.5, 4.0, 5
# A log marginal likelihood needs about this many arrays as large as the statistics.
_COPIES = 4
# A shared variance counts for at most this many rows. Clusters then differ in width by about 1%,
# and with more, rounding in float32 would swamp the marginal likelihood.
_MOST_POOLING = 3000.0

T = TypeVar("T")
#: Sets of parameters. A step along one multiplies its members by a common factor.
Directions = tuple[tuple[str, ...], ...]


def log_logistic(median: float, tail: float, shape: Shape = ()) -> dist.Logistic:
    """The law of the logarithm of a parameter.

    :param tail: its scale. The parameter lies within a factor ``19 ** tail`` of its median with
        probability 0.9: a factor of 4 for a tail of 0.5, and of 8 for 0.7.
    """
    return dist.Logistic(np.full(shape, np.log(median)), tail, validate_args=False)


class Occupied:
    """The statistics of the slots that hold rows, for sums over those slots."""

    def __init__(self, statistics: PyTree, occupied: Annotated[Array, "slots"]) -> None:
        self.statistics, self.occupied = statistics, occupied
        self.order, self.count = compact(occupied)

    def sum(self, family: Family, parts: Callable[[Any, PyTree, Scalar], T]) -> T:
        """Add up ``parts(family, statistics, number)`` over the slots, which are its first axis.

        It is given a block of slots at a time: their family, statistics and the block's number.
        """
        order, in_blocks = self.order, policy.current().loops_over_blocks
        size = min(_BLOCK_SLOTS, len(order)) if in_blocks else len(order)

        def total(statistics: PyTree, counted: Array, number: Any) -> T:
            found = parts(family.expand((), (size,)), statistics, number)
            return jax.tree.map(lambda x: jnp.where(counted, x.T, 0.0).T.sum(0), found)

        @jax.jit
        def of_block(block: Scalar) -> T:
            places = block * size + jnp.arange(size)
            statistics = take_rows(self.statistics, order[jnp.minimum(places, len(order) - 1)])
            return total(statistics, places < self.count, block)

        def add(block: Scalar, before: T) -> T:
            return jax.tree.map(jnp.add, before, of_block(block))

        if not in_blocks:
            return total(self.statistics, self.occupied, 0)
        zeros = jax.tree.map(jnp.zeros_like, of_block.eval_shape(self.count))
        return lax.fori_loop(0, -(-self.count // size), add, zeros)


def _size(statistics: PyTree) -> int:
    return sum(x.size for x in jax.tree.leaves(statistics))


class LearnedFamily(Hyperprior):
    """A family with some parameters learned, by slice sampling with the atoms integrated out.

    :param template: the family with its fixed parameters.
    """

    event_dims = {"template": 0}
    #: Each slice step multiplies one of these sets of parameters by a common factor.
    directions: ClassVar[Directions]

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

    def _moved(self, directions: Directions) -> Annotated[Array, "directions parameters"]:
        return jnp.array([[name in names for name in self.log_laws] for names in directions])

    def _shifted(
        self, values: Arrays, moved: Annotated[Array, "parameters"], by: ArrayLike
    ) -> Arrays:
        """The parameters, after a shift of the logarithms of those that are ``moved``."""
        names = enumerate(self.log_laws)
        return {name: values[name] * jnp.exp(moved[j] * by) for j, name in names}

    def _log_marginals(self, family: Any, statistics: PyTree, *_: object) -> Array:
        score = family.log_marginal_by_feature if self.features else family.log_marginal
        return score(statistics)

    def _log_prior(self, values: Arrays) -> Array:
        """The log density of the parameters' logarithms, shaped as :attr:`features`."""
        parts = (law.log_prob(jnp.log(values[name])) for name, law in self.log_laws.items())
        return sum((x if self.features else x.sum() for x in parts), jnp.zeros(self.features))

    def redraw(
        self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Annotated[Array, "slots"]
    ) -> Arrays:
        """Update the parameters along each direction in turn, by slice sampling (Neal 2003)."""
        return self._slice(
            keys, values, Occupied(statistics, occupied), self._moved(self.directions)
        )

    def _slice(self, keys: Keys, values: Arrays, slots: Occupied, moved: Array) -> Arrays:
        key, size = keys(), _size(slots.statistics)

        def step(i: Scalar, old: Arrays) -> Arrays:
            def log_density(shift: Array) -> Array:
                new = values | self._shifted(old, moved[i], shift)
                return slots.sum(self.at(new), self._log_marginals) + self._log_prior(new)

            start = jnp.zeros(self.features)
            shift = slice_step(fold_in(key, i), log_density, start, SLICE_WIDTH, size)
            return self._shifted(old, moved[i], shift)

        return lax.fori_loop(0, len(moved), step, {name: values[name] for name in self.log_laws})

    def ascend(self, values: Arrays, statistics: PyTree) -> Arrays:
        """Take the best of some steps along every direction, once for each direction."""

        def climb(_: Scalar, old: Arrays) -> Arrays:
            return self._climb(values | old, statistics, self.directions)

        start = {name: values[name] for name in self.log_laws}
        return lax.fori_loop(0, len(self.directions), climb, start)

    def _climb(self, values: Arrays, statistics: PyTree, directions: Directions) -> Arrays:
        """The best of these values and of some steps along each direction."""
        ladder, num_slots = Candidates.of_ladder((), *_LADDER), len(jax.tree.leaves(statistics)[0])
        steps = ladder.shifts[1:, None, None] * self._moved(directions)
        steps = jnp.pad(steps.reshape(-1, len(self.log_laws)), ((1, 0), (0, 0)))

        def log_density(step: Array) -> Array:
            new = values | self._shifted(values, step, 1.0)
            parts = self._log_marginals(self.at(new).expand((), (num_slots,)), statistics)
            return parts.sum(0) + self._log_prior(new) + self.log_volume(new, statistics)

        at_once = max(policy.current().chunk_numbers // (_COPIES * _size(statistics)), 1)
        best = ladder.choose(lax.map(log_density, steps, batch_size=min(at_once, len(steps))))
        return self._shifted(values, jnp.moveaxis(steps[best], -1, 0), 1.0)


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
