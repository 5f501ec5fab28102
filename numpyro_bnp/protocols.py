"""What you subclass to add a likelihood or a move. The page on extending has examples."""

from numpyro_bnp.core.augmented import Augmented
from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.likelihood import Likelihood
from numpyro_bnp.core.moves import Clock, Move, Stage
from numpyro_bnp.core.predictor import Predictor
from numpyro_bnp.core.proposals import Proposal, Proposer
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.core.terms import Expectation, Expecting, Means, Start, Term
from numpyro_bnp.models.mixture.order import Reorder

__all__ = [
    "Augmented",
    "Clock",
    "Clusters",
    "Expectation",
    "Expecting",
    "Likelihood",
    "Means",
    "Move",
    "Partition",
    "Predictor",
    "Proposal",
    "Proposer",
    "Reorder",
    "Rows",
    "Stage",
    "Start",
    "Summary",
    "Term",
]
