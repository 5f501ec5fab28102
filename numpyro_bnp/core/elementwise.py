"""Shared code of the families whose atoms have one independent parameter for each feature."""

import numpy as np
from jax import Array

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import AtomsByRows, Input


class Elementwise(Family):
    """A family with two positive hyperparameters, each shaped as one observation."""

    parameters: tuple[str, str]
    signed_statistics = ()
    sums_features = True

    def __init__(self, first: Input, second: Input, event_dim: int | None) -> None:
        owner = type(self).__name__
        pairs = zip(self.parameters, (first, second), strict=True)
        values = {name: inputs.positive(f"{owner}: {name}", value) for name, value in pairs}
        shape = checks.broadcast(f"{owner}: parameters", **{k: v.shape for k, v in values.items()})
        self.event_dim = len(shape) if event_dim is None else event_dim
        for name, value in values.items():
            setattr(self, name, value + np.zeros(shape))

    @property
    def event_dims(self) -> dict[str, int]:
        return dict.fromkeys(self.parameters, self.event_dim)


def dot(parameter: Array, entries: Array, rows: Rows) -> AtomsByRows:
    """Sum ``parameter[k] * entries[n]`` over the features that are present."""
    return matmul(parameter.reshape(len(parameter), -1), (entries * rows.present).T)


def total(weights: AtomsByRows, entries: Array, rows: Rows) -> Array:
    """Sum ``weights[k, n] * entries[n]`` over the rows where each feature is present."""
    return matmul(weights, entries * rows.present).reshape(len(weights), *rows.value.shape[1:])
