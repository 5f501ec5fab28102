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
from numpyro_bnp.ops.padding import MOST_PADDED_ROWS, STEP_OF_ROWS, padded_size
from numpyro_bnp.types import Input, PyTree

# Each draw of a site would hold its padding too. So a site that is drawn is padded by at most this
# many numbers, or else by this share of its own. They bear on speed and memory.
_MOST_DRAWN_PADDING, _SHARE_OF_DRAWN_PADDING = 2**12, 0.25
_NO_PLATES: dict[str, Any] = {"cond_indep_stack": []}


class Bound(Likelihood):
    """Stands in for a likelihood whose data have been checked, and are held by its term."""

    pytree_data_fields = ("term", "law")
    support = constraints.dependent

    def __init__(self, term: Any, law: Likelihood | None = None) -> None:
        """:param law: the likelihood with as many rows as the term, if it is to be sampled."""
        self.term, self.measure, self.law = term, term.measure, law
        super().__init__(validate_args=False)

    def bind(self, value: Input, mask: Input = None, name: str | None = None) -> Term:
        return self.term

    def log_prob(self, value: Input) -> Array:
        return self.term.log_prob()

    def supports(self, rows: PyTree) -> bool:
        return True


def _likelihood(site: Statement) -> Likelihood:
    """What lies under a site's plates and masks."""
    law = site.message["fn"]
    while not isinstance(law, Likelihood):
        law = law.base_dist
    return law


def _has_possible_data(staged: Staged, site: Statement, term: Any) -> bool:
    """False if in doubt. Only data that the model computed have not been checked already."""
    value, family = site.message["value"], term.measure.family
    if not isinstance(value, Slot) or value.like is None:
        return True
    if family is not None and type(family).admits is not Family.admits:
        return False
    support = staged.fixed(_likelihood(site).row_support)
    return support is not None and bool(np.all(support(term.rows.value)))


def _padded_term(staged: Staged, term: Any) -> Any:
    """``None`` if the term cannot be padded, or if latent sites or params change its rows."""
    if type(term).padded is Term.padded or (rows := staged.fixed(term.rows)) is None:
        return None
    vars(term := copy.copy(term))["rows"] = rows
    return term.padded()


def _padded_law(staged: Staged, site: Statement, size: int) -> Likelihood | None:
    """``None`` if the law cannot be padded, or if latent sites or params change its rows."""
    law, shape = copy.copy(_likelihood(site)), site.prepared["term"].shape
    own, longer = (count * math.prod(law.event_shape) for count in (math.prod(shape), size))
    if longer - own > max(_MOST_DRAWN_PADDING, _SHARE_OF_DRAWN_PADDING * own):
        return None
    if (of_rows := staged.fixed((law.covariates, law.measure.index))) is None:
        return None
    law.covariates, law.measure = of_rows[0], law.measure.replace(index=of_rows[1])
    return law.padded(shape, size)


def _observed_site(staged: Staged, site: Statement, with_law: bool) -> Statement:
    term, sampled = site.prepared["term"], site.prepared.get("sampled_term")
    longer = _padded_term(staged, term)
    if longer is None or not _has_possible_data(staged, site, longer):
        return site
    terms, law = {"term": longer}, None
    if sampled is not None:
        is_same = jax.tree.leaves(sampled) == jax.tree.leaves(term)
        terms["sampled_term"] = longer if is_same else _padded_term(staged, sampled)
        if terms["sampled_term"] is None:
            return site
    if with_law and (law := _padded_law(staged, site, longer.rows.size)) is None:
        return site
    changes = {"fn": Bound(longer, law), "value": longer.rows, "given": AsGiven()}
    return site._replace(message=site.message | changes | _NO_PLATES, prepared=terms)


def _unobserved_site(staged: Staged, site: Statement) -> Statement:
    """A site that is only to be drawn. It is padded unless something reads its value."""
    size = math.prod(site.prepared["term"].shape)
    value = staged.code.arguments[0].latents[site.name]
    others = [x for x in staged.code.result if x is not site]
    if size > MOST_PADDED_ROWS or staged.reads(others, value, effects=True):
        return site
    if (law := _padded_law(staged, site, padded_size(size, STEP_OF_ROWS))) is None:
        return site
    return site._replace(message=site.message | {"fn": law} | _NO_PLATES, prepared={})


def _plates_in_use(statements: list[Statement]) -> set[str]:
    sites = (x for x in statements if x.message["type"] != "plate")
    own = {frame.name for x in sites for frame in x.message.get("cond_indep_stack", ())}
    return own.union(*(_plates_in_use(x.inner) for x in statements))


def padded(
    recording: Recording, sites: Collection[str], with_laws: bool = False
) -> tuple[Recording, dict[str, Any]]:
    """The recording with those of these likelihood sites padded that can be.

    :param with_laws: whether they must still be able to draw rows. Only then may they lack data.
    :return: it, and by site the new term, or the new law if there are no data. Only their rows and
        their shapes can be read.
    """
    staged, statements, found = recording.staged, [], {}
    (inputs,) = staged.code.arguments
    for old in staged.code.result:
        new, is_wanted = old, old.name in sites
        if is_wanted and old.message["value"] is not None:
            if (new := _observed_site(staged, old, with_laws)) is not old:
                found[new.name] = new.prepared.get("sampled_term", new.prepared["term"])
        elif is_wanted and with_laws and (new := _unobserved_site(staged, old)) is not old:
            found[new.name] = law = new.message["fn"]
            value = inputs.latents[new.name].with_shape(law.shape())
            inputs = inputs._replace(latents=inputs.latents | {new.name: value})
        statements.append(new)
    if not found:
        return recording, {}
    in_use = _plates_in_use(statements)
    kept = [x for x in statements if x.message["type"] != "plate" or x.name in in_use]
    return recording.restated(kept, inputs), found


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
