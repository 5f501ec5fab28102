"""The weights and tables of a Pitman-Yor process whose base is a measure (Teh 2006).

With concentration ``a`` and discount ``d``, the weights are normalised masses. Before the sum of
the masses tilts their law by its power ``-a``, they are independent and stable of index ``d``, each
run for as long as the parent's weight (Pitman and Yor 1997). So no further truncation enters.
``docs/methods/hierarchies.md`` derives the updates.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.ordered import OrderedFields
from numpyro_bnp.core.protocols.child import LOG_FLOOR, Child, Seated
from numpyro_bnp.models.discounted import stable, stirling
from numpyro_bnp.ops.draws import invert, log_gamma, open_uniform
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.ops.special import gammaln, log_multichoose, log_rising
from numpyro_bnp.types import AtomCounts, Key, LogWeights, Shape

#: A smaller discount counts as this one, since masses are powers ``1 / discount``, which magnify
#: rounding errors as much. It bears on exactness, but so small a discount is all but Dirichlet.
LEAST_DISCOUNT = 1e-3
# The rate and the tables are drawn from one key. The tables fold in the numbers of cells, so the
# rate folds in a number that no cell has.
_NOT_A_CELL = 2**31 - 1


class StableMasses(OrderedFields, Distribution):
    """Real coordinates of the masses, given ``seated`` counts and tables, or else of their prior.

    A coordinate is the log of the parent's weight over the mass to the power ``d``, less a shift
    that puts it near zero. ``a`` and ``d`` have a last axis of length one.
    """

    pytree_data_fields = ("base", "a", "d", "seated")
    support = constraints.real_vector

    def __init__(self, base: LogWeights, a: Array, d: Array, seated: Seated | None) -> None:
        self.base, self.a, self.d, self.seated = jnp.maximum(base, LOG_FLOOR), a, d, seated
        super().__init__(base.shape[:-1], base.shape[-1:], validate_args=False)

    @property
    def _shift(self) -> Array:
        return (1 - self.d) * jnp.log1p(jnp.abs(self.a / self.d + 1) * jnp.exp(self.base))

    @jax.jit
    def log_masses(self, value: Array) -> Array:
        return (self.base - self._shift - value) / self.d

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        """Given a gamma time, a mass is a gamma variable for its tables plus a tilted stable."""
        first_key, gamma_key, stable_key = split_key(key, 3)
        shape, d = self.shape(sample_shape), self.d
        counts, tables = (jnp.broadcast_to(x, shape) for x in self.seated or (0.0, 0.0))
        # A group with no customers is given one from the parent, since ``a`` may be negative.
        first = invert(open_uniform(first_key, (*shape[:-1], 1)), jnp.exp(self.base))
        added = (first[..., None] == np.arange(shape[-1])) & (counts.sum(-1, keepdims=True) == 0)
        counts, tables = counts + added, tables + added
        cell_shapes = jnp.where(counts > 0, counts - d * tables, 1.0)
        time_shape = self.a / d + jnp.maximum(tables.sum(-1, keepdims=True), 1)
        gammas = log_gamma(gamma_key, jnp.concatenate([cell_shapes, time_shape], -1))
        log_times = self.base + gammas[..., -1:]
        fresh = stable.draw_tilted(stable_key, log_times, d)
        log_masses = jnp.where(counts > 0, jnp.logaddexp(fresh, gammas[..., :-1]), fresh)
        return log_times - d * log_masses - self._shift

    def log_prob(self, value: Array) -> Array:
        if self.seated is not None:
            raise NotImplementedError("The masses can be drawn given tables, but not scored.")
        a, d = self.a, self.d
        log_sum = logsumexp(self.log_masses(value), -1, keepdims=True)
        tilt = jnp.where(a > -d, gammaln(a + 1) - gammaln(a / d + 1) - a * log_sum, -jnp.inf)
        return stable.log_density(value + self._shift, d).sum(-1) + tilt[..., 0]


class DiscountedChild(Child):
    """A Pitman-Yor process over the atoms of a parent measure.

    A *cell* is one group's draws of one atom, and each draw is a *customer*. A group's cells depend
    on one another through their total number of tables. An auxiliary variable, the group's *rate*,
    makes them independent: given it, a cell of ``n`` customers has ``t`` tables with probability
    proportional to ``S(n, t) (rate * parent's weight) ** t``, where ``S`` is a Stirling number.

    The rate is ``d (gamma variable / sum of the masses) ** d``, so the measure keeps the log of
    that sum as its ``seating_state``.

    Drawing the tables given the rate is this package's own construction. It is a case of data
    augmentation (Tanner and Wong 1987) for the seating of Teh (2006).
    """

    event_dims = {"concentration": 0, "discount": 0}

    def __init__(self, concentration: Array, discount: Array) -> None:
        self.concentration, self.discount = concentration, discount

    @property
    def _parameters(self) -> tuple[Array, Array]:
        """The concentration and the discount, each with a last axis for the atoms."""
        d = jnp.where(self.discount < 0, jnp.nan, jnp.maximum(self.discount, LEAST_DISCOUNT))
        return jnp.asarray(self.concentration)[..., None], d[..., None]

    @property
    def total(self) -> Array:
        """About how many customers it takes to outweigh the parent. Only proposals read it."""
        return (self.concentration + self.discount) / (1 - self.discount)

    def require_dirichlet(self) -> NoReturn:
        raise ValueError(
            "NaturalSVI has no step for a PitmanYorProcess with a discount over a measure, because "
            "its weights are not Dirichlet given the counts. Use numpyro_bnp.fit or AutoGibbs, or "
            "DirichletProcess for that level."
        )

    def realize(
        self, sample: Sample, base: LogWeights, evidence: AtomCounts | Seated | None
    ) -> tuple[LogWeights, Array]:
        if evidence is not None and not isinstance(evidence, Seated):  # the start of a chain
            evidence = Seated(evidence, self.expected_tables(base, evidence))
        masses, void = StableMasses(base, *self._parameters, evidence), jnp.isneginf(base)
        log_masses = masses.log_masses(sample("raw_weights", masses))
        log_weights = jax.nn.log_softmax(jnp.where(void, np.finfo(np.float32).min, log_masses))
        return jnp.where(void, -jnp.inf, log_weights), logsumexp(log_masses, -1, keepdims=True)

    def mean_log_weights(
        self, base: LogWeights, counts: AtomCounts, tables: AtomCounts | None = None
    ) -> LogWeights:
        a, d = self._parameters
        tables = self.expected_tables(base, counts) if tables is None else tables
        total, some = counts.sum(-1, keepdims=True), tables.sum(-1, keepdims=True) >= 1
        shares = counts - d * tables + (a + d * tables.sum(-1, keepdims=True)) * jnp.exp(base)
        return jnp.where(some, jnp.log(shares / (a + total)), base)

    def expected_tables(self, base: LogWeights, counts: AtomCounts) -> AtomCounts:
        """A guess, which treats each cell as a restaurant of its own. No exact step rests on it."""
        a, d = self._parameters
        own, later = jnp.maximum(a, 0) * jnp.exp(base), jnp.maximum(counts - 1, 0)
        growth = log_rising(own + 1 + later, d) - log_rising(own + 1, d)
        return jnp.minimum(counts, 1 + (own / d + 1) * jnp.expm1(growth))

    def seating_base(self, key: Key, base: LogWeights, counts: AtomCounts, state: Array) -> Array:
        a, d = self._parameters
        num_draws = jnp.maximum(counts.sum(-1, keepdims=True), 1)
        log_sum = log_gamma(fold_in(key, _NOT_A_CELL), a + num_draws)
        return jnp.maximum(base, LOG_FLOOR) + jnp.log(d) + d * (log_sum - state)

    def guess_seating_base(self, base: LogWeights, counts: AtomCounts) -> Array:
        (a, d), tables = self._parameters, self.expected_tables(base, counts)
        num_tables = jnp.maximum(tables.sum(-1, keepdims=True), 1)
        return jnp.maximum(base, LOG_FLOOR) + jnp.log(a + d * num_tables)

    def draw_tables(self, key: Key, base: Array, counts: AtomCounts) -> AtomCounts:
        return stirling.draw_tables(key, counts, base, self._parameters[1])

    def _log_prob_sums(self, tables: AtomCounts, counts: AtomCounts) -> Array:
        """The log factor of ``T`` tables and ``N`` customers, times ``(N - 1)! / (T - 1)!``."""
        a, d = (x[..., 0] for x in self._parameters)
        opened, joined = (jnp.maximum(x.sum(-1) - 1, 0) for x in (tables, counts))
        log_prob = opened * jnp.log(d) + log_multichoose(a / d + 1, opened)
        log_prob -= log_multichoose(a + 1, joined)
        return jnp.where((a > -d) & (d < 1), log_prob, -jnp.inf)

    def log_prob_seating(self, tables: AtomCounts, counts: AtomCounts) -> Array:
        cells = stirling.log_stirling(counts, tables, self._parameters[1])
        return cells.sum(-1) + self._log_prob_sums(tables, counts)

    def log_prob_totals(self, tables: AtomCounts, counts: AtomCounts) -> Array:
        num_tables, num_draws = (jnp.maximum(x.sum(-1), 1) for x in (tables, counts))
        return self._log_prob_sums(tables, counts) + gammaln(num_tables) + jnp.log(num_draws)

    def log_prob_cells(self, base: Array, tables: AtomCounts, counts: AtomCounts) -> Array:
        return (stirling.log_normalizers(counts, base, self._parameters[1]) - tables * base).sum(-1)
