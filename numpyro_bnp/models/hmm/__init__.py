"""The infinite hidden Markov model.

- ``transitions.py`` has the process ``MarkovTransitions``, the prior of the transition matrix.
- ``likelihood.py`` has the distribution ``HiddenMarkov``, and ``term.py`` the term that engines
  run. ``rows.py`` has what that term shares with its moves and with semi-Markov chains.
- ``chains.py`` filters, smooths and samples batches of sequences. It falls back on the log-space
  recursions of ``log_chains.py``, and both loop over time with ``scans.py``.
- ``sides.py`` divides the steps of a state in two, for the mixture's split-merge move, and
  ``stretches.py`` gives whole stretches of time another state.
- ``answers.py`` has the states, scores and forecasts that follow from a fit.
"""
