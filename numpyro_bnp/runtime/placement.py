"""Where work runs on a machine that has an accelerator. Small work stays on the CPU.

*Work* is counted in the time that a CPU core takes to score one number under one atom, which is
about a nanosecond. The outermost choice holds for everything within it, and a user's
``jax.default_device`` comes before any.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from numpyro_bnp.runtime import compat, policy
from numpyro_bnp.runtime.policy import Policy

T = TypeVar("T")

# What an accelerator adds to each step, for about a thousand launches and its waits, and once, for
# its slower compiler. Both are estimates that lean towards the CPU, and bear only on speed.
_COST_OF_A_STEP, _COST_OF_COMPILING = 2**23, 2**31


def host() -> Any:
    """The CPU, or ``None`` if ``JAX_PLATFORMS`` leaves it out."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def choose(work: Callable[[], float], steps: float = 1) -> Policy | None:
    """The policy for so many steps of this work, or ``None`` if there is no choice to make."""
    is_settled = policy.is_chosen() or compat.is_tracing() or jax.default_backend() == "cpu"
    if is_settled or (cpu := host()) is None:
        return None
    on_cpu = replace(policy.CPU, device=cpu, reason="the problem is too small for an accelerator")
    with policy.impose(on_cpu):
        is_small = steps * (work() - _COST_OF_A_STEP) < _COST_OF_COMPILING
    return on_cpu if is_small else replace(policy.ACCELERATOR, reason="the problem is large")


def by_size(work: Callable[[], float], steps: float = 1) -> AbstractContextManager[None]:
    """Follow the policy that :func:`choose` gives."""
    return policy.impose(choose(work, steps))


def describe() -> str:
    """Where work runs now and why, for a printed plan."""
    where, reason = f"the {policy.platform().upper()}", policy.current().reason
    return f"{where} ({reason}; jax.default_device overrides this)" if reason else where


def _devices(x: object) -> set[Any]:
    return x.devices() if isinstance(x, jax.Array) and not isinstance(x, compat.Tracer) else set()


def count_numbers(tree: object) -> float:
    """The entries of all the arrays. If any lies on several devices, it is infinite, since work on
    them cannot move."""
    leaves = jax.tree.leaves(tree)
    return np.inf if any(len(_devices(x)) > 1 for x in leaves) else sum(map(np.size, leaves))


def brought(tree: T, platform: str | None = None) -> T:
    """The tree, with those arrays moved here that lie on a device of another kind.

    JAX would otherwise send them at each call, or run the call where they lie.

    :param platform: that of the work, if it is not the default device's.
    """
    if jax.default_backend() == "cpu" or compat.is_tracing():
        return tree
    here = platform or policy.platform()

    def bring(x: Any) -> Any:
        if [device.platform == here for device in _devices(x)] != [False]:
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            numbers = bring(jax.random.key_data(x))
            return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(x))
        return jax.device_put(x.item() if x.weak_type and not x.ndim else np.asarray(x))

    return jax.tree.map(bring, tree)


def put(tree: T) -> T:
    """The tree with its arrays where work runs, so that no call need send them."""
    return jax.device_put(brought(tree))
