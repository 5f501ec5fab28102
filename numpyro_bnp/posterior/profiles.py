"""What each cluster is like, in the columns and the levels of the user's table."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_bnp.core import checks, kernels
from numpyro_bnp.core.censoring import by_feature
from numpyro_bnp.core.product import Product
from numpyro_bnp.core.table import CATEGORY, Column, Table
from numpyro_bnp.core.types import Key, PyTree
from numpyro_bnp.engines.program import Run, placeholder
from numpyro_bnp.ops.chunks import take_rows
from numpyro_bnp.posterior import angles
from numpyro_bnp.posterior.assignments import mixture_sites
from numpyro_bnp.posterior.columns import as_any_table
from numpyro_bnp.posterior.draws import Draws, choose_site
from numpyro_bnp.posterior.over_draws import at_each_draw, posterior_mean

if TYPE_CHECKING:
    import pandas as pd

# A kernel with covariates is averaged over those of this many rows.
_COVARIATE_ROWS = 64
# The moments are found at as many draws as hold this many numbers, within these limits.
_MOST_NUMBERS, _LEAST_DRAWS, _MOST_DRAWS = 2**23, 100, 1000

#: For each column, means and variances: one of each, or one for the indicator of each level. Those
#: of an angle are of its point on the unit circle, so its mean is complex.
Moments = list[tuple[Any, Any]]


def _moments(law: dist.Distribution) -> Moments:
    if isinstance(law, Product):
        found = {j: x for b, d in law.items() for j, x in zip(b.places, _moments(d), strict=True)}
        return [found[j] for j in range(len(found))]
    law = by_feature(law)
    if isinstance(law, dist.CategoricalProbs | dist.CategoricalLogits):
        return [(p, p * (1 - p)) for p in law.probs.reshape(-1, law.probs.shape[-1])]
    pair = law.mean, law.variance
    if isinstance(law, dist.VonMises):
        pair = angles.mean_point(law), law.variance * (2 - law.variance)
    means, variances = (jnp.broadcast_to(x, law.shape()).reshape(-1, 1) for x in pair)
    return list(zip(means, variances, strict=True))


def _pooled(weights: Any, means: Any, variances: Any) -> tuple[Any, Any]:
    """The moments of a mixture along the axis before the last. The weights sum to 1 along it."""
    mean = (weights * means).sum(-2, keepdims=True)
    return mean[..., 0, :], (weights * (variances + abs(means - mean) ** 2)).sum(-2)


def _as_angles(points: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The direction of mean points, and the square of the circular standard deviation."""
    return np.angle(points), -np.log1p(-variances.clip(max=1 - 1e-12))


def _moments_of_atoms(run: Run, site: str) -> Moments:
    term = run.term(site)
    some = np.unique(np.linspace(0, term.rows.size - 1, _COVARIATE_ROWS).astype(int))
    rows = take_rows(term.rows, some[:1] if term.rows.covariates is None else some)

    def of_atom(atom: PyTree) -> Moments:
        found = jax.vmap(
            lambda row: _moments(kernels.component(term.any_kernel, atom, row.covariates))
        )(rows)
        counted = jnp.ones(1) if rows.covariates is None else term.active(rows)
        return [_pooled(counted[:, None] / counted.sum(), *pair) for pair in found]

    return jax.vmap(of_atom)(term.measure.flat_atoms)


def _members(
    weights: np.ndarray, shares: np.ndarray
) -> Annotated[np.ndarray, "draws clusters slots"]:
    """Each cluster's weights on the atoms of which it has the largest share.

    The atom that gives it most weight always counts. One that lends it a few rows does not, since
    that would widen the cluster by the whole distance between the two.
    """
    claims, numbers = (
        weights[:, None] * shares[..., :-1].swapaxes(1, 2),
        np.arange(shares.shape[2] - 1),
    )
    member = shares.argmax(2)[:, None] == numbers[:, None]
    member |= claims.argmax(2)[..., None] == np.arange(shares.shape[1])
    claims = member * (claims + 1e-30)
    return claims / claims.sum(2, keepdims=True)


@dataclass(frozen=True)
class Profiles:
    """Draws of each cluster's moments. Every array leads with the axes (draws, clusters)."""

    table: Table  #: the rows that were clustered, or their posterior means if they are latent
    weights: np.ndarray
    _moments: dict[Column, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(
        cls, draws: Draws, site: str | None, atom_weights: np.ndarray, shares: np.ndarray
    ) -> "Profiles":
        """:param shares: for each draw and atom, each cluster's share of it."""
        found: dict[str, Any] = {}

        def of_atoms(run: Run) -> Moments:
            """The kernel may pad its categories to one length, which is undone here."""
            pairs = zip(found["table"].schema, _moments_of_atoms(run, found["site"]), strict=True)
            ends = ((len(column.levels) or None, *pair) for column, pair in pairs)
            return [(mean[:, :end], variance[:, :end]) for end, mean, variance in ends]

        def survey() -> Moments:
            run = draws.program.run(draw=placeholder)
            name = choose_site("describe needs the rows of a mixture", site, mixture_sites(run))
            found.update(site=name, table=as_any_table(run, name))
            return of_atoms(run)

        def of_clusters(key: Key, run: Run, members: Array) -> Moments:
            weights = members[..., None]
            pairs = jax.tree.map(lambda x: jnp.where(weights > 0, x, 0), of_atoms(run))
            return [_pooled(weights, *pair) for pair in pairs]

        try:
            size = shares.shape[2] * sum(mean.shape[1] for mean, _ in jax.eval_shape(survey))
        except NotImplementedError:
            raise ValueError(
                "describe needs a kernel with a mean and a variance. Use summary() instead."
            ) from None
        most = min(max(_MOST_NUMBERS // size, _LEAST_DRAWS), _MOST_DRAWS)
        kept, some, table = draws.evenly_spaced(most).ravel(), draws.thinned(most), found["table"]
        if checks.is_traced(table.values):  # the rows are latent, or computed in the model
            values = posterior_mean(
                some, lambda _, run: jnp.asarray(as_any_table(run, found["site"]).values, float)
            )
            table = table.replace(values=values)
        by_cluster = at_each_draw(some, of_clusters, _members(atom_weights[kept], shares[kept]))
        moments = {}
        for column, pair in zip(table.schema, by_cluster, strict=True):
            mean, variance = (x.astype(np.result_type(x, float)) for x in pair)
            if mean.shape[-1] > 1 and column.kind != CATEGORY:
                column = column._replace(kind=CATEGORY, levels=tuple(range(mean.shape[-1])))
            if mean.shape[-1] < len(column.levels):  # the kernel gives the share of the second
                mean, variance = np.concatenate([1 - mean, mean], -1), variance.repeat(2, -1)
            moments[column] = mean + column.origin, variance
        weights = np.einsum("sa,sak->sk", atom_weights[kept], shares[kept], dtype=float)[:, :-1]
        return cls(table, weights, moments)

    def _is_angle(self, column: Column) -> bool:
        return np.iscomplexobj(self._moments[column][0])

    def _in_units(self, column: Column, *pair: np.ndarray) -> tuple[np.ndarray, ...]:
        return _as_angles(*pair) if self._is_angle(column) else pair

    @cached_property
    def moments(self) -> dict[Column, tuple[np.ndarray, ...]]:
        """Each column's means and variances, in its own units."""
        return {column: self._in_units(column, *pair) for column, pair in self._moments.items()}

    def _overall(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        weights = self.weights / self.weights.sum(1, keepdims=True)
        return _pooled(weights[..., None], *self._moments[column])

    def overall(self, column: Column) -> tuple[np.ndarray, ...]:
        """Draws of a column's mean and variance over all the clusters."""
        return self._in_units(column, *self._overall(column))

    def gaps(self, column: Column) -> np.ndarray:
        """Draws of each cluster's mean less the overall one, in overall standard deviations."""
        mean, variance = (x[:, None] for x in self.overall(column))
        gaps = self.moments[column][0] - mean
        gaps = angles.wrapped(gaps) if self._is_angle(column) else gaps
        return gaps / np.sqrt(variance + 1e-300)

    def separation(self) -> dict[Column, np.ndarray]:
        """Draws of the share of each column's variance between clusters, highest first."""
        found, weights = {}, self.weights / self.weights.sum(1, keepdims=True)
        for column, (_, variance) in self._moments.items():
            within, total = (weights * variance.sum(-1)).sum(1), self._overall(column)[1].sum(-1)
            found[column] = np.maximum(total - within, 0) / np.maximum(total, 1e-300)
        return dict(sorted(found.items(), key=lambda item: -item[1].mean()))

    def describe(self, sizes: np.ndarray, prob: float) -> "pd.DataFrame":
        import pandas as pd  # ArviZ brings it, but accelerator images may lack both

        series: dict[tuple[Hashable, Hashable], np.ndarray] = {
            ("size", "rows"): sizes[None],
            ("size", "share"): self.weights,
        }
        starts: dict[tuple[Hashable, Hashable], float] = {}
        for column in self.separation():
            mean, variance = self.moments[column]
            if column.kind == CATEGORY:
                shares = mean.round(4)  # so that pandas prints no column as 1e-38
                series |= {(column.name, x): shares[..., i] for i, x in enumerate(column.levels)}
            else:
                series[column.name, "mean"] = mean[..., 0]
                series[column.name, "sd"] = np.sqrt(variance[..., 0])
            if self._is_angle(column):
                starts[column.name, "mean"] = -np.pi
        cells = {
            name: np.stack([*estimates(x, prob, starts.get(name)).values()], 1).ravel()
            for name, x in series.items()
        }
        rows = [range(len(sizes)), list(estimates(self.weights, prob))]
        index = pd.MultiIndex.from_product(rows, names=["cluster", "estimate"])
        return pd.DataFrame(cells, index).rename_axis(columns=["column", "quantity"])


def estimates(
    draws: np.ndarray | Array, prob: float, start: float | None = None
) -> dict[str, np.ndarray]:
    """The mean of the draws along the first axis, and the ends of their central interval.

    :param start: if they are angles, the lower end of the turn in which to give their mean.
    """
    checks.require("prob", prob, lambda p: 0 < p <= 1, "in (0, 1]")
    x, levels = np.asarray(draws, float), ((1 - prob) / 2, (1 + prob) / 2)
    mean, x = angles.centred(x, start)
    return {"mean": mean} | {f"{100 * q:.3g}%": np.quantile(x, q, 0) for q in levels}
