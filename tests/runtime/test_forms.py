"""Objects that could be traced differently never share a form."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import numpyro_bnp as bnp
from numpyro_bnp.engines.tracing.staging import Staged
from numpyro_bnp.ops.special import log_rising
from numpyro_bnp.runtime import forms
from numpyro_bnp.runtime.policy import precise


def staged(fn):
    return Staged.of(fn, jnp.zeros(3)).code


def different_things():
    return [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, None, (), ((), ()), (((),),)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, np.ones(2), np.ones(3), np.ones(2, int)),
        *(np.float32(1), np.float32, jnp.sum, jnp.prod, jnp.add, jnp.subtract),
        *(partial(log_rising, 1), partial(log_rising, 2), precise(jnp.sum), precise(jnp.prod)),
        *(dist.Normal(0, 1), dist.Normal(1, 1), dist.Cauchy(0, 1), dist.Normal(0, 1).expand([2])),
        *(dist.constraints.real, dist.constraints.positive, dist.constraints.interval(0, 3)),
        *(bnp.families.Normal, bnp.families.Poisson),
        *map(jax.tree.structure, [(0, 0), [0, 0], {"a": 0}, {"b": 0}, dist.Normal(0, 1)]),
        *map(staged, [jnp.sin, jnp.cos, lambda x: x + 1, lambda x: x + 2, lambda x: x[1:]]),
        *map(staged, [lambda x: x[:2], lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x]),
        *(staged(jax.jit(lambda x, c=c: c * x)) for c in (3.0, 4.0, np.ones(3), np.zeros(3))),
        *(staged(jax.jit(lambda x, c=c: x[:, None] * c)) for c in (np.ones(99), np.zeros(99))),
        *map(staged, [jax.nn.relu, jax.nn.softplus]),
    ]


def test_a_form_tells_things_apart_and_knows_them_again():
    found = [*map(forms.digest, different_things())]
    assert None not in found and len(set(found)) == len(found)
    assert found == [*map(forms.digest, different_things())]


def test_the_numbers_of_a_staged_function_are_no_part_of_its_form():
    three, four = (forms.digest(staged(lambda x, c=c: c * x)) for c in (3.0, 4.0))
    assert three == four is not None


@dataclass
class Own:
    pass


class OwnLaw(dist.Normal):
    pass


@jax.custom_jvp
def own_rule(x):
    return x


own_rule.defjvps(lambda tangent, result, x: 2 * tangent)


@pytest.mark.parametrize(
    "make",
    [
        lambda: staged,
        lambda: precise(staged),
        lambda: Own,
        Own,
        OwnLaw,
        object,
        lambda: np.ones(100),
        lambda: jax.jit(staged),
        lambda: staged(own_rule),
        lambda: staged(lambda x: jax.pure_callback(lambda x: x, x, x)),
    ],
)
def test_what_a_user_can_change_has_no_form(make):
    assert forms.digest({"deep": [make()]}) is None
