"""Genotypes as sums of two haplotypes.

- ``likelihood.py`` has the distribution ``Genotype``.
- ``rows.py`` has the genotypes bound to a measure, and ``term.py`` the term that engines run.
- ``rephase.py`` has the Gibbs move, and ``pairs.py`` its loop over the people.
- ``alleles.py`` has the arithmetic of pairs of alleles and of errors in reading them.
- ``answers/`` has the phasing that follows from a fit.
"""
