"""Phased haplotypes, imputed genotypes and haplotype frequencies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.run import Run
from numpyro_bnp.models.haplotypes.answers.blocks import Block, genotype_site, sample_blocks
from numpyro_bnp.models.haplotypes.likelihood import check_genotypes
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.assignments import health
from numpyro_bnp.posterior.draws import Draws, Health, root_of
from numpyro_bnp.types import Input, Key

# Blocks of one length overlap, so that about this many of them cover each marker. More would
# take longer, and with fewer a marker might lie near an end of each.
_BLOCKS_PER_MARKER = 3


@dataclass(frozen=True, eq=False)
class Phasing:
    """Each person's two haplotypes, and how certain they are.

    :func:`~numpyro_bnp.phase` and :func:`~numpyro_bnp.phase_blocks` return it. A haplotype is the
    alleles, each 0 or 1, along one chromosome. The order of a person's two means nothing.
    """

    #: The estimated pairs, shaped ``(people, 2, markers)``.
    haplotypes: np.ndarray
    #: Shaped ``(people, markers)``. At a heterozygous marker, it is the probability that its phase
    #: is right relative to the last marker that was rightly read as heterozygous. Elsewhere it is
    #: 1.
    confidence: np.ndarray
    #: The probabilities of truly having 0, 1 and 2 copies, shaped ``(people, markers, 3)``.
    genotype_probs: np.ndarray
    #: Posterior draws of the pairs, shaped ``(draws, people, 2, markers)``.
    draws: np.ndarray

    @property
    def genotypes(self) -> np.ndarray:
        """The likeliest genotypes, shaped ``(people, markers)``.

        Their gaps are filled and their misreadings corrected.
        """
        return self.haplotypes.sum(1)

    def frequencies(
        self,
        people: slice | Sequence[int] | np.ndarray = slice(None),
        markers: slice | Sequence[int] | np.ndarray = slice(None),
    ) -> tuple[np.ndarray, np.ndarray]:
        """List the distinct haplotypes among some people, with draws of their frequencies.

        :param people: a slice, indices or a boolean mask that picks people. The default is all.
        :param markers: the same for the markers that make up a haplotype. The default is all.
        :return: a pair. The first is the haplotypes, commonest first, shaped
            ``(haplotypes, markers)``. The second is their shares among those people's chromosomes,
            shaped ``(draws, haplotypes)``.
        """
        draws = self.draws[:, people][..., markers]
        distinct, kinds = np.unique(draws.reshape(-1, draws.shape[-1]), return_inverse=True, axis=0)
        kinds = kinds.reshape(len(draws), -1)
        shares = np.array([np.bincount(k, minlength=len(distinct)) for k in kinds]) / kinds.shape[1]
        order = np.argsort(-shares.mean(0), kind="stable")
        return distinct[order], shares[:, order]


def _genotype_probs(genotypes: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
    """The probabilities of 0, 1 and 2 copies, averaged over the blocks that hold each marker.

    All the blocks vote on a missing genotype, but only the shortest on whether one was misread. The
    longer a block, the more a new haplotype costs, and the more rare alleles pass for errors.
    """
    probs, shortest = np.zeros((*genotypes.shape, 3)), min(x.shape[-1] for _, x in blocks)
    for start, block in blocks:
        length, copies = block.shape[-1], block[:, :, 0] + block[:, :, 1]
        span, places = slice(start, start + length), np.arange(length)
        shares = np.stack([(copies == n).mean(0) for n in range(3)], -1)
        asked = (genotypes[:, span] < 0) | (length == shortest)
        weights = np.where(asked, _vote_weight(places, places, length), 0)
        probs[:, span] += weights[..., None] * shares
    return probs / probs.sum(-1, keepdims=True)


def _vote_weight(first: np.ndarray, last: np.ndarray, length: int) -> np.ndarray:
    """The weight of a block's vote on a stretch of its markers, which falls towards its ends."""
    return (first + 1) * (length - last) / length**2


def _anchors(heterozygous: np.ndarray) -> np.ndarray:
    """For each marker, the person's last heterozygous one before it, or else their first."""
    latest = np.maximum.accumulate(np.where(heterozygous, np.arange(heterozygous.shape[1]), -1), 1)
    before = np.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    return np.where(before < 0, heterozygous.argmax(1)[:, None], before)


def _votes(blocks: Sequence[Block], anchors: np.ndarray) -> np.ndarray:
    """From -1 to 1, how sure the blocks are that a marker's 1 lies on its anchor's haplotype."""
    people = np.arange(len(anchors))[:, None]
    votes, voters = np.zeros((2, *anchors.shape))
    for start, block in blocks:
        length = block.shape[-1]
        span, places = slice(start, start + length), np.arange(length)
        anchor = anchors[:, span] - start
        weights = _vote_weight(np.minimum(places, anchor), np.maximum(places, anchor), length)
        weights = np.where((anchor >= 0) & (anchor < length), weights, 0)
        # It is 1 or -1 as the first or the second haplotype has the 1, and 0 if they are alike.
        sides = block[:, :, 0] - block[:, :, 1]
        agreement = sides * sides[:, people, anchor.clip(0, length - 1)]
        votes[:, span] += weights * agreement.mean(0)
        voters[:, span] += weights * abs(agreement).mean(0)
    return votes / np.where(voters > 0, voters, 1)


def _summarize(genotypes: np.ndarray, blocks: Sequence[Block], draws: np.ndarray) -> Phasing:
    """Combine the draws of overlapping blocks of markers into one estimate.

    A marker's *anchor* is the last marker before it that was read as heterozygous, and is not
    judged to be misread. Each block that holds both votes on whether their alleles lie on the same
    haplotype, and the majority decides.

    :param genotypes: as read, shaped (people, markers).
    :param blocks: each block's first marker, and its draws, shaped (draws, people, 2, markers).
    :param draws: of the whole region, which are passed on unchanged.
    """
    probs = _genotype_probs(genotypes, blocks)
    copies = probs.argmax(-1)
    can_anchor = (genotypes == 1) & (copies == 1)
    anchors = _anchors(can_anchor)
    votes = _votes(blocks, anchors)
    # The first haplotype's allele changes at each anchor that is opposite to the one before.
    opposite = votes < 0
    at_anchors = np.take_along_axis(np.cumsum(opposite & can_anchor, 1) % 2, anchors, 1)
    first = np.where(copies == 1, at_anchors ^ opposite, copies // 2)
    has_phase = (copies == 1) & (anchors != np.arange(genotypes.shape[1]))
    confidence = np.where(has_phase, (1 + abs(votes)) / 2, 1.0)
    return Phasing(np.stack([first, copies - first], 1).astype(np.int8), confidence, probs, draws)


def phase(
    rng_key: Key,
    model: Callable[..., object],
    samples: Mapping[str, Input],
    /,
    *args: object,
    site: str | None = None,
    **kwargs: object,
) -> Phasing:
    """Estimate each person's two haplotypes from the genotypes of a ``Genotype`` site.

    A genotype counts the copies of one allele at each marker, and phasing infers which alleles lie
    on the same chromosome. Under the Dirichlet process model of :cite:t:`xing2007`, this function
    draws each person's pair at each posterior draw. Each pair of neighbouring heterozygous markers
    then takes the phase that most draws give it.

    The cost of a draw grows as people times markers times the square of the truncation. The model
    has no recombination, so beyond a few dozen markers use :func:`~numpyro_bnp.phase_blocks`.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: the model that was fitted, with the same priors.
    :param samples: the posterior draws by site, as any engine returns them. They may lead with the
        axes ``(draws,)`` or ``(chains, draws)``.
    :param args: positional arguments of the model, which hold the fitted people or new ones.
    :param site: the name of the site. It is needed only if the model has several.
    :param kwargs: keyword arguments of the model.
    :return: a :class:`~numpyro_bnp.Phasing`.
    """
    return phase_from(Draws(Program(model, args, kwargs), samples), rng_key, site=site)


def phase_from(draws: Draws, key: Key, *, site: str | None = None) -> Phasing:
    """:func:`phase`, of draws that have been checked against their model."""
    site = genotype_site(draws.program.outline, site)

    def one(key: Key, run: Run) -> tuple[tuple[Array, Array], Health]:
        keys, term = Keys(key), run.term(site)
        labels = term.draw_labels(keys())
        sizes = {root_of(run, term.measure): term.sizes(labels)}
        pairs = term.draw_haplotypes(keys(), labels)
        return (pairs.astype(jnp.int8), term.genotypes.astype(jnp.int8)), health(run, [site], sizes)

    drawn, found = draws.map(key, one)
    draws.report(found)
    pairs, genotypes = draws.along_one_axis(drawn)
    return _summarize(genotypes[0], [(0, pairs)], pairs)


def _join(blocks: Sequence[Block]) -> np.ndarray:
    """Join overlapping blocks into draws of the whole region.

    Each block takes over in the middle of its overlap with those before. A person's two haplotypes
    are first swapped if they then agree better across the overlap.
    """
    joined = blocks[0][1]
    for start, block in blocks[1:]:
        old, shared = joined[..., start:], joined.shape[-1] - start
        agreement = (np.diff(old, axis=2) * np.diff(block[..., :shared], axis=2)).sum(-1)
        block = np.where(agreement[..., None] < 0, block[:, :, ::-1], block)
        joined = np.concatenate([joined[..., : start + shared // 2], block[..., shared // 2 :]], -1)
    return joined


def _starts(size: int, length: int) -> list[int]:
    """The first markers of the blocks of one length, in a region of ``size`` markers.

    If the region is hardly longer than a block, some are repeated, so that no chain decides alone.
    """
    stride = max(round(length / _BLOCKS_PER_MARKER), 1)
    count = math.ceil((size - length) / stride) + 1
    starts = np.linspace(0, size - length, max(count, _BLOCKS_PER_MARKER))
    return starts.round().astype(int).tolist()


def phase_blocks(
    rng_key: Key,
    model: Callable[..., object],
    genotypes: Input,
    /,
    *args: object,
    missing: Input = None,
    block_sizes: int | Sequence[int] = (8, 16, 32),
    num_warmup: int = 50,
    num_samples: int = 50,
    **kwargs: object,
) -> Phasing:
    """Phase a long region, by fitting overlapping blocks of markers and joining them.

    Each block gets one short chain of :class:`~numpyro_bnp.AutoGibbs`. Each pair of neighbouring
    heterozygous markers takes the phase that the blocks vote for, and a block has most say near its
    middle. All the blocks fill the gaps. Only the shortest correct misreadings, since long ones
    take too many rare alleles for errors.

    A measure with no ``truncation=`` starts with 50 atoms. A block whose last atom is occupied in
    over 1% of its draws is run again with twice as many, up to 800.

    :param rng_key: a random key, such as ``jax.random.key(0)``.
    :param model: a model with an observed ``Genotype`` site. It is called as
        ``model(block, missing, *args, **kwargs)``, where the first two are traced arrays.
    :param genotypes: counts of 0, 1 or 2, shaped ``(people, markers)``, with the markers in their
        order on the chromosome.
    :param args: further positional arguments of the model, such as each person's population.
    :param missing: booleans shaped as ``genotypes``, which are true at the gaps. By default the
        gaps are the genotypes that are NaN.
    :param block_sizes: one or several numbers of markers in a block. Short blocks suffer little
        from recombination, and long ones link distant markers. The model is always given as many
        markers as the longest block has, and those beyond a shorter block are hidden from its
        likelihood.
    :param num_warmup: the number of sweeps that each chain discards.
    :param num_samples: the number of draws that each chain keeps.
    :param kwargs: keyword arguments of the model.
    :return: a :class:`~numpyro_bnp.Phasing` of the whole region. Its ``num_samples`` draws are
        joined from those of the longest blocks.
    """
    genotypes = np.asarray(inputs.as_float("phase_blocks: genotypes", genotypes))
    if missing is None:
        missing = np.isnan(genotypes)
    missing = np.asarray(inputs.missing("phase_blocks", missing))
    if genotypes.ndim != 2 or missing.shape != genotypes.shape:
        raise ValueError(
            "phase_blocks needs genotypes shaped (people, markers), and booleans of that shape as "
            f"missing, but has shapes {genotypes.shape} and {missing.shape}."
        )
    check_genotypes("phase_blocks: genotypes", genotypes, missing)
    genotypes, size = np.where(missing, -1, genotypes).astype(np.int8), genotypes.shape[1]
    lengths = {min(checks.size("block_sizes", n, 2), size) for n in np.ravel(block_sizes).tolist()}
    sweeps = checks.size("num_warmup", num_warmup), checks.size("num_samples", num_samples)

    def bound(block: Array, gaps: Array) -> None:
        model(block, gaps, *args, **kwargs)

    spans = [(start, n) for n in sorted(lengths) for start in _starts(size, n)]
    blocks = sample_blocks(rng_key, bound, genotypes, spans, *sweeps)
    longest = {start: draws for start, draws in blocks if draws.shape[-1] == max(lengths)}
    return _summarize(genotypes, blocks, _join(list(longest.items())))
