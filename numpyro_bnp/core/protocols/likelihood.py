"""What the distributions over a measure have in common."""

import copy
import math
from itertools import zip_longest
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    constraints,
)
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.core.table import Centred, require_centred
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.pytree import is_outdated
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, PyTree, Shape


class Likelihood(UnknownShapes, Distribution):
    """The base class of distributions that draw labels from a measure, and sum them out.

    A subclass calls :meth:`set_measure`, lists its other arrays in ``pytree_data_fields``, and
    gives ``support``, ``log_prob`` and :meth:`bind`.

    :param batch_shape: the shape of the independent observations, as for any NumPyro distribution.
    :param event_shape: the shape of one observation.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    pytree_data_fields: tuple[str, ...] = ("measure",)
    pytree_aux_fields: tuple[str, ...] = ("_plated",)
    #: Labels that are given, if any.
    labels: Any = None
    #: Whether each entry of its batch is one row with one label.
    labels_each_row = False
    #: Further data that belong to its rows. A fit watches them for changes, as it does the rows.
    covariates: PyTree = None

    def __init_subclass__(cls, **options: object) -> None:
        """NumPyro's metaclass is not ``ABCMeta``, so this refuses an incomplete subclass."""
        super().__init_subclass__(**options)
        cls.__abstractmethods__ = frozenset(
            name
            for name in ("bind", "log_prob")
            if getattr(cls, name) in (getattr(Likelihood, name), getattr(Distribution, name, None))
        )

    def set_measure(self, measure: Measure) -> None:
        """Check and keep the measure that the labels are drawn from."""
        if not isinstance(measure, Measure):
            raise ValueError(
                f"{type(self).__name__} needs a measure, but got a {type(measure).__name__}. Pass "
                "the result of numpyro_bnp.measure(name, process)."
            )
        if measure.features is None or not self.labels_each_row:
            measure.require_normalized(type(self).__name__)
        self.measure, self._plated = measure, False

    @property
    def measures(self) -> tuple[Measure, ...]:
        """Its own measure, and then any others that it draws from."""
        return (self.measure,)

    def obstacle(self, observed: bool) -> str:
        """Why the engines cannot use this site's term, as a clause for a message; else empty."""
        return ""

    @property
    def _title(self) -> str:
        return f"{type(self).__name__}({self.measure.name})"

    @property
    def has_term(self) -> bool:
        """Whether :meth:`bind` describes the density, which a subclass may have changed."""
        changed = "log_prob" in vars(self) or is_outdated(type(self), ["bind"], ["log_prob"])
        return not changed

    @property
    def has_rsample(self) -> bool:
        return False

    @property
    def row_support(self) -> constraints.Constraint:
        """The support of one row of the term that :meth:`bind` makes."""
        return self.support

    def expand(self, batch_shape: Shape) -> Self:
        new = copy.copy(self)
        shape = ExpandedDistribution(self, tuple(batch_shape)).batch_shape
        compat.set_shapes(new, shape, self.event_shape)
        new._plated = True
        return new

    def mask(self, mask: Input) -> Distribution:
        return _masked(self, mask)

    def given(self, labels: Input) -> Self:
        """The law given these labels, or none. Only ``handlers.instantiate`` needs it."""
        raise NotImplementedError(f"{type(self).__name__} cannot be given its labels.")

    def convert(self, name: str, value: Input) -> Any:
        """Observations in the form that the other methods take."""
        family = self.measure.family
        table = None if family is None else family.as_table(name, value)
        return inputs.as_array(name, value) if table is None else table.marked_values()

    def _check_encoding(self, name: str, value: Input) -> None:
        """Refuse an array that should have been a table."""
        family = self.measure.family
        bare = isinstance(value, np.ndarray | Array) and not isinstance(value, Centred)
        if family is not None and family.schema and bare and not checks.is_traced(value):
            require_centred(name, family.schema, np.asarray(value))

    def _repeats(self, shape: Shape) -> Shape:
        """The lengths of the batch's axes along which data of this shape would be repeated.

        A bare number is meant for every row, and axes in front of the batch hold points to score.
        """
        own = shape[: len(shape) - self.event_dim]
        if not shape or len(own) > len(self.batch_shape):
            return ()
        pairs = zip_longest(own[::-1], self.batch_shape[::-1], fillvalue=1)
        return tuple(need for have, need in pairs if have == 1 < need)

    def refuse_repeats(self, name: str, shape: Shape, cure: str = "") -> None:
        """Refuse a site's data if broadcasting them to the batch would count them several times.

        :param name: the name of the data, for the error.
        :param shape: the shape of the data.
        :param cure: a further sentence for the error.
        """
        if repeats := self._repeats(shape):
            raise ValueError(
                f"{name} has shape {shape}, but the plates, index and other arguments of "
                f"{self._title} have shape {self.batch_shape}, so the data would count "
                f"{math.prod(repeats)} times. Give those one entry for each observation of shape "
                f"{self.event_shape}. {cure}".rstrip()
            )

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> Term:
        """The term that the engines run. Rows where ``mask`` is false are left out.

        :param name: the name of the site, which errors mention.
        """
        raise NotImplementedError

    def padded(self, shape: Shape, size: int) -> Self | None:
        """A law to sample from, whose ``size`` rows begin with those of ``shape``, flattened.

        Its covariates and its measure's index are NumPy's arrays here, and no other array may be
        read. ``None`` means no padding.
        """
        return None

    def supports(self, rows: PyTree) -> ArrayLike:
        """Whether a term's rows all lie in the support, which traced ones may not."""
        return self.row_support(rows.value).all()

    def _admits(self, value: Array) -> ArrayLike:
        """Which rows have possible counts and levels, if they are those of a table."""
        family = self.measure.family
        return True if family is None else family.admits(value)

    def check(self, name: str, value: Input, mask: Input = None) -> None:
        """Refuse bad observations, working on the host. Whatever is traced passes."""


class MaskedLikelihood(UnknownShapes, MaskedDistribution):
    """A masked likelihood that takes any input. NumPyro's own class takes only JAX's arrays."""

    def mask(self, mask: Input) -> Distribution:
        return _masked(self, mask)

    def expand(self, batch_shape: Shape) -> Distribution:
        return MaskedLikelihood(self.base_dist.expand(batch_shape), compat.mask_of(self))

    def log_prob(self, value: Input) -> Array:
        likelihood, mask = unwrap(self)
        name = f"obs= of {likelihood._title}"
        value = likelihood.convert(name, value)
        if np.ndim(compat.mask_of(self)) and likelihood.labels is None:
            rows = value.shape[: value.ndim - self.event_dim]
            inputs.batch_shape(name, "masks", rows, compat.mask_of(self).shape)
        if isinstance(value, np.ndarray | Array) and not isinstance(value, Centred):
            return super().log_prob(value)
        return jnp.where(mask, likelihood.log_prob(value), 0.0)


def _masked(distribution: Distribution, mask: Input) -> Distribution:
    if mask is True:
        return distribution
    if mask is not False:
        mask = inputs.as_array("mask", mask)
        checks.require("mask", mask, lambda x: ~np.isnan(x), "true or false")
    return MaskedLikelihood(distribution, mask)


def atom_probs(atoms: PyTree) -> PyTree:
    """The probability vectors of atoms: the atoms if bare, else their ``probs``, else ``None``."""
    return atoms.get("probs") if isinstance(atoms, dict) else atoms


def refuse_plates(title: str, batch_shape: Shape) -> None:
    if batch_shape:
        raise ValueError(
            f"{title} scores all its rows together, so a plate would count them once for each of "
            "its members. Take the site out of the plate."
        )


@promote_batch_shape.register
def _refuse_scan(d: Likelihood) -> Likelihood:
    raise NotImplementedError(
        f"{d._title} cannot be a site inside numpyro's scan. Put its rows in a plate, and pass "
        "whatever the scan computes for them as covariates=."
    )


_WRAPPERS = ExpandedDistribution, Independent, MaskedDistribution, MaskedLikelihood


def unwrap(fn: Distribution) -> tuple[Distribution, Any]:
    """What lies under plates, masks and ``to_event``, and the mask over its batch, if any."""
    shape, masks = fn.shape(), []
    while type(fn) in _WRAPPERS:  # a user's subclass of one may change the density
        if isinstance(fn, MaskedDistribution) and (flags := compat.mask_of(fn)) is not True:
            masks.append((inputs.as_array("mask", flags), fn.event_dim))
        fn = fn.base_dist
    mask = None
    for flags, event_dim in masks:
        flags = flags.reshape(flags.shape + (1,) * (event_dim - fn.event_dim))
        mask = flags if mask is None else mask & flags
    batch_shape = shape[: len(shape) - fn.event_dim]
    if isinstance(fn, Likelihood) and batch_shape != fn.batch_shape:
        fn = fn.expand(batch_shape)
    return fn, mask
