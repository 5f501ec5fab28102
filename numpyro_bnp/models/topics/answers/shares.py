"""How the tokens of a corpus are shared among the topics, in each of any engine's draws."""

from collections.abc import Collection, Mapping
from typing import Annotated, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.types import Input, Key, PerAtom
from numpyro_bnp.engines.program import Program, Run
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.models.topics.pruning import local_iterations
from numpyro_bnp.models.topics.tallies import expected_tallies
from numpyro_bnp.posterior.assignments import draw_labels
from numpyro_bnp.posterior.draws import Draws, absent_documents, root_of
from numpyro_bnp.posterior.over_draws import at_each_draw

ByDraw: TypeAlias = Annotated[np.ndarray, "draws atoms"]

# Counting costs a pass over the corpus for each draw, and the counts vary little between draws.
_COUNTED_DRAWS = 20


def _expected_tokens(run: Run, site: str, absent: Collection[str]) -> PerAtom:
    """One site's tokens in each topic. Weights that the draws leave out are fitted here."""
    term = run.term(site)
    measure, (corpus, groups) = term.measure, term.rows
    if measure.name in absent:
        parent = run.measure(measure.parent)
        weights = jnp.exp(parent.log_weights_of(measure.parent_groups.ravel()[groups]))
        concentration = run.process(measure.name).concentration
        weights *= jnp.broadcast_to(concentration, measure.batch_shape).ravel()[groups, None]
        iterations = 2 * local_iterations(corpus)
    else:
        weights, iterations = jnp.exp(measure.log_weights_of(groups)), 0
    return expected_tallies(corpus, term.topics, weights, iterations)[0].words.sum(0)


def counted_tokens(
    program: Program, samples: Mapping[str, Input], root: str
) -> tuple[np.ndarray, ByDraw]:
    """The numbers of some evenly spaced draws, and the tokens that each topic holds in them."""

    def count(key: Key, run: Run) -> Array:
        absent, size = absent_documents(run, samples), run.measure(root).truncation
        bags = (s for s in run.sites_of(BagOfWords) if root_of(run, run.fn(s).measure) == root)
        labelled = draw_labels(key, run)[1].get(root, jnp.zeros(size))  # tokens that are rows
        parts = (_expected_tokens(run, site, absent) for site in bags if site in run.observed)
        return sum(parts, labelled.reshape(-1, size).sum(0))

    draws = Draws(program, samples, learns=False)
    numbers = draws.evenly_spaced(_COUNTED_DRAWS).ravel()
    return numbers, at_each_draw(draws.thinned(_COUNTED_DRAWS), count)


def lowest_weights(samples: Mapping[str, Input], root: str, lead: int) -> ByDraw | None:
    """The mean weights of the groups of the lowest level that the draws hold below this root.

    With no corpus to count, they are the nearest thing to the shares of its tokens. Draws do not
    say whose child a measure is, so this is ``None`` if another root has as many atoms.

    :param lead: how many axes of draws the sites have.
    """
    size = np.shape(samples[f"{root}_weights"])[-1]
    shapes = {
        site.removesuffix("_weights"): np.shape(x)[lead:]
        for site, x in samples.items()
        if site.endswith("_weights") and not site.endswith("_raw_weights")
    }
    others = {n: shape for n, shape in shapes.items() if n != root and shape[-1:] == (size,)}
    # The latent site of a child has two numbers for each of its weights.
    raw = (np.shape(samples.get(f"{name}_raw_weights", ()))[-2:] for name in others)
    if not others or any(shape != (2, size) for shape in raw):
        return None
    lowest = max(others, key=lambda name: np.prod(others[name]))
    weights = np.asarray(samples[f"{lowest}_weights"])
    return weights.reshape(int(np.prod(weights.shape[:lead])), -1, size).mean(1)
