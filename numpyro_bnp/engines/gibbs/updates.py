"""A user's own update of one latent site."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.structure import Structure
from numpyro_bnp.engines.run import Run
from numpyro_bnp.runtime.compat import eval_provenance
from numpyro_bnp.types import Arrays, Key


class ShiftedPart(NamedTuple):
    """Weights or atoms whose recorded values change when only a hyperparameter does.

    This happens when their latent sites are standardised by a prior that reads the hyperparameter.
    """

    records: list[str]  #: the recorded sites that change
    sites: tuple[str, ...]  #: the latent sites behind them
    redrawn: bool  #: whether the sweep draws them in closed form


def shifted_parts(structure: Structure, site: str) -> list[ShiftedPart]:
    """The weights and atoms that a new value of this site would shift."""
    parts = []
    for node in structure.nodes.values():
        weights = node.weight_records, node.weight_sites, node.collapsed and not node.has_auxiliary
        for records, sites, redrawn in (
            weights,
            (node.atom_records, node.atom_sites, node.conjugate),
        ):
            moved = [name for name in records if site in structure.records.get(name, ())]
            if moved and site not in sites:
                parts.append(ShiftedPart(moved, sites, redrawn))
    return parts


def new_value(
    key: Key,
    name: str,
    update: Callable[[Key, Arrays], Array],
    structure: Structure,
    run: Run,
    labels: Arrays,
) -> Array:
    """Call a user's update.

    It is refused if it conditions on recorded values that its own draw would shift, and that the
    sweep cannot redraw in closed form. Such a step would not preserve the posterior.
    """
    sites = {n: site["value"] for n, site in run.sites.items()} | run.records
    sites |= {f"{n}_labels": value for n, value in labels.items()}
    for part in (part for part in shifted_parts(structure, name) if not part.redrawn):
        watched = {n: sites[n] for n in (*part.records, *part.sites)}
        found = eval_provenance(lambda **given: update(key, sites | given), **watched)
        reads = frozenset().union(*jax.tree.leaves(found))
        if reads and reads.isdisjoint(part.sites):
            raise ValueError(
                f"updates[{name!r}] conditions on {sorted(reads)}, which would move with {name!r}, "
                f"since the latent sites {list(part.sites)} are in the units of their prior. Leave "
                f"{name!r} to NUTS, or use a base whose sites are the atoms themselves, such as a "
                "dict of distributions."
            )
    value = jnp.asarray(update(key, sites))
    if value.shape != structure.latents[name]:
        raise ValueError(
            f"updates[{name!r}] must return the site's new value, of shape "
            f"{structure.latents[name]}, but returned shape {value.shape}."
        )
    return value
