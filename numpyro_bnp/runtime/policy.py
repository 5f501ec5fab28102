"""The execution policy: where work runs, and which of two equivalent programs suits that device.

A CPU has a few fast cores, and a loop of small steps costs it little. An accelerator pays for each
kernel that it launches, and so wants a few large steps. Code that has a form for each asks
``policy.current()`` the question that it depends on, and never which platform it is on. No answer
changes a posterior, but some change the random numbers and the speed of mixing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How work runs. :data:`CPU` and :data:`ACCELERATOR` are the two stock policies."""

    #: Where work runs, as ``jax.default_device`` takes it. None leaves that to JAX.
    device: jax.Device | str | None = None  # type: ignore[name-defined]
    #: Why ``placement.py`` chose this policy, if it did.
    reason: str = field(default="", compare=False, repr=False)
    #: Whether chains advance as one batch, by ``vmap``. Otherwise each has a thread.
    batches_chains: bool
    #: Whether a call after a fit works on many draws at once, and not on one at a time.
    batches_draws: bool
    #: Whether a move that visits the rows one by one gains more in mixing than it costs.
    row_by_row_pays: bool
    #: Whether to run a long sequence as blocks of time side by side, for more arithmetic in all.
    parallel_in_time: bool
    #: Whether to loop over small blocks of an array, which stay in the cache and can be skipped.
    loops_over_blocks: bool
    #: Whether writing a short loop out in full gives one fused kernel, and so a faster program.
    unrolls_short_loops: bool
    #: Whether to make at once all the attempts that a short loop might need, and discard most.
    speculates: bool
    #: Whether to add rows to their clusters' sums by a scatter. On an accelerator many rows would
    #: queue for one cluster, and a product with their indicators is faster.
    sums_by_scatter: bool
    #: Whether arrays lie in the host's memory, so that NumPy can read all the rows with no copy.
    shares_host_memory: bool
    #: Whether the platform's QR decomposition is fast on a batch of small matrices.
    has_fast_qr: bool
    #: Whether a matrix product may be rounded, as by TF32, unless it asks for full precision.
    rounds_products: bool
    #: A chunk of rows needs at most this many numbers of scratch, and has at most this many rows.
    chunk_numbers: int
    chunk_rows: int


#: A chunk's scratch is 2 MB in float32, which stays in a core's cache.
CPU = Policy(
    batches_chains=False,
    batches_draws=False,
    row_by_row_pays=True,
    parallel_in_time=False,
    loops_over_blocks=True,
    unrolls_short_loops=True,
    speculates=False,
    sums_by_scatter=True,
    shares_host_memory=True,
    has_fast_qr=True,
    rounds_products=False,
    chunk_numbers=2**19,
    chunk_rows=2**12,
)
#: A chunk's scratch is 2 GB in float32, so that its work far outlasts the launch of its kernels.
ACCELERATOR = Policy(
    batches_chains=True,
    batches_draws=True,
    row_by_row_pays=False,
    parallel_in_time=True,
    loops_over_blocks=False,
    unrolls_short_loops=False,
    speculates=True,
    sums_by_scatter=False,
    shares_host_memory=False,
    has_fast_qr=False,
    rounds_products=True,
    chunk_numbers=2**29,
    chunk_rows=2**20,
)

# JAX keys its traces by this context and by the default device, so a function that was traced under
# one policy is traced again under another.
_imposed = jax.make_user_context(default_value=None)


def platform() -> str:
    """The platform of the default device, whatever the policy. Ask only for a compiler's options
    or a fault of one of its libraries."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def current() -> Policy:
    """The policy that is imposed on this thread, or else the one that suits its default device."""
    chosen = _imposed.value or (CPU if platform() == "cpu" else ACCELERATOR)
    return replace(chosen, device=jax.default_device.value)


def is_chosen() -> bool:
    """Whether this thread has been given a policy or a default device."""
    return _imposed.value is not None or jax.default_device.value is not None


@contextmanager
def impose(policy: Policy | None) -> Iterator[None]:
    """Follow ``policy`` on this thread, and on its device if it names one. ``None`` does nothing.

    ``impose(ACCELERATOR)`` on a CPU runs the programs that an accelerator would.
    """
    device = policy and policy.device or jax.default_device.value
    with jax.default_device(device), _imposed(policy or _imposed.value):
        yield


def carried(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn``, for another thread to run with this one's policy, default device and precision."""
    imposed, device, x64 = _imposed.value, jax.default_device.value, jax.enable_x64.value

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with _imposed(imposed), jax.default_device(device), jax.enable_x64(x64):
            return fn(*args, **kwargs)

    return call


def precise(fn: Callable[..., T]) -> Callable[..., T]:
    """``fn`` with full precision for every product, including those in NumPyro or a model."""

    @wraps(fn)
    def wrapped(*args: object) -> T:
        with jax.default_matmul_precision("highest"):
            return fn(*args)

    return wrapped
