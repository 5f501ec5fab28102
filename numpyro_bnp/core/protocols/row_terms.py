"""The protocol of a term whose rows each follow a kernel, given the atom that their label picks."""

from abc import abstractmethod
from typing import Annotated

from jax import Array

from numpyro_bnp.core.kernels import Kernel
from numpyro_bnp.core.protocols.terms import L, Term
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.types import Key, PerRow, Shape


class RowTerm(Term[L]):
    """A term whose rows can be predicted, imputed and described, as those of a mixture can."""

    rows: Rows
    shape: Shape  #: the shape that the rows were flattened from

    @property
    @abstractmethod
    def any_kernel(self) -> Kernel:
        """The law of a row given its atom."""

    @property
    @abstractmethod
    def labelled(self) -> PerRow:
        """The rows whose labels count."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """Roughly how many numbers a step holds for each pair of a row and an atom."""

    @abstractmethod
    def log_prob(self) -> Array:
        """Parts that sum to the log density of the data, with the labels summed out."""

    def given_other_labels(self, key: Key) -> "RowTerm":
        """Draw any labels that are not those of the rows, and give the term of the rows alone.

        Call the methods below only on the result.
        """
        return self

    @abstractmethod
    def draw_by_weight(self, key: Key) -> PerRow:
        """Draw the rows' labels. One key gives one partition, however the atoms are numbered."""

    @abstractmethod
    def predictive_log_weights(self, observed: bool) -> Annotated[Array, "rows atoms"]:
        """The law of each row's label, given any ``observed`` rows that come before it in time."""

    @abstractmethod
    def uncensored(self, key: Key, labels: PerRow) -> Array:
        """Draw each observation given its label and its bounds."""
