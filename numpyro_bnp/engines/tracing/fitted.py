"""The model as it was fitted, whatever the user has since done to the variables that it reads."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_bnp.data.copies import is_too_large_to_copy
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.sharding import Sharded
from numpyro_bnp.engines.tracing.objects import arrays_in
from numpyro_bnp.engines.tracing.recording import Recording
from numpyro_bnp.runtime import compat, policy
from numpyro_bnp.types import Message


def _restored(value: Any, now: Any, then: Any) -> Any:
    """``then``, if it is a constant that has been changed to ``now``. Otherwise ``value``."""
    old, new = arrays_in(then), arrays_in(now)
    if not old or any(isinstance(x, jax.ShapeDtypeStruct) for x in old):
        return value
    is_same = len(old) == len(new) and all(map(np.array_equal, old, new))
    return value if is_same else then


class _FittedPriors(Messenger):
    """Puts back each constant prior that differs between two outlines of a model."""

    def __init__(self, fn: Callable[..., object], now: Run, then: Run) -> None:
        self.now, self.then = now, then
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        name, now, then = msg.get("name"), self.now, self.then
        if msg["type"] == "sample" and name in now.latents.keys() & then.latents.keys():
            msg["fn"] = _restored(msg["fn"], now.sites[name]["fn"], then.sites[name]["fn"])
        elif msg["type"] == "measure" and name in now.messages.keys() & then.messages.keys():
            processes = [x["process"] for x in (msg, now.messages[name], then.messages[name])]
            shared = (x for x in processes[0]._children() if all(hasattr(p, x) for p in processes))
            fields = {x: _restored(*(getattr(p, x) for p in processes)) for x in shared}
            msg["process"] = processes[0].replace(**fields)


def _checksums(program: Program) -> dict[str, int]:
    return Recording.of(replace(program)).checksums()  # the copy has no stale outline


class FittedModel:
    """Answers about the fitted data come from a recording. Those about new data need the user's own
    function, which is first checked against the recording's fingerprint.

    :param program: the user's model, with its own copy of the arguments.
    :param recording: of ``program``.
    :param sample: in place of that, the model on a few of its rows, if they are too many to record.
    """

    def __init__(
        self, program: Program, recording: Recording | None = None, sample: Program | None = None
    ) -> None:
        #: The model is not checked here. Use it for its name, its arguments or its truncations.
        self.program, self._sample = program, sample or program
        self._outline, self._x64 = self._sample.outline, jax.enable_x64.value
        self._checksums_of = policy.carried(_checksums)
        self._taken = taken = recording or Recording.of(self._sample)
        can_play = not sample and not compat.active_handlers() and taken.is_complete
        #: ``None`` if the recording cannot be played.
        self.recording = taken if can_play else None
        self._shares_arrays = any(map(is_too_large_to_copy, jax.tree.leaves(taken)))
        if self._shares_arrays:
            self.fingerprint  # noqa: B018, as it must be taken before they can change

    @classmethod
    def of(cls, program: Program) -> "FittedModel":
        """For draws that were made earlier, and so have no problem of their own."""
        own = program.with_own_arguments()
        sharded = Sharded.of(own)
        return FittedModel(own, sample=sharded.small if sharded else None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A recording cannot be pickled, so the model is recorded again when it is read."""
        return FittedModel.of, (self.program,)

    @cached_property
    def fingerprint(self) -> dict[str, int]:
        """By site, a checksum of its data, its prior and all that the model computes for it."""
        return self._taken.checksums()

    @property
    def observed(self) -> list[str]:
        """The names of the observed sites."""
        return list(self._outline.observed)

    def unchanged(self) -> Program:
        """The model with the fitted data."""
        if self.recording is None or jax.enable_x64.value != self._x64:
            return self.source()
        if self._shares_arrays:
            self._require_same(self.recording.checksums())
        return Program(self.recording, source=self.source)

    def source(self) -> Program:
        """The user's own function, which takes new data, with the priors that it had in the fit."""
        with compat.eval_context(), compat.blocked():  # the caller may be within jit or a model
            if self._checksums_of(self._sample) == self.fingerprint:
                return replace(self.program)
            now = replace(self._sample).outline

            def restored(program: Program) -> Program:
                return replace(program, model=_FittedPriors(program.model, now, self._outline))

            self._require_same(self._checksums_of(restored(self._sample)))
        return restored(self.program)

    def _require_same(self, now: dict[str, int]) -> None:
        then = self.fingerprint
        if changed := [name for name in then | now if then.get(name) != now.get(name)]:
            raise ValueError(
                f"The data or the model of the sites {changed} have changed since the fit. Restore "
                "the variables that the model reads, and change only copies of them."
            )
