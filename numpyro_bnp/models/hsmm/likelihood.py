"""The hidden semi-Markov model over a measure of transitions, with its path summed out."""

from typing import Any, Self

import jax
from numpyro.distributions import Distribution

from numpyro_bnp.core import kernels, limits, probes, whole_numbers
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks
from numpyro_bnp.models.hmm.likelihood import HiddenMarkov
from numpyro_bnp.models.hsmm.durations import LearnedDurations
from numpyro_bnp.models.hsmm.term import SegmentTerm
from numpyro_bnp.ops.indexing import take_rows
from numpyro_bnp.types import Input, Shape

# An open max_duration starts from these. Under ``fit``, which raises a limit that binds, they bear
# only on speed: a step costs in proportion to the limit, but each doubling restarts the chains.
# For learned durations it is this many times their typical one, which some 94% of the states' means
# stay below under the default prior. A smaller limit than the least would save little.
_TIMES_TYPICAL, _LEAST_LIMIT = 10, 64
# This is for any other law, whose scale is not known before the fit.
_LIMIT_OF_OTHER_LAWS = 200


def _first_limit(durations: object) -> int:
    if isinstance(durations, LearnedDurations) and durations.typical is not None:
        return max(round(_TIMES_TYPICAL * durations.typical), _LEAST_LIMIT)
    return _LIMIT_OF_OTHER_LAWS


class HiddenSemiMarkov(HiddenMarkov):
    r"""The likelihood of sequences that stay in each state for a time with its own distribution.

    Segment :math:`s` has a state :math:`z_s` and lasts :math:`D_s` steps:

    .. math::

        P(z_s = k \mid z_{s-1} = j) = \frac{\pi_{jk}}{1 - \pi_{jj}} \quad (k \ne j), \qquad
        D_s - 1 \sim g_{z_s}.

    Each step of the segment is drawn from :math:`f(\cdot \mid \theta_{z_s})`, and the path is
    summed out. This is the HDP-HSMM of :cite:t:`johnson2013`. A sequence begins with a new segment,
    and may end within one. Values and methods are those of :class:`HiddenMarkov`.
    ``NaturalSVI`` cannot fit it.

    :param measure: a measure of ``MarkovTransitions``, which holds the transitions :math:`\pi` and
        the atoms :math:`\theta`. Its root must be outside any plate, with two or more atoms.
    :param durations: :math:`g`, the distribution of a duration **less one**.
        :func:`negative_binomial_durations` and :func:`poisson_durations` give one that each state
        learns, with Gibbs moves of their own. It may also be any NumPyro distribution of whole
        numbers, shared or with the batch shape ``(states,)``, or a function from one atom to such a
        distribution.
    :param kernel: a function from one atom to the NumPyro distribution :math:`f` of one
        observation. The default is the kernel of the base, which must then be a family.
    :param num_steps: the length of the time axis.
    :param max_duration: :math:`g` holds up to this many steps, and a step costs in proportion. A
        segment that lasts longer ends with the chance ``1 / (max_duration + 1)`` at each step, and
        you are warned. By default it starts at 200, or for learned durations at 10 times
        ``typical`` and at least 64, and :func:`fit` doubles it until the segments stay within it.
    :param lengths: how many steps each sequence has, shaped ``(*sequences,)``. By default every
        sequence has ``num_steps``.
    :param covariates: the covariates of each step, as for :class:`HiddenMarkov`.
    :param missing: booleans that mark what is to be marginalised, as for :class:`HiddenMarkov`.
    :param bounds: ``(lower, upper)`` for censored steps, as for :class:`HiddenMarkov`.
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
    ...     P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0))
    ...     durations = bnp.negative_binomial_durations("D", P, typical=3.0)
    ...     numpyro.sample("y", bnp.HiddenSemiMarkov(P, durations, num_steps=8), obs=y)
    >>> prior = Predictive(model, num_samples=100)
    >>> draws = jax.eval_shape(prior, jax.random.key(0))  # only the shapes of the draws
    >>> draws["D_mean"].shape, draws["y"].shape
    ((100, 5), (100, 8))
    """

    pytree_data_fields = ("durations",)
    pytree_aux_fields = ("max_duration", "has_open_limit")

    def __init__(
        self,
        measure: Measure,
        durations: Distribution | kernels.Kernel,
        kernel: kernels.Kernel | None = None,
        *,
        num_steps: int,
        max_duration: int | None = None,
        lengths: Input = None,
        covariates: Input = None,
        missing: Input = None,
        bounds: tuple[Input, Input] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.set_measure(measure)
        self.has_open_limit = max_duration is None
        if max_duration is None:
            max_duration = limits.open_limit(measure, "max_duration", _first_limit(durations))
        self.max_duration = checks.size(f"{self._title}: max_duration", max_duration)
        if measure.num_pools > 1 or measure.truncation < 2:
            raise ValueError(
                f"{self._title} needs one set of two or more states. Declare the root measure "
                "outside any plate, with a truncation of 2 or more."
            )
        self.durations = self._read_durations(durations)
        # Atoms that also set the durations are not conjugate, so they take an explicit kernel.
        from_atoms = not isinstance(durations, Distribution)
        if from_atoms and kernel is None and measure.family is not None:
            kernel = jax.tree_util.Partial(type(measure.family).kernel, measure.family)
        super().__init__(
            measure,
            kernel,
            num_steps=num_steps,
            lengths=lengths,
            covariates=covariates,
            missing=missing,
            bounds=bounds,
            validate_args=validate_args,
        )

    def _read_durations(self, durations: Any) -> Any:
        name, size = f"{self._title}: durations", self.measure.truncation

        def check(law: Any, shapes: tuple[Shape, ...]) -> None:
            whole_numbers.require_whole_numbers(name, law, "a duration less one")
            if law.batch_shape not in shapes:
                raise ValueError(
                    f"{name} has the batch shape {law.batch_shape}, but needs one of {shapes}. "
                    "Give one law for each state."
                )

        if isinstance(durations, Distribution) or not callable(durations):
            check(durations, ((), (size,)))
            return durations
        atom = jax.eval_shape(lambda atoms: take_rows(atoms, 0), self.measure.pools)
        jax.eval_shape(lambda atom: check(durations(atom), ((),)), atom)
        return probes.OfOneAtom.of(jax.tree_util.Partial(durations), atom)

    def _term(self, rows: Rows, shape: Shape) -> SegmentTerm:
        limit = self.max_duration, self.has_open_limit
        return SegmentTerm(self.measure, self.kernel, rows, shape, self.durations, *limit)

    def given(self, labels: Input) -> Self:
        if labels is not None:
            raise ValueError(
                f"{self._title} cannot be given its states. Leave it out of handlers.instantiate, "
                "and draw them with sample_assignments."
            )
        return self
