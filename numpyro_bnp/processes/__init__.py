"""Priors over the weights of a random measure."""

from numpyro_bnp.core.protocols.process import Process
from numpyro_bnp.models.discounted.symbols import Vocabulary
from numpyro_bnp.models.finite.process import MixtureOfFiniteMixtures
from numpyro_bnp.models.hmm.transitions import MarkovTransitions
from numpyro_bnp.models.logit_sticks.process import LogitStickBreakingProcess
from numpyro_bnp.models.spatial.gamma import GammaProcess
from numpyro_bnp.models.spatial.process import SpatialNormalizedGammaProcess
from numpyro_bnp.models.sticks.inverse_gaussian import NormalizedInverseGaussianProcess
from numpyro_bnp.models.sticks.pitman_yor import DirichletProcess, PitmanYorProcess
from numpyro_bnp.models.sticks.stick_breaking import StickBreakingProcess

__all__ = [
    "DirichletProcess",
    "GammaProcess",
    "LogitStickBreakingProcess",
    "MarkovTransitions",
    "MixtureOfFiniteMixtures",
    "NormalizedInverseGaussianProcess",
    "PitmanYorProcess",
    "Process",
    "SpatialNormalizedGammaProcess",
    "StickBreakingProcess",
    "Vocabulary",
]
