"""The Gibbs moves of a mixture, on which other models build theirs.

- ``choice.py`` decides which moves a mixture gets.
- ``order.py`` reorders the clusters, and ``collapsed.py`` and ``short.py`` redraw the labels.
  ``seating.py`` has the urn's updates, and ``turns.py`` redraws the labels of whole sets of rows.
- ``attempts.py`` has what all splits and merges share, and ``split_merge.py`` the conjugate one. It
  divides a cluster's rows by ``allocation.py``, ``blocks.py`` or ``sides.py``.
- With no conjugate family, ``jumps.py`` takes its place, and fits the atoms by ``laplace.py``.
"""
