"""Draws of a mixture's density on a grid."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from numpyro_bnp.core import checks, inputs
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Arrays, Input, Key, PerRow
from numpyro_bnp.engines.program import Program, Run, placeholder
from numpyro_bnp.models.haplotypes.likelihood import Genotype
from numpyro_bnp.models.hmm.term import ChainTerm
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import take_rows
from numpyro_bnp.ops.special import safe_log
from numpyro_bnp.posterior.assignments import bound_term, draw_blind, mixture_sites
from numpyro_bnp.posterior.draws import Draws, choose_site

# How many draws to use for one feature, whose curve has a band, and for two features, whose
# contours need only a mean.
_MOST_DRAWS = 500, 60


class Densities(NamedTuple):
    axes: list[np.ndarray]  #: the grid along each feature
    draws: np.ndarray  #: shaped (draws, *grid)
    data: np.ndarray  #: those features of the rows that share this density, with NaN in gaps
    discrete: bool


def _axis(column: np.ndarray, size: int, discrete: bool) -> np.ndarray:
    low, high = np.nanmin(column), np.nanmax(column)
    margin = 0.15 * (high - low or 1.0)
    grid = np.linspace(low - margin, high + margin, size)
    return np.unique(grid.round().clip(min(low, 0))) if discrete else grid


def _weights(key: Key, term: MixtureTerm, chosen: PerRow) -> Annotated[Array, "slots"]:
    """The weight of each slot in the density of the ``chosen`` rows, which are marked by ones.

    For a mixture it is the mean of those rows' weights. For a sequence it is the share of those
    steps that a drawn path spends in the state.
    """
    measure, group = term.measure, 0 if term.rows.group is None else term.rows.group
    if isinstance(term, ChainTerm):
        slots = measure.slots(term.rows.group, draw_blind(key, term))
        totals = jnp.zeros(measure.num_pools * measure.truncation).at[slots].add(chosen)
    elif term.rows.weight_features is not None:
        totals = (chosen[:, None] * jnp.exp(term.predictive_log_weights(True))).sum(0)
    else:
        rows = jnp.zeros(measure.num_groups).at[group + 0 * chosen].add(chosen)
        rows = rows.reshape(*measure.group_log_weights.shape[:-1], 1)
        totals = measure.by_pool(rows * jnp.exp(measure.group_log_weights))
    return totals.ravel() / totals.sum()


def densities(
    program: Program,
    samples: Mapping[str, Input],
    site: str | None,
    row: int | None,
    features: Sequence[int] | int | None,
    grid: Input,
) -> Densities:
    """Evaluate a site's density on a grid at each draw. See ``plots.density`` for the arguments."""
    fitted = Draws(program, samples)
    # What the traced survey finds, but cannot return because it is not an array.
    static: dict[str, Any] = {}

    def survey(values: Arrays) -> tuple[Rows, Array]:
        run = fitted.program.run(values, draw=placeholder)
        sites = [name for name in mixture_sites(run) if not isinstance(run.fn(name), Genotype)]
        name = choose_site("density needs a Mixture site, or a relative", site, sites)
        static.update(site=name, support=run.fn(name).row_support)
        return (term := run.term(name)).rows, term.active(term.rows) & term.labelled

    rows, chosen = jax.device_get(jit(survey, level=0)(jax.tree.map(lambda x: x[0], fitted.values)))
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
    discrete, size = static["support"].is_discrete, (300, 70)[len(picked) - 1]
    axes = [_axis(data[chosen, i], size, discrete) for i in picked] if grid is None else grid
    axes = [inputs.finite("density: grid", x) for x in (axes if np.ndim(axes[0]) else [axes])]
    if len(axes) != len(picked):
        raise ValueError(f"density: grid needs a vector for each of the {len(picked)} features.")
    mesh = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    points = np.repeat(rows.value[chosen][:1], mesh[..., 0].size, 0)
    points.reshape(len(points), -1)[:, picked] = mesh.reshape(len(points), -1)
    # The features that are not plotted are marked missing, which integrates them out.
    integrated_out = ~np.isin(np.arange(data.shape[1]), picked).reshape(points.shape[1:])
    gaps = jnp.broadcast_to(integrated_out, points.shape) if integrated_out.any() else None
    counted = np.arange(rows.size) == row if row is not None and rows.live is None else chosen

    def one(key: Key, run: Run) -> Array:
        group_key, key = threefry.split(key)
        term = bound_term(group_key, run, static["site"])
        weights, measure = safe_log(_weights(key, term, jnp.asarray(counted, int))), term.measure
        kernel = term.any_kernel
        inside = run.fn(static["site"]).row_support(points)
        safe = jnp.where(
            inside.reshape(-1, *(1,) * integrated_out.ndim), points, rows.value[chosen][0]
        )
        covariates = take_rows(term.rows.covariates, np.full(len(points), row or 0))
        mixed = Measure(measure.name, weights, measure.flat_atoms, (), None)
        term = MixtureTerm(mixed, kernel, Rows(safe, covariates, gaps), (len(points),))
        return jnp.where(inside, jnp.exp(term.log_prob()), 0.0)

    some = fitted.thinned(_MOST_DRAWS[len(picked) - 1])
    draws = np.asarray(some.map(random.key(0), one)).reshape(-1, *mesh.shape[:-1])
    shown = counted if varies else chosen
    return Densities(axes, draws, data[shown][:, picked], discrete)
