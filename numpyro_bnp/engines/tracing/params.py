"""The initial values of a model's params, found without running the rest of it.

A compiled program of the whole model would take the data as constants, even if it did not read
them, and so would serve only one size.
"""

from collections.abc import Callable
from functools import cache, partial

import jax

from numpyro_bnp.data import checks
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Key, PyTree


def first_params(program: Program, key: Key | int = 0) -> dict[str, PyTree]:
    """The initial values of the model's params, which may be random."""
    run = program.run(draw=placeholder, key=key)
    return {name: site["value"] for name, site in run.params.items()}


def _staged(program: Program, *key: jax.ShapeDtypeStruct) -> Staged:
    staged = Staged.of(partial(first_params, program), *key)
    return staged.with_result(staged.code.result, effects=False)


def default_params(program: Program) -> dict[str, PyTree]:
    """:func:`first_params` with no key. Plain numbers need no compiling."""
    staged = _staged(program)
    return staged() if checks.is_traced(staged) else staged.fixed(staged.code.result)


def compiled_params(program: Program) -> Callable[[Key], dict[str, PyTree]]:
    """:func:`first_params` as a compiled function of a key."""
    staged, run = cache(partial(_staged, program)), jit(Staged.__call__)
    return lambda key: run(staged(jax.ShapeDtypeStruct(key.shape, key.dtype)), key)
