"""Genotypes as sums of two haplotypes.

- ``likelihood.py`` has the distribution ``Genotype``.
- ``term.py`` has the term that engines run, and the Gibbs move ``Rephase``.
- ``pairs.py`` has that move's loop over the people.
- ``alleles.py`` has the arithmetic of pairs of alleles and of errors in reading them.
- ``answers/`` has the phasing that follows from a fit.
"""
