"""Trial splits of the clusters of a variational fit, for atoms that have no closed form.

Every cluster's rows are first cut in two, and a copy of its atom climbs towards each side. The
rows then choose again at every step, as in the generalised EM of Dempster, Laird and Rubin (1977).
The gain over the present atom, less the penalty of Schwarz (1978), ranks the trials.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax, random

from numpyro_bnp.core import kernels
from numpyro_bnp.core.proposals import Fitted, Workbench
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.core.types import Arrays, Key, PerRow, Scalar
from numpyro_bnp.models.mixture.births import Splits, own_generator, pick_rows
from numpyro_bnp.models.mixture.rows import MixtureRows
from numpyro_bnp.models.mixture.seeds import features
from numpyro_bnp.ops import devices, threefry
from numpyro_bnp.ops.chunks import take_rows
from numpyro_bnp.ops.special import floored

# The trials use at most this many rows of each term, shared equally among the clusters.
_ROWS = 2048
# Each cluster is cut by this many random planes, and once into its better and worse fitted rows.
_PLANES = 3
# The steps of Rprop, and how many of the first keep the rows on their sides.
_STEPS, _HELD_STEPS = 80, 30
# The gradients from which the information in each half is estimated.
_PROBES = 8


def _climb(fitted: Fitted, picked: Arrays, key: Key) -> tuple[tuple[Arrays, Arrays], Array, Array]:
    """For each trial and slot, the normal laws of its two atoms, their rows, and what they gain.

    The atoms of different slots share no rows, so all the slots climb at once.
    """
    terms, start = cast(Mapping[str, MixtureRows], fitted.clusters.terms), fitted.atom_position
    samples = {site: take_rows(terms[site].rows, x[:, 0]) for site, x in picked.items()}
    slots = jnp.concatenate([x[:, 1] for x in picked.values()])
    copies = (slots >= 0) * jnp.concatenate(
        [r.weighted(jnp.ones(r.size)) for r in samples.values()]
    )
    num_slots = fitted.clusters.measure.num_pools * fitted.clusters.measure.truncation

    def by_slot(x: Annotated[Array, "rows ..."]) -> Annotated[Array, "slots ..."]:
        return devices.total(jax.ops.segment_sum(x, slots, num_slots))

    def scores(position: Arrays) -> tuple[PerRow, Scalar]:
        atoms, log_prior = fitted.atoms_at(position)
        parts = [
            jax.vmap(partial(kernels.score, terms[s].any_kernel))(
                take_rows(atoms, picked[s][:, 1]), rows
            )
            for s, rows in samples.items()
        ]
        return jnp.where(copies > 0, jnp.concatenate(parts), 0.0), log_prior

    def project(rows: Rows) -> Annotated[Array, "rows planes"]:
        x = features(rows)
        x = jnp.nan_to_num(x / floored(jnp.nanstd(x, 0)))
        return x @ random.normal(threefry.unrolled(key), (x.shape[1], _PLANES))

    present = scores(start)[0]
    cuts = jnp.c_[jnp.concatenate([project(rows) for rows in samples.values()]), present]
    sizes = floored(by_slot(copies))
    above = cuts > (by_slot(cuts * copies[:, None]) / sizes[:, None])[slots]
    sides = jnp.stack([above, ~above], 2).reshape(len(slots), -1).astype(float)
    rprop = optax.rprop(0.1, max_step_size=1e30)

    def step(i: Scalar, carry: tuple) -> tuple:
        position, memory, shares, _ = carry

        def loss(position: Arrays) -> tuple[Scalar, Array]:
            found, log_priors = jax.vmap(scores, out_axes=(1, 0))(position)
            weights = shares * copies[:, None]
            fit = (weights * jnp.where(weights > 0, found, 0.0)).sum()
            return -devices.count() * fit - log_priors.sum(), found

        slope, found = jax.grad(loss, has_aux=True)(position)
        updates, memory = rprop.update(jax.tree.map(jnp.nan_to_num, devices.mean(slope)), memory)
        log_weights = jnp.log(floored(by_slot(shares * copies[:, None]) / sizes[:, None]))
        joint = (found + log_weights[slots]).reshape(len(slots), -1, 2)
        chosen = jnp.nan_to_num(jax.nn.softmax(joint)).reshape(len(slots), -1)
        shares = jnp.where(i < _HELD_STEPS, shares, chosen)
        gains = jax.nn.logsumexp(joint, 2) - present[:, None]
        return optax.apply_updates(position, updates), memory, shares, gains

    position = jax.tree.map(lambda x: jnp.broadcast_to(x, (sides.shape[1], *x.shape)), start)
    carry = position, rprop.init(position), sides, jnp.zeros(cuts.shape)
    position, _, shares, gains = lax.fori_loop(0, _STEPS, step, carry)

    # The gradient of a sum over the rows with random signs has the Fisher information as its mean
    # square. A new atom with a wider law than that would lose its rows to noise.
    pull_back = jax.vjp(lambda x: jax.vmap(scores, out_axes=(1, 0))(x)[0], position)[1]
    signs = random.rademacher(threefry.unrolled(key), (_PROBES, len(slots), 1), float)
    slopes = lax.map(lambda e: pull_back(e * jnp.sqrt(shares * copies[:, None]))[0], signs)
    information = devices.total({s: jnp.square(x).mean(0) for s, x in slopes.items()})
    log_scales = {s: -jnp.log(floored(jnp.nan_to_num(x))) / 2 for s, x in information.items()}
    halves = jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), (position, log_scales)
    )
    counts, gains = (by_slot(x * copies[:, None]) for x in (shares, gains))
    return halves, counts.reshape(-1, 2), gains.ravel()


def score_splits(
    bench: Workbench, rng: np.random.Generator, occupied: np.ndarray, sites: Collection[str]
) -> Splits:
    """Several trial splits of every cluster."""
    own, key = own_generator(bench, rng), random.key(rng.integers(2**31))

    def pick(site: str, slots: np.ndarray, scores: np.ndarray) -> Annotated[np.ndarray, "rows 2"]:
        """Rows with their slots. The padding repeats the first row, with the slot -1."""
        quota = max(_ROWS // len(occupied), 1) if len(slots) > _ROWS else len(slots)
        rows = np.concatenate(
            [own.permutation(np.flatnonzero(slots == k))[:quota] for k in occupied]
        )
        picked = np.full((min(_ROWS, len(slots)), 2), [rows[0] if len(rows) else 0, -1], np.int32)
        picked[: len(rows)] = np.c_[rows, slots[rows]][: len(picked)]
        return picked

    halves, *found = bench.call_on_rows(_climb, pick_rows(bench, sites, pick), key)
    counts, gains = jax.device_get(found)
    penalty = sum(np.prod(x.shape[1:]) for x in halves[0].values()) * np.log1p(counts.sum(1)) / 2
    # The new cluster's weight is one more parameter, which its own rows determine.
    promise = np.nan_to_num(gains, nan=-np.inf) - penalty - np.log1p(counts.min(1)) / 2
    return Splits(np.arange(len(gains)) // (_PLANES + 1), halves, counts, promise)
