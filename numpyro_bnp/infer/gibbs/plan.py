"""Which update each site gets."""

from collections.abc import Collection
from dataclasses import dataclass

from numpyro_bnp.infer.structure import Node, Structure


@dataclass(frozen=True)
class Plan:
    """Printing a plan shows each site with its update, and the reason if that is a slower one."""

    structure: Structure
    custom: tuple[str, ...]
    sliced: tuple[str, ...]
    nuts: tuple[str, ...]

    @classmethod
    def make(cls, structure: Structure, custom: Collection[str]) -> "Plan":
        free = structure.free_sites
        for name in custom:
            if name not in free:
                raise ValueError(f"updates= names {name!r}, but the sites it can take are {free}.")
        free = [name for name in free if name not in custom]
        for name in free:
            if name in structure.discrete:
                raise ValueError(
                    f"AutoGibbs has no update for the discrete latent site {name!r}. Observe it, "
                    f"sum it out, or pass updates={{{name!r}: function}}."
                )
        sliced = tuple(name for name in free if structure.is_concentration(name))
        return cls(structure, tuple(custom), sliced, tuple(n for n in free if n not in sliced))

    @property
    def pooled(self) -> dict[str, str]:
        """The measure of each site that NUTS moves only where its atoms are occupied."""
        nodes = self.structure.nodes.items()
        return {s: m for m, n in nodes if n.exchangeable for s in n.atom_sites if s in self.nuts}

    def _updates(self) -> dict[str, str]:
        updates = dict.fromkeys(self.nuts, "NUTS") | dict.fromkeys(self.custom, "your update")
        updates |= dict.fromkeys(self.sliced, "slice sampling, with the weights integrated out")
        updates |= dict.fromkeys(self.structure.conjugate_sites, "conjugate draw")
        updates |= dict.fromkeys(self.pooled, "NUTS if occupied, else a prior draw (not conjugate)")
        for node in self.structure.nodes.values():
            parts = (
                (node.weight_sites, node.weights_obstacle),
                (node.atom_sites, node.atoms_obstacle),
            )
            for sites, obstacle in parts:
                updates |= {s: f"NUTS ({obstacle})" for s in sites if obstacle and s in self.nuts}
        ordered = {name: updates[name] for name in self.structure.latents if name in updates}
        for root in self.structure.roots.values():
            for term in root.terms:
                draw = "whole paths" if term in self.structure.sequences else "parallel draw"
                ordered[f"labels of {term}"] = draw + _moves(root)
                if term in self.structure.nested:
                    moves = ", regrouping, reordering" * self.structure.is_regroupable(term)
                    ordered[f"groups of {term}"] = "parallel draw" + moves
            if root.placed:
                ordered[f"regions of {root.levels[0]}"] = "pooled atoms, with auxiliary variables"
            seated = (name for name in root.levels[1:] if self.structure.nodes[name].collapsed)
            ordered |= {f"tables of {name}": "parallel draw" for name in seated}
        return ordered

    def __str__(self) -> str:
        updates = self._updates()
        width = max(map(len, updates), default=0)
        return "\n".join(["AutoGibbs plan:", *(f"  {k:<{width}}  {v}" for k, v in updates.items())])


def _moves(node: Node) -> str:
    if not node.movable:
        return ""
    return ", split-merge, reordering" if node.splittable else ", reordering"
