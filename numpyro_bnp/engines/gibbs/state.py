"""The state of a chain between sweeps."""

from typing import NamedTuple

from jax import Array

from numpyro_bnp.core import compat, memory
from numpyro_bnp.core.types import Arrays, Key, PyTree, Scalar, Shape
from numpyro_bnp.engines.gibbs.nuts import Adaptation
from numpyro_bnp.ops import devices


class GibbsState(NamedTuple):
    """Any field can be collected through ``extra_fields``, with dots to reach into the dicts."""

    i: Scalar  #: sweeps so far
    z: Arrays  #: the latent and recorded sites
    local: Arrays  #: the latent sites of local measures, which are not collected by default
    labels: Arrays  #: what each term reports, by its site's name and a suffix
    num_clusters: Arrays  #: by root measure
    proposed: Arrays  #: by counter, how many moves this sweep attempted
    accepted: Arrays
    accept_prob: Array  #: this and the next two describe the NUTS step, if there is one
    num_steps: Array
    diverging: Array
    adapt_state: Adaptation
    num_warmup: Scalar
    held: Arrays  #: by root measure, the number of first sweeps that keep the starting labels
    rng_key: Key
    #: Any sharded arguments. If the loop closed over them instead, JAX would gather all their rows.
    data: PyTree = None
    #: By counter, the moves proposed and accepted in the second half of the warm-up.
    seen: Arrays = {}


#: How the fields of a state lie on the devices, if the rows are sharded.
LAYOUT = GibbsState(
    **dict.fromkeys(GibbsState._fields, devices.SHARED)  # type: ignore[arg-type]
    | dict.fromkeys(["local", "labels", "data"], devices.BY_ROW)
)


def require_resumable(site: str, had: Shape | None, needs: Shape) -> None:
    if had != needs:
        raise ValueError(
            f"Site {site!r} has the shape {needs}, but the chain being continued had {had}. For "
            "other data, start a new run, with the last draw as init_params."
        )


def require_room(collection: compat.Collection, state: GibbsState) -> None:
    """Refuse a run whose draws would not fit, and name what takes the most room."""
    sites = state.z.keys() - set(collection.dropped_sites)
    kept: dict[str, PyTree] = {f"~z.{name}": state.z[name] for name in sites}
    for path in set(collection.fields) - {"z"}:
        field, _, key = path.partition(".")
        value = getattr(state, field, None)
        kept[path] = value.get(key, value) if isinstance(value, dict) else value
    sizes = {name: memory.num_bytes(x) for name, x in kept.items()}
    largest = max(sizes, key=sizes.__getitem__)
    cure = f"collect no {largest!r}"
    if largest.startswith("~"):
        cure = f"drop sites as extra_fields=[{largest!r}] does"
    memory.require(
        f"Keeping {collection.num_draws:,} draws",
        collection.num_draws * sum(sizes.values()),
        f"Lower num_samples or the truncation, raise thinning, or {cure}.",
    )
