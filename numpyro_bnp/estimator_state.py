"""What the estimator pickles: versioned plain data, from which its objects are built again.

A pickle of plain data names none of our modules, so those are free to move. It holds the numbers of
the priors themselves, and not the data that they came from, so no later default can alter them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_bnp.core.product import Block
from numpyro_bnp.core.table import Column, Table
from numpyro_bnp.engines.program import Program
from numpyro_bnp.families import Columns, DiagonalNormal, MultivariateNormal, Poisson
from numpyro_bnp.families.learned import LearnedLevels, LearnedRates, LearnedVariance
from numpyro_bnp.families.learned_covariance import LearnedCovariance
from numpyro_bnp.families.levels import IndependentCategoricals
from numpyro_bnp.families.multivariate_normal import ShearedNormal
from numpyro_bnp.posterior.clustering import Clustering

State = dict[str, Any]

#: Raise this, and add a step to :func:`_upgraded`, whenever what is stored changes its meaning.
VERSION = 1

# The parts of a table's base, under the names that pickles know them by.
_PARTS: dict[str, Any] = {
    "columns": Columns,
    "column": Column,
    "block": Block,
    "multivariate normal": MultivariateNormal,
    "sheared normal": ShearedNormal,
    "diagonal normal": DiagonalNormal,
    "poisson": Poisson,
    "categoricals": IndependentCategoricals,
    "learned covariance": LearnedCovariance,
    "learned variance": LearnedVariance,
    "learned rates": LearnedRates,
    "learned levels": LearnedLevels,
}
_NAMES = {kind: name for name, kind in _PARTS.items()}


def _plain(x: Any) -> Any:
    """A base or a schema, with a dict in place of each of its parts."""
    if type(x) in _NAMES:
        fields = x._asdict() if hasattr(x, "_asdict") else vars(x)
        return {"part": _NAMES[type(x)]} | {name: _plain(value) for name, value in fields.items()}
    if type(x) is tuple:
        return tuple(map(_plain, x))
    return np.asarray(x) if isinstance(x, jax.Array) else x


def _built(x: Any) -> Any:
    """The inverse of :func:`_plain`."""
    if isinstance(x, dict):
        kind, fields = _PARTS[x["part"]], {n: _built(y) for n, y in x.items() if n != "part"}
        return kind(**fields) if issubclass(kind, tuple) else object.__new__(kind).replace(**fields)
    return tuple(map(_built, x)) if type(x) is tuple else x


def to_plain(attributes: Mapping[str, Any]) -> State:
    """The state to pickle, given the estimator's attributes."""
    rest = dict(attributes)
    if "model_" not in rest:
        return {"version": VERSION, "attributes": rest}
    model, table, found = (rest.pop(name) for name in ("model_", "table_", "clustering_"))
    base, concentration, _, law = model.args
    prior = {
        "base": _plain(base),
        "concentration": concentration,
        "truncation": rest["samples_"]["G_weights"].shape[-1],
        # Any other law is the user's own argument, which is pickled as it was given.
        "num_components": float(law.probs) if type(law) is dist.GeometricProbs else law,
    }
    cells = {"values": table.values, "schema": _plain(table.schema), "index": table.row_names.index}
    clustering = {
        "labels": found.labels,
        "weights": found.weights,
        "atoms": found.atoms,
        "draws": found.draws,
        "shares": found._shares,
        "atom_weights": found._atom_weights,
        "samples": found._fit[1],
    }
    fitted = {"prior": prior, "table": cells, "clustering": clustering}
    return {"version": VERSION, "attributes": rest} | fitted


def _upgraded(state: State) -> State:
    """The state of any earlier version, as this one would have pickled it."""
    if "version" not in state:  # version 0.1.0 pickled its attributes as they stood
        state = to_plain(state | {"max_sweeps": None})
        if (prior := state.get("prior")) and prior["concentration"] is None:
            prior["concentration"] = (2.0, 4.0) if prior["num_components"] is None else 1.0
    if state["version"] > VERSION:
        raise ValueError(
            "This estimator was pickled by a later version of numpyro_bnp. Upgrade it to open that."
        )
    return state


def from_plain(state: State, model: Callable[..., object]) -> State:
    """The estimator's attributes, given a pickled state and the function of its model."""
    state = _upgraded(state)
    if "prior" not in state:
        return state["attributes"]
    prior, cells, found = state["prior"], state["table"], state["clustering"]
    law = prior["num_components"]
    law = dist.Geometric(law) if isinstance(law, float) else law
    model = partial(model, _built(prior["base"]), prior["concentration"], prior["truncation"], law)
    table = Table(cells["values"], _built(cells["schema"]), cells["index"])
    clustering = Clustering(
        labels=found["labels"],
        weights=found["weights"],
        atoms=found["atoms"],
        draws=found["draws"],
        _shares=found["shares"],
        _fit=(Program(model, (table,)), found["samples"], None),
        _atom_weights=found["atom_weights"],
    )
    return state["attributes"] | {"model_": model, "table_": table, "clustering_": clustering}
