"""The names of each site's axes, and which sites depend on how the atoms are numbered."""

from collections.abc import Mapping, Sequence

import numpy as np

from numpyro_bnp.core import bases, limits, names
from numpyro_bnp.core.labels import Labels
from numpyro_bnp.engines.run import Run
from numpyro_bnp.posterior.draws import Draws, root_of
from numpyro_bnp.types import Input, Message


def _plate_dims(site: Message, batch_ndim: int) -> list[str]:
    """Names for a site's axes, of which the first ``batch_ndim`` may lie in plates."""
    shape = np.shape(site["value"])
    dims = [f"{site['name']}_dim_{axis}" for axis in range(len(shape))]
    if site["type"] == "sample":
        named = site["infer"].get("event_dims", ())
        dims[len(shape) - len(named) :] = named
    for frame in site["cond_indep_stack"]:
        axis = batch_ndim + frame.dim
        if 0 <= axis < len(shape) and shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims


def _batch_ndim(site: Message) -> int:
    """How many axes come before those of one value. A record's are known only from its plates."""
    if site["type"] == "sample":
        return np.ndim(site["value"]) - site["fn"].event_dim
    return max((-frame.dim for frame in site["cond_indep_stack"]), default=0)


def _measure_dims(run: Run, site: Message, measure: str) -> list[str]:
    """Names for the axes of a site that holds a measure's weights or atoms."""
    name, ndim = site["name"], np.ndim(site["value"])
    root, is_matrix = root_of(run, run.measure(measure)), measure in transitions(run)
    batch_ndim = _batch_ndim(site)
    if site["type"] != "sample" and name == f"{measure}_weights":
        batch_ndim = ndim - (2 if is_matrix else 1)
    dims = _plate_dims(site, batch_ndim)
    if is_matrix:
        dims[batch_ndim] = f"{root}_from"
    if measure != root:
        dims[-1] = f"{root}_atom"
    elif batch_ndim < ndim and name != f"{measure}_raw_weights":
        dims[batch_ndim] = f"{measure}_stick" if name == f"{measure}_sticks" else f"{measure}_atom"
    return dims


def named_groups(
    draws: Mapping[str, Input], dims: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """The names along each dimension of groups, if the draws hold them."""
    found = {}
    for site, encoded in names.among(draws).items():
        measure, kind, axis = site.rpartition("_group_names")
        if kind and f"{measure}_weights" in dims:
            found[dims[f"{measure}_weights"][int(axis[1:] or 0)]] = names.decode(encoded)
    return found


def transitions(run: Run) -> set[str]:
    """The measures that are the transition matrices of hidden Markov models."""
    return {name for name in run.messages if run.measure(name).initial is not None}


def _owners(run: Run) -> dict[str, str]:
    """The measure to which each site of weights or atoms belongs."""
    return {
        site: name
        for name, msg in run.messages.items()
        for part in (msg["weights"], msg["atoms"])
        for site in part.sites + part.records
    }


def dimensions(draws: Draws) -> dict[str, list[str]]:
    """The names of the axes of every site, and of the summaries of each measure."""
    run, dims = draws.program.outline, {}
    owners = _owners(run)
    for name, site in (run.sites | run.deterministics).items():
        if name in owners:
            dims[name] = _measure_dims(run, site, owners[name])
        else:
            dims[name] = _plate_dims(site, _batch_ndim(site))
    for name, term in draws.terms.items():
        if term.event_axis:
            dims[name][-run.fn(name).event_dim] = f"{name}_{term.event_axis}"
    for name in run.messages:
        groups = dims[run.weights_site(name)["name"]][:-1]
        dims[f"{name}_max_weight"] = groups
        dims[f"{name}_num_clusters"] = groups[len(groups) - len(run.measure(name).pool_shape) :]
    return dims


def raw_sites(draws: Draws) -> set[str]:
    """The sites that depend on how the atoms are numbered, or that mean nothing to a user."""
    run = draws.program.outline
    found = {*run.sites_of(Labels), *_owners(run)}
    found.update(
        name for name in run.deterministics if names.measure_of(name) or limits.is_limit(name)
    )
    for term in draws.terms.values():
        found.update(term.cluster_sites)
    for name, msg in run.messages.items():
        found |= bases.coordinate_sites(name, run.base(name))
        found -= {f"{name}_{suffix}" for suffix in msg["process"].label_free}
    return found
