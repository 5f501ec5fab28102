"""Trying a user's kernel on the shapes of its arguments, to learn what it is before any data."""

from numpyro_bnp.core.kernels import OfOneAtom, has_cdf, signature, with_params

__all__ = ["OfOneAtom", "has_cdf", "signature", "with_params"]
