"""The sequences of a semi-Markov chain with its durations: what its moves and its term share."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_bnp.core import whole_numbers
from numpyro_bnp.models.hmm.rows import SequenceRows
from numpyro_bnp.models.hsmm.durations import LearnedDurations
from numpyro_bnp.models.hsmm.tables import DurationTable, Spells
from numpyro_bnp.types import AtomCounts, PerRow, PyTree


@dataclass(frozen=True)
class SegmentRows(SequenceRows):
    """No state follows itself, so the labels of the steps also say where the segments end."""

    #: The law of a duration less one, shared or for each state; or a function from an atom to one.
    durations: Any
    max_duration: int = field(metadata={"static": True})
    #: Whether the model gave no ``max_duration``, and so means the law to hold without end.
    has_open_limit: bool = field(metadata={"static": True})

    @property
    def table(self) -> DurationTable:
        if isinstance(self.durations, LearnedDurations):
            return self.durations.table(self.max_duration)
        span, size = DurationTable.span(self.max_duration), self.measure.truncation

        def of_atom(atom: PyTree) -> Array:
            return whole_numbers.log_probs_of(self.durations(atom), span)

        if isinstance(self.durations, Distribution):
            log_probs = whole_numbers.log_probs_of(self.durations, span)
        else:
            log_probs = jax.vmap(of_atom)(self.measure.pools)
        return DurationTable.of(jnp.broadcast_to(log_probs, (size, span)), self.max_duration)

    def spells(self, labels: PerRow, num_states: int | None = None) -> Spells:
        paths, size = labels.reshape(self.live.shape), num_states or self.measure.truncation
        return Spells.of(paths, self.live, size, self.max_duration + 1)

    def changes(self, labels: PerRow) -> AtomCounts:
        """How often each state is followed by each other."""
        return self.row_counts(labels) * (1 - np.eye(self.measure.truncation))
