"""From draws to answers."""

from numpyro_bnp.posterior.assignments import sample_assignments
from numpyro_bnp.posterior.clustering import Clustering, clusters
from numpyro_bnp.posterior.haplotypes import Phasing, phase, phase_blocks
from numpyro_bnp.posterior.inference_data import to_arviz
from numpyro_bnp.posterior.lifetimes import Lifetimes, lifetimes
from numpyro_bnp.posterior.local import sample_local
from numpyro_bnp.posterior.partitions import (
    CredibleBall,
    credible_ball,
    point_partition,
    similarity,
)
from numpyro_bnp.posterior.sequences import (
    best_paths,
    forecast,
    state_marginals,
    step_log_likelihood,
)
from numpyro_bnp.posterior.topic_models import Topics, perplexity, topics
from numpyro_bnp.posterior.truncation import TruncationCheck, check_truncation

__all__ = [
    "Clustering",
    "CredibleBall",
    "Lifetimes",
    "Phasing",
    "Topics",
    "TruncationCheck",
    "best_paths",
    "check_truncation",
    "clusters",
    "credible_ball",
    "forecast",
    "lifetimes",
    "perplexity",
    "phase",
    "phase_blocks",
    "point_partition",
    "sample_assignments",
    "sample_local",
    "similarity",
    "state_marginals",
    "step_log_likelihood",
    "to_arviz",
    "topics",
]
