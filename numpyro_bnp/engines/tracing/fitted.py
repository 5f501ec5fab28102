"""The model as it was fitted, whatever the user has since done to the variables that it reads."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_bnp.data.copies import is_too_large_to_copy
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.sharding import Sharded
from numpyro_bnp.engines.tracing.objects import arrays_in
from numpyro_bnp.engines.tracing.recording import Recording, has_outer_handlers
from numpyro_bnp.runtime import compat, policy
from numpyro_bnp.types import Message

#: Where a prior is: the name of a latent site and ``"fn"``, or of a measure and a process's field.
_Place: TypeAlias = tuple[str, str]

_CURE = (
    "Restore the variables that the model reads, and change only copies of them. If the model "
    "draws random numbers with NumPy, draw them outside it."
)


def _constant_priors(outline: Run) -> dict[_Place, Any]:
    """The priors, and the fields of processes, that the model does not compute."""
    priors = {(name, "fn"): outline.sites[name]["fn"] for name in outline.latents}
    for name, msg in outline.messages.items():
        priors |= {(name, x): getattr(msg["process"], x) for x in msg["process"]._children()}

    def is_constant(prior: Any) -> bool:
        arrays = arrays_in(prior)
        return bool(arrays) and not any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays)

    return {place: prior for place, prior in priors.items() if is_constant(prior)}


def _have_same_numbers(prior: Any, constant: Any) -> bool:
    ours, theirs = arrays_in(prior), arrays_in(constant)
    if len(ours) != len(theirs) or any(isinstance(x, compat.Tracer) for x in ours):
        return False
    return all(map(np.array_equal, ours, theirs))


class _WithPriors(Messenger):
    """Gives a model the prior ``choose(place, prior)`` in the place of each of its own."""

    def __init__(self, fn: Model, choose: Callable[[_Place, Any], Any]) -> None:
        self.choose = choose
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            msg["fn"] = self.choose((msg["name"], "fn"), msg["fn"])
        elif msg["type"] == "measure":
            name, process = msg["name"], msg["process"]
            fields = {x: self.choose((name, x), getattr(process, x)) for x in process._children()}
            msg["process"] = process.replace(**fields)


def _checksums_under_present_settings() -> Callable[[Program], dict[str, int]]:
    """A function that records a program, as it would be traced now, and gives its checksums."""
    validates, jit_is_off = compat.validates(), jax.config.jax_disable_jit

    def checksums(program: Program) -> dict[str, int]:
        with compat.validation(validates), jax.disable_jit(jit_is_off):
            return Recording.of(replace(program)).checksums()  # the copy has no stale outline

    return policy.carried(checksums)


class FittedModel:
    """Answers about the fitted data come from a recording. Those about new data need the user's own
    function, which is first checked against the recording's fingerprint.

    Nothing can be checked here if the fit ran under the user's handlers, which the recording
    includes, or if it has been pickled. Its draws are then checked by their numbers, as NUTS's are.

    :param program: the user's model, with its own copy of the arguments.
    :param recording: of ``program``.
    :param sample: in place of that, the model on a few of its rows, if they are too many to record.
    """

    def __init__(
        self, program: Program, recording: Recording | None = None, sample: Program | None = None
    ) -> None:
        #: The model is not checked here. Use it for its name, its arguments or its truncations.
        self.program, self._sample = program, sample or program
        #: The names of the observed sites.
        self.observed = list(self._sample.outline.observed)
        self._priors, self._x64 = _constant_priors(self._sample.outline), jax.enable_x64.value
        self._can_check = not has_outer_handlers()
        self._checksums_of = _checksums_under_present_settings()
        self._taken = taken = recording or Recording.of(self._sample)
        #: ``None`` if the recording cannot be played.
        self.recording = taken if self._can_check and not sample and taken.is_complete else None
        self._shares_arrays = any(map(is_too_large_to_copy, jax.tree.leaves(taken)))
        if self._shares_arrays:
            self.fingerprint  # noqa: B018, as it must be taken before they can change

    @classmethod
    def of(cls, program: Program) -> "FittedModel":
        """For draws that were made earlier, and so have no problem of their own."""
        own = program.with_own_arguments()
        sharded = Sharded.of(own)
        return FittedModel(own, sample=sharded.small if sharded else None)

    def __getstate__(self) -> dict[str, Any]:
        """A recording cannot be pickled, and another process may trace the model differently."""
        state = {name: getattr(self, name) for name in ("program", "observed", "fingerprint")}
        with suppress(ValueError):  # the draws are worth keeping even if the model has changed
            state["program"] = self.source()
        return state | {"recording": None, "_can_check": False}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # it never changes

    @cached_property
    def fingerprint(self) -> dict[str, int]:
        """By site, a checksum of its data, its prior and all that the model computes for it."""
        return self._taken.checksums()

    def unchanged(self) -> Program:
        """The model with the fitted data."""
        if self.recording is None or jax.enable_x64.value != self._x64:
            return self.source()
        if self._shares_arrays:
            self._require_same(self.recording.checksums())
        return Program(self.recording, source=self.source)

    def source(self) -> Program:
        """The user's own function, which takes new data, with the priors that it had in the fit."""
        if not self._can_check:
            return replace(self.program)
        with compat.eval_context(), compat.blocked():  # the caller may be within jit or a model
            with suppress(TypeError, ValueError):  # a new base may not suit the fitted data
                if self._checksums_of(self._sample) == self.fingerprint:
                    return replace(self.program)
            changed = self._changed_priors()
        return replace(self.program, model=_WithPriors(self.program.model, changed.get))

    def _changed_priors(self) -> dict[_Place, Any]:
        """The fitted priors that the model no longer has. Any other change is refused.

        The rest are not put back, since the model may make them from its arguments.
        """
        changed = {}

        def as_fitted(place: _Place, prior: Any) -> Any:
            if place in self._priors and not _have_same_numbers(prior, self._priors[place]):
                changed[place] = prior = self._priors[place]
            return prior

        restored = replace(self._sample, model=_WithPriors(self._sample.model, as_fitted))
        try:
            now = self._checksums_of(restored)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "The data or the model have changed since the fit, and the model no longer runs on "
                f"the fitted arguments. {_CURE}"
            ) from error
        self._require_same(now)
        return changed

    def _require_same(self, now: dict[str, int]) -> None:
        then = self.fingerprint
        if changed := [name for name in then | now if then.get(name) != now.get(name)]:
            raise ValueError(
                f"The data or the model of the sites {changed} have changed since the fit. {_CURE}"
            )
