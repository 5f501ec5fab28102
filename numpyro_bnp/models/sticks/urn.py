"""Processes whose draws have an urn, and so a partition law that needs no truncation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_bnp.core.bases import draw_atoms
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.ops.tables import seat_franchise
from numpyro_bnp.types import Input, Key, PyTree, Scalar

# The law of the number of clusters costs in proportion to the largest number that is considered. So
# that starts here, and grows by this factor until the rest is below rounding. Speed only.
_FIRST_MOST_CLUSTERS, _GROWTH = 64, 4


def _urn_levels(levels: Sequence[tuple[Input, Input]], size: int) -> list[tuple[Array, Array]]:
    """Check the levels of an urn. Return, for each level, every draw's concentration and group."""
    checked: list[tuple[Array, Array]] = []
    for i, (alpha, group) in enumerate(levels):
        name = f"sample_urn: levels[{i}]"
        alpha, group = inputs.positive(f"{name}[0]", alpha), inputs.groups(f"{name}[1]", group)
        if len(group) != size:
            raise ValueError(f"{name} has groups for {len(group)} draws, but needs {size}.")
        if alpha.ndim:
            checks.whole(f"{name}[1]", group, len(alpha), cure="Give each group a concentration.")
        if checked and not checks.is_traced(pairs := (checked[-1][1], group)):
            if np.unique(pairs, axis=1).shape[1] > len(np.unique(group)):
                raise ValueError(
                    f"{name} has a group that lies in two groups of the level above. Number its "
                    "groups across the whole level."
                )
        checked.append((jnp.asarray(alpha)[group] if alpha.ndim else alpha, group))
    return checked


class Urn(Process, ABC):
    """A process with closed forms for the partition of its draws (a generalised Polya urn)."""

    @abstractmethod
    def seat(self, key: Key, num_draws: int) -> Array:
        """Draw labels, numbered in order of first appearance. The process is unbatched here."""

    @abstractmethod
    def log_prob_sizes(self, sizes: Array) -> Array:
        """The log probability of one partition of ``len(sizes)`` draws. Zeros pad the sizes."""

    @abstractmethod
    def log_prob_num_clusters(self, num_draws: int, most: int) -> Array:
        """The log probabilities that the draws form 0, 1, ..., ``most`` clusters."""

    def prob_num_clusters(self, num_draws: int) -> np.ndarray:
        """The probabilities of 0, 1, ..., ``num_draws`` clusters, from concrete parameters."""
        most = _FIRST_MOST_CLUSTERS
        with jax.enable_x64():
            exact = jax.tree.map(lambda x: np.asarray(x, float), self.replace(base=None))
            while True:
                probs = np.exp(exact.log_prob_num_clusters(num_draws, min(most, num_draws)))
                past_the_peak = probs.sum(-1).min() > 0.9  # any share above a half would do
                covered = past_the_peak and probs[..., -1].max() < np.finfo(float).eps / 2
                if covered or most >= num_draws:
                    break
                most *= _GROWTH
        return np.pad(probs, [(0, 0)] * (probs.ndim - 1) + [(0, max(num_draws - most, 0))])

    def expected_num_clusters(self, num_draws: int) -> np.ndarray:
        return self.prob_num_clusters(num_draws) @ np.arange(num_draws + 1)

    def log_prob_partition(self, labels: Input) -> Array:
        """Compute the log probability that draws from the process form a given partition.

        No truncation enters. This is the exchangeable partition probability function
        :cite:p:`pitman1995`.

        :param labels: the cluster of each draw, shaped ``(draws,)``. Only which labels are equal
            matters, and not their values.
        :return: the log probability, with the batch shape of the process's parameters.
        """
        labels = inputs.groups("log_prob_partition: labels", labels)
        size = len(labels)
        return self.log_prob_sizes(jnp.unique_counts(labels, size=size).counts)

    def sample_urn(
        self, key: Key, num_draws: int, levels: Sequence[tuple[Input, Input]] = ()
    ) -> tuple[Array, PyTree]:
        """Draw from the process by its Polya urn, which needs no truncation.

        The urn integrates the random measure out :cite:p:`blackwell1973,pitman1995`. The parameters
        must be scalars, and the base must be neither a measure nor a process.

        :param key: a JAX random key.
        :param num_draws: the number of draws.
        :param levels: Dirichlet processes below this one in a hierarchy, from the top down. Each is
            a pair of its concentration, which is a scalar or is shaped ``(groups,)``, and each
            draw's group, shaped ``(num_draws,)``. By default there is no hierarchy.
        :return: each draw's label, shaped ``(num_draws,)`` and numbered in order of first
            appearance, and each draw's atom, with a leading axis of ``num_draws``.
        """
        num_draws = checks.size("sample_urn: num_draws", num_draws)
        if self.batch_shape:
            raise ValueError(
                "sample_urn needs scalar parameters. Use jax.vmap for a batch of urns."
            )
        if isinstance(self.base, Process):
            raise ValueError("sample_urn cannot draw measures. Simulate a NestedMixture instead.")
        if isinstance(self.base, Measure):
            raise ValueError(
                f"sample_urn starts from the root, not from the measure {self.base.name!r}. Call "
                "it on the root's process with levels=, or use Measure.sample."
            )
        seat_key, key = split_key(key)

        def sample(suffix: str, distribution: Distribution) -> Array:
            nonlocal key
            key, site_key = split_key(key)
            return distribution.sample(site_key)

        levels = _urn_levels(levels, num_draws)
        seat_root = partial(self.seat, num_draws=num_draws)
        labels = seat_franchise(seat_key, seat_root, num_draws, levels)[0]
        atoms = draw_atoms("urn", self.base, sample, (), num_draws)
        return labels, jax.tree.map(lambda x: x[labels], atoms)


class GibbsTypeUrn(Urn, ABC):
    """An urn whose new draw joins a cluster of size ``n`` with the weight ``n - discount``.

    The weight of a new cluster depends only on the numbers of draws and clusters (Gnedin and Pitman
    2006). A mixture over one gets the collapsed sweeps, if it also has ``exact_order``.
    """

    @abstractmethod
    def urn_weights(self, num_draws: Scalar, truncation: int) -> tuple[Scalar, Array]:
        """The weights by which one of ``num_draws`` draws chooses, given all the others.

        The process is unbatched here.

        :return: the discount, and the log weight of opening a new cluster when the other draws form
            0, 1, ..., ``truncation`` clusters.
        """
