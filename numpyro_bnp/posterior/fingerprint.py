"""Whether a model is the one that made some draws, if they come with no recording of it.

A fit in memory has a recording, which is compared exactly (``engines/tracing/fitted.py``). That
holds only within one process, so anything else is compared by a *fingerprint*: numbers that the
model gave then, and must give again but for rounding. A file stores them under the keys
``<kind>:<name>``, and NUTS keeps one, its last energy. Bare draws have none but the weights and the
atoms that they record, which :func:`require_reproduced` computes again.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from numpyro_bnp.core import names
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing.recording import Recording
from numpyro_bnp.posterior.mixing import evenly_spread
from numpyro_bnp.posterior.playback import play
from numpyro_bnp.runtime import compat, notices
from numpyro_bnp.runtime.archives import group
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Input, Shape

Fingerprint: TypeAlias = Mapping[str, ArrayLike]


class _Kind(NamedTuple):
    """One kind of number in a fingerprint."""

    fault: str  #: what it means if the number of this name has changed
    relative: float  #: the rounding that is allowed, as a share of the largest entry
    absolute: float  #: and the rounding that is allowed besides


# The tolerances decide only whether a model is refused. They allow for float32, and for another
# device or precision. A log density near zero has no relative precision, so it needs both.
_KINDS = {
    "checksums": _Kind("the data of site {!r} differ", 0, 0),
    "densities": _Kind("the density of site {!r} differs", 2e-5, 1e-3),
    "prior": _Kind("{!r} differs", 1e-4, 0),
    "probe": _Kind("the prior of {!r} differs", 1e-4, 1e-4),
    "energy": _Kind("the data or the priors have changed since the fit", 1e-4, 0.01),
}

# Bare draws are computed again at this many evenly spaced ones: an odd number, for a vote, and
# enough for a rough standard deviation. This too decides only whether the model is refused.
_CHECKED_DRAWS = 9
# Two programs that compute one value in float32 agree to far better than this share of its size.
_ROUNDING = 1e-3


def require_same(what: str, then: Fingerprint, now: Fingerprint, cure: str) -> None:
    """Refuse a model whose fingerprint is not as it was. Keys of other kinds are ignored.

    :param what: how the error names the source of ``then``.
    """
    names.require_same(what, group(then, "names"), group(now, "names"))
    for prefix, kind in _KINDS.items():
        sides = group(then, prefix), group(now, prefix)
        for name in sorted(sides[0].keys() | sides[1].keys()):
            old, new = (np.asarray(side.get(name, np.nan), float) for side in sides)
            allowed = kind.absolute + kind.relative * np.abs(old).max()
            if old.shape != new.shape or not np.abs(new - old).max() <= allowed:
                fault = kind.fault.format(name)
                raise ValueError(f"{what} does not match this model: {fault}. {cure}")


def _differs(recorded: np.ndarray, computed: np.ndarray, is_weight: bool) -> bool:
    """Whether most of the draws, along the first axis, differ by more than rounding explains."""
    size = np.abs(recorded) + np.median(np.abs(recorded), 0)
    # Values far from 0 would get a tolerance that hides a shift of several posterior standard
    # deviations. So if the draws can show their spread, allow only a hundredth of it, and 2e-5 of
    # the value for rounding.
    if len(recorded) == _CHECKED_DRAWS:
        size = np.minimum(size, 0.02 * size + 10 * recorded.std(0))
    if is_weight:  # its errors are on the scale of the total, however small it is
        size = size + 1
    wrong = np.abs(recorded - computed) > _ROUNDING * size + 1e-30  # values near 0 may underflow
    wrong |= np.isfinite(recorded) & ~np.isfinite(computed)
    return wrong.reshape(len(wrong), -1).any(1).mean() > 0.5


def _records(names: Collection[str], run: Callable[..., Run], draw: Arrays) -> Arrays:
    return {name: x for name, x in run(draw, draw=placeholder).records.items() if name in names}


def require_reproduced(
    program: Program,
    draws: Arrays,
    samples: Mapping[str, Input],
    lead: Shape,
    recording: Recording | None = None,
) -> None:
    """Refuse a model that turns the draws' latent sites into other weights or atoms.

    :param draws: latent sites, with one leading axis of draws. If some latent sites are left out,
        the weights and atoms that depend on them are not compared.
    :param samples: all that the engine returned, with leading axes of shape ``lead``.
    :param recording: of the program. With one, other data and priors need no new compilation.
    """
    if not draws or checks.is_traced((draws, program.args)) or compat.is_tracing():
        return
    outline = program.outline
    weights = {name for msg in outline.messages.values() for name in msg["weights"].records}
    atoms = {name for msg in outline.messages.values() for name in msg["atoms"].records}
    checked = (weights | atoms) & samples.keys() & outline.records.keys()
    if outline.latents.keys() - draws.keys():
        latents = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in outline.latents.items()}
        reads = compat.eval_provenance(lambda **x: _records(checked, program.run, x), **latents)
        checked = {name for name in checked if reads[name] <= draws.keys()}
    if not checked:
        return

    def compute(run: Callable[..., Run], some: Arrays) -> Arrays:
        return lax.map(partial(_records, checked, run), some)

    picks = evenly_spread(int(np.prod(lead)), _CHECKED_DRAWS)
    some = {name: np.asarray(x)[picks] for name, x in draws.items()}
    measures = [
        name
        for name, msg in outline.messages.items()
        if checked.intersection([*msg["weights"].records, *msg["atoms"].records])
    ]
    run = Partial(play, recording.up_to(measures)) if recording else Partial(program.run)
    found = jit(compute, level=0)(run, some)
    for name, computed in sorted(jax.device_get(found).items()):
        recorded = np.asarray(inputs.as_array(f"The draws of {name!r}", samples[name]))
        if recorded.shape == lead + computed.shape[1:]:
            places = np.unravel_index(picks, lead) if lead else ()
            picked = recorded[places].reshape(computed.shape).astype(float)
            if not _differs(picked, computed, name in weights):
                continue
        # Sticks determine their weights whatever the prior, so with them the model is not at fault.
        if name.removesuffix("_weights") + "_sticks" not in draws:
            raise ValueError(
                f"This model does not reproduce the recorded site {name!r} from the draws' latent "
                "sites, so it is not the model that made them. Use the base and the priors of the "
                "fit. If the model calls from_data, call that once outside it instead."
            )
        notices.warn(
            f"The recorded site {name!r} is not what its sticks give, so the draws seem to have "
            "been edited. The sticks are used."
        )
