"""Saving a run as it goes, so that another call can continue it."""

import os
from pathlib import Path

import jax
import numpy as np
from jax import random

from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.gibbs.chains import Draw
from numpyro_bnp.engines.program import Program
from numpyro_bnp.fitting.progress import Progress, now
from numpyro_bnp.fitting.storage import Named, Stored, fingerprint_of
from numpyro_bnp.runtime import notices
from numpyro_bnp.runtime.archives import PathLike
from numpyro_bnp.types import Key

# After a write, the next waits ten seconds, which is all that a crash should lose. It also waits
# five times as long as the write took, so that a slow disk takes at most a sixth of the time.
_SECONDS_BETWEEN, _WAIT_PER_WRITE = 10.0, 5


def _origin(key: Key, kernel: AutoGibbs) -> str:
    """The key, the sampler's options and the precision, which a continued run must share."""
    settings = kernel._settings
    options = {n: sorted(x) if isinstance(x, frozenset) else x for n, x in settings.options.items()}
    tuning = settings.target_accept_prob, settings.max_tree_depth, kernel._keep_local
    own = list(settings.updates), [move.name for move in settings.moves], jax.enable_x64.value
    return f"{np.asarray(random.key_data(key))} {options} {tuning} {own}"


class Checkpoint:
    """The file of one run.

    :param key: that of the run's first chain.
    """

    def __init__(self, path: PathLike, key: Key, kernel: AutoGibbs) -> None:
        if jax.process_count() > 1:
            raise ValueError("checkpoint= works in one process only. Leave it out.")
        if not os.access(folder := Path(path).resolve().parent, os.W_OK):
            raise ValueError(f"checkpoint= needs a folder that can be written to, not {folder}.")
        self.path, self._origin = path, _origin(key, kernel)
        self._title = f"The checkpoint {path}"
        self._next_write = now() + _SECONDS_BETWEEN
        self._last_write_failed = False
        self._fingerprints: dict[str, Named] = {}  # by the truncations that were raised

    def read(self, program: Program, asked: Progress) -> tuple[Stored, Program] | None:
        """What the file holds, if it exists, and its model. It must be from the same run."""
        if not Path(self.path).exists():
            return None
        stored = Stored.read(self.path)
        if not stored.chains:
            raise ValueError(
                f"{self._title} is a saved fit, which cannot continue. Open it with load."
            )
        for name in "num_chains", "num_samples":
            if getattr(asked, name) != (size := getattr(stored.progress, name)):
                raise ValueError(f"{self._title} has {name}={size}. Pass the same.")
        program = stored.matched(self._title, program)
        if stored.origin != self._origin:
            raise ValueError(
                f"{self._title} is from a run with another key, kernel or precision. Use the same, "
                "or for a new fit use another file."
            )
        return stored, program

    @property
    def due(self) -> bool:
        return now() >= self._next_write

    def write(self, program: Program, progress: Progress, draws: Draw, states: Named) -> None:
        """Replace the file. If that fails the run goes on, with one warning until it works."""
        began, sizes = now(), str(progress.truncations)
        if sizes not in self._fingerprints:
            self._fingerprints[sizes] = fingerprint_of(program, draws)
        stored = Stored(progress, draws, self._fingerprints[sizes], states, self._origin)
        try:
            stored.write(self.path)
            self._last_write_failed = False
        except OSError as error:
            if not self._last_write_failed:
                notices.warn(
                    f"{self._title} could not be written ({error}). The run is not lost, but save "
                    "its result somewhere else."
                )
            self._last_write_failed = True
        self._next_write = now() + _SECONDS_BETWEEN + _WAIT_PER_WRITE * (now() - began)
