"""Moved."""

from numpyro_bnp.posterior.draws import Draws

log_predictive_density = Draws.log_predictive_density
