"""The protocol of a process whose weights integrate out only given auxiliary variables."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from jax import Array

from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.types import AtomCounts, Key, LogWeights, Options, Order, Scalar


class Relaxed(Protocol):
    """The variational law of an :class:`Augmented` process's weights, given expected counts."""

    @property
    def log_weights(self) -> LogWeights:
        """The mean of each log weight under this law."""

    @property
    def constant(self) -> Scalar:
        """The part of the labels' log probability that the process's parameters do not change."""


A = TypeVar("A")  # the auxiliary variables, as a pytree
R = TypeVar("R", bound=Relaxed)


class Augmented(Process, ABC, Generic[A, R]):
    """A process whose weights can be integrated out once auxiliary variables are given.

    The engines draw the weights through :meth:`realize`. Its ``evidence`` is then a pair: the
    counts, and either the auxiliary variables (Gibbs) or the result of :meth:`relax` (variational).

    Drawing the weights may renumber the atoms, so the engines use this form only if nothing else
    refers to atoms by number. In a hierarchy, ``counts`` include the children's tables, whereas
    ``rows`` count the observations on each atom.

    :param base: the prior of one atom, as for any :class:`~numpyro_bnp.processes.Process`.
    """

    collapsible, plated = True, False
    #: How the printed plan names the auxiliary variables.
    auxiliary_name = "auxiliary variables"

    @abstractmethod
    def start_auxiliary(self, counts: AtomCounts, rows: AtomCounts, options: Options) -> A:
        """The auxiliary variables that a chain starts from."""

    @abstractmethod
    def draw_auxiliary(self, key: Key, sites: list[Array], counts: AtomCounts) -> A:
        """Draw the auxiliary variables, given the values of the weights' latent ``sites``."""

    @abstractmethod
    def renumber_auxiliary(self, auxiliary: A, order: Order) -> A: ...

    def possible_counts(self, counts: AtomCounts, auxiliary: A) -> AtomCounts:
        """``counts`` without those that the auxiliary variables rule out, as a start may have."""
        return counts

    @abstractmethod
    def log_prob_augmented(self, counts: AtomCounts, auxiliary: A, options: Options) -> Array:
        """Replaces ``log_prob_counts`` in updates of the parameters. Its entries are summed."""

    @abstractmethod
    def relax(self, counts: AtomCounts, rows: AtomCounts) -> R:
        """The variational law of the weights and the auxiliary variables."""

    @abstractmethod
    def log_prob_relaxed(self, relaxed: R) -> Scalar:
        """The part of the labels' log probability that changes with the parameters."""

    def expected_log_weights(self, counts: AtomCounts) -> LogWeights:
        return self.relax(counts, counts).log_weights
