"""What the linear-Gaussian families have in common."""

from typing import Annotated, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_bnp.core.protocols.family import Family
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.data import checks, inputs
from numpyro_bnp.data.precision import COVARIATE_STEPS, require_spread
from numpyro_bnp.families import summaries
from numpyro_bnp.ops import linalg
from numpyro_bnp.ops.special import safe_sqrt
from numpyro_bnp.ops.squares import whitened_squares
from numpyro_bnp.types import AtomsByRows, Input, PerAtom

# These shape only the prior that ``from_data`` makes, so stored fits need them to stay.
# So many rounds come near enough to the fit of least absolute deviations for a prior's centre.
_REWEIGHTINGS = 12
# This share of each covariate's mean square is added to it, which admits collinear columns.
_RIDGE = 1e-10


def design(rows: Rows) -> Annotated[Array, "rows covariates"]:
    return jnp.asarray(rows.covariates, float).reshape(rows.size, -1)


def stack(upper: Array, other: Array) -> Array:
    """The triangular factor R in the QR decomposition of one matrix stacked on another."""
    return linalg.triangularize(jnp.concatenate([upper, other], -2).mT)


class Line(NamedTuple):
    """One regression for all the rows that have no gaps."""

    y: np.ndarray
    coefficients: np.ndarray
    gram: np.ndarray  #: the mean of ``outer(x, x)``, of which a g-prior's precision is a multiple
    residuals: np.ndarray
    spread: np.ndarray  #: of the residuals


def fit_line(family: type, y: np.ndarray, covariates: Input, robust: bool) -> Line:
    """Fit by least squares, or if ``robust`` by least absolute deviations."""
    x = summaries.read(family, covariates, (1, 2), "covariates")
    if len(x) != len(y):
        raise ValueError(f"from_data: y has {len(y)} rows, but covariates has {len(x)}.")
    x = x.reshape(len(x), -1)
    keep = ~np.isnan(np.c_[x, y]).any(1)
    x, y = x[keep], y[keep]
    name = f"{family.__name__}.from_data: covariates"
    require_spread(name, x, steps=COVARIATE_STEPS)
    norms = np.sqrt(np.mean(x * x, 0))
    norms[norms == 0] = 1.0
    loc = np.linalg.lstsq(x / norms, y)[0].T / norms
    spread = summaries.centre_and_spread(family, y)[1]
    if robust:
        least = summaries.LEAST_RESIDUAL * summaries.central_spread(y, spread).ravel()
        columns = zip(y.reshape(len(y), -1).T, least, strict=True)
        loc = np.reshape([_least_absolute(x / norms, *pair) for pair in columns], loc.shape) / norms
    residuals = y - x @ loc.T
    spread = np.maximum(np.sqrt(np.mean(residuals**2, 0)), summaries.LEAST_RESIDUAL * spread)
    gram = x.T @ x / len(x) + _RIDGE * np.diag(norms**2)
    return Line(y, loc, gram, residuals, spread)


def _least_absolute(x: np.ndarray, y: np.ndarray, least: float) -> np.ndarray:
    """Iteratively reweighted least squares, with no residual taken as less than ``least``."""
    roots = np.ones(len(y))
    for _ in range(_REWEIGHTINGS):
        coefficients = np.linalg.lstsq(x * roots[:, None], y * roots)[0]
        roots = np.maximum(np.abs(y - x @ coefficients), least) ** -0.5
    return coefficients


class RegressionFamily(Family):
    """A family with normal coefficients.

    Their precision is ``precision_tril @ precision_tril.T`` times that of the noise.
    """

    takes_covariates = True
    signed_statistics = ("factor",)

    def _set_coefficients(self, loc: Input, mean_precision: Input) -> None:
        owner = type(self).__name__
        loc = inputs.finite(f"{owner}: loc", loc)
        name = f"{owner}: mean_precision"
        precision = inputs.as_float(name, mean_precision)
        shapes = {"loc": loc.shape[-1:], "mean_precision": precision.shape[-1:]}
        (dim,) = checks.broadcast(f"{owner}: parameters", **shapes) or (1,)
        if precision.ndim < 2:
            precision = inputs.positive(name, precision) * np.eye(dim)
        self.loc, self.precision_tril = loc + np.zeros(dim), inputs.cholesky(name, precision)

    def _mean(self, coefficients: Array, row: ArrayLike) -> Array:
        x = jnp.atleast_1d(row)
        if x.shape != coefficients.shape[-1:]:
            raise ValueError(
                f"covariates must have {coefficients.shape[-1]} columns, one for each coefficient "
                f"of the {type(self).__name__} family, but a row has shape {x.shape}."
            )
        return (coefficients * x).sum(-1)

    def _reversed_spread(self, law: Self) -> Array:
        """A factor of the covariance under ``law`` of the coefficients, standardised by the prior.

        That factor is upper triangular, but NumPyro needs a lower one. Listing the coefficients in
        reverse order makes it so.
        """
        relative = linalg.matmul(linalg.inverse_tril(law.precision_tril), self.precision_tril)
        return jnp.flip(relative.mT, (-1, -2))

    def _leverage(self, x: Annotated[Array, "rows covariates"]) -> AtomsByRows:
        """The variance of ``x @ coefficients``, as a multiple of the noise's variance."""
        whiten = linalg.inverse_tril(self.precision_tril)
        return whitened_squares(whiten, jnp.zeros(whiten.shape[:-1]), x)

    def _shrinkage(self, after: Self) -> PerAtom:
        """The coefficients' part of the log marginal for one response, given the posterior."""
        return linalg.log_det(self.precision_tril) - linalg.log_det(after.precision_tril)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        """The QR factor of ``[x, y]``: Gram matrices would lose small residuals in float32."""
        columns = jnp.concatenate([design(rows), rows.features], 1).T
        factor = linalg.triangularize(safe_sqrt(weights)[:, None] * columns)
        return {"size": weights.sum(1), "factor": factor}

    def merge(self, a: dict[str, Array], b: dict[str, Array]) -> dict[str, Array]:
        return {"size": a["size"] + b["size"], "factor": stack(a["factor"], b["factor"])}

    def rescale(self, statistics: dict[str, Array], factor: ArrayLike) -> dict[str, Array]:
        root = jnp.sqrt(factor)
        return {"size": statistics["size"] * factor, "factor": statistics["factor"] * root}
