"""A Gaussian process as a base: atoms that are functions of time or place."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.typing import ArrayLike
from numpyro.contrib.hsgp import laplacian, spectral_densities
from numpyro.distributions import Distribution, Normal, constraints

from numpyro_bnp.data import checks
from numpyro_bnp.data.inputs import finite, positive
from numpyro_bnp.ops import lapack
from numpyro_bnp.ops.keys import sampler_key
from numpyro_bnp.ops.linalg import matmul
from numpyro_bnp.types import Input, Key, Shape

# A Matern correlation is exp(-r) times this polynomial in r = sqrt(2 nu) * distance.
_MATERN = {0.5: [1.0], 1.5: [1.0, 1.0], 2.5: [1 / 3, 1.0, 1.0]}
# A square root has an infinite slope at zero, so squared distances and spectral densities are kept
# above these. They are far too small to change a value.
_LEAST_SQUARE, _LEAST_DENSITY = 1e-30, 1e-20
# Rounding can make a correlation matrix indefinite by about one rounding error for each point. So
# this many are added to its diagonal, for at least this many points.
_ERRORS_FOR_A_POINT, _FEWEST_POINTS = 4, 16


class GaussianProcess(Distribution):
    r"""A Gaussian process with mean zero, as a base whose atoms are functions of time or place.

    An atom is a vector :math:`z` of standard normal coefficients, which stands for the function

    .. math::

        f(x) = \phi(x)^\top z, \quad
        \mathrm{Cov}\big(f(x), f(x')\big) = \sigma^2 \rho_\nu(\lVert (x - x') / \ell \rVert),

    where :meth:`features` gives :math:`\phi`, and :math:`\rho_\nu` is the Matern correlation. As
    the base of a Dirichlet process, it gives the dependent Dirichlet process of
    :cite:t:`maceachern1999` and :cite:t:`gelfand2005`.

    :param inputs: known points, shaped ``(points,)`` or ``(points, coordinates)``, which must not
        be traced. Without ``num_basis`` the process is exact at these, and has a coefficient for
        each distinct one.
    :param length: the length scale :math:`\ell`, a scalar or shaped ``(coordinates,)``. It may be a
        latent site.
    :param scale: the scalar :math:`\sigma`, the standard deviation of :math:`f(x)`. It may be a
        latent site.
    :param nu: the smoothness :math:`\nu`: 0.5, 1.5, 2.5 or ``inf``. The default, ``inf``, gives the
        squared exponential covariance.
    :param num_basis: if given, use NumPyro's Hilbert-space approximation
        :cite:p:`riutortmayol2023`, with this many basis functions along each coordinate. By default
        the process is exact.
    :param margin: the approximation holds in a box this many times as wide as the inputs. It must
        be above 1.

    **Example**

    >>> import jax
    >>> import numpyro_bnp as bnp
    >>> gp = bnp.GaussianProcess([0.0, 1.0, 2.0], length=1.5)
    >>> atom = gp.sample(jax.random.key(0))
    >>> curve = jax.jit(gp.features)(jax.numpy.array([0.5, 1.5])) @ atom
    >>> atom.shape, curve.shape
    ((3,), (2,))
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    pytree_data_fields = ("inputs", "length", "scale")
    pytree_aux_fields = ("nu", "num_basis", "box")

    def __init__(
        self,
        inputs: Input,
        length: Input = 1.0,
        scale: Input = 1.0,
        *,
        nu: float = np.inf,
        num_basis: int | None = None,
        margin: float = 1.5,
    ) -> None:
        inputs = finite("GaussianProcess: inputs", inputs)
        if checks.is_traced(inputs) or inputs.ndim not in (1, 2) or not inputs.size:
            raise ValueError(
                "GaussianProcess: inputs must be a vector or a matrix that is not traced. Let the "
                "model close over them, and pass the traced rows to features."
            )
        self.inputs = np.unique(np.asarray(inputs).reshape(len(inputs), -1), axis=0)
        self.length = positive("GaussianProcess: length", length)
        self.scale = positive("GaussianProcess: scale", scale)
        size, dim = self.inputs.shape
        if self.scale.shape or self.length.shape not in ((), (dim,)):
            raise ValueError(
                f"GaussianProcess needs a scalar scale, and one length or {dim} of them."
            )
        if nu not in (*_MATERN, np.inf):
            raise ValueError(f"GaussianProcess: nu must be 0.5, 1.5, 2.5 or inf, but is {nu!r}.")
        checks.require("GaussianProcess: margin", margin, lambda m: m > 1, "greater than 1")
        low, high = self.inputs.min(0), self.inputs.max(0)
        self.box = tuple(((low + high) / 2).tolist()), tuple((margin * (high - low) / 2).tolist())
        self.nu, self.num_basis = nu, num_basis
        if num_basis is not None:
            size = checks.size("GaussianProcess: num_basis", num_basis) ** dim
            positive("GaussianProcess: the range of the inputs", high - low)
        super().__init__((), (size,), validate_args=False)

    def sample(self, key: Key, sample_shape: Shape = ()) -> Array:
        """Draw the standard normal coefficients of functions.

        :param key: a JAX random key.
        :param sample_shape: the shape of the independent draws. The default is a single draw.
        :return: the atoms, shaped ``(*sample_shape, coefficients)``.
        """
        return random.normal(sampler_key(key), self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        """Compute the log density of atoms, whose coefficients are standard normal.

        :param value: the atoms, shaped ``(..., coefficients)``.
        :return: the log densities, with the leading axes of ``value``.
        """
        return Normal().log_prob(value).sum(-1)

    def _centred(self, x: Input) -> Annotated[Array, "points coordinates"]:
        """Check the points, and measure them from the centre of the inputs' bounding box."""
        x, dim = finite("GaussianProcess: x", x), self.inputs.shape[1]
        if not x.ndim or (x.shape[1:] or (1,)) != (dim,):
            raise ValueError(
                f"GaussianProcess: x has shape {x.shape}, but needs a row of {dim} for each point."
            )
        return x.reshape(-1, dim) - np.array(self.box[0])

    def _correlation(
        self, a: Annotated[Array, "a coordinates"], b: Annotated[Array, "b coordinates"]
    ) -> Annotated[Array, "a b"]:
        squares = jnp.square((a[:, None] - b) / self.length).sum(-1)
        if self.nu == np.inf:
            smooth = jnp.exp(-squares / 2)
        else:
            r = jnp.sqrt(2 * self.nu * jnp.maximum(squares, _LEAST_SQUARE))
            smooth = jnp.polyval(jnp.array(_MATERN[self.nu]), r) * jnp.exp(-r)
        return smooth + self._nugget * (squares == 0)

    @property
    def _nugget(self) -> float:
        """White noise, as a share of the variance, that keeps a Cholesky factor from failing."""
        rounding = float(jnp.finfo(jnp.result_type(float)).eps)
        return _ERRORS_FOR_A_POINT * max(len(self.inputs), _FEWEST_POINTS) * rounding

    def _hilbert_features(
        self, x: Annotated[Array, "points coordinates"]
    ) -> Annotated[Array, "points coefficients"]:
        radii, dim = list(self.box[1]), x.shape[1]
        rule, cure = "within the basis functions' box", "Raise margin=, and fit again."
        checks.require("GaussianProcess: x, centred,", x, lambda x: abs(x) < radii, rule, cure)
        shape = {"ell": radii, "m": self.num_basis, "dim": dim}
        spectrum = {"alpha": 1.0, "length": self.length * jnp.ones(dim), **shape}
        if self.nu == np.inf:
            density = spectral_densities.diag_spectral_density_squared_exponential(**spectrum)
        else:
            density = spectral_densities.diag_spectral_density_matern(self.nu, **spectrum)
        waves = laplacian.eigenfunctions(jnp.asarray(x), radii, self.num_basis)
        return waves * jnp.sqrt(jnp.maximum(density, _LEAST_DENSITY))

    def features(self, x: Input) -> Array:
        """Compute the matrix that turns an atom into its function's values at ``x``.

        Without ``num_basis``, the value at a point that is not among ``inputs`` is the conditional
        mean given those that are.

        :param x: the points, shaped ``(points,)`` or ``(points, coordinates)``.
        :return: a matrix shaped ``(points, coefficients)``. The values are ``features @ atom``.
        """
        x = self._centred(x)
        if self.num_basis is not None:
            return self.scale * self._hilbert_features(x)
        knots = self._centred(self.inputs)
        factor = lapack.cholesky(self._correlation(knots, knots))
        return self.scale * lapack.solve_tril(factor, self._correlation(knots, x)).T

    def residual_variance(self, x: Input) -> Annotated[Array, "points"]:
        """Compute the variance of the function at ``x``, given its coefficients.

        It is zero at ``inputs``, and zero everywhere with ``num_basis``.

        :param x: the points, shaped ``(points,)`` or ``(points, coordinates)``.
        :return: the variances, shaped ``(points,)``.
        """
        if self.num_basis is not None:
            return jnp.zeros(len(self._centred(x)))
        explained = jnp.square(self.features(x)).sum(1)
        return jnp.maximum(self.scale**2 * (1 + self._nugget) - explained, 0.0)

    def sample_at(self, key: Key, atoms: ArrayLike, x: Input) -> Array:
        """Draw each atom's function jointly at the points ``x``, given its coefficients.

        :param key: a JAX random key.
        :param atoms: the coefficients, shaped ``(..., coefficients)``.
        :param x: the points, shaped ``(points,)`` or ``(points, coordinates)``.
        :return: the values of the functions, shaped ``(..., points)``.
        """
        features = self.features(x)
        mean = matmul(jnp.asarray(atoms), features.T)
        if self.num_basis is not None:
            return mean
        x = self._centred(x)
        left = self.scale**2 * self._correlation(x, x) - matmul(features, features.T)
        variances, axes = jnp.linalg.eigh(left)
        noise = random.normal(sampler_key(key), mean.shape) * jnp.sqrt(jax.nn.relu(variances))
        return mean + matmul(noise, axes.T)
