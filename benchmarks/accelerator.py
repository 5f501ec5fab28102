"""Gibbs sweeps on an accelerator, against the same machine's CPU."""

import harness
import jax
import numpy as np
import sequences
import topic_models

import numpyro_bnp as bnp


def compare(name, model, y, count):
    """The back end sets chunk sizes, so each device gets a process of its own."""
    compiling, seconds = harness.sweep_seconds(model, y, count)
    print(f"{name}: {1e3 * seconds:.2f} ms a sweep, after {compiling:.0f} s of compilation")
    if jax.default_backend() != "cpu":
        theirs = float(harness.on_cpu().split(": ")[-1].split()[0])
        harness.report(f"{name}, ms a sweep", 1e3 * seconds, "this machine's CPU", theirs)


def rows(_):
    y = harness.gaussians(10_000_000)[0]
    compare("10 million rows", harness.gaussian_model(y), y, 10)


def documents(_):
    """A made-up corpus about the size of the NIPS papers."""
    rng = np.random.default_rng(0)
    mixes = rng.dirichlet(np.full(50, 0.1), 1500) @ rng.dirichlet(np.full(5000, 0.02), 50)
    compare("2 million tokens", topic_models.model, bnp.as_counts(rng.multinomial(1300, mixes)), 20)


def batches(_):
    y = sequences.simulate(1_000_000, 20)[0]
    compare("1,000 sequences", sequences.sticky_model(y, 20), y.reshape(1000, 1000), 20)


if __name__ == "__main__":
    harness.main(rows, documents, batches)
