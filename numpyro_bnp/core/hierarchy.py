"""A measure and its descendants. Counts flow up through their tables, and weights flow down."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.ops import devices
from numpyro_bnp.types import Arrays, AtomCounts, Key, LogWeights, Order, PoolsByAtoms

# Expected tables and mean weights depend on each other. They are updated in turn this many times.
# That bears on how close a variational fit or a proposal is, and never on a sampler's exactness.
_BALANCING_STEPS = 4


class Level(NamedTuple):
    """One measure of a hierarchy, with the law of its weights."""

    measure: Measure
    process: Any  #: a ``Process`` at the root, and a ``Child`` below it
    collapsed: bool  #: whether its weights are integrated out
    #: Whether each group belongs to one unit of a term, and so stays on that unit's device.
    local: bool = False


@dataclass(frozen=True)
class Hierarchy:
    """A root measure and the measures below it, which all share its atoms.

    Counts, tables and log weights are dicts by level, each shaped as that level's weights. Tables
    may have further columns that belong to no atom, as for the stickiness of transitions. ``own``
    always holds the counts of the rows that draw directly from each level.
    """

    levels: dict[str, Level]  #: parents before their children

    @property
    def root(self) -> str:
        return next(iter(self.levels))

    @property
    def root_process(self) -> Process:
        return self.levels[self.root].process

    @property
    def seated(self) -> list[str]:
        """The children that are integrated out, and so pass tables on to their parents."""
        return [name for name, level in list(self.levels.items())[1:] if level.collapsed]

    @property
    def transitions(self) -> list[str]:
        """The levels that have a group for each atom, as a Markov chain's transitions do."""
        return [name for name, level in self.levels.items() if level.measure.initial is not None]

    @property
    def log_weights(self) -> Arrays:
        return {name: level.measure.group_log_weights for name, level in self.levels.items()}

    def parent(self, name: str) -> Measure:
        return self.levels[str(self.levels[name].measure.parent)].measure

    def root_groups(self) -> Arrays:
        """For the flattened groups of each level, the group of the root above them."""
        groups = {self.root: jnp.arange(self.levels[self.root].measure.num_groups)}
        for name, level in list(self.levels.items())[1:]:
            groups[name] = groups[self.parent(name).name][level.measure.parent_groups.ravel()]
        return groups

    def parent_log_weights(
        self, name: str, log_weights: Mapping[str, Array], groups: ArrayLike | EllipsisType = ...
    ) -> LogWeights:
        """The parent's log weights for these groups of a child."""
        parent = self.parent(name)
        above = self.levels[name].measure.parent_groups[groups]
        return parent.replace(group_log_weights=log_weights[parent.name]).log_weights_of(above)

    def lift(
        self, name: str, values: AtomCounts, groups: ArrayLike | EllipsisType = ...
    ) -> AtomCounts:
        """Sum the values of these groups of a child within each group of its parent."""
        parent, above = self.parent(name), self.levels[name].measure.parent_groups[groups].ravel()
        flat = values.reshape(len(above), -1)[:, : parent.truncation]
        sums = jax.ops.segment_sum(flat, above, parent.num_groups)
        return sums.reshape(parent.group_log_weights.shape)

    def total(self, name: str, values: Array) -> Array:
        """Complete a sum over the groups of a level, if they lie on several devices."""
        return devices.total(values) if self.levels[name].local else values

    def sum_over_devices(self, own: Arrays) -> Arrays:
        """Add up the devices' counts. A local level's groups stay on their own devices."""
        return {n: x if self.levels[n].local else devices.total(x) for n, x in own.items()}

    def ascend(
        self, own: Mapping[str, Array], seat: Callable[[str, AtomCounts], AtomCounts]
    ) -> tuple[Arrays, Arrays]:
        """Work up from the leaves, adding each child's tables to the counts of its parent.

        :param seat: ``seat(name, counts)`` gives the tables of a child that is integrated out.
        :return: the counts of every level, and the tables of those children.
        """
        counts, tables = dict(own), Arrays()
        for name in reversed(self.seated):
            tables[name] = seat(name, counts[name])
            counts[self.parent(name).name] += self.total(name, self.lift(name, tables[name]))
        return counts, tables

    def draw_tables(self, key: Key, name: str, counts: AtomCounts) -> AtomCounts:
        """Draw a child's tables, given its counts and the present weights."""
        level, parent = self.levels[name], self.parent_log_weights(name, self.log_weights)
        base = level.process.seating_base(key, parent, counts, level.measure.seating_state)
        return level.process.draw_tables(key, base, counts)

    def counts(self, own: Mapping[str, Array], tables: Mapping[str, Array]) -> Arrays:
        """Every level's counts: its own rows together with its children's tables."""
        return self.ascend(own, lambda name, _: tables[name])[0]

    def rows(self, own: Mapping[str, Array]) -> Arrays:
        """Every level's rows on each atom, with those of its descendants."""
        rows = dict(own)
        for name in reversed(list(self.levels)[1:]):
            rows[self.parent(name).name] += self.total(name, self.lift(name, rows[name]))
        return rows

    def descend(
        self,
        counts: Mapping[str, Array],
        root_weights: Callable[[AtomCounts], LogWeights],
        tables: Mapping[str, Array] = {},
    ) -> Arrays:
        """Work down from the root, finding the log weights of every level given the counts.

        A collapsed root gets ``root_weights`` of its counts, and a collapsed child the log of its
        mean weights. The other levels keep their present weights.
        """
        log_weights = self.log_weights
        if self.levels[self.root].collapsed:
            log_weights[self.root] = root_weights(counts[self.root])
        for name in self.seated:
            base = self.parent_log_weights(name, log_weights)
            log_weights[name] = self.levels[name].process.mean_log_weights(
                base, counts[name], tables.get(name)
            )
        return log_weights

    def balance(
        self, own: Mapping[str, Array], root_weights: Callable[[AtomCounts], LogWeights]
    ) -> tuple[Arrays, Arrays]:
        """Counts and expected tables, by alternating :meth:`descend` and :meth:`ascend`."""

        def step(_: Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            log_weights = self.descend(carry[0], root_weights)

            def expected_tables(name: str, counts: AtomCounts) -> AtomCounts:
                base = self.parent_log_weights(name, log_weights)
                return self.levels[name].process.expected_tables(base, counts)

            return self.ascend(own, expected_tables)

        counts, tables = self.ascend(own, lambda name, n: self.levels[name].process.least_tables(n))
        if self.seated:
            counts, tables = lax.fori_loop(0, _BALANCING_STEPS, step, (counts, tables))
        return counts, tables

    def inherited_log_weights(self, known: Collection[str]) -> Arrays:
        """Log weights to start from: a level's own if ``known``, else its parent's, or uniform."""
        log_weights = self.log_weights
        for name in (name for name in self.levels if name not in known):
            shape = log_weights[name].shape
            if name == self.root:
                log_weights[name] = jnp.full(shape, -jnp.log(shape[-1]))
            else:
                log_weights[name] = self.parent_log_weights(name, log_weights)
        return log_weights

    def sizes(self, own: Mapping[str, Array]) -> PoolsByAtoms:
        """The rows on each atom, from all the levels, shaped (pools, K)."""
        parts = (self.total(name, self.levels[name].measure.by_pool(n)) for name, n in own.items())
        return sum(parts, jnp.zeros(()))

    def permute(self, values: Mapping[str, Array], order: Order) -> Arrays:
        """Move atom ``order[pool, k]`` to place ``k``."""
        moved = {}
        for name, x in values.items():
            measure = self.levels[name].measure
            places = order[measure.pool_of_group].reshape(measure.group_log_weights.shape)
            atoms, rest = jnp.split(x, [measure.truncation], -1)
            moved[name] = jnp.concatenate([jnp.take_along_axis(atoms, places, -1), rest], -1)
            if name in self.transitions:
                moved[name] = jnp.take_along_axis(moved[name], places[..., 0, :, None], -2)
        return moved
