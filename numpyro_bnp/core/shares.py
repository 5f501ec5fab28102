"""Which atoms count as clusters, where the members are tokens and not rows."""

from numpyro_bnp.core.protocols.proposals import Sizes

#: Such a cluster counts if it holds this share of the tokens. Below that, an atom has mostly caught
#: a few stray ones. It bears on the numbers of topics, and on no fit.
MIN_SHARE = 1e-3


def in_use(tokens: Sizes) -> Sizes:
    """Which atoms, along the last axis, hold enough of the tokens to count as clusters."""
    return (tokens > 0) & (tokens >= MIN_SHARE * tokens.sum(-1, keepdims=True))
