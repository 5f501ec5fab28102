"""Summaries, predictions and checks, from any engine's posterior draws and for any model.

What an answer needs of a model, it asks of the model's terms. An answer that suits only one model
lies in that model's folder. A function ``X_from`` does the work of the public ``X`` and of a fit's
method of that name.

- ``draws`` runs a model at each draw. ``fingerprint`` checks that it is the model that made them,
  and ``agreement`` that their chains agree.
- ``mixing`` has R-hat and intervals, ``angles`` averages on the circle, and ``tails`` warns of
  draws that have no mean.
- ``assignments`` draws the rows' labels, and ``tokens`` finds the sizes of clusters that have none.
- ``local`` draws the measures of new groups and documents. ``mean_weights`` averages over the
  weights of the groups that were fitted.
- ``partitions/`` summarises drawn labels. ``clustering`` then follows each cluster of that summary
  through the draws that ``labelling`` makes.
- ``profiles`` describes the clusters by the user's ``columns``, and ``imputation`` fills gaps.
- ``prediction`` draws new observations, and ``curves`` gives the law of one.
- ``truncation`` checks the number of atoms.
- ``gathering`` finds what ArviZ gets, with the names that ``dimensions`` gives. ``subjects``
  integrates random effects out of its log likelihood.
"""
