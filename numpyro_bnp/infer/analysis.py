"""From a model to its :class:`Structure`, by tracing."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions.util import is_identically_one
from numpyro.ops.provenance import eval_provenance

from numpyro_bnp.distributions.bag_of_words import BagOfWords
from numpyro_bnp.distributions.chain_term import ChainTerm
from numpyro_bnp.distributions.likelihood import Likelihood, unwrap
from numpyro_bnp.distributions.mixture import Labels
from numpyro_bnp.distributions.nested_mixture import NestedMixture
from numpyro_bnp.distributions.nested_term import NestedTerm, groups_of
from numpyro_bnp.infer.program import Program, Run, Site, placeholder
from numpyro_bnp.infer.structure import Factor, Node, Structure
from numpyro_bnp.measures import Measure


def _unscaled(site: Site) -> bool:
    return site["scale"] is None or is_identically_one(site["scale"])


def _untouched(run: Run, measure: Measure) -> bool:
    """Whether a measure is, but for its index, just as ``measure`` returned it in this run."""
    ours = run.measure(measure.name) if measure.name in run.messages else None
    return ours is not None and ours.table is measure.table and ours.pools is measure.pools


def _find_roots(run: Run) -> dict[str, str]:
    """The root of each measure that has an unbroken line to one."""
    roots = {}
    for name, msg in run.messages.items():
        base = msg["process"].base
        if not isinstance(base, Measure):
            roots[name] = name
        elif base.name in roots and _untouched(run, base):
            roots[name] = roots[base.name]
    return roots


def _find_terms(run: Run, roots: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The measures of the likelihoods that an engine can label, and their label sites."""
    terms, label_sites = {}, {}
    for name in run.sites_of(Likelihood):
        site, fn = run.sites[name], run.fn(name)
        if fn.measure.name not in roots:
            continue
        if not (_unscaled(site) and _untouched(run, fn.measure)):
            continue
        if isinstance(fn, NestedMixture) and not _untouched(run, fn.outer):
            continue
        if isinstance(fn, BagOfWords) and (name in run.latents or fn.measure.num_pools > 1):
            continue
        if fn.labels is not None:
            if f"{name}_labels" not in run.sites_of(Labels):
                continue
            label_sites[name] = f"{name}_labels"
        terms[name] = fn.measure.name
    return terms, label_sites


def _part_obstacle(run: Run, part: Any, reserved: Collection[str]) -> str:
    if not part.intact:
        return "fixed or rewritten by a handler"
    for name in part.sites:
        site = run.sites[name]
        if name not in run.latents or name in reserved:
            return f"{name} is given or updated elsewhere"
        if not _unscaled(site) or unwrap(site["fn"])[1] is not None:
            return f"{name} is masked or scaled"
    return ""


def _check_plates(run: Run) -> None:
    for name, plate in run.plates.items():
        size, subsample_size = plate["args"]
        if subsample_size is not None and subsample_size != size:
            raise ValueError(
                f"Plate {name!r} subsamples, which this engine does not allow. Remove "
                "subsample_size; for minibatches use NaturalSVI(model, batch_size=...)."
            )


def check_observations(run: Run) -> None:
    for name, site in run.sites.items():
        fn, mask = unwrap(site["fn"])
        if isinstance(fn, Likelihood) and name not in run.latents:
            fn.check(f"Site {name!r}", site["value"], mask)


def _read_through(run: Run, terms: Mapping[str, str]) -> dict[Factor, Any]:
    """The arrays whose provenance says who reads what."""
    outputs: dict[Factor, Any] = {("site", n): run.log_prob(n) for n in run.sites if n not in terms}
    outputs |= {("record", name): value for name, value in run.records.items()}
    for name in terms:
        term = run.term(name)
        outputs["rows", name] = term.rows
        if getattr(term, "kernel", None) is not None:
            table, pools = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype), (term.measure.table, term.measure.pools)
            )
            blind = replace(term, measure=term.measure.replace(table=table, pools=pools))
            outputs["kernel", name] = blind.log_prob_given(jnp.zeros(term.rows.size, int))
    for name in run.messages:
        measure = run.measure(name)
        outputs["process", name] = run.process(name), measure.parent_groups
        outputs["family", name] = measure.family
        outputs["table", name], outputs["pools", name] = measure.table, measure.pools
    return outputs


def _has_children(run: Run, name: str) -> bool:
    return any(run.measure(other).parent == name for other in run.messages)


def _is_local(run: Run, name: str, terms: Mapping[str, str], documents: Collection[str]) -> bool:
    mine = [site for site in terms if terms[site] == name]
    if len(mine) != 1 or mine[0] not in documents or run.measure(name).parent is None:
        return False
    term = run.term(mine[0])
    plain = term.measure.index is None and term.measure.batch_shape == (term.rows.size,)
    return plain and not _has_children(run, name)


def _picks_rows(run: Run, terms: Mapping[str, Any], name: str) -> bool:
    """Whether a child or a mixture uses rows of these transitions, and so names their states."""
    mixed = (t.measure.name == name and not isinstance(t, ChainTerm) for t in terms.values())
    return run.measure(name).initial is not None and (any(mixed) or _has_children(run, name))


def _survey(run: Run, reserved: Collection[str]) -> Structure:
    """All that can be told without knowing who reads what."""
    roots = _find_roots(run)
    terms, label_sites = _find_terms(run, roots)
    documents = frozenset(terms).intersection(run.sites_of(BagOfWords))
    nested = {t: run.term(t).outer.name for t in terms if isinstance(run.term(t), NestedTerm)}
    for site in terms.keys() & map(groups_of, nested):
        raise ValueError(
            f"Site {site!r} has the name of a NestedMixture's group labels. Rename it."
        )
    nodes = {}
    for name, msg in run.messages.items():
        mine = {term: run.term(term) for term in terms if roots[terms[term]] == name}
        weights, atoms, family = msg["weights"], msg["atoms"], msg["value"].family
        is_root = roots.get(name) == name
        stray = "" if name in roots else "its base is not a measure of this model, unchanged"
        process = msg["process"]
        stray = stray or ("" if process.collapsible else "not conjugate")
        nodes[name] = Node(
            terms=tuple(mine),
            weight_sites=tuple(weights.sites),
            atom_sites=tuple(atoms.sites),
            records=(*weights.records, *atoms.records),
            weights_obstacle=stray or _part_obstacle(run, weights, reserved),
            atoms_obstacle=_part_obstacle(run, atoms, reserved),
            conjugate=is_root and family is not None and all(t.conjugate for t in mine.values()),
            pinned=any(mine[t].rows.known is not None for t in mine.keys() - documents)
            or any(_picks_rows(run, mine, level) for level in roots if roots[level] == name),
            signed_statistics=getattr(family, "signed_statistics", ()),
            levels=tuple(n for n in roots if roots[n] == name) if name in roots else (name,),
            topical=not documents.isdisjoint(mine),
            local=_is_local(run, name, terms, documents),
            uniform=not run.process(name).batch_shape,
            has_children=_has_children(run, name),
            regional=process.regional,
        )
    return Structure(
        latents={name: value.shape for name, value in run.latents.items()},
        discrete=frozenset(n for n in run.latents if run.sites[n]["fn"].support.is_discrete),
        records=tuple(run.records),
        params=tuple(run.params),
        nodes=nodes,
        terms=terms,
        label_sites=label_sites,
        parents={},
        moving=frozenset(),
        documents=documents,
        sequences=frozenset(t for t in terms if isinstance(run.term(t), ChainTerm)),
        nested=nested,
        local_sites=frozenset(),
    )


def _restrict(found: Structure, reads: Mapping[Factor, frozenset[str]]) -> dict[str, Node]:
    """Add the obstacles that come from who reads each measure."""
    nodes = dict(found.nodes)
    readers = {key: r for key, r in reads.items() if key[0] in ("site", "rows", "kernel")}

    def reader(source: str) -> str:
        """An obstacle: the first site to read ``source`` other than by drawing from it."""
        sites = (name for (_, name), r in readers.items() if source in r)
        return next((f"read by {site}" for site in sites), "")

    for site in found.label_sites.values():
        if site in found.latents and reader(site):
            raise ValueError(
                f"The labels {site!r} are {reader(site)}, so they cannot be drawn row by row. "
                "Move that site into the mixture's kernel."
            )
    for name, node in reversed(found.nodes.items()):
        obstacle = node.weights_obstacle or reader(f"weights of {name}")
        nodes[name] = replace(node, weights_obstacle=obstacle, local=node.local and not obstacle)
        if not node.levels and obstacle:
            readers["table", name] = reads["table", name]
        elif not node.levels:  # once it is integrated out, a child reads its parent through tables
            readers = {key: r for key, r in readers.items() if key[1] not in node.weight_sites}
            readers["process", name] = reads["process", name]
    for name, node in nodes.items():
        obstacle = node.atoms_obstacle or reader(f"atoms of {name}")
        if node.regional and node.collapsed and (obstacle or node.pinned):
            node = replace(node, weights_obstacle="its atoms keep their numbers")
        nodes[name] = replace(
            node,
            atoms_obstacle=obstacle,
            conjugate=node.conjugate and not obstacle,
            pinned=node.pinned or not all(nodes[level].collapsed for level in node.levels),
        )
    return nodes


def analyse(program: Program, reserved: Collection[str] = ()) -> Structure:
    """Trace the model, without running any of it, and check its data.

    :param reserved: latent sites that the engine must leave alone.
    """
    surveys = []

    def survey() -> Any:
        run = program.run(draw=placeholder)
        _check_plates(run)
        check_observations(run)
        surveys.append(_survey(run, reserved))
        return run.latents, {name: site["value"] for name, site in run.params.items()}

    latents, params = jax.eval_shape(survey)
    (found,) = surveys
    marks = {f"{part} of {name}": 0.0 for name in found.nodes for part in ("weights", "atoms")}

    def marked(**inputs: Array) -> dict[Factor, Any]:
        def mark(measure: Measure) -> Measure:
            atoms = inputs[f"atoms of {measure.name}"]
            return measure.replace(
                table=measure.table + inputs[f"weights of {measure.name}"],
                pools=jax.tree.map(lambda x: jnp.where(atoms > 0, x, x), measure.pools),
            )

        run = program.run(inputs, params={name: inputs[name] for name in params}, edit=mark)
        return _read_through(run, found.terms)

    closed = set(found.label_sites.values())
    reads = {
        key: frozenset().union(*jax.tree.leaves(tree))
        for key, tree in eval_provenance(marked, **latents, **params, **marks).items()
        if key[1] not in closed
    }
    nodes, parents = _restrict(found, reads), dict[Factor, frozenset[str]]()
    for name, node in nodes.items():
        closed.update(node.weight_sites * node.collapsed + node.atom_sites * node.conjugate)
        parents["weights", name] = reads["process" if node.collapsed else "table", name]
        if node.levels:
            inputs = [reads.get((kind, t), ()) for t in node.terms for kind in ("rows", "kernel")]
            own = reads["family" if node.conjugate else "pools", name]
            parents["atoms", name] = own.union(*inputs)
    parents |= {key: r for key, r in reads.items() if key[0] == "site" and key[1] not in closed}
    local = {site for node in nodes.values() if node.local for site in node.weight_sites}
    return replace(
        found,
        nodes=nodes,
        parents={factor: r.difference(marks) for factor, r in parents.items()},
        moving=frozenset(term for term in found.terms if reads["rows", term]),
        local_sites=frozenset(local | {r for r in found.records if reads["record", r] & local}),
    )
