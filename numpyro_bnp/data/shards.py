"""Data whose rows are shared out among devices, and perhaps among processes."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike
from numpy.typing import DTypeLike
from scipy import sparse

from numpyro_bnp.data import checks, inputs
from numpyro_bnp.data.counts import Counts, as_counts, padded_counts
from numpyro_bnp.ops.devices import AXIS, BY_ROW
from numpyro_bnp.ops.pytree import Parametric
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Input, PyTree, Shape


def is_sharded(x: object) -> bool:
    if isinstance(x, Array) and not checks.is_traced(x):
        return not x.sharding.is_fully_replicated
    return isinstance(x, Shards)


def is_leaf(x: object) -> bool:
    """Whether part of a model's argument is one array. A list is, but a dict or tuple is not."""
    return not isinstance(x, dict | tuple)


def blocks_of(x: Array) -> list[np.ndarray]:
    """This process's blocks of a sharded array, in order."""
    parts = sorted(x.addressable_shards, key=lambda part: part.index[0].start or 0)
    return [np.asarray(part.data) for part in parts]


def from_blocks(mesh: Mesh, blocks: Sequence[PyTree]) -> PyTree:
    """The inverse of :func:`blocks_of`, for pytrees."""

    def join(*parts: np.ndarray) -> Array:
        shape = mesh.size * len(parts[0]), *parts[0].shape[1:]
        placed = list(map(jax.device_put, parts, mesh.local_devices))
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, BY_ROW), placed)

    return jax.tree.map(join, *blocks)


def _gather_from_processes(
    mesh: Mesh, x: ArrayLike | Sequence[int] | Sequence[Sequence[int]]
) -> np.ndarray:
    """Each process's ``x``, stacked."""
    if len(mesh.local_devices) == mesh.size:
        return np.asarray(x)[None]
    return multihost_utils.process_allgather(np.asarray(x))


class Shards(Parametric):
    """Rows that are shared out among devices, as :func:`shard` returns them.

    Each device has an equal block of rows, with any padding last. ``len`` and ``shape`` count the
    rows of all the devices, without the padding.

    :param data: the padded rows, as a sharded JAX array or ``Counts``.
    :param mesh: the JAX mesh of the devices.
    :param sizes: for each device, how many rows of its block are not padding.
    """

    def __init__(self, data: Array | Counts, mesh: Mesh, sizes: Iterable[int]) -> None:
        self.data, self.mesh = data, mesh
        self.sizes = tuple(map(int, sizes))  # the rows of each block that are not padding

    def _children(self) -> tuple[str, ...]:
        return ("data",)

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def shape(self) -> Shape:
        return len(self), *self.data.shape[1:]

    def _blocks(self) -> list[Any]:
        leaves, tree = jax.tree.flatten(self.data)
        mine = [i for i, d in enumerate(self.mesh.devices) if d in self.mesh.local_devices]
        parts = zip(mine, *map(blocks_of, leaves), strict=True)
        return [jax.tree.unflatten(tree, block)[: self.sizes[i]] for i, *block in parts]

    def local(self) -> np.ndarray | Counts:
        """Copy this process's rows to the host.

        :return: a NumPy array shaped ``(local rows, ...)``, or ``Counts`` for a corpus.
        """
        blocks = self._blocks()
        if isinstance(self.data, Counts):
            return as_counts(sparse.vstack([block.tocsr() for block in blocks]))
        return np.concatenate(blocks)

    def sample(self, size: int = 10_000) -> np.ndarray | Counts:
        """Take evenly spaced rows, the same in every process, such as ``from_data`` needs.

        :param size: roughly how many rows to take. If there are fewer, all are taken.
        :return: a NumPy array shaped ``(taken rows, ...)``, or ``Counts`` for a corpus.
        """
        step, dense = max(len(self) // checks.size("sample: size", size), 1), []
        for block in self._blocks():
            part = block[::step]
            dense.append(part.tocsr().toarray() if isinstance(part, Counts) else part)
        rows = np.concatenate(dense)
        counts = _gather_from_processes(self.mesh, len(rows))
        padded = _gather_from_processes(self.mesh, np.resize(rows, (counts.max(), *rows.shape[1:])))
        rows = np.concatenate([x[:n] for x, n in zip(padded, counts, strict=True)])
        return as_counts(rows) if isinstance(self.data, Counts) else rows

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if len(self.mesh.local_devices) < self.mesh.size:
            raise ValueError("These rows lie in several processes. Use .sample() or .local().")
        return np.asarray(self.local(), dtype)

    def __repr__(self) -> str:
        return f"<Shards of shape {self.shape} on {self.mesh.size} devices>"


def local_rows(argument: PyTree) -> PyTree:
    """A model's argument, with each sharded array replaced by this process's rows of it."""
    if not any(map(is_sharded, jax.tree.leaves(argument, is_leaf))):
        return argument
    with compat.eval_context():
        return jax.tree.map(
            lambda x: shard(x).local() if is_sharded(x) else x, argument, is_leaf=is_leaf
        )


def _count_blocks(mesh: Mesh, blocks: list[Counts], length: int) -> list[Counts]:
    """Pad the devices' corpora to one shape and capacity, so that all can run one program."""
    matrices = [block.tocsr() for block in blocks]
    bounds = [[csr.nnz, np.diff(csr.indptr).max(initial=0), csr.shape[1]] for csr in matrices]
    capacity, longest, width = _gather_from_processes(mesh, bounds).max((0, 1)).clip(1).tolist()
    padded = (padded_counts(csr, length, capacity) for csr in matrices)
    return [corpus.replace(num_words=width, longest=longest) for corpus in padded]


def shard(rows: Input, devices: Sequence[jax.Device] | None = None) -> Shards:
    """Share out the rows of the data among devices, for ``AutoGibbs`` and ``NaturalSVI``.

    The number of rows need not be a multiple of the number of devices.

    :param rows: an array with the rows or sequences along its first axis, or a corpus as ``Counts``
        or a SciPy sparse matrix. Under ``jax.distributed``, every process makes this call with its
        own rows, and must have been started with ``PYTHONHASHSEED=0``.
    :param devices: the JAX devices to use. The default is all of them, or those of ``rows`` if it
        is already sharded.
    :return: the :class:`Shards`, to pass to the model in place of the rows.
    """
    if isinstance(rows, Shards):
        return rows
    if is_sharded(rows) and devices is None:
        devices = rows.sharding.mesh.devices.ravel().tolist()
    mesh = Mesh(np.array(jax.devices() if devices is None else devices), (AXIS,))
    # NumPyro orders a distribution's fields by their hashes, and that order shapes the program.
    if np.ptp(_gather_from_processes(mesh, np.int32(hash(AXIS) % 2**31))):
        raise ValueError(
            "shard: the processes hash strings differently, so they would compile different "
            "programs. Start each with PYTHONHASHSEED=0 in its environment."
        )
    if is_sharded(rows) and len(rows) % mesh.size == 0:
        placed = jax.device_put(rows, NamedSharding(mesh, BY_ROW))
        return Shards(placed, mesh, [len(rows) // mesh.size] * mesh.size)
    corpus = isinstance(rows, Counts) or sparse.issparse(rows)
    rows = as_counts(rows) if corpus else np.asarray(inputs.as_array("shard: rows", rows))
    if not rows.ndim or not len(rows):
        raise ValueError(f"shard needs one row or more in each process, not shape {rows.shape}.")
    length = -(-len(rows) // len(mesh.local_devices))
    blocks = [rows[i * length : (i + 1) * length] for i in range(len(mesh.local_devices))]
    sizes = _gather_from_processes(mesh, [len(block) for block in blocks]).ravel()
    length = int(sizes.max())
    if corpus:
        return Shards(from_blocks(mesh, _count_blocks(mesh, blocks, length)), mesh, sizes)
    blocks = [
        block if len(block) == length else np.r_[block, np.repeat(rows[:1], length - len(block), 0)]
        for block in blocks
    ]
    return Shards(from_blocks(mesh, blocks), mesh, sizes)
