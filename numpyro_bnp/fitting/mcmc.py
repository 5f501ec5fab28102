"""Reading the model, the data and the statistics of NumPyro's own ``MCMC``."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import HMC, MCMC

from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.posterior.fingerprint import require_same
from numpyro_bnp.runtime import compat
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays


def knows_its_model(fit: object) -> bool:
    return isinstance(fit, MCMC) and getattr(fit.sampler, "model", None) is not None


def extra_fields(mcmc: MCMC) -> dict[str, Any]:
    """The sampler's statistics by chain, without those of a NUTS step that was never taken."""
    fields = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    if isinstance(kernel := mcmc.sampler, AutoGibbs) and kernel.plan and not kernel.plan.nuts:
        return {name: x for name, x in fields.items() if name not in ("accept_prob", "num_steps")}
    return fields


def _require_same_energy(mcmc: MCMC, program: Program) -> None:
    """Refuse a model or data that have changed since NUTS ran.

    NUTS keeps no copy of its data, but it records the log density of its last draw, which must
    still be the same.
    """
    last = mcmc.last_state.z, mcmc.last_state.potential_energy
    position, then = jax.tree.map(lambda x: x[0], last) if jnp.ndim(last[1]) else last

    def energy(position: Arrays) -> Array:
        run = program.run({}, position, draw=placeholder)
        if run.latents.keys() != position.keys():  # it summed out discrete sites
            return then
        parts = *map(run.log_prob, run.sites), *run.log_jacobians.values()
        return -sum(map(jnp.sum, parts), jnp.zeros(()))

    now = jit(energy)(position)
    cure = "Restore them, and change only copies."
    require_same("The run of NUTS", {"energy:last": then}, {"energy:last": now}, cure)


def program_for(mcmc: MCMC, args: tuple[object, ...], kwargs: dict[str, object]) -> Program:
    """The model with these arguments, or else with its data as they were fitted."""
    fitted = Program(mcmc.sampler.model, *compat.arguments_of(mcmc))
    if args or kwargs:
        return fitted.with_arguments(args, kwargs)
    if isinstance(mcmc.sampler, AutoGibbs):
        return mcmc.sampler._as_fitted(fitted)
    if isinstance(mcmc.sampler, HMC):
        _require_same_energy(mcmc, fitted.uncached())
    return fitted
