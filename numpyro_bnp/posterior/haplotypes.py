"""Moved."""

from numpyro_bnp.models.haplotypes.answers.phasing import _join, _summarize  # noqa: F401
