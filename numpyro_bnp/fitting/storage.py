"""A fit or a checkpoint on disk, in the format that ``docs/reference/files.md`` describes."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnp.core import names
from numpyro_bnp.core.migrations import AsStored
from numpyro_bnp.engines.gibbs.chains import Draw
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.fitting.progress import Progress
from numpyro_bnp.runtime.archives import Format, PathLike
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Message, PyTree

FORMAT = Format("fit", 1, required=("progress",))

# A site's log density may differ by this much between devices and precisions, since it is a sum in
# float32. A greater difference means another model, and the file is refused.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2e-5, 1e-3

Named = dict[str, np.ndarray]


class Fingerprint(NamedTuple):
    """What identifies a model with its data, whatever objects they are made of."""

    at: Named  #: one draw of the sites
    densities: Named  #: by site, the log density at that draw
    checksums: Named  #: by observed site, of its values as float32
    names: Named  #: of the groups and the levels

    @classmethod
    def of(cls, program: Program, at: Named, what: str = "The fit") -> "Fingerprint":
        def choose(values: Arrays, site: Message) -> jax.Array:
            value = values.get(site["name"], blank := placeholder(site))
            if value.shape != blank.shape:
                raise ValueError(
                    f"{what} does not match this model: site {site['name']!r} has the shape "
                    f"{value.shape} there and {blank.shape} here. Use the model of the fit."
                )
            return value

        def survey(values: Arrays) -> tuple[Arrays, PyTree, Arrays]:
            run = program.run(draw=lambda site: choose(values, site))
            densities = {n: jnp.nan_to_num(run.log_prob(n).sum()) for n in run.sites}
            return densities, run.observed, run.names

        densities, observed, named = jax.device_get(jit(survey, level=0)(at))
        return cls(at, densities, {name: _checksum(x) for name, x in observed.items()}, named)

    def require(self, what: str, program: Program) -> None:
        """Refuse a model or data other than those that this was taken from."""
        other = Fingerprint.of(program, self.at, what)
        names.require_same(what, self.names, other.names)
        for name in sorted(self.densities.keys() | other.densities.keys()):
            then, now = (float(x.densities.get(name, np.nan)) for x in (self, other))
            if self.checksums.get(name) != other.checksums.get(name):
                fault = f"the data of site {name!r} differ"
            elif not np.isclose(now, then, rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING):
                fault = f"the density of site {name!r} differs"
            else:
                continue
            raise ValueError(
                f"{what} does not match this model: {fault}. Use the model, the priors and the "
                "arguments of the fit, or for a new fit use another file."
            )


def _checksum(value: PyTree) -> np.ndarray:
    arrays = (np.nan_to_num(np.asarray(x, "<f4")) for x in jax.tree.leaves(value))
    return np.asarray(sum(zlib.crc32(np.ascontiguousarray(x)) for x in arrays))


class Stored(NamedTuple):
    progress: Progress
    draws: Draw
    fingerprint: Fingerprint
    chains: Named = {}  #: in a checkpoint, the chains' states
    #: In a checkpoint, what else must be the same for the run to continue: its key and its options.
    origin: str = ""

    def program(self, program: Program) -> Program:
        """The user's program with the defaults that this fit was made with."""
        model = AsStored(program.model, self.draws.sites)
        return dataclasses.replace(program, model=model)

    def write(self, path: PathLike) -> None:
        groups = self.draws._asdict() | self.fingerprint._asdict() | {"chains": self.chains}
        arrays = {f"{g}:{name}": x for g, named in groups.items() for name, x in named.items()}
        progress = json.dumps(dataclasses.asdict(self.progress))
        FORMAT.write(path, arrays | {"progress": progress, "origin": self.origin})

    @classmethod
    def read(cls, path: PathLike) -> "Stored":
        arrays = FORMAT.read(path)
        return cls(
            Progress(**json.loads(str(arrays["progress"]))),
            Draw(*(_group(arrays, name) for name in Draw._fields)),
            Fingerprint(*(_group(arrays, name) for name in Fingerprint._fields)),
            _group(arrays, "chains"),
            str(arrays.get("origin", "")),
        )


def _group(arrays: Mapping[str, np.ndarray], group: str) -> Named:
    parts = ((name.partition(":"), x) for name, x in arrays.items())
    return {name: x for (prefix, _, name), x in parts if prefix == group and name}
