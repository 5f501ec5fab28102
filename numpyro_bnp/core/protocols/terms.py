"""The protocols of a term: a likelihood that is bound to its data."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.summaries import Summaries, Summary
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import (
    AnyClusters,
    AnyStructure,
    Arrays,
    Key,
    Moves,
    Options,
    Order,
    PoolsByAtoms,
    Proposers,
    PyTree,
    Scalar,
    Shape,
)

#: All that a term draws in a sweep, as a pytree: labels, and perhaps imputed values or durations.
L = TypeVar("L")


class Known(NamedTuple):
    """What the user has said about the start of a chain, for one hierarchy."""

    num_clusters: int | None  #: ``init_clusters``
    weights: Collection[str]  #: the levels whose weights were given
    atoms: bool  #: whether the atoms were given


class Start(NamedTuple):
    """How to start a hierarchy: from labels, from summaries, or from both.

    The first steps keep the labels fixed. The first weights and atoms are drawn from the summaries.

    :param labels: the first labels, by site name and suffix, as in ``y`` and ``y_groups``.
    :param summaries: the first :class:`Summary` of each measure, by name.
    """

    labels: Arrays
    summaries: Summaries


class Report(NamedTuple):
    """One draw of a term's labels, for an answer after the fit."""

    labels: Arrays  #: by suffix, as users see them
    sizes: Arrays  #: by measure, how many of the labels pick each atom, shaped (pools, atoms)


class Items(NamedTuple):
    """One draw of the clustering of some items, such as rows or groups of rows.

    Atoms are numbered by slot, so that those of different pools stay distinct.
    """

    root: str  #: the measure whose atoms are the clusters
    slots: Annotated[Array, "*items"]  #: each item's atom, or -1 for padding
    weights: Annotated[Array, "slots"]
    atoms: PyTree  #: with a leading axis of slots
    #: From each cluster's share of each slot, shaped (slots, clusters), to each item's probability
    #: of each cluster, under the law from which its label was drawn.
    memberships: Callable[[Array], Array]


class Term(ABC, Generic[L]):
    """What ``AutoGibbs`` asks of a likelihood. A term lives for one trace of the model."""

    measure: Measure  #: the measure that it draws from
    #: A pytree of the data.
    rows: PyTree

    #: The labels that :meth:`report` gives, by suffix, each with its name in the printed plan. A
    #: term with none keeps no labels between sweeps.
    reported: ClassVar[Mapping[str, str]] = {"": "labels"}
    #: How the printed plan describes :meth:`draw`.
    description: ClassVar[str] = "parallel draw"
    #: Whether each device can work on its own rows, and only sum what it finds.
    shardable: ClassVar[bool] = False
    #: Whether users compare atoms by number between draws, so that only the warm-up may reorder.
    keeps_numbers: ClassVar[bool] = False
    #: For ``to_arviz``, a word for the first axis of one observation, such as ``"step"``.
    event_axis: ClassVar[str] = ""
    #: Likewise for the axis of :meth:`log_prob_pointwise`, if the data have no such axis.
    pointwise_axis: ClassVar[str] = ""

    @property
    def conjugate(self) -> bool:
        """Whether, given the labels, the rows follow the kernel of the measure's own family."""
        return False

    @property
    def names_atoms(self) -> bool:
        """Whether it refers to atoms by number, as known labels do, which forbids renumbering."""
        return False

    @property
    def owns_groups(self) -> bool:
        """Whether each unit has a group of the measure to itself, which need not be stored."""
        return False

    @property
    def num_labels(self) -> int:
        """How many rows get a label, or 0 if that is not known. It guides the choice of moves."""
        return math.prod(self.label_shapes.get("", (0,)))

    def as_planned(self, num_labels: int) -> Self:
        """The term for a sweep whose plan found ``num_labels``, which traced data may now hide."""
        return self

    @property
    @abstractmethod
    def label_shapes(self) -> dict[str, Shape]:
        """The shape of each array that :meth:`report` gives."""

    @property
    def cluster_sites(self) -> tuple[str, ...]:
        """Its own latent sites that have a row for each atom, and are renumbered with them."""
        return ()

    @property
    def limits(self) -> dict[str, int]:
        """By the argument's name, any sizes besides the truncation at which it is cut off."""
        return {}

    def overruns(self, reported: Arrays) -> Arrays:
        """For each of the :attr:`limits`, whether these labels, by suffix, reach beyond it."""
        return {}

    def with_copies(self, name: str) -> Self:
        """The term that a sampler runs, in which a row with a weight is repeated that often.

        :param name: how errors name the site.
        """
        return self

    def padded(self) -> Self | None:
        """The term with more rows, which count for nothing, so that other data can share its shape.

        The :attr:`rows` are NumPy's arrays here, and no other array may be read. The result needs a
        ``log_prob()``, whose parts sum to the site's log density. ``None`` means no padding.
        """
        return None

    @abstractmethod
    def draw(self, keys: Keys, held: Arrays, collapsed: bool) -> L:
        """Draw the labels given the weights and atoms. ``keys()`` gives a fresh key.

        :param held: by suffix, labels that must stay, with -1 where they are free. It may be empty.
        :param collapsed: whether the atoms will be integrated out, for which :meth:`statistics`
            may need imputed values.
        """

    def redraw_imputed(self, keys: Keys, labels: L, collapsed: bool) -> L:
        """Keep the labels, and draw afresh whatever else :meth:`draw` gives."""
        return labels

    @abstractmethod
    def counts(self, labels: L, hierarchy: Hierarchy) -> Arrays:
        """By measure, how often this device's rows drew each atom, shaped as its weights."""

    def statistics(self, labels: L) -> PyTree:
        """The family's statistics for each slot. Only a :attr:`conjugate` term needs them."""
        raise NotImplementedError(f"{type(self).__name__} is conjugate, so it needs statistics.")

    @abstractmethod
    def log_prob_given(self, labels: L, collapsed: bool) -> Array:
        """Parts that sum to the log density of the data given the labels and atoms.

        Include the log prior of anything that :meth:`draw` picks other than by a measure's weights,
        such as a flag or a duration. Latent sites learn of it only from here.

        If ``collapsed``, only what the family's marginal likelihood of the statistics omits.
        """

    @abstractmethod
    def renumber(self, labels: L, order: Order) -> L:
        """The labels once the atoms of the term's own measure have been put in this order."""

    @abstractmethod
    def report(self, labels: L) -> Arrays:
        """The labels that users see, by suffix."""

    def other_inputs(self) -> PyTree:
        """Arrays that depend on whatever the term reads, other than its rows, weights and atoms.

        The engines trace them back to find which latent sites the term depends on. This default
        runs the whole term with its weights and atoms set to zero, so it misses no other input.
        """
        blind = copy.copy(self)
        measures = {n: x.blank() for n, x in vars(self).items() if isinstance(x, Measure)}
        vars(blind).update(measures)
        labels = blind.draw(Keys(jax.random.key(0)), {}, self.conjugate)
        statistics = blind.statistics(labels) if self.conjugate else None
        return blind.log_prob_given(labels, False), blind.log_prob_given(labels, True), statistics

    @classmethod
    def start_chain(cls, keys: Keys, clusters: AnyClusters, known: Known) -> Start:
        """Start all the terms of a hierarchy that share this method: ``clusters.terms``."""
        drawn = {site: term.draw(keys, {}, False) for site, term in clusters.terms.items()}
        return Start(clusters.report(drawn), {})

    def from_report(self, reported: Arrays) -> L:
        """The inverse of :meth:`report`. Only the start of an ``Augmented`` process needs it."""
        return self.draw(Keys(jax.random.key(0)), reported, False)

    @classmethod
    def moves(cls, site: str, structure: AnyStructure, options: Options) -> Moves:
        """The moves that a term of this class brings to its hierarchy."""
        return ()

    # What the answers after a fit ask. The defaults need only the methods above.

    def draw_report(self, key: Key, hierarchy: Hierarchy) -> Report:
        """Draw the labels given the weights and atoms, and count them."""
        labels = self.draw(Keys(key), {}, False)
        own = {n: x for n, x in self.counts(labels, hierarchy).items() if n in hierarchy.levels}
        return Report(self.report(labels), {self.measure.name: hierarchy.sizes(own)})

    @property
    def clustered_suffixes(self) -> Collection[str]:
        """The suffixes of the reported labels that :meth:`cluster_items` can describe."""
        return [""] if "" in self.reported and self.measure.num_pools == 1 else []

    def cluster_items(self, labels: Arrays, suffix: str, hierarchy: Hierarchy) -> Items:
        """What ``clusters`` needs of the ``labels`` of one :meth:`draw_report`."""
        root, drawn = hierarchy.levels[hierarchy.root].measure, labels[suffix]

        def memberships(shares: Array) -> Array:
            """A drawn label stands in for its law, which it averages to."""
            return matmul(jax.nn.one_hot(drawn, root.truncation), shares)

        return Items(root.name, drawn, root.pool_weights.ravel(), root.flat_atoms, memberships)

    def log_prob_pointwise(self) -> Array | None:
        """The log density in parts that cross-validation can leave out.

        It is ``None`` if the site's own ``log_prob`` already gives the smallest such parts.
        """
        return None


class CountTerm(Term[L]):
    """A term of counts, whose single tokens get no labels that users see."""

    reported: ClassVar[Mapping[str, str]] = {}
    #: What users call its clusters, as in the name ``G_num_clusters``.
    cluster_word: ClassVar[str] = "clusters"

    @abstractmethod
    def expected_sizes(self, hierarchy: Hierarchy, has_weights: bool) -> PoolsByAtoms:
        """The expected number of tokens on each atom, given the weights and atoms.

        :param has_weights: false if the draws leave out the weights of the term's own measure,
            which must then be fitted.
        """


class Means(NamedTuple):
    """The variational law of one hierarchy, as a term is given it.

    :param hierarchy: the root measure and its descendants.
    :param log_weights: by measure, the mean log weights, shaped as its weights. Local measures have
        none.
    :param law: the law of the atom in each slot, or ``None`` if it has no closed form.
    :param statistics: the statistics of which ``law`` is the posterior.
    :param surveying: whether this step should fill in ``Expectation.survey``. It is ``None`` if no
        step does.
    :param forming: whether some schedule says that the clusters are still taking shape.
    :param counts: by measure, the expected counts from which ``log_weights`` follow.
    """

    hierarchy: Hierarchy
    log_weights: Arrays
    law: Family | None
    statistics: PyTree
    surveying: Scalar | None
    forming: ArrayLike
    counts: Arrays = {}


class Expectation(NamedTuple):
    """What one pass over this device's rows gives.

    :param objective: the rows' part of the evidence lower bound (ELBO), a scalar.
    :param own: the :class:`Summary` for the term's measure, without the statistics of the atoms.
    :param statistics: the family's statistics, with a leading axis of slots.
    :param other_counts: by name, the counts of any other measure that the term draws from.
    :param survey: what the term's proposers need to know of the rows, or ``None``.
    """

    objective: Scalar
    own: Summary
    statistics: PyTree
    other_counts: Arrays
    survey: PyTree = None


class Expecting(Term[L]):
    """A term that ``NaturalSVI`` can fit.

    Its rows fall into units, such as documents. A minibatch takes whole units.
    """

    #: Whether a minibatch of units, scaled up, stands for them all.
    batchable: ClassVar[bool] = True
    #: Whether its part of the objective bounds the evidence. If not, the reported loss of its
    #: hierarchy is the log likelihood alone, and a step may raise it.
    bounds_evidence: ClassVar[bool] = True

    @property
    @abstractmethod
    def num_units(self) -> int: ...

    @property
    def rows_per_unit(self) -> int:
        return 1

    @property
    def row_cost(self) -> int:
        """How many ordinary rows cost as much as one of these. Starts take fewer costly rows."""
        return 1

    @abstractmethod
    def take_units(self, units: Array) -> Self:
        """The term of a minibatch, given the numbers of its units."""

    def holding(self, held: Arrays) -> Self:
        """The term with these labels imposed, by suffix. A label of -1 stays free."""
        return self

    @abstractmethod
    def expect(self, means: Means) -> Expectation:
        """Fit the best law of the labels, and average over it."""

    @classmethod
    @abstractmethod
    def start_fit(cls, keys: Keys, clusters: AnyClusters, scales: Mapping[str, ArrayLike]) -> Start:
        """As :meth:`start_chain`, for a variational fit.

        :param scales: by site, how many rows of the whole data each of these rows stands for.
        """

    def log_prob_seeded(self, held: Arrays) -> Scalar:
        """The log density of some rows under their starting labels.

        The first atoms with no closed form are fitted to it by gradient steps.
        """
        return jnp.zeros(())

    @classmethod
    def proposers(cls, site: str, structure: AnyStructure) -> Proposers:
        """The edits of a fit that a term of this class brings to its hierarchy."""
        return ()
