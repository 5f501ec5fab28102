"""Each Gibbs move by itself, from arrays to arrays.

The checks of single moves reach the library's internals only through this file. Every model here
has one likelihood, named ``y``.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from helpers import KEY

import numpyro_bnp as bnp
from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.hierarchy import Hierarchy, Level
from numpyro_bnp.core.protocols.moves import Clock, Move
from numpyro_bnp.engines.gibbs import nuts
from numpyro_bnp.engines.program import Program, placeholder
from numpyro_bnp.models.mixture.gibbs import order
from numpyro_bnp.models.mixture.gibbs.collapsed import CollapsedSweeps
from numpyro_bnp.models.mixture.gibbs.split_merge import split_merge
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.models.nested.regroup import regroup
from numpyro_bnp.models.spatial.moves import assign_regions
from numpyro_bnp.models.spatial.process import Auxiliary
from numpyro_bnp.models.topics.split_merge import TopicSplitMerge
from numpyro_bnp.models.topics.tallies import Drawn
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.slice import slice_step


def _bind(model, args, values=None, levels=None):
    """The model's clusters, with zeros at the latent sites that ``values`` leaves out."""
    run = Program(model, args).run(jax.tree.map(jnp.asarray, values or {}), draw=placeholder)
    levels = {n: Level(run.measure(n), run.process(n), True) for n in levels or run.messages}
    return Clusters(Hierarchy(levels), {"y": run.term("y")}, True)


def _partition(clusters, labels, auxiliary=None):
    return _completed(clusters, {"y": Assignment(jnp.asarray(labels, jnp.int32))}, auxiliary)


def _completed(clusters, labels, auxiliary=None):
    hierarchy = clusters.hierarchy
    own, levels = clusters.own_counts(labels), hierarchy.levels
    tables = hierarchy.ascend(own, lambda name, n: levels[name].process.least_tables(n))[1]
    return Partition(labels, own, tables, clusters.statistics(labels), auxiliary)


def _iterate(step, start, size, keep=lambda state: state):
    """What is kept of each state of a chain. ``start()`` is compiled with it."""

    def advance(state, key):
        return (state := step(key, state)), keep(state)

    run = jax.jit(lambda: jax.lax.scan(advance, start(), jax.random.split(KEY, size))[1])
    return jax.device_get(run())


def _each(step, size, *inputs):
    keys = jax.random.split(KEY, size)
    return jax.device_get(jax.jit(jax.vmap(step))(keys, *inputs))


def _labels(partition):
    return partition.labels["y"].labels


def split_merge_chain(model, args, rows, size, dealer=None):
    """Labels, from a start with every row in one cluster."""
    clusters = _bind(model, args)

    def step(key, partition):
        return split_merge(key, clusters, partition, jnp.array(False), dealer=dealer)[0]

    return _iterate(step, lambda: _partition(clusters, np.zeros(rows)), size, _labels)


class _Unheld(Move):
    """A move that runs although the sweep holds the labels."""

    def __init__(self, move):
        self.move, self.name, self.stage = move, move.name, move.stage

    def __call__(self, keys, clusters, partition, clock):
        return self.move(keys, clusters, partition, clock._replace(holding=jnp.array(False)))


def chain_of(move, model, args, size, also=None):
    """Labels that only this move, or list of moves, changes, from one cluster.

    The sweep redraws all else. With ``also``, the draws of that site come second.
    """
    kernel = bnp.AutoGibbs(model, init_clusters=1, verbose=False)
    problem = kernel._bind(Program(model, args))
    gibbs = kernel._steps(problem, 0)
    (root,) = gibbs.plan.moves
    chosen = move if isinstance(move, list) else [move]
    counters = tuple(name for move in chosen for name in move.counters(problem.structure, root))
    plan = replace(gibbs.plan, moves={root: [*map(_Unheld, chosen)]}, counters=counters)
    gibbs = replace(gibbs, plan=plan, undisturbed=False)

    def start():
        return gibbs.init(KEY, problem, {})[0]._replace(held={root: jnp.int32(size)})

    def keep(state):
        return (state.labels["y"], state.z[also]) if also else state.labels["y"]

    return _iterate(lambda _, state: gibbs.step(state, problem)[0], start, size, keep)


def topic_chain(model, args, documents, words, size):
    """The topics of tokens that differ in document or word, sorted by those, under split-merge."""
    clusters, move = _bind(model, args), TopicSplitMerge(1.0)
    term, clock = (
        clusters.terms["y"],
        Clock(*jnp.array([2, 1]), False, {"G0_split": 0, "G0_merge": 0}),
    )

    def start():
        first = np.eye(term.measure.truncation)[0]
        tokens = jnp.array([documents, words, 0 * words], jnp.int32)
        drawn = Drawn(*(jnp.outer(np.bincount(x), first) for x in (documents, words)), tokens)
        return _completed(clusters, {"y": drawn})

    def keep(partition):
        documents, words, labels = partition.labels["y"].tokens
        return labels[jnp.lexsort((words, documents))]

    return _iterate(lambda key, x: move(Keys(key), clusters, x, clock)[0], start, size, keep)


def collapsed_chain(model, args, labels, size):
    """Labels under collapsed sweeps alone, with no warm-up, from these ``labels``."""
    clusters, move = _bind(model, args), CollapsedSweeps(None)
    seen = dict.fromkeys(move.counters(None, "G"), 0)

    def step(key, partition):
        return move(Keys(key), clusters, partition, Clock(*jnp.array([0, 0]), False, seen))[0]

    return _iterate(step, lambda: _partition(clusters, labels), size, _labels)


def reorder_chain(model, args, labels, size, last_only=False):
    clusters = _bind(model, args)

    def step(key, partition):
        if last_only:
            new = order.swap_last(key, clusters, clusters.root_counts(partition))
            return clusters.renumber(partition, new)
        new = order.reorder(key, clusters, clusters.root_counts(partition))[0]
        return clusters.renumber(partition, new)

    return _iterate(step, lambda: _partition(clusters, labels), size, _labels)


def regroup_chain(model, args, levels, labels, size):
    """The labels of the groups, given the rows' ``labels``. ``levels`` omits the outer measure."""
    clusters = _bind(model, args, levels=levels)
    term, labels = clusters.terms["y"], jnp.asarray(labels, jnp.int32)

    def step(key, groups):
        return regroup(key, clusters.hierarchy, term.given(groups), labels, groups)

    return _iterate(step, lambda: jnp.zeros(term.num_groups, jnp.int32), size)


def rephase_chain(model, args, size):
    """Labels shaped (size, people, 2) and their alleles, under sticks of one half."""
    term = _bind(model, args).terms["y"]

    def step(key, state):
        *state, afresh = state
        return *term.rephase(key, *state, term.measure.flat_family, afresh), False

    def start():
        return jnp.zeros(term.rows.size, jnp.int32), jnp.zeros(term.rows.value.shape), True

    found = _iterate(step, start, size, lambda state: jnp.c_[state[0], state[1]])
    found = found.reshape(size, -1, 2, found.shape[-1])
    return found[..., 0], found[..., 1:]


def imputations(model, args, values, labels, size):
    """The completed rows, given the atoms and the labels."""
    term, labels = _bind(model, args, values).terms["y"], jnp.asarray(labels)
    return _each(
        lambda key: term.completed(Assignment(labels, term.impute(key, labels))).rows.value, size
    )


def table_counts(model, args, name, counts, size):
    """The tables of the child ``name``, under a parent whose sticks are one half."""
    hierarchy, counts = _bind(model, args).hierarchy, jnp.asarray(counts, float)
    process, base = (
        hierarchy.levels[name].process,
        hierarchy.parent_log_weights(name, hierarchy.log_weights),
    )
    keys = jax.random.split(KEY, size)
    return np.asarray(jax.lax.map(lambda key: process.draw_tables(key, base, counts), keys))


def _atom_regions(clusters, labels, regions):
    return jnp.zeros(clusters.measure.truncation, jnp.int32).at[labels].set(regions)


def spatial_mover(model, args, repeats):
    """A function of a move's name and of many states, which gives their next labels and regions.

    A state is each row's label, each row's region and ``log(u)``. The moves compile together.
    """
    clusters = _bind(model, args)

    def step(move, partition, key):
        counts, auxiliary = partition.own[clusters.hierarchy.root], partition.auxiliary
        auxiliary = clusters.process.draw_regions(key, counts, auxiliary, counts.any(0))
        arrange = partial(assign_regions, clusters, move == 2)
        return jax.lax.cond(
            move == 1,
            lambda: partition._replace(auxiliary=auxiliary),
            lambda: split_merge(key, clusters, partition, jnp.array(False), arrange, True)[0],
        ), None

    @jax.jit
    def advance(move, *states):
        def one(inputs):
            key, labels, regions, log_u = inputs
            auxiliary = Auxiliary(log_u, _atom_regions(clusters, labels, regions))
            start, keys = _partition(clusters, labels, auxiliary), jax.random.split(key, repeats)
            end = jax.lax.scan(lambda *x: step(move, *x), start, keys)[0]
            return _labels(end), end.auxiliary.regions[_labels(end)]

        return jax.lax.map(one, (jax.random.split(KEY, len(states[0])), *states))

    return lambda move, *x: jax.device_get(advance(["within", "region", "across"].index(move), *x))


def auxiliary_draws(model, args, labels, regions, gammas):
    """One ``log(u)`` for each state: the rows' labels and regions, and the regions' gammas."""
    clusters = _bind(model, args)
    masses, size = np.asarray(clusters.process.masses), clusters.measure.truncation

    def draw(key, labels, regions, boosted):
        value = jnp.r_[
            boosted, jnp.zeros(len(masses) + size), _atom_regions(clusters, labels, regions)
        ]
        counts = clusters.own_counts({"y": Assignment(labels)})[clusters.hierarchy.root]
        return clusters.process.draw_auxiliary(key, [value], counts).log_u

    # A gamma is its boosted factor times U ** (1 / mass), and a normal of zero gives U = 1 / 2.
    return _each(draw, len(labels), labels, regions, np.log(gammas) + np.log(2) / masses)


def slice_steps(log_density, x, size=None):
    """One step from each entry of ``x``."""
    return _each(lambda key, x: slice_step(key, log_density, x, size=size), len(x), x)


def nuts_steps(potential, x, sizes, step_size):
    """One step from each row of ``x``, which holds atoms whose clusters have these ``sizes``."""
    adaptation = nuts.start_adaptation({"x": ()})._replace(step_size=jnp.array(step_size))
    sizes = {"x": jnp.asarray(sizes, float)}

    def step(key, x):
        return nuts.nuts_step(key, lambda z: potential(z["x"]), {"x": x}, sizes, adaptation, 5)[0]

    return _each(step, len(x), x)["x"]
