"""``topics``, for any kind of fit or for bare draws."""

from collections.abc import Mapping

from numpyro.infer import MCMC

from numpyro_bnp.core.shares import MIN_SHARE
from numpyro_bnp.fitting import mcmc
from numpyro_bnp.fitting.base import BaseFit
from numpyro_bnp.models.topics.answers.topics import (
    Topics,
    topic_root,
    topics_from,
    topics_of_samples,
)
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.types import Input


def topics(
    fit: BaseFit | MCMC | Mapping[str, Input], name: str | None = None, min_share: float = MIN_SHARE
) -> Topics:
    """Estimate the topics of a topic model, and each one's share of the tokens.

    A topic is a distribution over words :cite:p:`blei2003`, and here an atom of the root of a
    hierarchical Dirichlet process :cite:p:`teh2006`. Each draw's topics are matched by their words
    to those of the last draw before they are averaged, so draws from several chains may be mixed. A
    variational fit with closed forms needs no draws.

    A dict of draws has no corpus whose tokens could be counted. Its shares are the mean weights of
    the lowest level that it holds, with each group counted equally, so pass the fit if you can.

    :param fit: a :class:`~numpyro_bnp.VariationalFit`, a :class:`~numpyro_bnp.Fit`, NumPyro's
        ``MCMC`` after its run, or any engine's draws by site.
    :param name: the name of the root measure, whose base gives the topics. It is needed only if
        the model has several, or for a dict of draws.
    :param min_share: topics with a smaller share are left out.
    :return: a :class:`~numpyro_bnp.Topics`.

    **Example**

    >>> import jax
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro_bnp as bnp
    >>> probs = np.repeat([[0.7, 0.3, 0, 0], [0, 0, 0.3, 0.7]], [30, 10], axis=0)
    >>> counts = bnp.as_counts(np.random.default_rng(0).multinomial(50, probs))
    >>> def model(counts):
    ...     base = bnp.families.Categorical(np.full(4, 0.1))
    ...     G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), truncation=5)
    ...     with numpyro.plate("documents", len(counts)):
    ...         G = bnp.measure("G", bnp.DirichletProcess(0.5, G0))
    ...         numpyro.sample("words", bnp.BagOfWords(G), obs=counts)
    >>> engine = bnp.NaturalSVI(model, verbose=False)
    >>> fit = engine.run(jax.random.key(0), 30, counts, progress_bar=False)
    >>> found = fit.topics(min_share=0.1)
    >>> sorted(found.top_words(2, ["goal", "match", "party", "vote"]).tolist())
    [['goal', 'match'], ['vote', 'party']]
    """
    if isinstance(fit, BaseFit):
        return fit.topics(name, min_share)
    samples = fit if isinstance(fit, Mapping) else fit.get_samples()
    if mcmc.knows_its_model(fit):
        program = mcmc.program_for(fit, (), {})
        return topics_from(Draws(program, samples), topic_root(program, name), min_share)
    if name is None:
        raise ValueError("topics has only draws here. Pass name=, the name of the root measure.")
    return topics_of_samples(samples, name, min_share)
