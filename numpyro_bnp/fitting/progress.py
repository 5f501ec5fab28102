"""How far a run has come, and how that is shown."""

import time
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.experimental import multihost_utils

from numpyro_bnp.engines.bars import make_bar


@dataclass(frozen=True)
class Progress:
    """All that a run knows besides its chains and draws. A file holds it as JSON."""

    num_chains: int
    num_samples: int
    ess: float
    r_hat: float
    truncations: dict[str, int] = field(default_factory=dict)  #: those that were raised
    scalars: list[str] = field(default_factory=list)  #: the scalar latent sites
    shown: list[str] = field(default_factory=list)  #: the user's other latent sites
    warm_up: int = 0  #: the length of the present or last warm-up
    warming: bool = True
    earlier_sweeps: int = 0  #: of each chain, before the present stage
    sweeps: int = 0  #: of each chain, in the present stage: a warm-up, or sampling
    spacing: int = 1  #: the sweeps between the draws that are kept
    next_check: int = 0
    passes: int = 0  #: how many checks in a row have met the goal
    divergences: int = 0  #: in the present stage
    seconds: float = 0.0  #: spent on sweeps
    compile_seconds: float = 0.0
    #: ``converged``, ``sweeps``, ``time``, ``interrupted`` or ``not finite``; empty while it runs.
    outcome: str = ""
    from_variational_fit: bool = False  #: whether the present chains started at draws from one

    @property
    def num_draws(self) -> int:
        """How many draws the result holds, once the run is long enough."""
        return self.num_chains * self.num_samples


def now() -> float:
    """Processes that share a fit must decide alike, so they all read the first one's clock."""
    seconds = time.monotonic()
    if jax.process_count() == 1:
        return seconds
    # The time travels as float32, so it is sent in two parts that keep its milliseconds.
    whole, part = multihost_utils.broadcast_one_to_all(np.array(divmod(seconds, 1024), "f4"))
    return 1024 * float(whole) + float(part)


class Bar:
    """One bar for all the stages, in a terminal or in a notebook."""

    def __init__(self, shown: bool) -> None:
        layout = "{desc} {bar} {elapsed}"
        self._bar = make_bar(shown, desc="compiling", total=1.0, bar_format=layout)

    def show(self, text: str, share: float) -> None:
        self._bar.n = min(share, 1.0)
        self._bar.set_description_str(text)

    def close(self) -> None:
        self._bar.close()
