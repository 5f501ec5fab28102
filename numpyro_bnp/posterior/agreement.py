"""Whether draws can be trusted: that the model is the one that made them, and that chains agree."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.posterior.mixing import split_r_hat
from numpyro_bnp.runtime import compat, notices
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Input, Shape

# The model is run again at this many evenly spaced draws: an odd number, for a vote, and enough for
# a rough standard deviation. They decide only whether the model is refused.
_CHECKED_DRAWS = 9
# Two programs that compute one value in float32 agree to far better than this share of its size.
_ROUNDING = 1e-3
# Fewer draws in a chain than this say nothing of whether it moves or mixes.
_LEAST_DRAWS = 20
# The R-hat that earns a warning. Between chains it is the traditional limit. The quarters of one
# list of draws are shorter and noisier, so their limit is wider.
_CHAINS_DISAGREE, _QUARTERS_DISAGREE = 1.1, 1.3
# A quantity whose range is under this share of its size is a constant with float32's rounding.
_CONSTANT = 1e-5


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


def require_reproduced(
    program: Program, draws: Arrays, samples: Mapping[str, Input], lead: Shape
) -> None:
    """Refuse a model that turns the draws' latent sites into other weights or atoms.

    :param draws: latent sites, with one leading axis of draws. If some latent sites are left out,
        the weights and atoms that depend on them are not compared.
    :param samples: all that the engine returned, with leading axes of shape ``lead``.
    """
    latents: dict[str, jax.ShapeDtypeStruct] = {}
    weights: set[str] = set()

    def records(draw: Arrays) -> Arrays:
        run = program.run(draw, draw=placeholder)
        latents.update({n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in run.latents.items()})
        weights.update(n for msg in run.messages.values() for n in msg["weights"].records)
        atoms = {name for msg in run.messages.values() for name in msg["atoms"].records}
        return {n: x for n, x in run.records.items() if n in weights | atoms and n in samples}

    if not draws or checks.is_traced((draws, program.args)) or compat.is_tracing():
        return
    size = int(np.prod(lead))
    picks = np.linspace(0, size - 1, min(size, _CHECKED_DRAWS)).round().astype(int)
    some = {name: np.asarray(x)[picks] for name, x in draws.items()}
    names = set(jax.eval_shape(records, jax.tree.map(lambda x: x[0], some)))
    if latents.keys() - draws.keys():
        reads = compat.eval_provenance(lambda **draw: records(draw), **latents.copy())
        names = {name for name in names if reads[name] <= draws.keys()}
    if not names:
        return

    def compared(draw: Arrays) -> Arrays:
        return {name: x for name, x in records(draw).items() if name in names}

    found = jit(lambda some: lax.map(compared, some), level=0)(some)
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


def warn_if_frozen(draws: Mapping[str, Array | np.ndarray], lead: Shape) -> None:
    """Warn of continuous latent sites that have one value throughout a chain."""
    if not lead or lead[-1] < _LEAST_DRAWS:
        return
    frozen = []
    for name, x in draws.items():
        if x.dtype.kind == "f" and x.size:
            chains = np.asarray(x).reshape(-1, lead[-1], x[0].size)[:, :: lead[-1] // _LEAST_DRAWS]
            if (chains == chains[:, :1]).all((1, 2)).any():
                frozen.append(name)
    if frozen:
        notices.warn(
            f"The sites {frozen} never move in a chain, so these are not posterior draws. Look for "
            "an improper or masked prior and for divergences, and lengthen the warm-up."
        )


def warn_if_unmixed(watched: Mapping[str, ArrayLike], lead: Shape) -> None:
    """Warn if the split R-hat of a watched scalar is high.

    A single chain is compared between its quarters.

    :param watched: draws of scalars that do not depend on how the clusters are numbered.
    :param lead: the shape of the draws, whose last axis runs along a chain.
    """
    several_chains = len(lead) > 1 and np.prod(lead[:-1]) > 1
    if not lead or lead[-1] < _LEAST_DRAWS * (1 if several_chains else 4):
        return
    r_hats = {}
    for name, x in watched.items():
        x = np.asarray(x, float).reshape(-1, lead[-1])
        if not several_chains:  # two halves, which the R-hat splits again
            x = x[0, : lead[-1] // 2 * 2].reshape(2, -1)
        if np.ptp(x) > _CONSTANT * np.abs(x).max():
            r_hats[name] = float(split_r_hat(x))
    worst = max(r_hats, key=r_hats.__getitem__, default=None)
    if worst and r_hats[worst] > (_CHAINS_DISAGREE if several_chains else _QUARTERS_DISAGREE):
        notices.warn(
            f"The {'chains' if several_chains else 'early and late draws'} disagree: R-hat is "
            f"{r_hats[worst]:.2f} for {worst}. This answer mixes them, so do not trust it. Run "
            "longer, with AutoGibbs(split_merge=10), and compare the chains through to_arviz."
        )
