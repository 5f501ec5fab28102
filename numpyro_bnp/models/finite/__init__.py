"""The mixture of finite mixtures, whose number of components is random but finite.

``process.py`` has the process, and ``weights.py`` the law of its latent site. It needs no moves of
its own, since the mixture's moves ask only for its probabilities of counts and its urn.
"""
