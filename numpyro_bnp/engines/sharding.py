"""A model whose arguments are sharded. Each device calls it on its own rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from numpyro.distributions import biject_to
from numpyro.primitives import Messenger

from numpyro_bnp.core.structure import Structure
from numpyro_bnp.data.shards import Shards, is_leaf, is_sharded, shard
from numpyro_bnp.engines.program import Model, Program, placeholder
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.ops import devices
from numpyro_bnp.ops.keys import Keys
from numpyro_bnp.runtime.compiled import jit
from numpyro_bnp.types import Arrays, Input, Message, PerRow, PyTree

# The model is analysed and checked on about this many rows, which are brought to the host. They
# are enough for a mean or a count over the rows to change when a third of them is left out.
_ROWS_TO_ANALYSE = 64
# Densities that differ by less than this, relatively or absolutely, differ only by rounding.
_ROUNDING = 1e-3
_ADVICE = "Pass data that are not sharded."

#: A model's arguments, by their name or by their position as a string.
_Arguments: TypeAlias = dict[str, PyTree]


class _MaskPadding(Messenger):
    """Masks the rows that were added only to give every device the same number."""

    def __init__(self, fn: Model, sites: frozenset[str], real: PerRow) -> None:
        self.sites, self.real = sites, real
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self.sites:
            fn = msg["fn"]
            axes = max(len(fn.batch_shape), np.ndim(msg["value"]) - fn.event_dim)
            msg["fn"] = fn.mask(self.real.reshape(-1, *(1,) * (axes - 1)))


def _map_arrays(fn: Callable[[Input], object], tree: PyTree) -> PyTree:
    return jax.tree.map(fn, tree, is_leaf=is_leaf)


def _arguments(program: Program) -> _Arguments:
    return {str(i): value for i, value in enumerate(program.args)} | dict(program.kwargs)


def _with_arguments(program: Program, values: _Arguments) -> Program:
    args = tuple(values.get(str(i), value) for i, value in enumerate(program.args))
    kwargs = {name: values.get(name, value) for name, value in program.kwargs.items()}
    return Program(program.model, args, kwargs)


def _shard_all(program: Program) -> _Arguments:
    """Shard each argument that has as many rows as the sharded ones, and return only those."""
    arguments = _arguments(program)

    def leaves(tree: PyTree) -> list[Input]:
        return jax.tree.leaves(tree, is_leaf)

    first = next(map(shard, filter(is_sharded, leaves(arguments))), None)
    if first is None:
        return {}

    def by_row(x: Input) -> bool:
        shape = (len(x),) if isinstance(x, list) else getattr(x, "shape", ())
        return is_sharded(x) or (shape[:1] == (len(first),) and jax.process_count() == 1)

    def convert(x: Input) -> Shards:
        shards = shard(x, first.mesh.devices.tolist())
        if (shards.sizes, shards.mesh) != (first.sizes, first.mesh):
            raise ValueError(f"Sharded arguments need the same rows, but are {first} and {shards}.")
        return shards

    return {
        name: _map_arrays(convert, value)
        for name, value in arguments.items()
        if any(map(by_row, leaves(value)))
    }


def _row_sites(small: Program, sample: _Arguments, structure: Structure) -> frozenset[str]:
    """The observed sites that have one log density for each sharded row.

    Each device sees only its own rows, so no row's density may depend on the other rows. To test
    that, the model runs on the sample and again without its first third. It is refused if the
    densities of the remaining rows, or of any other site, change.
    """
    leaves = jax.tree.leaves(sample, is_leaf)
    cut = len(leaves[0]) // 3 + 1
    later = _map_arrays(lambda x: x[cut:], sample)

    def densities(program: Program) -> tuple[Arrays, Arrays]:
        keys = Keys(random.key(0))

        def draw(site: Message) -> Array:
            random_site = site["name"] in atoms or site["name"] in weights
            return site["fn"].sample(keys()) if random_site else _point_in_support(site)

        run = program.run(draw=draw)
        shapes = {n: jnp.zeros(x.shape, bool) for n, x in (run.latents | run.records).items()}
        return {name: run.log_prob(name) for name in run.sites}, shapes

    nodes = structure.nodes.values()
    atoms = {site for node in nodes for site in node.atom_sites}
    weights = {site for node in nodes for site in node.weight_sites} - structure.local_sites
    programs = small, _with_arguments(small, later)
    (whole, sites), (part, fewer) = jax.device_get(jit(lambda: [*map(densities, programs)])())
    for name in sites.keys() - structure.local_sites:
        if sites[name].shape != fewer[name].shape:
            raise ValueError(f"Site {name!r} is latent or recorded for each row. {_ADVICE}")
    found = {name for name in whole if whole[name].shape != part[name].shape}
    for name in whole:
        expected = whole[name][cut:] if name in found else whole[name]
        if (name in structure.terms and name not in found) or not (
            expected.shape == part[name].shape
            and np.allclose(expected, part[name], _ROUNDING, _ROUNDING, equal_nan=True)
        ):
            raise ValueError(
                f"Site {name!r} does not follow the sharded rows one by one. Each device calls the "
                "model on its own rows, so work out means, counts and positions outside it, and "
                "pass them as arguments."
            )
    if jax.process_count() > 1:
        everyone = multihost_utils.process_allgather(whole)
        for name, x in everyone.items():
            if not np.allclose(x, x[0], equal_nan=True):
                raise ValueError(
                    f"Site {name!r} differs between the processes. Give them one model and one "
                    "prior, such as from_data(rows.sample())."
                )
    return frozenset(found - structure.local_sites)


def _point_in_support(site: Message) -> Array:
    support = site["fn"].support
    if support.is_discrete:
        return placeholder(site)
    transform = biject_to(support)
    return transform(jnp.full(transform.inverse_shape(site["fn"].shape()), 0.5))


@dataclass(frozen=True, eq=False)
class Sharded:
    """How a program's arguments are shared out."""

    original: Program  #: with its arguments as the user passed them
    data: _Arguments  #: the sharded arguments, by position or name
    small: Program  #: the model on a few of the rows, which are on the host
    structure: Structure

    @classmethod
    def of(cls, program: Program) -> Self | None:
        """Analyse a program with sharded arguments. Returns ``None`` if it has none."""
        if not (data := _shard_all(program)):
            return None
        outer = jax.sharding.get_abstract_mesh()
        if outer.explicit_axes or outer.auto_axes:
            raise ValueError(
                "A fit to sharded data makes its own mesh, and cannot run under jax.set_mesh. Put "
                "the fit, and the calls that read it, inside `with jax.set_mesh(None):`."
            )
        sample = _map_arrays(lambda x: x.sample(_ROWS_TO_ANALYSE), data)
        structure = analyse(small := _with_arguments(program, sample))

        for name, kind in structure.term_types.items():
            if not kind.shardable:
                raise ValueError(f"Site {name!r} has rows that must move together. {_ADVICE}")
        rows = _row_sites(small, sample, structure)
        return cls(program, data, small, replace(structure, row_sites=rows))

    @property
    def first(self) -> Shards:
        return jax.tree.leaves(self.data, is_leaf)[0]

    @property
    def mesh(self) -> Mesh:
        return self.first.mesh

    def program(self, data: _Arguments | None) -> Program:
        """The model on one device's ``data``, within :func:`devices.spread`.

        Without ``data``, it is the model on the few rows that were analysed.
        """
        if data is None:
            return self.small
        program = _with_arguments(self.original, _map_arrays(lambda x: x.data, data))
        sizes = self.first.sizes
        if min(sizes) == max(sizes):
            return program
        real = jnp.arange(max(sizes)) < jnp.array(sizes)[lax.axis_index(devices.AXIS)]
        return replace(program, model=_MaskPadding(program.model, self.structure.row_sites, real))
