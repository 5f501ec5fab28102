"""The hidden semi-Markov model, whose states last for times of any law.

- ``likelihood.py`` has the distribution ``HiddenSemiMarkov``, and ``term.py`` the term that engines
  run. ``rows.py`` has what the term shares with its moves. All extend those of ``models/hmm``.
- ``tables.py`` tabulates laws of durations, and ``durations.py`` has priors that learn them.
- ``segments.py`` filters and samples sequences, and ``returns.py`` keeps transitions conjugate.
- ``moves.py`` has the Gibbs updates of the learned durations, and ``split_merge.py`` that move.
"""
