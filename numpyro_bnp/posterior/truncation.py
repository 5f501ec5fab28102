"""Whether a fit had enough atoms."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import random

from numpyro_bnp.core.types import Input, Key, PerAtom, Scalar
from numpyro_bnp.engines.program import Program, Run
from numpyro_bnp.engines.truncation import TOLERATED, last_atoms, truncation_binds
from numpyro_bnp.posterior.assignments import draw_labels
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.matching import MIN_SHARE


class TruncationCheck(NamedTuple):
    """Whether one measure had enough atoms, as :func:`~numpyro_bnp.check_truncation` finds.

    The last atom stands for all those beyond the truncation, so it should hold no data. Each
    attribute is a scalar.
    """

    #: Whether ``last_used`` is at most 0.05.
    enough: bool
    #: The number of atoms.
    truncation: int
    #: The most atoms that are in use in any draw.
    most_used: int
    #: The posterior probability that the last atom is in use.
    last_used: float
    #: The posterior mean weight of the last atom.
    last_weight: float


def check_truncation(
    model: Callable[..., object], samples: Mapping[str, Input], /, *args: object, **kwargs: object
) -> dict[str, TruncationCheck]:
    """Check whether each measure had enough atoms for the data.

    It draws the rows' labels at each posterior draw, with a fixed key, and counts the atoms in use.
    An atom is in use if it holds a row, or for topics if it has at least a thousandth of the
    weight. If there are not enough, raise ``truncation=`` in :func:`~numpyro_bnp.measure` and fit
    again.

    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the data.
    :param kwargs: keyword arguments of the model.
    :return: a dict with a :class:`~numpyro_bnp.TruncationCheck` for each root measure that has
        random weights. A root is a measure with atoms of its own.
    """
    return check_truncation_from(Draws(Program(model, args, kwargs), samples))


def check_truncation_from(draws: Draws) -> dict[str, TruncationCheck]:
    """:func:`check_truncation`, of draws that have been checked against their model."""

    def one(key: Key, run: Run) -> dict[str, tuple[PerAtom, Scalar, Scalar, Scalar]]:
        sizes, weights = draw_labels(key, run)[1], {}
        for name, message in run.messages.items():
            if (measure := run.measure(name)).parent is None and message["weights"].sites:
                weights[name] = measure.pool_weights
                sizes.setdefault(name, jnp.asarray(weights[name] >= MIN_SHARE, float))
        binds = truncation_binds(run, sizes)
        return {
            n: (w[0], (sizes[n] > 0).sum(-1).max(), binds[n], last_atoms(run, n, w).mean())
            for n, w in weights.items()
        }

    found = jax.device_get(draws.map(random.key(0), one))
    return {
        name: TruncationCheck(
            bool(binds.mean() <= TOLERATED),
            weights.shape[-1],
            int(used.max()),
            float(binds.mean()),
            float(last.mean()),
        )
        for name, (weights, used, binds, last) in found.items()
    }


def warn_of_limits(program: Program, samples: Mapping[str, Input]) -> None:
    """Warn of each site whose labels reach the ``size_limit`` of its term."""
    from numpyro_bnp.models.hmm.answers import warn_if_overrun

    warn_if_overrun(Draws(program, samples))
