"""Pictures of a fit. Each draws on the Matplotlib axes ``ax``, or the current ones, and returns
them."""

from numpyro_bnp.plots.clusters import num_clusters, profiles, scatter, similarity, weights
from numpyro_bnp.plots.laws import curves, density
from numpyro_bnp.plots.models import lifetimes, state_paths, top_words

__all__ = [
    "curves",
    "density",
    "lifetimes",
    "num_clusters",
    "profiles",
    "scatter",
    "similarity",
    "state_paths",
    "top_words",
    "weights",
]
