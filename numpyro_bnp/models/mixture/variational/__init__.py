"""The variational pass over a mixture's rows, and the edits of its fit.

``expectation.py`` has the pass. ``proposals.py`` chooses births, merges and deletions, and
``edits.py`` applies them. ``births.py`` and ``gradient_births.py`` make the trial splits.
"""
