"""Which update each latent site gets, and which moves run on each hierarchy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jax import Array

from numpyro_bnp.core.augmented import Augmented
from numpyro_bnp.core.moves import Move
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.types import Arrays, Key, Options
from numpyro_bnp.engines import plans
from numpyro_bnp.engines.gibbs.hyperpriors import RedrawBase


@dataclass(frozen=True)
class Settings:
    """The arguments of ``AutoGibbs``."""

    updates: Mapping[str, Callable[[Key, Arrays], Array]]
    moves: Sequence[Move]
    target_accept_prob: float
    max_tree_depth: int
    options: Options  #: those that only terms, processes and moves read


def _choose_moves(
    structure: Structure, settings: Settings
) -> tuple[dict[str, list[Move]], dict[str, str]]:
    """By root, the moves that can run, and a remark on any that cannot and will be missed."""
    chosen, remarks = {}, {}
    for root, node in structure.roots.items():
        types, options = structure.term_types, settings.options
        of_terms = (types[site].moves(site, structure, options) for site in node.terms)
        users = [move for move in settings.moves if not move.obstacle(structure, root)]
        of_process = node.process.moves(root, structure, options)
        moves = plans.by_precedence(*of_terms, of_process, [RedrawBase()], users)
        reasons = {move.name: move.obstacle(structure, root) for move in moves}
        chosen[root] = [move for move in moves if not move.obstacle(structure, root)]
        missed = (move.name for move in moves if move.missed and move not in chosen[root])
        remarks[root] = "".join(f" (no {name}: {reasons[name]})" for name in missed)
    for move in settings.moves:
        if not any(move in moves for moves in chosen.values()):
            reasons = {root: move.obstacle(structure, root) for root in structure.roots}
            raise ValueError(f"moves= has {move.name!r}, which can run on no measure: {reasons}.")
    return chosen, remarks


@dataclass(frozen=True)
class Plan:
    """Printing a plan shows each site with its update, and the reason if that is a slower one."""

    structure: Structure
    custom: tuple[str, ...]  #: the sites that have an update of the user's
    sliced: tuple[str, ...]  #: concentrations, which get slice sampling
    nuts: tuple[str, ...]  #: the remaining sites with no closed form, which NUTS moves together
    moves: dict[str, list[Move]]  #: those that run, by root
    #: By root, the sites that moves take over from NUTS, each with the name of its move.
    claimed: dict[str, dict[str, str]]
    counters: tuple[str, ...]  #: the keys of the state's ``proposed`` and ``accepted``
    remarks: dict[str, str]  #: by root, why a move that matters does not run

    @classmethod
    def make(cls, structure: Structure, settings: Settings) -> "Plan":
        free, custom = structure.free_sites, tuple(settings.updates)
        for name in custom:
            if name not in free:
                raise ValueError(f"updates= names {name!r}, but the sites it can take are {free}.")
        possible, remarks = _choose_moves(structure, settings)
        counters = [
            c for r in possible for move in possible[r] for c in move.counters(structure, r)
        ]
        moves = {root: [move for move in possible[root] if move.enabled] for root in possible}
        claimed = {
            root: {site: move.name for move in moves[root] for site in move.claims(structure, root)}
            for root in moves
        }
        taken = {*custom, *(site for sites in claimed.values() for site in sites)}
        free = [name for name in free if name not in taken]
        for name in free:
            if name in structure.discrete:
                raise ValueError(
                    f"AutoGibbs has no update for the discrete latent site {name!r}. Observe it, "
                    f"sum it out, or pass updates={{{name!r}: function}}."
                )
        sliced = tuple(name for name in free if structure.is_concentration(name))
        nuts = tuple(name for name in free if name not in sliced)
        return cls(structure, custom, sliced, nuts, moves, claimed, tuple(counters), remarks)

    @property
    def nuts_atom_sites(self) -> dict[str, str]:
        """Map each non-conjugate atom site to its measure.

        NUTS moves the occupied atoms. Empty ones have no data, so they are drawn from the prior.
        """
        nodes = self.structure.nodes.items()
        return {s: m for m, n in nodes if n.exchangeable for s in n.atom_sites if s in self.nuts}

    def _updates(self) -> dict[str, str]:
        structure = self.structure
        updates = dict.fromkeys(self.nuts, "NUTS") | dict.fromkeys(self.custom, "your update")
        updates |= dict.fromkeys(self.sliced, "slice sampling, with the weights integrated out")
        updates |= dict.fromkeys(structure.conjugate_sites, "conjugate draw")
        updates |= dict.fromkeys(self.nuts_atom_sites, "NUTS if occupied, else a prior draw")
        for site, reason in plans.reasons(structure, self.nuts).items():
            updates[site] += f" ({reason})"
        for root, node in structure.roots.items():
            updates |= self.claimed[root]
            for site in node.terms:
                kind, moves = structure.term_types[site], plans.names(self.moves[root], site)
                if node.pinned and not moves:
                    moves = f" (no moves: {node.renumbering_obstacle})"
                elif moves:
                    moves += self.remarks[root]
                what = " and ".join(kind.reported.values()) or "labels"
                updates[f"{what} of {site}"] = kind.description + moves
            if node.has_auxiliary and issubclass(node.process, Augmented):
                updates[f"{node.process.auxiliary_name} of {root}"] = "auxiliary variables"
            seated = (name for name in node.levels[1:] if structure.nodes[name].collapsed)
            updates |= {f"tables of {name}": "parallel draw" for name in seated}
        return updates

    def __str__(self) -> str:
        return plans.layout("AutoGibbs", self.structure, self._updates())
