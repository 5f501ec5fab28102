"""Bayesian nonparametrics for NumPyro."""

from numpyro_bnp import families, handlers, regions
from numpyro_bnp.counts import Counts, as_counts
from numpyro_bnp.distributions import (
    GEM,
    BagOfWords,
    ChineseRestaurant,
    ChineseRestaurantFranchise,
    GaussianProcess,
    Genotype,
    HiddenMarkov,
    Mixture,
    NestedMixture,
    NormalizedInverseGaussian,
    PolyaUrn,
    StickBreaking,
    StickBreakingReparam,
)
from numpyro_bnp.infer.gibbs import AutoGibbs
from numpyro_bnp.infer.truncation import TruncationWarning
from numpyro_bnp.infer.variational import NaturalSVI, Stream, VariationalFit
from numpyro_bnp.measures import Measure
from numpyro_bnp.posterior import (
    Lifetimes,
    Phasing,
    Topics,
    best_paths,
    forecast,
    lifetimes,
    perplexity,
    phase,
    phase_blocks,
    sample_assignments,
    sample_local,
    state_marginals,
    step_log_likelihood,
    to_arviz,
    topics,
)
from numpyro_bnp.primitives import measure
from numpyro_bnp.processes import (
    DirichletProcess,
    GammaProcess,
    MarkovTransitions,
    NormalizedInverseGaussianProcess,
    PitmanYorProcess,
    SpatialNormalizedGammaProcess,
    StickBreakingProcess,
)

__version__ = "0.1.0"

__all__ = [
    "GEM",
    "AutoGibbs",
    "BagOfWords",
    "ChineseRestaurant",
    "ChineseRestaurantFranchise",
    "Counts",
    "DirichletProcess",
    "GammaProcess",
    "GaussianProcess",
    "Genotype",
    "HiddenMarkov",
    "Lifetimes",
    "MarkovTransitions",
    "Measure",
    "Mixture",
    "NaturalSVI",
    "NestedMixture",
    "NormalizedInverseGaussian",
    "NormalizedInverseGaussianProcess",
    "Phasing",
    "PitmanYorProcess",
    "PolyaUrn",
    "SpatialNormalizedGammaProcess",
    "StickBreaking",
    "StickBreakingProcess",
    "StickBreakingReparam",
    "Stream",
    "Topics",
    "TruncationWarning",
    "VariationalFit",
    "as_counts",
    "best_paths",
    "families",
    "forecast",
    "handlers",
    "lifetimes",
    "measure",
    "perplexity",
    "phase",
    "phase_blocks",
    "regions",
    "sample_assignments",
    "sample_local",
    "state_marginals",
    "step_log_likelihood",
    "to_arviz",
    "topics",
]
