"""Labels, cluster counts and log likelihoods from any engine's draws."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.core.hierarchy import Hierarchy, Level
from numpyro_bnp.core.likelihood import Likelihood
from numpyro_bnp.core.types import Arrays, Input, Key
from numpyro_bnp.engines.program import Program, Run
from numpyro_bnp.engines.truncation import truncation_binds
from numpyro_bnp.models.mixture.term import MixtureTerm
from numpyro_bnp.models.nested.term import NestedTerm, groups_of
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.draws import Draws, Health, root_of


def mixture_sites(run: Run) -> list[str]:
    """The sites whose rows have labels: mixtures, sequences, genotypes and nested mixtures."""
    return [name for name in run.likelihoods if isinstance(run.term(name), MixtureTerm)]


def other_labelled_sites(run: Run) -> list[str]:
    """The sites whose terms report labels, but offer nothing beyond the protocol ``Term``."""
    mixtures = mixture_sites(run)
    return [name for name in run.likelihoods if name not in mixtures and run.term(name).reported]


def draw_other(keys: Keys, run: Run, site: str) -> tuple[Arrays, Array]:
    """Such a site's labels by suffix, and its draws of each atom, shaped (pools, atoms)."""
    term, root = run.term(site), root_of(run, run.fn(site).measure)
    names = (name for name in run.messages if root_of(run, run.measure(name)) == root)
    hierarchy = Hierarchy({n: Level(run.measure(n), run.process(n), False) for n in names})
    drawn = term.draw(keys, {}, False)
    own = {n: x for n, x in term.counts(drawn, hierarchy).items() if n in hierarchy.levels}
    return term.report(drawn), hierarchy.sizes(own)


def draw_labels(key: Key, run: Run) -> tuple[Arrays, Arrays]:
    """Draw the labels of every site that has them.

    :return: the labels by site, and by root measure the rows on each atom, shaped as the atoms are.
    """
    keys, labels, sizes = Keys(key), {}, Arrays()
    for name in mixture_sites(run):
        term = run.term(name)
        if isinstance(term, NestedTerm):
            labels[groups_of(name)] = groups = term.draw_groups(keys())
            sizes[term.outer.name] = sizes.get(term.outer.name, 0) + term.group_counts(groups)
            term = term.given(groups)
        measure, drawn = term.measure, draw_blind(keys(), term)
        labels[name] = term.shaped(drawn)
        by_pool = term.sizes(drawn).reshape(*measure.pool_shape, -1)
        root = root_of(run, measure)
        sizes[root] = sizes.get(root, 0) + by_pool
    for name in other_labelled_sites(run):
        reported, by_pool = draw_other(keys, run, name)
        labels |= {name + suffix: x for suffix, x in reported.items()}
        root = root_of(run, measure := run.fn(name).measure)
        sizes[root] = sizes.get(root, 0) + by_pool.reshape(*measure.pool_shape, -1)
    return labels, sizes


def health(run: Run, sites: Iterable[str], sizes: Arrays) -> Health:
    """The diagnostics of one draw, for these sites.

    :param sizes: by root measure, the rows on each atom.
    """
    mixtures = mixture_sites(run)  # their terms sum out any labels that instantiate has made
    log_likelihoods = {
        name: (run.term(name).log_prob() if name in mixtures else run.log_prob(name)).sum()
        for name in sites
    }
    counts = {name: (x > 0).sum() for name, x in sizes.items()}
    return Health(log_likelihoods, truncation_binds(run, sizes), counts)


def require_labels(run: Run) -> None:
    """Raise an error that says why, if a site draws from a measure but has no labels to give."""
    for name in run.sites_of(Likelihood):
        run.term(name)


def bound_term(key: Key, run: Run, site: str) -> MixtureTerm:
    """A site's term. A nested mixture first draws which inner measure each owner of rows uses."""
    term = run.term(site)
    return term.given(term.draw_groups(key)) if isinstance(term, NestedTerm) else term


def draw_blind(key: Key, term: MixtureTerm) -> Array:
    """Draw labels so that, for one key, the partition does not depend on the atoms' numbers.

    To that end the CDF is inverted with the atoms in order of weight.
    """
    weights = jnp.exp(term.measure.group_log_weights).reshape(-1, term.measure.truncation).sum(0)
    return term.draw_labels(key, jnp.argsort(-weights).astype(jnp.int32))


def sample_assignments(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    **kwargs: object,
) -> Arrays:
    r"""Draw the cluster label of every row of every mixture site, once for each posterior draw.

    Given a draw's weights :math:`w_k` and atoms :math:`\theta_k`, the label of a row :math:`y_i` of
    a mixture with kernel :math:`f` has the probabilities

    .. math::

        P(z_i = k) \propto w_k \, f(y_i \mid \theta_k).

    A label indexes the atoms of its own draw, so labels are comparable within a draw but not
    between draws, nor between the members of a plate of independent measures.
    :func:`~numpyro_bnp.point_partition` and :func:`~numpyro_bnp.similarity` summarise them.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the fitted rows or new ones.
    :param kwargs: keyword arguments of the model.
    :return: by site, integers shaped as the draws' leading axes and then as the rows, such as
        ``(draws, rows)``. A ``HiddenMarkov`` site gets whole paths, with -1 in the padding. A
        ``Genotype`` site gets a pair for each person. A ``NestedMixture`` site ``y`` also gets
        ``y_groups``, with a label for each group.
    """
    return sample_assignments_from(Draws(Program(model, args, kwargs), samples), rng_key)


def sample_assignments_from(draws: Draws, key: Key) -> Arrays:
    """:func:`sample_assignments`, of draws that have been checked against their model."""

    def one(key: Key, run: Run) -> tuple[Arrays, Health]:
        require_labels(run)
        labels, sizes = draw_labels(key, run)
        if not labels:
            raise ValueError(
                "sample_assignments needs a model with a Mixture site, or one of its relatives."
            )
        return labels, health(run, mixture_sites(run) + other_labelled_sites(run), sizes)

    labels, found = draws.map(key, one)
    draws.report(found)
    return jax.tree.map(jnp.asarray, labels)
