"""NaturalSVI on 20 Gaussians at truncation 50, beside scikit-learn and bnpy."""

import subprocess
import tempfile
import warnings

import harness
import jax
import numpy as np
from harness import KEY, ROOT, Clock
from scipy.special import comb
from scipy.stats import contingency, mode

import numpyro_bnp as bnp


def adjusted_rand(a, b):
    table = contingency.crosstab(a, b).count
    both, rows, columns = (comb(x, 2).sum() for x in (table, table.sum(0), table.sum(1)))
    chance = rows * columns / comb(len(a), 2)
    return (both - chance) / ((rows + columns) / 2 - chance)


def fitted(y, truth, seed=0, batch_size=None, steps=200, model=None):
    model = model or harness.gaussian_model(y)
    with Clock() as clock:
        fit = bnp.NaturalSVI(model, batch_size, verbose=False).run(
            jax.random.key(seed), steps, y, progress_bar=False
        )
    peak = harness.peak_gigabytes() - y.nbytes / 1e9
    labels = bnp.sample_assignments(KEY, model, fit.sample_posterior(KEY, 25), y[:20_000])["y"]
    score = adjusted_rand(mode(np.asarray(labels)).mode, truth[:20_000])
    print(
        f"N={len(y):,} D={y.shape[1]} seed {seed}: {(fit.counts['G'] > 0.5).sum()} clusters, "
        f"ARI {score:.4f}, "
        f"{len(fit.losses)} steps, {clock.running:.1f} s + {clock.compiling:.1f} s compiling, "
        f"peak {peak:.2f} GB beyond the data",
        flush=True,
    )
    return fit, clock, score


def pass_seconds(fit, y, count=20):
    engine = bnp.NaturalSVI(harness.gaussian_model(y), moves=False, tolerance=0)
    with Clock() as clock:
        engine.run(KEY, count, y, progress_bar=False, init_state=fit)
    print(f"a pass: {clock.running / count:.3f} s", flush=True)
    return clock.running / count


def sklearn_whole(y, truth):
    theirs, seconds = harness.sklearn_fit(y)
    labels = theirs.predict(y)
    print(
        f"scikit-learn: {len(set(labels))} clusters, ARI {adjusted_rand(labels, truth):.4f}, "
        f"{theirs.n_iter_} iterations, {seconds:.0f} s"
    )
    return seconds, adjusted_rand(labels, truth)


def seeds(_):
    y, truth = harness.gaussians(50_000)
    for seed in range(10):
        fitted(y, truth, seed)


def sklearn(_):
    y, truth = harness.gaussians(200_000)
    fit, clock, _ = fitted(y, truth)
    seconds = pass_seconds(fit, y)
    if harness.installed("sklearn"):
        theirs = harness.sklearn_iteration(y), sklearn_whole(y, truth)[0]
        harness.report("A variational pass there, s", seconds, "scikit-learn", theirs[0])
        harness.report("That fit, with compilation, s", clock.total, "scikit-learn", theirs[1])


def bnpy(args):
    y, truth = harness.gaussians(50_000)
    clock = fitted(y, truth)[1]
    if not args.bnpy:
        return print("no --bnpy was given, so it is skipped")
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/y.npy", y)
        subprocess.run(
            [args.bnpy, ROOT / "benchmarks/bnpy_fit.py", folder], check=True, capture_output=True
        )
        with np.load(f"{folder}/out.npz") as out:
            labels, seconds = out["labels"], out["seconds"]
    print(
        f"bnpy: {len(set(labels))} clusters, ARI {adjusted_rand(labels, truth):.4f}, "
        f"{seconds:.0f} s"
    )
    harness.report("A variational fit of 50,000 rows, s", clock.running, "bnpy", seconds)


def million(_):
    y, truth = harness.gaussians(1_000_000)
    pass_seconds(fitted(y, truth)[0], y, 5)


def ten_million(_):
    y, truth = harness.gaussians(10_000_000)
    pass_seconds(fitted(y, truth)[0], y, 2)


def wide(_):
    fitted(*harness.gaussians(50_000, dim=64))


def overlapping(_):
    """A fixed width makes each covariance so costly that the ELBO joins close clusters."""
    y, truth = harness.gaussians(20_000, spread=1.5)
    means = np.stack([y[truth == k].mean(0) for k in range(20)])
    nearest = np.square(y[:, None] - means).sum(-1).argmin(1)
    print(f"the nearest true mean gives ARI {adjusted_rand(nearest, truth):.4f}")
    theirs = sklearn_whole(y, truth)[1] if harness.installed("sklearn") else None
    for width in "learn", 0.4:
        base = bnp.families.MultivariateNormal.from_data(y, width=width)
        ours = fitted(y, truth, model=harness.mixture_model(base))[2]
        if theirs:
            name = f"ARI of overlapping clusters, width={width}"
            harness.report(name, ours, "scikit-learn", theirs, more=True)


def rare(_):
    """A 21st cluster of 1,000 rows in a million, at several distances from one of the others."""
    for distance in 4, 6, 10:
        y, truth = harness.gaussians(1_000_000)
        y[np.flatnonzero(truth == 0)[:1000], 0] += distance
        for batch_size in None, 4096:
            engine = bnp.NaturalSVI(harness.gaussian_model(y), batch_size, verbose=False)
            with Clock() as clock:
                counts = engine.run(KEY, 200, y, progress_bar=False).counts["G"]
            print(
                f"distance {distance}, batches of {batch_size}: {(counts > 0.5).sum()} clusters, "
                f"the least of {counts[counts > 0.5].min():.0f} rows, in {clock.running:.0f} s",
                flush=True,
            )


def agreement(_):
    """One update from a shared start, in float64.

    scikit-learn gives its last component a stick of its own, where ours takes what is left.
    """
    if not harness.installed("sklearn"):
        return
    from sklearn.mixture import BayesianGaussianMixture

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    y = harness.gaussians(2000, dim=3, spread=2.0)[0].astype(float)
    base = bnp.families.MultivariateNormal(np.zeros(3), 0.01, 5, np.eye(3))
    engine = bnp.NaturalSVI(harness.mixture_model(base, 8, 1.5), moves=False)
    before = engine.run(KEY, 2, y, progress_bar=False)
    after = engine.run(KEY, 1, y, progress_bar=False, init_state=before)

    def parameters(fit):
        n, mean, scatter = (
            np.asarray(fit.params[f"G_auto_statistics_{f}"]) for f in ("size", "mean", "scatter")
        )
        return n[:, 0], mean, scatter / n[..., None]

    theirs = BayesianGaussianMixture(
        n_components=8,
        weight_concentration_prior=1.5,
        mean_precision_prior=0.01,
        mean_prior=np.zeros(3),
        degrees_of_freedom_prior=5,
        covariance_prior=np.eye(3),
        reg_covar=0,
        warm_start=True,
        max_iter=1,
    ).fit(y)
    n, mean, covariance = parameters(before)
    theirs._estimate_weights(n)
    theirs._estimate_means(n, mean)
    theirs._estimate_precisions(n, mean, covariance)
    for name in "as it stands", "with the last stick set to 1":
        weights = theirs.predict_proba(y)
        size = weights.sum(0)
        means = weights.T @ y / size[:, None]
        gaps = y - means[:, None]
        scatter = np.einsum("nk,kni,knj->kij", weights, gaps, gaps) / size[:, None, None]
        pairs = zip(parameters(after), (size, means, scatter), strict=True)
        gap = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
        print(
            f"scikit-learn {name}: the largest relative difference in the statistics is {gap:.1e}"
        )
        theirs.weight_concentration_[1][-1] = 1e-300


if __name__ == "__main__":
    harness.main(
        agreement,
        seeds,
        sklearn,
        bnpy,
        million,
        ten_million,
        wide,
        overlapping,
        rare,
        bnpy="a Python interpreter that has bnpy",
    )
