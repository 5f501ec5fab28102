"""The mixture over a measure.

- ``likelihood.py`` has the distribution ``Mixture``, and ``term.py`` the term that engines run.
- ``arguments.py`` checks what users pass, and ``inner.py`` lets other likelihoods hold a mixture.
- ``rows.py`` has the arithmetic on rows, and ``sampled.py`` what Gibbs asks of their labels. Other
  models extend both. ``seeds.py`` finds the first labels.
- ``gibbs/`` has the moves of a chain, and ``variational/`` the steps and edits of ``NaturalSVI``.
- ``bisection.py`` fits two clusters in place of one, for both.
"""
