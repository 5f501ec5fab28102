"""Stick-breaking distributions on the simplex."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Beta, Distribution, biject_to, constraints
from numpyro.distributions.transforms import ParameterFreeTransform
from numpyro.distributions.util import promote_shapes, validate_sample
from numpyro.infer.reparam import Reparam
from scipy.special import digamma, polygamma

from numpyro_bnp.core.coordinates import LogitBeta
from numpyro_bnp.core.shapes import UnknownShapes
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.ops import sticks
from numpyro_bnp.ops.special import betaln, floored
from numpyro_bnp.runtime import compat, notices
from numpyro_bnp.types import Input, Key, Shape

# A prior is warned of if its last log weight underflows this many standard deviations below its
# mean, which a chain of some ten thousand draws can reach. It decides only the warning.
_DEVIATIONS = 4


def _weights(logits: Annotated[Array, "*batch sticks"]) -> Annotated[Array, "*batch atoms"]:
    weights = jnp.exp(sticks.log_weights(logits))
    return floored(weights / weights.sum(-1, keepdims=True))


class StickSimplex(type(constraints.simplex)):  # type: ignore[misc]
    """The simplex, with a bijection that keeps small weights to full relative precision."""


class _UnderflowingSimplex(StickSimplex):
    """The support of a prior whose weights can underflow. Asking for its bijection warns."""


class _SticksTransform(ParameterFreeTransform):
    domain = constraints.real_vector
    codomain = constraints.simplex

    def __call__(self, x: Array) -> Array:
        return _weights(jnp.asarray(x))

    def _inverse(self, y: Array) -> Array:
        return sticks.logits(jnp.asarray(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return sticks.log_weights(jnp.asarray(x)).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


@biject_to.register(StickSimplex)
@biject_to.register(_UnderflowingSimplex)
def _to_simplex(constraint: StickSimplex) -> _SticksTransform:
    if isinstance(constraint, _UnderflowingSimplex):
        notices.warn(
            "These stick-breaking weights can underflow, which biases gradient-based inference. "
            "Wrap the model in numpyro.handlers.reparam(config={site: StickBreakingReparam()})."
        )
    return _SticksTransform()


class _StickWeights(UnknownShapes, Distribution):
    """Weights that break a stick at independent beta fractions."""

    def _concentrations(self) -> tuple[Any, Any]:
        """The beta parameters, as NumPy or JAX arrays with the sticks along the last axis."""
        raise NotImplementedError

    @property
    def support(self) -> constraints.Constraint:
        a, b = self._concentrations()
        if not checks.is_traced((a, b)):
            a, b = np.asarray(a, float), np.asarray(b, float)
            mean, variance = digamma(b) - digamma(a + b), polygamma(1, b) - polygamma(1, a + b)
            lowest = mean.sum(-1) - _DEVIATIONS * np.sqrt(variance.sum(-1))
            if np.any(lowest < np.log(np.finfo(jnp.result_type(float)).tiny)):
                return _UnderflowingSimplex()
        return StickSimplex()

    def _logits(self) -> Distribution:
        return LogitBeta(*self._concentrations(), 0.0).to_event(1).expand(self.batch_shape)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        return _weights(self._logits().sample(key, sample_shape))

    def log_prob(self, value: Input) -> Array:
        return self._log_prob(jnp.asarray(inputs.as_array("The weights", value), float))

    @validate_sample
    def _log_prob(self, value: Annotated[Array, "*batch atoms"]) -> Annotated[Array, "*batch"]:
        a, b = self._concentrations()
        log_taken = jnp.log(floored(value[..., :-1]))
        log_tails = jnp.log(floored(sticks.tail_sums(value)[..., 1:]))
        # Each tail sum enters the densities of two neighbouring sticks. Its two exponents are added
        # before its logarithm multiplies them, as in a Dirichlet process they cancel exactly.
        following = jnp.concatenate([(a + b - 1)[..., 1:], jnp.zeros_like(a[..., :1])], -1)
        return ((a - 1) * log_taken + (b - 1 - following) * log_tails - betaln(a, b)).sum(-1)

    def _log_moment(self, order: int) -> Array:
        a, b = self._concentrations()
        taken, left = (sum(jnp.log((c + i) / (a + b + i)) for i in range(order)) for c in (a, b))
        return jnp.broadcast_to(sticks.assemble(taken, left), self.shape())  # type: ignore[arg-type]

    @property
    def mean(self) -> Array:
        return jnp.exp(self._log_moment(1))

    @property
    def variance(self) -> Array:
        return jnp.exp(self._log_moment(2)) - self.mean**2

    def entropy(self) -> Array:
        a, b = self._concentrations()
        log_left = jax.scipy.special.digamma(b) - jax.scipy.special.digamma(a + b)
        parts = Beta(a, b).entropy() + log_left * np.arange(a.shape[-1])[::-1]
        return jnp.broadcast_to(parts.sum(-1), self.batch_shape)


class StickBreaking(_StickWeights):
    r"""The distribution of weights that break a stick at independent beta fractions.

    .. math:: v_k \sim \mathrm{Beta}(a_k, b_k), \quad w_k = v_k \prod_{j<k} (1 - v_j)

    One more weight takes what is left, so a value is shaped ``(sticks + 1,)`` and sums to 1. These
    are the truncated weights of :cite:t:`ishwaran2001`. The two parameters broadcast together, and
    at least one must have an axis of sticks.

    :param concentration1: :math:`a_k > 0`, shaped ``(..., sticks)``.
    :param concentration0: :math:`b_k > 0`, shaped ``(..., sticks)``.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.
    """

    arg_constraints = {
        "concentration1": constraints.independent(constraints.positive, 1),
        "concentration0": constraints.independent(constraints.positive, 1),
    }
    reparametrized_params = ["concentration1", "concentration0"]

    def __init__(
        self, concentration1: Input, concentration0: Input, *, validate_args: bool | None = None
    ) -> None:
        a = inputs.as_float("StickBreaking: concentration1", concentration1)
        b = inputs.as_float("StickBreaking: concentration0", concentration0)
        what = "StickBreaking: parameters"
        shape = checks.broadcast(what, concentration1=a.shape, concentration0=b.shape)
        if not shape:
            raise ValueError(f"{what} need an axis of sticks, but both are scalars. See also GEM.")
        if validate_args is not False:
            inputs.positive("StickBreaking: concentration1", a)
            inputs.positive("StickBreaking: concentration0", b)
        zeros = np.zeros(shape[-1])
        self.concentration1, self.concentration0 = promote_shapes(a + zeros, b + zeros)
        super().__init__(shape[:-1], (shape[-1] + 1,), validate_args=validate_args)

    @classmethod
    def infer_shapes(cls, concentration1: Shape, concentration0: Shape) -> tuple[Shape, Shape]:  # type: ignore[override]
        shape = np.broadcast_shapes(concentration1, concentration0)
        return shape[:-1], (shape[-1] + 1,)

    def _concentrations(self) -> tuple[Array, Array]:
        a, b = self.concentration1, self.concentration0
        zeros = np.zeros(np.broadcast_shapes(a.shape, b.shape))
        return a + zeros, b + zeros


class GEM(_StickWeights):
    r"""The distribution of the first weights of a Dirichlet or Pitman-Yor process.

    .. math::

        v_k \sim \mathrm{Beta}(1 - d, \alpha + k d), \quad
        w_k = v_k \prod_{j<k} (1 - v_j), \quad k = 1, \dots, K - 1

    The last weight takes what is left, so a value is shaped ``(truncation,)`` and sums to 1. The
    name stands for Griffiths, Engen and McCloskey; see :cite:t:`sethuraman1994` and
    :cite:t:`pitman1997`. If the weights can underflow, use :class:`StickBreakingReparam` with NUTS
    or SVI.

    :param concentration: :math:`\alpha > -d`. An array gives a batch.
    :param truncation: the number of weights :math:`K`.
    :param discount: :math:`0 \le d < 1`. The default gives the Dirichlet process.
    :param validate_args: whether NumPyro checks arguments and values. The default follows NumPyro's
        global setting.

    **Example**

    >>> import numpyro_bnp as bnp
    >>> weights = bnp.GEM(1.0, truncation=4)
    >>> [round(float(w), 3) for w in weights.mean]
    [0.5, 0.25, 0.125, 0.125]
    """

    arg_constraints = {"concentration": constraints.real, "discount": constraints.unit_interval}
    reparametrized_params = ["concentration", "discount"]
    pytree_aux_fields = ("truncation",)

    def __init__(
        self,
        concentration: Input,
        truncation: int,
        discount: Input = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if validate_args is not False:
            inputs.pitman_yor("GEM", concentration, discount)
        a = inputs.as_float("GEM: concentration", concentration)
        d = inputs.as_float("GEM: discount", discount)
        self.concentration, self.discount = promote_shapes(a, d)
        self.truncation = checks.size("GEM: truncation", truncation)
        batch_shape = np.broadcast_shapes(a.shape, d.shape)
        super().__init__(batch_shape, (self.truncation,), validate_args=validate_args)

    def _concentrations(self) -> tuple[Array, Array]:
        return sticks.pitman_yor(self.concentration, self.discount, self.truncation)


class StickBreakingReparam(Reparam):
    """Sample a ``GEM`` or ``StickBreaking`` site through the logits of its sticks.

    The logits become the latent site ``<site>_sticks``. Their density is exact however small the
    weights are, so NUTS and SVI are right in float32. An observed site is left as it is. Use it as
    ``numpyro.handlers.reparam(model, config={site: StickBreakingReparam()})``.
    """

    def __call__(
        self, name: str, fn: Distribution, obs: ArrayLike | None
    ) -> tuple[Distribution | None, ArrayLike]:
        base, wrap = compat.unwrap_for(self, fn)
        if not isinstance(base, _StickWeights):
            raise ValueError(f"StickBreakingReparam needs GEM or StickBreaking at site {name!r}.")
        if obs is not None:
            return fn, obs
        logits = wrap(base._logits())
        return None, _weights(numpyro.sample(f"{name}_sticks", logits))
