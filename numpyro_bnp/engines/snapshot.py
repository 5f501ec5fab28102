"""Earlier names for what ``fitted.py`` and ``program.py`` do."""

from dataclasses import replace

from numpyro_bnp.engines.fitted import FittedModel
from numpyro_bnp.engines.program import Program


class Snapshot(FittedModel):
    @classmethod
    def of(cls, program: Program | FittedModel) -> "Snapshot":
        if isinstance(program, FittedModel):
            program.__class__ = cls
            return program  # type: ignore[return-value]
        return cls(program)

    @property
    def checksums(self) -> dict[str, int]:
        return {name: self.fingerprint[name] for name in self.observed}


with_own_arguments = Program.with_own_arguments


def matched(new: Program, fitted: Program) -> Program:
    matching = fitted.with_arguments(new.args, new.kwargs)
    return matching if fitted.source else replace(matching, model=new.model)
