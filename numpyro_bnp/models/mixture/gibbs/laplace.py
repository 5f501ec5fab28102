"""Normal approximations to the posteriors of a few atoms, by damped Newton steps."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_bnp.ops.indexing import select, take_rows
from numpyro_bnp.ops.linalg import matvec
from numpyro_bnp.types import PyTree

# The fits only make proposals, so none of these bears on exactness.
# In units of the prior's spread: the least curvature that is trusted, and the longest step. They
# keep a fit from being much wider than the prior, and from leaving it in one step.
_LEAST_CURVATURE, _LONGEST_STEP = 0.25, 1.5
# The step of a finite difference, in conditional standard deviations. A much smaller one would lose
# the difference to rounding in float32.
_NUDGE = 0.02


class Expansion(NamedTuple):
    """A log density at a point, with its first two derivatives."""

    value: Array
    slope: Annotated[Array, "coordinates"]
    hessian: Annotated[Array, "coordinates coordinates"]


def expand(
    fn: Callable[[Array], tuple[Array, PyTree]], x: Array, nudges: Array
) -> tuple[Expansion, PyTree]:
    """The expansion of the first result of ``fn`` about ``x``, and its second result.

    The Hessian is a difference of gradients, since a kernel need not have second derivatives.
    """
    points = x + jnp.eye(len(x) + 1, len(x), -1) * nudges
    (values, others), slopes = jax.vmap(jax.value_and_grad(fn, has_aux=True))(points)
    expansion = Expansion(values[0], slopes[0], (slopes[1:] - slopes[0]) / nudges[:, None])
    return expansion, take_rows(others, 0)


class Laplace(NamedTuple):
    """The search for one atom's mode, and the normal law that it has found so far."""

    best: Array  #: the highest point so far
    height: Array
    step: Array  #: Newton's, from that point
    axes: Array  #: the eigenvectors of the precision, in columns
    curvatures: Array
    #: The share of the step to take. It doubles after a gain, up to 1, and is quartered otherwise.
    damping: Array

    @classmethod
    def start(cls, dim: int) -> "Laplace":
        zero, one = jnp.zeros(dim), jnp.ones(())
        return cls(zero, -jnp.inf * one, zero, jnp.eye(dim), jnp.ones(dim), one)

    @property
    def mean(self) -> Array:
        """The next point to try."""
        return self.best + self.damping * self.step

    @property
    def nudges(self) -> Array:
        """For each coordinate, a step that is small beside its conditional spread."""
        return _NUDGE / jnp.sqrt(matvec(jnp.square(self.axes), self.curvatures))

    def advance(self, found: Expansion, afresh: Array) -> "Laplace":
        """Take in the expansion about :attr:`mean`. If the point is no higher, step less far.

        :param afresh: whether the log density has changed, so that the old height means nothing.
        """
        finite = jnp.isfinite(found.value + found.slope.sum() + found.hessian.sum())
        curvatures, axes = jnp.linalg.eigh(jnp.where(finite, -found.hessian, 0.0))
        curvatures = jnp.maximum(jnp.abs(curvatures), _LEAST_CURVATURE)
        step = matvec(axes, matvec(axes.T, found.slope) / curvatures)
        step /= jnp.maximum(jnp.abs(step).max() / _LONGEST_STEP, 1.0)
        moved = Laplace(
            self.mean, found.value, step, axes, curvatures, jnp.minimum(2 * self.damping, 1.0)
        )
        higher = finite & (afresh | (found.value >= self.height))
        return select(higher, moved, self._replace(damping=self.damping / 4))

    def draw(self, noise: Array) -> Array:
        return self.mean + matvec(self.axes, noise / jnp.sqrt(self.curvatures))

    def log_prob(self, x: Array) -> Array:
        squares = self.curvatures * jnp.square(matvec(self.axes.T, x - self.mean))
        return (jnp.log(self.curvatures / (2 * jnp.pi)) - squares).sum() / 2
