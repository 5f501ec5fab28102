"""The mixture over a measure.

- ``likelihood.py`` has the distribution ``Mixture``, and ``term.py`` the term that engines run.
- ``rows.py`` has the arithmetic on rows, which other models extend, and ``seeds.py`` the start.
- ``gibbs/`` has the moves of a chain, and ``variational/`` the steps and edits of ``NaturalSVI``.
- ``bisection.py`` fits two clusters in place of one, for both.
"""
