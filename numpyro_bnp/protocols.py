"""The classes that you subclass or use to add a likelihood or a move.

They share these terms:

- A *hierarchy* is a root measure together with the measures that descend from it.
- A *group* is one weight vector of a measure, and a *pool* is a set of atoms that groups share.
- A *slot* numbers an atom across all the pools, so there are ``pools * truncation`` slots.
- A *label* is the number of the atom that a row draws.
- A *table* is a draw that a child measure passes on to its parent.
- A *term* is a likelihood that is bound to its data, and a *sweep* is one Gibbs iteration.
"""

from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.augmented import Augmented
from numpyro_bnp.core.protocols.likelihood import Likelihood
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage
from numpyro_bnp.core.protocols.predictor import Predictor
from numpyro_bnp.core.protocols.proposals import Proposal, Proposer
from numpyro_bnp.core.protocols.terms import Expectation, Expecting, Means, Start, Term
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.models.mixture.gibbs.attempts import Candidate, Pair, SplitMerge
from numpyro_bnp.models.mixture.gibbs.order import Reorder

__all__ = [
    "Augmented",
    "Candidate",
    "Clock",
    "Clusters",
    "Expectation",
    "Expecting",
    "Likelihood",
    "Means",
    "Move",
    "Pair",
    "Partition",
    "Predictor",
    "Proposal",
    "Proposer",
    "Reorder",
    "Rows",
    "SplitMerge",
    "Stage",
    "Start",
    "Summary",
    "Term",
]
