"""Trying a user's kernel on the shapes of its arguments, to learn its support and its params."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from numpyro_bnp.core import censoring
from numpyro_bnp.core.kernels import Kernel, component, fixed_support
from numpyro_bnp.runtime import compat
from numpyro_bnp.types import Message, PyTree, Shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OfOneAtom:
    """A user's function of one atom, and perhaps one row of covariates, with their shapes.

    Knowing the shapes, an engine can trace the function once when it binds the model.
    """

    function: Callable[..., Any]
    _shapes: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})
    _tree: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], atom: PyTree, covariates: PyTree = None) -> Self:
        """``atom`` and ``covariates`` are pytrees of ``ShapeDtypeStruct``."""
        shapes, tree = jax.tree.flatten((atom,) if covariates is None else (atom, covariates))
        return cls(function, tuple(shapes), tree)

    @property
    def arguments(self) -> tuple[PyTree, ...]:
        return jax.tree.unflatten(self._tree, self._shapes)

    def with_function(self, function: Callable[..., Any]) -> Self:
        return replace(self, function=function)

    def __call__(self, *args: PyTree) -> Any:
        return self.function(*args)


class Signature(NamedTuple):
    """What a kernel's distributions have in common."""

    event_shape: Shape
    support: constraints.Constraint
    has_params: bool


class _NoSites(Messenger):
    """Refuses the statements that a kernel cannot make, and notes whether it has params."""

    has_params = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            msg["stop"] = self.has_params = True
        elif msg["type"] in ("sample", "deterministic", "mutable", "measure"):
            raise ValueError(
                f"kernel makes the site {msg['name']!r}. Move it to the model's body, or into the "
                "base if each atom has its own."
            )


class _ParamNames(Messenger):
    """Keeps the messages of params under the kernel's own names, before any scope's prefix."""

    def __init__(self) -> None:
        self.messages: dict[str, Message] = {}
        super().__init__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            self.messages[msg["name"]] = msg


def _call_with(kernel: Kernel, params: dict[str, PyTree], *args: PyTree) -> dist.Distribution:
    with compat.blocked(), handlers.substitute(data=params):
        return kernel(*args)


def with_params(kernel: Kernel, atom: PyTree, covariates: PyTree) -> Kernel:
    """Declare a kernel's params in the model now, and return a kernel that keeps their values.

    A kernel is called again when the site is scored, by which time no handler would answer it.
    """
    names = _ParamNames()
    with compat.HANDLERS_LOCK, names:
        component(kernel, *jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), (atom, covariates)))
    params = {name: msg["value"] for name, msg in names.messages.items()}
    return jax.tree_util.Partial(_call_with, kernel, params)


def signature(kernel: Kernel, atom: PyTree, covariates: PyTree) -> Signature:
    """Try the kernel on the shapes of one atom and one row of covariates."""
    found, sites = [], _NoSites()

    def probe(atom: PyTree, covariates: PyTree) -> None:
        with compat.HANDLERS_LOCK, handlers.seed(rng_seed=0), sites:
            d = component(kernel, atom, covariates)
        if not isinstance(d, dist.Distribution):
            raise ValueError(f"kernel must return a NumPyro distribution, not {type(d).__name__}.")
        if d.batch_shape:
            raise ValueError(
                f"kernel must describe one observation, but has batch shape {d.batch_shape}. Use "
                ".to_event(1) for a vector of features, and covariates= for what varies by row."
            )
        found.append(Signature(tuple(d.event_shape), fixed_support(d), sites.has_params))

    jax.eval_shape(probe, atom, covariates)
    return found[0]


def has_cdf(kernel: Kernel, atom: PyTree, covariates: PyTree) -> bool:
    """Whether each feature has a CDF of its own. The arguments are as for :func:`signature`."""

    def probe(atom: PyTree, covariates: PyTree) -> None:
        law = censoring.by_feature(component(kernel, atom, covariates))
        if law.event_shape:
            raise NotImplementedError
        censoring.log_tails(law, jnp.ones(law.batch_shape))

    try:
        jax.eval_shape(probe, atom, covariates)
    except NotImplementedError:
        return False
    return True
