"""A model as an argument of a compiled answer, so that other data and priors need no new trace."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
from jax.tree_util import Partial

from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing import padding
from numpyro_bnp.engines.tracing.recording import Recording, has_outer_handlers
from numpyro_bnp.runtime import compat, forms
from numpyro_bnp.types import Shape

T = TypeVar("T")


def play(recording: Recording, *args: Any, **kwargs: Any) -> Run:
    """``Program.run`` of a recording."""
    return Program(recording).run(*args, **kwargs)


def _can_pad(outline: Run, site: str, term: Any) -> bool:
    """Whether a site is nothing but observed rows, each with one label that is summed out."""
    message, fn = outline.sites[site], outline.fn(site)
    is_plain = message["scale"] is None and message["fn"].event_dim == fn.event_dim
    is_summed = fn.labels is None and site not in outline.latents
    return is_plain and is_summed and isinstance(term, RowTerm) and [*term.reported] == [""]


class Playback:
    """Runs a program from a recording if it can, and otherwise by calling the model.

    :param given: the program before it took the params and the truncations of the draws. If that
        is a fit's recording, it may serve as it is.
    """

    def __init__(self, program: Program, given: Program) -> None:
        self._program, self._given = program, given
        #: By padded site, the shape of its labels with the padding and without.
        self._shapes: dict[str, tuple[Shape, Shape]] = {}

    @cached_property
    def recording(self) -> Recording | None:
        """A recording that has every term, or ``None`` if the model cannot be played from one."""
        outline, fitted = self._program.outline, self._given.model
        in_scan = any(compat.from_control_flow(outline.sites[name]) for name in outline.latents)
        if in_scan or compat.is_tracing() or has_outer_handlers():
            return None
        if isinstance(fitted, Recording) and not outline.params:
            with_terms = {x.name for x in fitted.staged.code.result if "term" in x.prepared}
            if with_terms.issuperset(outline.likelihoods):
                return fitted
        try:
            recording = Recording.of(self._program, outline.likelihoods)
        except (NotImplementedError, TypeError, ValueError):  # at a density that may not be needed
            return None
        return recording if recording.is_complete else None

    def padded(self, terms: Mapping[str, Any]) -> Self:
        """The playback with more rows at those of these terms' sites that allow it."""
        sites = [site for site, x in terms.items() if _can_pad(self._program.outline, site, x)]
        if not sites or self.recording is None:
            return self
        recording, longer = padding.padded(self.recording, sites)
        # A term or a family of the user's has no form, and may count every row.
        if forms.digest([*map(type, longer.values())], jax.tree.structure(longer)) is None:
            return self
        new = copy.copy(self)
        new.recording = recording
        new._shapes = {
            n: (x.label_shapes[""], terms[n].label_shapes[""]) for n, x in longer.items()
        }
        return new

    def own_rows(self, site: str, x: Any, axis: int) -> Any:
        """Cut the padding from a result whose axes from ``axis`` on are those of a site's labels.

        It comes last along each axis. Independent rows have first been put along a single one.
        """
        if site not in self._shapes:
            return x
        padded, shape = self._shapes[site]
        kept = shape if len(shape) == len(padded) else (math.prod(shape),)
        x = x[(slice(None),) * axis + tuple(map(slice, kept))]
        return x.reshape(*x.shape[:axis], *shape, *x.shape[axis + len(padded) :])

    def apply(self, job: Callable[[Partial], T]) -> T:
        """``job(run)``, where ``run`` acts as ``Program.run`` and holds the model's numbers.

        Some code must see those numbers, as the check that weights are whole does. If it fails, the
        model itself is called from then on, with no padding. Any other error then comes again.
        """
        if self.recording is not None:
            with suppress(TypeError, ValueError):
                return job(Partial(play, self.recording))
            self.recording, self._shapes = None, {}
        return job(Partial(self._program.run))
