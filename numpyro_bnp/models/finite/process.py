"""The mixture of finite mixtures of Miller and Harrison (2018)."""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution

from numpyro_bnp.core import whole_numbers
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.process import DEFAULT_TRUNCATION, Weights
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.finite import weights
from numpyro_bnp.models.sticks.urn import GibbsTypeUrn
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.draws import invert, open_uniform, seat_customers
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.special import IMPOSSIBLE, digamma, gammaln, log_rising
from numpyro_bnp.types import AtomCounts, Input, Key, LogWeights, PerAtom, Scalar, Shape

#: The prior is tabulated up to this many components, and the last takes all the mass beyond.
#: It is above the most atoms that an open truncation is raised to.
MOST_COMPONENTS = 1024
# The mean log weight that a variational fit gives to an atom that may not be a component. It is
# low enough that the atom draws no rows, and finite so that it can be multiplied by a count of 0.
_NO_WEIGHT = -100.0


def _tabulate(name: str, law: Distribution) -> tuple[Any, int]:
    """The log prior of each number of components, and the greatest number that is possible."""
    traced = checks.is_traced(law)
    with nullcontext() if traced else jax.ensure_compile_time_eval():
        log_probs = whole_numbers.log_probs_of(law, MOST_COMPONENTS + 1)
        table = whole_numbers.with_tail(log_probs, MOST_COMPONENTS)
    if traced:
        bound = getattr(law.support, "upper_bound", MOST_COMPONENTS)
        return table, MOST_COMPONENTS if checks.is_traced(bound) else int(np.min(bound)) + 1
    known = np.asarray(table)
    cure = "Check its parameters."
    checks.require(f"{name}: each probability", np.exp(known), np.isfinite, "a number", cure)
    impossible_at_the_end = (known > IMPOSSIBLE / 2)[..., ::-1].argmax(-1)
    return known, MOST_COMPONENTS - int(impossible_at_the_end.max())


class MixtureOfFiniteMixtures(GibbsTypeUrn):
    r"""A prior with a finite but unknown number of components.

    .. math::

        k - 1 \sim p, \quad (w_1, \dots, w_k) \sim \mathrm{Dirichlet}(\gamma, \dots, \gamma),
        \quad \theta_j \sim H

    The atoms after the first :math:`k` have no weight. A measure ``G`` records :math:`k` as
    ``G_num_components``. Unlike a Dirichlet process's number of clusters, it does not grow with the
    number of rows. The model is that of :cite:t:`richardson1997`, and the engines sum :math:`k` and
    the weights out as :cite:t:`miller2018` do.

    The default truncation is 50, or the greatest possible :math:`k` if that is less. The truncation
    can be at most 1024.

    :param num_components: :math:`p`, a NumPyro distribution of the number of components **less
        one**, such as ``Poisson(1.0)``. A number of components equal to the truncation takes the
        probability of all larger numbers too.
    :param concentration: :math:`\gamma > 0`, the Dirichlet parameter of each component. A larger
        one makes their weights more equal.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.

    **Example**

    >>> import numpyro.distributions as dist
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> process = bnp.MixtureOfFiniteMixtures(dist.Poisson(1.0), 1.0, base)
    >>> bnp.priors.num_components(process)[:4].round(3).tolist()  # of 0, 1, 2 and 3
    [0.0, 0.368, 0.368, 0.184]
    """

    event_dims = {"log_prior": 1, "concentration": 0}
    exact_order = True
    label_free = ("num_components",)

    def __init__(self, num_components: Distribution, concentration: Input, base: Any) -> None:
        owner = type(self).__name__
        name = f"{owner}: num_components"
        whole_numbers.require_whole_numbers(
            name, num_components, "the number of components less one"
        )
        self.log_prior, self.most_components = _tabulate(name, num_components)
        self.concentration = inputs.positive(f"{owner}: concentration", concentration)
        shapes = {
            "num_components": num_components.batch_shape,
            "concentration": self.concentration.shape,
        }
        checks.broadcast(f"{owner}: parameters", **shapes)
        super().__init__(base)

    @property
    def default_truncation(self) -> int:
        return min(self.most_components, DEFAULT_TRUNCATION)

    def usable_atoms(self, truncation: int) -> int:
        return min(self.most_components, truncation)

    def _truncated(self, size: int) -> Array:
        """The log prior of 1, ..., ``size`` components."""
        if size > MOST_COMPONENTS:
            raise ValueError(
                f"{type(self).__name__} takes at most {MOST_COMPONENTS} atoms, but has "
                f"truncation={size}. Lower it."
            )
        tail = logsumexp(self.log_prior[..., size - 1 :], -1, keepdims=True)
        return jnp.concatenate([self.log_prior[..., : size - 1], tail], -1)

    def _log_joint(self, counts: AtomCounts) -> Array:
        return weights.log_joint(self._truncated(counts.shape[-1]), self.concentration, counts)

    def realize(self, name: str, sample: Sample, shape: Shape, evidence: Any) -> Weights:
        size, counts = shape[-1], jnp.zeros(shape) if evidence is None else evidence
        law = weights.ComponentsAndSticks(self._truncated(size), self.concentration, counts)
        k, log_weights = law.read(sample("raw_weights", law))
        binds = (k == size).any() & (size < self.most_components)
        return Weights(log_weights, {"num_components": k}, jnp.full(size, binds))

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        return logsumexp(self._log_joint(counts), -1)

    def expected_log_weights(self, counts: AtomCounts) -> LogWeights:
        share, k = self.concentration[..., None], np.arange(1.0, counts.shape[-1] + 1)
        totals = digamma(share * k + counts.sum(-1, keepdims=True))
        total = (jax.nn.softmax(self._log_joint(counts)) * totals).sum(-1, keepdims=True)
        return jnp.where(weights.within_reach(counts), digamma(share + counts) - total, _NO_WEIGHT)

    def expected_remainders(self, size: int) -> np.ndarray:
        """The probability of more than 1, ..., ``size`` components, which bounds their mass."""
        beyond = np.exp(np.asarray(self.log_prior, float))[..., :0:-1].cumsum(-1)[..., ::-1]
        padded = np.pad(beyond, [(0, 0)] * (beyond.ndim - 1) + [(0, size)], "edge")
        return np.broadcast_to(padded[..., :size], (*self.batch_shape, size))

    # The partition. With t clusters, k components can hold them in k! / (k - t)! ways.

    def _log_joint_of_clusters(
        self, log_prior: Array, num_draws: Scalar, num_clusters: Array
    ) -> Array:
        """Along a last axis of k, the terms of Miller and Harrison's ``V_n(t)``, times ``n!``."""
        k, t = np.arange(1.0, log_prior.shape[-1] + 1), jnp.asarray(num_clusters, float)[..., None]
        ways = jnp.where(k >= t, log_rising(jnp.maximum(k - t, 0) + 1, t), -jnp.inf)
        return weights.log_prior_given_total(log_prior, self.concentration, num_draws) + ways

    def urn_weights(self, num_draws: Scalar, truncation: int) -> tuple[Scalar, Array]:
        log_prior, num_clusters = self._truncated(truncation), jnp.arange(truncation + 2)
        log_v = logsumexp(self._log_joint_of_clusters(log_prior, num_draws, num_clusters), -1)
        log_ratios = jnp.where(log_v[1:] > IMPOSSIBLE / 2, jnp.diff(log_v), -jnp.inf)
        return -self.concentration, jnp.log(self.concentration) + log_ratios

    def _log_probs_given(self, sizes: PerAtom) -> Array:
        """The law of the number of components given a partition, whatever its order."""
        log_prior = self._truncated(len(sizes))
        terms = self._log_joint_of_clusters(log_prior, sizes.sum(), (sizes > 0).sum())
        return jax.nn.log_softmax(terms)

    def draw_order(self, key: Key, sizes: PerAtom) -> Array:
        """Draw ``k``, and then spread the clusters uniformly over the first ``k`` atoms.

        The law of ``k`` given the partition is that of Miller and Harrison (2018). Using it to
        propose an order is this package's own construction.
        """
        u, places = open_uniform(key, (len(sizes) + 1,)), jnp.arange(len(sizes))
        last = invert(u[-1], jnp.exp(self._log_probs_given(sizes)))
        occupied_first = jnp.argsort(sizes == 0)
        shuffle_up_to_last = jnp.argsort(jnp.where(places <= last, u[:-1], 1.0 + places))
        return occupied_first[shuffle_up_to_last]

    def log_prob_order(self, sizes: PerAtom) -> Scalar:
        k, t = np.arange(1.0, len(sizes) + 1), (sizes > 0).sum()
        terms = self._log_probs_given(sizes) - log_rising(jnp.maximum(k - t, 0) + 1, t)
        too_few = sticks.tail_sums(sizes) - sizes > 0  # a later atom is occupied
        return logsumexp(jnp.where(too_few, -jnp.inf, terms))

    def seat(self, key: Key, num_draws: int) -> Array:
        first, second = split_key(key)
        last = invert(open_uniform(first), jnp.exp(self.log_prior))
        # Given k, the urn is that of a Pitman-Yor process with a negative discount.
        share = self.concentration
        return jnp.minimum(seat_customers(second, (last + 1) * share, -share, num_draws), last)

    def log_prob_sizes(self, sizes: Array) -> Array:
        n, t = sizes.sum(-1), (sizes > 0).sum(-1)
        log_v = logsumexp(self._log_joint_of_clusters(self.log_prior, n, t), -1) - gammaln(n + 1.0)
        return log_v + log_rising(self.concentration[..., None], sizes).sum(-1)

    def log_prob_num_clusters(self, num_draws: int, most: int) -> Array:
        """``V_n(t)`` times the total weight of the partitions into ``t`` clusters."""
        share, t = self.concentration[..., None], jnp.arange(most + 1.0)

        def seat(totals: Array, i: Array) -> tuple[Array, None]:
            opened = jnp.where(t > 0, jnp.roll(totals, 1, -1) + jnp.log(share), -jnp.inf)
            return jnp.logaddexp(totals + jnp.log(i + share * t), opened) - jnp.log(i + 1), None

        no_clusters = jnp.where(t == 0, jnp.zeros_like(share), -jnp.inf)
        totals = lax.scan(seat, no_clusters, jnp.arange(float(num_draws)))[0]
        # The parameters get an axis for t.
        by_count, log_prior = self.replace(concentration=share), self.log_prior[..., None, :]
        terms = by_count._log_joint_of_clusters(log_prior, jnp.asarray(num_draws), t)
        return totals + logsumexp(terms, -1)
