"""The result of ``NaturalSVI``."""

from collections.abc import Mapping
from functools import cached_property, wraps
from typing import TYPE_CHECKING

import numpy as np
from jax import random
from numpyro import handlers

from numpyro_bnp.core.types import Arrays, Key
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.variational import Approximation
from numpyro_bnp.engines.variational.verdict import Restart
from numpyro_bnp.fitting.base import BaseFit
from numpyro_bnp.fitting.inference_data import Exported
from numpyro_bnp.fitting.summary import by_entry, describe
from numpyro_bnp.models.topics.answers.topics import Topics, variational_topics
from numpyro_bnp.posterior.gathering import portable
from numpyro_bnp.posterior.labelling import draws_to_label
from numpyro_bnp.posterior.tails import warn_of_wild_sites

if TYPE_CHECKING:
    import pandas as pd


class VariationalFit(Approximation, BaseFit):
    """The approximate posterior that :meth:`NaturalSVI.run` returns.

    Print it to see whether it converged, how many clusters it found, and what to try next. Store it
    with :meth:`save`. The standard ``pickle`` cannot store it, but cloudpickle, which joblib uses,
    can.

    It has the same answers as a :class:`~numpyro_bnp.Fit`. If its rows were streamed, memory-mapped
    or sharded, it has not kept them, so pass the rows that you ask about.
    """

    @property
    def converged(self) -> bool:
        """Whether the run reached an optimum, which may be a local one.

        A run with full batches and closed forms alone must have stopped by its ``tolerance``. A
        noisy run must have stopped by its ``patience``, or else the last quarter of at least 20
        steps must have neither lowered the loss beyond its noise nor changed the sizes of the
        clusters by over 5% of the rows. To look for better optima, see :attr:`restarts_agree`.
        """
        return self._verdict.converged

    @property
    def restarts(self) -> tuple[Restart, ...]:
        """How each start ended, with the best first. It is empty unless there were several.

        Each entry has the ``loss``, the ``num_clusters`` by root measure, and whether it ``agrees``
        with the best.
        """
        return self._verdict.restarts

    @property
    def restarts_agree(self) -> bool | None:
        """Whether every start agrees with the best, or ``None`` if there was only one.

        A start agrees if it has as many clusters, with sizes that differ by at most 5% of the rows,
        and a loss that is within one nat, plus 0.001 for each observation, plus its noise.
        """
        return all(x.agrees for x in self.restarts) if self.restarts else None

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C stopped the run."""
        return self._verdict.stop == "interrupted"

    @wraps(Approximation.sample_posterior)
    def sample_posterior(self, rng_key: Key, num_samples: int = 1000) -> Arrays:
        samples = super().sample_posterior(rng_key, num_samples)
        warn_of_wild_sites(self._data.program, samples)
        return samples

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        drawn = self.sample_posterior(random.key(0), self._default_draws)
        return {name: np.asarray(x) for name, x in drawn.items()}

    def get_samples(self, group_by_chain: bool = False) -> dict[str, np.ndarray]:
        """Return independent draws from the fit, which are the same at every call.

        There are 1,000, or fewer if they are large. For fresh draws, or another number of them, use
        :meth:`sample_posterior`.

        :param group_by_chain: whether to add a leading axis for one chain.
        :return: by site, an array shaped ``(draws, ...)``, or ``(1, draws, ...)``.
        """
        return {name: x[None] if group_by_chain else x for name, x in self._samples.items()}

    @property
    def _labelling_draws(self) -> int:
        rows = max([1.0, *(float(x.sum()) for x in self.counts.values())])
        return min(draws_to_label(rows), self._default_draws)

    def _fitted_program(self) -> Program:
        if self._has_sample:
            raise ValueError(
                "This fit has not kept its rows, which were streamed, mapped or sharded. Pass the "
                "model's arguments with the rows that you ask about, as in fit.clusters(rows)."
            )
        return super()._fitted_program()

    def _samples_to_label_by(self) -> Mapping[str, np.ndarray]:
        size = self._labelling_draws
        return {name: x[:size] for name, x in self._samples.items()}

    def _export(
        self,
        key: Key,
        num_samples: int | None,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> Exported:
        # If the fit has kept only a sample of its rows, that sample is scored.
        program = self._program_for(args, kwargs) if args or kwargs else self._data.unchanged()
        drawn = self.sample_posterior(
            key, self._default_draws if num_samples is None else num_samples
        )
        chain = {name: x[None] for name, x in drawn.items()}
        return Exported(program, chain, expected_counts=self.counts)

    def _topics(self, name: str, min_share: float) -> Topics:
        law, counts = self._mean_law(name), self.counts.get(name)
        return variational_topics(law, self.sample_posterior, counts, name, min_share)

    def _with_params(self, model: Model) -> Model:
        return handlers.substitute(
            model, self._objective.layout.constrain(self._state.learned.params)
        )

    def summary(self, prob: float = 0.9) -> "pd.DataFrame":
        """Tabulate estimates of your own sites, and of quantities that do not depend on labels.

        Those quantities are the ones that :meth:`to_arviz` gives. Variational intervals are usually
        too narrow. The draws are independent, so they have no R-hat. Sites of more than 50 entries
        are left out. If the rows were streamed, memory-mapped or sharded, so are the numbers of
        clusters and the log likelihoods.

        :param prob: the posterior probability of each central interval.
        :return: a pandas data frame with a row for each quantity. Its columns are ``mean``, ``sd``
            and the two ends of the interval.
        """
        draw_key, key = random.split(random.key(0))
        found = self._export(draw_key, self._labelling_draws, (), {}).gathered(key)
        of_rows = ("_log_likelihood", "_num_clusters") if self._has_sample else ()
        posterior = found.groups["posterior"].items()
        draws = {portable(n): np.asarray(x) for n, x in posterior if not n.endswith(of_rows)}
        angles = {portable(name): start for name, start in self._angles().items()}
        return describe(by_entry(draws), prob, angles)

    def __str__(self) -> str:
        return self._verdict.describe(len(self.losses))

    __repr__ = __str__
