"""Whether a fit had enough atoms."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax import random
from jax.tree_util import Partial

from numpyro_bnp.core.shares import in_use
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.truncation import (
    TOLERATED,
    last_atoms,
    truncation_binds,
    warn_if_truncated,
)
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.assignments import draw_labels, draw_site
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.tokens import most_draws_to_count, token_counter
from numpyro_bnp.types import Arrays, Input, Key, Scalar

# A limit is checked at about this many draws, so that a warning needs it overrun in three or more.
_CHECKED_DRAWS = 40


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
    An atom is in use if it holds a row, or for topics if it holds at least a thousandth of the
    tokens, which are counted as for :func:`~numpyro_bnp.topics`. If there are not enough, raise
    ``truncation=`` in :func:`~numpyro_bnp.measure` and fit again.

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

    def one(count: Partial, key: Key, run: Run) -> dict[str, tuple[Scalar, Scalar, Scalar]]:
        weights = {name: run.measure(name).pool_weights for name in roots}
        # A measure from which nothing draws labels or tokens can go only by its weights.
        sizes = {name: in_use(x) for name, x in weights.items()} | draw_labels(Keys(key), run)[1]
        sizes |= {name: in_use(x) for name, x in count(key, run).items()}
        binds = truncation_binds(run, sizes)
        return {
            name: ((sizes[name] > 0).sum(-1).max(), binds[name], last_atoms(run, name, x).mean())
            for name, x in weights.items()
        }

    outline = draws.program.outline
    roots = [
        name
        for name, message in outline.messages.items()
        if outline.measure(name).parent is None and message["weights"].sites
    ]
    some = draws.thinned(most_draws_to_count(draws)).padded()
    found = some.map(random.key(0), Partial(one, token_counter(draws)))
    return {
        name: TruncationCheck(
            enough=bool(binds.mean() <= TOLERATED),
            truncation=outline.measure(name).truncation,
            most_used=int(used.max()),
            last_used=float(binds.mean()),
            last_weight=float(last.mean()),
        )
        for name, (used, binds, last) in found.items()
    }


def warn_of_overruns(draws: Draws) -> None:
    """Warn of each site whose labels reach beyond one of the ``limits`` of its term."""
    sites = [site for site, term in draws.terms.items() if term.limits]

    def one(key: Key, run: Run) -> Arrays:
        overruns = Arrays()
        for site in sites:
            overruns |= run.term(site).overruns(draw_site(key, run, site)[0])
        return overruns

    if sites:
        warn_if_truncated(draws.thinned(_CHECKED_DRAWS).map(random.key(0), one))
