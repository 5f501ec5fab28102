"""Real-valued forms of the gamma, beta and Wishart laws, which the latent sites use.

Their densities are exact far into the tails, where the usual forms saturate in float32.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import digamma
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_bnp.core.ordered import OrderedFields
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.draws import log_gamma
from numpyro_bnp.ops.keys import sampler_key, split_key
from numpyro_bnp.ops.special import LOG_2PI, betaln, log_gamma_peak
from numpyro_bnp.types import Key, Shape

#: ``sample(suffix, distribution)`` makes the latent site ``<measure>_<suffix>``.
Sample = Callable[[str, Distribution], Array]


class _Coordinate(OrderedFields, Distribution):
    """A distribution that takes its parameters by position, in the order of ``arg_constraints``."""

    support = constraints.real

    def __init__(self, *parameters: ArrayLike) -> None:
        batch_shapes = []
        event_shape: Shape = ()
        for (name, constraint), value in zip(self.arg_constraints.items(), parameters, strict=True):
            setattr(self, name, value)
            batch_shapes.append(np.shape(value)[: np.ndim(value) - constraint.event_dim])
        if self.support.event_dim:  # a value is the lower triangle of the last parameter's shape
            dim = np.shape(parameters[-1])[-1]
            event_shape = (dim * (dim + 1) // 2,)
        super().__init__(np.broadcast_shapes(*batch_shapes), event_shape, validate_args=False)

    @classmethod
    def infer_shapes(cls, *parameters: Shape) -> tuple[Shape, Shape]:
        if cls.support.event_dim or len(parameters) != len(cls.arg_constraints):
            raise NotImplementedError
        return np.broadcast_shapes(*parameters), ()


class LogGamma(_Coordinate):
    r"""The distribution of the logarithm of a gamma variable.

    .. math:: e^X \sim \mathrm{Gamma}(a, \, a e^{-\mu})

    The gamma variable has the shape :math:`a` and the mean :math:`e^\mu`. The density is exact far
    into the tails, where that of the gamma variable saturates in float32.

    :param parameters: ``concentration``, which is :math:`a > 0`, and ``loc``, which is :math:`\mu`.
        Give them by position. They broadcast to the batch shape.
    """

    arg_constraints = {"concentration": constraints.positive, "loc": constraints.real}
    reparametrized_params = ["concentration", "loc"]

    @partial(jax.jit, static_argnames="sample_shape")
    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        a = jnp.broadcast_to(self.concentration, self.shape(sample_shape))
        return log_gamma(key, a) - jnp.log(a) + self.loc

    @jax.jit
    def log_prob(self, value: Array) -> Array:
        a, gap = self.concentration, value - self.loc
        return a * (gap - jnp.expm1(gap)) + log_gamma_peak(a)

    @property
    def mean(self) -> Array:
        return self.loc + digamma(self.concentration) - jnp.log(self.concentration)


class LogitBeta(_Coordinate):
    r"""The distribution of the logit of a beta variable, plus a shift.

    .. math:: X = \mathrm{logit}(V) + s, \quad V \sim \mathrm{Beta}(a, b)

    The density is exact far into the tails, where that of the beta variable saturates in float32.

    :param parameters: ``concentration1``, ``concentration0`` and ``shift``, which are
        :math:`a > 0`, :math:`b > 0` and :math:`s`. Give all three by position. They broadcast to
        the batch shape.
    """

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "shift": constraints.real,
    }
    reparametrized_params = list(arg_constraints)

    @partial(jax.jit, static_argnames="sample_shape")
    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        shape = self.shape(sample_shape)
        both = [jnp.broadcast_to(c, shape) for c in (self.concentration1, self.concentration0)]
        taken, left = log_gamma(key, jnp.stack(both))
        return taken - left + self.shift

    @jax.jit
    def log_prob(self, value: Array) -> Array:
        a, b, x = self.concentration1, self.concentration0, value - self.shift
        log_prob = a * jax.nn.log_sigmoid(x) + b * jax.nn.log_sigmoid(-x) - betaln(a, b)
        return jnp.where((a > 0) & (b > 0), log_prob, -jnp.inf)

    @property
    def mean(self) -> Array:
        return digamma(self.concentration1) - digamma(self.concentration0) + self.shift


class Bartlett(_Coordinate):
    """``Bartlett(df, factor)``: the triangle ``A @ factor``, with ``A.T @ A`` standard Wishart.

    A value is the log of the squared diagonal, followed by the entries below it, row by row.
    Draws use the Bartlett decomposition, as in Smith and Hocking (1972).
    """

    arg_constraints = {"df": constraints.positive, "factor": constraints.lower_cholesky}
    reparametrized_params = ["df", "factor"]
    support = constraints.real_vector

    @staticmethod
    def triangle(value: Array) -> Array:
        """The lower triangular matrix that a value stands for."""
        dim = int((2 * value.shape[-1]) ** 0.5)
        position = np.diag(np.arange(dim))
        position[np.tril_indices(dim, -1)] = np.arange(dim, value.shape[-1])
        entries = jnp.concatenate([jnp.exp(value[..., :dim] / 2), value[..., dim:]], -1)
        return jnp.tril(entries[..., position])

    def _log_squares(self) -> LogGamma:
        dim = self.factor.shape[-1]
        df = jnp.expand_dims(self.df, -1) - np.arange(dim)[::-1]
        return LogGamma(df / 2, jnp.log(df) + 2 * jnp.log(linalg.diagonal(self.factor)))

    @partial(jax.jit, static_argnames="sample_shape")
    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        dim = self.factor.shape[-1]
        diagonal_key, below_key = split_key(key)
        log_squares = self._log_squares().sample(diagonal_key, sample_shape)
        roots = jnp.exp(log_squares / 2) / linalg.diagonal(self.factor)
        below = jnp.tril(random.normal(sampler_key(below_key), (*roots.shape, dim)), -1)
        triangle = linalg.matmul(below + roots[..., None] * jnp.eye(dim), self.factor)
        return jnp.concatenate([log_squares, triangle[..., *np.tril_indices(dim, -1)]], -1)

    @jax.jit
    def log_prob(self, value: Array) -> Array:
        dim = self.factor.shape[-1]
        below = jnp.tril(linalg.matmul(self.triangle(value), linalg.inverse_tril(self.factor)), -1)
        jacobian = np.arange(dim)[::-1] * jnp.log(linalg.diagonal(self.factor))
        normal = -0.5 * (jnp.square(below).sum((-1, -2)) + dim * (dim - 1) / 2 * LOG_2PI)
        return normal + (self._log_squares().log_prob(value[..., :dim]) - jacobian).sum(-1)
