"""The hidden semi-Markov model over a measure of transitions, with its path summed out."""

from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution

from numpyro_bnp.core import checks, kernels, whole_numbers
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Input, Key, PyTree, Shape
from numpyro_bnp.models.hmm.likelihood import HiddenMarkov
from numpyro_bnp.models.hsmm.durations import LearnedDurations
from numpyro_bnp.models.hsmm.term import LearningSegmentTerm, SegmentTerm
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import take_rows

# The default max_duration is the first of these, or for learned durations that many times their
# typical one, but at least the third.
_MAX_DURATION, _TIMES_TYPICAL, _LEAST_MAX_DURATION = 200, 10, 64


class HiddenSemiMarkov(HiddenMarkov):
    """Sequences that stay in a state for a time drawn from its own law, and then go to another.

    It is the HDP-HSMM of Johnson and Willsky (2013). The next state follows ``measure``, given that
    it differs from the last. A sequence begins with a new segment, and may end within one. The
    arguments that are not listed here are those of :class:`HiddenMarkov`.

    :param durations: the law of a duration **less one**. :func:`negative_binomial_durations` and
        :func:`poisson_durations` give one that each state learns, with Gibbs moves of their own.
        It may also be any NumPyro distribution of whole numbers, shared or with a batch of one for
        each state, or a function from one atom to such a distribution.
    :param max_duration: the law holds up to this many steps, and a step costs in proportion. A
        segment that lasts longer ends with the chance ``1 / (max_duration + 1)`` at each step,
        and you are warned. The default is 200, or for learned durations 10 times ``typical`` and
        at least 64.
    """

    pytree_data_fields = ("durations",)
    pytree_aux_fields = ("max_duration",)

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
        if max_duration is None:
            typical = durations.typical if isinstance(durations, LearnedDurations) else None
            max_duration = (
                _MAX_DURATION
                if typical is None
                else max(round(_TIMES_TYPICAL * typical), _LEAST_MAX_DURATION)
            )
        self.max_duration = checks.size(f"{self._title}: max_duration", max_duration)
        if measure.num_pools > 1 or measure.truncation < 2:
            raise ValueError(
                f"{self._title} needs one set of two or more states. Declare the root measure "
                "outside any plate, with a truncation of 2 or more."
            )
        self.durations = self._read_durations(durations)
        # Atoms that also set the durations are not conjugate, so they take an explicit kernel.
        if (
            kernel is None
            and measure.family is not None
            and not isinstance(durations, Distribution)
        ):
            kernel = jax.tree_util.Partial(type(measure.family).kernel, measure.family)
        options = {
            "lengths": lengths,
            "covariates": covariates,
            "missing": missing,
            "bounds": bounds,
        }
        super().__init__(
            measure, kernel, num_steps=num_steps, validate_args=validate_args, **options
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

        def probe(atoms: PyTree) -> None:
            check(durations(take_rows(atoms, 0)), ((),))

        jax.eval_shape(probe, self.measure.pools)
        return jax.tree_util.Partial(durations)

    def _term(self, rows: Rows, shape: Shape) -> SegmentTerm:
        kind = LearningSegmentTerm if type(self.durations) is LearnedDurations else SegmentTerm
        return kind(
            self.measure, self.kernel, rows, shape, False, self.durations, self.max_duration
        )

    def given(self, labels: Input) -> Self:
        if labels is not None:
            raise ValueError(
                f"{self._title} cannot be given its states. Leave it out of handlers.instantiate, "
                "and draw them with sample_assignments."
            )
        return self

    def _prior_paths(self, key: Key, shape: Shape) -> Array:
        (first_key, key), term = (
            threefry.split(key),
            cast(SegmentTerm, self._unobserved(shape[:-1])),
        )
        first = term.first_states(first_key)
        later = term.walk(key, first, jnp.zeros_like(first), shape[-1] - 1)
        return jnp.concatenate([first[:, None], later], 1).ravel()
