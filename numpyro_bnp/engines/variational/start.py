"""The first state of a fit."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import biject_to

from numpyro_bnp.core.summaries import Summary, no_statistics
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.start import initial_values, start_terms
from numpyro_bnp.engines.tracing.problem import Problem
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.hyperpriors import first_estimates
from numpyro_bnp.engines.variational.objective import Objective
from numpyro_bnp.engines.variational.state import Layout, Learned, Normals, State
from numpyro_bnp.ops import devices, rprop
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.types import Arrays, Key, PyTree

# Each normal law starts with a standard deviation of about 0.1, in unconstrained space, as in
# NumPyro's automatic guides.
_INITIAL_LOG_SCALE = -2.3
# The steps of Rprop that take atoms with no closed form to their starting clusters. Its steps grow
# geometrically, so these reach data of any scale that float32 can fit.
_SETTLING_STEPS = 100
# The draws from which the quartiles of a prior are estimated. They only start an empty atom.
_PRIOR_DRAWS = 64
_NORMAL_INTERQUARTILE_RANGE = 1.349


def init(
    layout: Layout, key: Key, problem: Problem, batch: Batch, params: dict[str, PyTree]
) -> tuple[State, Arrays, Arrays]:
    """Begin a fit, with these values of the model's params.

    :return: a state, the labels for the first step to hold, and for ``require_finite``, where each
        site's density was not finite.
    """
    structure, keys, program = layout.structure, Keys(key), problem.program
    skip = [*structure.terms, *structure.label_sites.values(), *structure.conjugate_sites]
    values, failures = initial_values(keys(), program, structure, {}, skip)
    run = program.run(values, params=params)

    def normals(names: tuple[str, ...]) -> Normals:
        loc = {name: jnp.asarray(run.unconstrained(name), float) for name in names}
        return Normals(
            loc, {name: jnp.full(x.shape, _INITIAL_LOG_SCALE, float) for name, x in loc.items()}
        )

    params = jax.tree.map(lambda x: jnp.asarray(x, float), layout.unconstrain(params))
    sampled, summaries, labels = normals(layout.sampled), dict[str, Summary](), Arrays()
    for root in structure.roots:
        clusters = batch.clusters(run, structure, root)
        first = start_terms(keys, clusters, "start_fit", batch.scales)
        if clusters.conjugate and clusters.terms and root not in first.summaries:
            rows, measure = next(iter(clusters.terms.values())).rows, clusters.measure
            zeros = jnp.zeros(measure.group_log_weights.shape)
            first.summaries[root] = Summary(zeros, no_statistics(measure.flat_family, rows))
        levels = clusters.hierarchy.log_weights.items()
        summaries |= {n: Summary(jnp.zeros(x.shape), None) for n, x in levels} | first.summaries
        labels |= first.labels
        for proposer in (proposer for name, proposer in layout.proposers if name == root):
            sampled = sampled.with_laws(proposer.first_laws(clusters, first.labels))
    learned = Learned(sampled, params, first_estimates(run, layout.estimated))
    state = State(summaries, normals(layout.integrated), learned, layout.optimizer.init(learned))
    return _settle_atoms(Objective(layout, program), state, batch, labels), labels, failures


def log_prior(run: Run, sites: Iterable[str]) -> Array:
    """The log prior of these sites in unconstrained space."""
    parts = (run.log_prob(site).sum() + run.log_jacobians[site].sum() for site in sites)
    return sum(parts, jnp.zeros(()))


def _settle_atoms(objective: Objective, state: State, batch: Batch, labels: Arrays) -> State:
    """Move atoms that have no closed form to their posterior modes given the starting labels."""
    structure, normals = objective.layout.structure, state.learned.normals
    roots = (name for name in structure.roots if objective.layout.keeps_labels(name))
    nodes = [structure.nodes[name] for name in roots if not structure.nodes[name].conjugate]
    atoms = {
        site: normals.loc[site] for node in nodes for site in node.atom_sites if site in normals.loc
    }
    if not atoms:
        return state

    def loss(atoms: Arrays, carry: None, _: Array) -> tuple[Array, None]:
        run = objective.centre(state, atoms)
        total = log_prior(run, atoms)
        for site in (site for node in nodes for site in node.terms):
            seeded = batch.term(run, site).log_prob_seeded(structure.labels_of(site, labels))
            total += devices.count() * seeded
        return -total, carry

    atoms, _ = rprop.descend(loss, atoms, None, _SETTLING_STEPS)
    return state._replace(
        learned=state.learned._replace(normals=normals._replace(loc=normals.loc | atoms))
    )


def prior_normals(run: Run, sites: tuple[str, ...]) -> Normals:
    """Normals that match the median and interquartile range of these sites' priors."""
    keys, q = Keys(jax.random.key(0)), Normals({}, {})
    for name in sites:
        fn = run.sites[name]["fn"]
        draws = biject_to(fn.support).inv(fn.sample(keys(), (_PRIOR_DRAWS,)))
        low, q.loc[name], high = jnp.quantile(draws, jnp.array([0.25, 0.5, 0.75]), 0)
        q.log_scale[name] = jnp.log((high - low) / _NORMAL_INTERQUARTILE_RANGE)
    return jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), q)
