"""AutoGibbs beside scikit-learn, BNPmix and NIMBLE, and its memory."""

import subprocess
import tempfile

import harness
import numpy as np
from harness import KEY, ROOT, Clock
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

import numpyro_bnp as bnp


def sweep(_):
    y = harness.gaussians(200_000)[0]
    compiling, seconds = harness.sweep_seconds(harness.gaussian_model(y), y, 50)
    print(f"a sweep: {seconds:.3f} s, after {compiling:.0f} s of compilation")
    if harness.installed("sklearn"):
        theirs = harness.sklearn_iteration(y)
        harness.report("A Gibbs sweep of 200,000 rows, s", seconds, "scikit-learn", theirs)


def memory(_):
    y = harness.gaussians(2_000_000)[0]
    seconds = harness.sweep_seconds(harness.gaussian_model(y), y, 10)[1]
    print(f"2 million rows: {seconds:.2f} s a sweep, peak {harness.peak_gigabytes():.2f} GB in all")


def galaxies(_):
    y = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    model, warmup, draws = (
        harness.mixture_model(bnp.families.Normal(20, 0.01, 2, 1), 30, 1.0),
        1000,
        200_000,
    )

    def report(name, counts, compiling, seconds):
        rate = effective_sample_size(np.asarray(counts, float)[None]) / seconds
        print(
            f"{name}: mean {counts.mean():.3f} clusters, "
            f"{(warmup + draws) / seconds:.0f} sweeps/s, "
            f"{rate:.0f} ESS/s, after {compiling:.0f} s of compilation"
        )
        return rate

    kernel = bnp.AutoGibbs(model, verbose=False)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    with Clock() as clock:
        mcmc.run(KEY, y, extra_fields=["num_clusters.G"])
        counts = np.asarray(mcmc.get_extra_fields()["num_clusters.G"])
    ours = report("AutoGibbs", counts, clock.compiling, clock.running)
    for peer in filter(harness.installed_in_r, ["BNPmix", "nimble"]):
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(f"{folder}/y", y)
            script = ROOT / f"benchmarks/galaxies_{peer.lower()}.R"
            command = ["Rscript", script, f"{folder}/y", str(warmup), str(draws), f"{folder}/out"]
            subprocess.run(command, check=True, capture_output=True)
            output = np.loadtxt(f"{folder}/out")
        theirs = report(peer, output[2:], *output[:2])
        harness.report("Galaxies, effective draws a second", ours, peer, theirs, more=True)


if __name__ == "__main__":
    harness.main(sweep, galaxies, memory)
