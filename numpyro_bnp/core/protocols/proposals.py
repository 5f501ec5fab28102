"""The protocols of edits to a variational fit, such as births and merges of clusters.

An edit is planned in ordinary Python, between steps. A :class:`Proposer` suggests edits, and the
engine keeps those that lower the loss. A :class:`Schedule` makes its edits outright. Both reach the
fit through a :class:`Workbench`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_bnp.core.clusters import Clusters
from numpyro_bnp.core.protocols.augmented import Relaxed
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summaries
from numpyro_bnp.types import Arrays, Key, PyTree, Scalar

T = TypeVar("T")
Sizes = TypeVar("Sizes", np.ndarray, Array)


def is_cluster(sizes: Sizes) -> Sizes:
    """Whether atoms with these expected numbers of rows count as clusters.

    They do if that number rounds to one or more. A variational fit uses this rule in its edits and
    its truncations. So does its verdict, but for clusters of tokens, which go by their shares.
    """
    return sizes > 0.5


class ExpectedSeating(NamedTuple):
    """The expected counts, tables and log weights that the summaries imply.

    Each field is a dict by measure. Local measures have no entries.
    """

    counts: Arrays  #: a measure's own rows together with its children's tables
    tables: Arrays  #: for each child that is integrated out
    log_weights: Arrays
    #: The part of a measure's share of the ELBO that is computed at the present concentrations, and
    #: then treated as a constant in their gradient.
    offsets: Arrays
    relaxed: dict[str, Relaxed]  #: the law of the weights of each root with auxiliary variables


class Fitted(NamedTuple):
    """The present fit, as a traced function sees it."""

    clusters: Clusters  #: it has terms only in :meth:`Workbench.call_on_rows`
    summaries: Summaries
    seating: Callable[[], ExpectedSeating]
    #: The means of the unconstrained sites of atoms that have no closed form, by slot.
    atom_position: Arrays
    #: From another such position to the atom in each slot, and the log prior of them all.
    atoms_at: Callable[[Arrays], tuple[PyTree, Scalar]]


class Workbench(Protocol):
    """A proposer's access to one hierarchy of the present fit."""

    @property
    def mesh(self) -> Mesh | None:
        """The devices that share out the rows, or ``None`` if the rows are not sharded."""

    @property
    def summaries(self) -> Summaries: ...

    @property
    def surveys(self) -> Mapping[str, PyTree]:
        """By site, the ``survey`` of the term's last ``Expectation``."""

    def sizes(self) -> np.ndarray:
        """The expected rows on each atom, shaped (pools, atoms)."""

    def call(self, fn: Callable[..., T], *args: PyTree) -> T:
        """``fn(fitted, *args)`` for the present :class:`Fitted`, compiled once for each ``fn``."""

    def call_on_rows(self, fn: Callable[..., T], by_device: PyTree, *args: PyTree) -> T:
        """``fn(fitted, by_device, *args)`` on each device, with its own part of ``by_device``."""


#: By site, the mean and the log scale of its normal law, when unconstrained.
SiteLaws = Mapping[str, tuple[Array, Array]]


class Newborn(NamedTuple):
    """New atoms with no closed form. Their sites are unconstrained, and laid out by slot."""

    flags: np.ndarray  #: which slots get one
    loc: Arrays
    log_scale: Arrays  #: an upper limit. An atom keeps the spread of its source if that is less


class Proposal(NamedTuple):
    """A trial state, which is kept if after a few passes it gains more than ``cost`` nats.

    :param summaries: the trial :class:`Summary` of each measure, by name.
    :param sources: the old slot whose atom each slot continues, shaped ``(slots,)``, or ``None``.
    :param emptied: whether each atom goes back to the prior, shaped ``(slots,)``, or ``None``.
    :param cost: the gain in the objective that the trial must exceed. By default any gain will do.
    :param newborn: the starting values of new atoms that have no closed form, or ``None``.
    :param laws: by name, the unconstrained mean and log scale of any other site that the edit
        changes, among those that are fitted by gradients.
    """

    summaries: Summaries
    sources: np.ndarray | None = None
    emptied: np.ndarray | None = None
    cost: float = 0.0
    newborn: Newborn | None = None
    laws: SiteLaws = {}


class Proposer(ABC):
    """The base class of edits to a variational fit, such as births and merges of clusters.

    It is asked after 4, 8, 16, ... steps and at convergence, and the engine judges what it
    proposes. A subclass sets ``name`` and gives ``__call__(bench, rng, thorough)``, which yields
    each :class:`Proposal`, the most promising first. ``bench`` gives access to the present fit,
    ``rng`` is a source of random numbers, and ``thorough`` says whether to try harder.
    """

    #: ``name`` and ``site`` mean what they do for a ``Move``.
    name: str
    site: str | None = None

    def obstacle(self, structure: Structure, root: str) -> str:
        """Why it cannot run on this hierarchy; empty if it can."""
        return structure.nodes[root].renumbering_obstacle

    def first_laws(self, clusters: Clusters, labels: Arrays) -> SiteLaws:
        """The ``laws`` of a :class:`Proposal` that suit a fit's starting labels. It is traced."""
        return {}

    def lacks_atoms(self, bench: Workbench) -> bool:
        """Whether an open truncation should grow, even if the fit leaves atoms empty."""
        return False

    @abstractmethod
    def __call__(
        self, bench: Workbench, rng: np.random.Generator, thorough: bool
    ) -> Iterator[Proposal]:
        """Yield proposals, the most promising first. The engine stops asking once it keeps one.

        :param thorough: whether to try harder, as at convergence and in the later rounds.
        """


class Schedule(ABC):
    """Sets the step sizes of a fit, and edits the fit without asking the objective.

    It serves terms whose objective cannot judge a proposal. It keeps state between steps.
    """

    #: ``name`` and ``site`` mean what they do for a ``Move``.
    name: str
    site: str | None = None

    @abstractmethod
    def obstacle(self, structure: Structure, root: str) -> str:
        """Why it cannot edit this hierarchy; empty if it can. It sets step sizes either way."""

    @abstractmethod
    def begin(self, first_step: int, minibatch: bool) -> None:
        """Prepare for a run from ``first_step``, which may continue an earlier run."""

    @abstractmethod
    def note_more_atoms(self, step: int) -> None:
        """Learn that the truncation was raised after this step, so that there are empty atoms."""

    @abstractmethod
    def is_forming(self, step: int) -> bool:
        """Whether the clusters are still taking shape, so that the fit must not stop."""

    @abstractmethod
    def step_size(self, step: int) -> float:
        """The weight of this step's minibatch in the running average of the summaries."""

    @abstractmethod
    def edit(self, bench: Workbench, key: Key, step: int, converged: bool) -> Summaries | None:
        """The summaries after this step, if it changes them. They are kept outright."""
