"""One update of every variational parameter, as a pure function of a state and a problem.

With closed forms alone, a full step is the coordinate ascent of Blei and Jordan (2006), and a
partial one on a minibatch is the natural-gradient step of Hoffman, Blei, Wang and Paisley (2013).
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from numpyro_bnp.core.summaries import combine
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational import hyperpriors
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.objective import Objective, family_of
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import Keys, fold_in
from numpyro_bnp.types import Arrays, Key, PyTree, Scalar


class Pace(NamedTuple):
    """What the host decides about one step."""

    key: Key
    number: ArrayLike = 0  #: with the key, it determines the noise of the sampled sites
    rate: ArrayLike = 1.0  #: the size of the natural-gradient step
    forming: ArrayLike = False  #: whether a schedule says that the clusters are taking shape
    #: Whether to find out what the proposers need. With ``None``, no code for that is compiled.
    surveying: ArrayLike | None = False


class StepInfo(NamedTuple):
    loss: Scalar  #: of the state before the update
    finite_parts: Arrays  #: by site, whether its part of the loss is finite
    finite_updates: Arrays  #: by site or measure, whether its update is
    surveys: dict[str, PyTree]  #: by site, what its term found out for the proposers

    def fault(self) -> str:
        """Describe what was not finite, for an error; empty if all was well."""
        flags = jax.device_get((self.finite_parts, self.finite_updates))
        for what, finite in zip(("the ELBO's term for", "the update of"), flags, strict=True):
            if names := [repr(name) for name, good in finite.items() if not good]:
                return f"{what} {', '.join(names)}"
        return ""


def _finite(trees: dict[str, PyTree]) -> Arrays:
    flags = jax.tree.map(lambda x: jnp.isfinite(x).all(), trees)
    return {name: jnp.array(jax.tree.leaves(tree)).all() for name, tree in flags.items()}


def step(
    layout: Layout, state: State, problem: Problem, batch: Batch, pace: Pace
) -> tuple[State, StepInfo]:
    """Move the summaries by their natural gradient, and the other sites by their own rules."""
    objective, learned, memory = Objective(layout, problem.program), state.learned, state.optimizer
    noise = learned.normals.noise(Keys(fold_in(pace.key, pace.number)))
    elbo = partial(
        objective.elbo,
        state=state,
        batch=batch,
        noise=noise,
        forming=pace.forming,
        surveying=pace.surveying,
    )
    if layout.has_gradients:
        (value, found), slope = jax.value_and_grad(elbo, has_aux=True)(learned)
        slope = jax.tree.map(jnp.negative, devices.mean(slope))
        # Line searches and adaptive step sizes also ask for the loss, or for its function.
        updates, memory = optax.with_extra_args_support(layout.optimizer).update(
            slope,
            memory,
            learned,
            value=-value,
            grad=slope,
            value_fn=lambda learned: -elbo(devices.mean(learned))[0],
        )
        learned = optax.apply_updates(learned, updates)  # type: ignore[assignment]
    else:
        value, found = elbo(learned)
    summaries = {
        name: combine(found.families[name], old, found.summaries[name], (1 - pace.rate, pace.rate))
        for name, old in state.summaries.items()
    }
    bases = dict(state.learned.bases)
    for root in layout.structure.roots:
        if old := {site: bases[site] for site in layout.structure.learned_base_sites(root)}:
            base = objective.centre(state).base(root)
            bases |= hyperpriors.improve(root, base, old, summaries[root].statistics)
    normals = {n: (loc, learned.normals.log_scale[n]) for n, loc in learned.normals.loc.items()}
    finite = _finite(found.parts), _finite(summaries | normals | learned.params)
    state = State(summaries, found.concentrations, learned._replace(bases=bases), memory)
    return state, StepInfo(-value, *finite, found.surveys)


def rescale(
    layout: Layout, sites: Collection[str], state: State, problem: Problem, factor: Scalar
) -> State:
    """The state in which each row of these sites counts ``factor`` times."""
    run, summaries = Objective(layout, problem.program).centre(state), dict(state.summaries)
    roots = (node for node in layout.structure.roots.values() if set(node.terms) & set(sites))
    for name in (name for node in roots for name in node.levels):
        old = summaries[name]
        summaries[name] = combine(family_of(run, name), old, old, (factor, 0.0))
    return state._replace(summaries=summaries)


def counts(layout: Layout, state: State, problem: Problem) -> Arrays:
    """By measure, the expected rows on each atom, with those of its descendants."""
    return Objective(layout, problem.program).counts(state)
