"""A recording whose terms are padded, so that its form no longer tells how many rows it has.

The model has already run, on the rows that the user gave, so it never sees the padding. Whatever
else it made with one entry for each row keeps its size, and the recording is then compiled for that
size alone.
"""

import copy
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.core.protocols.terms import Term
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.tracing.objects import Slot
from numpyro_bnp.engines.tracing.recording import AsGiven, Recording, Statement
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.types import Input, PyTree


class Bound(Likelihood):
    """Stands in for a likelihood whose data have been checked, and are held by its term."""

    pytree_data_fields = ("term",)
    support = constraints.dependent

    def __init__(self, term: Any) -> None:
        self.term, self.measure = term, term.measure
        super().__init__(validate_args=False)

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> Term:
        return self.term

    def log_prob(self, value: Input) -> Array:
        return self.term.log_prob()

    def supports(self, rows: PyTree) -> bool:
        return True


def _has_possible_data(staged: Staged, site: Statement, term: Any) -> bool:
    """False if in doubt. Only data that the model computed have not been checked already."""
    value, law, family = site.message["value"], site.message["fn"], term.measure.family
    if not isinstance(value, Slot) or value.like is None:
        return True
    if family is not None and type(family).admits is not Family.admits:
        return False
    while not isinstance(law, Likelihood):
        law = law.base_dist
    support = staged.fixed(law.row_support)
    return support is not None and bool(np.all(support(term.rows.value)))


def _padded_term(staged: Staged, term: Any) -> Any:
    """``None`` if the term cannot be padded, or if latent sites or params change its rows."""
    if type(term).padded is Term.padded or (rows := staged.fixed(term.rows)) is None:
        return None
    vars(term := copy.copy(term))["rows"] = rows
    return term.padded()


def _padded_site(staged: Staged, site: Statement) -> Statement:
    term, sampled = site.prepared["term"], site.prepared.get("sampled_term")
    longer = _padded_term(staged, term)
    if longer is None or not _has_possible_data(staged, site, longer):
        return site
    terms = {"term": longer}
    if sampled is not None:
        is_same = jax.tree.leaves(sampled) == jax.tree.leaves(term)
        terms["sampled_term"] = longer if is_same else _padded_term(staged, sampled)
        if terms["sampled_term"] is None:
            return site
    law = Bound(longer)
    changes = {"fn": law, "value": longer.rows, "given": AsGiven(), "cond_indep_stack": []}
    return site._replace(message=site.message | changes, prepared=terms)


def _plates_in_use(statements: list[Statement]) -> set[str]:
    sites = (x for x in statements if x.message["type"] != "plate")
    own = {frame.name for x in sites for frame in x.message.get("cond_indep_stack", ())}
    return own.union(*(_plates_in_use(x.inner) for x in statements))


def padded(recording: Recording, sites: Collection[str]) -> tuple[Recording, dict[str, Any]]:
    """The recording with those of these likelihood sites padded that can be.

    :return: it, and by site the new terms, of which only the rows and the shapes can be read.
    """
    staged = recording.staged
    statements = [_padded_site(staged, x) if x.name in sites else x for x in staged.code.result]
    terms = {
        x.name: x.prepared.get("sampled_term", x.prepared["term"])
        for x in statements
        if isinstance(x.message.get("fn"), Bound)
    }
    if not terms:
        return recording, {}
    in_use = _plates_in_use(statements)
    kept = [x for x in statements if x.message["type"] != "plate" or x.name in in_use]
    return Recording(staged.with_result(kept), recording.initial_params), terms


def with_padded_terms(
    recording: Recording, structure: Structure, sites: Collection[str]
) -> tuple[Recording, Structure]:
    """As :func:`padded`, with a structure that has the new numbers of rows."""
    recording, terms = padded(recording, sites)
    sizes = {
        site: math.prod(term.label_shapes[""]) if term.label_shapes else term.num_labels
        for site, term in terms.items()
    }
    return recording, replace(structure, num_rows=structure.num_rows | sizes)
