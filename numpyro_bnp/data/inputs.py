"""Converts and checks users' arrays: data, covariates, parameters, indices, masks and lengths.

Each function takes the name by which its errors call the argument. What is on the host stays there
as a NumPy array, so that it can be checked. A JAX array stays one, and traced values pass
unchecked. Callers use both kinds alike, so results that may be either have no static type.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.table import Table
from numpyro_bnp.data import checks
from numpyro_bnp.data.frames import encode_new_rows
from numpyro_bnp.types import Input, PyTree, Shape

# A matrix counts as symmetric to within this share of its scale, which allows for float32's
# rounding in the product that made it.
_MOST_ASYMMETRY = 1e-4


class NotNumbers(ValueError):
    """An argument holds strings or other objects."""


def as_array(name: str, x: Input) -> Any:
    """An array of numbers from a number, a list, or a NumPy, pandas or SciPy sparse object.

    Masked cells and pandas' missing values become NaN. Integers that are too large for JAX's
    integer type become floats, since JAX would wrap them around.
    """
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, Table):
        return x.as_numbers(name)
    if hasattr(x, "toarray"):
        x = x.toarray()
    elif not isinstance(x, np.ndarray) and checks.is_traced(x):
        return jnp.asarray(x)
    if getattr(getattr(x, "dtype", None), "kind", "") in ("M", "m"):
        raise ValueError(
            f"{name} holds dates or durations. Turn them into numbers in a unit of your choice, "
            "as (t - t.min()) / np.timedelta64(1, 'D') does."
        )
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: pad its rows. ({error})") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        array = _objects_as_numbers(name, x, array)
    if np.ma.is_masked(x) and isinstance(x, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(x), np.nan, array)
    if array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, _integer().dtype):
        if array.max() > _integer().max or array.min() < _integer().min:
            return array.astype(float)
    return array


def _integer() -> np.iinfo:
    return np.iinfo(jnp.result_type(int))


def _objects_as_numbers(name: str, x: Input, array: np.ndarray) -> np.ndarray:
    if hasattr(x, "columns") and hasattr(x, "items"):
        columns = [as_array(f"Column {label!r} of {name}", column) for label, column in x.items()]
        return np.column_stack(columns).astype(float)
    if array.dtype.kind in "Mm":  # a list of dates, whose type shows only now
        return as_array(name, array)
    try:
        if array.dtype == object:
            pandas = hasattr(x, "to_numpy")
            return x.to_numpy(float, na_value=np.nan) if pandas else array.astype(float)
    except (TypeError, ValueError):
        pass
    raise NotNumbers(
        f"{name} must hold real numbers, but starts with {array.ravel()[:3].tolist()}. Leave it "
        "out, or number its levels with pd.Categorical(x, levels).codes. For a regression, "
        "pd.get_dummies makes a column for each level. To cluster mixed columns, use as_table."
    )


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """:func:`as_array` on the entries of dicts and tuples. A list is one array."""

    def convert(path: jax.tree_util.KeyPath, x: Input) -> Array | np.ndarray:
        return as_array(name + jax.tree_util.keystr(path), x)

    return jax.tree_util.tree_map_with_path(convert, tree, is_leaf=lambda x: isinstance(x, list))


def as_float(name: str, x: Input) -> Any:
    x = as_array(name, x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def finite(name: str, value: Input) -> Any:
    value = as_float(name, value)
    checks.require(name, value, np.isfinite, "finite")
    return value


def positive(name: str, value: Input) -> Any:
    value = as_float(name, value)
    checks.require(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")
    return value


def cholesky(name: str, matrix: Input) -> Any:
    """The factor of a matrix that must be symmetric positive definite."""
    matrix = finite(name, matrix)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    if checks.is_traced(matrix):
        return jnp.linalg.cholesky(matrix)
    matrix = np.asarray(matrix, float)
    try:
        tril = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} must be positive definite. Add a positive amount to its diagonal."
        ) from None
    scale = np.linalg.norm(tril, axis=-1)
    skew = np.abs(matrix - np.swapaxes(matrix, -1, -2))
    if (skew > _MOST_ASYMMETRY * scale[..., None] * scale[..., None, :]).any():
        raise ValueError(f"{name} must be symmetric. If it is a factor L, pass L @ L.T.")
    return tril


def pitman_yor(owner: str, concentration: Input, discount: Input) -> tuple[Any, Any]:
    """Parameters with ``0 <= discount < 1`` and ``concentration > -discount``."""
    name = f"{owner}: concentration"
    concentration, discount = finite(name, concentration), as_float(f"{owner}: discount", discount)
    checks.broadcast(
        f"{owner}: parameters", concentration=concentration.shape, discount=discount.shape
    )
    checks.require(f"{owner}: discount", discount, lambda d: (d >= 0) & (d < 1), "in [0, 1)")
    if not checks.is_traced(discount):
        rule = "greater than -discount" if np.any(np.asarray(discount)) else "positive"
        checks.require(name, concentration, lambda a: a > -np.asarray(discount), rule)
    return concentration, discount


def missing(owner: str, flags: Input) -> Any:
    """The booleans of ``missing=``, or ``None``.

    ``np.isnan`` of a masked or nullable array gives a missing flag for each missing entry. Such a
    flag counts as true.
    """
    if flags is None:
        return None
    array = as_array(f"{owner}: missing", flags)
    types = flags.dtypes if hasattr(flags, "columns") else [getattr(flags, "dtype", array.dtype)]
    if array.dtype != bool and any(dtype.kind != "b" for dtype in types):
        raise ValueError(f"{owner}: missing must be boolean, such as np.isnan(y).")
    return array if array.dtype == bool else array != 0


def levels(x: Input) -> list[Any]:
    """The names of groups in the order of their numbers: a categorical's own, or else sorted."""
    categories = getattr(getattr(x, "dtype", None), "categories", None)
    if categories is not None:
        return list(categories)
    return sorted({label for label in np.ravel(x).tolist() if isinstance(label, str)})


def are_names(x: Input) -> bool:
    """Whether an index holds names, and not numbers."""
    try:
        as_array("The index", x)
    except ValueError as error:
        return isinstance(error, NotNumbers)
    return False


def codes(name: str, x: Input, num_groups: int | None = None) -> Any:
    """Group numbers: numbers stay as they are, and names become places among the :func:`levels`."""
    try:
        return as_array(name, x)
    except NotNumbers:
        places = {label: place for place, label in enumerate(levels(x))}
    labels = np.asarray(x)
    numbers = np.reshape([places.get(label, -1) for label in labels.ravel().tolist()], labels.shape)
    rule, cure = "the name of a group", "Fill it in, or drop that row."
    checks.require(name, labels, lambda _: numbers >= 0, rule, cure)
    if num_groups not in (None, len(places)):
        raise ValueError(
            f"{name} names {len(places)} groups, starting with {list(places)[:3]}, but there are "
            f"{num_groups}. Pass pd.Categorical(x, levels), with the name of every group in levels."
        )
    return numbers


def index(name: str, x: Input, num_groups: int | None = None) -> Any:
    """Group numbers of any shape, from numbers or names."""
    x, cure = codes(name, x, num_groups), "Number the groups from 0."
    if x.dtype == bool:
        raise ValueError(f"{name} must hold integers, but holds bool. {cure}")
    checks.whole(name, x, below=2**31 if num_groups is None else num_groups, cure=cure)
    return (x if checks.is_traced(x) else np.asarray(x)).astype(np.int32)


def groups(name: str, x: Input, num_groups: int | None = None) -> Any:
    """A vector of group numbers."""
    x = index(name, x, num_groups)
    if x.ndim != 1 or not x.size:
        raise ValueError(
            f"{name} must be a vector with a group number for each draw, but has shape {x.shape}."
        )
    return x


def like(name: str, new: Input, fitted: Input, new_groups: bool = False) -> Input:
    """New rows, with their columns and their groups' names matched to those of the fitted ones.

    :param new_groups: whether they may name groups that the fit did not have.
    """
    if isinstance(new, dict) and isinstance(fitted, dict):
        return {
            key: like(f"{name}[{key!r}]", x, fitted.get(key), new_groups) for key, x in new.items()
        }
    if isinstance(fitted, Table) and new is not None:
        return encode_new_rows(new, fitted)
    if isinstance(new, Table):
        return new
    if hasattr(new, "columns") and hasattr(fitted, "columns"):
        ours, theirs = list(fitted.columns), list(new.columns)
        shared = [label for label in ours if label in theirs]

        if ours == theirs or list(range(len(ours))) in (ours, theirs):  # the same, or unnamed
            return new
        if len(shared) < len(ours) == len(theirs):
            raise ValueError(
                f"{name} has the columns {theirs}, but the fit had {ours}. Rename them."
            )
        return new[shared + [label for label in theirs if label not in shared]]
    if not new_groups and _holds_names(new) and _holds_names(fitted):
        known, found = dict.fromkeys(levels(fitted)), levels(new)
        # A model that numbers the names itself would give these the numbers of others.
        if len(found) == len(known) and (unseen := [x for x in found if x not in known]):
            raise ValueError(
                f"{name} has the groups {unseen}, but the fit had {list(known)}. For new groups, "
                "see numpyro_bnp.sample_local."
            )
    return new


def _holds_names(x: object) -> bool:
    if isinstance(x, list):
        return bool(x) and isinstance(x[0], str)
    return getattr(getattr(x, "dtype", None), "kind", "") in ("O", "U")


def batch_shape(name: str, others: str, observed: Shape, expected: Shape) -> Shape:
    """The shape to which a site's observations and its other arguments broadcast.

    A column of n entries beside a vector of n would pair every row with every other, so that the
    data counted n times. That is refused.
    """
    what = f"The rows of {name} and of its {others}"
    shape = checks.broadcast(what, observations=observed, expected=expected)
    padded = (1,) * (len(shape) - len(observed)) + observed
    if any(have == 1 < need and need in observed for have, need in zip(padded, shape, strict=True)):
        culprit = name if observed[-1] == 1 else f"One of the {others} of {name}"
        raise ValueError(
            f"{culprit} is a column, so rows of shape {observed} would be repeated to {shape}. "
            "Drop its axis of length 1, as np.ravel does."
        )
    return shape
