"""The mixture over a measure, with its labels summed out."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, biject_to, constraints

from numpyro_bnp.core import kernels, probes
from numpyro_bnp.core.binary import Binary
from numpyro_bnp.core.labels import RowLabels, read_labels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.core.rows import Rows, as_rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.mixture import arguments
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.quantiles import invert_cdf
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, Key, PerRow, PyTree, Scalar, Shape


def _where_rows(keep: PerRow, x: Array, other: Array) -> Array:
    return jnp.where(keep.reshape(keep.shape + (1,) * (x.ndim - 1)), x, other)


class Mixture(Likelihood):
    r"""The likelihood of a mixture over a random measure, with each row's label summed out.

    .. math:: p(y) = \sum_{k=1}^K w_k \, f(y \mid \theta_k)

    Over a Dirichlet process, this is the mixture of :cite:t:`lo1984` and :cite:t:`escobar1995`. Put
    the site in a plate of rows, and observe data shaped ``(rows, *features)``.

    :param measure: the weights :math:`w_k` and atoms :math:`\theta_k`, as
        :func:`numpyro_bnp.measure` returned them. It may be indexed by each row's group, as in
        ``G[group]``, or taken at each row's features, as in ``G.at(x)``.
    :param kernel: a function from one atom to the NumPyro distribution :math:`f` of one
        observation. The default is the kernel of the base, which must then be a family.
    :param covariates: an array shaped ``(rows, ...)``, or a dict or tuple of them. The kernel is
        then called as ``kernel(atom, row)``. By default there are none.
    :param missing: booleans, shaped as the data or ``(rows,)``, that mark what is to be
        marginalised. The data may hold anything there. By default nothing is missing, except that
        ``families.Columns`` takes NaN as missing.
    :param weights: non-negative numbers shaped ``(rows,)``. A row of weight ``n`` stands for ``n``
        copies, each with its own label. Gibbs needs whole numbers. By default each row counts once.
    :param bounds: ``(lower, upper)``, each shaped as the data, for censored data. An observation is
        known only to lie between them, and either may be infinite. Where they are equal it is known
        exactly, and must equal them. Elsewhere the data may hold anything. The kernel needs a CDF.
        By default nothing is censored.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> def model(y=None):
    ...     G = bnp.measure("G", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("rows", 8):
    ...         numpyro.sample("y", bnp.Mixture(G), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["y"].shape
    (100, 8)
    """

    pytree_data_fields = (
        "kernel",
        "covariates",
        "missing",
        "labels",
        "_support",
        "weights",
        "bounds",
    )
    labels_each_row = True

    def __init__(
        self,
        measure: Measure,
        kernel: kernels.Kernel | None = None,
        *,
        covariates: Input = None,
        missing: Input = None,
        weights: Input = None,
        bounds: tuple[Input, Input] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.set_measure(measure)
        self.covariates = inputs.as_arrays(f"{self._title}: covariates", covariates)
        self.kernel: kernels.Kernel | None = (
            None if kernel is None else jax.tree_util.Partial(kernel)
        )
        self.missing = inputs.missing(self._title, missing)
        self.weights = arguments.read_weights(self._title, weights)
        self.bounds = arguments.read_bounds(self._title, bounds)
        self.labels: Array | None = None
        self._check_arguments()
        if self.kernel is None and (family := measure.family) is not None:
            if not family.is_conjugate or not (self.bounds is None or family.censors):
                self.kernel = jax.tree_util.Partial(type(family).kernel, family)

        def shapes_of_one(tree: PyTree, axes: int) -> PyTree:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape[axes:], jnp.result_type(x)), tree
            )

        atom = shapes_of_one(measure.pools, len(measure.pool_shape) + 1)
        row = shapes_of_one(self.covariates, 1)
        event_shape, self._support, has_params = probes.signature(self._kernel, atom, row)
        if has_params:
            self.kernel = probes.with_params(jax.tree_util.Partial(self._kernel), atom, row)
        if self.kernel is not None:
            self.kernel = probes.OfOneAtom.of(self.kernel, atom, row)
        if self.bounds is not None and not probes.has_cdf(self._kernel, atom, row):
            raise ValueError(
                f"{self._title}: bounds= needs a kernel with a cdf, of scalars or of independent "
                "features. Use another, such as that of families.DiagonalNormal."
            )
        compat.set_shapes(self, (), event_shape)
        super().__init__(self._rows_of_arguments(), event_shape, validate_args=validate_args)

    def _rows_of_arguments(self) -> Shape:
        """The shape of the rows that the measure's index and the other arguments describe."""
        shapes = {"measure": self.measure.batch_shape}
        for i, leaf in enumerate(jax.tree.leaves(self.covariates)):
            shapes[f"covariates[{i}]" if i else "covariates"] = leaf.shape[:1]
        if self.missing is not None:
            shapes["missing"] = self.missing.shape[: self.missing.ndim - self._missing_dims]
        if self.weights is not None:
            shapes["weights"] = self.weights.shape
        if self.bounds is not None:
            what, event_shape = f"{self._title}: bounds and one observation", self.event_shape
            whole = checks.broadcast(what, bounds=self.bounds[0].shape, observation=event_shape)
            shapes["bounds"] = whole[: len(whole) - len(event_shape)]
        return checks.broadcast(f"The rows of {self._title}", **shapes)

    def _check_arguments(self) -> None:
        family, given = self.measure.family, self.covariates is not None
        if self.kernel is None and (family is None or isinstance(family, Binary)):
            raise ValueError(
                f"{self._title} needs kernel=, a function from one atom to a distribution, since "
                "its base is not a conjugate family."
            )
        if self.kernel is None and family is not None and family.takes_covariates != given:
            cure = "takes none. Pass a kernel(atom, x)" if given else "needs them. Pass covariates="
            raise ValueError(f"{self._title}: for covariates, {type(family).__name__} {cure}.")
        if any(leaf.ndim == 0 for leaf in jax.tree.leaves(self.covariates)):
            raise ValueError(f"{self._title}: covariates need one row for each observation.")

    @property
    def _kernel(self) -> kernels.Kernel:
        return self.kernel or self.measure.family.kernel  # type: ignore[union-attr]

    @property
    def _missing_dims(self) -> int:
        """How many axes of ``missing`` are features: none if it has one flag for each row."""
        assert self.missing is not None
        return self.event_dim if self.missing.ndim > self.event_dim else 0

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def given(self, labels: Input) -> Self:
        """The distribution of the observations given their labels. A label of -1 is summed out."""
        new = copy.copy(self)
        new.labels = labels = read_labels(self._title, labels, self.measure.truncation)
        what, shape = f"The rows of {self._title}", () if labels is None else np.shape(labels)
        shape = checks.broadcast(what, rows=self.batch_shape, labels=shape)
        compat.set_shapes(new, shape, self.event_shape)
        return new

    def label_prior(self, name: str, value: Input) -> Distribution:
        """The law of the labels of these observations, or of simulated ones if they are None."""
        if self.weights is not None:
            raise ValueError(
                f"{name} has weights, so a row has a label for each of its copies. To make the "
                "labels a site, repeat the rows instead."
            )
        shape, logits = self.batch_shape, self.measure.log_weights
        if value is not None:
            shape = self.row_shape(name, self.convert(name, value))
        return RowLabels(jnp.maximum(logits, jnp.finfo(logits.dtype).min)).expand(shape)

    def _layout(self, shape: Shape) -> tuple[PyTree, PerRow | None, PerRow | None]:
        """The covariates, groups and known labels of the flattened rows."""
        covariates = jax.tree.map(lambda x: as_rows(x, shape, x.ndim - 1), self.covariates)
        groups = None if self.measure.num_groups == 1 else as_rows(self.measure.groups, shape)
        known = None if self.labels is None else as_rows(self.labels, shape).astype(jnp.int32)
        return covariates, groups, known

    @property
    def is_enumerated(self) -> bool:
        """Whether NumPyro may have laid every label along an axis that the data rightly lack."""
        return self.labels is not None and np.shape(self.labels)[:1] == (self.measure.truncation,)

    def row_shape(self, name: str, value: Array | np.ndarray) -> Shape:
        """The shape of the rows: the leading axes of ``value``, broadcast with the batch."""
        cut = value.ndim - self.event_dim
        if cut < 0 or value.shape[cut:] != self.event_shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but one observation has shape "
                f"{self.event_shape}. Put the rows first, and match the base to their features."
            )
        shape = value.shape[:cut]
        others = "plates, covariates, index, mask, labels, weights, bounds or missing="
        if self.is_enumerated:
            shape = checks.broadcast(f"The rows of {name}", rows=shape, expected=self.batch_shape)
        shape = inputs.batch_shape(name, others, shape, self.batch_shape)
        if math.prod(shape) == 0:
            raise ValueError(f"{name} has no rows. Pass some data, or obs=None to simulate.")
        return shape

    def gaps_in(self, value: Array | np.ndarray) -> Any:
        """Flags that broadcast against ``value``, and are true where it is missing; or ``None``."""
        flags, family = self.missing, self.measure.family
        if flags is not None:
            rule = f"{self._title}: missing= and one observation"
            cut = flags.ndim - self._missing_dims
            checks.broadcast(rule, missing=flags.shape[cut:], observation=self.event_shape)
            flags = flags if checks.is_traced(flags) else np.asarray(flags)
            flags = flags.reshape(flags.shape + (1,) * (self.event_dim - self._missing_dims))
        if family is not None and family.nan_is_missing:
            unknown = (jnp if checks.is_traced(value) else np).isnan(value)
            flags = unknown if flags is None else unknown | flags
        return flags

    def _missing_rows(self, flags: Any, shape: Shape) -> tuple[Array | None, PyTree, PerRow | None]:
        """The missing features of the flattened rows, their survey, and which rows have a value.

        If each row is whole or wholly missing, the first two are ``None``.
        """
        traced = checks.is_traced(flags)
        if flags is None or not (traced or flags.any()):
            return None, None, None
        xp = jnp if traced else np
        flags = as_rows(flags, shape, self.event_dim, xp)
        seen = ~flags.reshape(len(flags), -1).all(1)
        if flags.size == seen.size or not (traced or flags[seen].any()):
            return None, None, jnp.asarray(seen)
        flags = xp.broadcast_to(flags, (len(flags), *self.event_shape))
        family = self.measure.family if self.kernel is None else None
        survey = Gaps.of if family is None else family.survey
        gaps = None if traced else survey(flags.reshape(len(flags), -1) & seen[:, None])
        return jnp.asarray(flags), gaps, jnp.asarray(seen)

    def _censored_rows(self, shape: Shape) -> tuple[Array, tuple[Array, Array]]:
        """A point for each row, from which a fit starts, and the bounds of the flattened rows."""
        assert self.bounds is not None
        flat = (-1, *self.event_shape)
        lower, upper = (jnp.broadcast_to(x, shape + flat[1:]).reshape(flat) for x in self.bounds)
        point = arguments.point_between(lower, upper)
        point = jnp.floor(point) if self.support.is_discrete else point
        possible = _where_rows(self.support(point), point, self.support.feasible_like(point))
        return jnp.where(lower < upper, possible, lower), (lower, upper)

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> MixtureTerm:
        """Pair the mixture with observations. Rows where ``mask`` is false are left out."""
        name = name or f"obs= of {self._title}"
        value = self.convert(name, value)
        shape = self.row_shape(name, value)
        covariates, groups, known = self._layout(shape)
        missing, gaps, seen = self._missing_rows(self.gaps_in(value), shape)
        integers = self.support.is_discrete and not jnp.issubdtype(value.dtype, jnp.floating)
        value = as_rows(value, shape, self.event_dim).astype(int if integers else float)
        value, bounds = (value, None) if self.bounds is None else self._censored_rows(shape)
        active = None if mask is None else as_rows(mask, shape)
        if seen is not None:
            active = seen if active is None else active & seen
        if active is not None:
            # What is left out may hold anything, and must not put NaN in a gradient.
            stand_in = self.support.feasible_like(value).astype(value.dtype)

            def harmless(x: Array) -> Array:
                x = x if missing is None else jnp.where(missing, stand_in, x)
                return _where_rows(active, x, stand_in)

            value, bounds = jax.tree.map(harmless, (value, bounds))
            covariates = jax.tree.map(
                lambda x: _where_rows(active | _finite_rows(x), x, jnp.ones_like(x)), covariates
            )
        rows = Rows(value, covariates, missing, active, groups, known, gaps=gaps, bounds=bounds)
        if self.measure.features is not None:
            rows = rows._replace(weight_features=as_rows(self.measure.features, shape, 1))
        if self.weights is not None:
            xp = jnp if checks.is_traced(self.weights) else np
            rows = rows._replace(weight=as_rows(self.weights, shape, xp=xp))
        return self._term(rows, shape)

    def _term(self, rows: Rows, shape: Shape) -> MixtureTerm:
        measure = self.measure
        if measure.features is not None:  # the rows hold them now
            measure = measure.replace(index=None)
        return MixtureTerm(measure, self.kernel, rows, shape)

    def _by_row(self) -> Self:
        """The same law over a measure that has no features, for the calls that need no data."""
        new = copy.copy(self)
        new.measure = self.measure.by_row()
        return new

    def check(self, name: str, value: Input, mask: Input = None, strict: bool = True) -> None:
        """Refuse bad observations, working on the host. Whatever is traced passes.

        Unless ``strict``, a continuous value may lie outside the support, as on a plotting grid.
        """
        data = self.convert(name, value)
        shape, gaps = self.row_shape(name, data), self.gaps_in(data)
        if strict and not self.is_enumerated:
            self.refuse_repeats(name, data.shape)
        checks.whole(f"The index into measure {self.measure.name!r}", self.measure.groups)
        if not checks.is_traced((data, gaps, mask, self.bounds)):
            family = self.measure.family if self.kernel is None else None
            entries = arguments.Entries.read(name, data, gaps, mask, self.bounds, self.event_shape)
            arguments.check_covariates(name, self.covariates, entries, shape, bool(family), strict)
            arguments.check_values(name, entries, self.support, family, strict)
            if family is not None:
                arguments.warn_of_large_weights(name, self.weights, family)
        self._check_encoding(name, value)

    def obstacle(self, observed: bool) -> str:
        arguments.require_observed(self._title, self.bounds, observed)
        return ""

    def log_prob(self, value: Input) -> Array:
        self.check(f"obs= of {self._title}", value, strict=self._plated)
        term = self.bind(value)
        if self.kernel:
            return term.log_prob().reshape(term.shape)
        log_prob = _family_log_prob(term, self.support)
        return jnp.where(self._admits(term.rows.value), log_prob, -jnp.inf).reshape(term.shape)

    def padded(self, shape: Shape, size: int) -> Self | None:
        if type(self) is not Mixture or self.labels is not None:
            return None
        numbers = np.minimum(np.arange(size), math.prod(shape) - 1)

        def longer(x: Array, trailing: int) -> np.ndarray:
            return as_rows(x, shape, trailing, np)[numbers]

        new, measure, index = copy.copy(self), self.measure, None
        if measure.features is not None:
            index = longer(measure.features, 1)
        elif measure.num_groups > 1:
            index = longer(measure.groups, 0)
        new.measure = measure.replace(index=index)
        new.covariates = jax.tree.map(lambda x: longer(x, x.ndim - 1), self.covariates)
        new.missing = new.weights = new.bounds = None
        compat.set_shapes(new, (size,), self.event_shape)
        return new

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        if self.measure.features is not None:
            return self._by_row().sample(key, sample_shape)
        shape = sample_shape + self.batch_shape
        covariates, groups, known = self._layout(shape)
        size, (label_key, value_key) = math.prod(shape), split_key(key)
        groups = jnp.zeros(size, jnp.int32) if groups is None else groups
        labels = self.measure.sample_labels(label_key, groups)
        labels = labels if known is None else jnp.where(known < 0, labels, known)

        def draw(row: tuple[Key, Scalar, Scalar, PyTree]) -> Array:
            key, group, label, covariates = row
            atom = self.measure.atoms_of(group, label)
            value = kernels.component(self._kernel, atom, covariates).sample(key)
            # Group -1 marks a traced index or name that is not among the groups.
            nothing = jnp.nan if jnp.issubdtype(value.dtype, jnp.floating) else -1
            return value if self.measure.index is None else jnp.where(group < 0, nothing, value)

        rows = split_key(value_key, size), groups, labels, covariates
        width = sum(x[0].size for x in jax.tree.leaves(self.measure.flat_atoms))
        draws = map_rows(jax.vmap(draw), rows, width)
        return draws.reshape(self.shape(sample_shape))

    def _average(
        self,
        fn: Callable[[Distribution, Array], Array],
        value: Array | None = None,
        shape: Shape | None = None,
    ) -> Array:
        """The weighted mean over the atoms of ``fn(component, value[row])``, for each row."""
        if self.measure.features is not None:
            return self._by_row()._average(fn, value, shape)
        shape = self.batch_shape if shape is None else shape
        covariates, _, known = self._layout(shape)
        labels = jnp.arange(self.measure.truncation)

        def one(group: Scalar, row: PyTree, label: Scalar | None, value: Array) -> Array:
            weights = jnp.exp(self.measure.log_weights_of(group))
            weights = weights if label is None else jnp.where(label < 0, weights, label == labels)
            atoms = self.measure.atoms_of(group, labels)
            of_each = jax.vmap(lambda atom: fn(kernels.component(self._kernel, atom, row), value))
            return (weights * jnp.moveaxis(of_each(atoms), 0, -1)).sum(-1)

        value = None if value is None else as_rows(value, shape, self.event_dim)
        rows = as_rows(self.measure.groups, shape), covariates, known, value
        width = len(labels) * math.prod(self.event_shape)
        result = map_rows(lambda chunk: jax.vmap(one)(*chunk), rows, width)
        return result.reshape(shape + result.shape[1:])

    @property
    def mean(self) -> Array:
        return self._average(lambda d, _: d.mean)

    @property
    def variance(self) -> Array:
        return self._average(lambda d, mean: d.variance + (d.mean - mean) ** 2, self.mean)

    def cdf(self, value: Input) -> Array:
        value = inputs.as_array("value", value)
        return self._average(lambda d, x: d.cdf(x), value, self.row_shape("value", value))

    def icdf(self, q: Input) -> Array:
        """The quantiles of a continuous scalar, by bisection. The kernel needs a ``cdf``."""
        if self.event_shape or self.support.is_discrete:
            raise NotImplementedError(
                f"{self._title}: icdf needs a kernel of continuous scalars. Take the quantiles of "
                "draws from sample instead."
            )
        q = inputs.as_float("icdf: q", q)
        checks.require("icdf: q", q, lambda q: (q >= 0) & (q <= 1), "in [0, 1]")
        q = jnp.broadcast_to(q, checks.broadcast("icdf", q=q.shape, rows=self.batch_shape))
        return invert_cdf(self.cdf, self.log_prob, biject_to(self.support), q)


@jax.jit
def _family_log_prob(term: MixtureTerm, support: constraints.Constraint) -> Array:
    """Each row's log density under a conjugate family.

    This is compiled once, which is impossible for a kernel that the model makes anew in each run. A
    family's own log likelihood ignores the support, so that is tested here.
    """
    return jnp.where(support(term.rows.value), term.log_prob(), -jnp.inf)


def _finite_rows(x: Array) -> PerRow:
    return jnp.isfinite(x).reshape(len(x), -1).all(1)
