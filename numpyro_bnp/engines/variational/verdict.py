"""Whether a variational fit has converged, and whether its restarts agree."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from numpyro_bnp.core.protocols.proposals import is_cluster
from numpyro_bnp.core.protocols.terms import CountTerm
from numpyro_bnp.core.shares import in_use
from numpyro_bnp.core.structure import Structure

#: By root measure, the expected rows on each atom.
Sizes: TypeAlias = Mapping[str, Annotated[np.ndarray, "pools atoms"]]

# These rules of thumb bear only on what a fit says of itself.

# Two fits differ if this share of the rows would have to move to give their clusters equal sizes.
_MOVED_SHARE = 0.05
# Restarts differ if their losses do by a nat, and by this many more for each observation.
_GAP_PER_OBSERVATION = 1e-3
# The trend of a noisy loss is judged from this many steps up, so that a quarter of them is five.
_LEAST_STEPS = 20

_STOPS = {
    "tolerance": "Converged: the loss has stopped falling, and no move improves it.",
    "level": "Converged, as far as a noisy loss can show: it no longer falls, and the clusters "
    "keep their sizes.",
    "steps": "Not converged: it was still changing at its last step. Raise num_steps, or pass this "
    "fit as init_state= to go on.",
    "interrupted": "Not converged: it was interrupted. Pass this fit as init_state= to go on.",
    "not finite": "Not converged: a step was not finite.",
    "disorder": "Not converged: its rows did not come in random order.",  # only in older files
    "unknown": "The file of this fit does not say whether it converged. To find out, pass it as "
    "init_state= to another run.",
}


def count_clusters(sizes: Sizes) -> dict[str, int]:
    return {name: int(is_cluster(x).sum()) for name, x in sizes.items()}


def cluster_words(structure: Structure) -> dict[str, str]:
    """By root whose members are tokens, what users call its clusters."""
    kinds = ((root, kind) for root in structure.roots for kind in structure.types_of(root))
    return {root: kind.cluster_word for root, kind in kinds if issubclass(kind, CountTerm)}


def as_reported(structure: Structure, sizes: Sizes) -> Sizes:
    """The sizes in which a cluster of tokens counts just if the fit's answers would list it."""
    of_tokens = {root: sizes[root] for root in cluster_words(structure)}
    return {**sizes} | {root: in_use(x) * np.maximum(x, 1) for root, x in of_tokens.items()}


def have_like_sizes(a: Sizes, b: Sizes) -> bool:
    """Whether the clusters have about the same sizes, however they are numbered."""
    gaps = (np.abs(np.sort(a[name]) - np.sort(b[name])).sum() / 2 for name in a)
    return all(gap <= _MOVED_SHARE * x.sum() for gap, x in zip(gaps, a.values(), strict=True))


class FinalLoss(NamedTuple):
    """Where a loss ended, with the standard error of that."""

    loss: float
    error: float

    @classmethod
    def of(cls, losses: Sequence[float], noisy: bool) -> "FinalLoss":
        """The last loss, or for a noisy fit the mean of the last quarter."""
        count = max(len(losses) // 4, 1) if noisy else 1
        last = np.array(losses[-count:] or [0.0])
        # Differences between neighbours measure the noise, and leave out most of any trend.
        variance = np.square(np.diff(last)).sum() / max(2 * len(last) - 2, 1)
        return cls(float(last.mean()), float(variance / len(last)) ** 0.5)

    def exceeds(self, other: "FinalLoss", margin: float) -> bool:
        """Whether it is higher by more than ``margin``, a nat and three standard errors."""
        return self.loss - other.loss > margin + 1 + 3 * float(np.hypot(self.error, other.error))


def has_levelled(losses: Sequence[float], margin: float) -> bool:
    """Whether the last quarter of a noisy run gained no more than this over the quarter before."""
    if len(losses) < _LEAST_STEPS:
        return False
    before = FinalLoss.of(losses[: -(len(losses) // 4)], True)
    return not before.exceeds(FinalLoss.of(losses, True), margin)


class Restart(NamedTuple):
    """How the fit from one start ended."""

    loss: float  #: on a sample of the rows, if the starts were compared on one
    num_clusters: dict[str, int]  #: by root measure
    #: Whether it has about the loss of the best start, and as many clusters, of like sizes.
    agrees: bool


def compare(ends: Sequence[tuple[FinalLoss, Sizes]]) -> tuple[Restart, ...]:
    """Set each start's end beside the best one's. The result has the best first."""
    ranked = sorted(ends, key=lambda end: end[0].loss)

    def judge(end: FinalLoss, sizes: Sizes) -> Restart:
        best, best_sizes = ranked[0]
        margin = _GAP_PER_OBSERVATION * sum(x.sum() for x in sizes.values())
        same = count_clusters(sizes) == count_clusters(best_sizes)
        agrees = same and have_like_sizes(sizes, best_sizes) and not end.exceeds(best, margin)
        return Restart(end.loss, count_clusters(sizes), agrees)

    return tuple(judge(*end) for end in ranked)


def _listed(num_clusters: Mapping[str, int]) -> str:
    return " and ".join(f"{count} in {name!r}" for name, count in num_clusters.items())


class Verdict(NamedTuple):
    stop: str = "unknown"  #: why the run ended
    num_clusters: dict[str, int] = {}  #: by root measure
    restarts: tuple[Restart, ...] = ()  #: empty if there was one start
    notes: tuple[str, ...] = ()  #: what the run could not see, in sentences

    @property
    def converged(self) -> bool:
        return self.stop in ("tolerance", "level")

    def _on_restarts(self) -> str:
        if not self.restarts:
            return "Other starts may find other clusters. To compare some, pass num_restarts=4."
        best, others = self.restarts[0], [x for x in self.restarts if not x.agrees]
        if not others:
            return f"All {len(self.restarts)} restarts agree."
        details = "; ".join(
            f"{x.loss - best.loss:.4g} nats worse, with {_listed(x.num_clusters) or 'no clusters'}"
            for x in others
        )
        return (
            f"The restarts disagree. The best was kept, but {len(others)} of {len(self.restarts)} "
            f"ended elsewhere: {details}. Raise num_restarts, or weigh the answers with bnp.fit."
        )

    def describe(self, num_steps: int, words: Mapping[str, str] = {}) -> str:
        """The verdict in sentences, given the :func:`cluster_words` of the model."""
        by_word = dict[str, dict[str, int]]()
        for root, count in self.num_clusters.items():
            by_word.setdefault(words.get(root, "atoms that hold rows"), {})[root] = count
        found = "".join(f" The number of {word} is {_listed(x)}." for word, x in by_word.items())
        lines = _STOPS[self.stop], f"It took {num_steps:,} steps.{found}", self._on_restarts()
        return "\n".join(textwrap.fill(line, 100) for line in (*lines, *self.notes))

    def arrays(self) -> dict[str, str]:
        return {} if self.stop == "unknown" else {"verdict": json.dumps(self)}

    @classmethod
    def stored(cls, arrays: Mapping[str, np.ndarray]) -> "Verdict":
        if "verdict" not in arrays:
            return cls()
        stop, num_clusters, restarts, notes = json.loads(str(arrays["verdict"]))
        return cls(stop, num_clusters, tuple(map(Restart._make, restarts)), tuple(notes))
