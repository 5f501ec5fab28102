"""What ``to_arviz`` reports of any engine's fit, as plain arrays that need no ArviZ."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.counts import Counts
from numpyro_bnp.core.likelihood import unwrap
from numpyro_bnp.core.pytree import is_outdated
from numpyro_bnp.core.table import Table
from numpyro_bnp.core.types import Arrays, Input, Key
from numpyro_bnp.engines.program import Run, flat_params, placeholder
from numpyro_bnp.engines.truncation import truncation_binds, warn_if_truncated
from numpyro_bnp.models.dependent.polya_urn import PolyaUrn
from numpyro_bnp.models.hmm.likelihood import HiddenMarkov
from numpyro_bnp.models.nested.likelihood import NestedMixture
from numpyro_bnp.models.nested.term import groups_of
from numpyro_bnp.models.topics.likelihood import BagOfWords
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.assignments import draw_labels
from numpyro_bnp.posterior.columns import given_table
from numpyro_bnp.posterior.dimensions import layout, named_groups, transitions
from numpyro_bnp.posterior.draws import Draws, absent_documents, root_of
from numpyro_bnp.posterior.matching import MIN_SHARE
from numpyro_bnp.posterior.prediction import replicate
from numpyro_bnp.posterior.subjects import Subjects


def _pointwise(run: Run, name: str) -> Array:
    """A site's log likelihood, in the smallest parts that cross-validation can leave out."""
    fn = run.sites[name]["fn"]
    base, mask = unwrap(fn)
    if isinstance(base, HiddenMarkov) and base.has_term:
        return run.term(name).log_prob_steps()
    # A subclass that overrides log_prob alone cannot use the pointwise form that it inherits.
    stock = not is_outdated(type(base), ["log_prob_pointwise"], ["log_prob"])
    if isinstance(base, NestedMixture | PolyaUrn) and stock and mask is None:
        return base.log_prob_pointwise(run.sites[name]["value"])
    return fn.log_prob(run.sites[name]["value"])


def _seen_rows(
    log_likelihood: Annotated[ArrayLike, "chains draws *rows"],
) -> tuple[np.ndarray, np.ndarray | None]:
    """Drop the rows that are missing, masked or padding.

    Such rows score 0 in every draw, and ArviZ's importance sampling cannot smooth a constant.

    :return: the log likelihoods that remain, and their rows' numbers, or ``None`` if none was
        dropped.
    """
    values = np.asarray(log_likelihood)
    seen = values.any((0, 1))
    return (
        (values, None)
        if seen.all() or not seen.any()
        else (values[:, :, seen], np.flatnonzero(seen))
    )


def portable(name: str) -> str:
    return name.replace("/", ".")  # scope's default divider, which ArviZ 1 refuses


class Gathered(NamedTuple):
    """The groups of ``to_arviz`` as plain arrays, with the names of their axes."""

    groups: dict[str, Arrays]
    dims: dict[str, Sequence[str]]
    likelihood_dims: dict[str, list[str]]  #: where a log likelihood's differ from its site's
    coords: dict[str, Input]


def gather(
    draws: Draws,
    key: Key,
    *,
    raw: bool = False,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
    integrate_out: str | Sequence[str] | None = None,
    expected_counts: Arrays | None = None,
) -> Gathered:
    """Run the model at each draw. The options are those of ``to_arviz``."""
    samples = draws.samples
    # These are filled in while the function below is traced: each variable's dimension names, the
    # sites to leave out of the posterior, and the nested mixtures.
    names: dict[str, Sequence[str]] = {}
    hidden, nested, columns = set[str](), set[str](), dict[str, Input]()
    subjects = Subjects.of(draws, integrate_out) if integrate_out else None

    def one(key: Key, run: Run) -> tuple[dict, ...]:
        found, numbered = layout(run)
        names.update(found)
        hidden.update(
            () if raw else numbered, flat_params({n: s["value"] for n, s in run.params.items()})
        )
        keys, replicates = Keys(key), {}
        labels, sizes = draw_labels(keys(), run)
        for name, value in run.observed.items() if posterior_predictive else ():
            if not isinstance(value, Counts) and name not in numbered:
                with suppress(NotImplementedError):
                    replicates[name] = replicate(keys(), run.sites[name])
        nested.update(site for site in run.observed if groups_of(site) in labels)
        summaries = {f"{name}_num_clusters": (s > 0).sum(-1) for name, s in sizes.items()}
        for name in run.inner_measures & sizes.keys():
            summaries[f"{name}_num_clusters"] = (sizes[name] > 0).sum()
        absent = absent_documents(run, samples)
        for name in run.messages.keys() - absent - transitions(run) - run.inner_measures:
            summaries[f"{name}_max_weight"] = run.measure(name).weights.max(-1)
        for name in run.sites_of(BagOfWords):
            root = root_of(run, measure := run.fn(name).measure)
            summaries[f"{root}_num_topics"] = (run.measure(root).weights >= MIN_SHARE).sum(-1)
            # Without the documents' weights there is no log likelihood, so skip this site below.
            if measure.name in absent:
                numbered.add(name)
        pointwise = {name: _pointwise(run, name) for name in run.observed if name not in numbered}
        summaries |= {f"{name}_log_likelihood": value.sum() for name, value in pointwise.items()}
        if subjects:
            pointwise = {name: x for name, x in pointwise.items() if name not in subjects.owners}
            pointwise["+".join(subjects.owners)] = subjects.log_likelihood(keys(), run)
        pointwise = pointwise if log_likelihood else {}
        for name in run.observed:
            if isinstance(run.given.get(name), Table) and (table := given_table(run, name)):
                names[name] = [*names[name][:-1], f"{name}_column"]
                columns[portable(f"{name}_column")] = list(map(str, table.columns))
        return summaries, pointwise, replicates, truncation_binds(run, sizes)

    summaries, pointwise, replicates, binding = draws.map(key, one)
    warn_if_truncated(binding)
    columns |= {portable(dim): x for dim, x in named_groups(samples, names).items()}

    def observed(draw: Arrays) -> Arrays:
        values = draws.program.run(draw, draw=placeholder).observed
        return {name: x for name, x in values.items() if not isinstance(x, Counts)}

    first = jax.tree.map(lambda x: np.asarray(x)[0], draws.values)
    seen_rows: dict[str, Input] = {}
    likelihood_dims = {site: [f"{portable(site)}_group"] for site in nested}
    if subjects:
        likelihood_dims["+".join(subjects.owners)] = [portable(subjects.dimension)]
    for site, values in pointwise.items():
        pointwise[site], rows = _seen_rows(values)
        if rows is not None:
            likelihood_dims[site] = [f"{portable(site)}_seen"]
            seen_rows[likelihood_dims[site][0]] = rows
    groups = {
        "posterior": summaries | {n: v for n, v in samples.items() if n not in hidden},
        "log_likelihood": pointwise,
        "posterior_predictive": replicates,
        "observed_data": jit(observed, level=0)(first),
    }
    return Gathered(groups, names, likelihood_dims, columns | seen_rows)
