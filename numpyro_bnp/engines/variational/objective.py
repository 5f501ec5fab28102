"""The ELBO, and one update of every variational parameter.

With closed forms alone, a full step is the coordinate ascent of Blei and Jordan (2006), and a
partial one on a minibatch is the natural-gradient step of Hoffman, Blei, Wang and Paisley (2013).
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.sharding import Mesh
from jax.typing import ArrayLike

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.family import Family
from numpyro_bnp.core.proposals import ExpectedSeating
from numpyro_bnp.core.summaries import Summary, combine, log_prob_local
from numpyro_bnp.core.terms import Means
from numpyro_bnp.core.types import Arrays, Key, PyTree, Scalar
from numpyro_bnp.engines.program import Program, Run, placeholder
from numpyro_bnp.engines.variational import concentrations, hyperpriors, levels
from numpyro_bnp.engines.variational.batches import NO_ROWS, Batch
from numpyro_bnp.engines.variational.state import Layout, Learned, Normals, State
from numpyro_bnp.ops import devices, threefry
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import slope_only, weighted_logs


class Outcome(NamedTuple):
    """What one step returns."""

    state: State
    loss: Scalar  #: of the state before the update
    #: By site, whether its part of the loss is finite, and whether its update is.
    finite: tuple[Arrays, Arrays]
    surveys: dict[str, PyTree]  #: by site, what its term found out for the proposers


def add(
    summaries: dict[str, Summary],
    family: Family | None,
    root: str,
    level: str,
    own: Summary,
    statistics: PyTree,
    scale: ArrayLike,
) -> dict[str, Summary]:
    """Add a term's rows to the summaries, counting each ``scale`` times.

    ``own`` goes to ``level``, the measure that it draws from. ``statistics`` go to the root, which
    owns the atoms.
    """
    additions = {root: Summary(jnp.zeros(()), statistics)}
    additions[level] = own._replace(statistics=statistics) if level == root else own
    return summaries | {
        name: combine(family if name == root else None, summaries[name], new, (1.0, scale))
        for name, new in additions.items()
    }


def family_of(run: Run, name: str) -> Family | None:
    """The family that a measure's statistics belong to. A child has none."""
    return run.measure(name).family if run.measure(name).parent is None else None


def _atoms_bound(family: Family, statistics: PyTree) -> Array:
    """``-KL(posterior || prior)``, which is the log marginal less the expected log likelihood.

    The latter is the slope of the log marginal as the statistics are scaled. It is held constant
    under differentiation, as it cancels against the rows' part, where the posterior is held too.
    """
    frozen, one = lax.stop_gradient(family), jnp.ones(())
    _, expected = jax.jvp(
        lambda t: frozen.log_marginal(frozen.rescale(statistics, t)), [one], [one]
    )
    return (family.log_marginal(statistics) - expected).sum()


@dataclass(frozen=True)
class Objective:
    """The ELBO of a model, as a function of a state and a batch of rows."""

    layout: Layout
    program: Callable[[PyTree], Program]  #: the model on a batch's streamed or sharded arguments
    optimizer: optax.GradientTransformation
    mesh: Mesh | None = None  #: of sharded data

    def compile(
        self,
        fn: Callable[..., PyTree],
        inputs: tuple[PyTree, ...],
        outputs: PyTree = devices.SHARED,
    ) -> jit:
        """``fn`` for each device to run on its own rows, given these layouts."""
        return jit(devices.spread(fn, self.mesh, inputs, outputs))

    def run(self, batch: Batch, learned: Learned, position: Arrays) -> Run:
        """Run the model. The conjugate sites get stand-ins, which nothing reads."""
        params = self.layout.constrain(learned.params)
        position = lax.stop_gradient(learned.bases) | position
        return self.program(batch.arrays).run({}, position, draw=placeholder, params=params)

    def centre(self, state: State, batch: Batch = NO_ROWS, moved: Arrays | None = None) -> Run:
        """Run the model with each normal site at its unconstrained mean, unless it is ``moved``."""
        means = state.concentrations.loc | state.learned.normals.loc
        return self.run(batch, state.learned, means | (moved or {}))

    @cached_property
    def row_counts(self) -> Callable[[State], Arrays]:
        """From a state to :func:`levels.row_counts`."""

        def count(state: State) -> Arrays:
            run = self.centre(state)
            return levels.row_counts(self.layout.structure, run, state.summaries)

        if all(len(node.levels) == 1 for node in self.layout.structure.nodes.values()):
            return lambda state: {name: s.counts for name, s in state.summaries.items()}
        return jit(count)

    def rescale(self, sites: Collection[str], state: State, factor: Scalar) -> State:
        """The state in which each row of these sites counts ``factor`` times."""
        run, summaries = self.centre(state), dict(state.summaries)
        for node in self.layout.structure.roots.values():
            for name in node.levels if set(node.terms) & set(sites) else ():
                old = summaries[name]
                summaries[name] = combine(family_of(run, name), old, old, (factor, 0.0))
        return state._replace(summaries=summaries)

    def _weights(
        self,
        state: State,
        seating: ExpectedSeating,
        batch: Batch,
        learned: Learned,
        position: Arrays,
        point: Arrays,
    ) -> tuple[Array, tuple[Arrays, Arrays]]:
        """The integrand of the quadrature, at the unconstrained concentrations ``point``.

        :return: their log density with the weights collapsed, and a pair to be averaged: the parts
            of the ELBO that belong to the concentrations and weights, and the roots' mean log
            weights.
        """
        structure, run = self.layout.structure, self.run(batch, learned, position | point)
        parts = {
            n: run.log_prob(n).sum() for kind, n in structure.factors_of(point) if kind == "site"
        }
        parts |= {name: parts.get(name, 0.0) + run.log_jacobians[name] for name in point}
        density, log_weights = sum(parts.values(), jnp.zeros(())), {}
        for name in (name for name in structure.nodes if structure.nodes[name].collapsed):
            process, own = run.process(name), state.summaries[name]
            if structure.nodes[name].local:
                if not structure.nodes[name].uniform:
                    continue
                log_prob = part = log_prob_local(process, own.statistics)
            elif name in seating.relaxed:
                log_prob = part = process.log_prob_relaxed(seating.relaxed[name])
            elif name in seating.tables:
                seated = seating.tables[name], seating.counts[name]
                log_prob = part = process.log_prob_seating(*seated).sum()
            else:
                counts = seating.counts[name]
                log_weights[name] = lax.stop_gradient(process.expected_log_weights(counts))
                log_prob = process.log_prob_counts(counts).sum()
                log_orderings = gammaln(counts.sum(-1) + 1) - gammaln(counts + 1).sum(-1)
                part = log_prob - (log_orderings + (own.counts * log_weights[name]).sum(-1)).sum()
            parts[f"{name}_weights"] = part + seating.offsets.get(name, 0.0)
            density += log_prob
        return density, (parts, log_weights)

    def _means(
        self,
        run: Run,
        root: str,
        state: State,
        mean_log_weights: Arrays,
        batch: Batch,
        surveying: Scalar | None,
    ) -> Means:
        structure, statistics = self.layout.structure, state.summaries[root].statistics
        hierarchy, nodes = run.hierarchy(structure, root), structure.nodes
        collapsed = {name: x for name, x in mean_log_weights.items() if nodes[name].collapsed}
        law = None
        if statistics is not None:
            law = lax.stop_gradient(run.measure(root).flat_family).posterior(statistics)
        log_weights = hierarchy.log_weights | collapsed
        return Means(hierarchy, log_weights, law, statistics, surveying, batch.forming)

    def _prior_parts(self, run: Run, root: str, means: Means, parts: Arrays) -> Arrays:
        """The parts of the ELBO to add or replace for the priors of one hierarchy.

        Usually the atoms' part is added. If the terms do not bound the evidence, the reported loss
        is their log likelihood alone, so the priors' parts are made zero but keep their gradients.
        """
        structure, bounded = self.layout.structure, self.layout.bounds_evidence(root)
        if means.statistics is not None and (bounded or structure.parents["atoms", root]):
            bound = _atoms_bound(run.measure(root).flat_family, means.statistics)
            if sites := structure.learned_base_sites(root):
                bound += hyperpriors.log_volume(run, root, sites, means.statistics)
            parts = parts | {f"{root}_atoms": bound}
        if bounded:
            return parts
        names = {
            f"{level}_{part}" for level in means.hierarchy.levels for part in ("weights", "atoms")
        }
        return {name: slope_only(parts[name]) for name in sorted(names & parts.keys())}

    def _elbo(
        self, learned: Learned, state: State, batch: Batch, noise: Arrays, surveying: Scalar | None
    ) -> tuple[Array, tuple]:
        """The ELBO at one draw of the sampled sites, which ``noise`` determines.

        It comes with its parts by name, the improved law of the concentrations, the summaries that
        a full step would give, each measure's family, and the terms' surveys.
        """
        structure, position = self.layout.structure, learned.normals.at(noise)
        frozen = lax.stop_gradient((learned, position))
        centre = self.run(batch, frozen[0], frozen[1] | state.concentrations.loc)
        seating = levels.seat(structure, centre, state.summaries)
        q, (parts, log_weights) = concentrations.improve(
            partial(self._weights, state, seating, batch, *frozen), state.concentrations
        )
        if self.layout.has_gradients:
            parts, _ = concentrations.average(
                partial(self._weights, state, seating, batch, learned, position), q
            )
        run = self.run(batch, learned, position | q.loc)
        for kind, name in structure.parents:
            if kind == "site" and name not in parts:
                parts[name] = batch.scales.get(name, 1.0) * run.log_prob(name).sum()
                if name in structure.row_sites:
                    parts[name] = devices.total(parts[name])
        for name in position | learned.bases:
            parts[name] = parts.get(name, 0.0) + run.log_jacobians[name].sum()
        summaries, surveys = jax.tree.map(jnp.zeros_like, state.summaries), dict[str, PyTree]()
        for name, counts in seating.counts.items():
            # Weights with no closed form also need the gradient from their children's tables.
            if name in seating.log_weights and not structure.nodes[name].collapsed:
                child_tables = counts - state.summaries[name].counts
                log_prob_tables = weighted_logs(
                    child_tables, run.measure(name).group_log_weights
                ).sum()
                parts[f"{name}_weights"] = slope_only(log_prob_tables)
        for root in structure.roots:
            means = self._means(
                run, root, state, seating.log_weights | log_weights, batch, surveying
            )
            parts |= self._prior_parts(run, root, means, parts)
            for site in structure.nodes[root].terms:
                term, scale = batch.term(run, site), batch.scales.get(site, 1.0)
                elbo, own, statistics, others, surveys[site] = term.expect(means)
                elbo = jnp.where(run.fn(site).supports(term.rows), elbo, -jnp.inf)
                for name, more in devices.total(others).items():
                    more = summaries[name].counts + scale * more
                    summaries[name] = summaries[name]._replace(counts=more)
                elbo, own = devices.total((elbo, own))
                statistics = None if means.law is None else means.law.merge_devices(statistics)
                parts[site] = parts.get(site, 0.0) + scale * elbo
                summaries = add(
                    summaries, means.law, root, term.measure.name, own, statistics, scale
                )
        elbo = cast(Array, sum(parts.values(), learned.normals.entropy() + q.entropy()))
        families = {name: family_of(run, name) for name in summaries}
        return elbo, (parts, q, summaries, lax.stop_gradient(families), surveys)

    def targets(
        self, key: Key, state: State, batch: Batch
    ) -> tuple[Array, Normals, dict[str, Summary]]:
        """The ELBO, differentiable in ``state.learned``, and where a full natural step leads."""
        noise = state.learned.normals.noise(Keys(key))
        fixed = lax.stop_gradient(state)
        elbo, (_, q, summaries, _, _) = self._elbo(state.learned, fixed, batch, noise, None)
        return elbo, q, summaries

    def step(
        self,
        key: Key,
        i: Scalar,
        state: State,
        batch: Batch,
        rate: Scalar,
        surveying: Scalar | None,
    ) -> Outcome:
        """Update number ``i``, with a natural-gradient step of size ``rate``."""
        learned, optimizer = state.learned, state.optimizer
        noise = learned.normals.noise(Keys(threefry.fold_in(key, i)))
        elbo = partial(self._elbo, state=state, batch=batch, noise=noise, surveying=surveying)
        if self.layout.has_gradients:
            (value, aux), slope = jax.value_and_grad(elbo, has_aux=True)(learned)
            slope = jax.tree.map(jnp.negative, devices.mean(slope))
            # Line searches and adaptive step sizes also ask for the loss, or for its function.
            updates, optimizer = optax.with_extra_args_support(self.optimizer).update(
                slope,
                optimizer,
                learned,
                value=-value,
                grad=slope,
                value_fn=lambda learned: -elbo(devices.mean(learned))[0],
            )
            learned = optax.apply_updates(learned, updates)  # type: ignore[assignment]
        else:
            value, aux = elbo(learned)
        parts, q, targets, families, surveys = aux
        summaries = {
            name: combine(families[name], old, targets[name], (1 - rate, rate))
            for name, old in state.summaries.items()
        }
        learned = learned._replace(bases=self._improved_bases(state, batch, summaries))
        normals = {n: (loc, learned.normals.log_scale[n]) for n, loc in learned.normals.loc.items()}
        finite = _finite(parts), _finite(summaries | normals | learned.params)
        return Outcome(State(summaries, q, learned, optimizer), -value, finite, surveys)

    def _improved_bases(self, state: State, batch: Batch, summaries: dict[str, Summary]) -> Arrays:
        structure, bases = self.layout.structure, dict(state.learned.bases)
        for root in filter(structure.learned_base_sites, structure.roots):
            old = {site: bases[site] for site in structure.learned_base_sites(root)}
            base = self.centre(state, batch).base(root)
            bases |= hyperpriors.improve(root, base, old, summaries[root].statistics)
        return bases


def _finite(trees: dict[str, PyTree]) -> Arrays:
    flags = jax.tree.map(lambda x: jnp.isfinite(x).all(), trees)
    return {name: jnp.array(jax.tree.leaves(tree)).all() for name, tree in flags.items()}
