"""How the estimator fits its model: which engine runs, for how long, and what is kept of it."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_bnp.core.table import Table
from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.families.learned_covariance import LearnedCovariance
from numpyro_bnp.fitting import ConvergenceWarning, NaturalSVI
from numpyro_bnp.fitting.progress import Progress
from numpyro_bnp.fitting.run import ChainLoop
from numpyro_bnp.fitting.stopping import StoppingRule
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.posterior.clustering import Clustering
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.labelling import Labelled, draws_to_label
from numpyro_bnp.posterior.mixing import FEWEST_DRAWS
from numpyro_bnp.runtime import memory, notices
from numpyro_bnp.types import Key, PyTree

Samples = dict[str, np.ndarray]

# The estimator should answer within about a minute, and these numbers trade accuracy for that.

# Gibbs takes a table up to this many rows, and up to this many rows times the square of its number
# of columns. On larger ones, the work that it is allowed buys too few sweeps for chains to agree.
_MOST_GIBBS_ROWS, _MOST_GIBBS_SIZE = 3000, 500_000
# The chains run until they meet these goals, which suit a clustering. ``bnp.fit`` asks for more.
_CHAINS, _ESS, _R_HAT = 4, 100, 1.05
# By default the chains stop after this much work, which takes two cores about 20 seconds. Even on
# a large table they take enough sweeps to leave their random start.
_GIBBS_WORK, _LEAST_SWEEPS = 330_000_000, 50
# By default it keeps 1,000 draws, or as many as fit in 128 MB, since a pickle holds them all.
_DRAWS, _BYTES_OF_DRAWS = 1000, 2**27
# A variational fit takes up to 300 steps. Beyond 50,000 rows each takes a minibatch, so that the
# time stops growing with the table.
_STEPS, _BATCH_SIZE, _MOST_ROWS_IN_A_STEP = 300, 4096, 50_000


def engine_for(table: Table) -> str:
    rows, columns = table.shape
    small = rows <= _MOST_GIBBS_ROWS and rows * columns**2 <= _MOST_GIBBS_SIZE
    return "gibbs" if small else "variational"


def affordable_sweeps(base: Any, table: Table) -> int:
    """The default limit on the sweeps, from a rough count of the work in one.

    A row costs a fixed amount, plus the square of the number of correlated columns, plus a little
    for each other column or level. The clusters' own parameters cost as much as 500 rows. Gaps make
    a sweep about three times as dear, but the chains need no fewer for that, so they do not count.
    """
    parts = zip(base.blocks, base.parts, strict=True)
    correlated = sum(len(b.places) for b, part in parts if isinstance(part, LearnedCovariance))
    others = sum(len(column.levels) or 1 for column in table.schema) - correlated
    work_of_a_row = 45 + correlated**2 + 4 * others
    work = (len(table) + 500) * work_of_a_row
    return max(_GIBBS_WORK // work, _LEAST_SWEEPS)


def _affordable_draws(program: Program) -> int:
    """The default number of draws from a variational fit, whose model has its last truncation."""

    def draw() -> PyTree:
        run = program.run(draw=placeholder)
        return run.latents, run.records

    fitting = _BYTES_OF_DRAWS // memory.num_bytes(jax.eval_shape(draw))
    return min(max(fitting, FEWEST_DRAWS * _CHAINS), _DRAWS)


def draw_by_gibbs(
    key: Key,
    program: Program,
    num_samples: int | None,
    max_sweeps: int | None,
    max_seconds: float | None,
    verbose: bool,
) -> tuple[Samples, bool]:
    """The draws, and whether the chains agreed."""
    length = max(math.ceil((num_samples or _DRAWS) / _CHAINS), FEWEST_DRAWS)
    loop = ChainLoop(
        split_key(key, _CHAINS),
        AutoGibbs(program.model, verbose=False),
        program,
        Progress(_CHAINS, length, min(_ESS, length), _R_HAT),
        StoppingRule.up_to(max_sweeps),
        max_bytes=_BYTES_OF_DRAWS if num_samples is None else math.inf,
    )
    seconds = math.inf if max_seconds is None else max_seconds
    result = loop.run(seconds, count_compiling=False, progress_bar=verbose)
    if result.interrupted:  # a search over many fits must stop too
        raise KeyboardInterrupt
    return result.get_samples(), result.converged


def draw_by_variational_fit(
    key: Key, program: Program, num_samples: int | None, verbose: bool
) -> tuple[Samples, bool]:
    """The draws, and whether the fit stopped changing."""
    (table,), (key, draw_key) = program.args, split_key(key)
    batch_size = _BATCH_SIZE if len(table) > _MOST_ROWS_IN_A_STEP else None
    result = NaturalSVI(program.model, batch_size, verbose=False).run(
        key, _STEPS, table, progress_bar=verbose
    )
    if result.interrupted:
        raise KeyboardInterrupt
    if not result.converged:
        notices.warn(
            f"The variational fit was still changing after {_STEPS} steps. For more, run "
            "NaturalSVI on this estimator's model_ and table_.",
            ConvergenceWarning,
        )
    size = num_samples or _affordable_draws(replace(program, model=result.model))
    return jax.device_get(result.sample_posterior(draw_key, size)), result.converged


def probabilities(found: Clustering, program: Program) -> np.ndarray:
    """Each row's probability of each cluster, given that it is in one of them."""
    draws = Draws(program, found._fit[1], verified=True)
    probs = found._memberships(draws)[:, :-1].astype(float)
    probs += 1e-300 * found.weights.mean(0)  # for a row that is far from every cluster
    probs /= probs.sum(1, keepdims=True)
    return probs


def clustering(key: Key, program: Program, samples: Samples) -> Clustering:
    """The clustering in which each row is in its most probable cluster, as ``predict`` finds it.

    A cluster of the point partition that is no row's most probable one is given up, and the atoms
    are matched anew to those that remain.
    """
    step = math.ceil(len(samples["G_weights"]) / draws_to_label(len(program.args[0])))
    some = samples if step == 1 else {name: x[::step] for name, x in samples.items()}
    drawn = Labelled.draw(Draws(program, some, verified=True), key)
    labels = drawn.point_partition("vi")
    while True:
        found = Clustering._of(drawn, labels)
        used, labels = np.unique(probabilities(found, program).argmax(1), return_inverse=True)
        if len(used) == len(found):
            return found._relabelled(labels)
