"""When a variational fit merges, deletes and splits its topics."""

from collections.abc import Callable
from functools import partial
from typing import cast

import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.protocols.child import Child
from numpyro_bnp.core.protocols.proposals import Fitted, Schedule, Workbench, is_cluster
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summaries, Summary
from numpyro_bnp.data.counts import Counts
from numpyro_bnp.models.topics import births, groups, pruning
from numpyro_bnp.models.topics.expectation import group_prior, local_prior
from numpyro_bnp.models.topics.rows import DocumentRows
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import fold_in, split_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import AtomCounts, Key, Scalar

# These rules of thumb say when edits are tried. Their criteria are in ``pruning`` and ``births``.

# The first pruning comes after this many full passes, or this many minibatches, once the topics
# differ enough to be judged. They count as forming for ``_FORMING`` times as long.
_FIRST_PASS, _FIRST_MINIBATCH = 4, 16
_FORMING = 4
# Routine prunings come at steps that grow by the first factor, or by the second once one of them
# has changed many topics.
_CALM_SPACING, _UNSETTLED_SPACING = 4, 2
# If many topics came or went, they all get this many steps to adjust before the next pruning.
_STEPS_TO_ADJUST = 4
# That also resets the step size to what it was at this step.
_RESTART_STEP = 4
# Each truncation gets at most this many rounds of births, lest births and pruning take turns.
_MOST_ROUNDS_OF_BIRTHS = 8
# A round of births tries only as many topics as there are empty atoms. So once a truncation has
# been raised, rounds follow one another until this many have changed nothing.
_FRUITLESS_TRIES = 3
# Births cost a dozen passes over a sample, and are tried only if this share of the atoms is empty.
_ROOM_FOR_BIRTHS = 0.1
# To bound that cost, the sample of long documents has about this many non-zero counts, but never
# fewer than this many documents.
_ENTRIES_FOR_BIRTHS, _LEAST_DOCUMENTS = 2**17, 64


def _sample_size(num_rows: int, num_entries: int, most_entries: int | None) -> int:
    """How many rows judge an edit, of rows that have so many entries in all."""
    count = pruning.JUDGED_DOCUMENTS
    if most_entries is not None:
        count = min(count, max(most_entries * num_rows // max(num_entries, 1), _LEAST_DOCUMENTS))
    return pruning.enough_rows(count, num_rows, num_entries)


def _judged_rows(
    fitted: Fitted, key: Key, name: str, most_entries: int | None
) -> tuple[Counts, Array]:
    """A row for each of some groups of a measure, and the Dirichlet parameters of their weights."""
    hierarchy, ceiling = fitted.clusters.hierarchy, pruning.FIRST_CONCENTRATION
    terms = [
        cast(DocumentRows, t) for t in fitted.clusters.terms.values() if t.measure.name == name
    ]
    corpus, entries = terms[0].rows.corpus, sum(term.rows.corpus.capacity for term in terms)
    if hierarchy.levels[name].local:
        size = _sample_size(len(corpus), entries, most_entries)
        term = terms[0].take_units(pruning.some_documents(key, corpus, size))
        child, parent_log_weights = local_prior(hierarchy, term, fitted.seating().log_weights)
        child = Child(jnp.minimum(child.concentration, ceiling))
        return term.rows.corpus, child.parameters(parent_log_weights)
    total = terms[0].measure.num_groups
    entries = min(entries * devices.count(), total * corpus.num_words)
    corpus, chosen = groups.summed_groups(key, terms, _sample_size(total, entries, most_entries))
    if name != hierarchy.root:
        return corpus, group_prior(hierarchy, name, fitted.seating().log_weights, ceiling)[chosen]
    # The root has no parent, so the topics' shares of all the tokens stand in for one.
    sizes = fitted.summaries[name].statistics["counts"].sum(1)
    return corpus, jnp.tile(ceiling * sizes / sizes.sum(), (len(corpus), 1))


def _edit(
    fitted: Fitted,
    key: Key,
    change: Callable[..., pruning.TopicEdit],
    most_entries: int | None = None,
) -> tuple[Summaries, Scalar]:
    """Judge by a sample from every site. Returns the summaries and how many topics came or went."""
    hierarchy, summaries = fitted.clusters.hierarchy, dict(fitted.summaries)
    terms = cast(list[DocumentRows], [*fitted.clusters.terms.values()])
    names = dict.fromkeys(term.measure.name for term in terms)
    corpora, priors = zip(*(_judged_rows(fitted, key, n, most_entries) for n in names), strict=True)
    corpus, prior = groups.one_after_another(corpora), jnp.concatenate(priors)
    words = summaries[hierarchy.root].statistics["counts"].T
    edit = change(corpus, terms[0].smoothing, words, prior)

    def transfer(counts: AtomCounts) -> AtomCounts:
        return matmul(counts.reshape(-1, counts.shape[-1]), edit.weights).reshape(counts.shape)

    for name in hierarchy.levels:
        counts, extra = summaries[name]
        if name == hierarchy.root:
            extra = {"counts": edit.words.T}
        elif extra is not None:
            extra = extra | {"tables": transfer(extra["tables"])}
        summaries[name] = Summary(transfer(counts), extra)
    return summaries, edit.changes


def _prune(fitted: Fitted, _: None, key: Key) -> tuple[Summaries, Scalar]:
    return _edit(fitted, key, pruning.prune)


def _split(fitted: Fitted, _: None, key: Key) -> tuple[Summaries, Scalar]:
    sample_key, key = split_key(key)
    return _edit(fitted, sample_key, partial(births.split, key), _ENTRIES_FOR_BIRTHS)


class Pruner(Schedule):
    """Edits topics early, again soon after many have changed, and otherwise ever more rarely.

    A topic model's objective is its log likelihood, which favours more topics and so cannot judge
    an edit. :func:`pruning.prune` and :func:`births.split` have criteria of their own, and no bound
    is sure to rise. Births are tried once nothing is left to prune. The schedule is this package's
    own. The nearest published method is that of Hughes, Kim and Sudderth (2015).

    Until pruning settles, the topics count as forming, and the documents' concentration is capped.
    Without the cap, documents would spread evenly over topics that look alike. That would raise the
    concentration, which would in turn keep those topics alike.
    """

    name = "births, merges, pruning"

    def __init__(self) -> None:
        self.begin(0, minibatch=False)

    def obstacle(self, structure: Structure, root: str) -> str:
        node = structure.nodes[root]
        if not all(issubclass(kind, DocumentRows) for kind in structure.types_of(root)):
            return "some of its rows are not documents"
        of_weights = (
            structure.nodes[structure.terms[site]].weights_obstacle for site in node.terms
        )
        return node.renumbering_obstacle or node.family_obstacle or max(of_weights)

    def begin(self, first_step: int, minibatch: bool) -> None:
        self.first_edit = _FIRST_MINIBATCH if minibatch else _FIRST_PASS
        # The steps after which the next routine edit is due, and any extra one.
        self.routine_edit = max(self.first_edit, 2 ** first_step.bit_length())
        self.extra_edit: int | None = None
        self.spacing = _CALM_SPACING
        self.origin = 0  # the step sizes count the steps since this one
        self.births_left, self.tries_left = _MOST_ROUNDS_OF_BIRTHS, 0

    def note_more_atoms(self, step: int) -> None:
        self.births_left, self.tries_left = _MOST_ROUNDS_OF_BIRTHS, _FRUITLESS_TRIES
        self.extra_edit = step + 2  # it counts the steps taken, so this is after the next one

    def is_forming(self, step: int) -> bool:
        return step < _FORMING * self.first_edit or self.extra_edit is not None

    def step_size(self, step: int) -> float:
        return float(pruning.step_size(step - self.origin))

    def edit(self, bench: Workbench, key: Key, step: int, converged: bool) -> Summaries | None:
        steps = step + 1
        if not (converged or steps in (self.routine_edit, self.extra_edit)):
            return None
        key = fold_in(key, step)
        summaries, changes = bench.call_on_rows(_prune, None, key)
        live = is_cluster(bench.sizes())
        if not changes and self.births_left and (~live).mean() >= _ROOM_FOR_BIRTHS:
            grown, changes = bench.call_on_rows(_split, None, key)
            if changes:
                summaries, self.births_left = grown, self.births_left - 1
        if not changes:
            self.tries_left -= 1
        unsettled = changes > pruning.UNSETTLING_SHARE * live.sum()
        self.extra_edit = steps + _STEPS_TO_ADJUST if unsettled or self.tries_left > 0 else None
        if unsettled:
            self.origin, self.spacing = steps - _RESTART_STEP, _UNSETTLED_SPACING
        if steps == self.routine_edit:
            self.routine_edit *= self.spacing
        return summaries
