"""One site's labels at each draw, with the weights and the atoms that they refer to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core import checks
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Input, Key, PyTree
from numpyro_bnp.engines.program import Program, Run
from numpyro_bnp.models.haplotypes.term import GenotypeTerm
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.models.nested.term import NestedTerm, groups_of
from numpyro_bnp.ops import threefry
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.posterior.angles import angles_of_atoms
from numpyro_bnp.posterior.assignments import (
    bound_term,
    draw_blind,
    draw_other,
    health,
    mixture_sites,
    other_labelled_sites,
    require_labels,
)
from numpyro_bnp.posterior.draws import Draws, Health, choose_site, root_of
from numpyro_bnp.posterior.matching import Overlaps
from numpyro_bnp.posterior.partition_search import overlaps
from numpyro_bnp.posterior.partitions import point_partition

# The search for the point partition uses evenly spaced draws. It takes as many as hold the first
# number of labels, but at least the second number of draws.
_SEARCHED_LABELS, _LEAST_SEARCHED_DRAWS = 2**24, 50
# More draws than this slow the search, and hardly change its answer.
_MOST_SEARCHED_DRAWS = 1000
# If the draws hold more than the first number of labels in all, those are kept in the smallest
# integer type that holds them, and the diagnostics look only at the second number of draws.
_MANY_LABELS, _SCORED_DRAWS = 2**26, 200
# Where the number of draws is ours to choose, they hold about this many labels, or are this few.
_MOST_LABELS, _LEAST_DRAWS = 2**24, 25


def draws_to_label(rows: float) -> int:
    """How many draws are worth taking for an answer that labels every row in every draw."""
    return max(int(_MOST_LABELS / rows), _LEAST_DRAWS)


class _Draw(NamedTuple):
    """One draw of the clustering of the items, which are rows or a nested mixture's owners.

    Atoms are numbered by slot, so that those of different pools stay distinct.
    """

    labels: Annotated[Array, "*items"]
    weights: Annotated[Array, "slots"]
    atoms: PyTree
    health: Health


def _probabilities(term: MixtureTerm, shares: Annotated[Array, "slots clusters"]) -> Array:
    """Each row's probability of each cluster. Independent rows are taken a piece at a time."""

    def of_rows(term: MixtureTerm) -> Array:
        by_atom = term.marginals().reshape(term.rows.size, -1)
        return matmul(term.spread(term.rows, by_atom.T).T, shares)

    def of_piece(rows: Rows) -> Array:
        return of_rows(replace(term, rows=rows, shape=(rows.size,)))

    independent = term.rows_per_unit == 1 and not term.run_lengths
    found = map_rows(of_piece, term.rows, term.width) if independent else of_rows(term)
    return found.reshape(*term.shape, -1)


def _chosen_site(run: Run, site: str | None) -> str:
    """The site that the user named, or else the only one whose items can be clustered."""
    terms = {name: run.term(name) for name in mixture_sites(run)}
    if site not in terms:
        require_labels(run)
    sites = [name for name, term in terms.items() if not isinstance(term, GenotypeTerm)]
    sites += [groups_of(name) for name, term in terms.items() if isinstance(term, NestedTerm)]
    sites += [name for name in other_labelled_sites(run) if run.fn(name).measure.num_pools == 1]
    return choose_site("clusters needs a Mixture, HiddenMarkov or NestedMixture site", site, sites)


def draw_items(key: Key, run: Run, site: str | None) -> tuple[_Draw, Callable[[Array], Array]]:
    """Draw the items' labels.

    :return: the draw, and a function from the clusters' shares of each slot to each item's
        probabilities of the clusters, under the conditional law from which it was drawn.
    """
    site = _chosen_site(run, site)
    if site in other_labelled_sites(run):  # a drawn label stands in for its conditional law
        root = run.measure(root_of(run, run.fn(site).measure))
        reported, counts = draw_other(Keys(key), run, site)
        found = health(run, [site], {root.name: counts})
        draw = _Draw(reported[""], root.pool_weights.ravel(), root.flat_atoms, found)
        return draw, partial(matmul, jax.nn.one_hot(draw.labels, root.truncation))

    if site not in mixture_sites(run):  # the groups of a nested mixture
        whole = run.term(of_rows := site.removesuffix("_groups"))
        outer, labels = whole.outer, whole.draw_groups(key)
        sizes = {outer.name: whole.group_counts(labels)}
        found = health(run, [of_rows], sizes)
        draw = _Draw(labels, outer.weights, whole.measure.integrate(), found)
        return draw, partial(matmul, jax.nn.softmax(whole.group_logits()))
    group_key, key = threefry.split(key)
    term = bound_term(group_key, run, site)
    labels, root = draw_blind(key, term), run.measure(root_of(run, term.measure))
    weights = root.pool_weights.ravel()
    if term.rows.weight_features is not None:
        counted = term.rows.weighted(term.labelled.astype(float))
        weights = matmul(counted, jnp.exp(term.predictive_log_weights(True))) / counted.sum()
    draw = _Draw(
        term.shaped(term.measure.slots(term.rows.group, labels)),
        weights,
        term.described_atoms(),
        health(run, [site], {root.name: term.sizes(labels)}),
    )
    return draw, partial(_probabilities, term)


class Labelled(NamedTuple):
    """A site's labels, weights and atoms, along one axis of draws."""

    labels: Annotated[np.ndarray, "draws *items"]
    weights: Annotated[np.ndarray, "draws slots"]
    atoms: PyTree
    fit: tuple[Program, Mapping[str, Input], str | None]  #: what they were drawn from
    angles: dict[str, float]  #: the start of each of the atoms' parameters that is an angle

    @classmethod
    def draw(
        cls, key: Key, program: Program, samples: Mapping[str, Input], site: str | None
    ) -> "Labelled":
        draws = Draws(program, samples)
        # Only tracing the function below tells how many labels there are. It leaves a mark here if
        # they are many.
        large, angles = [], {}

        def one(key: Key, run: Run) -> _Draw:
            draw = draw_items(key, run, site)[0]
            if (name := _chosen_site(run, site)) in mixture_sites(run):
                angles.update(angles_of_atoms(run, run.term(name)))
            if draws.size * draw.labels.size <= _MANY_LABELS:
                return draw
            large.append(True)
            labels = draw.labels.astype(np.min_scalar_type(-draw.weights.size))
            return draw._replace(labels=labels, health=draw.health._replace(log_likelihoods={}))

        found = jax.device_get(draws.map(key, one))
        if large:  # scoring the rows would take as long again, so only some draws are scored
            some = draws.thinned(_SCORED_DRAWS)
            some.report(some.map(key, lambda key, run: draw_items(key, run, site)[0].health))
            for x in jax.tree.leaves((found.weights, found.atoms)):
                checks.require("A drawn weight or atom", x, lambda x: ~np.isnan(x), "a number")
        else:
            draws.report(found.health)
        found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(draws.lead) :]), found)
        if (
            found.labels.max() >= found.weights.shape[1]
            or (found.labels.min(0) * (found.labels.max(0) >= 0) < 0).any()
        ):
            raise ValueError(
                "clusters needs every row to have an atom in every draw, but this site's term "
                "leaves some out. Use point_partition on the labels of sample_assignments, "
                "numbered from 0."
            )
        return cls(found.labels, found.weights, found.atoms, (program, samples, site), angles)

    def point_partition(self, loss: str) -> np.ndarray:
        size = len(self.labels)
        step = min(-(-self.labels.size // _SEARCHED_LABELS), max(size // _LEAST_SEARCHED_DRAWS, 1))
        step = max(step, -(-size // _MOST_SEARCHED_DRAWS))
        return point_partition(self.labels[::step], loss, item_ndims=self.labels.ndim - 1)

    def overlaps(self, labels: np.ndarray) -> Overlaps:
        live, slots = labels >= 0, self.weights.shape[1]
        central = labels[live]
        return np.array([overlaps(central, x[live], slots).T.astype(np.int32) for x in self.labels])
