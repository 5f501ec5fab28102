"""The rule for raising open truncations, which ``fit`` shares with the other engines."""

from numpyro_bnp.engines.truncation import raised

__all__ = ["raised"]
