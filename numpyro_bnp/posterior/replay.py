"""A model as an argument of a compiled answer, so that other data and priors need no new trace."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing import padding
from numpyro_bnp.engines.tracing.recording import Recording, has_outer_handlers
from numpyro_bnp.runtime import compat, forms
from numpyro_bnp.types import Shape


def recording_of(program: Program, given: Program) -> Recording | None:
    """A recording that has every term of the program, or ``None`` if it cannot be played from one.

    :param given: the program before it was given the draws' params. If that is a fit's recording,
        it may serve as it is.
    """
    outline = program.outline
    in_scan = any(compat.from_control_flow(outline.sites[name]) for name in outline.latents)
    if in_scan or compat.is_tracing() or has_outer_handlers():
        return None
    if isinstance(given.model, Recording) and not outline.params:
        statements = given.model.staged.code.result
        if {x.name for x in statements if "term" in x.prepared} >= {*outline.likelihoods}:
            return given.model
    try:
        recording = Recording.of(program, outline.likelihoods)
    except (NotImplementedError, TypeError, ValueError):  # at a density that may not be needed
        return None
    return recording if recording.is_complete else None


def play(recording: Recording, *args: Any, **kwargs: Any) -> Run:
    """``Program.run`` of a recording."""
    return Program(recording).run(*args, **kwargs)


def can_pad(outline: Run, site: str, term: Any) -> bool:
    """Whether a site is nothing but observed rows, each with one label that is summed out."""
    message, fn = outline.sites[site], outline.fn(site)
    is_plain = message["scale"] is None and message["fn"].event_dim == fn.event_dim
    is_summed = fn.labels is None and site not in outline.latents
    return is_plain and is_summed and isinstance(term, RowTerm) and [*term.reported] == [""]


@dataclass(frozen=True)
class Padded:
    """A recording with more rows at some sites, and the shapes of those sites' labels."""

    recording: Recording
    shapes: dict[str, Shape]

    @classmethod
    def of(cls, recording: Recording, sites: Collection[str]) -> Self | None:
        """``None`` if the model has a class of the user's, which may count every row."""
        longer, terms = padding.padded(recording, sites)
        if not terms or forms.digest(jax.tree.structure(longer)) is None:
            return None
        return cls(longer, {site: term.label_shapes[""] for site, term in terms.items()})


def cut(x: np.ndarray, axis: int, padded: Shape, shape: Shape) -> np.ndarray:
    """Cut the axes of the rows, which begin at ``axis``, from their padded shape to their own.

    The padding comes last along each axis. Independent rows have first been put along a single one.
    """
    kept = shape if len(shape) == len(padded) else (math.prod(shape),)
    x = x[(slice(None),) * axis + tuple(map(slice, kept))]
    return x.reshape(*x.shape[:axis], *shape, *x.shape[axis + len(padded) :])
