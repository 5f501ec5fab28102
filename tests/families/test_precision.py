"""Float32 agrees with float64 in the learned priors and their predictors, on awkward columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from numpy.testing import assert_allclose

from numpyro_bnp import families
from numpyro_bnp.core.rows import Rows
from numpyro_bnp.families.learned_covariance import Slants, _log_volumes
from numpyro_bnp.ops.keys import Keys

ROWS, SLOTS = 240, 4
# A log density multiplies a logarithm for each column by up to 3,000 degrees of freedom. Allow each
# logarithm ten rounding errors.
ROUNDING = 3000 * 10 * np.finfo("f4").eps
LABELS = np.arange(ROWS) % 3
DATA = "uncorrelated", "collinear", "nearly collinear", "tied"
KINDS = "MultivariateNormal", "DiagonalNormal", "MultivariateRegression", "Poisson"
CASES = [
    pytest.param(kind, size, marks=[] if quick else [pytest.mark.slow, pytest.mark.core])
    for kind in KINDS
    for size in (1, 2, 10, 30, 100)
    for quick in [kind == "MultivariateNormal" and size == 10]
]


def make(kind, data, size, seed):
    """A learned base, and rows in three clusters that float32 holds exactly."""
    rng = np.random.default_rng([seed, size])
    y = rng.normal(size=(ROWS, size)) + rng.uniform(-10, 10, (3, size))[LABELS]
    if "collinear" in data and size > 1:
        free = (size + 1) // 2
        y[:, free:] = y[:, :free] @ rng.normal(size=(free, size - free))
        y += (data == "nearly collinear") * 3e-4 * y.std(0) * rng.normal(size=y.shape)
    if data == "tied":
        repeats = 3 * rng.integers(20, size=ROWS) + LABELS
        y = np.where(rng.random(y.shape) < 0.6, 0.0, y.round())[repeats]
    y = np.abs(y).round() if kind == "Poisson" else y * 10 ** rng.uniform(-3, 3, size)
    y, x = y.astype("f4"), np.c_[np.ones(ROWS), rng.normal(size=ROWS)].astype("f4")
    arguments = (y, x) if "Regression" in kind else (y,)
    base = getattr(families, kind).from_data(*arguments)
    # This is not read here. Without it, more of the data share a compiled program.
    base = base.replace(earlier_default=None)
    return base, Rows(*arguments)


def in_both(fn, *args):
    """The results in float32 and in float64, from the same float32 numbers."""
    args = jax.tree.map(lambda x: np.asarray(x, "f4"), args)
    single = jax.device_get(fn(*args))
    with jax.enable_x64():
        return single, jax.device_get(fn(*jax.tree.map(lambda x: x.astype("f8"), args)))


def statistics_of(base, values, rows):
    return base.at(values).expand((), (SLOTS,)).statistics_by_label(rows, jnp.asarray(LABELS))


@jax.jit
def chain(base, values, rows, key):
    statistics = statistics_of(base, values, rows)

    def step(values, key):
        new = base.redraw(Keys(key), values, statistics, np.arange(SLOTS) < 3)
        return new, new

    return jax.lax.scan(step, values, jax.random.split(key, 60))[1]


@jax.jit
def scores(base, values, rows):
    """What the samplers compare: marginal likelihoods, and rows' densities in their cluster."""
    family, statistics = base.at(values).expand((), (SLOTS,)), statistics_of(base, values, rows)
    nudged = base.at({n: x if "raw" in n else 1.01 * x for n, x in values.items()})
    change = nudged.expand((), (SLOTS,)).log_marginal(statistics) - family.log_marginal(statistics)
    predictor = jax.tree.map(lambda x: x[0], family.posterior(statistics)).predictor()
    own = jax.tree.map(lambda x: x[:30:3], rows)
    densities, near = jax.vmap(lambda row: predictor.score(row, jnp.ones(())))(own)
    return change, densities, near


def medians(base, size):
    values = {name: np.exp(np.asarray(law.loc, "f4")) for name, law in base.log_laws.items()}
    if "slant" in values and size > 1:
        values["raw_slants"] = np.zeros(size * (size - 1) // 2, "f4")
    return values


@pytest.mark.parametrize("kind, size", CASES)
def test_both_precisions_score_the_posterior_alike(kind, size):
    for seed, data in enumerate(DATA):
        base, rows = make(kind, data, size, seed)
        draws = jax.device_get(chain(base, medians(base, size), rows, KEY))
        assert all(np.isfinite(x).all() for x in draws.values()), data
        # Below the rounding of the data, about 1e-4, each tenfold fall costs the prior 4.6 nats.
        assert 1e-8 < draws["width"].min() and draws["width"].max() < 30, data
        for i in 29, 59:
            single, double = in_both(scores, base, {n: x[i] for n, x in draws.items()}, rows)
            assert_allclose(single[0], double[0], atol=size * ROUNDING, err_msg=data)
            assert_allclose(single[1], double[1], atol=size * ROUNDING, err_msg=data)
            assert single[2].all(), data


def textbook(root, slant, variance):
    """The log likelihood of ``slant`` and the diagonal's precisions, by Schur complements."""
    gram, total, precisions = root.T @ root, 0.0, []
    for j in range(len(root)):
        rest, side = gram[j + 1 :, j + 1 :] * slant**2 + np.eye(len(root) - j - 1), gram[j, j + 1 :]
        precisions.append(gram[j, j] - slant**2 * side @ np.linalg.solve(rest, side))
        total -= (variance[j] * precisions[-1] + np.linalg.slogdet(rest)[1]) / 2
    return total, np.array(precisions)


@jax.jit
def compare_slants(gram, basis, slant, variance):
    new, old = (Slants.of(gram, basis, x) for x in (1.1 * slant, slant))
    volumes = (_log_volumes(x.slant, x.precision) for x in (new, old))
    ratio = jnp.subtract(*volumes) - variance * new.precision_beyond(old) / 2
    return ratio.sum(), old.precision


@pytest.mark.parametrize("size", [1, 10, 100])
def test_the_shared_covariance_keeps_its_digits_at_any_slant(size):
    rng = np.random.default_rng(size)
    for slant in 1e-6, 1e-4, 1e-2, 1.0:
        for count in size + 5, 10_000:
            variance = 10 ** rng.uniform(-3, 0, size)
            below = np.tril(rng.normal(0, min(slant, 0.01), (size, size)), -1)
            basis, rows = np.float32(np.diag(variance**0.5) + below), rng.normal(size=(count, size))
            gram = np.float32(rows.T @ rows)
            root = np.linalg.cholesky(np.float64(gram)).T @ np.linalg.inv(np.float64(basis))
            ratio, precisions = compare_slants(gram, basis, slant, variance)
            new, old = (textbook(root, s, variance) for s in (1.1 * slant, slant))
            assert_allclose(ratio, new[0] - old[0], atol=0.01)
            assert_allclose(precisions, old[1], rtol=1e-5)
