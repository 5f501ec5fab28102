"""The mixture over a measure, with its Gibbs moves and its variational proposals.

- ``likelihood.py`` has the distribution ``Mixture``, and ``term.py`` the term that engines run.
- ``rows.py`` has the arithmetic on rows, which other models extend. ``sampled.py`` adds what a
Gibbs   sweep asks, and ``seeds.py`` has the start.
- ``choice.py`` picks the Gibbs moves, from ``order.py``, ``collapsed.py``, ``short.py``,
  ``split_merge.py`` and ``jumps.py``. ``seating.py`` has the collapsed updates, and ``turns.py``
  redraws the labels of whole sets of rows.
- ``attempts.py`` has what the split-merge moves of all the models share. A conjugate split divides
  its rows by ``allocation.py`` or ``sides.py``. Any other fits its atoms by ``laplace.py``.
- ``expectation.py`` has the variational pass, ``proposals.py`` chooses births, merges and
  deletions, and ``edits.py`` applies them.
- ``bisection.py`` fits two clusters in place of one, for both engines.
"""
