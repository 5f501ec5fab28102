"""The result of ``NaturalSVI``."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from jax import random
from jax.tree_util import Partial

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.data import checks
from numpyro_bnp.engines.pieces import as_jax_arrays, map_in_pieces
from numpyro_bnp.engines.program import Program, flat_params
from numpyro_bnp.engines.tracing.fitted import FittedModel
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.tracing.recording import Recording
from numpyro_bnp.engines.truncation import raised_in
from numpyro_bnp.engines.variational.draws import draw_posterior, mean_law
from numpyro_bnp.engines.variational.guide import Guide, NaturalELBO, natural_params, to_params
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.engines.variational.verdict import Restart, Verdict, cluster_words
from numpyro_bnp.engines.work import WORK_OF_A_DRAW
from numpyro_bnp.fitting import variational_storage as storage
from numpyro_bnp.fitting.base import Args, BaseFit, Kwargs
from numpyro_bnp.fitting.inference_data import Exported
from numpyro_bnp.fitting.summary import by_entry, describe
from numpyro_bnp.models.topics.answers.topics import Topics, variational_topics
from numpyro_bnp.posterior.gathering import portable
from numpyro_bnp.posterior.labelling import draws_to_label
from numpyro_bnp.posterior.tails import warn_of_wild_sites
from numpyro_bnp.runtime import placement
from numpyro_bnp.runtime.archives import PathLike
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Key, PyTree

if TYPE_CHECKING:
    import pandas as pd


# By default, the draws from a fit hold no more numbers than this, or about half a gigabyte. Within
# that limit there are as many as the usual call takes, and never too few to show a spread.
_MOST_NUMBERS = 2**27
_LEAST_DRAWS, _USUAL_DRAWS = 10, 1000


def _draw(layout: Layout, state: State, problem: Problem, key: Key, _: tuple[()]) -> Arrays:
    return draw_posterior(Objective(layout, problem.program), state, key)


@dataclass(frozen=True, eq=False, repr=False)
class VariationalFit(BaseFit):
    """The approximate posterior that :meth:`NaturalSVI.run` returns.

    Print it to see whether it converged, how many clusters it found, and what to try next. Store it
    with :meth:`save`. The standard ``pickle`` cannot store it, but cloudpickle, which joblib uses,
    can.

    It has the same answers as a :class:`~numpyro_bnp.Fit`. If its rows were streamed, memory-mapped
    or sharded, it has not kept them, so pass the rows that you ask about.
    """

    #: The loss before each step, shaped ``(steps,)``, including the steps of any fit that this one
    #: continued. The loss is the negative ELBO, or an approximation to it. For a topic model it is
    #: the negative log likelihood of the batch, scaled to the corpus.
    losses: np.ndarray
    #: By measure, the expected number of rows on each atom, shaped as its weights. The counts of a
    #: parent include those of its descendants. Local measures, such as those of documents, have no
    #: entry.
    counts: Arrays
    _layout: Layout
    _state: State
    _verdict: Verdict
    _data: FittedModel
    _num_rows: int
    _keeps_rows: bool  # false if ``_data`` has only some of them

    def __getstate__(self) -> dict[str, object]:
        """Make the standard ``pickle`` fail with advice.

        A fit holds closures, which cloudpickle can store but ``pickle`` cannot. Its error prints
        the name of the first closure that it meets, so the first is one whose name says what to do.
        """

        def closure() -> None: ...

        closure.__qualname__ = "<locals> of a fit: use fit.save(path) and NaturalSVI.load instead"
        state = {name: x for name, x in vars(self).items() if name != "_padded_recording"}
        return {"_first": closure} | state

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

    @property
    def params(self) -> dict[str, PyTree]:
        """A dict of the parameters of :attr:`guide`, and of the model's own learned params."""
        return to_params(self._layout, self._state)

    @property
    def guide(self) -> Guide:
        """A NumPyro guide, for ``Predictive(model, guide=fit.guide, params=fit.params)``."""
        return Guide(self._data.source().model, self._layout, self._state, self._raised)

    @property
    def elbo(self) -> NaturalELBO:
        """The loss for ``numpyro.infer.SVI(fit.model, fit.guide, fit.optim(), fit.elbo)``.

        Its gradient for a closed-form parameter is that parameter's value less its update. It
        refuses a model whose closed forms differ from the fit's, such as a scaled or subsampled
        one. ``SVI`` makes no births or merges.
        """
        return NaturalELBO(self._layout, self._state)

    def optim(
        self, rate: optax.ScalarOrSchedule = 1.0, other: optax.GradientTransformation | None = None
    ) -> optax.GradientTransformation:
        """Build the optimiser that takes natural-gradient steps on :attr:`elbo` under ``SVI``.

        :param rate: the size of the natural-gradient steps, or a schedule of sizes, at most 1. The
            default of 1 sets each closed-form parameter to its update.
        :param other: an Optax optimiser for the other parameters. The default is the fit's. Line
            searches do not work, since ``SVI`` gives an optimiser no loss function.
        :return: an Optax optimiser.
        """
        natural = natural_params(self._state.summaries, self._state.concentrations).keys()
        optimizers = {True: optax.sgd(rate), False: other or self._layout.optimizer}
        return optax.multi_transform(optimizers, lambda params: {n: n in natural for n in params})

    def sample_posterior(self, rng_key: Key, num_samples: int = 1000) -> Arrays:
        """Take independent draws from the approximate posterior.

        The model's learned params come with them, the same in every draw, so that calls after the
        fit use them. The weights of local measures, such as those of documents, are left out.
        :func:`~numpyro_bnp.sample_local` draws them.

        :param rng_key: a random key, such as ``jax.random.key(0)``.
        :param num_samples: the number of draws.
        :return: by site, an array shaped ``(num_samples, ...)``, with the keys and shapes of
            ``MCMC.get_samples``.
        """
        num_samples = checks.size("num_samples", num_samples)
        layout, problem = self._padded
        one = Partial(partial(_draw, layout), self._state, problem)
        what, cure = f"Keeping {num_samples:,} draws", "Lower num_samples or the truncation."
        work = num_samples * WORK_OF_A_DRAW * placement.count_numbers(self._state)
        with placement.by_size(lambda: work):
            samples = as_jax_arrays(map_in_pieces(one, rng_key, num_samples, (), what, cure))
        for name, x in flat_params(self._layout.constrain(self._state.learned.params)).items():
            samples[name] = np.broadcast_to(x, (num_samples, *x.shape))
        warn_of_wild_sites(self._data.unchanged(), samples)
        return samples

    def save(self, path: PathLike) -> None:
        """Write the fit to a file, which :meth:`NaturalSVI.load` reads.

        The file is a NumPy ``.npz`` archive with no pickles, and holds neither the model nor the
        data. An interrupted save leaves any earlier file at ``path`` whole.

        :param path: where to write the file.
        """
        extras = {"losses": self.losses, "num_rows": self._num_rows} | self._verdict.arrays()
        storage.FORMAT.write(path, self._arrays | self._fingerprint | extras)

    @property
    def _padded(self) -> tuple[Layout, Problem]:
        """What to compile for, with all the padding that leaves the shapes of the draws alone."""
        if isinstance((program := self._data.unchanged()).model, Recording):
            return self._padded_recording
        return self._layout, Problem.calling(lambda _: program, None, self._layout.structure)

    @cached_property
    def _padded_recording(self) -> tuple[Layout, Problem]:
        structure = self._layout.structure
        local = [name for name, node in structure.nodes.items() if node.local]
        problem = Problem.calling(Program, self._data.recording, structure)
        if self._keeps_rows:  # or else only a sample was recorded, without its terms
            problem = problem.padded(local)
        return replace(self._layout, structure=problem.structure), problem

    @property
    def _raised(self) -> dict[str, int]:
        return raised_in(self._data.program.model)

    @property
    def _arrays(self) -> dict[str, Any]:
        return storage.to_arrays(self._state, self._raised)

    @cached_property
    def _fingerprint(self) -> dict[str, np.ndarray]:
        layout, problem = self._padded
        return storage.fingerprint_of(layout, self._state, problem, self._data.program)

    @property
    def _default_draws(self) -> int:
        size = sum(x.size for x in jax.tree.leaves(self._state.summaries))
        # A draw has each measure's sites and its recorded values, so it is about twice as large.
        return int(np.clip(_MOST_NUMBERS // (2 * size + 1), _LEAST_DRAWS, _USUAL_DRAWS))

    def _mean_law(self, name: str) -> tuple[np.ndarray, Family] | None:
        """A root's geometric mean weights and the law of its atoms, if they have closed forms."""
        node = self._layout.structure.nodes.get(name)
        if node is None or not (node.terms and node.conjugate and node.collapsed):
            return None
        layout, problem = self._padded
        return jax.device_get(jit(partial(mean_law, layout, name))(self._state, problem))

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
        if not self._keeps_rows:
            raise ValueError(
                "This fit has not kept its rows, which were streamed, mapped or sharded. Pass the "
                "model's arguments with the rows that you ask about, as in fit.clusters(rows)."
            )
        return super()._fitted_program()

    def _thinned_samples(self, num_draws: int | None) -> dict[str, np.ndarray]:
        """The draws are independent, so the first few serve, and the rest need not be taken."""
        if num_draws is None or checks.size("num_draws", num_draws) >= self._default_draws:
            return self.get_samples()
        return jax.device_get(self.sample_posterior(random.key(0), num_draws))

    def _fitted_counts(self, args: Args, kwargs: Kwargs) -> Arrays:
        return {} if args or kwargs else self.counts

    def _export(self, key: Key, num_samples: int | None, args: Args, kwargs: Kwargs) -> Exported:
        # If the fit has kept only a sample of its rows, that sample is scored.
        program = self._program_for(args, kwargs) if args or kwargs else self._data.unchanged()
        size = self._default_draws if num_samples is None else num_samples
        chain = {name: x[None] for name, x in self.sample_posterior(key, size).items()}
        counts = self._fitted_counts(args, kwargs)
        return Exported(program, chain, expected_counts=counts, verified=not (args or kwargs))

    def _topics(self, name: str, min_share: float) -> Topics:
        if name not in self.counts:
            raise ValueError(f"The fit has no topics in {name!r}. Name one of {[*self.counts]}.")
        law, counts = self._mean_law(name), self.counts[name]
        return variational_topics(law, self.sample_posterior, counts, name, min_share)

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
        of_rows = () if self._keeps_rows else ("_log_likelihood", "_num_clusters")
        posterior = found.groups["posterior"].items()
        draws = {portable(n): np.asarray(x) for n, x in posterior if not n.endswith(of_rows)}
        angles = {portable(name): start for name, start in self._angles().items()}
        return describe(by_entry(draws), prob, angles)

    def __str__(self) -> str:
        return self._verdict.describe(len(self.losses), cluster_words(self._layout.structure))

    __repr__ = __str__
