"""The likelihood of each subject's rows, with that subject's effects integrated out.

Leaving out single rows asks how well a model predicts a subject whom it has seen. To compare laws
of effects, whole subjects must be left out (Merkle, Furr and Rabe-Hesketh 2019). The integral is
found by importance sampling from an equal mixture of the effects' prior, which follows narrow
clusters, and a normal fitted to the subject's draws, which follows a narrow likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtri

from numpyro_bnp.core.compiled import jit
from numpyro_bnp.core.types import Arrays, Key, Message, Shape
from numpyro_bnp.engines.program import Run, placeholder
from numpyro_bnp.ops import linalg, threefry
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.posterior.draws import Draws

# Each of the two proposals gives this many points for an effect of one number. More numbers get
# more, in proportion.
_POINTS, _POINTS_AT_ONCE = 64, 32
# The fitted normal is this many times as wide as the draws.
_WIDENING = 1.4

Effects = Annotated[Array, "subjects numbers"]


def _flat(position: Arrays) -> Effects:
    return jnp.concatenate([x.reshape(len(x), -1) for x in position.values()], 1)


@dataclass(frozen=True)
class Subjects:
    """The effects of a model, and the rows that each subject's effects act on."""

    draws: Draws
    shapes: dict[str, Shape]  #: by site of effects, its shape in unconstrained space
    dimension: str  #: the name of the plate of subjects
    owners: dict[str, np.ndarray]  #: by observed site that reads the effects, each row's subject
    proposal: tuple[np.ndarray, np.ndarray]  #: each subject's mean and Cholesky factor

    @classmethod
    def of(cls, draws: Draws, sites: str | Sequence[str]) -> Self:
        sites, plates = [sites] if isinstance(sites, str) else list(sites), set[str]()

        def unconstrained(values: Arrays) -> Arrays:
            run = draws.program.run(values, draw=placeholder)
            plates.update(_plate_of(run, name) for name in sites)
            return {name: run.unconstrained(name) for name in sites}

        position = jit(lambda values: lax.map(unconstrained, values), level=0)(draws.values)
        if len(plates) > 1:
            raise ValueError(f"integrate_out: {sites} must share a plate, but lie in {plates}.")
        x = np.asarray(jax.vmap(_flat)(position), float)
        gaps = x - x.mean(0)
        covariance = np.einsum("sja,sjb->jab", gaps, gaps) / len(x) * _WIDENING**2
        tril = np.linalg.cholesky(
            covariance * (1 + 1e-3 * np.eye(x.shape[2])) + 1e-12 * np.eye(x.shape[2])
        )
        shapes = {name: x.shape[1:] for name, x in position.items()}
        blank = cls(draws, shapes, plates.pop(), {}, (x.mean(0), tril))
        blank.owners.update(blank._find_owners())
        return blank

    def _run(self, values: Arrays, effects: Effects) -> Run:
        cuts = np.cumsum([np.prod(shape[1:], dtype=int) for shape in self.shapes.values()])[:-1]
        parts = zip(self.shapes.items(), jnp.split(effects, cuts, 1), strict=True)
        position = {name: x.reshape(shape) for (name, shape), x in parts}
        return self.draws.program.run(values, position, draw=placeholder)

    def _find_owners(self) -> dict[str, np.ndarray]:
        """Move the effects of the subjects with each binary digit, and see which rows respond."""
        mean, tril = self.proposal
        digits = np.arange(len(mean)) >> np.arange(max(len(mean) - 1, 1).bit_length())[:, None] & 1
        moved = np.r_[0 * digits[:1], digits, 1 - digits][..., None]
        values = jax.tree.map(lambda x: np.asarray(x)[0], self.draws.values)
        observed: set[str] = set()

        def scores(effects: Effects) -> Arrays:
            run = self._run(values, effects)
            observed.update(run.sites.keys() - run.latents.keys())
            return {
                name: run.log_prob(name).ravel() for name in run.sites if name not in self.shapes
            }

        points = mean + moved * 3 * np.linalg.norm(tril, axis=-1) * np.linspace(
            1, 0.6, mean.shape[1]
        )
        owners = {}
        for name, x in jax.device_get(jit(lambda x: lax.map(scores, x), level=0)(points)).items():
            ones, zeros = np.split(x[1:] != x[0], 2)
            if not (ones | zeros).any():
                continue
            if name not in observed or (ones & zeros).any() or x[0, ~(ones | zeros).any(0)].any():
                raise ValueError(
                    f"integrate_out: site {name!r} reads {list(self.shapes)}, so it must be "
                    "observed, with each of its rows reading the effects of exactly one subject. "
                    "If it is an effect too, name it as well."
                )
            owners[name] = 2 ** np.arange(len(ones)) @ ones
        if not owners:
            raise ValueError(f"integrate_out: no observed site reads {list(self.shapes)}.")
        return owners

    def log_likelihood(self, key: Key, run: Run) -> Annotated[Array, "subjects"]:
        from scipy.stats import qmc  # imported late: it is slow to load

        keys, (mean, tril) = Keys(key), self.proposal
        values = {name: x for name, x in run.latents.items() if name not in self.shapes}
        proposal = dist.MultivariateNormal(mean, scale_tril=tril, validate_args=False)
        grid = qmc.Halton(mean.shape[1], scramble=False).random(_POINTS * mean.shape[1])
        u = (grid[:, None] + open_uniform(keys(), mean.shape)) % 1
        fitted = mean + linalg.matvec(proposal.scale_tril, ndtri(jnp.clip(u, 1e-6, 1 - 1e-6)))

        def from_prior(key: Key) -> Effects:
            keys = Keys(key)

            def draw(site: Message) -> Array:
                return site["fn"].sample(keys())

            drawn = self.draws.program.run(values, draw=draw)
            return _flat({name: drawn.unconstrained(name) for name in self.shapes})

        def log_weight(effects: Effects) -> Array:
            at = self._run(values, effects)
            prior = sum(
                x.reshape(len(effects), -1).sum(1)
                for name in self.shapes
                for x in (at.log_prob(name), at.log_jacobians[name])
            )
            rows = (
                jax.ops.segment_sum(at.log_prob(name).ravel(), owner, len(effects))
                for name, owner in self.owners.items()
            )
            return sum(rows, prior) - jnp.logaddexp(prior, proposal.log_prob(effects))

        points = jnp.concatenate([fitted, jax.vmap(from_prior)(threefry.split(keys(), len(grid)))])
        found = lax.map(log_weight, points, batch_size=_POINTS_AT_ONCE)
        # A draw from a heavy tail of the prior may overflow the likelihood.
        return logsumexp(jnp.where(jnp.isnan(found), -jnp.inf, found), 0) - np.log(len(grid))


def _plate_of(run: Run, name: str) -> str:
    if name not in run.latents:
        raise ValueError(
            f"integrate_out names {name!r}, but the latent sites are {[*run.latents]}."
        )
    site = run.sites[name]
    if len(site["cond_indep_stack"]) != 1 or len(site["fn"].batch_shape) != 1:
        raise ValueError(
            f"integrate_out: site {name!r} must lie in one plate, that of the subjects."
        )
    if site["fn"].support.is_discrete:
        raise ValueError(f"integrate_out: site {name!r} is discrete. Name continuous effects.")
    return site["cond_indep_stack"][0].name
