"""When chains are checked, and when they stop.

After a warm-up, the chains are checked each time that they have grown by a fixed factor. A run that
stopped at the first check to pass would favour lucky moments, so the next check must pass too.

The rule maps one ``Progress`` to the next. It counts sweeps and reads no clock, so the same key
gives the same draws on a slow machine as on a fast one.
"""

import math
from dataclasses import dataclass, replace

from numpyro_bnp.data import checks
from numpyro_bnp.fitting.diagnosis import Mixing
from numpyro_bnp.fitting.progress import Progress

# None of these numbers changes the law that the chains converge to. They trade time against the
# risk of a wrong verdict, which benchmarks/stopping.py measures.

# The sweeps of the first warm-up: enough for NUTS to adapt, and for a small mixture to settle.
_FIRST_WARM_UP = 500
# A warm-up takes at most this share of the sweeps that remain, so that most of them give draws.
_WARM_UP_SHARE = 0.4
# Chains with an R-hat above the traditional limit of 1.1 have not forgotten their starts. They get
# a warm-up that is four times as long, at most twice, since each discards all the draws so far.
_FAR_APART, _WARM_UP_GROWTH, _LONGEST_WARM_UP = 1.1, 4, 8000
# Between checks the chains grow by 30%. Closer checks would share nearly all their draws, so that
# the second would confirm little, and wider ones would overshoot the goal by more.
_GROWTH, _PASSES = 1.3, 2
# ArviZ's effective sample size can differ from ours by a percent or two, so aim a little higher.
_ESS_MARGIN = 1.03


def _new_stage(progress: Progress, warm_up: int | None) -> Progress:
    """The beginning of a warm-up of this length, or else of the sampling."""
    return replace(
        progress,
        warming=warm_up is not None,
        warm_up=warm_up or progress.warm_up,
        next_check=warm_up or progress.num_samples,
        earlier_sweeps=progress.earlier_sweeps + progress.sweeps,
        sweeps=0,
        spacing=1,
        passes=0,
        divergences=0,
    )


@dataclass(frozen=True)
class StoppingRule:
    """The schedule of a run. A stage begins wherever it returns a progress with no ``sweeps``."""

    max_sweeps: float = math.inf  #: of each chain, with its warm-ups

    @classmethod
    def up_to(cls, max_sweeps: int | None) -> "StoppingRule":
        """The rule for a user's limit, which ``None`` lifts."""
        return cls() if max_sweeps is None else cls(checks.size("max_sweeps", max_sweeps))

    def start(self, progress: Progress) -> Progress:
        """The beginning of the first warm-up, with all of ``max_sweeps`` still to come."""
        length = max(int(min(_FIRST_WARM_UP, _WARM_UP_SHARE * self.max_sweeps)), 1)
        return replace(_new_stage(progress, length), earlier_sweeps=0)

    def resume(self, stored: Progress, ess: float, r_hat: float) -> Progress:
        """A run that had stopped, with these goals. Its passes count only for the same goals."""
        passes = stored.passes if (ess, r_hat) == (stored.ess, stored.r_hat) else 0
        outcome = "converged" if passes == _PASSES else ""
        return replace(stored, ess=ess, r_hat=r_hat, passes=passes, outcome=outcome)

    def _sweeps_left(self, progress: Progress) -> float:
        return max(self.max_sweeps - progress.earlier_sweeps - progress.sweeps, 0)

    def sweeps_due(self, progress: Progress) -> int:
        """How many more sweeps must come before :meth:`decide`."""
        return int(min(progress.next_check - progress.sweeps, self._sweeps_left(progress)))

    def decide(self, progress: Progress, found: Mixing) -> Progress:
        """Stop, go on to a later check, or begin a new stage.

        :param found: the greatest R-hat and the least effective sample size in the present stage.
        """
        left = self._sweeps_left(progress)
        if progress.warming and left:
            return _new_stage(progress, None)
        if progress.warming or progress.sweeps < progress.next_check:
            return replace(progress, outcome="sweeps")
        goal = Mixing(progress.r_hat, min(_ESS_MARGIN * progress.ess, progress.num_draws))
        passes = progress.passes + 1 if found.meets(goal) else 0
        progress = replace(progress, passes=passes, next_check=math.ceil(_GROWTH * progress.sweeps))
        if passes == _PASSES:
            return replace(progress, outcome="converged")
        longer = _WARM_UP_GROWTH * progress.warm_up
        affordable = min(progress.sweeps, _LONGEST_WARM_UP, _WARM_UP_SHARE * left)
        if found.r_hat > _FAR_APART and longer <= affordable:
            return _new_stage(progress, longer)
        return progress
