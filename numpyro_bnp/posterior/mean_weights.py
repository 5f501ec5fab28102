"""The mean weights of child measures, which predict rare atoms far better than drawn weights do."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp

from numpyro_bnp.core.hierarchy import Hierarchy
from numpyro_bnp.engines.pieces import as_jax_arrays
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.types import Arrays, Input, Key


def _given_tables(keys: Keys, hierarchy: Hierarchy, own: Arrays) -> Arrays:
    """The log of each level's mean weights, given the root's weights and a draw of the tables."""
    counts, tables = hierarchy.ascend(own, lambda name, n: hierarchy.draw_tables(keys(), name, n))
    return hierarchy.descend(counts, lambda _: hierarchy.log_weights[hierarchy.root], tables)


def mean_weights(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    **kwargs: object,
) -> Arrays:
    r"""Compute the expected weights of each child measure in a hierarchy, for each posterior draw.

    They are the probabilities that a group's next observation comes from each atom, given a draw of
    the labels and the table counts. For a Dirichlet process with concentration :math:`\alpha`,
    whose group :math:`j` has drawn atom :math:`k` in :math:`n_{jk}` of its :math:`n_j` draws, they
    are :cite:p:`teh2006`

    .. math::

        \frac{n_{jk} + \alpha \beta_k}{n_j + \alpha},

    where :math:`\beta` is the root's drawn weights, or the expected weights of any other parent.

    Their mean over the draws is the posterior mean of the weights. A drawn weight of an atom that
    the group has not seen is nearly always far below its mean, so averaging ``G_weights`` would
    need very many draws. Documents need a fit by ``AutoGibbs(model, keep_local=True)``.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which must hold the fitted data.
    :param kwargs: keyword arguments of the model.
    :return: by child measure, an array shaped as the draws of its weights, such as
        ``(draws, groups, atoms)``.
    """
    return mean_weights_from(Draws(Program(model, args, kwargs), samples), rng_key)


def mean_weights_from(draws: Draws, key: Key) -> Arrays:
    """:func:`mean_weights`, of draws that have been checked against their model."""
    if draws.absent:
        raise ValueError(
            f"mean_weights needs draws of the measures {sorted(draws.absent)}. Fit the model with "
            "AutoGibbs(model, keep_local=True)."
        )
    structure = replace(analyse(draws.program), num_rows={})  # so that it serves other sizes

    def one(key: Key, run: Run) -> Arrays:
        keys, found = Keys(key), Arrays()
        for root, node in structure.roots.items():
            if len(node.levels) == 1 or any(structure.nodes[name].guests for name in node.levels):
                continue
            clusters = run.clusters(structure, root)
            labels = {site: term.draw(keys, {}, False) for site, term in clusters.terms.items()}
            means = _given_tables(keys, clusters.hierarchy, clusters.own_counts(labels))
            found |= {name: jnp.exp(means[name]) for name in node.levels[1:]}
        if not found:
            raise ValueError("mean_weights needs a measure whose base is another measure.")
        return found

    return as_jax_arrays(draws.padded().map(key, one))
