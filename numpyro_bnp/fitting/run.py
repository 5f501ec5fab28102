"""Running chains until they agree.

After a warm-up, the chains are checked each time that they have grown by a fixed factor. A run that
stopped at the first check to pass would favour lucky moments, so the next check must pass too.

Every decision counts sweeps. The clock only paces the calls and the checkpoints, and stops a run.
"""

import copy
import math
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jax import random
from numpyro.util import is_prng_key

from numpyro_bnp.core import checks, compat, memory
from numpyro_bnp.core.archives import PathLike
from numpyro_bnp.core.types import Arrays, Key
from numpyro_bnp.engines.frozen import frozen
from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.gibbs.chains import Chains, Draw
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.snapshot import Snapshot
from numpyro_bnp.engines.truncation import raised, warn_if_truncated
from numpyro_bnp.engines.variational import Approximation
from numpyro_bnp.fitting.diagnosis import ConvergenceWarning, Diagnosis, Mixing, watched
from numpyro_bnp.fitting.progress import Bar, Progress, now
from numpyro_bnp.fitting.reservoir import Reservoir
from numpyro_bnp.fitting.result import Fit, first_draw, with_truncations
from numpyro_bnp.fitting.starts import as_fitted_by, starting_draws
from numpyro_bnp.fitting.storage import Fingerprint, Stored
from numpyro_bnp.models.hsmm.term import SegmentTerm
from numpyro_bnp.ops import threefry
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.sequences import warn_if_overrun
from numpyro_bnp.posterior.tails import warn_of_wild_sites

# The first warm-up has this many sweeps, unless they would take more than this share of max_sweeps.
_WARM_UP, _WARM_UP_SHARE = 500, 0.4
# Chains whose R-hat is above this, after four times the warm-up, get a warm-up four times as long.
_FAR_APART, _LONGEST_WARM_UP = 1.1, 8000
_GROWTH, _PASSES = 1.3, 2
# ArviZ's effective sample size can differ from ours by a percent or two, so aim a little higher.
_ESS_MARGIN = 1.03
# The chains return to Python about this often, and a checkpoint is written at most this often.
_CALL_SECONDS, _CHECKPOINT_SECONDS = 0.3, 10.0


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Only the main thread ever receives it."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    received = []
    previous = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)


class _Run:
    """One call of :func:`fit`. It starts afresh whenever it raises a truncation."""

    def __init__(
        self,
        key: Key,
        kernel: AutoGibbs,
        program: Program,
        progress: Progress,
        bar: Bar,
        given: Arrays,
    ) -> None:
        self.given, self.given_truncations = given, dict(progress.truncations)
        self.kernel, self.program, self.progress, self.bar = kernel, program, progress, bar
        self.keys, self.began = threefry.split(key, progress.num_chains), now()
        self.reservoir, self.pace = Reservoir(progress.num_samples), math.inf
        self.fingerprint: Fingerprint | None = None
        self.writable = True  #: whether the last attempt to write the checkpoint worked
        self.running = False  #: whether the chains are those that made the reservoir's draws
        #: The draws from before the last fresh start, for if it is stopped before it has better.
        self.earlier: tuple[Draw, Progress] | None = None

    def __call__(
        self,
        max_sweeps: float,
        max_seconds: float,
        count_compiling: bool,
        checkpoint: PathLike | None,
    ) -> Fit:
        self.max_sweeps, self.count_compiling = max_sweeps, count_compiling
        self.first_warm_up = max(int(min(_WARM_UP, _WARM_UP_SHARE * max_sweeps)), 1)
        self.deadline, self.checkpoint = self.began + max_seconds, checkpoint
        stored = self._read_checkpoint()
        try:
            while not self.progress.outcome:
                with closing(self._plan()) as self.chains:
                    self._start(stored)
                    self._run()
                stored = None
                if now() >= self.deadline:  # before compiling for a raised truncation
                    self.progress.outcome = self.progress.outcome or "time"
        except KeyboardInterrupt:
            if not (self.reservoir or self.earlier):
                raise
            self.progress.outcome = self.progress.outcome or "interrupted"
        if self.reservoir and self.running:
            self._write_checkpoint()
        if self.earlier and (self.progress.warming or not self.reservoir):
            draws, progress = self.earlier
            progress = replace(progress, outcome=self.progress.outcome)
        else:
            draws, progress = self.reservoir.draws(self.progress.num_samples), self.progress
        return Fit(Snapshot.of(with_truncations(self.program, progress)), draws, progress)

    # Starting, and starting again.

    def _plan(self) -> Chains:
        self.bar.show("compiling", 0)
        self.planned, self.running = now(), False
        # Draws with fewer atoms cannot start the chains of a raised truncation.
        if self.progress.truncations != self.given_truncations:
            self.given = {}
        program = with_truncations(self.program, self.progress)
        return Chains(self.kernel, program, self.keys, self.given)

    def _require_room(self) -> None:
        size, chains = self.progress.num_samples, self.progress.num_chains
        needed = 3 * size * chains * self.chains.draw_bytes  # the reservoir, and the result
        what, cure = f"Keeping {size * chains:,} draws", "Lower num_samples or the truncation."
        memory.require(what, needed, cure)

    def _start(self, stored: Stored | None) -> None:
        chains, progress = self.chains, self.progress
        chains.compile(self._require_room)
        progress.compile_seconds += (seconds := now() - self.planned)
        if not self.count_compiling:
            self.deadline += seconds
        self.pace, self.fingerprint, self.written = math.inf, None, now()
        if stored:
            if stored.chains.keys() != chains.arrays().keys():
                raise ValueError(
                    f"The checkpoint {self.checkpoint} is from a release or a device with other "
                    "moves, so it cannot continue. Open it with load, and use another file here."
                )
            chains.restore(stored.chains)
            self.running = True
            return
        progress.from_variational_fit = bool(self.given)
        structure = chains.plan.structure
        owned = {
            s for node in structure.nodes.values() for s in node.weight_sites + node.atom_sites
        }
        owned |= {*structure.label_sites.values(), *structure.local_sites}
        claimed = (site for sites in chains.plan.claimed.values() for site in sites)
        of_bases = (site for node in structure.nodes.values() for site in node.base_sites)
        owned |= {site for site in (*claimed, *of_bases) if "_raw_" in site}
        progress.scalars = [name for name, shape in structure.latents.items() if not shape]
        for name, node in structure.nodes.items():
            progress.scalars += [
                f"{name}_{end}" for end in node.process.label_free if len(node.shape) == 1
            ]
        progress.shown = [n for n, shape in structure.latents.items() if shape and n not in owned]
        chains.set_warm_up(self.first_warm_up)
        self._begin_stage(self.first_warm_up)
        self.running = True

    def _begin_stage(self, warm_up: int | None) -> None:
        """Begin a warm-up of this length, or else the sampling."""
        progress = self.progress
        if self.reservoir and not (self.earlier and progress.warming):
            self.earlier = self.reservoir.draws(progress.num_samples), copy.deepcopy(progress)
        progress.warming, progress.warm_up = warm_up is not None, warm_up or progress.warm_up
        progress.earlier_sweeps += progress.sweeps
        progress.sweeps = progress.passes = progress.divergences = 0
        progress.next_check, progress.spacing = warm_up or progress.num_samples, 1
        self.reservoir = Reservoir(progress.num_samples)

    # Advancing.

    @property
    def _sweeps_left(self) -> float:
        return self.max_sweeps - self.progress.earlier_sweeps - self.progress.sweeps

    def _run(self) -> None:
        """Go on until there is an outcome, or a truncation has been raised."""
        progress = self.progress
        while not progress.outcome:
            if progress.sweeps < progress.next_check and self._sweeps_left > 0:
                self._advance()
            elif self.reservoir and self._raise_truncations():
                return
            elif progress.sweeps >= progress.next_check:
                self._check()
            else:
                progress.outcome = "sweeps"
            if progress.outcome:
                return
            if now() >= self.deadline and self.reservoir and progress.sweeps < progress.next_check:
                progress.outcome = "time"
            elif self.reservoir and now() - self.written > _CHECKPOINT_SECONDS:
                self._write_checkpoint()

    def _advance(self) -> None:
        progress, reservoir, began = self.progress, self.reservoir, now()
        due = min(progress.next_check - progress.sweeps, self._sweeps_left)
        most = int(min(max(_CALL_SECONDS / self.pace, 1), due))
        gap = reservoir.spacing - progress.sweeps % reservoir.spacing
        count, spacing = 1, min(gap, most)
        if spacing == reservoir.spacing:
            count = min(most // spacing, reservoir.room, self.chains.block_size)
        states, block, divergences = self.chains.advance(count, spacing)
        with _uninterrupted():
            self.chains.states = states
            progress.sweeps += count * spacing
            progress.divergences += divergences
            if progress.sweeps % reservoir.spacing == 0:
                reservoir.add(block, progress.sweeps)
            progress.spacing = reservoir.spacing
        progress.seconds += (seconds := now() - began)
        self.pace = max(seconds, 1e-6) / (count * spacing)
        if not all(np.isfinite(x).all() for x in watched(block, progress.scalars).values()):
            progress.outcome = "" if progress.warming else "not finite"
        if progress.warming:
            self.bar.show("warming up", progress.sweeps / progress.warm_up)

    def _raise_truncations(self) -> bool:
        """Whether the run must start afresh, with more atoms."""
        progress, draws = self.progress, self.reservoir.draws(self.progress.num_samples)
        if larger := raised(with_truncations(self.program, progress), draws.binding):
            with _uninterrupted():
                self._begin_stage(self.first_warm_up)
                progress.truncations |= larger
                progress.earlier_sweeps = 0
        return bool(larger)

    def _check(self) -> None:
        """Judge the chains, and decide what comes next."""
        progress, draws = self.progress, self.reservoir.draws(self.progress.num_samples)
        goal = Mixing(progress.r_hat, min(progress.ess * _ESS_MARGIN, _total(progress)))
        found = Diagnosis.of(watched(draws, progress.scalars), goal)
        longer = 4 * progress.warm_up
        with _uninterrupted():
            if progress.warming:
                self._begin_stage(None)
                self.bar.show("sampling", 0)
                return
            text = f"sampling: ESS {found.ess:.0f} of {progress.ess:.0f}, R-hat {found.r_hat:.3f}"
            self.bar.show(text, found.ess / progress.ess)
            progress.passes = progress.passes + 1 if found.met else 0
            progress.next_check = math.ceil(_GROWTH * progress.sweeps)
            if progress.passes == _PASSES:
                progress.outcome = "converged"
            elif found.r_hat > _FAR_APART and longer <= min(progress.sweeps, _LONGEST_WARM_UP):
                if longer <= _WARM_UP_SHARE * self._sweeps_left:
                    self.chains.set_warm_up(longer, anew=True)
                    self._begin_stage(longer)

    # Checkpoints.

    def _origin(self) -> str:
        settings = self.kernel._settings
        options = {
            n: sorted(x) if isinstance(x, frozenset) else x for n, x in settings.options.items()
        }
        tuning = settings.target_accept_prob, settings.max_tree_depth, self.kernel._keep_local
        own = list(settings.updates), [move.name for move in settings.moves], jax.enable_x64.value
        return f"{np.asarray(random.key_data(self.keys[0]))} {options} {tuning} {own}"

    def _read_checkpoint(self) -> Stored | None:
        if self.checkpoint is None:
            return None
        if not os.access(folder := Path(self.checkpoint).resolve().parent, os.W_OK):
            raise ValueError(f"checkpoint= needs a folder that can be written to, not {folder}.")
        if not Path(self.checkpoint).exists():
            return None
        stored, ours = Stored.read(self.checkpoint), self.progress
        what, theirs = f"The checkpoint {self.checkpoint}", stored.progress
        if not stored.chains:
            raise ValueError(f"{what} is a saved fit, which cannot continue. Open it with load.")
        for name in "num_chains", "num_samples":
            if getattr(ours, name) != getattr(theirs, name):
                raise ValueError(f"{what} has {name}={getattr(theirs, name)}. Pass the same.")
        self.program = stored.program(self.program)
        stored.fingerprint.require(what, with_truncations(self.program, theirs))
        if stored.origin != self._origin():
            raise ValueError(
                f"{what} is from a run with another key, kernel or precision. Use the same, or for "
                "a new fit use another file."
            )
        if (ours.ess, ours.r_hat) != (theirs.ess, theirs.r_hat):
            theirs.ess, theirs.r_hat, theirs.passes = ours.ess, ours.r_hat, 0
        theirs.outcome = "converged" * (theirs.passes == _PASSES)
        size = theirs.num_samples
        self.reservoir = Reservoir.holding(size, theirs.spacing, stored.draws, theirs.sweeps)
        self.progress = theirs
        return stored

    def _write_checkpoint(self) -> None:
        began = now()
        if self.checkpoint is not None:
            draws, chains = self.reservoir.draws(), self.chains
            self.fingerprint = self.fingerprint or Fingerprint.of(chains.program, first_draw(draws))
            stored = Stored(self.progress, draws, self.fingerprint, chains.arrays(), self._origin())
            try:
                stored.write(self.checkpoint)
                self.writable = True
            except OSError as error:
                if self.writable:
                    warnings.warn(
                        f"The checkpoint {self.checkpoint} could not be written ({error}). The run "
                        "is not lost, but save its result somewhere else.",
                        stacklevel=2,
                    )
                self.writable = False
        self.written = now() + 5 * (now() - began)  # so that writing takes little of the time


def _total(progress: Progress) -> int:
    return progress.num_chains * progress.num_samples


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
    init_state: Approximation | None = None,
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
    of the draws, the number is doubled, up to 800, and the run starts again. A truncation that you
    give is never changed.

    :param key: a random key, such as ``jax.random.key(0)``. The same key gives the same draws,
        unless the run reaches ``max_seconds``.
    :param model: a NumPyro model, which is called as ``model(*args, **model_kwargs)``.
    :param args: positional arguments of the model, such as the data.
    :param num_chains: the number of chains, each with its own start. They share all the cores of a
        CPU, and are one batch on a GPU.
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
        truncations are kept. Each chain starts at its own draw from it, unless one must rise again.
        Such chains may agree and yet miss a mode. By default each chain starts from a random
        clustering.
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
    checks.require("max_seconds", max_seconds, lambda x: x > 0, "positive")
    budget = math.inf if max_sweeps is None else checks.size("max_sweeps", max_sweeps)
    sizes = checks.size("num_chains", num_chains), checks.size("num_samples", num_samples, 4)
    progress = Progress(*sizes, float(ess), float(r_hat))
    if ess > _total(progress):
        raise ValueError(
            f"ess={ess} is more than the {_total(progress)} draws that would be kept. Raise "
            "num_samples, or lower ess."
        )
    kernel = AutoGibbs(model, verbose=False) if kernel is None else copy.copy(kernel)
    if not isinstance(kernel, AutoGibbs) or kernel.model != model:
        raise ValueError("kernel must be AutoGibbs(model, ...), with the model that fit is given.")
    if checkpoint is not None and jax.process_count() > 1:
        raise ValueError("checkpoint= works in one process only. Leave it out.")
    key = (
        key if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else random.wrap_key_data(key)
    )
    program = frozen(Program(model, args, model_kwargs or {}))
    given = Arrays()
    if init_state is not None:
        program, progress.truncations = as_fitted_by(init_state, program)
        given = starting_draws(key, init_state, with_truncations(program, progress), num_chains)
    with closing(Bar(progress_bar)) as bar:
        run = _Run(key, kernel, program, progress, bar, given)
        result = run(budget, min(max_seconds, 1e9), count_compiling, checkpoint)
    for problem in result._verdict() * (not result.converged), result._divergences():
        if problem:
            warnings.warn(problem, ConvergenceWarning, stacklevel=2)
    warn_if_truncated(result._draws.binding)
    warn_of_wild_sites(result._data.program, result.get_samples())
    kinds = kernel.plan.structure.term_types.values() if kernel.plan else ()
    if any(issubclass(kind, SegmentTerm) for kind in kinds):
        warn_if_overrun(Draws(result._data.program, result.get_samples()))
    return result
