"""The hidden Markov model over a measure of transitions, with its path summed out."""

import copy
import math
from dataclasses import replace
from typing import Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.core import kernels
from numpyro_bnp.core.labels import Labels, read_labels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.core.rows import Rows, as_rows
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.models.hmm import chains
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.hmm.term import ChainTerm
from numpyro_bnp.models.mixture.arguments import read_bounds, require_observed
from numpyro_bnp.models.mixture.inner import InnerMixture
from numpyro_bnp.models.mixture.likelihood import Mixture
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, Key, PerRow, PyTree, Shape

# Values that are not traced stay NumPy arrays, so that they can be checked on the host.
_HostOrDevice: TypeAlias = Array | np.ndarray

_NOT_BY_STEP = (
    "A whole sequence has one transition matrix, so drop any index or plate over its steps. Cut it "
    "into sequences by group, or let the kernel read the group through covariates=."
)


def _flat(x: ArrayLike, shape: Shape, trailing: int = 0) -> _HostOrDevice:
    """Broadcast all but the ``trailing`` axes of ``x`` to ``shape``, and merge them into rows."""
    return as_rows(x, shape, trailing, jnp if checks.is_traced(x) else np)


class HiddenMarkov(Likelihood):
    r"""The likelihood of a hidden Markov model, with the path of states summed out.

    .. math::

        z_1 \sim \beta, \quad z_t \mid z_{t-1} \sim \pi_{z_{t-1}}, \quad
        y_t \mid z_t \sim f(\cdot \mid \theta_{z_t})

    Over :class:`MarkovTransitions`, this is the infinite hidden Markov model
    :cite:p:`beal2001,teh2006,fox2011`. One value is a sequence, shaped ``(num_steps, *features)``.
    Leading axes hold more sequences.

    :param measure: a measure of ``MarkovTransitions``, which holds the transitions :math:`\pi`, the
        initial weights :math:`\beta` and the atoms :math:`\theta`. It may be indexed by each
        sequence's group.
    :param kernel: a function from one atom to the NumPyro distribution :math:`f` of one
        observation. The default is the kernel of the base, which must then be a family.
    :param num_steps: the length of the time axis.
    :param lengths: how many of those steps each sequence has, shaped ``(*sequences,)``. The rest
        are padding, and may hold anything. By default every sequence has them all.
    :param covariates: an array, or a dict or tuple of them. Each is shaped
        ``(*sequences, num_steps, ...)``, or ``(num_steps, ...)`` if all the sequences share it. The
        kernel is then called as ``kernel(atom, row)``. By default there are none.
    :param missing: booleans, shaped as the data or with one for each step, that mark what is to be
        marginalised. The default is as for :class:`Mixture`.
    :param bounds: ``(lower, upper)``, each shaped as the data, for censored steps as in
        :class:`Mixture`. By default nothing is censored.
    :param parallel: whether to run blocks of time side by side. By default an accelerator does so
        for a few long sequences.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import jax
    >>> import numpyro
    >>> from numpyro.infer import Predictive
    >>> import numpyro_bnp as bnp
    >>> base = bnp.families.Normal(0.0, 0.1, 2.0, 1.0)
    >>> def model(y=None):
    ...     G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0, stickiness=10.0))
    ...     numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=8), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["P_weights"].shape, draws["y"].shape
    ((100, 5, 5), (100, 8))
    """

    pytree_data_fields: tuple[str, ...] = (
        "kernel",
        "lengths",
        "covariates",
        "missing",
        "labels",
        "_step_support",
        "bounds",
    )
    pytree_aux_fields: tuple[str, ...] = ("parallel", "_covariate_dims", "_missing_dims")

    def __init__(
        self,
        measure: Measure,
        kernel: kernels.Kernel | None = None,
        *,
        num_steps: int,
        lengths: Input = None,
        covariates: Input = None,
        missing: Input = None,
        bounds: tuple[Input, Input] | None = None,
        parallel: bool | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.set_measure(measure)
        self._check_measure()
        size = checks.size(f"{self._title}: num_steps", num_steps)
        self.kernel = kernel  # the mixture of one step checks it, and makes it a pytree
        name = f"{self._title}: lengths"
        self.lengths = None if lengths is None else inputs.as_array(name, lengths)
        self.missing, self.parallel = inputs.missing(self._title, missing), parallel
        self.covariates = inputs.as_arrays(f"{self._title}: covariates", covariates)
        shapes = {"measure": measure.batch_shape[:-1]}
        if self.lengths is not None:
            cure = f"The arrays have num_steps={size}."
            checks.whole(name, self.lengths, below=size + 1, cure=cure)
            shapes["lengths"] = self.lengths.shape
        what = f"The sequences of {self._title}"
        known, leaves = checks.broadcast(what, **shapes), jax.tree.leaves(self.covariates)
        axes = [self._time_axis(leaf.shape, known, size) for leaf in leaves]
        self._covariate_dims = tuple(x.ndim - a - 1 for x, a in zip(leaves, axes, strict=True))
        for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
            shapes[f"covariates[{i}]" if i else "covariates"] = leaf.shape[:axis]
        rows = [
            np.zeros((1, *x.shape[a + 1 :]), x.dtype) for x, a in zip(leaves, axes, strict=True)
        ]
        self.bounds = read_bounds(self._title, bounds)
        # A mixture of one blank step finds the shape and the support of an observation.
        covariates = jax.tree.unflatten(jax.tree.structure(self.covariates), rows)
        step = self._mixture(0, covariates, bounds=None if bounds is None else (0.0, 0.0))
        event_shape, self._missing_dims = (size, *step.event_shape), 0
        self._step_support, self.kernel, self.labels = step.support, step.kernel, None
        if self.missing is not None:
            if self.missing.shape[-len(event_shape) :] == event_shape:
                self._missing_dims = step.event_dim
            elif self.missing.shape[-1:] != (size,):
                raise ValueError(
                    f"{self._title}: missing must end in the shape {event_shape} of a sequence, "
                    f"or in one flag for each step, but has shape {self.missing.shape}."
                )
            shapes["missing"] = self.missing.shape[: -1 - self._missing_dims]
        if self.bounds is not None:
            both = f"{self._title}: bounds and one sequence"
            whole = checks.broadcast(both, bounds=self.bounds[0].shape, sequence=event_shape)
            shapes["bounds"] = whole[: -len(event_shape)]
        super().__init__(checks.broadcast(what, **shapes), event_shape, validate_args=validate_args)

    def _check_measure(self) -> None:
        size, groups = self.measure.truncation, self.measure.groups
        whole = self.measure.initial is not None and self.measure.batch_shape[-1:] == (size,)
        if whole and not checks.is_traced(groups):
            whole = bool((np.asarray(groups) % size == np.arange(size)).all())
        if not whole:
            raise ValueError(
                f"{self._title} needs whole transition matrices. Pass measure(name, "
                "MarkovTransitions(concentration, G0)), indexed only along its plates."
            )

    def _time_axis(self, shape: Shape, batch: Shape, size: int) -> int:
        """Which axis of a covariate of this ``shape`` is time, for sequences of ``size`` steps.

        It is the axis after those of the sequences, if the covariate has them. Otherwise it is the
        first axis of that length, unless that could be an axis of sequences.
        """
        if shape[: len(batch) + 1] == (*batch, size) and batch:
            return len(batch)
        if size in shape and (shape.count(size) == 1 or batch or size == 1):
            return shape.index(size)
        raise ValueError(
            f"{self._title}: covariates need one time axis of num_steps={size}, but have shape "
            f"{shape}. If as many sequences have covariates of their own, say so with lengths=."
        )

    def _mixture(
        self, groups: ArrayLike, covariates: PyTree, missing: PyTree = None, bounds: PyTree = None
    ) -> Mixture:
        measure = self.measure.replace(index=inputs.as_array("groups", groups))
        return InnerMixture(
            self._title, measure, self.kernel, covariates=covariates, missing=missing, bounds=bounds
        )

    def _steps(self, shape: Shape) -> Mixture:
        """A plain mixture whose rows are the steps of all the sequences, ignoring their order."""
        leaves, tree = jax.tree.flatten(self.covariates)
        rows = [_flat(x, shape, n) for x, n in zip(leaves, self._covariate_dims, strict=True)]
        missing = None if self.missing is None else _flat(self.missing, shape, self._missing_dims)
        shared = self.measure.num_groups == self.measure.truncation
        groups = 0 if shared else _flat(self.measure.groups[..., :1], shape)
        features = self.event_shape[1:]
        bounds = jax.tree.map(
            lambda x: _flat(x, shape + features).reshape(-1, *features), self.bounds
        )
        return self._mixture(groups, jax.tree.unflatten(tree, rows), missing, bounds)

    def _live(self, shape: Shape, mask: Input = None) -> _HostOrDevice | None:
        """Which of the rows lie within their sequence; ``None`` if all do."""
        live = None if mask is None else inputs.as_array("mask", mask)[..., None]
        if self.lengths is not None:
            lengths = self.lengths if checks.is_traced(self.lengths) else np.asarray(self.lengths)
            within = lengths[..., None] > np.arange(shape[-1])
            live = within if live is None else live & within
        return None if live is None else _flat(live, shape)

    def _rows(self, name: str, value: Input) -> tuple[Shape, _HostOrDevice]:
        """The shape of the sequences and their steps, and the observations as rows."""
        value = self.convert(name, value)
        cut = value.ndim - self.event_dim
        if cut < 0 or value.shape[cut:] != self.event_shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but one sequence has shape {self.event_shape}. "
                "Put the sequences first, pad them to num_steps, and give lengths=."
            )
        if self.event_shape[0] in self._repeats(value.shape):
            self.refuse_repeats(name, value.shape, _NOT_BY_STEP)
        others = "plates, index, mask, lengths, covariates or missing="
        batch = inputs.batch_shape(name, others, value.shape[:cut], self.batch_shape)
        if math.prod(batch) == 0:
            raise ValueError(f"{name} has no sequences. Pass some data, or obs=None to simulate.")
        shape = (*batch, self.event_shape[0])
        return shape, _flat(value, shape, self.event_dim - 1)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self._step_support, 1)

    @property
    def row_support(self) -> constraints.Constraint:
        return self._step_support

    def given(self, labels: Input) -> Self:
        """The distribution of the sequences given their states. A state of -1 is summed out."""
        new = copy.copy(self)
        new.labels = labels = read_labels(self._title, labels, self.measure.truncation)
        if labels is not None:
            if labels.shape[-1:] != self.event_shape[:1]:
                raise ValueError(
                    f"The states of {self._title} have shape {labels.shape}, but need one for each "
                    f"of the {self.event_shape[0]} steps last. Give -1 where a state is unknown."
                )
            what = f"The sequences of {self._title}"
            batch = checks.broadcast(what, sequences=self.batch_shape, states=labels.shape[:-1])
            compat.set_shapes(new, batch, self.event_shape)
        return new

    def label_prior(self, name: str, value: Input) -> "Paths":
        """The law of the states of these sequences, or of simulated ones if they are None."""
        return Paths(self if value is None else self.expand(self._rows(name, value)[0][:-1]))

    def _known(self, shape: Shape, live: _HostOrDevice | None) -> PerRow | None:
        if self.labels is None:
            return None
        known = as_rows(self.labels, shape).astype(jnp.int32)
        return known if live is None else jnp.where(live, known, -1)

    def _term(self, rows: Rows, shape: Shape) -> SequenceRows:
        return ChainTerm(self.measure, self.kernel, rows, shape, self.parallel)

    def _unobserved(self, batch: Shape) -> SequenceRows:
        """The term of sequences with no observations, which holds only their known states."""
        shape = (*batch, self.event_shape[0])
        live = cast(Array | None, self._live(shape))
        groups = jnp.asarray(_flat(self.measure.groups[..., :1], shape))
        rows = Rows(jnp.zeros(len(groups)), group=groups, known=self._known(shape, live), live=live)
        return self._term(rows, shape)

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> SequenceRows:
        shape, value = self._rows(name or f"obs= of {self._title}", value)
        live = self._live(shape, mask)
        rows = self._steps(shape).bind(value, live).rows
        live = None if live is None else jnp.asarray(live)
        return self._term(rows._replace(known=self._known(shape, live), live=live), shape)

    def check(self, name: str, value: Input, mask: Input = None, strict: bool = True) -> None:
        given, (shape, value) = value, self._rows(name, value)
        if strict:
            self.refuse_repeats(name, self.convert(name, given).shape)
        self._check_encoding(name, given)
        if len(shape) > 1:
            name += ", with its sequences laid end to end,"
        self._steps(shape).check(name, value, self._live(shape, mask), strict)

    def obstacle(self, observed: bool) -> str:
        require_observed(self._title, self.bounds, observed)
        return ""

    def _bound(self, value: Input) -> SequenceRows:
        self.check(f"obs= of {self._title}", value, strict=False)
        return self.bind(value)

    def log_prob(self, value: Input) -> Array:
        term = self._bound(value)
        log_prob = term.log_prob() if self.kernel else _family_log_prob(term)
        # Traced inputs cannot be refused with an error, so invalid ones get a density of zero.
        value = term.rows.value.reshape(*term.shape, *self.event_shape[1:])
        valid = self.support(value) & (self.measure.groups[..., 0] >= 0)
        if self.kernel is None:
            valid &= jnp.broadcast_to(self._admits(value), term.shape).all(-1)
        if self.lengths is not None:
            valid &= (self.lengths >= 0) & (self.lengths <= term.rows_per_unit)
        return jnp.where(valid, log_prob.reshape(term.shape[:-1]), -jnp.inf)

    def log_prob_steps(self, value: Input) -> Array:
        """Compute the log density of each step given the steps before it.

        :param value: the observed sequences, shaped ``(*sequences, num_steps, *features)``.
        :return: an array shaped ``(*sequences, num_steps)``, with 0 at missing steps and in the
            padding.
        """
        return self._bound(value).log_prob_steps()

    def marginals(self, value: Input) -> Array:
        """Compute the probability of each state at each step, given the whole sequence.

        This is the forward-backward algorithm :cite:p:`rabiner1989`.

        :param value: the observed sequences, shaped ``(*sequences, num_steps, *features)``.
        :return: an array shaped ``(*sequences, num_steps, states)``, with 0 in the padding.
        """
        return self._bound(value).marginals()

    def best_path(self, value: Input) -> Array:
        """Find the most probable path of states, by the Viterbi algorithm :cite:p:`rabiner1989`.

        :param value: the observed sequences, shaped ``(*sequences, num_steps, *features)``.
        :return: the states, shaped ``(*sequences, num_steps)``, with -1 in the padding.
        """
        term = self._bound(value)
        return term.shaped(term.best_labels())

    def sample_path(self, key: Key, value: Input = None, sample_shape: Shape = ()) -> Array:
        """Draw paths of states, given the observations or from the prior.

        Given observations, this is forward filtering and backward sampling :cite:p:`chib1996`.

        :param key: a JAX random key.
        :param value: the observed sequences, shaped ``(*sequences, num_steps, *features)``. By
            default the paths come from the prior.
        :param sample_shape: the shape of the independent draws. The default is a single draw.
        :return: the states, shaped ``(*sample_shape, *sequences, num_steps)``, with -1 in the
            padding.
        """
        if value is not None:
            term, keys = self._bound(value), split_key(key, math.prod(sample_shape))
            paths = jax.lax.map(lambda key: term.shaped(term.draw_labels(key)), keys)
            return paths.reshape(sample_shape + term.shape)
        shape = (*sample_shape, *self.batch_shape, self.event_shape[0])
        paths, live = self._prior_paths(key, shape), self._live(shape)
        return (paths if live is None else jnp.where(live, paths, -1)).reshape(shape)

    def _prior_paths(self, key: Key, shape: Shape) -> Array:
        term = self._unobserved(shape[:-1])
        if self.labels is not None:
            return chains.sample(key, term.known_chain(), cast(ChainTerm, term).in_blocks).ravel()
        # A path from the prior is the continuation of a sequence that has no steps yet.
        nothing = jnp.zeros(term.rows.size, jnp.int32)
        empty = replace(term, rows=term.rows._replace(live=nothing.astype(bool)))
        return empty.continue_paths(key, nothing, shape[-1]).ravel()

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        """Draw sequences. All ``num_steps`` are drawn, whatever the ``lengths``."""
        path_key, key = split_key(key)
        shape = (*sample_shape, *self.batch_shape, self.event_shape[0])
        steps = self._steps(shape).given(self._prior_paths(path_key, shape))
        return steps.sample(key).reshape(self.shape(sample_shape))


class Paths(UnknownShapes, Distribution, Labels):
    """The states of hidden Markov chains before any observation. A state of -1 is summed out."""

    pytree_data_fields = ("chain",)

    def __init__(self, chain: HiddenMarkov) -> None:
        self.chain = chain
        super().__init__(chain.batch_shape, chain.event_shape[:1], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        states = constraints.integer_interval(-1, self.chain.measure.truncation - 1)
        return constraints.independent(states, 1)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return self.chain.sample_path(key, None, sample_shape)

    def log_prob(self, value: Input) -> Array:
        given = self.chain.given(value)
        term = cast(ChainTerm, given._unobserved(given.batch_shape))
        return chains.log_prob(term.known_chain(), term.in_blocks).reshape(given.batch_shape)


_family_log_prob = jax.jit(lambda term: term.log_prob())
