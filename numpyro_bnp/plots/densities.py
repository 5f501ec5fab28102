"""Draws of a mixture's density on a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.tree_util import Partial

from numpyro_bnp.core import kernels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.product import Product
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.mixture.likelihood import Mixture
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.ops.padding import padded_size
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.plots import grids
from numpyro_bnp.posterior.assignments import row_sites
from numpyro_bnp.posterior.draws import Draws, choose_site
from numpyro_bnp.types import Input, Key, PerRow, PyTree

# By the number of features, how many draws to use. The band of one feature's curve needs its tails,
# and the contours of two need only a mean. More would take longer, and look the same.
_MOST_DRAWS = {1: 500, 2: 60}
# Likewise, the points along each axis, which are enough for a line to look smooth.
_POINTS = {1: 300, 2: 70}
# Rows are simulated in batches of this many, and the draws share about this many batches. A cell's
# mass is then right to within 0.2% of the whole.
_BATCH, _BATCHES = 1000, 500
# The points are padded to a multiple of this, so that other grids share a program. Speed only.
_POINTS_STEP = 64


class Densities(NamedTuple):
    axes: list[np.ndarray]  #: the grid along each feature
    draws: np.ndarray  #: shaped (draws, *grid)
    data: np.ndarray  #: those features of the rows that share this density, with NaN in gaps
    discrete: list[bool]  #: by feature
    volumes: np.ndarray | None  #: of the grid's cells, unless the user chose it


def _are_discrete(term: RowTerm) -> np.ndarray:
    """Which features are whole numbers. A table may have some of each kind."""
    atom, row = take_rows((term.measure.flat_atoms, term.rows.covariates), 0)
    law = kernels.component(term.any_kernel, atom, row)
    flags = np.full(term.rows.features.shape[1], law.support.is_discrete)
    for block, factor in law.items() if isinstance(law, Product) else ():
        flags[list(block.places)] = factor.support.is_discrete
    return flags


def _weights(key: Key, term: RowTerm, chosen: PerRow) -> Annotated[Array, "slots"]:
    """The weight of each slot in the density of the ``chosen`` rows, which are marked by ones.

    For a mixture it is the mean of those rows' weights. For a sequence it is the share of those
    steps that a drawn path spends in the state.
    """
    measure, group = term.measure, 0 if term.rows.group is None else term.rows.group
    if isinstance(term, SequenceRows):
        slots = measure.slots(term.rows.group, term.draw_by_weight(key))
        totals = jnp.zeros(measure.num_pools * measure.truncation).at[slots].add(chosen)
    elif term.rows.weight_features is not None:
        totals = (chosen[:, None] * jnp.exp(term.predictive_log_weights(True))).sum(0)
    else:
        rows = jnp.zeros(measure.num_groups).at[jnp.broadcast_to(group, chosen.shape)].add(chosen)
        rows = rows.reshape(*measure.group_log_weights.shape[:-1], 1)
        totals = measure.by_pool(rows * jnp.exp(measure.group_log_weights))
    return totals.ravel() / totals.sum()


class _Row(NamedTuple):
    """The row at whose group and covariates the density is wanted."""

    sequence: int  #: 0 unless the rows are steps
    step: int  #: its place in that sequence, or else among all the rows

    @classmethod
    def of(cls, term: RowTerm, number: int) -> "_Row":
        length = term.shape[-1] if isinstance(term, SequenceRows) else term.rows.size
        return cls(*divmod(int(number), length))

    def number(self, term: RowTerm) -> Any:
        """Its place among a term's rows, which may have been padded."""
        return self.sequence * term.shape[-1] + self.step if term.shape else 0


def _chosen(term: RowTerm, row: _Row | None) -> PerRow:
    """The rows that count, and that are in the group of this one."""
    chosen = term.labelled if term.rows.active is None else term.labelled & term.rows.active
    groups = term.rows.group if term.rows.owner is None else term.rows.owner
    return (
        chosen if row is None or groups is None else chosen & (groups == groups[row.number(term)])
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Plotted:
    """The one mixture that is plotted, at any draw."""

    site: str = field(metadata={"static": True})
    picked: tuple[int, ...] = field(metadata={"static": True})  #: the features that are plotted
    #: Whether it has the weights of the row alone, and not the mean of those that are chosen.
    alone: bool = field(metadata={"static": True})
    row: _Row | None

    def _at(self, key: Key, run: Run, size: int) -> tuple[Measure, kernels.Kernel, PyTree]:
        """Its measure and kernel, and the covariates of ``size`` new rows."""
        (group_key, key), term = split_key(key), run.term(self.site)
        number = 0 if self.row is None else self.row.number(term)
        counted = jnp.arange(term.rows.size) == number if self.alone else _chosen(term, self.row)
        term = term.given_other_labels(group_key)
        weights = safe_log(_weights(key, term, counted.astype(int)))
        mixed = Measure(term.measure.name, weights, term.measure.flat_atoms, (), None)
        return mixed, term.any_kernel, take_rows(term.rows.covariates, jnp.full(size, number))

    def simulate(self, draws: Draws) -> Annotated[np.ndarray, "draws rows features"] | None:
        """Rows from each draw, or ``None`` if a user's kernel has only a density."""
        batches, picked = math.ceil(_BATCHES / draws.size), list(self.picked)

        def one(mixture: _Plotted, key: Key, run: Run) -> Array:
            mixed, kernel, covariates = mixture._at(key, run, _BATCH)
            law = Mixture(mixed, kernel, covariates=covariates).expand((_BATCH,))
            keys = split_key(fold_in(key, 2), batches)
            rows = lax.map(lambda key: law.sample(key).reshape(_BATCH, -1)[:, picked], keys)
            return rows.reshape(-1, len(picked)).astype(float)

        try:
            return draws.along_one_axis(draws.map(random.key(0), Partial(one, self)))
        except NotImplementedError:
            return None

    def heights(
        self, draws: Draws, axes: list[np.ndarray], example: np.ndarray
    ) -> Annotated[np.ndarray, "draws *grid"]:
        """The density at the points of a grid. ``example`` is any row in the support."""
        mesh, example = np.stack(np.meshgrid(*axes, indexing="ij"), -1), example.astype(float)
        size, support = mesh[..., 0].size, draws.program.outline.fn(self.site).row_support
        points = np.repeat(example[None], padded_size(size, _POINTS_STEP), 0)
        points.reshape(len(points), -1)[:size, list(self.picked)] = mesh.reshape(size, -1)

        def one(mixture: _Plotted, points: Array, example: Array, key: Key, run: Run) -> Array:
            mixed, kernel, covariates = mixture._at(key, run, len(points))
            # The features that are not plotted are marked missing, which integrates them out.
            unseen = ~np.isin(np.arange(example.size), mixture.picked).reshape(example.shape)
            gaps = jnp.broadcast_to(unseen, points.shape) if unseen.any() else None
            inside = support(points)
            safe = jnp.where(inside.reshape(-1, *(1,) * example.ndim), points, example)
            term = MixtureTerm(mixed, kernel, Rows(safe, covariates, gaps), (len(points),))
            return jnp.where(inside, jnp.exp(term.log_prob()), 0.0)

        found = np.asarray(draws.map(random.key(0), Partial(one, self, points, example)))
        return found[..., :size].reshape(-1, *mesh.shape[:-1])


def densities(
    fitted: Draws,
    site: str | None,
    row: int | None,
    features: Sequence[int] | int | None,
    grid: Input,
) -> Densities:
    """Evaluate a site's density on a grid at each draw. See ``plots.density`` for the arguments."""
    site = choose_site(
        "density needs a Mixture site, or a relative", site, row_sites(fitted.program.outline)
    )
    are_discrete = fitted.program.survey(lambda run: _are_discrete(run.term(site)))
    term = fitted.terms[site]
    schema = None if term.measure.family is None else term.measure.family.schema
    varies = term.rows.covariates is not None or term.rows.weight_features is not None
    if row is None and varies:
        raise ValueError("density needs row=, to say at which row's covariates it is wanted.")
    if row is not None:
        checks.whole("density: row", row, term.rows.size)
    place = None if row is None else _Row.of(term, row)
    alone, fitted = row is not None and term.rows.live is None, fitted.padded()

    def read(run: Run, row: _Row | None) -> tuple[Any, ...]:
        term = run.term(site)
        data = jnp.where(term.rows.present, term.rows.features, jnp.nan)
        return term.rows.value, data, _chosen(term, row), 0 if row is None else row.number(term)

    values, data, chosen, number = fitted.at_first(read, place)
    picked = np.arange(data.shape[1]) if features is None else np.ravel(features)
    checks.whole("density: features", picked, data.shape[1])
    if len(picked) not in (1, 2):
        raise ValueError(f"density needs features=, with one or two of the {data.shape[1]}.")
    origins = np.array([schema[i].origin if schema else 0.0 for i in picked])
    mixture = _Plotted(site, tuple(map(int, picked)), alone, place)
    some = fitted.thinned(_MOST_DRAWS[len(picked)])
    discrete, example, volumes = are_discrete[picked].tolist(), values[chosen][0], None
    if grid is None:
        simulated, size = mixture.simulate(some), _POINTS[len(picked)]
        seen = data[chosen][:, picked]
        typical = seen if simulated is None else simulated
        axes = [grids.axis(seen[:, j], typical[..., j], size, x) for j, x in enumerate(discrete)]
        draws, ends = mixture.heights(some, axes, example), list(map(grids.edges, axes, discrete))
        draws = draws if simulated is None else grids.with_all_mass(draws, simulated, ends)
        volumes = grids.volumes(ends)
    else:
        axes = [inputs.finite("density: grid", x) for x in (grid if np.ndim(grid[0]) else [grid])]
        if len(axes) != len(picked):
            raise ValueError(
                f"density: grid needs a vector for each of the {len(picked)} features."
            )
        axes = [np.asarray(x, float) - origin for x, origin in zip(axes, origins, strict=True)]
        draws = mixture.heights(some, axes, example)
    axes = [x + origin for x, origin in zip(axes, origins, strict=True)]
    shown = data[[number] if varies and alone else chosen][:, picked] + origins
    return Densities(axes, draws, shown, discrete, volumes)
