"""The mixture in which all the rows of one owner, which users call a group, share a measure."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_bnp.core import kernels
from numpyro_bnp.core.measures import Measure, NestedMeasure
from numpyro_bnp.core.protocols.likelihood import Likelihood, refuse_plates
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.mixture.inner import InnerMixture
from numpyro_bnp.models.nested.term import NestedTerm
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.linalg import einsum
from numpyro_bnp.types import Input, Key, Shape


class NestedMixture(Likelihood):
    r"""The likelihood that clusters whole groups by the distribution of their rows.

    Each group :math:`g` draws one of the inner measures that are the atoms of ``measure``, and its
    rows :math:`y_{gi}` are a mixture over that:

    .. math:: p(y_g) = \sum_k \pi_k \prod_i \sum_l w_{kl} \, f(y_{gi} \mid \theta_{kl}).

    Both kinds of label are summed out. This is the nested Dirichlet process of
    :cite:t:`rodriguez2008`. If the base of the inner process is a measure, the inner measures share
    their atoms, as in the common atoms model of :cite:t:`denti2023`. A value holds all the rows,
    shaped ``(rows, *features)``, so the site goes in no plate.

    :param measure: a measure whose process has a process as its base. Its weights are :math:`\pi`,
        and its inner measures have the weights :math:`w` and atoms :math:`\theta`.
    :param group: each row's group, shaped ``(rows,)`` and numbered from 0. Names are numbered in
        sorted order, or in that of a pandas categorical.
    :param kernel: a function from one atom to the NumPyro distribution :math:`f` of one
        observation. The default is the kernel of the base, which must then be a family.
    :param num_groups: the number of groups. The default is one more than the largest group number.
        Give it under ``jit``.
    :param covariates: the covariates of each row, as for :class:`Mixture`.
    :param missing: booleans that mark what is to be marginalised, as for :class:`Mixture`.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> school = [0, 0, 0, 1, 1, 1, 2, 2]  # the group of each row
    >>> def model(y=None):
    ...     process = bnp.DirichletProcess(1.0, bnp.DirichletProcess(1.0, base))
    ...     Q = bnp.measure("Q", process, truncation=(3, 5))
    ...     numpyro.sample("y", bnp.NestedMixture(Q, school), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["Q_weights"].shape, draws["Q_inner_weights"].shape, draws["y"].shape
    ((100, 3), (100, 3, 5), (100, 8))
    """

    pytree_data_fields = ("outer", "group", "mixture")
    pytree_aux_fields = ("num_groups",)

    def __init__(
        self,
        measure: Measure,
        group: Input,
        kernel: kernels.Kernel | None = None,
        *,
        num_groups: int | None = None,
        covariates: Input = None,
        missing: Input = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(measure, NestedMeasure):
            raise ValueError(
                "NestedMixture needs a measure of measures. Pass measure(name, "
                "DirichletProcess(alpha, DirichletProcess(beta, base)))."
            )
        self.outer = measure
        self.set_measure(measure.inner)
        name = f"{self._title}: group"
        if num_groups is not None:
            num_groups = checks.size(f"{self._title}: num_groups", num_groups)
        self.group = inputs.groups(name, group)
        if num_groups is None and checks.is_traced(self.group):
            raise ValueError(
                f"{name} is traced, so the groups cannot be counted. Give num_groups=."
            )
        if num_groups is None:
            num_groups = int(np.max(np.asarray(self.group))) + 1
        self.num_groups = num_groups
        checks.whole(name, self.group, self.num_groups, cure="Correct it, or raise num_groups.")
        first = self.measure.replace(index=np.zeros(len(self.group), np.int32))
        self.mixture = InnerMixture(
            self._title, first, kernel, covariates=covariates, missing=missing
        )
        super().__init__((), self.mixture.shape(), validate_args=validate_args)

    @property
    def _title(self) -> str:
        return f"NestedMixture({self.outer.name})"

    @property
    def measures(self) -> tuple[Measure, ...]:
        return self.measure, self.outer

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.mixture.support, 1)

    @property
    def row_support(self) -> constraints.Constraint:
        return self.mixture.support

    def expand(self, batch_shape: Shape) -> Self:
        refuse_plates(self._title, batch_shape)
        return self

    def _rows(self, name: str, value: Input) -> Array | np.ndarray:
        value = self.convert(name, value)
        if value.shape != self.event_shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but needs {self.event_shape}: one observation "
                "for each entry of group."
            )
        return value

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> NestedTerm:
        rows = self.mixture.bind(self._rows(name or f"obs= of {self._title}", value), mask).rows
        rows, kernel = rows._replace(owner=jnp.asarray(self.group)), self.mixture.kernel
        return NestedTerm(self.measure, kernel, rows, (rows.size,), self.outer, self.num_groups)

    def check(self, name: str, value: Input, mask: Input = None) -> None:
        value = self._rows(name, value)
        self.mixture.check(name, value, mask)
        self._check_encoding(name, value)

    def log_prob_pointwise(self, value: Input) -> Array:
        """The log density of each group."""
        self.check(f"obs= of {self._title}", value)
        term = self.bind(value)
        return jnp.where(self.row_support(term.rows.value).all(), term.log_prob(), -jnp.inf)

    def log_prob(self, value: Input) -> Array:
        value = self.convert(f"obs= of {self._title}", value)
        if value.ndim > self.event_dim:
            return jnp.stack([self.log_prob(one) for one in value])
        return self.log_prob_pointwise(value).sum()

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        group_key, key = split_key(key)
        owners = jnp.zeros((*sample_shape, self.num_groups), int)
        picks = self.outer.sample_labels(group_key, owners)
        return self._rows_of(picks[..., self.group]).sample(key)

    def _rows_of(self, picks: Array | np.ndarray) -> InnerMixture:
        """The law of the rows, if each draws from the inner measure that ``picks`` gives it."""
        measure, plain = self.measure.replace(index=picks), self.mixture
        return InnerMixture(self._title, measure, plain.kernel, covariates=plain.covariates)

    @property
    def mean(self) -> Array:
        means = self._rows_of(np.arange(self.outer.truncation)[:, None]).mean
        mean = einsum("k,k...->...", self.outer.weights, means)
        return jnp.broadcast_to(mean, self.event_shape)
