"""Distributions over weights and partitions, and likelihoods over a measure."""

from numpyro_bnp.models.discounted.symbols import Symbols
from numpyro_bnp.models.gaussian_process.base import GaussianProcess
from numpyro_bnp.models.haplotypes.likelihood import Genotype
from numpyro_bnp.models.hmm.likelihood import HiddenMarkov
from numpyro_bnp.models.hsmm.durations import negative_binomial_durations, poisson_durations
from numpyro_bnp.models.hsmm.likelihood import HiddenSemiMarkov
from numpyro_bnp.models.mixture.likelihood import Mixture
from numpyro_bnp.models.nested.likelihood import NestedMixture
from numpyro_bnp.models.polya_urn.likelihood import PolyaUrn
from numpyro_bnp.models.sticks.franchise import ChineseRestaurantFranchise
from numpyro_bnp.models.sticks.inverse_gaussian_weights import NormalizedInverseGaussian
from numpyro_bnp.models.sticks.restaurant import ChineseRestaurant
from numpyro_bnp.models.sticks.weights import GEM, StickBreaking, StickBreakingReparam
from numpyro_bnp.models.topics.likelihood import BagOfWords

__all__ = [
    "GEM",
    "BagOfWords",
    "ChineseRestaurant",
    "ChineseRestaurantFranchise",
    "GaussianProcess",
    "Genotype",
    "HiddenMarkov",
    "HiddenSemiMarkov",
    "Mixture",
    "NestedMixture",
    "NormalizedInverseGaussian",
    "PolyaUrn",
    "StickBreaking",
    "StickBreakingReparam",
    "Symbols",
    "negative_binomial_durations",
    "poisson_durations",
]
