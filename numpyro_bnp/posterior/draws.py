"""Running a model at each of any engine's draws."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_bnp.core import checks, compat, inputs, limits, names
from numpyro_bnp.core.labels import Labels
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.migrations import AsStored
from numpyro_bnp.core.primitives import WithTruncations
from numpyro_bnp.core.process import DEFAULT_TRUNCATION
from numpyro_bnp.core.types import Arrays, Input, Key, Message, Shape
from numpyro_bnp.engines.pieces import map_in_pieces
from numpyro_bnp.engines.program import Program, Run, flat_params, placeholder
from numpyro_bnp.engines.refusals import check_observations
from numpyro_bnp.engines.truncation import warn_if_truncated
from numpyro_bnp.posterior.agreement import require_reproduced, warn_if_frozen, warn_if_unmixed
from numpyro_bnp.runtime import notices

T = TypeVar("T")


def root_of(run: Run, measure: Measure) -> str:
    """The name of the measure at the top of this one's hierarchy."""
    while measure.parent in run.messages:
        measure = run.measure(measure.parent)
    return measure.name


def _absent_measures(run: Run, lacking: Collection[str]) -> set[str]:
    """The measures of single units, such as documents, which engines leave out of their draws.

    :param lacking: the latent sites that have no draws.
    """
    return {
        measure.name
        for site in run.likelihoods
        if (measure := run.fn(site).measure).parent is not None
        and any(name in lacking for name in run.messages[measure.name]["weights"].sites)
        and run.term(site).owns_groups
    }


def _unobserved(run: Run, samples: Mapping[str, Input]) -> list[str]:
    """The sites that lack both data and draws, and come after the last site that has draws."""
    return list(takewhile(lambda name: name not in samples, reversed(run.latents)))


def choose_site(owner: str, site: str | None, sites: list[str], argument: str = "site") -> str:
    """The site that the user named, or else the only candidate. ``owner`` opens the error."""
    if site not in sites and not (site is None and len(sites) == 1):
        raise ValueError(f"{owner}. Pass {argument}= to name it. The model has {sites}.")
    return site or sites[0]


class _WholePlates(Messenger):
    """Turns subsampling off, so that a model fitted to minibatches is run on all its rows."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            msg["value"], msg["args"] = jnp.arange(msg["args"][0]), (msg["args"][0], None)


def with_settings(program: Program, samples: Mapping[str, Input], learns: bool = True) -> Program:
    """The program without subsampling, and with the params, truncations and names of the draws.

    :param learns: whether to warn of params that the draws lack, as the engine may have learned
        them.
    """
    weights = {n: np.shape(x) for n, x in samples.items() if n.endswith("_weights")}
    sizes = {name.removesuffix("_weights"): shape[-1] for name, shape in weights.items() if shape}
    raised = {name: size for name, size in sizes.items() if size > DEFAULT_TRUNCATION}
    model = WithTruncations(_WholePlates(program.model), raised | limits.among(samples))
    model = handlers.substitute(AsStored(model, samples, from_file=False), names.among(samples))
    program, params = replace(program.uncached(), model=model), {}
    for name, site in program.outline.params.items():
        leaves = flat_params({name: site["value"]})
        if leaves.keys() <= samples.keys():
            values = [_constant(n, samples[n], np.shape(x)) for n, x in leaves.items()]
            params[name] = jax.tree.unflatten(jax.tree.structure(site["value"]), values)
    if learns and (initial := program.outline.initial_params - params.keys()):
        notices.warn(
            f"The draws lack the params {sorted(initial)}, so those keep their initial values. If "
            "they were learned, wrap the model in numpyro.handlers.substitute(model, params)."
        )
    return replace(program, model=handlers.substitute(model, params)) if params else program


def as_fitted(program: Program, samples: Mapping[str, Input], learns: bool = True) -> Program:
    """The program of :func:`with_settings`, once its observations have been checked."""
    program = with_settings(program, samples, learns)
    program.survey(check_observations)
    return program


def _constant(name: str, draws: Input, shape: Shape) -> Array:
    """The value of a param, which the draws repeat along their leading axes."""
    draws = np.asarray(inputs.as_array(f"The draws of {name!r}", draws))
    extra = draws.ndim - len(shape)
    if extra < 0 or draws.shape[extra:] != shape:
        raise ValueError(f"The param {name!r} has shape {shape}, but its draws {draws.shape}.")
    first = draws[(0,) * extra]
    if not np.array_equal(first, draws[(-1,) * extra]):
        raise ValueError(f"The param {name!r} differs between draws. Pass one fit's at a time.")
    return jnp.asarray(first)


def _read_draws(samples: Mapping[str, Input], shapes: Mapping[str, Shape]) -> tuple[Arrays, Shape]:
    """The draws of the sites that have these shapes, and the leading axes that they all share."""
    if lacking := [name for name in shapes if name not in samples]:
        raise ValueError(
            f"The draws lack the latent sites {lacking}. Pass everything that the engine "
            "returned, and the arguments that make the model observe its data."
        )
    draws = {name: inputs.as_array(f"The draws of {name!r}", samples[name]) for name in shapes}
    lead = next((x.shape[: x.ndim - len(shapes[name])] for name, x in draws.items()), (1,))
    for name, shape in shapes.items():
        if draws[name].shape != lead + shape:
            raise ValueError(
                f"The draws of site {name!r} have shape {draws[name].shape}, but each draw "
                f"needs shape {shape}. Use the truncation and the plate sizes of the fit."
            )
    if 0 in lead:
        raise ValueError("There are no draws. Pass what the engine returned.")
    return draws, lead


class Health(NamedTuple):
    """Diagnostics of each draw, which :meth:`Draws.report` turns into errors and warnings."""

    log_likelihoods: Arrays  #: by site, summed
    binding: Arrays  #: by measure, the share of its pools whose last atom is occupied
    num_clusters: Arrays  #: by measure


class Draws:
    """Any engine's draws, with any leading axes, checked against the model that is to read them."""

    def __init__(
        self,
        program: Program,
        samples: Mapping[str, Input],
        learns: bool = True,
        needs_data: bool = True,
        fitted_counts: Mapping[str, ArrayLike] = {},
    ) -> None:
        """
        :param learns: as for :func:`with_settings`.
        :param needs_data: if false, the last sites may lack both draws and data.
        :param fitted_counts: by measure, any expected counts of these data that a variational fit
            has found already.
        """
        self.given_program, self.samples = program, samples
        self.program, self.fitted_counts = as_fitted(program, samples, learns), fitted_counts
        run = self.program.outline
        skipped = {*run.sites_of(Labels), *(() if needs_data else _unobserved(run, samples))}
        #: The measures whose weights the draws leave out, and whose sites get placeholders.
        self.absent = _absent_measures(run, run.latents.keys() - skipped - samples.keys())
        skipped.update(site for name in self.absent for site in run.messages[name]["weights"].sites)
        shapes = {name: x.shape for name, x in run.latents.items() if name not in skipped}
        draws, lead = _read_draws(samples, shapes)
        self.lead = lead  #: the leading axes of the draws, such as (chains, draws)
        self.size = math.prod(lead)
        #: The latent sites, along one axis of draws.
        self.values: dict[str, Any] = {
            name: x.reshape(self.size, *shapes[name]) for name, x in draws.items()
        }
        if not compat.is_tracing():
            if program.source is None:  # a fit's recording of its model cannot have changed
                require_reproduced(self.program, self.values, samples, lead)
            of_bases = self._sites_of("base")  # a variational fit holds these at point estimates
            warn_if_frozen({n: x for n, x in self.values.items() if n not in of_bases}, lead)

    def _sites_of(self, part: str) -> set[str]:
        """The latent sites of this part of any measure."""
        return {site for msg in self.program.outline.messages.values() for site in msg[part].sites}

    @cached_property
    def terms(self) -> dict[str, Any]:
        """Each site's term, with only the shapes of its traced arrays."""
        return self.program.survey(lambda run: {site: run.term(site) for site in run.likelihoods})

    def spacing(self, most: int) -> int:
        """The step along each chain that leaves about ``most`` of the draws."""
        return math.ceil(self.size / most)

    def evenly_spaced(self, most: int) -> np.ndarray:
        """The numbers of about ``most`` of the draws, evenly spaced within each chain."""
        return np.arange(self.size).reshape(self.lead or (1,))[..., :: self.spacing(most)]

    def thinned(self, most: int) -> "Draws":
        """The draws that :meth:`evenly_spaced` picks."""
        new, kept = copy.copy(self), self.evenly_spaced(most)
        new.values = {name: np.asarray(x)[kept.ravel()] for name, x in self.values.items()}
        new.size, new.lead = kept.size, kept.shape
        return new

    def map(self, key: Key, fn: Callable[[Key, Run], T]) -> T:
        """``fn(key, run)`` for each draw. Each array in the result gains the draws' own axes."""

        def one(key: Key, draw: Arrays) -> T:
            return fn(key, self.program.run(draw, draw=placeholder))

        what = f"The result for {self.size} draws"
        cure = "Pass fewer draws or rows. to_arviz can also leave out its pointwise groups."
        results = map_in_pieces(one, key, self.size, self.values, what, cure)
        return jax.tree.map(lambda x: x.reshape(self.lead + x.shape[1:]), results)

    def along_one_axis(self, results: T) -> T:
        """The results of :meth:`map`, with the chains joined end to end."""
        return jax.tree.map(lambda x: x.reshape(self.size, *x.shape[len(self.lead) :]), results)

    def report(self, health: Health) -> None:
        """Refuse draws with no finite density. Warn of a tight truncation, and of disagreement."""
        require_scored(jax.tree.map(np.isfinite, health.log_likelihoods))
        warn_if_truncated(health.binding)
        # Atoms swap their numbers, so the R-hat of these sites means nothing.
        numbered = self._sites_of("weights") | self._sites_of("atoms")
        watched = {n: x for n, x in self.values.items() if x.ndim == 1 and n not in numbered}
        watched |= {f"the log likelihood of {n}": x for n, x in health.log_likelihoods.items()}
        watched |= {f"the number of clusters of {n}": x for n, x in health.num_clusters.items()}
        warn_if_unmixed(watched, self.lead)


def require_scored(scored: Mapping[str, ArrayLike]) -> None:
    """Refuse draws of no finite density. ``scored`` says, by site, which draws have one."""
    cure = "Check the draws and the data for NaN, and any group index for its range."
    for name, finite in scored.items():
        what = f"That site {name!r} has a finite density"
        checks.require(what, finite, lambda x: x, "true", cure)
