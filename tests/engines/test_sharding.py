"""Rows shared out among three devices give the same posterior, and are never gathered."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_mean,
    assert_partitions,
    blobs,
    exact_partitions,
    fit,
    franchise_prior,
    mixture_model,
    student_marginal,
    two_bumps,
    vi,
)
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.variational.batches import Batch
from numpyro_bnp.engines.variational.steps import Pace
from numpyro_bnp.ops import devices

slow = pytest.mark.slow
RNG = np.random.default_rng(0)


def hdp(y, group):
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 3)
    with numpyro.plate("groups", 2):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, G0))
    with numpyro.plate("data", len(y)):
        numpyro.sample("y", bnp.Mixture(G[group]), obs=y)


def topics(counts, size=8):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    base = bnp.families.Categorical(np.full(counts.shape[1], 0.5))
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, base), size)
    with numpyro.plate("docs", len(counts)):
        G = bnp.measure("G", bnp.DirichletProcess(alpha, G0))
        numpyro.sample("y", bnp.BagOfWords(G), obs=counts)


def chain(y, lengths, size=6):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), size)
    P = bnp.measure("P", bnp.MarkovTransitions(alpha, G0, 1.0))
    with numpyro.plate("sequences", len(y)):
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=y.shape[1], lengths=lengths), obs=y)


def regression(y, x):
    slope = numpyro.sample("slope", dist.Normal())
    G = bnp.measure("G", bnp.DirichletProcess(1.0, dist.Normal(0, 2)), 3)
    kernel = lambda atom, x: dist.Normal(atom + slope * x)  # noqa: E731
    numpyro.sample("y", bnp.Mixture(G, kernel, covariates=x), obs=y)
    numpyro.sample("x", dist.Normal(slope), obs=x)


def test_shards_give_back_their_rows():
    y, counts = RNG.normal(size=(7, 2)).astype(np.float32), RNG.poisson(0.5, (4, 9))
    assert bnp.shard(y).sizes == (3, 3, 1)
    assert_array_equal(bnp.shard(y), y)
    assert_array_equal(bnp.shard(y).sample(), y)
    assert_array_equal(bnp.shard(sparse.csr_array(counts)).local().tocsr().toarray(), counts)


def check_enumeration():
    y, group = np.array([-2.0, -1.2, 0.1, 1.5, 2.2]), np.array([0, 1, 0, 1, 1])
    kernel = bnp.AutoGibbs(hdp, split_merge=1)
    mcmc = fit(kernel, bnp.shard(y), group, draws=10_000, extra_fields=["labels.y"])
    prior = franchise_prior(3, 1.0, 0.0, [(2.0, group)])
    exact = exact_partitions(5, 3, prior, lambda block: student_marginal(y[block]))[0]
    assert_partitions(np.asarray(mcmc.get_extra_fields()["labels.y"])[:, :5], exact)


@slow
@pytest.mark.core
def test_gibbs_on_uneven_shards_matches_enumeration():
    check_enumeration()


@slow
def test_enumeration_catches_devices_that_share_their_draws(monkeypatch):
    monkeypatch.setattr(devices, "own", lambda key: key)
    with pytest.raises(AssertionError, match="z scores"):
        check_enumeration()


SMALL = {
    "topics": (topics, sparse.csr_array([[3, 0, 1], [0, 4, 0], [2, 1, 0], [0, 3, 3]]), 3),
    "chain": (
        chain,
        np.array([[-2, -2, 2], [2, 2, -1], [0, 2, 2], [-2, 2, -2.0]]),
        [3, 2, 3, 3],
        3,
    ),
    "regression": (regression, np.array([-3, 2, 4, 0.0]), np.array([-1, 0, 2, 1.0])),
}


@slow
@pytest.mark.parametrize("name", SMALL)
def test_gibbs_agrees_with_one_device(name):
    model, y, *rest = SMALL[name]

    def features(y):
        s = fit(bnp.AutoGibbs(model, split_merge=1), y, *rest, draws=8000).get_samples()
        weights, scalar = s.get("G0_weights", s.get("G_weights")), s.get("alpha", s.get("slope"))
        atoms = s["G0_probs"][..., 1] if name == "topics" else s.get("G0_loc", s.get("G_atoms"))
        return np.tanh(np.c_[scalar, (weights**2).sum(1), (weights * atoms).sum(1)])

    differences = features(bnp.shard(y)) - features(bnp.as_counts(y) if name == "topics" else y)
    assert_mean(differences, 0)


@slow
def test_a_sharded_chain_continues_from_a_saved_draw(tmp_path):
    y, model = bnp.shard(two_bumps(100)), mixture_model()
    first = fit(bnp.AutoGibbs(model), y).get_samples()
    np.savez(tmp_path / "last.npz", **{name: x[-1] for name, x in first.items()})
    saved = dict(np.load(tmp_path / "last.npz"))
    state = bnp.AutoGibbs(model).init(KEY, 0, saved, (y,), {})
    assert_allclose(state.z["G_loc"], saved["G_loc"], rtol=1e-6)
    labels = np.asarray(state.labels["y"])[:100]
    assert ((saved["G_loc"][labels] > 0) == (np.arange(100) % 2)).all()


def corpus(size):
    mixes = RNG.dirichlet(np.full(3, 0.2), size) @ np.kron(np.eye(3), np.full(10, 0.1))
    return sparse.csr_array(RNG.multinomial(40, mixes))


def large(name):
    if name == "mixture":
        y = blobs(30_001, 4, 2)[0]
        return mixture_model(bnp.families.MultivariateNormal.from_data(y), 8), y
    if name == "topics":
        return topics, bnp.as_counts(corpus(6001))
    return chain, two_bumps(301 * 100).reshape(301, 100), RNG.integers(50, 101, 301)


def most_exchanged(text):
    """The most numbers that one collective operation of a compiled program holds."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf" = (.*?) (?:{kinds})(?:-start)?\(", text)
    shapes = (re.findall(r"\[([\d,]*)\]", result) for result in results)
    return max(sum(np.prod([int(n or 1) for n in s.split(",")]) for s in found) for found in shapes)


@slow
@pytest.mark.parametrize("name", ["mixture", "topics", "chain"])
def test_only_counts_and_statistics_cross(name):
    model, y, *rest = large(name)
    args, kernel = (bnp.shard(y), *rest), bnp.AutoGibbs(model)
    state = kernel.init(KEY, 10, None, args, {})
    sweep = jax.jit(lambda state: kernel.sample(state, args, {})).lower(state).compile()
    stepper = bnp.NaturalSVI(model)._prepare(Program(model, args, {}))
    batch = stepper.prepare(Batch())
    inputs = stepper._step_arguments(stepper.blank(batch), batch, Pace(KEY))
    step = stepper._step.lower(*inputs).compile()
    assert most_exchanged(sweep.as_text()) < 500 > most_exchanged(step.as_text())


@slow
@pytest.mark.parametrize("name", ["mixture", "topics", "chain"])
@pytest.mark.parametrize("batch_size", [None, 128])
def test_natural_svi_agrees_with_one_device(name, batch_size):
    model, y, *rest = large(name)
    fits = [vi(model, x, *rest, steps=100, batch_size=batch_size) for x in (y, bnp.shard(y))]
    root = "G" if name == "mixture" else "G0"
    one, three = (np.sort(f.counts[root]) / f.counts[root].sum() for f in fits)
    assert_allclose(three, one, atol=0.02)
    assert_allclose(*(f.counts[root].sum() for f in fits), rtol=0.02)
    assert fits[0].sample_posterior(KEY, 2).keys() == fits[1].sample_posterior(KEY, 2).keys()


@slow
def test_a_sharded_jax_array_takes_the_same_steps_gradients_included():
    x = RNG.normal(size=300)
    y, mesh = two_bumps(300) + x, jax.make_mesh((3,), ("rows",))
    start = vi(regression, y, x, steps=0)
    engine, options = bnp.NaturalSVI(regression, moves=False), {"init_state": start}
    sharded = jax.device_put(y, NamedSharding(mesh, PartitionSpec("rows")))
    one, three = (engine.run(KEY, 20, data, x, **options) for data in (y, sharded))
    assert_allclose(three.losses, one.losses, rtol=1e-4)


@pytest.mark.parametrize("kind", ["shards", "array"])
def test_answers_read_sharded_rows_and_dicts_of_them(kind):
    y, model, mesh = two_bumps(30), mixture_model(), jax.make_mesh((3,), ("rows",))
    draws = numpyro.infer.Predictive(model, num_samples=4)(KEY, y)
    by_row = NamedSharding(mesh, PartitionSpec("rows"))
    rows = bnp.shard(y) if kind == "shards" else jax.device_put(y, by_row)
    draws = jax.device_put(draws, NamedSharding(bnp.shard(y).mesh, PartitionSpec()))
    found = bnp.sample_assignments(KEY, lambda data: model(data["y"]), draws, {"y": rows})
    assert_array_equal(found["y"], bnp.sample_assignments(KEY, model, draws, y)["y"])


@pytest.mark.parametrize("engine", [vi, lambda model, y: fit(bnp.AutoGibbs(model), y)])
def test_an_outer_mesh_is_refused(engine):
    with jax.set_mesh(jax.make_mesh((3,), ("rows",))):
        y = jax.device_put(two_bumps(30), PartitionSpec("rows"))
        with pytest.raises(ValueError, match=r"with jax.set_mesh\(None\)"):
            engine(mixture_model(), y)


@slow
def test_an_outer_mesh_can_be_set_aside():
    model = mixture_model()
    with jax.set_mesh(jax.make_mesh((3,), ("rows",))):
        y = jax.device_put(two_bumps(300), PartitionSpec("rows"))
        with jax.set_mesh(None):
            draws = (
                fit(bnp.AutoGibbs(model), y).get_samples(),
                vi(model, y).sample_posterior(KEY, 99),
            )
            for samples in draws:
                assert_array_equal(bnp.clusters(KEY, model, samples, y).sizes, [150, 150])


def test_models_that_are_not_row_by_row_are_refused():
    def model(y, kind):
        G = bnp.measure("G", bnp.DirichletProcess(len(y) if kind == "prior" else 1, NORMAL), 2)
        if kind == "latent":
            numpyro.sample("z", dist.Normal().expand([len(y)]))
        numpyro.sample("y", bnp.Mixture(G), obs=y - jnp.mean(y) * (kind == "centred"))

    y = bnp.shard(np.arange(30.0))
    for kind, message in [
        ("prior", "'G_sticks' does not follow the sharded rows"),
        ("centred", "'y' does not follow the sharded rows"),
        ("latent", "'z' is latent or recorded for each row"),
    ]:
        with pytest.raises(ValueError, match=message):
            bnp.NaturalSVI(model).run(KEY, 1, y, kind)
    with pytest.raises(ValueError, match="need the same rows"):
        bnp.NaturalSVI(hdp).run(KEY, 1, y, bnp.shard(np.zeros(7, int)))
