"""Redrawing each person's pair of labels in turn, with the atoms integrated out.

Scoring every pair of atoms would cost the truncation squared. So the first label is confined to a
random *shortlist*. The atoms are dealt into a few strata, and one is drawn from each, with a
probability ``q`` that favours those which could give the genotype. The present label stands for its
own stratum. Given the shortlist, a pair has its usual probability divided by the ``q`` of its first
label, so drawing from that is a Gibbs step. The labels then trade places.

A loop on a CPU compiles as one kernel only while it has no scatter, no matrix product and no long
sum, which is why the draws go stratum by stratum. The barriers keep its tables from being copied.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_bnp.models.haplotypes.alleles import (
    Alleles,
    apart,
    floored_log,
    pick_alleles,
)
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.indexing import at, put
from numpyro_bnp.ops.special import IMPOSSIBLE
from numpyro_bnp.types import Key, Scalar

#: The length of a shortlist. With no more atoms than this, every pair is scored. Any length is
#: exact: a longer one costs more, and moves a person more often.
SHORTLIST = 8
#: Probabilities are multiplied over a run of this many markers before their logarithm is taken.
#: That saves logarithms, and a product of so few seldom underflows.
RUN = 8
# No atom's log q is further than this below the best of its stratum, so that its q is not rounded
# to zero. The draw divides by q, so any value is exact.
_LEAST_FIT = -50.0
# A new haplotype costs about log 2 for each marker. Early in the warm-up, a bonus for empty atoms
# refunds that for all but this many markers. With fewer, the atoms would fill with copies of the
# haplotypes that are there already. It does not bear on the draws that are kept.
_CHARGED_MARKERS = 8

_barrier = lax.optimization_barrier

#: From a slot, and its counts of ones and of zeros, to the law of the next allele.
Predict = Callable[[Scalar, Array, Array], Alleles]


class People(NamedTuple):
    """What the loop needs of each person."""

    first_slot: Annotated[Array, "people"]  #: of their pool
    log_weights: Annotated[Array, "people atoms"]
    read: Annotated[Array, "people 3 markers"]  #: the result of ``alleles.reading``
    seen: Annotated[Array, "people markers"]
    labels: Annotated[Array, "people 2"]
    alleles: Annotated[Array, "people 2 markers"]


class Atoms(NamedTuple):
    """The atoms, given the people who are now on them."""

    sizes: Annotated[Array, "slots"]
    counts: Annotated[Array, "slots 2 markers"]  #: of ones and of zeros
    laws: Annotated[Array, "2 markers slots"]  #: the probabilities that the next allele is 1 and 0

    @classmethod
    def of(cls, predict: Predict, sizes: Array, counts: Array) -> "Atoms":
        return cls(
            sizes, counts, jnp.moveaxis(_laws(predict, jnp.arange(len(sizes)), counts), 0, -1)
        )


def _log_fits(wanted: Annotated[Array, "n 2 markers"], laws: Array, runs: Scalar) -> Array:
    """The log probability of each of n genotypes, with one allele from each atom.

    :param wanted: at each marker, a genotype's probability if that allele is a one, and a zero.
    :param runs: how many runs of markers to sum over.
    """

    def add(run: Scalar, total: Array) -> Array:
        a = lax.dynamic_slice_in_dim(wanted, run * RUN, RUN, 2)[..., None]
        b = lax.dynamic_slice_in_dim(laws, run * RUN, RUN, 1)
        return total + floored_log((a[:, 0] * b[0] + a[:, 1] * b[1]).prod(1))

    return lax.fori_loop(0, runs, add, jnp.zeros((len(wanted), laws.shape[2])))


def _draw(u: Array, mass: Array) -> Array:
    """Invert the CDF of ``mass`` along its first axis, which is short."""
    earlier = np.tri(len(mass)).T.reshape(len(mass), -1, *(1,) * (mass.ndim - 1))
    cumulative = (earlier * mass[:, None]).sum(0)
    return (cumulative < u * cumulative[-1]).sum(0, dtype=jnp.int32)


def _by_stratum(x: Array, length: int, fill: float) -> Array:
    """Deal a vector into ``length`` columns."""
    return jnp.pad(x, (0, -len(x) % length), constant_values=fill).reshape(-1, length)


def _shortlist(u: Array, fit: Array, present: Scalar) -> tuple[Array, Array]:
    """An atom from each stratum, and its log q. A ``present`` label of -1 is ignored."""
    size, fit = len(fit), _by_stratum(jnp.maximum(fit, IMPOSSIBLE), len(u), -np.inf)
    atoms = np.arange(fit.size, dtype=np.int32).reshape(fit.shape)
    fit = jnp.where(atoms < size, jnp.maximum(fit - fit.max(0), _LEAST_FIT), -np.inf)
    mass = jnp.exp(fit)
    listed = jnp.where((atoms == present).any(0), present, _draw(u, mass) * len(u) + atoms[0])
    return listed, jnp.where(atoms == listed, fit, 0).sum(0) - jnp.log(mass.sum(0))


def _draw_pair(u: Array, logits: Annotated[Array, "shortlist atoms"]) -> tuple[Scalar, Scalar]:
    """A row and a column of ``logits``, from three uniforms."""
    mass = jnp.exp(logits - logits.max(0).max())
    columns = _by_stratum(mass.sum(0), len(mass), 0.0)
    stratum = _draw(u[0], columns.sum(0))
    column = _draw(u[1], at(columns, stratum, 1)) * len(mass) + stratum
    return _draw(u[2], at(mass, column, 1)), column


def _in_turn(first: Alleles, after_one: Alleles, after_zero: Alleles) -> list[Array]:
    """The weights of the pairs 00, 01, 10 and 11, given the second's law after each first."""
    return apart(first, after_zero)[:2] + apart(first, after_one)[2:]


def tally(alleles: Array, seen: Array) -> Array:
    """Each chromosome's counts of ones and of zeros, shaped (..., 2, 2, markers)."""
    return (alleles[..., None, :] == np.c_[[1, 0]]) * seen[..., None, None, :].astype(float)


def _laws(predict: Predict, slots: Array, counts: Array) -> Array:
    return jnp.stack(_barrier(jax.vmap(predict)(slots, counts[:, 0], counts[:, 1])), 1)


def _members(slots: Array, size: int) -> Array:
    return (slots[:, None] == np.arange(size)).sum(0, dtype=jnp.int32)


def _add(predict: Predict, atoms: Atoms, slots: Array, tallies: Array, times: ArrayLike) -> Atoms:
    """Add one person's two chromosomes to their slots, or with ``times=-1`` take them away."""
    sizes, counts, laws = atoms
    # If the two share a slot, the second write replaces the first, so each must hold both.
    tallies = tallies + (slots[0] == slots[1]) * tallies[::-1]
    new = _barrier(counts.at[slots].get(mode="promise_in_bounds") + times * tallies)
    for k, law in enumerate(_laws(predict, slots, new)):
        counts, laws = put(counts, slots[k], new[k], 0), put(laws, slots[k], law)
    return Atoms(sizes + times * _members(slots, len(sizes)), counts, laws)


def redraw(
    u: Array, predict: Predict, atoms: Atoms, person: People, runs: Scalar
) -> tuple[Array, Array]:
    """One person's labels and alleles, given atoms that hold everyone else's."""
    first, log_weights, read = person.first_slot, person.log_weights, person.read
    counts, laws, size = atoms.counts, atoms.laws, len(log_weights)
    length = min(SHORTLIST, size)
    # Given that one allele is a one, or a zero: the genotype's probability if the other is a one,
    # and if it is a zero. They are the entries of ``read`` for 2 and 1 copies, and for 1 and 0.
    if_one, if_zero = read[:0:-1], read[1::-1]
    if len(counts) > size:  # keep the atoms of this person's pool
        laws = lax.dynamic_slice_in_dim(laws, first, size, 2)
    # An atom's fit takes the other allele as a coin's toss. The root of its weight gives rare
    # haplotypes a fair chance of being listed.
    fit = _log_fits((if_one + if_zero)[None] / 2, laws, runs)[0] + log_weights / 2
    listed, log_q = _shortlist(u[:length], fit, person.labels[0])

    # Score each listed atom with every atom. Where they are the same, the alleles are dependent.
    theirs = _barrier(counts.at[first + listed].get(mode="promise_in_bounds"))
    more = np.eye(3, 2, -1)[..., None, None]  # no further allele, a one, and a zero
    ones, zeros = _barrier(
        jax.vmap(predict, (0, 1, 1), 1)(
            first + listed, theirs[:, 0] + more[:, 0], theirs[:, 1] + more[:, 1]
        )
    )
    same, one, zero = _in_turn(*zip(ones, zeros, strict=True)), ones[0], zeros[0]
    together = same[0] * read[0] + (same[1] + same[2]) * read[1] + same[3] * read[2]
    logits = _log_fits(_barrier(one[:, None] * if_one + zero[:, None] * if_zero), laws, runs)
    diagonal = listed[:, None] == np.arange(size)
    logits = jnp.where(diagonal, floored_log(together).sum(1, keepdims=True), logits)
    logits += log_weights + (log_weights[listed] - log_q)[:, None]
    row, column = _draw_pair(u[length : length + 3], logits)

    # The listed atom becomes the second label, so that the next sweep redraws the other freely.
    labels, other = jnp.stack([column, at(listed, row)]), at(laws, column, -1)
    # The second allele depends on the first only if they share an atom.
    one, zero = (jnp.where(labels[0] == labels[1], x[1:], x[0]) for x in at((ones, zeros), row, 1))
    pairs = _in_turn((other[0], other[1]), (one[0], zero[0]), (one[1], zero[1]))
    return _barrier((labels, pick_alleles(u[length + 3 :], pairs, read)))


def runs_read(people: People) -> Scalar:
    """The runs of markers to sum over, up to the last that anyone was read at."""
    return jnp.where(people.seen.any(0), np.arange(people.seen.shape[1]), 0).max() // RUN + 1


def uniforms(key: Key, people: People) -> Array:
    """For each person, those that :func:`redraw` takes."""
    (count, size), markers = people.log_weights.shape, people.seen.shape[1]
    return open_uniform(key, (count, min(SHORTLIST, size) + 3 + markers))


def bonuses(people: People, eager: ArrayLike) -> Array:
    """What each person adds to the log weight of an empty atom."""
    return eager * np.log(2) * jnp.maximum(people.seen.sum(1) - _CHARGED_MARKERS, 0)


def rephase(
    key: Key, predict: Predict, people: People, num_pools: int, afresh: Scalar, eager: ArrayLike
) -> tuple[Array, Array]:
    """Draw each person's labels and alleles given everyone else's, in the order of ``people``.

    The markers must make whole runs.

    :param afresh: whether to ignore the present labels and alleles, and start from empty atoms.
    :param eager: from 0 to 1, how much to favour empty atoms. Above 0 the draws are not exact.
    """
    size, markers, runs = people.log_weights.shape[1], people.seen.shape[1], runs_read(people)

    def step(atoms: Atoms, inputs: tuple) -> tuple[Atoms, tuple[Array, Array]]:
        u, old, bonus, person = inputs
        first, seen = person.first_slot, person.seen
        atoms = _add(predict, atoms, first + person.labels, old, -held)
        empty = lax.dynamic_slice_in_dim(atoms.sizes, first, size) == 0
        person = person._replace(
            log_weights=person.log_weights + bonus * empty,
            labels=jnp.where(afresh, -1, person.labels),
        )
        labels, alleles = redraw(u, predict, atoms, person, runs)
        return _add(predict, atoms, first + labels, tally(alleles, seen), 1), (labels, alleles)

    held = 1 - jnp.asarray(afresh, jnp.int32)  # how many times the present alleles are counted
    num_slots = num_pools * size
    old, places = tally(people.alleles, people.seen), people.first_slot[:, None] + people.labels
    counts = held * jax.ops.segment_sum(old.reshape(-1, 2, markers), places.ravel(), num_slots)
    start = Atoms.of(predict, held * _members(places.ravel(), num_slots), counts)
    return lax.scan(step, start, (uniforms(key, people), old, bonuses(people, eager), people))[1]
