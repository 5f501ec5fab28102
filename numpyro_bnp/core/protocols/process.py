"""The protocol of a process."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike

from numpyro_bnp.core.bases import as_base
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.ops.keys import sampler_key
from numpyro_bnp.ops.pytree import Parametric, is_outdated
from numpyro_bnp.types import (
    AnyStructure,
    AtomCounts,
    Key,
    LogWeights,
    Moves,
    Options,
    PerAtom,
    Proposers,
    PyTree,
    Scalar,
    Shape,
)

#: With a concentration up to 5, the last of this many atoms has a mean weight below 0.0002. That
#: bears on exactness, so the engines raise it if that atom is occupied.
DEFAULT_TRUNCATION = 50


class Weights(NamedTuple):
    """One draw of a root measure's weights."""

    log_weights: LogWeights
    records: dict[str, Array] = {}  #: further sites to record, by suffix
    #: True for each atom that takes the mass beyond the truncation. ``None`` means only the last.
    last: ArrayLike | None = None


class Process(Parametric):
    """The base class of priors over the weights of a random measure.

    A subclass lists its parameters in ``event_dims``, a dict from each one's name to its number of
    event axes, and gives :meth:`log_weights`. For the engines to integrate the weights out it also
    gives :meth:`log_prob_counts`, or else clears ``collapsible``.

    In the methods, ``counts`` are shaped ``(*batch, truncation)`` and hold how often each atom was
    drawn. They are floats, and are fractional in a variational fit. Log weights have the same
    shape. ``sample(suffix, distribution)`` makes the latent site ``<measure>_<suffix>`` and returns
    its value. ``sizes`` are the clusters' sizes, shaped ``(truncation,)``.

    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``. It may also be a process, or a measure if the
        subclass gives :meth:`child`.
    """

    #: Whether :meth:`draw_order` is the exact conditional while the last atom stays empty.
    exact_order = False
    #: Whether it has a group for each atom of its base measure, as a transition matrix does.
    square = False
    #: Whether the weights can be integrated out given the counts.
    collapsible = True
    #: Whether a plate may hold independent copies.
    plated = True
    #: Whether each atom lives in a region, as those of a spatial process do.
    regional = False
    #: The suffixes of its recorded sites that do not depend on how the atoms are numbered.
    #: ``fit`` watches these, and ``to_arviz`` keeps them.
    label_free: tuple[str, ...] = ()
    #: Whether its weights are Dirichlet given the counts, whenever its base is a measure.
    dirichlet_child = True

    def __init_subclass__(cls) -> None:
        """If a subclass changes the law of the weights, drop the closed forms that it inherits."""
        super().__init_subclass__()
        weights = "log_weights", "realize"
        law = *weights, "log_prob_counts", "concentrations"
        if is_outdated(cls, ["log_prob_counts", "log_prob_augmented", "collapsible"], weights):
            cls.collapsible = False
        if is_outdated(cls, ["exact_order"], [*law, "draw_order"]):
            cls.exact_order = False
        for method, sources in ("expected_log_weights", ["log_prob_counts"]), ("child", law):
            if is_outdated(cls, [method], sources):
                setattr(cls, method, getattr(Process, method))

    def __init__(self, base: object) -> None:
        if type(self).log_weights is Process.log_weights and type(self).realize is Process.realize:
            raise TypeError(f"{type(self).__name__} must define the method log_weights.")
        self.base: Any = base if isinstance(base, Process) else as_base(type(self).__name__, base)
        if isinstance(base, Measure):
            self.child()

    def _children(self) -> tuple[str, ...]:
        return *self.event_dims, "base"

    def realize(self, name: str, sample: Sample, shape: Shape, evidence: PyTree) -> Weights:
        """Make the weights of the measure ``name``.

        :param evidence: the counts that an engine conditions on, or ``None`` for the prior.
        """
        return Weights(self.log_weights(sample, np.zeros(shape) if evidence is None else evidence))

    def finish(self, measure: Measure, records: dict[str, Array]) -> Measure:
        """The measure to return to the model, which a subclass may extend with its ``records``."""
        return measure

    def log_weights(self, sample: Sample, counts: Any) -> LogWeights:
        """Make the latent sites of the weights given ``counts``, and return the log weights.

        The counts are all zero for the prior. The result has their shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define log_weights(sample, counts).")

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        """The log probability of ``counts`` given their total, with the weights integrated out."""
        raise NotImplementedError(
            f"{type(self).__name__} must define log_prob_counts, or set collapsible = False."
        )

    def expected_log_weights(self, counts: AtomCounts) -> LogWeights:
        """The mean of the log weights given ``counts``.

        It is the gradient, in the counts, of the log probability of one sequence of labels.
        """
        slopes = jax.grad(lambda n: self.log_prob_counts(n).sum())(counts)
        return slopes + digamma(counts + 1) - digamma(counts.sum(-1, keepdims=True) + 1)

    @classmethod
    def moves(cls, root: str, structure: AnyStructure, options: Options) -> Moves:
        """Gibbs moves of a hierarchy with this root. Each replaces a term's of the same name."""
        return ()

    @classmethod
    def proposers(cls, root: str, structure: AnyStructure) -> Proposers:
        """The proposers of edits to a variational fit of a hierarchy with this root."""
        return ()

    def child(self) -> Child:
        """The law of the weights when the base is a measure."""
        raise ValueError(
            f"{type(self).__name__} cannot have the measure {self.base.name!r} as its base. Only "
            "the root of a hierarchy may be one: use DirichletProcess or PitmanYorProcess below it."
        )

    @property
    def default_truncation(self) -> int:
        """The number of atoms of a measure for which the model gives no truncation."""
        return DEFAULT_TRUNCATION

    def usable_atoms(self, truncation: int) -> int:
        """How many of the first atoms can have weight. A fit starts with no more clusters."""
        return truncation

    def expected_remainders(self, size: int) -> np.ndarray:
        """The mean mass beyond the first 1, ..., ``size`` atoms, from concrete parameters."""
        raise ValueError(f"{type(self).__name__} cannot be truncated by tolerance=. Give level=.")

    def draw_order(self, key: Key, sizes: PerAtom) -> Array:
        """Propose a permutation of clusters of these sizes, whatever their present order.

        The process is unbatched here. The default is uniform, and suits exchangeable weights.
        """
        return random.permutation(sampler_key(key), len(sizes))

    def log_prob_order(self, sizes: PerAtom) -> Scalar:
        """The log probability that :meth:`draw_order` puts the occupied clusters where they are."""
        return gammaln(jnp.sum(sizes == 0) + 1.0) - gammaln(len(sizes) + 1.0)
