"""Genotypes bound to a measure over haplotypes, after Xing, Sharan and Jordan (2004)."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, logsumexp

from numpyro_bnp.core.binary import Binary
from numpyro_bnp.core.clusters import Clusters, Partition
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.likelihood import atom_probs
from numpyro_bnp.core.protocols.moves import Clock, Move, Stage, Tally
from numpyro_bnp.core.protocols.terms import Expectation, Known, Means, Start
from numpyro_bnp.core.structure import Structure
from numpyro_bnp.core.summaries import Summary
from numpyro_bnp.families import Bernoulli
from numpyro_bnp.models.haplotypes import alleles as ops
from numpyro_bnp.models.haplotypes import pairs
from numpyro_bnp.models.mixture.gibbs.choice import choose_moves
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.models.mixture.term import ExpectingRows, MixtureTerm
from numpyro_bnp.models.mixture.variational.expectation import no_survey
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import at, take_rows
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.ops.special import IMPOSSIBLE, safe_log
from numpyro_bnp.types import Arrays, Key, LogWeights, Options, PerAtom, PerRow, Scalar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GenotypeTerm(ExpectingRows):
    """The rows are chromosomes, so each person's genotype comes twice and ``shape`` ends in 2.

    The rows' covariates are the error rates. Given the alleles, which :meth:`impute` draws, the
    chromosomes are a plain mixture. If the atoms are probabilities, those are the true alleles. If
    the atoms are haplotypes, they are the alleles as read, with any errors.

    Each person's pair of labels is drawn jointly given the weights and atoms. That is the blocked
    Gibbs sampler of Ishwaran and James (2001), applied to pairs.
    """

    shardable: ClassVar[bool] = False

    @property
    def conjugate(self) -> bool:
        family = self.measure.family
        return isinstance(family, Bernoulli | Binary) and family.is_conjugate

    @property
    def rows_per_unit(self) -> int:
        return 2

    @property
    def clustered_suffixes(self) -> Collection[str]:
        """A person's two labels have no order, so a chromosome is not one item in all draws."""
        return ()

    @property
    def error_rate(self) -> Array:
        return self.rows.covariates[0]

    @property
    def seen(self) -> Array:
        """Which genotypes were observed, shaped (people, markers)."""
        return ((self.rows.present > 0) & self.labelled[:, None])[::2]

    @property
    def genotypes(self) -> Array:
        return jnp.where(self.seen, self.rows.value[::2], -1)

    @property
    def _groups(self) -> Array:
        group = self.rows.group
        return jnp.zeros(self.rows.size // 2, jnp.int32) if group is None else group[::2]

    @property
    def _alleles(self) -> ops.Alleles:
        one = jnp.asarray(self.measure.flatten(atom_probs(self.measure.pools)), float)
        return one, 1 - one

    def _map_pairs(self, fn: Callable[..., Array], alleles: ops.Alleles, *extra: Array) -> Array:
        """``fn(logits, *extra)`` in chunks of people.

        The logits, shaped (atoms, atoms, people), are the log joint density of each genotype and
        each ordered pair of labels.
        """
        measure, size = self.measure, self.measure.truncation
        read = [x.reshape(-1, size, x.shape[-1]) for x in ops.misread(alleles, self.error_rate)]
        known = None if self.rows.known is None else self.rows.known[::2]

        def step(chunk: tuple) -> Array:
            genotypes, groups, known, *rest = chunk
            by_pool = jax.vmap(ops.pair_table, (0, None))((read[0], read[1]), genotypes)
            if measure.num_pools > 1:  # keep each person's own pool
                pools = jnp.asarray(measure.pool_of_group)[groups]
                by_pool = jnp.take_along_axis(by_pool, pools[None, None, None], 0)
            logits = measure.log_weights_of(groups).T
            if known is not None:
                logits = jnp.where((known < 0) | (known == np.c_[:size]), logits, IMPOSSIBLE)
            return fn(by_pool[0] + logits + logits[:, None], *rest)

        people = self.genotypes, self._groups, known, *extra
        return map_rows(step, people, measure.num_pools * size * size)

    def _log_prob(self, alleles: ops.Alleles) -> Array:
        log_prob = self._map_pairs(lambda logits: logsumexp(logits, (0, 1)), alleles)
        log_prob = jnp.where(log_prob < IMPOSSIBLE / 2, -jnp.inf, log_prob)
        return jnp.where(self.labelled[::2], log_prob, 0.0)

    def log_prob(self) -> Array:
        """Each person's log probability."""
        return self._log_prob(self._alleles)

    def _of_pairs(self, labels: PerRow) -> tuple[ops.Alleles, ops.Alleles]:
        slots = self.measure.slots(self.rows.group, labels)
        return take_rows(self._alleles, slots[::2]), take_rows(self._alleles, slots[1::2])

    def log_prob_rows(self, labels: PerRow) -> Array:
        (a, not_a), (b, not_b) = self._of_pairs(labels)
        copies = jnp.stack([not_a * not_b, a * not_b + not_a * b, a * b])
        return safe_log((copies * ops.reading(self.genotypes, self.error_rate)).sum(0)).sum(1)

    def draw_labels(self, key: Key, order: PerAtom | slice = slice(None)) -> PerRow:
        def draw(logits: Array, u: Array) -> Array:
            return ops.draw_pairs(u.T, logits[order][:, order]).T

        u = open_uniform(key, (self.rows.size // 2, 2))
        return self._map_pairs(draw, self._alleles, u).reshape(-1)

    @property
    def _errors(self) -> tuple[Array, Array]:
        """The error rates from atoms to imputed alleles, and from those to genotypes."""
        rates = self.error_rate, jnp.zeros_like(self.error_rate)
        return rates if isinstance(self.measure.family, Binary) else rates[::-1]

    def _draw_alleles(self, key: Key, labels: PerRow, before: Array | float, after: Array) -> Array:
        first, second = (ops.misread(alleles, before) for alleles in self._of_pairs(labels))
        u, read = open_uniform(key, self.seen.shape), ops.reading(self.genotypes, after)
        return ops.pick_alleles(u, ops.apart(first, second), read)

    def draw_haplotypes(self, key: Key, labels: PerRow) -> Array:
        """The true alleles at every marker, shaped (people, 2, markers)."""
        return self._draw_alleles(key, labels, 0.0, self.error_rate)

    def impute(self, key: Key, labels: PerRow) -> Array:
        return self._draw_alleles(key, labels, *self._errors).reshape(self.rows.value.shape)

    def completed(self, drawn: Assignment) -> ExpectingRows:
        if drawn.imputed is None:
            return self
        return MixtureTerm(self.measure, None, self.rows._replace(value=drawn.imputed), self.shape)

    def log_prob_given(self, labels: Assignment, collapsed: bool) -> Array:
        """If ``collapsed``, the log probability of the genotypes given the imputed alleles."""
        if not collapsed or labels.imputed is None:
            return super().log_prob_given(labels, collapsed)
        copies = (labels.imputed[::2] + labels.imputed[1::2]).astype(int)
        read = ops.reading(self.genotypes, self._errors[1])
        return safe_log(jnp.take_along_axis(read, copies[None], 0)[0]).sum(1)

    def rephase(
        self,
        key: Key,
        labels: PerRow,
        imputed: Array,
        law: Family,
        afresh: Scalar,
        eager: Scalar | float = 0.0,
    ) -> tuple[PerRow, Array]:
        """New labels and alleles, person by person, with atoms of this ``law`` integrated out.

        :param afresh: whether to ignore the present labels, alleles and weights, and add the people
            one by one to empty atoms. That is not an exact draw, and serves only to start a chain.
        :param eager: from 0 to 1, how much to favour new haplotypes. It too is only for the start.
        """
        measure, size, (count, markers) = self.measure, self.measure.truncation, self.seen.shape

        def whole_runs(x: Array, fill: float = 0.5) -> Array:
            widths = [(0, 0)] * (x.ndim - 1) + [(0, -markers % pairs.RUN)]
            return jnp.pad(x, widths, constant_values=fill)

        # The markers that this adds are unseen, so any valid law and error rate will do for them.
        law = jax.tree.map(whole_runs, law)
        extra = (whole_runs(self.error_rate),) if isinstance(law, Binary) else ()

        def predict(slot: Scalar, ones: Array, zeros: Array) -> ops.Alleles:
            return at(law, slot).predict(ones, zeros, *extra)

        # A start takes weights that fall as 1 / k, so that it fills the first atoms first.
        people = pairs.People(
            measure.slots(self._groups, jnp.zeros_like(self._groups)),
            jnp.where(afresh, -np.log1p(np.arange(size)), measure.log_weights_of(self._groups)),
            whole_runs(jnp.moveaxis(ops.reading(self.genotypes, self._errors[1]), 0, 1), 1),
            whole_runs(self.seen, False),
            labels.reshape(count, 2),
            whole_runs(imputed.reshape(count, 2, markers), 0),
        )
        # Those whose haplotypes are plainest come first, so that a start builds on them.
        order = jnp.argsort(((self.genotypes == 1) | ~self.seen).sum(1))
        people = take_rows(people, order)
        found = pairs.rephase(key, predict, people, measure.num_pools, afresh, eager)
        labels, alleles = take_rows(found, jnp.argsort(order))
        return labels.reshape(-1), alleles[..., :markers].reshape(imputed.shape)

    def expect(self, means: Means) -> Expectation:
        """Expected counts are the ELBO's gradient in the log weights of labels and alleles."""
        mean, alleles = self.under(means), self._alleles
        law = cast(Bernoulli | None, means.law)
        if law is not None:
            a, b = law.concentration1, law.concentration0
            alleles = jnp.exp(digamma(a) - digamma(a + b)), jnp.exp(digamma(b) - digamma(a + b))
        frozen, fixed = lax.stop_gradient((mean, alleles))

        def bound(log_weights: LogWeights, alleles: ops.Alleles) -> Array:
            term = replace(frozen, measure=frozen.measure.replace(group_log_weights=log_weights))
            return term._log_prob(alleles).sum()

        counts, slopes = jax.grad(bound, (0, 1))(frozen.measure.group_log_weights, fixed)
        statistics = {"ones": slopes[0] * fixed[0], "zeros": slopes[1] * fixed[1]}
        return Expectation(
            mean._log_prob(alleles).sum(),
            Summary(counts, None),
            None if law is None else statistics,
            {},
            None if means.surveying is None else no_survey(self),
        )

    def log_prob_seeded(self, held: Arrays) -> Scalar:
        return self.log_prob_rows(held[""]).sum()

    @classmethod
    def start_chain(cls, keys: Keys, clusters: Clusters, known: Known) -> Start:
        """:class:`Rephase` makes its own start, so where it will run, any labels will do."""
        terms = clusters.terms
        if known.atoms or not clusters.conjugate or any(t.names_atoms for t in terms.values()):
            return super().start_chain(keys, clusters, known)
        size = clusters.process.usable_atoms(clusters.measure.truncation)
        rows = {site: jnp.arange(term.rows.size, dtype=jnp.int32) for site, term in terms.items()}
        return Start({site: numbers % size for site, numbers in rows.items()}, {})

    @classmethod
    def moves(cls, site: str, structure: Structure, options: Options) -> Sequence[Move]:
        others = choose_moves(structure, structure.root_of(site), options["split_merge"])
        return Rephase(site), *others


class Rephase(Move):
    """Draws each person's pair of labels and alleles given everyone else's.

    There are so many possible haplotypes that an atom drawn from the prior almost never fits
    anyone. With the atoms integrated out, an empty atom can take whichever haplotype a person
    needs. Each draw is an exact conditional given the weights and a shortlist of atoms, so nothing
    is rejected, and its cost is linear in the truncation.

    One person seldom pays for a new haplotype, even if many would share it. So the first half of
    the warm-up favours empty atoms, less and less, and is not exact.

    The move is this package's own. It is nearest to the sampler of Xing, Sharan and Jordan (2004),
    and its shortlist is an auxiliary variable like those of algorithm 8 of Neal (2000).
    """

    name, stage = "rephasing", Stage.GIVEN_WEIGHTS
    site: str
    redraws_labels = True
    counter_suffixes = ()

    def __init__(self, site: str) -> None:
        self.site = site

    def obstacle(self, structure: Structure, root: str) -> str:
        return structure.nodes[root].atoms_obstacle or structure.nodes[root].family_obstacle

    def __call__(
        self, keys: Keys, clusters: Clusters, partition: Partition, clock: Clock
    ) -> tuple[Partition, Tally]:
        term, old = cast(GenotypeTerm, clusters.terms[self.site]), partition.labels[self.site]
        law = term.measure.flat_family
        if others := {site: t for site, t in clusters.terms.items() if site != self.site}:
            law = law.posterior(replace(clusters, terms=others).statistics(partition.labels))
        new = term.rephase(keys(), old.labels, old.imputed, law, clock.holding, clock.earliness)
        return partition._replace(labels=partition.labels | {self.site: Assignment(*new)}), {}
