"""Clusters, checks, pictures and ArviZ, for each kind of model."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, NORMAL, mixture_model, same_partition, trace
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import numpyro_bnp as bnp

LOCS, WEIGHTS = np.array([-5.0, 5.0, 0.0, 20.0]), np.array([0.3, 0.6, 0.05, 0.05])
TRUTH = np.repeat([1, 0], [10, 20])
Y = np.random.default_rng(0).normal(5 - 10 * TRUTH, 0.5)
BASE = dist.Normal(0, 10)


def axes():
    return Figure().subplots()


def kernel(atom):
    return dist.Normal(atom, 0.5)


def sticks(weights):
    return np.log(weights[..., :-1] / np.cumsum(weights[..., ::-1], -1)[..., -2::-1])


def draws(orders):
    return {"G_sticks": sticks(WEIGHTS[orders]), "G_atoms": LOCS[orders]}


# One posterior point, under 40 numberings that leave the last atom last.
ORDERS = np.array([[*np.random.default_rng(i).permutation(3), 3] for i in range(40)])
SAMPLES, MODEL = draws(ORDERS), mixture_model(BASE, 4, 1.0, kernel)


def test_clusters_are_aligned_and_new_rows_share_their_numbering():
    found = bnp.clusters(KEY, MODEL, SAMPLES, Y)
    assert_array_equal(found.labels, TRUTH)
    assert found.sizes.tolist() == [20, 10]
    assert_allclose(found.atoms, np.tile([5, -5], (40, 1)))
    assert_allclose(found.summary().loc[1], [[0.3] * 3, [-5] * 3], rtol=1e-5)
    new = np.array([-5.0, 2.6, 20.0])
    joint = WEIGHTS * stats.norm.pdf(new[:, None], LOCS, 0.5)
    expected = np.c_[joint[:, 1], joint[:, 0], joint[:, 2:].sum(1)] / joint.sum(1, keepdims=True)
    assert_allclose(found.memberships(new), expected, atol=1e-4)


def test_permuted_draws_give_the_same_answers():
    same, y = draws(np.tile(np.arange(4), (40, 1))), np.linspace(-6, 6, 30)
    a, b = (bnp.clusters(KEY, MODEL, samples, y) for samples in (same, SAMPLES))
    assert_array_equal(bnp.similarity(a.draws), bnp.similarity(b.draws))
    assert_array_equal(a.labels, b.labels)
    for samples in same, SAMPLES:
        grid, density = bnp.plots.density(MODEL, samples, y, ax=axes()).lines[0].get_data()
        assert_allclose(density, stats.norm.pdf(grid[:, None], LOCS, 0.5) @ WEIGHTS, atol=1e-5)


def test_the_truncation_check():
    check = bnp.check_truncation(MODEL, SAMPLES, Y)["G"]
    assert check == (True, 4, 2, 0.0, pytest.approx(0.05))
    assert bnp.check_truncation(MODEL, SAMPLES, np.r_[Y, 20])["G"][:4] == (False, 4, 3, 1.0)


def fixed(model, name="G"):
    return bnp.handlers.fix(model, name, weights=WEIGHTS, atoms=LOCS)


def repeated(model, *args, **values):
    sites = jax.jit(lambda: {n: s["value"] for n, s in trace(model, *args).items()})() | values
    return {name: np.repeat(np.asarray(x)[None], 20, 0) for name, x in sites.items()}


def test_sequences_keep_their_shape_and_padding():
    @fixed
    def model(y, lengths):
        P = bnp.measure(
            "P", bnp.MarkovTransitions(50.0, bnp.measure("G", bnp.DirichletProcess(1, BASE)))
        )
        numpyro.sample("y", bnp.HiddenMarkov(P, kernel, num_steps=15, lengths=lengths), obs=y)

    args = Y.reshape(2, 15), np.array([15, 12])
    found = bnp.clusters(KEY, model, samples := repeated(model, *args), *args)
    assert_array_equal(found.labels.ravel(), np.r_[TRUTH[:27], [-1] * 3])
    assert_array_equal(found.memberships(-args[0], args[1])[0].argmax(1), 1 - TRUTH[:15])
    colours = bnp.plots.state_paths(found.labels, ax=axes()).images[0].get_array()
    assert_array_equal(colours[..., 3] > 0, found.labels >= 0)
    ax = bnp.plots.density(model, samples, *args, grid=[-5, 5], ax=axes())
    assert_allclose(ax.lines[0].get_ydata(), stats.norm.pdf(0, 0, 0.5) * np.r_[10, 17] / 27, 1e-5)


@pytest.mark.slow
def test_nested_groups_and_rows_whose_atoms_are_their_own():
    def model(y, group):
        Q = bnp.measure("Q", bnp.DirichletProcess(1, bnp.DirichletProcess(1, BASE)), (3, 2))
        numpyro.sample("y", bnp.NestedMixture(Q, group, kernel), obs=y)

    args, atoms = (Y, np.arange(30) // 5), np.array([[-5.0, 30], [5, 30], [30, 30]])
    samples = repeated(model, *args, Q_inner_atoms=atoms, Q_inner_sticks=np.zeros((3, 1)))
    groups = bnp.clusters(KEY, model, samples, *args, site="y_groups")
    assert_array_equal(groups.labels, TRUTH[::5])
    assert_allclose(groups.atoms[0], [17.5, 12.5], rtol=1e-5)
    assert groups.memberships([-5.0, 5.0], [0, 1]).argmax(1).tolist() == [1, 0]
    assert same_partition(bnp.clusters(KEY, model, samples, *args, site="y").labels, TRUTH)
    ax = bnp.plots.density(model, samples, *args, row=0, grid=[-5, 5], ax=axes())
    assert_allclose(ax.lines[0].get_ydata(), [stats.norm.pdf(0, 0, 0.5) / 2, 0], atol=1e-5)
    with pytest.raises(ValueError, match=r"site=.*\['y', 'y_groups'\]"):
        bnp.clusters(KEY, model, samples, *args)


def test_densities_of_some_features_and_of_counts():
    y = np.random.default_rng(0).normal(size=(20, 3))
    model = mixture_model(bnp.families.MultivariateNormal.from_data(y), 2, 1.0)
    samples = repeated(model, y)
    ax = bnp.plots.density(model, samples, y, features=2, ax=axes())
    grid, scale = ax.lines[0].get_xdata(), np.linalg.norm(samples["G_scale_tril"][0, :, 2], axis=1)
    expected = stats.norm.pdf(grid[:, None], samples["G_loc"][0, :, 2], scale)
    assert_allclose(ax.lines[0].get_ydata(), expected @ samples["G_weights"][0], atol=1e-5)
    ax = bnp.plots.density(model, samples, y, features=[2, 0], ax=axes())
    assert_allclose(ax.lines[0].get_xydata(), y[:, [2, 0]], rtol=1e-6)
    assert len(ax.collections[0].levels) == 4
    with pytest.raises(ValueError, match="features=, with one or two of the 3"):
        bnp.plots.density(model, samples, y, ax=axes())
    model, y = mixture_model(bnp.families.Poisson(2.0, 1.0), 1, 1.0), np.array([0, 3, 9])
    grid, probs = (
        bnp.plots.density(model, s := repeated(model, y), y, ax=axes()).lines[0].get_data()
    )
    assert_allclose(probs, stats.poisson.pmf(np.arange(len(grid)), s["G_rate"][0, 0]), atol=1e-6)


def test_the_simple_plots_show_their_numbers():
    bars = bnp.plots.weights(WEIGHTS[ORDERS], ax=axes()).patches
    assert_allclose([bar.get_height() for bar in bars], sorted(WEIGHTS)[::-1])
    prior = bnp.priors.num_clusters(bnp.DirichletProcess([1.0, 1.0], NORMAL), 3)
    ax = bnp.plots.num_clusters([[2, 2], [2, 3]], prior, ax=axes())
    assert [bar.get_height() for bar in ax.patches] == [0.75, 0.25]
    assert_allclose(ax.lines[0].get_ydata(), [2 / 6, 3 / 6, 1 / 6])
    image = bnp.plots.similarity([[0, 1, 0], [1, 0, 1]], ax=axes()).images[0].get_array()
    assert image.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    ax = bnp.plots.similarity([[0, 1, 0], [1, 0, 1]], names=["a", "b", "c"], ax=axes())
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["a", "c", "b"]
    paths = [[[0, 1], [0, -1]], [[1, 0], [1, -1]]]  # two draws of two sequences
    image = bnp.plots.similarity(paths, paths[0], ax=axes()).images[0].get_array()
    assert image.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    topics = bnp.Topics(np.array([0.7, 0.3]), np.array([[0.1, 0.9], [0.8, 0.2]]), np.arange(2))
    ticks = bnp.plots.top_words(topics, ["a", "b"], ax=axes()).get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["b a", "a b"]


@pytest.mark.slow
def test_two_blobs_from_gibbs_to_labels_and_through_arviz(tmp_path):
    y = np.random.default_rng(0).normal(np.repeat([-4.0, 4.0], 50))
    model = mixture_model(bnp.families.Normal.from_data(y), 20)
    mcmc = numpyro.infer.MCMC(
        bnp.AutoGibbs(model), num_warmup=200, num_samples=500, num_chains=2, progress_bar=False
    )
    mcmc.run(KEY, y)
    found = bnp.clusters(KEY, model, mcmc.get_samples(group_by_chain=True), y)
    assert_array_equal(found.labels, np.repeat([0, 1], 50))
    assert (found.memberships([4.0, -4.0])[[0, 1], [1, 0]] > 0.95).all()

    data = bnp.to_arviz(mcmc, coords={"data": [f"row {i}" for i in range(100)]})
    counts = data.sample_stats["accepted_G_split"], data.sample_stats["proposed_G_split"]
    rate = data.sample_stats["G_split_acceptance_rate"][:, 0]
    assert_allclose(rate, counts[0].sum("draw") / counts[1].sum("draw"), rtol=1e-6)
    replicates = data.posterior_predictive["y"]
    assert replicates["data"][0] == "row 0" and abs(np.median(abs(replicates)) - 4) < 0.3
    data.to_netcdf(tmp_path / "fit.nc")
    read = az.from_netcdf(tmp_path / "fit.nc")
    for group in "posterior", "sample_stats", "log_likelihood", "posterior_predictive":
        assert read[group].equals(data[group])
    worse = read.copy()
    worse["log_likelihood"] = worse["log_likelihood"] - 1
    assert list(az.compare({"worse": worse, "ours": read}).index) == ["ours", "worse"]
    assert az.summary(read).shape[0] == 4 + 3  # with the three sites of the learned base
    assert az.plot_trace(read) is not None
    check = az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist
    assert check(read) is not None
    assert az.from_numpyro(mcmc).posterior["alpha"].shape == (2, 500)
