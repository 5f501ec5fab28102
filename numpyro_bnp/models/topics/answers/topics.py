"""The topics of a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import random

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.shares import MIN_SHARE
from numpyro_bnp.data import checks
from numpyro_bnp.engines.program import Program
from numpyro_bnp.families import Categorical
from numpyro_bnp.models.topics.answers.shares import MatchedTopics
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.posterior.draws import Draws, choose_site, root_of
from numpyro_bnp.types import Arrays, Input, Key

# Topics with no closed form are averaged over this many draws, which leaves an error of a tenth of
# their posterior spread.
_AVERAGED_DRAWS = 100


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


def topic_roots(program: Program) -> list[str]:
    """The root measures that documents draw from."""
    run = program.outline
    return sorted({root_of(run, run.fn(site).measure) for site in run.sites_of(BagOfWords)})


def topic_root(program: Program, name: str | None) -> str:
    """The measure that the user named, or else the only root that documents draw from."""
    if name is not None:
        return name
    needs = "topics needs a root measure that a BagOfWords site draws from"
    return choose_site(needs, None, topic_roots(program), "name")


def topics_of_samples(samples: Mapping[str, Input], name: str, min_share: float) -> Topics:
    """``topics``, of draws that have no model or corpus with them."""
    return _largest(MatchedTopics.of(samples, name), min_share)


def topics_from(draws: Draws, name: str, min_share: float = MIN_SHARE) -> Topics:
    """``topics``, of draws that have been checked against their model and corpus."""
    return _largest(MatchedTopics.of(draws.samples, name).counted(draws, name), min_share)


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
        weights, words = (np.asarray(x, float) for x in (mean_law[0], mean_law[1].concentration))
        in_place = np.arange(len(weights))[None]
        found = MatchedTopics(in_place, weights, words / words.sum(1, keepdims=True))
    else:
        found = MatchedTopics.of(sample_posterior(random.key(0), _AVERAGED_DRAWS), name)
    tokens = np.asarray(counts, float).reshape(-1, len(found.shares)).sum(0)
    if tokens.any():
        found = found._replace(shares=tokens / tokens.sum())
    return _largest(found, min_share)


def _largest(found: MatchedTopics, min_share: float) -> Topics:
    kept = found.largest(min_share)
    return Topics(found.shares[kept], found.probs[kept], kept)
