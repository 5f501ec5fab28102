"""From draws to answers."""

from numpyro_bnp.posterior.assignments import sample_assignments
from numpyro_bnp.posterior.haplotypes import Phasing, phase, phase_blocks
from numpyro_bnp.posterior.inference_data import to_arviz
from numpyro_bnp.posterior.lifetimes import Lifetimes, lifetimes
from numpyro_bnp.posterior.local import sample_local
from numpyro_bnp.posterior.sequences import (
    best_paths,
    forecast,
    state_marginals,
    step_log_likelihood,
)
from numpyro_bnp.posterior.topic_models import Topics, perplexity, topics

__all__ = [
    "Lifetimes",
    "Phasing",
    "Topics",
    "best_paths",
    "forecast",
    "lifetimes",
    "perplexity",
    "phase",
    "phase_blocks",
    "sample_assignments",
    "sample_local",
    "state_marginals",
    "step_log_likelihood",
    "to_arviz",
    "topics",
]
