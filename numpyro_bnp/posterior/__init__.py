"""Summaries, predictions and checks, from any engine's posterior draws.

- ``draws`` runs a model at each draw, and ``agreement`` checks that the draws can be trusted.
  ``over_draws`` averages over them in pieces, ``angles`` averages on the circle, and ``tails``
  warns of draws that have no mean.
- ``assignments`` draws the rows' labels, and ``local`` the measures of new groups and documents.
  ``mean_weights`` averages over the weights of the groups that were fitted.
- ``partitions`` summarises drawn labels, by the optimiser in ``partition_search`` and
  ``partition_descent``. ``clustering`` then follows each cluster through the draws that
  ``labelling`` makes, and ``matching`` says which atoms stand for it.
- ``profiles`` describes the clusters by the user's ``columns``, and ``imputation`` fills gaps.
- ``curves`` gives the law of a new observation, and ``subjects`` integrates out random effects.
- ``sequences``, ``topic_models``, ``haplotypes`` and ``lifetimes`` each serve one kind of model.
  ``blocks`` runs the short chains by which ``haplotypes`` phases a long region.
- ``truncation`` checks the number of atoms, and ``inference_data`` converts for ArviZ what
  ``gathering`` finds, with the names that ``dimensions`` gives.
"""

from numpyro_bnp.models.haplotypes.answers.phasing import Phasing, phase, phase_blocks
from numpyro_bnp.models.hmm.answers import (
    best_paths,
    forecast,
    state_marginals,
    step_log_likelihood,
)
from numpyro_bnp.models.spatial.answers import Lifetimes, lifetimes
from numpyro_bnp.models.topics.answers.perplexity import perplexity
from numpyro_bnp.models.topics.answers.topics import Topics
from numpyro_bnp.posterior.assignments import sample_assignments
from numpyro_bnp.posterior.clustering import Clustering, clusters
from numpyro_bnp.posterior.curves import Curves, predictive
from numpyro_bnp.posterior.imputation import CompletedTables, impute
from numpyro_bnp.posterior.local import sample_local
from numpyro_bnp.posterior.mean_weights import mean_weights
from numpyro_bnp.posterior.partitions import (
    CredibleBall,
    credible_ball,
    point_partition,
    similarity,
)
from numpyro_bnp.posterior.truncation import TruncationCheck, check_truncation

__all__ = [
    "Clustering",
    "CompletedTables",
    "CredibleBall",
    "Curves",
    "Lifetimes",
    "Phasing",
    "Topics",
    "TruncationCheck",
    "best_paths",
    "check_truncation",
    "clusters",
    "credible_ball",
    "forecast",
    "impute",
    "lifetimes",
    "mean_weights",
    "perplexity",
    "phase",
    "phase_blocks",
    "point_partition",
    "predictive",
    "sample_assignments",
    "sample_local",
    "similarity",
    "state_marginals",
    "step_log_likelihood",
]
