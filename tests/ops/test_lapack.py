"""The guard against jaxlib's deadlock in batched LAPACK calls."""

import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from numpyro_bnp.ops import lapack, linalg

pytestmark = pytest.mark.core

OPERATIONS = {
    "solve": lambda a, b: lapack.solve_tril(a, b[..., :3]),
    "cholesky": lambda a, b: linalg.cholesky(a + b / 10),
    "qr": lambda a, b: linalg.triangularize(jnp.concatenate([a, b], -1)),
}


def matrices(*lead, dim):
    a = np.random.default_rng(0).normal(size=(*lead, dim, 2 * dim))
    return jnp.asarray(a @ a.swapaxes(-1, -2) / dim + np.eye(dim))


def value_and_slopes(operation):
    def both(a, b):
        value, pull = jax.vjp(operation, a, b)
        return operation(a, b), value, *pull(jnp.cos(value))

    return jax.jit(jax.vmap(both, (0, None)))


@pytest.mark.parametrize("name", OPERATIONS)
def test_small_batches_have_the_values_and_gradients_of_one_call(name, monkeypatch, x64):
    a, results = matrices(5, 7, dim=20), []
    for fixed in (True, False):
        monkeypatch.setattr(lapack, "_FIXED", fixed)
        jax.clear_caches()
        results.append(value_and_slopes(OPERATIONS[name])(a, a[0]))
    for expected, found in zip(*results, strict=True):
        assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("lead, dim", [((50, 300), 4), ((3, 2), 90)])
def test_no_batch_is_large_enough_to_be_shared_out(name, lead, dim, monkeypatch):
    monkeypatch.setattr(lapack, "_FIXED", False)
    a = matrices(*lead, dim=dim)
    text = value_and_slopes(OPERATIONS[name]).lower(a, a[0]).as_text()
    calls = re.findall(r"custom_call @lapack_.* : \((.*?)\) ->", text)
    assert calls
    for operands in calls:
        shapes = [list(map(int, s.split("x"))) for s in re.findall(r"<([\dx]+)xf32>", operands)]
        assert math.prod(shapes[-1][:-2]) == 1 or math.prod(shapes[-1]) * dim < 200_000


@pytest.mark.parametrize("lead, dim", [((), 1), ((3, 2), 16)])
def test_tiny_matrices_have_the_factors_and_gradients_that_lapack_gives(lead, dim, x64):
    a = matrices(2, *lead, dim=dim)
    ours, theirs = (
        value_and_slopes(lambda a, b, f=f: f(a + b))(a, a[0])
        for f in (lapack.cholesky, jnp.linalg.cholesky)
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected, atol=1e-10)


def test_only_a_singular_matrix_of_a_batch_is_raised():
    batch = np.array([np.ones((3, 3)), np.diag([1.0, 4.0, 9.0])], np.float32)
    singular, regular = jax.jit(linalg.cholesky)(batch)
    assert_allclose(singular @ singular.T, batch[0], rtol=1e-3)
    assert_allclose(regular, np.diag([1, 2, 3]), rtol=1e-7)


def test_simultaneous_calls_on_two_threads_end():
    environment = os.environ | {"PJRT_NPROC": "2", "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run([sys.executable, __file__], env=environment, timeout=120)
    assert result.returncode == 0


if __name__ == "__main__":
    batches = [matrices(400, 15, dim=4) * scale for scale in (1, 2, 3, 4)]
    score = jax.jit(lambda batches: [linalg.cholesky(a) for a in batches])
    for _ in range(50):
        assert np.isfinite(score(batches)).all()
