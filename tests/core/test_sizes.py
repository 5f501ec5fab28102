"""What would not fit is refused at once, and the rest is worked through in pieces."""

import os

import numpy as np
import numpyro
import pytest
from helpers import KEY, NORMAL, fit, mixture_model, prior_draws, two_bumps, vi
from numpy.testing import assert_allclose

import numpyro_bnp as bnp
from numpyro_bnp.engines import pieces
from numpyro_bnp.posterior import labelling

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


@pytest.mark.parametrize("options", [{}, {"num_chains": 2, "chain_method": "vectorized"}])
def test_gibbs_refuses_draws_that_would_not_fit(options):
    with pytest.raises(ValueError, match=r"1,000 draws needs 36.0 GB.*'~z.H_raw_weights'"):
        fit(bnp.AutoGibbs(many_groups), Y, draws=1000 // (1 + bool(options)), options=options)


def test_gibbs_refuses_a_huge_truncation_and_too_many_labels():
    with pytest.raises(ValueError, match="GB.*truncation"):
        fit(bnp.AutoGibbs(mixture_model(truncation=10**6)), Y, draws=1000)
    with pytest.raises(ValueError, match="collect no 'labels.y'"):
        fit(
            bnp.AutoGibbs(mixture_model()), two_bumps(10**5), draws=10**5, extra_fields=["labels.y"]
        )


def test_other_calls_refuse_draws_that_would_not_fit():
    with pytest.raises(ValueError, match="Drawing the groups 1,000 times needs 36.0 GB"):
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
