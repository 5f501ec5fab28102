"""The policy follows the default device, keys JAX's traces, and reaches worker threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from numpyro_bnp.engines.program import Program
from numpyro_bnp.runtime import compat, policy
from numpyro_bnp.runtime.compiled import jit


@pytest.mark.parametrize("by_name", [True, False])
def test_the_default_device_overrides_an_accelerator(by_name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert policy.current() == policy.ACCELERATOR
    device = "cpu" if by_name else jax.devices("cpu")[0]
    with jax.default_device(device):
        assert policy.current() == replace(policy.CPU, device=device)


def test_a_function_is_traced_again_under_another_policy():
    rows = jax.jit(lambda: policy.current().chunk_rows)
    for chosen in policy.CPU, policy.ACCELERATOR, policy.CPU:
        with policy.impose(chosen):
            assert rows() == chosen.chunk_rows


def test_a_worker_thread_gets_the_policy_the_device_and_the_precision():
    def look():
        x = jnp.zeros(1)
        return policy.current(), x.devices(), x.dtype

    device = jax.devices("cpu")[1]
    chosen = replace(policy.ACCELERATOR, device=device)
    with policy.impose(chosen), jax.enable_x64():
        carried = policy.carried(look)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(carried).result() == (chosen, {device}, jnp.float64)


def test_an_imposed_policy_with_no_device_follows_the_default_one():
    double = jit(lambda x: 2 * x)
    with policy.impose(policy.CPU):
        for device in jax.devices("cpu")[:2]:
            with jax.default_device(device):
                assert double(1.0).devices() == {device}


def test_the_handlers_of_a_model_in_another_thread_are_not_seen():
    inside, leave = threading.Event(), threading.Event()

    def model():
        inside.set()
        leave.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(Program(model).run)
        inside.wait()
        threading.Timer(0.1, leave.set).start()
        assert compat.active_handlers() == []
