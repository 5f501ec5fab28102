"""What both kinds of fit can answer.

Each answer is a function of a model, its draws and its arguments. A fit has all three, so it offers
each function as a method. Subclasses supply only the draws and the verdict.
"""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from jax import Array, random
from numpyro.util import is_prng_key

from numpyro_bnp.core import checks
from numpyro_bnp.core.types import Arrays, Input, Key, PyTree
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.fitting.inference_data import Exported, to_arviz
from numpyro_bnp.models.haplotypes.answers.phasing import Phasing, phase, phase_from
from numpyro_bnp.models.hmm.answers import (
    best_paths,
    best_paths_from,
    forecast,
    forecast_from,
    state_marginals,
    state_marginals_from,
    step_log_likelihood,
    step_log_likelihood_from,
)
from numpyro_bnp.models.spatial.answers import Lifetimes, lifetimes, lifetimes_from
from numpyro_bnp.models.topics.answers.perplexity import perplexity
from numpyro_bnp.models.topics.answers.topics import Topics, topic_root, topics_from
from numpyro_bnp.posterior.angles import angles_of_sites
from numpyro_bnp.posterior.assignments import sample_assignments, sample_assignments_from
from numpyro_bnp.posterior.clustering import Clustering, clusters, clusters_from
from numpyro_bnp.posterior.curves import Curves, predictive, predictive_from
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.imputation import impute, impute_from
from numpyro_bnp.posterior.local import sample_local
from numpyro_bnp.posterior.mean_weights import mean_weights, mean_weights_from
from numpyro_bnp.posterior.prediction import predict
from numpyro_bnp.posterior.tokens import MIN_SHARE
from numpyro_bnp.posterior.truncation import (
    TruncationCheck,
    check_truncation,
    check_truncation_from,
)

Method = TypeVar("Method", bound=Callable[..., object])

_SHARED_FIELDS = """
:param key: a random key, such as ``jax.random.key(0)``. The default is a fixed key.
:param num_draws: use at most this many of the fit's draws, to save time or memory. Those of chains
    are evenly spaced. By default all are used.
"""


def _documented_as(function: Callable[..., object]) -> Callable[[Method], Method]:
    """End a method's docstring with the function's words on the parameters that they share."""

    def decorate(method: Method) -> Method:
        if function.__doc__ is None:  # under python -OO
            return method
        text = f"{inspect.getdoc(function)}{_SHARED_FIELDS}"
        found = re.finditer(r"^:(?:param )?(\w+):.*(?:\n +.*)*", text, re.MULTILINE)
        fields = {match[1]: match[0] for match in found}
        fields["args"] += "\n    With no arguments for the model, those that were fitted are used."
        names = [*list(inspect.signature(method).parameters)[1:], "return"]
        link = f"See :func:`numpyro_bnp.{function.__name__}` for the details."
        listed = "\n".join(fields[name] for name in names)
        method.__doc__ = f"{inspect.getdoc(method)}\n\n{link}\n\n{listed}"
        return method

    return decorate


def _key_and_rest(key: Key | None, args: tuple[Any, ...]) -> tuple[Key, tuple[object, ...]]:
    """A method's key and the model's arguments. The key may come first, as in the functions."""
    if key is None and args and isinstance(args[0], Array | np.ndarray) and is_prng_key(args[0]):
        return cast(Key, args[0]), args[1:]
    return random.key(0) if key is None else key, args


class BaseFit(ABC):
    """Draws from a posterior, with the model and the data that were fitted."""

    _data: Any

    @property
    @abstractmethod
    def converged(self) -> bool: ...

    @property
    @abstractmethod
    def interrupted(self) -> bool: ...

    @property
    def model(self) -> Model:
        """The model as it was fitted, with any truncations that were raised built in."""
        return self._data.source().model

    @abstractmethod
    def get_samples(self, group_by_chain: bool = False) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def _export(
        self,
        key: Key,
        num_samples: int | None,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> Exported:
        """What ``to_arviz`` needs, given its arguments."""

    def _fitted_program(self) -> Program:
        """The model with the arguments that were fitted, whose data must not have changed."""
        return self._data.unchanged()

    def _program_for(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Program:
        """The model with new arguments, matched to those of the fit, or else with the fit's own."""
        if args or kwargs:
            return self._data.source().with_arguments(args, kwargs)
        return self._fitted_program()

    def _program_for_groups(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Program:
        """Likewise, but groups may have new names. It is always the user's own function."""
        if args or kwargs:
            return self._data.source().with_arguments(args, kwargs, new_groups=True)
        program = self._fitted_program()
        return program.source() if program.source else program

    def _thinned_samples(self, num_draws: int | None) -> dict[str, np.ndarray]:
        samples = self.get_samples()
        total = len(next(iter(samples.values())))
        if num_draws is None or checks.size("num_draws", num_draws) >= total:
            return samples
        picks = np.linspace(0, total - 1, num_draws).round().astype(int)
        return {name: x[picks] for name, x in samples.items()}

    def _checked_draws(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], num_draws: int | None = None
    ) -> Draws:
        program, samples = self._program_for(args, kwargs), self._thinned_samples(num_draws)
        return Draws(program, samples, fitted_counts=self._fitted_counts(args, kwargs))

    def _fitted_counts(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Arrays:
        """By measure, any expected counts that the fit has for the data in these arguments."""
        return {}

    def _samples_to_label_by(self) -> Mapping[str, np.ndarray]:
        """The draws behind a clustering. Chains are kept apart, so that they can be compared."""
        return self.get_samples(group_by_chain=True)

    def _with_params(self, model: Model) -> Model:
        """The model with the values that the fit has learned for its params."""
        return model

    def _angles(self) -> dict[str, float]:
        """The start of each site that is an angle."""
        return self._data.unchanged().survey(angles_of_sites)

    # Answers for any model.

    def to_arviz(self, /, *args: object, **options: Any) -> Any:
        """Convert the fit to ArviZ's format, for diagnostics, plots and model comparison.

        :param args: positional arguments of the model, to score other data than were fitted.
        :param options: keyword arguments of :func:`numpyro_bnp.to_arviz`, which describes the
            groups of the result.
        :return: an ``InferenceData`` under ArviZ 0.23, or a ``DataTree`` under ArviZ 1.
        """
        return to_arviz(self, *args, **options)

    @_documented_as(clusters)
    def clusters(
        self,
        /,
        *args: object,
        key: Key | None = None,
        site: str | None = None,
        loss: str = "vi",
        **kwargs: object,
    ) -> Clustering:
        """Find one clustering of the rows, and follow each of its clusters through the draws."""
        key, args = _key_and_rest(key, args)
        draws = Draws(self._program_for(args, kwargs), self._samples_to_label_by())
        return clusters_from(draws, key, site=site, loss=loss)

    def predict(self, /, *args: object, key: Key | None = None, **kwargs: object) -> Arrays:
        """Draw new observations from the posterior predictive distribution.

        With no arguments for the model, these are replicates of the data that were fitted. If you
        pass rows with some cells blank, such as a table without its outcome, the blank cells are
        drawn given the others, which are kept, as :meth:`impute` does.

        The columns of a data frame are matched by name to those that were fitted. Latent sites must
        keep their shapes, so for new groups use :meth:`sample_local`.

        :param args: positional arguments of the model, such as new covariates. They need not hold
            observations.
        :param key: a random key, which may also come before the model's arguments. The default is a
            fixed key, so pass another for other draws.
        :param kwargs: keyword arguments of the model.
        :return: for each site that was observed in the fit, an array shaped ``(draws, rows, ...)``,
            with one set of observations for each posterior draw.
        """
        key, args = _key_and_rest(key, args)

        def learned(program: Program) -> Program:
            return replace(program, model=self._with_params(program.model))

        program = learned(self._program_for(args, kwargs))
        fitted = learned(self._data.unchanged()) if args or kwargs else None
        return predict(key, program, self.get_samples(), self._data.observed, fitted)

    @_documented_as(predictive)
    def predictive(
        self, /, *args: object, num_draws: int | None = None, **kwargs: object
    ) -> dict[str, Curves]:
        """Find the distribution of a new scalar observation, such as at new covariates."""
        program, samples = self._program_for(args, kwargs), self._thinned_samples(num_draws)
        return predictive_from(Draws(program, samples, needs_data=False))

    @_documented_as(impute)
    def impute(
        self,
        /,
        *args: object,
        key: Key | None = None,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> dict[str, Any]:
        """Fill in missing and censored values, once for each posterior draw."""
        key, args = _key_and_rest(key, args)
        return impute_from(self._checked_draws(args, kwargs, num_draws), key)

    @_documented_as(sample_assignments)
    def sample_assignments(
        self,
        /,
        *args: object,
        key: Key | None = None,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Arrays:
        """Draw the cluster label of every row, once for each posterior draw."""
        key, args = _key_and_rest(key, args)
        return sample_assignments_from(self._checked_draws(args, kwargs, num_draws), key)

    @_documented_as(check_truncation)
    def check_truncation(
        self, /, *args: object, num_draws: int | None = None, **kwargs: object
    ) -> dict[str, TruncationCheck]:
        """Check whether each measure had enough atoms for the data."""
        return check_truncation_from(self._checked_draws(args, kwargs, num_draws))

    # Hierarchies and topics.

    @_documented_as(sample_local)
    def sample_local(
        self,
        /,
        *args: object,
        key: Key | None = None,
        measures: Iterable[str] | None = None,
        num_sweeps: int = 20,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Arrays:
        """Draw the measures of new or fitted groups or documents, given their data."""
        key, args = _key_and_rest(key, args)
        program = self._program_for_groups(args, kwargs)
        samples = self._thinned_samples(num_draws)
        options: dict[str, Any] = {"measures": measures, "num_sweeps": num_sweeps}
        return sample_local(key, program.model, samples, *program.args, **options, **program.kwargs)

    @_documented_as(mean_weights)
    def mean_weights(
        self,
        /,
        *args: object,
        key: Key | None = None,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Arrays:
        """Compute the expected weights of each child measure, for each posterior draw."""
        key, args = _key_and_rest(key, args)
        return mean_weights_from(self._checked_draws(args, kwargs, num_draws), key)

    def topics(self, name: str | None = None, min_share: float = MIN_SHARE) -> Topics:
        """Estimate the topics of a topic model, and each one's share of the tokens.

        See :func:`numpyro_bnp.topics` for the details.

        :param name: the name of the root measure, whose base gives the topics. It is needed only
            if the model has several.
        :param min_share: topics with a smaller share are left out.
        :return: a :class:`~numpyro_bnp.Topics`.
        """
        return self._topics(topic_root(self._data.unchanged(), name), min_share)

    def _topics(self, name: str, min_share: float) -> Topics:
        return topics_from(self._checked_draws((), {}), name, min_share)

    @_documented_as(perplexity)
    def perplexity(
        self,
        /,
        *args: object,
        key: Key | None = None,
        measures: Sequence[str] | None = None,
        num_sweeps: int = 20,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> float:
        """Measure how well a topic model predicts held-out documents. Lower is better."""
        key, args = _key_and_rest(key, args)
        program = self._program_for_groups(args, kwargs)
        samples = self._thinned_samples(num_draws)
        options: dict[str, Any] = {"measures": measures, "num_sweeps": num_sweeps}
        return perplexity(key, program.model, samples, *program.args, **options, **program.kwargs)

    # Sequences.

    @_documented_as(forecast)
    def forecast(
        self,
        horizon: int,
        /,
        *args: object,
        key: Key | None = None,
        future: Input | Callable[[PyTree, Array], PyTree] = None,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Arrays:
        """Simulate the steps that follow each sequence, once for each posterior draw."""
        key, args = _key_and_rest(key, args)
        return forecast_from(
            self._checked_draws(args, kwargs, num_draws), key, horizon, future=future
        )

    @_documented_as(state_marginals)
    def state_marginals(
        self, /, *args: object, num_draws: int | None = None, **kwargs: object
    ) -> Arrays:
        """Compute the probability of each hidden state at each step, within each draw."""
        return state_marginals_from(self._checked_draws(args, kwargs, num_draws))

    @_documented_as(best_paths)
    def best_paths(
        self, /, *args: object, num_draws: int | None = None, **kwargs: object
    ) -> Arrays:
        """Find each sequence's most probable path of hidden states, within each draw."""
        return best_paths_from(self._checked_draws(args, kwargs, num_draws))

    @_documented_as(step_log_likelihood)
    def step_log_likelihood(
        self, /, *args: object, num_draws: int | None = None, **kwargs: object
    ) -> Arrays:
        """Compute the log density of each step of a sequence, given the steps before it."""
        return step_log_likelihood_from(self._checked_draws(args, kwargs, num_draws))

    # Spatial processes and haplotypes.

    @_documented_as(lifetimes)
    def lifetimes(
        self,
        /,
        *args: object,
        key: Key | None = None,
        measure: str | None = None,
        min_share: float = MIN_SHARE,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Lifetimes:
        """Find where or when each cluster of a spatial process is alive."""
        key, args = _key_and_rest(key, args)
        draws = self._checked_draws(args, kwargs, num_draws)
        return lifetimes_from(draws, key, measure=measure, min_share=min_share)

    @_documented_as(phase)
    def phase(
        self,
        /,
        *args: object,
        key: Key | None = None,
        site: str | None = None,
        num_draws: int | None = None,
        **kwargs: object,
    ) -> Phasing:
        """Estimate each person's two haplotypes from their genotypes."""
        key, args = _key_and_rest(key, args)
        return phase_from(self._checked_draws(args, kwargs, num_draws), key, site=site)
