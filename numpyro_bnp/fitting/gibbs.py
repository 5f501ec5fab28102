"""``fit``: one call from a model to chains that agree. ``load`` reads its result from a file."""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np
from jax import random
from numpyro.util import is_prng_key

from numpyro_bnp.data import checks
from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.fitted import FittedModel
from numpyro_bnp.engines.truncation import raised_in
from numpyro_bnp.fitting.checkpoints import Checkpoint
from numpyro_bnp.fitting.progress import Progress
from numpyro_bnp.fitting.reservoir import Reservoir
from numpyro_bnp.fitting.result import Fit
from numpyro_bnp.fitting.run import ChainLoop
from numpyro_bnp.fitting.starts import as_fitted_by, starting_draws
from numpyro_bnp.fitting.stopping import StoppingRule
from numpyro_bnp.fitting.storage import Stored
from numpyro_bnp.fitting.variational_result import VariationalFit
from numpyro_bnp.ops.keys import split_key
from numpyro_bnp.posterior.mixing import FEWEST_DRAWS
from numpyro_bnp.posterior.tails import warn_of_wild_sites
from numpyro_bnp.runtime import compat
from numpyro_bnp.runtime.archives import PathLike
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Key


def fit(
    key: Key,
    model: Callable[..., object],
    /,
    *args: object,
    num_chains: int = 4,
    num_samples: int = 1000,
    ess: float = 400,
    r_hat: float = 1.01,
    max_sweeps: int | None = None,
    max_seconds: float = 600,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    kernel: AutoGibbs | None = None,
    model_kwargs: Mapping[str, object] | None = None,
    count_compiling: bool = True,
    init_state: VariationalFit | None = None,
) -> Fit:
    """Sample the posterior of a model, and run the chains until they agree.

    The sampler is :class:`~numpyro_bnp.AutoGibbs`. Clusters swap their numbers between draws, so
    agreement is judged on quantities that ignore those numbers: each scalar latent site, each
    measure's number of clusters and each observed site's log likelihood. Each must meet goals for
    the rank-normalised R-hat and the bulk effective sample size of :cite:t:`vehtari2021`, at two
    checks in a row. Latent vectors are not judged, so look at their rows of :meth:`Fit.summary`.

    The chains warm up for 500 sweeps, or for fewer if those would take over 40% of ``max_sweeps``.
    They are checked after ``num_samples`` further sweeps, and again whenever they have grown by
    30%. If the run stops short of its goals, or on Ctrl-C, it gives a
    :class:`~numpyro_bnp.ConvergenceWarning` and returns the draws so far. Print the result to see
    why.

    A measure with no ``truncation=`` starts with 50 atoms. If its last atom is occupied in over 1%
    of the draws, the number is doubled, up to 800, and the chains warm up again from their
    present clusters. A truncation that you give is never changed. An open ``max_duration`` of
    :class:`~numpyro_bnp.HiddenSemiMarkov` is doubled in the same way.

    :param key: a random key, such as ``jax.random.key(0)``. The same key gives the same draws,
        unless the run reaches ``max_seconds``.
    :param model: a NumPyro model, which is called as ``model(*args, **model_kwargs)``.
    :param args: positional arguments of the model, such as the data.
    :param num_chains: the number of chains, each with its own start. They share all the cores of a
        CPU, and are one batch on a GPU, which only a large problem uses.
    :param num_samples: the number of draws kept for each chain. A longer run is thinned to this
        number as it goes.
    :param ess: the least effective sample size to accept, over all the chains. It cannot exceed
        ``num_chains * num_samples``.
    :param r_hat: the greatest R-hat to accept. R-hat compares the spread between the chains with
        that within them, and is near 1 when they agree.
    :param max_sweeps: a limit on the sweeps of each chain, with its warm-up, which gives the same
        draws on a slow machine as on a fast one. The count begins again if a truncation is raised.
        By default there is none.
    :param max_seconds: a limit on the time of this call, as a last resort. It changes nothing until
        it stops the run. It includes compiling, but cannot cut that short.
    :param checkpoint: the path of a file to which the run is saved about every ten seconds, and
        when it stops. If the file exists, the run continues from it, and may have a new
        ``max_sweeps``, ``max_seconds``, ``ess`` or ``r_hat``. It needs a single process. If a write
        fails, the run goes on with a warning. By default nothing is saved.
    :param progress_bar: whether to show the progress. ``TQDM_DISABLE=1`` in the environment also
        turns it off.
    :param kernel: an ``AutoGibbs(model, ...)`` for the same model. By default the sampler has its
        default options, and does not print its plan.
    :param model_kwargs: a dict of keyword arguments of the model. By default there are none.
    :param count_compiling: if false, ``max_seconds`` is the time for warm-up and sampling alone.
    :param init_state: a :class:`~numpyro_bnp.VariationalFit` of the same model, whose raised
        truncations are kept. Each chain starts at its own draw from it. Such chains may agree and
        yet miss a mode. By default each chain starts from a random clustering.
    :return: a :class:`~numpyro_bnp.Fit`, which holds ``num_chains * num_samples`` draws, or fewer
        if the run was stopped early.

    **Example**

    >>> import jax
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> y = np.random.default_rng(0).normal(np.repeat([-10.0, 10.0], [60, 40]))
    >>> base = bnp.families.Normal.from_data(y)
    >>> def model(y):
    ...     G = bnp.measure("G", bnp.DirichletProcess(0.5, base), truncation=10)
    ...     with numpyro.plate("data", len(y)):
    ...         numpyro.sample("y", bnp.Mixture(G), obs=y)
    >>> key = jax.random.key(0)
    >>> fit = bnp.fit(key, model, y, num_samples=200, ess=100, r_hat=1.05, progress_bar=False)
    >>> fit.converged
    True
    >>> fit.get_samples()["G_weights"].shape  # 4 chains of 200 draws, and 10 atoms
    (800, 10)
    """
    if not callable(model) or not isinstance(key, jax.Array | np.ndarray) or not is_prng_key(key):
        raise ValueError("Call fit(key, model, ...), with a key such as jax.random.key(0).")
    if compat.is_tracing():
        raise ValueError("fit decides on the host how long to run, so it cannot be in jit or vmap.")
    checks.require("ess", ess, lambda x: x > 0, "positive")
    checks.require("r_hat", r_hat, lambda x: x > 1, "above 1")
    rule = StoppingRule.up_to(max_sweeps)
    num_chains = checks.size("num_chains", num_chains)
    num_samples = checks.size("num_samples", num_samples, FEWEST_DRAWS)
    if ess > num_chains * num_samples:
        raise ValueError(
            f"ess={ess} is more than the {num_chains * num_samples} draws that would be kept. "
            "Raise num_samples, or lower ess."
        )
    kernel = AutoGibbs(model, verbose=False) if kernel is None else copy.copy(kernel)
    if not isinstance(kernel, AutoGibbs) or kernel.model != model:
        raise ValueError("kernel must be AutoGibbs(model, ...), with the model that fit is given.")
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = random.wrap_key_data(key)
    keys = jit(lambda key: split_key(key, num_chains))(key)
    file = None if checkpoint is None else Checkpoint(checkpoint, keys[0], kernel)

    program, starts = Program(model, args, model_kwargs or {}), None
    if init_state is not None:
        program = as_fitted_by(init_state, program)
        starts = partial(starting_draws, key, init_state, num_chains)
    asked = Progress(num_chains, num_samples, float(ess), float(r_hat), raised_in(program.model))
    loop = ChainLoop(keys, kernel, program, asked, rule, starts=starts, checkpoint=file)
    return loop.run(max_seconds, count_compiling, progress_bar)


def load(
    path: PathLike,
    model: Callable[..., object],
    /,
    *args: object,
    model_kwargs: Mapping[str, object] | None = None,
) -> Fit:
    """Read a fit that :meth:`Fit.save` wrote, or a checkpoint of :func:`~numpyro_bnp.fit`.

    The file holds neither the model nor the data, so pass them as they were passed to
    :func:`~numpyro_bnp.fit`. For a variational fit, use :meth:`NaturalSVI.load`.

    :param path: the file to read.
    :param model: the model that was fitted, with the same priors.
    :param args: the positional arguments that the model was fitted with.
    :param model_kwargs: a dict of the keyword arguments that it was fitted with, if any.
    :return: a :class:`~numpyro_bnp.Fit`.
    :raises ValueError: if the observations, the names of the groups or levels, or any site's
        density at a stored draw differ from those of the fit.
    """
    stored = Stored.read(path)
    program = stored.matched(str(path), Program(model, args, model_kwargs or {}))
    progress, draws = stored.progress, stored.draws
    if stored.chains:
        size = progress.num_samples
        draws = Reservoir.holding(size, progress.spacing, draws, progress.sweeps).draws(size)
    fit = Fit(FittedModel.of(program), draws, progress)
    warn_of_wild_sites(program, fit.get_samples())
    return fit
