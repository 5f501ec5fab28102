"""Point partitions beside R's salso on the same draws, and at large sizes."""

import subprocess
import tempfile

import harness
import numpy as np
from harness import KEY, Clock
from numpyro.infer import MCMC

import numpyro_bnp as bnp

SALSO = """
files <- commandArgs(TRUE)
z <- as.matrix(read.table(files[1]))
loss <- if (files[3] == "vi") salso::VI() else salso::binder()
set.seed(0)
seconds <- system.time(labels <- salso::salso(z, loss))[["elapsed"]]
writeLines(as.character(c(seconds, labels)), files[2])
"""


def drawn(y, base):
    kernel = bnp.AutoGibbs(harness.mixture_model(base, 40), verbose=False)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=5000, thinning=10, progress_bar=False)
    mcmc.run(KEY, y, extra_fields=["labels.y"])
    return np.asarray(mcmc.get_extra_fields()["labels.y"])


def salso(_):
    if not harness.installed_in_r("salso"):
        return
    galaxies = bnp.datasets.load("galaxies")["velocity"].to_numpy() / 1000
    blobs = harness.gaussians(2000, dim=4, spread=2.5)[0]
    cases = {
        "galaxies": drawn(galaxies, bnp.families.Normal(20, 0.01, 2, 1)),
        "2,000 overlapping rows": drawn(
            blobs, bnp.families.DiagonalNormal.from_data(blobs, width=0.4)
        ),
    }
    for name, z in cases.items():
        for loss in "vi", "binder":
            with Clock() as clock:
                ours = bnp.point_partition(z, loss)
            with tempfile.TemporaryDirectory() as folder:
                np.savetxt(f"{folder}/z", z + 1, "%d")
                with open(f"{folder}/salso.R", "w") as script:
                    script.write(SALSO)
                command = ["Rscript", script.name, f"{folder}/z", f"{folder}/out", loss]
                subprocess.run(command, check=True, capture_output=True)
                seconds, *theirs = np.loadtxt(f"{folder}/out")
            a, b = (bnp.credible_ball(z, x, loss=loss).distances.mean() for x in (ours, theirs))
            print(f"{clock.total:.3f} s, and salso {seconds:.3f} s")
            harness.report(f"Expected {loss} loss, {name}", a, "salso", b)


def large(_):
    for size, draws in (100_000, 500), (1_000_000, 200):
        rng = np.random.default_rng(0)
        truth = rng.integers(20, size=size, dtype=np.int8)
        z = np.array([(truth + (rng.random(size) < 0.1)) % 20 for _ in range(draws)])
        with Clock() as clock:
            count = bnp.point_partition(z).max() + 1
        print(f"{draws} draws of {size:,} items: {count} clusters in {clock.total:.0f} s, ", end="")
        print(f"peak {harness.peak_gigabytes():.1f} GB")


if __name__ == "__main__":
    harness.main(salso, large)
