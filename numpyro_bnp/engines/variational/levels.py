"""The weights of every level of a model's hierarchies, from the expected counts of the rows.

A summary holds the counts of the rows that draw directly from its measure. That of a local measure
holds totals over its groups instead, by the group of their parent.
"""

import operator
from dataclasses import replace
from functools import partial

from jax import lax

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.core.protocols.augmented import Augmented
from numpyro_bnp.core.protocols.proposals import ExpectedSeating
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summaries
from numpyro_bnp.engines.conjugate import Evidence
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops.special import log_rising, log_rising_of_mean, weighted_logs
from numpyro_bnp.types import Arrays, AtomCounts, Scalar


def _upper_levels(
    structure: Structure, run: Run, root: str, summaries: Summaries, tables: bool
) -> tuple[Hierarchy, Arrays]:
    """A hierarchy without its local levels, and the counts that each remaining level starts with.

    A local level's totals are added to its parent's: its tables if ``tables``, and else its rows.
    """
    hierarchy = run.hierarchy(structure, root)
    levels = {n: level for n, level in hierarchy.levels.items() if not structure.nodes[n].local}
    own = {name: summaries[name].counts for name in levels}
    for name, level in levels.items():
        if own[name].shape != (shape := level.measure.group_log_weights.shape):
            raise ValueError(
                f"Measure {name!r} has the shape {shape}, but was fitted "
                f"with {own[name].shape}. For new groups, use numpyro_bnp.sample_local."
            )
    for name in (name for name in hierarchy.levels if name not in levels):
        summary = summaries[name]
        own[hierarchy.parent(name).name] += (
            summary.statistics["tables"] if tables else summary.counts
        )
    return replace(hierarchy, levels=levels), own


def _seat_root(
    hierarchy: Hierarchy, own: Arrays, direct: AtomCounts, rows: AtomCounts | None
) -> ExpectedSeating:
    """The seating of one hierarchy. Of its offsets, only the root's is filled in.

    :param direct: the counts of the rows that draw directly from the root.
    :param rows: all the rows under the root, if it has auxiliary variables.
    """
    root, process = hierarchy.root, hierarchy.root_process
    if isinstance(process, Augmented) and rows is not None:
        relax = partial(process.relax, rows=rows)
        counts, tables = hierarchy.balance(own, lambda n: relax(n).log_weights)
        law = relax(counts[root])
        log_weights = hierarchy.descend(counts, lambda _: law.log_weights)
        offset = law.constant - weighted_logs(counts[root], law.log_weights).sum()
        return ExpectedSeating(counts, tables, log_weights, {root: offset}, {root: law})
    counts, tables = hierarchy.balance(own, process.expected_log_weights)
    log_weights = hierarchy.descend(counts, process.expected_log_weights)
    offset = -weighted_logs(counts[root] - direct, log_weights[root]).sum()
    return ExpectedSeating(counts, tables, log_weights, {root: offset}, {})


def _child_offset(hierarchy: Hierarchy, name: str, seating: ExpectedSeating) -> Scalar:
    """A collapsed child's part of the ELBO, less what the quadrature and the rows account for."""
    child, n = hierarchy.levels[name].process, seating.counts[name]
    c = child.parameters(hierarchy.parent_log_weights(name, seating.log_weights))
    by_atom = log_rising_of_mean(c, n)
    by_group = log_rising(child.total, n.sum(-1)) + child.log_prob_seating(seating.tables[name], n)
    return by_atom.sum() - by_group.sum() - weighted_logs(n, seating.log_weights[name]).sum()


def seat(structure: Structure, run: Run, summaries: Summaries) -> ExpectedSeating:
    """Find counts, expected tables and mean weights that agree, at ``run``'s concentrations.

    Each depends on the others, so they come from a few fixed-point steps. No gradient flows through
    them.
    """
    whole = ExpectedSeating({}, {}, {}, {}, {})
    for root, node in structure.roots.items():
        hierarchy, own = _upper_levels(structure, run, root, summaries, tables=True)
        if len(node.levels) == 1 and not node.has_auxiliary:
            whole.counts.update(own)
            continue
        rows = _rows(structure, run, root, summaries)[root] if node.has_auxiliary else None
        part = _seat_root(hierarchy, own, summaries[root].counts, rows)
        part.offsets.update({n: _child_offset(hierarchy, n, part) for n in hierarchy.seated})
        whole = ExpectedSeating._make(map(operator.or_, whole, part))
    return lax.stop_gradient(whole)


def evidence(structure: Structure, run: Run, summaries: Summaries) -> Evidence:
    """The counts and statistics that give the conjugate sites their variational posteriors."""
    seating = seat(structure, run, summaries)
    paired = {name: (seating.counts[name], x) for name, x in seating.relaxed.items()}
    return {
        name: (counts if structure.nodes[name].collapsed else None, summaries[name].statistics)
        for name, counts in (seating.counts | paired).items()
    }


def row_counts(structure: Structure, run: Run, summaries: Summaries) -> Arrays:
    """By measure, the expected rows on each atom, with those of its descendants."""
    by_root = (_rows(structure, run, root, summaries) for root in structure.roots)
    return {name: x for counts in by_root for name, x in counts.items()}


def _rows(structure: Structure, run: Run, root: str, summaries: Summaries) -> Arrays:
    hierarchy, own = _upper_levels(structure, run, root, summaries, tables=False)
    return hierarchy.rows(own)
