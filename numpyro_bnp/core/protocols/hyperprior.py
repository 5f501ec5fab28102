"""The protocol of a base whose own parameters are learned."""

from abc import ABC, abstractmethod
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.coordinates import Sample
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.types import Arrays, PyTree, Scalar


class Hyperprior(Parametric, ABC):
    """A prior over the parameters of a conjugate family. Given them, the atoms stay conjugate.

    They become latent sites of the measure. All the pools of a measure in a plate share them.
    """

    #: The suffixes of its latent sites that are only coordinates, and mean nothing to a user. A
    #: fit's summary leaves them out.
    coordinate_sites: tuple[str, ...] = ()
    #: The base that the same call of ``from_data`` made in version 0.1.0, if it differs.
    earlier_default: Any = None

    def _children(self) -> tuple[str, ...]:
        return *super()._children(), "earlier_default"

    @abstractmethod
    def family(self, sample: Sample) -> Family:
        """Make the latent sites of the parameters, and return the family that has them."""

    @abstractmethod
    def redraw(
        self, keys: Keys, values: Arrays, statistics: PyTree, occupied: Annotated[Array, "slots"]
    ) -> Arrays:
        """Update the sites' ``values``, which are keyed by suffix.

        The update must preserve their posterior given the statistics of each slot, with the atoms
        integrated out.
        """

    def ascend(self, values: Arrays, statistics: PyTree) -> Arrays:
        """Better ``values``, found in a few large steps.

        They should raise the sum of the log marginal likelihood, :meth:`log_volume` and the
        unconstrained sites' log prior. On an accelerator, each step of a variational fit takes
        them. If any site is left out, as by default, it takes steps along the gradient instead.
        """
        return {}

    def log_volume(self, values: Arrays, statistics: PyTree) -> Scalar:
        """The log of the share of the prior's volume that the posterior keeps, roughly.

        A variational fit adds it to the density that it maximises. Without it, point estimates of
        many parameters would overfit few rows. It may ignore whatever parameters are few.
        """
        return jnp.zeros(())

    def at(self, values: Arrays) -> Family:
        """The family at these values of the sites."""
        return self.family(lambda suffix, _: values[suffix])
