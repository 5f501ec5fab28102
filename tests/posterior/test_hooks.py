"""The answers that know no model serve each model through the hooks of its term."""

import sys

import numpy as np
import numpyro
import pytest
from helpers import KEY, NORMAL, prior_draws
from numpy.testing import assert_allclose
from released import KINDS

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.posterior.draws import Draws
from numpyro_bnp.posterior.gathering import gather

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")


def gathered(model, samples):
    by_chain = {name: x[None] for name, x in samples.items()}
    return gather(Draws(Program(model), by_chain), KEY, log_likelihood=True)


def semi_markov():
    G = bnp.measure("G", bnp.DirichletProcess(1.0, NORMAL), 4)
    P = bnp.measure("P", bnp.MarkovTransitions(1.0, G))
    durations = bnp.poisson_durations("D", P, 3.0)
    law = bnp.HiddenSemiMarkov(P, durations, num_steps=6, max_duration=6)
    numpyro.sample("y", law, obs=np.arange(6.0))


@pytest.mark.parametrize(
    ("model", "site", "root"),
    [
        (KINDS["nested_shared"], "y", "G"),
        (KINDS["nested"], "y_groups", "Q"),
        (semi_markov, "y", "G"),
    ],
)
def test_one_key_gives_every_answer_the_same_labels(model, site, root):
    samples = prior_draws(model)
    labels = np.asarray(bnp.sample_assignments(KEY, model, samples)[site])
    assert (bnp.clusters(KEY, model, samples, site=site).draws == labels).all()
    counts = gathered(model, samples).groups["posterior"][f"{root}_num_clusters"]
    assert counts[0].tolist() == [len(set(draw)) for draw in labels.tolist()]


def test_a_term_names_its_axes_and_its_sites_by_atom():
    nested = gathered(KINDS["nested"], prior_draws(KINDS["nested"]))
    assert nested.likelihood_dims == {"y": ["y_group"]}
    assert nested.groups["log_likelihood"]["y"].shape == (1, 5, 2)
    samples = prior_draws(semi_markov)
    found = gathered(semi_markov, samples)
    assert found.dims["y"] == ["y_step"]
    assert "D_mean" in samples and not any(x.startswith("D_") for x in found.groups["posterior"])
    steps = bnp.step_log_likelihood(semi_markov, samples)["y"]
    assert_allclose(found.groups["log_likelihood"]["y"][0], steps, rtol=1e-4)


def test_genotypes_have_labels_but_no_rows_to_cluster_or_impute():
    def model():
        G = bnp.measure("G", bnp.DirichletProcess(1.0, bnp.families.Bernoulli([1, 1], [1, 1])), 4)
        with numpyro.plate("people", 3):
            numpyro.sample("y", bnp.Genotype(G), obs=np.array([[1, 0], [2, 1], [0, 1]]))

    samples = prior_draws(model)
    assert bnp.sample_assignments(KEY, model, samples)["y"].shape == (5, 3, 2)
    assert (bnp.phase(KEY, model, samples).genotypes == [[1, 0], [2, 1], [0, 1]]).all()
    for answer in bnp.clusters, bnp.impute:
        with pytest.raises(ValueError, match="Mixture, HiddenMarkov or NestedMixture site"):
            answer(KEY, model, samples)


def test_the_topics_of_roots_in_a_plate_are_counted_apart():
    topics = np.array([np.eye(3), np.eye(3)[::-1]])
    counts, corpus = np.array([[5, 0, 0], [0, 4, 2], [0, 3, 0]]), np.array([0, 1, 1])

    def model():
        with numpyro.plate("corpora", 2):
            G = bnp.measure("G", bnp.DirichletProcess(5.0, bnp.families.Categorical([1] * 3)), 3)
        with numpyro.plate("documents", 3):
            numpyro.sample("y", bnp.BagOfWords(G[corpus]), obs=counts)

    fixed = bnp.handlers.fix(model, "G", atoms={"probs": topics})
    found = gathered(fixed, prior_draws(fixed)).groups["posterior"]["G_num_topics"]
    assert found.shape == (1, 5, 2) and (found == [1, 2]).all()


def test_a_warning_points_at_the_call():
    model = KINDS["kernel"]
    frozen = {name: np.repeat(x, 20, 0) for name, x in prior_draws(model, size=1).items()}
    with pytest.warns(UserWarning, match="never move") as caught:
        bnp.predictive(model, frozen)
    assert caught[0].filename == __file__ or sys.version_info < (3, 12)
