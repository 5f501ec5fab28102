"""The weights of a Dirichlet process whose base is a measure."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.core.coordinates import LogGamma, Sample
from numpyro_bnp.core.ordered import OrderedFields
from numpyro_bnp.ops import tables
from numpyro_bnp.ops.draws import log_gamma, open_uniform
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.ops.special import LOG_2PI, log_multichoose, log_ndtr, log_rising, ndtri_exp
from numpyro_bnp.types import AtomCounts, Key, LogWeights, Shape

# A Dirichlet parameter is held above exp of this, so that its reciprocal fits float32. An atom
# with a smaller one has no weight either way.
LOG_FLOOR = -60.0


class Seated(NamedTuple):
    """What a sweep knows of a child: its customers on each atom, and their tables."""

    counts: AtomCounts
    tables: AtomCounts


class GammaPairs(OrderedFields, Distribution):
    """Real coordinates of ``Dirichlet(a + counts)``, with ``a = exp(log_concentration)``.

    Dirichlet weights are normalised gamma variables, and a ``Gamma(a)`` variable is ``Gamma(a + 1)
    * U ** (1 / a)`` for a uniform ``U``. A value is shaped (2, atoms): the logs of the ``Gamma(a +
    1)`` variables, and then the normal quantiles of the ``U``. Unlike the log of a ``Gamma(a)``
    variable, both keep their scale as ``a`` goes to zero.
    """

    arg_constraints = {"log_concentration": constraints.real_vector}
    reparametrized_params = ["log_concentration"]
    pytree_data_fields = ("log_concentration", "counts")
    support = constraints.real_matrix

    def __init__(self, log_concentration: Array, counts: AtomCounts | None = None) -> None:
        self.log_concentration, self.counts = log_concentration, counts
        *batch, size = log_concentration.shape
        super().__init__(tuple(batch), (2, size), validate_args=False)

    @jax.jit
    def logits(self, value: Array) -> Array:
        """The logs of the ``Gamma(a)`` variables, which are unnormalised log weights."""
        return value[..., 0, :] + log_ndtr(value[..., 1, :]) * jnp.exp(-self.log_concentration)

    def _boosted(self) -> LogGamma:
        a = jnp.exp(self.log_concentration)
        return LogGamma(a + 1, jnp.log1p(a))

    @partial(jax.jit, static_argnames="sample_shape")
    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        first, second = split_key(key)
        if self.counts is None:
            boosted = self._boosted().sample(first, sample_shape)
            return jnp.stack([boosted, random.normal(sampler_key(second), boosted.shape)], -2)
        # The counts inform only the normalised weights, so the gammas' total keeps its prior.
        a = jnp.exp(self.log_concentration)
        shapes = jnp.concatenate([a + self.counts, a.sum(-1, keepdims=True)], -1)
        draws = log_gamma(first, jnp.broadcast_to(shapes, sample_shape + shapes.shape))
        return self.lift(second, jax.nn.log_softmax(draws[..., :-1]) + draws[..., -1:])

    def lift(self, key: Key, logits: Array) -> Array:
        """Draw a value given its :meth:`logits`.

        Each ``Gamma(a + 1)`` variable exceeds its ``Gamma(a)`` by an independent exponential.
        """
        excess = jnp.log(-jnp.log(open_uniform(key, logits.shape)))
        quantile = ndtri_exp(-jnp.exp(self.log_concentration) * jax.nn.softplus(excess - logits))
        return jnp.stack([jnp.logaddexp(logits, excess), quantile], -2)

    @jax.jit
    def log_prob(self, value: Array) -> Array:
        normal = -(jnp.square(value[..., 1, :]) + LOG_2PI) / 2
        log_prob = (self._boosted().log_prob(value[..., 0, :]) + normal).sum(-1)
        if self.counts is None:
            return log_prob
        a, n = jnp.exp(self.log_concentration), self.counts
        fit = n * jax.nn.log_softmax(self.logits(value)) - log_rising(a, n)
        return log_prob + jnp.where(n > 0, fit, 0.0).sum(-1) + log_rising(a.sum(-1), n.sum(-1))


class Child(Parametric):
    """Weights ``Dirichlet(concentration * exp(base))`` over the atoms of a parent measure.

    In every method, ``base`` holds the log weights of each group's parent, shaped as ``counts``.
    """

    event_dims = {"concentration": 0}

    def __init__(self, concentration: Array) -> None:
        self.concentration = concentration

    @property
    def total(self) -> Array:
        """The sum of a group's Dirichlet parameters."""
        return jnp.asarray(self.concentration)

    def _log_shared(self, base: LogWeights) -> Array:
        """The part of the log parameters that comes from the parent."""
        return jnp.maximum(jnp.log(self.concentration)[..., None] + base, LOG_FLOOR)

    def _log_parameters(self, base: LogWeights) -> Array:
        return self._log_shared(base)

    def require_dirichlet(self) -> None:
        """A subclass whose weights have another law raises an error here."""

    def parameters(self, base: LogWeights) -> Array:
        """The Dirichlet parameters of each group, shaped as ``base``."""
        self.require_dirichlet()
        return jnp.exp(self._log_parameters(base))

    def log_weights(
        self, sample: Sample, base: LogWeights, counts: AtomCounts | None
    ) -> LogWeights:
        """Make the latent site of the weights given ``counts``, or ``None`` for the prior."""
        pairs, void = GammaPairs(self._log_parameters(base), counts), jnp.isneginf(base)
        logits = pairs.logits(sample("raw_weights", pairs))
        logits = jnp.where(void, np.finfo(np.float32).min, logits)
        return jnp.where(void, -jnp.inf, jax.nn.log_softmax(logits))

    def realize(
        self, sample: Sample, base: LogWeights, evidence: AtomCounts | Seated | None
    ) -> tuple[LogWeights, Array | None]:
        """The log weights, and whatever else :meth:`seating_base` needs of the latent site."""
        counts = evidence.counts if isinstance(evidence, Seated) else evidence
        return self.log_weights(sample, base, counts), None

    def draw_log_weights(self, key: Key, base: LogWeights, counts: AtomCounts) -> LogWeights:
        """Draw the weights given ``counts``, without the coordinates of a latent site."""
        logits = log_gamma(key, self.parameters(base) + counts)
        return jax.nn.log_softmax(jnp.where(jnp.isneginf(base), -jnp.inf, logits))

    def mean_log_weights(
        self, base: LogWeights, counts: AtomCounts, tables: AtomCounts | None = None
    ) -> LogWeights:
        """The log of the mean weights given ``counts``, and ``tables`` if they matter."""
        logits = jnp.where(jnp.isneginf(base), -jnp.inf, jnp.log(self.parameters(base) + counts))
        return logits - logsumexp(logits, -1, keepdims=True)

    def log_prob_counts(self, base: LogWeights, counts: AtomCounts) -> Array:
        """The log probability of ``counts`` given their total, with the weights integrated out."""
        cells = jnp.where(counts > 0, log_multichoose(self.parameters(base), counts), 0.0)
        return cells.sum(-1) - log_multichoose(self.total, counts.sum(-1))

    def seating_base(self, key: Key, base: LogWeights, counts: AtomCounts, state: Array) -> Array:
        """The ``base`` for :meth:`draw_tables`, given which the cells are independent."""
        return base

    def guess_seating_base(self, base: LogWeights, counts: AtomCounts) -> Array:
        """As :meth:`seating_base`, but from these arguments alone, for a proposal of tables."""
        return base

    def draw_tables(self, key: Key, base: LogWeights, counts: AtomCounts) -> AtomCounts:
        """Draw how many tables the customers in ``counts`` occupy: the draws from the parent."""
        return tables.draw_tables(key, self.parameters(base), counts)

    def least_tables(self, counts: AtomCounts) -> AtomCounts:
        return jnp.minimum(counts, 1.0)

    def expected_tables(self, base: LogWeights, counts: AtomCounts) -> AtomCounts:
        return tables.expected_tables(self.parameters(base), counts)

    def log_prob_tables(self, num_tables: Array, num_draws: Array | np.ndarray) -> Array:
        """The log likelihood of the concentration, given each group's numbers of tables and draws.

        The weights are integrated out, and factors that do not involve the parameters are dropped.
        """
        return num_tables * jnp.log(self.concentration) - log_multichoose(self.total, num_draws)

    def log_prob_seating(self, tables: AtomCounts, counts: AtomCounts) -> Array:
        """:meth:`log_prob_tables`, from the tables and counts of every atom."""
        return self.log_prob_tables(tables.sum(-1), counts.sum(-1))

    def log_prob_totals(self, tables: AtomCounts, counts: AtomCounts) -> Array:
        """By group, what the sums over all the atoms add to :meth:`log_prob_cells`."""
        return -log_multichoose(self.total, counts.sum(-1))

    def log_prob_cells(self, base: LogWeights, tables: AtomCounts, counts: AtomCounts) -> Array:
        """By group, the atoms' part of the log acceptance ratio when tables are drawn afresh.

        A move proposes the tables from their law given ``base``, a guess at the parent's weights.
        Their target density over that proposal's is then the probability of ``counts`` given
        ``base``, divided by the probability of drawing the tables' atoms from ``base``. This is the
        log of the factors of that ratio which belong to single atoms.
        """
        shares = self._log_shared(base) - jnp.log(self.concentration)[..., None]
        cells = log_multichoose(self.parameters(base), counts)
        return jnp.where(counts > 0, cells - tables[..., : base.shape[-1]] * shares, 0.0).sum(-1)
