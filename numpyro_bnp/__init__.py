"""Bayesian nonparametrics for NumPyro."""

# This comes first, so that it can refuse a release of NumPyro that would fail to import.
from numpyro_bnp.core import compat  # noqa: F401

# isort: split


from numpyro_bnp import families, handlers, plots, priors, processes, protocols, regions
from numpyro_bnp.core.counts import Counts, as_counts
from numpyro_bnp.core.frames import as_table
from numpyro_bnp.core.measures import Measure
from numpyro_bnp.core.primitives import measure
from numpyro_bnp.core.shards import Shards, shard
from numpyro_bnp.core.table import Table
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
from numpyro_bnp.engines.gibbs import AutoGibbs
from numpyro_bnp.engines.truncation import TruncationWarning
from numpyro_bnp.engines.variational import NaturalSVI, Stream, VariationalFit
from numpyro_bnp.fitting import ConvergenceWarning, Fit, fit, load
from numpyro_bnp.posterior import (
    Clustering,
    CompletedTables,
    CredibleBall,
    Curves,
    Lifetimes,
    Phasing,
    Topics,
    TruncationCheck,
    best_paths,
    check_truncation,
    clusters,
    credible_ball,
    forecast,
    impute,
    lifetimes,
    perplexity,
    phase,
    phase_blocks,
    point_partition,
    predictive,
    sample_assignments,
    sample_local,
    similarity,
    state_marginals,
    step_log_likelihood,
    to_arviz,
    topics,
)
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
    "Clustering",
    "CompletedTables",
    "ConvergenceWarning",
    "Counts",
    "CredibleBall",
    "Curves",
    "DirichletProcess",
    "Fit",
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
    "Shards",
    "SpatialNormalizedGammaProcess",
    "StickBreaking",
    "StickBreakingProcess",
    "StickBreakingReparam",
    "Stream",
    "Table",
    "Topics",
    "TruncationCheck",
    "TruncationWarning",
    "VariationalFit",
    "as_counts",
    "as_table",
    "best_paths",
    "check_truncation",
    "clusters",
    "credible_ball",
    "families",
    "fit",
    "forecast",
    "handlers",
    "impute",
    "lifetimes",
    "load",
    "measure",
    "perplexity",
    "phase",
    "phase_blocks",
    "plots",
    "point_partition",
    "predictive",
    "priors",
    "processes",
    "protocols",
    "regions",
    "sample_assignments",
    "sample_local",
    "shard",
    "similarity",
    "state_marginals",
    "step_log_likelihood",
    "to_arviz",
    "topics",
]
