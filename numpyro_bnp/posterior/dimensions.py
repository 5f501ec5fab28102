"""The names of each site's axes, and which sites depend on how the atoms are numbered."""

from collections.abc import Mapping, Sequence

import numpy as np

from numpyro_bnp.core import names
from numpyro_bnp.core.labels import Labels
from numpyro_bnp.core.likelihood import unwrap
from numpyro_bnp.core.types import Input, Message
from numpyro_bnp.engines.program import Run
from numpyro_bnp.models.hmm.likelihood import HiddenMarkov
from numpyro_bnp.models.hsmm.durations import SITE_SUFFIX
from numpyro_bnp.posterior.draws import root_of


def _dims(site: Message, measure: str | None, root: str | None, square: bool) -> list[str]:
    """Name a site's axes after its plates, and after the atoms if the site belongs to a measure.

    :param measure: the measure that the site belongs to, if any. ``root`` is that measure's root.
    :param square: whether that measure is a transition matrix, with a group for each atom.
    """
    name, ndim = site["name"], np.ndim(site["value"])
    dims = [f"{name}_dim_{axis}" for axis in range(ndim)]
    frames = site["cond_indep_stack"]
    batch = max((-frame.dim for frame in frames), default=0)
    if site["type"] == "sample":
        batch = ndim - site["fn"].event_dim
        named = site["infer"].get("event_dims", ())
        dims[ndim - len(named) :] = named
    elif name == f"{measure}_weights":
        batch = ndim - 1 - square
    for frame in frames:
        if (
            0 <= batch + frame.dim < ndim
            and np.shape(site["value"])[batch + frame.dim] == frame.size
        ):
            dims[batch + frame.dim] = frame.name
    if square:
        dims[batch] = f"{root}_from"
    if site["type"] == "sample" and isinstance(fn := unwrap(site["fn"])[0], HiddenMarkov):
        dims[ndim - fn.event_dim] = f"{name}_step"
    elif measure != root:
        dims[-1] = f"{root}_atom"
    elif measure is not None and batch < ndim and name != f"{measure}_raw_weights":
        dims[batch] = f"{measure}_stick" if name == f"{measure}_sticks" else f"{measure}_atom"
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


def layout(run: Run) -> tuple[dict[str, list[str]], set[str]]:
    """The dimension names of every variable, and the sites whose meaning depends on the labels."""
    owners = {
        site: name
        for name, msg in run.messages.items()
        for part in (msg["weights"], msg["atoms"])
        for site in part.sites + part.records
    }
    roots = {site: root_of(run, run.measure(name)) for site, name in owners.items()}
    dims = {
        n: _dims(site, owners.get(n), roots.get(n), owners.get(n) in transitions(run))
        for n, site in (run.sites | run.deterministics).items()
    }
    for name in run.messages:
        groups = dims[run.weights_site(name)["name"]][:-1]
        dims[f"{name}_max_weight"] = groups
        dims[f"{name}_num_clusters"] = groups[len(groups) - len(run.measure(name).pool_shape) :]
    of_bases = (site for msg in run.messages.values() for site in msg["base"].sites)
    numbered = {*run.sites_of(Labels), *owners, *(s for s in of_bases if "_raw_" in s)}
    numbered.update(filter(names.measure_of, run.deterministics))
    for name in (
        site.removesuffix(SITE_SUFFIX) for site in run.latents if site.endswith(SITE_SUFFIX)
    ):
        numbered |= {name + suffix for suffix in (SITE_SUFFIX, "_mean", "_shape")}
    label_free = (f"{n}_{end}" for n, m in run.messages.items() for end in m["process"].label_free)
    return dims, numbered.difference(label_free)
