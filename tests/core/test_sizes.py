"""What would not fit is refused at once, and the rest is worked through in pieces."""

import os

import jax
import numpy as np
import numpyro
import pytest
from helpers import KEY, NORMAL, mixture_model, prior_draws, two_bumps, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines import pieces
from numpyro_bnp.posterior import labelling
from numpyro_bnp.runtime.compiled import jit

Y = two_bumps(30)
pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


@pytest.fixture(autouse=True)
def sixteen_gigabytes(monkeypatch):
    sysconf = os.sysconf
    pages = 16 * 10**9 // sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda n: pages if n == "SC_PHYS_PAGES" else sysconf(n))


def many_groups(y, count=100_000):
    G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 30)
    with numpyro.plate("groups", count):
        H = bnp.measure("H", bnp.DirichletProcess(1.0, G))
    numpyro.sample("y", bnp.Mixture(H[np.arange(len(y)) % 2]), obs=y)


@pytest.mark.parametrize("chains", [(), (2,)])
def test_gibbs_warns_of_draws_that_few_would_fit(chains):
    keys = jax.random.split(KEY, chains)
    with pytest.warns(UserWarning, match=r"0.036 GB.*only 222 of.*'~z.H_raw_weights'"):
        bnp.AutoGibbs(many_groups).init(keys, 10, None, (Y,), {})


def test_fit_refuses_draws_that_would_not_fit():
    with pytest.raises(ValueError, match="needs [0-9.,]+ GB, which is over half of the 16.0 GB"):
        bnp.fit(KEY, many_groups, Y)


def test_other_calls_refuse_draws_that_would_not_fit():
    with pytest.raises(ValueError, match="Drawing the groups 1,000 times needs 38.3 GB"):
        bnp.sample_local(KEY, many_groups, prior_draws(many_groups, Y, 2, size=1000), Y)
    result = vi(mixture_model(truncation=1, concentration=1.0), Y, steps=1)
    with pytest.raises(ValueError, match="1,000,000,000 draws needs 20.0 GB.*num_samples"):
        result.sample_posterior(KEY, 10**9)


def test_pieces_and_compact_labels_give_the_same_answer(monkeypatch):
    model = mixture_model(truncation=4)
    samples = prior_draws(model, Y, size=23)
    whole = bnp.clusters(KEY, model, samples, Y)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    monkeypatch.setattr(labelling, "_MANY_LABELS", 0)
    parts = bnp.clusters(KEY, model, samples, Y)
    assert parts.draws.dtype == np.int8 and (parts.draws == whole.draws).all()
    assert (parts.labels == whole.labels).all()
    assert_allclose(parts.weights, whole.weights, rtol=1e-5)


def test_scratch_memory_counts_for_each_call_that_runs_at_once():
    def spread(x):
        return jax.numpy.sort(x[:, None] * x, axis=None)[::100_000]

    x = jax.ShapeDtypeStruct((30_000,), np.float32)  # the products take 3.6 GB
    jit(spread).compile_ahead(x).result()
    with pytest.raises(ValueError, match="scratch memory, needs [0-9.]+ GB.*number of chains"):
        jit(spread, copies=4).compile_ahead(x).result()
