"""When and where the clusters of a spatial process live."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.likelihood import atom_probs
from numpyro_bnp.core.types import Input, Key, LogWeights, PyTree
from numpyro_bnp.engines.program import Program, Run
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.posterior.assignments import draw_labels, health
from numpyro_bnp.posterior.draws import Draws, Health, choose_site, root_of
from numpyro_bnp.posterior.matching import MIN_SHARE, match_by_probs
from numpyro_bnp.posterior.partition_search import overlaps
from numpyro_bnp.posterior.partitions import point_partition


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
    Topics are matched between the draws by their words instead.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the data.
    :param measure: the name of the spatial measure. It is needed only if the model has several.
    :param min_share: clusters with a smaller share of the rows are left out, as are topics with a
        smaller mean weight.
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
    # Tracing the function below leaves a mark here if the clusters are topics.
    topical = []

    def one(key: Key, run: Run) -> tuple[tuple[LogWeights, PyTree, Array], Health]:
        """The weights, the atoms, and what identifies clusters: word probabilities or labels."""
        spatial = [n for n, message in run.messages.items() if message["process"].regional]
        name = choose_site("lifetimes needs a spatial process", measure, spatial, "measure")
        root = run.measure(name)
        sites = [s for s in run.likelihoods if root_of(run, run.fn(s).measure) == name]
        if not sites:
            raise ValueError(f"lifetimes needs a site that draws from measure {name!r}.")
        if any(isinstance(run.fn(site), BagOfWords) for site in sites):
            topical.append(name)
            return (root.group_log_weights, root.pools, atom_probs(root.pools)), Health({}, {}, {})
        labels, sizes = draw_labels(key, run)
        rows = [jnp.where(run.term(s).labelled, labels[s].ravel(), -1) for s in sites]
        found = health(run, sites, {name: sizes[name]})
        return (root.group_log_weights, root.pools, jnp.concatenate(rows)), found

    found, checked = jax.device_get(draws.map(key, one))
    draws.report(checked)
    lead = found[0].ndim - 2
    log_weights, atoms, identifiers = jax.tree.map(lambda x: x.reshape(-1, *x.shape[lead:]), found)
    if topical:
        weights = np.exp(log_weights).mean(1)
        places = match_by_probs(weights, identifiers)
        shares = np.take_along_axis(weights, places, 1).mean(0)
    else:
        central = point_partition(labels := identifiers[:, identifiers[0] >= 0])
        places = np.array([overlaps(central, z, log_weights.shape[-1]).argmax(1) for z in labels])
        shares = np.bincount(central) / len(central)
    kept = np.argsort(-shares)[: np.sum((shares >= min_share) & (shares > 0))]
    picks = np.arange(len(log_weights))[:, None], places[:, kept]
    log_weights = log_weights.swapaxes(1, 2)[picks]
    means = jax.tree.map(lambda x: x[picks].mean(0), atoms)
    return Lifetimes(np.isfinite(log_weights), np.exp(log_weights), means)
