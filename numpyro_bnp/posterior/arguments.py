"""New arguments for a fitted model, matched to those of the fit."""

import inspect

from numpyro.primitives import Messenger

from numpyro_bnp.core import inputs
from numpyro_bnp.core.types import Input
from numpyro_bnp.engines.program import Program


def _by_position_and_name(program: Program) -> dict[int | str, Input]:
    """Each argument under its position and under its name, however it was passed."""
    model = program.model
    while isinstance(model, Messenger):
        model = model.fn
    parameters = inspect.signature(model).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_name = dict(zip(names, program.args, strict=False)) | dict(program.kwargs)
    by_position = {i: by_name[name] for i, name in enumerate(names) if name in by_name}
    return by_name | by_position | dict(enumerate(program.args))


def matched(new: Program, fitted: Program, new_groups: bool = False) -> Program:
    """``new``, with the columns of its data frames in the order that they had in the fit.

    :param new_groups: whether its arguments may name groups that the fit did not have.
    """
    old = _by_position_and_name(fitted)

    def like(place: int | str, x: Input) -> Input:
        return inputs.like(f"Argument {place!r}", x, old.get(place), new_groups)

    args = tuple(like(i, x) for i, x in enumerate(new.args))
    return Program(new.model, args, {name: like(name, x) for name, x in new.kwargs.items()})
