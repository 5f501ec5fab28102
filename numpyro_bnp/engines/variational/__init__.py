"""Natural-gradient variational inference. ``fitting/variational.py`` has its public face."""

from numpyro_bnp.engines.variational.fit import Approximation
from numpyro_bnp.engines.variational.shuffling import Stream

__all__ = ["Approximation", "Stream"]
