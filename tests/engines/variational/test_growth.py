"""``NaturalSVI`` raises the truncations that a model leaves open, when it needs to."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, mixture_model, two_bumps, vi
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import SVI, Predictive
from sklearn.metrics import adjusted_rand_score

import numpyro_bnp as bnp
from numpyro_bnp.engines.program import Program
from numpyro_bnp.engines.truncation import raised
from numpyro_bnp.engines.variational import growth
from numpyro_bnp.estimators import DirichletProcessMixture

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::numpyro_bnp.TruncationWarning")
BASE = bnp.families.Normal(0.0, 1e-6, 10.0, 10.0)
MODEL = mixture_model(BASE, None, 5.0)


def in_line(truth, seed=0):
    return np.random.default_rng(seed).normal(20.0 * truth)


def on_grid(truth, gap, seed=0):
    return np.random.default_rng(seed).normal(gap * np.c_[truth // 10, truth % 10])


def sizes(fit, name="G"):
    counts = np.asarray(fit.counts[name])
    return counts[counts > 0.5]


TRUTH = np.arange(60 * 40) % 60
Y = in_line(TRUTH)


@pytest.fixture(scope="module")
def grown():
    return vi(MODEL, Y)


def test_sixty_clusters_outgrow_fifty_atoms(grown):
    assert_allclose(sizes(grown), [40] * 60, atol=0.1)
    assert grown.converged and "raised to 100" in str(grown)


def test_a_grown_fit_loads_under_the_same_program(grown, tmp_path):
    grown.save(path := tmp_path / "fit.npz")
    loaded = bnp.NaturalSVI(MODEL).load(path, Y)
    assert_array_equal(loaded.counts["G"], grown.counts["G"])
    assert str(loaded) == str(grown) and np.load(path)["version"] == 1
    with pytest.raises(ValueError, match="does not match"):
        bnp.NaturalSVI(mixture_model(BASE, 50, 5.0)).load(path, Y)


def test_only_an_open_truncation_with_atoms_to_gain_is_raised():
    def finite(law):
        return lambda: bnp.measure("G", bnp.MixtureOfFiniteMixtures(law, 1.0, BASE))

    def asked(model, *args, binding=1.0):
        return raised(Program(model, args), {"G": binding})

    assert asked(MODEL, Y) == asked(finite(dist.Geometric(0.1))) == {"G": 100}
    assert not asked(MODEL, Y, binding=0.005)
    assert not asked(mixture_model(BASE, 50), Y)
    assert not asked(finite(dist.Binomial(4, 0.5)))


def test_a_crowded_pool_binds_though_its_last_atom_is_empty():
    assert growth.binding(np.array([[9.0] * 49 + [0.0], [9.0] + [0.0] * 49])) == 1
    assert growth.binding(np.array([[9.0] * 30 + [0.0] * 20])) == 0


@slow
def test_what_follows_a_grown_fit_knows_its_truncation(grown):
    assert grown.sample_posterior(KEY, 3)["G_weights"].shape == (3, 100)
    assert adjusted_rand_score(TRUTH, grown.clusters().labels) == 1
    for model in MODEL, grown.model:
        predictive = Predictive(model, guide=grown.guide, params=grown.params, num_samples=2)
        assert predictive(KEY, n=500)["y"].max() > Y.max() - 100
    losses = SVI(grown.model, grown.guide, grown.optim(), grown.elbo).run(KEY, 2, Y).losses
    assert_allclose(losses, grown.losses[-1], rtol=1e-4)


@slow
@pytest.mark.parametrize("batch_size", [None, 500])
def test_a_continued_fit_grows_further(grown, batch_size):
    y = in_line(np.arange(110 * 40) % 110)
    fit = bnp.NaturalSVI(MODEL, batch_size).run(KEY, 30, y, init_state=grown)
    assert len(sizes(fit)) == 110 and fit.counts["G"].shape == (200,)


@slow
def test_restarts_and_streams_grow():
    fit = vi(MODEL, Y, num_restarts=2)
    assert len(sizes(fit)) == 60 and fit.restarts_agree and fit.counts["G"].shape == (100,)
    stream = bnp.Stream(iter(np.split(np.sort(Y), 12)), len(Y))
    assert len(sizes(vi(MODEL, stream))) == 60


@slow
def test_a_given_truncation_is_kept():
    with pytest.warns(bnp.TruncationWarning):
        assert vi(mixture_model(BASE, 50, 5.0), Y).counts["G"].shape == (50,)


def student(atom):
    return dist.StudentT(8, atom)


@slow
@pytest.mark.parametrize("batch_size", [None, 1000])
@pytest.mark.parametrize("conjugate", [True, False])
def test_an_ordinary_fit_does_not_grow(conjugate, batch_size):
    y = 2 * two_bumps(10_000)
    base, kernel = (
        (bnp.families.Normal.from_data(y, width="learn"), None)
        if conjugate
        else (dist.Normal(0, 10), student)
    )
    fit = vi(model := mixture_model(base, None, kernel=kernel), y, batch_size=batch_size)
    assert fit.counts["G"].shape == (50,) and fit.model is model


@slow
def test_atoms_with_no_closed_form_grow():
    fit = vi(mixture_model(dist.Normal(600, 600), None, 5.0, student), Y, steps=300)
    assert_allclose(sizes(fit), [40] * 60, atol=1)


@slow
def test_hierarchies_and_plates_of_measures_grow():
    def hierarchy(y):
        G0 = bnp.measure("G0", bnp.DirichletProcess(10.0, BASE))
        with numpyro.plate("groups", 3):
            G = bnp.measure("G", bnp.DirichletProcess(10.0, G0))
        numpyro.sample("y", bnp.Mixture(G[np.arange(len(y)) % 7 % 3]), obs=y)

    def independent(y):
        with numpyro.plate("groups", 2):
            G = bnp.measure("G", bnp.DirichletProcess(5.0, BASE))
        numpyro.sample("y", bnp.Mixture(G[1 * (np.arange(len(y)) >= len(Y))]), obs=y)

    assert_allclose(sizes(vi(hierarchy, Y), "G0"), [40] * 60, atol=0.1)
    counts = vi(independent, np.r_[Y, in_line(np.arange(200) % 2)]).counts["G"]
    assert (counts > 0.5).sum(1).tolist() == [60, 2]


def keeps_apart(fit):
    """Whether no atom spans two true clusters. One row from the next would add 400 / 60 or more."""
    size, scatter = (np.ravel(fit.params[f"G_auto_statistics_{x}"]) for x in ("size", "scatter"))
    return (scatter[size > 5] / size[size > 5]).max() < 4


@slow
@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 5}, {"batch_size": 500, "steps": 300}, {"batch_size": 500, "patience": 5}],
)
def test_a_fit_without_moves_grows(options):
    fit = vi(MODEL, Y, moves=False, **options)
    assert fit.counts["G"].shape[0] >= 100 and keeps_apart(fit)


@slow
def test_a_run_too_short_for_a_search_grows():
    assert_allclose(sizes(vi(MODEL, Y, steps=2)), [40] * 60, atol=0.1)


@slow
def test_known_labels_keep_their_atoms_as_the_fit_grows():
    labels = np.where(np.arange(len(Y)) < 10, TRUTH + 5, -1)
    fit = vi(numpyro.handlers.condition(bnp.handlers.instantiate(MODEL), {"y_labels": labels}), Y)
    assert fit.converged and keeps_apart(fit)
    assert_allclose(fit.params["G_auto_statistics_mean"][5:15].ravel(), 20 * np.arange(10), atol=2)


@slow
@pytest.mark.parametrize("count, truncation", [(3, 20), (24, 40)])
def test_logit_sticks_grow_only_as_needed(count, truncation):
    truth = np.arange(count * 60) % count
    x = np.c_[np.ones(len(truth)), np.random.default_rng(1).normal(size=len(truth))]

    base = bnp.families.Normal(0.0, 1e-6, 1e6, 1e6)  # no atom can widen to cover several clusters

    def model(y):
        G = bnp.measure("G", bnp.LogitStickBreakingProcess(dist.Normal(np.zeros(2), 2.0), base))
        numpyro.sample("y", bnp.Mixture(G.at(x)), obs=y)

    fit = vi(model, in_line(truth), steps=100)
    assert fit.counts["G"].shape == (truncation,) and keeps_apart(fit)


@slow
def test_the_outer_measure_of_a_nested_process_grows(monkeypatch):
    """Ten pairs of owners each mix their own two of five common atoms."""
    monkeypatch.setattr(bnp.DirichletProcess, "default_truncation", 8)
    pairs, rows = np.transpose(np.triu_indices(5, 1)), np.arange(20 * 30)
    owner = rows // 30

    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(2.0, BASE), 8)
        Q = bnp.measure("Q", bnp.DirichletProcess(5.0, bnp.DirichletProcess(1.0, G)))
        numpyro.sample("y", bnp.NestedMixture(Q, owner), obs=y)

    fit = vi(model, in_line(pairs[owner // 2, rows % 2]))
    assert_allclose(sizes(fit, "Q"), [2] * 10, atol=0.1)


@slow
def test_the_states_of_sequences_grow():
    def model(y):
        G0 = bnp.measure("G0", bnp.DirichletProcess(10.0, BASE))
        P = bnp.measure("P", bnp.MarkovTransitions(2.0, G0, 5.0))
        with numpyro.plate("sequences", len(y)):
            numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=y.shape[1]), obs=y)

    states = np.random.default_rng(0).permutation(np.arange(240) % 60).repeat(10)
    assert len(sizes(vi(model, in_line(states).reshape(8, -1)), "G0")) == 60


@slow
@pytest.mark.parametrize(
    "count, batch_size, truncation", [(70, None, 100), (70, 200, 100), (8, 200, 50)]
)
def test_topics_grow_only_as_needed(count, batch_size, truncation):
    rng = np.random.default_rng(0)
    topics = np.kron(np.eye(count), np.full(8, 1 / 8))
    counts = rng.multinomial(80, rng.dirichlet(np.full(count, 1 / count), 2000) @ topics)

    def model(counts):
        base = bnp.families.Categorical(np.full(8 * count, 0.05))
        G0 = bnp.measure("G0", bnp.DirichletProcess(10.0, base))
        with numpyro.plate("documents", len(counts)):
            G = bnp.measure("G", bnp.DirichletProcess(1.0, G0))
            numpyro.sample("words", bnp.BagOfWords(G), obs=counts)

    fit = vi(model, bnp.as_counts(counts), batch_size=batch_size, steps=300)
    found = bnp.topics(fit, "G0")
    assert len(found) == count and fit.counts["G0"].shape == (truncation,)
    assert (np.sqrt(topics) @ np.sqrt(found.probs).T).max(1).min() > 0.9


@slow
@pytest.mark.parametrize("count, rows, unequal", [(40, 30, 0), (150, 100, 0), (100, 400, 1)])
def test_a_base_that_learns_keeps_many_narrow_clusters_apart(count, rows, unequal):
    lengths = rows * np.exp(unequal * np.random.default_rng(1).normal(size=count))
    y = on_grid(np.arange(count).repeat(lengths.astype(int)), 8)
    base = bnp.families.MultivariateNormal.from_data(y, width="learn")
    fit = vi(mixture_model(base, None), y, batch_size=4096 if unequal else None, steps=100)
    assert (sizes(fit) > 5).sum() == count


@slow
def test_the_estimator_finds_a_hundred_clusters_on_a_grid():
    truth = np.arange(100_000) // 1000
    mixture = DirichletProcessMixture(random_state=0, num_samples=50).fit(on_grid(truth, 8))
    assert adjusted_rand_score(truth, mixture.labels_) > 0.99


@slow
def test_sharded_rows_grow():
    assert_allclose(sizes(vi(MODEL, bnp.shard(Y))), [40] * 60, atol=0.1)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_bnp.ConvergenceWarning")
def test_chains_start_from_a_grown_fit(grown):
    options = {"num_chains": 1, "num_samples": 20, "ess": 5, "max_sweeps": 40}
    fit = bnp.fit(KEY, MODEL, Y, init_state=grown, **options)
    assert fit._progress.from_variational_fit and fit.get_samples()["G_weights"].shape[1] == 100
    assert adjusted_rand_score(TRUTH, fit.clusters().labels) > 0.99
