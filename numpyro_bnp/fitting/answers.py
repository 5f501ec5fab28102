"""What the results of ``fit`` and of ``NaturalSVI`` both offer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import random

from numpyro_bnp.core.types import Arrays, Key
from numpyro_bnp.engines.program import Model, Program, placeholder
from numpyro_bnp.engines.snapshot import Snapshot, matched
from numpyro_bnp.posterior.angles import angles_of_sites, centred
from numpyro_bnp.posterior.clustering import Clustering, clusters
from numpyro_bnp.posterior.inference_data import to_arviz
from numpyro_bnp.posterior.mixing import Series, named_interval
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


def describe(
    series: Mapping[str, Series], prob: float, angles: Mapping[str, float] = {}
) -> "pd.DataFrame":
    """The mean, the standard deviation and a central interval of each quantity.

    :param angles: the start of each site that is an angle.
    """
    import pandas as pd  # ArviZ brings it, but accelerator images may lack both

    rows = []
    with np.errstate(invalid="ignore"):  # the fit has named any site that is not finite
        for name, draws in series.items():
            mean, x = centred(np.ravel(draws).astype(float), angles.get(name.partition("[")[0]))
            rows.append({"mean": mean, "sd": x.std()} | named_interval(x, prob))
    return pd.DataFrame(rows, list(series), dtype=float)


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

    def _angles(self) -> dict[str, float]:
        """The start of each site that is an angle."""
        program, found = self._data.program, {}
        jax.eval_shape(lambda: found.update(angles_of_sites(program.run(draw=placeholder))))
        return found

    def to_arviz(self, **options: Any) -> Any:
        """Convert the fit to ArviZ's format, for diagnostics, plots and model comparison.

        :param options: keyword arguments of :func:`numpyro_bnp.to_arviz`, which describes the
            groups of the result.
        :return: an ``InferenceData`` under ArviZ 0.23, or a ``DataTree`` under ArviZ 1.
        """
        return to_arviz(self, **options)  # type: ignore[arg-type]

    def clusters(
        self, key: Key | None = None, *, site: str | None = None, loss: str = "vi"
    ) -> Clustering:
        """Cluster the rows that were fitted, as :func:`numpyro_bnp.clusters` does.

        A variational fit of streamed, memory-mapped or sharded rows has not kept them, so pass the
        rows to that function instead.

        :param key: a random key for drawing the rows' labels. The default is a fixed key.
        :param site: the name of the site to cluster. It is needed only if the model has several.
        :param loss: ``"vi"`` or ``"binder"``, as for :func:`~numpyro_bnp.point_partition`.
        :return: a :class:`~numpyro_bnp.Clustering`.
        """
        program, samples = self._fitted_program(), self._draws_to_label_by()
        key = random.key(0) if key is None else key
        args, kwargs = program.args, program.kwargs
        return clusters(key, program.model, samples, *args, site=site, loss=loss, **kwargs)

    def predict(self, key: Key, /, *args: object, **kwargs: object) -> Arrays:
        """Draw new observations from the posterior predictive distribution.

        With no arguments for the model, these are replicates of the data that were fitted. If you
        pass rows with some cells blank, such as a table without its outcome, the blank cells are
        drawn given the others, which are kept, as :func:`~numpyro_bnp.impute` does.

        The columns of a data frame are matched by name to those that were fitted. Latent sites must
        keep their shapes, so for new groups use :func:`~numpyro_bnp.sample_local`.

        :param key: a random key, such as ``jax.random.key(0)``.
        :param args: positional arguments of the model, such as new covariates. They need not hold
            observations.
        :param kwargs: keyword arguments of the model.
        :return: for each site that was observed in the fit, an array shaped ``(draws, rows, ...)``,
            with one set of observations for each posterior draw.
        """
        fitted = self._data.program if args or kwargs else self._fitted_program()
        fitted = replace(fitted, model=self._with_params(fitted.model))
        samples, sites = self.get_samples(), sorted(self._data.checksums)
        if not (args or kwargs):
            return predict(key, fitted, samples, sites, None)
        new = matched(Program(fitted.model, args, kwargs), fitted)
        return predict(key, new, samples, sites, fitted)
