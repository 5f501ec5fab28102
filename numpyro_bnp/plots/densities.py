"""Draws of a mixture's density on a grid."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp.core import kernels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.product import Product
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.program import placeholder
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.mixture.likelihood import Mixture
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.plots import grids
from numpyro_bnp.posterior.assignments import row_sites
from numpyro_bnp.posterior.draws import Draws, choose_site
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Input, Key, PerRow, PyTree

# By the number of features, how many draws to use. The band of one feature's curve needs its tails,
# and the contours of two need only a mean. More would take longer, and look the same.
_MOST_DRAWS = {1: 500, 2: 60}
# Likewise, the points along each axis, which are enough for a line to look smooth.
_POINTS = {1: 300, 2: 70}
# Rows are simulated in batches of this many, and the draws share about this many batches. A cell's
# mass is then right to within 0.2% of the whole.
_BATCH, _BATCHES = 1000, 500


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


class _Mixtures(NamedTuple):
    """At each draw, the one mixture that is plotted."""

    draws: Draws
    site: str
    counted: np.ndarray  #: the rows whose weights it averages
    row: int  #: the row whose covariates it has
    picked: np.ndarray  #: the features that are plotted

    def _at(self, key: Key, run: Run, size: int) -> tuple[Measure, kernels.Kernel, PyTree]:
        """Its measure and kernel, and the covariates of ``size`` new rows."""
        group_key, key = split_key(key)
        term = run.term(self.site).given_other_labels(group_key)
        weights = safe_log(_weights(key, term, jnp.asarray(self.counted, int)))
        mixed = Measure(term.measure.name, weights, term.measure.flat_atoms, (), None)
        return mixed, term.any_kernel, take_rows(term.rows.covariates, np.full(size, self.row))

    def simulate(self) -> Annotated[np.ndarray, "draws rows features"] | None:
        """Rows from each draw, or ``None`` if a user's kernel has only a density."""

        def one(key: Key, run: Run) -> Array:
            mixed, kernel, covariates = self._at(key, run, _BATCH)
            law = Mixture(mixed, kernel, covariates=covariates).expand((_BATCH,))
            keys = split_key(fold_in(key, 2), math.ceil(_BATCHES / self.draws.size))
            rows = lax.map(lambda key: law.sample(key).reshape(_BATCH, -1)[:, self.picked], keys)
            return rows.reshape(-1, len(self.picked)).astype(float)

        try:
            return np.asarray(self.draws.map(random.key(0), one))
        except NotImplementedError:
            return None

    def heights(
        self, axes: list[np.ndarray], example: np.ndarray
    ) -> Annotated[np.ndarray, "draws *grid"]:
        """The density at the points of a grid. ``example`` is any row in the support."""
        mesh = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        points = np.repeat(example[None].astype(float), mesh[..., 0].size, 0)
        points.reshape(len(points), -1)[:, self.picked] = mesh.reshape(len(points), -1)
        # The features that are not plotted are marked missing, which integrates them out.
        integrated_out = ~np.isin(np.arange(example.size), self.picked).reshape(example.shape)
        gaps = jnp.broadcast_to(integrated_out, points.shape) if integrated_out.any() else None

        def one(key: Key, run: Run) -> Array:
            mixed, kernel, covariates = self._at(key, run, len(points))
            inside = run.fn(self.site).row_support(points)
            safe = jnp.where(inside.reshape(-1, *(1,) * example.ndim), points, example)
            term = MixtureTerm(mixed, kernel, Rows(safe, covariates, gaps), (len(points),))
            return jnp.where(inside, jnp.exp(term.log_prob()), 0.0)

        return np.asarray(self.draws.map(random.key(0), one)).reshape(-1, *mesh.shape[:-1])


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
    family = fitted.terms[site].measure.family
    schema = None if family is None else family.schema

    def read(values: Arrays) -> tuple[Rows, Array]:
        term = fitted.program.run(values, draw=placeholder).term(site)
        return term.rows, term.active(term.rows) & term.labelled

    rows, chosen = jax.device_get(jit(read, level=0)(jax.tree.map(lambda x: x[0], fitted.values)))
    varies = rows.covariates is not None or rows.weight_features is not None
    if row is None and varies:
        raise ValueError("density needs row=, to say at which row's covariates it is wanted.")
    if row is not None:
        checks.whole("density: row", row, rows.size)
        groups = rows.group if rows.owner is None else rows.owner
        chosen = chosen if groups is None else chosen & (groups == groups[row])
    data = np.where(rows.present, rows.features, np.nan)
    picked = np.arange(data.shape[1]) if features is None else np.ravel(features)
    checks.whole("density: features", picked, data.shape[1])
    if len(picked) not in (1, 2):
        raise ValueError(f"density needs features=, with one or two of the {data.shape[1]}.")
    origins = np.array([schema[i].origin if schema else 0.0 for i in picked])
    counted = np.arange(rows.size) == row if row is not None and rows.live is None else chosen
    mixtures = _Mixtures(fitted.thinned(_MOST_DRAWS[len(picked)]), site, counted, row or 0, picked)
    discrete, example, volumes = are_discrete[picked].tolist(), rows.value[chosen][0], None
    if grid is None:
        simulated, size = mixtures.simulate(), _POINTS[len(picked)]
        seen = data[chosen][:, picked]
        typical = seen if simulated is None else simulated
        axes = [grids.axis(seen[:, j], typical[..., j], size, x) for j, x in enumerate(discrete)]
        draws, ends = mixtures.heights(axes, example), list(map(grids.edges, axes, discrete))
        draws = draws if simulated is None else grids.with_all_mass(draws, simulated, ends)
        volumes = grids.volumes(ends)
    else:
        axes = [inputs.finite("density: grid", x) for x in (grid if np.ndim(grid[0]) else [grid])]
        if len(axes) != len(picked):
            raise ValueError(
                f"density: grid needs a vector for each of the {len(picked)} features."
            )
        axes = [np.asarray(x, float) - origin for x, origin in zip(axes, origins, strict=True)]
        draws = mixtures.heights(axes, example)
    axes = [x + origin for x, origin in zip(axes, origins, strict=True)]
    shown = data[counted if varies else chosen][:, picked] + origins
    return Densities(axes, draws, shown, discrete, volumes)
