"""The variational law of a spatial process's weights, given expected counts.

In the exact model an atom has no weight outside its region. But expected counts are rarely zero,
and a weight of zero could never grow again. So the fit is to a relaxed model, in which a row may
*stray* outside its atom's region at a small fraction of the weight, and each of the K atoms has the
mass ``Gamma(total mass / K)``. This relaxation is this package's own. ``process`` defines ``u`` and
the regions' rates.
"""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, gammaln, logsumexp, xlogy

from numpyro_bnp.models.spatial.masses import outside
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import floored, log_gamma_peak, log_multichoose, safe_log
from numpyro_bnp.types import AtomCounts, LogWeights, PerAtom, Scalar

# Outside its region, an atom's weight is multiplied by this factor. The approximation improves as
# it falls, but regions then grow less readily. A stray row pays about seven nats.
_LOG_STRAY_FACTOR = np.log(1e-3)
# How often u and the laws of the regions are updated in turn. Every step of a fit pays for them.
_ROUNDS = 4
# Each update of u stops once its relative change is this small, which float32 can still reach, or
# else after this many iterations.
_TOLERANCE, _MOST_SCALINGS = 1e-4, 200


def _log_prior(
    masses: Annotated[Array, "regions"], log_rates: Annotated[Array, "regions"], size: int
) -> Annotated[Array, "regions"]:
    """The unnormalised log probability that an empty atom lives in each region."""
    return safe_log(masses / masses.sum()) - masses.sum() / size * log_rates


class Relaxation(NamedTuple):
    """The fitted means of ``u`` and of the log weights, and the law of each atom's region."""

    u: Annotated[Array, "indices"]
    log_rates: Annotated[Array, "regions"]
    sizes: PerAtom  #: the counts, summed over the indices
    #: The log likelihood of each region for each atom's counts, shifted so that its largest is 0.
    fits: Annotated[Array, "atoms regions"]
    log_prior: Annotated[Array, "regions"]  #: the unnormalised log probabilities for an empty atom
    #: The probability that the atom's region holds the index.
    alive: Annotated[Array, "indices atoms"]
    log_weights: LogWeights  #: their means, shaped (indices, atoms)
    constant: Scalar  #: the part of the labels' log probability that does not depend on the masses

    @property
    def log_probs(self) -> Annotated[Array, "atoms regions"]:
        """The log probability that each atom lives in each region."""
        return jax.nn.log_softmax(self.log_prior + self.fits)

    def log_prob_masses(self, masses: Annotated[Array, "regions"]) -> Scalar:
        """The part of the labels' log probability that depends on the masses.

        The atoms' regions and the common scale of ``u`` are integrated out.
        """
        total, size = masses.sum(), len(self.sizes)
        regions = logsumexp(_log_prior(masses, self.log_rates, size) + self.fits, 1)
        scale = log_gamma_peak(total + self.sizes.sum()) - log_gamma_peak(total)
        return (regions + log_multichoose(total / size, self.sizes)).sum() + scale

    def merge_gains(self, i: Scalar) -> PerAtom:
        """What the regions add to the log prior of joining cluster ``i`` to each of the others."""
        ratios = self.fits[i] - logsumexp(self.log_prior + self.fits[i])
        return logsumexp(self.log_probs + ratios, 1) + logsumexp(self.log_prior)


def _scale(
    u: Annotated[Array, "indices"],
    alive: Annotated[Array, "indices atoms"],
    counts: AtomCounts,
    total: Scalar,
) -> tuple[Array, Array]:
    """Solve for ``u`` and the mean mass of each index, given where the atoms are alive.

    This alternates, as Sinkhorn's matrix scaling does, between the atoms' masses that match their
    counts and the ``u`` that matches the indices' counts.
    """
    rows, shapes = counts.sum(1), counts.sum(0) + total / counts.shape[1]

    def step(carry: tuple) -> tuple:
        i, u, *_ = carry
        masses = shapes / (1 + matmul(u, alive))
        totals = floored(matmul(alive, masses) * (total / masses.sum()))
        new = rows / totals
        return i + 1, new, totals, (jnp.abs(new - u) > _TOLERANCE * u).any()

    def unsettled(carry: tuple) -> Scalar:
        i, *_, changed = carry
        return changed & (i < _MOST_SCALINGS)

    _, u, totals, _ = lax.while_loop(unsettled, step, (0, u, u, jnp.array(True)))
    return u, totals


@jax.jit
def relax(
    masses: Annotated[Array, "regions"],
    membership: Annotated[Array, "indices regions"],
    counts: AtomCounts,
    row_counts: AtomCounts,
) -> Relaxation:
    """Fit the relaxed model, by updating ``u`` and the laws of the atoms' regions in turn.

    :param row_counts: the rows behind ``counts``, which in a hierarchy are counts of tables. An
        atom's penalty for straying follows the share of its rows that stray. The share of its
        tables would be too harsh, as a single stray word opens a whole table.
    """
    masses, counts, row_counts = lax.stop_gradient((masses, counts, row_counts))
    holds, sizes, rows = membership.astype(float), counts.sum(0), counts.sum(1)
    total, strays = masses.sum(), outside(membership, counts)
    shapes = sizes + total / len(sizes)
    spread_as_rows = row_counts / floored(row_counts.sum(0)) * sizes
    penalties = _LOG_STRAY_FACTOR * outside(membership, spread_as_rows)

    def step(_: Array, carry: tuple) -> tuple:
        u, alive = carry[:2]
        u, totals = _scale(u, alive, counts, total)
        log_rates, rates = jnp.log1p(matmul(u, holds)), 1 + matmul(u, alive)
        # A stray row is scored at the atom's present rate, not the candidate region's. Otherwise a
        # region with a low rate would gain from rows that it does not hold.
        fits = penalties - strays * jnp.log(rates)[:, None] - (sizes[:, None] - strays) * log_rates
        fits = jnp.where(masses > 0, fits, -jnp.inf)
        logits = _log_prior(masses, log_rates, len(sizes)) + (fits - fits.max(1, keepdims=True))
        # An atom adds to the mass of an index in so far as it has rows there, even stray ones.
        # Otherwise every row of an index could stray, and normalising would cancel the penalty.
        seen = jnp.minimum(counts / floored(u[:, None] * shapes / rates), 1.0)
        alive = jnp.maximum(matmul(holds, jax.nn.softmax(logits - log_rates).T), seen)
        return u, alive, totals, log_rates, fits, _LOG_STRAY_FACTOR - jnp.log(rates)

    # Only the first two are read. The rest have the shapes of what a step returns.
    start = rows / total, jnp.minimum(counts, 1.0), rows, masses, strays, sizes
    u, _, totals, log_rates, fits, prices = lax.fori_loop(0, _ROUNDS, step, start)
    log_prior, peaks = _log_prior(masses, log_rates, len(sizes)), fits.max(1)
    fits -= peaks[:, None]
    probs = jax.nn.softmax(log_prior + fits)
    alive = jnp.minimum(matmul(holds, probs.T), 1.0)
    log_weights = (1 - alive) * prices - matmul(holds * log_rates, probs.T)
    log_weights += digamma(shapes) - jnp.log(totals)[:, None]
    constant = (peaks + gammaln(sizes + 1)).sum() + (rows - xlogy(rows, totals)).sum()
    return Relaxation(u, log_rates, sizes, fits, log_prior, alive, log_weights, constant)
