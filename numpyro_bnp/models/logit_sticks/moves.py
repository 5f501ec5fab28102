"""The Gibbs update of the sticks' coefficients."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.moves import Clock, Move, Tally
from numpyro_bnp.core.structure import ReadBy, Structure
from numpyro_bnp.models.logit_sticks.regressions import Regressions
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops.keys import Keys, sampler_key
from numpyro_bnp.ops.slice import slice_step
from numpyro_bnp.runtime.compat import eval_provenance
from numpyro_bnp.types import PerAtom, PyTree

# The ellipses are this many times as wide as Laplace's approximation, which is too narrow on the
# side where the rows are separated. Any width is exact.
_WIDENING = 1.2


def sticks_obstacle(structure: Structure, root: str) -> str:
    """Why the sticks are not plain logistic regressions given the labels; empty if they are."""
    node, site = structure.nodes[root], f"{root}_sticks"
    if not node.terms:
        return "no rows draw from it"
    # Its own mixtures always read the sticks, at their rows' features. Any other obstacle stands.
    obstacle = node.weights_obstacle
    if not (isinstance(obstacle, ReadBy) and obstacle.site in node.terms):
        return obstacle or "no mixture gives it features"
    own = {("site", site), ("weights", root), ("atoms", root)}
    readers = set(structure.factors_of([site])) - own
    return ReadBy(min(readers)[1]) if readers else ""


def _require_only_weights_read(clusters: Clusters, site: str, value: Array) -> None:
    """The model's structure cannot tell whether a mixture reads the sticks in a further way."""

    def others(sticks: Array) -> PyTree:
        terms = cast(list[MixtureRows], clusters.given({site: sticks})[0].terms.values())
        blind = [replace(term, measure=term.measure.blank()) for term in terms]
        return [(term.rows, term.log_prob_rows(jnp.zeros(term.rows.size, int))) for term in blind]

    if any(jax.tree.leaves(eval_provenance(others, sticks=value))):
        raise ValueError(
            f"The data, the features or the kernel of a mixture depend on the site {site!r}, which "
            "AutoGibbs updates from the labels alone. Use NUTS or NaturalSVI."
        )


class RedrawSticks(Move):
    """Redraws every stick's coefficients given the labels, by elliptical slice sampling.

    The ellipses come from Laplace's approximation, as in the generalised form of Nishihara, Murray
    and Adams (2014). Unlike Pólya-gamma variables, that does not slow down for a small cluster or a
    sharp boundary.

    Elliptical slice sampling itself is due to Murray, Adams and MacKay (2010).
    """

    name = "elliptical slice sampling"
    counter_suffixes = ()

    def obstacle(self, structure: Structure, root: str) -> str:
        return sticks_obstacle(structure, root)

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        return (f"{root}_sticks",)

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        site, regressions = f"{clusters.measure.name}_sticks", Regressions.of(clusters)
        _require_only_weights_read(clusters, site, partition.sites[site])
        labels = Regressions.labels_of(clusters, partition)
        modes = regressions.approximate(labels)
        noise = random.normal(sampler_key(keys()), modes.mean.shape)
        present = regressions.whiten(partition.sites[site], noise[-1])
        axes = present - modes.mean, modes.shifted(_WIDENING * noise) - modes.mean

        def at(angles: PerAtom) -> Array:
            column = angles[:, None]
            return modes.mean + jnp.cos(column) * axes[0] + jnp.sin(column) * axes[1]

        def log_excess(angles: PerAtom) -> PerAtom:
            squares = jnp.square(modes.standardized(at(angles)) / _WIDENING).sum(1)
            return regressions.log_joint(labels, at(angles)) + squares / 2

        angles = slice_step(keys(), log_excess, jnp.zeros(len(present)), 2 * np.pi)
        return partition._replace(sites=partition.sites | {site: regressions.site(at(angles))}), {}
