"""The protocol of a conjugate family."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_bnp.core import kernels
from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.predictor import Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.table import Schema, Table
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.gaps import Gaps
from numpyro_bnp.ops.pytree import Parametric, is_outdated
from numpyro_bnp.types import AtomsByRows, Input, PerAtom, PerRow, PyTree

Atoms = dict[str, Array]


class Family(Parametric, ABC):
    """The base class of conjugate pairs: a prior over atoms, and the kernel of an observation.

    A subclass lists its hyperparameters in ``event_dims``, a dict from each one's name to its
    number of event axes. :meth:`atoms` must broadcast over any leading axes. In the other methods,
    hyperparameters, atoms and statistics have one leading axis of K atoms, and a posterior is an
    instance of the same class.

    Atoms are dicts of arrays, ``rows`` are :class:`~numpyro_bnp.protocols.Rows`, ``weights`` are
    shaped ``(K, rows)``, and ``labels`` are shaped ``(rows,)``. ``sample(suffix, distribution)``
    makes the latent site ``<measure>_<suffix>`` and returns its value.
    """

    #: Whether the kernel is called as ``kernel(atom, covariates)``.
    takes_covariates = False
    #: Whether missing features break conjugacy, so that Gibbs must :meth:`impute` them.
    imputes = False
    #: Whether the kernel is a normal with independent features, and :meth:`expected_statistics`
    #: and :meth:`expected_log_likelihood` read ``rows.bounds``, so that censoring keeps conjugacy.
    censors = False
    #: Whether its passes sum the features within matrix products, and so never hold a number for
    #: each atom, row and feature. It only sets the size of a chunk on an accelerator.
    sums_features = False
    #: For a prior that was learned from data, the most copies of one value that it allows for.
    most_ties: float = np.inf
    #: Whether NaN marks a missing entry, with no need for ``missing=``.
    nan_is_missing = False
    #: The names of the statistics that may be negative, if that is known. The guide of a
    #: variational fit keeps all the others from going below zero.
    signed_statistics: tuple[str, ...] | None = None
    #: If the priors were made from a table, how its columns were encoded.
    schema: Schema | None = None
    host_only: ClassVar[tuple[str, ...]] = "most_ties", "schema"

    def __init_subclass__(cls) -> None:
        """If a subclass changes what a shortcut was derived from, give it the general form."""
        super().__init_subclass__()
        shortcuts = {
            "log_likelihood": ["kernel"],
            "statistics_by_label": ["statistics"],
            "censors": ["kernel", "statistics", "expected_log_likelihood"],
            "predictor": ["statistics", "posterior", "log_marginal"],
        }
        for name, sources in shortcuts.items():
            if is_outdated(cls, [name], sources):
                setattr(cls, name, getattr(Family, name))

    @property
    def is_conjugate(self) -> bool:
        """False for a subclass that changes the prior or the kernel, but not the closed forms."""
        closed_forms = "statistics", "posterior", "log_marginal", "expected_log_likelihood"
        return not is_outdated(type(self), closed_forms, ["atoms", "kernel"])

    @abstractmethod
    def atoms(self, sample: Sample, law: Self) -> Atoms:
        """Draw atoms from ``law``, which is this prior or one of its posteriors.

        The latent sites are real-valued. Their meaning may depend on ``self``, but not on ``law``.
        """

    @abstractmethod
    def kernel(self, atom: Atoms, *covariates: PyTree) -> Distribution:
        """The distribution of one observation given one atom."""

    @abstractmethod
    def statistics(self, rows: Rows, weights: AtomsByRows) -> PyTree:
        """Each atom's sufficient statistics, in which row ``n`` counts ``weights[k, n]`` times.

        They must not depend on the hyperparameters, and must be all zeros when there are no rows.
        """

    @abstractmethod
    def posterior(self, statistics: PyTree) -> Self:
        """The law of the atoms given their observations."""

    @abstractmethod
    def log_marginal(self, statistics: PyTree) -> PerAtom:
        """The log density of each atom's rows, with the atom integrated out, shaped ``(K,)``."""

    @abstractmethod
    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        """``E log kernel(atom).log_prob(row)`` under this law, shaped (K, rows)."""

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        """``kernel(atom).log_prob(row)``, shaped (K, rows). Override it only for speed."""
        return kernels.log_likelihood(self.kernel, atoms, rows)

    def statistics_by_label(self, rows: Rows, labels: PerRow) -> PyTree:
        """Compute :meth:`statistics` when each row counts once, for the atom of its label.

        A row with a negative label counts for no atom. Override it only for speed.
        """
        indicators = labels == jnp.arange(self.batch_shape[0])[:, None]
        return self.statistics(rows, indicators.astype(float))

    def scratch(self, size: int, rows: Rows, expecting: bool) -> int:
        """How many numbers a pass under ``size`` atoms holds for each row, on an accelerator.

        It sets the size of a chunk. ``expecting`` says whether the pass is a variational one.
        """
        if self.sums_features and rows.bounds is None:
            return 2 * size + 4 * rows.depth
        return 3 * size * rows.depth

    def predictor(self) -> Predictor:
        """The distribution of one more row, for a single atom of this law.

        It is optional. A family that has it gets the collapsed sweeps, which visit one row at a
        time.
        """
        raise NotImplementedError

    @classmethod
    def has_predictor(cls) -> bool:
        return cls.predictor is not Family.predictor

    def merge(self, a: PyTree, b: PyTree) -> PyTree:
        """The statistics of two sets of observations together."""
        return jax.tree.map(jnp.add, a, b)

    def merge_devices(self, statistics: PyTree) -> PyTree:
        """The statistics of every device's rows, from those of each."""
        if type(self).merge is Family.merge:
            return devices.total(statistics)
        return devices.merged(self.merge, statistics)

    def rescale(self, statistics: PyTree, factor: ArrayLike) -> PyTree:
        """The statistics with every observation counted ``factor`` (a scalar) times."""
        return jax.tree.map(lambda x: x * factor, statistics)

    def expected_statistics(self, law: Self, rows: Rows, weights: AtomsByRows) -> PyTree:
        """:meth:`statistics`, averaged under ``law`` over missing features that break conjugacy."""
        return self.statistics(rows, weights)

    def impute(self, noise: Array, atoms: Atoms, rows: Rows) -> Array:
        """The observations with their missing features drawn, given one atom for each row.

        ``noise`` is standard normal, and shaped as the observations.
        """
        raise NotImplementedError

    def survey(self, missing: np.ndarray) -> PyTree:
        """What to keep in ``rows.gaps``, given the flags of rows that are partly missing."""
        return Gaps.of(missing)

    def filled(self, rows: Rows) -> Rows:
        """The rows as the other methods should take them, once they hold the imputed values."""
        return rows.whole

    def as_table(self, name: str, value: Input) -> Table | None:
        """The observations as a table, if the family reads them by the names of their columns."""
        return None

    def least_spread(self, num_rows: int) -> np.ndarray | None:
        """By feature, the posterior standard deviation of a cluster of ``num_rows`` equal rows.

        No cluster can be tighter, so it shows whether the floating-point type is precise enough for
        the data. ``None`` means unknown.
        """
        return None

    def check(self, name: str, present: np.ndarray) -> None:
        """Refuse a pattern of missing features that the family cannot marginalise."""
        return None

    def check_values(self, name: str, value: np.ndarray, present: np.ndarray) -> None:
        """Refuse observations that are impossible, if the kernel's support does not show it."""
        return None

    def admits(self, value: Array) -> ArrayLike:
        """Which rows :meth:`check_values` would pass, for traced ones that it cannot see."""
        return True
