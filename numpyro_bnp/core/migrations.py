"""Giving stored draws and fits the priors that they were made with, after a default has changed.

A file holds no model, so the user's program builds the base again, with today's defaults.

- Version 0.1.0 gave ``from_data`` a fixed width. Its draws lack the sites of a learned one.
- Its ``width="learn"`` did not allow for bins. No site shows that, so only the default does.
- It held the statistics of nearly collinear columns unsheared. Only a variational fit stores them.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from numpyro_bnp.core import compat
from numpyro_bnp.core.bases import draw_atoms
from numpyro_bnp.core.hyperprior import Hyperprior
from numpyro_bnp.core.process import Process
from numpyro_bnp.core.types import Message

FromData = TypeVar("FromData", bound=Callable[..., Any])


class _Default(str):
    """A default that can be told from the same word, typed."""


LEARN = _Default("learn")


def width_was(width: float) -> Callable[[FromData], FromData]:
    """Make a ``from_data`` that is given no width keep the family that it used to return."""

    def decorate(from_data: FromData) -> FromData:
        @wraps(from_data)
        def remembering(*args: object, **kwargs: object) -> Any:
            base = from_data(*args, **kwargs)
            if "width" in kwargs:
                return base
            return base.replace(earlier_default=from_data(*args, **kwargs, width=width))

        return cast(FromData, remembering)

    return decorate


def _with_parts_from(attribute: str, base: Any) -> Any:
    """The base, in which each part that has this attribute is replaced by its value."""

    def has(part: object) -> bool:
        return hasattr(part, attribute)

    if not isinstance(base, Hyperprior) or not any(map(has, jax.tree.leaves(base, has))):
        return base
    return jax.tree.map(lambda part: getattr(part, attribute, part), base, is_leaf=has)


def _sites(name: str, base: Any) -> set[str]:
    """The latent and recorded sites that a measure has for this base and its atoms."""
    latents = []

    def sample(suffix: str, law: Distribution) -> Array:
        latents.append(suffix)
        return jnp.ones(law.shape())

    fields = jax.eval_shape(lambda: draw_atoms(name, base, sample, base.batch_shape, 1))
    return {f"{name}_{suffix}" for suffix in (*latents, *fields)}


def _had_fixed_width(name: str, base: Any, sites: Collection[str], from_file: bool) -> bool:
    """Whether the ``sites``, with any that handlers now give, are those of the earlier default."""

    def given(site: str) -> bool:
        return site in sites or compat.substituted(site) is not None

    earlier = _with_parts_from("earlier_default", base)
    if earlier is base or not (from_file or given(f"{name}_weights")):
        return False
    then = _sites(name, earlier)
    return (from_file or all(map(given, then))) and not any(map(given, _sites(name, base) - then))


def as_substituted(name: str, process: Process) -> Process:
    """The process of any draws that NumPyro's tools, such as ``Predictive``, are substituting."""
    if _had_fixed_width(name, process.base, (), from_file=False):
        return process.replace(base=_with_parts_from("earlier_default", process.base))
    return process


class AsStored(Messenger):
    """Gives each measure the base that it had when these ``sites`` were fitted.

    :param from_file: whether the sites are surely all that were fitted. A user may have left some
        out of a dict of draws, which must therefore show every site of the earlier default.
    :param sheared: false for statistics that were never sheared.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        sites: Collection[str],
        from_file: bool = True,
        sheared: bool = True,
    ) -> None:
        self.sites, self.from_file, self.sheared = frozenset(sites), from_file, sheared
        self.fixed_width: dict[str, bool] = {}  # by measure, found at its first message
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "measure":
            return
        name, base = msg["name"], msg["process"].base
        if name not in self.fixed_width:
            self.fixed_width[name] = _had_fixed_width(name, base, self.sites, self.from_file)
        if self.fixed_width[name]:
            base = _with_parts_from("earlier_default", base)
        if not self.sheared:
            base = _with_parts_from("unsheared", base)
        if base is not msg["process"].base:
            msg["process"] = msg["process"].replace(base=base)


def as_in_variational_file(model: Callable[..., object], keys: Collection[str]) -> AsStored:
    """The model of the variational fit whose file has these keys."""
    sites = [key.split(":", 2)[-1].removeprefix("loc:") for key in keys]
    return AsStored(model, sites, sheared=any(key.endswith("inverse_shear") for key in keys))
