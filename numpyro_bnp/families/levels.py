"""Several categorical columns as one family, so that their number does not add to the compiling."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma

from numpyro_bnp.core.coordinates import LogitBeta, Sample
from numpyro_bnp.core.protocols.family import Atoms, Family
from numpyro_bnp.core.protocols.predictor import MOST_STRETCH, Predictor
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.ops.linalg import loop_matmul, matmul
from numpyro_bnp.ops.special import floored, log_rising
from numpyro_bnp.types import AtomsByRows, PerAtom, Scalar


def _membership(sizes: tuple[int, ...]) -> Annotated[Array, "columns levels"]:
    return jnp.asarray(np.repeat(np.eye(len(sizes)), sizes, 1))


def _indicators(sizes: tuple[int, ...], rows: Rows) -> Annotated[Array, "*rows levels"]:
    """A 1 at the level of each cell that is present."""
    codes = rows.value if rows.missing is None else jnp.where(rows.missing, -1, rows.value)
    numbers = np.concatenate([np.arange(size) for size in sizes])
    return (loop_matmul(codes.astype(float), _membership(sizes)) == numbers).astype(float)


class IndependentCategoricals(Family):
    """Each column's probabilities are Dirichlet. An atom is ``probs``.

    :param concentration: an entry for each level of the first column, then of the second, and so
        on. The atoms are laid out likewise.
    :param sizes: the number of levels of each column.
    """

    event_dims = {"concentration": 1}
    signed_statistics = ()

    def __init__(self, concentration: Array | np.ndarray, sizes: tuple[int, ...]) -> None:
        self.concentration, self.sizes = concentration, sizes

    @property
    def column_of_level(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def _by_column(self, x: Array | np.ndarray) -> Array:
        return matmul(x, _membership(self.sizes).T)

    def atoms(self, sample: Sample, law: Self) -> Atoms:
        """The latent site holds the logits of each column's stick-breaking fractions."""
        column, level = self.column_of_level, np.arange(sum(self.sizes))
        broken = np.flatnonzero(column[:-1] == column[1:])[:, None]  # all but each column's last
        # For each stick, indicators of its own level, and of the later levels of its column.
        own = (level == broken).astype(float)
        later = ((level > broken) & (column == column[broken])).astype(float)
        fractions = LogitBeta(*(matmul(law.concentration, x.T) for x in (own, later)), 0.0)
        logits = sample("raw_probs", fractions.to_event(1))
        taken, left = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
        return {"probs": floored(jnp.exp(matmul(taken, own) + matmul(left, later)))}

    def kernel(self, atom: Atoms, *covariates: object) -> dist.Distribution:
        real = np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        padded = atom["probs"][..., real.cumsum().reshape(real.shape) - 1] * real
        return dist.Categorical(padded, validate_args=False).to_event(1)

    def log_likelihood(self, atoms: Atoms, rows: Rows) -> AtomsByRows:
        return matmul(jnp.log(floored(atoms["probs"])), _indicators(self.sizes, rows).T)

    def expected_log_likelihood(self, rows: Rows) -> AtomsByRows:
        totals = digamma(self._by_column(self.concentration))[:, self.column_of_level]
        return matmul(digamma(self.concentration) - totals, _indicators(self.sizes, rows).T)

    def statistics(self, rows: Rows, weights: AtomsByRows) -> dict[str, Array]:
        return {"counts": matmul(weights, _indicators(self.sizes, rows))}

    def scratch(self, size: int, rows: Rows, expecting: bool) -> int:
        return 2 * (size + sum(self.sizes))

    def posterior(self, statistics: dict[str, Array]) -> Self:
        return self.replace(concentration=self.concentration + statistics["counts"])

    def predictor(self) -> "_Levels":
        return _Levels(self.sizes, jnp.asarray(self.concentration))

    def log_marginal_by_feature(self, statistics: dict[str, Array]) -> Array:
        c, counts = self.concentration, statistics["counts"]
        totals = log_rising(self._by_column(c), self._by_column(counts))
        return self._by_column(log_rising(c, counts)) - totals

    def log_marginal(self, statistics: dict[str, Array]) -> PerAtom:
        return self.log_marginal_by_feature(statistics).sum(-1)


class _Levels(Predictor):
    """A level of each column, in proportion to ``counts``, which include the prior."""

    event_dims = {"counts": 1, "log_probs": 1, "own_log_probs": 1}

    def __init__(self, sizes: tuple[int, ...], counts: Array) -> None:
        totals = loop_matmul(loop_matmul(counts, _membership(sizes).T), _membership(sizes))
        self.sizes, self.counts, self.log_probs = sizes, counts, jnp.log(floored(counts / totals))
        self.own_log_probs = jnp.log(floored(counts - 1)) - jnp.log(floored(totals - 1))

    def score(self, row: Rows, own: Scalar) -> tuple[Scalar, Scalar]:
        levels = _indicators(self.sizes, row)
        log_prob = loop_matmul(levels, jnp.where(own > 0, self.own_log_probs, self.log_probs))
        rare = ((self.counts - own) * MOST_STRETCH <= 1).astype(float)
        return log_prob, loop_matmul(levels, rare) == 0

    def updated(self, row: Rows, count: Scalar) -> Self:
        return type(self)(self.sizes, self.counts + count * _indicators(self.sizes, row))
