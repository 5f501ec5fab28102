"""The logit stick-breaking process, whose weights vary with features.

- ``process.py`` has the process and its measure.
- ``regressions.py`` has the logistic regression that each stick is, given the labels.
- ``moves.py`` has the Gibbs update of the sticks, and ``edits.py`` the moves that split, merge and
  reorder the clusters together with their sticks.
- ``proposals.py`` has such edits for a variational fit, and ``refit.py`` fits their sticks.
"""
