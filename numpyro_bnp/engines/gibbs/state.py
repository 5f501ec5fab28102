"""The state of a chain between sweeps."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array, tree_util

from numpyro_bnp.engines.gibbs.nuts import Adaptation
from numpyro_bnp.ops import devices
from numpyro_bnp.runtime import memory, notices
from numpyro_bnp.types import Arrays, Key, PyTree, Scalar, Shape

# Four chains of a thousand, which is what most runs keep.
_USUAL_DRAWS = 4000


@jax.tree_util.register_static
@dataclass(frozen=True)
class Edition:
    """How often the model has changed while its arguments stayed the same objects.

    ``MCMC`` keeps the loop that it compiled for those objects, with the old data in it. An edition
    is part of a state's type, so a new one makes JAX trace that loop again.
    """

    number: int = 0


@tree_util.register_static
class Magnitudes(tuple[int, ...]):
    """For each term, the number of binary digits in its number of labels.

    A sweep is sized by these. Under ``jit_model_args=True`` NumPyro would reuse a compiled sweep
    for any data of the same shape, so they are a part of the state's type.
    """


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
    #: The problem's arrays, if a chain has its own. Under ``MCMC`` sharded rows lie here too, since
    #: JAX would gather any that the loop closed over.
    data: PyTree = None
    #: By counter, the moves proposed and accepted in the second half of the warm-up.
    seen: Arrays = {}
    magnitudes: Magnitudes = Magnitudes()
    #: The :attr:`position` that the last sweep reached, if the next must know of any edit to it.
    swept: PyTree = None
    edition: Edition = Edition()

    @property
    def position(self) -> tuple[Arrays, ...]:
        """The sites and the labels, in dicts that an edit of this state's does not reach."""
        return dict(self.z), dict(self.local), dict(self.labels)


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


def warn_if_draws_are_large(sites: Arrays, num_chains: int) -> None:
    """``MCMC`` does not tell its sampler how many draws it will keep, so none can be refused."""
    sizes = {name: memory.num_bytes(x) // num_chains for name, x in sites.items()}
    if (most := memory.available() // max(sum(sizes.values()), 1)) < _USUAL_DRAWS:
        largest = max(sizes, key=sizes.__getitem__)
        notices.warn(
            f"Each draw takes {sum(sizes.values()) / 1e9:.3f} GB, so the memory holds only "
            f"{most:,.0f} of them. To keep more, lower the truncation, or drop sites as "
            f"extra_fields=['~z.{largest}'] does."
        )
