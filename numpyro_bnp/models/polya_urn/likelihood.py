"""Draws from Dirichlet processes that are centred on a regression's response distribution."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.core.kernels import safe_log_prob
from numpyro_bnp.core.protocols.likelihood import refuse_plates
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.tables import founders
from numpyro_bnp.types import Input, Key, PerRow, Shape

#: A NumPy array while it is concrete, so that it can be checked, and a JAX array once traced.
_HostOrTraced: TypeAlias = np.ndarray | Array


def _first_equal(rows: _HostOrTraced) -> _HostOrTraced:
    """For each row of a matrix, the number of the first row that equals it."""
    unique: Callable = partial(jnp.unique, size=len(rows)) if checks.is_traced(rows) else np.unique
    _, first, inverse = unique(rows, return_index=True, return_inverse=True, axis=0)
    return first[inverse.reshape(len(rows))]


class PolyaUrn(UnknownShapes, Distribution):
    r"""The likelihood of a regression whose response distribution is relaxed nonparametrically.

    .. math:: G_x \sim \mathrm{DP}(\alpha(x), H_x), \quad y_i \sim G_{x_i}

    Each :math:`G_x` is integrated out, so rows with equal covariates follow the urn of
    :cite:t:`blackwell1973`. With a generalised linear model as :math:`H_x`, this is the model of
    :cite:t:`carota2002`, which becomes that linear model as the concentration grows. A value holds
    all the rows, shaped ``(rows,)``, so the site goes in no plate.

    :param concentration: :math:`\alpha > 0`, a scalar or shaped ``(rows,)``.
    :param base: :math:`H_x`, a NumPyro distribution of scalars with the batch shape ``()`` or
        ``(rows,)``. If it is continuous, a repeated value counts as a probability and a new one as
        a density.
    :param covariates: :math:`x`, shaped ``(rows, ...)``, or the number of each row's group. Equal
        rows share a :math:`G_x`, and so must have the same concentration and base.
    :param missing: booleans shaped ``(rows,)``. Those rows are left out, and may hold anything. By
        default none is missing.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    pytree_data_fields = ("concentration", "base", "group", "missing", "covariates")

    def __init__(
        self,
        concentration: Input,
        base: Distribution,
        covariates: Input,
        *,
        missing: Input = None,
        validate_args: bool | None = None,
    ) -> None:
        x = inputs.codes("PolyaUrn: covariates", covariates)
        if inputs.are_names(covariates):
            # New rows are matched to fitted ones by their covariates, so a name's code must not
            # depend on which other names are present. It is 64 bits of the name's hash.
            digests = (sha256(str(name).encode()).digest() for name in inputs.levels(covariates))
            x = np.array([np.frombuffer(digest, np.uint16, 4) for digest in digests])[x]
        x = inputs.finite("PolyaUrn: covariates", x)
        if not isinstance(base, Distribution) or base.event_shape or not (x.ndim and x.size):
            raise ValueError(
                "PolyaUrn needs a distribution of scalars as its base, and covariates with one row "
                "for each observation."
            )
        self.concentration = inputs.positive("PolyaUrn: concentration", concentration)
        self.missing = inputs.missing("PolyaUrn", False if missing is None else missing)
        self.base, self.covariates = base, x.reshape(len(x), -1)
        self.group = _first_equal(self.covariates)
        parts = {"concentration": self.concentration.shape, "base": base.batch_shape}
        for name, shape in (parts | {"missing": self.missing.shape}).items():
            if shape not in ((), (1,), (len(x),)):
                raise ValueError(
                    f"PolyaUrn: {name} has shape {shape}, but covariates has {len(x)} rows."
                )
        for name, tree in ("concentration", self.concentration), ("base", base):
            for leaf in jax.tree.leaves(tree):
                if np.shape(leaf)[:1] == (len(x),) and not checks.is_traced(self.group):
                    rule, cure = "equal in rows with equal covariates", "Pass all that it reads."
                    checks.require(f"PolyaUrn: {name}", leaf, self._agrees, rule, cure)
        super().__init__((), (len(x),), validate_args=validate_args)

    def _agrees(self, x: np.ndarray) -> np.ndarray:
        """Whether each row's entry is that of the first row with the same covariates.

        The tolerance allows for a matrix product that rounds equal rows differently in float32.
        """
        return np.isclose(x, x[self.group], rtol=1e-4, atol=1e-6)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.base.support, 1)

    def expand(self, batch_shape: Shape) -> Self:
        """Refuse to be put in a plate, since a value holds all the rows.

        :param batch_shape: the requested batch shape, which must be empty.
        :return: this distribution.
        """
        refuse_plates("PolyaUrn", batch_shape)
        return self

    def check(self, name: str, value: Input, skip: _HostOrTraced | np.bool_) -> _HostOrTraced:
        """Raise ``ValueError`` unless the observations are finite and in the base's support.

        :param name: what an error calls the observations.
        :param value: the observations, shaped ``(rows,)``.
        :param skip: booleans, a scalar or shaped ``(rows,)``, that mark rows not to be checked.
        :return: ``value`` as an array.
        """
        value = inputs.as_array(name, value)
        if value.shape != self.event_shape:
            raise ValueError(f"{name} has shape {value.shape}, but needs {self.event_shape}.")
        if not checks.is_traced((value, skip)):
            value, skip = np.asarray(value), np.asarray(skip)
            cure = "Mark missing rows with missing=np.isnan(y)."
            checks.require(name, value, lambda y: np.isfinite(y) | skip, "finite", cure)
            checks.in_support(name, value, self.base.support, ~skip)
        return value

    def _score(
        self,
        value: Input,
        scored: _HostOrTraced | np.bool_,
        others: Callable[[_HostOrTraced], _HostOrTraced],
    ) -> PerRow:
        """The log predictive density of each of the ``scored`` rows, and 0 for the rest.

        :param others: given a class number for each row, it counts for each row the rows of that
            class on which it is conditioned. The classes are either the groups of equal covariates,
            or the sets of tied values within them.
        """
        value = self.check("obs= of PolyaUrn", value, ~scored)
        xp = jnp if checks.is_traced((value, scored, self.group)) else np
        kept = xp.where(scored, value, 0)
        ties = others(_first_equal(xp.stack([self.group, kept], 1)))
        stand_in = self.base.support.feasible_like(jnp.asarray(value, float))
        inside = jnp.where(scored, value, stand_in)
        discrete, a = self.base.support.is_discrete, self.concentration
        fresh = jnp.log(a) + safe_log_prob(self.base, inside)
        repeated = jnp.log(jnp.maximum(ties, 1.0))
        repeated = jnp.logaddexp(fresh, repeated) if discrete else repeated
        log_prob = jnp.where(ties > 0, repeated, fresh) - jnp.log(a + others(self.group))
        return jnp.where(scored, log_prob, 0.0)

    def log_prob(self, value: Input) -> Array:
        """Compute the joint log density of all the rows that are not missing.

        :param value: the observations, shaped ``(..., rows)``.
        :return: the log density, with the leading axes of ``value``.
        """
        value = inputs.as_array("obs= of PolyaUrn", value)
        if value.ndim > 1 and value.shape[-1:] == self.event_shape:
            return jax.vmap(self.log_prob)(jnp.asarray(value))

        def earlier(first: _HostOrTraced) -> _HostOrTraced:
            """For each row, how many earlier rows are in its class and are not missing."""
            xp = jnp if checks.is_traced((first, self.missing)) else np
            first = xp.where(self.missing, -1, first)
            order = xp.argsort(first, stable=True)
            ranks = xp.arange(len(first)) - xp.searchsorted(first[order], first[order])
            return ranks[xp.argsort(order)]

        return self._score(value, ~self.missing, earlier).sum()

    def log_prob_pointwise(self, value: Input, held_out: bool = False) -> PerRow:
        """Compute each row's log density given all the other rows that are not missing.

        :param value: the observations, shaped ``(rows,)``.
        :param held_out: whether also to score the missing rows, each on its own, as a test set. By
            default they score 0.
        :return: the log densities, shaped ``(rows,)``.
        """
        seen = jnp.broadcast_to(~self.missing, self.event_shape).astype(float)

        def others(first: _HostOrTraced) -> Array:
            return jax.ops.segment_sum(seen, first, len(seen))[first] - seen

        return self._score(value, np.True_ if held_out else ~self.missing, others)

    def _draw(self, key: Key, value: ArrayLike, given: ArrayLike, *more: "PolyaUrn") -> PerRow:
        """Draw from the urns, keeping ``value`` in the rows where ``given`` is true.

        :param more: urns whose rows follow these, and share each distribution with them.
        """
        urns, (seat_key, *keys) = (self, *more), split_key(key, 2 + len(more))
        a = jnp.concatenate([jnp.broadcast_to(x.concentration, x.event_shape) for x in urns])
        bases = (urn.base.expand(urn.event_shape) for urn in urns)
        fresh = jnp.concatenate([x.sample(k) for x, k in zip(bases, keys, strict=True)])
        xp = jnp if checks.is_traced([urn.covariates for urn in urns]) else np
        group = _first_equal(xp.concatenate([x.covariates for x in urns])) if more else self.group
        dishes = jnp.where(given, jnp.nan_to_num(value).astype(fresh.dtype), fresh)
        return dishes[founders(seat_key, a, jnp.asarray(group, jnp.int32), given=given)]

    def sample_after(self, key: Key, earlier: "PolyaUrn", value: Input) -> Array:
        """Draw these rows, given earlier ones that may have the same covariates.

        :param key: a JAX random key.
        :param earlier: the urn of the earlier rows.
        :param value: their observations.
        :return: the draws, shaped ``(rows,)``.
        """
        (size,), seen = self.event_shape, jnp.broadcast_to(~earlier.missing, earlier.event_shape)
        value, given = (jnp.pad(x, (0, size)) for x in (jnp.asarray(value), seen))
        return earlier._draw(key, value, given, self)[-size:]

    def impute(self, key: Key, value: Input) -> Array:
        """Draw the missing rows jointly, given the others.

        :param key: a JAX random key.
        :param value: the observations, shaped ``(rows,)``.
        :return: ``value`` with its missing rows filled in.
        """
        return self._draw(key, self.check("impute: value", value, self.missing), ~self.missing)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        """Draw all the rows from their urns.

        :param key: a JAX random key.
        :param sample_shape: the shape of the independent draws. The default is a single draw.
        :return: the draws, shaped ``(*sample_shape, rows)``.
        """
        keys = split_key(key, int(np.prod(sample_shape)))
        return jax.vmap(lambda k: self._draw(k, 0.0, False))(keys).reshape(self.shape(sample_shape))

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.base.mean, self.event_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self.base.variance, self.event_shape)
