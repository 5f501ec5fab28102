"""Topic models: documents as bags of words.

- ``likelihood.py`` has the distribution ``BagOfWords``, and ``term.py`` the term that engines run.
  ``rows.py`` has the arithmetic that the term shares with its moves.
- ``tallies.py`` loops over a sparse corpus, to draw or to average each token's topic.
- ``expectation.py`` has the variational pass, and ``start.py`` the first topics of both engines.
- ``pruning.py`` seeds topics and removes spare ones, and ``births.py`` splits them. Both judge by
  ``evidence.py``, and ``proposals.py`` says when a fit calls them. ``groups.py`` adds up the
  documents that share their weights, for them to judge by.
- ``split_merge.py`` has the Gibbs move, and ``answers/`` what follows from a fit.
"""
