"""Gamma processes over regions, whose clusters each live at some times or places.

The model is that of Rao and Teh (2009). An *index* is a time or a place, and has its own weight
vector. A *region* is a set of indices, and each atom lives in one region.

- ``regions`` builds regions and their masses from times, points or a graph.
- ``gamma`` holds the unnormalised process, and ``process`` the normalised one with the conditionals
  that the engines need.
- ``region_sticks`` holds the latent site of both, and ``masses`` the arithmetic of its sticks.
- ``moves`` holds the Gibbs moves.
- ``relaxation`` holds the variational law of the weights, and ``proposals`` the edits of a fit.
- ``answers`` finds when or where each cluster is alive.
"""
