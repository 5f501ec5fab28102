"""Minimising by Rprop (Riedmiller and Braun 1993).

It reads only the signs of the gradient, and adapts a step size for each coordinate. So it needs no
tuning, whatever the scale of the data.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from numpyro_bnp.ops import devices
from numpyro_bnp.types import PyTree, Scalar

Carry = TypeVar("Carry")


def descend(
    loss: Callable[[PyTree, Carry, Scalar], tuple[Scalar, Carry]],
    position: PyTree,
    carry: Carry,
    num_steps: int,
    first_step: float = 0.1,
    largest_step: float = 1e30,
) -> tuple[PyTree, Carry]:
    """Take ``num_steps`` steps downhill, and return the last position and carry.

    :param loss: from the position, the carry and the step's number to the loss and the next carry.
        With several devices, it is the mean of their losses that falls.
    :param first_step: a step grows by a fifth while its gradient keeps its sign, so this first size
        bears only on speed.
    :param largest_step: by default there is no limit short of overflow.
    """
    rprop = optax.rprop(first_step, max_step_size=largest_step)

    def step(i: Scalar, state: tuple) -> tuple:
        position, carry, memory = state
        slope, carry = jax.grad(loss, has_aux=True)(position, carry, i)
        updates, memory = rprop.update(jax.tree.map(jnp.nan_to_num, devices.mean(slope)), memory)
        return optax.apply_updates(position, updates), carry, memory

    return lax.fori_loop(0, num_steps, step, (position, carry, rprop.init(position)))[:2]
