"""Making a method of a fit from a function of ``([rng_key,] model, samples, *args)``.

The method takes its signature and its docstring from the function, so the two cannot drift apart.
"""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar, cast

import numpy as np
from jax import Array, random
from numpyro.util import is_prng_key

from numpyro_bnp.types import Key

T = TypeVar("T")

_OWN_FIELDS = """
:param key: a random key, such as ``jax.random.key(0)``. The default is a fixed key.
:param num_draws: use at most this many of the fit's draws, to save time or memory. Those of chains
    are evenly spaced. By default all are used.
"""


def key_and_rest(key: Key | None, args: tuple[Any, ...]) -> tuple[Key, tuple[object, ...]]:
    """A method's key and the model's arguments. The key may come first, as in the functions."""
    if key is None and args and isinstance(args[0], Array | np.ndarray) and is_prng_key(args[0]):
        return cast(Key, args[0]), args[1:]
    return random.key(0) if key is None else key, args


def _signature(function: Callable[..., object]) -> inspect.Signature:
    """The function's, with ``self`` for what a fit knows, and with ``key`` and ``num_draws``."""
    signature = inspect.signature(function)
    *kept, kwargs = (
        x for x in signature.parameters.values() if x.name not in ("rng_key", "model", "samples")
    )
    names = ["key", "num_draws"] if "rng_key" in signature.parameters else ["num_draws"]
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    fit = Parameter("self", Parameter.POSITIONAL_ONLY)
    return signature.replace(parameters=[fit, *kept, *added, kwargs])


def _docstring(function: Callable[..., object], signature: inspect.Signature) -> str | None:
    """The function's summary, a link to the rest, and its words on the method's parameters."""
    if (text := inspect.getdoc(function)) is None:  # under python -OO
        return None
    found = re.finditer(r"^:(?:param )?(\w+):.*(?:\n +.*)*", text + _OWN_FIELDS, re.MULTILINE)
    fields = {match[1]: match[0] for match in found}
    fields["args"] += "\n    With no arguments for the model, those that were fitted are used."
    listed = "\n".join(fields[name] for name in [*signature.parameters, "return"][1:])
    link = f"See :func:`numpyro_bnp.{function.__name__}` for the details."
    return "\n\n".join([text.partition("\n\n")[0], link, listed])


def as_method(
    function: Callable[..., T], answer: Callable[..., T], read: Callable[..., object]
) -> Callable[..., T]:
    """The method that does what ``function`` does.

    :param answer: does the work, as ``answer(draws, [key,] *positional_options, **options)``.
    :param read: gives those ``draws``, as ``read(fit, args, kwargs, num_draws)``.
    """
    signature = _signature(function)
    positional = [x.name for x in signature.parameters.values() if x.kind is x.POSITIONAL_ONLY]

    def method(*given: object, **named: object) -> T:
        bound = signature.bind(*given, **named)
        bound.apply_defaults()
        options = bound.arguments
        fit, *leading = map(options.pop, positional)
        args, kwargs, num_draws = map(options.pop, ("args", "kwargs", "num_draws"))
        if "key" in options:
            key, args = key_and_rest(options.pop("key"), args)
            leading.insert(0, key)
        return answer(read(fit, args, kwargs, num_draws), *leading, **options)

    method.__name__, method.__qualname__ = function.__name__, f"BaseFit.{function.__name__}"
    method.__doc__ = _docstring(function, signature)
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method
