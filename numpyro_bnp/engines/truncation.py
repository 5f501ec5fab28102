"""Whether a measure has too few atoms for the data, and what every engine does if it has."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core import limits
from numpyro_bnp.core.primitives import WithTruncations
from numpyro_bnp.engines.program import Model, Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.runtime import notices
from numpyro_bnp.types import Arrays

#: A truncation is too small, or "binds", if its last atom holds a row with a higher probability.
TOLERATED = 0.05
#: An open truncation is doubled if its last atom holds a row with a higher probability than this.
RAISED_ABOVE = 0.01
# Doubling stops here, since some steps cost the square of the number of atoms.
_MOST_ATOMS = 800


class TruncationWarning(UserWarning):
    """A warning that a measure has too few atoms for the data.

    The last atom stands for all those beyond the truncation, so it should hold no data. The warning
    is given if it is occupied with a probability above 0.05. Raise ``truncation=`` in
    :func:`~numpyro_bnp.measure`, and fit again. :func:`~numpyro_bnp.check_truncation` gives the
    figures. ``fit``, ``NaturalSVI`` and ``phase_blocks`` first raise a truncation that the model
    leaves open, up to 800.

    It is also given if the segments of a :class:`~numpyro_bnp.HiddenSemiMarkov` site outlast its
    ``max_duration`` with such a probability. ``fit`` first raises one that the model leaves open.
    """


def last_atoms(
    run: Run, name: str, values: Annotated[Array, "*pools atoms"]
) -> Annotated[Array, "*pools"]:
    """The sum of ``values`` over the atoms of a measure that take its truncated mass."""
    last = run.messages[name]["weights"].last
    return values[..., -1] if last is None else (values * last).sum(-1)


def truncation_binds(run: Run, sizes: Arrays) -> Arrays:
    """By measure with random weights, the share of its pools whose last atom is occupied."""
    names = (n for n in sizes if n in run.messages and run.messages[n]["weights"].sites)
    return {name: (last_atoms(run, name, sizes[name]) > 0).mean() for name in names}


def raised_in(model: Model) -> dict[str, int]:
    """By measure, the open truncations that have been raised in this model."""
    return dict(model.sizes) if isinstance(model, WithTruncations) else {}


def with_raised(program: Program, sizes: Mapping[str, int]) -> Program:
    """The program with these open truncations, besides any that were raised before."""
    if not sizes:
        return program
    model = program.model
    bare = model.fn if isinstance(model, WithTruncations) else model
    return replace(program, model=WithTruncations(bare, raised_in(model) | dict(sizes)))


def _size(program: Program, name: str) -> int:
    """How many of a measure's atoms can have weight, or the value of another limit."""

    def read(run: Run) -> int:
        if name in run.messages:
            return run.messages[name]["process"].usable_atoms(run.measure(name).truncation)
        return max(run.term(site).limits.get(name, 0) for site in run.likelihoods)

    return program.survey(read)


def raised(program: Program, binding: Mapping[str, ArrayLike]) -> dict[str, int]:
    """Twice each truncation or other limit that binds, if the model leaves it open.

    :param binding: by measure, the probability that its last atom holds a row, or whether it does
        in each draw.
    """
    tight = [name for name, x in binding.items() if np.mean(np.asarray(x)) > RAISED_ABOVE]
    found = {}
    for name in tight:
        size = _size(program, name)
        if 2 * size > _MOST_ATOMS and not limits.is_limit(name):
            continue
        try:
            larger = _size(with_raised(program, {name: 2 * size}), name)
        except (ValueError, TypeError):  # other arrays of the model have the present size
            continue
        if larger > size:
            found[name] = larger
    return found


def describe_raised(name: str, size: int) -> str:
    if limits.is_limit(name):
        return f"The limit {limits.describe(name)} was raised to {size}."
    return f"The truncation of measure {name!r} was raised to {size}."


def describe_binding(name: str, probability: float) -> str:
    """What is wrong if this truncation or other limit binds, and its cure."""
    if limits.is_limit(name):
        return (
            f"The limit {limits.describe(name)} binds: the data reach beyond it with probability "
            f"{probability:.2f}, and the model does not hold that far. Raise that argument."
        )
    return (
        f"The truncation of measure {name!r} binds: its last atom is occupied with probability "
        f"{probability:.2f}. Raise truncation= in measure({name!r}, ...)."
    )


def warn_if_truncated(occupied: Mapping[str, ArrayLike]) -> None:
    """Warn of each measure whose truncation binds.

    :param occupied: by measure, the probability that its last atom holds a row, or whether it does
        in each draw.
    """
    for name, draws in occupied.items():
        if (share := np.mean(np.asarray(draws))) > TOLERATED:
            notices.warn(describe_binding(name, share), TruncationWarning)
