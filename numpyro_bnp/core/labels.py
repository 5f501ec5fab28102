"""The laws of the explicit labels that ``handlers.instantiate`` adds to a model."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import CategoricalLogits

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.types import Input


def read_labels(owner: str, labels: Input, truncation: int) -> Any:
    """Check that each label is below the truncation, or -1 for unknown. ``None`` passes through."""
    if labels is None:
        return None
    name, cure = f"A label of {owner}", "Number the atoms from 0, and give -1 where it is unknown."
    labels = inputs.as_array(name, labels)
    checks.whole(name, labels, below=truncation, least=-1, cure=cure)
    return labels


class Labels:
    """Marks the distribution of a likelihood's labels. A label of -1 is left summed out."""


class RowLabels(CategoricalLogits, Labels):
    """The independent labels of a mixture's rows."""

    def log_prob(self, value: Input) -> Array:
        value = read_labels("a Mixture", value, self.logits.shape[-1])
        log_prob = super().log_prob(jnp.maximum(value, 0).astype(int))
        return jnp.where(value < 0, 0.0, log_prob)
