"""Splits, merges and births of clusters whose atoms have no conjugate form.

Three atoms are fitted side by side: one for each side of the split, and one for their union. The
fits read the rows and the anchors, but not the present atoms or labels, so they are the same in
both directions. The atoms are then drawn from the normal approximations that the fits end in.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.core import kernels
from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.moves import Clock
from numpyro_bnp.core.reseat import reseat
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.types import Key, PerAtom, PerRow, Scalar
from numpyro_bnp.models.mixture.allocation import Queue, log_anchor_odds, partner_probs
from numpyro_bnp.models.mixture.laplace import Laplace, expand
from numpyro_bnp.models.mixture.rows import Assignment, MixtureRows
from numpyro_bnp.models.mixture.seeds import features
from numpyro_bnp.models.mixture.split_merge import SplitMerge, draw_order
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import fold_rows, pick, select, take_rows
from numpyro_bnp.ops.draws import invert, open_uniform
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import betaln

#: The most numbers in an atom. The cost of a Newton step grows as their square or cube.
MOST_COORDINATES = 32
# After the first of these Newton steps, the rows are reweighted by the fits, as in EM. After the
# second, they take their sides. After the third, the atoms are drawn.
_REWEIGHT, _DIVIDE, _DRAW = 6, 11, 14
# This share of splits ignores the data, which lets clusters that overlap merge.
_BLIND_PROBABILITY = 0.2
# The work on a row is counted as this many numbers, so that a chunk is short.
_WIDTH = 2**12


class _Fits(NamedTuple):
    laws: Laplace  #: of side 0, side 1 and their union
    shares: PerRow  #: by place in the queue, the weight of side 1; in the end, the side
    log_prob: Scalar  #: of the sides, under the proposal
    points: Annotated[Array, "3 coordinates"]  #: the last that were scored
    scores: Annotated[Array, "3 places"]  #: each row's log likelihood at those points
    priors: Annotated[Array, "3"]


def _first_shares(u: Scalar, rows: Rows, queue: Queue) -> PerRow:
    """Side 1 starts as the rows nearer to its anchor. In half the attempts they must be much
    nearer, which proposes the birth of a small cluster."""
    x = jnp.where((jnp.arange(rows.size) < queue.length)[:, None], features(rows), jnp.nan)
    distances = jnp.nansum(jnp.square((x - x[:2, None]) / jnp.nanstd(x, 0)), 2)
    nearer = distances[1] < jnp.minimum(2 * u, 1.0) ** 2 * distances[0]
    return nearer.at[:2].set(np.array([False, True])).astype(float)


def _take_sides(u: PerRow, queue: Queue, log_odds: PerRow) -> tuple[PerRow, Scalar]:
    """The sides, drawn or given, and their log probability. ``u`` has two draws to spare."""
    places = jnp.arange(len(log_odds))
    drawn = u[2:] < jnp.where(u[0] < _BLIND_PROBABILITY, u[1], jax.nn.sigmoid(log_odds))
    sides, free = (
        jnp.where(queue.sides < 0, drawn, queue.sides),
        (places > 1) & (places < queue.length),
    )
    informed = jnp.where(free, jax.nn.log_sigmoid((2 * sides - 1) * log_odds), 0.0).sum()
    blind = betaln((free * sides).sum() + 1, (free * (1 - sides)).sum() + 1)
    mixed = jnp.logaddexp(
        informed + math.log1p(-_BLIND_PROBABILITY), blind + math.log(_BLIND_PROBABILITY)
    )
    return sides.astype(float), mixed


def jump(key: Key, clusters: Clusters, partition: Partition) -> tuple[Partition, Scalar, Scalar]:
    """Try one split or merge. Its results are those of ``split_merge``."""
    ((site, term),) = cast(Mapping[str, MixtureRows], clusters.terms).items()
    keys, space, hierarchy = Keys(key), clusters.atom_space(), clusters.hierarchy
    labels, sizes = partition.labels[site].labels, hierarchy.sizes(partition.own)[0]
    kernel, u = term.kernel or term.measure.flat_family.kernel, open_uniform(keys(), (9,))

    # The coordinates are standardised by fresh draws from the prior.
    both = jax.tree.map(
        lambda *x: jnp.stack(x),
        clusters.draw_atoms(keys()),
        {n: partition.sites[n] for n in clusters.atom_sites},
    )
    fresh, present = jax.vmap(space.encode)(both)
    fresh = jnp.where(jnp.isfinite(fresh), fresh, jnp.nan)
    centre, spread = jnp.nanmean(fresh, 0), jnp.nanstd(fresh, 0)
    present = (present - centre) / spread

    def decode(x: Array) -> tuple:
        return space.decode(centre + spread * x)

    @jax.jit
    def score(x: Array, rows: Rows) -> PerRow:
        return jax.vmap(partial(kernels.score, kernel, decode(x)[0]))(rows)

    split, occupied, first = u[0] < 0.5, (sizes > 0).sum(), pick(u[1], sizes > 0)
    anchor = pick(u[2], in_first := term.labelled & (labels == first))
    nearness: PerAtom = jax.vmap(score, (0, None))(present, take_rows(term.rows, anchor[None]))[
        :, 0
    ]
    partner = invert(u[3], partner_probs(nearness, sizes, first))
    second = jnp.where(split, jnp.argmin(sizes), partner).astype(jnp.int32)
    possible = jnp.where(split, (occupied < len(sizes)) & (sizes[first] > 1), occupied > 1)
    queue = Queue.of(
        u[4],
        term.dealing_order(u[5:7]),
        anchor,
        in_first,
        term.labelled & (labels == second),
        split,
    )
    queue = queue._replace(length=possible * queue.length)
    rows, places = take_rows(term.rows, queue.numbers), jnp.arange(term.rows.size)
    real, old = places < queue.length, present[jnp.stack([first, second, first])]
    noise, side_draws = (
        random.normal(threefry.unrolled(keys()), old.shape),
        open_uniform(keys(), (rows.size + 2,)),
    )

    def expand_rows(
        total: tuple, chunk: tuple, fresh: PerRow, points: Array, nudges: Array
    ) -> tuple:
        rows, shares, places = chunk
        weights = jnp.stack([1 - shares, shares, jnp.ones_like(shares)]) * fresh

        def log_likelihood(weights: PerRow, x: Array) -> tuple[Scalar, PerRow]:
            scores = score(x, rows)
            return (weights * jnp.where(weights > 0, scores, 0.0)).sum(), scores

        found, scores = jax.vmap(lambda w, *x: expand(partial(log_likelihood, w), *x))(
            weights, points, nudges
        )
        return jax.tree.map(jnp.add, total[0], found), lax.dynamic_update_slice_in_dim(
            total[1], scores, places[0], 1
        )

    def step(t: Scalar, fits: _Fits) -> _Fits:
        new = jax.vmap(Laplace.draw)(fits.laws, noise)
        ends = jnp.where(((np.arange(3) < 2) == split)[:, None], new, old)
        points = jnp.where(t < _DRAW, jax.vmap(lambda law: law.mean)(fits.laws), ends)
        nudges = jax.vmap(lambda law: law.nudges)(fits.laws)
        found, priors = jax.vmap(partial(expand, lambda x: (decode(x)[1],) * 2))(points, nudges)
        add, data = partial(expand_rows, points=points, nudges=nudges), (rows, fits.shares, places)
        found, scores = fold_rows(add, (found, fits.scores), data, _WIDTH, limit=queue.length)
        afresh = (t > _REWEIGHT) & (t <= _DIVIDE + 1) & (np.arange(3) < 2)
        laws = select(t < _DRAW, jax.vmap(Laplace.advance)(fits.laws, found, afresh), fits.laws)

        total = (real * fits.shares).sum()
        log_odds = jnp.nan_to_num(scores[1] - scores[0]) + jnp.log(total / (queue.length - total))
        soft = jnp.where(places < 2, places, jax.nn.sigmoid(log_odds))
        shares = jnp.where((t >= _REWEIGHT) & (t < _DIVIDE), soft, fits.shares)
        divided = _take_sides(side_draws, queue, log_odds)
        return _Fits(
            laws, *select(t == _DIVIDE, divided, (shares, fits.log_prob)), points, scores, priors
        )

    laws = jax.vmap(lambda: Laplace.start(old.shape[1]), axis_size=3)()
    blank = jnp.zeros(()), old, jnp.zeros((3, rows.size)), jnp.zeros(3)
    start = _Fits(laws, _first_shares(u[7], rows, queue), *blank)
    fits = lax.fori_loop(0, possible * (_DRAW + 1), step, start)

    sides, merged = fits.shares > 0, occupied - ~split
    gains = jnp.where(sides, fits.scores[1], fits.scores[0]) - fits.scores[2]
    atoms = fits.priors + jnp.log(spread).sum() - jax.vmap(Laplace.log_prob)(fits.laws, fits.points)
    moved, apart = (real & sides).sum().astype(float), nearness.at[second].set(fits.scores[1, 0])
    chances = partner_probs(apart, sizes.at[second].set(1), first)[second] * merged / (merged + 1)
    log_split = jnp.where(real, gains, 0.0).sum() + atoms[0] + atoms[1] - atoms[2] - fits.log_prob
    log_split += jnp.log(chances) + log_anchor_odds(queue.length - moved, moved)

    new = labels.at[queue.targets].set(jnp.where(split & sides, second, first), mode="drop")
    own = clusters.own_counts(assigned := {site: Assignment(new)})
    tables, log_seating = reseat(keys(), hierarchy, partition.own, partition.tables, own)
    kept = jnp.stack([jnp.where(split, fits.points[0], fits.points[2]), fits.points[1]])
    values = jax.vmap(decode)(kept)[2]
    pair = jnp.stack([first, second])
    sites = partition.sites | {n: partition.sites[n].at[pair].set(x) for n, x in values.items()}
    proposed = partition._replace(labels=assigned, own=own, tables=tables, sites=sites)
    _, order, log_prior = draw_order(clusters, keys(), partition, proposed, jnp.int32(0), pair)
    log_ratio = jnp.where(split, log_split, -log_split) + log_seating + log_prior
    accepted = possible & (jnp.log(u[8]) < log_ratio)
    return select(accepted, clusters.renumber(proposed, order), partition), split, accepted


class Jumps(SplitMerge):
    """Splits one cluster in two or merges two, and proposes their atoms as it does so.

    It is the non-conjugate split-merge of Jain and Neal (2007), with Laplace approximations in
    place of their restricted Gibbs scans. So it needs only the gradient of the kernel.
    """

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if node.renumbering_obstacle:
            return node.renumbering_obstacle
        kind, *others = structure.types_of(root)
        if others or not issubclass(kind, MixtureRows) or kind.run_lengths or structure.row_sites:
            return "without a conjugate family, it needs one mixture whose rows are not sharded"
        if (
            len(node.shape) > 1
            or node.has_auxiliary
            or any(structure.nodes[n].guests for n in node.levels)
        ):
            return "without a conjugate family, it needs one vector of sticks at its root"
        count = sum(math.prod(structure.latents[name][1:]) for name in node.atom_sites)
        if not 0 < count <= MOST_COORDINATES or structure.discrete.intersection(node.atom_sites):
            return f"it needs continuous atoms of at most {MOST_COORDINATES} numbers"
        few = min(structure.num_rows[node.terms[0]], node.shape[-1]) < 2
        return "it needs two rows and two atoms" * few

    def attempt(
        self, key: Key, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Scalar, Scalar]:
        partition, split, accepted = jump(key, clusters, partition)
        return partition, (~split).astype(int), accepted
