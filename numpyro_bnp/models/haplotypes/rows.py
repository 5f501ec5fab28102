"""Genotypes bound to a measure over haplotypes, after Xing, Sharan and Jordan (2004)."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from numpyro_bnp.core.binary import Binary
from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.protocols.likelihood import atom_probs
from numpyro_bnp.families import Bernoulli
from numpyro_bnp.models.haplotypes import alleles as ops
from numpyro_bnp.models.haplotypes import pairs, rounds
from numpyro_bnp.models.mixture.rows import Assignment
from numpyro_bnp.models.mixture.term import ExpectingRows, MixtureTerm
from numpyro_bnp.ops.chunks import map_rows
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import any_in_batch, at, take_rows
from numpyro_bnp.ops.special import IMPOSSIBLE, safe_log
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Key, PerAtom, PerRow, Scalar


@dataclass(frozen=True)
class GenotypeRows(ExpectingRows):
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
        """New labels and alleles for each person, with atoms of this ``law`` integrated out.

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
        in_turn = partial(pairs.rephase, key, predict, people, measure.num_pools, afresh, eager)

        def draw_atoms(key: Key, ones: Array, zeros: Array) -> ops.Alleles:
            return law.predict_by_draw(key, ones, zeros, *extra)

        def in_rounds() -> tuple[Array, Array]:
            return rounds.rephase(key, predict, draw_atoms, people, measure.num_pools, eager)

        if policy.current().row_by_row_pays:
            found = in_turn()
        else:  # only the start builds on one person after another
            found = lax.cond(any_in_batch(jnp.asarray(afresh)), in_turn, in_rounds)
        labels, alleles = take_rows(found, jnp.argsort(order))
        return labels.reshape(-1), alleles[..., :markers].reshape(imputed.shape)
