"""A fit or a checkpoint on disk, in the format that ``docs/reference/files.md`` describes."""

import dataclasses
import json
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core.migrations import AsStored
from numpyro_bnp.engines.gibbs.chains import Draw
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.engines.truncation import with_raised
from numpyro_bnp.fitting.progress import Progress
from numpyro_bnp.posterior.fingerprint import require_same
from numpyro_bnp.runtime.archives import Format, PathLike, flattened, group
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Message, PyTree

FORMAT = Format("fit", 1, required=("progress",))

Named = dict[str, np.ndarray]


def _checksum(value: PyTree) -> np.ndarray:
    arrays = (np.nan_to_num(np.asarray(x, "<f4")) for x in jax.tree.leaves(value))
    return np.asarray(sum(zlib.crc32(np.ascontiguousarray(x)) for x in arrays))


def _fingerprint(what: str, program: Program, at: Named) -> Named:
    """Each site's log density at one draw, a checksum of its data, and the names of groups."""

    def choose(values: Arrays, site: Message) -> jax.Array:
        value = values.get(site["name"], blank := placeholder(site))
        if value.shape != blank.shape:
            raise ValueError(
                f"{what} does not match this model: site {site['name']!r} has the shape "
                f"{value.shape} there and {blank.shape} here. Use the model of the fit."
            )
        return value

    def survey(values: Arrays) -> tuple[Arrays, PyTree]:
        run = program.run(draw=lambda site: choose(values, site))
        densities = {n: jnp.nan_to_num(run.log_prob(n).sum()) for n in run.sites}
        return densities, run.observed

    densities, observed = jax.device_get(jit(survey, level=0)(at))
    names = program.outline.names
    checksums = {name: _checksum(x) for name, x in observed.items()}
    return flattened({"at": at, "densities": densities, "checksums": checksums, "names": names})


def fingerprint_of(program: Program, draws: Draw) -> Named:
    """The fingerprint of a model and its data, at the first of these draws."""
    return _fingerprint("The fit", program, {n: np.array(x[0, 0]) for n, x in draws.sites.items()})


class Stored(NamedTuple):
    progress: Progress
    draws: Draw
    fingerprint: Named
    chains: Named = {}  #: in a checkpoint, the chains' states
    #: In a checkpoint, what else must be the same for the run to continue: its key and its options.
    origin: str = ""

    def matched(self, what: str, program: Program) -> Program:
        """The user's program with this fit's defaults and truncations. Another model is refused.

        :param what: how errors name the file.
        """
        program = dataclasses.replace(program, model=AsStored(program.model, self.draws.sites))
        program = with_raised(program, self.progress.truncations)
        now = _fingerprint(what, program, group(self.fingerprint, "at"))
        cure = "Use the model, the priors and the arguments of the fit, or another file."
        require_same(what, self.fingerprint, now, cure)
        return program

    def write(self, path: PathLike) -> None:
        arrays = flattened(self.draws._asdict() | {"chains": self.chains}) | self.fingerprint
        progress = json.dumps(dataclasses.asdict(self.progress))
        FORMAT.write(path, arrays | {"progress": progress, "origin": self.origin})

    @classmethod
    def read(cls, path: PathLike) -> "Stored":
        arrays = FORMAT.read(path)
        return cls(
            Progress(**json.loads(str(arrays["progress"]))),
            Draw(*(group(arrays, name) for name in Draw._fields)),
            flattened({x: group(arrays, x) for x in ("at", "densities", "checksums", "names")}),
            group(arrays, "chains"),
            str(arrays.get("origin", "")),
        )
