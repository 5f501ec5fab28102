"""The mixture over a measure, with its Gibbs moves and its variational proposals.

- ``likelihood.py`` has the distribution ``Mixture``, and ``term.py`` the term that engines run.
- ``rows.py`` has the arithmetic on rows, which other models extend, and ``seeds.py`` the start.
- ``order.py``, ``collapsed.py``, ``short.py`` and ``split_merge.py`` have the Gibbs moves.
  ``seating.py`` has the urn's updates, and ``turns.py`` redraws the labels of whole sets of rows.
- A split divides its rows by ``allocation.py`` or ``sides.py``. With no conjugate family,
  ``jumps.py`` takes its place, and fits the atoms by ``laplace.py``.
- ``expectation.py`` has the variational pass, ``proposals.py`` chooses births, merges and
  deletions, and ``edits.py`` applies them.
- ``bisection.py`` fits two clusters in place of one, for both engines.
"""
