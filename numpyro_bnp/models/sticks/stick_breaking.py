"""Processes whose weights break a stick at independent beta fractions."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.core.coordinates import LogitBeta, Sample
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops import sticks
from numpyro_bnp.types import AtomCounts, Input, Key, LogWeights, PerAtom


class BetaSticks(Process, ABC):
    """``v[k] ~ Beta(a[k], b[k])``. The latent site ``sticks`` holds ``logit(v)``."""

    @abstractmethod
    def concentrations(self, size: int) -> tuple[Array, Array]:
        """``a`` and ``b`` for the ``size - 1`` sticks of ``size`` atoms, along the last axis."""

    def _posterior(self, counts: AtomCounts) -> tuple[Array, Array]:
        return sticks.posterior(*self.concentrations(counts.shape[-1]), counts)

    def log_weights(self, sample: Sample, counts: AtomCounts) -> LogWeights:
        if counts.shape[-1] == 1:
            return jnp.zeros_like(counts)
        fractions = LogitBeta(*self._posterior(counts), 0.0)
        return sticks.log_weights(sample("sticks", fractions.to_event(1)))

    def log_prob_counts(self, counts: AtomCounts) -> Array:
        return sticks.log_prob_counts(*self.concentrations(counts.shape[-1]), counts)

    def expected_log_weights(self, counts: AtomCounts) -> LogWeights:
        return sticks.expected_log_weights(*self._posterior(counts))

    def expected_remainders(self, size: int) -> np.ndarray:
        a, b = (np.asarray(c, float) for c in self.concentrations(size + 1))
        return np.cumprod(b / (a + b), -1)

    def draw_order(self, key: Key, sizes: PerAtom) -> Array:
        return sticks.draw_order(key, *self.concentrations(len(sizes)), sizes)

    def log_prob_order(self, sizes: PerAtom) -> Array:
        return sticks.log_prob_order(*self.concentrations(len(sizes)), sizes)


class StickBreakingProcess(BetaSticks):
    r"""A process whose weights break a stick at independent beta fractions of your choice.

    .. math::

        v_k \sim \mathrm{Beta}(a_k, b_k), \quad
        w_k = v_k \prod_{j<k} (1 - v_j), \quad \theta_k \sim H

    This is the general stick-breaking prior of :cite:t:`ishwaran2001`. Each parameter is a scalar,
    or has the sticks along its last axis. There are ``truncation - 1`` sticks, so their number also
    sets the default truncation. An entry for the last atom is allowed and has no effect, as that
    atom takes what is left. Leading axes give a batch of weight vectors.

    :param concentration1: :math:`a_k > 0`, a scalar or shaped ``(..., sticks)``.
    :param concentration0: :math:`b_k > 0`, a scalar or shaped ``(..., sticks)``.
    :param base: the base measure :math:`H`, which is the prior of one atom. It is a family from
        ``numpyro_bnp.families``, a NumPyro distribution, a dict of distributions, or a function
        that draws one atom with ``numpyro.sample``.
    """

    event_dims = {"concentration1": 1, "concentration0": 1}

    def __init__(self, concentration1: Input, concentration0: Input, base: Any) -> None:
        a = inputs.positive("StickBreakingProcess: concentration1", concentration1)
        b = inputs.positive("StickBreakingProcess: concentration0", concentration0)
        what = "StickBreakingProcess: parameters"
        shape = checks.broadcast(what, concentration1=a.shape, concentration0=b.shape)
        zeros = np.zeros(shape or 1)  # scalars get an axis of one stick, which stands for them all
        self.concentration1, self.concentration0 = a + zeros, b + zeros
        super().__init__(base)

    @property
    def default_truncation(self) -> int:
        given = self.concentration1.shape[-1]
        return super().default_truncation if given == 1 else given + 1

    def concentrations(self, size: int) -> tuple[Array, Array]:
        given = self.concentration1.shape[-1]
        if given not in (1, size - 1, size):
            raise ValueError(
                f"StickBreakingProcess has parameters for {given} sticks along their last axis, "
                f"but truncation={size} needs {size - 1}. Pass truncation={given + 1}."
            )
        zeros = np.zeros(size - 1)
        a, b = self.concentration1, self.concentration0
        return a[..., : size - 1] + zeros, b[..., : size - 1] + zeros
