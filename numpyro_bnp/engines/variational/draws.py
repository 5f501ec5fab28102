"""Draws from the variational distribution q, and its mean weights and atoms."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.engines.program import placeholder
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational import levels
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.state import Layout, State
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import LOG_2PI
from numpyro_bnp.types import Arrays, Key, Message


def draw_sites(objective: Objective, state: State, key: Key) -> tuple[Run, Arrays]:
    """Run the model at one draw from q. Also returns the log density of q at each of its sites."""
    keys, position = Keys(key), lax.stop_gradient(dict(state.learned.bases))
    log_densities = dict.fromkeys(position, jnp.zeros(()))
    for normals in state.concentrations, state.learned.normals:
        noise = normals.noise(keys)
        position |= normals.at(noise)
        log_densities |= {
            n: -((e * e + LOG_2PI) / 2 + normals.log_scale[n]).sum() for n, e in noise.items()
        }

    def draw(site: Message) -> Array:
        """q has no law for local weights or for data to be simulated, so they get stand-ins."""
        if site["name"] not in structure.latents.keys() - structure.local_sites:
            return placeholder(site)
        value = site["fn"].sample(keys())
        log_densities[site["name"]] = site["fn"].log_prob(value).sum()
        return value

    structure, params = objective.layout.structure, objective.layout.constrain(state.learned.params)
    evidence = levels.evidence(structure, objective.centre(state), state.summaries)
    run = objective.program.run({}, position, draw=draw, params=params, evidence=evidence)
    for name, log_jacobian in run.log_jacobians.items():
        log_densities[name] -= log_jacobian.sum()
    return run, log_densities


def draw_posterior(objective: Objective, state: State, key: Key) -> Arrays:
    """One draw of the latent and recorded sites, with any explicit labels but no local weights."""
    layout, keys = objective.layout, Keys(key)
    run, labels = draw_sites(objective, state, keys())[0], {}
    for name, site in layout.structure.label_sites.items():
        if site in run.latents:
            term = run.term(name)
            drawn = term.report(term.draw(keys, {}, False))[""]
            labels[site] = drawn.reshape(run.latents[site].shape)
    if labels:  # recorded sites may read them
        params = layout.constrain(state.learned.params)
        run = objective.program.run(run.latents | labels, params=params)
    values = run.latents | run.records
    return {name: x for name, x in values.items() if name not in layout.structure.local_sites}


def mean_law(layout: Layout, root: str, state: State, problem: Problem) -> tuple[Array, Family]:
    """The geometric mean weights and the law of the atoms, for a root that has closed forms."""
    run = Objective(layout, problem.program).centre(state)
    counts = levels.seat(layout.structure, run, state.summaries).counts[root]
    law = run.measure(root).flat_family.posterior(state.summaries[root].statistics)
    weights = jax.nn.softmax(run.process(root).expected_log_weights(counts))
    return weights.reshape(-1, counts.shape[-1]).mean(0), law
