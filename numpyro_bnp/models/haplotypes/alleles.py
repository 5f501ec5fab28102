"""Genotypes as sums of two alleles. A genotype of -1 is missing.

A pair ``(one, zero)`` holds the weights of allele 1 and of allele 0, with the markers last.
"""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import Array

from numpyro_bnp.ops.draws import categorical
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.ops.special import IMPOSSIBLE, safe_log

Alleles = tuple[Array, Array]


def floored_log(x: Array) -> Array:
    """A log that is finite at zero, since a matrix product would turn ``-inf`` into NaN."""
    return jnp.maximum(safe_log(x), IMPOSSIBLE)


def misread(alleles: Alleles, error_rate: Array | float) -> Alleles:
    """The weights of what is read, when each allele is flipped with probability ``error_rate``."""
    one, zero = alleles
    return one * (1 - error_rate) + zero * error_rate, zero * (1 - error_rate) + one * error_rate


def pair_table(alleles: Alleles, genotypes: Array) -> Array:
    """The log probability of each person's genotype given each ordered pair of atoms.

    :param alleles: each shaped (atoms, markers).
    :param genotypes: shaped (people, markers).
    :return: shaped (atoms, atoms, people).
    """
    (one, zero), flags = alleles, [(genotypes.T == g).astype(float) for g in range(3)]
    homozygous = matmul(floored_log(zero), flags[0]) + matmul(floored_log(one), flags[2])
    mixed = floored_log(one[:, None] * zero + zero[:, None] * one)
    heterozygous = matmul(mixed.reshape(-1, one.shape[1]), flags[1])
    return heterozygous.reshape(len(one), *homozygous.shape) + homozygous + homozygous[:, None]


def draw_pairs(u: Array, logits: Array) -> Array:
    """Draw labels (2, people) from ``logits`` (atoms, atoms, people), one after the other."""
    mass = jnp.exp(logits - logits.max((0, 1)))
    first = categorical(u[0], jnp.log(mass.sum(1)))
    return jnp.stack([first, categorical(u[1], logits[first, :, jnp.arange(len(first))].T)])


def reading(genotypes: Array, error_rate: Array) -> Array:
    """The probability of each genotype if its person has 0, 1 or 2 copies, along a first axis."""
    e, keep = error_rate, 1 - error_rate
    by_copies = (
        (keep * keep, 2 * e * keep, e * e),
        (e * keep, keep * keep + e * e, e * keep),
        (e * e, 2 * e * keep, keep * keep),
    )
    cases = [genotypes == g for g in range(3)]
    return jnp.stack([jnp.select(cases, row, 1.0) for row in by_copies])


def pick_alleles(u: Array, pairs: Sequence[Array], read: Array) -> Array:
    """Draw both alleles at each marker, shaped (..., 2, markers).

    At the start of a chain the atoms may be unable to give the genotype. They are then ignored.

    :param pairs: the prior weights of the ordered pairs of alleles 00, 01, 10 and 11.
    :param read: the result of :func:`reading`.
    """
    reads = read[0], read[1], read[1], read[2]
    ways = [pair * x for pair, x in zip(pairs, reads, strict=True)]
    possible = sum(ways) > 0
    *sums, total = accumulate(jnp.where(possible, a, b) for a, b in zip(ways, reads, strict=True))
    # The number of sums that the draw passes is the pair, read as two binary digits.
    passed = [x < u * total for x in sums]
    first, second = passed[1], passed[0] ^ passed[1] ^ passed[2]
    return jnp.stack([first, second], -2).astype(float)


def apart(first: Alleles, second: Alleles) -> list[Array]:
    """The weights of the pairs 00, 01, 10 and 11, if the two alleles are independent."""
    return [a * b for a in first[::-1] for b in second[::-1]]
