"""Moved."""

from numpyro_bnp.models.hmm.answers import warn_if_overrun  # noqa: F401
