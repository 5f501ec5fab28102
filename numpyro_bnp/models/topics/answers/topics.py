"""The topics of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jax import random
from numpyro.infer import MCMC

from numpyro_bnp.core import checks
from numpyro_bnp.core.types import Input
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.variational import Approximation
from numpyro_bnp.families import Categorical
from numpyro_bnp.models.topics.answers.shares import counted_tokens, lowest_weights
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.matching import MIN_SHARE, match_by_probs

if TYPE_CHECKING:
    from numpyro_bnp.posterior.gathering import Chained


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


def _variational_means(fit: Approximation, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The same for a variational fit, which has counted its tokens already."""
    means = fit._mean_law(name)
    if means is not None and isinstance(means[1], Categorical):
        shares, counts = (np.asarray(x, float) for x in (means[0], means[1].concentration))
        probs = counts / counts.sum(1, keepdims=True)
    else:
        shares, probs = _aligned_means(fit.sample_posterior(random.key(0), 100), name)
    tokens = np.asarray(fit.counts[name], float).reshape(-1, len(shares)).sum(0)
    return tokens / tokens.sum() if tokens.any() else shares, probs


def _fitted_program(fit: "Chained | MCMC") -> Program | None:
    """The model and the data of some chains, if they know them."""
    from numpyro_bnp.posterior import gathering  # which imports this module

    knows = isinstance(fit, gathering.Chained) or (
        isinstance(fit, MCMC) and getattr(fit.sampler, "model", None) is not None
    )
    return gathering._program(fit, (), {}) if knows else None


def topics(
    fit: "Approximation | Chained | MCMC | Mapping[str, Input]",
    name: str,
    min_share: float = MIN_SHARE,
) -> Topics:
    """Estimate the topics of a topic model, and each one's share of the tokens.

    A topic is a distribution over words :cite:p:`blei2003`, and here an atom of the root of a
    hierarchical Dirichlet process :cite:p:`teh2006`. Each draw's topics are matched by their words
    to those of the last draw before they are averaged, so draws from several chains may be mixed. A
    variational fit with closed forms needs no draws.

    A dict of draws has no corpus whose tokens could be counted. Its shares are the mean weights of
    the lowest level that it holds, with each group counted equally, so pass the fit if you can.

    :param fit: a :class:`~numpyro_bnp.VariationalFit`, a :class:`~numpyro_bnp.Fit`, NumPyro's
        ``MCMC`` after its run, or any engine's draws by site.
    :param name: the name of the root measure, whose base gives the topics.
    :param min_share: topics with a smaller share are left out.
    :return: a :class:`~numpyro_bnp.Topics`.

    **Example**

    >>> import jax
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> probs = np.repeat([[0.7, 0.3, 0, 0], [0, 0, 0.3, 0.7]], [30, 10], axis=0)
    >>> counts = bnp.as_counts(np.random.default_rng(0).multinomial(50, probs))
    >>> def model(counts):
    ...     base = bnp.families.Categorical(np.full(4, 0.1))
    ...     G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("documents", len(counts)):
    ...         G = bnp.measure("G", bnp.DirichletProcess(0.5, G0))
    ...         numpyro.sample("words", bnp.BagOfWords(G), obs=counts)
    >>> engine = bnp.NaturalSVI(model, verbose=False)
    >>> fit = engine.run(jax.random.key(0), 30, counts, progress_bar=False)
    >>> found = bnp.topics(fit, "G0", min_share=0.1)
    >>> sorted(found.top_words(2, ["goal", "match", "party", "vote"]).tolist())
    [['goal', 'match'], ['vote', 'party']]
    """
    if isinstance(fit, Approximation):
        return variational_topics(fit, name, min_share)
    if isinstance(fit, Mapping):
        return _largest(*_aligned_means(fit, name), min_share)
    return _largest(*_aligned_means(fit.get_samples(), name, _fitted_program(fit)), min_share)


def topics_from(draws: Draws, name: str, min_share: float = MIN_SHARE) -> Topics:
    """:func:`topics`, of draws that have been checked against their model and corpus."""
    return _largest(*_aligned_means(draws.samples, name, draws.source), min_share)


def variational_topics(fit: Approximation, name: str, min_share: float = MIN_SHARE) -> Topics:
    """:func:`topics`, of a variational fit."""
    return _largest(*_variational_means(fit, name), min_share)


def _largest(shares: np.ndarray, probs: np.ndarray, min_share: float) -> Topics:
    order = np.argsort(-shares)[: np.sum(shares >= min_share)]
    return Topics(shares[order], probs[order], order)
