"""The likelihood of each subject's rows, with that subject's effects integrated out.

Leaving out single rows asks how well a model predicts a subject whom it has seen. To compare laws
of effects, whole subjects must be left out (Merkle, Furr and Rabe-Hesketh 2019). The integral is
found by importance sampling from an equal mixture of the effects' prior, which follows narrow
clusters, and a normal fitted to the subject's draws, which follows a narrow likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax, random
from jax.scipy.special import logsumexp, ndtri
from jax.tree_util import Partial

from numpyro_bnp.engines.program import placeholder
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.draws import open_uniform
from numpyro_bnp.ops.keys import Keys, split_key
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Key, Message, Shape

# Each of the two proposals gives this many points for each number in a subject's effects. The error
# of the integral falls, and its time grows, with this number.
_POINTS = 64
# The model runs on this many points at once, which bears only on speed and memory.
_POINTS_AT_ONCE = 32
# The fitted normal is this many times as wide as the draws, to cover the integrand's tails.
_WIDENING = 1.4
# Its variances are raised by this share, and by the second number, so that it exists even if the
# draws are collinear or constant.
_RELATIVE_JITTER, _LEAST_VARIANCE = 1e-3, 1e-12
# Uniform points stay this far from 0 and 1, where their normal quantiles are infinite.
_EDGE = 1e-6
# To see which rows read a subject's effects, they move by from so many to so many standard
# deviations. Each moves by its own amount, so that the moves cannot cancel in a row's density.
_PROBE_STEPS = 3.0, 1.8

Effects = Annotated[Array, "subjects numbers"]


def _flat(position: Arrays) -> Effects:
    return jnp.concatenate([x.reshape(len(x), -1) for x in position.values()], 1)


def _fitted_normals(
    effects: Annotated[np.ndarray, "draws subjects numbers"],
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the Cholesky factor of a widened normal for each subject's draws."""
    mean, identity = effects.mean(0), np.eye(effects.shape[2])
    gaps = effects - mean
    covariance = np.einsum("sja,sjb->jab", gaps, gaps) / len(effects) * _WIDENING**2
    covariance = covariance * (1 + _RELATIVE_JITTER * identity) + _LEAST_VARIANCE * identity
    return mean, np.linalg.cholesky(covariance)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Subjects:
    """The effects of a model, and the rows that each subject's effects act on."""

    #: Each site of effects, with its shape in unconstrained space.
    sites: tuple[tuple[str, Shape], ...] = field(metadata={"static": True})
    dimension: str = field(metadata={"static": True})  #: the name of the plate of subjects
    proposal: tuple[np.ndarray, np.ndarray]  #: each subject's mean and Cholesky factor
    run_model: Partial  #: it acts as ``Program.run``
    #: By observed site that reads the effects, the subject that each of its rows belongs to.
    owners: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, draws: Draws, sites: str | Sequence[str]) -> "Subjects":
        sites = [sites] if isinstance(sites, str) else list(sites)
        plates = {_plate_of(draws.program.outline, name) for name in sites}
        if len(plates) > 1:
            raise ValueError(f"integrate_out: {sites} must share a plate, but lie in {plates}.")

        def unconstrained(key: Key, run: Run) -> Arrays:
            return {name: run.unconstrained(name) for name in sites}

        position = draws.along_one_axis(draws.map(random.key(0), unconstrained))
        shapes = tuple((name, x.shape[1:]) for name, x in position.items())
        effects = np.concatenate([x.reshape(*x.shape[:2], -1) for x in position.values()], 2)
        dimension, proposal = plates.pop(), _fitted_normals(effects.astype(float))

        def with_owners(run_model: Partial) -> "Subjects":
            subjects = cls(shapes, dimension, proposal, run_model)
            return replace(subjects, owners=subjects._find_owners(draws))

        return draws.with_model(with_owners)

    @property
    def shapes(self) -> dict[str, Shape]:
        return dict(self.sites)

    def _run(self, values: Arrays, effects: Effects) -> Run:
        """Run the model with these effects, and with ``values`` at its other latent sites."""
        cuts = np.cumsum([np.prod(shape[1:], dtype=int) for shape in self.shapes.values()])[:-1]
        parts = zip(self.shapes.items(), jnp.split(effects, cuts, 1), strict=True)
        position = {name: x.reshape(shape) for (name, shape), x in parts}
        return self.run_model(values, position, draw=placeholder)

    def _densities(
        self, values: Arrays, trials: Annotated[Array, "trials subjects numbers"]
    ) -> Arrays:
        """Each row's log density under each of these effects."""

        def densities(effects: Effects) -> Arrays:
            run = self._run(values, effects)
            return {n: run.log_prob(n).ravel() for n in run.sites if n not in self.shapes}

        return lax.map(densities, trials)

    def _find_owners(self, draws: Draws) -> dict[str, np.ndarray]:
        """Find the :attr:`owners` by moving the effects.

        A row belongs to a subject if its density changes when that subject's effects do. Moving one
        subject at a time would take a run for each, so we find the subject's number in binary. For
        each digit, one run moves all the subjects whose number has a 1 there, and another moves all
        those with a 0. A row of one subject responds to just one of the two, which gives that
        digit. A row that reads several subjects responds to both, for some digit.
        """
        mean, tril = self.proposal
        numbers = np.arange(len(mean))
        place_values = 2 ** np.arange(max(len(numbers) - 1, 1).bit_length())
        has_one = (numbers & place_values[:, None]) > 0
        nobody = np.zeros((1, len(numbers)), bool)
        steps = np.linalg.norm(tril, axis=-1) * np.linspace(*_PROBE_STEPS, mean.shape[1])
        trials = mean + np.concatenate([nobody, has_one, ~has_one])[..., None] * steps
        values = {name: np.asarray(x)[0] for name, x in draws.values.items()}
        densities = jax.device_get(jit(Subjects._densities, level=0)(self, values, trials))

        owners = {}
        for name, by_trial in densities.items():
            unmoved, responds = by_trial[0], by_trial[1:] != by_trial[0]
            if not responds.any():
                continue
            to_ones, to_zeros = np.split(responds, 2)
            reads_several = (to_ones & to_zeros).any()
            reads_none = ~responds.any(0) & (unmoved != 0)  # masked rows score 0, and do no harm
            if name in draws.program.outline.latents or reads_several or reads_none.any():
                raise ValueError(
                    f"integrate_out: site {name!r} reads {list(self.shapes)}, so it must be "
                    "observed, with each of its rows reading the effects of exactly one subject. "
                    "If it is an effect too, name it as well."
                )
            owners[name] = place_values @ to_ones
        if not owners:
            raise ValueError(f"integrate_out: no observed site reads {list(self.shapes)}.")
        return owners

    def log_likelihood(self, key: Key, run: Run) -> Annotated[Array, "subjects"]:
        """The log of each subject's integral, given the other sites of this run."""
        from scipy.stats import qmc  # imported late: it is slow to load

        keys, (mean, tril) = Keys(key), self.proposal
        values = {name: x for name, x in run.latents.items() if name not in self.shapes}
        proposal = dist.MultivariateNormal(mean, scale_tril=tril, validate_args=False)
        # Evenly spread points, shifted at random for each subject so that each is uniform.
        grid = qmc.Halton(mean.shape[1], scramble=False).random(_POINTS * mean.shape[1])
        u = (grid[:, None] + open_uniform(keys(), mean.shape)) % 1
        fitted = mean + linalg.matvec(proposal.scale_tril, ndtri(jnp.clip(u, _EDGE, 1 - _EDGE)))

        def from_prior(key: Key) -> Effects:
            keys = Keys(key)

            def draw(site: Message) -> Array:
                return site["fn"].sample(keys())

            drawn = self.run_model(values, draw=draw)
            return _flat({name: drawn.unconstrained(name) for name in self.shapes})

        def log_weight(effects: Effects) -> Array:
            """The log of prior times likelihood, over the sum of the two proposals' densities."""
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

        points = jnp.concatenate([fitted, jax.vmap(from_prior)(split_key(keys(), len(grid)))])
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
