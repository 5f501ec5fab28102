"""The sampler as two pure functions, of a key or a state and of a problem."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.engines.gibbs.plan import Plan, Settings
from numpyro_bnp.engines.gibbs.start import first_state
from numpyro_bnp.engines.gibbs.state import GibbsState
from numpyro_bnp.engines.gibbs.sweep import Sweep
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.truncation import truncation_binds
from numpyro_bnp.types import Arrays, Key, Scalar


class SweepInfo(NamedTuple):
    binding: Arrays  #: by root or other limit, how far it binds, from 0 to 1
    divergences: Scalar  #: 1 if the NUTS step diverged, and otherwise 0


def _strongly_typed(state: GibbsState) -> GibbsState:
    """Without JAX's weak types, which would make a loop trace the sweep a second time."""

    def strong(x: Array) -> Array:
        return lax.convert_element_type(x, jnp.result_type(x))

    rest = jax.tree.map(strong, state._replace(rng_key=None, data=None))  # type: ignore[arg-type]
    return rest._replace(rng_key=state.rng_key, data=state.data)


@dataclass(frozen=True)
class Gibbs:
    """All that the sampler's steps depend on, other than their arguments."""

    plan: Plan
    settings: Settings
    keep_local: bool
    num_warmup: int
    #: Whether only these steps change the state and the data, as :class:`Sweep` explains.
    undisturbed: bool = True

    def init(self, key: Key, problem: Problem, given: Arrays) -> tuple[GibbsState, Arrays]:
        """A first state with the ``given`` values, and where its densities are not finite."""
        options = self.settings.options
        state, failures = first_state(
            problem.program, self.plan, options, self.keep_local, self.num_warmup, key, given
        )
        return _strongly_typed(state), failures

    def step(self, state: GibbsState, problem: Problem) -> tuple[GibbsState, SweepInfo]:
        sweep = Sweep(problem.program, self.plan, self.settings, state, self.undisturbed)
        state = _strongly_typed(sweep())
        binding = truncation_binds(sweep.run, sweep.sizes)
        for site in self.plan.structure.terms:
            labels = self.plan.structure.labels_of(site, state.labels)
            for name, overran in sweep.run.sampled_term(site).overruns(labels).items():
                binding[name] = overran | binding.get(name, False)  # sites may share a limit
        shares = {
            name: jnp.asarray(share, jnp.float32)
            for name, share in (dict.fromkeys(self.plan.structure.roots, 0) | binding).items()
        }
        return state, SweepInfo(shares, state.diverging.astype(jnp.int32))
