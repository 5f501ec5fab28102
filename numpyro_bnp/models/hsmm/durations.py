"""Poisson and negative binomial durations, with a prior on each state's parameters."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from scipy import special

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.hsmm.tables import DurationTable
from numpyro_bnp.ops.special import gammaln, log_multichoose
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, Key, Shape

# The prior of a shape is log-normal, with this median and this standard deviation of its log. It
# reaches from wider than geometric to nearly Poisson.
_SHAPE, _SHAPE_SPREAD = 8.0, 2.0

Coordinates = Annotated[Array, "states parameters"]


class LearnedDurations(UnknownShapes, dist.Distribution):
    """Each state's law of its duration less one.

    ``loc + scale * coordinates`` holds the log of its mean and, unless it is Poisson, of its shape.
    The coordinates are a latent site, and are standard normal under the prior.
    """

    pytree_data_fields = ("coordinates", "loc", "scale")
    pytree_aux_fields = ("typical", "sites")

    support = constraints.nonnegative_integer

    def __init__(
        self, coordinates: Coordinates, loc: Array, scale: Array, typical: float | None
    ) -> None:
        self.coordinates, self.loc, self.scale = coordinates, loc, scale
        self.typical = typical  #: the prior's median duration, unless that is traced
        #: The full names of its sites, latent and recorded. Each has an entry for each state.
        self.sites: tuple[str, ...] = ()
        super().__init__(coordinates.shape[:-1], validate_args=False)

    def at(self, coordinates: Coordinates) -> Self:
        return type(self)(coordinates, self.loc, self.scale, self.typical)

    @property
    def has_shape(self) -> bool:
        return self.coordinates.shape[-1] == 2

    @property
    def logs(self) -> Array:
        """The log of the mean, and of any shape, along the first axis."""
        return jnp.moveaxis(self.loc + self.scale * self.coordinates, -1, 0)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.logs[0])

    @property
    def variance(self) -> Array:
        if not self.has_shape:
            return self.mean
        return self.mean * (1 + self.mean / jnp.exp(self.logs[1]))

    @property
    def fields(self) -> dict[str, Array]:
        """What is recorded of each state: its mean duration, and any shape."""
        fields = {"mean": 1 + self.mean}
        if self.has_shape:
            fields["shape"] = jnp.exp(self.logs[1])
        return fields

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        possible = self.support(value)
        return jnp.where(possible, self._log_prob(jnp.where(possible, value, 0.0)), -jnp.inf)

    def _log_prob(self, value: Array) -> Array:
        if not self.has_shape:
            return value * self.logs[0] - self.mean - gammaln(value + 1)
        shape, odds = jnp.exp(self.logs[1]), self.logs[0] - self.logs[1]
        return (
            log_multichoose(shape, value)
            + value * jax.nn.log_sigmoid(odds)
            + shape * jax.nn.log_sigmoid(-odds)
        )

    def table(self, max_duration: int) -> DurationTable:
        """Slice sampling makes many of these, so they use ratios of successive probabilities."""
        values = np.arange(DurationTable.span(max_duration), dtype=float)
        logs = self.logs[..., None]
        if self.has_shape:
            shape, odds = jnp.exp(logs[1]), logs[0] - logs[1]
            first = shape * jax.nn.log_sigmoid(-odds)
            ratios = jnp.log((shape + values[:-1]) / (values[:-1] + 1) * jax.nn.sigmoid(odds))
            log_probs = jnp.cumsum(jnp.concatenate([first, ratios], -1), -1)
        else:
            log_probs = values * logs[0] - jnp.exp(logs[0]) - special.gammaln(values + 1)
        return DurationTable.of(log_probs, max_duration)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        if self.has_shape:
            return dist.NegativeBinomial2(*jnp.exp(self.logs)).sample(key, sample_shape)
        return dist.Poisson(self.mean).sample(key, sample_shape)


def _learned(
    owner: str, name: str, measure: Measure, typical: Input, spread: Input, size: int
) -> LearnedDurations:
    """Make the sites of a law with ``size`` parameters: a mean, and perhaps a shape."""
    if not isinstance(measure, Measure):
        raise ValueError(
            f"{owner}({name!r}) needs the transitions' measure, not a {type(measure).__name__}."
        )
    typical = inputs.finite(f"{owner}: typical", typical)
    spread = inputs.positive(f"{owner}: spread", spread)
    checks.require(f"{owner}: typical", typical, lambda x: x > 1, "above 1", "It counts steps.")
    if typical.shape or spread.shape:
        raise ValueError(
            f"{owner}: typical and spread must be scalars, since the states have no order."
        )
    loc = jnp.stack([jnp.log(typical - 1), np.log(_SHAPE)])[:size]
    scale = jnp.stack([spread, _SHAPE_SPREAD])[:size]
    known = None if checks.is_traced(typical) else float(np.asarray(typical))
    with compat.outside_plates(), handlers.trace() as made:
        prior = dist.Normal().expand((measure.truncation, size)).to_event(2)
        law = LearnedDurations(numpyro.sample(f"{name}_raw_durations", prior), loc, scale, known)
        for field, value in law.fields.items():
            numpyro.deterministic(f"{name}_{field}", value)
    law.sites = tuple(made)
    return law


def poisson_durations(
    name: str, measure: Measure, typical: Input, spread: Input = 1.5
) -> dist.Distribution:
    r"""Give each state of a ``HiddenSemiMarkov`` Poisson durations with a learned mean.

    .. math::

        D - 1 \sim \mathrm{Poisson}(m_k), \quad
        \log m_k \sim \mathrm{Normal}(\log(\tau - 1), s^2)

    Call it inside the model. It records each state's mean duration :math:`1 + m_k` in the site
    ``<name>_mean``, shaped ``(states,)``.

    :param name: the prefix of the names of its sites.
    :param measure: the measure of ``MarkovTransitions`` whose states have these durations.
    :param typical: the scalar :math:`\tau > 1`, the prior median of a state's mean duration, in
        steps.
    :param spread: the scalar :math:`s > 0`. The default puts 90% of the states' :math:`m_k` within
        a factor of 12 of their median.
    :return: the distribution of a duration less one, with the batch shape ``(states,)``. Pass it to
        :class:`HiddenSemiMarkov`.
    """
    return _learned("poisson_durations", name, measure, typical, spread, 1)


def negative_binomial_durations(
    name: str, measure: Measure, typical: Input, spread: Input = 1.5
) -> dist.Distribution:
    r"""Give each state of a ``HiddenSemiMarkov`` durations with a learned mean and variance.

    In state :math:`k`, a duration :math:`D` less one is negative binomial, with

    .. math::

        \mathrm{E}(D - 1) = m_k, \quad \mathrm{Var}\, D = m_k + m_k^2 / r_k, \quad
        \log m_k \sim \mathrm{Normal}(\log(\tau - 1), s^2).

    A shape :math:`r_k` of 1 gives the geometric durations of a Markov chain, and a large one gives
    Poisson durations. The prior of the shapes is log-normal, with 90% between 0.3 and 200.

    Call it inside the model. It records :math:`1 + m_k` in the site ``<name>_mean`` and :math:`r_k`
    in ``<name>_shape``, each shaped ``(states,)``.

    :param name: the prefix of the names of its sites.
    :param measure: the measure of ``MarkovTransitions`` whose states have these durations.
    :param typical: the scalar :math:`\tau > 1`, the prior median of a state's mean duration, in
        steps.
    :param spread: the scalar :math:`s > 0`. The default puts 90% of the states' :math:`m_k` within
        a factor of 12 of their median.
    :return: the distribution of a duration less one, with the batch shape ``(states,)``. Pass it to
        :class:`HiddenSemiMarkov`.
    """
    return _learned("negative_binomial_durations", name, measure, typical, spread, 2)
