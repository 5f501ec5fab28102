"""A scikit-learn estimator over the mixture of a table. Importing it needs scikit-learn."""

import math
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Self

import jax
import narwhals
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import numpyro_bnp as bnp
from numpyro_bnp import estimator_state
from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.core.table import NUMBER, Table
from numpyro_bnp.data import checks
from numpyro_bnp.engines.program import Program
from numpyro_bnp.estimator_fitting import (
    Samples,
    affordable_sweeps,
    clustering,
    draw_by_gibbs,
    draw_by_variational_fit,
    engine_for,
    probabilities,
)
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.types import Input, Key

__all__ = ["DirichletProcessMixture"]

_ENGINES, _PROCESSES = ("auto", "gibbs", "variational"), ("dirichlet", "finite")
# The default prior of a finite mixture is geometric, with a mean of ten components. It is that of
# Miller and Harrison (2018), and vague enough for the data to decide.
_STOPPING_CHANCE = 0.1


def _prior_of_concentration(given: Any, num_components: Any) -> float | tuple[float, float]:
    """A fixed concentration, or the shape and the rate of its gamma prior."""
    if given is not None:
        return given
    return (2.0, 4.0) if num_components is None else 1.0


def _model(
    base: Any, concentration: Any, truncation: int | None, num_components: Any, table: Table
) -> None:
    """Pickles of version 0.1.0 name this function, so it stays in this module."""
    process: Process
    if isinstance(concentration := _prior_of_concentration(concentration, num_components), tuple):
        concentration = numpyro.sample("concentration", dist.Gamma(*concentration))
    if num_components is None:
        process = bnp.DirichletProcess(concentration, base)
    else:
        process = bnp.MixtureOfFiniteMixtures(num_components, concentration, base)
    G = bnp.measure("G", process, truncation)
    with numpyro.plate("rows", len(table)):
        numpyro.sample("y", bnp.Mixture(G), obs=table)


class DirichletProcessMixture(DensityMixin, BaseEstimator):
    r"""A scikit-learn estimator that clusters a table and infers the number of clusters.

    The table may mix numbers, counts and categories, and may have missing cells. The model for row
    :math:`x_i` is the Dirichlet process mixture :cite:p:`escobar1995`

    .. math::

        G \sim \mathrm{DP}(\alpha, H), \quad \theta_i \sim G, \quad x_i \sim f(\cdot \mid \theta_i),

    where the base :math:`H` is that of :meth:`Columns.from_data
    <numpyro_bnp.families.Columns.from_data>`. Within a cluster the numbers are jointly normal, each
    count is Poisson and each category is categorical. A data frame's columns get the types that
    :func:`~numpyro_bnp.as_table` gives them. An array's columns are all numbers, and a sparse
    matrix is made dense.

    The estimator pickles, and works in a ``Pipeline`` of scikit-learn :cite:p:`pedregosa2011`, of
    which it needs version 1.6 or later. A pickle holds only plain data, and keeps the priors of the
    fit.

    :param concentration: the concentration :math:`\alpha`. A larger one favours more clusters. By
        default it is learned, under a Gamma(2, rate 4) prior, or is 1 for ``process="finite"``.
    :param truncation: the most clusters. By default it starts at 50, and either engine raises it as
        needed.
    :param covariance: ``"full"`` lets the numbers be correlated within a cluster, and
        ``"diagonal"`` does not. ``"auto"`` is full for up to 100 of them.
    :param types: a dict from some columns to ``"number"``, ``"count"``, ``"category"`` or
        ``"ignore"``, which overrides their default types.
    :param engine: ``"gibbs"`` runs :func:`~numpyro_bnp.fit` to an R-hat of 1.05 and 100 effective
        draws. ``"variational"`` runs :class:`~numpyro_bnp.NaturalSVI` for up to 300 steps, in
        batches of 4,096 if there are more than 50,000 rows. ``"auto"`` is Gibbs for up to
        3,000 rows, as long as the rows times the square of the columns are at most 500,000.
    :param num_samples: how many posterior draws to keep. Gibbs rounds it up to share it among four
        chains. By default it is 1,000, or fewer if those would take over 128 MB, as they do from
        about 20 correlated columns.
    :param max_sweeps: a limit on the sweeps of each Gibbs chain. The fit warns if its chains do not
        agree by then. The default depends only on the table, and takes about 20 seconds on two
        cores, or 60 if there are gaps. The count begins again if the truncation is raised. With
        ``max_seconds``, there is no default limit.
    :param max_seconds: a limit on the time of Gibbs sampling, without compiling. A run that reaches
        it warns, and its result depends on the speed of the machine. By default there is none, so
        the same ``random_state`` gives the same result.
    :param random_state: an integer or a ``numpy.random.RandomState``, which seeds :meth:`fit` and
        :meth:`sample`. The default is NumPy's global random state.
    :param verbose: whether to print the types of the columns and the progress.
    :param process: ``"dirichlet"``, or ``"finite"`` for a mixture of finite mixtures
        :cite:p:`miller2018`, which also gives the posterior of the number of components.
    :param num_components: for ``"finite"``, a NumPyro distribution that is the prior of that number
        less one. The default is ``Geometric(0.1)``.

    :ivar labels\_: the cluster of each fitted row, as :meth:`predict` gives it, shaped ``(rows,)``.
        The clusters are numbered from 0 with the largest first, and none is empty.
    :ivar n_components\_: the number of those clusters.
    :ivar weights\_: their posterior mean weights, scaled to sum to 1, shaped ``(n_components_,)``.
    :ivar num_components_probs\_: for ``"finite"``, the posterior probabilities of 0, 1, 2, ...
        components.
    :ivar clustering\_: the :class:`~numpyro_bnp.Clustering` of ``labels_``, whose ``describe()``
        says what each cluster is like. Beyond about 17,000 rows it follows only some of the draws.
    :ivar converged\_: whether the chains agreed, or the variational fit stopped changing.
    :ivar engine\_: the engine that ran, ``"gibbs"`` or ``"variational"``.
    :ivar model\_: the NumPyro model. It and the next two are the arguments for the package's other
        functions, as in ``bnp.impute(key, model_, samples_, table_)``.
    :ivar samples\_: the posterior draws by site, each shaped ``(draws, ...)``.
    :ivar table\_: the fitted rows, as a :class:`~numpyro_bnp.Table`.

    **Example**

    >>> import numpy as np
    >>> from numpyro_bnp.estimators import DirichletProcessMixture
    >>> X = np.random.default_rng(0).normal(np.repeat([-10.0, 10.0], [60, 40]))[:, None]
    >>> mixture = DirichletProcessMixture(
    ...     concentration=0.5, truncation=10, engine="variational", num_samples=50, random_state=0
    ... )
    >>> np.bincount(mixture.fit_predict(X)).tolist()
    [60, 40]
    """

    def __init__(
        self,
        *,
        concentration: float | None = None,
        truncation: int | None = None,
        covariance: str = "auto",
        types: Mapping[Hashable, str] | None = None,
        engine: str = "auto",
        num_samples: int | None = None,
        max_sweeps: int | None = None,
        max_seconds: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
        process: str = "dirichlet",
        num_components: dist.Distribution | None = None,
    ) -> None:
        self.process, self.num_components = process, num_components
        self.concentration, self.truncation, self.covariance = concentration, truncation, covariance
        self.types, self.engine, self.num_samples = types, engine, num_samples
        self.max_seconds, self.random_state, self.verbose = max_seconds, random_state, verbose
        self.max_sweeps = max_sweeps

    def __getstate__(self) -> dict[str, Any]:
        return estimator_state.to_plain(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(estimator_state.from_plain(state, _model))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _law_of_components(self) -> dist.Distribution | None:
        if self.process not in _PROCESSES:
            raise ValueError(f"process must be one of {_PROCESSES}, but is {self.process!r}.")
        if self.num_components is None:
            return dist.Geometric(_STOPPING_CHANCE) if self.process == "finite" else None
        if self.process != "finite":
            raise ValueError(
                'num_components is a prior of the finite mixture. Pass process="finite" too.'
            )
        return self.num_components

    def _key(self) -> Key:
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))

    def _read(self, X: Input, like: Table | None) -> Table:
        if isinstance(narwhals.from_native(X, pass_through=True), narwhals.LazyFrame):
            return bnp.as_table(X)  # which says to collect it
        if is_into_dataframe(X):
            if like is None:
                validate_data(self, X, skip_check_array=True)
            return bnp.as_table(X, like, types=None if like else self.types, verbose=self.verbose)
        options = {"accept_sparse": "csr", "dtype": float, "ensure_all_finite": "allow-nan"}
        X = validate_data(self, X, reset=like is None, **options)
        types = None if like else dict.fromkeys(range(X.shape[1]), NUMBER) | dict(self.types or {})
        return bnp.as_table(X, like, types=types, verbose=self.verbose)

    def _draw(self, key: Key, engine: str, model: partial, table: Table) -> tuple[Samples, bool]:
        program = Program(model, (table,))
        if engine == "variational":
            return draw_by_variational_fit(key, program, self.num_samples, self.verbose)
        sweeps, seconds = self.max_sweeps, self.max_seconds
        if sweeps is None and seconds is None:
            sweeps = affordable_sweeps(model.args[0], table)
        return draw_by_gibbs(key, program, self.num_samples, sweeps, seconds, self.verbose)

    def fit(self, X: Input, y: object = None) -> Self:
        """Fit the mixture to the rows of a table.

        :param X: a data frame or an array, shaped ``(rows, columns)``. Cells may be missing.
        :param y: ignored, and present only for scikit-learn's interface.
        :return: the fitted estimator.
        """
        if self.engine not in _ENGINES:
            raise ValueError(f"engine must be one of {_ENGINES}, but is {self.engine!r}.")
        if self.num_samples is not None:
            checks.size("num_samples", self.num_samples)
        law, table = self._law_of_components(), self._read(X, None)
        base = bnp.families.Columns.from_data(table, covariance=self.covariance)
        concentration = _prior_of_concentration(self.concentration, law)
        model = partial(_model, base, concentration, self.truncation, law)
        engine = engine_for(table) if self.engine == "auto" else self.engine
        key, cluster_key = split_key(self._key())
        samples, converged = self._draw(key, engine, model, table)
        found = clustering(cluster_key, Program(model, (table,)), samples)
        # Nothing is kept until now, so that a fit that is interrupted leaves no half of itself.
        self.model_, self.samples_, self.table_, self.clustering_ = model, samples, table, found
        self.engine_, self.converged_, self._is_frame = engine, converged, is_into_dataframe(X)
        self.labels_, self.n_components_ = found.labels, len(found)
        self.weights_ = found.weights.sum(0) / found.weights.sum()
        self.__dict__.pop("num_components_probs_", None)  # from an earlier fit
        if law is not None:
            drawn = samples["G_num_components"]
            self.num_components_probs_ = np.bincount(drawn) / len(drawn)
        return self

    def fit_predict(self, X: Input, y: object = None) -> np.ndarray:
        """Fit the mixture, and return the cluster of each row.

        :param X: a data frame or an array, shaped ``(rows, columns)``. Cells may be missing.
        :param y: ignored, and present only for scikit-learn's interface.
        :return: ``labels_``, shaped ``(rows,)``.
        """
        return self.fit(X).labels_

    def _new_rows(self, X: Input) -> Table:
        check_is_fitted(self, "table_")
        return self._read(X, self.table_)

    def predict_proba(self, X: Input) -> np.ndarray:
        """Compute the probability of each cluster for each row, given that it is in one of them.

        For the probability of a cluster not seen yet, use ``clustering_.memberships``.

        :param X: a data frame or an array, shaped ``(rows, columns)``, with the columns that were
            fitted. Cells may be missing.
        :return: an array shaped ``(rows, n_components_)``, whose rows sum to 1.
        """
        table = self._new_rows(X)
        return probabilities(self.clustering_, Program(self.model_, (table,)))

    def predict(self, X: Input) -> np.ndarray:
        """Find the most probable cluster of each row.

        :param X: a data frame or an array, shaped ``(rows, columns)``, with the columns that were
            fitted. Cells may be missing.
        :return: integers from 0 to ``n_components_ - 1``, shaped ``(rows,)``.
        """
        return self.predict_proba(X).argmax(1)

    def score_samples(self, X: Input) -> np.ndarray:
        r"""Compute the log posterior predictive density of each row.

        For :math:`S` posterior draws :math:`G_s`, that is
        :math:`\log \frac{1}{S} \sum_s p(x \mid G_s)`. Missing cells are integrated out.

        :param X: a data frame or an array, shaped ``(rows, columns)``, with the columns that were
            fitted. Cells may be missing.
        :return: an array shaped ``(rows,)``.
        """
        table = self._new_rows(X)
        draws = Draws(Program(self.model_, (table,)), self.samples_, verified=True)
        return draws.log_predictive_density("y")

    def score(self, X: Input, y: object = None) -> float:
        """Compute the mean log posterior predictive density of the rows. Higher is better.

        :param X: a data frame or an array, shaped ``(rows, columns)``, with the columns that were
            fitted. Cells may be missing.
        :param y: ignored, and present only for scikit-learn's interface.
        :return: the mean of :meth:`score_samples`.
        """
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1) -> tuple[pd.DataFrame | np.ndarray, np.ndarray]:
        """Draw new rows from the posterior predictive distribution.

        :param n_samples: the number of rows.
        :return: a pair. The first is the rows, shaped ``(n_samples, columns)``: a pandas data frame
            if a data frame was fitted, and otherwise an array. The second is the cluster that
            :meth:`predict` gives each of them, shaped ``(n_samples,)``.
        """
        check_is_fitted(self, "table_")
        size, samples = checks.size("n_samples", n_samples), self.samples_
        # Each of some draws completes a few blank rows.
        count = min(size, total := len(samples["G_weights"]))
        picks = check_random_state(self.random_state).permutation(total)[:count]
        blank = np.full((math.ceil(size / count), self.table_.shape[1]), np.nan)
        some = {name: x[picks] for name, x in samples.items()}
        drawn = bnp.impute(self._key(), self.model_, some, self.table_.replace(values=blank))["y"]
        values = drawn.values.swapaxes(0, 1).reshape(-1, blank.shape[1])[:size]
        frame = self.table_.replace(values=values[:0]).to_frame(values)
        program = Program(self.model_, (self.table_.replace(values=values),))
        labels = probabilities(self.clustering_, program).argmax(1)
        return frame if self._is_frame else frame.to_numpy(float), labels
