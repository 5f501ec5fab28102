"""How well a topic model predicts held-out words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.tree_util import Partial
from numpyro import handlers
from scipy.special import xlogy

from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.data import checks
from numpyro_bnp.data.counts import Counts, as_counts, padded_counts
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.ops.padding import padded_groups, padded_size
from numpyro_bnp.posterior.local import Globals, LocalSampler
from numpyro_bnp.types import Input, Key

# Scoring an entry costs little beside a sweep, so their number is rounded up far. Speed only.
_CAPACITIES_IN_AN_OCTAVE = 2

#: By site, the count and the predicted probability of each held-out (document, word) entry.
_Predictions: TypeAlias = dict[str, tuple[Array, Array]]


def _halves(key: Key, program: Program) -> dict[str, tuple[Counts, Counts]]:
    """The observations of each bag of words, with each token put in one half at random."""

    def documents(run: Run) -> dict[str, Input]:
        found = {
            name: run.observed[name] for name in run.sites_of(BagOfWords) if name in run.observed
        }
        if not found or checks.is_traced(found):
            raise ValueError(
                "perplexity needs a BagOfWords site that observes an argument as it is."
            )
        return found

    halves, rng = {}, np.random.default_rng(np.asarray(random.key_data(key)))
    for name, value in program.survey(documents).items():
        whole = as_counts(value).tocsr()
        seen = whole.copy()
        seen.data = rng.binomial(whole.data, 0.5)
        halves[name] = as_counts(seen), as_counts(whole - seen)
    return halves


def _with_room(corpus: Counts) -> Counts:
    """The same entries, in arrays of a size that like corpora share."""
    capacity = padded_size(corpus.capacity, 1, _CAPACITIES_IN_AN_OCTAVE)
    return padded_counts(corpus.tocsr(), padded_groups(len(corpus)), capacity)


def _predict(scored: dict[str, Counts], run: Run) -> _Predictions:
    entries = {}
    for name, corpus in scored.items():
        fn, mask = unwrap(run.sites[name]["fn"])
        term = run.term(name)
        rows = term.rows._replace(corpus=corpus) if mask is None else fn.bind(corpus, mask).rows
        _, counts, log_probs = replace(term, rows=rows).log_prob_entries()
        entries[name] = counts, jnp.where(counts > 0, jnp.exp(log_probs), 0.0)
    return entries


def perplexity(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    measures: Sequence[str] | None = None,
    num_sweeps: int = 20,
    **kwargs: object,
) -> float:
    r"""Measure how well a topic model predicts held-out documents. Lower is better.

    This is the perplexity by document completion, as in :cite:t:`asuncion2009`. A random half of
    each document's tokens fits its weights, as in :func:`~numpyro_bnp.sample_local`. The :math:`N`
    other tokens are scored by

    .. math::

        \exp\Big(-\frac{1}{N} \sum_{d, v} n_{dv} \log \bar{p}_{dv}\Big),

    where :math:`n_{dv}` counts those of word :math:`v` in document :math:`d`, and
    :math:`\bar{p}_{dv}` is that word's predicted probability, averaged over the draws. A single
    draw of a topic misses its rare words, so pass 20 draws or more.

    :param rng_key: a random key. The same key gives the same halves, so use one key for all the
        models that you compare.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the held-out documents. A
        ``BagOfWords`` site must observe them as they are.
    :param measures: the names of the measures to fit to the first halves, as for
        :func:`~numpyro_bnp.sample_local`. The default is each measure in a plate that has no
        children, such as that of the documents.
    :param num_sweeps: the number of Gibbs sweeps for each draw, at least 2. Predictions are
        averaged over the later half of them.
    :param kwargs: keyword arguments of the model.
    :return: the perplexity. A uniform guess would score the size of the vocabulary.
    """
    given = Globals(Program(model, args, kwargs), samples)
    return perplexity_from(given, rng_key, measures=measures, num_sweeps=num_sweeps)


def perplexity_from(
    given: Globals, key: Key, *, measures: Sequence[str] | None, num_sweeps: int
) -> float:
    """The work of :func:`perplexity`."""
    halves, program = _halves(key, given.program), given.program
    seen = handlers.condition(program.model, {name: pair[0] for name, pair in halves.items()})
    given = given._replace(program=Program(seen, program.args, program.kwargs))
    outline = program.outline
    is_masked = any(unwrap(outline.sites[name]["fn"])[1] is not None for name in halves)
    sampler = LocalSampler(given, measures, num_sweeps, pads=not is_masked)
    scored = {name: pair[1] if is_masked else _with_room(pair[1]) for name, pair in halves.items()}
    by_site = sampler.mean(key, Partial(_predict, scored)).values()
    counts, probs = (np.concatenate(parts, dtype=float) for parts in zip(*by_site, strict=True))
    if not counts.sum() > 0:
        raise ValueError("perplexity has no tokens to score. Pass documents that are not empty.")
    return float(np.exp(-xlogy(counts, probs).sum() / counts.sum()))
