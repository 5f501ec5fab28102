"""How well a topic model predicts held-out words."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from numpyro import handlers

from numpyro_bnp.core.protocols.likelihood import unwrap
from numpyro_bnp.data import checks
from numpyro_bnp.data.counts import Counts, as_counts
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.posterior.local import Globals, LocalSampler
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Input, Key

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
    sampler = LocalSampler(given, measures, num_sweeps)

    def predict(run: Run) -> _Predictions:
        entries = {}
        for name, (_, scored) in halves.items():
            fn, mask = unwrap(run.sites[name]["fn"])
            _, counts, log_probs = fn.bind(scored, mask).log_prob_entries()
            entries[name] = counts, jnp.exp(log_probs)
        return entries

    def score(keys: Array, draws: Arrays) -> tuple[Array, Array]:
        def add(mean: _Predictions, key_and_draw: tuple[Key, Arrays]) -> tuple[_Predictions, None]:
            new = sampler.chain(*key_and_draw, predict)[1]
            return jax.tree.map(lambda a, b: a + b / len(keys), mean, new), None

        blank = {name: (jnp.zeros(pair[1].capacity),) * 2 for name, pair in halves.items()}
        by_site = lax.scan(add, blank, (keys, draws))[0].values()
        counts, probs = (jnp.concatenate(parts) for parts in zip(*by_site, strict=True))
        return (counts * jnp.log(jnp.where(counts > 0, probs, 1.0))).sum(), counts.sum()

    total, tokens = jit(score)(split_key(key, sampler.size), sampler.draws)
    if not tokens > 0:
        raise ValueError("perplexity has no tokens to score. Pass documents that are not empty.")
    return float(np.exp(-float(total) / float(tokens)))
