"""A fitted variational distribution: its draws, its guide and its file."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from numpyro_bnp.core import checks, compat
from numpyro_bnp.core.archives import PathLike
from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.types import Arrays, Key, PyTree
from numpyro_bnp.engines.pieces import map_in_pieces
from numpyro_bnp.engines.program import Program, flat_params
from numpyro_bnp.engines.snapshot import Snapshot
from numpyro_bnp.engines.truncation import raised_in
from numpyro_bnp.engines.variational import levels, priors, storage
from numpyro_bnp.engines.variational.guide import (
    Guide,
    NaturalELBO,
    draw_sites,
    natural_params,
    to_params,
)
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.state import State
from numpyro_bnp.engines.variational.verdict import Verdict
from numpyro_bnp.ops.keys import Keys

# By default, the draws from a fit hold no more numbers than this.
_MOST_NUMBERS = 2**27


@dataclass(frozen=True, eq=False)
class Approximation:
    """A fitted variational distribution."""

    #: The loss before each step, shaped ``(steps,)``, including the steps of any fit that this one
    #: continued. The loss is the negative ELBO, or an approximation to it. For a topic model it is
    #: the negative log likelihood of the batch, scaled to the corpus.
    losses: np.ndarray
    _objective: Objective = field(repr=False)
    _state: State = field(repr=False)
    _num_rows: int = field(repr=False)
    _priors: dict[str, np.ndarray] = field(repr=False)  # as they were when it was fitted
    _data: Snapshot = field(repr=False)
    _has_sample: bool = field(repr=False)  # whether ``_data`` has only some of the rows
    _verdict: Verdict = field(repr=False)

    def __getstate__(self) -> dict[str, object]:
        """Make the standard ``pickle`` fail with advice.

        A fit holds closures, which cloudpickle can store but ``pickle`` cannot. Its error prints
        the name of the first closure that it meets, so the first is one whose name says what to do.
        """

        def closure() -> None: ...

        closure.__qualname__ = "<locals> of a fit: use fit.save(path) and NaturalSVI.load instead"
        return {"_first": closure} | vars(self)

    def _require_same_priors(self) -> None:
        with compat.eval_context(), compat.blocked():  # the caller may be within jit or a model
            now = priors.record(self._objective, self._state)
        priors.require_same("The fit", self._priors, now)

    @property
    def _program(self) -> Program:
        """The model and its arguments; for streamed data, a sample of the rows."""
        return self._objective.program(None)

    @cached_property
    def _description(self) -> dict[str, Any]:
        """What a model must match to read the state: its priors, truncations and names."""
        sizes, named = raised_in(self._program.model), priors.names(self._objective, self._state)
        return (
            self._priors
            | {storage.TRUNCATION + name: size for name, size in sizes.items()}
            | {storage.NAMES + site: x for site, x in named.items()}
        )

    @property
    def _arrays(self) -> dict[str, Any]:
        """The state and its description, under the names that they have in a file."""
        return storage.named(self._state) | self._description

    @property
    def _default_draws(self) -> int:
        size = sum(x.size for x in jax.tree.leaves(self._state.summaries))
        return int(np.clip(_MOST_NUMBERS // (2 * size + 1), 10, 1000))

    @property
    def params(self) -> dict[str, PyTree]:
        """A dict of the parameters of :attr:`guide`, and of the model's own learned params."""
        return to_params(self._objective.layout, self._state)

    @property
    def guide(self) -> Guide:
        """A NumPyro guide, for ``Predictive(model, guide=fit.guide, params=fit.params)``."""
        self._require_same_priors()
        return Guide(self._program.model, self._objective.layout, self._state)

    @property
    def counts(self) -> Arrays:
        """By measure, the expected number of rows on each atom, shaped as its weights.

        The counts of a parent include those of its descendants. Local measures, such as those of
        documents, have no entry.
        """
        return self._objective.row_counts(self._state)

    @property
    def elbo(self) -> NaturalELBO:
        """The loss for ``numpyro.infer.SVI(fit.model, fit.guide, fit.optim(), fit.elbo)``.

        Its gradient for a closed-form parameter is that parameter's value less its update. It
        refuses a model whose closed forms differ from the fit's, such as a scaled or subsampled
        one. ``SVI`` makes no births or merges.
        """
        return NaturalELBO(self._objective, self._state)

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
        optimizers = {True: optax.sgd(rate), False: other or self._objective.optimizer}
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
        self._require_same_priors()
        layout, program = self._objective.layout, self._program

        def one(state: State, key: Key, _: tuple[()]) -> Arrays:
            keys = Keys(key)
            run = draw_sites(keys(), layout, state, program)[0]
            explicit = {t: s for t, s in layout.structure.label_sites.items() if s in run.latents}
            if explicit:
                labels = {
                    s: (term := run.term(t))
                    .report(term.draw(keys, {}, False))[""]
                    .reshape(run.latents[s].shape)
                    for t, s in explicit.items()
                }
                run = program.run(
                    run.latents | labels, params=layout.constrain(state.learned.params)
                )
            values = run.latents | run.records
            return {n: x for n, x in values.items() if n not in layout.structure.local_sites}

        what, cure = f"Keeping {num_samples:,} draws", "Lower num_samples or the truncation."
        draws = map_in_pieces(partial(one, self._state), rng_key, num_samples, (), what, cure)
        learned = flat_params(layout.constrain(self._state.learned.params))
        return jax.tree.map(jnp.asarray, draws) | {
            name: np.broadcast_to(x, (num_samples, *x.shape)) for name, x in learned.items()
        }

    def save(self, path: PathLike) -> None:
        """Write the fit to a file, which :meth:`NaturalSVI.load` reads.

        The file is a NumPy ``.npz`` archive with no pickles, and holds neither the model nor the
        data. An interrupted save leaves any earlier file at ``path`` whole.

        :param path: where to write the file.
        """
        extras = {"losses": self.losses, "num_rows": self._num_rows}
        storage.write(path, self._state, extras | self._description | self._verdict.arrays())

    def _mean_law(self, name: str) -> tuple[np.ndarray, Family] | None:
        """A root's geometric mean weights and the law of its atoms, if they have closed forms."""
        structure = self._objective.layout.structure
        node = structure.nodes.get(name)
        if node is None or not (node.terms and node.conjugate and node.collapsed):
            return None

        def read(state: State) -> tuple[Array, Family]:
            run = self._objective.centre(state)
            counts = levels.seat(structure, run, state.summaries).counts[name]
            statistics = state.summaries[name].statistics
            law = run.measure(name).flat_family.posterior(statistics)
            weights = jax.nn.softmax(run.process(name).expected_log_weights(counts))
            return weights.reshape(-1, counts.shape[-1]).mean(0), law

        self._require_same_priors()
        return jax.device_get(jit(read)(self._state))
