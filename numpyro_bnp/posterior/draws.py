"""Running a model at each of any engine's draws."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax, random

from numpyro_bnp import checks
from numpyro_bnp.distributions.bag_of_words import BagOfWords
from numpyro_bnp.distributions.mixture import Labels
from numpyro_bnp.infer.analysis import check_observations
from numpyro_bnp.infer.program import Program, Run, Values, placeholder
from numpyro_bnp.measures import Measure
from numpyro_bnp.ops.compiled import jit


def root_of(run: Run, measure: Measure) -> str:
    while measure.parent in run.messages:
        measure = run.measure(measure.parent)
    return measure.name


def absent_documents(run: Run, samples: Mapping[str, Any]) -> set[str]:
    """The measures of documents that the draws leave out, as they do by default."""
    measures = [run.fn(name).measure for name in run.sites_of(BagOfWords)]
    return {m.name for m in measures if m.parent and f"{m.name}_raw_weights" not in samples}


def choose_site(owner: str, site: str | None, sites: list[str], argument: str = "site") -> str:
    if site not in sites and not (site is None and len(sites) == 1):
        raise ValueError(f"{owner}. Pass {argument}= to name it. The model has {sites}.")
    return site or sites[0]


def flat_draws(program: Program, samples: Mapping[str, Any]) -> tuple[Values, tuple[int, ...]]:
    """The draws of the latent sites along one axis, and the leading shape that they had."""
    shapes: dict[str, tuple[int, ...]] = {}

    def survey() -> None:
        run = program.run(draw=placeholder)
        check_observations(run)
        latents = (n for n in run.latents if not isinstance(run.fn(n), Labels))
        shapes.update({name: run.latents[name].shape for name in latents})
        for measure in absent_documents(run, samples):
            shapes.pop(f"{measure}_raw_weights", None)

    jax.eval_shape(survey)
    if absent := [name for name in shapes if name not in samples]:
        raise ValueError(
            f"The draws lack the latent sites {absent}. Pass everything that the engine returned, "
            "and the arguments that make the model observe its data."
        )
    draws = {name: checks.as_array(samples[name]) for name in shapes}
    first = next(iter(shapes), None)
    lead = (1,) if first is None else draws[first].shape[: draws[first].ndim - len(shapes[first])]
    for name, shape in shapes.items():
        if draws[name].shape != lead + shape:
            raise ValueError(
                f"The draws of site {name!r} have shape {draws[name].shape}, but each draw needs "
                f"shape {shape}. Use the truncation and the plate sizes of the fit."
            )
    size = int(np.prod(lead))
    return {name: draws[name].reshape(size, *shape) for name, shape in shapes.items()}, lead


def map_draws(
    key: Array, program: Program, samples: Mapping[str, Any], fn: Callable[[Array, Run], Any]
) -> Any:
    """``fn(key, run)`` for each draw, one at a time. The draws may have any leading axes."""
    flat, lead = flat_draws(program, samples)
    size = int(np.prod(lead))

    def run_all(key: Array, flat: Values) -> Any:
        results = lax.map(
            lambda x: fn(x[0], program.run(x[1], draw=placeholder)), (random.split(key, size), flat)
        )
        cure = "Pass fewer draws or rows. to_arviz can also leave out its pointwise groups."
        checks.fits(f"The result for {size} draws", checks.num_bytes(results), cure)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), results)

    return jit(run_all)(key, flat)


def require_scored(scored: Values) -> None:
    cure = "Check the draws and the data for NaN, and any group index for its range."
    for name, finite in scored.items():
        what = f"That site {name!r} has a finite density"
        checks.require(what, finite, lambda x: x, "true", cure)
