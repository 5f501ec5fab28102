"""``NaturalSVI``: one call from a model to a variational fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import optax

from numpyro_bnp.core.protocols.proposals import Proposer
from numpyro_bnp.data import checks
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.truncation import warn_if_truncated
from numpyro_bnp.engines.variational.ascent import NonFiniteStep, host_seed
from numpyro_bnp.engines.variational.loop import Loop, Trajectory
from numpyro_bnp.engines.variational.state import Layout, param_constraints
from numpyro_bnp.engines.variational.stepper import Stepper
from numpyro_bnp.engines.variational.streams import make_source
from numpyro_bnp.engines.variational.verdict import Verdict
from numpyro_bnp.fitting import variational_storage as storage
from numpyro_bnp.fitting.variational_result import VariationalFit
from numpyro_bnp.ops.keys import fold_in
from numpyro_bnp.runtime import notices, policy
from numpyro_bnp.runtime.archives import PathLike
from numpyro_bnp.types import Key


def _result(stepper: Stepper, run: Trajectory, verdict: Verdict, num_rows: int) -> VariationalFit:
    source, state = stepper.source, stepper.widened(run.state)
    layout = replace(stepper.layout, structure=source.problem.true_structure)
    counts = storage.with_groups(stepper.counts(state), layout.structure)
    state = storage.state_with_groups(state, layout.structure)
    losses, data = np.array(run.losses, float), source.fitted_model()
    return VariationalFit(losses, counts, layout, state, verdict, data, num_rows, source.keeps_rows)


def _resume(loop: Loop, key: Key, fit: VariationalFit) -> Trajectory:
    """Go on from an earlier fit, which may have had other rows."""
    source = loop.source
    state = storage.restored("init_state", fit._arrays | fit._fingerprint, loop.stepper)
    then, now = fit._data.fingerprint, source.fitted_model().fingerprint
    same_rows = source.size == fit._num_rows and all(then.get(n) == now[n] for n in source.observed)
    state = loop.stepper.rescale(state, source.size / max(fit._num_rows, 1))
    return loop.finish(key, state, list(fit.losses), rows_are_new=not same_rows)


class NaturalSVI:
    r"""Variational inference, with closed-form natural-gradient steps wherever the model allows.

    It seeks the distribution :math:`q` of the latent sites :math:`\theta` and the labels :math:`z`
    that maximises the evidence lower bound (ELBO) for the data :math:`y`,

    .. math::

        \mathrm{E}_q[\log p(y, z, \theta) - \log q(z, \theta)] \le \log p(y).

    The loss is the negative of that bound. A step on all the rows is the coordinate ascent of
    :cite:t:`blei2006`, and a step on a minibatch is the stochastic variational inference of
    :cite:t:`hoffman2013`. Sites with no closed form get independent normal distributions in
    unconstrained space, which are fitted by gradients. Between steps, birth and merge moves, like
    those of :cite:t:`hughes2013`, change the number of clusters. Hierarchies, topic models,
    sequences and spatial processes take approximate steps, and their loss is not a bound.

    A measure with no ``truncation=`` starts with 50 atoms. If under a fifth of them end up empty,
    or the last one holds a row with a probability over 0.01, their number is doubled, up to 800.
    The fit goes on from its present clusters, unless a fresh start with those atoms does better.
    A truncation that you give is never changed.

    The result describes one mode, and its intervals are usually too narrow. Where clusters overlap
    and the rows are few, it prefers fewer clusters than the posterior does. Discrete latent sites
    of your own are refused.

    :param model: a NumPyro model.
    :param batch_size: the number of rows, documents or sequences in a step. By default a step is a
        pass over all of them, or for a :class:`~numpyro_bnp.Stream` takes as many rows as its first
        piece has. With a batch size, a ``np.memmap`` argument stays on the host, and every argument
        with as many rows is sliced with it.
    :param optimizer: an Optax optimiser for the sites and params that have no closed form. The
        default is Adam, with a step size that decays from 0.05. A line search sees the loss at one
        draw of the noise.
    :param num_restarts: how many starts to try. The one with the highest ELBO is kept, and the fit
        says whether the others agree with it.
    :param moves: whether to try births, merges, deletions and reordering of clusters; or a list of
        your own instances of :class:`~numpyro_bnp.protocols.Proposer`, to try as well as those.
    :param tolerance: a fit with no noise, which has full batches and closed forms alone, stops once
        a step gains less than this many nats for each row and no move helps. 0 turns that off.
    :param patience: a noisy fit, which has minibatches or gradients, stops once the mean loss of
        this many steps gains less than the tolerance over the same number of steps before them. By
        default it takes all its steps.
    :param verbose: whether to print the plan, which says how each site is updated, and why any gets
        gradients in place of a closed form. It is also kept as :attr:`plan`.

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
    >>> fit = bnp.NaturalSVI(model, verbose=False).run(key, 50, y, progress_bar=False)
    >>> fit.converged
    True
    >>> fit.sample_posterior(key, 50)["G_weights"].shape
    (50, 10)
    """

    def __init__(
        self,
        model: Model,
        batch_size: int | None = None,
        *,
        optimizer: optax.GradientTransformation | None = None,
        num_restarts: int = 1,
        moves: bool | Sequence[Proposer] = True,
        tolerance: float = 1e-5,
        patience: int | None = None,
        verbose: bool = True,
    ) -> None:
        if optimizer is not None:
            if isinstance(optimizer, optax.MultiSteps):
                optimizer = optimizer.gradient_transformation()
            if not isinstance(optimizer, optax.GradientTransformation):
                raise ValueError("optimizer must be an Optax optimiser, such as optax.adam(0.01).")
        checks.require("tolerance", tolerance, lambda t: t >= 0, "zero or more")
        if isinstance(moves, Sequence) and not all(isinstance(x, Proposer) for x in moves):
            raise ValueError(f"moves must be a bool or a list of protocols.Proposer, not {moves}.")
        self.model, self.moves, self.tolerance = model, moves, tolerance
        self.batch_size = None if batch_size is None else checks.size("batch_size", batch_size)
        self.optimizer = optimizer
        self.num_restarts = checks.size("num_restarts", num_restarts)
        self.patience = None if patience is None else checks.size("patience", patience)
        self._verbose = verbose
        #: The update of each site, once a run has begun.
        self.plan: Layout | None = None

    def _prepare(
        self, program: Program, num_steps: int | None = None, seed: Sequence[int] = ()
    ) -> Stepper:
        has_own_moves = isinstance(self.moves, Sequence) and self.moves  # which would see padding
        source = make_source(program, self.batch_size, num_steps, list(seed), not has_own_moves)
        with policy.impose(source.placed):
            constraints = param_constraints(source.program)
            layout = Layout.make(source.structure, constraints, self.moves, self.optimizer)
            return Stepper(source, layout)

    def run(
        self,
        rng_key: Key,
        num_steps: int,
        /,
        *args: object,
        progress_bar: bool = True,
        init_state: VariationalFit | None = None,
        **kwargs: object,
    ) -> VariationalFit:
        """Fit the model to data.

        Print the result to see whether it converged: a run that merely uses up its steps gives no
        warning. Ctrl-C ends the run with a warning, and returns the fit so far.

        :param rng_key: a random key, such as ``jax.random.key(0)``.
        :param num_steps: the most steps to take. With 0, the result is the starting point.
        :param args: positional arguments of the model, such as the data. A
            :class:`~numpyro_bnp.Stream` may stand in for the data.
        :param progress_bar: whether to show the progress. ``TQDM_DISABLE=1`` in the environment
            also turns it off.
        :param init_state: an earlier fit of the same model, to be continued with no restarts. It
            keeps any truncations that it raised. On other rows, its clusters compete once with a
            fresh start. By default a mixture starts from as many k-means++ clusters
            :cite:p:`arthur2007` as it has atoms.
        :param kwargs: keyword arguments of the model.
        :return: a :class:`~numpyro_bnp.VariationalFit`.
        :raises FloatingPointError: on a step that is not finite. The error names the site, and its
            attribute ``fit`` holds the last good state.
        """
        num_steps = checks.size("num_steps", num_steps, least=0)
        program = Program(self.model, args, kwargs)
        if init_state is not None:
            if not isinstance(init_state, VariationalFit):
                raise ValueError(
                    f"init_state must be a NaturalSVI fit, not {type(init_state).__name__}. For "
                    "one in a file, call load first."
                )
            matched = init_state._data.program.with_arguments(args, kwargs)
            program = storage.as_stored(replace(matched, model=self.model), init_state._arrays)
        steps_before = 0 if init_state is None else len(init_state.losses)
        stepper = self._prepare(program, num_steps, [*host_seed(rng_key), steps_before])
        if self._verbose and str(stepper.layout) != str(self.plan):
            print(stepper.layout)
        self.plan = stepper.layout
        loop = Loop(stepper, num_steps, self.tolerance, self.patience, progress_bar)
        with policy.impose(stepper.source.placed):
            return self._fit(loop, rng_key, init_state)

    def _fit(self, loop: Loop, rng_key: Key, init_state: VariationalFit | None) -> VariationalFit:
        stepper = loop.stepper

        def result(run: Trajectory) -> VariationalFit:
            return _result(stepper, run, loop.judge(run), stepper.source.size)

        try:
            if init_state is None:
                # The restarts' keys count down from the top, as the steps' keys count up from zero.
                others = (fold_in(rng_key, 2**31 - i) for i in range(1, self.num_restarts))
                run = loop.from_scratch([rng_key, *others])
            else:
                run = _resume(loop, rng_key, init_state)
        except NonFiniteStep as fault:
            run = cast(Trajectory, loop.current)
            error = FloatingPointError(
                f"Step {len(run.losses)} stopped the fit: {fault} is not finite. Check the data "
                "for NaN, or lower the optimizer's step size. The last good state is error.fit."
            )
            error.fit = result(run)  # type: ignore[attr-defined]
            raise error from None
        except KeyboardInterrupt:
            if (latest := loop.latest()) is None:
                raise
            run = latest._replace(stop="interrupted")
            notices.warn(
                f"NaturalSVI was interrupted after {len(run.losses)} steps, and returns the fit so "
                "far. To go on, pass it as init_state=."
            )
        self.plan = stepper.layout
        warn_if_truncated(loop.last_occupied(run.state))
        return result(run)

    def load(self, path: PathLike, /, *args: object, **kwargs: object) -> VariationalFit:
        """Read a fit that :meth:`VariationalFit.save` wrote.

        :param path: the file to read.
        :param args: positional arguments of the model, as for :meth:`run`. The file holds neither
            the model nor the data.
        :param kwargs: keyword arguments of the model.
        :return: a :class:`~numpyro_bnp.VariationalFit`, which :meth:`run` can continue.
        :raises ValueError: if the file is damaged, or is from a model with other shapes, priors,
            or names of groups or levels.
        """
        arrays = storage.FORMAT.read(path)
        stepper = self._prepare(storage.as_stored(Program(self.model, args, kwargs), arrays))
        with policy.impose(stepper.source.placed):
            run = Trajectory(storage.restored(str(path), arrays, stepper), list(arrays["losses"]))
            return _result(stepper, run, Verdict.stored(arrays), int(arrays["num_rows"]))
