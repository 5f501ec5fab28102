"""Which moves a mixture gets. This is decided once, when the plan is made.

A move's own ``obstacle`` says where it cannot run. The numbers of rows here say where it pays.
"""

from collections.abc import Sequence

from numpyro_bnp.core.protocols.moves import Move
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.models.mixture.gibbs.allocation import deal_in_turn
from numpyro_bnp.models.mixture.gibbs.blocks import deal_in_blocks
from numpyro_bnp.models.mixture.gibbs.collapsed import CollapsedSweeps
from numpyro_bnp.models.mixture.gibbs.jumps import Jumps
from numpyro_bnp.models.mixture.gibbs.order import Reorder
from numpyro_bnp.models.mixture.gibbs.short import ShortSweeps
from numpyro_bnp.models.mixture.gibbs.split_merge import ConjugateSplitMerge
from numpyro_bnp.models.mixture.rows import MixtureRows

# With more rows than this, drawing all the labels at once mixes faster than collapsed sweeps. For
# exactness it must not exceed 46,000, beyond which a ``tour`` of the rows is not reversible.
_MOST_ROWS_COLLAPSED = 40_000
# With more rows than this, dealing a split's rows takes too long. Speed only.
_MOST_ROWS_DEALT = 200_000
# With fewer rows than this, a sweep saves little by leaving atoms out. Speed only.
_FEWEST_ROWS_SHORT = 2000
# On an accelerator, short sweeps chiefly save the many small kernels of the rest of a sweep. With
# more pairs of a row and an atom than this, the pass over the rows outlasts those. Speed only.
_MOST_PAIRS_SHORT = 2**26

# How many times a sweep draws the labels at full effort, if it has short sweeps. Collapsed sweeps
# do part of their work, so fewer are needed beside them. Speed only.
_DRAWS, _DRAWS_BESIDE_COLLAPSED = 16, 8
# Split-merge attempts in a sweep at full effort, chosen so that they cost about as much as the rest
# of it. Dealing in turn is cheaper than a launch, and short sweeps make a sweep longer. Speed only.
_ATTEMPTS_IN_TURN, _ATTEMPTS_BESIDE_SHORT = 2, 6
# Blocks split large clusters less often than dealing in turn, but an accelerator makes this many
# attempts side by side with the kernels of one. Speed only.
_ATTEMPTS_IN_BLOCKS = 12


def _num_rows(structure: Structure, root: str) -> int:
    return sum(structure.num_rows[site] for site in structure.nodes[root].terms)


def _can_deal(structure: Structure, root: str) -> bool:
    """Whether sequential allocation suits a hierarchy: one site, whose rows are not in time."""
    kind, *others = structure.types_of(root)
    if others or not issubclass(kind, MixtureRows) or kind.run_lengths:
        return False
    if not structure.nodes[root].has_predictor or structure.row_sites:
        return False
    return 1 < _num_rows(structure, root) <= _MOST_ROWS_DEALT


def can_deal_in_turn(structure: Structure, root: str) -> bool:
    """Whether it also pays to deal those rows one by one."""
    return _can_deal(structure, root) and not structure.sequential_obstacle()


def _short_sweeps_pay(structure: Structure, root: str) -> bool:
    rows = _num_rows(structure, root)
    if rows < _FEWEST_ROWS_SHORT or ShortSweeps(_DRAWS).obstacle(structure, root):
        return False
    pairs = rows * structure.nodes[root].shape[-1]
    return pairs <= _MOST_PAIRS_SHORT or not structure.sequential_obstacle()


def choose_moves(
    structure: Structure, root: str, rate: float | None, plain: bool = False
) -> Sequence[Move]:
    """The moves for a hierarchy of mixtures.

    :param rate: the user's ``split_merge``.
    :param plain: whether the term is an ordinary mixture, whose rows may be visited one by one.
    """
    if structure.nodes[root].family_obstacle:
        return Reorder(), Jumps(rate)
    rows, collapsed = _num_rows(structure, root), CollapsedSweeps(rate)
    has_short = _short_sweeps_pay(structure, root)
    if plain and rows <= _MOST_ROWS_COLLAPSED and not collapsed.obstacle(structure, root):
        return (collapsed, ShortSweeps(_DRAWS_BESIDE_COLLAPSED)) if has_short else (collapsed,)
    if can_deal_in_turn(structure, root):
        most = _ATTEMPTS_BESIDE_SHORT if has_short else _ATTEMPTS_IN_TURN
        split_merge = ConjugateSplitMerge(rate, deal_in_turn, most)
    elif _can_deal(structure, root):
        split_merge = ConjugateSplitMerge(rate, deal_in_blocks, _ATTEMPTS_IN_BLOCKS)
    else:
        split_merge = ConjugateSplitMerge(rate)
    return (Reorder(), split_merge, ShortSweeps(_DRAWS)) if has_short else (Reorder(), split_merge)
