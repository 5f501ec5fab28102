"""The refusal of requests that would not fit in memory."""

import math
import os

import jax
from jax.stages import Compiled

from numpyro_bnp.types import PyTree


def num_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def available() -> float:
    """The bytes that one request may take: half the memory of the host, or of one device.

    The other half is left for the copies that computing and returning a result make.
    """
    if os.name != "posix":
        return math.inf
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        memory = min(memory, limit)
    return memory / 2


def require(what: str, needed: int, cure: str) -> None:
    """Refuse a number of bytes that is more than is :func:`available`."""
    if needed > (most := available()):
        raise ValueError(
            f"{what} needs {needed / 1e9:,.1f} GB, which is over half of the {2 * most / 1e9:,.1f} "
            f"GB of memory here. {cure}"
        )


def require_scratch(program: Compiled, copies: int) -> None:
    """Refuse a program whose scratch and results would not fit, if so many calls run at once."""
    if (sizes := program.memory_analysis()) is not None:
        needed = copies * (sizes.temp_size_in_bytes + sizes.output_size_in_bytes)
        cure = "Lower the truncation or the number of chains, or take the rows in batches."
        require("One step, with its scratch memory,", needed, cure)
