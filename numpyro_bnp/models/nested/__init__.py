"""The nested process, in which all the rows of one owner share a measure.

An *owner* is what users pass as ``group``, such as a hospital with a row for each patient. Each
owner draws an inner measure from the outer measure, and its rows draw from that inner measure.

- ``likelihood.py`` has the distribution ``NestedMixture``, and ``term.py`` the term that engines
  run. ``rows.py`` has the arithmetic that the term shares with its move.
- ``regroup.py`` has the Gibbs move of owners, and ``proposals.py`` the variational proposals.
"""
