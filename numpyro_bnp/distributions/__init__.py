"""Distributions over weights and partitions, and likelihoods over a measure."""

from numpyro_bnp.distributions.bag_of_words import BagOfWords
from numpyro_bnp.distributions.franchise import ChineseRestaurantFranchise
from numpyro_bnp.distributions.gaussian_process import GaussianProcess
from numpyro_bnp.distributions.genotype import Genotype
from numpyro_bnp.distributions.hidden_markov import HiddenMarkov
from numpyro_bnp.distributions.inverse_gaussian import NormalizedInverseGaussian
from numpyro_bnp.distributions.mixture import Mixture
from numpyro_bnp.distributions.nested_mixture import NestedMixture
from numpyro_bnp.distributions.partitions import ChineseRestaurant
from numpyro_bnp.distributions.polya_urn import PolyaUrn
from numpyro_bnp.distributions.weights import GEM, StickBreaking, StickBreakingReparam

__all__ = [
    "GEM",
    "BagOfWords",
    "ChineseRestaurant",
    "ChineseRestaurantFranchise",
    "GaussianProcess",
    "Genotype",
    "HiddenMarkov",
    "Mixture",
    "NestedMixture",
    "NormalizedInverseGaussian",
    "PolyaUrn",
    "StickBreaking",
    "StickBreakingReparam",
]
