"""The result of a variational fit."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax, random

from numpyro_bnp import checks
from numpyro_bnp.infer.program import Keys, Program, Values
from numpyro_bnp.infer.variational import levels, storage
from numpyro_bnp.infer.variational.guide import (
    Guide,
    NaturalELBO,
    draw_sites,
    natural_params,
    to_params,
)
from numpyro_bnp.infer.variational.objective import Objective, family_of
from numpyro_bnp.infer.variational.state import State
from numpyro_bnp.ops.compiled import jit


@dataclass(frozen=True, eq=False)
class VariationalFit:
    """What :meth:`NaturalSVI.run` returns."""

    #: The negative ELBO before each step, including the steps of any fit that this one continued.
    losses: np.ndarray
    _objective: Objective = field(repr=False)
    _state: State = field(repr=False)
    _num_rows: int = field(repr=False)

    @property
    def _program(self) -> Program:
        """The model and its arguments; for streamed data, a sample of the rows."""
        return self._objective.program(None)

    @property
    def params(self) -> dict[str, Any]:
        """The guide's parameters, and the model's own."""
        return to_params(self._objective.layout, self._state)

    @property
    def guide(self) -> Guide:
        """A NumPyro guide, for ``Predictive(model, guide=fit.guide, params=fit.params)``."""
        return Guide(self._program.model, self._objective.layout, self._state)

    @property
    def counts(self) -> Values:
        """By measure, the expected number of rows or words on each atom, shaped as its weights.

        A parent's include those of its descendants. The measures of documents have no entry.
        """
        return self._objective.row_counts(self._state)

    @property
    def elbo(self) -> NaturalELBO:
        """The loss for ``numpyro.infer.SVI(model, fit.guide, fit.optim(), fit.elbo)``."""
        return NaturalELBO(self._objective, self._state)

    def optim(self, rate: Any = 1.0, other: Any = None) -> optax.GradientTransformation:
        """The optimiser to go with :attr:`elbo`.

        :param rate: the size of the natural-gradient steps, or a schedule of sizes, at most 1.
        :param other: an Optax optimiser for the other parameters; the fit's by default.
        """
        natural = natural_params(self._state.summaries, self._state.concentrations).keys()
        optimizers = {True: optax.sgd(rate), False: other or self._objective.optimizer}
        return optax.multi_transform(optimizers, lambda params: {n: n in natural for n in params})

    def sample_posterior(self, rng_key: Array, num_samples: int = 1000) -> Values:
        """Independent draws, with the keys and shapes of ``MCMC.get_samples``.

        The weights of documents are left out: ``sample_local`` draws them.
        """
        num_samples = checks.size("num_samples", num_samples)
        layout, program = self._objective.layout, self._program

        def one(state: State, key: Array) -> Values:
            keys = Keys(key)
            run = draw_sites(keys(), layout, state, program)[0]
            explicit = {t: s for t, s in layout.structure.label_sites.items() if s in run.latents}
            if explicit:
                labels = {
                    s: run.term(t).draw_labels(keys()).reshape(run.latents[s].shape)
                    for t, s in explicit.items()
                }
                run = program.run(
                    run.latents | labels, params=layout.constrain(state.learned.params)
                )
            values = run.latents | run.records
            return {n: x for n, x in values.items() if n not in layout.structure.local_sites}

        draw = jit(lambda state, keys: lax.map(lambda key: one(state, key), keys))
        return draw(self._state, random.split(rng_key, num_samples))

    def save(self, path: storage.PathLike) -> None:
        """Write the fit for :meth:`NaturalSVI.load`. An interrupted save leaves ``path`` whole."""
        extras = {"losses": self.losses, "num_rows": self._num_rows}
        storage.write(path, self._state, extras | self._priors())

    def _mean_topics(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """A root's geometric mean weights and its mean topics, if they have closed forms."""
        structure = self._objective.layout.structure
        node = structure.nodes.get(name)
        if node is None or not (node.topical and node.conjugate and node.collapsed):
            return None

        def read(state: State) -> tuple[Array, Array]:
            run = self._objective.centre(state)
            counts = levels.seat(structure, run, state.summaries).counts[name]
            statistics = state.summaries[name].statistics
            law: Any = run.measure(name).flat_family.posterior(statistics)
            weights = jax.nn.softmax(run.process(name).expected_log_weights(counts))
            return weights.reshape(-1, counts.shape[-1]).mean(0), law.concentration

        shares, counts = (np.asarray(x, float) for x in jit(read)(self._state))
        return shares, counts / counts.sum(1, keepdims=True)

    def _priors(self) -> Values:
        """The parameters of each process and family, without which the statistics mean nothing."""

        def read(state: State) -> Values:
            run = self._objective.centre(state)
            parts = [
                (name, part)
                for name in run.messages
                for part in (run.process(name), family_of(run, name))
            ]
            return {
                f"prior:{name}:{type(part).__name__}:{field}": getattr(part, field)
                for name, part in parts
                if part is not None
                for field in part.event_dims
            }

        return jit(read)(self._state)
