"""A rough measure of one pass over a model's data, by which ``runtime/placement.py`` chooses."""

import math

import jax
import numpy as np

from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.data.shards import is_leaf, is_sharded
from numpyro_bnp.engines.program import Program
from numpyro_bnp.runtime.placement import count_numbers

#: A random draw or a special function takes about as long as scoring this many numbers.
WORK_OF_A_DRAW = 16
#: A converged run of Gibbs takes this many sweeps or more.
USUAL_SWEEPS = 2000


def work_of(program: Program, batch_size: int | None = None) -> float:
    """Each number of a likelihood is scored under each atom, and each other site is drawn or scored
    once. Params are taken to be a network that each row passes through.

    The square of the states in a sequence is left out. An accelerator needs many more launches for
    a sequence, so it gains from about the same number of steps as it does of independent rows.

    :param batch_size: how many rows, documents or sequences the pass takes, if not all.
    """
    if any(map(is_sharded, jax.tree.leaves((program.args, dict(program.kwargs)), is_leaf))):
        return math.inf
    run = program.outline
    params = count_numbers([site["value"] for site in run.params.values()])
    work = 0.0
    for name, site in run.sites.items():
        fn, numbers = run.fn(name), count_numbers(site["value"])
        own = numbers * (fn.measure.truncation if isinstance(fn, Likelihood) else WORK_OF_A_DRAW)
        if name not in run.latents:
            length = max(math.prod(np.shape(site["value"])[:1]), 1)
            own = (own + length * params) * min(batch_size or length, length) / length
        work += own
    return work
