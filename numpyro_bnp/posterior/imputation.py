"""Completed data: the gaps and the censored values drawn from their conditional law."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, random

from numpyro_bnp.core import kernels
from numpyro_bnp.core.product import Product, join
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.table import CATEGORY, Table
from numpyro_bnp.data import checks
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops import gaussian
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.posterior import angles
from numpyro_bnp.posterior.assignments import health, row_sites
from numpyro_bnp.posterior.columns import given_table
from numpyro_bnp.posterior.draws import Draws, Health
from numpyro_bnp.posterior.mixing import split_r_hat
from numpyro_bnp.runtime import notices
from numpyro_bnp.types import Arrays, Input, Key, PerRow

if TYPE_CHECKING:
    import pandas as pd

# These bear only on a warning. It compares the quarters of the draws of up to so many cells, which
# is quick, and finds a column of which a whole cluster mixes badly.
_CHECKED_CELLS = 1000
# With fewer draws in a quarter, the worst of so many R-hats would be high by chance.
_LEAST_DRAWS = 50
# The R-hat of a cell that earns a warning. Independent draws practically never reach it.
_CELL_DISAGREES = 1.15


class CompletedTables(Sequence):
    """A sequence of pandas data frames with no gaps, one for each posterior draw.

    :func:`~numpyro_bnp.impute` returns it for a table. ``completed[i]`` makes the data frame of
    draw ``i`` when it is asked for, a slice gives a shorter sequence, and ``len`` gives the number
    of draws in all the chains. Observed cells are unchanged, and a column of integers is rounded.
    """

    def __init__(self, table: Table, values: np.ndarray, _start: float | None = None) -> None:
        self._table, self._start = table, _start  # the latter if the cells are angles
        #: The cells as a :class:`~numpyro_bnp.Table` encodes them, shaped
        #: ``(draws, rows, columns)``.
        self.values = values.reshape(-1, *table.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, draw: Any) -> Any:
        if isinstance(draw, slice):
            return CompletedTables(self._table, self.values[draw], self._start)
        return self._filled(self.values[draw])

    def _filled(self, values: np.ndarray) -> "pd.DataFrame":
        """The cells that were given keep all their digits."""
        given = np.asarray(self._table.values, float)
        kept = np.isclose(given, values, rtol=1e-6, atol=0)  # equal but for float32's rounding
        return self._table.to_frame(np.where(kept, given, values))

    def point_estimate(self) -> "pd.DataFrame":
        """Fill each gap with one value: the mean of a number, or the likeliest level of a category.

        :return: a pandas data frame with the rows and columns of the table.
        """
        values = self.values.mean(0, dtype=float)
        if self._start is not None:
            drawn = np.ptp(self.values, 0) > 0
            values[drawn] = angles.circular_mean(self.values[:, drawn], self._start)
        for j, column in enumerate(self._table.schema):
            if column.kind == CATEGORY:
                counts = [
                    (self.values[..., j] == level).sum(0) for level in range(len(column.levels))
                ]
                values[..., j] = np.argmax(counts, 0)
        return self._filled(values)

    def __repr__(self) -> str:
        return f"<{len(self):,} completed tables of the columns {self._table.columns}>"


def _conditional(key: Key, law: dist.Distribution, value: Array, missing: Array) -> Array:
    """One row, with its missing features drawn given the others."""
    if isinstance(law, Product):
        keys = Keys(key)
        parts = [_conditional(keys(), d, b.take(value), b.take(missing)) for b, d in law.items()]
        return join(law.blocks, parts)
    if type(law) is not dist.MultivariateNormal:  # its features are independent, or all missing
        return jnp.where(missing, law.sample(key), value)
    noise = random.normal(key, value.shape)
    return gaussian.draw_missing(noise, law.loc, law.scale_tril, value, Gaps.of(missing[None]))


def _filled_rows(keys: Keys, term: RowTerm, labels: PerRow) -> Array:
    rows = term.rows._replace(gaps=None)
    if rows.bounds is not None:
        rows = rows._replace(value=term.uncensored(keys(), labels))
    if rows.active is None:
        return rows.value

    def fill(key: Key, row: Rows, label: Array) -> Array:
        law = kernels.component(
            term.any_kernel, term.measure.atoms_of(row.group, label), row.covariates
        )
        missing = jnp.broadcast_to(~row.active, row.value.shape)  # type: ignore[operator]
        missing = missing if row.missing is None else missing | row.missing
        return _conditional(key, law, row.value, missing)

    each = split_key(keys(), rows.size), rows, labels
    return map_rows(lambda chunk: jax.vmap(fill)(*chunk), each, term.depth**2)


def complete(keys: Keys, run: Run, site: str) -> Array:
    """A site's data, with each missing or censored value drawn given all that is known."""
    term, given = run.term(site).given_other_labels(keys()), run.sites[site]["value"]
    values = _filled_rows(keys, term, term.draw_by_weight(keys()))
    values = values.reshape(*term.shape, *values.shape[1:])
    if isinstance(given, Rows):  # ``impute_from`` has padded them
        return values
    live = term.labelled if term.rows.live is not None else jnp.ones(term.rows.size, bool)
    live = live.reshape(term.shape + (1,) * (values.ndim - len(term.shape)))
    return jnp.where(live, values, jnp.asarray(given))  # padding stays as it was given


def imputable_sites(run: Run) -> list[str]:
    return [name for name in row_sites(run) if name in run.observed]


def _checked_sites(run: Run) -> dict[str, tuple[Table | None, float | None]]:
    """The sites to impute, each with its table, and the start of its turn if it holds angles."""
    found = {}
    for name in imputable_sites(run):
        fn, what = run.fn(name), f"To impute site {name!r}, each covariate"
        for x in jax.tree.leaves(fn.covariates if fn.labels_each_row else None):
            checks.require(what, x, np.isfinite, "finite", "Drop that row, or fill it in.")
        found[name] = given_table(run, name), angles.start_of(fn.row_support)
    return found


def _can_pad(rows: Rows) -> bool:
    """Padded rows are drawn too, so the kernel must be one that is sampled anyway. And sequences of
    unequal lengths must keep the user's own padding."""
    return rows.live is None and rows.active is not None


def _warn_if_unmixed(site: str, values: np.ndarray, table: Table | None) -> None:
    """Chains can agree on everything that is observed, and yet not on a cell that is missing.

    :param values: the completed data, with one leading axis of draws. With the four chains of
        ``fit``, its quarters are the chains.
    """
    cells, length = values.reshape(len(values), -1), len(values) // 4
    filled = np.flatnonzero(cells.min(0) < cells.max(0))
    if length < _LEAST_DRAWS or not filled.size:
        return
    filled = filled[:: math.ceil(filled.size / _CHECKED_CELLS)]
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hats = split_r_hat(cells[: 4 * length, filled].reshape(2, 2 * length, -1))
    if r_hats.max() > _CELL_DISAGREES:
        place = [int(i) for i in np.unravel_index(filled[r_hats.argmax()], values.shape[1:])]
        where = f"at {place}"
        if table is not None:
            where = f"in column {table.columns[place[-1]]!r} of the row at {place[:-1]}"
        notices.warn(
            f"impute: the draws of site {site!r} have not mixed. R-hat is {r_hats.max():.2f} for "
            f"the cell {where}. That happens if a column is missing from nearly a whole cluster, "
            "so that the data say little of it. Do not rely on those cells, or fit with more ess=."
        )


def impute(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    **kwargs: object,
) -> dict[str, Any]:
    """Fill in missing and censored values, once for each posterior draw.

    Each row's label is drawn given what is known of the row. Its missing cells, or its censored
    value, are then drawn given that label and its other cells. A masked row counts as wholly
    missing. This assumes that cells are missing at random. Analyse several of the completed data
    sets to carry their uncertainty into your results. Take them from far apart, as by ``[::50]``,
    since neighbouring draws are alike. It warns if the draws of a cell have not mixed.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the fitted rows or new ones.
    :param kwargs: keyword arguments of the model.
    :return: for each observed mixture or sequence, an array shaped as the draws' leading axes and
        then as the data, such as ``(draws, rows, features)``. For a table or a data frame it is a
        :class:`~numpyro_bnp.CompletedTables`, which is a sequence of data frames.

    **Example**

    >>> import jax
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> y = np.random.default_rng(0).normal(np.repeat([-10.0, 10.0], [60, 40]))
    >>> base = bnp.families.Normal.from_data(y)
    >>> def model(y, missing=None):
    ...     G = bnp.measure("G", bnp.DirichletProcess(0.5, base), truncation=10)
    ...     with numpyro.plate("data", len(y)):
    ...         numpyro.sample("y", bnp.Mixture(G, missing=missing), obs=y)
    >>> key = jax.random.key(0)
    >>> fit = bnp.NaturalSVI(model, verbose=False).run(key, 50, y, progress_bar=False)
    >>> new = np.array([9.5, np.nan, -10.5])
    >>> completed = fit.impute(new, np.isnan(new), num_draws=50)["y"]
    >>> completed.shape, bool(np.isnan(completed).any())
    ((50, 3), False)
    """
    return impute_from(Draws(Program(model, args, kwargs), samples), rng_key)


def impute_from(draws: Draws, key: Key) -> dict[str, Any]:
    """:func:`impute`, of draws that have been checked against their model."""
    sites = draws.program.survey(_checked_sites)
    if not sites:
        raise ValueError("impute needs an observed Mixture, HiddenMarkov or NestedMixture site.")
    names = list(sites)

    def one(key: Key, run: Run) -> tuple[Arrays, Health]:
        keys = Keys(key)
        return {name: complete(keys, run, name) for name in names}, health(run, names, {})

    draws = draws.padded(name for name in names if _can_pad(draws.terms[name].rows))
    completed, found = jax.device_get(draws.map(key, one))
    draws.report(found)
    results: dict[str, Any] = {}
    for name, (table, start) in sites.items():
        values, given = draws.own_rows(name, completed[name]), draws.program.outline.observed[name]
        given_type = jax.dtypes.canonicalize_dtype(given.dtype)
        values = values.astype(jnp.result_type(values, given_type), copy=False)
        _warn_if_unmixed(name, draws.along_one_axis(values), table)
        results[name] = values if table is None else CompletedTables(table, values, start)
    return results
