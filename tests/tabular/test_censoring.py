"""Weighted and censored rows, and the curves of new observations."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    NORMAL,
    assert_mean,
    assert_partitions,
    canonical,
    exact_partitions,
    fit,
    plan_of,
    prior_draws,
    stick_prior,
    vi,
)
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import optimize, stats
from scipy.special import logsumexp

import numpyro_bnp as bnp
from numpyro_bnp import families
from numpyro_bnp.core import censoring

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_bnp.TruncationWarning")

INF = np.inf
LOWER = np.array([-INF, 0.0, 0.5, 2.0, 2.0, 3.0, 14.0, -INF])
UPPER = np.array([1.0, 2.5, INF, 2.0, 2.00001, 6.0, INF, INF])
LAWS = {
    "normal": (lambda s: dist.Normal(1.0, s), stats.norm(1.0, 0.8)),
    "log-normal": (lambda s: dist.LogNormal(0.2, s), stats.lognorm(0.8, scale=np.exp(0.2))),
    "Weibull": (lambda s: dist.Weibull(s, 1.5), stats.weibull_min(1.5, scale=0.8)),
    "gamma": (lambda s: dist.Gamma(2.0, 1 / s), stats.gamma(2.0, scale=0.8)),
    "Student": (lambda s: dist.StudentT(4.0, 1.0, s), stats.t(4.0, 1.0, 0.8)),
    "Laplace": (lambda s: dist.Laplace(1.0, s / 2), stats.laplace(1.0, 0.4)),
    "Cauchy": (lambda s: dist.Cauchy(1.0, s), stats.cauchy(1.0, 0.8)),
    "Gumbel": (lambda s: dist.Gumbel(1.0, 4 * s), stats.gumbel_r(1.0, 3.2)),
    "Poisson": (lambda s: dist.Poisson(3 * s), stats.poisson(2.4)),
}


@pytest.mark.parametrize("ours, theirs", LAWS.values(), ids=LAWS)
def test_intervals_match_scipy_even_far_into_a_tail(ours, theirs):
    lower, upper = LOWER.astype(np.float32), UPPER.astype(np.float32)
    u = np.linspace(0.03, 0.97, len(lower))

    @jax.jit
    def run(scale):
        def score(scale):
            return censoring.log_prob_between(ours(scale), lower, upper)

        drawn = censoring.draw_between(jnp.asarray(u), ours(scale), lower, upper)
        return score(scale), jax.grad(lambda s: score(s).sum())(scale), drawn

    found, slope, drawn = run(0.8)
    discrete, lower, upper = hasattr(theirs.dist, "pmf"), lower.astype(float), upper.astype(float)
    start = np.ceil(lower) - 1 if discrete else lower
    mass = theirs.sf(start) - theirs.sf(upper)
    expected = mass if discrete else np.where(lower == upper, theirs.pdf(lower), mass)
    assert_allclose(found, np.log(expected), rtol=2e-4, atol=2e-5)
    assert np.isfinite(slope)
    # A normal is mirrored if the interval lies mostly above its mean.
    with np.errstate(invalid="ignore"):
        u = np.where((theirs.dist.name == "norm") & (lower + upper > 2), 1 - u, u)
    assert_allclose(drawn, np.clip(theirs.isf(theirs.sf(start) - u * mass), lower, upper), 2e-3)


def test_the_moments_of_a_censored_normal():
    found = jax.jit(censoring.normal_moments_between)(dist.Normal(1.0, 2.0), LOWER, UPPER)
    a, b = (LOWER - 1) / 2, (UPPER + 1e-9 - 1) / 2
    mean, variance = stats.truncnorm(a, b, 1, 2).stats()
    wide = UPPER - LOWER > 0.01
    assert_allclose(found[0], np.where(wide, mean, LOWER), atol=1e-3)
    assert_allclose(found[1], np.where(wide, variance, 0), atol=3e-3)


def model_of(base=NORMAL, truncation=4, kernel=None, **options):
    def model(y):
        G = bnp.measure("G", bnp.DirichletProcess(1.0, base), truncation)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", bnp.Mixture(G, kernel, **options), obs=y)

    return model


FEW = np.array([-INF, -0.4, 0.3, 1.0]), np.array([-1.0, -0.4, INF, 2.5])
FEW_Y, WEIGHTS = np.array([np.nan, -0.4, 0.3, 7.0]), np.array([1, 1, 2, 1])
X = np.array([0.5, 1.0, -1.0, 2.0])
REGRESSION = families.LinearRegression(np.zeros(1), 0.1, 2.0, 1.0)


def censored_marginal(regress):
    """By quadrature over the location and the scale, for some of the five copies of ``FEW``."""
    quantiles = (np.arange(500) + 0.5) / 500
    scale = np.sqrt(stats.invgamma(2.0).ppf(quantiles))
    loc = stats.norm.ppf(quantiles)[:, None] * scale / 0.1**0.5
    rows = []
    for x, lower, upper in zip(X if regress else np.ones(4), *FEW, strict=True):
        law = stats.norm(loc * x, scale)
        rows.append(law.pdf(lower) if lower == upper else law.cdf(upper) - law.cdf(lower))
    copies = np.repeat(rows, WEIGHTS, 0)
    return lambda block: np.log(copies[block].prod(0).mean())


def few_model(regress, truncation=4):
    options = {"bounds": FEW, "weights": WEIGHTS, "covariates": X if regress else None}
    return model_of(REGRESSION if regress else NORMAL, truncation, **options)


@pytest.mark.slow
@pytest.mark.parametrize("regress", [pytest.param(False, marks=pytest.mark.core), True])
def test_gibbs_on_weighted_censored_rows_matches_enumeration(regress):
    exact = exact_partitions(5, 4, stick_prior(4, 1.0), censored_marginal(regress))[0]
    kernel = bnp.AutoGibbs(few_model(regress))
    mcmc = MCMC(kernel, num_warmup=200, num_samples=20_000, progress_bar=False)
    mcmc.run(KEY, FEW_Y, extra_fields=["labels"])
    assert not kernel.plan.nuts
    assert_partitions(mcmc.get_extra_fields()["labels"]["y"], exact)


@pytest.mark.slow
def test_gibbs_on_a_censored_sequence_matches_importance_sampling():
    def model(y=None, bounds=None):
        G0 = bnp.measure("G0", bnp.DirichletProcess(1.0, NORMAL), 3)
        P = bnp.measure("P", bnp.MarkovTransitions(3.0, G0))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=4, bounds=bounds), obs=y)

    prior = jax.tree.map(np.float64, jax.device_get(prior_draws(model, size=200_000)))
    law, paths = stats.norm(prior["G0_loc"], prior["G0_scale"]), np.indices((3,) * 4).reshape(4, -1)
    steps = [law.pdf(a) if a == b else law.cdf(b) - law.cdf(a) for a, b in zip(*FEW, strict=True)]
    exact = defaultdict(float)
    for path in paths.T:
        parts = [prior["G0_weights"][:, path[0]], *prior["P_weights"][:, path[:-1], path[1:]].T]
        parts += [step[:, state] for step, state in zip(steps, path, strict=True)]
        exact[canonical(path)] += np.prod(parts, 0).mean()
    kernel = bnp.AutoGibbs(model)
    mcmc = MCMC(kernel, num_warmup=200, num_samples=12_000, progress_bar=False)
    mcmc.run(KEY, FEW_Y, FEW, extra_fields=["labels"])
    assert not kernel.plan.nuts
    assert_partitions(mcmc.get_extra_fields()["labels"]["y"], exact)
    assert np.isfinite(vi(model, FEW_Y, FEW).losses).all()


@pytest.mark.parametrize("regress", [False, True])
def test_a_variational_pass_over_censored_rows(regress):
    """Its statistics and scores are those of many exact rows that fill each interval."""
    family = (REGRESSION if regress else NORMAL).expand((), (1,))
    law = family.replace(loc=family.loc + 0.4, concentration=jnp.full(1, 3.0))
    x, scale, size = X if regress else np.ones(4), 3**-0.5, 20_000
    a, b = ((bound - 0.4 * x) / scale for bound in FEW)
    inside = stats.truncnorm(a, b + 1e-9, 0.4 * x, scale)
    points = inside.ppf((np.arange(size)[:, None] + 0.5) / size)
    points[:, 1] = -0.4
    covariates = (x, np.tile(x, size)) if regress else (None, None)
    rows = bnp.protocols.Rows(jnp.zeros(4), covariates[0], bounds=FEW)
    exact = bnp.protocols.Rows(jnp.asarray(points.ravel()), covariates[1])

    @jax.jit
    def both():
        ours = family.expected_statistics(law, rows, jnp.ones((1, 4)))
        theirs = family.statistics(exact, jnp.full((1, exact.size), 1 / size))
        laws = (family.posterior(statistics).arrays() for statistics in (ours, theirs))
        return *laws, law.expected_log_likelihood(rows), law.expected_log_likelihood(exact)

    ours, theirs, scores, exact_scores = both()
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=2e-3), ours, theirs)
    entropy = np.where(a == b, 0.0, -inside.logpdf(points).mean(0))
    assert_allclose(scores[0], exact_scores.reshape(size, 4).mean(0) + entropy, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("regress", [False, True])
def test_the_bound_rises_and_stays_below_the_evidence(regress):
    evidence = exact_partitions(5, 4, stick_prior(4, 1.0), censored_marginal(regress))[1]
    losses = vi(few_model(regress), FEW_Y).losses
    assert (np.diff(losses) < 1e-3).all() and evidence - 5 < -losses[-1] < evidence


def test_a_weight_stands_for_copies():
    y = np.random.default_rng(0).normal(np.repeat([-3.0, 3.0], [500, 1500]))
    values, weights = np.unique((4 * y).round() / 4, return_counts=True)
    model = model_of(truncation=6, weights=weights)
    assert "NUTS" not in plan_of(model, values).values()
    learned = families.Normal.from_data(values)
    assert learned.ties > weights.max(), "the default base must allow for the bins' copies"
    with pytest.warns(UserWarning, match="learned prior saw the rows without them"):
        plan_of(model_of(learned, weights=100 * weights), values)
    result = vi(model, values)
    assert_allclose(result.counts["G"][:2], [1500, 500], atol=6)
    draw = {name: x[0] for name, x in result.sample_posterior(KEY, 1).items()}
    parts = np.log(draw["G_weights"]) + stats.norm(draw["G_loc"], draw["G_scale"]).logpdf(
        values[:, None]
    )
    found = numpyro.infer.log_likelihood(model, draw, values, batch_ndims=0)["y"]
    assert_allclose(found, weights * logsumexp(parts, 1), rtol=1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": [1, -1, 1, 1]}, "weights must be finite and not negative, but is -1"),
        ({"weights": [1, 2, 3]}, "weights|broadcast"),
        ({"bounds": FEW[0]}, r"bounds must be a pair \(lower, upper\)"),
        ({"bounds": FEW[::-1]}, "lower bound of Site 'y' must be .* at most the upper"),
        ({"bounds": (X * np.nan, X)}, "Use -np.inf or np.inf"),
        ({"bounds": (X + 1, X + 1)}, "equal to its bounds"),
        ({"bounds": FEW, "kernel": lambda atom: dist.VonMises(atom["loc"], 1.0)}, "with a cdf"),
    ],
)
def test_bad_weights_and_bounds(options, message):
    with pytest.raises(ValueError, match=message):
        plan_of(model_of(**options), X)


def test_gibbs_refuses_fractional_weights():
    with pytest.raises(ValueError, match="a weight of site 'y' must be a whole.*NaturalSVI"):
        fit(bnp.AutoGibbs(model_of(weights=np.abs(X))), X)


@pytest.mark.slow
def test_curves_at_new_covariates_and_groups():
    def model(x, group, y=None):
        G0 = bnp.measure("G0", bnp.DirichletProcess(2.0, REGRESSION), 3)
        with numpyro.plate("groups", 2):
            G = bnp.measure("G", bnp.DirichletProcess(5.0, G0))
        numpyro.sample("y", bnp.Mixture(G[group], covariates=x), obs=y)
        numpyro.sample("z", dist.Poisson(np.exp(x)), obs=y)

    draws = jax.device_get(jax.jit(lambda: prior_draws(model, X, np.zeros(4, int)))())
    x, group, grid = np.array([0.1, -0.3, 0.2]), np.array([1, 0, 0]), np.array([-1.0, 0.5, 9.0])
    laws = bnp.predictive(model, {n: v for n, v in draws.items() if n != "z"}, x, group)
    law, weights = laws["y"], draws["G_weights"][:, group, :, None].astype(float)
    means = draws["G0_coefficients"][:, None] * x[:, None, None]
    parts = stats.norm(means, draws["G0_scale"][:, None, :, None])
    density, survival = ((weights * f(grid)).sum(2) for f in (parts.pdf, parts.sf))
    assert_allclose(law.pdf(grid), density, rtol=1e-3, atol=1e-37)
    assert_allclose(law.cdf(grid), 1 - survival, atol=1e-5)
    assert_allclose(law.survival(grid), survival, rtol=1e-3, atol=1e-37)
    assert_allclose(law.hazard(grid), density / survival, rtol=2e-3)
    assert_allclose(law.mean(), (weights * means).sum((2, 3)), rtol=1e-4, atol=1e-6)
    at_quantiles = (weights * parts.cdf(law.quantile([0.05, 0.5])[:, :, None])).sum(2)
    assert_allclose(at_quantiles - [0.05, 0.5], 0, atol=1e-5)
    assert_allclose(laws["z"].quantile(0.9)[0], stats.poisson(np.exp(x)).ppf(0.9))
    ax = plt.subplots()[1]
    bnp.plots.curves(law, "survival", grid, labels=list("abc"), ax=ax)
    assert_allclose(ax.lines[2].get_ydata(), survival.mean(0)[2], rtol=1e-3)


def test_curves_need_all_that_their_site_reads():
    def model():
        effect = numpyro.sample("effect", dist.Normal(numpyro.sample("mean", dist.Normal()), 3.0))
        numpyro.sample("y", dist.TruncatedNormal(effect, 1.0, low=0.0))

    draws = {"mean": np.zeros(2), "effect": np.array([1.0, 2.0])}
    expected = stats.truncnorm(-draws["effect"], INF, draws["effect"]).cdf(1.5)
    assert_allclose(bnp.predictive(model, draws)["y"].cdf(1.5), expected, rtol=1e-4)
    with pytest.raises(ValueError, match=r"site 'y' depends on \['effect'\]"):
        bnp.predictive(model, {"mean": draws["mean"]})


def test_the_curves_of_a_sequence_multiply_to_its_density():
    def model(y):
        G0 = bnp.measure("G0", bnp.DirichletProcess(2.0, NORMAL), 3)
        P = bnp.measure("P", bnp.MarkovTransitions(3.0, G0))
        numpyro.sample("y", bnp.HiddenMarkov(P, num_steps=4), obs=y)

    draws = jax.jit(lambda: prior_draws(model, None))()
    steps = np.diagonal(bnp.predictive(model, draws, X)["y"].pdf(X), axis1=1, axis2=2)
    whole = jax.jit(lambda: numpyro.infer.log_likelihood(model, draws, X)["y"])()
    assert_allclose(np.log(steps).sum(1), whole, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gibbs", "variational", "nuts"])
def test_the_survival_curve_follows_kaplan_meier(engine):
    rng = np.random.default_rng(0)
    life, leaves = rng.lognormal(np.repeat([0.0, 1.5], 100), 0.3), rng.exponential(7.5, 200)
    time, died = np.minimum(life, leaves), life < leaves
    y, grid = np.log(time), np.log(np.linspace(0.3, 7, 40))
    base = families.Normal.from_data(y, width="learn")
    model = model_of(base, 10, bounds=(y, np.where(died, y, INF)))
    if engine == "variational":
        draws = vi(model, y).sample_posterior(KEY, 500)
    else:
        sampler = NUTS(model, max_tree_depth=7) if engine == "nuts" else bnp.AutoGibbs(model)
        draws = fit(sampler, y, warmup=300, draws=500).get_samples()
    curve = bnp.predictive(model, draws, y)["y"].survival(grid)[:, 0].mean(0)
    reference = stats.ecdf(stats.CensoredData.right_censored(y, ~died)).sf.evaluate(grid)
    assert np.abs(curve - reference).max() < 0.03
    completed = bnp.impute(KEY, model, draws, y)["y"]
    assert_allclose(completed[:, died] - y[died], 0, atol=1e-5)
    assert (completed[:, ~died] > y[~died] - 1e-5).all()


@pytest.mark.slow
def test_a_censored_weibull_mixture_follows_maximum_likelihood():
    rng, grid = np.random.default_rng(0), np.linspace(0.3, 7, 40)
    life, leaves = np.repeat([1.0, 4.5], 100) * rng.weibull(4.0, 200), rng.exponential(7.5, 200)
    y, died = np.minimum(life, leaves), life < leaves

    def two(p, method, x):
        return getattr(stats.weibull_min(p[:2], scale=p[2:4]), method)(x[:, None]) @ [
            p[4],
            1 - p[4],
        ]

    def loss(p):
        return -np.log(np.where(died, two(p, "pdf", y), two(p, "sf", y))).sum()

    best = optimize.minimize(loss, [4, 4, 1, 4.5, 0.5], method="Nelder-Mead").x
    base = {"scale": dist.LogNormal(0.7, 1.0), "concentration": dist.LogNormal(1.0, 0.5)}
    model = model_of(
        base, 10, lambda atom: dist.Weibull(**atom), bounds=(y, np.where(died, y, INF))
    )
    draws = fit(bnp.AutoGibbs(model), y, warmup=300, draws=500).get_samples()
    curve = bnp.predictive(model, draws, y)["y"].survival(grid)[:, 0].mean(0)
    assert_allclose(curve, two(best, "sf", grid), atol=0.015)


@pytest.mark.slow
def test_independent_features_with_gaps_and_bounds():
    """With one atom, and a second feature that no row shows, that feature keeps its prior."""
    lower, upper = (np.c_[bound, np.full(4, np.nan)] for bound in FEW)
    base = families.DiagonalNormal(np.zeros(2), 0.1, 2.0, 1.0)
    options = {"bounds": (lower, upper), "missing": np.isnan(lower), "weights": WEIGHTS}
    both = fit(bnp.AutoGibbs(model_of(base, 1, **options)), lower, draws=8000).get_samples()
    alone = fit(bnp.AutoGibbs(few_model(False, 1)), FEW_Y, draws=8000, seed=1).get_samples()
    assert_mean(both["G_loc"][:, 0, 0] - alone["G_loc"][:, 0], 0.0)
    assert_mean(both["G_scale"][:, 0, 1] ** -2, 2.0)
