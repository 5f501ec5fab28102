"""Which atom of each draw is which topic, and each topic's share of the tokens."""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self, TypeAlias

import numpy as np
from jax import random
from scipy.optimize import linear_sum_assignment

from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.tokens import COUNTED_DRAWS, count_sites, token_counter
from numpyro_bnp.types import Input

ByDraw: TypeAlias = Annotated[np.ndarray, "draws atoms"]

# A draw of a topic counts for at least this in its mean, so that one with no weight still has one.
_LEAST_WEIGHT = 1e-30


def _lowest_weights(samples: Mapping[str, Input], root: str, lead: int) -> ByDraw | None:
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
    lowest = max(others, key=lambda name: math.prod(others[name]))
    weights = np.asarray(samples[f"{lowest}_weights"])
    return weights.reshape(math.prod(weights.shape[:lead]), -1, size).mean(1)


def _match(weights: ByDraw, probs: Annotated[np.ndarray, "draws atoms words"]) -> ByDraw:
    """For each draw, the atom that matches each atom of the last draw.

    The matching maximises the summed Bhattacharyya coefficients of the topics' words. Each is
    scaled by the two topics' weights, so that empty atoms disturb nothing.
    """
    reference = np.sqrt(weights[-1, :, None] * probs[-1])
    overlaps = (reference @ np.sqrt(w[:, None] * p).T for w, p in zip(weights, probs, strict=True))
    return np.array([linear_sum_assignment(x, maximize=True)[1] for x in overlaps])


class MatchedTopics(NamedTuple):
    """The topics of all the draws, in the order of the last draw's atoms."""

    atoms: ByDraw  #: the atom that is each topic, in each draw
    shares: Annotated[np.ndarray, "atoms"]
    probs: Annotated[np.ndarray, "atoms words"]  #: the mean probability of each word

    @classmethod
    def of(cls, samples: Mapping[str, Input], root: str) -> Self:
        """Match the topics by their words. With no corpus, the shares are mean weights."""
        field = f"{root}_probs" if f"{root}_probs" in samples else f"{root}_atoms"
        if field not in samples or f"{root}_weights" not in samples:
            raise ValueError(
                f"The draws lack '{root}_weights' or '{root}_probs'. Name the root measure, whose "
                "base gives the topics."
            )
        weights, probs = np.asarray(samples[f"{root}_weights"]), np.asarray(samples[field])
        if weights.ndim == probs.ndim:  # a spatial process has a weight vector for each index
            weights = weights.mean(-2)
        if weights.shape != probs.shape[:-1]:
            raise ValueError(f"Measure {root!r} needs one weight and one vector for each topic.")
        lowest = _lowest_weights(samples, root, weights.ndim - 1)
        weights = weights.reshape(-1, weights.shape[-1]) if lowest is None else lowest
        probs = probs.reshape(-1, *probs.shape[-2:])
        atoms, total = _match(weights, probs), np.zeros(probs.shape[1:])
        for w, p, order in zip(weights, probs, atoms, strict=True):
            total += (w[order, None] + _LEAST_WEIGHT) * p[order]
        shares = np.take_along_axis(weights, atoms, 1).mean(0)
        return cls(atoms, shares, total / total.sum(1, keepdims=True))

    def counted(self, draws: Draws, root: str) -> Self:
        """The same topics, with their shares of any tokens that the draws' model observes."""
        if root not in count_sites(draws).values():
            return self
        some = draws.thinned(COUNTED_DRAWS).padded()
        found = some.map(random.key(0), token_counter(draws))[root]
        tokens = np.asarray(found)
        if not tokens.any():
            return self
        atoms = self.atoms.reshape(draws.size, -1)[draws.evenly_spaced(COUNTED_DRAWS).ravel()]
        size = len(self.shares)
        totals = np.take_along_axis(tokens.reshape(-1, size), atoms.reshape(-1, size), 1).sum(0)
        return self._replace(shares=totals / totals.sum())

    def largest(self, min_share: float) -> np.ndarray:
        """The numbers of the topics with at least this share, largest first."""
        return np.argsort(-self.shares)[: np.sum(self.shares >= min_share)]
