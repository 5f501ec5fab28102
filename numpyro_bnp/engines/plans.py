"""What the plans of both engines share: choosing moves or proposers, and printing."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol, TypeVar

from numpyro_bnp.core.structure import Structure


class Named(Protocol):
    """A move, a proposer or a schedule."""

    name: str
    site: str | None


M = TypeVar("M", bound=Named)


def by_precedence(*lists: Iterable[M]) -> list[M]:
    """Join lists, in order. A later entry takes the place of one with the same name and site."""
    return list({(move.name, move.site): move for moves in lists for move in moves}.values())


def names(moves: Iterable[Named], site: str) -> str:
    """The names of those that act on this site, each after a comma, for the printed plan."""
    return "".join(f", {move.name}" for move in moves if move.site in (None, site))


def reasons(structure: Structure, sites: Collection[str]) -> dict[str, str]:
    """For those of ``sites`` that belong to a measure, why they have no closed form."""
    found: dict[str, str] = {}
    for node in structure.nodes.values():
        found |= dict.fromkeys(node.weight_sites, node.weights_obstacle)
        found |= dict.fromkeys(node.atom_sites, node.atoms_obstacle or node.family_obstacle)
    return {site: found[site] for site in sites if found.get(site)}


def layout(title: str, structure: Structure, device: str, updates: Mapping[str, str]) -> str:
    """The device, and a line for each update: the latent sites in the model's order come first."""
    ordered = {name: updates[name] for name in structure.latents if name in updates} | dict(updates)
    rows = [("runs on", device), *ordered.items()]
    width = max(len(name) for name, _ in rows)
    return "\n".join([f"{title} plan:", *(f"  {name:<{width}}  {text}" for name, text in rows)])
