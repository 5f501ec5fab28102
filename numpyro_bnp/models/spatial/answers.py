"""When and where the clusters of a spatial process live."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.likelihood import atom_probs
from numpyro_bnp.core.protocols.row_terms import RowTerm
from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.core.shares import MIN_SHARE
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.topics.answers.shares import MatchedTopics
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.assignments import draw_labels, health
from numpyro_bnp.posterior.draws import Draws, Health, choose_site, root_of
from numpyro_bnp.posterior.labelling import central_partition
from numpyro_bnp.posterior.partitions.search import overlaps
from numpyro_bnp.posterior.tokens import count_sites
from numpyro_bnp.types import Input, Key, LogWeights, PyTree


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Where or when each cluster of a spatial process is alive, in each posterior draw.

    :func:`~numpyro_bnp.lifetimes` returns it. The largest cluster is first, and ``len`` gives their
    number. An index is one of the process's times or places.
    """

    #: Whether the cluster's region holds the index, shaped ``(draws, clusters, indices)``.
    alive: np.ndarray
    #: The cluster's weight at the index, shaped ``(draws, clusters, indices)``.
    prevalence: np.ndarray
    #: Each cluster's posterior mean atom: an array shaped ``(clusters, ...)``, or a dict of them.
    atoms: PyTree

    def __len__(self) -> int:
        return self.alive.shape[1]

    @property
    def probability(self) -> np.ndarray:
        """The probability that each cluster is alive at each index: ``(clusters, indices)``."""
        return self.alive.mean(0)

    def ends(self, times: Input = None) -> np.ndarray:
        """Find the first and the last time at which each cluster is alive, in each draw.

        :param times: the time of each index, shaped ``(indices,)``. The default is 0, 1, 2, ...
        :return: an array shaped ``(draws, clusters, 2)``.
        """
        size = self.alive.shape[2]
        times = np.arange(size) if times is None else np.asarray(times)
        if times.shape != (size,):
            raise ValueError(f"times needs one entry for each of the {size} indices.")
        spans = np.where(self.alive, times, np.nan)
        return np.stack([np.nanmin(spans, -1), np.nanmax(spans, -1)], -1)


def lifetimes(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    measure: str | None = None,
    min_share: float = MIN_SHARE,
    **kwargs: object,
) -> Lifetimes:
    """Find where or when each cluster of a spatial process is alive.

    In the spatial normalized gamma process of :cite:t:`rao2009`, each atom lives in a region, which
    is a set of times or places. The clusters here are those of the
    :func:`~numpyro_bnp.point_partition`. In a draw, each is the atom that holds most of its rows.
    Topics are those of :func:`~numpyro_bnp.topics` instead, in the same order.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the data.
    :param measure: the name of the spatial measure. It is needed only if the model has several.
    :param min_share: clusters with a smaller share of the rows are left out, as are topics with a
        smaller share of the tokens.
    :param kwargs: keyword arguments of the model.
    :return: a :class:`~numpyro_bnp.Lifetimes`.
    """
    return lifetimes_from(
        Draws(Program(model, args, kwargs), samples), rng_key, measure=measure, min_share=min_share
    )


def lifetimes_from(
    draws: Draws, key: Key, *, measure: str | None = None, min_share: float = MIN_SHARE
) -> Lifetimes:
    """:func:`lifetimes`, of draws that have been checked against their model."""
    outline = draws.program.outline
    spatial = [name for name, message in outline.messages.items() if message["process"].regional]
    root = choose_site("lifetimes needs a spatial process", measure, spatial, "measure")
    sites = [site for site, term in draws.terms.items() if root_of(outline, term.measure) == root]
    if not sites:
        raise ValueError(f"lifetimes needs a site that draws from measure {root!r}.")
    labelled = [] if root in count_sites(draws).values() else sites

    def one(key: Key, run: Run) -> tuple[tuple[LogWeights, PyTree, list[Array]], Health]:
        labels, sizes = draw_labels(Keys(key), run)
        rows = [_counted_labels(run.term(site), labels[site]) for site in labelled]
        found = health(run, labelled, {root: sizes[root]} if labelled else {})
        return (run.measure(root).group_log_weights, run.measure(root).pools, rows), found

    drawn, found = jax.device_get(draws.map(key, one))
    draws.report(found)
    log_weights, atoms, rows = draws.along_one_axis(drawn)
    if labelled:
        places = _atoms_of_clusters(np.concatenate(rows, 1), log_weights.shape[-1], min_share)
    else:
        records = {f"{root}_weights": np.exp(drawn[0]), f"{root}_probs": atom_probs(drawn[1])}
        topics = MatchedTopics.of({**draws.samples, **records}, root).counted(draws, root)
        kept = topics.largest(min_share)
        places = topics.atoms[:, kept[topics.shares[kept] > 0]]
    picks = np.arange(draws.size)[:, None], places
    log_weights = log_weights.swapaxes(1, 2)[picks]
    means = jax.tree.map(lambda x: x[picks].mean(0), atoms)
    return Lifetimes(np.isfinite(log_weights), np.exp(log_weights), means)


def _counted_labels(term: Term, labels: Array) -> Array:
    """A site's labels along one axis, with -1 for rows that are masked or missing."""
    return jnp.where(term.labelled if isinstance(term, RowTerm) else True, labels.ravel(), -1)


def _atoms_of_clusters(
    labels: Annotated[np.ndarray, "draws rows"], num_atoms: int, min_share: float
) -> Annotated[np.ndarray, "draws clusters"]:
    """In each draw, the atom with most rows of each large cluster of the point partition."""
    labels = labels[:, labels[0] >= 0]
    central = central_partition(labels, "vi")  # it numbers the clusters from the largest
    large = np.bincount(central) / len(central) >= min_share
    return np.array([overlaps(central, drawn, num_atoms)[large].argmax(1) for drawn in labels])
