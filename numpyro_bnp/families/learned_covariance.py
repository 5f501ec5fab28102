"""The prior that learns a covariance for all the clusters, and how closely each keeps to it."""

from functools import partial
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, random

from numpyro_bnp.core.coordinates import Bartlett, Sample
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.families.learned import SLICE_WIDTH, LearnedNormal, Occupied, log_logistic
from numpyro_bnp.ops import lapack, linalg
from numpyro_bnp.ops.candidates import NUM_BRACKETS, Candidates
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.indexing import at
from numpyro_bnp.ops.keys import Keys, fold_in, sampler_key
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, Key, PyTree, Scalar

# The step of EM leaves out a slot with fewer expected rows than this. Such a slot says next to
# nothing of the shared covariance, but its own would hold that in place.
_LEAST_SIZE = 0.01
# The chance of each direction, if only one is taken. The pooling has no other update. Any chances
# are exact.
_CHANCES = 0.25, 0.25, 0.5


class Slants(NamedTuple):
    """The entries below the diagonal of the shared factor ``M``, given its diagonal.

    Their likelihood is ``exp(-trace(X.T @ gram @ X) / 2)``, where ``M = basis @ X``, and their
    prior is normal with the standard deviation ``slant``. So they are normal, and can be integrated
    out. That leaves each diagonal entry ``m`` the factor ``exp(-precision * m ** 2 / 2)``.

    With the present factor as the basis, ``gram`` is near a multiple of the identity, even if the
    columns are collinear. The textbook form of the precision subtracts ``1 / slant ** 2``, which
    for uncorrelated columns is far larger than the result. Nothing here subtracts large numbers.
    """

    slant: Scalar
    spread: Array  #: lower triangular, and ``spread @ noise`` has the entries' covariance
    means: Array  #: of the entries below the diagonal, if the diagonal holds ones
    precision: Array  #: of each diagonal entry

    @classmethod
    def of(cls, gram: Array, basis: Array, slant: Scalar) -> Self:
        precision = gram + linalg.matmul(basis.T, basis) / slant**2
        inverse = jnp.flip(linalg.inverse_tril(linalg.cholesky(jnp.flip(precision)))).T
        spread = linalg.matmul(basis, inverse)
        means, best = (x / linalg.diagonal(spread) for x in (jnp.tril(spread, -1), inverse))
        misfit = best * linalg.matmul(gram, best) + jnp.square(means / slant)
        return cls(slant, spread, means, jnp.maximum(misfit.sum(0), 0.0))

    def precision_beyond(self, other: Self) -> Array:
        """This precision less the other's, without the rounding of that difference."""
        slants = self.slant * other.slant
        change = (other.slant - self.slant) * (other.slant + self.slant) / slants
        return change * (self.means * other.means / slants).sum(0)


def _log_volumes(slant: Scalar, information: Array) -> Array:
    """By row of the shared factor, the log of the share of the prior's volume that its slants keep.

    :param information: what the likelihood adds to the precision of each.
    """
    return -jnp.log1p(slant**2 * information) * np.arange(information.shape[-1]) / 2


def _draw_squares(key: Key, family: Any, statistics: PyTree, block: Scalar) -> tuple[Array, ...]:
    """Draw some slots' atoms from their posterior. Their sites are in the units of the prior.

    :return: by slot, the precision relative to the shared one, the sum of the squares of the mean's
        standardised deviations from its prior, and the number of those.
    """
    keys, sites = Keys(fold_in(key, block)), Arrays()
    law = family.posterior(statistics)
    family.atoms(lambda name, site: sites.setdefault(name, site.sample(keys())), law)
    root = Bartlett.triangle(sites.pop("raw_scale_tril"))
    (deviations,) = (x.reshape(*root.shape[:2], -1) for x in sites.values())
    squares = jnp.square(linalg.matmul(root, deviations))
    return linalg.matmul(root.mT, root), squares.sum((1, 2)), jnp.ones_like(squares).sum((1, 2))


class LearnedCovariance(LearnedNormal):
    """Each covariance is inverse-Wishart about a shared one, with about ``features + 1 + pooling``
    degrees of freedom.

    The shared covariance is given by its Cholesky factor, in units of each feature's spread. The
    diagonal holds the ``width`` of each feature given those before it. The entries below it are
    ``slant * raw_slants``, which are normal with a learned scale. So with few rows for many
    features, the shared covariance is drawn towards a diagonal one.
    """

    directions = ("width", "slant"), ("slant",), ("pooling",)
    coordinate_sites = ("raw_slants",)

    @property
    def _dim(self) -> int:
        return np.shape(self.spread)[-1]

    @property
    def log_laws(self) -> dict[str, dist.Logistic]:
        return self._log_laws(pooling=self._dim + 2.0) | {"slant": log_logistic(0.2, 0.6)}

    def _factor(self, variance: Array, slant: Scalar, raw_slants: Array | None) -> Array:
        """The shared covariance's Cholesky factor. A single feature has no ``raw_slants``."""
        factor = jnp.diag(jnp.sqrt(variance))
        if raw_slants is None:
            return factor
        position = np.zeros(factor.shape, int)
        position[np.tril_indices(self._dim, -1)] = np.arange(len(raw_slants))
        return factor + jnp.tril(slant * raw_slants[position], -1)

    def family(self, sample: Sample) -> Family:
        width, pooling, mean_precision, slant = self._parameters(sample)
        df, raw_slants = self._df(self._dim + 1, pooling), None
        if self._dim > 1:
            zeros = np.zeros(self._dim * (self._dim - 1) // 2)
            standard = dist.Normal(zeros, 1.0, validate_args=False)
            raw_slants = sample("raw_slants", standard.to_event())
        factor = self._factor(self._variance(width, df), slant, raw_slants)
        scale_tril = jnp.sqrt(df) * self.spread[:, None] * factor
        return self._with_mean_precision(mean_precision).replace(df=df, scale_tril=scale_tril)

    def _prior_and_posterior(self, values: Arrays, statistics: PyTree) -> tuple[Any, Any]:
        family = self.at(values).expand((), jax.tree.leaves(statistics)[0].shape[:1])
        return family, family.posterior(statistics)

    def _worth(self, values: Arrays, statistics: PyTree) -> Scalar:
        """How many rows the clusters are worth to the shared covariance."""
        family, after = self._prior_and_posterior(values, statistics)
        sizes, df = lax.stop_gradient(after.df - family.df), family.df
        return (sizes * df / (sizes + df)).sum()

    def log_volume(self, values: Arrays, statistics: PyTree) -> Scalar:
        """Laplace's approximation for the entries below the diagonal, taken as independent."""
        variance = self._variance(values["width"], self._df(self._dim + 1, values["pooling"]))
        return _log_volumes(values["slant"], self._worth(values, statistics) / variance).sum()

    def redraw(
        self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Annotated[Array, "slots"]
    ) -> Arrays:
        """Draw the atoms, the shared covariance and mean precision given those, and forget them.

        This is this package's own construction, a case of data augmentation (Tanner and Wong 1987)
        with the atoms as the auxiliary variables. Slice steps follow, with the atoms integrated
        out. Where each scores a whole batch of candidates, one direction is picked at random.
        """
        slots = Occupied(statistics, occupied)
        gram, squares, number = slots.sum(self.at(values), partial(_draw_squares, keys()))
        # One draw serves the slant, the mean precision and each width. That compiles faster.
        candidates = Candidates.of_slice(keys(), (2 + self._dim,), SLICE_WIDTH)
        slants, means, widths = (candidates.of_scalars(i) for i in (0, 1, slice(2, None)))
        noise = jnp.tril(random.normal(sampler_key(keys()), gram.shape), -1)
        new = self._move_shared(values, gram, occupied.sum(), slants.halved(), widths, noise=noise)
        new["mean_precision"] = self._move_mean_precision(values, squares, number, means)
        moved = self._moved(self.directions)
        if policy.current().speculates:
            moved = moved[invert(open_uniform(keys()), jnp.array(_CHANCES))][None]
        return new | self._slice(keys, values | new, slots, moved)

    def _move_mean_precision(
        self, values: Arrays, squares: Scalar, number: Scalar, candidates: Candidates
    ) -> Scalar:
        """Move it, given the sum of ``number`` squares that are standard at its present value."""
        old, x = values["mean_precision"], candidates.shifts
        prior = self.log_laws["mean_precision"].log_prob(jnp.log(old) + x)
        return old * jnp.exp(candidates.shift(prior + (number * x - squares * jnp.expm1(x)) / 2))

    def ascend(self, values: Arrays, statistics: PyTree) -> Arrays:
        """A step of EM (Dempster, Laird and Rubin 1977) for the shared covariance, with the
        clusters' own as the missing data. Then one step with those integrated out."""
        family, after = self._prior_and_posterior(values, statistics)
        counted, worth = after.df - family.df > _LEAST_SIZE, self._worth(values, statistics)
        roots = lapack.solve_tril(after.scale_tril, family.scale_tril)
        roots *= jnp.sqrt(counted * after.df / family.df)[:, None, None]
        gram = linalg.einsum("kij,kil->jl", roots, roots)
        slants, widths = (
            Candidates.of_ladder(shape, SLICE_WIDTH, 2.0, NUM_BRACKETS)
            for shape in ((), (self._dim,))
        )
        new = self._move_shared(values, gram, counted.sum(), slants, widths, worth=worth)
        directions = ("width", "slant"), ("pooling",), ("mean_precision",)
        return new | self._climb(values | new, statistics, directions)

    def _move_shared(
        self,
        values: Arrays,
        gram: Array,
        count: Scalar,
        slants: Candidates,
        widths: Candidates,
        *,
        noise: Array | None = None,
        worth: Scalar | None = None,
    ) -> Arrays:
        """Move the shared factor ``M``, given ``count`` precisions whose sum is ``P``.

        Its likelihood is ``det(M) ** (count * df) * exp(-df * trace(M.T @ P @ M) / 2)``. The
        entries below the diagonal are then normal, so they are integrated out while the rest moves.

        :param gram: ``M.T @ P @ M`` at the present values.
        :param noise: standard normal below the diagonal. Without it, the entries take their means.
        :param worth: if given, the volume of the entries is that of :meth:`log_volume`.
        """
        laws, df = self.log_laws, self._df(self._dim + 1, values["pooling"])
        variance = self._variance(values["width"], df)
        factor = self._factor(variance, values["slant"], values.get("raw_slants"))
        basis = jnp.where(count > 0, factor, jnp.eye(self._dim))  # a gram of zero suits any
        each = jax.vmap(partial(Slants.of, df * gram, basis))(
            values["slant"] * jnp.exp(slants.shifts)
        )

        def log_volumes(below: Slants, variance: Array) -> Array:
            return _log_volumes(below.slant, below.precision if worth is None else worth / variance)

        # Each density is a ratio to that of the present value, which keeps its terms small.
        def of_slant(below: Slants) -> Scalar:
            misfit = variance * below.precision_beyond(at(each, 0))
            ratio = log_volumes(below, variance) - misfit / 2
            return ratio.sum() + laws["slant"].log_prob(jnp.log(below.slant))

        below = at(each, slants.choose(jax.vmap(of_slant)(each)))
        logs = jnp.log(values["width"]) + widths.shifts
        growth = self._variance(jnp.exp(logs), df) / variance
        ratio = count * df * jnp.log(growth) - below.precision * variance * (growth - 1)
        volumes = 0.0 if worth is None else log_volumes(below, growth * variance)
        width = values["width"] * jnp.exp(
            widths.shift(ratio / 2 + volumes + laws["width"].log_prob(logs))
        )
        entries = below.means * jnp.sqrt(self._variance(width, df))
        if noise is not None:
            entries += linalg.matmul(below.spread, noise)
        raw_slants = entries[np.tril_indices(self._dim, -1)] / below.slant
        new = {"width": width, "slant": below.slant}
        return new | ({"raw_slants": raw_slants} if self._dim > 1 else {})
