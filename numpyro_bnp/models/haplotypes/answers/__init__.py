"""What the draws of a model of genotypes answer.

- ``phasing.py`` estimates each person's haplotypes.
- ``blocks.py`` runs the short chains by which it phases a long region.
"""
