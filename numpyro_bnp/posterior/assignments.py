"""Labels, cluster counts and log likelihoods from any engine's draws."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from numpyro_bnp import checks
from numpyro_bnp.distributions.bag_of_words import BagOfWords
from numpyro_bnp.distributions.likelihood import Likelihood, unwrap
from numpyro_bnp.distributions.mixture import Labels
from numpyro_bnp.distributions.nested_term import NestedTerm, groups_of
from numpyro_bnp.infer.analysis import check_observations
from numpyro_bnp.infer.program import Keys, Program, Run, Values, placeholder
from numpyro_bnp.infer.truncation import warn_if_truncated
from numpyro_bnp.measures import Measure


def mixture_sites(run: Run) -> list[str]:
    fns = {name: unwrap(site["fn"])[0] for name, site in run.sites.items()}
    return [
        n for n, fn in fns.items() if isinstance(fn, Likelihood) and not isinstance(fn, BagOfWords)
    ]


def root_of(run: Run, measure: Measure) -> str:
    while measure.parent in run.messages:
        measure = run.measure(measure.parent)
    return measure.name


def absent_documents(run: Run, samples: Mapping[str, Any]) -> set[str]:
    """The measures of documents that the draws leave out, as they do by default."""
    fns = (unwrap(site["fn"])[0] for site in run.sites.values())
    measures = [fn.measure for fn in fns if isinstance(fn, BagOfWords)]
    return {m.name for m in measures if m.parent and f"{m.name}_raw_weights" not in samples}


def draw_labels(key: Array, run: Run) -> tuple[Values, Values]:
    """Labels by mixture site, and by root measure the cluster sizes, shaped as its atoms."""
    keys, labels, sizes = Keys(key), {}, Values()
    for name in mixture_sites(run):
        term = run.term(name)
        if isinstance(term, NestedTerm):
            labels[groups_of(name)] = groups = term.draw_groups(keys())
            sizes[term.outer.name] = sizes.get(term.outer.name, 0) + term.group_counts(groups)
            term = term.given(groups)
        measure = term.measure
        # Inverting the CDF in order of weight makes the draw blind to how the atoms are numbered.
        order = jnp.argsort(-jnp.exp(measure.table).reshape(-1, measure.truncation).sum(0))
        drawn = term.draw_labels(keys(), order.astype(jnp.int32))
        labels[name] = term.shaped(drawn)
        pooled = term.sizes(drawn).reshape(*measure.pool_shape, -1)
        root = root_of(run, measure)
        sizes[root] = sizes.get(root, 0) + pooled
    return labels, sizes


def truncation_binds(run: Run, sizes: Values) -> Values:
    """By measure with random weights, the share of its pools whose last atom is occupied."""
    parts = {n: run.messages[n]["weights"] for n in sizes if n in run.messages}
    return {
        name: ((sizes[name][..., -1] if p.last is None else sizes[name] @ p.last) > 0).mean()
        for name, p in parts.items()
        if p.sites
    }


def map_draws(
    key: Array, program: Program, samples: Mapping[str, Any], fn: Callable[[Array, Run], Any]
) -> Any:
    """``fn(key, run)`` for each draw, one at a time. The draws may have any leading axes."""
    shapes: dict[str, tuple[int, ...]] = {}

    def survey() -> None:
        run = program.run(draw=placeholder)
        check_observations(run)
        latents = (n for n in run.latents if not isinstance(unwrap(run.sites[n]["fn"])[0], Labels))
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
    flat = {name: draws[name].reshape(size, *shape) for name, shape in shapes.items()}

    def run_all(key: Array, flat: Values) -> Any:
        results = lax.map(
            lambda x: fn(x[0], program.run(x[1], draw=placeholder)), (random.split(key, size), flat)
        )
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), results)

    return jax.jit(run_all)(key, flat)


def require_scored(scored: Values) -> None:
    cure = "Check the draws and the data for NaN, and any group index for its range."
    for name, finite in scored.items():
        what = f"That site {name!r} has a finite density"
        checks.require(what, finite, lambda x: x, "true", cure)


def sample_assignments(
    rng_key: Array, model: Callable, samples: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> Values:
    """Draw the label of every row of every mixture site, once for each posterior draw.

    ``args`` and ``kwargs`` go to the model, and may hold new rows. A label indexes the atoms of
    its own draw, so labels are comparable within a draw but not between draws. A ``HiddenMarkov``
    site gets whole paths, with -1 in the padding. A ``Genotype`` site gets a pair for each person.
    A ``NestedMixture`` site ``y`` also gets ``y_groups``, with a label for each group.

    :return: by site, integers shaped as the draws' leading axes and then as the rows.
    """

    def one(key: Array, run: Run) -> tuple[Values, Values, Values]:
        labels, sizes = draw_labels(key, run)
        if not labels:
            raise ValueError(
                "sample_assignments needs a model with a Mixture site, or one of its relatives."
            )
        scored = {
            name: jnp.isfinite(run.term(name).log_prob()).all() for name in mixture_sites(run)
        }
        return labels, truncation_binds(run, sizes), scored

    labels, binding, scored = map_draws(rng_key, Program(model, args, kwargs), samples, one)
    require_scored(scored)
    warn_if_truncated(binding)
    return labels
