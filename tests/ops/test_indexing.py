"""A branch that survives vmap."""

import jax
import numpy as np
import pytest

from numpyro_bnp.ops import indexing


@pytest.mark.parametrize("flags", [[[False, False]], [[False, False], [False, True]]])
def test_a_cond_on_any_in_batch_takes_one_branch(flags):
    def branch(flag):
        return jax.lax.cond(indexing.any_in_batch(flag), lambda: 1, lambda: 0)

    nested, flags = jax.vmap(jax.vmap(branch)), np.array(flags)
    assert (nested(flags) == flags.any()).all() and "cond" in str(jax.make_jaxpr(nested)(flags))
    assert branch(flags[-1, -1]) == flags.any()
