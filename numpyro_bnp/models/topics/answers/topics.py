"""The topics of a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import random

from numpyro_bnp.core import checks
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.types import Arrays, Input, Key
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.families import Categorical
from numpyro_bnp.models.topics.answers.shares import counted_tokens, lowest_weights
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.posterior.draws import Draws, choose_site, root_of
from numpyro_bnp.posterior.matching import MIN_SHARE, match_by_probs


@dataclass(frozen=True, eq=False)
class Topics:
    """The topics that a fit uses, largest first.

    :func:`~numpyro_bnp.topics` returns it, and ``len`` gives their number.
    """

    #: Each topic's share of the tokens, shaped ``(topics,)``.
    shares: np.ndarray
    #: Each topic's mean probability of each word, shaped ``(topics, words)``.
    probs: np.ndarray
    #: The position of each topic along the axis of atoms, shaped ``(topics,)``. It holds for all
    #: the draws of a variational fit, and otherwise for the last draw.
    atoms: np.ndarray

    def __len__(self) -> int:
        return len(self.shares)

    def top_words(
        self, count: int = 10, vocabulary: Sequence[str] | Mapping | None = None
    ) -> np.ndarray:
        """List each topic's most probable words, with the most probable first.

        :param count: how many words to give for each topic.
        :param vocabulary: the words in order of their ids, or a dict from words to ids or from ids
            to words. By default the result holds the ids.
        :return: an array of words or ids, shaped ``(topics, count)``.
        """
        ids = np.argsort(-self.probs, 1)[:, : checks.size("top_words: count", count)]
        if vocabulary is None:
            return ids
        size = self.probs.shape[1]
        if len(vocabulary) != size:
            raise ValueError(f"vocabulary has {len(vocabulary)} words, but the topics have {size}.")
        if not isinstance(vocabulary, Mapping):
            return np.asarray(vocabulary)[ids]
        if 0 not in vocabulary:
            vocabulary = {i: word for word, i in vocabulary.items()}
        return np.array([[vocabulary[i] for i in row] for row in ids.tolist()])


def _aligned_means(
    samples: Mapping[str, Input], name: str, program: Program | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The mean shares and word probabilities of the topics, matched across the draws.

    :param program: the model with its corpus, whose tokens are then counted.
    """
    field = f"{name}_probs" if f"{name}_probs" in samples else f"{name}_atoms"
    if field not in samples or f"{name}_weights" not in samples:
        raise ValueError(
            f"The draws lack '{name}_weights' or '{name}_probs'. Name the root measure, whose base "
            "gives the topics."
        )
    weights, probs = np.asarray(samples[f"{name}_weights"]), np.asarray(samples[field])
    if weights.ndim == probs.ndim:  # a spatial process has a weight vector for each index
        weights = weights.mean(-2)
    if weights.shape != probs.shape[:-1]:
        raise ValueError(f"Measure {name!r} needs one weight and one vector for each topic.")
    lowest = lowest_weights(samples, name, weights.ndim - 1)
    weights = weights.reshape(-1, weights.shape[-1]) if lowest is None else lowest
    probs = probs.reshape(-1, *probs.shape[-2:])
    orders, total = match_by_probs(weights, probs), np.zeros(probs.shape[1:])
    for w, p, order in zip(weights, probs, orders, strict=True):
        total += (w[:, None] + 1e-30)[order] * p[order]
    if program is not None:
        numbers, tokens = counted_tokens(program, samples, name)
        if tokens.any():
            weights, orders = tokens / tokens.sum(1, keepdims=True), orders[numbers]
    return np.take_along_axis(weights, orders, 1).mean(0), total / total.sum(1, keepdims=True)


def topic_root(program: Program, name: str | None) -> str:
    """The measure that the user named, or else the only root that documents draw from."""
    roots: set[str] = set()

    def survey() -> None:
        run = program.run(draw=placeholder)
        roots.update(root_of(run, run.fn(site).measure) for site in run.sites_of(BagOfWords))

    if name is not None:
        return name
    jax.eval_shape(survey)
    owner = "topics needs a root measure that a BagOfWords site draws from"
    return choose_site(owner, None, sorted(roots), "name")


def topics_of_samples(samples: Mapping[str, Input], name: str, min_share: float) -> Topics:
    """``topics``, of draws that have no model or corpus with them."""
    return _largest(*_aligned_means(samples, name), min_share)


def topics_from(draws: Draws, name: str, min_share: float = MIN_SHARE) -> Topics:
    """:func:`topics`, of draws that have been checked against their model and corpus."""
    return _largest(*_aligned_means(draws.samples, name, draws.source), min_share)


def variational_topics(
    mean_law: tuple[np.ndarray, Family] | None,
    sample_posterior: Callable[[Key, int], Arrays],
    counts: Input,
    name: str,
    min_share: float,
) -> Topics:
    """``topics``, of a variational fit, which has counted its tokens already.

    :param mean_law: the root's mean weights and the law of its atoms, if they have closed forms.
    """
    if mean_law is not None and isinstance(mean_law[1], Categorical):
        shares, words = (np.asarray(x, float) for x in (mean_law[0], mean_law[1].concentration))
        probs = words / words.sum(1, keepdims=True)
    else:
        shares, probs = _aligned_means(sample_posterior(random.key(0), 100), name)
    tokens = np.asarray(counts, float).reshape(-1, len(shares)).sum(0)
    return _largest(tokens / tokens.sum() if tokens.any() else shares, probs, min_share)


def _largest(shares: np.ndarray, probs: np.ndarray, min_share: float) -> Topics:
    order = np.argsort(-shares)[: np.sum(shares >= min_share)]
    return Topics(shares[order], probs[order], order)
