"""Observations that are atoms themselves, as the words of a language model are (Teh 2006)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.core.rows import Rows, as_rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import gammaln
from numpyro_bnp.types import Arrays, AtomCounts, Input, Key, LogWeights, Order, Shape


class Vocabulary(Process):
    r"""Equal weights on a fixed set of symbols, as the root of a hierarchy.

    .. math:: G = \frac{1}{V} \sum_{k=0}^{V-1} \delta_k

    Its atoms have no parameters: a symbol is the number of its atom. Put Pitman-Yor processes below
    it and observe them with :class:`Symbols`, for the language model of :cite:t:`teh2006b`. Leave
    the truncation of its measure out.

    :param size: the number of symbols :math:`V`.
    """

    def __init__(self, size: int) -> None:
        self.size, self.base = checks.size("Vocabulary: size", size), {}

    @property
    def default_truncation(self) -> int:
        return self.size

    def log_weights(self, sample: Sample, counts: AtomCounts) -> LogWeights:
        if counts.shape[-1] != self.size:
            raise ValueError(
                f"Vocabulary has {self.size} symbols, but truncation={counts.shape[-1]}. Leave the "
                "truncation out."
            )
        return jnp.full(counts.shape, -np.log(self.size))

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        total = counts.sum(-1)
        return gammaln(total + 1) - gammaln(counts + 1).sum(-1) - total * np.log(self.size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SymbolTerm(Term[None]):
    """The labels are the data, so there is nothing to draw."""

    measure: Measure
    rows: Rows
    reported: ClassVar[Mapping[str, str]] = {}
    description: ClassVar[str] = "observed"

    @property
    def names_atoms(self) -> bool:
        return True

    @property
    def label_shapes(self) -> dict[str, Shape]:
        return {}

    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> None:
        return None

    def counts(self, labels: None, hierarchy: Hierarchy) -> Arrays:
        measure, rows = self.measure, self.rows
        counts = jnp.zeros((measure.num_groups, measure.truncation), jnp.int32)
        counts = counts.at[rows.group, rows.value].add(jnp.asarray(rows.active, jnp.int32))
        return {measure.name: counts.reshape(measure.group_log_weights.shape).astype(float)}

    def log_prob_given(self, labels: None, collapsed: bool) -> Array:
        return jnp.zeros(())

    def renumber(self, labels: None, order: Order) -> NoReturn:
        raise NotImplementedError("Symbols are the numbers of atoms, which cannot change.")

    def report(self, labels: None) -> Arrays:
        return {}


class Symbols(Likelihood):
    r"""The likelihood of symbols, such as words, that are drawn directly from a measure.

    .. math:: P(y = k) = w_k, \quad k = 0, \dots, K - 1

    An observation is the number of an atom. This is ``Categorical(measure.weights)`` in a form that
    keeps the engines' closed forms, and that costs nothing for the atoms that a row does not have.
    It is the likelihood of the language model of :cite:t:`teh2006b`.

    :param measure: the measure with the weights :math:`w_k`, usually a descendant of a
        :class:`Vocabulary`. Index it by each row's group, as in ``G[context]``.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    def __init__(self, measure: Measure, *, validate_args: bool | None = None) -> None:
        self.set_measure(measure)
        super().__init__(measure.batch_shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.measure.truncation - 1)

    def obstacle(self, observed: bool) -> str:
        return "" if observed else "is not observed"

    def check(self, name: str, value: Input, mask: Input = None, strict: bool = True) -> None:
        value = self.convert(name, value)
        if strict:
            self.refuse_repeats(name, value.shape)
        if not checks.is_traced((value, mask)):
            cure = "Number the symbols from 0, as pandas.factorize does, and give their count."
            used = np.where(True if mask is None else mask, value, 0)
            checks.whole(name, used, self.measure.truncation, cure=cure)

    def _rows(self, name: str, value: Input, mask: Input) -> tuple[Rows, Shape]:
        value = self.convert(name, value)
        shape = inputs.batch_shape(name, "plates, index or mask", value.shape, self.batch_shape)
        active = as_rows(True if mask is None else mask, shape)
        group = as_rows(self.measure.groups, shape)
        value = jnp.where(active, as_rows(value, shape), 0)
        # What is traced cannot be refused, so a value that is no symbol is kept out of the support.
        value = jnp.where(self.support(value), value.astype(jnp.int32), self.measure.truncation)
        return Rows(value, active=active, group=group), shape

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> SymbolTerm:
        rows = self._rows(name or f"obs= of {self._title}", value, mask)[0]
        return SymbolTerm(self.measure, rows)

    def log_prob(self, value: Input) -> Array:
        self.check(name := f"obs= of {self._title}", value, strict=self._plated)
        rows, shape = self._rows(name, value, None)
        by_group = self.measure.group_log_weights.reshape(-1, self.measure.truncation)
        valid = self.support(rows.value) & (jnp.asarray(rows.group) >= 0)
        return jnp.where(valid, by_group[rows.group, rows.value], -jnp.inf).reshape(shape)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        groups = jnp.broadcast_to(self.measure.groups, self.shape(sample_shape))
        return self.measure.sample_labels(key, groups)
