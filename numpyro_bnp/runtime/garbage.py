"""When the garbage of tracing is collected."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collected_afterwards() -> Iterator[None]:
    """Look for cycles of garbage once, at the end, and only among the objects made since the start.

    Tracing makes millions of objects, and looking sooner wastes a tenth of its time. Looking later
    would be wrong. JAX reuses its float32 copy of a NumPy array for as long as anything holds that,
    and a dead trace does. A change that the user then made in place would be missed.
    """
    is_outermost = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if is_outermost:
            gc.collect(0)
            gc.enable()
