"""The sizes of clusters whose members have no labels, as the tokens of a corpus have none.

Every answer that counts or ranks such clusters goes by these sizes, so that they all agree. The
weights of the root would not serve: they follow how many of its children use an atom, and not how
many tokens do.
"""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from numpyro_bnp.core.protocols.terms import CountTerm
from numpyro_bnp.core.shares import in_use
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.assignments import draw_labels, hierarchy_of
from numpyro_bnp.posterior.draws import Draws, root_of
from numpyro_bnp.types import Arrays, Key

#: Sizes vary little between draws, so this many serve wherever it is dear to find them.
COUNTED_DRAWS = 20


def count_sites(draws: Draws) -> dict[str, str]:
    """Each observed site of counts, with the root of the measure that it draws from."""
    run = draws.program.outline
    return {
        site: root_of(run, term.measure)
        for site, term in draws.terms.items()
        if isinstance(term, CountTerm) and site in run.observed
    }


def most_draws_to_count(draws: Draws) -> int:
    """All the draws, unless each needs a fit of the weights that they leave out."""
    unknown = [site for site, root in count_sites(draws).items() if root not in draws.fitted_counts]
    needs_fit = any(draws.terms[site].measure.name in draws.absent for site in unknown)
    return COUNTED_DRAWS if needs_fit else draws.size


def token_counter(draws: Draws) -> Partial:
    """A function of a key and a run: by root that has a site of counts, the tokens on each atom.

    They are expected numbers that include any rows with labels, and are shaped as the atoms are.
    """
    sites, absent = count_sites(draws), draws.absent
    fitted = {
        root: draws.fitted_counts[root] for root in {*sites.values()} & {*draws.fitted_counts}
    }

    def count(fitted: Arrays, key: Key, run: Run) -> Arrays:
        tokens, of_rows = Arrays(), draw_labels(Keys(key), run)[1] if sites else {}
        for site, root in sites.items():
            measure = run.measure(root)
            shape = (*measure.pool_shape, measure.truncation)
            if root in fitted:
                tokens[root] = measure.by_pool(jnp.asarray(fitted[root])).reshape(shape)
                continue
            term = run.term(site)
            has_weights = term.measure.name not in absent
            of_site = term.expected_sizes(hierarchy_of(run, term.measure), has_weights)
            tokens[root] = tokens.get(root, of_rows.get(root, 0)) + of_site.reshape(shape)
        return tokens

    return Partial(count, fitted)


def numbers_by_tokens(key: Key, draws: Draws) -> Arrays:
    """The number of clusters of each root that has a site of counts, as ``G_num_topics`` is.

    If only some draws can be counted, each stands for those up to the next. The series then has no
    more effective draws than were counted.
    """
    words = {root: draws.terms[site].cluster_word for site, root in count_sites(draws).items()}
    if not words:
        return {}

    def one(count: Partial, key: Key, run: Run) -> Arrays:
        tokens = count(key, run).items()
        return {f"{root}_num_{words[root]}": in_use(x).sum(-1) for root, x in tokens}

    most = most_draws_to_count(draws)
    counted = draws.thinned(most).padded().map(key, Partial(one, token_counter(draws)))
    last_counted = np.arange(draws.lead[-1]) // draws.spacing(most)
    return {name: x.take(last_counted, len(draws.lead) - 1) for name, x in counted.items()}
