"""The rows of a nested mixture, and the arithmetic that its moves and its term share.

Names such as ``num_groups`` and ``draw_groups`` follow the user's word for an owner, and do not
mean the groups of a measure.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Self, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.ops.chunks import fold_rows
from numpyro_bnp.ops.draws import categorical, open_uniform
from numpyro_bnp.ops.linalg import log_matmul
from numpyro_bnp.types import Key, PerAtom, PerRow

PerOwner: TypeAlias = Annotated[Array, "owners"]


@dataclass(frozen=True)
class NestedRows(MixtureRows):
    """Rows whose owner chooses their measure. ``measure`` is the batch of inner measures.

    The inherited methods treat the rows as a plain mixture, so call them only after :meth:`given`
    has fixed each owner's choice.
    """

    outer: Measure  #: the measure from which the owners draw
    num_groups: int = field(metadata={"static": True})  #: the number of owners
    known_groups: PerOwner | None = None  #: labels to impose on the owners; -1 leaves one free
    real_groups: PerOwner | None = None  #: false for the owners that are padding

    @property
    def is_real(self) -> PerOwner:
        return jnp.ones(self.num_groups, bool) if self.real_groups is None else self.real_groups

    @property
    def owner(self) -> PerRow:
        assert self.rows.owner is not None
        return self.rows.owner

    def given(self, owner_labels: PerOwner) -> Self:
        """The term in which each row draws from the inner measure that its owner's label picks."""
        return replace(self, rows=self.rows._replace(group=owner_labels[self.owner]))

    def _joint(self, chunk: Rows, law: Family | None) -> Array:
        """The log joint density of each row and label, shaped (inner measures, atoms, rows)."""
        size, flat = self.measure.truncation, self.measure.flat_atoms
        if law is None:
            log_likelihoods = self._log_likelihoods_of(flat, chunk)
        else:
            log_likelihoods = law.expected_log_likelihood(chunk)
        log_likelihoods = self.restrict(chunk, log_likelihoods.reshape(-1, size, chunk.size))
        return log_likelihoods + self.measure.group_log_weights[..., None]

    @property
    def _joint_width(self) -> int:
        return max(self.pass_width(expecting=True), self.measure.group_log_weights.size)

    def group_logits(self, law: Family | None = None) -> Annotated[Array, "owners measures"]:
        """The log joint density of each owner's rows and its label, the rows' labels summed out."""
        shared, log_weights = self.measure.num_pools == 1, self.measure.group_log_weights

        def add(totals: Array, chunk: Rows, fresh: PerRow) -> Array:
            if shared:
                sums = log_matmul(self.log_likelihood(chunk, law).T, log_weights.T)
            else:
                sums = logsumexp(self._joint(chunk, law), 1).T
            sums = jnp.where((fresh & self.active(chunk))[:, None], sums, 0.0)
            return totals.at[chunk.owner].add(sums, mode="drop", wrap_negative_indices=False)

        blank = jnp.zeros((self.num_groups, len(log_weights)))
        by_owner = fold_rows(add, blank, self.rows, self.width if shared else self._joint_width)
        logits = by_owner + self.outer.group_log_weights
        if self.known_groups is None:
            return logits
        known = self.known_groups[:, None]
        return jnp.where((known < 0) | (known == jnp.arange(logits.shape[1])), logits, -jnp.inf)

    def log_prob(self) -> PerOwner:
        """Each owner's log density. One owner's number out of range makes them all impossible."""
        valid = ((self.owner >= 0) & (self.owner < self.num_groups)).all()
        return jnp.where(valid, logsumexp(self.group_logits(), 1), -jnp.inf)

    def draw_groups(self, key: Key) -> PerOwner:
        """Draw each owner's label.

        The CDF is inverted in order of weight, so that the inner measure that a key picks does not
        depend on how they are numbered.
        """
        order = jnp.argsort(-self.outer.group_log_weights).astype(jnp.int32)
        logits = self.group_logits().T[order]
        logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
        return order[categorical(open_uniform(key, (self.num_groups,)), logits)]

    def group_counts(self, owner_labels: PerOwner) -> PerAtom:
        return jnp.bincount(owner_labels, self.is_real.astype(float), length=self.outer.truncation)
