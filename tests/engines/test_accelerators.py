"""The code that an accelerator would run, forced on a CPU.

Each engine's step lowers for CUDA, with no host callback and no product that TF32 may round.
"""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from engines import test_on_a_device as newer
from engines.gibbs import test_geweke as models
from helpers import KEY, mixture_model, trace

import numpyro_bnp as bnp
from numpyro_bnp.engines import pieces
from numpyro_bnp.engines.gibbs.plan import Plan
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.runner import Steps
from numpyro_bnp.engines.tracing.analysis import analyse
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.steps import Pace
from numpyro_bnp.models.haplotypes.answers import blocks
from numpyro_bnp.models.hmm.chains import prefers_parallel
from numpyro_bnp.models.mixture.gibbs.allocation import deal_in_turn
from numpyro_bnp.runtime import memory, policy
from numpyro_bnp.runtime.policy import precise


def gaussians(y=None):
    mixture_model(bnp.families.MultivariateNormal(np.zeros(2), 1, 4, np.eye(2)))(y, 9000)


def regressions(y=None):
    mixture_model(bnp.families.LinearRegression(np.zeros(2), 1, 2, 1))(y, 5, np.ones((5, 2)))


def lowered(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def accelerator():
    with policy.impose(policy.ACCELERATOR):
        yield


OTHERS = "not_conjugate", "spatial", "inverse_gaussian", "nested", "genotypes"
CASES = [gaussians, models.topics, models.sticky_chain] + [
    pytest.param(model, marks=pytest.mark.slow)
    for model in (regressions, *(getattr(models, name) for name in OTHERS))
]


@pytest.mark.parametrize("model", CASES)
def test_steps_lower_for_cuda(model, accelerator):
    y = np.ones(jax.eval_shape(lambda: trace(model)["y"]["value"]).shape, int)
    stepper = bnp.NaturalSVI(model)._prepare(Program(model, (y,)))
    kernel, batch = bnp.AutoGibbs(model), stepper.prepare(Batch())
    gibbs = kernel._steps(problem := kernel._bind(Program(model, (y,))), 10)
    state = jax.eval_shape(gibbs.init, KEY, problem, {})[0]
    inputs = stepper._step_arguments(stepper.blank(batch), batch, Pace(KEY))
    for text in (
        lowered(precise(gibbs.step), state, problem),
        lowered(stepper._step, *inputs),
    ):
        assert "callback" not in text
        assert not [p for p in re.findall(r"dot_general.*xf32>", text) if "HIGHEST" not in p]


def many_rows(y=None):
    mixture_model(truncation=50)(y, 3000)


@pytest.mark.parametrize(
    "model, on_cpu",
    [
        (many_rows, {"CollapsedSweeps"}),
        (models.three_levels, {"ConjugateSplitMerge"}),
        (newer.logit_sticks, {"EditSticks"}),
        (newer.semi_markov, {"SplitMergeStates"}),
        (models.nested, {"ConjugateSplitMerge"}),
    ],
)
def test_moves_that_go_row_by_row_are_left_to_a_cpu(model, on_cpu):
    y = np.ones(jax.eval_shape(lambda: trace(model)["y"]["value"]).shape)
    structure, settings = analyse(Program(model, (y,))), bnp.AutoGibbs(model)._settings

    def sequential():
        moves = (move for moves in Plan.make(structure, settings).moves.values() for move in moves)
        return {
            type(move).__name__
            for move in moves
            if type(move).__name__ == "CollapsedSweeps"
            or any(getattr(move, flag, False) for flag in ("deals", "lasts"))
            or getattr(move, "dealer", None) is deal_in_turn
        }

    assert sequential() == on_cpu
    with policy.impose(policy.ACCELERATOR):
        assert not sequential()


def test_blocks_of_time_are_chosen_by_cost(accelerator):
    assert prefers_parallel(64, 10_000, 50) and prefers_parallel(1, 10**7, 800)
    assert not any(
        prefers_parallel(*x) for x in [(1, 100, 20), (10_000, 500, 50), (20, 10**4, 800)]
    )


def test_draws_are_taken_in_batches_that_fit(monkeypatch):
    def fn(key, x):
        return jnp.outer(x, x).sum(0) + jax.random.normal(key)

    def apply(fn):
        return pieces.map_in_pieces(fn, KEY, 7, np.arange(70.0).reshape(7, 10), "", "")

    expected = apply(fn)
    monkeypatch.setattr(pieces, "BATCH_BYTES", 1300)
    with policy.impose(policy.ACCELERATOR):
        np.testing.assert_allclose(apply(fn), expected, rtol=1e-6)
        assert "3x10x10xf32" in lowered(lambda: apply(fn))
        apply(lambda key, x: jax.pure_callback(np.sort, x, x))  # which cannot be batched


def test_blocks_of_markers_run_in_batches(accelerator, monkeypatch):
    """Each chain is replaced by one that gives back its window."""

    def model(y, missing):
        numpyro.sample("x", dist.Normal())

    def draw(window, info, problem):
        haplotypes = jnp.broadcast_to(window.genotypes[:, None], (2, 2, 4))
        return blocks._Sampled(haplotypes, {"y": jnp.array(True)}, {})

    steps = Steps(lambda key, problem, window: (window, ()), lambda window, _: (window, ()), draw)
    monkeypatch.setattr(blocks, "_steps", lambda gibbs: steps)
    monkeypatch.setattr(blocks, "_BATCH_BYTES", 3 * 8 * (blocks._BYTES_FOR_A_GENOTYPE + 2))
    y, spans = np.arange(12, dtype=np.int8).reshape(2, 6), [(0, 2), (2, 2), (4, 2), (0, 4), (2, 4)]
    for (start, n), block in zip(
        spans, blocks.sample_blocks(KEY, model, y, spans, 1, 1), strict=True
    ):
        assert block[0] == start and (block[1][0, :, 0] == y[:, start : start + n]).all()


def test_a_request_must_fit_one_device(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10**8})
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device] * 8)
    with pytest.raises(ValueError, match="half of the 0.1 GB"):
        memory.require("It", 10**8, "")
