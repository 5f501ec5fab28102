"""Point estimates of the parameters of a base that learns them.

Given the statistics, the atoms integrate out, so these sites can be fitted with no pass over the
rows and no noise. That is the M step of variational EM (Beal 2003).
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, biject_to

from numpyro_bnp.core.protocols.hyperprior import Hyperprior
from numpyro_bnp.engines.run import Run
from numpyro_bnp.ops import rprop
from numpyro_bnp.ops.indexing import select
from numpyro_bnp.runtime import policy
from numpyro_bnp.types import Arrays, PyTree, Scalar

# Each step of the fit takes this many of Rprop's, with these first and largest sizes. The sites are
# mostly logarithms, so a step of the fit can halve or double a width. They bear on speed, as the
# next step goes on from where this one ends.
_STEPS, _FIRST_STEP, _LARGEST_STEP = 10, 0.03, 0.5


def first_estimates(run: Run, sites: Iterable[str]) -> Arrays:
    """The medians of the priors, unconstrained."""
    return {name: biject_to(run.fn(name).support).inv(run.fn(name).icdf(0.5)) for name in sites}


def log_volume(run: Run, name: str, sites: Iterable[str], statistics: PyTree) -> Scalar:
    """What stands in the ELBO for the entropy of these sites of the base of measure ``name``."""
    values = {site.removeprefix(f"{name}_"): run.latents[site] for site in sites}
    return run.base(name).log_volume(values, statistics)


def _ascend(name: str, base: Hyperprior, position: Arrays, statistics: PyTree) -> Arrays | None:
    """The base's own step from the unconstrained ``position``, if it has one for every site."""
    transforms, values = {}, {}

    def sample(suffix: str, law: Distribution) -> Array:
        transforms[suffix] = biject_to(law.support)
        values[suffix] = transforms[suffix](position[f"{name}_{suffix}"])
        return values[suffix]

    base.family(sample)
    new = base.ascend(values, statistics)
    if new.keys() != values.keys():
        return None
    return {f"{name}_{suffix}": x.inv(new[suffix]) for suffix, x in transforms.items()}


def improve(name: str, base: Hyperprior, position: Arrays, statistics: PyTree) -> Arrays:
    """Raise the posterior density of the unconstrained sites of the base of measure ``name``."""
    if policy.current().speculates and (new := _ascend(name, base, position, statistics)):
        return new
    size = len(jax.tree.leaves(statistics)[0])

    def loss(position: Arrays) -> Scalar:
        parts, values = [], {}

        def sample(suffix: str, law: Distribution) -> Array:
            x, transform = position[f"{name}_{suffix}"], biject_to(law.support)
            value = values[suffix] = transform(x)
            parts.append(law.log_prob(value) + transform.log_abs_det_jacobian(x, value))
            return value

        family = base.family(sample).expand((), (size,))
        return -sum(
            parts, family.log_marginal(statistics).sum() + base.log_volume(values, statistics)
        )

    def keep_best(position: Arrays, best: tuple, _: Scalar) -> tuple[Scalar, tuple]:
        """Rprop overshoots, so its last position need not be its best."""
        value = loss(position)
        return value, select(value < best[0], (value, position), best)

    best = jnp.full((), jnp.inf, float), position
    _, best = rprop.descend(keep_best, position, best, _STEPS, _FIRST_STEP, _LARGEST_STEP)
    return best[1]
