"""The spatial normalized gamma process of Rao and Teh (2009).

Normalising divides each index's weights by their total, which ties all the regions together. An
auxiliary gamma variable ``u`` for each index removes that division, as James, Lijoi and Prünster
(2009) do for a single normalised measure. Given ``u``, a region's atoms are a gamma process whose
*rate* is 1 plus the sum of ``u`` over its indices, and the clusters are independent.
``docs/methods/spatial.md`` derives the formulas. All counts here are shaped (indices, atoms).
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.scipy.special import gammaln, logsumexp
from jax.typing import ArrayLike

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.augmented import Augmented
from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.protocols.process import Weights
from numpyro_bnp.core.protocols.proposals import Proposer
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.data import checks
from numpyro_bnp.models.spatial import masses as ops
from numpyro_bnp.models.spatial.gamma import check_masses, check_membership
from numpyro_bnp.models.spatial.moves import DrawRegions, RegionSplitMerge, SortBySize
from numpyro_bnp.models.spatial.proposals import RegionEdits
from numpyro_bnp.models.spatial.region_sticks import (
    AtomEvidence,
    RegionSticks,
    UnorderedSticks,
    regions_in_turn,
)
from numpyro_bnp.models.spatial.relaxation import Relaxation, relax
from numpyro_bnp.ops.draws import categorical, log_gamma, open_uniform
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.types import AtomCounts, Input, Key, Options, Order, PerAtom, Scalar, Shape

# These bear only on how fast u mixes. A sweep makes this many Metropolis steps on its scale, which
# cost little beside the rest. A step's width is log-uniform over this range of its log, from 0.08
# to 4.5, as the best width depends on how many clusters cross the region's border.
_RESCALINGS = 4
_LEAST_LOG_WIDTH, _MOST_LOG_WIDTH = -2.5, 1.5


class Auxiliary(NamedTuple):
    """The variables that a Gibbs sweep keeps while the weights are integrated out."""

    log_u: Annotated[Array, "indices"]  #: ``-inf`` at an index with no rows
    regions: PerAtom  #: the region in which each atom lives


#: What an engine knows of the weights: the counts, and the auxiliary variables or their relaxation.
_Evidence: TypeAlias = tuple[AtomCounts, Auxiliary | Relaxation]


class SpatialNormalizedGammaProcess(Augmented[Auxiliary, Relaxation]):
    r"""Dependent Dirichlet processes for times or places, whose clusters each live in a region.

    An *index* is a time or a place, and a *region* is a set of indices. Each region :math:`r` has
    an independent gamma process :math:`\Gamma_r`. The measure at index :math:`t` is the normalised
    sum over the regions that hold it :cite:p:`rao2009`:

    .. math::

        \Gamma_r \sim \mathrm{GammaProcess}(m_r H), \quad
        G_t \propto \sum_r M_{tr} \Gamma_r.

    So :math:`G_t` is a Dirichlet process with the concentration ``membership[t] @ masses``, and it
    shares atoms with the indices that share its regions. ``numpyro_bnp.regions`` builds both
    arguments. The measure has weights shaped ``(indices, truncation)``, records each atom's region
    as ``<name>_regions``, and cannot be in a plate. Gradient-based engines give each region its own
    atoms, so they need a truncation of several times the number of regions.

    :param masses: :math:`m_r \ge 0`, shaped ``(regions,)``. They may depend on latent sites, and
        may be zero.
    :param membership: the booleans :math:`M_{tr}`, shaped ``(indices, regions)``. Each index must
        be in a region of positive mass.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.

    **Example**

    >>> import numpy as np
    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> masses, membership = bnp.regions.windows([0.0, 1.0, 2.0], half_width=1.0)
    >>> time = np.array([0, 0, 1, 1, 1, 2, 2, 2])  # the index of each row
    >>> def model(y=None):
    ...     process = bnp.SpatialNormalizedGammaProcess(2.0 * masses, membership, base)
    ...     G = bnp.measure("G", process, truncation=20)
    ...     with numpyro.plate("rows", len(time)):
    ...         numpyro.sample("y", bnp.Mixture(G[time]), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["G_weights"].shape, draws["y"].shape
    ((100, 3, 20), (100, 8))
    """

    event_dims = {"masses": 1, "membership": 1}
    regional, auxiliary_name = True, "regions"

    def __init__(self, masses: Input, membership: Input, base: Any) -> None:
        owner = type(self).__name__
        self.masses = check_masses(owner, masses)
        self.membership = check_membership(f"{owner}: membership", membership, len(self.masses))
        if self.membership.ndim != 2 or not len(self.membership):
            raise ValueError(
                f"{owner}: membership must be shaped (indices, regions), but has shape "
                f"{self.membership.shape}."
            )
        if not checks.is_traced(self.membership):
            usable = True if checks.is_traced(self.masses) else np.asarray(self.masses) > 0
            covered = (np.asarray(self.membership) & usable).any(1)
            if not covered.all():
                raise ValueError(
                    f"{owner}: index {covered.argmin()} is in no region of positive mass. Add a "
                    "region that holds it to membership, or remove its row."
                )
        super().__init__(base)

    def realize(
        self, name: str, sample: Sample, shape: Shape, evidence: _Evidence | None
    ) -> Weights:
        size, membership = shape[-1], jnp.asarray(self.membership)
        law = UnorderedSticks(name, self.masses, size, membership, self._posterior(evidence))
        _, log_masses, regions = law.decode(sample("raw_weights", law))
        usable = membership & (jnp.asarray(self.masses) > 0)
        alive = usable[:, regions]
        # An index to which the truncation left no atom of its own borrows all the atoms.
        alive |= ~alive.any(1, keepdims=True)
        log_weights = jax.nn.log_softmax(jnp.where(alive, log_masses, -jnp.inf))
        log_weights = jnp.where(usable.any(1, keepdims=True), log_weights, -jnp.inf)
        # Where the regions are fixed in turn, the last atom of each takes its truncated mass.
        fixed = (regions == regions_in_turn(len(self.masses), size)).all()
        last = np.arange(size)[::-1] < jnp.where(fixed, len(self.masses), 1)
        return Weights(log_weights, {"regions": regions}, last)

    def _posterior(self, evidence: _Evidence | None) -> AtomEvidence | None:
        """Put either engine's evidence in the form that :class:`UnorderedSticks` takes."""
        if evidence is None:
            return None
        counts, given = evidence
        if isinstance(given, Auxiliary):
            log_u, regions = given
            logits = jnp.where(regions[:, None] == np.arange(len(self.masses)), 0.0, -jnp.inf)
            return self.within(counts, regions).sum(0), logits, self._log_rates(log_u)
        return (counts * given.alive).sum(0), given.log_probs, given.log_rates

    def relax(self, counts: AtomCounts, rows: AtomCounts) -> Relaxation:
        return relax(jnp.asarray(self.masses), jnp.asarray(self.membership), counts, rows)

    def log_prob_relaxed(self, relaxed: Relaxation) -> Scalar:
        return relaxed.log_prob_masses(jnp.asarray(self.masses))

    def start_auxiliary(self, counts: AtomCounts, rows: AtomCounts, options: Options) -> Auxiliary:
        """Start ``u`` from the variational fit, and the regions as ``init_regions`` says.

        - ``"likeliest"`` takes each cluster's most probable region under that fit.
        - ``"widest"`` takes the widest of the regions that leave out the fewest of its rows.
        - ``"narrowest"`` takes, of the narrowest regions that hold any of its rows, the one that
          holds the most.
        """
        relaxed, widths = self.relax(counts, rows), self.membership.sum(0)
        kind = options["init_regions"]
        lost = jnp.where(self.masses > 0, ops.outside(self.membership, rows), jnp.inf)
        if kind == "widest":
            scores = jnp.where(lost <= lost.min(1, keepdims=True), widths, -jnp.inf)
        elif kind == "narrowest":
            holds_a_row = lost < rows.sum(0)[:, None] - 0.5
            widths = jnp.where(holds_a_row, widths, jnp.inf)
            scores = jnp.where(widths <= widths.min(1, keepdims=True), -lost, -jnp.inf)
        else:
            scores = relaxed.log_probs
        return Auxiliary(jnp.log(relaxed.u), jnp.argmax(scores, 1).astype(jnp.int32))

    def _log_rates(self, log_u: Annotated[Array, "indices"]) -> Annotated[Array, "regions"]:
        """For each region, the log of 1 plus the sum of ``u`` over its indices."""
        return jax.nn.softplus(ops.log_sums(self.membership.T, log_u))

    def possible_counts(self, counts: AtomCounts, auxiliary: Auxiliary) -> AtomCounts:
        """The counts, without any rows that lie outside the region that their atom now has."""
        return self.within(counts, auxiliary.regions)

    def renumber_auxiliary(self, auxiliary: Auxiliary, order: Order) -> Auxiliary:
        return auxiliary._replace(regions=auxiliary.regions[order[0]])

    def within(self, counts: AtomCounts, regions: PerAtom) -> AtomCounts:
        """The counts, without the rows that lie outside their atom's region."""
        return jnp.where(jnp.asarray(self.membership)[:, regions], counts, 0.0)

    def draw_auxiliary(self, key: Key, sites: list[Array], counts: AtomCounts) -> Auxiliary:
        """Draw ``u`` from its conditional given the weights, and then apply :meth:`_rescale`.

        Each ``u`` is a gamma variable whose shape is its index's count, and whose rate is the total
        mass of the regions that hold the index.
        """
        law, (gamma_key, key) = RegionSticks("", self.masses, counts.shape[1]), split_key(key)
        totals, _, regions = law.decode(sites[0])
        counts = self.within(counts, regions)
        rows = counts.sum(1)
        # The data depend only on ratios of masses, so the grand total is drawn from its prior.
        gammas = log_gamma(gamma_key, jnp.append(rows, jnp.sum(self.masses)))
        log_u = gammas[:-1] - gammas[-1] - ops.log_sums(self.membership, jax.nn.log_softmax(totals))
        shapes = self.masses + jax.ops.segment_sum(counts.sum(0), regions, len(totals))
        log_u = self._rescale(key, jnp.where(rows > 0, log_u, -jnp.inf), rows, shapes)
        return Auxiliary(log_u, regions)

    def _rescale(
        self,
        key: Key,
        log_u: Annotated[Array, "indices"],
        rows: Annotated[Array, "indices"],
        shapes: Annotated[Array, "regions"],
    ) -> Annotated[Array, "indices"]:
        """Metropolis steps that each multiply ``u`` by one factor throughout a random region.

        Where few clusters cross a region's border, ``u`` and the masses there pin each other down,
        so that Gibbs draws barely change their common scale. These steps have the masses integrated
        out. Each is a symmetric shift of ``log u``, in a region chosen without regard to ``u``, so
        the ratio is that of the densities of ``log u``. They are this package's own, and are
        nearest to the scale moves of Liu and Sabatti (2000).

        :param rows: the total count of each index.
        :param shapes: each region's prior mass plus the counts of its atoms.
        """
        membership, u = jnp.asarray(self.membership), open_uniform(key, (4, _RESCALINGS))
        blocks = membership.T[categorical(u[0], safe_log(self.masses)[:, None])]
        widths = jnp.exp(_LEAST_LOG_WIDTH + (_MOST_LOG_WIDTH - _LEAST_LOG_WIDTH) * u[2])
        shifts = (2 * u[1] - 1) * widths

        def step(log_u: Annotated[Array, "indices"], x: tuple) -> tuple[Array, None]:
            block, shift, accept = x
            shares = jnp.exp(ops.log_sums(membership.T & block, log_u) - self._log_rates(log_u))
            changes = jnp.log1p(jnp.expm1(shift) * shares)
            log_ratio = shift * (rows * block).sum() - (shapes * changes).sum()
            return log_u + jnp.where(block & (jnp.log(accept) < log_ratio), shift, 0.0), None

        return lax.scan(step, log_u, (blocks, shifts, u[3]))[0]

    def _log_factors(
        self, counts: AtomCounts, log_u: Annotated[Array, "indices"]
    ) -> tuple[PerAtom, Annotated[Array, "atoms regions"]]:
        """The log of each cluster's factor in the joint probability, were it in each region.

        It comes in two parts: a large one that is the same in all regions, and the remainder, which
        is ``-inf`` where a region leaves out some of the cluster's rows. Keeping them apart stops
        rounding from swamping the differences between regions.
        """
        log_rates, sizes = self._log_rates(log_u), counts.sum(0)
        covers = (ops.outside(self.membership, counts) == 0) & (self.masses > 0)
        least = jnp.where(covers, log_rates, log_rates.max()).min(1)
        fits = safe_log(self.masses) - sizes[:, None] * (log_rates - least[:, None])
        cells = jnp.where(counts > 0, counts * (log_u[:, None] - least) - gammaln(counts + 1), 0.0)
        return cells.sum(0) + gammaln(jnp.maximum(sizes, 1.0)), jnp.where(covers, fits, -jnp.inf)

    def _log_clusters(
        self, counts: AtomCounts, auxiliary: Auxiliary, summed: ArrayLike
    ) -> tuple[PerAtom, PerAtom]:
        """The two parts of :meth:`_log_factors`, at each atom's own region or summed over all."""
        constants, fits = self._log_factors(counts, auxiliary.log_u)
        own = jnp.take_along_axis(fits, auxiliary.regions[:, None], 1)[:, 0]
        varying = jnp.where(summed, logsumexp(fits, 1), own)
        return constants, jnp.where(counts.any(0), varying, 0.0)

    def log_prob_clusters(
        self, counts: AtomCounts, auxiliary: Auxiliary, summed: ArrayLike
    ) -> Array:
        """Parts that sum to the log probability of ``counts``, up to a constant.

        :param summed: for each atom, whether its region is summed out.
        """
        constants, varying = self._log_clusters(counts, auxiliary, summed)
        return jnp.concatenate([constants + varying, jnp.log(jnp.maximum(counts.sum(1), 1.0))])

    def log_prob_augmented(
        self, counts: AtomCounts, auxiliary: Auxiliary, options: Options
    ) -> Array:
        """Parts that sum to the log likelihood of the masses, up to a constant.

        The regions are summed out if ``DrawRegions`` will redraw them once the masses have moved.
        """
        summed = "region" in options["region_moves"]
        rest = -self.masses * self._log_rates(auxiliary.log_u)
        return jnp.concatenate([self._log_clusters(counts, auxiliary, summed)[1], rest])

    def draw_regions(
        self, key: Key, counts: AtomCounts, auxiliary: Auxiliary, which: PerAtom
    ) -> Auxiliary:
        """Draw the regions of the atoms that ``which`` marks from their conditionals."""
        logits = self._log_factors(counts, auxiliary.log_u)[1]
        drawn = random.categorical(sampler_key(key), logits).astype(jnp.int32)
        return auxiliary._replace(regions=jnp.where(which, drawn, auxiliary.regions))

    @classmethod
    def moves(cls, root: str, structure: Structure, options: Options) -> Sequence[Move]:
        wanted = options["region_moves"]
        return SortBySize(), RegionSplitMerge(options["split_merge"], wanted), DrawRegions(wanted)

    @classmethod
    def proposers(cls, root: str, structure: Structure) -> Sequence[Proposer]:
        return (RegionEdits(structure, root),)
