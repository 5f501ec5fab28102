"""Giving stored draws and fits the priors that they were made with, after a default has changed.

A file holds no model, so the user's program builds the table and the base again, with today's
defaults. Each therefore keeps what it used to be, and the stored sites show which is meant.

- Version 0.1.0 gave ``from_data`` a fixed width. Its draws lack the sites of a learned one.
- It took every spelling in a column of text, and every Arrow decimal, for a level. It took Arrow's
  dictionaries of numbers for those numbers. Its draws then have other numbers of levels.
- Its ``width="learn"`` did not allow for bins. No site shows that, so only the default does.
- It held the statistics of nearly collinear columns unsheared. Only a variational fit stores them.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from numpyro_bnp.core.bases import draw_atoms
from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.core.table import CATEGORY, Column, Table
from numpyro_bnp.data import text_columns
from numpyro_bnp.data.column_types import choose_schema, is_mostly_distinct
from numpyro_bnp.data.frames import encode_like
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, Message, Shape

if TYPE_CHECKING:
    import pandas as pd

FromData = TypeVar("FromData", bound=Callable[..., Any])


# Keeping the earlier defaults.


class _Default(str):
    """A default that can be told from the same word, typed."""


LEARN = _Default("learn")


def width_was(width: float) -> Callable[[FromData], FromData]:
    """Make a ``from_data`` that is given no width keep the family that it used to return.

    That family is built at once, since to build it later the base would have to keep the data.
    """

    def decorate(from_data: FromData) -> FromData:
        @wraps(from_data)
        def remembering(*args: object, **kwargs: object) -> Any:
            base = from_data(*args, **kwargs)
            if "width" in kwargs:
                return base
            return base.replace(earlier_default=from_data(*args, **kwargs, width=width))

        return cast(FromData, remembering)

    return decorate


def _earlier_column(column: Column, cells: "pd.Series", is_pandas: bool) -> Column:
    """How version 0.1.0 read a column whose type was not given. It raises if that version did."""
    import pandas as pd

    name, declared = column.name, cells.dtype == "category"
    if declared and not is_pandas and cells.cat.categories.dtype.kind in "iuf":
        return choose_schema(pd.DataFrame({name: cells.astype(object)}), {})[0]
    is_arrow_object = isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "O"
    texts = text_columns.strings(cells)
    is_tidy = column.kind == CATEGORY and set(column.levels).issuperset(texts)
    if is_tidy or not (is_arrow_object or texts):
        return column
    if not declared and is_mostly_distinct(cells):
        raise ValueError(f"Column {name!r} was taken for an identifier.")
    return choose_schema(pd.DataFrame({name: cells}), {name: CATEGORY})[0]


def with_earlier_reading(
    table: Table, given: Input, frame: "pd.DataFrame", typed: Collection[Hashable]
) -> Table:
    """The table, which keeps any columns that version 0.1.0 would have read in another way.

    :param given: what the user passed to ``as_table``, of which ``frame`` is the pandas form.
    :param typed: the columns whose type the user gave. Those are read as they always were.
    """
    import narwhals

    is_pandas = hasattr(given, "iloc") or not narwhals.dependencies.is_into_dataframe(given)
    untyped = [column for column in table.schema if column.name not in typed]
    try:
        earlier = [_earlier_column(column, frame[column.name], is_pandas) for column in untyped]
    except ValueError:  # that version refused the table, so there is no stored fit
        return table
    pairs = zip(earlier, untyped, strict=True)
    changed = tuple(old for old, new in pairs if old.levels != new.levels)
    return table.with_earlier_reading(encode_like(frame, changed)) if changed else table


def with_earlier_columns(base: Any, table: Table, **options: object) -> Any:
    """The result of ``Columns.from_data``, which keeps that of the table's earlier reading."""
    if not table.earlier_columns:
        return base
    return base.replace(earlier_default=type(base).from_data(table.as_read_earlier(), **options))


# Choosing between today's default and the earlier one.


def _with_parts_from(attribute: str, base: Any) -> Any:
    """The base, in which each part that has this attribute is replaced by its value."""

    def has(part: object) -> bool:
        return getattr(part, attribute, None) is not None

    if not isinstance(base, Hyperprior) or not any(map(has, jax.tree.leaves(base, has))):
        return base
    return jax.tree.map(lambda x: getattr(x, attribute) if has(x) else x, base, is_leaf=has)


def _sites(name: str, base: Any) -> dict[str, Shape]:
    """The latent and recorded sites of a base and its atoms, with the shapes of their last axes."""
    found: dict[str, Shape] = {}

    def sample(suffix: str, law: Distribution) -> Array:
        found[suffix] = law.shape()
        return jnp.ones(law.shape())

    def draw() -> None:
        family = base.family(sample) if isinstance(base, Hyperprior) else base
        of_base = set(found)
        atoms = draw_atoms(name, family, sample, base.batch_shape, 1)
        found.update({field: x.shape for field, x in atoms.items()})
        for suffix in found.keys() - of_base:  # these begin with the axes of plates and atoms
            found[suffix] = found[suffix][len(base.batch_shape) + 1 :]

    jax.eval_shape(draw)
    return {f"{name}_{suffix}": shape for suffix, shape in found.items()}


def _fitted_base(name: str, base: Any, shapes: Mapping[str, Shape], from_file: bool) -> Any:
    """The earlier default, if these sites and any that handlers now give are all of that base."""

    def stored(site: str) -> Shape | None:
        if site in shapes:
            return shapes[site]
        value = compat.substituted(site)
        return None if value is None else np.shape(value)

    earlier = _with_parts_from("earlier_default", base)
    if earlier is base or not (from_file or stored(f"{name}_weights") is not None):
        return base
    then = _sites(name, earlier)
    for site, last_axes in then.items():
        shape = stored(site)
        if shape is None and not from_file:
            return base
        if shape is not None and shape[len(shape) - len(last_axes) :] != last_axes:
            return base
    new_sites = _sites(name, base).keys() - then.keys()
    return earlier if all(stored(site) is None for site in new_sites) else base


def as_substituted(name: str, process: Process) -> Process:
    """The process of any draws that NumPyro's tools, such as ``Predictive``, are substituting."""
    base = _fitted_base(name, process.base, {}, from_file=False)
    return process if base is process.base else process.replace(base=base)


class AsStored(Messenger):
    """Gives each measure the base that it had when some sites were fitted.

    :param sites: by site, its draws or their shape.
    :param from_file: whether the sites are surely all that were fitted. A user may have left some
        out of a dict of draws, which must therefore show every site of the earlier default.
    :param sheared: false for statistics that were never sheared.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        sites: Mapping[str, Input],
        from_file: bool = True,
        sheared: bool = True,
    ) -> None:
        self.shapes = {n: x if isinstance(x, tuple) else np.shape(x) for n, x in sites.items()}
        self.from_file, self.sheared = from_file, sheared
        self.is_earlier: dict[str, bool] = {}  # by measure, found at its first message
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "measure":
            return
        name, base = msg["name"], msg["process"].base
        if name not in self.is_earlier:
            fitted = _fitted_base(name, base, self.shapes, self.from_file)
            self.is_earlier[name] = fitted is not base
        if self.is_earlier[name]:
            base = _with_parts_from("earlier_default", base)
        if not self.sheared:
            base = _with_parts_from("unsheared", base)
        if base is not msg["process"].base:
            msg["process"] = msg["process"].replace(base=base)


def as_in_variational_file(model: Callable[..., object], arrays: Mapping[str, Input]) -> AsStored:
    """The model of the variational fit whose file has these arrays."""
    sites = {}
    for key, array in arrays.items():
        match key.split(":"):
            case ["learned", "bases", *name] | ["learned", "normals", "loc", *name]:
                sites[":".join(name)] = array
            case ["concentrations", "loc", *name]:
                sites[":".join(name)] = array
            case ["summaries", measure, "statistics", "levels", "counts"]:
                sites[f"{measure}_levels_probs"] = array  # both have an entry for each level
    return AsStored(model, sites, sheared=any(key.endswith("inverse_shear") for key in arrays))
