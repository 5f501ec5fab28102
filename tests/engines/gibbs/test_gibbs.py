"""``AutoGibbs`` as users meet it: its plan, its mixing and its place among NumPyro's kernels."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    KEY,
    NORMAL,
    ROOT,
    assert_mean,
    blobs,
    fit,
    mixture_model,
    same_partition,
    two_bumps,
)
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam

import numpyro_bnp as bnp
from numpyro_bnp.engines.gibbs.plan import Plan
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.tracing.analysis import analyse

Y = two_bumps(40)
slow = pytest.mark.slow


def model(y, extra=None, scale=None):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    G = bnp.measure("G", bnp.DirichletProcess(alpha, NORMAL), 12)
    with numpyro.plate("data", len(y)), handlers.scale(scale=scale or 1.0):
        numpyro.sample("y", bnp.Mixture(G), obs=y)
    if extra:
        extra(G)


def quick(model, **kwargs):
    """Without split-merge, which takes half of the compilation."""
    return bnp.AutoGibbs(model, split_merge=0, **kwargs)


ATOMS = {"G_raw_loc", "G_raw_scale"}


@pytest.mark.parametrize(
    "wrapped, kwargs, nuts",
    [
        (model, {}, set()),
        (model, {"extra": lambda G: numpyro.deterministic("mean", G.integrate()["loc"])}, set()),
        (model, {"extra": lambda G: numpyro.factor("f", G.weights[0])}, {"alpha", "G_sticks"}),
        (
            model,
            {"extra": lambda G: numpyro.sample("z", dist.Normal(G.atoms["loc"][0]), obs=1.0)},
            ATOMS,
        ),
        (
            model,
            {"extra": lambda G: numpyro.sample("z", bnp.Mixture(G), obs=G.atoms["loc"][:2])},
            ATOMS,
        ),
        (model, {"scale": 0.5}, {"alpha", "G_sticks", *ATOMS}),
        (handlers.condition(model, {"G_raw_scale": np.zeros(12)}), {}, {"G_raw_loc"}),
        (handlers.substitute(model, {"G_loc": np.zeros(12)}), {}, ATOMS),
        (
            handlers.reparam(model, {"G_raw_loc": LocScaleReparam(0)}),
            {},
            {"G_raw_scale", "G_raw_loc_decentered"},
        ),
        (bnp.handlers.fix(model, "G", weights=[0.5, 0.5]), {}, {"alpha"}),
        (handlers.scope(bnp.handlers.instantiate(model), "s"), {}, set()),
    ],
)
def test_only_what_nothing_else_reads_is_conjugate(wrapped, kwargs, nuts):
    structure = analyse(Program(wrapped, (Y,), kwargs))
    assert set(Plan.make(structure, bnp.AutoGibbs(wrapped)._settings).nuts) == nuts


def test_plan_progress_bar_resuming_and_pickling(capsys, monkeypatch):
    for variable in "CI", "PYTEST_XDIST_WORKER":
        monkeypatch.delenv(variable, raising=False)
    mcmc = MCMC(quick(model), num_warmup=20, num_samples=30)
    mcmc.run(KEY, Y, extra_fields=["labels.y", "accepted.G_order"])
    out, err = capsys.readouterr()
    assert all(name in out for name in ("alpha", "G_sticks", "G_raw_loc", "labels of y"))
    assert "clusters" in err and mcmc.get_extra_fields()["labels.y"].shape == (30, 40)
    mcmc.print_summary()
    mcmc.post_warmup_state = mcmc.last_state
    copy = pickle.loads(pickle.dumps(mcmc))
    for chain in mcmc, copy:
        chain.run(jax.random.key(1), Y)
    assert copy.last_state.i == 80
    assert_allclose(copy.get_samples()["G_loc"], mcmc.get_samples()["G_loc"])


@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel", jax.vmap])
@slow
def test_chain_methods(method):
    kernel = bnp.AutoGibbs(model) if method == "vectorized" else quick(model)
    options = {"num_chains": 3, "chain_method": method}
    samples = fit(kernel, Y, warmup=50, draws=50, options=options).get_samples(group_by_chain=True)
    assert samples["G_loc"].shape == (3, 50, 12) and len(np.unique(samples["alpha"][:, -1])) == 3
    square = (samples["G_weights"] * samples["G_loc"] ** 2).sum(-1)
    assert_allclose(np.median(square, 1), 9, atol=2)


@slow
def test_traced_arguments_are_not_stale():
    mcmc = fit(quick(model), Y, options={"jit_model_args": True})
    mcmc.run(KEY, Y + 3)
    samples = mcmc.get_samples()
    assert_allclose(np.median((samples["G_weights"] * samples["G_loc"]).sum(-1)), 3, atol=0.4)


def test_a_new_run_sees_what_has_changed_in_place():
    y, shift = np.zeros(1), np.zeros(1)

    def located(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()) + shift), obs=y)

    def update(key, sites):
        return sites["y"][0] - shift[0]

    options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(quick(located, updates={"x": update}), num_warmup=0, num_samples=1, **options)
    for value, offset, edition in (0, 0, 0), (0, 0, 0), (3, 0, 1), (3, 1, 2):
        y[0], shift[0] = value, offset
        mcmc.run(KEY, y)
        assert_allclose(mcmc.get_samples()["x"], value - offset)
        assert mcmc.last_state.edition.number == edition


def test_the_chains_of_a_model_that_is_random_in_itself_share_an_edition():
    rng = np.random.default_rng(0)
    kernel = quick(lambda: numpyro.sample("x", dist.Normal(rng.random())))
    assert kernel.init(KEY, 0).edition == kernel.init(KEY, 0).edition


def test_a_single_cluster_of_999_gets_its_weight_from_pandas_input():
    y = pd.Series(np.zeros(999, int))
    known = bnp.handlers.instantiate(mixture_model(concentration=1.0))
    samples = fit(
        quick(handlers.condition(known, {"y_labels": [0] * 999})), y, draws=2000
    ).get_samples()
    assert_mean(samples["G_weights"][:, 0], 1000 / 1001)


def test_explicit_labels_come_back_as_draws():
    z = fit(quick(bnp.handlers.instantiate(model)), Y.tolist()).get_samples()["y_labels"]
    assert z.shape == (200, 40) and (z[:, 0] != z[:, 1]).mean() > 0.95


def shifted(y):
    shift = numpyro.sample("shift", dist.Normal())
    numpyro.sample("reading", dist.Normal(shift), obs=2.0)
    model(y)


def test_a_users_own_update():
    def update(key, sites):
        assert sites["y_labels"].shape == (40,)
        return sites["reading"] / 2 + jax.random.normal(key) / 2**0.5

    kernel = quick(shifted, updates={"shift": update})
    assert_mean(fit(kernel, Y, draws=2000).get_samples()["shift"], 1.0)
    assert not kernel.plan.nuts


@pytest.mark.skipif(not hasattr(numpyro.infer, "Gibbs"), reason="needs NumPyro 0.22")
@slow
def test_as_a_block_of_numpyros_gibbs():
    composite = numpyro.infer.Gibbs([(NUTS(model), ["alpha"]), (quick(model), None)])
    ours, theirs = (
        fit(k, Y, warmup=300, draws=6000).get_samples() for k in (quick(model), composite)
    )
    assert ours.keys() == theirs.keys()
    assert_mean(theirs["alpha"] - ours["alpha"], 0)


@pytest.mark.parametrize("start", [1, 50])
@slow
def test_finds_twenty_clusters_in_ten_dimensions(start):
    y, truth = blobs(4000)
    kernel = bnp.AutoGibbs(
        mixture_model(bnp.families.MultivariateNormal.from_data(y), 50), init_clusters=start
    )
    assert same_partition(fit(kernel, y, warmup=300, draws=10).last_state.labels["y"], truth)


@slow
def test_tight_clusters_far_apart():
    truth = np.arange(6000) % 3
    y = np.random.default_rng(0).normal(np.array([[0, 0], [1e4, 1e4], [1e4 + 12, 1e4]])[truth])
    base = bnp.families.MultivariateNormal([0, 0], 1e-8, 5, np.eye(2))
    mcmc = fit(bnp.AutoGibbs(mixture_model(base, concentration=1.0)), y, warmup=200, draws=1)
    labels, tril = mcmc.last_state.labels["y"], mcmc.last_state.z["G_scale_tril"]
    assert same_partition(labels, truth)
    assert_allclose(tril[labels[:3]], np.tile(np.eye(2), (3, 1, 1)), atol=0.1)


@slow
def test_float64_resolves_what_float32_cannot(x64):
    y = 1e9 + Y
    samples = fit(bnp.AutoGibbs(mixture_model(bnp.families.Normal.from_data(y))), y).get_samples()
    assert samples["G_loc"].dtype == jnp.float64
    heaviest = np.take_along_axis(samples["G_loc"], samples["G_weights"].argmax(1)[:, None], 1)
    assert_allclose(np.median(abs(heaviest - 1e9)), 3, atol=0.3)


@slow
def test_the_same_key_gives_the_same_draws_in_another_process():
    code = "from engines.gibbs.test_gibbs import *\n"
    code += "print(fit(quick(model), Y).get_samples()['G_loc'][-1].tolist())"
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tests") for _ in "ab"]
    assert runs[0] == runs[1] and b"[" in runs[0]


@slow
def test_a_sweep_lowers_for_cuda_and_holds_no_rows_by_atoms_array():
    y = blobs(200)[0]
    kernel = bnp.AutoGibbs(mixture_model(bnp.families.MultivariateNormal.from_data(y), 50))
    big = jax.ShapeDtypeStruct((2_000_000, 10), jnp.float32)
    state = jax.eval_shape(lambda y: kernel.init(KEY, 10, None, (y,), {}), big)
    sweep = jax.jit(lambda state, y: kernel.sample(state, (y,), {})).trace(state, big)
    assert "callback" not in sweep.lower(lowering_platforms=("cuda",)).as_text()
    assert sweep.lower().compile().memory_analysis().temp_size_in_bytes < 2_000_000 * 50 * 4 / 2


@slow
def test_a_second_run_finds_its_programs_in_the_cache_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    code, stored = "from engines.gibbs.test_gibbs import *; fit(quick(model), Y)", []
    for _ in "ab":
        subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True)
        stored.append(set(tmp_path.iterdir()))
    assert stored[0] and stored[0] == stored[1]
