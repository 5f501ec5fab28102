"""XLA's compiler for an H100, which needs no GPU, and a count of what its programs would launch.

Import this before JAX. It needs the packages of the extra ``launches``.
"""

import gc
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import distribution

TOOLKIT = distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PATH"] += f"{os.pathsep}{TOOLKIT}/bin"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={TOOLKIT} --xla_gpu_autotune_level=0"

import jax  # noqa: E402
from jax.experimental.topologies import get_topology_desc  # noqa: E402

from numpyro_bnp.runtime import policy  # noqa: E402

gc.set_threshold(50_000)  # tracing makes millions of objects, and seldom a cycle of garbage

#: A loop whose length depends on the numbers is taken to run this many times.
ASSUMED_LENGTH = 3

# An H100 SXM, in the fields of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 81_042 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
TARGET = (
    f"gpu_device_info {{{' '.join(f'{name}: {x}' for name, x in H100.items())}}} "
    'platform_name: "CUDA" runtime_version {major: 13} dnn_version_info {major: 9 minor: 19}'
)
# These only name or regroup buffers.
LAUNCH_NOTHING = "bitcast constant copy-done get-tuple-element opt-barrier parameter tuple".split()


def compiled(fn, *args):
    """``fn`` compiled for these shapes. Arrays that it closes over become arguments."""
    (device,) = get_topology_desc(platform="cuda", topology="1x1x1", target_config=TARGET).devices
    place = jax.sharding.SingleDeviceSharding(device)
    traced = jax.make_jaxpr(policy.precise(fn))(*args)
    inputs = jax.tree.map(
        lambda x: jax.typeof(x).update(weak_type=False), (traced.consts, jax.tree.leaves(args))
    )
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), inputs)
    run = jax.jit(lambda constants, leaves: jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves))
    return run.lower(*inputs).compile()


@dataclass
class Work:
    """Both counts are kept by the line of the package that they come from."""

    launches: Counter = field(default_factory=Counter)
    #: The times that the host must read a condition before it can go on.
    waits: Counter = field(default_factory=Counter)

    def include(self, part, times=1, within=""):
        for mine, theirs in (self.launches, part.launches), (self.waits, part.waits):
            mine.update({within + place: times * n for place, n in theirs.items()})


class Listing:
    """The text of a compiled program."""

    def __init__(self, program):
        self.text = program.as_text()
        blocks = re.findall(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}$", self.text, re.MULTILINE)
        self.bodies = {name: body.splitlines() for _, name, body in blocks}
        (self.entry,) = (name for is_entry, name, _ in blocks if is_entry)
        self.files, self.locations, self.frames = map(
            self.table, ("FileNames", "FileLocations", "StackFrames")
        )

    def table(self, title):
        rows = re.search(rf"^{title}\n((?:.+\n)*)", self.text, re.MULTILINE)[1]
        return dict(row.split(" ", 1) for row in rows.splitlines())

    def source_of(self, line):
        """The innermost line of the package, other than one of its array functions."""
        found = re.search(r"stack_frame_id=(\d+)", line)
        frame = int(found[1]) if found else 0
        while frame:
            location, parent = re.findall(r"\d+", self.frames[str(frame)])
            file, _, number, *_ = re.findall(r"\d+", self.locations[location])
            _, is_ours, path = self.files[file].strip('"').rpartition("numpyro_bnp/")
            if is_ours and not path.startswith(("ops/", "runtime/")):
                return f"{path}:{number}"
            frame = int(parent) - 1
        return "the compiler"

    def work(self, name=None):
        """That of one call, which takes the costliest way at each branch."""
        total = Work()
        for line in self.bodies[name or self.entry]:
            operation = re.search(r" ([a-z][a-z-]*)\(", line)[1]
            if operation in LAUNCH_NOTHING:
                continue
            place = self.source_of(line)
            callees = re.findall(r"%([\w.-]+)", line.rpartition("), ")[2].split("metadata=")[0])
            if operation == "while":
                condition, body = (
                    re.search(rf"{x}=%([\w.-]+)", line)[1] for x in ("condition", "body")
                )
                stated = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                length = int(stated[1]) if stated else ASSUMED_LENGTH
                within = f"{place} x{length}{'' if stated else '?'} > "
                total.include(self.work(body), length, within)
                if not stated:
                    total.include(self.work(condition), length, within)
                    total.waits[place] += length
            elif operation == "conditional":
                branches = (self.work(x) for x in callees if x in self.bodies)
                total.include(max(branches, key=lambda x: x.launches.total()))
                total.waits[place] += 1
            elif operation == "call":
                total.include(self.work(re.search(r"to_apply=%([\w.-]+)", line)[1]))
            else:
                total.launches[place] += 1
        return total
