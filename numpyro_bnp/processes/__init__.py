"""Priors over the weights of a random measure."""

from numpyro_bnp.processes.gamma import GammaProcess
from numpyro_bnp.processes.inverse_gaussian import NormalizedInverseGaussianProcess
from numpyro_bnp.processes.markov import MarkovTransitions
from numpyro_bnp.processes.pitman_yor import DirichletProcess, PitmanYorProcess
from numpyro_bnp.processes.process import Process
from numpyro_bnp.processes.spatial import SpatialNormalizedGammaProcess
from numpyro_bnp.processes.stick_breaking import StickBreakingProcess

__all__ = [
    "DirichletProcess",
    "GammaProcess",
    "MarkovTransitions",
    "NormalizedInverseGaussianProcess",
    "PitmanYorProcess",
    "Process",
    "SpatialNormalizedGammaProcess",
    "StickBreakingProcess",
]
