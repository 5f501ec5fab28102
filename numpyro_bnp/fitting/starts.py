"""Starting chains from a variational fit."""

from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.program import Program
from numpyro_bnp.fitting import variational_storage as storage
from numpyro_bnp.fitting.variational_result import VariationalFit
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.types import Arrays, Key


def as_fitted_by(fit: VariationalFit, program: Program) -> Program:
    """The program with the defaults that the fit was made with, and the truncations it raised."""
    if not isinstance(fit, VariationalFit):
        raise ValueError(
            f"init_state must be a NaturalSVI fit, not {type(fit).__name__}. To continue chains, "
            "use checkpoint=."
        )
    return storage.as_stored(program, fit._arrays)


def starting_draws(key: Key, fit: VariationalFit, num_chains: int, structure: Structure) -> Arrays:
    """For each chain, a draw of the latent sites that the fit has a law for."""
    fitted = fit._layout.structure
    ours, theirs = (
        {n: x for n, x in s.latents.items() if n not in s.local_sites} for s in (structure, fitted)
    )
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        name = differing[0]
        raise ValueError(
            f"init_state does not match this model: the latent site {name!r} is "
            f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here. Use the same "
            "model and truncation for both."
        )
    draws = fit.sample_posterior(fold_in(key, num_chains), num_chains)
    return {name: draws[name] for name in ours}
