"""What the results of ``fit`` and of ``NaturalSVI`` both offer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import random

from numpyro_bnp.core import checks
from numpyro_bnp.core.types import Arrays, Key
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.snapshot import Snapshot, matched
from numpyro_bnp.fitting.diagnosis import Series
from numpyro_bnp.posterior.clustering import Clustering, clusters
from numpyro_bnp.posterior.inference_data import to_arviz
from numpyro_bnp.posterior.prediction import predict

if TYPE_CHECKING:
    import pandas as pd

# A summary lists the entries of a site only if it has at most this many.
_MOST_ENTRIES = 50


def by_entry(draws: Mapping[str, np.ndarray]) -> dict[str, Series]:
    """The draws of each entry of the smaller sites. They lead with axes of chains and draws."""
    return {
        f"{name}{list(i) or ''}": x[:, :, *i]
        for name, x in draws.items()
        if x[0, 0].size <= _MOST_ENTRIES
        for i in np.ndindex(x.shape[2:])
    }


def describe(series: Mapping[str, Series], prob: float) -> "pd.DataFrame":
    """The mean, the standard deviation and a central interval of each quantity."""
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    checks.require("summary: prob", prob, lambda p: 0 < p <= 1, "in (0, 1]")
    levels, floats = (
        [(1 - prob) / 2, (1 + prob) / 2],
        (np.asarray(x, float) for x in series.values()),
    )
    rows = [(x.mean(), x.std(), *np.quantile(x, levels)) for x in floats]
    return pd.DataFrame(rows, list(series), ["mean", "sd", *(f"{100 * p:.3g}%" for p in levels)])


class Answers(ABC):
    """Questions that draws answer, together with the model and the data that were fitted."""

    _data: Snapshot

    @abstractmethod
    def get_samples(self, group_by_chain: bool = False) -> dict[str, np.ndarray]: ...

    def _fitted_program(self) -> Program:
        return self._data.unchanged()

    def _draws_to_label_by(self) -> Mapping[str, np.ndarray]:
        return self.get_samples(group_by_chain=True)

    def _with_params(self, model: Model) -> Model:
        """The model with the values that the fit has learned for its params."""
        return model

    def to_arviz(self, **options: Any) -> Any:
        """As :func:`numpyro_bnp.to_arviz`, whose keyword arguments it takes."""
        return to_arviz(self, **options)  # type: ignore[arg-type]

    def clusters(
        self, key: Key | None = None, *, site: str | None = None, loss: str = "vi"
    ) -> Clustering:
        """As :func:`numpyro_bnp.clusters`, for the rows that were fitted. The key has a default."""
        program, samples = self._fitted_program(), self._draws_to_label_by()
        key = random.key(0) if key is None else key
        args, kwargs = program.args, program.kwargs
        return clusters(key, program.model, samples, *args, site=site, loss=loss, **kwargs)

    def predict(self, key: Key, /, *args: object, **kwargs: object) -> Arrays:
        """By observed site, new observations for each draw.

        ``args`` and ``kwargs`` go to the model, and need not hold observations. With none, these
        are replicates of the data that were fitted.
        """
        fitted = self._data.program
        new = matched(Program(fitted.model, args, kwargs), fitted)
        program = new if args or kwargs else self._fitted_program()
        program = Program(self._with_params(program.model), program.args, program.kwargs)
        return predict(key, program, self.get_samples(), sorted(self._data.checksums))
