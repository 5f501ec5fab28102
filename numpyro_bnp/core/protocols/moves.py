"""The protocol of a move: a Gibbs update of one hierarchy's partition."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.types import Scalar

#: By counter, such as ``G_split``, how many proposals were made and how many were accepted.
Tally = dict[str, tuple[ArrayLike, ArrayLike]]

# A move that seldom succeeded in the warm-up keeps this share of its effort, since its rare
# successes may be the only way between modes. Speed only.
_LEAST_EFFORT = 0.1
# The multiples of the golden ratio, here in 32 bits, spread most evenly around a circle.
_GOLDEN_TURN = np.uint32(0x9E3779B9)


class Stage(Enum):
    """When in a sweep a move runs, and so which distribution it must preserve."""

    #: Just after the labels are drawn. It may condition on weights, and changes only the labels.
    #: The partition has no counts, tables or statistics yet.
    GIVEN_WEIGHTS = 1
    #: With the closed-form weights and atoms integrated out, and the tables drawn. Empty
    #: atoms count as integrated out too, so a move must not rely on their values.
    COLLAPSED = 2
    #: As ``COLLAPSED``, but after the other sites have moved, just before the weights are redrawn.
    LAST = 3


class Clock(NamedTuple):
    """The position of a chain in its run.

    :param sweep: the number of the present sweep, a traced scalar.
    :param num_warmup: the number of warm-up sweeps, a traced scalar.
    :param holding: whether this sweep keeps the starting labels, so that the atoms can first move
        to fit them.
    :param seen: by counter, the proposals made and accepted in the second half of the warm-up so
        far. It stays fixed afterwards, so a move may set its effort by it.
    """

    sweep: Scalar
    num_warmup: Scalar
    holding: Scalar
    seen: Mapping[str, Array]

    @property
    def in_warm_up(self) -> Scalar:
        return self.sweep < self.num_warmup

    @property
    def early(self) -> Scalar:
        """Whether this is the first half of the warm-up, when a move need not be exact."""
        return 2 * self.sweep < self.num_warmup

    @property
    def earliness(self) -> Scalar:
        """It falls from 1 at the start to 0 at the middle of the warm-up, and stays there."""
        return jnp.where(self.early, 1 - 2 * self.sweep / self.num_warmup, 0.0)

    def effort(self, counters: Iterable[str], enough: float) -> Scalar:
        """The share of its full effort that a move deserves, between a tenth and all.

        It is all if a proposal is accepted with the probability ``enough``, or if none was made.
        """
        proposed, accepted = sum((self.seen[name] for name in counters), jnp.ones(2))
        return jnp.clip(accepted / (proposed * enough), _LEAST_EFFORT, 1.0)

    def rounded(self, rate: ArrayLike) -> Scalar:
        """One of the two whole numbers beside ``rate``, which is their mean over the sweeps.

        All chains round up in the same sweeps, so a batch of them pays for a rare move only once.
        """
        whole, turn = jnp.floor(rate), jnp.asarray(self.sweep, jnp.uint32) * _GOLDEN_TURN
        return (whole + (turn / 2.0**32 < rate - whole)).astype(jnp.int32)


class Move(ABC):
    """A Gibbs update of one hierarchy's partition.

    After the warm-up, it must leave the posterior of its :class:`Stage` invariant.

    A subclass sets ``name`` and gives ``__call__(keys, clusters, partition, clock)``. That takes a
    source of random keys, the :class:`Clusters`, their :class:`Partition` and the :class:`Clock`.
    It returns the new partition, and a dict with a pair of counts for each of its :meth:`counters`.
    It is traced, so it must branch by ``lax.cond`` or ``jnp.where``.
    """

    #: The name in the printed plan. Among moves of the same name, a user's replaces a process's,
    #: and a process's replaces a term's.
    name: str
    stage = Stage.COLLAPSED
    #: The one site that it moves, if it does not move the whole hierarchy.
    site: str | None = None
    #: If false, it does not run, but its counters stay in the chain's state.
    enabled = True
    #: Whether chains mix much worse without it, so that the plan should say why it cannot run.
    missed = False
    #: Whether it redraws every label of its ``site``, so that a sweep need not draw them first.
    redraws_labels = False
    #: What follows the root's name in each of its :meth:`counters`. The default is its ``name``.
    counter_suffixes: tuple[str, ...] | None = None

    def obstacle(self, structure: Structure, root: str) -> str:
        """Why it cannot run on this hierarchy, as the printed plan says it; empty if it can."""
        return structure.nodes[root].renumbering_obstacle

    def claims(self, structure: Structure, root: str) -> tuple[str, ...]:
        """The latent sites that it takes over from NUTS. It finds them in ``partition.sites``."""
        return ()

    def counters(self, structure: Structure, root: str) -> tuple[str, ...]:
        """The keys of its :data:`Tally`, which users read from ``proposed`` and ``accepted``."""
        return self._counters(root)

    def _counters(self, root: str) -> tuple[str, ...]:
        suffixes = (self.name,) if self.counter_suffixes is None else self.counter_suffixes
        return tuple(f"{root}_{suffix}" for suffix in suffixes)

    @abstractmethod
    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        """Make the move. This is traced, so it must branch by ``lax.cond`` or ``jnp.where``."""
